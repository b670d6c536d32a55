"""How long planning takes, beside DeepCompile's own scheduler, and how good its plans are where an answer is known."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

from exact import small_job, solve
from graphs import least_bytes
from zcore.capture.presets import PRESETS
from zcore.plan.instructions import Gather, Reshard
from zcore.schedule.lower_bound import lower_bound_ns
from zcore.schedule.policies import make_plan
from zsim.engine.step import time_step
from zsim.studies.setup import Setup, job_for

PEER = Path(__file__).parents[3] / "shared" / "peers" / "deepcompile_scheduler.py"


def llama(folder, layers, **changes):
    """Llama-3.1-8B at another depth, which is the shape of the peer's graph."""
    path = folder / f"llama-{layers}.json"
    path.write_text(json.dumps(PRESETS["llama-3.1-8b"].config() | {"num_hidden_layers": layers} | changes))
    return str(path)


def planning_seconds(job):
    """Planning and verifying, at best of three."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        make_plan(job)
        times.append(time.perf_counter() - start)
    return min(times)


@pytest.mark.timeout(1200)
def test_planning_55_layers_is_50_times_faster_than_deepcompiles_scheduler(tmp_path):
    if not PEER.exists() or "DEEPSPEED_SITE" not in os.environ:
        pytest.skip("needs ../shared/peers, and DeepSpeed in DEEPSPEED_SITE, where `nox -s bench` installs it")
    environment = os.environ | {"PYTHONPATH": os.environ["DEEPSPEED_SITE"]}
    printed = subprocess.check_output([sys.executable, PEER, "--layers", "55"], env=environment, text=True)
    rows = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    theirs = sum(seconds for row in rows for key, seconds in row.items() if key.endswith("_wall_s"))
    job = job_for(Setup(llama(tmp_path, 55)))
    assert len(job.graph.parameters) == rows[0]["params"] == 498
    ours = planning_seconds(job)
    print(f"\n55 layers: DeepCompile {theirs:.1f} s, planned {ours:.2f} s, {theirs / ours:.0f} times faster")
    assert theirs >= 50 * ours


def test_405b_plans_in_5_seconds():
    seconds = planning_seconds(job_for(Setup("llama-3.1-405b", "256xH100", checkpointing="full")))
    print(f"\n405B on 256 H100s: {seconds:.2f} s")
    assert seconds <= 5


def test_ten_times_the_layers_cost_at_most_15_times_the_time(tmp_path):
    """Each has the same memory for a layer."""
    jobs = [job_for(Setup(llama(tmp_path, layers), budget=f"{20 + 1.2 * layers}GiB")) for layers in (20, 200)]
    few, many = map(planning_seconds, jobs)
    print(f"\n20 layers: {few:.2f} s; 200 layers: {many:.2f} s, {many / few:.1f} times as long")
    assert many <= 15 * few


def test_tied_embeddings_do_not_keep_the_rest_of_the_model_gathered(tmp_path):
    """DeepCompile gathers all 5.85 GB of this model at once. In source order it needs 1.17 GB."""
    job = job_for(Setup(llama(tmp_path, 11, tie_word_embeddings=True)))
    sizes = [parameter.gathered_bytes(job.cluster.ranks) for parameter in job.graph.parameters]
    unsharded_bytes = peak_bytes = 0
    for step in make_plan(job.with_budget(least_bytes(job))).instructions():
        if isinstance(step, Gather | Reshard):
            unsharded_bytes += (1 if isinstance(step, Gather) else -1) * sum(sizes[index] for index in step.parameters)
            peak_bytes = max(peak_bytes, unsharded_bytes)
    print(f"\nTied, at the least budget: {peak_bytes / 1e9:.2f} GB gathered at once, of {sum(sizes) / 1e9:.2f} GB")
    assert peak_bytes <= 1.1 * 1.17e9


@pytest.mark.timeout(1800)
def test_the_planner_stays_as_near_the_exact_solver_as_measured():
    """The limits are the measured figures, rounded up. A job on which the planner beats the solver counts as 0."""
    layers, count, excesses = 2, 50, []
    for seed in range(count):
        job = small_job(seed, layers)
        planned_ns = time_step(make_plan(job), job.graph, job.cluster).step_ns
        _, best_ns = solve(job, within_ns=planned_ns)
        excesses.append(planned_ns / best_ns - 1)
        assert lower_bound_ns(job) <= best_ns
    median, mean, worst = statistics.median(excesses), statistics.mean(excesses), max(excesses)
    far = sum(excess > 0.02 for excess in excesses)
    print(f"\nSlower than the exact solver on {count} graphs of {layers} layers by {median:.2%} in the median,")
    print(f"{mean:.2%} in the mean and {worst:.2%} at worst. {far} are more than 2% slower.")
    assert median <= 0.001
    assert mean <= 0.012
    assert worst <= 0.10
    assert far <= 9
