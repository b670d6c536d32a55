import itertools
import statistics

import pytest

from exact import small_job, solve
from graphs import least_bytes, random_graph, random_job
from zcore.cost.cluster import parse_cluster
from zcore.errors import BudgetError, InputError
from zcore.graph.ir import DTYPE_BYTES
from zcore.plan.footprint import footprint
from zcore.plan.instructions import CopyIn, Gather, Reduce
from zcore.plan.plan import Plan
from zcore.plan.sizes import bucket_columns, staging_ranges
from zcore.plan.verifier import verify_order
from zcore.schedule.job import Job
from zcore.schedule.lower_bound import lower_bound_ns
from zcore.schedule.planner import estimate_step_ns
from zcore.schedule.planner.analysis import analyse
from zcore.schedule.planner.candidates import list_candidates
from zcore.schedule.planner.placement import place
from zcore.schedule.planner.prefetch import schedule
from zcore.schedule.planner.search import Search
from zcore.schedule.policies import POLICIES, make_plan
from zsim.engine.step import time_step


def budgets(job, count):
    """Return budgets from the least possible to all that the job can use."""
    low, high = least_bytes(job), footprint(make_plan(job), job.graph, job.cluster).peak_device_bytes
    return [low + (high - low) * step // (count - 1) for step in range(count)]


@pytest.mark.parametrize("seed", range(40))
def test_every_candidate_verifies_and_takes_the_time_that_the_simulator_finds(seed):
    job = random_job(seed)
    analysis = analyse(job)
    fallback, configs, _, bucketing = list_candidates(analysis)
    sample = [fallback, *configs[:: len(configs) // 8 + 1], configs[-1]]
    for placement in filter(None, (place(analysis, bucketing(config.bucket_bytes), config) for config in sample)):
        *bounds_ns, made = schedule(analysis, placement)
        assert max(bounds_ns) <= made.step_ns
        plan = job.plan("planned", made.programs, arena_bytes=placement.arena_bytes)
        verify_order(plan, job.graph, job.cluster)
        assert time_step(plan, job.graph, job.cluster).step_ns == pytest.approx(made.step_ns, rel=1e-9)


@pytest.mark.parametrize("seed", range(100, 120))
def test_a_larger_budget_is_kept_to_and_is_never_slower_nor_below_the_bound(seed):
    job = random_job(seed)
    times = []
    for budget_bytes in budgets(job, 6):
        plan = make_plan(job.with_budget(budget_bytes))
        assert footprint(plan, job.graph, job.cluster).peak_device_bytes <= budget_bytes
        times.append(time_step(plan, job.graph, job.cluster).step_ns)
        assert lower_bound_ns(job.with_budget(budget_bytes)) <= times[-1]
    assert all(later <= earlier * (1 + 1e-9) for earlier, later in itertools.pairwise(times))


@pytest.mark.parametrize("seed", range(200, 230))
@pytest.mark.parametrize("policy", [name for name, policy in POLICIES.items() if policy.sharded and name != "planned"])
def test_no_baseline_beats_the_bound_at_its_own_peak(seed, policy):
    job = random_job(seed)
    plan = make_plan(job, policy)
    peak_bytes = footprint(plan, job.graph, job.cluster).peak_device_bytes
    assert lower_bound_ns(job.as_run(plan).with_budget(peak_bytes)) <= time_step(plan, job.graph, job.cluster).step_ns


@pytest.mark.parametrize("seed", range(300, 310))
def test_the_least_budget_fits_and_a_byte_less_does_not(seed):
    job = random_job(seed)
    least = least_bytes(job)
    assert make_plan(job.with_budget(least)).budget_bytes == least
    with pytest.raises(BudgetError, match=r"least possible is .* filled by .*batch"):
        make_plan(job.with_budget(least - 1))


def test_the_planner_stays_as_near_the_exact_solver_as_measured_and_the_bound_is_below_both():
    excesses = []
    for seed in range(12):
        job = small_job(seed, layers=2)
        best, best_ns = solve(job, chunks_of_largest=(1, 2, 3))
        if best is not None:  # Near the least budget only finer chunks than the solver's fit.
            verify_order(best, job.graph, job.cluster)
            assert lower_bound_ns(job) <= time_step(best, job.graph, job.cluster).step_ns == pytest.approx(best_ns)
            excesses.append(time_step(make_plan(job), job.graph, job.cluster).step_ns / best_ns - 1)
    assert len(excesses) > 6
    assert statistics.median(excesses) <= 0.001  # The solver has only a few sizes of staging, so it can be beaten.
    assert max(excesses) <= 0.08


def test_planning_is_deterministic_and_a_saved_plan_keeps_its_digest(tmp_path):
    job = random_job(7, layers=10)
    make_plan(job).save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == make_plan(job)
    assert Plan.load(tmp_path / "plan.json").digest() == make_plan(job).digest()


def slow_link_job(accumulate):
    return Job(random_graph(3, layers=8, quirks=()), parse_cluster("32xH100", "10Gbps"), 2**40, accumulate)


def test_with_ample_memory_each_weight_and_gradient_crosses_a_slow_link_once_a_step():
    job = slow_link_job(accumulate=8)
    plan = make_plan(job)
    gathered = [index for each in plan.instructions() if isinstance(each, Gather) for index in each.parameters]
    assert sorted(gathered) == list(range(8))
    assert any(isinstance(each, CopyIn) for each in plan.instructions())
    early = [each for program in plan.programs[:-1] for entry in program for each in entry.instructions]
    assert not any(isinstance(each, Reduce) for each in early)


def test_a_gradient_larger_than_the_staging_is_reduced_in_chunks():
    job = slow_link_job(accumulate=1)
    plan = make_plan(job.with_budget(least_bytes(job)))
    chunks = [chunk for each in plan.instructions() if isinstance(each, Reduce) for chunk in each.chunks]
    assert len(chunks) > 2 * len(job.graph.parameters)


def test_a_printed_plan_gives_its_budget_and_a_reason_for_every_parameter():
    job = slow_link_job(accumulate=1)
    tight = Job(
        job.graph,
        parse_cluster("32xcpu"),
        least_bytes(Job(job.graph, parse_cluster("32xcpu"), 1)),
        budget_origin="given by a test",
    )
    text = str(make_plan(tight))
    assert "(given by a test)" in text
    assert all(parameter.name in text for parameter in job.graph.parameters)
    assert "unsharded at offset" in text
    assert "resharded between uses, since keeping it needs" in text
    assert "over the budget" in text


def test_the_estimate_of_a_step_refuses_a_plan_whose_instructions_it_cannot_time():
    job = slow_link_job(accumulate=1)
    with pytest.raises(InputError, match="describes another system"):
        estimate_step_ns(job, make_plan(job, "fsdp2"))


@pytest.mark.parametrize("seed", range(500, 512))
@pytest.mark.parametrize("gpus", ["3xH100", "24xH100", "3xcpu"])
def test_chunks_start_on_16_bytes_and_so_do_the_rows_of_reduce_scatters(seed, gpus):
    """NCCL falls back to 4-byte accesses when a rank's row is not aligned."""
    job = Job(
        random_graph(seed, 6, ("bias", "scalar"), width=2047),
        parse_cluster(gpus, "25Gbps"),
        2**40,
        accumulate=1 + seed % 3,
    )
    [width] = {DTYPE_BYTES[parameter.shard_dtype] for parameter in job.graph.parameters}
    search = Search(analyse(job))
    schedules = filter(None, map(search.schedule_of, search.configs[:: len(search.configs) // 6 + 1]))
    reduces = [step for made in schedules for step in search.plan(made).instructions() if isinstance(step, Reduce)]
    assert any(chunk.start for reduce in reduces for chunk in reduce.chunks)
    for reduce in reduces:
        assert all(chunk.start * width % 16 == 0 for chunk in reduce.chunks)
        assert all(column_bytes % 16 == 0 for column_bytes in bucket_columns(job.graph, reduce))
        [(start, stop), *_] = staging_ranges(job.graph, job.cluster.ranks, reduce)
        assert start % 16 == (stop - start) // job.cluster.ranks % 16 == 0
