"""Writing at indices that come from data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Const, Expr, Index, Load, apply
from braze.ir.graph import Stage
from braze.ir.ops import MAX, MIN, SUM, Monoid
from braze.ir.store import coordinates, only_axes
from braze.ir.types import DTYPES, F32, F64, I32, I64, type_of
from braze.ir.walk import still_checked
from braze.lower.builder import (
    RECENT,
    Builder,
    Coords,
    Formula,
    Result,
    Rules,
    Scalar,
    Shape,
    Unsupported,
    View,
    checked,
    lazy,
    number,
    replaced,
)
from braze.lower.elementwise import element
from braze.lower.exact_sums import exact_sum
from braze.lower.indexing import BAD_INDEX, BAD_POSITION, BAD_ROW, advanced_index, at_least_1d
from braze.lower.patches import CHANNELS_LAST
from braze.lower.pointwise import floor_divide, is_nan
from braze.lower.segments import Slices, Update, sorted_sum
from braze.lower.shapes import broadcast, require_shape
from braze.sizes import Axis, Size

aten = torch.ops.aten
RULES = Rules()


def _spelled_out(b: Builder, x: View) -> View:
    """`x` as its formula, if the last few steps made it a constant or a range."""
    if isinstance(load := x.element, Load):
        for store in (s.store for s in b.steps[-RECENT:] if isinstance(s, Stage) and s.is_dense):
            if store.out is load.value and isinstance(store.body, Const | Index):
                formula = View(load.value.shape, x.dtype, ex.rounded(store.body, x.dtype))
                return replace(x, element=formula.at(load.coords))
    return x


def _one_hot(b: Builder, base: View, shape: Shape, update: Update, *, adds: bool) -> View | None:
    """A scatter into a constant as a pointwise formula, which its readers can compute themselves.

    That needs each element to know the one update that may reach it. Any other `base` may be an
    input such as a cache, of which only the updates should be written.
    """
    own = coordinates(shape)
    place = tuple(update(own)[0])
    dims = {at: dim for dim, at in enumerate(place) if at in own and isinstance(at, Axis)}
    is_known = all(
        axis in dims and axis.extent == base.shape[dims[axis]] for axis in only_axes(own)
    )
    if not (is_known and isinstance(_spelled_out(b, base).element, Const)):
        return None

    def updated(i: Coords) -> Expr:
        place, new, mask = update(tuple(i[dims[x]] if isinstance(x, Axis) else 0 for x in own))
        is_hit = functools.reduce(operator.and_, map(ex.same, i, place), mask)
        old, new = base.at(i), ex.cast(new, base.type)
        return still_checked(ex.where(is_hit, old + new if adds else new, old), place)

    return lazy(base.shape, updated)


def _overwritten(b: Builder, base: View, shape: Shape, update: Update) -> View:
    if (formula := _one_hot(b, base, shape, update, adds=False)) is not None:
        return formula
    if not b.traits.keeps_order and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("repeated indices would race, and deterministic algorithms are on")
    return b.scatter(b.compute(base.shape, base.at, base.dtype), shape, update)


def accumulated(b: Builder, base: View, shape: Shape, update: Update, *, repeatable: bool) -> View:
    """`base` plus the updates, added in the type that it is computed in.

    On a GPU they arrive in any order. If `repeatable`, the sum must not depend on that.
    """
    if base.dtype is torch.bool:
        raise Unsupported("it accumulates booleans")
    if (formula := _one_hot(b, base, shape, update, adds=True)) is not None:
        return formula
    repeatable |= torch.are_deterministic_algorithms_enabled()
    if b.traits.keeps_order or not (repeatable and base.type.is_float):
        return b.scatter(b.compute(base.shape, base.at, DTYPES[base.type]), shape, update, SUM)
    slices = Slices.of(base.shape, shape, update)
    if slices.is_worth_sorting:
        return sorted_sum(b, base, slices)
    if base.type is F64:
        raise Unsupported("there is no wider type in which to add float64 exactly")
    total = exact_sum(b, base.shape, shape, update)
    return lazy(base.shape, lambda i: ex.cast(ex.cast(base.at(i), F64) + total.at(i), F32))


@RULES.lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    b: Builder, x: View, indices: Sequence[View | None], values: View, accumulate: bool = False
) -> Result:
    if values.dtype is not x.dtype:
        raise Unsupported("its values have another dtype")
    mask = indices[0]
    if len(indices) == 1 and mask and mask.dtype is torch.bool and values.numel == 1:
        require_shape(b, mask.shape, x.shape[: mask.ndim])

        def filled(i: Coords) -> Expr:
            new = element(values, (), x.dtype)
            return ex.where(mask.at(i[: mask.ndim]), x.at(i) + new if accumulate else new, x.at(i))

        if not (accumulate and x.dtype is torch.bool):
            return filled
    shape, place = advanced_index(b, x, [ids and _spelled_out(b, ids) for ids in indices])
    values = broadcast(b, values, shape)

    def update(i: Coords) -> tuple[Shape, Expr, Expr]:
        return place(i), element(values, i, x.dtype), ex.TRUE

    if not accumulate:
        return _overwritten(b, x, shape, update)
    if x.ndim == values.ndim == 4 and not any(indices[:2]) and b.is_innermost(values, 1):
        return _accumulated_channels_last(b, x, shape, update)
    return accumulated(b, x, shape, update, repeatable=True)


def _accumulated_channels_last(b: Builder, x: View, shape: Shape, update: Update) -> Formula:
    """As for the gradient of an upsampling, so that neighbouring updates stay neighbours."""

    def turned(coords: Shape) -> Coords:
        return tuple(coords[dim] for dim in CHANNELS_LAST)

    def moved(i: Coords) -> tuple[Shape, Expr, Expr]:
        place, term, mask = update(i)
        return turned(place), term, mask

    base = lazy(turned(x.shape), lambda i: x.at((i[0], i[3], i[1], i[2])))
    total = accumulated(b, replace(base, dtype=x.dtype), shape, moved, repeatable=True)
    return lambda i: total.at(turned(i))


def _along(x: View, dim: int, ids: View, source: View | Scalar) -> Update:
    """The update of the `scatter` family."""
    dim %= x.ndim

    def update(i: Coords) -> tuple[Shape, Expr, Expr]:
        place = replaced(i, dim, checked(ids.at(i), x.shape[dim], BAD_POSITION))
        return place, element(source, i, x.dtype), ex.TRUE

    return update


@RULES.lowers(aten.scatter.src, aten.scatter.value)
def scatter(b: Builder, x: View, dim: int, ids: View, source: View | Scalar) -> View:
    x, ids = at_least_1d(x), at_least_1d(ids)
    return _overwritten(b, x, ids.shape, _along(x, dim, ids, source))


@RULES.lowers(aten.scatter_add.default)
def scatter_add(b: Builder, x: View, dim: int, ids: View, source: View) -> View:
    x, ids = at_least_1d(x), at_least_1d(ids)
    return accumulated(b, x, ids.shape, _along(x, dim, ids, source), repeatable=False)


def _flip_negatives(bits: Expr) -> Expr:
    """Between a float's bits and an integer that sorts as the float does, in either direction."""
    return bits ^ (apply("shr", bits, bits.type.bits - 1) & MIN.identity(bits.type))


def _extremes(b: Builder, monoid: Monoid, base: View, shape: Shape, update: Update) -> View:
    """Floats are compared as integers, because atomic float extrema do not propagate NaN."""
    type = base.type

    def key(x: Expr) -> Expr:
        if not type.is_float:
            return x
        bits = apply(f"bits_i{type.bits}", x)
        winner = (MIN if monoid is MAX else MAX).identity(bits.type)
        return ex.where(is_nan(x), winner, _flip_negatives(bits))

    def keyed(i: Coords) -> tuple[Shape, Expr, Expr]:
        place, x, mask = update(i)
        return place, key(x), mask

    keys = b.scatter(b.compute(base.shape, lambda i: key(base.at(i))), shape, keyed, monoid)
    if not type.is_float:
        return keys
    return lazy(base.shape, lambda i: apply(f"bits_{type.value}", _flip_negatives(keys.at(i))))


_REDUCTIONS = {"sum": SUM, "mean": SUM, "amax": MAX, "amin": MIN}


@RULES.lowers(aten.scatter_reduce.two)
def scatter_reduce(
    b: Builder, x: View, dim: int, ids: View, source: View, reduce: str, include_self: bool = True
) -> Result:
    if reduce not in _REDUCTIONS or x.dtype is torch.bool:
        raise Unsupported("there is no atomic op for its reduction")
    x, ids, monoid = at_least_1d(x), at_least_1d(ids), _REDUCTIONS[reduce]
    update = _along(x, dim, ids, source)
    # Only a mean needs the hits counted. Otherwise plain stores mark them.
    type, counting = (I64, SUM) if reduce == "mean" else (I32, None)
    none, one = b.compute(x.shape, lambda i: ex.const(0, type)), ex.const(1, type)
    hits = b.scatter(none, ids.shape, lambda i: (update(i)[0], one, ex.TRUE), counting)

    def start(i: Coords) -> Expr:
        return ex.where(hits.at(i) > 0, monoid.identity(x.type), x.at(i))

    base = x if include_self else lazy(x.shape, start)
    if monoid is not SUM:
        return _extremes(b, monoid, base, ids.shape, update)
    total = accumulated(b, base, ids.shape, update, repeatable=False)

    def mean(i: Coords) -> Expr:
        count = ex.cast(apply("max", hits.at(i) + int(include_self), 1), x.type)
        if x.type.is_float:
            return total.at(i) / count
        return floor_divide(ex.rounded(total.at(i), x.dtype), count)

    return mean if reduce == "mean" else total


def _by_rows(x: View, dim: int, ids: View, source: Formula) -> tuple[Shape, Update]:
    """The shape and update of the `index_add` family."""
    dim %= x.ndim

    def update(i: Coords) -> tuple[Shape, Expr, Expr]:
        row = checked(ids.at([i[dim]]), x.shape[dim], BAD_INDEX)
        return replaced(i, dim, row), source(i), ex.TRUE

    return replaced(x.shape, dim, ids.numel), update


@RULES.lowers(aten.index_add.default)
def index_add(b: Builder, x: View, dim: int, ids: View, source: View, *, alpha: Scalar = 1) -> View:
    x = at_least_1d(x)
    rows = _by_rows(x, dim, ids, lambda i: source.at(i) * number(alpha, x.type))
    return accumulated(b, x, *rows, repeatable=False)


@RULES.lowers(aten.index_copy.default)
def index_copy(b: Builder, x: View, dim: int, ids: View, source: View) -> View:
    x = at_least_1d(x)
    return _overwritten(b, x, *_by_rows(x, dim, ids, source.at))


@RULES.lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(b: Builder, x: View, dim: int, ids: View, fill: View | Scalar) -> Formula:
    """Marks the rows first, so that the fill is pointwise and repeated indices cannot race."""
    extent = at_least_1d(x).shape[dim]

    def mark(i: Coords) -> tuple[Shape, Expr, Expr]:
        return [checked(ids.at(i), extent, BAD_INDEX, wraps=True)], ex.TRUE, ex.TRUE

    marked = b.scatter(b.compute([extent], lambda i: ex.FALSE), ids.shape, mark)
    return lambda i: ex.where(marked.at([i[dim]] if i else []), element(fill, i, x.dtype), x.at(i))


@RULES.lowers(aten.embedding_dense_backward.default)
def embedding_backward(
    b: Builder, grad: View, ids: View, rows: Size, padding: Size, by_frequency: bool
) -> Result:
    """Atomics sum into one slot per token, where tokens are fewer than rows."""
    if by_frequency:
        raise Unsupported("it scales by frequency")
    tokens, width, type = ids.numel, grad.shape[-1], type_of(b.like.dtype)
    ids, grad = ids.reshaped([tokens]), grad.reshaped([tokens, width])

    def row(token: Size) -> Size:
        return checked(ids.at([token]), rows, BAD_ROW)

    def update(
        i: Coords, slot: Callable[[Size], Size] = lambda row: row
    ) -> tuple[Shape, Expr, Expr]:
        counts = apply("ne", ex.cast(ids.at(i[:1]), I64), ex.index(padding))
        return (slot(row(i[0])), i[1]), grad.at(i), counts

    def summed(slots: Size, update: Update) -> View:
        zeros = View((slots, width), b.like.dtype, ex.const(0, type))
        return accumulated(b, zeros, grad.shape, update, repeatable=True)

    sorts = (
        not b.traits.keeps_order and Slices.of(b.like.shape, grad.shape, update).is_worth_sorting
    )
    if sorts or sizes.hint(tokens) * 2 > sizes.hint(rows):
        return summed(rows, update)
    unused = b.compute([rows], lambda i: ex.index(tokens))
    first = b.scatter(unused, [tokens], lambda i: ([row(i[0])], ex.index(i[0]), ex.TRUE), MIN)

    @functools.cache
    def slot(row: Size) -> Size:
        return ex.lookup(apply("min", first.at([row]), ex.index(tokens - 1)), tokens)

    sums = summed(tokens, functools.partial(update, slot=slot))

    def dense(i: Coords) -> Expr:
        used = first.at(i[:1]) < ex.index(tokens)
        return ex.where(used, sums.at((slot(i[0]), i[1])), 0)

    return dense
