"""Reductions and scans."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from braze import sizes
from braze.frontend.nodes import overload
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply
from braze.ir.ops import MAX, MIN, PRODUCT, SUM, Monoid
from braze.ir.store import coordinates
from braze.ir.types import BOOL, F64, I32, I64, Type
from braze.lower.builder import (
    Builder,
    Coords,
    Formula,
    Result,
    Rule,
    Rules,
    Scalar,
    Unsupported,
    View,
    number,
    replaced,
    static,
)
from braze.lower.contractions import contracted
from braze.lower.elementwise import element
from braze.lower.pointwise import is_inf, is_nan, power_of_constant, truth

aten = torch.ops.aten
RULES = Rules()

Dims = int | Sequence[int] | None


def dims_of(x: View, dims: Dims) -> list[int]:
    """`dims` counted from the front. None, or no dims, means all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted({static(dim) % x.ndim for dim in listed}) if x.ndim else []


def count(x: View, dims: Sequence[int]) -> sizes.Size:
    return sizes.product(x.shape[dim] for dim in dims)


def _shaped(b: Builder, kept: View, dims: Sequence[int]) -> View:
    """`kept` without the dimensions that the op drops."""
    if len(b.like.shape) == kept.ndim:
        return kept
    shape = tuple(n for dim, n in enumerate(kept.shape) if dim not in dims)
    rest = iter(coordinates(shape))
    return View(
        shape, kept.dtype, kept.at([0 if d in dims else next(rest) for d in range(kept.ndim)])
    )


def _as_number(x: Expr) -> Expr:
    return ex.cast(x, I32) if x.type is BOOL else x


def _plain(
    monoid: Monoid,
    b: Builder,
    x: View,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> View:
    dims, result = dims_of(x, dim), b.like.dtype
    is_widened = result in (x.dtype, torch.float32)  # or else each term is rounded first
    if monoid is SUM and is_widened and (product := contracted(b, x, dims)) is not None:
        return _shaped(b, product, dims)
    if result is torch.bool and monoid is SUM:
        monoid = MAX  # a count could wrap to zero
    total = b.reduce(monoid, x.shape, dims, lambda i: _as_number(element(x, i, result)))
    return _shaped(b, total, dims)


def _logical(monoid: Monoid, b: Builder, x: View, dim: Dims = None, keepdim: bool = False) -> View:
    dims = [] if dim == [] else dims_of(x, dim)
    found = b.reduce(monoid, x.shape, dims, lambda i: ex.cast(truth(x.at(i)), I32))
    holds = b.compute(found.shape, lambda i: found.at(i) > 0)
    return _shaped(b, holds, dims)


def mean_of(b: Builder, shape: Sequence[sizes.Size], dims: Sequence[int], formula: Formula) -> View:
    total = b.reduce(SUM, shape, dims, formula)
    n = ex.index(sizes.product(shape[dim] for dim in dims), total.type)
    return b.compute(total.shape, lambda i: total.at(i) / n)


@RULES.lowers(aten.mean.default, aten.mean.dim)
def mean(
    b: Builder, x: View, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> View:
    dims = dims_of(x, dim)
    return _shaped(b, mean_of(b, x.shape, dims, lambda i: element(x, i, b.like.dtype)), dims)


def moments(b: Builder, x: View, dims: Sequence[int], correction: Scalar = 0) -> tuple[View, View]:
    """The mean and the variance. The second pass over the data keeps the variance accurate."""
    center = mean_of(b, x.shape, dims, x.at)

    def squared_distance(i: Coords) -> Expr:
        distance = x.at(i) - center.at(i)
        return distance * distance

    total = b.reduce(SUM, x.shape, dims, squared_distance)
    n = ex.index(count(x, dims), x.type)
    freedom = n if correction == 0 else apply("max", n - number(correction, x.type), 0)
    return center, b.compute(total.shape, lambda i: total.at(i) / freedom)


def _spread(
    root: bool,
    b: Builder,
    x: View,
    dim: Dims = None,
    *,
    correction: Scalar | None = None,
    keepdim: bool = False,
) -> Sequence[Result]:
    dims = dims_of(x, dim)
    center, variance = moments(b, x, dims, 1 if correction is None else correction)
    spread = (
        b.compute(variance.shape, lambda i: apply("sqrt", variance.at(i))) if root else variance
    )
    return [_shaped(b, view, dims) for view in (spread, center)[: len(b.likes)]]


def position_type(extent: sizes.Size) -> Type:
    return I32 if sizes.bounds(extent)[1] < ex.INT32_LIMIT else I64


def position_of_extreme(
    b: Builder, monoid: Monoid, x: View, dims: Sequence[int]
) -> tuple[View, View]:
    """The extreme, and its row-major position among `dims`: the first NaN, else the first tie."""
    extreme = b.reduce(monoid, x.shape, dims, lambda i: _as_number(x.at(i)))
    extents = [x.shape[dim] for dim in dims]
    type = position_type(count(x, dims))

    def candidate(i: Coords) -> Expr:
        y = _as_number(x.at(i))
        position = ex.index(sizes.flatten([i[dim] for dim in dims], extents), type)
        return ex.where(apply("eq", y, extreme.at(i)) | is_nan(y), position, MIN.identity(type))

    return extreme, b.reduce(MIN, x.shape, dims, candidate)


def _with_position(
    monoid: Monoid, b: Builder, x: View, dim: int | None = None, keepdim: bool = False
) -> Sequence[Result]:
    dims = dims_of(x, dim)
    if x.dtype.is_floating_point:  # ties are between the numbers that eager compares
        x = View(x.shape, x.dtype, ex.rounded(x.element, x.dtype))
    found = position_of_extreme(b, monoid, x, dims)
    return [_shaped(b, view, dims) for view in found[-len(b.likes) :]]


@RULES.lowers(aten.aminmax.default)
def aminmax(b: Builder, x: View, *, dim: Dims = None, keepdim: bool = False) -> Sequence[Result]:
    return _plain(MIN, b, x, dim), _plain(MAX, b, x, dim)


@RULES.lowers(aten.linalg_vector_norm.default)
def vector_norm(
    b: Builder,
    x: View,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> View:
    dims, order = dims_of(x, dim), static(ord)

    extreme = {math.inf: MAX, -math.inf: MIN}.get(order)

    def term(i: Coords) -> Expr:
        size = apply("abs", element(x, i, b.like.dtype))
        if order == 0:
            return ex.cast(truth(size), size.type)
        return size if extreme else power_of_constant(size, ex.const(order, size.type))

    total = b.reduce(extreme or SUM, x.shape, dims, term)
    if extreme or order in (0, 1):
        return _shaped(b, total, dims)
    inverse = ex.const(1 / order, total.type)
    return _shaped(
        b, b.compute(total.shape, lambda i: power_of_constant(total.at(i), inverse)), dims
    )


@RULES.lowers(aten.nansum.default)
def nansum(b: Builder, x: View, *args: Any, **kwargs: Any) -> View:
    return _plain(SUM, b, View(x.shape, x.dtype, ex.where(is_nan(x.element), 0, x.element)), *args)


@RULES.lowers(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def count_nonzero(b: Builder, x: View, dim: Dims = None) -> View:
    return _plain(SUM, b, View(x.shape, torch.bool, truth(x.element)), dim)


@RULES.lowers(aten.logsumexp.default)
def logsumexp(b: Builder, x: View, dim: Dims, keepdim: bool = False) -> View:
    dims, dtype = dims_of(x, dim), b.like.dtype
    top = b.reduce(MAX, x.shape, dims, lambda i: element(x, i, dtype))
    shift = b.compute(top.shape, lambda i: ex.where(is_inf(top.at(i)), 0, top.at(i)))
    total = b.reduce(SUM, x.shape, dims, lambda i: apply("exp", element(x, i, dtype) - shift.at(i)))
    return _shaped(b, b.compute(top.shape, lambda i: apply("log", total.at(i)) + shift.at(i)), dims)


def _running(
    monoid: Monoid, b: Builder, x: View, dim: int, dtype: torch.dtype | None = None
) -> View:
    result = b.like.dtype
    if monoid is PRODUCT and result.is_floating_point and not b.traits.keeps_order:
        raise Unsupported("the order of its products decides whether they overflow")
    doubles = result is torch.float32 and b.traits.accumulates_in_double

    def term(i: Coords) -> Expr:
        y = _as_number(element(x, i, result))
        return ex.cast(y, F64) if doubles else y

    return b.scan(monoid, x.shape, dim % max(x.ndim, 1), term)


def _running_extreme(monoid: Monoid, b: Builder, x: View, dim: int) -> Sequence[Result]:
    """The position is that of the last NaN, or else of the last tie."""
    if x.ndim == 0 or b.traits.keeps_order:
        raise Unsupported("ATen's kernel is quicker")
    dim %= x.ndim
    type = position_type(x.shape[dim])

    def stored(i: Coords) -> Expr:
        return _as_number(ex.rounded(x.at(i), x.dtype))

    def candidate(i: Coords) -> Expr:
        leads = apply("eq", stored(i), extremes.at(i)) | is_nan(stored(i))
        return ex.where(leads, ex.index(i[dim], type), 0)

    extremes = b.scan(monoid, x.shape, dim, stored)
    places = b.scan(MAX, x.shape, dim, candidate)
    return lambda i: x.at(replaced(i, dim, ex.lookup(places.at(i), x.shape[dim]))), places.at


_FAMILIES: Sequence[tuple[str, Rule, object]] = (
    ("sum sum.dim_IntList", _plain, SUM),
    ("prod prod.dim_int", _plain, PRODUCT),
    ("max amax", _plain, MAX),
    ("min amin", _plain, MIN),
    ("any any.dim any.dims", _logical, MAX),
    ("all all.dim all.dims", _logical, MIN),
    ("argmax max.dim", _with_position, MAX),
    ("argmin min.dim", _with_position, MIN),
    ("var.correction var_mean.correction", _spread, False),
    ("std.correction std_mean.correction", _spread, True),
    ("cumsum", _running, SUM),
    ("cumprod", _running, PRODUCT),
    ("cummax", _running_extreme, MAX),
    ("cummin", _running_extreme, MIN),
)
for _names, _rule, _setting in _FAMILIES:
    RULES.update(dict.fromkeys(map(overload, _names.split()), functools.partial(_rule, _setting)))
