"""zrt with the real float8 products, 4-bit kernels and compiled code, which only a real GPU runs."""

import json
from importlib.util import find_spec

import pytest
import torch

import ranks
import zrt
from training import OPTIONS, assert_close
from xval.libraries.jobs import MODELS, QLORA
from xval.test_memory import Case, compare, record
from zcore.capture.models import build
from zcore.capture.workload import Workload

pytestmark = [pytest.mark.gpu, pytest.mark.real_gpu("the stand-in runs no float8 product and no Triton kernel")]

SMALL = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "vocab_size": 96, "initializer_range": 0.1}
GATHERED = {"float8": "tensorwise", "gathers_float8": True}


def needs(library, options, name):
    return pytest.param(
        name, options, id=name, marks=pytest.mark.skipif(not find_spec(library), reason=f"no {library}")
    )


KINDS = [
    needs("torchao", GATHERED, "float8"),
    needs("torchao", GATHERED | {"compile": True}, "float8-compiled"),
    needs("bitsandbytes", QLORA | {"lora_targets": ("all-linear",)}, "qlora"),
]


def compare_gradients(config, options):
    # The twin's weights are plain, since the compiler cannot differentiate torchao's wrapper without FSDP2.
    workloads = (
        Workload(config, seq=64, precision="bf16", **options | more) for more in ({}, {"gathers_float8": False})
    )
    (model, example), (plain, _) = (build(workload, "cuda") for workload in workloads)
    zrt.shard(model, example, **OPTIONS | {"precision": "bf16"})
    for step in range(2):
        tokens = torch.randint(96, (1, 64), generator=torch.Generator().manual_seed(step)).cuda()
        for each in (model, plain):
            each(input_ids=tokens, labels=tokens).loss.backward()
        trained = [[weight for weight in each.parameters() if weight.requires_grad] for each in (model, plain)]
        # Compiled code rounds differently with the cast fused in, and one such rounding in float8 is 6% of a value.
        assert_close(
            *([each.grad for each in side] for side in trained), "gradients", 0.1 if "compile" in options else 1e-2
        )
        with torch.no_grad():
            for weight in (*trained[0], *trained[1]):
                weight.mul_(2).add_(2**-7).grad = None


@pytest.mark.parametrize(("name", "options"), KINDS)
def test_gradients_match_those_of_the_same_model_unsharded(name, options, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(SMALL))
    ranks.run(1, compare_gradients, str(config), options)


@pytest.mark.parametrize(("name", "options"), KINDS)
def test_rank_0_of_8_takes_the_simulated_memory(name, options, tmp_path, capsys):
    (config := tmp_path / "config.json").write_text(json.dumps(MODELS["llama-8b"]))
    compare(record(name, "gpu-emulated", tmp_path, Workload(str(config), **options), Case("", 8, None)), capsys)
