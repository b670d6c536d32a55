"""Float8 and QLoRA on their real libraries, beside the same model unsharded. `nox -s libraries` installs those."""

import json

import pytest
import torch
from torch import nn

import ranks
import zrt
from training import OPTIONS, assert_close, least_tensor_bytes, needs, rank, shard_within, size, unsharded
from zcore.capture.models import build
from zcore.capture.workload import Workload

CONFIG = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 4, "vocab_size": 96, "initializer_range": 0.2}
QLORA = {"lora": 4, "lora_targets": ("all-linear",), "quantize": "nf4"}


def train(config, options, folder):
    workload = Workload(config, seq=16, precision="fp32", target="cpu", **options)
    (model, example), (plain, _) = build(workload, "cpu"), build(workload, "cpu")
    shard_within(model, example, least_tensor_bytes(model, example, **OPTIONS), **OPTIONS)
    optimizers = [torch.optim.SGD([p for p in each.parameters() if p.requires_grad], 0.05) for each in (model, plain)]
    before = [unsharded(weight).clone() for weight in model.parameters() if weight.requires_grad]
    for step in range(2):
        batches = torch.randint(96, (size(), 1, 16), generator=torch.Generator().manual_seed(step))
        model(input_ids=batches[rank()], labels=batches[rank()]).loss.backward()
        # A float8 scale depends on the whole batch, so the twin takes the ranks' batches one at a time.
        for tokens in batches:
            (plain(input_ids=tokens, labels=tokens).loss / size()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step == 0:
            zrt.save(folder, model, optimizers[0])
            zrt.load(folder, model, optimizers[0])
    trained = [[p for p in each.parameters() if p.requires_grad] for each in (model, plain)]
    assert_close(trained[0], [getattr(p, "_tensor", p) for p in trained[1]], "weights")
    assert not any(torch.equal(unsharded(new), old) for new, old in zip(trained[0], before, strict=True))


@pytest.mark.parametrize(
    "options",
    [
        needs("torchao", {"float8": "tensorwise"}, "tensorwise"),
        needs("torchao", {"float8": "tensorwise", "gathers_float8": True}, "wrapped"),
        needs("torchao", {"float8": "rowwise", "checkpointing": "full"}, "rowwise"),
        needs("bitsandbytes", QLORA, "qlora"),
        needs("bitsandbytes", QLORA | {"checkpointing": "full"}, "qlora-checkpointed"),
    ],
)
def test_training_matches_the_same_model_unsharded(options, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(CONFIG))
    ranks.run(2, train, str(config), options, tmp_path / "checkpoint")


class Wrapper(torch.Tensor):
    def __tensor_flatten__(self):
        return ["inner"], None


def shard_an_unknown_subclass():
    model = nn.Linear(4, 4)
    model.weight = nn.Parameter(model.weight.detach().as_subclass(Wrapper))
    with pytest.raises(zrt.InputError, match="weight is a Wrapper, which zrt cannot shard"):
        zrt.shard(model, **OPTIONS)


def test_a_weight_of_an_unknown_subclass_is_refused_and_not_silently_converted():
    ranks.run(1, shard_an_unknown_subclass)
