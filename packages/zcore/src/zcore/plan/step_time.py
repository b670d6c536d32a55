"""A fast estimate of a runnable plan's step time, which the planner keeps up to date as it schedules transfers.

zsim applies the same rules with SimPy. The two are written independently, and tests require them to agree.
With a mesh this is only an estimate, since here the axes do not contend with each other or slow compute.
"""

from collections import deque
from collections.abc import Sequence
from typing import assert_never, cast

from zcore.cost.cluster import Cluster
from zcore.graph.ir import Graph
from zcore.plan import instructions as do
from zcore.plan.durations import Durations, OpRange, Stages
from zcore.plan.offload_groups import OffloadContents
from zcore.plan.plan import AnyInstruction
from zcore.plan.runnable import RunnablePlan


class Clock:
    """Tracks when the host and each stream will have finished everything that they have been given so far."""

    def __init__(self, durations: Durations, contention: float) -> None:
        self._durations, self._shared_speed = durations, 1 - contention
        self.host_ns = self.device_ns = self.packed_ns = self.link_ns = 0.0
        self.position = 0
        """How many ops of the current micro-batch have been launched."""
        self.overhead_ns = 0
        """The time that transfers have taken from compute, which is charged before its next op or wait."""
        self._unpack_ns = self._reload_ns = self._offload_ns = self._replicas_ns = 0.0
        self._collectives: deque[tuple[float, float]] = deque()
        self._program_ends: list[tuple[float, float]] = []

    def run_to(self, position: int) -> None:
        """Launch the graph's ops up to this position."""
        if position > self.position:
            for _, ops in self._durations.launches(self.position, position):
                self.run(ops)
            self.position = position

    def run(self, ops: OpRange) -> None:
        self._compute(ops.device_ns)
        self.device_ns = max(self.device_ns, self.host_ns + ops.alone_ns)
        self.host_ns += ops.host_ns
        if ops.blocks_host:
            self.host_ns = max(self.host_ns, self.device_ns)

    def issue(self, stages: Stages, collective: bool = True) -> float:
        """Issue an all-gather, a reduce-scatter or, without `collective`, a copy-in. Return when it ends."""
        ready_ns = self._launch(stages)
        if stages.fetch_ns:
            ready_ns = self._reload_ns = max(ready_ns, self._reload_ns) + stages.fetch_ns
        end_ns = self.packed_ns = max(ready_ns, self.packed_ns) + stages.pack_ns
        if collective:
            start_ns = max(end_ns, self.link_ns)
            end_ns = self.link_ns = start_ns + stages.link_ns
            self._collectives.append((start_ns, end_ns))
        if stages.unpack_ns:
            end_ns = self._unpack_ns = max(end_ns, self._unpack_ns) + stages.unpack_ns
        return end_ns

    def all_reduce(self, stages: Stages) -> float:
        """Issue an all-reduce over the replicas, which follows every reduce-scatter so far. Return when it ends."""
        self._replicas_ns = max(self._launch(stages), self._unpack_ns, self._replicas_ns) + stages.link_ns
        return self._replicas_ns

    def copy(self, stages: Stages, to_host: bool) -> float:
        """Issue an offload or a reload, and return when it ends. Each direction has a stream of its own."""
        if to_host:
            self._offload_ns = max(self._launch(stages), self._offload_ns) + stages.link_ns
            return self._offload_ns
        self._reload_ns = max(self._launch(stages), self._reload_ns) + stages.link_ns
        return self._reload_ns

    def wait(self, end_ns: float) -> None:
        """Make the compute stream wait until this time."""
        self._compute(0)
        self.device_ns = max(self.device_ns, end_ns)

    def end_program(self) -> None:
        """Launch the remaining ops of this micro-batch, and start the next from position 0."""
        self.run_to(len(self._durations.device_before_ns) - 1)
        self._program_ends.append((self.device_ns, self.host_ns))
        self.position = 0

    def step_ns(self, accumulate: int) -> float:
        """Return the time of the step. Only one middle micro-batch has run, and each of the others takes as long."""
        if not (repeats := accumulate - len(self._program_ends)):
            return self.device_ns
        (device_ns, host_ns), (later_device_ns, later_host_ns) = self._program_ends[:2]
        return self.device_ns + repeats * max(later_device_ns - device_ns, later_host_ns - host_ns)

    def _launch(self, stages: Stages) -> float:
        """Charge the host and compute for issuing a transfer, and return the earliest that it can start."""
        self.host_ns += stages.host_ns
        self.device_ns = max(self.device_ns, self.host_ns)
        self.overhead_ns += stages.overhead_ns
        return self.device_ns

    def _compute(self, work_ns: float) -> None:
        """Advance the compute stream by this much work, which runs more slowly while a collective is running."""
        now_ns, collectives = max(self.device_ns, self.host_ns), self._collectives
        work_ns += self.overhead_ns
        self.overhead_ns = 0
        while collectives and work_ns:
            start_ns, end_ns = collectives[0]
            if now_ns + work_ns <= start_ns:
                break
            if start_ns > now_ns:
                work_ns -= start_ns - now_ns
                now_ns = start_ns
            if end_ns > now_ns:
                if work_ns <= (end_ns - now_ns) * self._shared_speed:
                    work_ns /= self._shared_speed
                    break
                work_ns -= (end_ns - now_ns) * self._shared_speed
                now_ns = end_ns
            collectives.popleft()
        self.device_ns = now_ns + work_ns


def step_time_ns(plan: RunnablePlan, graph: Graph, cluster: Cluster, durations: Durations) -> float:
    """Return the time of one step of a finished plan, including its offloading and the optimizer."""
    durations = durations.with_shards_on_host(plan.shards_on_host())
    clock, contents = Clock(durations, cluster.device.contention), OffloadContents(graph, cluster.ranks)
    ends_ns: dict[int, float] = {}
    packed_ns: dict[int, float] = {}

    def follow(instructions: Sequence[AnyInstruction], position: int) -> None:
        for instruction in cast(Sequence[do.Instruction], instructions):
            if isinstance(instruction, do.Reshard | do.FreeGradients | do.FreeArena | do.AllocateArena):
                continue  # These only manage memory, which takes no time.
            clock.run_to(position)
            match instruction:
                case do.Gather(transfer):
                    ends_ns[transfer] = clock.issue(durations.gather(instruction))
                case do.Reduce(transfer):
                    ends_ns[transfer] = clock.issue(durations.reduce(instruction))
                    packed_ns[transfer] = clock.packed_ns
                case do.AllReduce(transfer):
                    ends_ns[transfer] = clock.all_reduce(durations.all_reduce(instruction))
                case do.CopyIn(transfer):
                    ends_ns[transfer] = clock.issue(durations.copy_in(instruction), collective=False)
                case do.Offload(transfer, group) | do.Reload(transfer, group):
                    stages = durations.host_copy(*contents.totals(plan.offload_groups[group]))
                    ends_ns[transfer] = clock.copy(stages, to_host=isinstance(instruction, do.Offload))
                case do.Wait(transfer):
                    clock.wait((packed_ns if instruction.packed else ends_ns)[transfer])
                case do.Step(parameters):
                    clock.run(durations.step(parameters))
                case _:
                    assert_never(instruction)

    for program in plan.programs:
        for entry in program:
            follow(entry.instructions, entry.position_in(graph))
        clock.end_program()
    if plan.update:
        follow(plan.update, 0)
    else:
        clock.run(durations.update())
    return clock.step_ns(plan.accumulate)
