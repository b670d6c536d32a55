"""`zsim gathered`: forward passes under `zrt.gathered`, through the pool's policy and the model of the allocator."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from itertools import count
from typing import Any

from zcore.errors import InputError
from zcore.graph.ir import Graph
from zcore.memory.allocator import Block, CachingAllocator, OutOfMemory
from zcore.memory.pool import Pool, PoolCounts
from zcore.schedule.inference import Streaming, plan_streaming, reserve_bytes, resting_bytes, without_gradients
from zcore.schedule.job import Job
from zcore.units import format_bytes
from zsim.studies.setup import Progress, Setup, job_for

MAX_PASSES = 1000


@dataclass(frozen=True)
class Evaluation:
    """Forward passes of the set-up's batch, without gradients, between two training steps."""

    streaming: Streaming
    passes: int
    fits: bool
    peak_allocated_bytes: int
    """The peak, with estimated activations. If the job does not fit, this is what it would need."""
    allocator_retries: int
    pool: PoolCounts

    def to_json(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "passes": self.passes,
            "kept_bytes": self.streaming.kept_bytes,
            "bytes_per_pass": self.streaming.pass_bytes,
            "link_seconds_per_pass": self.streaming.pass_ns / 1e9,
            "peak_allocated_bytes": self.peak_allocated_bytes,
            "allocator_retries": self.allocator_retries,
            "pool": asdict(self.pool),
        }

    def __str__(self) -> str:
        verdict = "It fits" if self.fits else "It runs out of memory"
        lines = [str(self.streaming), f"{verdict}, with a peak of {format_bytes(self.peak_allocated_bytes)} allocated."]
        if self.streaming.windows:
            lines.append(f"Over {self.passes:,} passes the pool has {self.pool}.")
        return "\n".join(lines)


def gathered(
    setup: Setup, passes: int = 8, reserve: str | int | None = None, progress: Progress | None = None
) -> Evaluation:
    """Is the model gathered once for evaluation and generation, and if not, what does each forward pass cost?"""
    if not 1 <= passes <= MAX_PASSES:
        raise InputError(f"passes must be from 1 to {MAX_PASSES:,}, not {passes}")
    if setup.policy != "planned":
        raise InputError(f"zrt.gathered runs under the planned policy, not under {setup.policy}")
    # Checkpointing changes nothing without gradients.
    return evaluate(job_for(setup, progress, "none" if setup.checkpointing == "auto" else None), passes, reserve)


def evaluate(job: Job, passes: int, reserve: str | int | None = None) -> Evaluation:
    graph, cluster = job.graph, job.cluster
    resident_bytes = resting_bytes(graph, cluster.ranks)
    unused_bytes = job.budget_bytes - cluster.overhead_bytes - resident_bytes
    streaming = plan_streaming(graph, cluster, unused_bytes - reserve_bytes(graph, cluster, reserve, job.budget_bytes))

    def run(capacity_bytes: int | None) -> tuple["_Device", PoolCounts]:
        newest_first = cluster.device.ties_by_address
        allocator = CachingAllocator(capacity_bytes, expandable=job.expandable, newest_first=newest_first)
        device = _Device(allocator, cluster.device.kind == "cuda")
        return device, _run_passes(graph, streaming, device, passes)

    try:
        device, counts = run(max(unused_bytes, 0) if cluster.device.kind == "cuda" else None)
        fits = device.peak_bytes <= unused_bytes
    except OutOfMemory:
        (device, counts), fits = run(None), False
    return Evaluation(streaming, passes, fits, resident_bytes + device.peak_bytes, device.retries(), counts)


class _Device:
    """The pool's memory. A CPU has no cache, and a tensor there takes its own bytes and no more."""

    exhaustion: type[Exception] = OutOfMemory

    def __init__(self, allocator: CachingAllocator, cached: bool) -> None:
        self.peak_bytes = self._live_bytes = 0
        self._allocator = allocator
        self._cached = cached
        self._blocks: dict[int, tuple[Block, int]] = {}
        self._numbers = count()

    def allocate(self, size_bytes: int) -> int:
        block, number = self._allocator.allocate(size_bytes), next(self._numbers)
        self._blocks[number] = (block, block.size_bytes if self._cached else size_bytes)
        self._live_bytes += self._blocks[number][1]
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        return number

    def free(self, buffer: int) -> None:
        block, size_bytes = self._blocks.pop(buffer)
        self._live_bytes -= size_bytes
        self._allocator.free(block)

    def free_bytes(self) -> int:
        return self._allocator.capacity_bytes - self._live_bytes

    def retries(self) -> int:
        return self._allocator.retries

    def empty_cache(self) -> None:
        self._allocator.empty_cache()


def _run_passes(graph: Graph, streaming: Streaming, device: _Device, passes: int) -> PoolCounts:
    device.allocate(streaming.kept_bytes)
    pool = Pool(device, streaming.pool_bytes, streaming.calm_takes)
    ops, windows = without_gradients(graph), streaming.windows
    entering: defaultdict[int, list[int]] = defaultdict(list)
    leaving: defaultdict[int, list[int]] = defaultdict(list)
    for index, window in enumerate(windows):
        first = min(window.ops.start, len(ops) - 1)
        entering[first].append(index)
        leaving[max(window.ops.stop - 1, first)].insert(0, index)
    for _ in range(passes):
        buffers: list[int] = []
        tensors: dict[int, int] = {}
        for position, op in enumerate(ops):
            for index in entering.get(position, ()):
                due = windows[len(buffers) : index + 1 + streaming.prefetch]
                buffers += [pool.take(window.size_bytes) for window in due]
            tensors |= {storage: device.allocate(graph.storages[storage].size_bytes) for storage in op.creates}
            device.free(device.allocate(op.scratch_bytes))
            for storage in op.frees:
                device.free(tensors.pop(storage))
            for index in leaving.get(position, ()):
                pool.give_back(buffers[index])
    return pool.counts
