"""The policies by name, and the one way to get a plan from any of them."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, get_origin

import msgspec

from zcore.capture.workload import require_choice
from zcore.collector import collector_paused
from zcore.cost.mesh import Axis, Mesh
from zcore.errors import InputError, nearest
from zcore.graph.ir import Graph
from zcore.plan.footprint import footprint
from zcore.plan.plan import Plan
from zcore.plan.verifier import verify, verify_order
from zcore.schedule.baselines.ddp import ddp
from zcore.schedule.baselines.deepcompile import deepcompile
from zcore.schedule.baselines.fsdp1 import fsdp1
from zcore.schedule.baselines.fsdp2 import fsdp2
from zcore.schedule.baselines.plain import plain
from zcore.schedule.baselines.zero2 import partitioned, zero0
from zcore.schedule.baselines.zero3 import zero3
from zcore.schedule.job import Job, Offloading
from zcore.schedule.planner import plan_step


class Policy(NamedTuple):
    emit: Callable[..., Plan]
    """The function that makes the plan. It takes a Job, and the system's own settings by keyword."""
    sharded: bool = True
    """If false, every rank keeps unsharded weights."""
    single: bool = False
    """It runs on one device, however many the cluster has."""
    autocast: bool = False
    """`mixed` means fp32 weights under autocast."""
    offloads: tuple[Offloading, ...] = ()
    """The kinds of offload that another system has, the least first."""
    axes: tuple[Axis, ...] = ("cp", "tp")
    """The axes of a mesh that it can run with, beside its own ranks."""
    gathers_payloads: bool = False
    """It follows `fsdp_pre_all_gather`, and so can all-gather a weight in float8."""


POLICIES: Mapping[str, Policy] = MappingProxyType({
    "planned": Policy(plan_step, axes=("replicate", "cp", "tp", "ep"), gathers_payloads=True),
    "fsdp2": Policy(fsdp2, offloads=("parameters",), axes=("pp", "replicate", "cp", "tp", "ep"), gathers_payloads=True),
    "fsdp1": Policy(fsdp1, offloads=("parameters",), axes=("replicate", "cp", "tp")),
    "zero3": Policy(zero3, offloads=("optimizer", "parameters")),
    "deepcompile": Policy(deepcompile, offloads=("optimizer",)),
    "zero2": Policy(partial(partitioned, 2), sharded=False, offloads=("optimizer",)),
    "zero1": Policy(partial(partitioned, 1), sharded=False, offloads=("optimizer",), axes=("pp", "cp", "tp")),
    "zero0": Policy(zero0, sharded=False, axes=("pp", "cp", "tp")),
    "ddp": Policy(ddp, sharded=False, autocast=True, axes=("pp", "cp", "tp")),
    "none": Policy(plain, sharded=False, single=True, autocast=True, axes=()),
})  # fmt: skip


def policy_named(name: str) -> Policy:
    require_choice("policy", name, POLICIES)
    return POLICIES[name]


def gathers_float8(policy: str, float8: str, tp: int) -> bool:
    """Whether the weights are cast before their all-gathers. zrt does not do that under tensor parallelism."""
    return float8 == "tensorwise" and policy_named(policy).gathers_payloads and (tp == 1 or policy != "planned")


def require_mesh(policy: str, mesh: Mesh) -> None:
    for axis, degree in msgspec.structs.asdict(mesh).items():
        if degree > 1 and axis not in policy_named(policy).axes:
            able = ", ".join(name for name, each in POLICIES.items() if axis in each.axes)
            raise InputError(f"the policy {policy!r} cannot run with --{axis}: leave that out, or choose one of {able}")


def _require_weights(policy: str, graph: Graph) -> None:
    for parameter in graph.parameters:
        if parameter.payload_dtype and not policy_named(policy).gathers_payloads:
            raise InputError(
                f"{parameter.name} is all-gathered in {parameter.payload_dtype}, which the policy {policy!r} cannot "
                "do: choose planned or fsdp2, or capture the model without float8 all-gathers"
            )
        if policy == "fsdp1" and parameter.unpacked_shape and "float" not in parameter.dtype:
            raise InputError(
                f"FSDP1 cannot flatten {parameter.name}, whose 4-bit values are stored as {parameter.dtype}: set "
                "bnb_4bit_quant_storage to the dtype of the other weights, as --quantize nf4 does"
            )


def setting_types(policy: str) -> dict[str, Any]:
    return {each.name: each.annotation for each in _keywords(policy)}


def setting_defaults(policy: str) -> dict[str, Any]:
    return {each.name: each.default for each in _keywords(policy)}


def _keywords(policy: str) -> list[inspect.Parameter]:
    parameters = inspect.signature(policy_named(policy).emit, eval_str=True).parameters.values()
    return [each for each in parameters if each.kind is each.KEYWORD_ONLY]


def read_settings(policy: str, settings: Mapping[str, object]) -> dict[str, object]:
    """Return the settings in the types that the policy declares. Each may be given as text: `5e8`, `false`, `a,b`."""
    known, read = setting_types(policy), {}
    for key, value in settings.items():
        if not known:
            raise InputError(f"the policy {policy!r} has no settings, and was given {key!r}: choose another policy")
        if key not in known:
            raise InputError(
                f"the policy {policy!r} has no setting {key!r}: did you mean {nearest(key, known)!r}? "
                f"Its settings are {', '.join(known)}"
            )
        given = value
        if isinstance(value, str) and get_origin(known[key]) is tuple:
            given = [name.strip() for name in value.split(",") if name.strip()]
        try:
            read[key] = msgspec.convert(given, known[key], strict=False)
        except msgspec.ValidationError:
            wanted = _in_words(msgspec.inspect.type_info(known[key]))
            raise InputError(f"the setting {key} of {policy!r} must be {wanted}, not {value!r}") from None
    return read


def _in_words(kind: msgspec.inspect.Type) -> str:
    match kind:
        case msgspec.inspect.UnionType():
            return ", or ".join(map(_in_words, kind.types))
        case msgspec.inspect.LiteralType():
            return f"one of {', '.join(map(str, kind.values))}"
        case msgspec.inspect.BoolType():
            return "true or false"
        case msgspec.inspect.NoneType():
            return "null"
        case msgspec.inspect.IntType() | msgspec.inspect.FloatType():
            whole = "whole " if isinstance(kind, msgspec.inspect.IntType) else ""
            return f"a {whole}number from {kind.ge or 0}" + (f" to {kind.le}" if kind.le else "")
    return "a list of names"


@collector_paused()
def make_plan(job: Job, policy: str = "planned", **settings: object) -> Plan:
    """Return a verified plan.

    The policy `planned` keeps to the budget or raises BudgetError. Other systems ignore the budget, except that
    `offload="auto"` gives them the least offload with which they fit.
    """
    system, read = policy_named(policy), read_settings(policy, settings)
    require_mesh(policy, job.cluster.mesh)
    _require_weights(policy, job.graph)
    if policy == "planned":
        verify(plan := system.emit(job, **read), job.graph, job.cluster)
        return plan
    *lesser, most = _offloads(job.offload, system.offloads)
    for kind in (*lesser, most):
        plan = system.emit(msgspec.structs.replace(job, offload=kind), **read)
        verify_order(plan, job.graph, job.cluster)
        if kind != most and footprint(plan, job.graph, job.cluster).peak_device_bytes <= job.budget_bytes:
            break
    if kind == job.offload:
        return plan
    note = f"The nearest that {policy} has to --offload {job.offload} is {kind}, which is what is simulated."
    if job.offload == "auto":
        note = f"For {policy}, --offload auto comes to {kind}."
    return msgspec.structs.replace(plan, notes=(note, *plan.notes))


def _offloads(wanted: Offloading, kinds: tuple[Offloading, ...]) -> tuple[Offloading, ...]:
    if wanted == "auto":
        return ("none", *kinds)
    if wanted in kinds:
        return (wanted,)
    return kinds[:1] if kinds and wanted in ("optimizer", "parameters") else ("none",)
