"""The `zsim` command. It exits with 0 for yes, 1 for no and 2 for bad input."""

import io
import sys
from typing import Annotated, NoReturn, cast

import typer

import zsim
from zcore.publish.manifest import Layout
from zsim import Setup
from zsim.engine.run_log import HostTime
from zsim.options import Grid, takes_grid, takes_setup
from zsim.output import Outputs, show, show_json, spinner, takes_outputs, typed_command
from zsim.report import allocator as allocator_report
from zsim.report.dry_run import render_dry_run, write_dry_run_html, write_dry_run_trace
from zsim.report.publish import render_publishing
from zsim.report.study_pages import write_comparison_html, write_frontier_html, write_solution_html, write_sweep_html
from zsim.report.terminal import render_checks, render_comparison, render_fit
from zsim.report.trials import render_advice, render_frontier, render_solution, render_sweep
from zsim.studies.advice import wants_advice
from zsim.studies.allocator import replay_snapshot
from zsim.studies.comparison import comparison_json, lead_of
from zsim.studies.dry_run import read_dry_run
from zsim.studies.frontier import DEFAULT_BUDGETS
from zsim.studies.publish import PublishSetup, Source, study_publishing
from zsim.studies.solve import Goal
from zsim.studies.trial import fastest, smallest

app = typer.Typer(
    help="Simulates a sharded training step without a GPU: does it fit, and how fast is it?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command("fit")
@takes_setup
@takes_outputs("plan", "graph", "trace", "html", "workers")
def fit_command(
    setup: Setup,
    out: Outputs,
    explain: Annotated[bool, typer.Option("--explain", help="Say when each weight is gathered, and why.")] = False,
    advice: Annotated[
        bool | None,
        typer.Option("--advice/--no-advice", help="If it does not fit or stalls, try changes. On, except with --json."),
    ] = None,
) -> None:
    """Does it fit, how fast is it, what fills the peak, and what would help?"""
    with spinner() as progress:
        prediction = zsim.fit(setup, progress)
    out.write_files(prediction)
    if explain:
        print(prediction.plan, end="\n\n", file=sys.stderr if out.as_json else sys.stdout)
    if not out.as_json:
        show(render_fit(prediction))  # The verdict is shown first, because advice may need captures.
    advising = not out.as_json if advice is None else advice
    with spinner() as progress:
        changes = zsim.advise(setup, prediction, progress, out.workers) if advising else []
        if out.html:
            zsim.write_html(prediction, out.html, advice=changes, command=typed_command())
    if out.as_json:
        show_json(prediction.to_json() | ({"advice": [each.summary() for each in changes]} if advising else {}))
    elif advising and wants_advice(prediction):
        show(render_advice(changes))
    _exit(prediction.fits)


@app.command("compare")
@takes_setup
@takes_outputs("plan", "trace", "html", "workers")
def compare_command(setup: Setup, out: Outputs) -> None:
    """Simulate every policy, at its defaults and tuned. --plan and --trace are of the one that --policy names."""
    with spinner() as progress:
        predictions = zsim.compare(setup, progress, out.workers)
        own = next(prediction for prediction in predictions if prediction.plan.policy == setup.policy)
        out.write_files(own)
        if out.html:
            write_comparison_html(predictions, out.html, typed_command())
    out.answer(lambda: comparison_json(predictions), lambda: render_comparison(predictions))
    _exit(lead_of(predictions) is not None)


@app.command("sweep")
@takes_grid
@takes_outputs("csv", "plan", "trace", "html", "workers")
def sweep_command(grid: Grid, out: Outputs) -> None:
    """Simulate a grid of set-ups.

    Options take comma-separated lists, as in --batch 1,2,4. Files are written for the fastest set-up that fits.
    """
    with spinner() as progress:
        trials = zsim.sweep(grid.setup, grid.axes, progress, out.workers)
        best = (fastest(trials) or smallest(trials)).prediction
        out.write_files(best)
        if out.html:
            write_sweep_html(trials, out.html, typed_command())
    out.answer(lambda: [trial.to_json() for trial in trials], lambda: render_sweep(trials), trials)
    _exit(best.fits)


@app.command("solve")
@takes_setup
@takes_outputs("csv", "plan", "trace", "html", "workers")
def solve_command(
    setup: Setup,
    goal: Annotated[str, typer.Option("--for", help="batch, seq, gpus, speed, layout or cost.", metavar="GOAL")],
    out: Outputs,
    global_batch: Annotated[
        int | None, typer.Option(help="For speed, layout or cost: samples a step over all GPUs.")
    ] = None,
) -> None:
    """Find the largest batch or sequence, the fewest GPUs, the fastest set-up or layout, or the cheapest GPUs."""
    with spinner() as progress:
        solution = zsim.solve(setup, cast(Goal, goal), global_batch, progress, out.workers)
        prediction = solution.chosen.prediction
        out.write_files(prediction)
        if out.html:
            write_solution_html(solution, out.html, typed_command())
    out.answer(solution.to_json, lambda: render_solution(solution), solution.tried)
    _exit(prediction.fits)


@app.command("frontier")
@takes_setup
@takes_outputs("csv", "html", "workers")
def frontier_command(
    setup: Setup,
    out: Outputs,
    budgets: Annotated[int, typer.Option(help="How many budgets to plan for.")] = DEFAULT_BUDGETS,
) -> None:
    """Show the best speed for each amount of memory, from the least possible up, beside every other policy."""
    with spinner() as progress:
        frontier = zsim.frontier(setup, budgets, progress, out.workers)
        if out.html:
            write_frontier_html(frontier, out.html, typed_command())
    out.answer(frontier.to_json, lambda: render_frontier(frontier), [*frontier.planned, *frontier.policies])
    _exit(any(trial.prediction.fits for trial in frontier.policies))


@app.command("gathered")
@takes_setup
@takes_outputs()
def gathered_command(
    setup: Setup,
    out: Outputs,
    passes: Annotated[int, typer.Option(help="How many forward passes to simulate.")] = 8,
    reserve: Annotated[str | None, typer.Option(help="Memory to leave for activations.")] = None,
) -> None:
    """Under zrt.gathered: is the model gathered once, and if not, what does each token cost?"""
    with spinner() as progress:
        evaluation = zsim.gathered(setup, passes, reserve, progress)
    if out.as_json:
        show_json(evaluation.to_json())
    else:
        print(evaluation)
    _exit(evaluation.fits)


@app.command("check")
@takes_outputs("html")
def check_command(
    recordings: Annotated[list[str], typer.Argument(help="Files from `zrt run` or `zrt.record`.")], out: Outputs
) -> None:
    """Compare recorded runs with their simulations."""
    checks = [zsim.check(path) for path in recordings]
    if out.html:
        zsim.write_checks_html(checks, out.html, typed_command())
    out.answer(lambda: [check.to_json() for check in checks], lambda: render_checks(checks))
    _exit(all(check.agrees for check in checks))


@app.command("report")
@takes_outputs("trace", "html")
def report_command(
    log: Annotated[str, typer.Argument(help="A file from `zrt dry-run --out`.")],
    out: Outputs,
    host_time: Annotated[str, typer.Option(help="model, or measured on the machine of the dry run.")] = "model",
    command: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Time the log of a dry run, and report on it."""
    run = read_dry_run(log, cast(HostTime, host_time))
    if out.html:
        write_dry_run_html(run, out.html, command or typed_command())
    if out.trace:
        write_dry_run_trace(run, out.trace)
    out.answer(run.to_json, lambda: render_dry_run(run))
    _exit(run.fits)


@app.command("allocator")
@takes_outputs()
def allocator_command(
    snapshot: Annotated[str, typer.Argument(help="A .pickle, .json or .json.gz from torch.cuda.memory.")],
    out: Outputs,
    device: Annotated[int | None, typer.Option(help="Which GPU: the busiest unless given.")] = None,
) -> None:
    """Replay a PyTorch memory snapshot, and show what other allocator settings would have reserved."""
    replay = replay_snapshot(snapshot, device)
    out.answer(replay.to_json, lambda: allocator_report.render(replay))


@app.command("publish")
@takes_outputs()
def publish_command(
    model: Annotated[str, typer.Argument(help="As for fit, or a safetensors file, index or folder.")],
    out: Outputs,
    gpus: Annotated[str | None, typer.Option(help="Every rank of the group: 8xH100 unless given.")] = None,
    network: Annotated[str | None, typer.Option(help="Per GPU, between nodes: 400Gbps unless given.")] = None,
    cluster: Annotated[str | None, typer.Option(help="A cluster file.", metavar="FILE")] = None,
    budget: Annotated[str, typer.Option(help="The memory that is free on each device: 2GiB, 5% or bytes.")] = "4GiB",
    dtype: Annotated[str | None, typer.Option(help="bf16, fp16, fp32 or fp8: bf16, or what the files hold.")] = None,
    source: Annotated[str | None, typer.Option(help="sharded (on the devices) or host (registered, or files).")] = None,
    receivers: Annotated[int | None, typer.Option(help="How many ranks receive while the rest train: all.")] = None,
    extra_groups: Annotated[int, typer.Option(help="Communicators to add to checkpoint-engine's last row.")] = 1,
    layout: Annotated[str | None, typer.Option(help="model (experts stacked) or checkpoint (one for each).")] = None,
) -> None:
    """Predict the time and memory to send the weights to inference ranks, beside checkpoint-engine's."""
    origin = cast(Source | None, source)
    setup = PublishSetup(
        model, gpus, network, cluster, budget, dtype, origin, receivers, extra_groups, cast(Layout | None, layout)
    )
    with spinner() as progress:
        result = study_publishing(setup, progress)
    out.answer(result.to_json, lambda: render_publishing(result))
    _exit(result.schemes[0].fits)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII terminal cannot show the bars of a chart.
        sys.stdout.reconfigure(errors="replace")
    try:
        app()
    except zsim.InputError as error:
        print(f"zsim: {error}", file=sys.stderr)
        sys.exit(2)


def _exit(yes: bool) -> NoReturn:
    raise typer.Exit(0 if yes else 1)
