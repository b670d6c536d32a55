"""How long one op takes: matrix products and attention by shape, everything else by the bytes it moves."""

from zcore.cost.devices import TERA, Device
from zcore.errors import InputError
from zcore.graph.ir import DTYPE_BYTES, FLOAT8_DTYPES, Op
from zcore.units import MIB, NS_PER_S, round_up

# Loading a tile's first operands and storing its result cost as much as this many steps along the inner dimension.
GEMM_RAMP = 160
# Starting a block of queries costs as much as this many more keys. Hopper's kernels have larger tiles, and pay more.
ATTENTION_RAMP = 210
HOPPER_ATTENTION_RAMP = 470
# The softmax of one score costs as much as this many more elements of head size.
SOFTMAX_WIDTH = 32
# The fixed cost of an attention call is that of this many empty kernels.
ATTENTION_KERNELS = 5
# Attention's backward has five matrix products against the forward's two, since it computes the scores again.
BACKWARD_WORK = 2.5
# PyTorch's flash kernel also sums the queries' gradient through memory, and takes this many times its forward's time.
FLASH_BACKWARD_WORK = 2.9
# Flash attention computes whole tiles of queries, and pads the head size.
QUERY_TILE, HEAD_TILE = 128, 32
# The memory-efficient kernel's speed, as a share of flash attention's.
EFFICIENT_SHARE = 0.44
# Above a head size of 128, its backward no longer keeps its sums in registers, and takes this many times as long.
WIDE_EFFICIENT_SLOWDOWN = 4
# Without vectorised loads, a multiprocessor handles this many elements, or FLOPs of a product, in one cycle.
ELEMENTS_PER_CYCLE = 1.21
UNALIGNED_FLOPS_PER_CYCLE = 820
# For an unaligned product, cuBLAS gives a newer GPU a kernel that was written for Turing, and that goes no faster.
MOST_UNALIGNED_FLOPS = 125 * TERA
# A transposing op fetches a whole sector of memory for each element that it reads.
TRANSPOSED_ELEMENTS_PER_CYCLE = 0.53
# Fused AdamW reads or writes each weight's share of four tensors seven times. In bf16 its arithmetic takes longer.
ADAM_ACCESSES, ADAM_ELEMENTS_PER_CYCLE = 7, 0.58
# bitsandbytes' Python takes the host as long as this many launches, for each kernel that dequantises.
DEQUANTIZE_LAUNCHES = 15
# glibc maps an allocation of this size afresh every time, so each of its pages faults. Smaller ones come from its heap.
FRESH_PAGES_BYTES = 32 * MIB

_HOST_READS = ("aten._local_scalar_dense.", "aten.nonzero.", "aten.masked_select.", "aten.equal.", "aten._unique")
_HALF = frozenset(("bfloat16", "float16"))


def op_ns(op: Op, device: Device) -> int:
    """Return how long `op` occupies the device. On a CPU that includes the host's time."""
    if op.device_ns is not None:
        return op.device_ns
    kernel = op.kernel
    if kernel == "none":
        return device.view_ns if device.kind == "cpu" and op.name != "free" else 0
    seconds = op.moved_bytes / device.memory_bytes_per_s
    if kernel in ("attention", "attention-backward") and len(op.dims) == 7:
        return ATTENTION_KERNELS * device.kernel_ns + round(max(seconds, _attention_seconds(op, device)) * NS_PER_S)
    if op.flops:
        seconds = max(seconds, _product_seconds(op, device))
    elif kernel == "memory" and device.cycles_per_s:
        seconds = max(seconds, _cycles(op) / device.cycles_per_s)
    if device.paging_bytes_per_s and op.creates and (output_bytes := _output_bytes(op)) >= FRESH_PAGES_BYTES:
        seconds += output_bytes / device.paging_bytes_per_s
    return device.kernel_ns + round(seconds * NS_PER_S)


def host_ns(op: Op, device: Device) -> int:
    """Return how long the host takes to issue `op`, which it does without waiting for the device."""
    if op.host_ns is not None:
        return op.host_ns
    if device.kind == "cpu" or op.name == "free":
        return 0
    if op.collective and op.collective.axis:
        return device.transfer_host_ns
    if op.name.startswith("zeroplan.dequantize."):
        return DEQUANTIZE_LAUNCHES * device.launch_ns
    return device.view_ns if op.kernel == "none" and not blocks_host(op) else device.launch_ns


def blocks_host(op: Op) -> bool:
    """Whether the host must wait for the device to finish this op, because it reads a value or a shape from it."""
    return op.name.startswith(_HOST_READS)


def copy_ns(moved_bytes: int, device: Device) -> int:
    """Return the time of one kernel that reads and writes `moved_bytes` in all."""
    return device.kernel_ns + moved_bytes * NS_PER_S // device.memory_bytes_per_s if moved_bytes else 0


def require_float8(device: Device) -> None:
    """A CPU emulates float8 products, and PyTorch refuses them on a GPU that has none."""
    if device.kind == "cuda" and not device.float8_flops:
        raise InputError(
            f"the {device.name} has no float8 products, which came with NVIDIA's Ada and Hopper and AMD's MI300: "
            "choose a newer GPU, or train without float8. A cluster file gives a GPU's float8 rate as gemm_fp8"
        )


def _cycles(op: Op) -> float:
    """Return the multiprocessor cycles of an element-wise op that may be too slow to keep the memory busy."""
    if op.dims:
        return op.dims[0] / (TRANSPOSED_ELEMENTS_PER_CYCLE if op.unaligned else ELEMENTS_PER_CYCLE)
    if "_fused_adam" in op.name:
        return op.moved_bytes / (ADAM_ACCESSES * DTYPE_BYTES.get(op.dtype, 4) * ADAM_ELEMENTS_PER_CYCLE)
    return 0


def _output_bytes(op: Op) -> int:
    if op.kernel == "gemm" and len(op.dims) == 4:
        return op.dims[0] * op.dims[1] * op.dims[2] * DTYPE_BYTES.get(op.dtype, 4)
    return op.moved_bytes // (len(op.reads) + 1)


def _product_seconds(op: Op, device: Device) -> float:
    flops = op.flops
    if op.kernel == "gemm" and len(op.dims) == 4 and device.kind == "cuda":
        batch, m, n, _ = op.dims
        flops += 2 * batch * m * n * GEMM_RAMP
    if op.dtype in FLOAT8_DTYPES:
        return flops / (device.float8_flops or device.half_flops)
    if op.dtype in _HALF:
        narrow_flops = min(UNALIGNED_FLOPS_PER_CYCLE * device.cycles_per_s, MOST_UNALIGNED_FLOPS) * op.unaligned
        return flops / min(device.half_flops, narrow_flops or device.half_flops)
    # Unless a script says otherwise, PyTorch lets cuDNN use TF32, but not cuBLAS.
    if op.dtype == "tfloat32" or (op.kernel == "convolution" and op.dtype == "float32" and device.kind == "cuda"):
        return 2 * flops / device.half_flops
    return flops / device.single_flops * (2 if op.dtype == "float64" else 1)


def _attention_seconds(op: Op, device: Device) -> float:
    batch, heads, _, queries, keys, head_size, causal = op.dims
    backward_work = BACKWARD_WORK
    if op.dtype not in _HALF:
        rate, ramp = device.single_attention_flops, ATTENTION_RAMP
    elif device.hopper_attention_flops and ("cudnn" in op.name or "flash_attn_3" in op.name):
        rate, ramp = device.hopper_attention_flops, HOPPER_ATTENTION_RAMP
    else:
        rate, ramp = device.attention_flops, ATTENTION_RAMP
        if "efficient" in op.name:
            rate = round(rate * EFFICIENT_SHARE)
            backward_work *= WIDE_EFFICIENT_SLOWDOWN if head_size > 128 else 1
        elif device.kind == "cuda":
            backward_work = FLASH_BACKWARD_WORK
    keys_seen = keys - min(queries, keys) / 2 if causal else keys
    if device.kind == "cuda":
        queries, head_size = round_up(queries, QUERY_TILE), round_up(head_size, HEAD_TILE)
    width = (head_size + SOFTMAX_WIDTH) * 128 / (128 + SOFTMAX_WIDTH)
    flops = 4 * batch * heads * queries * (keys_seen + min(ramp, keys)) * width
    return flops / rate * (backward_work if op.kernel == "attention-backward" else 1)
