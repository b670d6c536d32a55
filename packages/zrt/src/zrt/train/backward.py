"""Follows one call of `backward` or `autograd.grad`, which may run through several forward passes.

Autograd runs the latest forward's nodes first, so the passes come one after another. Each that followed the plan gets a
micro-batch of its own. Any other is run on demand, and so is the rest of that backward.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from zcore.graph.ir import AnchorKind
from zrt.errors import StepError
from zrt.torch_private.dispatch import (
    after_backward,
    backward_id,
    keeps_graph,
    running_node,
    will_run,
    without_dispatch_modes,
    without_subclass_overrides,
)
from zrt.torch_private.tensors import any_has_hooks, hook_tables
from zrt.train.aliases import Aliases
from zrt.train.passes import ForwardPass, Passes, Phase

_HIGHER_ORDER = (
    "zrt cannot differentiate through a weight's gradient, which is reduced over the ranks: pass create_graph=True "
    "only where `inputs` has no parameter, as for a gradient penalty"
)
_IS_OUTPUT = "zrt.is_output"


def mark_outputs(outputs: Sequence[torch.Tensor]) -> None:
    """Mark the nodes at which the backward of a forward pass usually begins."""
    for output in outputs:
        node: Any = output.grad_fn
        node.metadata[_IS_OUTPUT] = True


class _ThroughAutograd:
    """Hands the reduced gradients to autograd, for a backward that names its inputs or has hooks on parameters.

    Until then each `.grad` is set aside, so that this backward's gradients are reduced apart from earlier ones. So are
    the hooks, which autograd would otherwise call with None.
    """

    def __init__(self, shards: Sequence[torch.Tensor]) -> None:
        self._shards = shards
        self._reduced: dict[int, torch.Tensor] | None = None
        self._hooks = {index: [(table, dict(table)) for table in hook_tables(s)] for index, s in enumerate(shards)}
        self._earlier = self._swap([None] * len(shards))
        for tables in self._hooks.values():
            for table, _ in tables:
                table.clear()

    def take(self, parameters: Sequence[int]) -> list[torch.Tensor | None]:
        """Call this once the step has ended."""
        if self._reduced is None:
            self._reduced = {index: each for index, each in enumerate(self._swap(self._earlier)) if each is not None}
            self._earlier = []
        self._restore_hooks([index for index in parameters if index in self._reduced])
        return [self._reduced.pop(index, None) for index in parameters]

    def close(self, *, failed: bool) -> None:
        """Deliver what autograd has not asked for, as when every weight lies within a reentrant checkpoint."""
        everything = range(len(self._shards))
        pairs = [(s, g) for s, g in zip(self._shards, self.take(everything), strict=True) if g is not None]
        self._restore_hooks(everything)
        if pairs and not failed:
            with without_subclass_overrides():
                torch.autograd.backward([shard for shard, _ in pairs], [gradient for _, gradient in pairs])

    def _restore_hooks(self, parameters: Sequence[int]) -> None:
        for index in parameters:
            for table, hooks in self._hooks.pop(index, ()):
                table.update(hooks)

    def _swap(self, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        with without_subclass_overrides():
            before = [shard.grad for shard in self._shards]
            for shard, gradient in zip(self._shards, gradients, strict=True):
                shard.grad = gradient
        return before


class Backward:
    def __init__(self, passes: Passes, aliases: Aliases, on_end: Any) -> None:
        """Make this in the first hook that a backward reaches. `on_end` is called when it has ended or raised."""
        self.uses_leaves = not aliases.has_chosen_inputs()
        self._passes, self._on_end = passes, on_end
        self._id, self._keeps_graph, self._builds_graph = backward_id(), keeps_graph(), torch.is_grad_enabled()
        self.forward: ForwardPass | None = None
        self._visited: list[int] = []
        self._accumulations: defaultdict[int, int] = defaultdict(int)
        self._through_autograd: _ThroughAutograd | None = None
        self._has_ended = False
        passes.watchdog.check()
        if self._builds_graph and aliases.is_wanted():
            raise StepError(_HIGHER_ORDER)
        self._is_stale = passes.has_stale_weights() or bool(passes.gradients.cleared())
        with without_subclass_overrides():
            has_hooks = any_has_hooks(passes.weights.shards)
        if has_hooks or not self.uses_leaves:
            if passes.gradients.is_open:
                passes.agree_on("hand gradients to autograd in the middle of a step")
                passes.leave_plan()
            self._through_autograd = _ThroughAutograd(passes.weights.shards)
        if passes.calls.unwrap():
            passes.learner.note_change("a module that was compiled")
        passes.phase = Phase.BACKWARD
        passes.announce("in backward")
        callback = partial(self._end)
        # Autograd tells nobody when a backward raises, but it does drop the callbacks that it never ran.
        weakref.finalize(callback, self._dropped).atexit = False
        after_backward(callback)

    def reach(self, forward: ForwardPass) -> None:
        """The running node belongs to this forward pass."""
        passes = self._passes
        if forward is not self.forward:
            with without_dispatch_modes(), torch.no_grad():
                self._switch_to(forward)
        if passes.on_demand.is_active or forward.is_unusual:
            passes.reads.watch_backward(partial(self._watch_results, forward) if self._builds_graph else None)

    def at_output(self, forward: ForwardPass) -> None:
        self.reach(forward)
        passes = self._passes
        if not passes.on_demand.is_active:
            with passes.at("backward"):
                passes.executor.advance(passes.executor.hook_order.backward_start)
        elif "" in passes.hooks.compiled:
            passes.on_demand.need(passes.hooks.compiled[""])

    def at_anchor(self, forward: ForwardPass, kind: AnchorKind, module: str, occurrence: int) -> None:
        node = running_node()
        if forward is not self.forward and node is not None and _IS_OUTPUT not in node.metadata:
            forward.is_unusual = True  # The backward has begun partway through the model.
        self.reach(forward)
        if not (self._passes.on_demand.is_active or forward.is_unusual) and self._strays(
            forward, kind, module, occurrence
        ):
            forward.is_unusual = True
            self.reach(forward)
        self._passes.follow_anchor(forward, kind, module, occurrence)

    def accumulate(self, parameter: int, gradient: torch.Tensor) -> None:
        """Do what autograd does for a leaf."""
        leaf = self._passes.weights.all[parameter].unsharded
        with without_dispatch_modes():
            gradient = gradient.detach().to_dense()
            leaf.grad = gradient.contiguous() if leaf.grad is None else leaf.grad + gradient
        self.gradient_arrived(parameter)

    def gradient_arrived(self, parameter: int) -> None:
        passes = self._passes
        leaf = passes.weights.all[parameter].unsharded
        if leaf.grad is None:
            return
        if hooks := passes.weights.all[parameter].memory.gradient_hooks:
            for hook in dict.fromkeys(hooks.values()):
                hook(leaf)
        if not passes.on_demand.is_active:
            if parameter in passes.micro_batches.persistent_gradients:
                passes.gradients.mark_used(parameter)
                return
            if not passes.executor.is_late(parameter):
                occurrence = self._accumulations[parameter]
                self._accumulations[parameter] += 1
                if passes.profiler is None:
                    return passes.executor.gradient_arrived(parameter, occurrence)
                with passes.at("gradient", "", occurrence):
                    return passes.executor.gradient_arrived(parameter, occurrence)
            gradient, leaf.grad = leaf.grad, None
            self.depart()
            leaf.grad = gradient
        passes.on_demand.reduce(parameter)

    def depart(self) -> None:
        """The backward needs a weight, or has a gradient, where the plan has none."""
        with without_dispatch_modes(), torch.no_grad():
            self._passes.agree_on("run a backward that differs from the example's")
            self._begin_on_demand(within_pass=True)
        self._passes.learner.note_late_departure()
        self._passes.reads.watch_backward(None)

    def reduced_gradients(self, parameters: Sequence[int]) -> Sequence[torch.Tensor | None]:
        """Autograd adds a penalty's gradients to the shards' next, so the reduce-scatters must have ended by then."""
        if backward_id() == self._id:
            with without_dispatch_modes():
                self._end_pass()
                if self._through_autograd is not None:
                    self._passes.micro_batches.finish()
                    self._passes.phase = Phase.IDLE
                    return self._through_autograd.take(parameters)
        return [None] * len(parameters)

    def _strays(self, forward: ForwardPass, kind: AnchorKind, module: str, occurrence: int) -> bool:
        """Whether the rest of this backward may read weights that the plan has resharded, or never gathers."""
        executor = self._passes.executor
        if kind == "backward" and module in executor.hook_order.outside_loss:
            return True
        overdue = executor.overdue_at(executor.hook_order.calls.get((kind, module, occurrence), 0))
        with without_subclass_overrides():
            nodes = [forward.aliases.tensors[index].grad_fn for index in overdue]
        return any(node is not None and will_run(node) for node in nodes)

    def _switch_to(self, forward: ForwardPass) -> None:
        passes = self._passes
        batches, learner = passes.micro_batches, passes.learner
        forward.is_unusual |= forward.number in self._visited
        self._visited.append(forward.number)
        if not passes.on_demand.is_active:
            self._end_pass()
            if forward.number == passes.awaited and not self._is_stale and not self._builds_graph:
                batches.begin_backward()
            else:
                passes.agree_on("run the backward of an earlier forward pass")
                if batches.is_open or self._is_stale:
                    passes.leave_plan()
                follows = forward.hook_order is passes.executor.hook_order and learner.entry is not None
                if follows and learner.fits(passes.overlap) and not self._builds_graph:
                    batches.begin()
                    passes.executor.skip_forward()
                    batches.begin_backward()
                else:
                    self._begin_on_demand(within_pass=False)
        passes.awaited, self.forward, self._is_stale = None, forward, False
        self._accumulations.clear()
        if (versions := passes.weights.versions()) != forward.versions:
            # Autograd then refuses a saved weight that has changed, as it does without sharding.
            triples = zip(forward.aliases.tensors, forward.versions, versions, strict=True)
            torch.autograd.graph.increment_version([alias for alias, before, now in triples if before != now])
        passes.hooks.anchors.reset(passes.listener_for(forward), forward.calls)
        passes.enter(Phase.BACKWARD, forward.aliases)

    def _begin_on_demand(self, *, within_pass: bool) -> None:
        passes = self._passes
        passes.begin_on_demand(within_pass=within_pass)
        trainable = zip(passes.weights.trainable(), passes.weights.all, strict=True)
        passes.gradients.open(
            [index for index, (now, weight) in enumerate(trainable) if now or weight.unsharded.requires_grad]
        )

    def _watch_results(self, forward: ForwardPass, gradients: Sequence[torch.Tensor | None], _: object) -> None:
        """The graph that `create_graph` builds reads weights too, so its own backward has to run on demand."""
        again = ForwardPass(-forward.number, forward.aliases, None, forward.versions, calls=forward.calls)
        for gradient in gradients:
            if gradient is not None and gradient.grad_fn is not None:
                gradient.register_hook(partial(self._passes.output_hook, again))

    def _end_pass(self) -> None:
        passes = self._passes
        if passes.on_demand.is_active:
            passes.on_demand.finish()
            passes.gradients.end_step(lambda: None)
        elif self.forward is not None:
            with passes.at("end"):
                passes.micro_batches.end()
        self.forward = None

    def _end(self) -> None:
        passes = self._passes
        self._end_pass()
        if self._through_autograd is not None:
            passes.micro_batches.finish()
        if self._keeps_graph:
            passes.overlap = max(passes.overlap, 2)
        else:
            passes.unfinished = {
                number: each for number, each in passes.unfinished.items() if number not in self._visited
            }
        self._close(failed=False)
        reduces_always = self._through_autograd is not None
        passes.learner.note_backward(passes.overlap, passes.on_demand.reduced, reduces_always=reduces_always)
        passes.announce("past backward")

    def _dropped(self) -> None:
        passes = self._passes
        if not self._has_ended and passes.phase is not Phase.CLOSED:
            if passes.on_demand.is_active:
                passes.on_demand.abandon()
                passes.gradients.end_step(lambda: None)
            self._close(failed=True)
            passes.watchdog.raised(f"{passes.count}/backward", "raised in backward: see its own output")

    def _close(self, *, failed: bool) -> None:
        self._has_ended, self.forward = True, None
        self._passes.reads.end_backward()
        self._on_end()
        self._passes.pause()
        if self._through_autograd is not None:
            self._through_autograd.close(failed=failed)
