"""Devices, each described by a few physical figures. `docs/internals/cost-model.md` gives their sources."""

import re
from types import MappingProxyType
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from zcore.cost.specifications import SPECIFICATIONS, Interconnect, Specification
from zcore.errors import InputError, nearest
from zcore.graph.ir import Count
from zcore.units import GIB, KIB, MIB, format_bytes, parse_budget

Positive = Annotated[int, msgspec.Meta(ge=1)]
DeviceKind = Literal["cuda", "cpu"]

GIGA, TERA = 10**9, 10**12

STAND_IN_PREFIX = "stand-in for "
"""The name that zrt's stand-in device reports begins with this, so that it never passes for a GPU."""


class Link(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What joins the devices of one node."""

    bytes_per_s: Positive
    """What one device sends in a large collective, while it receives as much."""
    latency_ns: Count
    hop_ns: Count
    """Added for each step round the ring."""
    tensor_ns: Count
    """Added for each further tensor of a coalesced collective."""
    ramp_bytes: Count = 0
    """This much of a collective travels at half speed, while its pipeline fills."""
    switch_sums: bool = False
    """The switch itself can sum (NVLink SHARP), which speeds up all-reduce alone."""


class Device(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    kind: DeviceKind
    memory_bytes: Positive
    """The total that the driver reports, which is less than the figure on the box."""
    memory_bytes_per_s: Positive
    """What a streaming kernel achieves, reads and writes together."""
    half_flops: Positive
    """The rate that a large bf16 or fp16 matrix product approaches, per second, once the device is hot."""
    single_flops: Positive
    """The same for fp32, without TF32, which PyTorch leaves off."""
    attention_flops: Positive
    """The rate that PyTorch's flash attention approaches, in half precision at head size 128."""
    single_attention_flops: Positive
    link: Link
    host_bytes_per_s: Positive
    """Copies to or from pinned host memory, one way."""
    hopper_attention_flops: Count = 0
    """As `attention_flops`, for FlashAttention-3 and cuDNN. 0 if they are no faster."""
    cycles_per_s: Count = 0
    """Multiprocessors times their clock. It limits kernels that cannot use wide loads. 0 if nothing does."""
    paging_bytes_per_s: Count = 0
    """On a CPU, how fast the system supplies fresh pages for a large output. 0 where memory is always mapped."""
    kernel_ns: Count = 2_800
    """How long the smallest kernel occupies the device. On a CPU this includes PyTorch's dispatch."""
    launch_ns: Count = 15_000
    """Host time for an op that launches a kernel: Python, dispatch, autograd and the launch."""
    view_ns: Count = 3_000
    """Host time for an op that launches nothing."""
    transfer_host_ns: Count = 110_000
    """Host time to issue one transfer."""
    tensor_host_ns: Count = 10_000
    """Further host time for each tensor in it."""
    contention: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.15
    """The fraction of a collective's duration that overlapping compute loses."""
    retry_ns: Count = 100_000_000
    """The cost of flushing the allocator's cache and growing it again."""
    workspace_bytes: tuple[Count, ...] = ()
    """cuBLAS workspaces, which the allocator serves once and never gets back."""
    context_bytes: Count = 520 * 10**6
    communicator_bytes: Count = 688 * 10**6
    float8_flops: Count = 0
    """As `half_flops`, for a product of float8 matrices. 0 if the device has no such products."""
    peak_flops: Count = 0
    """The dense bf16 rate in its specification, against which MFU is counted. 0 if it has none."""
    ties_by_address: bool = False
    """Of two equal free blocks, the allocator takes the lower one, as PyTorch's did before version 2.13."""

    @property
    def default_budget_bytes(self) -> int:
        """The memory less a margin of 1.25%, which is 1 GiB of an H100. A CPU needs no margin.

        Kernels that load at their first launch, and NCCL buffers for other collectives, take memory outside PyTorch's
        allocator once training has begun. Reports from H100s show up to 1 GiB more than the two figures above.
        """
        return self.memory_bytes - (self.memory_bytes // 80 if self.kind == "cuda" else 0)

    def budget(self, given: str | int | float | None) -> tuple[int, str]:
        """Return the budget in bytes, and the words in which a printed plan says where it came from."""
        if given is not None:
            return parse_budget(given, self.memory_bytes), f"given as {given}"
        if margin_bytes := self.memory_bytes - self.default_budget_bytes:
            return self.default_budget_bytes, f"the {self.name}'s memory less a margin of {format_bytes(margin_bytes)}"
        return self.memory_bytes, f"all of the {self.name}'s memory"


# PyTorch keeps one workspace per cuBLAS handle, and the forward and the autograd thread each have a handle.
_HOPPER_WORKSPACES = (32 * MIB,) * 2
_AMPERE_WORKSPACES = (8 * MIB + 128 * KIB,) * 2

# Kernel tables time short bursts. Under steady load, near its power limit, a GPU keeps up this share of that rate.
SUSTAINED = MappingProxyType({"H100": 786 / 853, "H200": 755 / 850})

_H100 = Device(
    name="H100",
    kind="cuda",
    memory_bytes=int(79.11 * GIB),
    memory_bytes_per_s=2750 * GIGA,
    half_flops=round(820 * SUSTAINED["H100"]) * TERA,
    single_flops=55 * TERA,
    attention_flops=320 * TERA,
    single_attention_flops=34 * TERA,
    hopper_attention_flops=640 * TERA,
    cycles_per_s=132 * 1980 * 10**6,
    link=Link(362 * GIGA, latency_ns=4_800, hop_ns=900, tensor_ns=2_000, ramp_bytes=10 * MIB, switch_sums=True),
    host_bytes_per_s=50 * GIGA,
    workspace_bytes=_HOPPER_WORKSPACES,
    float8_flops=1364 * TERA,
    peak_flops=989 * TERA,
)
_A100 = Device(
    name="A100-80",
    kind="cuda",
    memory_bytes=int(79.15 * GIB),
    memory_bytes_per_s=1600 * GIGA,
    half_flops=268 * TERA,
    single_flops=18 * TERA,
    attention_flops=182 * TERA,
    single_attention_flops=12 * TERA,
    cycles_per_s=108 * 1410 * 10**6,
    link=Link(225 * GIGA, latency_ns=8_500, hop_ns=1_000, tensor_ns=2_000, ramp_bytes=10 * MIB),
    host_bytes_per_s=25 * GIGA,
    kernel_ns=4_500,
    workspace_bytes=_AMPERE_WORKSPACES,
    peak_flops=312 * TERA,
)
_CPU = Device(
    name="cpu",
    kind="cpu",
    memory_bytes=64 * GIB,
    memory_bytes_per_s=16 * GIGA,
    half_flops=80 * GIGA,
    single_flops=80 * GIGA,
    attention_flops=50 * GIGA,
    single_attention_flops=50 * GIGA,
    link=Link(1500 * 10**6, latency_ns=150_000, hop_ns=0, tensor_ns=60_000),
    host_bytes_per_s=16 * GIGA,
    paging_bytes_per_s=2 * GIGA,
    kernel_ns=8_000,
    launch_ns=0,
    view_ns=2_000,
    transfer_host_ns=150_000,
    tensor_host_ns=10_000,
    contention=1.0,
    retry_ns=0,
    context_bytes=0,
    communicator_bytes=0,
)


_COMPUTE_RATES = (
    *(field for field in Device.__struct_fields__ if field.endswith("_flops") and field != "peak_flops"),
    "cycles_per_s",
)


def _scaled(measured: Device, name: str, memory_gib: float, *, compute: float = 1, memory: float = 1) -> Device:
    """A part without measured curves: its measured sibling, scaled by the ratios of their specifications."""
    rates = {field: round(getattr(measured, field) * compute) for field in _COMPUTE_RATES}
    bandwidth = round(measured.memory_bytes_per_s * memory)
    return replace(measured, name=name, memory_bytes=int(memory_gib * GIB), memory_bytes_per_s=bandwidth, **rates)


def _with_link(device: Device, bytes_per_s: int) -> Device:
    return replace(device, link=replace(device.link, bytes_per_s=bytes_per_s))


# Of what a link is specified to carry, an H100 or an A100 gets this share in a copy or a collective.
_ACHIEVED = 0.8
# Without peer-to-peer copies each byte crosses PCIe twice, through buffers that the host's processor must serve.
_PCIE_SHARES = MappingProxyType({"pcie": 0.8, "pcie-host": 0.4})
# Flash attention's share of the rate of products is this on an A100. The memory-efficient kernel is a T4's best.
_ATTENTION_SHARE, _WITHOUT_FLASH = 182 / 268, 0.44


def over_pcie(device: Device, interconnect: Interconnect) -> Device:
    """The same GPU in a machine that joins its GPUs by PCIe alone."""
    bytes_per_s = round(device.host_bytes_per_s * _PCIE_SHARES[interconnect])
    return replace(device, link=Link(bytes_per_s, latency_ns=10_000, hop_ns=3_000, tensor_ns=2_000, ramp_bytes=MIB))


def pcie_kind(device: Device) -> Interconnect | None:
    """Which of the two links that `over_pcie` gives this GPU has, or None if it has another."""
    kinds: tuple[Interconnect, ...] = ("pcie", "pcie-host")
    return next((kind for kind in kinds if device.link == over_pcie(device, kind).link), None)


def _specified(part: Specification) -> Device:
    half_flops, single_flops = (round(rate * part.sustained * TERA) for rate in (part.half_tflops, part.single_tflops))
    device = replace(
        _A100 if part.capability in (7, 8) else _H100,
        name=part.name,
        memory_bytes=int(part.memory_gib * GIB),
        memory_bytes_per_s=round(part.memory_gb_per_s * _ACHIEVED) * GIGA,
        half_flops=half_flops,
        single_flops=round(single_flops * 2 / 3),
        attention_flops=round(half_flops * _ATTENTION_SHARE * (_WITHOUT_FLASH if part.capability == 7 else 1)),
        single_attention_flops=round(single_flops * 4 / 9),
        hopper_attention_flops=0,
        cycles_per_s=round(part.giga_cycles * GIGA),
        host_bytes_per_s=round(_A100.host_bytes_per_s * 2.0 ** (part.pcie - 4)),
        float8_flops=round(half_flops * _H100.float8_flops / _H100.half_flops) if part.has_float8 else 0,
        peak_flops=round(part.half_tflops * TERA),
    )
    if part.interconnect != "fabric":
        return over_pcie(device, part.interconnect)
    link = replace(device.link, bytes_per_s=round(part.fabric_gb_per_s * _ACHIEVED) * GIGA)
    return replace(device, link=replace(link, switch_sums=bool(part.capability)))


# This part runs at 500 W instead of 700 W, and dynamic power goes roughly as the square of the clock.
_CAPPED_CLOCK = (500 / 700) ** 0.5

DEVICES = MappingProxyType({
    device.name: device
    for device in (
        _H100,
        _scaled(_H100, "H100-96", 95.0, compute=_CAPPED_CLOCK, memory=2400 / 3350),
        replace(_H100, name="H200", memory_bytes=int(139.72 * GIB), memory_bytes_per_s=3700 * GIGA,
                half_flops=round(805 * SUSTAINED["H200"]) * TERA, float8_flops=1354 * TERA),
        _with_link(_scaled(_H100, "H800", 79.11), 165 * GIGA),
        # PyTorch's flash kernel and fp32 products gain only from the further multiprocessors. cuDNN's attention keeps
        # the share of the products' rate that it has on an H100.
        replace(_with_link(_scaled(_H100, "B200", 178.35, compute=148 / 132, memory=8000 / 3350), 724 * GIGA),
                half_flops=1439 * TERA, float8_flops=2788 * TERA, hopper_attention_flops=1218 * TERA,
                peak_flops=2250 * TERA),
        _A100,
        _scaled(_A100, "A100-40", 39.39, memory=1555 / 2039),
        _with_link(_scaled(_A100, "A800", 79.15), 150 * GIGA),
        *map(_specified, SPECIFICATIONS),
        _CPU,
    )
})  # fmt: skip
_BORROWED = MappingProxyType({
    "H100-96": "speeds are the H100's, scaled to its memory and its power limit",
    "H800": "speeds are the H100's, but for its link",
    "B200": "products are measured, and its other speeds are the H100's, scaled by their specifications",
    "A100-40": "speeds are the A100-80's, with its slower memory",
    "A800": "speeds are the A100-80's, with two thirds of its link",
})  # fmt: skip


def capability_of(device: Device) -> int:
    """The major number of the compute capability, or 0 for a part that is not NVIDIA's."""
    known = {part.name: part.capability for part in SPECIFICATIONS}
    return known.get(device.name, {"A": 8, "B": 10}.get(device.name[0], 9))


def assumptions_of(name: str) -> list[str]:
    """Return a note on the figures of this device that are borrowed or assumed, unless all the main ones are fitted."""
    if (part := next((part for part in SPECIFICATIONS if part.name == name), None)) is None:
        return [f"The {name}'s {_BORROWED[name]}."] if name in _BORROWED else []
    notes = [
        f"The {name}'s speeds are assumed from its specifications, and its CUDA context is another GPU's. "
        "`zrt calibrate` measures the machine at hand."
    ]
    if part.capability == 7:
        notes.append(f"The {name} has neither bf16 nor flash attention. These figures are for fp16 in place of bf16.")
    return notes + [f"The {name} runs ROCm, whose kernels are taken to allocate what CUDA's do."] * (
        not part.capability
    )


def device_named(name: str) -> Device:
    """The device that a user means by `name`, whatever its case: `h100`, `A100-80GB`, `H100-80`, `RTX 4090`."""
    folded = re.sub(r"gi?b$", "", re.sub(r"[ _]", "-", name.strip().casefold()))
    folded = re.sub(r"^(rtx-?)?(?=\d090$)", "rtx", {"h100-80": "h100", "a100": "a100-80"}.get(folded, folded))
    for known, device in DEVICES.items():
        if known.casefold() == folded:
            return device
    raise InputError(
        f"unknown GPU {name!r}: did you mean {nearest(name, DEVICES)}? Known: {', '.join(DEVICES)}. "
        "For any other, write a cluster file or run `zrt calibrate` on it"
    )


def device_like(driver_name: str, kind: DeviceKind, memory_bytes: int) -> Device:
    """The known device most like a real one: of the family in the driver's name for it, then nearest in memory."""
    of_kind = [device for device in DEVICES.values() if device.kind == kind]
    family = [device for device in of_kind if in_family(device, driver_name)]
    return min(family or of_kind, key=lambda device: abs(device.memory_bytes - memory_bytes))


def in_family(device: Device, driver_name: str) -> bool:
    """Whether the driver names a part of `device`'s family: "NVIDIA A100-SXM4-40GB" is an A100, "RTX A1000" is not."""
    family = device.name.split("-")[0]
    return device.kind == "cpu" or re.search(rf"{family}(?!\d)", driver_name.replace("RTX ", "RTX")) is not None
