import operator

import pytest
import torch
from cases import (
    FLOATS,
    INTEGERS,
    REAL,
    SPECIAL,
    channels_last,
    check,
    each_dtype,
    raises_like_eager,
    supported,
)
from harness import HALVES, randn, sample

aten = torch.ops.aten


def named(names):
    return [getattr(torch, name) for name in names.split()]


MATH = [
    *named("sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh"),
    *named("tanh asinh acosh atanh erf erfc lgamma reciprocal deg2rad rad2deg sinc"),
    torch.special.entr,
]
UNARY = [
    *named("abs neg floor ceil trunc round frac sign sgn isnan isinf isposinf isneginf signbit"),
    *named("logical_not bitwise_not nan_to_num"),
    lambda x: x.nan_to_num(1.0, 2.0, -3.0),
    lambda x: x.clamp(1, 5),
    lambda x: x.clamp(max=2),
    lambda x: x.clamp_min(1),
    lambda x: x.clamp_max(1),
    lambda x: x**2,
    lambda x: x**3,
]
COMPARISONS = named("eq ne lt le gt ge")
BITS = named("bitwise_and bitwise_or bitwise_xor")
SHIFTS = named("bitwise_left_shift bitwise_right_shift")
BINARY = [
    *COMPARISONS,
    *BITS,
    *named("add sub mul div rsub maximum minimum fmax fmin copysign heaviside"),
    *named("logical_and logical_or logical_xor clamp_min clamp_max"),
    lambda x, y: torch.where(x > y, x, y),
    lambda x, y: x.masked_fill(x > y, 1),
    lambda x, y: x.masked_fill(x > y, y.flatten()[0]),
    lambda x, y: x.clamp(y, x),
]
BINARY_MATH = [
    *named("atan2 hypot xlogy logaddexp logaddexp2 pow"),
    torch.special.xlog1py,
    lambda x, y: torch.add(x, y, alpha=2),
    lambda x, y: torch.sub(x, y, alpha=4),
]
DIVISIONS = [
    *named("fmod remainder floor_divide"),
    lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    lambda x, y: torch.div(x, y, rounding_mode="floor"),
]


def with_special(dtype, n=24):
    x = sample(dtype, n)
    return torch.cat([SPECIAL.to(dtype), x]) if dtype.is_floating_point else x


@each_dtype(torch.int32, *FLOATS)
def test_math_functions(engine, dtype):
    x = with_special(dtype) if dtype.is_floating_point else sample(dtype, 37) // 10
    check(engine, MATH, x)


@each_dtype(*REAL)
def test_unary_ops(engine, dtype):
    x = with_special(dtype, 38)
    check(engine, supported(engine, UNARY, x), x)


@each_dtype(*REAL)
def test_binary_ops_on_every_pair(engine, dtype):
    x = with_special(dtype, 6 if dtype.is_floating_point else 19)
    check(engine, supported(engine, BINARY, x[:, None], x), x[:, None], x)


@each_dtype(*FLOATS)
def test_binary_math_on_every_pair(engine, dtype):
    x = with_special(dtype, 6)
    check(engine, BINARY_MATH, x[:, None], x.clone())


@each_dtype(*INTEGERS, torch.float32, torch.float64)
def test_divisions_round_as_in_eager(engine, dtype):
    x = with_special(dtype, 19)
    y = x if dtype.is_floating_point else torch.cat([x[x != 0], torch.tensor([1, -1]).to(dtype)])
    check(engine, DIVISIONS, x[:, None], y)


def test_a_divisor_may_reach_zero_past_the_end_of_its_loop(engine):
    engine.matches_eager(lambda x: x // torch.arange(7, 0, -1, device=x.device), torch.arange(7))


def test_integer_division_by_zero_raises(cpu):
    for op in DIVISIONS:
        raises_like_eager(cpu, lambda x, y, op=op: op(x, y), torch.arange(5), torch.arange(5))


@each_dtype(*INTEGERS)
def test_integers_wrap_and_shift(engine, dtype):
    ops = [
        *SHIFTS,
        operator.lshift,
        operator.rshift,
        lambda x, n: (x * x * 77 + x) // 3,
        lambda x, n: x ** n.abs(),
        lambda x, n: 3 ** n.abs(),
        lambda x, n: torch.add(x, n, alpha=3),
    ]
    counts = torch.tensor([0, 1, 2, 5, 7, 8, 15, 16, 31, 32, 63, 64, 70]).to(dtype)
    check(engine, ops, sample(dtype, 7, 1), counts)


def test_python_numbers_on_either_side(engine):
    arithmetic = "add sub mul div rsub copysign fmod remainder floor_divide eq ne lt le gt ge"
    ops = [
        *(lambda x, n, op=op: getattr(aten, op).Scalar(x, 1.5) for op in arithmetic.split()),
        *(lambda x, n, op=op: (op(n, 3), op(3, n)) for op in (*BITS, *SHIFTS)),
        *(lambda x, n, p=p: x**p for p in (0, 1, 0.5, -0.5, -1, -2, 1.7, 5)),
        lambda x, n: (n << 2, n >> 1, n / 4, n * 0.5, n > 2.5, n // -3, n % -3),
        lambda x, n: (2 - x, 2 / x, 2**x, torch.remainder(7, x)),
        lambda x, n: aten.div.Scalar_mode(x, 0.75, rounding_mode="floor"),
        lambda x, n: (torch.xlogy(x, 2.0), torch.xlogy(2.0, x)),
        lambda x, n: (torch.special.xlog1py(x, 2.0), torch.special.xlog1py(2.0, x)),
        lambda x, n: (x.round(decimals=2), (x * 100).round(decimals=-1)),
    ]
    check(engine, ops, with_special(torch.float32), torch.arange(37) % 9)


def test_the_sign_of_zero_survives(engine):
    ops = [
        *named("neg abs floor ceil trunc round sqrt sin tanh expm1 log1p"),
        lambda x: x + 0.0,
        lambda x: x * -1,
        lambda x: 0.0 - x,
        lambda x: x.fmod(1.0),
    ]
    signed = [lambda x, op=op: (1 / op(x)).sign() for op in ops]
    check(engine, signed, torch.tensor([0.0, -0.0, 0.25, -0.25, 2.0]))


def test_type_promotion(engine):
    def mixed(*xs):
        pairs = [(x, y) for k, x in enumerate(xs) for y in xs[:k]]
        return [x + y for x, y in pairs], [(x * y[0], x[0] < y) for x, y in pairs[::4]]

    engine.matches_eager(mixed, *(sample(dtype, 19) for dtype in REAL))


@each_dtype(*REAL)
def test_casts(engine, dtype):
    x = sample(dtype, 37)
    x = x.abs() * 9 if dtype.is_floating_point else x
    check(engine, [lambda x, to=to: x.to(to, copy=True) for to in REAL], x)


def test_ternary_ops_and_their_gradients(engine):
    ops = [
        torch.lerp,
        lambda x, y, z: torch.lerp(x, y, 0.3),
        lambda x, y, z: torch.addcmul(x, y, z, value=0.5),
        lambda x, y, z: torch.addcdiv(x, y, z + 9, value=-2),
        lambda x, y, z: torch.where(x > 0, y, z),
        lambda x, y, z: x.clamp(y, z + 2),
    ]
    check(engine, ops, randn(5, 7, grad=True), randn(7, grad=True), randn(5, 1, grad=True))


def test_gradients(engine):
    unary = [op for op in MATH if op not in (torch.lgamma, torch.acosh)] + named("abs neg frac")
    ops = [*(lambda x, y, op=op: op(x) for op in unary), *BINARY_MATH, *named("mul div maximum")]
    x, y = (torch.rand(19, dtype=torch.float64).mul(0.8).add(0.1).requires_grad_() for _ in "xy")
    check(engine, ops, x, y)


@each_dtype(*HALVES)
def test_exact_rounding_gives_eagers_bits(engine, dtype):
    def chain(x, y):
        return ((x * y + x) * y - x).float()

    args = sample(dtype, 67), sample(dtype, 67)
    engine.matches_eager(chain, *args, rtol=0.0, atol=0.0, options={"exact_rounding": True})


@pytest.mark.parametrize("dynamic", [False, True])
def test_layouts(engine, dynamic):
    def inputs(n):
        image = randn(2, n, 3, 4)
        return channels_last(image), image, randn(4, 3, 2 * n + 1, 2).permute(3, 2, 1, 0)[:, 1::2]

    ops = [
        lambda last, plain, gaps: last + plain,
        lambda last, plain, gaps: plain * gaps,
        lambda last, plain, gaps: gaps.exp(),
        lambda last, plain, gaps: last - plain[:1, :, :1].expand_as(last),
    ]
    check(engine, ops, *inputs(5), then=[inputs(18)] if dynamic else [], dynamic=dynamic)


@each_dtype(*HALVES)
def test_a_shared_divisor_gives_eagers_quotients(gpu, dtype):
    """Every mantissa is divided by every fourth, and the extremes by one another."""
    limits = torch.finfo(dtype)
    mantissas = torch.arange(1, 2, limits.eps)
    extremes = torch.tensor([0, -0.0, limits.tiny / 4, limits.max, -torch.inf, torch.nan])
    x, y = (torch.cat([each, extremes]).to(dtype) for each in (mantissas, mantissas[1::4]))
    normal = x.new_tensor(limits.tiny)

    def fn(x, y, normal):
        quotient = x / y[:, None]
        return quotient.where(~(quotient.abs() < normal), 0)  # a subnormal one can be a tie

    gpu.matches_eager(fn, x, y, normal, rtol=0, atol=0)
