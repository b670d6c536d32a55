"""zrt with the real float8 products, 4-bit kernels and compiled code, which only a real GPU runs."""

import json

import pytest
import torch
from torch import nn

import ranks
import zrt
from training import OPTIONS, assert_close, needs
from xval.libraries.jobs import MODELS, QLORA
from xval.test_memory import Case, compare, record
from zcore.capture.models import build
from zcore.capture.workload import Workload

pytestmark = [pytest.mark.gpu, pytest.mark.real_gpu("the stand-in runs no float8 product and no Triton kernel")]

SMALL = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "vocab_size": 96, "initializer_range": 0.1}
GATHERED = {"float8": "tensorwise", "gathers_float8": True}

KINDS = [
    needs("torchao", GATHERED, "float8"),
    needs("torchao", GATHERED | {"compile": True}, "float8-compiled"),
    needs("bitsandbytes", QLORA | {"lora_targets": ("all-linear",)}, "qlora"),
]


def in_bf16(config, device, options):
    model, example = build(Workload(config, seq=64, precision="bf16", target=device, **options), device)
    for weight in model.parameters():
        if weight.dtype is torch.float32:
            torch.utils.swap_tensors(weight, nn.Parameter(weight.detach().bfloat16(), weight.requires_grad))
    return model, example


def compare_gradients(config, options, device):
    model, example = in_bf16(config, device, options)
    # The twin's weights are plain, so its layers cast them after they have read them.
    plain, _ = in_bf16(config, device, options | {"gathers_float8": False})
    zrt.shard(model, example, **OPTIONS | {"precision": "bf16"})
    trained = [[weight for weight in each.parameters() if weight.requires_grad] for each in (model, plain)]
    for step in range(2):
        tokens = torch.randint(96, (1, 64), generator=torch.Generator().manual_seed(step)).to(device)
        for each in (model, plain):
            each(input_ids=tokens, labels=tokens).loss.backward()
        # Flash attention's backward sums in no fixed order, and float8 turns a last bit into a few percent.
        assert_close(*([weight.grad for weight in side] for side in trained), "gradients", 0.02)
        with torch.no_grad():
            for weight in (*trained[0], *trained[1]):
                weight.mul_(2).add_(2**-7).grad = None


@pytest.mark.parametrize("options", KINDS)
def test_gradients_match_those_of_the_same_model_unsharded(options, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(SMALL))
    ranks.run(1, compare_gradients, str(config), options, ranks.DEVICE)


@pytest.mark.parametrize("options", KINDS)
def test_rank_0_of_8_takes_the_simulated_memory(options, request, tmp_path, capsys):
    name = request.node.callspec.id
    (config := tmp_path / "config.json").write_text(json.dumps(MODELS["llama-8b"]))
    compare(record(name, "gpu-emulated", tmp_path, Workload(str(config), **options), Case("", 8, None)), capsys)
