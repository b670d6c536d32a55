"""`record`: what some steps really took, by PyTorch's own counters, with all that zsim needs to simulate them."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from zcore.capture.anchors import tensors_in
from zcore.errors import InputError
from zcore.plan.recording import Recording
from zrt.distributed.agreement import Agreement
from zrt.profiling.meters import CpuMeter, CudaMeter
from zrt.train.planning import FilePath, survey
from zrt.train.runtime import runtime_of


@contextlib.contextmanager
def record(model: nn.Module, path: FilePath) -> Iterator[None]:
    """Measure the training steps inside, and write them to `path` for `zsim check`. Every rank enters; rank 0 writes.

    Run two steps or more: the optimizer's state first appears at the end of the first. On a GPU each step ends with
    a synchronisation, and the allocator's peak counters are reset.
    """
    runtime = runtime_of(model)
    first_plan, group, device = runtime.planned.plan, runtime.group, runtime.planned.device
    meter = CudaMeter(device) if device.type == "cuda" else CpuMeter()
    shards = {id(shard) for shard in model.parameters()}
    ends_ns: list[int] = []

    def stepped(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if any(id(shard) in shards for group in optimizer.param_groups for shard in group["params"]):
            meter.settle()
            ends_ns.append(time.perf_counter_ns())
            if len(ends_ns) == 2:
                meter.count(tensors_in(optimizer.state))

    batches = runtime.state.batches
    with meter, register_optimizer_step_post_hook(stepped), contextlib.ExitStack() as stack:
        stack.callback(setattr, batches, "on_batch", batches.on_batch)
        batches.on_batch = lambda inputs: meter.count_batch(tensors_in(inputs))
        meter.count((*model.parameters(), *model.buffers(), *tensors_in(runtime.executor.arena_memory)))
        meter.count(t for each in runtime.weights.all if each.payload for t in (each.sent, each.payload.scale))
        ends_ns.append(time.perf_counter_ns())
        yield

    def measure() -> list[Any]:
        steps_ns = [end - start for start, end in pairwise(ends_ns)]
        if len(steps_ns) < 2:
            raise InputError(f"zrt.record saw {len(steps_ns)} optimizer step(s) of this model: run at least two inside")
        return [meter.peak_allocated_bytes, meter.peak_reserved_bytes, int(statistics.median(steps_ns[1:]))]

    allocated, reserved, steps = zip(*Agreement(group).all_gather("measure its steps", measure), strict=True)
    planned = runtime.planned
    switched = planned.plan.digest() != first_plan.digest()
    recording = Recording(
        graph=planned.graph,
        plan=planned.plan,
        cluster=planned.cluster,
        peak_allocated_bytes=max(allocated),
        peak_reserved_bytes=max(reserved) or None,
        step_ns=max(steps),
        device=survey(device)["name"],
        torch_version=str(torch.__version__),
        emulated=group.emulated,
        notes=("Some of the steps ran under an earlier plan, which profiling then replaced.",) if switched else (),
    )
    Agreement(group).on_rank_0("write the recording", lambda: recording.save(path))
