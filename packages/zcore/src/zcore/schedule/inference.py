"""Plans forward passes for evaluation and generation: which weights stay unsharded, and which each pass gathers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from zcore.cost.cluster import Cluster
from zcore.cost.links import collective_ns, latency_ns
from zcore.errors import BudgetError, InputError
from zcore.graph.ir import DTYPE_BYTES, Anchor, Graph, Op
from zcore.memory.allocator import Block, CachingAllocator
from zcore.memory.pool import MOST_WASTE
from zcore.plan.payloads import payload_bytes
from zcore.plan.plan import ARENA_ALIGNMENT_BYTES
from zcore.plan.sizes import optimizer_state_bytes
from zcore.units import format_bytes, format_ns, parse_budget, round_up


class Window(NamedTuple):
    """One call of a module, and the weights that are gathered for it. They share one buffer and one all-gather."""

    module: str
    callers: tuple[str, ...]
    """The modules whose calls enclose this one, starting with the outermost."""
    parameters: tuple[int, ...]
    size_bytes: int
    wide: bool
    """Whether the all-gather also covers the weights of the module's descendants."""
    ops: range = range(0)
    """The positions of the call's ops in the graph."""


@dataclass(frozen=True)
class Streaming:
    """The plan for a forward pass. Weights that are not kept unsharded stream through a pool of buffers."""

    room_bytes: int
    """The memory that the budget leaves for unsharded weights."""
    model_bytes: int
    kept: tuple[int, ...]
    """The parameters that are gathered once."""
    kept_bytes: int
    windows: tuple[Window, ...] = ()
    """The windows of the example's forward pass, in the order in which it enters them."""
    spares: tuple[Window, ...] = ()
    """The windows of modules that the example did not call, but that another input might."""
    pool_bytes: int = 0
    prefetch: bool = False
    """Whether each window is all-gathered while the one before it runs."""
    pass_ns: int = 0
    """The link's simulated time for all `windows`."""

    @property
    def pass_bytes(self) -> int:
        return sum(window.size_bytes for window in self.windows)

    @property
    def peak_bytes(self) -> int:
        """The memory for unsharded weights, which exceeds `room_bytes` only if nothing fits."""
        return self.kept_bytes + self.pool_bytes

    def require_fit(self, budget_bytes: int) -> None:
        if (short_bytes := self.peak_bytes - self.room_bytes) > 0:
            raise BudgetError(
                f"the reserve leaves no room for the {format_bytes(self.peak_bytes)} of weights that must be unsharded "
                f"at once: lower it by {format_bytes(short_bytes)}, or raise the budget by as much",
                budget_bytes + short_bytes,
            )

    @property
    def calm_takes(self) -> int:
        """How many buffers the pool must hand out without an allocator retry before it may grow again.

        That is two forward passes, since a retry may come at a different place in each.
        """
        return 2 * len(self.windows)

    def __str__(self) -> str:
        model, room = format_bytes(self.model_bytes), format_bytes(max(self.room_bytes, 0))
        if not self.windows and not self.spares:
            return f"The weights ({model}) fit in the {room} that the budget leaves, and are gathered once."
        return (
            f"The weights ({model}) do not fit in the {room} that the budget leaves. Every forward pass, and so every "
            f"generated token, gathers {format_bytes(self.pass_bytes)} in {len(self.windows):,} transfers, which takes "
            f"{format_ns(self.pass_ns)} (simulated). With {format_bytes(self.model_bytes - self.room_bytes)} more "
            "they would be gathered once."
        )


def plan_streaming(graph: Graph, cluster: Cluster, room_bytes: int) -> Streaming:
    """Use up to `room_bytes` for unsharded weights, so that a forward pass gathers little and waits little."""
    sizes = [slot_bytes(graph, cluster.ranks, index) for index in range(len(graph.parameters))]
    if sum(sizes) <= room_bytes:
        return Streaming(room_bytes, sum(sizes), tuple(range(len(sizes))), sum(sizes))

    def weigh(parameters: Iterable[int]) -> int:
        return sum(sizes[index] for index in parameters)

    owned, beneath = _ownership(graph)
    root = _calls(graph)
    block_bytes = max((weigh(call.needs(beneath)) for call in root.walk() if call.module in graph.blocks), default=0)
    for widest_bytes, prefetch in ((block_bytes, True), (0, True), (0, False)):
        windows = _windows(root, (), graph, owned, beneath, sizes, widest_bytes)
        spares = _spares(windows, owned, sizes)
        if _pool_bytes([*windows, *spares], prefetch) <= room_bytes:
            break

    kept = _choose_kept([*windows, *spares], sizes, cluster, room_bytes, prefetch)

    def streamed(candidates: Iterable[Window]) -> tuple[Window, ...]:
        rest = ((window, tuple(index for index in window.parameters if index not in kept)) for window in candidates)
        return tuple(window._replace(parameters=left, size_bytes=weigh(left)) for window, left in rest if left)

    usual, spare = streamed(windows), streamed(spares)
    pass_ns = sum(collective_ns(cluster, "all-gather", window.size_bytes, len(window.parameters)) for window in usual)
    # What is left over saves the pool from evicting one size of buffer to make room for another.
    pool_bytes = max(_pool_bytes([*usual, *spare], prefetch), room_bytes - weigh(kept))
    return Streaming(
        room_bytes, sum(sizes), tuple(sorted(kept)), weigh(kept), usual, spare, pool_bytes, prefetch, pass_ns
    )


def slot_bytes(graph: Graph, ranks: int, parameter: int) -> int:
    """Return what an unsharded weight takes of a buffer. It is never 0, so that every buffer has an address."""
    return round_up(max(graph.parameters[parameter].gathered_bytes(ranks), 1), ARENA_ALIGNMENT_BYTES)


def resting_bytes(graph: Graph, ranks: int) -> int:
    """Return what a rank holds between steps: shards, buffers, a batch and the optimizer's state."""
    return (
        sum(parameter.shard_bytes(ranks) for parameter in graph.parameters)
        + sum(payload_bytes(parameter, ranks) for parameter in graph.parameters if parameter.keeps_payload)
        + sum(storage.size_bytes for storage in graph.storages if storage.kind in ("buffer", "batch"))
        + optimizer_state_bytes(graph, ranks)
    )


def reserve_bytes(graph: Graph, cluster: Cluster, reserve: str | int | None, budget_bytes: int) -> int:
    """Return the memory to leave for activations. By default it suits the example's forward and key-value cache."""
    if reserve is not None:
        try:
            return 0 if reserve == 0 else parse_budget(reserve, budget_bytes)
        except InputError:
            raise InputError(f"cannot read the reserve {reserve!r}: write it as 20GiB, 30% or bytes") from None
    allocator = CachingAllocator()
    blocks: dict[int, Block] = {}
    live_bytes = peak_bytes = cache_bytes = 0
    for op in without_gradients(graph):
        blocks |= {storage: allocator.allocate(graph.storages[storage].size_bytes) for storage in op.creates}
        for block in (allocator.allocate(op.scratch_bytes), *map(blocks.pop, op.frees)):
            allocator.free(block)
        live_bytes += sum(graph.storages[storage].size_bytes for storage in op.creates)
        peak_bytes = max(peak_bytes, live_bytes + op.scratch_bytes)
        live_bytes -= sum(graph.storages[storage].size_bytes for storage in op.frees)
        if op.kernel == "attention":
            batch, _, key_heads, _, keys, head_size, _ = op.dims
            cache_bytes += 2 * batch * key_heads * keys * head_size * DTYPE_BYTES.get(op.dtype, 4)
    return cache_bytes + (allocator.peak_reserved_bytes if cluster.device.kind == "cuda" else peak_bytes)


def without_gradients(graph: Graph) -> list[Op]:
    """Return the ops of the forward pass, with an estimate of when they free what autograd would have kept.

    The graph does not show when Python lets go of such a tensor. It is taken to last until the end of the block that
    reads it last, or else of the pass.
    """
    ops = graph.ops[: _forward_anchors(graph)[-1].position]
    lasts = [len(ops) - 1] * len(ops)
    for call in _calls(graph).walk():
        if call.module in graph.blocks:
            lasts[call.start : call.stop] = [call.stop - 1] * (call.stop - call.start)
    deaths = {storage: lasts[position] for position, op in enumerate(ops) for storage in (*op.creates, *op.reads)}
    deaths |= {storage: position for position, op in enumerate(ops) for storage in op.frees}
    frees: list[list[int]] = [[] for _ in ops]
    for op in ops:
        for storage in op.creates:
            frees[deaths[storage]].append(storage)
    return [replace(op, frees=tuple(freed)) for op, freed in zip(ops, frees, strict=True)]


def lineage(module: str) -> list[str]:
    """Return the names of the root, of each of the module's other ancestors, and of the module itself."""
    return ["", *accumulate(module.split("."), "{}.{}".format)] if module else [""]


@dataclass
class _Call:
    """A node in the tree of module calls. `start` and `stop` are positions in the graph's ops."""

    module: str
    start: int = 0
    stop: int = 0
    reads: set[int] = field(default_factory=set)
    """The parameters that its own ops read."""
    inner: list["_Call"] = field(default_factory=list)

    def walk(self) -> Iterator["_Call"]:
        yield self
        for call in self.inner:
            yield from call.walk()

    def needs(self, beneath: Mapping[str, set[int]]) -> set[int]:
        """Return the parameters of the module and its descendants, and any others that the call reads."""
        return beneath.get(self.module, set()).union(*(call.reads for call in self.walk()))


def _forward_anchors(graph: Graph) -> Sequence[Anchor]:
    moments = [(anchor.kind, anchor.module, anchor.occurrence) for anchor in graph.anchors]
    return graph.anchors[moments.index(("enter", "", 0)) : moments.index(("exit", "", 0)) + 1]


def _calls(graph: Graph) -> _Call:
    """Return the tree of the forward pass's module calls."""
    parameter_of = graph.weight_storages()
    anchors = _forward_anchors(graph)
    stack = [_Call("")]
    for anchor, following in pairwise(anchors):
        if anchor.kind == "enter":
            stack[-1].inner.append(_Call(anchor.module, anchor.position))
            stack.append(stack[-1].inner[-1])
        elif anchor.kind == "exit":
            stack.pop().stop = anchor.position
        ops = graph.ops[anchor.position : following.position]
        stack[-1].reads.update(parameter_of[storage] for op in ops for storage in op.reads if storage in parameter_of)
    stack[-1].stop = anchors[-1].position
    return stack[-1]


def _ownership(graph: Graph) -> tuple[dict[str, set[int]], dict[str, set[int]]]:
    """Return each module's own parameters, and then the same with those of its descendants included."""
    owned: defaultdict[str, set[int]] = defaultdict(set)
    beneath: defaultdict[str, set[int]] = defaultdict(set)
    for index, parameter in enumerate(graph.parameters):
        for name in parameter.names:
            *modules, _ = lineage(name)
            owned[modules[-1]].add(index)
            for module in modules:
                beneath[module].add(index)
    return dict(owned), dict(beneath)


def _windows(
    call: _Call,
    callers: tuple[str, ...],
    graph: Graph,
    owned: Mapping[str, set[int]],
    beneath: Mapping[str, set[int]],
    sizes: Sequence[int],
    widest_bytes: int,
) -> list[Window]:
    """Return one window for the entire call if its weights take at most `widest_bytes`, or else split it by module."""
    needs = call.needs(beneath)
    wide = call.module in graph.leaf_modules or sum(sizes[index] for index in needs) <= widest_bytes
    if not wide:
        needs = call.reads | owned.get(call.module, set())
    size_bytes = sum(sizes[index] for index in needs)
    own = Window(call.module, callers, tuple(sorted(needs)), size_bytes, wide, range(call.start, call.stop))
    windows = [own] if needs else []
    for inner in () if wide else call.inner:
        windows += _windows(inner, (*callers, call.module), graph, owned, beneath, sizes, widest_bytes)
    return windows


def _spares(windows: Sequence[Window], owned: Mapping[str, set[int]], sizes: Sequence[int]) -> list[Window]:
    """Return a window for each module with weights of its own that no other window covers."""
    called, wide = {window.module for window in windows}, {window.module for window in windows if window.wide}
    return [
        Window(module, tuple(lineage(module)[:-1]), tuple(sorted(own)), sum(sizes[index] for index in own), False)
        for module, own in owned.items()
        if module not in called and wide.isdisjoint(lineage(module))
    ]


def _pool_bytes(windows: Sequence[Window], prefetch: bool) -> int:
    """Return the most in use at once. A rank may join any window's all-gather while its own outer windows are open."""
    largest_bytes = max((window.size_bytes for window in windows), default=0)
    return _outer_bytes(windows) + (1 + prefetch) * largest_bytes


def _outer_bytes(windows: Sequence[Window]) -> int:
    """Return the most that the windows around any one window can hold, given that the pool may oversize a buffer."""
    largest_bytes = max((window.size_bytes for window in windows), default=0)
    in_use: defaultdict[str, int] = defaultdict(int)
    for window in windows:
        in_use[window.module] = max(in_use[window.module], min(MOST_WASTE * window.size_bytes, largest_bytes))
    return max((sum(in_use[caller] for caller in window.callers) for window in windows), default=0)


def _choose_kept(
    windows: Sequence[Window], sizes: Sequence[int], cluster: Cluster, room_bytes: int, prefetch: bool
) -> set[int]:
    """Keep the weights whose all-gather is mostly latency first, and then the largest, which also shrinks the pool."""
    unkept = {window.parameters: window.size_bytes for window in sorted(windows, key=lambda w: -w.size_bytes)}
    brief_ns = 2 * latency_ns(cluster, "all-gather")
    brief = [group for group, size in unkept.items() if collective_ns(cluster, "all-gather", size) < brief_ns]
    kept: set[int] = set()
    left_bytes = room_bytes - _outer_bytes(windows)
    for group in dict.fromkeys([*reversed(brief), *unkept]):
        cost_bytes = sum(sizes[index] for index in group if index not in kept)
        largest_bytes = next((size for other, size in unkept.items() if other != group), 0)
        if cost_bytes + (1 + prefetch) * largest_bytes <= left_bytes:
            kept.update(group)
            left_bytes -= cost_bytes
            del unkept[group]
    return kept
