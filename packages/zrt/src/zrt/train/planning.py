"""Gets the plan for a job, and makes sure that every rank has the same one."""

import contextlib
import dataclasses
import os
import socket
from collections import Counter
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from zcore.capture.checkpointing import apply_checkpointing
from zcore.capture.real_recorder import RealWeights
from zcore.capture.step import Step
from zcore.capture.workload import OptimizerKind, Precision, Recomputation, require_choice
from zcore.cost.cluster import Cluster, cluster_for
from zcore.cost.mesh import Mesh
from zcore.cost.profile import Profile
from zcore.errors import BudgetError, CaptureError, InputError
from zcore.graph.ir import Graph, digest
from zcore.plan.footprint import footprint
from zcore.plan.instructions import Reduce
from zcore.plan.plan import Plan
from zcore.plan.runnable import RunnablePlan, runnable
from zcore.plan.verifier import verify
from zcore.schedule.job import CheckpointingChoice, Job, Offloading
from zcore.schedule.planner import plan_recomputation, recomputation_of
from zcore.schedule.policies import make_plan
from zcore.units import format_bytes, parse_budget
from zrt.distributed.agreement import Agreement
from zrt.distributed.group import Group
from zrt.train.capturing import (
    Call,
    capture_call,
    capture_whole_step,
    outlined,
    with_persistent,
    within_step,
    written_weights,
)
from zrt.train.device_memory import as_this_pytorch_runs_it, measure_overhead_bytes
from zrt.train.limits import host_bytes
from zrt.train.modules import snapshot

FilePath = str | os.PathLike[str]

# Pinned memory cannot be paged out, and data loaders need the rest.
_HOST_SHARE = "75%"


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `shard` that shape the plan."""

    step: Step | None
    budget: str | int | float | None
    precision: Precision
    accumulate: int
    optimizer: OptimizerKind
    keep_outputs: bool
    plan: Plan | FilePath | None
    cluster: FilePath | None
    profile_steps: int
    checkpointing: CheckpointingChoice | None
    offload: Offloading
    host_budget: str | int | float | None
    headroom: str | int | float | None
    shares_budget: bool = False
    """The budget is for all the models on the device together, as a framework's is."""

    def ahead_of_time(self) -> list[str]:
        """The arguments that need the step to be known before the model is first called."""
        needs = {
            "step": self.step is not None,
            "plan": self.plan is not None,
            "profile_steps": self.profile_steps > 0,
            "offload": self.offload != "none",
            'checkpointing="auto"': self.checkpointing == "auto",
        }
        return [name for name, applies in needs.items() if applies]


@dataclass(frozen=True)
class PlannedJob:
    """A job with the plan that all ranks have agreed on for it."""

    plan: RunnablePlan
    job: Job
    device: torch.device
    headroom_bytes: int = 0
    """The part of the cluster's overhead that is left to the caller's own tensors and to other models."""
    neighbour_bytes: int = 0
    """The part of the headroom that is left to other sharded models on the device."""
    shares_budget: bool = False
    profile_steps: int = 0
    profile: Profile | None = None
    """What the profiled steps measured. It is None until they have run."""
    persistent: tuple[int, ...] = ()
    """The weights that stay unsharded for a whole micro-batch. See [Note: persistent weights]."""
    written: tuple[int, ...] = ()
    """Those of them that the model writes."""
    passes: int = 1
    """How many forward passes come before a backward in the `step` that the graph leaves room for."""

    @property
    def graph(self) -> Graph:
        return self.job.graph

    @property
    def cluster(self) -> Cluster:
        return self.job.cluster

    @property
    def allocator_bytes(self) -> int:
        """The part of the budget that PyTorch's allocator may reserve."""
        return self.plan.budget_bytes - self.cluster.overhead_bytes + self.headroom_bytes

    def cap_bytes(self) -> int:
        """The cap for PyTorch's allocator, which is `allocator_bytes` unless its segments are expandable.

        PyTorch checks a whole request against the cap, although an expandable segment maps only a part of it. The cap
        allows for that difference, or the allocator would flush its cache in every step.
        """
        if not self.plan.expandable:
            return self.allocator_bytes
        peaks = footprint(self.plan, self.graph, self.cluster)
        return self.allocator_bytes + max(peaks.peak_asked_bytes - peaks.peak_reserved_bytes, 0)


def survey(device: torch.device) -> dict[str, Any]:
    """What the other ranks need to know of this one's device."""
    name, memory_bytes = "cpu", host_bytes()
    host = {"host": socket.gethostname(), "host_bytes": memory_bytes}
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name, memory_bytes = properties.name, properties.total_memory
    return {"device": str(device), "name": name, "memory_bytes": memory_bytes, **host}


def agree_on_plan(
    model: nn.Module, example: Any, request: Request, group: Group, surveys: list[dict[str, Any]]
) -> tuple[PlannedJob, Call | None]:
    """The plan, and the call that it is for. Without an example it is for the model's outline, until the first call."""
    device = torch.device(surveys[group.rank]["device"])
    overhead_bytes = 0
    if device.type == "cuda":
        overhead_bytes = max(
            Agreement(group).all_gather("measure its GPU", lambda: measure_overhead_bytes(group, device))
        )

    def attempt() -> tuple[PlannedJob, Call | None]:
        _check(request, has_example=example is not None)
        cluster = surveyed_cluster(surveys, device, group, request.cluster)
        headroom_bytes = parse_budget(request.headroom, cluster.device.memory_bytes) if request.headroom else 0
        cluster = _with_overhead(cluster, group, overhead_bytes, headroom_bytes)
        given = Plan.load(request.plan) if isinstance(request.plan, (str, os.PathLike)) else request.plan
        budget_bytes, origin = _budget(request.budget, cluster)
        host_budget_bytes = _host_budget(request.host_budget, surveys)
        expandable = device.type == "cuda" and _expandable()

        def job_for(graph: Graph) -> Job:
            return Job(
                graph=graph,
                cluster=cluster,
                budget_bytes=budget_bytes,
                # A backward that runs through several passes reduces each one's gradients.
                accumulate=request.accumulate if capturer.passes == 1 else 1,
                budget_origin=origin,
                expandable=expandable,
                offload=request.offload,
                host_budget_bytes=host_budget_bytes,
            )

        with contextlib.closing(_Capturer(model, example, request, cluster, group)) as capturer:
            if given is not None:
                _check_given(given, request)
                choice = recomputation_of(given.checkpointing) if given.checkpointing else _fixed(request)
                plan = _adopt(given, job := job_for(capturer.capture(choice)), has_budget=request.budget is not None)
                job = job.as_run(plan)
            elif request.checkpointing == "auto":
                job, plan = plan_recomputation(lambda choice: job_for(capturer.capture(choice)))
                capturer.choose(recomputation_of(plan.checkpointing))
            else:
                plan = make_plan(job := job_for(capturer.capture(request.checkpointing)))
        written = capturer.written
        if written and given is not None:
            name = job.graph.parameters[written[0]].name
            raise InputError(
                f"the model writes to {name} in its forward, which a stored plan would lose: leave `plan` out"
            )
        plan = with_dtypes(plan, job.graph)
        planned = PlannedJob(
            plan, job, device, headroom_bytes, shares_budget=request.shares_budget, profile_steps=request.profile_steps
        )
        return dataclasses.replace(planned, persistent=written, written=written, passes=capturer.passes), capturer.call

    result, summaries = Agreement(group).run("make a plan", attempt, lambda result: _summary(result[0]))
    _require_same(summaries)
    return result


def _summary(planned: PlannedJob) -> dict[str, str]:
    """The ranks compare the first entry. The others tell the user what differs."""
    plan, graph = planned.plan, planned.graph
    return {
        "plan": digest([plan.digest(), planned.profile_steps]),
        "weights": plan.parameters_digest,
        "order of modules": plan.anchors_digest,
        "budget": format_bytes(plan.budget_bytes),
        "accumulate": str(plan.accumulate),
        "profile_steps": str(planned.profile_steps),
        "example": f"{graph.batch} x {graph.seq}",
    }


def capture_for(
    model: nn.Module, call: Call, request: Request, cluster: Cluster, group: Group, real: RealWeights | None = None
) -> Graph:
    if real is not None and any(isinstance(weight, DTensor) for weight in model.parameters()):
        raise CaptureError("fake tensors cannot run it, and a model with split weights cannot be captured on real ones")
    return capture_call(
        model,
        call,
        precision=request.precision,
        optimizer=request.optimizer,
        target=cluster.device.kind,
        keep_outputs=request.keep_outputs,
        real=real,
        axes=group.meshes.axes() if group.meshes else {},
    )


class _Capturer:
    """Captures the model's step under one choice of checkpointing after another."""

    def __init__(self, model: nn.Module, example: Any, request: Request, cluster: Cluster, group: Group) -> None:
        self.call, self._group = None if example is None else Call.of(example), group
        self.passes = 1
        self.written: tuple[int, ...] = ()
        self._model, self._example, self._request, self._cluster = model, example, request, cluster
        self._restore = snapshot(model)

    def choose(self, checkpointing: Recomputation) -> None:
        self._restore()  # Turning checkpointing off would leave the hooks that transformers adds with it.
        apply_checkpointing(self._model, checkpointing)

    def capture(self, checkpointing: Recomputation | None) -> Graph:
        if checkpointing is not None:
            self.choose(checkpointing)
        request, whole = self._request, None
        if request.step is not None:
            options: dict[str, Any] = {"precision": request.precision, "target": self._cluster.device.kind}
            options["axes"] = (self._group.meshes.axes() or None) if self._group.meshes else None
            whole, self.call, self.passes = capture_whole_step(self._model, request.step, self._example, options)
        graph = self._capture_call()
        if whole is not None:
            graph = within_step(graph, whole, self.passes, request.accumulate, self._cluster.ranks)
        self.written = tuple(sorted(written_weights(graph)))
        return with_persistent(graph, self.written, self.written, self._cluster.ranks)

    def _capture_call(self) -> Graph:
        note = "The model has not been called yet. This plan holds only its weights, and the first call gets another."
        if self.call is not None:
            try:
                return capture_for(self._model, self.call, self._request, self._cluster, self._group)
            except CaptureError as error:
                if self._request.ahead_of_time():
                    raise
                self.call, note = None, f"The model will be learnt from its first real call, because zrt {error}"
        with outlined(self._model) as call:
            return msgspec.structs.replace(
                capture_for(self._model, call, self._request, self._cluster, self._group), notes=(note,)
            )

    def close(self) -> None:
        """Let go of the model, since the planner's caches refer to this object until they are collected."""
        del self._model, self._example, self._restore


def _check(request: Request, *, has_example: bool) -> None:
    require_choice("offload", request.offload, Offloading)
    if request.checkpointing is not None:
        require_choice("checkpointing", request.checkpointing, CheckpointingChoice)
    steps = request.profile_steps
    if isinstance(steps, bool) or not isinstance(steps, int) or steps < 0:
        raise InputError(f"profile_steps must be a whole number of steps, or 0 for no profiling, not {steps!r}")
    if steps and request.plan is not None:
        raise InputError("profile_steps would replace the plan that was given: pass one or the other")
    if steps and request.offload != "none":
        raise InputError("profile_steps cannot replan what is offloaded: pass it or offload, not both")
    if not has_example and (ahead := request.ahead_of_time()):
        raise InputError(f"{ahead[0]} needs the step ahead of time: give zrt.shard an example")


def _fixed(request: Request) -> Recomputation | None:
    """The caller's choice of checkpointing, where a plan that was given has made none."""
    if request.checkpointing == "auto":
        raise InputError(
            'checkpointing="auto" would replace the plan that was given: make that with `--checkpointing auto`'
        )
    return request.checkpointing


def plan_for(job: Job) -> RunnablePlan:
    return with_dtypes(make_plan(job), job.graph)


def plan_or_smallest(job: Job, spare_bytes: float) -> RunnablePlan:
    """The job's plan, or else the smallest one there is, if that exceeds the budget by at most `spare_bytes`."""
    try:
        return plan_for(job)
    except BudgetError as refusal:
        if refusal.least_bytes - job.budget_bytes > spare_bytes:
            raise
        return runnable(
            msgspec.structs.replace(plan_for(job.with_budget(refusal.least_bytes)), budget_bytes=job.budget_bytes)
        )


def with_dtypes(plan: Plan, graph: Graph) -> RunnablePlan:
    """`plan` with the graph's notes, and the weights' dtypes, since small updates are lost below float32."""
    kinds = sorted({(not p.trainable, p.shard_dtype, p.dtype) for p in graph.parameters})
    notes = [
        f"{'Frozen' if frozen else 'Trainable'} weights are {shard}, and compute in {compute}."
        for frozen, shard, compute in kinds
    ]
    return runnable(msgspec.structs.replace(plan, notes=tuple(dict.fromkeys((*notes, *plan.notes, *graph.notes)))))


def surveyed_cluster(
    surveys: list[dict[str, Any]], device: torch.device, group: Group, file: FilePath | None
) -> Cluster:
    """Every rank plans for the smallest device, and so gets the same plan."""
    smallest = min(surveys, key=lambda entry: entry["memory_bytes"])
    per_node = min(group.size, 8) if group.emulated else max(Counter(entry["host"] for entry in surveys).values())
    if device.type == "cuda":
        cluster = cluster_for(smallest["name"], "cuda", smallest["memory_bytes"], group.size, per_node, file)
        cluster = msgspec.structs.replace(cluster, device=as_this_pytorch_runs_it(cluster.device))
    else:
        sharers = 1 if group.emulated else per_node
        cluster = cluster_for("cpu", "cpu", smallest["memory_bytes"] // sharers, group.size, per_node, file)
    cluster = msgspec.structs.replace(cluster, node_ranks=group.node.size)
    if (meshes := group.meshes) is None:
        return cluster
    cp = meshes.context.size() if meshes.context else 1
    return cluster.with_mesh(Mesh(replicate=group.replicas.size, cp=cp, tp=meshes.tp, ep=meshes.ep))


def _with_overhead(cluster: Cluster, group: Group, measured_bytes: int, headroom_bytes: int) -> Cluster:
    """Count all that a plan cannot use as the context. A fake group has no communicator, so one is assumed."""
    context_bytes = max(measured_bytes - (0 if group.fake else cluster.communicator_bytes), 0) + headroom_bytes
    return msgspec.structs.replace(cluster, device=msgspec.structs.replace(cluster.device, context_bytes=context_bytes))


def _budget(budget: str | int | float | None, cluster: Cluster) -> tuple[int, str]:
    device = cluster.device
    budget_bytes, origin = device.budget(budget)
    if budget_bytes > device.memory_bytes and device.kind == "cuda":
        return device.budget(None)
    return budget_bytes, origin if budget is None else "given to zrt.shard"


def _host_budget(budget: str | int | float | None, surveys: list[dict[str, Any]]) -> int:
    sharers = Counter(entry["host"] for entry in surveys)
    share_bytes: int = min(entry["host_bytes"] // sharers[entry["host"]] for entry in surveys)
    return min(parse_budget(_HOST_SHARE if budget is None else budget, share_bytes), share_bytes)


def _expandable() -> bool:
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    return "expandable_segments:True" in settings.replace(" ", "")


def _check_given(plan: Plan, request: Request) -> None:
    if not isinstance(plan, Plan):
        raise InputError(f"plan must be a file from `zsim fit --plan`, or a Plan, not {plan!r}")
    runnable(plan)
    if plan.accumulate != request.accumulate:
        raise InputError(f"the plan is for {plan.accumulate} micro-batch(es) a step: pass accumulate={plan.accumulate}")


def _adopt(plan: Plan, job: Job, *, has_budget: bool) -> Plan:
    """Check a plan that the caller gave against this job. It keeps its own budget, unless the caller gave one too."""
    if job.host_budget_bytes is not None and plan.host_bytes > job.host_budget_bytes:
        raise InputError(
            f"the plan offloads {format_bytes(plan.host_bytes)}, and each rank has "
            f"{format_bytes(job.host_budget_bytes)} on the host: make one with that as `--host-budget`"
        )
    if has_budget:
        plan = msgspec.structs.replace(plan, budget_bytes=job.budget_bytes, budget_origin=job.budget_origin)
    elif (device_bytes := job.cluster.device.memory_bytes) < plan.budget_bytes:
        plan = msgspec.structs.replace(plan, budget_bytes=device_bytes, budget_origin="the device's memory")
    plan = msgspec.structs.replace(plan, expandable=job.expandable)
    verify(plan, job.graph, job.cluster)
    if job.cluster.sums_in_flight and any(
        isinstance(s, Reduce) and s.receive_buffer is not None for s in plan.instructions()
    ):
        raise InputError(f"the plan was made for CPUs: make one with `--gpus {job.cluster.label}`")
    return plan


def _require_same(summaries: list[dict[str, str]]) -> None:
    usual = Counter(summary["plan"] for summary in summaries).most_common(1)[0][0]
    usual_rank, first = next((rank, summary) for rank, summary in enumerate(summaries) if summary["plan"] == usual)
    for rank, summary in enumerate(summaries):
        if summary["plan"] != usual:
            differences = ", ".join(
                f"{key} {value[:12]} against {first[key][:12]}" for key, value in summary.items() if value != first[key]
            )
            raise InputError(
                f"rank {rank}'s plan differs from rank {usual_rank}'s ({differences}): give every rank the same "
                "model, the same options, and an example of the same shape"
            )
