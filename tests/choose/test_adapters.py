"""Float32 products on the matrix units, and the low-rank adapters that need them most."""

import math

import pytest
import torch
from multiplying import BF16, forced, layouts, run_as, whole

from braze.fuse import narrowing, widening
from braze.matmul import Template, Vendor

PARTS = Template(64, 16, 32, in_parts=True)


@pytest.fixture(autouse=True)
def small_tensors_count(monkeypatch):
    monkeypatch.setattr(narrowing, "SMALLEST", 0)
    monkeypatch.setattr(widening, "SMALLEST", 0)


def product(gpu, a, b):
    compiled = gpu.compile(lambda a, b: a.float() @ b.float(), options=forced(PARTS))
    return compiled(*gpu.copies((a, b))).cpu()


def test_any_layout_with_ragged_tiles(gpu):
    m, k, n = 70, 45, 19
    args = (whole(*shape, dtype=torch.float32) for shape in ((m, k), (k, n), (k, m), (n, k)))
    run_as(PARTS, gpu, layouts, *args)


@pytest.mark.parametrize("terms", [16, 700])
@pytest.mark.parametrize("narrow", ["", "a", "b"])
def test_parts_are_as_accurate_as_the_library(gpu, terms, narrow):
    """Positive terms show any rounding that always goes one way."""
    a, b = torch.rand(96, terms), torch.rand(terms, 16)
    a, b = a.bfloat16() if narrow == "a" else a, b.bfloat16() if narrow == "b" else b
    exact, (left, right) = a.double() @ b.double(), gpu.copies((a.float(), b.float()))
    error, eagers = ((x - exact).norm() for x in (product(gpu, a, b), (left @ right).cpu()))
    assert error < max(1.1 * eagers, exact.norm() * 2**-23)


def test_every_bit_of_every_magnitude_is_kept(gpu):
    x = torch.randint(-(2**31), 2**31, (64, 16)).int().view(torch.float32).nan_to_num(0)
    x[0, :3] = torch.tensor([2.0**-149, 2.0**-126 - 2.0**-149, torch.finfo().max])
    assert torch.equal(product(gpu, x, torch.eye(16)), x)
    torch._dynamo.reset()
    assert torch.equal(product(gpu, torch.eye(64, dtype=BF16), x), x)


@pytest.mark.parametrize("terms", [16, 80])
def test_sums_near_the_largest_float_are_as_accurate(gpu, terms):
    a, b = torch.zeros(64, terms), torch.full((terms, 16), 1.99999)
    a[:, -1] = torch.linspace(1e37, 1.7e38, 64)
    torch.testing.assert_close(product(gpu, a, b), a @ b, rtol=3e-7, atol=0)


def test_infinities_and_nan_are_eagers(gpu):
    a, b = whole(64, 16, dtype=torch.float32) / 3, whole(16, 16, dtype=torch.float32)
    a[0, 0], a[1, :2], a[2, 3], b[5, 5] = math.inf, math.inf, math.nan, -math.inf
    a.view(torch.int32)[3, 1] = 0x7F800001  # a NaN whose first 16 bits are an infinity's
    run_as(PARTS, gpu, torch.mm, a, b)


def adapted(x, weights, downs, ups):
    """As peft does it. A norm reads the first sum, and gating the two others."""
    pairs = zip(weights, downs, ups, strict=True)
    q, gate, up = ((x @ w.T + x.float() @ a.T @ b.T * 0.5).bfloat16() for w, a, b in pairs)
    return q.float().square().sum(1), gate.relu() * up


def adapters(grad):
    shapes = (16, 72), (80, 16)
    downs, ups = ([whole(*x, dtype=torch.float32, grad=grad) for _ in range(3)] for x in shapes)
    return whole(96, 72), [whole(80, 72) for _ in range(3)], downs, ups


def test_an_adapter_stores_no_float32_of_the_models_width(gpu):
    graphs = []
    options = {"matmul_provider": lambda p, *_: [Vendor() if p.a.dtype is BF16 else PARTS]}
    gpu.agree(gpu.compile(adapted, graphs, options=options), adapted, adapters(False))
    written = [value for step in graphs[0].plan.steps for value in step.writes]
    assert max(value.bytes for value in written) == 96 * 80 * 2


@pytest.mark.parametrize("choice", [PARTS, Vendor()], ids=["template", "library"])
def test_an_adapters_gradients(gpu, choice):
    options = {"matmul_provider": lambda p, *_: [Vendor() if p.a.dtype is BF16 else choice]}
    args = adapters(True)
    got = torch.autograd.grad(
        gpu.compile(adapted, options=options)(*(own := gpu.copies(args)))[0].sum(), own[2][0]
    )
    want = torch.autograd.grad(adapted(*args)[0].sum(), args[2][0])
    torch.testing.assert_close(got[0].cpu(), want[0])


def test_overlapping_windows_of_a_result_are_each_rounded_with_their_own_addend(gpu):
    def fn(a, b, base):
        return ((a @ b).unfold(1, 16, 8) + base).bfloat16().float().square().sum(2)

    shapes = (64, 16), (16, 40), (64, 4, 16)
    run_as(PARTS, gpu, fn, *(whole(*shape, dtype=torch.float32) for shape in shapes))


def test_a_copy_of_what_is_overwritten_later_is_kept(gpu):
    def fn(x, a, b):
        wide = x.float()
        first = wide @ a
        x[:8] += 1
        return first, wide @ b

    a, b = (whole(32, 16, dtype=torch.float32) for _ in "ab")
    run_as(PARTS, gpu, fn, whole(64, 32), a, b)
