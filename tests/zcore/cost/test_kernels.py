import random
import statistics

import pytest
from msgspec.structs import replace

from measured import measured_rows
from zcore.cost.devices import DEVICES, SUSTAINED
from zcore.cost.kernels import copy_ns, host_ns, op_ns
from zcore.graph.ir import Op

H100, CPU = DEVICES["H100"], DEVICES["cpu"]


def gemm(m, n, k, dtype="bfloat16"):
    moved_bytes = (2 if dtype == "bfloat16" else 4) * (m * k + k * n + m * n)
    work = {"dims": (1, m, n, k), "flops": 2 * m * n * k, "moved_bytes": moved_bytes}
    return Op("aten.mm", "forward", kernel="gemm", dtype=dtype, **work)


def attention(batch, heads, key_heads, seq, head_size, *, causal=True, name="flash", kernel="attention"):
    dims = (batch, heads, key_heads, seq, seq, head_size, int(causal))
    moved_bytes = 4 * batch * (heads + key_heads) * seq * head_size
    flops = 4 * batch * heads * seq * seq * head_size
    return Op(name, "forward", kernel=kernel, dtype="bfloat16", dims=dims, flops=flops, moved_bytes=moved_bytes)


def gemm_errors(table, device, least_side):
    cool = replace(DEVICES[device], half_flops=round(DEVICES[device].half_flops / SUSTAINED.get(device, 1)))
    for row in measured_rows(f"kernels/{table}_gemm_bf16.csv"):
        sides = [int(row[side]) for side in "mnk"]
        if min(sides) >= least_side:
            yield abs(op_ns(gemm(*sides), cool) / 1000 / float(row["time_us"]) - 1)


def attention_errors(table, device, least_seq):
    for row in measured_rows(f"kernels/{table}_attention_fwd_bf16.csv"):
        shape = [int(row[key]) for key in ("batch", "heads", "kv_heads", "seq_len", "head_dim")]
        if int(row["seq_len"]) >= least_seq:
            op = attention(*shape, name="flash_attn_3.fwd")
            yield abs(op_ns(op, DEVICES[device]) / 1000 / float(row["time_us"]) - 1)


def median_and_ninetieth(errors):
    deciles = statistics.quantiles(errors, n=10)
    return deciles[4], deciles[8]


@pytest.mark.parametrize(
    ("errors", "table", "device", "least", "median", "ninetieth"),
    [
        (gemm_errors, "h100", "H100", 1024, 0.05, 0.13),
        (gemm_errors, "h200", "H200", 1024, 0.06, 0.13),
        (gemm_errors, "a100", "A100-80", 1024, 0.08, 0.18),
        (gemm_errors, "h100", "H100", 0, 0.07, 0.24),
        (gemm_errors, "h200", "H200", 0, 0.08, 0.22),
        (gemm_errors, "a100", "A100-80", 0, 0.13, 0.32),
        (attention_errors, "h100", "H100", 2048, 0.06, 0.15),
        (attention_errors, "h200", "H200", 2048, 0.06, 0.15),
        (attention_errors, "a100", "A100-80", 2048, 0.03, 0.09),
        (attention_errors, "h100", "H100", 0, 0.07, 0.22),
        (attention_errors, "h200", "H200", 0, 0.07, 0.22),
        (attention_errors, "a100", "A100-80", 0, 0.04, 0.14),
    ],
)
def test_kernel_times_follow_the_measured_curves(errors, table, device, least, median, ninetieth):
    found_median, found_ninetieth = median_and_ninetieth(errors(table, device, least))
    print(f"{errors.__name__} {device} from {least}: median {found_median:.1%}, 90th percentile {found_ninetieth:.1%}")
    assert found_median <= median
    assert found_ninetieth <= ninetieth


@pytest.mark.parametrize(("device", "peak_tflops"), [("H100", 989), ("H200", 989), ("A100-80", 312)])
def test_no_product_beats_the_datasheet_and_none_gets_faster_by_growing(device, peak_tflops):
    rng = random.Random(0)
    for _ in range(300):
        sides = [rng.randint(1, 2 ** rng.randint(1, 16)) for _ in range(3)]
        time_ns = op_ns(gemm(*sides), DEVICES[device])
        assert gemm(*sides).flops / time_ns / 1000 < peak_tflops
        sides[rng.randrange(3)] += rng.randint(1, 500)
        assert op_ns(gemm(*sides), DEVICES[device]) >= time_ns


def test_fp32_products_do_not_use_the_tensor_cores():
    op = gemm(8192, 8192, 8192, "float32")
    assert 40 < op.flops / op_ns(op, H100) / 1000 < 67


def test_pytorchs_own_attention_on_an_h100_runs_at_its_published_rate():
    """pytorch/benchmark pull request 2296: 288 to 304 TFLOP/s for SDPA at head size 128."""
    op = attention(128, 8, 8, 4096, 128, causal=False)
    assert op.flops / op_ns(op, H100) / 1000 == pytest.approx(298, rel=0.05)


def test_a_causal_mask_nearly_halves_attention_and_backward_takes_nearly_three_times_as_long():
    """In a step of four layers at 8,192 tokens, an H100 spent 7.44 ms in the forward kernel and 21.45 in backward."""
    shape = (4, 32, 8, 16384, 128)
    causal_ns = op_ns(attention(*shape), H100)
    assert op_ns(attention(*shape, causal=False), H100) / causal_ns == pytest.approx(2, rel=0.02)
    assert op_ns(attention(*shape, kernel="attention-backward"), H100) / causal_ns == pytest.approx(
        21.45 / 7.44, rel=0.02
    )


def test_an_elementwise_op_costs_what_a_copy_of_its_bytes_does():
    op = Op("aten.add", "forward", kernel="memory", moved_bytes=2_750_000_000)
    assert op_ns(op, H100) == copy_ns(op.moved_bytes, H100) == 1_000_000 + H100.kernel_ns


def test_a_view_costs_the_host_only_and_a_cpu_has_no_separate_host():
    view, product = Op("aten.view", "forward"), gemm(64, 64, 64)
    assert op_ns(view, H100) == 0 < host_ns(view, H100) < host_ns(product, H100)
    assert host_ns(view, CPU) == host_ns(product, CPU) == 0 < op_ns(view, CPU)


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
def test_empty_tensors_and_missing_shapes_still_get_a_time(device):
    shapeless = Op("custom", "forward", kernel="attention", flops=10**12)
    assert op_ns(gemm(0, 0, 0), device) > 0
    assert op_ns(attention(0, 0, 0, 0, 0), device) > 0
    assert op_ns(shapeless, device) > 10**6


def test_only_a_cpu_pays_for_the_pages_of_a_large_new_output():
    in_place = Op("aten.mul_", "forward", reads=(0,), writes=(0,), kernel="memory", moved_bytes=2 * 10**9)
    fresh = Op("aten.mul", "forward", reads=(0,), creates=(1,), kernel="memory", moved_bytes=2 * 10**9)
    assert op_ns(fresh, CPU) - op_ns(in_place, CPU) == 10**18 // CPU.paging_bytes_per_s
    assert op_ns(fresh, H100) == op_ns(in_place, H100)


def test_an_upcast_on_an_a100_takes_its_published_time():
    """pytorch/pytorch pull request 195542: 362 us for 2**26 elements of bf16, where their bytes would take 252."""
    op = Op("aten._to_copy", "forward", kernel="memory", dims=(2**26,), moved_bytes=6 * 2**26)
    assert op_ns(op, DEVICES["A100-80"]) == pytest.approx(362_000, rel=0.03)
    assert op_ns(op, CPU) == op_ns(replace(op, dims=()), CPU)


def test_an_odd_vocabulary_costs_gpt2_its_published_time_on_an_a100():
    """rasbt/LLMs-from-scratch, ch05/10: padding it from 50,257 takes training from 112,046 to 127,345 tokens/s."""
    tokens, a100 = 8192, DEVICES["A100-80"]
    head = [gemm(tokens, 50257, 768), gemm(tokens, 768, 50257), gemm(50257, 768, tokens)]
    lost_ns = sum(op_ns(replace(op, unaligned=True), a100) - op_ns(op, a100) for op in head)
    assert lost_ns / tokens == pytest.approx(1e9 / 112_046 - 1e9 / 127_345, rel=0.05)


def test_a_large_float8_product_on_an_h100_runs_near_its_published_rate():
    """stas00/ml-engineering sustains 1,364 TFLOP/s in float8, against 786 in bf16."""
    half = gemm(8192, 8192, 8192)
    eighth = replace(half, dtype="float8_e4m3fn")
    assert op_ns(half, H100) / op_ns(eighth, H100) == pytest.approx(1364 / 786, rel=0.05)


@pytest.mark.parametrize(
    ("shape", "forward_us", "backward_us"),
    [
        ((4, 8, 4096, 256), 4114, 35965),
        ((1, 16, 8192, 256), 8363, 71532),
        ((1, 16, 4096, 192), 1832, 16208),
        ((1, 32, 8192, 128), 8197, 22529),
        ((1, 64, 4096, 64), 2991, 7160),
    ],
)
def test_the_memory_efficient_kernel_takes_the_time_that_an_h100_measured(shape, forward_us, backward_us):
    """These are means of three calls with a mask, in bf16 under torch 2.11."""
    batch, heads, tokens, size = shape
    dims = (batch, heads, heads, tokens, tokens, size, 0)
    for kernel, measured_us in (("attention", forward_us), ("attention-backward", backward_us)):
        op = Op("aten._scaled_dot_product_efficient_attention", "forward", kernel=kernel, dtype="bfloat16", dims=dims)
        assert op_ns(op, H100) == pytest.approx(1000 * measured_us, rel=0.25)
