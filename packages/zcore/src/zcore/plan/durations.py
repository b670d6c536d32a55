"""How long each part of a plan takes by itself. The planner and zsim work out when the parts happen."""

import copy
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from itertools import accumulate, chain, pairwise
from operator import sub
from typing import NamedTuple

from msgspec.structs import replace

from zcore.cost.cluster import Cluster
from zcore.cost.kernels import blocks_host, copy_ns, host_ns, op_ns
from zcore.cost.links import collective_ns, timed_as
from zcore.cost.profile import Profile
from zcore.cost.timing import time_ops
from zcore.graph.ir import DTYPE_BYTES, Collective, Graph, Op
from zcore.graph.waits import find_waits
from zcore.plan.baseline_instructions import OtherTransfer
from zcore.plan.instructions import AllReduce, Chunk, CopyIn, Gather, Reduce
from zcore.plan.payloads import payload_bytes, payload_ops
from zcore.plan.sizes import bucket_columns, gradient_bytes, update_share
from zcore.units import NS_PER_S


class OpRange(NamedTuple):
    """The times of consecutive ops, which the host launches one by one while the device runs them."""

    device_ns: int
    host_ns: int
    alone_ns: int
    """The time from the first launch until the last op ends, on a device that was idle."""
    blocks_host: bool = False
    """The host then waits for the device, so it cannot issue the next all-gather ahead of these ops."""


class Stages(NamedTuple):
    """The time of each stage of a transfer. [Note: streams] in `instructions` describes the stages."""

    host_ns: int
    pack_ns: int
    link_ns: int
    unpack_ns: int
    overhead_ns: int
    """The time that compute loses to the transfer, apart from contention with the link. Packing and unpacking saturate
    the device's memory whichever stream runs them, and on a CPU the host's work also takes time from compute."""
    fetch_ns: int = 0
    """The time to copy offloaded shards to the device, which comes before the pack."""


class Durations:
    """Gives the duration of any range of ops and of any instruction, for one graph on one cluster."""

    def __init__(
        self, graph: Graph, cluster: Cluster, profile: Profile | None = None, *, with_stalls: bool = True
    ) -> None:
        """`with_stalls` counts the waits for the collectives along the graph's own axes as part of the ops' time.

        Whoever schedules a plan's transfers then sees them as fixed. A simulator that runs them itself leaves them out.
        """
        self._graph, self._ranks, self._device = graph, cluster.ranks, cluster.device
        self._cluster = cluster
        self._on_host: frozenset[int] = frozenset()
        times = time_ops(graph, cluster.device, profile)
        self.notes = times.notes
        straggling = cluster.straggling if profile is None else 1
        device_ns: Sequence[int] = (
            times.device_ns if straggling == 1 else [round(ns * straggling) for ns in times.device_ns]
        )
        device_ns = self._with_stalls(device_ns) if with_stalls else device_ns
        self.device_before_ns = [0, *accumulate(device_ns)]
        """For each position, the device time of all earlier ops."""
        self.host_before_ns = [0, *accumulate(times.host_ns)]
        self._lag_ns = list(map(sub, self.host_before_ns[1:], self.device_before_ns))
        is_gpu = cluster.device.kind == "cuda"
        self._host_waits = [index + 1 for index, op in enumerate(graph.ops) if is_gpu and blocks_host(op)]
        """The positions at which the host waits for the device, as it does in `.item()`."""
        stretches = (self.op_range(start, stop).alone_ns for start, stop in pairwise(self._host_waits))
        self._waits_apart_ns = [0, *accumulate(stretches)]
        self._link_ns = cache(partial(collective_ns, cluster))
        self._node_ns = cache(partial(collective_ns, cluster.node_group()))
        experts_ns = cache(partial(collective_ns, cluster.along("expert shard")))
        self._links_ns = [experts_ns if parameter.ep > 1 else self._link_ns for parameter in graph.parameters]
        self._rows = [parameter.shard_ranks(cluster.ranks) for parameter in graph.parameters]
        self._sent_bytes = [p.padded_numel(cluster.ranks) * DTYPE_BYTES[p.gathered_dtype] for p in graph.parameters]
        self._copy_ns = cache(partial(copy_ns, device=cluster.device))
        self._shard_bytes = [parameter.shard_bytes(cluster.ranks) for parameter in graph.parameters]
        # A payload is made by kernels of its own, before the copy into the all-gather's buffer.
        self._source_bytes = [
            payload_bytes(p, cluster.ranks) if p.payload_dtype else p.shard_bytes(cluster.ranks)
            for p in graph.parameters
        ]
        self._gathered_bytes = [parameter.gathered_bytes(cluster.ranks) for parameter in graph.parameters]
        self._gradient_bytes = [gradient_bytes(graph, parameter) for parameter in graph.parameters]
        self._widths = [(DTYPE_BYTES[p.dtype], DTYPE_BYTES[p.shard_dtype]) for p in graph.parameters]

    def _with_stalls(self, device_ns: Sequence[int]) -> Sequence[int]:
        ops = self._graph.ops
        if not any(op.collective and op.collective.axis for op in ops):
            return device_ns
        waits, stalled, now_ns = find_waits(ops), list(device_ns), 0
        links_ns: defaultdict[str | None, int] = defaultdict(int)
        ends_ns: dict[int, int] = {}
        for position, op in enumerate(ops):
            now_ns += device_ns[position]
            if collective := op.collective:
                start_ns = max(links_ns[collective.axis], now_ns)
                ends_ns[position] = links_ns[collective.axis] = start_ns + self.collective_ns(collective)
            stall_ns = max((ends_ns[issued] - now_ns for issued in waits.get(position + 1, ())), default=0)
            stalled[position] += max(stall_ns, 0)
            now_ns += max(stall_ns, 0)
        return stalled

    def with_shards_on_host(self, shards: frozenset[int]) -> "Durations":
        """Returns the durations for a plan that keeps these parameters' shards on the host."""
        changed = copy.copy(self)
        changed._on_host = shards
        return changed

    def op_range(self, start: int, stop: int) -> OpRange:
        """Times the ops from position `start` up to `stop`, of which there must be at least one."""
        device, host = self.device_before_ns, self.host_before_ns
        alone_ns = max(self._lag_ns[start:stop]) + device[stop] - host[start]
        return OpRange(device[stop] - device[start], host[stop] - host[start], alone_ns)

    def launches(self, start: int, stop: int) -> list[tuple[int, OpRange]]:
        """Divide these ops where the host first and last waits for the device. Return each part's end and its times.

        Between those two points the host and the device take turns, and each stretch begins on an idle device.
        """
        waits = self._host_waits
        first, last = bisect_right(waits, start), bisect_right(waits, stop) - 1
        if first > last:
            return [(stop, self.op_range(start, stop))]
        parts = [(waits[first], self.op_range(start, waits[first])._replace(blocks_host=True))]
        if first < last:
            device_ns = self.device_before_ns[waits[last]] - self.device_before_ns[waits[first]]
            turns_ns = self._waits_apart_ns[last] - self._waits_apart_ns[first]
            parts.append((waits[last], OpRange(device_ns, turns_ns, turns_ns, blocks_host=True)))
        return [*parts, (stop, self.op_range(waits[last], stop))] if waits[last] < stop else parts

    def update(self, sharded: bool = True) -> OpRange:
        """Times an optimizer step other than the first, which also creates the optimizer's state."""
        share = update_share(self._graph, self._ranks if sharded else 1)
        payloads = ((op, 1.0) for op in payload_ops(self._graph, self._ranks))
        return self._optimize(chain(((op, share) for op in self._graph.update), payloads))

    def _optimize(self, ops: Iterable[tuple[Op, float]]) -> OpRange:
        """Times optimizer ops, each of which comes with the share of its work that this rank does."""
        device_total_ns = host_total_ns = alone_ns = 0
        for op, share in ops:
            own = replace(op, moved_bytes=round(op.moved_bytes * share), flops=round(op.flops * share))
            device_ns = op_ns(own, self._device)
            device_total_ns += device_ns
            host_total_ns += host_ns(op, self._device)
            alone_ns = max(alone_ns, host_total_ns) + device_ns
        return OpRange(device_total_ns, host_total_ns, alone_ns)

    def collective_ns(self, collective: Collective) -> int:
        """Times a collective that the graph issues itself."""
        if collective.link_ns is not None:
            return collective.link_ns
        cluster = self._cluster
        group = cluster.along(collective.axis) if collective.axis else replace(cluster, ranks=collective.ranks)
        return collective_ns(group, timed_as(collective.kind), collective.size_bytes)

    def copy(self, moved_bytes: int, kernels: int = 1, views: int = 0, cast_numel: int = 0) -> OpRange:
        """Times copy kernels that move this many bytes in all, and calls that launch nothing."""
        device = self._device
        device_ns = self._copy_ns(moved_bytes)
        if cast_numel:
            device_ns = op_ns(
                Op("cast", "backward", kernel="memory", dims=(cast_numel,), moved_bytes=moved_bytes), device
            )
        device_ns += max(kernels - 1, 0) * device.kernel_ns
        issue_ns = kernels * device.launch_ns + views * device.view_ns
        return OpRange(device_ns, issue_ns, max(device_ns + device.launch_ns, issue_ns))

    def pack(self, parameters: Sequence[int], dtype: str | None = None, casts: bool = False) -> OpRange:
        """Times copying these gradients into a buffer of `dtype`, which is the shard dtype by default."""
        if dtype is not None:
            numel = sum(self._graph.parameters[index].numel for index in parameters)
            moved_bytes = sum(self._gradient_bytes[index] for index in parameters) + numel * DTYPE_BYTES[dtype]
            return self.copy(moved_bytes, cast_numel=numel * casts)
        return self.copy(sum(self._gradient_bytes[i] + self._rows[i] * self._shard_bytes[i] for i in parameters))

    def accumulate(self, parameters: Sequence[int]) -> OpRange:
        return self.copy(3 * sum(self._gradient_bytes[index] for index in parameters))

    def copy_out(self, gather: Gather) -> OpRange:
        return self.copy(2 * sum(self._gathered_bytes[index] for index in gather.parameters))

    def gather(self, gather: Gather) -> Stages:
        """Times an all-gather, with the cast before it and any copy-out from staging after it."""
        count, sent = len(gather.parameters), self._sent_bytes
        unsharded_bytes = sum(sent[index] for index in gather.parameters)
        second_bytes = unsharded_bytes // self._cluster.node_ranks if gather.second_copies else 0
        if gather.within_node:
            return self._stages(count, 2 * second_bytes, self._node_ns("all-gather", unsharded_bytes, count), 0)
        cast_bytes = sum(self._source_bytes[index] + sent[index] // self._rows[index] for index in gather.parameters)
        collectives = count if gather.layout == "in-place" else 1
        link_ns = (self._links_ns[gather.parameters[0]] if count else self._link_ns)(
            "all-gather", unsharded_bytes, collectives
        )
        tensors = 1 if gather.layout == "flat" else count
        # See [Note: padded slices] for the weights that take more memory than is sent.
        copied = (i for i in gather.parameters if gather.layout == "staged" or self._gathered_bytes[i] > sent[i])
        stages = self._stages(tensors, cast_bytes, link_ns, 2 * (second_bytes + sum(sent[index] for index in copied)))
        if self._on_host.isdisjoint(gather.parameters) and not gather.fetched_bytes:
            return stages
        fetched_bytes = sum(self._shard_bytes[index] for index in gather.parameters if index in self._on_host)
        return stages._replace(fetch_ns=self.host_copy(fetched_bytes + gather.fetched_bytes, 1).link_ns)

    def other_transfer(self, transfer: OtherTransfer) -> Stages:
        if transfer.route == "all-gather":
            return self._stages(1, 0, self._link_ns("all-gather", transfer.size_bytes), 0)
        return self.host_copy(transfer.size_bytes, 1)

    def host_copy(self, size_bytes: int, tensors: int) -> Stages:
        """Times an offload or a reload. A GPU has copy engines for it, whereas a CPU uses the cores that compute."""
        device = self._device
        moving_ns = tensors * device.kernel_ns + size_bytes * NS_PER_S // device.host_bytes_per_s
        if device.kind == "cpu":
            return Stages(0, 0, moving_ns, 0, round(moving_ns * device.contention))
        return Stages(tensors * device.launch_ns, 0, moving_ns, 0, size_bytes * NS_PER_S // device.memory_bytes_per_s)

    def step(self, parameters: Sequence[int]) -> OpRange:
        """Times the part of an optimizer step that updates these parameters."""
        shares: defaultdict[int, float] = defaultdict(float)
        for parameter in parameters:
            for index, share in self._update_shares.get(parameter, {}).items():
                shares[index] += share
        return self._optimize((self._graph.update[index], shares[index]) for index in sorted(shares))

    @cached_property
    def _update_shares(self) -> dict[int, dict[int, float]]:
        """For each parameter and optimizer op, the share of the op's work that goes to this rank's shard."""
        graph, shares = self._graph, defaultdict[int, dict[int, float]](dict)
        for index, op in enumerate(graph.update):
            owners = {graph.storages[storage].parameter for storage in (*op.reads, *op.creates)}
            touched = {owner: graph.parameters[owner] for owner in owners if owner is not None}
            numel = max(sum(parameter.numel for parameter in touched.values()), 1)
            for owner, parameter in touched.items():
                shares[owner][index] = parameter.shard_numel(self._ranks) / numel
        return shares

    def copy_in(self, copy_in: CopyIn) -> Stages:
        return self.copy_chunks(copy_in.chunks, [slot.add for slot in copy_in.bucket_slots])

    def copy_chunks(self, chunks: Sequence[Chunk], adds: Sequence[bool]) -> Stages:
        """Times copying gradient chunks into a bucket. A chunk that is added must also read what is there."""
        moved_bytes = 0
        for chunk, add in zip(chunks, adds, strict=True):
            gradient_width, shard_width = self._widths[chunk.parameter]
            numel = (chunk.stop - chunk.start) * self._rows[chunk.parameter]
            moved_bytes += numel * (gradient_width + shard_width * (2 if add else 1))
        return self._stages(len(chunks), moved_bytes, 0, 0)

    def reduce(self, reduce: Reduce) -> Stages:
        """Times a reduction, with packing the chunks that were not copied in and adding the result to the shards."""
        pack_bytes = part_bytes = 0
        rows = self._rows[first := reduce.chunks[0].parameter]
        for place, chunk in enumerate(reduce.chunks):
            gradient_width, shard_width = self._widths[chunk.parameter]
            numel = chunk.stop - chunk.start
            part_bytes += numel * (DTYPE_BYTES[reduce.dtype] if reduce.dtype else shard_width)
            if place >= reduce.copied_in:
                pack_bytes += numel * (gradient_width + shard_width) * rows
            elif reduce.receive_buffer is not None:  # This rank's own row is copied to the receive buffer.
                pack_bytes += 2 * numel * shard_width
        if reduce.padded:
            part_bytes = bucket_columns(self._graph, reduce)[-1]
        size_bytes = part_bytes * rows
        link_ns = self._links_ns[first](reduce.collective, size_bytes)
        if reduce.staging is None:
            return self._stages(len(reduce.chunks), 0, link_ns, 0)
        summed_bytes = part_bytes if reduce.receive_buffer is None else size_bytes
        return self._stages(len(reduce.chunks), pack_bytes, link_ns, summed_bytes + 2 * part_bytes)

    def all_reduce(self, all_reduce: AllReduce, *, in_one_buffer: bool = False) -> Stages:
        """Times averaging sharded gradients over the replicas. FSDP keeps a group's gradients in one buffer."""
        parameters, count = map(self._graph.parameters.__getitem__, all_reduce.parameters), len(all_reduce.parameters)
        size_bytes = sum(
            p.shard_numel(self._ranks) * DTYPE_BYTES[all_reduce.dtype or p.shard_dtype] for p in parameters
        )
        tensors = 1 if in_one_buffer else count
        link_ns = collective_ns(self._cluster.along("replicate"), "all-reduce", size_bytes, tensors)
        return self._stages(tensors, 0, link_ns, 0)

    def _stages(self, tensors: int, pack_bytes: int, link_ns: int, unpack_bytes: int) -> Stages:
        device = self._device
        issue_ns = device.transfer_host_ns + (tensors - 1) * device.tensor_host_ns
        pack_ns, unpack_ns = self._copy_ns(pack_bytes), self._copy_ns(unpack_bytes)
        if device.kind == "cpu":
            return Stages(0, pack_ns, link_ns, unpack_ns, pack_ns + unpack_ns + issue_ns)
        return Stages(issue_ns, pack_ns, link_ns, unpack_ns, pack_ns + unpack_ns)
