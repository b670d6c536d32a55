"""Captures the step that zrt plans for, which may differ from `model(**example).loss.backward()`.

[Note: persistent weights] Some weights do not suit a plan: one that the forward pass writes, and one that only another
branch than the example's reads. These are *persistent*: they are gathered as a micro-batch begins and stay unsharded
until it ends. The plan's graph has no read of them, and counts their memory as a buffer.
"""

import contextlib
import copy
import weakref
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, cast

import torch
from msgspec.structs import replace
from torch import nn
from torch.distributed.tensor import DTensor

from zcore.capture.anchors import tensors_in
from zcore.capture.precision import map_tensors
from zcore.capture.real_recorder import RealWeights
from zcore.capture.step import Axes, Step, capture_step, loss_of
from zcore.capture.workload import OptimizerKind, Precision, Target
from zcore.errors import InputError
from zcore.graph.ir import Graph, Storage
from zrt.torch_private.modules import CALL_OVERRIDE, without_hooks
from zrt.train.modules import snapshot
from zrt.train.outputs import results_in, without_weights

_OUTSIDE_LOSS = (
    "The model returns no loss. The plan assumes that the loop keeps the outputs, and that its loss takes the memory "
    "of a cross-entropy over the largest. Give zrt.shard `step=` to plan for the real one."
)
_GRADIENT_AND_STATE = 4
"""A weight that the example gave no gradient gets one, two moments and a temporary, each the size of its shard."""


class Call:
    """The arguments of one call of the model, or of its submodule `entry`."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], entry: str = "") -> None:
        self.args, self.kwargs, self.entry = args, kwargs, entry

    @classmethod
    def of(cls, example: Any) -> "Call":
        if isinstance(example, Mapping):
            return cls((), example)
        return cls(tuple(example) if isinstance(example, (tuple, list)) else (example,), {})

    def detached(self) -> "Call":
        """The call to keep for later captures. Its tensors are on the host, and hold no graph alive."""

        def on_host(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if tensor.is_meta else tensor.detach().cpu().requires_grad_(tensor.requires_grad)

        return Call(map_tensors(on_host, self.args), map_tensors(on_host, self.kwargs), self.entry)

    def copy(self) -> "Call":
        """A copy that a capture may change, as a model does its cache of keys and values. It shares the tensors."""
        tensors = {id(tensor): tensor for tensor in tensors_in((self.args, self.kwargs))}
        return Call(*copy.deepcopy((self.args, self.kwargs), tensors), self.entry)


def capture_call(
    model: nn.Module,
    call: Call,
    *,
    precision: Precision,
    optimizer: OptimizerKind,
    target: Target,
    keep_outputs: bool,
    real: RealWeights | None,
    axes: Axes,
) -> Graph:
    """The graph of one call and its backward. It has the root's anchors, whichever module is called."""
    kept: list[object] = []
    has_no_loss = False

    def step(root: nn.Module, batch: Any) -> Any:
        nonlocal has_no_loss
        output = root(*batch[0], **batch[1])
        loss = _own_loss(output)
        has_no_loss = loss is None
        if keep_outputs or has_no_loss:
            kept.append(output)
        # The loop may add a loss that a module keeps in an attribute, and its backward may read weights.
        attributes = (value for module in root.modules() for value in vars(module).values())
        scalars = [each for each in attributes if isinstance(each, torch.Tensor) and not each.dim() and each.grad_fn]
        return output if not (scalars or has_no_loss) else sum(scalars, _assumed_loss(output) if loss is None else loss)

    with contextlib.ExitStack() as stack:
        stack.callback(kept.clear)
        stack.callback(snapshot(model))
        if call.entry:
            without_hooks(model)
            vars(model)["forward"] = model.get_submodule(call.entry)
        model.register_forward_hook(lambda module, args, output: without_weights(output))
        # Autocast keeps its casts only of leaves, and in a real pass the modules hold aliases of the leaves.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        graph = capture_step(
            # The reference is weak, so that nothing a capture leaves behind can keep the model alive.
            cast(nn.Module, weakref.proxy(model)),
            (call.args, call.kwargs) if call.args else call.kwargs,
            name=type(model).__name__,
            precision=precision,
            optimizer=optimizer,
            target=target,
            keep_outputs=keep_outputs,
            step=step if call.args else lambda root, batch: step(root, ((), batch)),
            real=real,
            axes=axes or None,
        )
        trains = any(parameter.trainable for parameter in graph.parameters)
        return replace(graph, notes=(*graph.notes, _OUTSIDE_LOSS)) if has_no_loss and trains else graph


def _own_loss(output: Any) -> torch.Tensor | None:
    with contextlib.suppress(InputError):
        if (loss := loss_of(output)).requires_grad:
            return loss
    return None


def _own_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _assumed_loss(output: Any) -> torch.Tensor:
    tensors = sorted((_own_part(each) for each in results_in(output) if each.requires_grad), key=torch.Tensor.numel)
    if not tensors:  # The model is frozen, so its plan has only a forward.
        return torch.zeros((), requires_grad=True)
    *others, largest = tensors
    rows = largest.reshape(-1, largest.shape[-1] if largest.dim() else 1).float()
    loss = nn.functional.cross_entropy(rows, rows.new_zeros(len(rows), dtype=torch.int64))
    return sum((tensor.sum() for tensor in others), loss)


def capture_whole_step(
    model: nn.Module, step: Step, example: Any, options: Mapping[str, Any]
) -> tuple[Graph, Call, int]:
    """The graph of `step` and its backward, its largest call of the model with gradients, and the number of those."""
    calls: list[Call] = []
    real: dict[int, torch.Tensor] = {}

    def run(root: nn.Module, batch: Any) -> Any:
        real.update(zip(map(id, tensors_in(batch)), tensors_in(example), strict=True))
        with root.register_forward_pre_hook(note, with_kwargs=True, prepend=True):
            return step(root, batch)

    def note(_: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            calls.append(Call(*map_tensors(lambda fake: real.get(id(fake), fake), (args, kwargs))))

    def made_real(tensor: torch.Tensor) -> torch.Tensor:
        """The step has computed this argument from the example, so only its shape is known."""
        if type(tensor) is torch.Tensor:
            return tensor
        return torch.zeros(tensor.shape, dtype=tensor.dtype).requires_grad_(tensor.requires_grad)

    graph = capture_step(cast(nn.Module, weakref.proxy(model)), example, name=type(model).__name__, step=run, **options)
    if not calls:
        raise InputError("`step` never calls the model with gradients: it must call `model(...)` and return the loss")
    largest = max(calls, key=lambda call: sum(tensor.numel() for tensor in tensors_in((call.args, call.kwargs))))
    return graph, Call(*map_tensors(made_real, (largest.args, largest.kwargs))), len(calls)


def within_step(graph: Graph, whole: Graph, passes: int, accumulate: int, ranks: int) -> Graph:
    """The graph of one call, with room for all that the whole step holds beside it."""
    own, everything = (activation_bytes(each)[: _model_backward_start(each) + 1] for each in (graph, whole))
    size_bytes = max(max(everything) - max(own), everything[-1] - own[-1], 0)
    graph = replace(graph, notes=tuple(note for note in graph.notes if note != _OUTSIDE_LOSS))
    if passes == 1:
        return during_passes(graph, size_bytes)
    return beside_other_passes(graph, size_bytes, passes, accumulate, ranks)


def beside_other_passes(graph: Graph, others_bytes: int, passes: int, accumulate: int, ranks: int) -> Graph:
    """The graph of one of several passes that each reduce their gradients. The others save `others_bytes` in all.

    Every backward but a step's first begins with the shards' gradients. By then one pass has freed its activations,
    unless the step accumulates, and so has further forward passes.
    """
    gradient_bytes = sum(each.shard_bytes(ranks) for each in graph.parameters if each.gradient is not None)
    freed_bytes = 0 if accumulate > 1 else others_bytes // max(passes - 1, 1)
    return during_passes(graph, others_bytes + max(gradient_bytes - freed_bytes, 0))


def _model_backward_start(graph: Graph) -> int:
    """The first op of the backward that belongs to the model. Later ones hold less beside that call's own tensors."""
    return next((anchor.position for anchor in graph.anchors if anchor.kind == "backward"), len(graph.ops))


def saved_bytes(graph: Graph) -> int:
    """What a forward pass leaves for its backward, with its outputs."""
    return activation_bytes(graph)[max(len(graph.passes()[0]) - 1, 0)]


@contextlib.contextmanager
def outlined(model: nn.Module) -> Iterator[Call]:
    """Within this, each module only reads its own weights and calls its parts, in the order that they were added.

    The graph of that stands for a model that has not yet been called. It has the weights, and no activations.
    """
    restore = snapshot(model)
    try:
        for module in model.modules():
            without_hooks(module)
            vars(module).update({"forward": partial(_read_weights, module), CALL_OVERRIDE: None})
        yield Call((torch.zeros(()),), {})
    finally:
        restore()


def _read_weights(module: nn.Module, total: torch.Tensor) -> torch.Tensor:
    for weight in module.parameters(recurse=False):
        total = total + _own_part(weight).sum(list(range(weight.dim())))  # A float8 weight has no other sum.
    for child in module.children():
        total = nn.Module.__call__(child, total)  # A ParameterList refuses the usual call.
    return total


def written_weights(graph: Graph) -> set[int]:
    weights = graph.weight_storages()
    return {weights[storage] for op in graph.ops for storage in op.writes if storage in weights}


def unread_weights(graph: Graph) -> set[int]:
    read = {storage for op in graph.ops for storage in op.reads}
    return {index for index, parameter in enumerate(graph.parameters) if parameter.storage not in read}


def with_persistent(graph: Graph, persistent: Collection[int], written: Collection[int], ranks: int) -> Graph:
    """The graph to plan for, if these weights are persistent. See [Note: persistent weights]."""
    if not persistent:
        return graph
    storages, size_bytes = {graph.parameters[index].storage for index in persistent}, 0
    for index in persistent:
        parameter = graph.parameters[index]
        # A write-back compares the weight with a copy, and builds the merged weight beside both.
        size_bytes += parameter.gathered_bytes(ranks) * (4 if index in written else 1)
        if parameter.trainable and parameter.gradient is None:
            size_bytes += parameter.gathered_bytes(ranks) + parameter.shard_bytes(ranks) * _GRADIENT_AND_STATE

    def others(indices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(storage for storage in indices if storage not in storages)

    ops = tuple(replace(op, reads=others(op.reads), writes=others(op.writes)) for op in graph.ops)
    return replace(graph, ops=ops, storages=(*graph.storages, Storage(size_bytes, "buffer")))


def during_passes(graph: Graph, size_bytes: int) -> Graph:
    """The graph with a temporary that stands for memory which is in use beside it, but not in the optimizer's step."""
    if size_bytes <= 0:
        return graph
    ops, number = list(graph.ops), len(graph.storages)
    ops[0] = replace(ops[0], creates=(*ops[0].creates, number))
    ops[-1] = replace(ops[-1], frees=(*ops[-1].frees, number))
    return replace(graph, ops=tuple(ops), storages=(*graph.storages, Storage(size_bytes, "temporary")))


def activation_bytes(graph: Graph) -> list[int]:
    """The size of the activations and temporaries that are alive during each op, less any gradients of weights."""

    def total(indices: tuple[int, ...]) -> int:
        return sum(graph.storages[index].size_bytes for index in indices if graph.storages[index].kind != "gradient")

    after = accumulate(total(op.creates) - total(op.frees) for op in graph.ops)
    return [live + total(op.frees) + op.scratch_bytes for live, op in zip(after, graph.ops, strict=True)]
