"""Triton kernels compile for NVIDIA and AMD with no GPU present."""

import pytest
import torch
import torch.nn.functional as F
from harness import LIBRARY_PRODUCTS, Engine, randn, sample
from offline import build, widths
from torch.nn.attention import flex_attention as flex

from braze import hardware
from braze.matmul import Template

BF16 = torch.bfloat16


def mixture(x, y, ids):
    picked = F.dropout(x[ids], 0.1)
    rows = F.layer_norm(F.gelu(x + y.t()), x.shape[1:]).softmax(-1)
    exact = (x.double().sqrt() / 3 + x.abs() ** 1.3).round().long() // 7
    return picked, rows.argmax(1), x.cumsum(1), exact, x.index_put((ids,), picked, accumulate=True)


@pytest.mark.parametrize(
    ("gpu", "form", "dynamic"),
    [
        (hardware.H100, "cubin", True),
        (hardware.MI300X, "hsaco", False),
        pytest.param(hardware.H100, "cubin", False, marks=pytest.mark.slow),
        pytest.param(hardware.MI300X, "hsaco", True, marks=pytest.mark.slow),
    ],
)
def test_a_selection_compiles(gpu, form, dynamic):
    args = randn(96, 200, dtype=BF16), randn(200, 96, dtype=BF16), torch.arange(9)
    binaries = build(gpu, form, mixture, *args, dynamic=dynamic)
    assert {binary[:4] for binary in binaries} == {b"\x7fELF"}


def many_row_totals(x, turned, weights):
    """Triton 3.6 fails on this kernel unless its layout conversions stay."""
    total = x.sum(-1, True)
    scale = total + 1
    scaled = scale * weights
    product = scale * scaled.sum(-1, True)
    stepped = product + torch.arange(8, device=x.device).view(8, 1, 1) % 3
    wide = torch.add(turned, x, alpha=3), x + 1, scaled.flatten(0, 1).sum(0)
    return *wide, total, scale, product, stepped, turned.sum(-1)


def row_operands():
    turned = randn(24, 9, 8).permute(2, 1, 0)
    return randn(8, 12, 27)[:, :9, :24], turned, torch.randint(3, (9, 24)).expand(8, 9, 24)


def test_a_kernel_that_trips_an_optimisation_compiles(capfd):
    assert build(hardware.H100, "cubin", many_row_totals, *row_operands())
    assert "error" not in capfd.readouterr().err


@pytest.mark.gpu
def test_a_kernel_that_trips_an_optimisation_is_right():
    Engine("cuda").matches_eager(many_row_totals, *row_operands(), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("gpu", [hardware.H100, hardware.MI300X], ids=["sm_90", "gfx942"])
def test_attention_compiles_with_split_keys_in_listed_blocks(gpu):
    """After its first step each program has one tile left, which tripped Triton 3.6."""
    blocks = flex.create_block_mask(
        lambda b, h, i, j: j < 300, None, None, 8, 512, "cpu", (128, 256)
    )
    q, k, v = (randn(1, 2, n, 32, dtype=BF16) for n in (8, 512, 512))
    kernels = build(gpu, "cubin", lambda *x: flex.flex_attention(*x, block_mask=blocks), q, k, v)
    assert len(kernels) == 2


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda x, b: F.gelu(x + b), [(512, 3072), (3072,)]),
        (lambda x, y: x + y.t(), [(512, 512), (512, 512)]),
        (lambda x, w: F.layer_norm(x, (768,), w), [(2048, 768), (768,)]),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_accesses_are_16_bytes_wide(fn, shapes, dynamic):
    (ptx,) = build(hardware.H100, "ptx", fn, *(sample(BF16, *s) for s in shapes), dynamic=dynamic)
    assert widths(ptx) == {16}


def test_the_pieces_of_a_concatenation_are_loaded_as_vectors():
    pieces = [sample(BF16, 512, 768) for _ in range(3)]
    (ptx,) = build(hardware.H100, "ptx", lambda *pieces: torch.cat(pieces, 1), *pieces)
    assert widths(ptx) == {16}


def test_a_loop_that_writes_in_place_still_loads_ahead():
    def fn(x, w):
        y = (x @ w).sin()
        return y @ w, y.sum(0)

    args = torch.empty(65536, 512, dtype=BF16), sample(BF16, 512, 512)
    first, _ = build(hardware.H100, "ptx", fn, *args, **LIBRARY_PRODUCTS)
    assert b"cp.async.cg" in first


def test_a_persistent_product_with_several_results_still_loads_ahead():
    def fn(x, w):
        other = x @ w.T
        y = x @ w + other
        return y @ w, (y * other) @ w

    args = sample(BF16, 4096, 512), sample(BF16, 512, 512)
    tiles = {"matmul_provider": lambda *_: [Template(64, 64, 64, stages=3, tma=True)]}
    kernels = build(hardware.H100, "ptx", fn, *args, **tiles)
    assert {ptx.count(b"cp.async.bulk.tensor.2d.shared") for ptx in kernels} == {2 * 3}


def test_a_thread_takes_few_elements_of_a_very_costly_formula():
    def fn(x):
        return sum((x * k).cos() for k in range(1, 7))

    (ptx,) = build(hardware.H100, "ptx", fn, torch.empty(1 << 20, dtype=torch.float64))
    assert ptx.count(b"st.global") == 1


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_8_bit_floats_are_stored_as_vectors(dtype):
    (ptx,) = build(hardware.H100, "ptx", lambda x: x.to(dtype), torch.empty(1 << 20, dtype=BF16))
    assert min(widths(ptx)) >= 8


def test_contraction_is_off():
    (ptx,) = build(hardware.H100, "ptx", lambda x, y: x * y + x, randn(64), randn(64))
    assert b"mul.rn.f32" in ptx
    assert b"fma" not in ptx


def test_build_ahead_builds_every_variant_that_can_occur():
    def count(**settings):
        torch._dynamo.reset()
        return len(build(hardware.H100, "ptx", torch.neg, randn(64), **settings))

    assert count() == count(dynamic=True) == 1
    assert count(build_ahead=True) == 2  # aligned or not
    assert count(build_ahead=True, dynamic=True) == 8  # and 32 or 64 bits, and divisible or not


def products(x, w, bias, quantised, odd):
    dequantised = quantised.to(BF16) * bias[:, None]
    return F.gelu(F.linear(x, w, bias)), F.linear(x[8:], dequantised), odd @ odd.t()


@pytest.mark.parametrize(
    ("gpu", "template", "instruction"),
    [
        (hardware.H100, Template(64, 64, 64, tma=True), b"cp.async.bulk.tensor"),
        (hardware.MI300X, Template(64, 64, 32, splits=2), b"\x7fELF"),
        (hardware.MI300X, Template(1, 4, 64), b"\x7fELF"),
    ],
    ids=["sm_90 tma", "gfx942 split", "gfx942 vector"],
)
def test_templates_compile(gpu, template, instruction):
    args = [sample(BF16, *shape) for shape in ((72, 128), (80, 128), (80,))]
    args += sample(torch.int8, 80, 128), sample(BF16, 64, 131)
    form = "ptx" if gpu.backend == "cuda" else "hsaco"
    binaries = build(gpu, form, products, *args, matmul_provider=lambda *_: [template])
    assert sum(instruction in binary for binary in binaries) >= 3


def test_unaligned_operands_are_loaded_as_vectors():
    odd = sample(BF16, 64, 131)
    (ptx,) = build(
        hardware.H100,
        "ptx",
        lambda x: x @ x.t(),
        odd,
        matmul_provider=lambda *_: [Template(64, 64, 64, stages=1)],
    )
    assert widths(ptx) == {16}
    assert b"wgmma" in ptx


def test_small_indices_are_never_added_in_pairs():
    """ptxas lost the 1 of one such sum, so that a max pool's gradient went to the wrong rows."""

    def fn(x, grad, places):
        return torch.ops.aten.adaptive_max_pool2d_backward(grad, x, places)

    args = randn(2, 3, 9, 10), randn(2, 3, 4, 3), torch.zeros(2, 3, 4, 3, dtype=torch.int64)
    (ptx,) = build(hardware.H100, "ptx", fn, *args)
    assert b"add.s16 a0" in ptx and b"16x2" not in ptx
