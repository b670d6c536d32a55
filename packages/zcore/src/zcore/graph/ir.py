"""The types of a Graph. Storages, parameters and anchors refer to each other by index.

A graph describes the *unsharded* model and one micro-batch, so one capture serves every rank count, policy and
accumulation count. What happens to weights and finished gradients is left to the Plan. Under tensor, context or
expert parallelism it is one rank's part of that model and micro-batch, and serves only those degrees.
"""

import hashlib
import math
from types import MappingProxyType
from typing import Annotated, Literal

import msgspec

from zcore.units import round_up

Count = Annotated[int, msgspec.Meta(ge=0)]
Phase = Literal["forward", "backward", "recompute", "optimizer"]
Kernel = Literal["none", "gemm", "attention", "attention-backward", "convolution", "memory"]
StorageKind = Literal["parameter", "buffer", "batch", "activation", "gradient", "optimizer", "temporary"]
AnchorKind = Literal["start", "enter", "exit", "backward", "gradient", "end"]
GraphAxis = Literal["cp", "tp", "ep"]
WeightDtype = Literal[
    "float64", "float32", "bfloat16", "float16", "int64", "int32", "int16", "int8", "uint8", "bool",
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
]  # fmt: skip

FLOAT8_DTYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
DTYPE_BYTES = MappingProxyType({
    "float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, **dict.fromkeys(FLOAT8_DTYPES, 1), "float4_e2m1fn_x2": 1,
    "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1,
    "uint16": 2, "uint32": 4, "uint64": 8, "complex64": 8, "complex128": 16,
})  # fmt: skip


class Storage(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One allocation on the device. Views share it.

    Storages that no op creates (`parameter`, `buffer`, `batch`) exist before the step. An `activation` is created in
    forward or recompute, `optimizer` state outlives the first update, and a `temporary` is anything else.
    """

    size_bytes: Count
    kind: StorageKind
    shape: tuple[Count, ...] = ()
    dtype: str = ""
    parameter: Count | None = None
    """The parameter that this belongs to. In an update, such a storage shrinks with that parameter's shard."""


class Collective(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A collective that the program issues itself. It reads its op's `reads` and fills its `writes`."""

    kind: str
    size_bytes: Count
    """The whole buffer, not one rank's part."""
    ranks: Annotated[int, msgspec.Meta(ge=1)]
    link_ns: Count | None = None
    """The time that the collective took in the trace."""
    axis: GraphAxis | None = None
    """The axis of the mesh that it runs along. A trace's collectives have none, and their ranks are neighbours."""


class Op(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One operator call. Memory changes in this order: `creates` and `scratch_bytes` come, scratch goes, `frees` go.

    Frees that follow an anchor, with no op between, belong to an op named "free" that does nothing else.
    """

    name: str
    phase: Phase
    module: str = ""
    reads: tuple[Count, ...] = ()
    """Every storage among the arguments, written ones and those of views included."""
    writes: tuple[Count, ...] = ()
    creates: tuple[Count, ...] = ()
    frees: tuple[Count, ...] = ()
    scratch_bytes: Count = 0
    """The most that the kernel holds beyond its outputs."""
    kernel: Kernel = "none"
    """The kind of kernel, which decides the op's time. Views and bare allocations launch none."""
    dtype: str = ""
    dims: tuple[Count, ...] = ()
    """gemm: (batch, m, n, k). attention: (batch, heads, key heads, queries, keys, head size, causal).
    memory: (elements,) if a GPU must address them one by one, as when it casts, broadcasts or transposes."""
    flops: Count = 0
    """The operations are counted as `torch.utils.flop_counter` counts them, so causal attention is not halved."""
    moved_bytes: Count = 0
    device_ns: Count | None = None
    host_ns: Count | None = None
    """Times from a trace, which take the place of the cost model's."""
    collective: Collective | None = None
    unaligned: bool = False
    """gemm: a matrix has rows that are an odd number of elements apart, as with a vocabulary of 50,257.
    memory: the op transposes, so neighbouring threads read elements that lie far apart."""

    @property
    def is_view(self) -> bool:
        return self.kernel == "none" and not self.creates and not self.writes

    @property
    def label(self) -> str:
        return f"{self.name} in {self.module or 'the root module'}"


class Parameter(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One weight. A tied weight is one parameter with several names."""

    names: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    shape: tuple[Count, ...]
    dtype: WeightDtype
    """What the model computes with, what its gradient has, and usually what a gather carries."""
    shard_dtype: WeightDtype
    """What the optimizer updates, and what a reduce carries."""
    storage: Count
    trainable: bool = True
    gradient: Count | None = None
    """The storage of its unsharded gradient, which the graph never frees. It is None for a frozen or unused weight."""
    whole_shape: tuple[Count, ...] | None = None
    """The shape of the weight that tensor or expert parallelism has split, of which `shape` is this rank's part."""
    ep: Annotated[int, msgspec.Meta(ge=1)] = 1
    """Expert parallelism has split the weight among this many data ranks, which leaves fewer to shard each part."""
    even_slices_only: bool = False
    """Dimension 1 is sharded only if the ranks divide it, as in FSDP2 and in plans of format version 1."""
    payload_dtype: WeightDtype | None = None
    """What a gather carries in place of `dtype`, as when each shard is cast to float8 before its all-gather."""
    unpacked_shape: tuple[Count, ...] | None = None
    """The shape of the 4-bit weight whose packed bytes this parameter holds. They are never cast."""
    casts_for_each_gather: bool = False
    """The payload is made again for each all-gather, as in FSDP2. zrt makes it once in a step, and keeps it."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def gathered_dtype(self) -> WeightDtype:
        return self.payload_dtype or self.dtype

    @property
    def keeps_payload(self) -> bool:
        return self.payload_dtype is not None and not self.casts_for_each_gather

    def shard_ranks(self, ranks: int) -> int:
        """How many ranks this weight is sharded over. Here and below, `ranks` is that number for a dense weight."""
        return max(ranks // self.ep, 1)

    def shard_dim(self, ranks: int) -> int:
        """Return 0, or 1 for a stack of matrices that would need much padding, such as 8 fused experts on 64 ranks.

        Dimension 1 is chosen if padding dimension 0 would add at least a quarter of the weight and at least 65,536
        elements, and if the unsharded weight then takes less memory.
        """
        if len(shape := self.shape) < 3:
            return 0
        ranks = self.shard_ranks(ranks)
        padding_rows = -shape[0] % ranks
        if 4 * padding_rows < shape[0] or padding_rows * math.prod(shape[1:]) < 2**16:
            return 0
        is_smaller = (shape[0] + 1) * round_up(shape[1], ranks) < (shape[0] + padding_rows) * shape[1]
        return int(shape[1] % ranks == 0 or (is_smaller and not self.even_slices_only))

    def outer_slices(self, ranks: int) -> int:
        """The unsharded weight is this many contiguous slices. Each holds one part for every rank, in rank order."""
        return self.shape[0] if self.shard_dim(ranks) else 1

    def has_padded_slices(self, ranks: int) -> bool:
        """Whether the weight is sharded on dimension 1, and the ranks do not divide that.

        [Note: padded slices] An all-gather needs equal parts, so each slice arrives with padding at its end, but the
        model needs a contiguous weight. The slices are therefore gathered one slice's length into the weight's memory,
        and are then copied down in order, so that no copy overlaps its source or a slice that has yet to move.
        """
        return bool(self.shard_dim(ranks) and self.shape[1] % self.shard_ranks(ranks))

    def may_have_second_copy(self, ranks: int) -> bool:
        """Whether every rank gathers the same bytes, in one piece. See [Note: second copies]."""
        return self.ep == 1 and self.numel > 0 and not self.has_padded_slices(ranks)

    def shard_numel(self, ranks: int) -> int:
        """Count the elements of rank 0's shard, with the sharded dimension padded to a multiple of the ranks.

        A scalar is replicated.
        """
        shape, dim = self.shape, self.shard_dim(ranks)
        return -(-shape[dim] // self.shard_ranks(ranks)) * math.prod(shape[:dim] + shape[dim + 1 :]) if shape else 1

    def shard_bytes(self, ranks: int) -> int:
        return self.shard_numel(ranks) * DTYPE_BYTES[self.shard_dtype]

    def padded_numel(self, ranks: int) -> int:
        """Count the elements of all the shards together, which an all-gather or a reduce-scatter carries."""
        return self.shard_numel(ranks) * self.shard_ranks(ranks)

    def reduced_bytes(self, ranks: int) -> int:
        return self.padded_numel(ranks) * DTYPE_BYTES[self.shard_dtype]

    def gathered_bytes(self, ranks: int) -> int:
        """The memory that the unsharded weight takes."""
        size_bytes = self.padded_numel(ranks) * DTYPE_BYTES[self.gathered_dtype]
        return size_bytes + size_bytes // self.shape[0] if self.has_padded_slices(ranks) else size_bytes


class Anchor(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A moment at which a hook can run, and so at which a plan can act. Anchors are listed in the order they fire.

    start, end   before the model's forward, and after the whole backward: always the first and the last
    enter, exit  around one call of a module, the root ("") and recomputed calls included
    backward     the first gradient for an output of that call has arrived, so the call's backward is next
    gradient     the parameter's `.grad` has been accumulated for the last time in this micro-batch
    """

    kind: AnchorKind
    position: Count
    """How many ops have run."""
    module: str = ""
    occurrence: Count = 0
    """Earlier calls of this module in the micro-batch; for `gradient`, earlier accumulations into this `.grad`."""
    parameter: Count | None = None


class Graph(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    storages: tuple[Storage, ...]
    parameters: tuple[Parameter, ...]
    ops: tuple[Op, ...]
    """The forward and backward of one micro-batch. They free all that they create, except the unsharded gradients."""
    anchors: tuple[Anchor, ...]
    first_update: tuple[Op, ...] = ()
    """The first optimizer step, which creates the optimizer's state. Its sizes are for unsharded parameters."""
    update: tuple[Op, ...] = ()
    """Every later optimizer step."""
    batch: Count = 1
    seq: Count = 1
    """Tokens in one sample; 1 for a model that takes no sequence."""
    notes: tuple[str, ...] = ()
    leaf_modules: tuple[str, ...] = msgspec.field(default=(), name="opaque")
    """Modules that are compiled or branch on values. As for ZeRO-3's leaf modules, all the weights inside one are
    gathered together, and their gradients may arrive in any order, or never."""
    blocks: tuple[str, ...] = ()
    """The repeated modules, each of which can be checkpointed or have its activations offloaded."""

    @property
    def ranks(self) -> int:
        """The number of ranks that a trace's own collectives span."""
        return self.degree(None)

    def degree(self, axis: GraphAxis | None) -> int:
        """The degree of tensor, context or expert parallelism that the graph was captured under."""
        return max((op.collective.ranks for op in self.ops if op.collective and op.collective.axis == axis), default=1)

    def passes(self) -> tuple[range, range]:
        """Return the positions of the forward ops, and those of the backward ops, which include recomputation."""
        boundary = next((position for position, op in enumerate(self.ops) if op.phase != "forward"), len(self.ops))
        return range(boundary), range(boundary, len(self.ops))

    def weight_storages(self) -> dict[int, int]:
        """Map the storage of each weight to the index of its parameter."""
        return {parameter.storage: index for index, parameter in enumerate(self.parameters)}

    def gradient_anchors(self) -> dict[int, int]:
        """Map each parameter that gets a gradient to the anchor at which that is ready, in the anchors' order."""
        return {a.parameter: index for index, a in enumerate(self.anchors) if a.parameter is not None}

    @property
    def parameter_count(self) -> int:
        """The whole model's, whatever part of it this rank has."""
        return sum(math.prod(p.unpacked_shape or p.whole_shape or p.shape) for p in self.parameters)

    def parameters_digest(self) -> str:
        """Graphs of one model at one precision have equal digests."""
        return digest([(p.names, p.shape, p.gathered_dtype, p.shard_dtype, p.trainable) for p in self.parameters])

    def anchors_digest(self) -> str:
        """Graphs whose hooks fire in the same order have equal digests, whatever the batch and the device."""
        return digest([(a.kind, a.module, a.occurrence, a.parameter) for a in self.anchors])


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:32]
