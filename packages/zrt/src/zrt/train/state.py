"""Turns whatever the training loop does with the model into passes, which follow the plan wherever they can.

The plan is a fast path. A forward pass follows it until it reads a weight that the plan has not gathered, and then goes
on on demand. A forward that comes before the last one's backward closes that one's micro-batch, and the backward later
gathers again what it needs. When such a step repeats, learning.py plans for it.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from zcore.capture.anchors import Listener, hook_results
from zcore.capture.payloads import ONLY_IN_ITS_LAYER
from zcore.capture.precision import cast_inputs
from zcore.capture.real_recorder import RealRecorder
from zcore.capture.recorder import Recorder
from zcore.capture.torch_private import without_modes, without_saved_tensor_hooks
from zcore.errors import InputError
from zcore.graph.ir import AnchorKind
from zrt.distributed.group import Group
from zrt.distributed.watchdog import Watchdog
from zrt.errors import RankError, StepError, describe
from zrt.offload.offloader import Offloader
from zrt.torch_private.dispatch import (
    in_backward,
    running_recorder,
    set_lowest_mode,
    without_dispatch_modes,
    without_subclass_overrides,
)
from zrt.torch_private.storage import was_closed
from zrt.torch_private.tensors import version_of
from zrt.train.aliases import Aliases, AliasSet
from zrt.train.backward import Backward, mark_outputs
from zrt.train.batches import Batches
from zrt.train.calls import Calls
from zrt.train.capturing import Call
from zrt.train.device_memory import take_cublas_workspaces
from zrt.train.executor import Executor
from zrt.train.gradients import Gradients
from zrt.train.learning import Learner, Sharer
from zrt.train.module_hooks import ModuleHooks
from zrt.train.modules import keep_weights_in_place, snapshot
from zrt.train.optimizer_state import LoadedState
from zrt.train.out_of_memory import StepStart
from zrt.train.outputs import results_in, without_weights
from zrt.train.passes import ForwardPass, Passes, Phase, StepProfiler
from zrt.train.planning import PlannedJob, Request
from zrt.train.replicas import Replicas
from zrt.train.shards import set_watched
from zrt.train.streams import Streams
from zrt.train.unshard_reshard import UNGATHERED
from zrt.train.weights import Weights

_NOTHING = contextlib.nullcontext()
_RAW_READS = frozenset({"data_ptr", "tolist", "numpy", "to_local", "redistribute"})
"""These read a tensor's memory without the dispatcher."""

ForwardRunner = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Calls a model's own `forward` with the given positional and keyword arguments."""


class TrainingState:
    """Where the model is within a step. It hooks the model's modules, but does not keep the model alive."""

    def __init__(
        self,
        model: nn.Module,
        planned: PlannedJob,
        example: Call | None,
        request: Request,
        *,
        group: Group,
        streams: Streams,
        weights: Weights,
        gradients: Gradients,
        executor: Executor,
        watchdog: Watchdog,
        offloader: Offloader | None,
        profiler: StepProfiler | None,
        share: Sharer,
    ) -> None:
        self.batches = Batches(request.precision, planned.device)
        if example is not None:
            self.batches.reset(model.forward, example)
        self._model, self._offloader, self._profiler = weakref.ref(model), offloader, profiler
        self._precision = request.precision
        self.replicas = Replicas(weights.all, group, watchdog)
        self._learner = Learner(
            planned, example and example.detached(), request, weights, self.batches, group, watchdog.fail, share
        )
        self._passes = Passes(
            learner=self._learner,
            calls=Calls(model, self._forward),
            hooks=ModuleHooks(model, weights, self._listener_for(None)),
            weights=weights,
            gradients=gradients,
            executor=executor,
            group=group,
            streams=streams,
            watchdog=watchdog,
            need=self._need,
            listener_for=self._listener_for,
            output_hook=self._output_gradient,
        )
        self._current: ForwardPass | None = None
        self._latest: ForwardPass | None = None
        """A copy, which does not keep the pass among the unfinished ones."""
        self._backward: Backward | None = None
        self._was_training = model.training
        self._between_steps = True
        self._has_departed = False
        self._rearrangements = 0
        self._step_start: StepStart | None = None
        self._inference: ForwardRunner | None = None
        self._trainable: list[bool] = []
        self._hooked_leaves: set[int] = set()
        self._loaded_state = LoadedState()
        self._handles = [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before_optimizer)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after_optimizer)),
        ]
        for index, weight in enumerate(weights.all):
            weight.memory.on_use = partial(self._use_resharded, index)
        self._make_aliases()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded model cannot be copied or pickled: use its state_dict, or copy it before zrt.shard")

    def attach(self) -> None:
        """Begin to follow the model's calls."""
        self._hook_modules()
        self._passes.calls.wrap()

    @property
    def planned(self) -> PlannedJob:
        return self._learner.planned

    @property
    def in_inference(self) -> bool:
        return self._inference is not None

    @property
    def is_between_passes(self) -> bool:
        return self._passes.phase is Phase.IDLE and not self.in_inference

    @contextlib.contextmanager
    def inference(self, runner: ForwardRunner) -> Iterator[None]:
        """Within this context, `runner` runs the model's forward passes, outside the plan."""
        self._inference, self._step_start = runner, None
        try:
            yield
        finally:
            self._inference = None

    def finish_step(self) -> None:
        """End the step here, however few of its micro-batches have run. Every rank must do the same."""
        self._passes.finish_step("end a step before its last backward")

    def cast_payloads(self) -> None:
        """Prepare the float8 weights for all-gathers outside a step. Every rank must do the same."""
        self._passes.transfers.cast_payloads()

    def change_plan(self, planned: PlannedJob) -> None:
        """Call this on every rank, outside the passes."""
        passes, before = self._passes, self.planned.plan
        self._learner.change_plan(planned)
        if planned.plan is not before:
            # A forward pass may still await its backward, which then gathers on demand.
            passes.agree_on("make room for another model")
            passes.leave_plan()
            self._follow_changes()
            self._switch()
            passes.calls.wrap()

    def close(self) -> None:
        passes = self._passes
        passes.phase, self._step_start = Phase.CLOSED, None
        self._current = self._latest = self._backward = None
        for handle in self._handles:
            handle.remove()
        passes.hooks.anchors.remove()
        passes.weights.close()
        # Hooks on outputs that the caller still holds refer to this object, and must keep nothing else alive.
        vars(passes).clear()
        passes.phase = Phase.CLOSED
        del self.replicas, self._learner, self._offloader, self._aliases, self._profiler

    def uses_leaves(self) -> bool:
        backward = self._backward
        return (backward if backward is not None and backward.forward else self._reach_latest()).uses_leaves

    def receive(self, parameter: int, gradient: torch.Tensor) -> None:
        self._reach_latest().accumulate(parameter, gradient)

    def reduced_gradients(self, parameters: Sequence[int]) -> Sequence[torch.Tensor | None]:
        return self._backward.reduced_gradients(parameters) if self._backward else [None] * len(parameters)

    def _forward(self, entry: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        passes = self._passes
        if self._inference is not None and not entry:
            return self._inference(call, args, kwargs)
        if self._inference is not None or passes.phase is not Phase.IDLE:
            if passes.phase is Phase.BACKWARD:  # The caller has checkpointed the whole model.
                args, kwargs = self.batches.place((args, kwargs))
            return call(*args, **kwargs)
        if (recorder := running_recorder()) is not None:
            return self._within_capture(recorder, entry, call, args, kwargs)
        training = torch.is_grad_enabled()
        passes.watchdog.begin_pass(training=training)
        passes.count += 1
        passes.announce("in forward" if training else "in evaluation")
        moment = "checks"
        try:
            forward = self._begin(Call(args, kwargs, entry), training)
            moment = "forward"
            output = self._run(forward, call, args, kwargs)
        except BaseException as error:
            if passes.on_demand.is_active:
                passes.on_demand.abandon()
            if training and (stopped := self._current) is not None:
                # A hook may raise only to cut the forward short, and a backward may then follow.
                stopped.is_unusual = True
                self._await_backward(stopped, [])
            passes.pause()
            if was_closed(error):
                error.add_note(f"A weight {UNGATHERED}.")
            if isinstance(error, NotImplementedError) and any(weight.payload for weight in passes.weights.all):
                error.add_note(ONLY_IN_ITS_LAYER)
            verb = "refused its batch" if isinstance(error, InputError) else "raised in forward"
            passes.watchdog.raised(f"{passes.count}/{moment}", f"{verb}: {describe(error)}")
            raise
        finally:
            self._current = None
            self._passes.reads.results = None
            self._listen(None)
        passes.pause()
        passes.announce("past forward")
        return output

    def _within_capture(self, recorder: Recorder, entry: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Another model's step calls this one, as a student's does its teacher. This one's weights are not its cost."""
        passes, model = self._passes, self._model()
        assert model is not None
        if isinstance(recorder, RealRecorder):
            with without_modes():
                return self._forward(entry, call, args, kwargs)
        restore, passes.phase = snapshot(model), Phase.PLANNING
        passes.weights.use(
            [w.as_split(torch.empty((), dtype=w.dtype).expand(w.parameter.shape)) for w in passes.weights.all]
        )
        try:
            return call(*cast_inputs(args, self._precision), **cast_inputs(kwargs, self._precision))
        finally:
            restore()
            passes.weights.use(passes.weights.shards)
            passes.phase = Phase.IDLE

    def _begin(self, call: Call, training: bool) -> ForwardPass:
        """Choose between the plan and gathering on demand."""
        passes, learner, model = self._passes, self._learner, self._model()
        batches = passes.micro_batches
        assert model is not None
        passes.phase = Phase.PLANNING
        is_stale = self._follow_changes() or passes.has_stale_weights()
        learns = training or (learner.compares_batches and self._only_evaluates(call))
        shapes = self.batches.new_shapes(call) if learns and call.entry == learner.entry else None
        grown = shapes is not None and learner.needs_larger_plan(model, call)
        is_due = learns and learner.is_due(between_steps=self._between_steps and not batches.in_step)
        interrupts = batches.is_open or is_stale or not training or bool(passes.gradients.cleared())
        leaves = batches.in_step and interrupts
        others = passes.unfinished
        reports = []
        if leaves or grown or is_due or others or call.entry != learner.entry or (learns and learner.compares_batches):
            action = f"{'begin another forward pass' if training else 'evaluate'} of {call.entry or 'the model'}"
            if batches.is_open:
                action += " without a backward"
            alive = [number for number, each in others.items() if each()]
            reports = passes.agree_on(action, [leaves, grown, alive, shapes])
            leaves, grown = (any(report[place] for report in reports) for place in (0, 1))
            passes.unfinished = {n: each for n, each in others.items() if any(n in report[2] for report in reports)}
        if leaves or grown or is_due:
            passes.leave_plan()
        if self._trainable != passes.weights.trainable():
            self._add_masters()
            self._make_aliases()
        if grown or is_due:
            self._replan(model, call, grown)
        for theirs in filter(None, (report[3] for report in reports)):
            self.batches.allow_shapes(theirs)
        if training:
            passes.overlap, self._between_steps = len(passes.unfinished) + 1, False
        follows = call.entry == learner.entry and (not training or learner.fits(passes.overlap))
        if not batches.in_step:
            self._begin_step(training)
        passes.profiler = self._profiler if training and follows and not passes.unfinished else None
        if passes.profiler is not None:
            passes.profiler.begin()
        if follows:
            batches.begin()
        else:
            passes.begin_on_demand()

        taken = [forward.aliases for each in passes.unfinished.values() if (forward := each())]
        aliases = self._aliases.set_besides(taken if training else ())
        hook_order = passes.executor.hook_order if follows else None
        forward = ForwardPass(passes.count, aliases, hook_order, passes.weights.versions())
        if training and follows:
            self.batches.check_autocast()
            forward.is_unusual = self.batches.has_other_gradients(call) or model.training != self._was_training
        self._has_departed = call.entry != learner.entry
        return forward

    def _only_evaluates(self, call: Call) -> bool:
        """A frozen model never trains, so it learns from its other calls, except those of a token in generation."""
        is_trained = any(self._trainable) or any(weight.parameter.trainable for weight in self._passes.weights.all)
        return not is_trained and call.kwargs.get("past_key_values") is None

    def _run(self, forward: ForwardPass, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        passes, training = self._passes, torch.is_grad_enabled()
        executor, on_demand, reads = passes.executor, passes.on_demand, passes.reads
        self._current, reads.results = forward, [] if training else None
        for seen in (on_demand.read, on_demand.written, on_demand.reduced):
            seen.clear()
        self._listen(forward)
        passes.enter(Phase.FORWARD, forward.aliases)
        versions = _versions(forward.aliases)
        args, kwargs = self.batches.place((args, kwargs))
        with self._offloader.forward(training) if self._offloader else _NOTHING:
            try:
                if on_demand.is_active:
                    set_lowest_mode(reads, active=True)
                    on_demand.need(passes.hooks.compiled.get("", ()))
                else:
                    with passes.at("enter"):
                        executor.advance(executor.hook_order.forward_start)
                output = without_weights(call(*args, **kwargs))
            finally:
                if on_demand.is_active:
                    set_lowest_mode(reads, active=False)
            if not on_demand.is_active:
                with passes.at("exit"):
                    executor.advance(executor.hook_order.forward_end)
                if self._learner.compares_paths and any(passes.agree_on("end a forward pass", False)):
                    self._go_on_demand()
            self._refuse_lost_writes(forward.aliases, versions)
            if on_demand.is_active:
                on_demand.finish()
        passes.watchdog.check()
        self._learner.note_forward(departed=self._has_departed, read=on_demand.read, written=on_demand.written)
        # A frozen model's forward is an evaluation, unless its inputs need gradients.
        outputs = [tensor for tensor in results_in((output, reads.results)) if tensor.grad_fn is not None]
        if training and (outputs or any(self._trainable)):
            self._await_backward(forward, outputs)
        elif forward.hook_order is not None:
            passes.micro_batches.end_forward()
        return output

    def _go_on_demand(self) -> None:
        assert self._current is not None
        self._current.hook_order, self._has_departed = None, True
        self._passes.begin_on_demand(within_pass=True)

    def _need(self, read: Sequence[int], written: Sequence[int], *, evict: bool = True) -> None:
        """An op is about to read these weights."""
        passes = self._passes
        if not passes.on_demand.is_active:
            if all(passes.weights.all[index].memory.is_unsharded for index in read):
                return
            if self._backward is not None:
                self._backward.depart()
            else:
                with without_dispatch_modes(), torch.no_grad():
                    # Ranks may need different weights at different points, so each first runs the plan's whole forward.
                    passes.executor.advance(passes.executor.hook_order.forward_end)
                    passes.agree_on("end a forward pass", True)
                    self._go_on_demand()
        passes.on_demand.need(read, written, evict=evict)

    def _use_resharded(self, parameter: int, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Most such calls only read a dtype or a shape. The dispatch mode sees those that need the values."""
        passes = self._passes
        if passes.phase not in (Phase.FORWARD, Phase.BACKWARD):
            return func(*args, **kwargs)
        if func.__name__ in _RAW_READS:
            # The kernel may have been given other weights' addresses already.
            self._need([parameter], (), evict=False)
        set_lowest_mode(passes.reads, active=True)
        try:
            return func(*args, **kwargs)
        finally:
            if not passes.on_demand.is_active and passes.phase is Phase.FORWARD:
                set_lowest_mode(passes.reads, active=False)

    def _refuse_lost_writes(self, aliases: AliasSet, before: list[int]) -> None:
        after, weights = _versions(aliases), self._passes.weights.all
        if after == before and not any(map(attrgetter("memory.data_views"), weights)):
            return
        through_data = [weight.memory.take_data_writes() for weight in weights]
        kept = {*self.planned.written, *self._passes.on_demand.pending_writes}
        for index, weight in enumerate(self._passes.weights.all):
            if (after[index] != before[index] or through_data[index]) and index not in kept:
                raise StepError(
                    f"{weight.parameter.name} was written in a forward pass, where the example's forward does not "
                    "write it, and the write is lost. Give zrt.shard an example that writes it too, or write it "
                    "between passes. A write cannot be by `set_`"
                )

    def _follow_changes(self) -> bool:
        """Notice what the user's code has done to the model, and return whether the step has to end here."""
        passes, model = self._passes, self._model()
        assert model is not None
        was_overridden = passes.calls.unwrap()
        passes.weights.check(model)
        is_recompiled, has_new_hooks = passes.hooks.survey(model)
        if was_overridden or is_recompiled or self._rearrangements != passes.weights.rearrangements:
            self._rearrangements = passes.weights.rearrangements
            self._learner.note_change("the model's new modules")
            self._hook_modules()
            return True
        if has_new_hooks:
            self._hook_modules()
        if (trainable := passes.weights.trainable()) == self._trainable:
            return False
        if any(now and not each.parameter.trainable for now, each in zip(trainable, passes.weights.all, strict=True)):
            self._learner.note_change("weights that were unfrozen")
        return True

    def _add_masters(self) -> None:
        passes = self._passes
        for trainable, weight in zip(passes.weights.trainable(), passes.weights.all, strict=True):
            if trainable and not weight.parameter.trainable:
                weight.unfreeze(with_master=self._precision == "mixed")
                passes.transfers.forget_tables()
                passes.gradients.forget_pending()

    def _make_aliases(self) -> None:
        weights = self._passes.weights
        self._trainable = weights.trainable()
        with without_subclass_overrides():
            self._aliases = Aliases(weights.all, self, self.planned.device)
        for index, weight in enumerate(weights.all):
            if self._trainable[index] and index not in self._hooked_leaves:
                self._hooked_leaves.add(index)
                hook = partial(self._leaf_gradient, index)
                self._handles.append(weight.unsharded.requires_grad_().register_post_accumulate_grad_hook(hook))

    def _replan(self, model: nn.Module, call: Call, grown: bool) -> None:
        passes = self._passes
        with torch.inference_mode(False):
            planned = self._learner.replan(model, call, passes.real_weights, grown=grown)
        if planned is not None:
            self._was_training = model.training
            for weight, parameter in zip(passes.weights.all, planned.graph.parameters, strict=True):
                weight.parameter = parameter
            self._switch()

    def _switch(self) -> None:
        passes, self._profiler = self._passes, None
        if self._learner.entry is not None:
            with passes.watchdog.in_order(), torch.inference_mode(False), torch.no_grad():
                passes.executor.switch(passes.executor.compile(self.planned.plan, self.planned.graph))
        self._adopt()

    def _adopt(self) -> None:
        self._passes.micro_batches.adopt(self.planned)
        self._passes.micro_batches.empty_cache()
        self._hook_modules()

    def _hook_modules(self) -> None:
        """Call this with the calls unwrapped."""
        passes, model = self._passes, self._model()
        assert model is not None
        planned = self._profiler.modules if self._profiler else passes.executor.hook_order.modules
        passes.hooks.install(model, () if self._learner.entry is None else planned)
        passes.calls.find(model)
        keep_weights_in_place(model)

    def _begin_step(self, training: bool) -> None:
        passes = self._passes
        steps = passes.micro_batches.steps
        if training and self.replicas.begin_step():
            passes.agree_on("compare its weights with the other replicas'")
            self.replicas.compare()
        if training and self._offloader is not None:
            self._offloader.prepare_step()
        if steps == 1:
            passes.micro_batches.empty_cache()
        if self._profiler is not None and steps >= self.planned.profile_steps:
            profiler, self._profiler = self._profiler, None
            try:
                with torch.inference_mode(False), torch.no_grad():
                    self._learner.planned = profiler.replan(passes.executor)
            except RankError as error:
                raise passes.watchdog.fail(error) from None
            self._adopt()
        if training and self.planned.device.type == "cuda":
            if self._step_start is None and steps == 0:
                with without_saved_tensor_hooks(), without_modes():  # The caller may be within a checkpoint.
                    take_cublas_workspaces(self.planned.device)
            self._step_start = StepStart(self.planned, is_first=steps == 0)

    def _await_backward(self, forward: ForwardPass, outputs: Sequence[torch.Tensor]) -> None:
        passes = self._passes
        forward.calls = passes.hooks.anchors.calls()
        passes.awaited = None if forward.hook_order is None else forward.number
        passes.unfinished[forward.number] = weakref.ref(forward)
        self._latest = ForwardPass(**vars(forward))
        mark_outputs(outputs)
        hook_results(outputs, partial(self._output_gradient, forward))

    def _listen(self, forward: ForwardPass | None) -> None:
        self._passes.hooks.anchors.reset(self._listener_for(forward), {})

    def _listener_for(self, forward: ForwardPass | None) -> Listener:
        return partial(self._anchor, forward)

    # The hooks of a module that is compiled with others are traced with it, and the tracer must stop short of this.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _anchor(self, forward: ForwardPass | None, kind: AnchorKind, module: str, occurrence: int, _: object) -> None:
        if forward is None:  # A part of the model was called on its own, or by a capture.
            return
        if forward is self._current:
            if not in_backward():
                self._passes.follow_anchor(forward, kind, module, occurrence)
        elif in_backward():
            # The loss need not pass through the model's outputs, nor reach them first.
            self._running_backward().at_anchor(forward, kind, module, occurrence)

    def _output_gradient(self, forward: ForwardPass, gradient: torch.Tensor) -> None:
        self._running_backward().at_output(forward)

    def _leaf_gradient(self, parameter: int, leaf: torch.Tensor) -> None:
        if self._backward is not None:
            self._backward.gradient_arrived(parameter)

    def _reach_latest(self) -> Backward:
        """A gradient may arrive before any other hook has fired, from a loss that a module has kept in an attribute."""
        backward = self._running_backward()
        if backward.forward is None and self._latest is not None:
            backward.reach(self._latest)
        return backward

    def _running_backward(self) -> Backward:
        if self._passes.phase is Phase.CLOSED:
            raise StepError("the sharded model was dropped before its backward: keep the module")
        if self._current is not None:
            raise StepError(
                "the model runs a backward through its own weights within its forward, which zrt cannot follow: "
                "call `backward` or `autograd.grad` after the model has returned"
            )
        if self._backward is None:
            self._backward = Backward(self._passes, self._aliases, self._end_backward)
        return self._backward

    def _end_backward(self) -> None:
        self._backward, self._between_steps = None, True
        self._listen(None)

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        """A closure runs the passes within the optimizer's step, as Lightning's does, and the update comes after it."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._before_update(optimizer)

        def run_closure(*given: Any, **named: Any) -> Any:
            self._after_optimizer(optimizer)
            result = closure(*given, **named)
            self._before_update(optimizer)
            return result

        return (
            ((args[0], run_closure, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": run_closure})
        )

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        passes = self._passes
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        in_step = passes.phase is Phase.IDLE and passes.micro_batches.in_step
        if in_step and not set(map(id, parameters)).isdisjoint(map(id, passes.weights.shards)):
            passes.finish_step("step its optimizer before the step's last backward")
        self._loaded_state.meet(optimizer)
        for parameter in parameters:
            set_watched(parameter, False)

    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                set_watched(parameter, True)


def _versions(aliases: AliasSet) -> list[int]:
    with without_subclass_overrides():
        return list(map(version_of, aliases.tensors))
