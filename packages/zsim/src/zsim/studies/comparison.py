"""`zsim compare`: every policy at its defaults and at its best, and by how much the fastest one leads."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from zcore.schedule.policies import POLICIES, policy_named
from zcore.units import NS_PER_S
from zsim.studies.fit import as_policy
from zsim.studies.prediction import Prediction
from zsim.studies.setup import Progress, Setup, read_setup
from zsim.studies.tuning import can_gain_by_tuning
from zsim.studies.workers import Workers

ON_GPUS = (
    "Every figure is simulated. The models of FSDP, of ZeRO's stages 1 to 3, of DeepCompile and of one GPU are checked "
    "against runs that others measured on GPUs. Those of ddp and zero0 are not, and zrt (planned) has run on "
    "one GPU only."
)


def compare(setup: Setup, progress: Progress | None = None, workers: int | None = 1) -> list[Prediction]:
    """Simulate every policy. The set-up's settings apply only to its own policy.

    A prediction's `tuned` is the same system at the best of its own settings, or None if it has none that could help.
    """
    read_setup(replace(setup, **as_policy(setup, setup.policy)))
    with Workers(workers, progress) as processes:
        trials = processes.run(setup, [as_policy(setup, policy) for policy in POLICIES], "Comparing policies")
        tunable = [trial for trial in trials if not setup.tuned and can_gain_by_tuning(trial.prediction)]
        best = processes.run(setup, [{**trial.changes, "tuned": True} for trial in tunable], "Tuning the other systems")
    tuned = {trial.setup.policy: trial.prediction for trial in best}
    return [dataclasses.replace(trial.prediction, tuned=tuned.get(trial.setup.policy)) for trial in trials]


class Lead(NamedTuple):
    """The fastest policy that fits, and the best of the others. Each is at the best of its settings."""

    winner: Prediction
    rival: Prediction | None

    @property
    def share(self) -> float:
        assert self.rival is not None
        return self.winner.tokens_per_second_per_gpu / self.rival.tokens_per_second_per_gpu - 1

    @property
    def band(self) -> float | None:
        bands = [each.step_error_band for each in (self.winner, self.rival) if each is not None]
        return None if None in bands else max(band for band in bands if band is not None)

    @property
    def is_tie(self) -> bool:
        """A lead that is within the error band, or for which there is no band, might not be there on real GPUs."""
        return self.rival is not None and (self.band is None or self.share <= self.band)

    def seconds_by_cause(self) -> dict[str, float]:
        """How much longer the rival takes for as many tokens as the winner has in a step."""
        assert self.rival is not None
        own, others = _step_parts(self.winner), _step_parts(self.rival)
        scale = (1 + self.share) * self.winner.step_seconds / self.rival.step_seconds
        return {cause: others[cause] * scale - seconds for cause, seconds in own.items()}

    def to_json(self) -> dict[str, Any] | None:
        if self.rival is None:
            return None
        figures = {"share": self.share, "tie": self.is_tie, "seconds": self.seconds_by_cause()}
        return {"over": self.rival.plan.policy, **figures}


def at_best(prediction: Prediction) -> Prediction:
    return prediction.tuned if prediction.tuned and prediction.tuned.tuned_settings else prediction


def ranking_rows(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Each policy in its rank: at its best, if that is another, and then at its defaults."""
    return [row for each in ranked(predictions) for row in ([each] if at_best(each) is each else [at_best(each), each])]


def ranked(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Return the fastest first. One GPU alone has no transfers to pay for, and comes after whatever uses them all."""
    most = max(each.job.cluster.gpus for each in predictions)

    def place(prediction: Prediction) -> tuple[bool, bool, float]:
        best = at_best(prediction)
        is_alone = policy_named(best.plan.policy).single and most > 1
        return (
            not best.fits,
            is_alone,
            -best.tokens_per_second_per_gpu if best.fits else best.footprint.peak_device_bytes,
        )

    return sorted(predictions, key=place)


def lead_of(predictions: Sequence[Prediction]) -> Lead | None:
    if not (fitting := [best for best in map(at_best, ranked(predictions)) if best.fits]):
        return None
    rivals = (each for each in fitting[1:] if each.job.cluster.gpus == fitting[0].job.cluster.gpus)
    return Lead(fitting[0], next(rivals, None))


def comparison_json(predictions: Sequence[Prediction]) -> list[dict[str, Any]]:
    lead = lead_of(predictions)
    return [
        each.to_json()
        | {"tuned": each.tuned and each.tuned.to_json()}
        | {"lead": lead.to_json() if lead and lead.winner is at_best(each) else None}
        for each in predictions
    ]


def _step_parts(prediction: Prediction) -> dict[str, float]:
    waiting = prediction.timing.exposed_ns / NS_PER_S
    flushing = prediction.footprint.retries * prediction.job.cluster.device.retry_ns / NS_PER_S
    rest = prediction.step_seconds - waiting - flushing
    return {"waiting for transfers": waiting, "flushing the allocator": flushing, "kernels and copies": rest}
