"""New tensors, copies and casts. Shapes, dtypes and layouts all come from the trace."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from braze import sizes
from braze.frontend.nodes import overload
from braze.frontend.tensors import outside_tracing
from braze.ir import expr as ex
from braze.ir.expr import Expr
from braze.ir.types import F32, F64, I64, type_of
from braze.lower.builder import (
    Builder,
    Coords,
    Formula,
    Rule,
    Rules,
    Scalar,
    Unsupported,
    View,
    number,
    static,
)
from braze.lower.elementwise import element
from braze.lower.pointwise import multiply_add
from braze.sizes import Size

aten, prims = torch.ops.aten, torch.ops.prims
RULES = Rules()


def refuse_pinned(kwargs: dict[str, Any]) -> None:
    if kwargs.get("pin_memory"):
        raise Unsupported("it allocates pinned memory")


def _constant(fill: float) -> Rule:
    def rule(b: Builder, *args: Any, **kwargs: Any) -> Formula:
        refuse_pinned(kwargs)
        return lambda i: ex.const(fill, type_of(b.like.dtype))

    return rule


def _copy_of(position: int) -> Rule:
    """The rule of an op that gives one of its arguments the result's shape and dtype."""

    def rule(b: Builder, *args: Any, **kwargs: Any) -> Formula:
        refuse_pinned(kwargs)
        x, dtype = args[position], b.like.dtype
        if dtype is torch.float8_e4m3fn and x.dtype is not dtype:
            return lambda i: ex.rounded(_within_e4m3(ex.cast(x.at(i), F32)), dtype)
        return lambda i: element(x, i, dtype)

    return rule


def _within_e4m3(x: Expr) -> Expr:
    if _saturates():
        return ex.apply("min", ex.apply("max", x, -448), 448)
    return ex.where(ex.apply("abs", x) > 464, math.nan, x)


@functools.cache
def _saturates() -> bool:
    """Whether eager's float8_e4m3fn overflows to its largest number, and not to NaN as in 2.11."""
    with outside_tracing():
        large = torch.tensor(1e3, dtype=torch.float32, device="cpu")
        return not large.to(torch.float8_e4m3fn).float().isnan()


for _names, _rule in (
    ("zeros zeros_like new_zeros zero _efficientzerotensor", _constant(0)),
    ("empty.memory_format empty_like empty_strided empty_permuted", _constant(0)),
    ("new_empty new_empty_strided", _constant(0)),
    ("ones ones_like new_ones", _constant(1)),
    ("scalar_tensor clone _to_copy lift_fresh_copy alias_copy detach_copy", _copy_of(0)),
    ("full full_like fill.Scalar fill.Tensor copy", _copy_of(1)),
    ("new_full", _copy_of(2)),
):
    RULES.update(dict.fromkeys(map(overload, _names.split()), _rule))
RULES[prims.convert_element_type.default] = _copy_of(0)


@RULES.lowers(aten.arange.default)
def arange(b: Builder, end: Scalar, **kwargs: Any) -> Formula:
    return arange_from(b, 0, end, **kwargs)


@RULES.lowers(aten.arange.start, aten.arange.start_step)
def arange_from(b: Builder, start: Scalar, end: Scalar, step: Scalar = 1, **kwargs: Any) -> Formula:
    refuse_pinned(kwargs)
    dtype = b.like.dtype
    if isinstance(start, Size) and isinstance(step, Size):
        return lambda i: ex.rounded(ex.index(start + step * i[0], type_of(dtype)), dtype)
    if not dtype.is_floating_point:
        return lambda i: number(start, I64) + number(step, I64) * ex.index(i[0])
    wide = F64 if b.traits.accumulates_in_double else type_of(dtype)
    return lambda i: ex.rounded(
        multiply_add(ex.index(i[0], wide), number(step, wide), number(start, wide)), dtype
    )


@RULES.lowers(aten.linspace.default)
def linspace(b: Builder, start: Scalar, end: Scalar, steps: Size, **kwargs: Any) -> Formula:
    """Each half is measured from its own end, so that both ends are exact."""
    refuse_pinned(kwargs)
    dtype = b.like.dtype
    if not dtype.is_floating_point:
        raise Unsupported("eager rounds its integers differently on each device")
    first, last = element(start, (), dtype), element(end, (), dtype)
    step = (last - first) / ex.index(sizes.maximum(steps - 1, 1), first.type)

    def point(i: Coords) -> Expr:
        rising = multiply_add(step, ex.index(i[0], step.type), first)
        falling = multiply_add(step, ex.index(i[0] + 1 - steps, step.type), last)
        return ex.where(ex.at_least(sizes.maximum(steps, 2), 2 * i[0] + 2), rising, falling)

    return point


def _cosine_window(
    terms: Sequence[float], b: Builder, length: Size, periodic: bool = True, **kwargs: Any
) -> Formula:
    """`terms` are the factors of the cosines of 0, 1 and more turns along the window."""
    refuse_pinned(kwargs)
    if not b.like.dtype.is_floating_point or b.like.dtype.itemsize < 4 or static(length) < 2:
        raise Unsupported("eager rounds each of its steps, or refuses it")
    type, step = type_of(b.like.dtype), 2 * math.pi / (static(length) - (not periodic))

    def height(i: Coords) -> Expr:
        angle = ex.index(i[0], type) * step
        waves = (ex.apply("cos", angle * k) * factor for k, factor in enumerate(terms) if k)
        return functools.reduce(operator.add, waves) + terms[0]

    return height


_WINDOWS = {"hann": (0.5, -0.5), "hamming": (0.54, -0.46), "blackman": (0.42, -0.5, 0.08)}
for _name, _terms in _WINDOWS.items():
    for _op in map(overload, (f"{_name}_window", f"{_name}_window.periodic")):
        RULES[_op] = functools.partial(_cosine_window, _terms)


@RULES.lowers(prims.iota.default)
def iota(b: Builder, length: Scalar, *, start: Scalar, step: Scalar, **kwargs: Any) -> Formula:
    return arange_from(b, start, length, step)


@RULES.lowers(aten.eye.default, aten.eye.m)
def eye(b: Builder, *args: Any, **kwargs: Any) -> Formula:
    return lambda i: ex.same(*i)


@RULES.lowers(aten.tril.default)
def tril(b: Builder, x: View, diagonal: Size = 0) -> Formula:
    return lambda i: ex.where(ex.at_least(i[-2] + diagonal, i[-1]), x.at(i), 0)


@RULES.lowers(aten.triu.default)
def triu(b: Builder, x: View, diagonal: Size = 0) -> Formula:
    return lambda i: ex.where(ex.at_least(i[-1], i[-2] + diagonal), x.at(i), 0)
