"""For use on a rank: a sharded model beside an unsharded twin that trains on all the ranks' batches together."""

import contextlib
import copy
import re
import weakref
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import nn
from torch.distributed.tensor import DTensor

import architectures
import zrt
from ranks import DEVICE
from zcore.capture.step import capture_step
from zcore.cost.cluster import Cluster, parse_cluster
from zcore.errors import BudgetError
from zcore.graph.ir import Graph
from zcore.plan.footprint import footprint
from zcore.plan.instructions import (
    AllocateArena,
    BucketSlot,
    Chunk,
    CopyIn,
    FreeArena,
    FreeGradients,
    Gather,
    Reduce,
    Reshard,
    Wait,
)
from zcore.plan.plan import Plan, ProgramEntry
from zcore.plan.recording import Recording
from zcore.plan.verifier import verify
from zcore.schedule.job import Job
from zcore.schedule.planner import plan_recomputation
from zcore.schedule.policies import make_plan
from zcore.units import round_up
from zrt.profiling.meters import CpuMeter, CudaMeter
from zrt.train import planning

TOLERANCE = 1e-5
OPTIONS = {"precision": "fp32", "device": DEVICE, "timeout": 30}


def needs(library, options, name):
    """A test's parameter, which is skipped without this library."""
    return pytest.param(options, id=name, marks=pytest.mark.skipif(not find_spec(library), reason=f"needs {library}"))


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own_part(batch: dict) -> dict:
    return {key: tensor.chunk(size())[rank()].clone() for key, tensor in batch.items()}


def unsharded(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()


def mean_over_ranks(value: torch.Tensor) -> float:
    value = value.detach().clone()
    if dist.is_initialized():
        dist.all_reduce(value)
    return value.item() / size()


def assert_close(found: list, expected: list, what: str, tolerance: float = TOLERANCE) -> None:
    """By norm over all the tensors, and more loosely for each, so that a small one cannot hide among large ones."""
    assert [tensor is None for tensor in found] == [tensor is None for tensor in expected], f"{what}: None differs"
    pairs = [
        (unsharded(a).double(), unsharded(b).double()) for a, b in zip(found, expected, strict=True) if a is not None
    ]
    errors = torch.stack([(a - b).norm() for a, b in pairs])
    norms = torch.stack([b.norm() for _, b in pairs])
    difference = f"{what} differ by {errors.norm() / norms.norm():.2e} on {size()} rank(s)"
    if rank() == 0:
        print(difference, flush=True)
    assert errors.norm() <= tolerance * norms.norm(), difference
    assert (errors <= 10 * tolerance * (norms + 1e-2 * norms.norm())).all(), f"one of the {what} differs: {errors}"


def least_budget(model: nn.Module, example: dict, **options) -> int:
    with pytest.raises(BudgetError) as refusal:
        zrt.shard(model, example, budget=1, **options)
    return refusal.value.least_bytes


def capturing_once():
    """Within this, `shard` reuses its first capture, which is most of what a small case costs."""
    graphs, real = [], planning.capture_for

    def capture(*args, **kwargs):
        if not graphs:
            graphs.append(real(*args, **kwargs))
        return graphs[0]

    return mock.patch.object(planning, "capture_for", capture)


def graph_of(model: nn.Module, example: dict) -> Graph:
    """The reference is weak, so that nothing a capture leaves behind keeps the model alive into the next case."""
    return capture_step(weakref.proxy(model), example, precision="fp32", target=DEVICE)


def cluster() -> Cluster:
    return parse_cluster(f"{size()}x{'H100' if DEVICE == 'cuda' else 'cpu'}")


def shard_within(model: nn.Module, example: dict, tensor_bytes: int, **options) -> nn.Module:
    """Shard with a plan whose tensors take at most `tensor_bytes`. On a CPU that is simply the budget.

    On a GPU the context and the allocator's segments dwarf a small model, so even its least budget is roomy. The
    planner is then given a device that counts bytes as a CPU does, with a GPU's collectives, and the budget is ample.
    """
    if options["device"] == "cpu":
        return zrt.shard(model, example, budget=tensor_bytes, **options)
    jobs = {}

    def exact(job):
        jobs[id(job.graph)] = job
        return replace(
            job, cluster=parse_cluster(f"{size()}xcpu").with_mesh(job.cluster.mesh), budget_bytes=tensor_bytes
        )

    def for_the_gpu(exact_job, plan):
        job = jobs[id(exact_job.graph)]
        verify(plan := replace(plan, budget_bytes=job.budget_bytes), job.graph, job.cluster)
        return job, plan

    with (
        mock.patch.object(Cluster, "sums_in_flight", True),
        mock.patch.object(planning, "make_plan", lambda job: for_the_gpu(job, make_plan(exact(job)))[1]),
        mock.patch.object(
            planning, "plan_recomputation", lambda jobs: for_the_gpu(*plan_recomputation(lambda c: exact(jobs(c))))
        ),
    ):
        return zrt.shard(model, example, **options)


def least_tensor_bytes(model: nn.Module, example: dict, **options) -> int:
    with pytest.raises(BudgetError) as refusal:
        shard_within(model, example, 1, **options)
    return refusal.value.least_bytes


def without_workspaces(peak_bytes: int, recording: Recording) -> int:
    """cuBLAS takes the same whatever the model, which would hide a large error in the peak of a small one."""
    return peak_bytes - sum(recording.cluster.device.workspace_bytes)


@contextlib.contextmanager
def added_memory():
    """Gives a meter. Afterwards its peak is what the block added on the device to the memory already in use."""
    if DEVICE == "cpu":
        with CpuMeter() as meter:
            yield meter
        return
    before_bytes = torch.cuda.memory_allocated()
    with CudaMeter(torch.device("cuda", torch.cuda.current_device())) as meter:
        yield meter
    meter.peak_allocated_bytes -= before_bytes


def measure_peak(model, batch, path, micro_batches=1, optimizer=None, forward=contextlib.nullcontext) -> Recording:
    """Two steps, by default of AdamW, under PyTorch's profiler. `forward` gives a context for each forward pass."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    with zrt.record(model, path):
        for _ in range(2):
            for _ in range(micro_batches):
                with forward():
                    loss = model(**batch).loss
                loss.backward()
                del loss
            optimizer.step()
            optimizer.zero_grad()
    return Recording.load(path)


def assert_predicted_and_within_budget(recording: Recording) -> None:
    """`footprint` is where zsim gets its peak. tests/xval goes through the command."""
    measured = recording.peak_allocated_bytes
    predicted = footprint(recording.plan, recording.graph, recording.cluster).peak_allocated_bytes
    if rank() == 0:
        print(f"{recording.graph.name}: measured {measured:,} B, {measured - predicted:+,} B from the prediction")
    assert measured == pytest.approx(predicted, abs=0.005 * without_workspaces(predicted, recording))
    assert measured <= recording.plan.budget_bytes


class Twins:
    """`budget` may be a multiple of `least_tensor_bytes`, written like "1.2x". `plan` may be a function that makes one.

    The unsharded twin and the batches stay on the CPU, whatever device the sharded model is on.
    """

    def __init__(self, example, optimizer=lambda weights: torch.optim.SGD(weights, lr=0.1), **options) -> None:
        self.plain, self.batch = getattr(architectures, example)() if isinstance(example, str) else example
        self.sharded = copy.deepcopy(self.plain)
        options = OPTIONS | options
        own = own_part(self.batch)
        if callable(options.get("plan")):
            options["plan"] = options["plan"](self.sharded, own, options.get("accumulate", 1))
        with capturing_once():
            if multiple := re.fullmatch(r"([\d.]+)x", str(options.get("budget"))):
                del options["budget"]
                self.tensor_bytes = int(float(multiple[1]) * least_tensor_bytes(self.sharded, own, **options))
                shard_within(self.sharded, own, self.tensor_bytes, **options)
            else:
                zrt.shard(self.sharded, own, **options)
        self.optimizers = [optimizer(model.parameters()) for model in (self.sharded, self.plain)]
        self._draws = torch.Generator().manual_seed(1)

    def next_batch(self, length: int | None = None) -> dict:
        """The example with its samples mixed afresh, and cut to `length`."""
        rows = len(next(iter(self.batch.values())))
        order = torch.randint(rows, (rows,), generator=self._draws)
        return {key: (value[order] if length is None else value[order, :length]) for key, value in self.batch.items()}

    def backward(self, batch: dict | None = None, tolerance: float = TOLERANCE) -> None:
        batch = batch or self.next_batch()
        losses = [self.sharded(**own_part(batch)).loss, self.plain(**batch).loss]
        for loss in losses:
            loss.backward()
        assert mean_over_ranks(losses[0]) == pytest.approx(losses[1].item(), rel=tolerance)

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def train(self, steps: int = 2, micro_batches: int = 1) -> None:
        for _ in range(steps):
            for _ in range(micro_batches):
                self.backward()
            self.assert_same_gradients()
            self.step()
        self.assert_same_weights()

    def assert_same_gradients(self, tolerance: float = TOLERANCE) -> None:
        found, expected = ([weight.grad for weight in model.parameters()] for model in (self.sharded, self.plain))
        assert_close(found, expected, "gradients", tolerance)

    def assert_same_weights(self, tolerance: float = TOLERANCE) -> None:
        assert_close(list(self.sharded.parameters()), list(self.plain.parameters()), "weights", tolerance)


def demanding_plan(model: nn.Module, example: dict, accumulate: int) -> Plan:
    """A valid plan that uses every instruction, whatever the planner prefers, and leans on every fence.

    Most transfers share one staging range, and none is waited for until it must be. Weights move between forward and
    backward. A third of the gradients are reduced at once in two chunks, some through a staging buffer, a third
    stay in their buckets until the last micro-batch, and a third are reduced in the next one.
    """
    ranks = size()
    graph = graph_of(model, example)
    parameters, everything = graph.parameters, tuple(range(len(graph.parameters)))
    slot = round_up(max(parameter.gathered_bytes(ranks) for parameter in parameters), 256)
    staging, receive_buffer, weights, buckets = 0, 2 * slot, 3 * slot, (3 + len(parameters)) * slot
    if cluster().sums_in_flight:
        receive_buffer = None
    arena_bytes = buckets + len(parameters) * slot
    turn = next(index for index, anchor in enumerate(graph.anchors) if (anchor.kind, anchor.module) == ("exit", ""))
    arrivals = {anchor.parameter: index for index, anchor in enumerate(graph.anchors) if anchor.kind == "gradient"}

    def program(first: bool, last: bool) -> tuple[ProgramEntry, ...]:
        numbers = iter(range(10**6))

        def gathers(order: tuple[int, ...]) -> list:
            started = []
            for place in range(0, len(order), 2):
                bucket = order[place : place + 2]
                offsets = tuple(weights + (place + extra) * slot for extra in range(len(bucket)))
                layout = ("in-place", None) if place % 6 == 0 else ("staged", staging)
                outside_arena = place % 4 == 2
                started.append(Gather(next(numbers), bucket, None if outside_arena else offsets, *layout))
            return [*started, *(Wait(gather.transfer) for gather in started)]

        def halves(index: int) -> tuple:
            numel = parameters[index].shard_numel(ranks)
            return tuple(Chunk(index, *span) for span in ((0, numel // 2), (numel // 2, numel)) if span[0] < span[1])

        def reduces(index: int) -> list:
            return [Reduce(next(numbers), (chunk,), staging, receive_buffer) for chunk in halves(index)]

        def copying_in(index: int, offset: int, count: int, add: bool = False) -> tuple:
            """A CopyIn of the first `count` halves, and the Reduce of both."""
            chunks, row_bytes = halves(index), parameters[index].shard_bytes(ranks)
            bucket_slots = tuple(BucketSlot(offset, row_bytes, 4 * chunk.start, add) for chunk in chunks[:count])
            copy_in = CopyIn(next(numbers), chunks[:count], bucket_slots)
            return copy_in, Reduce(next(numbers), chunks, offset, receive_buffer, copied_in=len(bucket_slots))

        def finish(transfers: list, dropped: list[int]) -> list:
            return [*(Wait(transfer.transfer) for transfer in transfers), FreeGradients(tuple(dropped))]

        late = [index for index in arrivals if index % 3 == 2]
        owed = [] if first else [reduce for index in late for reduce in reduces(index)]
        entries = {0: owed + gathers(everything)}
        entries[turn] = [*([] if first else finish(owed, late)), Reshard(everything), *gathers(everything[::-1])]
        in_flight, read, frees = [], [], []
        for index, anchor in arrivals.items():
            if index in late and not last:
                continue
            if index % 3 == 1 and accumulate > 1:
                entries[anchor] = list(copying_in(index, buckets + index * slot, 2, add=not first)[: 1 + last])
            elif index % 6 == 3:
                copy_in, reduce = copying_in(index, buffer := arena_bytes + index * slot, 1)
                entries[anchor] = [
                    AllocateArena(buffer, slot),
                    copy_in,
                    reduce,
                    Wait(reduce.transfer, packed=True),
                    FreeGradients((index,)),
                ]
                in_flight += copy_in, reduce
                frees.append(FreeArena(buffer))
                continue
            else:
                entries[anchor] = reduces(index)
            in_flight += entries[anchor]
            read.append(index)
        entries[len(graph.anchors) - 1] = [Reshard(everything), *finish(in_flight, read), *frees]
        return tuple(ProgramEntry(tuple(entries[anchor]), anchor) for anchor in sorted(entries))

    job = Job(graph, cluster(), 2**33, accumulate)
    programs = tuple(program(number == 0, number == job.program_count - 1) for number in range(job.program_count))
    return job.plan("planned", programs, arena_bytes=arena_bytes, arena_returned=True)
