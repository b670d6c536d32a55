"""Weights that are tensor subclasses: torchao's float8 wrappers and bitsandbytes' packed 4-bit weights.

A 4-bit weight is sharded and all-gathered as the bytes that it is. Its scales hang on it as an attribute, which every
rank keeps whole, as under FSDP. A float8 weight is sharded as the plain tensor within its wrapper.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from zcore.capture.extras import optional
from zcore.capture.payloads import Payload
from zcore.capture.torch_private import local
from zcore.errors import InputError
from zrt.torch_private.modules import parameter_table

_FLOAT8_WRAPPER = "WeightWithDynamicFloat8CastTensor"


class Float8Payload(Payload):
    """Stands in for torchao's wrapper of one weight, and calls the two methods that FSDP2 would call on it."""

    def __init__(self, wrapper: Any) -> None:
        settings = wrapper.__tensor_flatten__()[1]
        self._class, self._config = type(wrapper), settings["mm_config"]
        empty = self._class(torch.empty(0, device="cpu"), self._config, settings["dtype"])
        super().__init__(settings["dtype"], partial(_after_all_gather, empty))

    def of_shard(self, shard: torch.Tensor) -> torch.Tensor:
        """The wrapper is given the scale, so it needs no mesh over which to find one."""
        wrapper = self._class(shard, self._config, self.dtype, self.scale)
        payload: torch.Tensor = wrapper.fsdp_pre_all_gather(None)[0][0]
        return payload


def _after_all_gather(wrapper: Any, payloads: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    weight: torch.Tensor = wrapper.fsdp_post_all_gather((payloads,), (scale,), dtype)[0]
    return weight


def set_scales(payloads: Sequence[Payload], amaxes: torch.Tensor) -> None:
    """`amaxes` has the largest absolute value of each whole weight."""
    amax_to_scale = optional("torchao.float8.float8_utils", "A float8 all-gather").amax_to_scale
    scales = {dtype: amax_to_scale(amaxes, dtype) for dtype in {payload.dtype for payload in payloads}}
    for index, payload in enumerate(payloads):
        # A pass that awaits its backward may have saved the scale, so autograd must not count this as a write.
        payload.scale.data.copy_(scales[payload.dtype][index])


def unwrap_weights(model: nn.Module) -> None:
    """Leave only weights that zrt can shard without changing what the model computes, or refuse the model."""
    plain: dict[torch.Tensor, nn.Parameter] = {}
    for name, weight in model.named_parameters():
        kind = type(local(weight)).__name__
        if kind == _FLOAT8_WRAPPER and not isinstance(weight, DTensor):
            plain[weight] = nn.Parameter(_inner_tensor(weight), weight.requires_grad)
            Float8Payload(weight).attach_to(plain[weight])
        elif kind == "Int8Params" or hasattr(local(weight), "__tensor_flatten__"):
            raise InputError(
                f"{name} is a {kind}, which zrt cannot shard. It takes plain weights, bitsandbytes' 4-bit ones, and "
                "torchao's float8 training, which beside tensor parallelism needs enable_fsdp_float8_all_gather=False"
            )
        elif kind == "Params4bit" and getattr(weight, "quant_state", None) is None:
            raise InputError(f"{name} is not quantised yet, which bitsandbytes does as it moves to a device: move it")
    for table in map(parameter_table, model.modules()):
        table.update({key: plain[weight] for key, weight in table.items() if weight in plain})


def move_scales(model: nn.Module, device: torch.device) -> None:
    for weight in model.parameters():
        if (state := getattr(weight, "quant_state", None)) is not None:
            state.to(device)


def _inner_tensor(wrapper: Any) -> torch.Tensor:
    inner: torch.Tensor = getattr(wrapper, wrapper.__tensor_flatten__()[0][0])
    return inner.detach()
