"""Finds the weights that each op is about to read, in passes that the plan does not vouch for."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from zcore.capture.anchors import tensors_in
from zcore.capture.recorder import written_by
from zrt.torch_private.dispatch import (
    TorchDispatchMode,
    running_node,
    saved_by_function,
    set_lowest_mode,
    without_subclass_overrides,
)
from zrt.torch_private.tensors import memory_of
from zrt.train.weights import Weight

Need = Callable[[Sequence[int], Sequence[int]], None]
"""Is called with the weights that an op reads, and those of them that it writes."""


class WeightReads(TorchDispatchMode):
    """A dispatch mode that knows a weight by its storage, and so also knows the views of it that autograd has saved."""

    def __init__(self, weights: Sequence[Weight], need: Need) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.results: list[torch.Tensor] | None = None
        """While this is a list, it collects the results of the ops that read weights."""
        self._need = need
        self._storages = [weight.memory.tensor.untyped_storage() for weight in weights]
        self._indices = {id(storage): index for index, storage in enumerate(self._storages)}
        self._handles: dict[Node, list[RemovableHandle]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled modules stay compiled, so that their recomputation saves the same tensors as their forward did."""
        return True

    def weights_in(self, value: object) -> list[int]:
        with without_subclass_overrides():
            dense = (memory_of(tensor) for tensor in tensors_in(value) if tensor.layout is torch.strided)
            found = (self._indices.get(id(tensor.untyped_storage())) for tensor in dense)
            return [index for index in found if index is not None]

    def watch_backward(self, after_node: Callable[..., None] | None) -> None:
        """Call this in a hook. The mode is then active in the running node and in every node that it leads to."""
        set_lowest_mode(self, active=True)
        waiting = [running_node()]
        while waiting:
            if (node := waiting.pop()) is not None and node not in self._handles and not hasattr(node, "route"):
                self._handles[node] = [node.register_prehook(self._before_node)]
                if after_node is not None:
                    self._handles[node].append(node.register_hook(after_node))
                waiting += (following for following, _ in node.next_functions)
        self._before_node(())

    def end_backward(self) -> None:
        for handle in chain.from_iterable(self._handles.values()):
            handle.remove()
        self._handles.clear()

    def _before_node(self, gradients: object) -> None:
        set_lowest_mode(self, active=True)
        # A custom function may launch kernels without the dispatcher, as compiled code and Triton do.
        if (node := running_node()) is not None and (saved := self.weights_in(list(saved_by_function(node)))):
            self._need(saved, ())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if read := self.weights_in((args, kwargs)):
            self._need(read, self.weights_in(written_by(func, args, kwargs)))
        with without_subclass_overrides():
            result = func(*args, **kwargs)
        if read and self.results is not None and not func.is_view:
            self.results += tensors_in(result)
        return result
