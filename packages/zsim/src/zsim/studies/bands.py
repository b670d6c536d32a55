"""How far measured runs have been from their simulations, for each kind of job.

`nox -s validate` derives each band from published runs to which no constant was fitted, and fails if this table
differs.
"""

from types import MappingProxyType
from typing import NamedTuple

from zcore.cost.cluster import Cluster
from zcore.cost.devices import capability_of, pcie_kind
from zcore.cost.specifications import SPECIFICATIONS
from zcore.graph.ir import Graph
from zcore.plan.plan import Plan
from zcore.schedule.job import Job


class Evidence(NamedTuple):
    share: float
    """The measured figure was within this share of the simulated one."""
    runs: int


MEMORY = MappingProxyType({
    "with the default allocator": Evidence(0.07, 48),
    "with expandable segments": Evidence(0.07, 8),
    "with a mesh": Evidence(0.09, 5),
    "compiled with context parallelism": Evidence(0.73, 5),
    "under ZeRO-3": Evidence(0.07, 2),
    "under DeepCompile": Evidence(0.23, 1),
})  # fmt: skip
STEP = MappingProxyType({
    "on one GPU": Evidence(0.29, 46),
    "on one node": Evidence(0.19, 30),
    "on several nodes": Evidence(0.29, 10),
    "on the RTX3090": Evidence(0.29, 1),
    "with a mesh": Evidence(0.29, 13),
    "compiled with context parallelism": Evidence(0.29, 7),
    "under ZeRO-3": Evidence(1.79, 4),
    "under DeepCompile": Evidence(0.29, 2),
    "under ZeRO-0 to 2": Evidence(0.29, 2),
})  # fmt: skip
_DEEPSPEED_KINDS = MappingProxyType({
    "zero3": "under ZeRO-3",
    "deepcompile": "under DeepCompile",
    **dict.fromkeys(("zero0", "zero1", "zero2"), "under ZeRO-0 to 2"),
})  # fmt: skip
UNMEASURED_MEMORY_SHARE = 0.1
"""Without evidence, a job is still tight unless it has this much to spare."""


class Band(NamedTuple):
    kind: str
    """The kind of job, in words that follow "runs"."""
    evidence: Evidence | None

    @property
    def share(self) -> float | None:
        return self.evidence.share if self.evidence else None

    def __str__(self) -> str:
        if self.evidence is None:
            return f"no measured runs {self.kind}"
        share, runs = self.evidence
        return f"{format_band(share)}, from {runs} published run{'s' * (runs > 1)} {self.kind}"


def format_band(share: float) -> str:
    return f"± {share:.0%}" if share < 1 else f"± a factor of {1 + share:.1f}"


def memory_band(cluster: Cluster, expandable: bool, system: str | None = None) -> Band:
    if cluster.device.kind == "cpu" or not capability_of(cluster.device):
        kind = "on CPU ranks" if cluster.device.kind == "cpu" else "on ROCm"
    else:
        kind = system or ("with expandable segments" if expandable else "with the default allocator")
    return Band(kind, MEMORY.get(kind))


def step_band(cluster: Cluster, offloads: bool = False, system: str | None = None) -> Band:
    device = cluster.device
    if device.kind == "cpu":
        kind = "on CPU ranks"
    elif any(part.name == device.name for part in SPECIFICATIONS):
        kind = f"on the {device.name}"
    elif cluster.gpus > 1 and pcie_kind(device):
        kind = "over PCIe"
    elif offloads:
        kind = "that offload"
    else:
        kind = system or (
            "on one GPU" if cluster.gpus == 1 else "on one node" if cluster.nodes == 1 else "on several nodes"
        )
    return Band(kind, STEP.get(kind))


def system_kind(job: Job, plan: Plan) -> str | None:
    """The kind of a job whose errors come more from how it is parallelised than from where it runs."""
    if job.cluster.mesh.cp > 1 and any(op.name.startswith("triton") for op in job.graph.ops):
        return "compiled with context parallelism"
    if job.cluster.mesh.pp > 1 or _has_own_collectives(job.graph):
        return "with a mesh"
    return _DEEPSPEED_KINDS.get(plan.policy)


def _has_own_collectives(graph: Graph) -> bool:
    return any(op.collective and op.collective.axis for op in graph.ops)
