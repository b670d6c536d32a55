"""Stage 5: finds the fastest candidate that fits the budget, and explains the choice.

[Note: a larger budget is never slower] The candidates, their times and the memory that each needs are all worked out
without looking at the budget, and the search skips a candidate only when a lower bound shows that it cannot win. A
candidate counts as fitting only if the allocator never has to flush its cache. Whether flushing helps does not vary
monotonically with the budget, and the smallest difference from the captured step can change it. So the flush is left as
a last resort for what the plan could not foresee. Offloading is chosen for the budget, so with it the guarantee of this
note does not hold.
"""

import heapq
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import IntEnum, auto
from functools import cache, cached_property
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from zcore.collector import collector_paused
from zcore.errors import BudgetError
from zcore.plan.contents import peak_contents
from zcore.plan.footprint import Footprint, unlimited_footprint
from zcore.plan.plan import Plan, Reason
from zcore.plan.runnable import runnable
from zcore.plan.step_time import step_time_ns
from zcore.schedule.job import Job
from zcore.schedule.lower_bound import Bound
from zcore.schedule.planner import offload, tuning
from zcore.schedule.planner.analysis import (
    Analysis,
    analyse,
    describe_anchor,
    with_arena_freed_at_peak,
    with_link_as_limit,
)
from zcore.schedule.planner.candidates import Config, list_candidates
from zcore.schedule.planner.placement import place
from zcore.schedule.planner.prefetch import Prefetch, Schedule, schedule
from zcore.units import format_bytes, format_ns


class Found(NamedTuple):
    """A plan that fits, with its step time."""

    step_ns: float
    plan: Plan


def plan_step(job: Job) -> Plan:
    """Return the fastest plan within the job's budget, or raise BudgetError with the least budget that would do."""
    planner = StepPlanner(job)
    if found := planner.find():
        return found.plan
    raise planner.refusal()


def plan_or_fall_back(job: Job) -> Plan:
    """As `plan_step`, but if nothing fits, return the smallest candidate with the budget that it needs.

    Another may need a little less, but finding that takes many times longer than finding that none fits.
    """
    planner = StepPlanner(job)
    if found := planner.find():
        return found.plan
    search = planner.plain
    return replace(search.plan(search.fallback), budget_bytes=search.footprint(search.fallback).peak_device_bytes)


class StepPlanner:
    """Plans one graph. It searches with nothing offloaded, and then with more offloaded for as long as that pays."""

    def __init__(self, job: Job) -> None:
        self.job, self.analysis = job, analyse(job)
        self.plain = Search(self.analysis)

    @collector_paused()
    def find(self) -> Found | None:
        """Return the fastest plan that fits, if any does."""
        best = self._without_offloading()
        if self.job.offload == "none" or (best and self.is_near_unconstrained(best)):
            return best
        offloadable, budget_bytes, last = offload.find_offloadable(self.analysis), self.job.budget_bytes, None
        arena_bytes, limit_bytes = self.plain.configs[0].extra_bytes, budget_bytes - self.job.cluster.overhead_bytes
        step_bytes = int(tuning.OFFLOAD_MARGIN_SHARE * budget_bytes)
        for _ in range(tuning.MAX_OFFLOAD_ATTEMPTS):
            offloading = offload.plan_offload(self.analysis, offloadable, limit_bytes - arena_bytes, limit_bytes)
            if offloading != last and not offloading.is_empty:
                search, last = Search(self.analysis, offloading), offloading
                if (found := search.run_quickly()) is None:
                    limit_bytes -= search.excess_bytes(search.fallback) + step_bytes // tuning.CORRECTION_DIVISOR
                    continue
                if best and found.step_ns > best.step_ns * (1 - tuning.MIN_GAIN):
                    break
                best = found
            limit_bytes, step_bytes = limit_bytes - step_bytes, tuning.OFFLOAD_MARGIN_GROWTH * step_bytes
        return best or self._most_offloaded.run()

    def is_near_unconstrained(self, found: Found) -> bool:
        """Return whether the largest candidate, which has all the memory that it can use, is hardly any faster."""
        largest = self.plain.schedule_of(self.plain.configs[-1]) or self.plain.fallback
        return found.step_ns * (1 - tuning.MIN_GAIN) <= largest.step_ns

    def refusal(self) -> BudgetError:
        """Return the error for a job for which `find` has found nothing."""
        smallest = self.plain if self.job.offload == "none" else self._most_offloaded
        refusals = (search.refusal() for search in (smallest, self._freeing_arena) if search)
        return min(refusals, key=lambda refusal: refusal.least_bytes)

    @cached_property
    def _most_offloaded(self) -> "Search":
        return Search(self.analysis, offload.plan_offload(self.analysis, offload.find_offloadable(self.analysis), 0, 0))

    @cached_property
    def _freeing_arena(self) -> "Search | None":
        analysis = with_arena_freed_at_peak(self.analysis)
        return None if analysis is None else Search(analysis)

    def _without_offloading(self) -> Found | None:
        """Freeing the arena at the peak costs all-gathers, so that is tried only if the arena is otherwise small."""
        best = self.plain.run()
        if best and (link_bound := with_link_as_limit(self.analysis)):
            best = _fastest(best, Search(link_bound).run(best.step_ns))
        if (best and best.plan.arena_bytes >= self.plain.candidates.ample_arena_bytes) or not self._freeing_arena:
            return best
        return _fastest(best, self._freeing_arena.run(best.step_ns if best else math.inf))


def _fastest(*options: Found | None) -> Found | None:
    return min(filter(None, options), key=lambda found: found.step_ns, default=None)


class _Known(IntEnum):
    """What the search knows of a candidate's step time. Each stage is closer than the last, and costs more."""

    BOUND_FOR_SIZE = auto()
    OWN_BOUND = auto()
    EXACT = auto()


class Search:
    """Searches the candidates of one analysis. It schedules and replays each only on demand, and remembers results."""

    def __init__(self, analysis: Analysis, offloading: offload.OffloadPlan | None = None) -> None:
        self.analysis = analysis if offloading is None else offload.after_offloading(analysis, offloading)
        self.job, self._offloading = analysis.job, offloading or offload.OffloadPlan()
        self.candidates = list_candidates(self.analysis)
        self.configs = self.candidates.configs
        self._scheduling: dict[Config, Iterator[float | Schedule]] = {}
        self._schedules: dict[Config, Schedule | None] = {}
        self._footprints: dict[Config, Footprint] = {}

    def run(self, within_ns: float = math.inf) -> Found | None:
        """Return the fastest plan that fits."""
        budget_bytes = self.job.budget_bytes
        likely = (each for each in self._fastest_first(within_ns) if self._may_fit(each.placement.config, budget_bytes))
        best = next((self._found(candidate) for candidate in likely if self.excess_bytes(candidate) <= 0), None)
        # A smaller budget would get the fallback, so no slower plan may be preferred to it.
        if (best is None or self._is_faster(self.candidates.fallback, best.step_ns)) and self.excess_bytes(
            self.fallback
        ) <= 0:
            return _fastest(best, self._found(self.fallback))
        return best

    def run_quickly(self) -> Found | None:
        """Return a good plan after few replays, by expecting each candidate to fragment like the last one tried."""
        if self.excess_bytes(self.fallback) > 0:
            return None
        wasted_bytes = max(self.footprint(self.fallback).peak_device_bytes - self._tensor_bytes(self.configs[0]), 0)
        limit_bytes = self.job.budget_bytes - wasted_bytes // tuning.CORRECTION_DIVISOR
        while True:
            fitting = self.configs[: bisect_right(self.configs, limit_bytes, key=self._tensor_bytes)]
            largest = list(islice(filter(self.is_predictable, reversed(fitting)), tuning.QUICK_CANDIDATES))
            schedules = filter(None, map(self.schedule_of, reversed(largest)))
            fastest = min(schedules, key=lambda candidate: candidate.step_ns, default=self.fallback)
            if (excess_bytes := self.excess_bytes(fastest)) <= 0:
                return self._found(fastest)
            limit_bytes = self._tensor_bytes(fastest.placement.config)
            limit_bytes -= math.ceil(excess_bytes / tuning.CORRECTION_DIVISOR)

    @cached_property
    def fallback(self) -> Schedule:
        fallback = self.schedule_of(self.candidates.fallback)
        assert fallback is not None  # Only a config that keeps weights outside the arena can lack a placement.
        return fallback

    def schedule_of(self, config: Config) -> Schedule | None:
        """Return the config's finished schedule, or None if it has no placement of its own."""
        while self._continue_scheduling(config) is not None:
            pass
        return self._schedules[config]

    def plan(self, candidate: Schedule) -> Plan:
        """Return the candidate as a plan, without its explanation."""
        programs = self.job.across_replicas(candidate.programs)
        plan = replace(self._blank, programs=programs, arena_bytes=candidate.placement.arena_bytes)
        if candidate.placement.second_copies:
            plan = replace(plan, node_ranks=self.job.cluster.node_ranks)
        return offload.add_offloading(plan, self._offloading)

    def footprint(self, candidate: Schedule) -> Footprint:
        """Return the memory that the candidate takes when its allocations are replayed with no limit."""
        if (config := candidate.placement.config) not in self._footprints:
            self._footprints[config] = unlimited_footprint(self.plan(candidate), self.analysis.allocations)
        return self._footprints[config]

    def excess_bytes(self, candidate: Schedule) -> int:
        return self.footprint(candidate).peak_device_bytes - self.job.budget_bytes

    def largest_within(self, extra_bytes: int) -> Schedule:
        """Return the largest predictable candidate that takes at most this much beyond the ops' peak."""
        count = max(bisect_right(self.configs, extra_bytes, key=lambda config: config.extra_bytes), 1)
        predictable = filter(self.is_predictable, reversed(self.configs[:count]))
        return next(filter(None, map(self.schedule_of, predictable)), self.fallback)

    def is_predictable(self, config: Config) -> bool:
        """Return whether other candidates predict its fragmentation. Transfers outside the arena may add gigabytes."""
        return self.job.cluster.device.kind == "cpu" or not config.grows_outside_arena

    def refusal(self) -> BudgetError:
        """Return the error that gives the least budget for which this search would find a plan, and what fills it."""
        job, plan, footprint = self.job, self.plan(self.fallback), self.footprint(self.fallback)
        least_bytes = footprint.peak_device_bytes
        for config in self.configs:  # A larger plan may happen to fragment the cache less.
            is_smaller = self._tensor_bytes(config) < least_bytes and self._may_fit(config, least_bytes - 1)
            if is_smaller and (other := self.schedule_of(config)):
                ample_bytes = math.ceil(self._tensor_bytes(config) * tuning.AMPLE_BUDGET_RATIO)
                tried_bytes = min(self._expected_bytes(config), ample_bytes)
                least_bytes = min(least_bytes, max(tried_bytes, self.footprint(other).peak_device_bytes))
        filled = peak_contents(plan, job.graph, job.cluster, footprint).summary()
        if outside_bytes := least_bytes - footprint.peak_allocated_bytes:
            filled += f", and {format_bytes(outside_bytes)} of CUDA context, communicator, fragmentation and margin"
        advice = "Raise the budget, add ranks, shorten the batch, or turn on checkpointing or offload"
        if refused_bytes := self._offloading.refused_bytes:
            advice = (
                f"The host has too little memory to offload more: {format_bytes(job.host_budget_bytes or 0)} for each "
                f"rank, where up to {format_bytes(self._offloading.host_bytes + refused_bytes)} could go"
            )
        return BudgetError(
            f"no plan fits a budget of {format_bytes(job.budget_bytes)}: the least possible is "
            f"{format_bytes(least_bytes)} ({least_bytes:,} bytes), filled by {filled}. {advice}",
            least_bytes,
        )

    def _fastest_first(self, within_ns: float) -> Iterator[Schedule]:
        """Yield the candidates whose tensors fit, fastest first, by always refining the one with the lowest bound."""
        configs, peak_bytes = self.configs, self.analysis.demand.peak_bytes
        count = bisect_right(configs, self.job.budget_bytes, key=self._tensor_bytes)
        queue = [(0.0, _Known.BOUND_FOR_SIZE, count - 1)] if count else []
        while queue and queue[0][0] < within_ns:
            least_ns, known, index = heapq.heappop(queue)
            config = configs[index]
            if known == _Known.BOUND_FOR_SIZE:
                heapq.heappush(queue, (self._own_bound_ns(config), _Known.OWN_BOUND, index))
                if index:  # The bound for the next smaller size also holds for every size below it.
                    smaller_ns = self._bound_ns(peak_bytes + configs[index - 1].extra_bytes)
                    heapq.heappush(queue, (smaller_ns, _Known.BOUND_FOR_SIZE, index - 1))
            elif (closer_ns := self._continue_scheduling(config)) is not None:
                heapq.heappush(queue, (max(least_ns, closer_ns), _Known.OWN_BOUND, index))
            elif candidate := self._schedules[config]:
                if known == _Known.EXACT:
                    yield candidate
                else:
                    heapq.heappush(queue, (candidate.step_ns, _Known.EXACT, index))

    def _is_faster(self, config: Config, than_ns: float) -> bool:
        """Return whether a candidate beats this time, scheduling only as much of it as it takes to tell."""
        least_ns: float | None = self._own_bound_ns(config)
        while least_ns is not None and least_ns < than_ns:
            least_ns = self._continue_scheduling(config)
        candidate = self._schedules.get(config)
        return candidate is not None and candidate.step_ns < than_ns

    def _own_bound_ns(self, config: Config) -> int:
        """Return the lower bound for a config's size and its largest reduce-scatter, which accumulating may exceed."""
        reduce_bytes = None if config.accumulated_bytes else config.max_transfer_bytes
        return self._bound_ns(self.analysis.demand.peak_bytes + config.extra_bytes, reduce_bytes)

    def _continue_scheduling(self, config: Config) -> float | None:
        """Schedule a little more of a candidate, and return a lower bound on its time. Return None once it is done."""
        if config in self._schedules:
            return None
        if config not in self._scheduling:
            placement = place(self.analysis, self.candidates.bucketing(config.bucket_bytes), config)
            self._scheduling[config] = schedule(self.analysis, placement) if placement else iter(())
        progress = next(self._scheduling[config], None)
        if progress is not None and not isinstance(progress, Schedule):
            return progress
        self._schedules[config] = progress
        del self._scheduling[config]
        return None

    @cached_property
    def _bound_ns(self) -> Callable[..., int]:
        return cache(Bound(self.job, self.analysis.durations, self.analysis.demand.live).at)

    @cached_property
    def _blank(self) -> Plan:
        returns_arena = self.analysis.demand.update_bytes > self.analysis.demand.peak_bytes
        return self.job.plan("planned", (), empties_cache=True, arena_returned=returns_arena)

    def _tensor_bytes(self, config: Config) -> int:
        """Return the budget that a candidate would need with an allocator that wastes nothing."""
        demand = self.analysis.demand
        return max(demand.peak_bytes + config.extra_bytes, demand.update_bytes) + self.job.cluster.overhead_bytes

    def _may_fit(self, config: Config, budget_bytes: int) -> bool:
        """Return whether a candidate is worth replaying through the allocator, which is the slow part of the search."""
        is_ample = self._tensor_bytes(config) * tuning.AMPLE_BUDGET_RATIO <= budget_bytes
        return is_ample or self._expected_bytes(config) <= budget_bytes

    def _expected_bytes(self, config: Config) -> int:
        """Return the budget that a candidate would need with most of the fragmentation of a similar one."""
        similar = self._largest_of_kind[self._kind(config)]
        if self.job.cluster.device.kind == "cpu" or (probe := self.schedule_of(similar)) is None:
            return self._tensor_bytes(config)
        wasted_bytes = max(self.footprint(probe).peak_device_bytes - self._tensor_bytes(similar), 0)
        return self._tensor_bytes(config) + int(tuning.EXPECTED_FRAGMENTATION_SHARE * wasted_bytes)

    def _kind(self, config: Config) -> object:
        """Return a key that is equal for candidates that are expected to fragment alike."""
        size_class = int(math.log(self._tensor_bytes(config) + 1, tuning.SIMILAR_SIZE_RATIO))
        return size_class, config.grows_outside_arena, config.keeps_outside_arena

    @cached_property
    def _largest_of_kind(self) -> dict[object, Config]:
        return {self._kind(config): config for config in self.configs}

    def _found(self, chosen: Schedule) -> Found:
        """Time the chosen candidate with its offloading, and attach the explanation that a printed plan shows."""
        job, analysis = self.job, self.analysis
        notes, offloads = offload.explain_offloading(analysis, self._offloading)
        if analysis.arena_free_anchors:
            start, stop = (describe_anchor(job.graph, anchor) for anchor in analysis.arena_free_anchors)
            notes.append(f"The arena is freed from {start} to {stop}, where memory peaks and no weight is used.")
        reasons = (*self._explain_rejections(chosen), *offloads, *_explain_buckets(analysis, chosen))
        plan = replace(self.plan(chosen), reasons=reasons, notes=(*analysis.durations.notes, *notes))
        return Found(step_time_ns(runnable(plan), job.graph, job.cluster, analysis.durations), plan)

    def _explain_rejections(self, chosen: Schedule) -> Iterator[Reason]:
        """Say what the next larger and the largest candidate would save, and how far over the budget they are."""
        extra_bytes, largest = chosen.placement.config.extra_bytes, self.configs[-1]
        larger = next((config for config in self.configs if config.extra_bytes > extra_bytes), largest)
        for config, label in {larger: "The next larger plan", largest: "The largest plan"}.items():
            rejected = self.schedule_of(config)
            if rejected is None or rejected.step_ns >= chosen.step_ns:
                continue
            about, excess_bytes = "about ", self.excess_bytes(chosen) + config.extra_bytes - extra_bytes
            if config in self._footprints:
                about, excess_bytes = "", self.excess_bytes(rejected)
            if excess_bytes > 0:
                saving, excess = format_ns(chosen.step_ns - rejected.step_ns), about + format_bytes(excess_bytes)
                yield Reason(
                    (), f"{label} would save {saving} a step, and was rejected: it is {excess} over the budget"
                )


def _explain_buckets(analysis: Analysis, chosen: Schedule) -> Iterator[Reason]:
    """Say of each bucket when it is all-gathered, how long it stays unsharded, and why."""
    graph, placement, bucketing = analysis.job.graph, chosen.placement, chosen.placement.bucketing
    anchors, sizes = bucketing.points.anchors, bucketing.bucket_bytes
    prefetches: defaultdict[int, list[Prefetch]] = defaultdict(list)
    for prefetch in chosen.prefetches:
        prefetches[prefetch.live.bucket].append(prefetch)

    def is_regathered(index: int) -> bool:
        pairs = pairwise(prefetch.live for prefetch in prefetches[index])
        return any(one.program + one.end_point // len(anchors) == other.program for one, other in pairs)

    # Buckets are kept in the order of `keep_order`, so keeping one means keeping all that come before it.
    regathered = list(filter(is_regathered, bucketing.keep_order))
    shortfalls = dict(zip(regathered, accumulate(sizes[index] for index in regathered), strict=True))
    labels = (("",), ("first", "last"), ("first", "middle", "last"))[len(chosen.programs) - 1]

    def when(program: int, point: int) -> str:
        label = labels[program + point // len(anchors)]
        return describe_anchor(graph, anchors[point % len(anchors)]) + (f" ({label} micro-batch)" if label else "")

    for index, bucket in enumerate(bucketing.buckets):
        lines = [f"{format_bytes(sizes[index])}, all-gathered {'through staging' if bucket.staged else 'in place'}"]
        for live, point, in_arena in prefetches[index]:
            where = f"at offset {placement.bucket_ranges[index][0]:,}" if in_arena else "outside the arena"
            span = f"from {when(live.program, live.start_point)} to {when(live.program, live.end_point)}"
            lines.append(f"all-gather starts at {when(live.program, point)}; unsharded {where} {span}")
        if index in shortfalls:
            lines.append(f"resharded between uses, since keeping it needs {format_bytes(shortfalls[index])} more")
        elif len(bucket.window_points) > 1:
            lines.append("kept unsharded between uses, since nothing else needs that memory meanwhile")
        if bucket.parameters[0] in placement.second_copies:
            lines.append("a step's later all-gathers stay within the node, from a second copy that its first leaves")
        if count := sum(parameter in placement.accumulated for parameter in bucket.parameters):
            lines.append(f"{count} gradient(s) are accumulated unsharded, and reduced only in the last micro-batch")
        if any(parameter in placement.deferred for parameter in bucket.parameters):
            lines.append("its reduce-scatter overlaps the next forward, when the link is idle")
        yield Reason(tuple(graph.parameters[parameter].name for parameter in bucket.parameters), "\n".join(lines))
    if unused := tuple(p.name for p, windows in zip(graph.parameters, analysis.windows, strict=True) if not windows):
        yield Reason(unused, "never all-gathered, since no op reads it")
