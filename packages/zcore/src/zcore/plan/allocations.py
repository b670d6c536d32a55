"""Every allocation and free of a plan's first two steps, in the order in which the host makes them.

PyTorch's allocator works in host order, so this sequence decides memory whatever the timing. Middle micro-batches all
repeat one program, so one stands for them all. Every later step repeats the second.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, repeat
from typing import Literal, NamedTuple, assert_never

from zcore.cost.cluster import Cluster
from zcore.graph.ir import DTYPE_BYTES, Graph, Op
from zcore.plan import baseline_instructions as baseline
from zcore.plan import instructions as do
from zcore.plan.offload_groups import OffloadContents
from zcore.plan.payloads import payload_bytes
from zcore.plan.plan import AnyInstruction, Plan
from zcore.plan.sizes import update_bytes

FREE = -1
KEEP = -2
"""The storage lives on under the key ("kept", storage), so that the next micro-batch can create it again."""
EMPTY_CACHE = -3
DELAY = -4
"""This is a free whose block cannot be reused until the same key has a RECLAIM: see [Note: delayed frees]."""
RECLAIM = -5

Event = tuple[Hashable, int, str]
"""An event has a key, a size in bytes or one of the codes above, and the stream whose cache serves it.

A key is a storage's index, or a pair of a role and an index.
"""


class Span(NamedTuple):
    """A span holds the consecutive events of one part of a step."""

    step: int
    micro_batch: int
    part: Literal["setup", "ops", "instructions", "update"]
    start: int
    """The position of the span's first op, or the position at which its instructions run."""
    stop: int
    events: Sequence[Event]


class OpEvents(NamedTuple):
    events: list[Event]
    firsts: list[int]
    """For each op position, the index of that op's first event."""


def apply(event: Event, live: dict[Hashable, int]) -> int:
    """Update the sizes in `live`, and return the change in their sum."""
    key, size_bytes, _ = event
    if size_bytes >= 0:
        live[key] = size_bytes
        return size_bytes
    if size_bytes == KEEP:
        live["kept", key] = live.pop(key)
    return -live.pop(key) if size_bytes in (FREE, DELAY) else 0


def running_bytes(events: Iterable[Event], live: dict[Hashable, int], start_bytes: int = 0) -> list[int]:
    """Apply the events to `live`, and return the total before the first of them and after each."""
    return list(accumulate(map(apply, events, repeat(live)), initial=start_bytes))


def op_events(ops: Sequence[Op], sizes: Sequence[int], scratch_share: float = 1.0) -> OpEvents:
    events: list[Event] = []
    firsts = [0]
    for position, op in enumerate(ops):
        for storage in op.creates:
            events.append((storage, sizes[storage], "compute"))
        if op.scratch_bytes:
            scratch = ("scratch", position)
            events += (scratch, round(op.scratch_bytes * scratch_share), "compute"), (scratch, FREE, "")
        for storage in op.frees:
            events.append((storage, FREE, ""))
        firsts.append(len(events))
    return OpEvents(events, firsts)


def resident_events(graph: Graph, cluster: Cluster, sharded: bool = True) -> list[Event]:
    """Return the allocations that exist before the first step.

    They include cuBLAS's workspaces, which zrt allocates at that time. Other systems allocate them in the first step.
    """
    events: list[Event] = []
    for index, parameter in enumerate(graph.parameters):
        events.append((("shard", index), parameter.shard_bytes(cluster.ranks if sharded else 1), "compute"))
        if parameter.keeps_payload:
            events.append((("payload", index), payload_bytes(parameter, cluster.ranks), "compute"))
        if not sharded and parameter.dtype != parameter.shard_dtype:
            events.append((("weight", index), parameter.gathered_bytes(1), "compute"))
    events += [(i, s.size_bytes, "compute") for i, s in enumerate(graph.storages) if s.kind in ("buffer", "batch")]
    return events + [(("workspace", i), size, "compute") for i, size in enumerate(cluster.device.workspace_bytes)]


def cast_events(graph: Graph, ranks: int) -> list[Event]:
    """Return the temporaries in which torchao scales, clamps and rounds each shard whose payload is kept."""
    events: list[Event] = []
    for parameter in graph.parameters:
        if parameter.keeps_payload:
            wide_bytes = parameter.shard_numel(ranks) * DTYPE_BYTES["float32"]
            sizes = (wide_bytes, wide_bytes, payload_bytes(parameter, ranks))
            events += [(("scratch", place), size_bytes, "compute") for place, size_bytes in enumerate(sizes)]
            events += [(("scratch", place), FREE, "") for place in range(len(sizes))]
    return events


def update_events(graph: Graph, ops: Sequence[Op], ranks: int, groups: int = 1) -> OpEvents:
    sizes = [0] * len(graph.storages)
    for op in ops:
        for index in op.creates:
            storage = graph.storages[index]
            size_bytes = update_bytes(graph, ranks, storage)
            sizes[index] = size_bytes if storage.kind == "optimizer" else -(-size_bytes // groups)
    return op_events(ops, sizes, 1 / (ranks * groups))


def update_temporary_bytes(graph: Graph, ranks: int) -> int:
    """Return the most temporary memory that an optimizer step takes, once the optimizer's state exists."""
    return max(running_bytes(update_events(graph, graph.update, ranks).events, {}))


def without_new_shards(events: Sequence[Event]) -> list[Event]:
    """Leave out the allocations of sharded gradients, which happen once in a step."""
    return [event for event in events if not (isinstance(event[0], tuple) and event[0][0] == "gradient-shard")]


class Allocations:
    """Lists the allocations of plans for one graph. The ops' own events are found once and serve every plan."""

    def __init__(self, graph: Graph, cluster: Cluster) -> None:
        self.graph, self.cluster = graph, cluster
        self.ops = op_events(graph.ops, [storage.size_bytes for storage in graph.storages])
        self.offload_contents = OffloadContents(graph, cluster.ranks)

    def spans(self, plan: Plan) -> Iterator[Span]:
        graph, (events, firsts) = self.graph, self.ops
        end, ranks = len(graph.ops), plan.ranks if plan.sharded else 1
        updates = [update_events(graph, ops, ranks, plan.update_groups) for ops in (graph.first_update, graph.update)]
        effects = _Effects(plan, graph, self.offload_contents)
        on_host = {("shard", parameter) for parameter in plan.shards_on_host()}
        if plan.own_state:
            on_host = {(role, index) for role in ("shard", "weight") for index in range(len(graph.parameters))}
        resident = [event for event in resident_events(graph, self.cluster, plan.sharded) if event[0] not in on_host]
        late = self._late_workspaces(plan)
        allocated_late = [event for found in late.values() for event in found]
        resident = [event for event in resident if event not in allocated_late]
        yield Span(0, 0, "setup", 0, 0, resident + effects.of(plan.setup))

        def ops(step: int, micro_batch: int, start: int, stop: int) -> Iterator[Span]:
            for position in [each for each in late if each <= stop]:
                yield Span(step, micro_batch, "ops", start, position, events[firsts[start] : firsts[position]])
                yield Span(step, micro_batch, "instructions", position, position, late.pop(position))
                start = position
            yield Span(step, micro_batch, "ops", start, stop, events[firsts[start] : firsts[stop]])

        casts = cast_events(graph, ranks)
        for step, update in enumerate(updates):
            if casts:
                yield Span(step, 0, "instructions", 0, 0, casts)
            if plan.arena_bytes and (step == 0 or plan.arena_returned):
                yield Span(step, 0, "instructions", 0, 0, [(("arena", 0), plan.arena_bytes, "compute")])
            for micro_batch, program in enumerate(plan.programs):
                done = 0
                for entry in program:
                    if changes := effects.of(entry.instructions):
                        position = entry.position_in(graph)
                        yield from ops(step, micro_batch, done, position)
                        yield Span(step, micro_batch, "instructions", position, position, changes)
                        done = position
                yield from ops(step, micro_batch, done, end)

            last = len(plan.programs) - 1
            emptying: list[Event] = [(None, EMPTY_CACHE, "")] if step == 0 and plan.empties_cache else []
            returning: list[Event] = [(("arena", 0), FREE, "")] if plan.arena_bytes and plan.arena_returned else []
            yield Span(step, last, "update", 0, 0, returning + emptying + effects.of(plan.before_update))
            yield Span(step, last, "update", 0, len(update.firsts) - 1, effects.update(update.events))
            yield Span(step, last, "update", 0, 0, effects.zero_grad() + effects.of(plan.after_update) + emptying)

    def _late_workspaces(self, plan: Plan) -> dict[int, list[Event]]:
        """Return the cuBLAS workspaces that another system allocates in its first step, by the op that follows each.

        The forward and the autograd thread each take one at their first product, and may cut it from a large block.
        """
        if plan.sharded and not plan.buffers:
            return {}
        ops, sizes = self.graph.ops, self.cluster.device.workspace_bytes
        products = (next((i for i in each if ops[i].kernel == "gemm"), None) for each in self.graph.passes())
        return {
            product + 1: [(("workspace", index), size_bytes, "compute")]
            for index, (product, size_bytes) in enumerate(zip(products, sizes, strict=False))
            if product is not None
        }


class _Effects:
    """Translates a plan's instructions, in order, into the allocations and frees that they cause."""

    def __init__(self, plan: Plan, graph: Graph, offload_contents: OffloadContents) -> None:
        self._plan, self._offload_contents = plan, offload_contents
        self._parameters, self._storages = graph.parameters, graph.storages
        self._offloading: dict[int, list[Event]] = {}
        self._stepped: set[int] = set()
        self._by_parameter: defaultdict[int | None, list[tuple[int, Event]]] = defaultdict(list)
        self._copied: dict[int, do.Gather] = {}
        self._weights: dict[int, Hashable] = {}
        self._delayed: dict[int, list[Hashable]] = {}
        self._gradients: dict[int, Hashable] = {}
        self._done_once: set[AnyInstruction] = set()

    def of(self, instructions: Sequence[AnyInstruction]) -> list[Event]:
        plan, parameters = self._plan, self._parameters
        events: list[Event] = []
        for instruction in instructions:
            if isinstance(instruction, baseline.Allocate | baseline.Free) and instruction.once:
                if instruction in self._done_once:
                    continue
                self._done_once.add(instruction)
            match instruction:
                case do.Wait(transfer, host):
                    events += self._offloading.pop(transfer, ())
                    if not host and transfer in self._copied:
                        events += self._allocate_weights(self._copied.pop(transfer))
                case do.Gather(transfer, gathered, offsets, layout):
                    if layout == "copied":
                        self._copied[transfer] = instruction
                        flat_bytes = sum(parameters[index].gathered_bytes(plan.ranks) for index in gathered)
                        events.append((("flat", transfer), flat_bytes, instruction.flat_stream))
                    elif offsets is None:
                        events += self._allocate_weights(instruction)
                case do.Reshard(resharded, fence):
                    events += self._frees([self._weights.pop(i) for i in resharded if i in self._weights], fence)
                case do.Reduce(_, chunks, staging):
                    for chunk in chunks if staging is not None else ():
                        if chunk.parameter not in self._gradients:
                            key = self._gradients[chunk.parameter] = ("gradient-shard", chunk.parameter)
                            events.append((key, parameters[chunk.parameter].shard_bytes(plan.ranks), "compute"))
                case do.FreeGradients(freed, fence):
                    events += self._frees(list(map(self._take_gradient, freed)), fence)
                case do.FreeArena(offset):
                    events.append((("arena", offset), FREE, ""))
                case do.AllocateArena(offset, size_bytes):
                    events.append((("arena", offset), size_bytes if offset else plan.arena_bytes, "compute"))
                case baseline.Accumulate(accumulated):
                    for index in accumulated:
                        gradient = parameters[index].gradient
                        events.append((gradient, FREE if index in self._gradients else KEEP, ""))
                        self._gradients[index] = ("kept", gradient)
                case do.Offload(transfer, offload_group):
                    self._offloading[transfer] = [(key, FREE, "") for key, _ in self._parts(offload_group)]
                case do.Reload(_, offload_group):
                    events += [(key, size_bytes, "compute") for key, size_bytes in self._parts(offload_group)]
                case do.Step(stepped):
                    self._stepped.update(stepped)
                    ordered = sorted(pair for index in (None, *stepped) for pair in self._by_parameter[index])
                    events += [event for _, event in ordered]
                case baseline.Allocate(buffer):
                    events.append((("buffer", buffer), plan.buffers[buffer].size_bytes, plan.buffers[buffer].stream))
                case baseline.Free(buffer, fence):
                    events += self._frees([("buffer", buffer)], fence)
                case baseline.Reclaim(fences):
                    events += [(key, RECLAIM, "") for fence in fences for key in self._delayed.pop(fence)]
                case baseline.Discard(transfer):
                    events.append((("flat", transfer), FREE, ""))
                case (
                    do.CopyIn() | do.AllReduce() | baseline.Pack() | baseline.Copy() | baseline.Repeat()
                    | baseline.OtherTransfer() | baseline.HostCompute()
                ):  # fmt: skip
                    pass  # These allocate nothing.
                case _:
                    assert_never(instruction)
        return events

    def update(self, events: list[Event]) -> Sequence[Event]:
        """Return the events of the plan's optimizer step, given those of a step that updates all parameters at once."""
        if not self._plan.update:
            self._stepped.update(range(len(self._parameters)))
            return events
        self._by_parameter.clear()
        for place, event in enumerate(events):
            owner = self._storages[event[0]].parameter if isinstance(event[0], int) else None
            self._by_parameter[owner].append((place, event))
        return self.of(self._plan.update)

    def _parts(self, index: int) -> list[tuple[Hashable, int]]:
        offload_group = self._plan.offload_groups[index]
        exists = offload_group.kind != "state" or self._stepped.issuperset(offload_group.parameters)
        return self._offload_contents.parts(offload_group) if exists else []

    def zero_grad(self) -> list[Event]:
        events: list[Event] = [(key, FREE, "") for _, key in sorted(self._gradients.items())]
        self._gradients.clear()
        return events

    def _take_gradient(self, index: int) -> Hashable:
        """Return the key of a parameter's unsharded gradient, which is about to be freed."""
        gradient = self._parameters[index].gradient
        return self._gradients.pop(index) if self._gradients.get(index) == ("kept", gradient) else gradient

    def _allocate_weights(self, gather: do.Gather) -> list[Event]:
        sizes = {index: self._parameters[index].gathered_bytes(self._plan.ranks) for index in gather.parameters}
        role = "weight"
        if gather.layout == "flat":
            role, sizes = "flat-parameter", {gather.parameters[0]: sum(sizes.values())}
        self._weights.update({index: (role, index) for index in sizes})
        return [((role, index), size_bytes, gather.stream) for index, size_bytes in sizes.items()]

    def _frees(self, keys: list[Hashable], fence: int | None) -> list[Event]:
        if fence is not None:
            self._delayed[fence] = keys
        return [(key, FREE if fence is None else DELAY, "") for key in keys]
