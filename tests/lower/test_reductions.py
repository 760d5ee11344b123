import math

import pytest
import torch
from cases import REAL, channels_last, check, each_dtype, supported
from harness import randn, sample
from torch.linalg import vector_norm

EXACT = [
    torch.max, torch.min, torch.argmax, torch.argmin, torch.any, torch.all, torch.count_nonzero,
    lambda x: x.amax(-1),
    lambda x: x.amin((0, -1), keepdim=True),
    lambda x: tuple(x.max(-1)),
    lambda x: tuple(x.min(0, keepdim=True)),
    lambda x: x.argmax(-1, keepdim=True),
    lambda x: x.argmin(0),
    lambda x: tuple(x.aminmax(dim=-1)),
    lambda x: (x.any(-1), x.all(-1)),
    lambda x: (x.any((0, -1)), x.all((0, -1), keepdim=True)),
    lambda x: x.count_nonzero((0, -1)),
]  # fmt: skip
SUMS = [
    torch.sum, torch.mean, torch.nansum,
    lambda x: x.sum(-1),
    lambda x: x.sum((0, -1), keepdim=True),
    lambda x: x.sum(0, dtype=torch.float64),
    lambda x: x.mean(-1, keepdim=True),
    lambda x: x.prod(0),
    lambda x: x[0, 0, :3].prod(),
    lambda x: x.logsumexp(-1),
]  # fmt: skip
STATISTICS = [
    torch.var,
    lambda x: x.std(-1),
    lambda x: torch.var_mean(x, (0, 1), correction=0, keepdim=True),
    lambda x: torch.std_mean(x, -1, correction=2),
    *(lambda x, p=p: vector_norm(x, p, -1) for p in (2, 1, 0, 3, -1, math.inf, -math.inf)),
]
SCANS = [lambda x: x.cumsum(-1), lambda x: x.cumsum(0), lambda x: x.cumprod(1)]


@each_dtype(*REAL)
def test_every_dtype(engine, dtype):
    x = sample(dtype, 3, 2, 19)
    if dtype.is_floating_point:  # sums of these are exact in any order and precision
        x = x.round()
    # Eager rounds the intermediates of a half-precision `logsumexp`.
    ops = EXACT + (SUMS[:-1] if dtype.itemsize == 2 else SUMS) + SCANS
    in_aten = ["aten.cumprod.default"] if dtype.is_floating_point and engine.name != "c" else []
    check(engine, supported(engine, ops, x), x, fallbacks=in_aten)


@pytest.mark.parametrize("shape", [(400_000,), (300, 5)], ids=str)
def test_a_running_product_that_vanishes_stays_zero(engine, shape):
    """Multiplied in groups, the rest would overflow, and zero times that is NaN."""
    x = torch.full(shape, 1e6)
    x[:70] = 1e-6
    in_aten = [] if engine.name == "c" else ["aten.cumprod.default"]
    engine.matches_eager(lambda x: x.cumprod(0), x, fallbacks=in_aten)


def test_nans_infinities_and_ties(engine):
    x = torch.randint(0, 3, (3, 2, 37)).float()
    x[0, 0, [5, 20]] = math.nan
    x[0, 1] = -math.inf
    x[1, 0, [3, 33]] = math.inf
    check(engine, EXACT + SUMS + SCANS[:1] + STATISTICS[-2:], x)


def test_gradients(engine):
    ops = [torch.max, *EXACT[7:11], *SUMS[:7], SUMS[-1], *STATISTICS, *SCANS[:2]]
    check(engine, ops, randn(3, 2, 19, grad=True))


@each_dtype(torch.bfloat16, torch.float64)
def test_statistics(engine, dtype):
    check(engine, STATISTICS, sample(dtype, 3, 2, 19))


def test_variance_is_accurate_far_from_zero(engine):
    x = randn(3, 300) + 1000
    got = engine.compile(lambda x: x.var(1))(x.to(engine.device))
    torch.testing.assert_close(got.cpu(), x.double().var(1).float())


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
def test_a_single_element(engine, shape):
    ops = [*EXACT[:8], torch.sum, torch.mean, lambda x: x.cumsum(0), lambda x: tuple(x.max(0))]
    check(engine, ops, randn(*shape))


def test_strided_inputs(engine):
    ops = [torch.argmax, lambda x: x.sum(1), lambda x: x.mean((2, 3)), lambda x: x.amax((0, 2))]
    check(engine, ops, channels_last(randn(2, 19, 3, 5))[:, 1:])


def test_symbolic_sizes(engine):
    ops = [torch.argmax, *EXACT[7:11], *SUMS[:7], *STATISTICS[:5], *SCANS[:2]]
    check(engine, ops, randn(3, 4, 19), then=[(randn(2, 5, 70),)], dynamic=True)


def test_long_rows_and_columns(native):
    ops = [
        torch.sum,
        torch.argmax,
        lambda x: x.sum(0),
        lambda x: x.argmin(1),
        lambda x: x.cumsum(1),
    ]
    x = torch.randint(-9, 9, (5, 70001)).float()
    check(native, ops, x)
    check(native, ops, x.t().contiguous())


def test_a_column_of_equal_terms_sums_without_drift(cpu):
    """Equal terms round the same way each time: added one by one, they drift."""
    x = (torch.rand(48) + 1).expand(256, 48).contiguous()
    total = cpu.compile(lambda x: x.sum(0))(x)
    torch.testing.assert_close(total, x[0] * 256, rtol=10 * torch.finfo().eps, atol=0)


MAXIMA = {
    "scaled": lambda x: (x * 1.3).amin(1),
    "norm": lambda x: torch.layer_norm(x, (40,)).amax(-1),
    "transposed": lambda x: (x * 1.3).mT.max(),
}


@pytest.mark.parametrize("name", MAXIMA)
def test_the_gradient_of_a_16_bit_maximum_finds_its_place(engine, name):
    x = randn(3, 12, 40, dtype=torch.bfloat16, grad=True)
    engine.matches_eager(MAXIMA[name], x, rtol=2e-2, atol=2e-2)


def test_a_comparison_sees_16_bit_operands_rounded(engine):
    def fn(x):
        y = x * 1.3
        top = y.amax(-1, True)
        return top, y == top, (x * 3e4).isinf()

    engine.matches_eager(fn, randn(36, 40, dtype=torch.float16))


def test_running_extremes_give_the_last_of_ties_and_of_nans(gpu):
    values = torch.tensor([1.0, 2.0, -1.0, 0.0, -0.0, math.inf, -math.inf, math.nan])
    x = values[torch.multinomial(torch.tensor([9.0] * 5 + [1.0] * 3), 200, True)].view(8, 25)
    gpu.matches_eager(lambda x: (x.cummax(1), x.cummin(0), (x > 1).cummax(-1)), x)


@pytest.mark.parametrize("p", [1.0, 2.0])
def test_distances_between_points_and_their_gradients(engine, p):
    x, y = randn(2, 7, 11, grad=True), randn(9, 11, grad=True)
    y.detach()[0] = x.detach()[0, 0]
    engine.matches_eager(lambda x, y: torch.cdist(x, y, p), x, y, rtol=1e-5, atol=1e-5)
