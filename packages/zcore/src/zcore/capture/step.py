"""Captures one training step of a model, without allocating its weights or activations."""

import contextlib
import re
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast, get_args

import msgspec
import torch
from torch import nn

from zcore.capture import torch_private
from zcore.capture.anchors import AnchorHooks, tensors_in
from zcore.capture.attention import kernel_order
from zcore.capture.checkpointing import find_blocks
from zcore.capture.cuda import gpu_kernels
from zcore.capture.float8 import is_gathered_in_float8
from zcore.capture.four_bit import unpacked_shapes
from zcore.capture.hook_state import restoring_hook_state
from zcore.capture.in_place import restore_in_place, watch_biases
from zcore.capture.isolation import isolated_process, replaced_tensors
from zcore.capture.kernels.scans import fused_scans
from zcore.capture.leaf_modules import mark_leaf_modules
from zcore.capture.notes import some
from zcore.capture.payloads import ONLY_IN_ITS_LAYER, payload_of
from zcore.capture.pointers import raw_kernels
from zcore.capture.precision import autocast_dtype, cast_inputs, map_tensors, weight_dtypes
from zcore.capture.real_recorder import RealRecorder, RealWeights
from zcore.capture.recorder import Recorder
from zcore.capture.scratch import KernelProbes
from zcore.capture.tape import Tape
from zcore.capture.update import update_ops
from zcore.capture.work import dtype_name
from zcore.capture.workload import Attention, OptimizerKind, Precision, Target, require_choice
from zcore.errors import CaptureError, InputError
from zcore.graph.ir import AnchorKind, Graph, GraphAxis, Parameter, StorageKind, WeightDtype
from zcore.graph.lint import lint

Step = Callable[[Any, Any], Any]
"""Is given the model and a batch, and returns the loss."""
Axes = Mapping[Any, GraphAxis]
"""The process groups in which a model's own collectives run, each with its axis of the mesh."""

_OF_FAKE_TENSORS = re.compile(r"fake|\bmeta\b|subclass|data.?(ptr|pointer)|unsupportedop|work out", re.IGNORECASE)
"""PyTorch has no one type for the errors that only fake tensors raise, so they are known by their words."""


def capture_step(
    model: nn.Module,
    example: Any,
    *,
    precision: Precision = "mixed",
    optimizer: OptimizerKind = "adamw",
    target: Target = "cuda",
    autocast: bool = False,
    keep_outputs: bool = False,
    attention: Attention | None = None,
    name: str = "",
    progress: Callable[[str], None] | None = None,
    step: Step | None = None,
    real: RealWeights | None = None,
    axes: Axes | None = None,
    assumes_libraries: bool = False,
) -> Graph:
    """Return the Graph of `model(**example).loss.backward()` and the optimizer's step, as `target` would run them.

    The model may be on any device, meta included, and is left as it was. `example` may also be a tensor or a tuple of
    positional arguments. Its values are used where the model looks at them, as with an attention mask. If the caller
    is inside `torch.autocast` for the target, so is the forward pass. `attention` names the fused kernel to prefer; by
    default that is the one that this process's GPU prefers. `step(model, example)` may take the place of the call.
    With `real`, the step runs on those weights and on the example's own values, instead of on fake tensors.
    With `axes`, the weights may be DTensors, and the graph is this rank's own program with its collectives.
    With `assumes_libraries`, the model gets the kernels of libraries that are not installed here.
    """
    require_choice("optimizer", optimizer, OptimizerKind)
    require_choice("target", target, Target)
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    name = name or type(model).__name__
    autocast = autocast and precision == "mixed"
    on_fake_gpu = target == "cuda" and real is None
    start = partial(_Step, model, name, precision, autocast, target, progress or (lambda _: None), real, axes)
    run = start(compiles=on_fake_gpu and _all_by_inductor(model))
    with contextlib.ExitStack() as stack:
        kernel_notes: list[str] = []
        if on_fake_gpu:
            stack.enter_context(kernel_order(attention))
            kernel_notes = stack.enter_context(fused_scans(model, assumes_libraries))
        try:
            tape = run.record(step or call_model, example, keep_outputs)
        except InputError as error:
            if not run.compiles:
                raise
            run = start(compiles=False)
            tape = run.record(step or call_model, example, keep_outputs)
            run.notes.append(f"The compiler's code could not be captured ({error}).")
    restore_in_place(tape)
    leaves, notes = mark_leaf_modules(model, tape, run.parameters, run.compiles)

    storages, ops, anchors = tape.freeze()
    parameters = [msgspec.structs.replace(p, gradient=tape.gradients.get(i)) for i, p in enumerate(run.parameters)]
    first_update, update = update_ops(parameters, storages, optimizer, target)
    if unused := [parameter.name for parameter in parameters if parameter.trainable and parameter.gradient is None]:
        notes.append(f"This batch gives {some(unused)} no gradient, and so no optimizer state.")
    batch, seq = batch_and_seq(example)
    graph = Graph(
        name=name,
        storages=tuple(storages),
        parameters=tuple(parameters),
        ops=tuple(ops),
        anchors=tuple(anchors),
        first_update=first_update,
        update=update,
        batch=batch,
        seq=seq,
        notes=(*kernel_notes, *run.notes, *notes),
        leaf_modules=tuple(leaves),
        blocks=run.blocks,
    )
    try:
        lint(graph)
    except InputError as error:
        raise CaptureError(f"cannot capture {name}, whose step is not one forward and one backward: {error}") from None
    return graph


def loss_of(output: Any) -> torch.Tensor:
    """Return the scalar loss in what a model returned: itself, its `loss`, or its first item."""
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif isinstance(output, (tuple, list)) and output and not hasattr(output, "loss"):
        loss = output[0]
    else:
        loss = getattr(output, "loss", output)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else "no loss"
        raise InputError(
            f"the model returned {found}: it must return a scalar loss or an object with `.loss`. "
            "Put the labels in the batch, or wrap the model in a module that computes the loss"
        )
    return loss


def _all_by_inductor(model: nn.Module) -> bool:
    compiled = list(filter(torch_private.is_compiled, model.modules()))
    return bool(compiled) and all(map(torch_private.is_compiled_by_inductor, compiled))


@dataclass
class _Step:
    """One run of forward and backward under the Recorder."""

    _model: nn.Module
    _name: str
    _precision: Precision
    _autocast: bool
    _target: Target
    _progress: Callable[[str], None]
    _real: RealWeights | None
    _axes: Axes | None
    compiles: bool
    """Compiled modules run as Inductor's code. Otherwise they run eagerly."""

    def __post_init__(self) -> None:
        self.notes: list[str] = []
        self.parameters: list[Parameter] = []
        self._thread = ThreadPoolExecutor(1)
        self._probes = KernelProbes(self._thread)
        probes = self._probes if self._target == "cpu" else None
        if self._axes is not None and self._real is None:
            from zcore.capture.mesh_recorder import MeshRecorder  # DTensor is slow to import.

            self._recorder: Recorder = MeshRecorder(probes, self._axes)
        else:
            self._recorder = Recorder(probes) if self._real is None else RealRecorder(probes, self._real)
        self._fakes: dict[int, torch.Tensor] = {}
        self._weights: list[torch.Tensor] = []
        self.blocks = tuple(find_blocks(self._model))

    def record(self, step: Step, example: Any, keep_outputs: bool) -> Tape:
        recorder = self._recorder
        with contextlib.ExitStack() as stack:
            stack.enter_context(restoring_hook_state(self._model))
            stack.enter_context(isolated_process(recorder, self._target, self.compiles))
            stack.enter_context(self._thread)
            stack.callback(self._probes.trim_heap)
            self._replace_weights()
            batch = map_tensors(partial(self._fake_for, "batch"), example)
            stack.enter_context(replaced_tensors(self._model, partial(self._fake_for, "buffer")))
            hooks = AnchorHooks(self._model, self._anchor, self._hooked_modules())
            stack.callback(hooks.remove)
            for index, weight in enumerate(self._weights):
                if weight.requires_grad:
                    weight.register_post_accumulate_grad_hook(partial(recorder.claim_gradient, index))
                    hooks.watch_gradient(index, weight)
            stack.enter_context(watch_biases(recorder.tape))
            if self._real is None:
                stack.enter_context(raw_kernels(recorder, self._target))
                if self._target == "cuda":
                    stack.enter_context(gpu_kernels())
            try:
                with recorder.watching():
                    self._run(step, batch, keep_outputs)
            except InputError:
                raise
            except Exception as error:
                has_guessed = any(op.guessed for op in recorder.tape.ops())
                kind = CaptureError if has_guessed or _OF_FAKE_TENSORS.search(repr(error)) else InputError
                raise kind(self._explain(error)) from error
            self.notes += self._probes.notes()
            return recorder.finish()

    def _run(self, step: Step, batch: Any, keep_outputs: bool) -> None:
        dtype = torch.bfloat16 if self._autocast else autocast_dtype(self._target)
        device_type = self._recorder.device.type
        try:
            with torch.autocast(device_type, dtype, enabled=dtype is not None):
                output = step(self._model, cast_inputs(batch, self._precision, self._autocast))
        finally:
            torch.clear_autocast_cache()  # Leaving an autocast that is nested in the caller's does not clear the cache.
        loss = loss_of(output)
        if not loss.requires_grad:
            raise InputError(f"the loss of {self._name} depends on no trainable weight: unfreeze some, or add adapters")
        if isinstance(output, Mapping) and not {"past_key_values", "cache"}.isdisjoint(output):
            self.notes.append(
                "The model keeps a key-value cache, which training does not need. It is counted; "
                "set `model.config.use_cache = False` to save it."
            )
        if not self._model.training:
            self.notes.append("The model is in evaluation mode, so dropout and checkpointing may be off.")
        if not keep_outputs:
            del output
        self._recorder.in_backward = True
        with torch.autocast(device_type, enabled=False):
            loss.backward()

    def _hooked_modules(self) -> list[str]:
        """A hook within a compiled module would be traced."""
        modules = dict(self._model.named_modules())
        compiled = [name for name, module in modules.items() if self.compiles and torch_private.is_compiled(module)]
        within = tuple(f"{name}." if name else "" for name in compiled)
        return [name for name in modules if not name or not name.startswith(within)]

    def _replace_weights(self) -> None:
        names: dict[int, list[str]] = {}
        for name, weight in self._model.named_parameters(remove_duplicate=False):
            if isinstance(weight, nn.parameter.UninitializedParameter):
                raise InputError(f"{name} has no shape yet: run the lazy module once before it is captured")
            names.setdefault(id(weight), []).append(name)
        dtypes = weight_dtypes(self._model, self._precision, self._autocast)
        packed = unpacked_shapes(self._model)
        in_float8 = {id(module.weight) for module in self._model.modules() if is_gathered_in_float8(module)}
        for name, weight in self._model.named_parameters():
            compute, shard = (cast(WeightDtype, dtype_name(dtype)) for dtype in dtypes[name])
            if compute not in (known := get_args(WeightDtype)):
                raise InputError(f"{name} is of dtype {compute}: weights must be one of {', '.join(known)}")
            payload = payload_of(weight)
            fake = self._recorder.substitute_for(
                weight, "parameter", payload.dtype if payload else dtypes[name].compute
            )
            number, storages = self._recorder.number(fake), self._recorder.tape.storages
            payload_dtype = "float8_e4m3fn" if id(weight) in in_float8 else None
            if payload is not None:
                fake = payload.unsharded(fake, self._fake_for("buffer", payload.scale), dtypes[name].compute)
                payload_dtype = dtype_name(payload.dtype)
            fake.requires_grad_(weight.requires_grad)
            vars(fake).update(vars(weight))
            torch_private.mark_as_parameter(fake)
            storages[number] = msgspec.structs.replace(storages[number], parameter=len(self.parameters))
            self._fakes[id(weight)] = fake
            self._weights.append(fake)
            shape = tuple(torch_private.local(fake).shape)
            parameter = Parameter(tuple(names[id(weight)]), shape, compute, shard, number, weight.requires_grad)
            whole_shape = None if shape == fake.shape else tuple(fake.shape)
            self.parameters.append(
                msgspec.structs.replace(
                    parameter,
                    whole_shape=whole_shape,
                    ep=self._recorder.ep_of(fake),
                    payload_dtype=cast(WeightDtype | None, payload_dtype),
                    unpacked_shape=packed.get(id(weight)),
                )
            )

    def _fake_for(self, kind: StorageKind, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._fakes:
            fake = self._recorder.substitute_for(tensor, kind)
            self._fakes[id(tensor)] = fake.requires_grad_(tensor.requires_grad)
        return self._fakes[id(tensor)]

    def _anchor(self, kind: AnchorKind, module: str, occurrence: int, parameter: int | None) -> None:
        self._recorder.anchor(kind, module, occurrence, parameter)
        if module in self.blocks and kind in ("enter", "backward") and occurrence == 0:
            self._progress(f"capturing {'forward' if kind == 'enter' else 'backward'}: {module}")

    def _explain(self, error: Exception) -> str:
        recorder = self._recorder
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        names = {id(module): name for name, module in self._model.named_modules()}
        callers = [names[id(owner)] for frame in frames if id(owner := frame.f_locals.get("self")) in names]
        module = callers[-1] if callers else recorder.last_call.module if recorder.last_call else ""
        where = f"{module or 'the root module'} ({type(self._model.get_submodule(module)).__name__})"
        if recorder.failure is not None and recorder.failure[0] is error:
            op = recorder.failure[1]
        else:
            libraries = (Path(torch.__file__).parent, Path(__file__).parent)
            lines = traceback.extract_tb(error.__traceback__)
            own = [line for line in lines if not any(map(Path(line.filename).is_relative_to, libraries))] or lines
            op = f"`{own[-1].line}` ({Path(own[-1].filename).name}, line {own[-1].lineno})"
        reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        if isinstance(error.__cause__, ValueError):  # `Module.to` wraps the error of `_keep_weight` in this way.
            reason += f": {error.__cause__}"
        if isinstance(error, NotImplementedError) and any(parameter.payload_dtype for parameter in self.parameters):
            reason += f". {ONLY_IN_ITS_LAYER}"
        phase = "backward" if recorder.in_backward else "forward"
        return f"cannot capture {self._name}: in the {phase} of {where}, {op} raised {type(error).__name__}: {reason}"


def call_model(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, (tuple, list)) else model(batch)


def batch_and_seq(example: Any) -> tuple[int, int]:
    """Read the batch size and sequence length from a matrix of token ids, or else from a (batch, steps, features)
    tensor.
    """
    tensors = [tensor for tensor in tensors_in(example) if tensor.dim()]
    if isinstance(example, Mapping) and isinstance(example.get("input_ids"), torch.Tensor):
        tensors.insert(0, example["input_ids"])
    if not tensors:
        return 1, 1
    first = tensors[0]
    return first.shape[0], first.shape[1] if first.dim() == (3 if first.is_floating_point() else 2) else 1
