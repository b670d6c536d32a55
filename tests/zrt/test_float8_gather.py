"""Weights that torchao has wrapped are all-gathered in float8. `nox -s libraries` installs torchao."""

import io
import json
import time

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

import loops
import ranks
import zrt
import zsim
from training import (
    OPTIONS,
    assert_close,
    assert_predicted_and_within_budget,
    least_tensor_bytes,
    measure_peak,
    own_part,
    rank,
    shard_within,
    size,
)
from zcore.capture.cache import load_graph
from zcore.capture.models import assemble, build
from zcore.capture.sources import resolve
from zcore.capture.step import capture_step
from zcore.capture.workload import Workload
from zrt.train.capturing import activation_bytes, saved_bytes
from zrt.train.quantized import unwrap_weights
from zrt.train.runtime import runtime_of

float8 = pytest.importorskip("torchao.float8")
pytestmark = pytest.mark.any_device

CONFIG = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 4, "vocab_size": 96, "initializer_range": 0.2}
# torchao's unsharded weight has only the ops of a linear layer, under FSDP2 too. A second backward needs others.
# Its wrappers also untie shared weights, and zrt refuses that.
NOT_FOR_FLOAT8 = {
    "gradient_penalty",
    "frozen_weights_beside_trained_ones",
    "shared_weights_and_a_block_that_is_called_twice",
}
QUICK_LOOPS = {
    "edits_between_micro_batches", "model_that_fake_tensors_cannot_run", "no_example", "ranks_on_different_branches",
    "two_forwards_and_one_backward", "unfreezing",
}  # fmt: skip
LOOPS = [
    pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK_LOOPS))
    for name in loops.CASES
    if name not in NOT_FOR_FLOAT8
]


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return str(path)


def llama(config, **options):
    workload = Workload(config, seq=16, target="cpu", float8="tensorwise", gathers_float8=True, **options)
    return build(workload, "cpu")


def tokens_of(step):
    batches = torch.randint(96, (size(), 1, 16), generator=torch.Generator().manual_seed(step))
    return dict.fromkeys(("input_ids", "labels"), batches[rank()].to(ranks.DEVICE))


def converted(model, *, gathers):
    settings = float8.Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=gathers)
    return float8.convert_to_float8_training(model, module_filter_fn=lambda _, name: "." in name, config=settings)


def train_beside_fsdp2(config):
    (model, example), (peer, _) = llama(config), llama(config)
    zrt.shard(model, example, **OPTIONS | {"precision": "mixed"})
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*peer.model.layers, peer):
        fsdp.fully_shard(module, mp_policy=policy)
    gathered = {weight.parameter.name: weight.memory.tensor.dtype for weight in runtime_of(model).weights.all}
    assert {name for name, dtype in gathered.items() if dtype.itemsize == 1} == {n for n in gathered if "_proj" in n}
    for each in (model, peer):
        optimizer = torch.optim.SGD(each.parameters(), 0.05)
        for step in range(3):
            each(**tokens_of(step)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            float8.precompute_float8_dynamic_scale_for_fsdp(each)
    assert_close(list(model.parameters()), [weight + 0 for weight in peer.parameters()], "weights")


@pytest.mark.cpu_only
def test_mixed_precision_matches_fsdp2s_own_float8_all_gather(config):
    ranks.run(2, train_beside_fsdp2, config)


def train_in_a_loop(name, multiple):
    """A layer's input has a scale of each rank's own, so the twin is sharded too, and casts after its all-gathers."""
    step, make, example, options = loops.CASES[name]
    options = {key: value for key, value in (OPTIONS | options).items() if key != "budget"}
    batch = example and {key: own_part(loops.make_batch(torch.Generator()))[key] for key in example}
    models = []
    for gathers in (True, False):
        torch.manual_seed(0)
        models.append(model := converted(make(), gathers=gathers))
        is_tight = multiple and example and "budget" not in loops.CASES[name][3]
        shard_within(model, batch, least_tensor_bytes(model, batch, **options) if is_tight else 2**30, **options)
        run = loops.Run(model, True)
        for _ in range(4):
            step(run)
            run.step()
    assert_close(*(list(model.parameters()) for model in models), "weights")


@pytest.mark.parametrize("name", LOOPS)
def test_any_loop_trains_as_it_does_when_weights_are_cast_after_their_all_gathers(name):
    ranks.run(2, train_in_a_loop, name, len(name) % 2, limit_s=60)


def write_before_a_backward(accumulate):
    """The second backward begins a step, so no forward has cast the shards since the optimizer wrote them."""
    losses = []
    for gathers in (True, False):
        torch.manual_seed(0)
        model = converted(loops.Net(), gathers=gathers)
        zrt.shard(model, own_part(loops.make_batch(torch.Generator())), accumulate=accumulate, **OPTIONS)
        run, optimizer = loops.Run(model, True), torch.optim.AdamW(model.parameters(), 0.05, fused=True)
        first, second = run.loss(), run.loss()
        first.backward()
        optimizer.step()
        optimizer.zero_grad()
        second.backward()
        losses.append(run.loss())
        losses[-1].backward()
        saved = io.BytesIO()
        torch.save(dict(model.named_parameters()), saved)
        assert b"Payload" not in saved.getvalue()
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_that_a_backward_begins_has_the_latest_weights(accumulate):
    ranks.run(2, write_before_a_backward, accumulate)


def generate_between_steps(config, reserve):
    (model, example), (plain, _) = llama(config, precision="fp32"), llama(config, precision="fp32")
    zrt.shard(model, example, **OPTIONS)
    tokens = torch.arange(16)[None]
    for factor in (1.0, 3.0):
        with torch.no_grad():
            for each in (model, plain):
                each.model.layers[1].mlp.up_proj.weight.mul_(factor)
        with zrt.gathered(model, reserve=reserve):
            logits = model(input_ids=tokens.to(ranks.DEVICE)).logits
        assert_close([logits], [plain(input_ids=tokens).logits], "logits")


@pytest.mark.parametrize("count", [1, 3])
def test_generation_sees_the_latest_weights(config, count):
    ranks.run(count, generate_between_steps, config, "1MiB")


def measure(config, path, budget_bytes):
    model, example = llama(config, precision="fp32")
    zrt.shard(model, example, budget=budget_bytes, accumulate=2, **OPTIONS)
    assert_predicted_and_within_budget(measure_peak(model, example, path, micro_batches=2))


@pytest.mark.cpu_only
def test_the_peak_is_the_simulated_one_and_the_all_gathers_are_smaller(config, tmp_path):
    setup = {"gpus": "2xcpu", "seq": 16, "precision": "fp32", "accum": 2, "float8": "tensorwise"}
    prediction = zsim.fit(zsim.Setup(config, **setup))
    assert {each.gathered_dtype for each in prediction.job.graph.parameters} == {"float8_e4m3fn", "float32"}
    ranks.run(2, measure, config, tmp_path / "run.json", int(1.02 * prediction.footprint.peak_device_bytes))


def stop_one_rank_between_steps():
    model = converted(loops.Net(), gathers=True)
    batch = own_part(loops.make_batch(torch.Generator()))
    zrt.shard(model, batch, **OPTIONS | {"timeout": 2})
    model(**batch).backward()
    if rank() == 1:
        time.sleep(8)
    with pytest.raises(zrt.RankError, match="rank 1"):
        model(**batch)


@pytest.mark.cpu_only
def test_the_wait_for_the_scales_has_a_limit_and_names_the_absent_rank():
    ranks.run(2, stop_one_rank_between_steps, limit_s=30)


class ReadsItsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 16))

    def forward(self, inputs):
        return (self.body(inputs) + self.body[0].weight.exp()).sum()


def shard_a_model_that_reads_its_weight():
    model = converted(ReadsItsWeight(), gathers=True)
    with pytest.raises(zrt.InputError, match=r"aten\.exp.*enable_fsdp_float8_all_gather=False"):
        zrt.shard(model, {"inputs": torch.ones(16, 16)}, **OPTIONS)


def test_a_model_that_computes_with_a_float8_weight_outside_its_layer_is_refused():
    ranks.run(1, shard_a_model_that_reads_its_weight)


@pytest.mark.cpu_only
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_zsims_model_of_the_layers_takes_the_memory_of_torchaos_own_on_a_gpu(config, compiles):
    workload = Workload(config, seq=256, float8="tensorwise", gathers_float8=True, compile=compiles)
    model, batch, _, _ = assemble(resolve(config), workload, torch.device("meta"), runs=True)
    unwrap_weights(model)
    own, modelled = capture_step(model, batch), load_graph(workload)
    assert saved_bytes(modelled) == saved_bytes(own)
    assert max(activation_bytes(modelled)) == pytest.approx(max(activation_bytes(own)), rel=0.001)
