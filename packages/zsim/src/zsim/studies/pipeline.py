"""`--pp`: simulates each stage of a pipeline under its policy, and then the schedule that joins them.

A stage is simulated alone, with its micro-batches one after another and the activations of those in flight beside them.
That gives its peak, and the time that its policy adds to the passes: exposed collectives and the optimizer's step. The
schedule gives the time at which each stage's passes end, and the policy's time comes on top of that.
"""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from zcore.cost.links import collective_ns
from zcore.errors import InputError
from zcore.graph.flops import model_flops
from zcore.graph.stages import chunks_of, crossing_bytes, kept_bytes, stage_of, with_other_micro_batches
from zcore.plan.durations import Durations
from zcore.schedule import pipeline
from zcore.schedule.job import Job
from zcore.schedule.policies import make_plan, read_settings
from zcore.units import NS_PER_S
from zsim.studies.prediction import Pipeline, Prediction, StageSummary, predict

# torch.distributed.pipelining keeps FSDP2's weights and gradients unsharded until the last backward.
_FSDP2_IN_A_PIPELINE = {"reshard_after_forward": False, "reshard_after_backward": False, "no_sync": True}
MAX_MICRO_BATCHES = 4096


def fit_pipeline(job: Job, schedule: pipeline.Schedule, policy: str, given: Mapping[str, object]) -> Prediction:
    """The prediction for the fullest stage, with the step time of the whole pipeline."""
    started, graph, ranks = time.perf_counter(), job.graph, job.cluster.mesh.pp
    count = ranks * pipeline.chunks_per_rank(schedule)
    if len(graph.blocks) < count or job.accumulate > MAX_MICRO_BATCHES or job.profile is not None:
        raise InputError(
            f"this pipeline needs a model of at least {count} blocks, at most {MAX_MICRO_BATCHES:,} micro-batches "
            f"and no --profile. {graph.name} has {len(graph.blocks)} blocks"
        )
    durations = Durations(graph, job.cluster)

    def span_ns(span: range) -> int:
        return sum(ops.alone_ns for _, ops in durations.launches(span.start, span.stop)) if span else 0

    blocks = chunks_of(graph, range(len(graph.blocks)))
    firsts = pipeline.balanced_firsts([sum(map(span_ns, block)) for block in blocks], count)
    chunks = chunks_of(graph, firsts)
    pass_ns = [(span_ns(chunk.forward), span_ns(chunk.backward)) for chunk in chunks]
    pair = replace(job.cluster.along("pp"), ranks=2)
    pair = replace(pair, per_node=1) if job.cluster.along("pp").nodes > 1 else pair
    send_ns = [collective_ns(pair, "broadcast", crossing_bytes(graph, chunk)) for chunk in chunks]
    orders = [pipeline.passes_of(schedule, ranks, job.accumulate, rank) for rank in range(ranks)]
    ends_ns = pipeline.ends_ns(orders, pass_ns, send_ns)

    settings = (_FSDP2_IN_A_PIPELINE if policy == "fsdp2" else {}) | read_settings(policy, given)
    sizes = [stop - start for start, stop in zip(firsts, [*firsts[1:], len(graph.blocks)], strict=True)]
    predictions, summaries, step_ns = [], [], 0.0
    for rank, order in enumerate(orders):
        stage = stage_of(graph, chunks[rank::ranks], f"{graph.name}, stage {rank + 1} of {ranks}")
        kept = [kept_bytes(stage.graph, chunk) for chunk in stage.chunks]
        others_bytes = pipeline.most_kept_bytes(order, [each for each in kept for _ in range(ranks)]) - sum(kept)
        own = replace(job, graph=with_other_micro_batches(stage, others_bytes))
        predictions.append(alone := predict(own, make_plan(own, policy, **_for_stage(settings, own))))
        passes_ns = job.accumulate * sum(map(sum, pass_ns[rank::ranks]))
        step_ns = max(step_ns, ends_ns[rank] + max(alone.step_seconds * NS_PER_S - passes_ns, 0))
        peaks = alone.footprint
        summaries.append(
            StageSummary(
                sum(sizes[rank::ranks]), peaks.peak_allocated_bytes, peaks.peak_device_bytes, alone.step_seconds
            )
        )
    fullest = max(predictions, key=lambda each: (not each.fits, each.footprint.peak_device_bytes))
    whole = Pipeline(
        schedule, graph.name, graph.parameter_count, tuple(summaries), round(step_ns) / NS_PER_S, model_flops(graph)
    )
    return dataclasses.replace(fullest, pipeline=whole, plan_seconds=time.perf_counter() - started)


def _for_stage(settings: Mapping[str, Any], job: Job) -> dict[str, Any]:
    """A module that gets a group of its own is on only one of the stages."""
    called = {anchor.module for anchor in job.graph.anchors}
    return {
        key: tuple(filter(called.__contains__, value)) if key == "own_groups" else value
        for key, value in settings.items()
    }
