"""Stage 1: the facts about a job that hold whatever the planner chooses, and the grouping of weights into buckets."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import add, mul

from msgspec import Struct
from msgspec.structs import replace

from zcore.cost.links import Collective, latency_ns, ns_per_byte
from zcore.graph.ir import DTYPE_BYTES, Graph
from zcore.memory.arena import Offsets, extent_bytes, find_neighbours, pack_tightly
from zcore.plan.allocations import Allocations, update_temporary_bytes
from zcore.plan.durations import Durations, OpRange
from zcore.plan.instructions import CHUNK_ALIGNMENT_BYTES, Chunk
from zcore.plan.plan import ARENA_ALIGNMENT_BYTES
from zcore.plan.sizes import gradient_bytes, merged
from zcore.schedule.job import Job
from zcore.schedule.liveness import LiveMemory, Window, backward_start_anchor, find_windows, measure_live_memory
from zcore.schedule.planner import tuning
from zcore.units import NS_PER_S, round_up


class Sizes(Struct, frozen=True):
    """The sizes of weights and gradients on one rank. Each list has an entry for each parameter."""

    gathered_bytes: list[int]
    gradient_bytes: list[int]
    """The unsharded gradient that autograd creates."""
    reduced_bytes: list[int]
    """The same gradient in a reduce-scatter's input, where it is padded and has the shard dtype."""
    shard_numel: list[int]
    element_bytes: list[int]
    """What one element of every rank's shard adds to a reduce-scatter's input."""
    second_copy_bytes: list[int]
    """This rank's part of the weight's second copy, or 0 if it cannot have one."""
    min_chunk_bytes: int
    """Gradients are cut only at multiples of this size, which keeps each rank's part of a chunk aligned."""
    all_gathered_bytes: int
    all_reduced_bytes: int
    buffers_per_reduce: int
    """A backend that cannot sum in flight needs a receive buffer as large as the bucket, which makes this 2."""

    def chunk_bytes(self, chunk: Chunk) -> int:
        """Return what a chunk takes of a reduce-scatter's bucket, including its padding."""
        return round_up((chunk.stop - chunk.start) * self.element_bytes[chunk.parameter], self.min_chunk_bytes)

    def aligned_numel(self, parameter: int, size_bytes: float) -> int:
        """Return how many elements of each shard make the largest aligned chunk of at most this size."""
        return int(size_bytes) // self.min_chunk_bytes * self.min_chunk_bytes // self.element_bytes[parameter]


class Costs(Struct, frozen=True):
    """The rates and totals from which the planner estimates times without running the clock."""

    gather_ns_per_byte: float
    node_ns_per_byte: float
    """The rate of an all-gather from second copies."""
    reduce_ns_per_byte: float
    copy_ns_per_byte: float
    transfer_ns: float
    """The fixed cost of one more transfer, whatever its size."""
    tensor_ns: float
    """The cost of one more tensor in a coalesced all-gather."""
    pack_ns: list[float]
    """For each parameter, the time to copy its gradient into a bucket."""
    contention: float
    slowdown: float
    """How many times longer compute takes while the link is busy."""
    host_bound: bool
    """Whether the time that the host spends issuing transfers may lengthen the step."""
    forward_ns: int
    backward_ns: int
    update: OpRange


class Demand(Struct, frozen=True):
    """The memory that a step needs besides the arena. Each list has an entry for the ops from an anchor to the next."""

    live: LiveMemory
    first_bytes: list[int]
    """The demand in a step's first micro-batch, during which the sharded gradients are allocated one by one."""
    later_bytes: list[int]
    """The demand in later micro-batches, when every sharded gradient exists."""
    worst_bytes: list[int]
    """The demand in whichever of those the job has that needs more."""
    peak_bytes: int
    update_bytes: int
    """The demand of the optimizer step."""


class Analysis(Struct, frozen=True):
    """Everything that the later stages need to know about a job. It is the same for every budget."""

    job: Job
    allocations: Allocations
    durations: Durations
    sizes: Sizes
    costs: Costs
    demand: Demand
    windows: list[list[Window]]
    """For each parameter, the ranges of anchors in which its weight must be unsharded."""
    gradient_anchors: dict[int, int]
    """The anchor at which each parameter's gradient is ready, in the order in which they become ready."""
    backward_anchor: int
    pre_gradient_anchor: int
    """The last anchor before a micro-batch creates its first unsharded gradient."""
    arena_free_anchors: Window | None = None
    """If set, plans free the arena at the first of these anchors and allocate it again at the second."""


def analyse(job: Job) -> Analysis:
    """Work out the job's windows, sizes, costs and memory demand."""
    graph, ranks, parameters = job.graph, job.cluster.ranks, job.graph.parameters
    allocations, durations = Allocations(graph, job.cluster), Durations(graph, job.cluster, job.profile)
    windows, backward_anchor, ready = find_windows(graph), backward_start_anchor(graph), graph.gradient_anchors()
    gathered = [parameter.gathered_bytes(ranks) for parameter in parameters]
    reduced = [round_up(parameter.reduced_bytes(ranks), ranks * CHUNK_ALIGNMENT_BYTES) for parameter in parameters]
    parts = job.cluster.node_ranks
    sizes = Sizes(
        gathered_bytes=gathered,
        gradient_bytes=[gradient_bytes(graph, parameter) for parameter in parameters],
        reduced_bytes=reduced,
        shard_numel=[parameter.shard_numel(ranks) for parameter in parameters],
        element_bytes=[parameter.shard_ranks(ranks) * DTYPE_BYTES[parameter.shard_dtype] for parameter in parameters],
        second_copy_bytes=[
            round_up(size // parts, ARENA_ALIGNMENT_BYTES) if parts > 1 and each.may_have_second_copy(ranks) else 0
            for size, each in zip(gathered, parameters, strict=True)
        ],
        min_chunk_bytes=ranks * CHUNK_ALIGNMENT_BYTES,
        all_gathered_bytes=sum(size for size, used in zip(gathered, windows, strict=True) if used),
        all_reduced_bytes=sum(reduced[parameter] for parameter in ready),
        buffers_per_reduce=1 if job.cluster.sums_in_flight else 2,
    )
    costs = _costs(job, durations, sizes, graph.anchors[backward_anchor].position)

    gradients = {parameter.gradient for parameter in parameters}
    position = next((i for i, op in enumerate(graph.ops) if not gradients.isdisjoint(op.creates)), len(graph.ops))
    pre_gradient = min([bisect_right(graph.anchors, position, key=lambda anchor: anchor.position), *ready.values()]) - 1

    live = measure_live_memory(allocations)
    demand = demand_of(job, live, live.peak_bytes[-1] + live.shards_bytes[-1] + update_temporary_bytes(graph, ranks))
    return Analysis(job, allocations, durations, sizes, costs, demand, windows, ready, backward_anchor, pre_gradient)


def _costs(job: Job, durations: Durations, sizes: Sizes, backward_position: int, *, counts_host: bool = True) -> Costs:
    """Derive the costs from the cluster. The host's share of a transfer counts only if the host is the limit."""
    cluster, device = job.cluster, job.cluster.device
    gather_ns, copy_ns = (
        _mean_ns_per_byte(job, "all-gather", sizes.gathered_bytes),
        NS_PER_S / device.memory_bytes_per_s,
    )
    slowdown = 1 / max(1 - device.contention, 1 / tuning.MAX_SLOWDOWN)
    device_ns, host_ns = durations.device_before_ns, durations.host_before_ns
    host_bound = device.kind == "cpu" or (counts_host and host_ns[-1] * slowdown > device_ns[-1])
    ramp_ns = device.link.ramp_bytes * min(gather_ns, NS_PER_S / device.link.bytes_per_s)
    widths = (DTYPE_BYTES[parameter.dtype] + DTYPE_BYTES[parameter.shard_dtype] for parameter in job.graph.parameters)
    forward_ns = max(device_ns[backward_position], host_ns[backward_position])
    return Costs(
        gather_ns_per_byte=gather_ns,
        node_ns_per_byte=ns_per_byte(cluster.node_group(), "all-gather"),
        reduce_ns_per_byte=_mean_ns_per_byte(job, "reduce-scatter", sizes.reduced_bytes),
        copy_ns_per_byte=copy_ns,
        transfer_ns=latency_ns(cluster, "all-gather") + device.transfer_host_ns * host_bound + ramp_ns,
        tensor_ns=device.link.tensor_ns * (cluster.ranks > 1) + device.launch_ns * host_bound,
        pack_ns=[
            size * copy_ns for size in map(mul, widths, (p.padded_numel(cluster.ranks) for p in job.graph.parameters))
        ],
        contention=device.contention,
        slowdown=slowdown,
        host_bound=host_bound,
        forward_ns=forward_ns,
        backward_ns=max(device_ns[-1], host_ns[-1]) - forward_ns,
        update=durations.update(),
    )


def _mean_ns_per_byte(job: Job, kind: Collective, sizes_bytes: Sequence[int]) -> float:
    """Experts are sharded over other ranks than the rest. The estimates use one rate, and the clock uses both."""
    dense_ns, expert_ns = (ns_per_byte(job.cluster.along(axis), kind) for axis in ("shard", "expert shard"))
    expert_bytes = sum(size for size, each in zip(sizes_bytes, job.graph.parameters, strict=True) if each.ep > 1)
    return dense_ns + (expert_ns - dense_ns) * expert_bytes / max(sum(sizes_bytes), 1)


def demand_of(job: Job, live: LiveMemory, update_bytes: int) -> Demand:
    """Add the sharded gradients to the live memory. Each is allocated while its unsharded gradient still exists."""
    peaks, shards = live.peak_bytes, live.shards_bytes
    first = list(map(max, map(add, peaks, shards), map(add, live.ending_bytes, (*shards[1:], shards[-1]))))
    later = [peak + shards[-1] for peak in peaks]
    worst = first if job.accumulate == 1 else later
    return Demand(live, first, later, worst, max(worst), update_bytes)


def with_link_as_limit(analysis: Analysis) -> Analysis | None:
    """Return the analysis without the host's costs, if the host is slower than compute and the link may be slower yet.

    Whether it is depends on how many weights the budget keeps unsharded, so both kinds of plan have to be tried.
    """
    job, sizes, costs = analysis.job, analysis.sizes, analysis.costs
    link_ns = (
        2 * sizes.all_gathered_bytes * costs.gather_ns_per_byte + sizes.all_reduced_bytes * costs.reduce_ns_per_byte
    )
    if job.cluster.device.kind == "cpu" or not costs.host_bound or link_ns < costs.forward_ns + costs.backward_ns:
        return None
    backward_position = job.graph.anchors[analysis.backward_anchor].position
    return replace(analysis, costs=_costs(job, analysis.durations, sizes, backward_position, counts_host=False))


def with_arena_freed_at_peak(analysis: Analysis) -> Analysis | None:
    """Return the analysis for plans that free the arena while memory peaks, or None if that cannot help.

    It can help only where the ops at the peak use no weight, as in a language model's loss.
    """
    demand, windows = analysis.demand, [window for found in analysis.windows for window in found]
    peak_anchor = demand.worst_bytes.index(demand.peak_bytes)
    start = max((end for opened, end in windows if opened <= peak_anchor), default=peak_anchor + 1)
    stop = min((opened for opened, _ in windows if opened > peak_anchor), default=0)
    if not start <= peak_anchor < stop <= analysis.pre_gradient_anchor:
        return None
    # What the ops need while the arena is freed does not limit its size, so that part of the curve is levelled.
    level = [demand.live.ending_bytes[start - 1]] * (stop - start)
    live = demand.live._replace(
        peak_bytes=[*demand.live.peak_bytes[:start], *level, *demand.live.peak_bytes[stop:]],
        ending_bytes=[*demand.live.ending_bytes[:start], *level, *demand.live.ending_bytes[stop:]],
    )
    levelled = demand_of(analysis.job, live, demand.peak_bytes)
    if max(levelled.peak_bytes, demand.update_bytes) >= demand.peak_bytes:
        return None
    return replace(analysis, demand=levelled, arena_free_anchors=(start, stop))


def describe_anchor(graph: Graph, index: int) -> str:
    """Name an anchor for a printed plan."""
    anchor = graph.anchors[index]
    if anchor.parameter is not None:
        return f"the gradient of {graph.parameters[anchor.parameter].name}"
    if anchor.kind in ("start", "end"):
        return f"the {anchor.kind}"
    again = f" (call {anchor.occurrence + 1})" if anchor.occurrence else ""
    moment = {"enter": "the entry", "exit": "the exit", "backward": "the backward"}[anchor.kind]
    return f"{moment} of {anchor.module or 'the model'}{again}"


class Points(Struct, frozen=True):
    """The scheduling points of one micro-batch: see [Note: time axes]. Each list has an entry for each point."""

    anchors: list[int]
    positions: list[int]
    device_ns: list[int]
    host_ns: list[int]
    """These two are the device's and the host's time for all the ops before the point."""
    pace_ns: list[float]
    """About when compute reaches the point if the link is always busy and compute never waits for it."""
    first_demand_bytes: list[int]
    later_demand_bytes: list[int]
    gradients: dict[int, int]
    """For each point at which a gradient is ready, its parameter."""
    backward_point: int
    pre_gradient_point: int
    arena_free_points: tuple[int, int] | None


class Bucket(Struct, frozen=True):
    """Weights that are all-gathered and resharded together, and that lie side by side in the arena."""

    parameters: tuple[int, ...]
    offsets: tuple[int, ...]
    """Where each weight lies, from the start of the bucket."""
    staged: bool
    """Whether its weights are small enough to be gathered as one tensor into staging, and then copied out."""
    window_points: list[tuple[int, int]]


class Bucketing(Struct, frozen=True):
    """One way to group the weights into buckets, with the scheduling points that follow from it."""

    points: Points
    buckets: list[Bucket]
    bucket_bytes: list[int]
    windows: list[tuple[int, int, int]]
    """The start point, the end point and the bucket of every window, in order."""
    opened_bytes: list[int]
    """For each point, the total size of the buckets of all the windows that start before it."""
    neighbours: list[set[int]]
    """For each bucket, the buckets that must be unsharded at the same time as it."""
    tight_offsets: Offsets
    least_bytes: int
    """The memory that the weights need at `tight_offsets`, where none stays unsharded outside its windows."""
    keep_order: list[int]
    """The buckets, starting with those that are cheapest to keep for backward because forward uses them last."""


def bucket_weights(analysis: Analysis, most_bytes: int) -> Bucketing:
    """Group the weights into buckets of at most `most_bytes`. A larger weight has a bucket to itself."""
    groups = _group_weights(analysis, most_bytes)
    # A bucket's n-th window spans the n-th window of each of its weights.
    members = ([analysis.windows[parameter] for parameter in group] for group, _ in groups)
    spans = [merged((min(nth)[0], max(end for _, end in nth)) for nth in zip(*each, strict=True)) for each in members]
    points = _find_points(analysis, [anchor for windows in spans for window in windows for anchor in window])
    point_of = {anchor: point for point, anchor in enumerate(points.anchors)}

    buckets, sizes = [], []
    for (group, staged), span in zip(groups, spans, strict=True):
        padded = (round_up(analysis.sizes.gathered_bytes[parameter], ARENA_ALIGNMENT_BYTES) for parameter in group)
        *offsets, size_bytes = accumulate(padded, initial=0)
        buckets.append(Bucket(tuple(group), tuple(offsets), staged, [(point_of[a], point_of[b]) for a, b in span]))
        sizes.append(size_bytes)
    windows = sorted((*window, index) for index, bucket in enumerate(buckets) for window in bucket.window_points)
    opening = [0] * len(points.anchors)
    for start_point, _, index in windows:
        opening[start_point] += sizes[index]

    def cost_of_keeping(index: int) -> tuple[bool, int]:
        ends = [end for start, end in buckets[index].window_points if start < points.backward_point]
        return not ends or buckets[index].window_points[-1][1] <= points.backward_point, -max(ends, default=0)

    neighbours, order = find_neighbours(len(buckets), windows), sorted(range(len(buckets)), key=cost_of_keeping)
    tight, opened = pack_tightly(sizes, neighbours, range(len(buckets))), [0, *accumulate(opening)]
    return Bucketing(points, buckets, sizes, windows, opened, neighbours, tight, extent_bytes(sizes, tight), order)


def _group_weights(analysis: Analysis, most_bytes: int) -> list[tuple[list[int], bool]]:
    """Return groups of weights in order of first use, and whether each group is staged.

    A weight is staged if reading and writing it once more costs less than its own tensor in a coalesced all-gather.
    Such weights are grouped apart from the rest, so that a norm between two matrices does not force a copy on them.
    """
    groups: list[tuple[list[int], bool]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    freed, graph, costs = analysis.arena_free_anchors, analysis.job.graph, analysis.costs
    for _, parameter in sorted((windows[0], index) for index, windows in enumerate(analysis.windows) if windows):
        size_bytes, windows = analysis.sizes.gathered_bytes[parameter], analysis.windows[parameter]
        weight, is_small = graph.parameters[parameter], 2 * size_bytes * costs.copy_ns_per_byte < costs.tensor_ns
        staged = is_small and not weight.has_padded_slices(analysis.job.cluster.ranks)
        # No bucket's window may span the freeing of the arena, so its weights have equally many windows before that.
        earlier = freed and sum(end <= freed[0] for _, end in windows)
        kind = (staged, len(windows), earlier, weight.dtype, weight.ep)
        group, filled_bytes = filling.get(kind, ([], 0))
        if not group or filled_bytes + size_bytes > most_bytes or not most_bytes:
            group, filled_bytes = [], 0
            groups.append((group, staged))
        group.append(parameter)
        filling[kind] = (group, filled_bytes + size_bytes)
    return groups


def _find_points(analysis: Analysis, window_anchors: Sequence[int]) -> Points:
    """Keep only the anchors at which a plan may have to act, so that scheduling has fewer to visit."""
    graph, durations, freed = analysis.job.graph, analysis.durations, analysis.arena_free_anchors
    landmarks = (0, analysis.backward_anchor, analysis.pre_gradient_anchor, len(graph.anchors) - 1, *(freed or ()))
    anchors = sorted({*landmarks, *analysis.gradient_anchors.values(), *window_anchors})
    point_of = {anchor: point for point, anchor in enumerate(anchors)}
    positions = [graph.anchors[anchor].position for anchor in anchors]
    device_ns = [durations.device_before_ns[position] for position in positions]
    gradients = {point_of[anchor]: parameter for parameter, anchor in analysis.gradient_anchors.items()}
    pace_ns = [0.0]
    for point, (before_ns, after_ns) in enumerate(pairwise(device_ns)):
        pack_ns = analysis.costs.pack_ns[gradients[point]] if point in gradients else 0
        pace_ns.append(pace_ns[-1] + (after_ns - before_ns + pack_ns) * analysis.costs.slowdown)

    def by_point(by_anchor: list[int]) -> list[int]:
        return [*(max(by_anchor[start:stop]) for start, stop in pairwise(anchors)), by_anchor[-1]]

    return Points(
        anchors=anchors,
        positions=positions,
        device_ns=device_ns,
        host_ns=[durations.host_before_ns[position] for position in positions],
        pace_ns=pace_ns,
        first_demand_bytes=by_point(analysis.demand.first_bytes),
        later_demand_bytes=by_point(analysis.demand.later_bytes),
        gradients=gradients,
        backward_point=point_of[analysis.backward_anchor],
        pre_gradient_point=point_of[analysis.pre_gradient_anchor],
        arena_free_points=freed and (point_of[freed[0]], point_of[freed[1]]),
    )
