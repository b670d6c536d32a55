"""What every kind of report says in the same words."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

from zcore.cost.cluster import Cluster
from zcore.cost.mesh import FLAT
from zcore.schedule.job import Job
from zcore.units import NS_PER_S, format_bytes, format_ns
from zsim.engine.streams import Slice
from zsim.studies.bands import format_band
from zsim.studies.comparison import ON_GPUS, Lead, at_best
from zsim.studies.prediction import Prediction, spelt_settings
from zsim.studies.solve import Solution
from zsim.studies.trial import Trial, fastest

_FIRST_STREAMS = ("compute", "stall", "link")
_ANSWERS = {"batch": "Largest batch", "seq": "Longest sequence", "gpus": "Fewest GPUs", "speed": "Fastest"}
_ANSWERS |= {"layout": "Fastest layout", "cost": "Cheapest"}
FLUSH_MARK = "A step marked * includes flushing the allocator's cache, for want of room."
VERDICTS = {"fits": "Fits", "tight": "Tight", "no": "Does not fit"}
SHORT_VERDICTS = {"fits": "yes", "tight": "tight", "no": "no"}


def describe_model(job: Job) -> str:
    count = job.graph.parameter_count
    size = f"{count / 1e9:.2f}B" if count >= 10**9 else f"{count / 1e6:.1f}M" if count >= 10**6 else f"{count:,}"
    return f"{job.graph.name} ({size} parameters)"


def describe_batch(job: Job) -> str:
    graph = job.graph
    batch = f"{graph.batch} x {graph.seq:,} tokens" if graph.seq > 1 else f"batch {graph.batch}"
    return f"{batch}, {job.accumulate} micro-batches" if job.accumulate > 1 else batch


def describe_job(job: Job) -> str:
    mesh = f" ({describe_mesh(job.cluster)})" if job.cluster.mesh != FLAT else ""
    return f"{describe_model(job)} on {job.cluster.label}{mesh}, {describe_batch(job)}"


def describe_mesh(cluster: Cluster) -> str:
    return " x ".join(f"{axis} {degree}" for axis, degree in cluster.degrees().items() if degree > 1) or "shard 1"


def describe_margin(prediction: Prediction) -> str:
    needed_bytes, budget_bytes = prediction.footprint.peak_device_bytes, prediction.limit_bytes
    if needed_bytes <= budget_bytes and not prediction.fits_host:
        host = f"{format_bytes(prediction.plan.host_bytes)} of {format_bytes(prediction.job.host_budget_bytes or 0)}"
        return f"needs {host} on the host for each device"
    if spare := describe_cache(prediction):
        return f"takes {format_bytes(needed_bytes)} of {format_bytes(budget_bytes)} on each device{spare}"
    verb, side = ("takes", "to spare") if prediction.fits else ("needs", "too much")
    return (
        f"{verb} {format_bytes(needed_bytes)} of {format_bytes(budget_bytes)} on each device, "
        f"{format_bytes(abs(budget_bytes - needed_bytes))} {side}"
    )


def describe_cache(prediction: Prediction) -> str:
    """A job may leave little to spare and yet have a margin, because the allocator gives back its cache when asked."""
    is_full = prediction.footprint.peak_device_bytes > prediction.safe_bytes
    if not is_full or not prediction.fits or prediction.is_tight_on_device:
        return ""
    return f" with the allocator's cache, and also runs within {format_bytes(prediction.safe_bytes)}"


def describe_tightness(prediction: Prediction) -> str:
    """Say why a job that fits is tight, or nothing if it is not."""
    if prediction.verdict != "tight":
        return ""
    if prediction.is_tight_on_device:
        share = prediction.memory_error_band
        error = f"real runs have taken up to {share:.0%} more" if share else "no such job has been measured"
        return f"It may run out of memory, since {error}. It is safe within {format_bytes(prediction.safe_bytes)}."
    gpus = min(prediction.job.cluster.gpus, prediction.job.cluster.per_node)
    needed, usual = (format_bytes(gpus * each) for each in (prediction.plan.host_bytes, prediction.usual_host_bytes))
    if prediction.knows_host:
        return f"The host may run out: offload alone takes {needed} of a node's {usual}."
    return f"The host may run out: offload takes {needed} of a node, and many have only {usual}. Give --host-budget."


def describe_run(prediction: Prediction) -> str:
    """The whole job's speed and, as far as they are known, the run's length and cost."""
    text = f"{prediction.tokens_per_second:,.0f} tokens/s in all, at an MFU of {prediction.mfu:.0%}"
    if prediction.days is not None:
        text += f"; {prediction.tokens:,} tokens take {format_days(prediction.days)}"
    return text + ("" if prediction.cost is None else f" and cost {format_cost(prediction.cost)}")


def format_days(days: float) -> str:
    return (
        f"{days:,.1f} days"
        if days >= 2
        else f"{24 * days:.1f} hours"
        if days >= 1 / 24
        else f"{1440 * days:.1f} minutes"
    )


def format_cost(cost: float) -> str:
    return f"{cost:,.0f}" if cost >= 100 else f"{cost:.2f}"


def policy_name(prediction: Prediction) -> str:
    return prediction.plan.policy + ", tuned" * bool(prediction.tuned_settings)


def describe_lead(lead: Lead | None) -> tuple[str, str]:
    """Return the answer of a comparison: its heading, and the sentence that follows."""
    if lead is None:
        return "No policy fits", ""
    if lead.rival is None:
        return "Fastest that fits", f"{policy_name(lead.winner)}, and no other does"
    winner, rival = (each.plan.policy + " (tuned)" * bool(each.tuned_settings) for each in (lead.winner, lead.rival))
    if not lead.is_tie:
        return "Fastest that fits", f"{winner}, {lead.share:.1%} ahead of {rival}"
    band = (
        "and there is no error band for such jobs"
        if lead.band is None
        else f"within the error ({format_band(lead.band)})"
    )
    return "A tie", f"{winner} is {lead.share:.1%} ahead of {rival}, {band}"


def describe_causes(lead: Lead | None) -> str:
    if lead is None or lead.rival is None:
        return ""
    causes = sorted(lead.seconds_by_cause().items(), key=lambda item: -item[1])
    parts = [
        f"{format_seconds(abs(s))} {'more' if s > 0 else 'less'} on {cause}" for cause, s in causes if abs(s) > 1e-6
    ]
    return f"In a step, {lead.rival.plan.policy} spends {', '.join(parts) or 'as long on everything'}."


def comparison_notes(predictions: Sequence[Prediction]) -> list[str]:
    """The notes that all the policies share come first, and each of the others names its policies."""
    policies_of: defaultdict[str, list[str]] = defaultdict(list)
    for prediction in predictions:
        tuned = [f"Tuned: {' '.join(spelt_settings(best))}"] if (best := at_best(prediction).tuned_settings) else []
        for note in dict.fromkeys((*tuned, *prediction.notes)):
            policies_of[note].append(prediction.plan.policy)
    shared = [note for note, policies in policies_of.items() if len(policies) >= len(predictions)]
    own = [f"{', '.join(policies)}: {note}" for note, policies in policies_of.items() if note not in shared]
    return [ON_GPUS, *shared, *own]


def describe_sweep(trials: Sequence[Trial]) -> tuple[str, str]:
    if (best := fastest(trials)) is None:
        return f"None of {len(trials)} fits", ""
    count = sum(trial.prediction.fits for trial in trials)
    return f"{count} of {len(trials)} fit", f"the fastest per device is {best.options}" if best.options else ""


def describe_solution(solution: Solution) -> tuple[str, str]:
    chosen = solution.chosen
    if not chosen.prediction.fits:
        return "Nothing fits", f"the nearest is {chosen.options}"
    return _ANSWERS[solution.goal], chosen.options + " (tight)" * (chosen.prediction.verdict == "tight")


def describe_step(prediction: Prediction) -> str:
    """Format the step time for a table, with a mark if it includes flushes of the allocator's cache."""
    return "*" * bool(prediction.footprint.retries) + format_seconds(prediction.step_seconds)


def explain_marks(trials: Iterable[Trial]) -> list[str]:
    marked = any(trial.prediction.footprint.retries for trial in trials)
    return [FLUSH_MARK] * marked


def trial_name(trial: Trial) -> str:
    shown = dataclasses.replace(trial, changes={k: v for k, v in trial.changes.items() if k not in ("tokens", "price")})
    return trial.setup.policy if set(shown.values) <= {"policy"} else shown.options


def format_seconds(seconds: float) -> str:
    return format_ns(seconds * NS_PER_S)


def stream_names(slices: Iterable[Slice]) -> list[str]:
    """Return the streams that did anything, in the order in which they are drawn."""
    used = {each.stream for each in slices}
    return [stream for stream in _FIRST_STREAMS if stream in used] + sorted(used.difference(_FIRST_STREAMS))


def plus_or_minus(share: float | None) -> str:
    return "" if share is None else f" {format_band(share)}"
