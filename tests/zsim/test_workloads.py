"""Float8, 4-bit weights, images, preferences and packing, each against what its arithmetic implies."""

import json

import pytest
from msgspec.structs import replace

import zsim
from small_configs import VISION_LANGUAGE, write_config
from zcore.cost.kernels import blocks_host, op_ns
from zcore.plan.durations import Durations
from zcore.plan.runnable import runnable
from zcore.plan.step_time import step_time_ns
from zsim import InputError, Setup
from zsim.engine.step import time_step

HIDDEN, VOCABULARY, TOKENS = 2048, 8192, 4096
EMBEDDINGS = 2 * HIDDEN * VOCABULARY


def ops(prediction, kernel):
    return [op for op in prediction.job.graph.ops if op.kernel == kernel]


def test_compiling_takes_less_memory_and_time_and_keeps_the_products(llama):
    eager, compiled = (zsim.fit(Setup(llama, compile=each)) for each in (False, True))
    assert compiled.footprint.peak_allocated_bytes < eager.footprint.peak_allocated_bytes
    assert compiled.step_seconds < eager.step_seconds
    assert sum(op.flops for op in ops(compiled, "gemm")) == pytest.approx(
        sum(op.flops for op in ops(eager, "gemm")), rel=1e-3
    )


@pytest.mark.parametrize("recipe", ["tensorwise", pytest.param("rowwise", marks=pytest.mark.slow)])
def test_float8_has_three_products_for_each_linear_layer_of_a_block_and_is_faster_once_compiled(llama, recipe):
    plain = Setup(llama, policy="fsdp2", batch=4, compile=True)
    narrow = zsim.fit(replace(plain, float8=recipe))
    assert sum(op.dtype.startswith("float8") for op in ops(narrow, "gemm")) == 3 * 7 * 2
    assert 0.5 < narrow.step_seconds / zsim.fit(plain).step_seconds < 1
    payloads = {each.gathered_dtype for each in narrow.job.graph.parameters if "proj" in each.name}
    assert payloads == {"float8_e4m3fn" if recipe == "tensorwise" else "bfloat16"}


def test_a_4_bit_weight_takes_half_a_byte_and_its_scales(llama):
    plain = Setup(llama, gpus="1", policy="none", precision="bf16", lora=8)
    wide, packed = zsim.fit(plain), zsim.fit(replace(plain, quantize="nf4"))
    count = wide.job.graph.parameter_count
    assert packed.job.graph.parameter_count == count
    saved_bytes = wide.phase_bytes["resident"] - packed.phase_bytes["resident"]
    assert saved_bytes == pytest.approx((count - EMBEDDINGS) * (2 - 4.127 / 8), rel=0.01)


def test_dpo_runs_two_sequences_through_the_model_and_through_a_frozen_reference(llama):
    plain, preferring = (zsim.fit(Setup(llama, task=task)) for task in ("sft", "dpo"))
    flops = [sum(op.flops for op in ops(each, "gemm")) for each in (plain, preferring)]
    assert flops[1] / flops[0] == pytest.approx(2 * 4 / 3, rel=0.01)
    assert preferring.job.graph.parameter_count == 2 * plain.job.graph.parameter_count


def test_packed_documents_attend_only_within_themselves(llama):
    whole, packed = (zsim.fit(Setup(llama, packed=each)) for each in (None, TOKENS // 8))
    times_ns = [sum(op_ns(op, whole.job.cluster.device) for op in ops(each, "attention")) for each in (whole, packed)]
    assert 2 < times_ns[0] / times_ns[1] <= 8


def test_loras_dropout_keeps_a_mask_and_a_copy_of_each_adapters_input(llama):
    plain, dropping = (zsim.fit(Setup(llama, lora=8, lora_dropout=each)) for each in (0.0, 0.1))
    assert dropping.phase_bytes["forward"] > plain.phase_bytes["forward"]


@pytest.mark.parametrize("kind", ["qwen2_vl", "llava"])
def test_images_run_the_vision_tower(kind, tmp_path):
    model = write_config(tmp_path, kind, VISION_LANGUAGE[kind])

    def vision_flops(images):
        graph = zsim.fit(Setup(model, images=images)).job.graph
        return sum(op.flops for op in graph.ops if "vis" in op.module)

    assert vision_flops(0) == 0
    assert vision_flops(2) == pytest.approx(2 * vision_flops(1), rel=0.01)


@pytest.mark.parametrize(
    ("kind", "images"),
    [("blip-2", 0), ("instructblip", 0), ("instructblipvideo", 0), ("kosmos-2", 0), ("florence2", 1)],
)
def test_a_model_with_learnt_queries_or_an_encoder_trains_its_vision_tower(kind, images, tmp_path):
    graph = zsim.fit(Setup(write_config(tmp_path, kind, VISION_LANGUAGE[kind]), seq=1024, images=images)).job.graph
    towers = [each for each in graph.parameters if "vision" in each.name and len(each.shape) == 2]
    assert sum(each.gradient is not None for each in towers) > 0.9 * len(towers) > 0


def test_a_host_that_waits_for_each_experts_tokens_cannot_launch_ahead(tmp_path):
    """The same graph is timed again with its reads of values renamed, so that the host no longer waits at them."""
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 16, "vocab_size": 512}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    prediction = zsim.fit(Setup(str(path), policy="fsdp2", experts="looped"))
    job = prediction.job
    renamed = (replace(op, name="launch", kernel="memory") if blocks_host(op) else op for op in job.graph.ops)
    unblocked = time_step(prediction.plan, replace(job.graph, ops=tuple(renamed)), job.cluster)
    assert prediction.timing.step_ns > 1.02 * unblocked.step_ns
    planned = zsim.fit(Setup(str(path), experts="looped"))
    estimate_ns = step_time_ns(runnable(planned.plan), job.graph, job.cluster, Durations(job.graph, job.cluster))
    assert estimate_ns == pytest.approx(planned.timing.step_ns, rel=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantize": "nf4"}, "cannot be trained"),
        ({"quantize": "nf4", "lora": 8, "float8": "rowwise"}, "no linear layer that torchao can convert"),
        ({"float8": "tensorwise", "gpus": "8xA100"}, "float8"),
        ({"float8": "tensorwise", "seq": 100}, "16"),
        ({"images": 1}, "takes no images"),
        ({"packed": 2 * TOKENS}, "cannot be packed"),
        ({"lora": 8, "lora_dropout": 1.0}, "less than 1"),
    ],
)
def test_what_the_real_libraries_refuse_is_refused_with_the_reason(llama, changes, message):
    with pytest.raises(InputError, match=message):
        zsim.fit(Setup(llama, **changes))


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "t5", "num_layers": 10**6},
        {"model_type": "t5", "num_decoder_layers": 10**6},
        {"model_type": "bart", "encoder_layers": 10**6},
        {"model_type": "resnet", "depths": [3, 4, 10**6, 3]},
        {"model_type": "llava", "text_config": {"num_hidden_layers": 10**6}},
        {"model_type": "mixtral", "num_local_experts": 10**6},
    ],
    ids=str,
)
@pytest.mark.timeout(20)
def test_a_config_with_a_million_layers_or_experts_is_refused(config, tmp_path):
    (tmp_path / "huge.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="the limit is"):
        zsim.fit(Setup(str(tmp_path / "huge.json")))


@pytest.mark.parametrize("depth", [500, 100_000])
def test_a_deeply_nested_config_is_refused(depth, tmp_path):
    (tmp_path / "deep.json").write_text('{"model_type": "llama", "a": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(InputError, match="nested"):
        zsim.fit(Setup(str(tmp_path / "deep.json")))


def test_each_doubling_of_the_nodes_slows_a_step_that_never_waits(llama):
    steps = [zsim.fit(Setup(llama, gpus=f"{count}xH100", batch=8, network="3200Gbps")) for count in (8, 16, 64)]
    busy = [each.timing.step_ns - each.timing.exposed_ns for each in steps]
    assert 1.005 < busy[1] / busy[0] < busy[2] / busy[0] < 1.05
