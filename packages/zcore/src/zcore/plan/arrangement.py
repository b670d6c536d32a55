"""The graph as a plan runs it. Everything that reads a plan beside a graph starts here."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from zcore.cost.profile import Profile
from zcore.graph.ir import Anchor, Graph
from zcore.plan.plan import Plan


def as_run(plan: Plan, graph: Graph) -> Graph:
    """Return `graph` as the plan runs it: with flattened weights, reordered ops or no optimizer step, if the plan says
    so.

    The order must have passed the verifier.
    """
    if plan.own_state:
        graph = replace(graph, first_update=(), update=())
    # Only another system's plan has buffers of its own.
    if plan.buffers and any(parameter.keeps_payload for parameter in graph.parameters):
        graph = replace(graph, parameters=tuple(replace(p, casts_for_each_gather=True) for p in graph.parameters))
    if plan.flat:
        graph = flattened(graph)
    elif not plan.pads_slices:
        graph = without_padded_slices(graph, plan.ranks)
    return reordered(graph, plan.order) if plan.order else graph


def reordered_profile(profile: Profile | None, graph: Graph, order: Sequence[int]) -> Profile | None:
    if profile is None or not order:
        return profile
    measurements = profile.measurements_for(graph)
    return Profile.of(reordered(graph, order), [measurements[index] for index in order])


def flattened(graph: Graph) -> Graph:
    return replace(graph, parameters=tuple(replace(p, shape=(p.numel,)) for p in graph.parameters))


def without_padded_slices(graph: Graph, ranks: int) -> Graph:
    if not any(parameter.has_padded_slices(ranks) for parameter in graph.parameters):
        return graph
    return replace(graph, parameters=tuple(replace(p, even_slices_only=True) for p in graph.parameters))


def reordered(graph: Graph, order: Sequence[int]) -> Graph:
    """Return the graph with its ops in `order`.

    No module is called, so only the start, gradient and end anchors remain.

    A storage is freed by its last user in the new order. A storage that the caller kept from forward until the very
    end, such as the logits, still lives that long.
    """
    ops = [graph.ops[index] for index in order]
    last = {storage: position for position, op in enumerate(ops) for storage in (*op.creates, *op.reads)}
    frees: defaultdict[int, list[int]] = defaultdict(list)
    for op in graph.ops:
        for storage in op.frees:
            kept = op is graph.ops[-1] and ops[last[storage]].phase == "forward"
            frees[len(ops) - 1 if kept else last[storage]].append(storage)
    ready = sorted((last[p.gradient] + 1, index) for index, p in enumerate(graph.parameters) if p.gradient is not None)
    gradients = (Anchor("gradient", position, parameter=index) for position, index in ready)
    return replace(
        graph,
        ops=tuple(replace(op, frees=tuple(frees.get(position, ()))) for position, op in enumerate(ops)),
        anchors=(graph.anchors[0], *gradients, graph.anchors[-1]),
    )
