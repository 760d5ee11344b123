"""Random ops, from a counter-based generator so that any element can be drawn anywhere.

A graph takes one seed per call from torch's generator, into device memory. Each op has its own
key, and an element's counter is its row-major position.

The generator is SplitMix's for 32 bits: a sequence with a constant odd step, each term of which is
hashed by two multiplications. A stream starts at a hash of its key. The key also enters between the
multiplications, so streams whose sequences happen to overlap still differ. That takes a third of
the instructions of Philox, which made dropout slower than memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from braze import sizes
from braze.frontend import checkpoints
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply
from braze.ir.ops import Fault
from braze.ir.types import DTYPES, F32, F64, I32, I64, Type, type_of
from braze.lower.builder import (
    Builder,
    Coords,
    Formula,
    Result,
    Rules,
    Scalar,
    Shape,
    Unsupported,
    View,
    number,
    static,
)
from braze.lower.calls import add_call, new_window
from braze.lower.elementwise import element
from braze.lower.factories import refuse_pinned
from braze.lower.pointwise import fmod
from braze.lower.shapes import broadcast
from braze.sizes import Size

aten = torch.ops.aten
RULES = Rules()

BAD_CHANCE = Fault(RuntimeError, "a probability is not between 0 and 1")
BAD_DEVIATION = Fault(RuntimeError, "normal expects all elements of std >= 0.0")

_KEYS_PER_OP = 16  # a float64 normal takes the most, four


@RULES.lowers(checkpoints.draw_seed)
def draw_seed(b: Builder, device: object = None) -> View:
    window = new_window(b, b.value([1], torch.int64))
    add_call(b, aten.randint.low_out, (-(2**63), 2**63 - 1, [1]), {}, [], given=window)
    return View.of(window.value)


@RULES.lowers(checkpoints.seeded)
def seeded(b: Builder, seed: View, number: int, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An op that both passes compute. Its keys depend on nothing else in either graph."""
    if op not in RULES:
        raise Unsupported("braze has no lowering for it")
    outer, b.seeds = b.seeds, {b.device: (seed, itertools.count(number * _KEYS_PER_OP))}
    try:
        return RULES[op](b, *args, **kwargs)
    finally:
        b.seeds = outer


def _next_key(b: Builder) -> Expr:
    if b.device not in b.seeds:
        b.seeds[b.device] = (draw_seed(b), itertools.count())
    seed, numbers = b.seeds[b.device]
    return key_of(seed, next(numbers))


def key_of(seed: View, number: int) -> Expr:
    return seed.element + ex.const(number * checkpoints.KEY_STEP % 2**64 - 2**63, I64)


def _random_words(b: Builder, generator: object = None, share: int = 1) -> Formula:
    """32 random bits for each `share` elements of the result."""
    if b.options.eager_random:
        raise Unsupported("eager_random is set")
    if generator is not None:
        raise Unsupported("it draws from a generator of its own")
    key, shape = _next_key(b), b.like.shape
    return lambda i: apply(
        "splitmix", key, ex.index(sizes.floordiv(sizes.flatten(i, shape), share))
    )


def _random_halves(b: Builder) -> Formula:
    """16 random bits for each element. A GPU's thread hashes once for two neighbours."""
    word, shape = _random_words(b, share=2), b.like.shape

    def half(i: Coords) -> Expr:
        shift = ex.index(sizes.mod(sizes.flatten(i, shape), 2) * 16, I32)
        return apply("shr", word(i), shift) & 0xFFFF

    return half


def _random_bits(b: Builder, bits: int, generator: object = None) -> Formula:
    """An integer in `range(2**bits)` for each element of the result."""
    low = _random_words(b, generator)
    if bits < 32:
        return lambda i: low(i) & (2**bits - 1)
    high = _random_words(b)
    return lambda i: (
        (apply("shl", ex.cast(high(i), I64), 32) ^ ex.cast(low(i), I64)) & (2**bits - 1)
    )


def _uniform(b: Builder, dtype: torch.dtype, generator: object = None) -> Formula:
    """Uniform on [0, 1), with as many random bits as `dtype` holds, so that 1 is never drawn."""
    if not dtype.is_floating_point:
        raise Unsupported("its result is not a floating-point number")
    bits = 1 - round(math.log2(torch.finfo(dtype).eps))
    draw = _random_bits(b, bits, generator)
    return lambda i: ex.cast(draw(i), type_of(dtype)) * 2.0**-bits


def _fine_uniform(b: Builder, generator: object = None) -> Formula:
    """Uniform on [0, 1), in the type that the result is computed in."""
    return _uniform(b, DTYPES[type_of(b.like.dtype)], generator)


def _require(valid: bool) -> None:
    if not valid:
        raise Unsupported("a parameter is out of range")


@RULES.lowers(aten.rand.default, aten.rand_like.default)
def rand(b: Builder, *args: Any, **kwargs: Any) -> Formula:
    refuse_pinned(kwargs)
    return _uniform(b, b.like.dtype)


@RULES.lowers(aten.uniform.default)
def uniform(
    b: Builder, x: View, low: float = 0, high: float = 1, generator: object = None
) -> Formula:
    draw = _fine_uniform(b, generator)
    limit = torch.finfo(x.dtype).max
    _require(-limit <= static(low) <= static(high) <= limit and high - low <= limit)

    def scaled(i: Coords) -> Expr:
        y = ex.rounded(draw(i) * (high - low) + low, x.dtype)
        return ex.where(y < element(high, i, x.dtype), y, low)  # rounding may reach the open end

    return scaled


@RULES.lowers(aten.randint.default)
def randint(b: Builder, high: Size, shape: Shape, **kwargs: Any) -> Formula:
    return randint_from(b, 0, high, shape, **kwargs)


@RULES.lowers(aten.randint_like.default, aten.randint_like.low_dtype)
def randint_like(b: Builder, x: View, *bounds: Size, **kwargs: Any) -> Formula:
    low, high = (0, *bounds)[-2:]
    return randint_from(b, low, high, x.shape, **kwargs)


@RULES.lowers(aten.randint.low)
def randint_from(b: Builder, low: Size, high: Size, shape: Shape, **kwargs: Any) -> Formula:
    """63 bits modulo the span, which is uniform to within 2**-23 of each probability."""
    refuse_pinned(kwargs)
    if b.like.dtype is not torch.int64 or sizes.hint(high - low) > 2**40:
        raise Unsupported("its dtype is not int64, or its span is vast")
    _require(sizes.proves_le(low + 1, high))
    draw = _random_bits(b, 63)
    return lambda i: fmod(draw(i), ex.index(high - low)) + ex.index(low)


def _normal(b: Builder, generator: object = None) -> Formula:
    """The Box-Muller transform."""
    radius, angle = _fine_uniform(b, generator), _fine_uniform(b)
    return lambda i: (
        apply("sqrt", apply("log", 1 - radius(i)) * -2) * apply("cos", angle(i) * (2 * math.pi))
    )


@RULES.lowers(aten.randn.default, aten.randn_like.default)
def randn(b: Builder, *args: Any, **kwargs: Any) -> Formula:
    refuse_pinned(kwargs)
    return _normal(b)


@RULES.lowers(
    aten.normal.float_float,
    aten.normal.float_Tensor,
    aten.normal.Tensor_float,
    aten.normal.Tensor_Tensor,
)
def normal(
    b: Builder, mean: View | float, std: View | float, *shape: Shape, **kwargs: Any
) -> Formula:
    refuse_pinned(kwargs)
    _require(isinstance(std, View) or static(std) >= 0)
    draw = _normal(b, kwargs.get("generator"))

    def scaled(i: Coords) -> Expr:
        center, spread = (element(x, i, b.like.dtype, exact=False) for x in (mean, std))
        if isinstance(std, View):
            spread = ex.check(spread, ~(spread >= 0), BAD_DEVIATION)
        return draw(i) * spread + center

    return scaled


@RULES.lowers(aten.normal_functional.default)
def normal_like(b: Builder, x: View, mean: float = 0, std: float = 1, **kwargs: Any) -> Formula:
    return normal(b, mean, std, **kwargs)


@RULES.lowers(aten.exponential.default)
def exponential(b: Builder, x: View, rate: float = 1, generator: object = None) -> Formula:
    """Never zero, since sampling divides by it and takes its logarithm."""
    _require(static(rate) > 0)
    draw = _fine_uniform(b, generator)
    least = torch.finfo(DTYPES[x.type]).eps / 2
    return lambda i: apply("log1p", -apply("max", draw(i), least)) / -rate


@RULES.lowers(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(b: Builder, x: View, p: View | Scalar = 0.5, generator: object = None) -> Formula:
    _require(isinstance(p, View) or 0 <= static(p) <= 1)
    if isinstance(p, View):
        p = broadcast(b, p, x.shape)
    draw = _uniform(b, torch.float32, generator)

    def hit(i: Coords) -> Expr:
        chance = element(p, i, torch.float32)
        if isinstance(p, View):
            chance = ex.check(chance, ~((chance >= 0) & (chance <= 1)), BAD_CHANCE)
        return draw(i) < chance

    return hit


RULES[aten.bernoulli.default] = lambda b, p, generator=None: bernoulli(b, p, p, generator)


@RULES.lowers(aten.native_dropout.default)
def dropout(b: Builder, x: View, p: Scalar, train: bool | None) -> Sequence[Result]:
    if train is False:
        return x, lambda i: ex.TRUE
    is_coarse = b.takes_quick_math and isinstance(p, float) and 1 / 64 <= p <= 63 / 64
    is_even = x.ndim > 0 and sizes.known_factor(x.shape[-1]) % 2 == 0
    draw, bits = (_random_halves(b), 16) if is_coarse and is_even else (_random_bits(b, 24), 24)
    type, least = type_of(b.like.dtype), ex.cast(apply("ceil", number(p, F32) * 2.0**bits), I32)
    kept = b.compute(x.shape, lambda i: draw(i) >= least)
    scale = _keeping_the_mean(p, type)
    return (lambda i: ex.cast(x.at(i), type) * ex.cast(kept.at(i), type) * scale), kept


def _keeping_the_mean(p: Scalar, type: Type) -> Expr:
    if isinstance(p, int | float):
        return ex.const(1 / (1 - p) if p != 1 else 0, type)
    rest = 1 - number(p, F64)
    return ex.cast(ex.where(rest > 0, 1 / rest, 0), type)


@RULES.lowers(aten.native_dropout_backward.default)
def dropout_backward(b: Builder, grad: View, kept: View, scale: Scalar) -> Formula:
    type = type_of(b.like.dtype)
    return lambda i: ex.cast(grad.at(i), type) * ex.cast(kept.at(i), type) * number(scale, type)
