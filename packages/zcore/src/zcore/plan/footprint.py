"""The memory that a plan takes: its allocations, replayed through the model of the device's allocator."""

import math
from collections.abc import Callable, Hashable, Iterable
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from zcore.cost.cluster import Cluster
from zcore.graph.ir import Graph
from zcore.memory.allocator import Block, CachingAllocator, OutOfMemory
from zcore.memory.blocks import MEDIUM_SEGMENT_BYTES, SMALL_SEGMENT_BYTES
from zcore.plan.allocations import DELAY, FREE, KEEP, RECLAIM, Allocations, Span, without_new_shards
from zcore.plan.arrangement import as_run
from zcore.plan.plan import Plan

MOST_STEPS = 32
"""How many steps, or middle micro-batches, are replayed in search of a state that repeats."""

# A reduction's buffer or a cuDNN workspace is about as large as one activation, seldom a hundredth of the peak.
# However small it is, it may need a new segment in each of the allocator's two pools.
_SCRATCH_SHARE = 0.01
_SCRATCH_SEGMENT_BYTES = SMALL_SEGMENT_BYTES + MEDIUM_SEGMENT_BYTES
_MOST_SIZES = 32
_LEAST_PRECISION = 0.005
"""The smallest device is found to within this share."""

NumberedSpan = tuple[int, Span]


class Footprint(NamedTuple):
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    peak_device_bytes: int
    """Reserved memory, the CUDA context, the communicator and the scratch margin. It is the budget that is needed."""
    peak_span: int
    """Which of `Allocations.spans` holds the allocated peak."""
    retries: int = 0
    """How often the allocator flushes its cache in a steady step."""
    delayed_bytes: int = 0
    """How far PyTorch's active peak, which counts frees that wait for another stream, is above the allocated one."""
    settles: bool = True
    """The allocator's state repeats, so these figures hold for a run of any length."""
    peak_asked_bytes: int = 0
    """The lowest cap on PyTorch's allocator under which it never flushes its cache."""
    scratch_margin_bytes: int = 0
    """The room that the planner leaves for what kernels allocate and free within one op, which a capture on fake
    tensors sees only in part. Other systems leave none."""


def footprint(plan: Plan, graph: Graph, cluster: Cluster) -> Footprint:
    """Under the plan's budget, where the allocator flushes its cache if it must. If even that fails, without one."""
    allocations = Allocations(as_run(plan, graph), cluster)
    within = _within(plan, allocations, plan.budget_bytes) if cluster.device.kind == "cuda" else None
    return within or unlimited_footprint(plan, allocations)


def runs_within(plan: Plan, graph: Graph, cluster: Cluster, device_bytes: int) -> bool:
    """Whether the plan runs on a GPU with this much memory, if need be by flushing the allocator's cache."""
    return _within(plan, Allocations(as_run(plan, graph), cluster), device_bytes) is not None


def least_footprint(plan: Plan, graph: Graph, cluster: Cluster, unlimited: Footprint) -> Footprint:
    """The footprint on the smallest GPU that would do, for a plan that runs out of memory within its budget.

    Fragmentation can stop a job on a GPU that is larger than one on which it runs, so sizes are tried from the smallest
    up before the gap is halved.
    """
    allocations, best = Allocations(as_run(plan, graph), cluster), unlimited
    too_small_bytes = max(plan.budget_bytes, unlimited.peak_allocated_bytes + cluster.overhead_bytes - 1)
    stride_bytes = max((best.peak_device_bytes - too_small_bytes) // _MOST_SIZES, too_small_bytes // 100, 1)
    for size_bytes in range(too_small_bytes + stride_bytes, best.peak_device_bytes, stride_bytes):
        if found := _within(plan, allocations, size_bytes):
            best = found
            break
        too_small_bytes = size_bytes
    while best.peak_device_bytes - too_small_bytes > max(_LEAST_PRECISION * too_small_bytes, MEDIUM_SEGMENT_BYTES):
        middle_bytes = (best.peak_device_bytes + too_small_bytes) // 2
        if (found := _within(plan, allocations, middle_bytes)) is None:
            too_small_bytes = middle_bytes
        else:
            best = found
    return best


def _within(plan: Plan, allocations: Allocations, device_bytes: int) -> Footprint | None:
    try:
        return _Replay(plan, allocations, max(device_bytes - allocations.cluster.overhead_bytes, 0)).footprint()
    except OutOfMemory:
        return None


def unlimited_footprint(plan: Plan, allocations: Allocations) -> Footprint:
    if allocations.cluster.device.kind == "cpu":
        return _count(allocations.spans(plan), allocations.cluster.overhead_bytes)
    return _Replay(plan, allocations, None).footprint()


def _count(spans: Iterable[Span], overhead_bytes: int) -> Footprint:
    """A CPU has no cache: a tensor takes its own bytes and no more. Its only overhead is the caller's headroom."""
    sizes: dict[Hashable, int] = {}
    live_bytes = peak_bytes = peak_span = 0
    for index, span in enumerate(spans):
        for key, size_bytes, _ in span.events:  # This is `apply` written out, to keep the planner's search fast.
            if size_bytes >= 0:
                sizes[key] = size_bytes
                live_bytes += size_bytes
                if live_bytes > peak_bytes:
                    peak_bytes, peak_span = live_bytes, index
            elif size_bytes in (FREE, DELAY):
                live_bytes -= sizes.pop(key)
            elif size_bytes == KEEP:
                sizes["kept", key] = sizes.pop(key)
    return Footprint(peak_bytes, peak_bytes, peak_bytes + overhead_bytes, peak_span)


class _Replay:
    """A plan's allocations in the model of PyTorch's allocator, for as many steps as can change anything.

    A step leaves the cache cut up differently from how it found it, so a later step can reserve more than the second,
    or run out of memory. The allocator is deterministic, so once a step begins from a state that an earlier one began
    from, every further step has been seen. The same holds for the middle micro-batches within a step.
    """

    def __init__(self, plan: Plan, allocations: Allocations, capacity_bytes: int | None) -> None:
        newest_first = allocations.cluster.device.ties_by_address
        self._allocator = CachingAllocator(capacity_bytes, expandable=plan.expandable, newest_first=newest_first)
        self._blocks: dict[Hashable, Block] = {}
        self._tickets: dict[Hashable, list[int]] = {}
        self._peak_span = 0
        self._middle_count = plan.accumulate - 2
        self._overhead_bytes = allocations.cluster.overhead_bytes
        self._leaves_margin = plan.policy == "planned"
        self._spans = enumerate(allocations.spans(plan))

    def footprint(self) -> Footprint:
        first, steady = (list(spans) for _, spans in groupby(self._spans, lambda pair: pair[1].step))
        self._step(first)
        retries, settles = self._until_it_repeats(lambda: self._step(steady), MOST_STEPS)
        allocator = self._allocator
        margin_bytes = self._leaves_margin * (
            _SCRATCH_SEGMENT_BYTES + int(_SCRATCH_SHARE * allocator.peak_reserved_bytes)
        )
        return Footprint(
            peak_allocated_bytes=allocator.peak_allocated_bytes,
            peak_reserved_bytes=allocator.peak_reserved_bytes,
            peak_device_bytes=allocator.peak_reserved_bytes + self._overhead_bytes + margin_bytes,
            peak_span=self._peak_span,
            retries=math.ceil(fmean(retries)),
            delayed_bytes=allocator.peak_active_bytes - allocator.peak_allocated_bytes,
            settles=settles,
            peak_asked_bytes=allocator.peak_asked_bytes,
            scratch_margin_bytes=margin_bytes,
        )

    def _until_it_repeats(self, run: Callable[[], None], most: int) -> tuple[list[int], bool]:
        """Call `run` until the state repeats, or `most` times.

        Returns the allocator's retries in each call of the cycle, and whether a cycle was found. If none was, the
        retries are those of all the calls.
        """
        seen: dict[Hashable, int] = {}
        retries: list[int] = []
        while (state := self._allocator.state(self._blocks)) not in seen:
            if len(retries) == most:
                return retries, False
            seen[state], before = len(retries), self._allocator.retries
            run()
            retries.append(self._allocator.retries - before)
        return retries[seen[state] :], True

    def _step(self, spans: list[NumberedSpan]) -> None:
        if self._middle_count <= 1:
            return self._run(spans)
        for micro_batch, grouped in groupby(spans, lambda pair: pair[1].micro_batch):
            (self._run_middle if micro_batch == 1 else self._run)(list(grouped))

    def _run_middle(self, spans: list[NumberedSpan]) -> None:
        """A gradient that the first micro-batch has deferred gets its shard in the second, and later ones find it."""
        self._run(spans)
        spans = [(index, span._replace(events=without_new_shards(span.events))) for index, span in spans]
        left = self._middle_count - 1

        def run() -> None:
            nonlocal left
            self._run(spans)
            left -= 1

        cycle, _ = self._until_it_repeats(run, min(left, MOST_STEPS))
        skipped, rest = divmod(left, len(cycle))
        self._allocator.retries += skipped * sum(cycle)
        for _ in range(rest):
            run()

    def _run(self, spans: Iterable[NumberedSpan]) -> None:
        allocator, blocks, tickets = self._allocator, self._blocks, self._tickets
        allocate, free = allocator.allocate, allocator.free
        for index, span in spans:
            peak_bytes = allocator.peak_allocated_bytes
            for key, size_bytes, stream in span.events:
                if size_bytes >= 0:
                    blocks[key] = allocate(size_bytes, stream)
                elif size_bytes == FREE:
                    free(blocks.pop(key))
                elif size_bytes == KEEP:
                    blocks["kept", key] = blocks.pop(key)
                elif size_bytes == DELAY:
                    tickets.setdefault(key, []).append(allocator.delay_free(blocks.pop(key)))
                elif size_bytes == RECLAIM:
                    allocator.complete_free(tickets[key].pop(0))
                else:
                    allocator.empty_cache()
            if allocator.peak_allocated_bytes > peak_bytes:
                self._peak_span = index
