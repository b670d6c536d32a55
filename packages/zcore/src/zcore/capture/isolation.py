"""Runs the user's own module objects on fake tensors, and puts everything back afterwards.

A deep copy would not do: hooks, compiled functions and closures would go on pointing at the original.
"""

import contextlib
import copy
import logging
import random
import sys
from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import numpy
import torch
from torch import nn

from zcore.capture import torch_private
from zcore.capture.recorder import Recorder
from zcore.capture.torch_private import FakeTensor
from zcore.capture.workload import Target
from zcore.collector import collector_paused

_DATA: Any = torch.Tensor.data


@contextlib.contextmanager
def replaced_tensors(model: nn.Module, replace: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """In this context, each module works on a copy of its attributes in which every tensor has been replaced."""

    def copied(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return replace(value)
        if type(value) in (list, tuple, set):
            return type(value)(copied(item) for item in value)
        if isinstance(value, dict):
            duplicate = copy.copy(value)
            duplicate.update({key: copied(item) for key, item in value.items()})
            return duplicate
        return value

    originals = [(module, module.__dict__) for module in model.modules()]
    try:
        for module, attributes in originals:
            object.__setattr__(module, "__dict__", copied(attributes))
        yield
    finally:
        for module, attributes in originals:
            object.__setattr__(module, "__dict__", attributes)


@contextlib.contextmanager
def isolated_process(recorder: Recorder, target: Target, compiles: bool) -> Iterator[None]:
    """Apply the process-wide settings that a capture needs. They and the random generators are restored on exit."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[recorder.device] if recorder.device.type == "cuda" else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.enter_context(torch_private.without_modes())
        stack.enter_context(torch_private.without_saved_tensor_hooks())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if compiles:
            from zcore.capture.compiled import compiled_code  # Inductor takes seconds to import.

            stack.enter_context(compiled_code(recorder))
        elif torch_private.compiler_is_loaded():  # Otherwise nothing has been compiled.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(collector_paused())  # A collection would free cycles at a moment that no real run repeats.
        # transformers takes slower paths that use more memory for a fake tensor, because it cannot read the values. The
        # recorder can often compute them.
        if (imports := sys.modules.get("transformers.utils.import_utils")) is not None:
            stack.enter_context(patch.object(imports, "is_fake_tensor", recorder.is_unknown))
        # An op that fails is reported in one message, without the traceback that fake tensors would log.
        stack.enter_context(patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True))
        stack.enter_context(patch.object(torch.utils, "swap_tensors", _keep_weight))
        stack.enter_context(patch.object(FakeTensor, "__format__", partialmethod(_format, recorder)))
        stack.enter_context(patch.object(FakeTensor, "data", property(_DATA.__get__, _assign_data), create=True))
        stack.enter_context(patch.object(torch, "tensor", _stacking_fakes(torch.tensor)))
        if target == "cpu":  # Checkpointing keeps the generator's state for each block.
            get_state = torch.get_rng_state
            stack.enter_context(
                patch.object(torch, "get_rng_state", lambda: recorder.allocated("rng_state", get_state()))
            )
        elif recorder.device.type == "cpu":
            stack.enter_context(patch.object(torch.autocast, "__init__", _autocast_fakes(torch.autocast.__init__)))
        yield


def _format(tensor: FakeTensor, recorder: Recorder, specification: str) -> str:
    """Format a fake scalar as its value, as a real one is formatted. Some models look up experts by such names.

    The compiler has fake tensors of its own, which have no values, and which it formats for its logs.
    """
    has_value = tensor.dim() == 0 and tensor.fake_mode is recorder.fake_mode
    return format(tensor.item(), specification) if has_value else object.__format__(tensor, specification)


def _assign_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """A weight keeps its memory, so new values are a write to it, as they are in zrt."""
    if not isinstance(tensor, nn.Parameter) or (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        _DATA.__set__(tensor, value)
    elif tensor.untyped_storage() is not value.untyped_storage():
        tensor.data.copy_(value.detach())


def _stacking_fakes(construct: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`torch.tensor` reads scalar tensors through their pointers, which fake ones lack. Qwen2-VL does this."""

    def tensor(data: Any, **options: Any) -> torch.Tensor:
        if isinstance(data, (list, tuple)) and data and all(isinstance(each, FakeTensor) for each in data):
            options = {"dtype": data[0].dtype} | options
            data = [each.item() for each in data]
        return construct(data, **options)

    return tensor


def _keep_weight(weight: torch.Tensor, converted: torch.Tensor) -> None:
    """`Module.to` swaps each fake weight for its conversion, even where that changes nothing."""
    if weight.untyped_storage() is not converted.untyped_storage():
        raise ValueError(
            f"it converts a weight from {weight.dtype} to {converted.dtype} for good, which a sharded weight cannot "
            "follow: train at a precision that needs no conversion"
        )


def _autocast_fakes(initialize: Callable[..., None]) -> Callable[..., None]:
    """Makes a model's own `torch.autocast("cuda")` apply to fake tensors, which claim the CPU."""

    def redirected(self: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        initialize(self, device_type, dtype, *args, **kwargs)

    return redirected
