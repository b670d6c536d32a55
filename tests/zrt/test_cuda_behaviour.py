"""What CUDA, cuDNN, NCCL and a real network do differently, mimicked on CPU ranks."""

import contextlib
import threading
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode

import architectures
import ranks
import zrt
from training import Twins, rank
from zrt.distributed.group import Group
from zrt.train.batches import Batches
from zrt.train.runtime import runtime_of


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 6, batch_first=True)

    def forward(self, inputs):
        return SimpleNamespace(loss=self.lstm(inputs)[0].square().mean())


def move_weights(module, *_):
    """As cuDNN's flattening does."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.set_(weight.clone())


def train_a_recurrent_model():
    torch.manual_seed(0)
    twins = Twins((Recurrent(), {"inputs": torch.randn(4, 3, 5)}))
    with mock.patch.object(nn.RNNBase, "flatten_parameters", move_weights):
        twins.train(3)


def test_an_rnn_trains_although_cudnn_would_flatten_its_weights():
    ranks.run(2, train_a_recurrent_model)


def train_with_cudnn():
    torch.manual_seed(0)
    twins = Twins((Recurrent(), {"inputs": torch.randn(4, 3, 5)}))
    for _ in range(3):
        # The unsharded twin runs on the CPU, from whose gradients cuDNN's differ by about 1e-5.
        twins.backward(tolerance=1e-3)
        twins.assert_same_gradients(1e-3)
        twins.step()


@pytest.mark.gpu
@pytest.mark.real_gpu("the stand-in's cuDNN neither lays out nor runs an RNN")
def test_an_rnn_trains_on_cudnn():
    ranks.run(1, train_with_cudnn)


def move_a_weight_in_forward():
    twins = Twins("mlp")
    twins.sharded.layers[0].register_forward_pre_hook(move_weights)
    with pytest.raises(zrt.StepError, match=r"layers\.0\.weight was written in a forward pass.*`set_`"):
        twins.backward()


def test_a_weight_that_is_given_other_memory_is_refused_before_it_is_stale():
    ranks.run(2, move_a_weight_in_forward)


class SlowAppends:
    """A TCPStore's `append` returns before the server has it. Here it arrives with the thread's next request."""

    def __init__(self, store):
        self._store, self._unsent = store, threading.local()

    def append(self, *arguments):
        self._unsent.arguments = arguments

    def __getattr__(self, name):
        if arguments := vars(self._unsent).pop("arguments", None):
            self._store.append(*arguments)
        return getattr(self._store, name)


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Linear(4, 4), nn.Linear(4, 4)
        self.skips = False

    def forward(self, inputs):
        hidden = self.always(inputs)
        return SimpleNamespace(loss=(hidden if self.skips else self.sometimes(hidden)).square().mean())


def skip_a_layer_with_slow_appends():
    torch.manual_seed(0)
    twins = Twins((Optional(), {"inputs": torch.randn(4, 4)}))
    twins.sharded.skips = twins.plain.skips = True
    group = runtime_of(twins.sharded).group
    with mock.patch.object(group, "store", SlowAppends(group.store)) if rank() == 1 else contextlib.nullcontext():
        twins.backward()
    twins.assert_same_gradients()


def test_ranks_agree_that_a_parameter_is_unused_although_an_append_is_slow():
    ranks.run(2, skip_a_layer_with_slow_appends, limit_s=60)


NCCL_TIMEOUT_S = 8


def stall_on_a_group_that_claims_to_be_nccl():
    choose_device = Group.choose_device

    def then_claim_nccl(group, device):
        chosen, group.backends = choose_device(group, device), {"cpu": "nccl"}
        return chosen

    model, batch = architectures.mlp()
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=NCCL_TIMEOUT_S))
    with mock.patch.object(Group, "choose_device", then_claim_nccl), pytest.warns(UserWarning, match="group's 8 s"):
        zrt.shard(model, batch, device="cpu", group=group, timeout=3600)
    if rank() == 1:
        return time.sleep(NCCL_TIMEOUT_S)
    with pytest.raises(zrt.RankError, match="rank 1 has kept the others waiting for 4 s"):
        model(**batch)


def test_a_stalled_rank_is_named_before_nccls_own_timeout_would_end_the_process():
    ranks.run(2, stall_on_a_group_that_claims_to_be_nccl, limit_s=60)


class LaggingDevice(TorchFunctionMode):
    """Copies to the device run at `catch_up`. One that blocks, or whose source is not pinned, would wait for that."""

    def __init__(self):
        super().__init__()
        self.pinned, self.queued = [], []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.to and args[1:] == (torch.device("cuda"),):
            assert kwargs.get("non_blocking")
            assert any(args[0] is tensor for tensor in self.pinned)
            self.queued.append((torch.empty_like(args[0]), args[0]))
            return self.queued[-1][0]
        pins = kwargs.pop("pin_memory", False)
        result = func(*args, **kwargs)
        self.pinned += [result] * pins
        return result

    def catch_up(self):
        for target, source in self.queued:
            target.copy_(source)


def test_a_batch_goes_to_the_device_without_a_wait_and_may_be_refilled_at_once():
    tokens = torch.arange(4)
    batches = Batches("fp32", torch.device("cuda"))
    with LaggingDevice() as device:
        placed = batches.place({"tokens": tokens})
    tokens.zero_()
    device.catch_up()
    assert placed["tokens"].tolist() == [0, 1, 2, 3]
