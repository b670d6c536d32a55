"""Proposes changes that might help a job, from its prediction. advice.py simulates them to find those that do."""

import math
from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from zcore.capture.sources import Config, Function
from zcore.schedule.policies import policy_named, read_settings, setting_defaults
from zcore.units import MIB, divisors
from zsim.studies.fit import as_policy
from zsim.studies.prediction import Prediction
from zsim.studies.setup import Setup, gpus_option, source_of
from zsim.studies.solve import MAX_GPUS
from zsim.studies.trial import Changes

_LOSS_OPS = ("log_softmax", "nll_loss")
# A tenth of DeepSpeed's defaults. Buckets of this size still use nearly all of a link's bandwidth.
_LEAN_SIZES = {
    "reduce_bucket_size": 50_000_000,
    "max_live_parameters": 100_000_000,
    "max_reuse_distance": 100_000_000,
    "sub_group_size": 100_000_000,
}
_CAVEATS = {"no_sync": "Gradients are reduced in every micro-batch: in accelerate, turn on sync_each_batch."}


class Price(IntEnum):
    """What a change costs besides time, in increasing order."""

    NOTHING = 0
    HARDWARE = 1
    RESULTS = 2


class CandidateFix(NamedTuple):
    changes: Changes
    """The changed fields of the set-up. Its `settings` hold only the settings that change."""
    caveat: str = ""
    price: Price = Price.NOTHING
    max_saving_bytes: int = 0
    """The most that it could take off the peak."""


def excess_bytes(prediction: Prediction) -> int:
    """Return how far the tensors alone go into the margin. If that is negative, fragmentation is the trouble."""
    job = prediction.job
    return prediction.footprint.peak_allocated_bytes + job.cluster.overhead_bytes - _room_bytes(prediction)


def _room_bytes(prediction: Prediction) -> int:
    return min(prediction.limit_bytes, prediction.safe_bytes)


def for_memory(setup: Setup, prediction: Prediction) -> Iterator[CandidateFix]:
    kinds = Counter(prediction.contents.by_kind)
    job, excess = prediction.job, excess_bytes(prediction)
    state_bytes = prediction.state_bytes
    if excess <= 0:
        yield from _expandable(setup, prediction)
    if prediction.is_tight_on_host and prediction.plan.sharded:
        factor = 2 ** math.ceil(math.log2(1.2 * prediction.plan.host_bytes / prediction.usual_host_bytes))
        if (count := factor * max(job.cluster.gpus, job.cluster.per_node)) <= MAX_GPUS:
            caveat = f"The global batch is {count // job.cluster.gpus} times as large."
            yield CandidateFix({"gpus": gpus_option(setup, count)}, caveat, Price.HARDWARE, max(excess, 0) + 1)
    if setup.policy != "planned":
        buffer_bytes = kinds["gathered"] + kinds["communication"] + kinds["gradients"] + kinds["temporaries"]
        yield _planned(setup, buffer_bytes + (0 if prediction.plan.sharded else state_bytes))
        yield from _leaner_system(setup, prediction, buffer_bytes)
    if prediction.plan.sharded and state_bytes > excess:
        # The GPU count grows by a power of two, with 5% to spare for fragmentation.
        factor = 2 ** math.ceil(math.log2(1.05 * state_bytes / (state_bytes - max(excess, 0))))
        if (count := factor * job.cluster.gpus) <= MAX_GPUS:
            caveat = f"The global batch is {factor} times as large."
            yield CandidateFix({"gpus": gpus_option(setup, count)}, caveat, Price.HARDWARE, state_bytes)
    if prediction.footprint.peak_device_bytes <= job.cluster.device.default_budget_bytes > job.budget_bytes:
        yield _whole_device(prediction)
    if isinstance(source_of(setup), Config | Function):
        yield from _smaller_step(setup, prediction)


def automatic(setup: Setup, prediction: Prediction) -> list[CandidateFix]:
    """Propose the planner's automatic checkpointing and offload: each alone if it could be enough, and last both.

    A job under another system gets only the last proposal, because the planner uses no more of either than it must.
    """
    kinds, excess = Counter(prediction.contents.by_kind), excess_bytes(prediction)
    recomputes = isinstance(source_of(setup), Config | Function) and setup.profile is None
    wanted = {"checkpointing": recomputes and bool(prediction.job.graph.blocks), "offload": True}
    both = {name: "auto" for name, is_possible in wanted.items() if is_possible and getattr(setup, name) != "auto"}
    if setup.policy != "planned":
        planned = _planned(setup)
        return [planned._replace(changes={**planned.changes, **both})]
    reaches = {"checkpointing": kinds["activations"], "offload": kinds["activations"] + prediction.state_bytes}
    alone = [CandidateFix({name: "auto"}) for name in both if reaches[name] > excess]
    return [*alone, *[CandidateFix(both)] * (len(both) > 1)]


def _smaller_buffers(setup: Setup, max_saving_bytes: int = 0) -> Iterator[CandidateFix]:
    own = _own_settings(setup)
    lean: dict[str, object] = {name: size for name, size in _LEAN_SIZES.items() if own.get(name, 0) > size}
    lean |= _unlike(own, block_groups=True, sharding_strategy="full_shard", optimizer_stays=False)
    lean |= {"reshard_after_forward": True} if own.get("reshard_after_forward") is False else {}
    lean |= _unlike(own, no_sync=False) if setup.accum > 1 and policy_named(setup.policy).sharded else {}
    if lean:
        caveat = " ".join(_CAVEATS[name] for name in lean if name in _CAVEATS)
        yield CandidateFix({"settings": lean}, caveat, max_saving_bytes=max_saving_bytes)


def _leaner_system(setup: Setup, prediction: Prediction, buffer_bytes: int) -> Iterator[CandidateFix]:
    """Propose the memory savings that another system offers through its own settings."""
    state_bytes, peaks = prediction.state_bytes, prediction.footprint
    yield from _smaller_buffers(setup, buffer_bytes + peaks.peak_reserved_bytes - peaks.peak_allocated_bytes)
    for stage in range(int(setup.policy[-1]) + 1, 4) if setup.policy.startswith("zero") else ():
        yield CandidateFix(as_policy(setup, f"zero{stage}"), max_saving_bytes=state_bytes + buffer_bytes)
    kinds = policy_named(setup.policy).offloads
    if setup.offload != "auto":
        for kind in kinds[kinds.index(setup.offload) + 1 :] if setup.offload in kinds else kinds:
            updating_bytes = buffer_bytes * (prediction.contents.phase == "optimizer")
            yield CandidateFix({"offload": kind}, max_saving_bytes=state_bytes + updating_bytes)


def _faster_system(setup: Setup) -> Iterator[CandidateFix]:
    own, defaults = _own_settings(setup), setting_defaults(setup.policy)
    if eager := _unlike(own, overlap_comm=True, backward_prefetch="backward_pre", block_groups=True):
        yield CandidateFix({"settings": eager})
    sizes = ("reduce_bucket_size", "prefetch_bucket_size", "max_live_parameters", "max_reuse_distance")
    if larger := {name: defaults[name] for name in sizes if name in own and own[name] < defaults[name]}:
        yield CandidateFix({"settings": eager | larger})
    if kept := _unlike(own, sharding_strategy="shard_grad_op", reshard_after_forward=False):
        yield CandidateFix({"settings": kept})
    if setup.offload != "none":
        yield CandidateFix({"offload": "none"})


def _own_settings(setup: Setup) -> dict[str, Any]:
    return setting_defaults(setup.policy) | read_settings(setup.policy, setup.settings)


def _unlike(own: dict[str, Any], **wanted: object) -> dict[str, object]:
    return {name: value for name, value in wanted.items() if own.get(name, value) != value}


def for_stalls(setup: Setup, prediction: Prediction) -> Iterator[CandidateFix]:
    cluster = prediction.job.cluster
    if prediction.footprint.retries:
        yield from _expandable(setup, prediction)
        yield from _smaller_buffers(setup)
    if setup.policy != "planned":
        yield _planned(setup)
        yield from _faster_system(setup)
    if prediction.job.budget_bytes < cluster.device.default_budget_bytes:
        yield _whole_device(prediction)
    if cluster.nodes > 1:
        yield CandidateFix({"network": f"{cluster.network_bytes_per_s * 16 / 1e9:g}Gbps"}, "", Price.HARDWARE)
    doubled = "The global batch is twice as large."
    yield CandidateFix({"accum": 2 * setup.accum}, doubled, Price.RESULTS)
    if isinstance(source_of(setup), Config):
        if setup.accum > 1:
            factor = divisors(setup.accum)[1]
            yield CandidateFix({"batch": setup.batch * factor, "accum": setup.accum // factor})
        else:
            yield CandidateFix({"batch": 2 * setup.batch}, doubled, Price.RESULTS)


def _smaller_step(setup: Setup, prediction: Prediction) -> Iterator[CandidateFix]:
    """Propose changes to the step itself. Each changes the graph, and so may cost a capture."""
    contents = prediction.contents
    kinds = Counter(contents.by_kind)
    updating = contents.phase == "optimizer"
    step_bytes = 0 if updating else kinds["activations"] + kinds["temporaries"]
    # The planner's `auto` covers selective, and the users of config files have a switch only for full.
    if setup.checkpointing == "none" and setup.policy != "planned" and not setup.origin:
        yield CandidateFix({"checkpointing": "selective"}, max_saving_bytes=kinds["activations"])
    if setup.checkpointing in ("none", "selective"):
        yield CandidateFix({"checkpointing": "full"}, max_saving_bytes=kinds["activations"])
    if setup.keep_outputs:
        caveat = "Keep only the loss from the model's output."
        yield CandidateFix({"keep_outputs": False}, caveat, max_saving_bytes=step_bytes)
    if setup.optimizer == "adamw" and updating:
        yield CandidateFix({"optimizer": "adamw-fused"}, max_saving_bytes=kinds["temporaries"])
    if setup.optimizer in ("adamw", "adamw-fused"):
        max_saving_bytes = kinds["optimizer"] * 3 // 4 + kinds["temporaries"] * updating
        caveat = "The optimizer's state is quantised."
        yield CandidateFix({"optimizer": "adamw-8bit"}, caveat, Price.RESULTS, max_saving_bytes)
    if setup.precision == "fp32":
        max_saving_bytes = step_bytes // 2 + kinds["gathered"]
        yield CandidateFix({"precision": "mixed"}, "Compute is in bf16.", Price.RESULTS, max_saving_bytes)
    if not isinstance(source_of(setup), Config):
        return
    loss_bytes = sum(tensor.size_bytes for tensor in contents.tensors if any(op in tensor.label for op in _LOSS_OPS))
    if setup.loss == "plain":
        yield CandidateFix({"loss": "chunked"}, max_saving_bytes=loss_bytes)
    if setup.origin and "kernels" in setup.origin.spellings and setup.kernels == "none":
        yield CandidateFix({"kernels": "liger"}, "It needs the liger-kernel package.", max_saving_bytes=step_bytes)
    if setup.attention == "eager":
        yield CandidateFix({"attention": "flash"}, max_saving_bytes=step_bytes)
    if setup.batch > 1:
        # Accumulating keeps the gradient's shards, as large as the parameters', alive through the next forward.
        wanted_bytes = excess_bytes(prediction) + kinds["parameters"] * (setup.accum == 1)
        reaches = {batch: step_bytes * (setup.batch - batch) // setup.batch for batch in divisors(setup.batch)[:-1]}
        batch = max((batch for batch, reach in reaches.items() if reach > wanted_bytes), default=1)
        changes = {"batch": batch, "accum": setup.accum * setup.batch // batch}
        yield CandidateFix(changes, "The global batch is the same.", max_saving_bytes=reaches[batch])


def _expandable(setup: Setup, prediction: Prediction) -> Iterator[CandidateFix]:
    if setup.allocator == "default" and prediction.job.cluster.device.kind == "cuda":
        peaks = prediction.footprint
        max_saving_bytes = peaks.peak_reserved_bytes - peaks.peak_allocated_bytes
        caveat = "Set PYTORCH_ALLOC_CONF=expandable_segments:True."
        yield CandidateFix({"allocator": "expandable"}, caveat, max_saving_bytes=max_saving_bytes)


def _planned(setup: Setup, max_saving_bytes: int = 0) -> CandidateFix:
    price = Price.HARDWARE if policy_named(setup.policy).single else Price.NOTHING
    return CandidateFix(as_policy(setup, "planned"), "Train with zrt.shard.", price, max_saving_bytes)


def _whole_device(prediction: Prediction) -> CandidateFix:
    job = prediction.job
    most_bytes = job.cluster.device.default_budget_bytes
    budget, max_saving_bytes = f"{most_bytes // MIB}MiB", most_bytes - job.budget_bytes
    return CandidateFix({"budget": budget}, "Nothing else can use the device.", Price.HARDWARE, max_saving_bytes)
