"""A Prediction: what a plan would do on a cluster."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from zcore.graph.flops import model_flops
from zcore.graph.ir import DTYPE_BYTES
from zcore.plan.contents import Contents, peak_contents, phase_peaks
from zcore.plan.footprint import Footprint, footprint, runs_within
from zcore.plan.instructions import Reduce
from zcore.plan.plan import Plan
from zcore.schedule.job import Job
from zcore.schedule.lower_bound import lower_bound_ns
from zcore.units import NS_PER_S, format_bytes, format_ns
from zsim.engine.step import Timing, time_step
from zsim.studies.bands import UNMEASURED_MEMORY_SHARE, Band, memory_band, step_band, system_kind

LARGEST_TENSORS = 5
# Rented nodes commonly have about twice their GPUs' memory, and seldom more than 1 TB for eight.
_USUAL_HOST_BYTES = 128 * 10**9
# Python, the data loader's workers and checkpoints take host memory too, and none of that is simulated.
_HOST_MARGIN = 0.1
_SECONDS_PER_HOUR, _HOURS_PER_DAY = 3600, 24

Verdict = Literal["fits", "tight", "no"]


class StageSummary(NamedTuple):
    blocks: int
    peak_allocated_bytes: int
    peak_device_bytes: int
    busy_seconds: float
    """The stage's step if it never waited for another stage."""


class Pipeline(NamedTuple):
    schedule: str
    model: str
    parameters: int
    stages: tuple[StageSummary, ...]
    step_seconds: float
    flops: int = 0
    """The model's FLOPs in one micro-batch, over all the stages."""

    @property
    def bubble(self) -> float:
        """The share of the step in which even the busiest stage waits for the others."""
        return max(1 - max(stage.busy_seconds for stage in self.stages) / self.step_seconds, 0)

    def __str__(self) -> str:
        blocks = ", ".join(str(stage.blocks) for stage in self.stages)
        peaks = ", ".join(format_bytes(stage.peak_device_bytes) for stage in self.stages)
        return (
            f"The {self.schedule} pipeline's stages have {blocks} blocks, and take {peaks}. The busiest is idle for "
            f"{self.bubble:.0%} of the step. The peak and the timeline are the fullest stage's, and nothing is tuned."
        )


@dataclass(frozen=True)
class Prediction:
    """Every figure is simulated. If the job does not fit, the peaks are what it would need."""

    job: Job
    plan: Plan
    footprint: Footprint
    timing: Timing
    plan_seconds: float = 0.0
    config_notes: tuple[str, ...] = ()
    tuned_settings: Mapping[str, Any] | None = None
    """The settings that `--tuned` has changed. It is None if there was no search."""
    pipeline: Pipeline | None = None
    """With a pipeline, the job and the plan are those of its fullest stage."""
    tokens: int | None = None
    price: float | None = None
    """The length of the whole run, and the price of one GPU for an hour."""
    knows_host: bool = True
    """The host's budget was given, and is not the default."""
    tuned: "Prediction | None" = None
    """In a comparison, the same system at the best of its own settings."""

    def __repr__(self) -> str:
        verdict = {"fits": "fits", "tight": "is tight", "no": "does not fit"}[self.verdict]
        return (
            f"<Prediction: {self.job.graph.name} on {self.job.cluster.label} under {self.plan.policy} {verdict}, "
            f"{format_bytes(self.footprint.peak_device_bytes)}, {format_ns(self.step_seconds * NS_PER_S)} a step>"
        )

    @property
    def fits(self) -> bool:
        """True for the verdicts "fits" and "tight"."""
        return self.footprint.peak_device_bytes <= self.limit_bytes and self.fits_host

    @property
    def limit_bytes(self) -> int:
        """The budget, unless a GPU has less. The memory of `cpu` is only nominal."""
        device = self.job.cluster.device
        return min(self.job.budget_bytes, device.memory_bytes) if device.kind == "cuda" else self.job.budget_bytes

    @property
    def verdict(self) -> Verdict:
        """A job is tight if it fits, but would not if it took more memory by as much as measured runs have."""
        return "no" if not self.fits else "tight" if self.is_tight_on_device or self.is_tight_on_host else "fits"

    @property
    def safe_bytes(self) -> int:
        """The most that the job can need and not be tight.

        The planner fills any budget that it is given, so it is judged by what its plan leaves of the device.
        """
        device, share = self.job.cluster.device, self.memory_error_band or UNMEASURED_MEMORY_SHARE
        if device.kind == "cpu":  # Its count is exact, so it needs no margin.
            return self.limit_bytes
        has_device = self.plan.policy == "planned" or self.job.budget_bytes >= device.default_budget_bytes
        return int((device.memory_bytes if has_device else self.job.budget_bytes) / (1 + share))

    @cached_property
    def is_tight_on_device(self) -> bool:
        """Another system's cache may fill the device and yet be flushed, so this asks whether less would do."""
        job = self.job
        if not self.safe_bytes < self.footprint.peak_device_bytes <= self.limit_bytes:
            return False
        return self.plan.policy == "planned" or not runs_within(self.plan, job.graph, job.cluster, self.safe_bytes)

    @property
    def usual_host_bytes(self) -> int:
        """The host memory for each GPU that can be counted on."""
        if self.knows_host and self.job.host_budget_bytes is not None:
            return self.job.host_budget_bytes
        return min(2 * self.job.cluster.device.memory_bytes, _USUAL_HOST_BYTES)

    @property
    def is_tight_on_host(self) -> bool:
        return self.plan.host_bytes * (1 + _HOST_MARGIN) > self.usual_host_bytes

    @cached_property
    def memory_band(self) -> Band:
        return memory_band(self.job.cluster, self.plan.expandable, system_kind(self.job, self.plan))

    @cached_property
    def step_band(self) -> Band:
        return step_band(self.job.cluster, self.plan.host_bytes > 0, system_kind(self.job, self.plan))

    @property
    def memory_error_band(self) -> float | None:
        """The likely error of the device's peak, as a share of it. It is None if no such job has been measured."""
        return self.memory_band.share

    @property
    def fits_host(self) -> bool:
        return self.job.host_budget_bytes is None or self.plan.host_bytes <= self.job.host_budget_bytes

    @property
    def step_seconds(self) -> float:
        if self.pipeline:
            return self.pipeline.step_seconds
        return (round(self.timing.step_ns) + self.footprint.retries * self.job.cluster.device.retry_ns) / NS_PER_S

    @property
    def step_error_band(self) -> float | None:
        """The likely error of `step_seconds` against a measured step, as a share of it, or None."""
        return self.step_band.share

    @property
    def tokens_per_second_per_gpu(self) -> float:
        graph, cluster = self.job.graph, self.job.cluster
        tokens = graph.batch * graph.seq * self.job.accumulate * cluster.data_ranks / cluster.gpus
        return tokens / max(self.step_seconds, 1 / NS_PER_S)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens_per_second_per_gpu * self.job.cluster.gpus

    @cached_property
    def mfu(self) -> float:
        """The model's FLOPs, as a share of the dense bf16 rate in the GPUs' specification."""
        cluster = self.job.cluster
        flops = self.pipeline.flops / cluster.mesh.pp if self.pipeline else model_flops(self.job.graph)
        rate = cluster.device.peak_flops or cluster.device.half_flops
        return flops * self.job.accumulate / max(self.step_seconds, 1 / NS_PER_S) / rate

    @property
    def days(self) -> float | None:
        """Of steady steps, without start-up, evaluation, checkpoints or failures."""
        if self.tokens is None:
            return None
        return self.tokens / self.tokens_per_second / _SECONDS_PER_HOUR / _HOURS_PER_DAY

    @property
    def cost(self) -> float | None:
        if self.days is None or self.price is None:
            return None
        return self.days * _HOURS_PER_DAY * self.job.cluster.gpus * self.price

    @cached_property
    def lower_bound_seconds(self) -> float:
        """No schedule is faster than this, given the larger of the budget and the plan's peak, plus what the plan
        offloads.
        """
        needed_bytes = max(self.job.budget_bytes, self.footprint.peak_device_bytes) + self.plan.host_bytes
        job = self.job.as_run(self.plan).with_budget(needed_bytes)
        return lower_bound_ns(_as_reduced(job, self.plan), self.plan.sharded) / NS_PER_S

    @cached_property
    def contents(self) -> Contents:
        return peak_contents(self.plan, self.job.graph, self.job.cluster, self.footprint)

    @cached_property
    def phase_bytes(self) -> dict[str, int]:
        """What is `resident` between steps, and the peaks of `forward`, `backward` and `optimizer`."""
        return phase_peaks(self.plan, self.job.graph, self.job.cluster)

    @property
    def state_bytes(self) -> int:
        """The parameters, gradients and optimizer state at the peak, which is all that more devices can shrink."""
        return sum(self.contents.by_kind.get(kind, 0) for kind in ("parameters", "gradients", "optimizer"))

    @property
    def notes(self) -> list[str]:
        found = [*self.config_notes, *self.job.graph.notes, *self.plan.notes, *self.timing.notes, *self._memory_notes()]
        found += [str(self.pipeline)] if self.pipeline else []
        if self.tuned_settings is not None:
            chosen = " ".join(spelt_settings(self.tuned_settings))
            found.insert(0, f"Tuned: {chosen}" if chosen else "Tuned: no other setting does better.")
        return list(dict.fromkeys(found))

    @property
    def evidence(self) -> str:
        """Where the two error bands come from."""
        sentence = f"Memory: {self.memory_band}. Time: {self.step_band}."
        if self.plan.policy == "planned" and self.job.cluster.device.kind == "cuda":
            return f"{sentence} Those ran other systems: zrt itself has been measured on one GPU only."
        return sentence

    def _memory_notes(self) -> list[str]:
        job, peaks, notes = self.job, self.footprint, []
        spare_bytes = job.budget_bytes - job.cluster.overhead_bytes - peaks.peak_allocated_bytes
        if peaks.peak_device_bytes > job.budget_bytes and spare_bytes >= 0:
            notes.append(
                f"Fragmentation is the trouble: the tensors fit with {format_bytes(spare_bytes)} to spare, but the "
                f"allocator cannot find room for them in one piece."
            )
        elif peaks.retries:
            notes.append(
                f"Fragmentation makes the allocator flush its cache {peaks.retries} time(s) a step, which the step "
                "time includes."
            )
        if host_bytes := self.plan.host_bytes:
            node = format_bytes(host_bytes * min(job.cluster.gpus, job.cluster.per_node))
            over = "" if self.fits_host else f", over the {format_bytes(job.host_budget_bytes or 0)} of --host-budget"
            each = format_bytes(host_bytes)
            notes.append(f"Offload takes {node} of a node's host memory: {each} for each GPU{over}.")
        if job.budget_bytes > job.cluster.device.memory_bytes:
            device = job.cluster.device
            notes.append(f"The budget is more than the {format_bytes(device.memory_bytes)} that one {device.name} has.")
        return notes

    def to_json(self) -> dict[str, Any]:
        job, peaks, contents = self.job, self.footprint, self.contents
        return {
            "model": self.pipeline.model if self.pipeline else job.graph.name,
            "policy": self.plan.policy,
            "gpus": job.cluster.gpus,
            "mesh": job.cluster.degrees(),
            "device": job.cluster.device.name,
            "batch": job.graph.batch,
            "seq": job.graph.seq,
            "accum": job.accumulate,
            "parameters": self.pipeline.parameters if self.pipeline else job.graph.parameter_count,
            **({"stages": [stage._asdict() for stage in self.pipeline.stages]} if self.pipeline else {}),
            "fits": self.fits,
            "verdict": self.verdict,
            "budget_bytes": job.budget_bytes,
            "peak_allocated_bytes": peaks.peak_allocated_bytes,
            "peak_reserved_bytes": peaks.peak_reserved_bytes,
            "peak_device_bytes": peaks.peak_device_bytes,
            "memory_error_band": self.memory_error_band,
            "peak_host_bytes": self.plan.host_bytes,
            "peak_breakdown": contents.by_kind,
            "peak_phase": contents.phase,
            "phase_bytes": self.phase_bytes,
            "peak_tensors": [tensor._asdict() for tensor in contents.tensors[:LARGEST_TENSORS]],
            "allocator_retries": peaks.retries,
            "step_seconds": self.step_seconds,
            "step_error_band": self.step_error_band,
            "tokens_per_second_per_gpu": self.tokens_per_second_per_gpu,
            "tokens_per_second": self.tokens_per_second,
            "mfu": self.mfu,
            "days": self.days,
            "cost": self.cost,
            "evidence": self.evidence,
            "exposed_comm_seconds": round(self.timing.exposed_ns) / NS_PER_S,
            "lower_bound_seconds": self.lower_bound_seconds,
            "plan_seconds": self.plan_seconds,
            "notes": self.notes,
        } | ({} if self.tuned_settings is None else {"tuned_settings": dict(self.tuned_settings)})


def spelt_settings(settings: Mapping[str, Any]) -> list[str]:
    """A policy's settings as they are typed after `zsim fit`."""
    texts = {key: ",".join(value) if isinstance(value, tuple) else value for key, value in settings.items()}
    return [f"--set {key}={text}" for key, text in texts.items()]


def _as_reduced(job: Job, plan: Plan) -> Job:
    """Narrow the shard dtypes to the dtype in which the plan reduces, because the lower bound assumes that they are
    equal.
    """
    comm_dtype = next((each.dtype for each in plan.instructions() if isinstance(each, Reduce)), None)
    if comm_dtype is None:
        return job
    narrowed = tuple(
        replace(p, shard_dtype=min(p.shard_dtype, comm_dtype, key=DTYPE_BYTES.__getitem__))
        for p in job.graph.parameters
    )
    return replace(job, graph=replace(job.graph, parameters=narrowed))


def predict(job: Job, plan: Plan, plan_seconds: float = 0.0) -> Prediction:
    """Simulate a plan that has passed the verifier."""
    peaks = footprint(plan, job.graph, job.cluster)
    return Prediction(job, plan, peaks, time_step(plan, job.graph, job.cluster, job.profile), plan_seconds)
