"""What fills a device at the peak of a plan, and how high each phase of a step peaks."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable
from itertools import islice
from types import MappingProxyType
from typing import NamedTuple

from zcore.cost.cluster import Cluster
from zcore.graph.ir import Graph
from zcore.plan.allocations import Allocations, Span, running_bytes
from zcore.plan.arrangement import as_run
from zcore.plan.footprint import Footprint
from zcore.plan.instructions import CopyIn, Gather
from zcore.plan.plan import Plan
from zcore.plan.sizes import bucket_range, covered_bytes, rows_of
from zcore.units import format_bytes

KINDS = (
    "parameters", "gradients", "optimizer", "activations", "temporaries", "gathered", "communication",
    "buffers", "batch", "workspace", "rounding",
)  # fmt: skip

_KIND_OF_STORAGE = MappingProxyType({
    "parameter": "parameters", "buffer": "buffers", "batch": "batch", "activation": "activations",
    "gradient": "gradients", "optimizer": "optimizer", "temporary": "temporaries",
})  # fmt: skip


class LiveTensor(NamedTuple):
    label: str
    module: str
    kind: str
    size_bytes: int


class Contents(NamedTuple):
    phase: str
    place: str
    """The op that reaches the peak and its module, in words."""
    by_kind: dict[str, int]
    """The sizes sum to the allocated peak. Kinds that take no memory are left out."""
    tensors: list[LiveTensor]
    """The tensors that are alive at the peak, the largest first."""

    def summary(self) -> str:
        largest = sorted(self.by_kind.items(), key=lambda item: -item[1])
        return ", ".join(f"{kind} {format_bytes(size_bytes)}" for kind, size_bytes in largest)


def peak_contents(plan: Plan, graph: Graph, cluster: Cluster, footprint: Footprint) -> Contents:
    graph = as_run(plan, graph)
    allocations = Allocations(graph, cluster)
    *earlier, span = islice(allocations.spans(plan), footprint.peak_span + 1)
    live: dict[Hashable, int] = {}
    for before in earlier:
        running_bytes(before.events, live)
    totals = running_bytes(span.events, dict(live))[1:]
    highest = max(range(len(totals)), key=totals.__getitem__, default=0)
    live_bytes = sum(live.values()) + running_bytes(span.events[: highest + 1], live)[-1]
    names = AllocationNames(plan, graph)
    tensors = [tensor for key, size_bytes in live.items() if size_bytes for tensor in names.of(key, size_bytes)]
    sizes: Counter[str] = Counter(rounding=footprint.peak_allocated_bytes - live_bytes)
    for tensor in tensors:
        sizes[tensor.kind] += tensor.size_bytes
    tensors.sort(key=lambda tensor: -tensor.size_bytes)
    by_kind = {kind: sizes[kind] for kind in KINDS if sizes[kind]}
    return Contents(*_peak_location(allocations, span, highest), by_kind, tensors)


def phase_peaks(plan: Plan, graph: Graph, cluster: Cluster) -> dict[str, int]:
    """Return each phase's peak, without the allocator's rounding.

    `resident` is what stays between steps, and `backward` includes recomputation.
    """
    allocations = Allocations(as_run(plan, graph), cluster)
    firsts, boundary = allocations.ops.firsts, allocations.graph.passes()[1].start
    peaks = dict.fromkeys(("resident", "forward", "backward", "optimizer"), 0)
    sizes: dict[Hashable, int] = {}
    live_bytes = 0
    for span in allocations.spans(plan):
        if span.part == "update":
            parts = [("optimizer", span.events)]
        elif span.part == "ops":
            cut = max(firsts[boundary] - firsts[span.start], 0)
            parts = [("forward", span.events[:cut]), ("backward", span.events[cut:])]
        else:
            parts = [("forward" if span.start < boundary else "backward", span.events)]
        for phase, events in parts:
            if events or phase == "optimizer":
                totals = running_bytes(events, sizes, live_bytes)
                peaks[phase], live_bytes = max(peaks[phase], *totals), totals[-1]
    return peaks | {"resident": live_bytes}


class AllocationNames:
    """Says what an allocation is."""

    def __init__(self, plan: Plan, graph: Graph) -> None:
        self._plan, self._graph = plan, graph
        self._creators = {s: op for op in (*graph.ops, *graph.first_update, *graph.update) for s in op.creates}

    def of(self, key: Hashable, size_bytes: int) -> list[LiveTensor]:
        """Describe an allocation as one tensor, or the arena as one tensor for each of its uses."""
        role, index = key if isinstance(key, tuple) else ("kept", key)
        assert isinstance(index, int)
        if role == "arena":
            return [LiveTensor("staging buffer", "", "communication", size_bytes)] if index else self._arena()
        if role == "kept":
            return [self._storage(index, size_bytes)]
        if role == "buffer":
            return [LiveTensor(self._plan.buffers[index].label, "", self._plan.buffers[index].kind, size_bytes)]
        if role in ("shard", "payload", "weight", "flat-parameter", "gradient-shard"):
            name, sharded = self._graph.parameters[index].name, self._plan.sharded
            label, kind = {
                "shard": (f"shard of {name}" if sharded else name, "parameters"),
                "payload": (f"float8 copy of the shard of {name}", "parameters"),
                "weight": (f"unsharded {name}", "gathered" if sharded else "parameters"),
                "flat-parameter": (f"flat parameter that begins with {name}", "gathered"),
                "gradient-shard": (f"gradient shard of {name}", "gradients"),
            }[role]
            return [LiveTensor(label, name.rpartition(".")[0], kind, size_bytes)]
        label, kind = {
            "flat": ("flat buffer of a gather", "communication"),
            "scratch": ("a kernel's scratch space", "temporaries"),
            "workspace": ("cuBLAS workspace", "workspace"),
        }[role]
        return [LiveTensor(label, "", kind, size_bytes)]

    def _storage(self, index: int, size_bytes: int) -> LiveTensor:
        storage, op = self._graph.storages[index], self._creators.get(index)
        kind = _KIND_OF_STORAGE[storage.kind]
        if storage.parameter is not None:
            name = self._graph.parameters[storage.parameter].name
            role = {"gradients": "unsharded gradient", "optimizer": "optimizer state"}.get(kind, "temporary")
            return LiveTensor(f"{role} of {name}", name.rpartition(".")[0], kind, size_bytes)
        form = f"{storage.dtype}{list(storage.shape)}"
        if op is None:
            return LiveTensor(f"{storage.kind} {form}", "", kind, size_bytes)
        return LiveTensor(f"{form} from {op.label}", op.module, kind, size_bytes)

    def _arena(self) -> list[LiveTensor]:
        """Divide the arena by use. A range that holds weights at one time and staging at another counts as weights."""
        plan, parameters = self._plan, self._graph.parameters
        buckets, weights = [], []
        for step in plan.instructions():
            if isinstance(step, CopyIn):
                slots = zip(step.chunks, step.bucket_slots, strict=True)
                buckets += [bucket_range(rows_of(self._graph, plan.ranks, c), slot) for c, slot in slots if slot.add]
            elif isinstance(step, Gather) and step.offsets is not None:
                sizes = (parameters[index].gathered_bytes(plan.ranks) for index in step.parameters)
                weights += [(start, start + size_bytes) for start, size_bytes in zip(step.offsets, sizes, strict=True)]
            for index, start in (
                zip(step.parameters, step.second_copies, strict=False) if isinstance(step, Gather) else ()
            ):
                weights.append((start, start + parameters[index].gathered_bytes(plan.ranks) // plan.node_ranks))
        bucket_bytes, both_bytes = covered_bytes(buckets), covered_bytes(buckets + weights)
        parts = (
            LiveTensor("arena: gathered weights", "", "gathered", both_bytes - bucket_bytes),
            LiveTensor("arena: accumulated gradients", "", "gradients", bucket_bytes),
            LiveTensor("arena: staging", "", "communication", plan.arena_bytes - both_bytes),
        )
        return [part for part in parts if part.size_bytes]


def _peak_location(allocations: Allocations, span: Span, event: int) -> tuple[str, str]:
    ops, firsts = allocations.graph.ops, allocations.ops.firsts
    step = ("first", "second")[span.step]
    if span.part == "update":
        return "optimizer", f"the {step} optimizer step"
    if span.part == "setup" or not ops:
        return "setup", "before the first step"
    position = bisect_right(firsts, firsts[span.start] + event) - 1 if span.part == "ops" else span.start
    op = ops[min(position, len(ops) - 1)]
    return op.phase, f"{op.label}, in the {step} step"
