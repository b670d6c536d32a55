"""Gives an unsharded weight its memory after an all-gather, and frees (reshards) it after use.

Autograd saves views of a weight in forward and reads them in backward, and the weight may be resharded and gathered to
another address in between. So the tensor and its storage stay the same objects for the whole run, and only the memory
behind the storage changes. The plan says when: a Wait unshards, and a Reshard frees.

Normally the storage is pointed at the gathered bytes, which needs PyTorch's private layout of a storage. If that is
unknown, the storage is resized as FSDP2 does it, and the bytes are copied in. That takes a copy's time and memory, and
reading a resharded weight may then crash the process instead of raising.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from zcore.capture.anchors import tensors_in
from zcore.graph.ir import Parameter
from zrt.errors import StepError
from zrt.torch_private.dispatch import without_subclass_overrides
from zrt.torch_private.storage import MovableStorage, can_move_storage
from zrt.torch_private.tensors import memory_of, version_of
from zrt.train.arena import Buffer, bytes_of

UNGATHERED = (
    "was read while it was resharded, through a view that was kept from earlier or by code that zrt cannot follow. "
    "Read the weight from its module where it is used, or give zrt.shard an example that takes this path"
)
_ON_USE = "_zrt_on_use"
_DATA: Any = torch.Tensor.data

UseHandler = Callable[[Any, Any, dict[str, Any]], Any]
"""Calls a torch function that was given a resharded weight, with these positional and keyword arguments."""


class _Alias(torch.Tensor):
    """What a weight's aliases have in common. Autograd counts no write through `.data`, so this does."""

    __torch_function__ = nn.Parameter.__torch_function__

    @property
    def data(self) -> torch.Tensor:
        view: torch.Tensor = _DATA.__get__(self)
        vars(self)[_ON_USE].data_views.append(view)
        return view

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise StepError("a forward pass gave a weight data of another shape or dtype: do that before zrt.shard")
        if memory_of(value).untyped_storage() is not memory_of(self).untyped_storage():
            self.data.copy_(value.detach())

    def requires_grad_(self, mode: bool = True) -> Self:
        if mode != self.requires_grad:
            raise StepError("a forward pass froze or unfroze a weight: do that between passes, or use `.detach()`")
        return self

    def register_post_accumulate_grad_hook(self, hook: Callable[[torch.Tensor], None]) -> RemovableHandle:
        """transformers adds one in a forward pass, to sum a norm's gradient over the tensor-parallel ranks.

        It adds it again whenever the module holds another tensor, so a hook counts once however often it is added.
        """
        hooks = vars(self)[_ON_USE].gradient_hooks
        hooks[(handle := RemovableHandle(hooks)).id] = hook
        return handle


class _Resharded(_Alias):
    """A weight's aliases have this class while it has no memory. A weight that is gathered costs its ops nothing."""

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        weight = next(tensor for tensor in tensors_in((args, kwargs)) if type(tensor) is cls)
        with without_subclass_overrides():
            return vars(weight)[_ON_USE].on_use(func, args, kwargs or {})


class _UnshardedParameter(_Alias, nn.Parameter):
    pass


class _ReshardedParameter(_Resharded, nn.Parameter):
    pass


class _UnshardedPart(DTensor, _Alias):
    """The alias of a weight that tensor or expert parallelism has split."""


class _ReshardedPart(_Resharded, DTensor):
    """DTensor's own methods reach its local tensor without `__torch_function__`."""

    def to_local(self, **kwargs: Any) -> Any:
        return self.__torch_function__(DTensor.to_local, (), (self,), kwargs)

    def redistribute(self, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(DTensor.redistribute, (), (self, *args), kwargs)


class _Classes(NamedTuple):
    plain: type[torch.Tensor]
    unsharded: type[torch.Tensor]
    resharded: type[torch.Tensor]


@functools.cache
def _classes_for(kind: type[torch.Tensor]) -> _Classes:
    """A kind other than these two is what a tensor subclass's `fsdp_post_all_gather` has returned."""
    if kind is torch.Tensor:
        return _Classes(nn.Parameter, _UnshardedParameter, _ReshardedParameter)
    if kind is DTensor:
        return _Classes(DTensor, _UnshardedPart, _ReshardedPart)
    name = kind.__name__
    return _Classes(
        kind, type(f"_Unsharded{name}", (kind, _Alias), {}), type(f"_Resharded{name}", (_Resharded, kind), {})
    )


class UnshardedMemory:
    """The memory behind one unsharded weight. It begins resharded."""

    def __init__(self, parameter: Parameter, ranks: int, device: torch.device) -> None:
        dtype: torch.dtype = getattr(torch, parameter.gathered_dtype)
        self._size_bytes = parameter.numel * dtype.itemsize
        self._storage: MovableStorage | None = None
        if can_move_storage():
            self._storage = MovableStorage(self._size_bytes, device, f"{parameter.name} {UNGATHERED}")
            self.tensor = self._storage.tensor(parameter.shape, dtype)
        else:
            self.tensor = torch.empty(parameter.shape, dtype=dtype, device=device)
            self.tensor.untyped_storage().resize_(0)
        self.buffer = Buffer(parameter.gathered_bytes(ranks), device)
        """The weight is gathered into this when the plan gives it no place in the arena."""
        self.is_unsharded = False
        self.on_use: UseHandler = lambda func, args, kwargs: func(*args, **kwargs)
        self.data_views: list[torch.Tensor] = []
        self._aliases: list[torch.Tensor] = []
        self.gradient_hooks: OrderedDict[int, Callable[[torch.Tensor], None]] = OrderedDict()
        """The hooks that the model has put on an alias, for when its unsharded gradient has been accumulated."""
        self._classes = _classes_for(torch.Tensor)
        self._is_compiled = False

    def set_compiled(self, is_compiled: bool) -> None:
        """Call this while the weight is resharded. The compiler must see plain parameters."""
        self._is_compiled = is_compiled

    def take_data_writes(self) -> bool:
        """Whether the weight has been written through `.data` since the last call."""
        views, self.data_views = self.data_views, []
        return any(map(version_of, views))

    def add_alias(self, alias: torch.Tensor) -> None:
        """From now on, a use of `alias` while the weight is resharded goes to `on_use`."""
        vars(alias)[_ON_USE], self._classes = self, _classes_for(type(alias))
        alias.__class__ = self._unsharded_class() if self.is_unsharded else self._classes.resharded
        self._aliases.append(alias)

    def forget_aliases(self) -> None:
        for alias in self._aliases:
            alias.__class__ = self._classes.plain
            del vars(alias)[_ON_USE]
        self._aliases.clear()

    def unshard(self, memory: torch.Tensor, offset_bytes: int) -> None:
        """Make the weight readable. An all-gather has put it in `memory`, which must stay alive until `reshard`."""
        if self._storage is not None:
            self._storage.open(memory.data_ptr() + offset_bytes)
        else:
            self.tensor.untyped_storage().resize_(self._size_bytes)
            bytes_of(self.tensor, 0, self._size_bytes).copy_(bytes_of(memory, offset_bytes, self._size_bytes))
        self.is_unsharded = True
        for alias in self._aliases:
            alias.__class__ = self._unsharded_class()

    def _unsharded_class(self) -> type[torch.Tensor]:
        return self._classes.plain if self._is_compiled else self._classes.unsharded

    def reshard(self) -> None:
        """Free the weight. Its range of the arena may be reused, and its own buffer goes back to the allocator."""
        if self._storage is not None:
            self._storage.close()
        else:
            self.tensor.untyped_storage().resize_(0)
        if self.buffer.memory is not None:
            self.buffer.free()
        self.is_unsharded = False
        for alias in self._aliases:
            alias.__class__ = self._classes.resharded
