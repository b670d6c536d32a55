"""The `zrt` command. It imports torch only once the arguments have been read."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import typer

from zcore.capture.workload import Target, Workload, require_choice
from zcore.cost.cluster import parse_cluster
from zcore.cost.mesh import Mesh
from zcore.errors import InputError
from zcore.plan.recording import Recording
from zcore.schedule.job import CheckpointingChoice, Offloading
from zcore.schedule.policies import gathers_float8
from zcore.traces.model import is_trace
from zcore.traces.recorded import Part
from zcore.units import format_bytes, format_ns, parse_budget
from zrt import stand_in
from zrt.errors import RankError

app = typer.Typer(
    help="Train by the plan that zsim simulates.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
def doctor() -> None:
    """Say which back ends loaded, which devices are visible, and how to fix what is missing."""
    from zrt.doctor import examine

    findings = examine()
    for finding in findings:
        text = finding.text.replace("\n", "\n" + " " * 24)
        print(f"{'ok' if finding.works else 'missing':9}{finding.subject:15}{text}")
    if any(finding.essential and not finding.works for finding in findings):
        raise typer.Exit(1)


@app.command()
def run(
    model: Annotated[str, typer.Argument(help="A preset, a Hugging Face id, a config, file.py:function or a trace.")],
    out: Annotated[Path, typer.Option(help="Where to write the recording, for `zsim check`.")],
    ranks: Annotated[int | None, typer.Option(min=1, help="Processes to start here. Leave out under torchrun.")] = None,
    emulate: Annotated[int | None, typer.Option(min=1, help="Play rank 0 of this many, on one device.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or stand-in. By default a GPU, if any.")] = None,
    gpus: Annotated[str | None, typer.Option(help="--ranks and --device as zsim writes them: 2xcpu.")] = None,
    replicate: Annotated[int, typer.Option(help="Groups of ranks that each hold a copy of the weights.")] = 1,
    tp: Annotated[int, typer.Option(help="Tensor parallelism: the ranks that split each layer.")] = 1,
    cp: Annotated[int, typer.Option(help="Context parallelism: the ranks that split each sample.")] = 1,
    cp_kind: Annotated[str, typer.Option(help="ring, which needs GPUs, or ulysses.")] = "ring",
    ep: Annotated[int, typer.Option(help="Expert parallelism: the ranks that split the experts.")] = 1,
    steps: Annotated[int, typer.Option(min=2, help="Optimizer steps to run.")] = 4,
    batch: Annotated[int, typer.Option(help="Samples in a micro-batch, on each rank.")] = 1,
    seq: Annotated[int | None, typer.Option(help="Tokens in a sample: 4096, or the model's limit.")] = None,
    accum: Annotated[int, typer.Option(min=1, help="Micro-batches in a step.")] = 1,
    precision: Annotated[str, typer.Option(help="mixed, bf16 or fp32.")] = "mixed",
    checkpointing: Annotated[str, typer.Option(help="none, full, selective or auto.")] = "none",
    offload: Annotated[str, typer.Option(help="none, optimizer, parameters, activations or auto.")] = "none",
    host_budget: Annotated[str | None, typer.Option(help="The most host memory for a rank to offload to.")] = None,
    lora: Annotated[int | None, typer.Option(help="Freeze the model, and train adapters of this rank.")] = None,
    lora_targets: Annotated[str, typer.Option(help="The modules that get adapters, or all-linear.")] = "q_proj,v_proj",
    attention: Annotated[str, typer.Option(help="flash, sdpa, cudnn or eager.")] = "flash",
    loss: Annotated[str, typer.Option(help="plain, chunked, fused, fused-trl or fused-cce.")] = "plain",
    kernels: Annotated[str, typer.Option(help="none, or liger for its norms, activations, RoPE and loss.")] = "none",
    float8: Annotated[str, typer.Option(help="none, tensorwise or rowwise. It needs torchao.")] = "none",
    quantize: Annotated[str | None, typer.Option(help="nf4, which needs bitsandbytes, or none.")] = None,
    compile: Annotated[bool, typer.Option("--compile", help="Compile each block and the loss.")] = False,
    task: Annotated[str, typer.Option(help="sft or dpo.")] = "sft",
    images: Annotated[int, typer.Option(help="Images in each sample of a vision-language model.")] = 0,
    keep_outputs: Annotated[bool, typer.Option("--keep-outputs", help="Hold the logits through backward.")] = False,
    optimizer: Annotated[str, typer.Option(help="adamw, adamw-fused, adamw-8bit or sgd.")] = "adamw",
    policy: Annotated[str, typer.Option(help="planned. Only zsim has the others.")] = "planned",
    budget: Annotated[str | None, typer.Option(help="The most memory on a device: 70GiB, 75GB, 90% or bytes.")] = None,
    headroom: Annotated[str | None, typer.Option(help="How much of the budget the plan leaves free.")] = None,
    allocator: Annotated[str, typer.Option(help="default or expandable.")] = "default",
    cluster: Annotated[Path | None, typer.Option(help="A file of device and link speeds to plan with.")] = None,
    plan: Annotated[Path | None, typer.Option(help="Run this file from `zsim fit --plan`.")] = None,
    profile: Annotated[Path | None, typer.Option(help="First measure the ops into this, for `zsim --profile`.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the measured figures as JSON.")] = False,
    network: Annotated[str | None, typer.Option(hidden=True)] = None,
    config: Annotated[str | None, typer.Option(hidden=True)] = None,
    timeout: Annotated[float, typer.Option(min=1, help="The longest wait for a silent rank, in seconds.")] = 600,
    kineto: Annotated[Path | None, typer.Option(help="A Kineto trace that gives a trace's frees.")] = None,
    only: Annotated[str | None, typer.Option(help="Replay only a trace's compute, or its comms.")] = None,
) -> None:
    """Train for a few steps on synthetic data, or replay a trace, and record the peak memory and the step time."""
    if network is not None:
        raise InputError("zrt runs on the network that is here: to plan for its speed, give a --cluster file")
    if config is not None:
        raise InputError("--config describes another system, which only zsim simulates: give its batch as options")
    replays = is_trace(model, kineto)
    reshards = replays and budget is not None and policy != "none"
    if only is not None:
        require_choice("only", only, Part)
        if not replays or reshards:
            raise InputError("--only goes with a trace that is replayed as recorded, without --budget")
    if replays and (plan is not None or (accum > 1 and not reshards)):
        raise InputError("a trace takes no --plan, and takes --accum only where --budget reshards it")
    if policy != "planned" and not (replays and policy == "none"):
        raise InputError(f"zrt runs only the policy 'planned': simulate {policy!r} with `zsim fit --policy`")
    if replays and as_json:
        raise InputError("a replay prints a report: run `zsim check --json` on its recording")
    require_choice("allocator", allocator, Literal["default", "expandable"])
    require_choice("checkpointing", checkpointing, CheckpointingChoice)
    require_choice("offload", offload, Offloading)
    if replays and (checkpointing == "auto" or offload != "none" or profile):
        raise InputError("a trace is replayed op by op, without --offload, --profile or --checkpointing auto")
    mesh = Mesh(replicate=replicate, cp=cp, tp=tp, ep=ep)
    if replays and mesh != Mesh():
        raise InputError("a trace is replayed on one group of ranks, without --replicate, --tp, --cp or --ep")
    parse_budget(budget, 2**40)
    parse_budget(host_budget, 2**40)
    parse_budget(headroom, 2**40)
    described = parse_cluster(gpus or "1xH100")
    if gpus is not None:
        device = device or described.device.kind
        ranks = ranks or (described.ranks if emulate is None else None)
    if device is not None:
        require_choice("device", device, Literal["cpu", "cuda", "stand-in"])
    if device == "stand-in" and (profile or replays):
        raise InputError("the stand-in device cannot time kernels: profile, or replay a trace, on cpu or cuda")
    if emulate is not None and ranks not in (None, 1):
        raise InputError("--emulate plays one rank in one process: leave out --ranks")
    mesh.shard_ranks(emulate or ranks or int(os.environ.get("WORLD_SIZE", "1")))
    _require_writable(out)
    choices: dict[str, Any] = {
        "precision": precision,
        "checkpointing": "none" if checkpointing == "auto" else checkpointing,
        "optimizer": optimizer,
        "attention": attention,
        "loss": loss,
        "kernels": kernels,
        "float8": float8,
        "gathers_float8": gathers_float8("planned", float8, tp),
        "quantize": quantize,
        "compile": compile,
        "task": task,
        "images": images,
        "tp": tp,
        "cp": cp,
        "cp_kind": cp_kind,
        "ep": ep,
    }
    targets = tuple(target.strip() for target in lora_targets.split(","))
    workload = Workload(model, batch, seq, lora=lora, lora_targets=targets, keep_outputs=keep_outputs, **choices)
    if allocator == "expandable":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if device == "stand-in":
        count = ranks or int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        _restart_on(stand_in.StandIn.playing(described.device, count, alone=emulate is not None))
        device = "cuda"

    import msgspec
    import torch

    from zrt import launch
    from zrt.native import diagnose
    from zrt.replay.run import Replay
    from zrt.trial import Trial

    target = cast(Target, device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if target == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch sees no GPU here: run `zrt doctor`, or give --device cpu or --device stand-in")
    if target == "cpu" and cp > 1 and cp_kind == "ring":
        raise InputError("PyTorch's ring attention runs only on GPUs: give --cp-kind ulysses, or --device stand-in")
    library = diagnose()
    if ("cuda" if target == "cuda" else "host") not in library.backends and not replays:
        raise InputError(library.problem)
    workload = msgspec.structs.replace(workload, target=target)
    replay = Replay(workload, out, kineto, cast(Part | None, only), reshards, budget, steps, accum, cluster)
    fitting = (checkpointing == "auto", cast(Offloading, offload), host_budget, profile, headroom, replicate)
    trial = Trial(workload, out, steps, accum, budget, plan, cluster, timeout, replay if replays else None, *fitting)
    if emulate is not None:
        launch.run_emulated(trial, emulate)
    elif "RANK" in os.environ and ranks is None:
        launch.run_joined(trial)
        if os.environ["RANK"] != "0":
            return
    else:
        launch.run_spawned(trial, ranks or (replay.recorded_ranks() if replays else 1))
    _summarise(out, as_json)


@app.command("dry-run", context_settings={"allow_interspersed_args": False})
def dry_run(
    script: Annotated[str, typer.Argument(help="A training script, as torchrun would be given it.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")] = None,
    gpus: Annotated[str | None, typer.Option(help="The cluster: 8xH100 unless given.")] = None,
    network: Annotated[str | None, typer.Option(help="Per GPU, between nodes: 400Gbps unless given.")] = None,
    cluster: Annotated[Path | None, typer.Option(help="A file of device and link speeds.")] = None,
    budget: Annotated[str | None, typer.Option(help="The memory of a device: 70GiB, 75GB, 90% or bytes.")] = None,
    steps: Annotated[int, typer.Option(min=2, help="Stop after this many optimizer steps.")] = 4,
    timeout: Annotated[float, typer.Option(min=1, max=1e6, help="The most seconds without an optimizer step.")] = 300,
    module: Annotated[bool, typer.Option("--module", "-m", help="SCRIPT names a module, as for python -m.")] = False,
    online: Annotated[bool, typer.Option("--online", help="Let the script use the network, uploads too.")] = False,
    host_time: Annotated[str, typer.Option(help="model, or measured on this machine.")] = "model",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")] = False,
    html: Annotated[Path | None, typer.Option(help="Write a report that opens offline.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a trace for ui.perfetto.dev.")] = None,
    out: Annotated[Path | None, typer.Option(help="Keep the run's log, for `zsim report`.")] = None,
) -> None:
    """Run a script, unchanged, as rank 0 of a cluster, without a GPU: does it fit, and how fast is it?"""
    from zrt.dry_run import command
    from zrt.dry_run.request import Request

    described = parse_cluster(gpus, network, cluster)
    if described.device.kind != "cuda":
        raise InputError("a dry run plays a GPU: name one, as in --gpus 8xH100")
    require_choice("host-time", host_time, Literal["model", "measured"])
    if not module and not os.path.isfile(script):
        raise InputError(f"there is no script {script}: give the file that you would give torchrun")
    options = [f"--host-time={host_time}", *["--json"] * as_json]
    options += [f"--{name}={path}" for name, path in (("html", html), ("trace", trace)) if path]
    for path in filter(None, (html, trace, out)):
        _require_writable(path)
    budget_bytes = parse_budget(budget, described.device.memory_bytes)
    request = Request(script, tuple(arguments or ()), module, described, budget_bytes, steps, timeout, online)
    raise typer.Exit(command.dry_run(request, out, options))


@app.command()
def calibrate(
    out: Annotated[Path, typer.Option(help="Where to write the cluster file, for --cluster.")],
    ranks: Annotated[int | None, typer.Option(min=1, help="Processes to start here: one per GPU, or two.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda. By default a GPU, if there is one.")] = None,
) -> None:
    """Measure this machine's kernels and links into a cluster file. Run it under torchrun to measure a network."""
    from zrt.calibrate import calibrate as measure

    if device == "stand-in":
        raise InputError("the stand-in device has no speed to measure: calibrate on cpu or cuda")
    speaks = ranks is not None or os.environ.get("RANK", "0") == "0"
    load, cores = os.getloadavg()[0], os.cpu_count() or 1
    if speaks and load > cores / 2:
        print(f"zrt: the load is {load:.1f} on {cores} cores, so the figures may come out slow", file=sys.stderr)
    cluster = measure(out, ranks=ranks, device=device)
    if speaks:
        print(f"Measured {cluster.label} into {out}. Plan with it: zsim fit MODEL --cluster {out}")


def _require_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path.absolute().parent, os.W_OK):
        raise InputError(f"cannot write {path}: name a file in a folder that exists")


def _restart_on(device: stand_in.StandIn) -> None:
    """The stand-in must be preloaded, so the command starts again, unless this is already that second start."""
    if not (stand_in.is_active() and device.settings().items() <= os.environ.items()):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], device.environment())


def _summarise(path: Path, as_json: bool) -> None:
    recording = Recording.load(path)
    if as_json:
        peaks = {
            "measured_peak_bytes": recording.peak_allocated_bytes,
            "measured_reserved_bytes": recording.peak_reserved_bytes,
        }
        seconds = None if recording.on_stand_in else recording.step_ns / 1e9
        print(
            json.dumps({"recording": str(path), "device": recording.device, **peaks, "measured_step_seconds": seconds})
        )
        return
    ranks = recording.cluster.gpus
    beside = f" with {recording.plan.mesh}" if recording.plan.mesh else ""
    who = f"rank 0 of {ranks}{beside}, emulated," if recording.emulated else f"{ranks} rank(s){beside}"
    where = f"the {recording.device}, which is not a GPU" if recording.on_stand_in else recording.device
    step = "" if recording.on_stand_in else f", and {format_ns(recording.step_ns)} a step"
    print(
        f"{recording.plan.model} as {who} on {where}: a peak of "
        f"{format_bytes(recording.peak_allocated_bytes)} allocated{step}.\n"
        f"Compare that with the simulation: zsim check {path}"
    )


def main() -> None:
    try:
        app()
    except (InputError, RankError) as error:
        print(f"zrt: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
