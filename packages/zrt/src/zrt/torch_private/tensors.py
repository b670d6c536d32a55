"""Private attributes of tensors and DTensors, and the private calls on CUDA streams and shared CUDA memory."""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map_only as tree_map_only


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or any other tensor itself. Unlike `to_local`, it adds no autograd node."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that has the elements of a DTensor or of a float8 weight, or any other tensor itself."""
    local = local_of(tensor)
    return getattr(local, "_data", local)


def largest_magnitudes(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each tensor's largest absolute value, as one float32 vector. That of an empty tensor is 0."""
    filled = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    return torch.stack(torch._foreach_norm(filled, math.inf)).float()


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a functional collective as a plain tensor, for which the current stream has waited."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def locals_of(shards: Sequence[torch.Tensor]) -> Iterable[torch.Tensor]:
    """`local_of` for each of one model's shards, in a fraction of the time."""
    return map(attrgetter("_local_tensor"), shards) if isinstance(shards[0], DTensor) else shards


def distribute_like(local: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`local` as a DTensor that is placed like `like`, if that is one. `from_local` would take ten times as long."""
    return DTensor(local, like._spec, requires_grad=False) if isinstance(like, DTensor) else local


def unwrapped(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors inside a wrapper subclass, such as quantised optimizer state, or else the tensor itself."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    return [plain for name in tensor.__tensor_flatten__()[0] for plain in unwrapped(getattr(tensor, name))]


version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
"""A counter that grows with each write in place. Each pass reads it for every weight, so it must be quick."""


def replace_data(shard: torch.Tensor, data: torch.Tensor) -> None:
    """Give a parameter other memory and another dtype. Assigning `.data` alone does not reach inside a DTensor."""
    shard.data = data
    if isinstance(shard, DTensor) and isinstance(data, DTensor):
        shard._local_tensor, shard._spec = data._local_tensor, data._spec


def share_local_version(view: torch.Tensor, base: torch.Tensor) -> None:
    """Make a write to the view's local tensor count as one to the base's. DTensor gives each a counter of its own."""
    own, whole = local_of(view), local_of(base)
    if isinstance(view, DTensor) and own.untyped_storage() is whole.untyped_storage():
        view._local_tensor = whole.detach().as_strided(own.shape, own.stride(), own.storage_offset())


def hook_tables(tensor: torch.Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks of `register_hook`, and those of `register_post_accumulate_grad_hook`."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def any_has_hooks(tensors: Sequence[torch.Tensor]) -> bool:
    return any(any(map(attrgetter(name), tensors)) for name in ("_backward_hooks", "_post_accumulate_grad_hooks"))


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy many tensors in one call."""
    if targets:
        torch._foreach_copy_(targets, sources)


def current_raw_stream(device_index: int) -> int:
    """The same as `torch.cuda.current_stream().cuda_stream`, without the cost of building a Stream."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def share_cuda(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """What another process needs to open the storage, less the device's index, which each counts in its own way."""
    return tuple(storage._share_cuda_()[1:])


def open_shared_cuda(device_index: int, handle: tuple[Any, ...]) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = torch.UntypedStorage._new_shared_cuda(device_index, *handle)
    return storage
