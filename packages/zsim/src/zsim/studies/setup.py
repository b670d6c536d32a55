"""A Setup: one training job, as the options of `zsim fit` describe it."""

import os
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import msgspec

from zcore.capture.cache import load_graph
from zcore.capture.sources import Config, Function, SavedGraph, resolve
from zcore.capture.workload import (
    Attention,
    ContextKind,
    Experts,
    Float8,
    Kernels,
    Loss,
    OptimizerKind,
    Precision,
    Quantization,
    Recomputation,
    Task,
    Workload,
    require_choice,
)
from zcore.cost.cluster import Cluster, cluster_assumptions, parse_cluster
from zcore.cost.devices import over_pcie, pcie_kind
from zcore.cost.kernels import require_float8
from zcore.cost.mesh import Mesh
from zcore.cost.profile import Profile
from zcore.cost.timing import with_measured_memory
from zcore.errors import InputError, nearest
from zcore.graph.ir import FLOAT8_DTYPES
from zcore.schedule.job import CheckpointingChoice, Job, Offloading, require_accumulate
from zcore.schedule.pipeline import Schedule, require_micro_batches
from zcore.schedule.policies import gathers_float8, policy_named, read_settings, require_mesh
from zcore.traces.model import is_trace, recorded_graph, resharded_graph
from zcore.units import parse_budget
from zsim.configs.origin import ConfigOrigin
from zsim.studies.run_length import Price, parse_prices, parse_tokens

Allocator = Literal["default", "expandable"]
Progress = Callable[[str], None]

# An eighth of the 2 TB that a DGX H100 has.
HOST_BYTES_PER_GPU = 256 * 10**9


class Setup(msgspec.Struct, frozen=True, repr_omit_defaults=True):
    """Its fields are the options of `zsim fit`, with the same values and defaults."""

    model: str
    gpus: str | None = None
    """None means the cluster file's, or 8xH100."""
    network: str | None = None
    cluster: str | os.PathLike[str] | None = None
    batch: int = 1
    seq: int | None = None
    accum: int = 1
    precision: Precision = "mixed"
    checkpointing: CheckpointingChoice = "none"
    offload: Offloading = "none"
    lora: int | None = None
    lora_targets: tuple[str, ...] = ("q_proj", "v_proj")
    attention: Attention = "flash"
    loss: Loss = "plain"
    keep_outputs: bool = False
    optimizer: OptimizerKind = "adamw"
    policy: str = "planned"
    settings: Mapping[str, object] = {}
    """The policy's own settings, such as FSDP2's `reshard_after_forward`."""
    budget: str | int | None = None
    host_budget: str | int | None = None
    allocator: Allocator = "default"
    profile: str | os.PathLike[str] | None = None
    kineto: str | os.PathLike[str] | None = None
    """A Kineto trace with measured times and frees, for a model that is an execution trace."""
    per_node: int | None = None
    """GPUs in a node. None means the cluster file's, or 8."""
    origin: ConfigOrigin | None = None
    """The config file that the set-up came from. `read_config` sets it."""
    tuned: bool = False
    """Search the policy's other settings for its fastest step within the budget. The planner has none to search."""
    replicate: int = 1
    """Hybrid sharding: this many groups each hold a whole copy of the weights. They are sharded over the rest."""
    pp: int = 1
    """The stages of a pipeline. `accum` counts its micro-batches."""
    pp_schedule: Schedule = "1f1b"
    tp: int = 1
    """Tensor parallelism, with sequence and loss parallelism: this many GPUs split each layer."""
    cp: int = 1
    """Context parallelism: this many GPUs split each sample's tokens."""
    cp_kind: ContextKind = "ring"
    ep: int = 1
    """Expert parallelism: this many of the ranks that shard the weights each hold different experts."""
    node_group: bool = False
    """The planner may keep a second copy of the weights, sharded within each node, as with zrt's `node_group=`."""
    kernels: Kernels = "none"
    float8: Float8 = "none"
    quantize: Quantization | None = None
    """None follows the config's own `quantization_config`."""
    compile: bool = False
    task: Task = "sft"
    images: int = 0
    packed: int | None = None
    experts: Experts = "grouped"
    lora_dropout: float = 0.0
    use_cache: bool = False
    link: Literal["own", "pcie", "pcie-host"] = "own"
    """What joins a node's GPUs: what usually does, PCIe with peer-to-peer copies, or PCIe through the host."""
    tokens: str | int | None = None
    """The length of the whole run, such as "100B"."""
    price: Price | None = None


class ResolvedSetup(NamedTuple):
    """The workload and the cluster that a set-up's options describe."""

    workload: Workload
    cluster: Cluster


def require_field(name: str) -> None:
    if name not in Setup.__struct_fields__:
        raise InputError(f"a set-up has no {name!r}: did you mean {nearest(name, Setup.__struct_fields__)!r}?")


def source_of(setup: Setup) -> Config | Function | SavedGraph | None:
    """Resolve the set-up's model, or return None for an execution trace.

    Only a Config can be captured with another batch. Only a Config or a Function can be captured with other
    checkpointing, precision or optimizer.
    """
    return None if is_trace(setup.model, setup.kineto) else resolve(setup.model)


def read_setup(setup: Setup) -> ResolvedSetup:
    """Check and resolve the options without a capture, which is the slow part."""
    policy = policy_named(setup.policy)
    read_settings(setup.policy, setup.settings)
    require_choice("allocator", setup.allocator, Allocator)
    require_choice("checkpointing", setup.checkpointing, CheckpointingChoice)
    require_choice("offload", setup.offload, Offloading)
    require_accumulate(setup.accum)
    parse_budget(setup.host_budget, HOST_BYTES_PER_GPU)
    cluster = parse_cluster(setup.gpus, setup.network, setup.cluster)
    parse_tokens(setup.tokens)
    parse_prices(setup.price, cluster.device.name)
    require_choice("link", setup.link, ("own", "pcie", "pcie-host"))
    if setup.link != "own":
        cluster = msgspec.structs.replace(cluster, device=over_pcie(cluster.device, setup.link))
    if setup.per_node is not None:
        if isinstance(setup.per_node, bool) or not isinstance(setup.per_node, int) or setup.per_node < 1:
            raise InputError(f"the GPUs in a node must be a whole number from 1, not {setup.per_node!r}")
        cluster = msgspec.structs.replace(cluster, per_node=setup.per_node)
    cluster = cluster.with_mesh(Mesh(setup.replicate, setup.cp, setup.tp, setup.pp, setup.ep))
    require_mesh(setup.policy, cluster.mesh)
    require_choice("pp_schedule", setup.pp_schedule, Schedule)
    require_micro_batches(setup.pp_schedule, setup.pp, setup.accum)
    if setup.node_group and setup.policy == "planned":
        cluster = with_node_group(cluster)
    if policy.single:
        cluster = msgspec.structs.replace(cluster, ranks=1)
    parse_budget(setup.budget, cluster.device.memory_bytes)
    shared = {name: getattr(setup, name) for name in Workload.__struct_fields__ if hasattr(setup, name)}
    shared["checkpointing"] = "none" if setup.checkpointing == "auto" else setup.checkpointing
    shared["gathers_float8"] = gathers_float8(setup.policy, setup.float8, setup.tp)
    workload = Workload(**shared, target=cluster.device.kind, autocast=setup.precision == "mixed" and policy.autocast)
    if workload.float8 != "none":
        require_float8(cluster.device)
    return ResolvedSetup(workload, cluster)


def setup_notes(setup: Setup, cluster: Cluster) -> tuple[str, ...]:
    """What the config file left out, and which of the hardware's figures are assumed."""
    notes = [*(setup.origin.notes if setup.origin else ()), *cluster_assumptions(setup.gpus, setup.cluster)]
    if cluster.gpus > 1 and (kind := pcie_kind(cluster.device)):
        how, rate = "with" if kind == "pcie" else "without", cluster.device.link.bytes_per_s / 10**9
        notes.append(f"The GPUs are joined by PCIe, {how} peer-to-peer copies, at an assumed {rate:g} GB/s (--link).")
    return tuple(notes)


def gpus_option(setup: Setup, count: int) -> str:
    """The value of `gpus` for another number of the same GPUs. A cluster file may have given them a name of its own."""
    return f"{count}x{parse_cluster(setup.gpus).device.name}" if setup.cluster is None else str(count)


def with_node_group(cluster: Cluster) -> Cluster:
    """The group helps only where weights are sharded over several whole nodes."""
    shards = cluster.along("shard")
    is_useful = shards.nodes > 1 and shards.ranks % shards.per_node == 0
    return msgspec.structs.replace(cluster, node_ranks=shards.per_node if is_useful else 1)


def job_for(setup: Setup, progress: Progress | None = None, checkpointing: Recomputation | None = None) -> Job:
    """Make the set-up's Job. `checkpointing` overrides the set-up's, which is how `auto` tries its choices."""
    workload, cluster = read_setup(setup)
    if checkpointing is not None:
        workload = msgspec.structs.replace(workload, checkpointing=checkpointing)
    profile = None if setup.profile is None else Profile.load(setup.profile)
    accumulate = setup.accum
    if not is_trace(setup.model, setup.kineto):
        graph = load_graph(workload, progress)
    elif policy_named(setup.policy).single:
        is_chosen = setup.gpus is not None or setup.cluster is not None
        (graph, cluster), accumulate = recorded_graph(workload, setup.kineto, cluster, is_chosen, accumulate), 1
    else:
        graph = resharded_graph(workload, setup.kineto, cluster)
    captured = Mesh(cp=graph.degree("cp"), tp=graph.degree("tp"), ep=graph.degree("ep"))
    if captured != Mesh(cp=setup.cp, tp=setup.tp, ep=setup.ep):
        raise InputError(
            f"{setup.model} is already captured, with --tp {captured.tp}, --cp {captured.cp} and --ep {captured.ep}: "
            "give those degrees, or name the model itself"
        )
    if any(op.kernel == "gemm" and op.dtype in FLOAT8_DTYPES for op in graph.ops):
        require_float8(cluster.device)
    budget_bytes, origin = cluster.device.budget(setup.budget)
    if profile is not None:
        graph = with_measured_memory(graph, profile)
    expandable, host_bytes = setup.allocator == "expandable", parse_budget(setup.host_budget, HOST_BYTES_PER_GPU)
    return Job(graph, cluster, budget_bytes, accumulate, origin, expandable, profile, setup.offload, host_bytes)
