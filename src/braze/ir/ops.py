"""The primitive ops and the monoids that reductions fold with. Each fact is stated once, here."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from braze.ir.types import BOOL, F32, F64, I32, I64, Type

FREE, CHEAP, SLOW, TRANSCENDENTAL = 0, 1, 6, 16  # roughly, instructions per element
DOUBLE_SLOWDOWN = 8  # of a function that is slow or transcendental, in float64
# In a GPU's epilogue, the op `partner_64` of column n is the same row's element in column n ^ 64.
PARTNER_GAPS = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A function of elements.

    In a template, `{0}` is the first operand, `{args}` all of them, and `{t}` the last one's type.
    """

    name: str
    cost: int
    triton: str = "libdevice.{name}({args})"
    c: str = "{name}_{t}({args})"
    result: Type | None = None  # None: the type of the last operand
    triton_f64: str | None = None  # where `triton` takes only float32

    def __repr__(self) -> str:
        return self.name


def _infix(name: str, sign: str, cost: int = CHEAP) -> Op:
    return Op(name, cost, triton=f"{{0}} {sign} {{1}}", c=f"{{0}} {sign} {{1}}")


def _comparison(name: str, sign: str) -> Op:
    return Op(name, CHEAP, f"{{0}} {sign} {{1}}", f"AS(bool, {{0}} {sign} {{1}})", BOOL)


def _conversion(to: Type, spelled: str) -> Op:
    return Op(f"to_{to.value}", CHEAP, f"{{0}}.to(tl.{spelled})", f"AS({to.value}, {{0}})", to)


def _narrowing(name: str, narrow: str, wide: str) -> Op:
    return Op(f"round_{name}", FREE, f"{{0}}.to(tl.{narrow}).to(tl.{wide})", "{name}({0})")


def _reinterpretation(to: Type, spelled: str) -> Op:
    triton = f"{{0}}.to(tl.{spelled}, bitcast=True)"
    return Op(f"bits_{to.value}", FREE, triton, f"({to.value}v){{0}}", to)


def _through_double(name: str) -> Op:
    return Op(name, TRANSCENDENTAL, "libdevice.{name}({0}.to(tl.float64)).to({0}.dtype)")


_PROPAGATE = "propagate_nan=tl.PropagateNan.ALL"
# The instruction saturates, where eager overflows to infinity.
_ROUND_E5M2 = (
    "tl.where(tl.abs({0}) >= 61440, {0} * float('inf'), {0}.to(tl.float8e5).to(tl.float32))"
)
_LIBRARY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan acos atan atan2 sinh cosh tanh "
    "asinh atanh erf erfc lgamma hypot fmod"
)

OPS: Mapping[str, Op] = {
    op.name: op
    for op in (
        _infix("add", "+"),
        _infix("sub", "-"),
        _infix("mul", "*"),
        _infix("and", "&"),
        _infix("or", "|"),
        _infix("xor", "^"),
        _infix("shl", "<<"),  # the count is within the width
        _infix("shr", ">>"),
        _comparison("eq", "=="),
        _comparison("ne", "!="),
        _comparison("lt", "<"),
        _comparison("le", "<="),
        Op("not", CHEAP, "~{0}", "~{0}"),
        Op("neg", CHEAP, "{0} * -1", "-{0}"),  # Triton's minus is 0 - x, which loses -0.0
        Op("abs", CHEAP, "tl.abs({0})"),
        Op("div", SLOW, "tl.div_rn({args})", "{0} / {1}", triton_f64="{0} / {1}"),
        # Integer division towards zero. The divisor is neither 0 nor -1.
        Op("quot", TRANSCENDENTAL, "{0} // {1}"),
        Op("fma", CHEAP, "tl.fma({args})"),
        Op("min", CHEAP, f"tl.minimum({{args}}, {_PROPAGATE})"),
        Op("max", CHEAP, f"tl.maximum({{args}}, {_PROPAGATE})"),
        Op("where", CHEAP, "tl.where({args})"),
        Op("sqrt", SLOW, "tl.sqrt_rn({0})", triton_f64="tl.sqrt({0})"),
        Op("rsqrt", SLOW),
        *(Op(name, CHEAP) for name in ("floor", "ceil", "trunc", "copysign")),
        Op("rint", CHEAP, "libdevice.nearbyint({0})"),
        *(Op(name, TRANSCENDENTAL) for name in _LIBRARY.split()),
        # Up to 100 ulp off in float32, where the result is tiny. It flushes subnormals to zero.
        Op("quick_exp", SLOW, "quick_exp({0})", "exp_{t}({0})", None, "libdevice.exp({0})"),
        # Up to 1 ulp off. It flushes subnormals to zero.
        Op("quick_reciprocal", CHEAP, "{name}({0})", "1 / {0}", None, "1 / {0}"),
        # Without contraction, libdevice's float32 forms of these are over 2 ulp off.
        _through_double("asin"),
        _through_double("acosh"),
        Op("pow", TRANSCENDENTAL, "power({args})", triton_f64="libdevice.pow({args})"),
        # 32 random bits, from a key and a position in its stream. See `lower/random.py`.
        Op("splitmix", TRANSCENDENTAL, "splitmix({args})", "splitmix({args})", I32),
        *(Op(f"partner_{gap}", SLOW, f"partner({{0}}, {gap})") for gap in PARTNER_GAPS),
        # Only a GPU's schedule makes these two. The first is `a & b ^ c`, and the second gives the
        # rounded product of two bfloat16.
        Op("mask_xor", CHEAP, "{name}({args})"),
        Op("mul_bf16", CHEAP, "{name}({args})"),
        _conversion(I32, "int32"),
        _conversion(I64, "int64"),
        _conversion(F32, "float32"),
        _conversion(F64, "float64"),
        _narrowing("u8", "uint8", "int32"),
        _narrowing("i8", "int8", "int32"),
        _narrowing("i16", "int16", "int32"),
        _narrowing("f16", "float16", "float32"),
        Op("round_bf16", FREE, "{name}({0})", "{name}({0})"),
        _narrowing("fp8e4nv", "float8e4nv", "float32"),  # of a number that does not overflow
        Op("round_fp8e5", FREE, _ROUND_E5M2, "{name}({0})"),
        _reinterpretation(I32, "int32"),
        _reinterpretation(I64, "int64"),
        _reinterpretation(F32, "float32"),
        _reinterpretation(F64, "float64"),
    )
}

# On a GPU these branch, so that a warp cannot overlap the work of its elements.
BRANCHING = frozenset(
    op for op in OPS.values() if op.cost == TRANSCENDENTAL or op.name in ("div", "sqrt")
) - {OPS[name] for name in ("exp", "exp2", "log", "log2", "log10", "erf", "splitmix")}


@dataclass(frozen=True, eq=False, repr=False)
class Monoid:
    """An associative op on numbers, with its identity. Booleans are reduced as integers."""

    name: str
    op: Op
    neutral: float

    def identity(self, type: Type) -> float:
        if type.is_float:
            return self.neutral
        if math.isinf(self.neutral):
            limit = 1 << (type.bits - 1)
            return limit - 1 if self.neutral > 0 else -limit
        return int(self.neutral)

    def __repr__(self) -> str:
        return self.name


SUM = Monoid("sum", OPS["add"], 0.0)
PRODUCT = Monoid("product", OPS["mul"], 1.0)
MIN = Monoid("min", OPS["min"], math.inf)
MAX = Monoid("max", OPS["max"], -math.inf)


@dataclass(frozen=True)
class Fault:
    """An error that a kernel can detect in its data, with the type that eager raises."""

    exception: type[Exception]
    message: str
    on_gpu: bool = True  # whether eager detects it there too
