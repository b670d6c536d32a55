"""What it costs to cast shards to float8 before their all-gathers."""

from collections.abc import Iterator

from zcore.graph.ir import DTYPE_BYTES, Graph, Op, Parameter


def cast_kernels_bytes(parameter: Parameter, ranks: int) -> list[int]:
    """The bytes that each of torchao's kernels moves: it widens the shard, scales it, clamps it and rounds it."""
    shard, wide = DTYPE_BYTES[parameter.shard_dtype], DTYPE_BYTES["float32"]
    widths = [*[shard + wide] * (shard != wide), 2 * wide, 2 * wide, wide + DTYPE_BYTES[parameter.gathered_dtype]]
    return [width * parameter.shard_numel(ranks) for width in widths]


def payload_ops(graph: Graph, ranks: int) -> Iterator[Op]:
    """One rank's work between two steps: it finds the shards' largest values, from which their scales follow.

    If the payloads are kept, it then casts each shard, and copies the result and the scale to where they stay.
    """
    parameters = [parameter for parameter in graph.parameters if parameter.payload_dtype]
    if parameters:
        read_bytes = sum(parameter.shard_bytes(ranks) for parameter in parameters)
        yield Op("aten._foreach_norm", "optimizer", kernel="memory", moved_bytes=read_bytes)
    for parameter in parameters:
        if parameter.keeps_payload:
            for moved_bytes in (*cast_kernels_bytes(parameter, ranks), 2 * payload_bytes(parameter, ranks), 0):
                yield Op("cast", "optimizer", kernel="memory", moved_bytes=moved_bytes)


def payload_bytes(parameter: Parameter, ranks: int) -> int:
    return parameter.shard_numel(ranks) * DTYPE_BYTES[parameter.gathered_dtype]
