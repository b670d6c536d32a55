"""Runs one steady step of a plan, as the host thread would: it issues work and runs ahead of the device."""

from bisect import bisect_right
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, assert_never, get_args

import simpy

from zcore.cost.cluster import Cluster
from zcore.cost.links import fabric_of
from zcore.cost.mesh import Axis
from zcore.cost.profile import Profile
from zcore.graph.ir import Graph
from zcore.graph.waits import find_waits
from zcore.plan import baseline_instructions as baseline
from zcore.plan import instructions as do
from zcore.plan.arrangement import as_run, reordered_profile
from zcore.plan.durations import Durations, OpRange, Stages
from zcore.plan.offload_groups import OffloadContents
from zcore.plan.plan import AnyInstruction, Plan
from zcore.plan.sizes import Range, overlap, staging_ranges
from zsim.engine.streams import Activity, CollectiveStream, Compute, Links, Slice, Stream

OPS = "ops"
"""The label of a slice in which the device runs ops of the graph. `Timing.op_runs` says which."""


class OpRun(NamedTuple):
    """When the device ran the ops from position `start` up to `stop`."""

    micro_batch: int
    start: int
    stop: int
    start_ns: float
    end_ns: float


class Timing(NamedTuple):
    step_ns: float
    exposed_ns: float
    """Time that compute spent waiting for transfers."""
    slices: list[Slice]
    """What each stream did in the simulated micro-batches. One middle micro-batch represents all the middle ones."""
    notes: tuple[str, ...]
    op_runs: list[OpRun]


def time_step(plan: Plan, graph: Graph, cluster: Cluster, profile: Profile | None = None) -> Timing:
    """Simulate a steady step. The host and the device start together, as they do in a loop that reads its loss."""
    graph, profile = as_run(plan, graph), reordered_profile(profile, graph, plan.order)
    durations = Durations(graph, cluster, profile, with_stalls=False).with_shards_on_host(plan.shards_on_host())
    host = _Host(plan, graph, cluster, durations)
    finished = host.env.process(host.step())
    host.env.run()
    if not finished.processed:
        raise RuntimeError("the simulated step deadlocked, which the verifier should have made impossible")
    step_ns, exposed_ns = host.end_ns, host.compute.stalled_ns
    if plan.accumulate > 3:
        middle = [after - before for before, after in zip(*host.boundaries[:2], strict=True)]
        step_ns += (plan.accumulate - 3) * max(middle[:2])
        exposed_ns += (plan.accumulate - 3) * middle[2]
    return Timing(step_ns, exposed_ns, host.slices, host.durations.notes, host.op_runs)


def _link_name(axis: Axis) -> str:
    return "link" if axis == "shard" else f"link {axis}"


class _Host:
    def __init__(self, plan: Plan, graph: Graph, cluster: Cluster, durations: Durations) -> None:
        self.plan, self.graph, self.durations = plan, graph, durations
        self.offload_contents = OffloadContents(graph, plan.ranks)
        self.env = simpy.Environment()
        self.slices: list[Slice] = []
        self.op_runs: list[OpRun] = []
        shared = Links(self.env)
        self.links = {
            axis: CollectiveStream(shared, fabric_of(cluster.along(axis)), self.slices, _link_name(axis))
            for axis in get_args(Axis)
        }
        self.link = self.links["shard"]
        self.compute = Compute(self.env, self.slices, shared, cluster.device.contention)
        self.waits = find_waits(graph.ops) if any(op.collective for op in graph.ops) else {}
        self.cuts = sorted({*self.waits, *(at + 1 for due in self.waits.values() for at in due), len(graph.ops)})
        """The positions at which the graph issues a collective of its own, or waits for one."""
        self.own_collectives: dict[int, tuple[str, simpy.Event]] = {}
        self.reduced: list[simpy.Event] = []
        """The end of the latest reduce-scatter, if there has been one."""
        self.pack, self.unpack = (Stream(self.env, name, self.slices) for name in ("pack", "unpack"))
        self.inbound, self.outbound = (Stream(self.env, name, self.slices) for name in ("from host", "to host"))
        self.transfers: dict[int, tuple[AnyInstruction, str, simpy.Event]] = {}
        self.packed: dict[int, simpy.Event] = {}
        self.staged: dict[Range, simpy.Event] = {}
        self.reducing: list[simpy.Event] = []
        """The end of the last work on a baseline's reduce stream, if it has had any."""
        self.on_reduce_stream: set[int] = set()
        """The transfers on that stream."""
        self.accumulated: set[int] = set()
        self.launched = self.position = self.overhead_ns = 0
        self.boundaries: list[tuple[float, float, float]] = []
        """After each program: the device's time, the host's time, and the stalls so far."""
        self.end_ns = 0.0

    def step(self) -> Activity:
        for program in self.plan.programs:
            self.launched = 0
            for entry in program:
                self.position = entry.position_in(self.graph)
                yield from self.follow(entry.instructions)
            self.position = len(self.graph.ops)
            yield from self.launch_ops()
            for done in self.reducing:  # A baseline's backward ends with a wait for its reduce stream.
                self.compute.submit(self.compute.stall("copy", self.overhead_ns, done))
                self.overhead_ns = 0
            self.compute.submit(self.mark_boundary(self.env.now))
        yield from self.follow(self.plan.before_update)
        if self.plan.update:
            yield from self.follow(self.plan.update)
        else:
            yield from self.launch("optimizer", self.durations.update(self.plan.sharded))
        yield from self.follow(self.plan.after_update)
        yield self.compute.record_event()
        self.end_ns = self.env.now

    def mark_boundary(self, host_ns: float) -> Activity:
        self.boundaries.append((self.env.now, host_ns, self.compute.stalled_ns))
        yield from ()

    def record_op_run(self, work: Activity, start: int, stop: int) -> Activity:
        start_ns = self.env.now
        yield from work
        self.op_runs.append(OpRun(len(self.boundaries), start, stop, start_ns, self.env.now))

    def follow(self, instructions: Sequence[AnyInstruction]) -> Activity:
        durations = self.durations
        for instruction in instructions:
            match instruction:
                case do.Gather():
                    yield from self.issue(instruction, durations.gather(instruction), instruction.parameters)
                case do.Reduce(_, chunks):
                    yield from self.issue(instruction, durations.reduce(instruction), [p.parameter for p in chunks])
                    self.reduced = [self.transfers[instruction.transfer][2]]
                case do.AllReduce():
                    yield from self.all_reduce(instruction)
                case do.CopyIn(_, chunks):
                    yield from self.issue(instruction, durations.copy_in(instruction), [p.parameter for p in chunks])
                case do.Offload() | do.Reload():
                    yield from self.move(instruction)
                case baseline.OtherTransfer():
                    yield from self.send(instruction)
                case baseline.HostCompute(label, duration_ns):
                    yield from self.launch(label, OpRange(0, duration_ns, duration_ns))
                case do.Step(parameters):
                    yield from self.launch("optimizer", durations.step(parameters))
                case do.Wait():
                    yield from self.wait(instruction)
                case baseline.Pack(parameters, _, dtype, casts):
                    yield from self.launch("copy in", durations.pack(parameters, dtype, casts))
                case baseline.Copy():
                    yield from self.copy(instruction)
                case baseline.Repeat(position):
                    yield from self.launch("recompute", durations.op_range(position, position + 1))
                case baseline.Accumulate(parameters):
                    yield from self.launch_ops()
                    if again := [index for index in parameters if index in self.accumulated]:
                        yield from self.launch("accumulate", durations.accumulate(again))
                    self.accumulated.update(parameters)
                case (
                    do.Reshard() | do.FreeGradients() | do.FreeArena() | do.AllocateArena()
                    | baseline.Allocate() | baseline.Free() | baseline.Reclaim() | baseline.Discard()
                ):  # fmt: skip
                    pass  # Allocating and freeing take no time.
                case _:
                    assert_never(instruction)

    def launch_ops(self) -> Activity:
        """Launch all the ops up to the current position, in one batch between each two of their own collectives."""
        while (start := self.launched) < self.position:
            self.await_own_collectives(start)
            stop = min(self.cuts[bisect_right(self.cuts, start)], self.position)
            for end, times in self.durations.launches(start, stop):
                first_op, self.launched = self.launched, end
                yield from self.submit(OPS, times, first_op)
            if collective := self.graph.ops[stop - 1].collective:
                ready, link_ns = self.compute.record_event(), self.durations.collective_ns(collective)
                done = self.links[collective.axis or "shard"].occupy(collective.kind, link_ns, [ready])
                self.own_collectives[stop - 1] = collective.kind, done
            if stop == len(self.graph.ops):
                self.await_own_collectives(stop)

    def await_own_collectives(self, position: int) -> None:
        for label, done in map(self.own_collectives.pop, self.waits.get(position, ())):
            self.compute.submit(self.compute.stall(label, 0, done))

    def launch(self, label: str, times: OpRange) -> Activity:
        yield from self.launch_ops()
        yield from self.submit(label, times)

    def submit(self, label: str, times: OpRange, first_op: int | None = None) -> Activity:
        work = self.compute.run(label, times.device_ns + self.overhead_ns, self.env.now + times.alone_ns)
        finished = self.compute.submit(work if first_op is None else self.record_op_run(work, first_op, self.launched))
        self.overhead_ns = 0
        yield self.env.timeout(times.host_ns)
        if times.blocks_host:
            yield finished

    def begin_transfer(self, stages: Stages) -> Generator[simpy.Event, Any, simpy.Event]:
        """Spend the host's time on issuing a transfer, and return the event for the compute queued before it."""
        yield from self.launch_ops()
        yield self.env.timeout(stages.host_ns)
        self.overhead_ns += stages.overhead_ns
        return self.compute.record_event()

    def copy(self, copy: baseline.Copy) -> Activity:
        times = self.durations.copy(copy.moved_bytes, copy.kernels, copy.views, copy.cast_numel)
        if not times.device_ns:
            yield from self.launch_ops()
            yield self.env.timeout(times.host_ns)
        elif copy.stream == "compute":
            yield from self.launch("copy", times)
        else:
            ready = yield from self.begin_transfer(Stages(times.host_ns, 0, 0, 0, times.device_ns))
            self.reducing = [self.unpack.occupy("copy", times.device_ns, [ready, *self.reducing])]

    def issue(self, transfer: do.Gather | do.CopyIn | do.Reduce, stages: Stages, parameters: Sequence[int]) -> Activity:
        before = [(yield from self.begin_transfer(stages))]
        kind = "copy-in" if isinstance(transfer, do.CopyIn) else type(transfer).__name__.lower()
        label = self.label(kind, parameters)
        ranges = staging_ranges(self.graph, self.plan.ranks, transfer)
        if stages.fetch_ns:
            before = [self.inbound.occupy(label, stages.fetch_ns, before)]
        self.staged = {taken: event for taken, event in self.staged.items() if not event.processed}
        before += [event for taken, event in self.staged.items() if any(overlap(taken, each) for each in ranges)]
        done = self.packed[transfer.transfer] = self.pack.occupy(label, stages.pack_ns, before)
        if isinstance(transfer, do.Reduce) and transfer.buffer is not None:
            self.reducing = [done := self.link.occupy(label, stages.link_ns, [done, *self.reducing])]
            self.on_reduce_stream.add(transfer.transfer)
        elif not isinstance(transfer, do.CopyIn):
            done = self.link.occupy(label, stages.link_ns, [done])
        if stages.unpack_ns:
            done = self.unpack.occupy(label, stages.unpack_ns, [done])
        self.staged.update(dict.fromkeys(ranges, done))
        self.transfers[transfer.transfer] = (transfer, label, done)

    def all_reduce(self, transfer: do.AllReduce) -> Activity:
        stages = self.durations.all_reduce(transfer, in_one_buffer=bool(self.plan.buffers))
        ready = yield from self.begin_transfer(stages)
        label = self.label("all-reduce", transfer.parameters)
        done = self.links["replicate"].occupy(label, stages.link_ns, [ready, *self.reduced])
        self.transfers[transfer.transfer] = (transfer, label, done)

    def label(self, kind: str, parameters: Sequence[int]) -> str:
        largest = max((self.graph.parameters[index] for index in parameters), key=lambda each: each.numel, default=None)
        return f"{kind} {largest.name if largest else 'nothing'}" + f" and {len(parameters) - 1} more" * (
            len(parameters) > 1
        )

    def move(self, move: do.Offload | do.Reload) -> Activity:
        group, contents = self.plan.offload_groups[move.offload_group], self.offload_contents
        ready = yield from self.begin_transfer(stages := self.durations.host_copy(*contents.totals(group)))
        stream = self.inbound if isinstance(move, do.Reload) else self.outbound
        label = f"{type(move).__name__.lower()} {contents.describe(group)}"
        self.transfers[move.transfer] = (move, label, stream.occupy(label, stages.link_ns, [ready]))

    def send(self, send: baseline.OtherTransfer) -> Activity:
        ready = yield from self.begin_transfer(stages := self.durations.other_transfer(send))
        stream = {"to-host": self.outbound, "from-host": self.inbound, "all-gather": self.link}[send.route]
        before = [ready] if send.after is None else [ready, self.transfers[send.after][2]]
        if send.after in self.on_reduce_stream:
            self.reducing = [done := stream.occupy(send.label, stages.link_ns, before + self.reducing)]
            self.on_reduce_stream.add(send.transfer)
        else:
            done = stream.occupy(send.label, stages.link_ns, before)
        self.transfers[send.transfer] = (send, send.label, done)

    def wait(self, wait: do.Wait) -> Activity:
        yield from self.launch_ops()
        transfer, label, done = self.transfers[wait.transfer]
        awaited = self.packed[wait.transfer] if wait.packed else done
        self.compute.submit(self.compute.stall(label, self.overhead_ns, awaited))
        self.overhead_ns = 0
        if wait.host:
            yield done
        elif isinstance(transfer, do.Gather) and transfer.layout == "copied":
            self.transfers[wait.transfer] = (wait, label, done)  # A second wait copies nothing.
            yield from self.launch("copy out", self.durations.copy_out(transfer))
