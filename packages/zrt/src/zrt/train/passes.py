"""What the forward and backward passes share: the phase, the plan's position, and the way out of the plan.

[Note: leaving the plan] Ranks that follow the plan never talk to each other outside its collectives. A rank that is
about to do anything else first agrees on it with the others, through the store and not the device. If they do not
answer, they have gone on with the plan, and the watchdog stops all ranks and names this one. So no collective is ever
matched with a different one, and no rank updates its weights from a step that the others did not take.
"""

import contextlib
import dataclasses
import enum
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from zcore.capture.anchors import Listener
from zcore.capture.real_recorder import RealWeights
from zcore.graph.ir import AnchorKind
from zrt.distributed.agreement import Agreement
from zrt.distributed.group import Group
from zrt.distributed.watchdog import LEAVING_PLAN, Watchdog
from zrt.errors import RankError, StepError
from zrt.train.aliases import AliasSet
from zrt.train.calls import Calls
from zrt.train.exchange import Exchange
from zrt.train.executor import Executor
from zrt.train.gradients import Gradients
from zrt.train.hook_order import HookOrder
from zrt.train.learning import Learner
from zrt.train.micro_batches import MicroBatches
from zrt.train.module_hooks import ModuleHooks
from zrt.train.on_demand import OnDemand
from zrt.train.planning import PlannedJob
from zrt.train.streams import Streams
from zrt.train.unplanned import UnplannedTransfers
from zrt.train.weight_reads import Need, WeightReads
from zrt.train.weights import Weights

_NOTHING = contextlib.nullcontext()


class StepProfiler(Protocol):
    """What training needs of `zrt.profiling`, which measures the first steps and then plans again."""

    modules: set[str]
    """The modules whose hooks the profiler needs."""

    def begin(self) -> None: ...

    def at(self, kind: AnchorKind, module: str, occurrence: int) -> contextlib.AbstractContextManager[None]: ...

    def replan(self, executor: Executor) -> PlannedJob: ...


class Phase(enum.Enum):
    IDLE = enum.auto()
    """No pass is running, and modules hold shards. In mid-step, some weights and gradients may be unsharded."""
    FORWARD = enum.auto()
    """Modules hold unsharded weights."""
    BACKWARD = enum.auto()
    """Modules hold unsharded weights, which recomputation reads."""
    PLANNING = enum.auto()
    """The model may be called by a capture."""
    CLOSED = enum.auto()


@dataclasses.dataclass(eq=False)
class ForwardPass:
    """The hooks in autograd's graph refer to this, so it lives for as long as a backward is possible."""

    number: int
    aliases: AliasSet
    hook_order: HookOrder | None
    """That of the plan which the pass followed to its end, if any."""
    versions: list[int]
    is_unusual: bool = False
    """The pass has differed from the example's, so its backward may read weights that the plan has not gathered."""
    calls: dict[str, int] = dataclasses.field(default_factory=dict)


class Passes:
    def __init__(
        self,
        *,
        learner: Learner,
        calls: Calls,
        hooks: ModuleHooks,
        weights: Weights,
        gradients: Gradients,
        executor: Executor,
        group: Group,
        streams: Streams,
        watchdog: Watchdog,
        need: Need,
        listener_for: Callable[[ForwardPass], Listener],
        output_hook: Callable[[ForwardPass, torch.Tensor], None],
    ) -> None:
        self.phase = Phase.IDLE
        self.learner, self.calls, self.weights, self.gradients = learner, calls, weights, gradients
        self.executor, self.watchdog = executor, watchdog
        self.listener_for, self.output_hook = listener_for, output_hook
        self.transfers = UnplannedTransfers(weights.all, gradients, group, streams, watchdog)
        self.on_demand = OnDemand(weights.all, gradients, self.transfers, lambda: Exchange(streams, group, watchdog))
        self.micro_batches = MicroBatches(
            learner.planned, executor, weights.all, gradients, self.transfers, self.finish_step
        )
        self.reads = WeightReads(weights.all, need)
        self.hooks = hooks
        self.profiler: StepProfiler | None = None
        """It is set during the passes that are measured."""
        self.count = 0
        self.awaited: int | None = None
        """The number of the forward pass whose micro-batch is open."""
        self.unfinished: dict[int, weakref.ref[ForwardPass]] = {}
        """The forward passes that may still get a backward. Every rank has the same numbers here."""
        self.overlap = 1
        """How many passes kept activations during the latest forward."""
        self._writes: int | None = None
        self._agreement = Agreement(group, on_lost=watchdog.fail)

    def agree_on(self, action: str, report: object = None) -> list[Any]:
        """Return every rank's `report`, if all are about to do the same. See [Note: leaving the plan]."""
        before = self.watchdog.activity
        self.watchdog.announce(LEAVING_PLAN + action)
        shared = self._agreement.all_gather(action, lambda: {"action": action, "report": report})
        actions = [each.get("action", "") if isinstance(each, dict) else "" for each in shared]
        usual = Counter(actions).most_common(1)[0][0]
        for rank, other in enumerate(actions):
            if other != usual:
                own, others = (each or "make another call of zrt" for each in (other, usual))
                fault = f"is about to {own}, and rank {actions.index(usual)} to {others}"
                raise self.watchdog.fail(RankError(rank, f"{fault}. Every rank must make the same calls"))
        self.watchdog.announce(before)
        return [each["report"] for each in shared]

    def finish_step(self, action: str = "read a gradient before the step's last backward") -> None:
        """End the step here, however few of its micro-batches have run. Every rank must do the same."""
        if self.phase in (Phase.FORWARD, Phase.BACKWARD):
            raise StepError("a gradient was read during a pass, before the step's micro-batches had all been reduced")
        batches = self.micro_batches
        if batches.is_open and batches.is_last and self.gradients.are_pending:
            # This rank has skipped the last backward. It adds zeros in the same collectives that the others issue.
            self.unfinished.pop(self.awaited or 0, None)
            self.awaited = None
            batches.finish()
        elif batches.in_step:
            self.agree_on(action)
            self.leave_plan()

    def leave_plan(self) -> None:
        """Call this after `agree_on`. Every weight is then resharded, and every gradient so far is in `.grad`."""
        self.awaited = None
        self.micro_batches.leave()

    def begin_on_demand(self, *, within_pass: bool = False) -> None:
        self.leave_plan()
        self.executor.free_arena()
        if not within_pass:
            self.transfers.cast_payloads()
        self.on_demand.begin(self.micro_batches.planned.plan.arena_bytes)

    @contextlib.contextmanager
    def real_weights(self) -> Iterator[RealWeights]:
        """Lend the weights to a capture, which every rank must be making. What it writes to them is not kept."""
        self.begin_on_demand()
        reads = WeightReads(self.weights.all, lambda read, written: self.on_demand.need(read))
        try:
            yield RealWeights([weight.memory.tensor for weight in self.weights.all], reads)
        finally:
            self.on_demand.finish()

    def enter(self, phase: Phase, aliases: AliasSet) -> None:
        self.weights.use(aliases.tensors)
        self.phase = phase

    def pause(self) -> None:
        """Hand the model back to the user's code."""
        self.weights.use(self.weights.shards)
        self.calls.wrap()
        self.phase = Phase.IDLE
        self.micro_batches.pause()
        self._writes = self.weights.write_count() if self.micro_batches.in_step else None

    def has_stale_weights(self) -> bool:
        """Whether a shard has been written since the last pass, while the plan may hold an unsharded copy."""
        return self.micro_batches.in_step and self._writes not in (None, self.weights.write_count())

    def at(self, kind: AnchorKind, module: str = "", occurrence: int = 0) -> contextlib.AbstractContextManager[None]:
        return self.profiler.at(kind, module, occurrence) if self.profiler else _NOTHING

    def follow_anchor(self, forward: ForwardPass, kind: AnchorKind, module: str, occurrence: int) -> None:
        if self.on_demand.is_active:
            # Compiled kernels bypass the dispatcher, so their module's weights cannot be gathered one by one.
            if kind != "exit" and module in self.hooks.compiled:
                self.on_demand.need(self.hooks.compiled[module])
            return
        hook_order = self.executor.hook_order
        limit = hook_order.forward_end if self.phase is Phase.FORWARD else hook_order.end
        point = hook_order.calls.get((kind, module, occurrence), limit)
        with self.at(kind, module, occurrence):
            if point < limit and not self.executor.has_passed(point):
                self.executor.advance(point)
            elif self.phase is Phase.FORWARD and module in hook_order.hooked:
                forward.is_unusual = True

    def announce(self, activity: str) -> None:
        self.watchdog.announce(f"{activity} of pass {self.count}")
