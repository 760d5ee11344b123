"""Complex tensors are computed as pairs of real ones."""

import itertools
import math

import pytest
import torch
from harness import randn

FFTS = ["aten._fft_r2c.default", "aten._fft_c2r.default", "aten._fft_c2c.default"]


def crandn(*shape, dtype=torch.complex64, grad=False):
    return torch.randn(shape, dtype=dtype, requires_grad=grad)


def rotated(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[: x.shape[1], None]).flatten(3).type_as(x)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow_on_cpu)])
def test_a_rotary_embedding_is_one_kernel_in_each_pass(engine, dynamic):
    x, turns = randn(2, 9, 3, 16, dtype=torch.bfloat16, grad=True), crandn(12, 8)
    report = engine.matches_eager(rotated, x, turns, dynamic=dynamic)
    assert len(report.kernels) == 2


def arithmetic(z, w, x):
    return (
        (z * w + x) / (w - 2j),
        (z.conj() * 0.5).exp().abs(),
        torch.polar(x, x * 2).sum(0),
        -z.t(),
    )


def movement(z, w, x):
    both = torch.cat((z * 2, w[None].expand(2, -1))).roll(1, 1)[1:].reshape(-1)
    return torch.where(both.real > 0, both, both.flip(0)), torch.complex(x, x[0]).t() * z.t().mean(
        0
    )


@pytest.mark.parametrize("fn", [arithmetic, movement])
@pytest.mark.parametrize(
    "dtype", [torch.complex64, pytest.param(torch.complex128, marks=pytest.mark.slow_on_cpu)]
)
def test_values_layouts_and_gradients(engine, fn, dtype):
    args = crandn(4, 5, dtype=dtype, grad=True), crandn(5, grad=True), randn(4, 5, grad=True)
    engine.matches_eager(fn, *args, fallbacks=None, rtol=1e-5, atol=1e-5)


def test_a_filter_between_transforms(engine):
    def fn(x, gain):
        spectrum = torch.fft.rfft(x)
        return torch.fft.irfft(spectrum * gain / (spectrum.abs() + 1)), spectrum.angle()

    report = engine.matches_eager(fn, randn(3, 16), crandn(9), fallbacks=FFTS)
    assert len(report.kernels) <= 2


SPECIALS = (0.0, -0.0, 1.0, -2.5, 89.0, 1e30, math.inf, -math.inf, math.nan)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "exp", "abs", "angle", "sgn"])
def test_infinities_and_nans_are_eagers(engine, name):
    """The reference is the CPU's. CUDA's `mul` and `exp` overflow at other steps on the way."""
    op, values = getattr(torch, name), itertools.product(SPECIALS, repeat=2)
    z = torch.tensor(list(itertools.starmap(complex, values)))
    args = (z[:, None], z) if name in ("add", "sub", "mul", "div") else (z,)
    got, want = engine.compile(lambda *x: op(*x))(*engine.copies(args)).cpu(), op(*args)
    got, want = (torch.view_as_real(x) if x.is_complex() else x for x in (got, want))
    torch.testing.assert_close(got, want, equal_nan=True)


def test_results_keep_their_aliases_and_may_be_updated(cpu):
    def fn(z, x):
        z.mul_(x)
        product = z * z
        return product, torch.view_as_real(product), (z + 1).t(), z.imag

    cpu.matches_eager(fn, crandn(3, 4), randn(4), fallbacks=None)
    z = crandn(3, grad=True)
    cpu.compile(lambda z: z * 2j)(z).mul_(3).real.sum().backward()
    torch.testing.assert_close(z.grad, torch.full_like(z, -6j))
