"""A compiled step's simulated peak, beside a dry run of a script that calls `torch.compile` itself."""

import json
import subprocess
from pathlib import Path

import pytest

from dry_running import command_line, environment, report_of
from xval.libraries.jobs import JOBS, simulate

pytestmark = pytest.mark.stand_in
COMPILED = [name for name, job in JOBS.items() if job["options"].get("compile") and "float8" not in job["options"]]
QUICK = "llama-1b-compiled"


@pytest.mark.parametrize("name", [pytest.param(each, marks=[pytest.mark.slow] * (each != QUICK)) for each in COMPILED])
def test_the_allocated_peak_is_within_2_percent_of_the_real_compilers(name, tmp_path):
    job, script = JOBS[name], Path(__file__).with_name("libraries") / "train.py"
    line = command_line(script, json.dumps(job), options=("--json", "--gpus", "1xH100", "--steps", "3"))
    run = subprocess.run(line, capture_output=True, text=True, timeout=280, env=environment(tmp_path))
    simulated = simulate(job, tmp_path)
    real_bytes, simulated_bytes = report_of(run)["peak_allocated_bytes"], simulated.footprint.peak_allocated_bytes
    print(f"{name}: {simulated_bytes / real_bytes - 1:+.2%}")
    assert simulated_bytes == pytest.approx(real_bytes, rel=0.02)
