"""Random ops, from a counter-based generator so that any element can be drawn anywhere.

A graph takes one seed per call from torch's generator, into device memory. Each op has its own
key, and an element's counter is its row-major position.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply
from braze.ir.types import F32, F64, I32, I64, Type, type_of
from braze.lower.builder import (
    Builder,
    Coords,
    Formula,
    Result,
    Rules,
    Scalar,
    Unsupported,
    View,
    number,
    static,
)
from braze.lower.calls import add_call, new_window

aten = torch.ops.aten
RULES = Rules()

_KEY_STEP = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: odd, so keys never repeat


def _seed(b: Builder) -> Expr:
    if b.device not in b.seeds:
        window = new_window(b, b.value([1], torch.int64))
        add_call(b, aten.randint.low_out, (-(2**63), 2**63 - 1, [1]), {}, [], given=window)
        b.seeds[b.device] = View.of(window.value)
    return b.seeds[b.device].element


def _random_words(b: Builder, generator: object = None) -> Formula:
    """32 random bits for each element of the result."""
    if b.options.eager_random:
        raise Unsupported("eager_random is set")
    if generator is not None:
        raise Unsupported("it draws from a generator of its own")
    key, shape = _seed(b) + ex.const(b.serial() * _KEY_STEP % 2**64 - 2**63, I64), b.like.shape

    def words(i: Coords) -> Expr:
        position = sizes.flatten(i, shape)
        if sizes.bounds(position)[1] < ex.INT32_LIMIT:
            return apply("philox", key, ex.index(position, I32), 0)
        wide = ex.index(position)
        return apply("philox", key, ex.cast(wide, I32), ex.cast(apply("shr", wide, 32), I32))

    return words


def _uniform(b: Builder, dtype: torch.dtype, generator: object = None) -> Formula:
    """Uniform on [0, 1), with as many random bits as `dtype` holds, so that 1 is never drawn."""
    bits = 1 - round(math.log2(torch.finfo(dtype).eps))
    low = _random_words(b, generator)
    if bits <= 24:
        return lambda i: ex.cast(low(i) & (2**bits - 1), F32) * 2.0**-bits
    high = _random_words(b)

    def double(i: Coords) -> Expr:
        joined = apply("shl", ex.cast(high(i), I64), 32) ^ ex.cast(low(i), I64)
        return ex.cast(joined & (2**bits - 1), F64) * 2.0**-bits

    return double


@RULES.lowers(aten.rand.default, aten.rand_like.default)
def rand(b: Builder, *args: Any, **kwargs: Any) -> Formula:
    return _uniform(b, b.like.dtype)


@RULES.lowers(aten.randn.default, aten.randn_like.default)
def randn(b: Builder, *args: Any, **kwargs: Any) -> Formula:
    """The Box-Muller transform."""
    dtype = torch.promote_types(b.like.dtype, torch.float32)
    radius, angle = _uniform(b, dtype), _uniform(b, dtype)
    return lambda i: (
        apply("sqrt", apply("log", 1 - radius(i)) * -2) * apply("cos", angle(i) * (2 * math.pi))
    )


@RULES.lowers(aten.bernoulli.p)
def bernoulli(b: Builder, x: View, p: Scalar = 0.5, *, generator: object = None) -> Formula:
    if not 0 <= static(p) <= 1:
        raise Unsupported("the probability is out of range")
    draw = _uniform(b, torch.float32, generator)
    return lambda i: draw(i) < number(p, F32)


@RULES.lowers(aten.native_dropout.default)
def dropout(b: Builder, x: View, p: Scalar, train: bool | None) -> Sequence[Result]:
    if train is False:
        return x, lambda i: ex.TRUE
    draw, type = _uniform(b, torch.float32), type_of(b.like.dtype)
    kept = b.compute(x.shape, lambda i: draw(i) >= number(p, F32))
    scale = _keeping_the_mean(p, type)
    return (lambda i: ex.cast(x.at(i), type) * ex.cast(kept.at(i), type) * scale), kept


def _keeping_the_mean(p: Scalar, type: Type) -> Expr:
    if isinstance(p, int | float):
        return ex.const(1 / (1 - p) if p != 1 else 0, type)
    rest = 1 - number(p, F64)
    return ex.cast(ex.where(rest > 0, 1 / rest, 0), type)


@RULES.lowers(aten.native_dropout_backward.default)
def dropout_backward(b: Builder, grad: View, kept: View, scale: Scalar) -> Formula:
    return lambda i: grad.at(i) * ex.cast(kept.at(i), grad.type) * number(scale, grad.type)
