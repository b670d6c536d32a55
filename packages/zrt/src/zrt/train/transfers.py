"""Turns a plan's transfers into tables and commands, once. See [Note: streams] in zcore's instructions.

[Note: reusing a range] A transfer starts on the pack stream, behind the compute queued so far. That protects a range
whose last user has been waited for. A staging range may be handed on sooner, so its last reader marks it, and every
transfer fences all that it writes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch

from zcore.plan.instructions import AllReduce, Chunk, CopyIn, Gather, Reduce
from zcore.plan.sizes import merged
from zrt.distributed.collectives import Collective, Collectives
from zrt.distributed.group import Group
from zrt.native import COMPUTE, Call, Command, Event, Fence, Follow, Launch, Mark, Move, Record, Table
from zrt.train.arena import Arena, prepared
from zrt.train.gradients import Gradients
from zrt.train.streams import Streams
from zrt.train.weights import Weight

Locator = Callable[[], int]
"""Gives the address of an unsharded gradient, or 0 if this rank has made none."""


@dataclass(frozen=True, slots=True)
class Transfer:
    commands: Sequence[Command]
    prepare: Callable[[], bool] | None = None
    """Allocates, and points the tables at this micro-batch's tensors. If it returns True, `adding` runs instead."""
    adding: Sequence[Command] = ()


class _Memories:
    """Points tables at the memory of one all-gather's weights, which is in the arena or else is allocated each time."""

    def __init__(self, arena: Arena, weights: Sequence[Weight], offsets: Sequence[int] | None) -> None:
        self._arena, self._weights, self._offsets = arena, weights, offsets
        self._readers: list[tuple[Table, Sequence[int]]] = []
        self._writers: list[tuple[Table, Sequence[int]]] = []

    @property
    def prepare(self) -> Callable[[], bool] | None:
        return self._allocate if self._offsets is None else None

    def read_by(self, table: Table, owners: Sequence[int]) -> None:
        """`owners` has, for each move of the table, the place of its weight."""
        self._readers.append((table, owners))
        if self._offsets is not None:
            self._arena.read_by(table, [self._offsets[owner] for owner in owners])

    def written_by(self, table: Table, owners: Sequence[int]) -> None:
        self._writers.append((table, owners))
        if self._offsets is not None:
            self._arena.written_by(table, [self._offsets[owner] for owner in owners])

    def _allocate(self) -> bool:
        addresses = [weight.memory.buffer.allocate() for weight in self._weights]
        for table, owners in self._readers:
            table.point(sources=[addresses[owner] for owner in owners])
        for table, owners in self._writers:
            table.point(targets=[addresses[owner] for owner in owners])
        return False


@dataclass(frozen=True)
class TransferCompiler:
    streams: Streams
    collectives: Collectives
    arena: Arena
    weights: Sequence[Weight]
    gradients: Gradients
    group: Group

    def gather(self, gather: Gather, label: int, done: Event) -> Transfer:
        weights, offsets = [self.weights[index] for index in gather.parameters], gather.offsets
        memories = _Memories(self.arena, weights, offsets)
        ranges = [(offset, w.memory.buffer.size_bytes) for offset, w in zip(offsets or (), weights, strict=False)]
        if gather.staging is not None:
            commands = self._staged_gather(weights, gather.staging, memories, ranges, label, done)
            return Transfer(commands, memories.prepare)

        everyone, collectives = range(len(weights)), self._collectives_of(weights[0])
        if gather.within_node:
            pack, collectives = self._second_copies(weights, fills=False), self.streams.within_node
            self.arena.read_by(pack, gather.second_copies)
        else:
            pack = Table(casting_move(weight, weight.shards.rank, weight.shards.size) for weight in weights)
        memories.written_by(pack, everyone)
        tables = []
        for owner, weight in enumerate(weights):
            for table in closing_tables(weight):
                memories.read_by(table, [owner])
                memories.written_by(table, [owner])
                tables.append(table)
        if gather.second_copies and not gather.within_node:
            tables.append(self._second_copies(weights, fills=True))
            memories.read_by(tables[-1], everyone)
            self.arena.written_by(tables[-1], gather.second_copies)

        def all_gather() -> Collective:
            views = (
                [w.memory.buffer.view() for w in weights] if offsets is None else [self.arena.at(*r) for r in ranges]
            )
            if not gather.within_node:
                views = [v[at : at + size] for w, v in zip(weights, views, strict=True) for at, size in slice_ranges(w)]
            return collectives.gather(views, label)

        sending = self._sending(prepared(all_gather))
        return Transfer(
            [*self._packing(pack, ranges), *sending, *closing_up(self.streams, tables, done)], memories.prepare
        )

    def _second_copies(self, weights: Sequence[Weight], *, fills: bool) -> Table:
        """Copies this rank's part of each weight to its second copy, or back. See [Note: second copies]."""
        node, moves = self.group.node, []
        for weight in weights:
            part = weight.memory.buffer.size_bytes // node.size
            move = Move(source_dtype=torch.uint8, target_dtype=torch.uint8, columns=part)
            moves.append(
                replace(move, source_start=node.rank * part) if fills else replace(move, target_start=node.rank * part)
            )
        return Table(moves)

    def _staged_gather(
        self,
        weights: Sequence[Weight],
        offset: int,
        memories: "_Memories",
        ranges: Sequence[tuple[int, int]],
        label: int,
        done: Event,
    ) -> list[Command]:
        shards, region = weights[0].shards, self.arena.region_at(offset)
        parts_bytes = [weight.padded_numel * weight.gathered_dtype.itemsize for weight in weights]
        row_bytes, starts = sum(parts_bytes), list(accumulate(parts_bytes[:-1], initial=offset))
        staging = (offset, row_bytes * shards.size)
        owners = [place for place, weight in enumerate(weights) for _ in range(weight.outer_slices)]
        pack = Table(casting_move(weight, 0, 1) for weight in weights)
        # The copy is of bytes, since a row of mixed dtypes need not be a multiple of any one of them.
        unpack = Table(
            Move(
                source_dtype=torch.uint8,
                target_dtype=torch.uint8,
                rows=shards.size,
                columns=part // weight.outer_slices,
                source_start=outer * part // weight.outer_slices,
                source_stride=row_bytes,
                target_start=outer * shards.size * part // weight.outer_slices,
                target_stride=part // weight.outer_slices,
            )
            for weight, part in zip(weights, parts_bytes, strict=True)
            for outer in range(weight.outer_slices)
        )
        region.written_by(pack, [start + shards.rank * row_bytes for start in starts])
        region.read_by(unpack, [starts[owner] for owner in owners])
        memories.written_by(unpack, owners)
        all_gather = prepared(lambda: self._collectives_of(weights[0]).gather([region.at(*staging)], label))
        finish = self._unpacking(unpack, [staging], done)
        return [*self._packing(pack, [*ranges, staging]), *self._sending(all_gather), *finish]

    def copy_in(self, copy_in: CopyIn, gradients: Sequence[Locator], done: Event) -> Transfer:
        """`gradients` has an entry for each chunk."""
        moves, locators, places, ranges = [], [], [], set()
        for uncut, slot, locate in zip(copy_in.chunks, copy_in.bucket_slots, gradients, strict=True):
            width, shards = self.weights[uncut.parameter].shard_dtype.itemsize, self.weights[uncut.parameter].shards
            ranges.add((slot.staging, shards.size * slot.row_bytes))
            for chunk in self._cut_at_slices(uncut):
                column = slot.column_bytes // width + chunk.start - uncut.start
                moves.append(self._packing_move(chunk, 0, shards.size, column, slot.row_bytes // width, slot.add))
                locators.append(locate)
                places.append((self.arena.region_at(slot.staging), slot.staging))
        table = Table(moves)

        def prepare() -> bool:
            targets = [region.address_of(offset) for region, offset in places]
            table.point(sources=[locate() for locate in locators], targets=targets)
            return False

        return Transfer([*self._packing(table, list(ranges)), Record(self.streams.pack, done)], prepare)

    def reduce(
        self, reduce: Reduce, gradients: Sequence[Locator], label: int, done: Event, packed: Event | None
    ) -> Transfer:
        """`gradients` has an entry for each chunk that an earlier CopyIn has not packed."""
        offset, first_weight = reduce.staging, self.weights[reduce.chunks[0].parameter]
        shards, collectives = first_weight.shards, self._collectives_of(first_weight)
        assert offset is not None
        cuts = [self._cut_at_slices(chunk) for chunk in reduce.chunks]
        gradients = [locate for locate, cut in zip(gradients, cuts[reduce.copied_in :], strict=True) for _ in cut]
        chunks = [chunk for cut in cuts for chunk in cut]
        dtype, copied_in = self.weights[chunks[0].parameter].shard_dtype, len(chunks) - len(gradients)
        starts = [column_bytes // dtype.itemsize for column_bytes in reduce.column_bytes(dtype.itemsize)]
        columns = [start + c.start - cut[0].start for cut, start in zip(cuts, starts, strict=False) for c in cut]
        columns.append(starts[-1])
        row, result = columns[-1], offset if reduce.receive_buffer is None else reduce.receive_buffer
        size_bytes = shards.size * row * dtype.itemsize
        ranges = [(start, size_bytes) for start in {offset, result}]
        staging, receive_buffer = self.arena.region_at(offset), self.arena.region_at(result)

        # This rank's own row never travels, so it is packed straight to the buffer that receives the others.
        bands = [(0, shards.size, offset)]
        if reduce.receive_buffer is not None:
            bands = [
                (0, shards.rank, offset),
                (shards.rank, shards.rank + 1, result),
                (shards.rank + 1, shards.size, offset),
            ]
            bands = [band for band in bands if band[0] < band[1]]
        moves = [
            self._packing_move(chunk, first, stop, first * row + column, row)
            for first, stop, _ in bands
            for chunk, column in zip(chunks[copied_in:], columns[copied_in:-1], strict=True)
        ]
        places = [(self.arena.region_at(start), start) for _, _, start in bands for _ in gradients]
        carries = reduce.receive_buffer is not None and copied_in > 0
        if carries:
            own = shards.rank * row
            moves.append(
                Move(
                    source_dtype=dtype,
                    target_dtype=dtype,
                    columns=columns[copied_in],
                    source_start=own,
                    target_start=own,
                )
            )
            places.append((receive_buffer, result))
        # Padding is never unpacked. A backend that sums it gets zeros, since NCCL can be set to refuse any NaN.
        ends = (column + chunk.stop - chunk.start for chunk, column in zip(chunks, columns, strict=False))
        zero = Move(source_dtype=dtype, target_dtype=dtype, rows=shards.size, columns=0, target_stride=row)
        zeros = [
            replace(zero, columns=following - end, target_start=end)
            for end, following in zip(ends, columns[1:], strict=True)
            if end < following and reduce.receive_buffer is None
        ]
        places += [(staging, offset)] * len(zeros)
        pack = Table([*moves, *zeros])

        writing, adding = (
            Table(
                self._unpacking_move(chunk, column, row, summed=reduce.receive_buffer is None, add=add)
                for chunk, column in zip(chunks, columns[:-1], strict=True)
            )
            for add in (False, True)
        )
        for table in (writing, adding):
            receive_buffer.read_by(table, [result] * len(chunks))

        def prepare() -> bool:
            sources = [locate() for locate in gradients] * len(bands) + [staging.address_of(offset)] * carries
            sources += [0] * len(zeros)
            pack.point(sources=sources, targets=[region.address_of(start) for region, start in places])
            targets, add = self.gradients.receive(chunks)
            (adding if add else writing).point(targets=targets)
            return add

        def reduce_scatter() -> Collective:
            received = None if reduce.receive_buffer is None else receive_buffer.at(result, size_bytes, dtype)
            return collectives.reduce(staging.at(offset, size_bytes, dtype), received, label)

        noting = [] if packed is None else [Record(self.streams.pack, packed)]
        start = [*self._packing(pack, ranges), *noting, *self._sending(prepared(reduce_scatter))]
        finishes = [self._unpacking(table, ranges, done) for table in (writing, adding)]
        return Transfer([*start, *finishes[0]], prepare, [*start, *finishes[1]])

    def all_reduce(self, all_reduce: AllReduce, label: int, done: Event) -> Transfer:
        """The average is of all that the shards' gradients hold. What the replicas already share stays as it is."""
        assert self.streams.replicas is not None
        stream, gradients = self.streams.replicas.stream, self.gradients
        held = [index for index in all_reduce.parameters if self.weights[index].local_numel]
        # Replicas with no rows of these weights must still wait for each other. See [Note: unused parameters].
        token = [] if held else [torch.zeros(1, device=self.weights[0].local.device)]
        average = self.streams.replicas.collectives.average(lambda: token or gradients.locals_of(held), label)
        return Transfer([Follow(stream, self.streams.unpack), Call(stream, average), Record(stream, done)])

    def barrier(self, label: int) -> Transfer:
        """Later collectives on the link stream begin only once every rank of the shards has issued this one."""
        token = torch.zeros(self.group.shards.size, device=self.weights[0].local.device)
        link = self.streams.link
        return Transfer([Follow(link, COMPUTE), Call(link, self.streams.collectives.gather([token], label))])

    def _collectives_of(self, weight: Weight) -> Collectives:
        return self.streams.for_experts if weight.parameter.ep > 1 else self.collectives

    def _cut_at_slices(self, chunk: Chunk) -> list[Chunk]:
        weight = self.weights[chunk.parameter]
        if weight.outer_slices == 1:
            return [chunk]
        part = _row_stride(weight)
        edges = [chunk.start, *range((chunk.start // part + 1) * part, chunk.stop, part), chunk.stop]
        return [Chunk(chunk.parameter, start, stop) for start, stop in pairwise(edges)]

    def _packing_move(
        self, chunk: Chunk, first: int, stop: int, target_start: int, row: int, add: bool = False
    ) -> Move:
        weight = self.weights[chunk.parameter]
        stride = _row_stride(weight)
        outer = chunk.start // stride if weight.outer_slices > 1 else 0
        slice_numel = weight.parameter.numel // weight.outer_slices
        return Move(
            source_dtype=weight.dtype,
            target_dtype=weight.shard_dtype,
            rows=stop - first,
            columns=chunk.stop - chunk.start,
            source_start=outer * (slice_numel - stride) + first * stride + chunk.start,
            source_stride=stride,
            source_limit=(outer + 1) * slice_numel,
            target_start=target_start,
            target_stride=row,
            add=add,
        )

    def _unpacking_move(self, chunk: Chunk, start: int, row: int, *, summed: bool, add: bool) -> Move:
        weight = self.weights[chunk.parameter]
        # Padding is left out, since a `.grad` that the caller made has none.
        shards, (target_start, length) = weight.shards, weight.local_span(chunk)
        return Move(
            source_dtype=weight.shard_dtype,
            target_dtype=weight.shard_dtype,
            rows=1 if summed else shards.size,
            columns=length,
            source_start=start + (shards.rank * row if summed else 0),
            source_stride=row,
            target_start=target_start,
            # An expert is sharded over fewer ranks, but its gradient too is a sum over all the ranks' tokens.
            scale=1 / self.group.shards.size,
            add=add,
            sum_rows=not summed,
        )

    def _packing(self, table: Table, written: Sequence[tuple[int, int]]) -> list[Command]:
        fences = [Fence(self.streams.pack, *span) for span in _merged(written)]
        return [Follow(self.streams.pack, COMPUTE), *fences, Launch(self.streams.pack, table)]

    def _sending(self, collective: Callable[[], object]) -> list[Command]:
        return [Follow(self.streams.link, self.streams.pack), Call(self.streams.link, collective)]

    def _unpacking(self, table: Table, staging: Sequence[tuple[int, int]], done: Event) -> list[Command]:
        marks = [Mark(self.streams.unpack, *span) for span in _merged(staging)]
        return [
            Follow(self.streams.unpack, self.streams.link),
            Launch(self.streams.unpack, table),
            *marks,
            Record(self.streams.unpack, done),
        ]


def casting_move(weight: Weight, rank: int, size: int) -> Move:
    """The copy that casts a shard into part `rank` of the `size` parts of each outer slice."""
    part = weight.padded_numel // weight.outer_slices
    own = weight.local_numel // weight.outer_slices if weight.has_padded_slices else part
    return Move(
        source_dtype=weight.sent.dtype,
        target_dtype=weight.gathered_dtype,
        rows=weight.outer_slices,
        columns=own,
        source=weight.sent.data_ptr(),
        source_stride=own,
        source_limit=weight.local_numel,
        target_start=(size * weight.has_padded_slices + rank) * part,
        target_stride=size * part,
    )


def slice_ranges(weight: Weight) -> list[tuple[int, int]]:
    """The offset and the size in bytes at which each outer slice is all-gathered, within the weight's memory."""
    size_bytes = weight.padded_numel // weight.outer_slices * weight.shards.size * weight.gathered_dtype.itemsize
    return [((outer + weight.has_padded_slices) * size_bytes, size_bytes) for outer in range(weight.outer_slices)]


def closing_tables(weight: Weight) -> list[Table]:
    """The copies that remove the padding between slices, which must run in order. See [Note: padded slices]."""
    size_bytes = weight.parameter.numel // weight.outer_slices * weight.gathered_dtype.itemsize
    move = Move(source_dtype=torch.uint8, target_dtype=torch.uint8, columns=size_bytes)
    ranges = enumerate(slice_ranges(weight)) if weight.has_padded_slices else ()
    return [Table([replace(move, source_start=start, target_start=outer * size_bytes)]) for outer, (start, _) in ranges]


def closing_up(streams: Streams, tables: Sequence[Table], done: Event) -> list[Command]:
    """What follows an all-gather in place."""
    if not tables:
        return [Record(streams.link, done)]
    copies = [Launch(streams.unpack, table) for table in tables]
    return [Follow(streams.unpack, streams.link), *copies, Record(streams.unpack, done)]


def _row_stride(weight: Weight) -> int:
    """Elements between two ranks' rows of an unsharded gradient. Every rank gets all of a scalar's."""
    return weight.padded_numel // weight.outer_slices if weight.parameter.shape else 0


def _merged(ranges: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The (offset, size) pairs, with those that touch joined and empty ones left out."""
    return [(start, stop - start) for start, stop in merged((at, at + size) for at, size in ranges if size)]
