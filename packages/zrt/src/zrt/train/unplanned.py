"""All-gathers, reductions and write-backs of single weights, for what the plan does not cover.

Every rank must make the same calls in the same order. Each call ends with the compute stream waiting for it.
"""

import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist

from zcore.plan.instructions import AllReduce, Chunk, Gather, Reduce
from zcore.units import MIB, round_up
from zrt.distributed.group import Group
from zrt.distributed.watchdog import Watchdog
from zrt.native import COMPUTE, Await, Call, Event, Follow, Record
from zrt.torch_private.dispatch import without_dispatch_modes
from zrt.torch_private.tensors import largest_magnitudes
from zrt.train.arena import Arena
from zrt.train.exchange import EXCHANGE_LABEL
from zrt.train.gradients import Gradients
from zrt.train.lowering import Submission
from zrt.train.quantized import Float8Payload, set_scales
from zrt.train.streams import Streams
from zrt.train.transfers import Transfer, TransferCompiler
from zrt.train.weights import Weight

_SCALES_LABEL = 0
_STAGING_BYTES = 32 * MIB
"""The most that one reduce-scatter carries. A larger gradient goes in several, which still reach the link's speed."""


class UnplannedTransfers:
    def __init__(
        self, weights: Sequence[Weight], gradients: Gradients, group: Group, streams: Streams, watchdog: Watchdog
    ) -> None:
        self._weights, self._gradients, self._group = weights, gradients, group
        self._streams, self._context, self._watchdog = streams, streams.context, watchdog
        self._cast = [(weight, weight.payload) for weight in weights if isinstance(weight.payload, Float8Payload)]
        self._gathers: dict[int, Submission] = {}
        self._reduces: dict[int, tuple[Arena, list[Submission]]] = {}
        self._all_reduces: dict[int, Submission] = {}

    def forget_tables(self) -> None:
        """Call this when a shard has moved."""
        self._gathers.clear()
        self._reduces.clear()

    def gather(self, index: int) -> None:
        """Unshard the weight into its own buffer."""
        if index not in self._gathers:
            gather = self._compiler(Arena(0, self._context.device)).gather
            self._gathers[index] = self._awaited(gather(Gather(0, (index,)), _label(index), self._done))
        self._run(self._gathers[index])
        memory = self._weights[index].memory
        assert memory.buffer.memory is not None
        memory.unshard(memory.buffer.memory, 0)

    def reduce(self, index: int, *, is_last: bool = True) -> None:
        """Add the mean of the ranks' unsharded gradients to the shard's, and free them. A missing one is zeros.

        Unless this may be the step's last reduce of the weight, averaging over the replicas is left to a later one.
        """
        if index not in self._reduces:
            self._reduces[index] = self._compile_reduce(index)
        staging, submissions = self._reduces[index]
        staging.allocate()
        for submission in submissions:
            self._run(submission)
        staging.free()
        self._weights[index].unsharded.grad = None
        if is_last and self._streams.replicas is not None:
            if index not in self._all_reduces:
                all_reduce = self._compiler(staging).all_reduce(AllReduce(0, (index,)), _label(index), self._done)
                self._all_reduces[index] = self._awaited(all_reduce)
            self._run(self._all_reduces[index])

    def write_back(self, index: int, before: torch.Tensor | None) -> None:
        """Keep the ranks' writes to the unsharded weight, which was `before` until then. None says that there are none.

        Ranks may write different elements, as an embedding's `max_norm` does. An element that several have changed gets
        the mean of their values, and one that none has changed keeps the precision of its shard.
        """
        weight, group = self._weights[index], self._group
        with self._watchdog.in_order(), without_dispatch_modes(), torch.no_grad():
            merged = torch.zeros_like(weight.memory.tensor, device=weight.local.device)
            changed = torch.zeros_like(merged, dtype=torch.bool)
            for start in range(0, merged.numel(), _STAGING_BYTES // 16):
                part = slice(start, start + _STAGING_BYTES // 16)
                totals = torch.zeros(2, len(merged.view(-1)[part]), dtype=torch.float64, device=merged.device)
                if before is not None:
                    now = weight.memory.tensor.view(-1)[part]
                    totals[1] = now != before.view(-1)[part]
                    totals[0] = torch.where(totals[1] > 0, now, 0)
                for axis in (weight.shards, group.replicas):
                    if group.store is not None and axis.size > 1:
                        dist.all_reduce(totals, group=axis.process_group)
                merged.view(-1)[part], changed.view(-1)[part] = totals[0] / totals[1], totals[1] > 0
            own = weight.own_rows
            torch.where(changed[own], merged[own].to(weight.shard_dtype), weight.local, out=weight.local)

    def cast_payloads(self) -> None:
        """Cast the shards of the float8 weights, for all of a step's all-gathers. No weight may be unsharded.

        FSDP2 casts a shard before every all-gather. zrt keeps the result, which takes one byte for each element. It
        does not ask whether a shard has changed, because the ranks might answer differently.
        """
        if not self._cast:
            return
        shards, link = self._group.shards, self._streams.link
        with self._watchdog.in_order(), without_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
            amaxes = largest_magnitudes([weight.local for weight, _ in self._cast]).repeat(shards.size)
            gather = Call(link, self._streams.collectives.gather([amaxes], _SCALES_LABEL))
            self._run(self._awaited(Transfer([Follow(link, COMPUTE), gather, Record(link, self._done)])))
            set_scales([payload for _, payload in self._cast], amaxes.view(shards.size, -1).amax(0))
            for weight, payload in self._cast:
                weight.sent.copy_(payload.of_shard(weight.local))

    @functools.cached_property
    def _done(self) -> Event:
        return self._context.event()

    def _compile_reduce(self, index: int) -> tuple[Arena, list[Submission]]:
        weight, device = self._weights[index], self._context.device
        row_bytes = weight.shards.size * weight.shard_dtype.itemsize
        numel = max(min(_STAGING_BYTES // row_bytes, weight.padded_numel), 1)
        size_bytes = round_up(numel * row_bytes, 256)
        # NCCL sums in place. Gloo only delivers the parts, to a second range.
        receive_buffer = None if device.type == "cuda" else size_bytes
        staging = Arena(size_bytes + (receive_buffer or 0), device)

        def locate() -> int:
            return 0 if weight.unsharded.grad is None else weight.unsharded.grad.data_ptr()

        submissions = []
        for start in range(0, weight.padded_numel, numel):
            reduce = Reduce(0, (Chunk(index, start, min(start + numel, weight.padded_numel)),), 0, receive_buffer)
            transfer = self._compiler(staging).reduce(reduce, [locate], _label(index) - 1, self._done, None)
            submissions.append(self._awaited(transfer))
        return staging, submissions

    def _compiler(self, arena: Arena) -> TransferCompiler:
        streams = self._streams
        return TransferCompiler(streams, streams.collectives, arena, self._weights, self._gradients, self._group)

    def _awaited(self, transfer: Transfer) -> Submission:
        submission = Submission()
        submission.add(transfer)
        submission.add(Transfer([Await(COMPUTE, self._done)]))
        return submission

    def _run(self, submission: Submission) -> None:
        with self._watchdog.in_order(), without_dispatch_modes():
            self._watchdog.check()
            self._watchdog.count_collectives(1)
            submission.run(self._context)


def _label(index: int) -> int:
    return EXCHANGE_LABEL - 1 - 2 * index
