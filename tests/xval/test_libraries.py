"""zsim beside the real compiler, torchao, bitsandbytes, Liger and others, as they ran on one GPU.

A real GPU records the jobs of `libraries/jobs.py`. Commit the recordings: every machine then compares zsim with them.
"""

import json
from importlib.util import find_spec
from statistics import median

import pytest

from recordings import LIBRARIES, recorded
from xval.libraries.jobs import HELD_OUT, STUDIED, packages_of, simulate
from zcore.cost.devices import device_like

GROUPS = {"studied": STUDIED, "held-out": HELD_OUT}
QUICK = ("llama-1b", "llama-1b-cut-loss", "llama-8b-float8-tensorwise", "llama-8b-liger", "llama-8b-qlora")
MOST_MEMORY_ERROR, MOST_TIME_ERROR = 0.02, 0.2
# The host takes longer than the device in this one, and zsim does not count the guards around each compiled call.
TIME_MISSES = {"short-compiled": 0.4}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.real_gpu("the stand-in runs no Triton kernel, and has no speed")
@pytest.mark.parametrize("group", GROUPS)
def test_each_job_whose_libraries_are_installed_is_recorded(group):
    from xval.libraries.record import record  # It imports transformers.

    assert record({name: job for name, job in GROUPS[group].items() if all(map(find_spec, packages_of(job)))}) == []


@pytest.fixture(scope="module")
def found():
    """Collects each job's errors, and prints their summary at the end."""
    errors = {}
    yield errors
    for label, jobs in GROUPS.items():
        if rows := [errors[name] for name in jobs if name in errors]:
            memory, time = ([abs(error) for error in column] for column in zip(*rows, strict=True))
            print(
                f"\n{label}, {len(rows)} jobs: memory {median(memory):.2%} in the median and {max(memory):.2%} at worst"
                f", step time {median(time):.1%} and {max(time):.1%}"
            )


def recordings():
    for each in recorded(LIBRARIES):
        is_quick = each.id.endswith(QUICK)
        yield pytest.param(*each.values, id=each.id, marks=[*each.marks, *[pytest.mark.slow] * (not is_quick)])


@pytest.mark.parametrize("path", list(recordings()))
def test_zsim_predicts_the_memory_and_time_that_a_gpu_measured(path, found, tmp_path):
    run = json.loads(path.read_text())
    assert run["version"] == 1
    prediction = simulate(run, tmp_path, device_like(run["device"], "cuda", run["memory_bytes"]).name)
    memory = prediction.footprint.peak_allocated_bytes / run["peak_allocated_bytes"] - 1
    time = 1e9 * prediction.step_seconds / run["step_ns"] - 1
    found[run["name"]] = memory, time
    print(
        f"\n{run['name']:40} memory {memory:+7.2%}, step time {time:+6.1%} of {run['step_ns'] / 1e6:6.1f} ms ", end=""
    )
    assert abs(memory) <= MOST_MEMORY_ERROR
    assert abs(time) <= TIME_MISSES.get(run["name"], MOST_TIME_ERROR)
