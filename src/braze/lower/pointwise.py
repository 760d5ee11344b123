"""Arithmetic, comparisons, bit operations and math functions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import torch

from braze.frontend.dynamo import MULTIPLY_ADDS
from braze.ir import expr as ex
from braze.ir.expr import Const, Expr, apply, where
from braze.ir.ops import Fault
from braze.ir.store import coordinates, only_axes
from braze.ir.types import BOOL, type_of
from braze.lower.builder import Builder, Coords, Formula, Scalar, Unsupported, View, static
from braze.lower.elementwise import ElementwiseRules, element, elementwise

aten = torch.ops.aten
RULES = ElementwiseRules()

ZERO_DIVISION = Fault(RuntimeError, "ZeroDivisionError", on_gpu=False)

_PRIMITIVES = (
    "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh "
    "asinh acosh atanh erf erfc lgamma hypot abs neg"
)
for _name in _PRIMITIVES.split():
    RULES.row(_name, functools.partial(apply, _name))


def _rounding(name: str, x: Expr) -> Expr:
    return apply(name, x) if x.type.is_float else x


def is_nan(x: Expr) -> Expr:
    return apply("ne", x, x) if x.type.is_float else ex.FALSE


def is_inf(x: Expr) -> Expr:
    return apply("eq", apply("abs", x), math.inf) if x.type.is_float else ex.FALSE


def truth(x: Expr) -> Expr:
    return ex.cast(x, BOOL)


RULES.row("floor", functools.partial(_rounding, "floor"))
RULES.row("ceil", functools.partial(_rounding, "ceil"))
RULES.row("trunc", functools.partial(_rounding, "trunc"))
RULES.row("round", functools.partial(_rounding, "rint"))
RULES.row("frac", lambda x: x - apply("trunc", x))
RULES.row("reciprocal", lambda x: 1 / x)
RULES.row("mul.Tensor mul.Scalar", operator.mul)
RULES.row("copysign.Tensor copysign.Scalar", functools.partial(apply, "copysign"))
RULES.row("sign sgn", lambda x: ex.cast(x > 0, x.type) - ex.cast(x < 0, x.type))
RULES.row("heaviside", lambda x, at_0: where(apply("eq", x, 0), at_0, ex.cast(x > 0, x.type)))
RULES.row("deg2rad", lambda x: x * (math.pi / 180))
RULES.row("rad2deg", lambda x: x * (180 / math.pi))
RULES.row("maximum clamp_min clamp_min.Tensor", functools.partial(apply, "max"), exact=True)
RULES.row("minimum clamp_max clamp_max.Tensor", functools.partial(apply, "min"), exact=True)
RULES.row("fmax", lambda a, b: where(is_nan(b) | (a > b), a, b), exact=True)
RULES.row("fmin", lambda a, b: where(is_nan(b) | (a < b), a, b), exact=True)
RULES.row("addcmul", lambda x, a, b, scale: multiply_add(scale * a, b, x))
RULES.row("addcdiv", lambda x, a, b, scale: x + scale * a / b)

RULES.row("eq.Tensor eq.Scalar", functools.partial(apply, "eq"), compares=True)
RULES.row("ne.Tensor ne.Scalar", functools.partial(apply, "ne"), compares=True)
RULES.row("lt.Tensor lt.Scalar", operator.lt, compares=True)
RULES.row("le.Tensor le.Scalar", operator.le, compares=True)
RULES.row("gt.Tensor gt.Scalar", operator.gt, compares=True)
RULES.row("ge.Tensor ge.Scalar", operator.ge, compares=True)
RULES.row("isnan", is_nan, compares=True)
RULES.row("isinf", is_inf, compares=True)
RULES.row("isposinf", lambda x: is_inf(x) & (x > 0), compares=True)
RULES.row("isneginf", lambda x: is_inf(x) & (x < 0), compares=True)
RULES.row(
    "signbit", lambda x: (apply("copysign", 1, x) if x.type.is_float else x) < 0, compares=True
)
RULES.row("logical_not", lambda x: ~truth(x), compares=True)
RULES.row("logical_and", lambda a, b: truth(a) & truth(b), compares=True)
RULES.row("logical_or", lambda a, b: truth(a) | truth(b), compares=True)
RULES.row("logical_xor", lambda a, b: truth(a) ^ truth(b), compares=True)

for _name in ("and", "or", "xor"):
    RULES.row(
        " ".join(f"bitwise_{_name}.{kind}" for kind in ("Tensor", "Scalar", "Scalar_Tensor")),
        functools.partial(apply, _name),
    )


@RULES.lowers(aten.bitwise_not.default)
def bitwise_not(b: Builder, x: View) -> Formula:
    return lambda i: ~x.at(i)


def _shift_count(count: Expr) -> tuple[Expr, Expr]:
    """Whether `count` shifts everything out, and a count that is safe to use."""
    beyond = (count < 0) | (count >= count.type.bits)
    return beyond, where(beyond, count.type.bits - 1, count)


@RULES.formula(
    "__lshift__.Tensor __lshift__.Scalar bitwise_left_shift.Tensor "
    "bitwise_left_shift.Tensor_Scalar bitwise_left_shift.Scalar_Tensor"
)
def shift_left(x: Expr, count: Expr) -> Expr:
    beyond, safe = _shift_count(count)
    return where(beyond, 0, apply("shl", x, safe))


@RULES.formula(
    "__rshift__.Tensor __rshift__.Scalar bitwise_right_shift.Tensor "
    "bitwise_right_shift.Tensor_Scalar bitwise_right_shift.Scalar_Tensor"
)
def shift_right(x: Expr, count: Expr) -> Expr:
    return apply("shr", x, _shift_count(count)[1])


def multiply_add(a: Expr, b: ex.Operand, c: ex.Operand) -> Expr:
    """`a * b + c`, with one rounding."""
    if not a.type.is_float or ex.const(1, a.type) in (a, b):
        return a * b + c
    return apply("fma", a, b, c)


RULES |= {op: elementwise(op, multiply_add) for op in MULTIPLY_ADDS}


@RULES.formula("add.Tensor add.Scalar")
def add(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return a + b if alpha is ex.const(1, a.type) else multiply_add(alpha, b, a)


@RULES.formula("sub.Tensor sub.Scalar")
def sub(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return a - b if alpha is ex.const(1, a.type) else multiply_add(-alpha, b, a)


RULES.row("rsub.Tensor rsub.Scalar", lambda a, b, alpha: sub(b, a, alpha))


@RULES.formula("lerp.Scalar lerp.Tensor")
def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """Measured from the nearer end, so that both ends are exact."""
    near = apply("abs", weight) < 0.5
    return multiply_add(where(near, weight, weight - 1), end - start, where(near, start, end))


@RULES.formula("clamp clamp.Tensor", exact=True)
def clamp(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


@RULES.lowers(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
@RULES.lowers(aten.true_divide.Tensor, aten.true_divide.Scalar)
def div(
    b: Builder, x: View | Scalar, y: View | Scalar, rounding_mode: str | None = None
) -> Formula:
    dtype = b.like.dtype
    if (
        rounding_mode is None
        and b.traits.divides_by_reciprocal
        and isinstance(y, int | float)
        and y
    ):
        inverse = 1 / ex.const(y, type_of(dtype))
        return lambda i: element(x, i, dtype, exact=False) * inverse
    formula = {None: operator.truediv, "trunc": trunc_divide, "floor": floor_divide}[rounding_mode]
    is_shared = isinstance(y, View) and len(y.element.axes) < len(
        only_axes(coordinates(b.like.shape))
    )
    if rounding_mode is None and is_shared and b.takes_quick_math:
        formula = functools.partial(_divide_by_shared, dtype)
    return lambda i: formula(*(element(z, i, dtype, exact=False) for z in (x, y)))


def _divide_by_shared(dtype: torch.dtype, a: Expr, b: Expr) -> Expr:
    """Many elements share one reciprocal. A quotient of 16-bit floats lies further from a tie than
    the product's error, so the product rounds to it. Scaling keeps a tiny `b`'s reciprocal finite.
    """
    scale = where(apply("abs", b) < 2.0**-100, ex.const(2.0**40, b.type), 1)
    return ex.rounded(a * scale * (1 / (b * scale)), dtype)


def trunc_divide(a: Expr, b: Expr) -> Expr:
    if a.type.is_float:
        return apply("trunc", a / b)
    zero, negates = apply("eq", b, 0), apply("eq", b, -1)
    divisor = ex.check(where(zero | negates, 1, b), zero, ZERO_DIVISION)
    return where(zero, _by_zero(a), where(negates, -a, apply("quot", a, divisor)))


def _by_zero(a: Expr) -> Expr:
    """What an NVIDIA GPU gives for a quotient or a remainder: all ones, in 32 bits if `a` fits."""
    ones = ex.const(-1, a.type)
    return ones if a.type.bits == 32 else where((a >= 0) & (a < 1 << 32), (1 << 32) - 1, ones)


@RULES.formula("fmod.Tensor fmod.Scalar", exact=True)
def fmod(a: Expr, b: Expr) -> Expr:
    if a.type.is_float:
        return apply("fmod", a, b)
    return where(apply("eq", b, 0), _by_zero(a), a - trunc_divide(a, b) * b)


def _rounded_towards_zero(rest: Expr, divisor: Expr) -> Expr:
    """Whether rounding the quotient down, not towards zero, would have given another."""
    return apply("ne", rest, 0) & ((rest < 0) ^ (divisor < 0))


@RULES.formula("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", exact=True)
def remainder(a: Expr, b: Expr) -> Expr:
    rest = fmod(a, b)
    return where(_rounded_towards_zero(rest, b), rest + b, rest)


@RULES.formula("floor_divide floor_divide.Scalar")
def floor_divide(a: Expr, b: Expr) -> Expr:
    rest = fmod(a, b)
    if not a.type.is_float:
        return trunc_divide(a, b) - ex.cast(apply("ne", rest, 0) & ((a < 0) ^ (b < 0)), a.type)
    below = ex.cast(_rounded_towards_zero(rest, b), a.type)
    near = (a - rest) / b - below  # an integer, but for the rounding of the division
    whole = apply("floor", near)
    whole = where(near - whole > 0.5, whole + 1, whole)
    signed = where(apply("eq", near, 0), apply("copysign", 0, a / b), whole)
    return where(apply("eq", b, 0), a / b, signed)


_POWERS: dict[float, Callable[[Expr], Expr]] = {
    0: lambda x: ex.const(1, x.type),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: apply("rsqrt", x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@RULES.formula("pow.Tensor_Scalar")
def power_of_constant(x: Expr, exponent: Expr) -> Expr:
    if not x.type.is_float and isinstance(exponent, Const) and exponent.number < 0:
        raise Unsupported("it raises integers to a negative power")
    if x.type.is_float and isinstance(exponent, Const) and exponent.number in _POWERS:
        return _POWERS[exponent.number](x)
    return power(x, exponent)


@RULES.formula("pow.Tensor_Tensor pow.Scalar")
def power(x: Expr, exponent: Expr) -> Expr:
    if x.type.is_float:
        return apply("pow", x, exponent)
    known = int(exponent.number) if isinstance(exponent, Const) and exponent.number >= 0 else None
    result: Expr = ex.const(1, x.type)
    square = x
    for bit in range(x.type.bits - 1 if known is None else known.bit_length()):
        taken = truth(
            exponent & (1 << bit) if known is None else ex.const(known >> bit & 1, x.type)
        )
        result, square = where(taken, result * square, result), square * square
    return where((exponent < 0) & apply("ne", apply("abs", x), 1), 0, result)


@RULES.formula("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other")
def xlogy(x: Expr, y: Expr) -> Expr:
    return where(apply("eq", x, 0) & ~is_nan(y), 0, x * apply("log", y))


@RULES.formula("special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar")
def xlog1py(x: Expr, y: Expr) -> Expr:
    return where(apply("eq", x, 0) & ~is_nan(y), 0, x * apply("log1p", y))


@RULES.formula("special_entr")
def entropy(x: Expr) -> Expr:
    return where(x < 0, -math.inf, where(apply("eq", x, 0), 0, -x * apply("log", x)))


@RULES.formula("sinc")
def sinc(x: Expr) -> Expr:
    return where(apply("eq", x, 0), 1, apply("sin", x * math.pi) / (x * math.pi))


@RULES.formula("round.decimals")
def round_to(x: Expr, decimals: int) -> Expr:
    if not x.type.is_float:
        raise Unsupported("it rounds integers")
    scale = 10.0 ** abs(decimals)
    return apply("rint", x * scale) / scale if decimals >= 0 else apply("rint", x / scale) * scale


@RULES.formula("logaddexp2")
def logaddexp2(a: Expr, b: Expr) -> Expr:
    rest = apply("log1p", apply("exp2", -apply("abs", a - b))) * math.log2(math.e)
    return where(is_inf(a) & apply("eq", a, b), a, apply("max", a, b) + rest)


@RULES.formula("logaddexp")
def logaddexp(a: Expr, b: Expr) -> Expr:
    total = apply("max", a, b) + apply("log1p", apply("exp", -apply("abs", a - b)))
    return where(is_inf(a) & apply("eq", a, b), a, total)


@RULES.lowers(aten.nan_to_num.default)
def nan_to_num(
    b: Builder,
    x: View,
    nan: float | None = None,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Formula:
    if not x.dtype.is_floating_point:
        return x.at
    largest = torch.finfo(x.dtype).max
    high = largest if posinf is None else static(posinf)
    low = -largest if neginf is None else static(neginf)

    def finite(i: Coords) -> Expr:
        y = ex.rounded(x.at(i), x.dtype)
        bounded = where(is_inf(y), where(y > 0, ex.const(high, y.type), low), y)
        return where(is_nan(y), static(nan) or 0, bounded)

    return finite


@RULES.lowers(aten.where.self)
def select(b: Builder, condition: View, x: View, y: View) -> Formula:
    dtype = b.like.dtype
    return lambda i: where(truth(condition.at(i)), element(x, i, dtype), element(y, i, dtype))


@RULES.lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(b: Builder, x: View, mask: View, fill: View | Scalar) -> Formula:
    if mask.dtype is not torch.bool:
        raise Unsupported("the mask is not boolean")
    return lambda i: where(mask.at(i), element(fill, i, x.dtype), x.at(i))
