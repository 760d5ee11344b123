"""Ops that move elements without computing: joining, shuffling, flipping and slice updates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from braze import sizes
from braze.frontend.windows import with_windows
from braze.ir import expr as ex
from braze.ir.expr import Expr
from braze.ir.graph import Patch, Stage
from braze.ir.ops import SUM
from braze.ir.store import Store, coordinates, only_axes
from braze.lower.builder import (
    Builder,
    Coords,
    Formula,
    Result,
    Rules,
    Shape,
    Unsupported,
    View,
    lazy,
    replaced,
)
from braze.lower.elementwise import element
from braze.lower.positions import checked_position, wrapped
from braze.lower.shapes import require_shape
from braze.sizes import Size

aten = torch.ops.aten
RULES = Rules()


def _converted(x: View, dtype: torch.dtype) -> View:
    return View(x.shape, dtype, element(x, coordinates(x.shape), dtype))


@RULES.lowers(aten.cat.default)
def cat(b: Builder, tensors: Sequence[View], dim: int = 0) -> Result:
    like = b.like
    dim %= len(like.shape)
    pieces: list[tuple[Size, View]] = []
    start: Size = 0
    for x in tensors:
        if 0 not in x.shape:
            pieces.append((start, _converted(x, like.dtype)))
            start += x.shape[dim]

    def choose(i: Coords) -> Expr:
        chosen = None
        for start, x in reversed(pieces):
            inside = ex.within(i[dim] - start, x.shape[dim])
            own = x.at(replaced(i, dim, i[dim] - start), inside)
            chosen = own if chosen is None else ex.where(inside, own, chosen)
        assert chosen is not None
        return chosen

    joined = b.compute(like.shape, choose, like.dtype)
    stage = b.steps.pop()
    assert isinstance(stage, Stage)

    def piece(start: Size, x: View) -> Store:
        i = coordinates(x.shape)
        return Store(stage.store.out, only_axes(i), replaced(i, dim, i[dim] + start), x.element)

    b.steps.append(replace(stage, pieces=tuple(piece(*each) for each in pieces)))
    return joined


@RULES.lowers(aten.stack.default)
def stack(b: Builder, tensors: Sequence[View], dim: int = 0) -> Result:
    dim %= len(b.like.shape)
    return cat(b, [x.reshaped((*x.shape[:dim], 1, *x.shape[dim:])) for x in tensors], dim)


@RULES.lowers(aten.flip.default)
def flip(b: Builder, x: View, dims: Sequence[int]) -> Formula:
    flipped = {dim % max(x.ndim, 1) for dim in dims}
    return lambda i: x.at([x.shape[d] - 1 - c if d in flipped else c for d, c in enumerate(i)])


@RULES.lowers(aten.roll.default)
def roll(b: Builder, x: View, shifts: Shape, dims: Sequence[int] = ()) -> View:
    if not dims:
        return roll(b, x.reshaped([x.numel]), shifts, [0]).reshaped(x.shape)

    def shifted(i: Coords) -> Expr:
        for shift, dim in zip(shifts, dims, strict=True):
            i = replaced(i, dim % x.ndim, sizes.mod(i[dim] - shift, x.shape[dim]))
        return x.at(i)

    return lazy(x.shape, shifted)


@RULES.lowers(aten.repeat.default)
def repeat(b: Builder, x: View, repeats: Shape) -> Formula:
    return lambda i: x.at(list(map(sizes.mod, i[len(i) - x.ndim :], x.shape)))


def _permuted(x: View, order: Sequence[int]) -> View:
    shape = tuple(x.shape[dim] for dim in order)
    i = coordinates(shape)
    return View(shape, x.dtype, x.at([i[order.index(dim)] for dim in range(x.ndim)]))


@RULES.lowers(aten.permute_copy.default)
def permute_copy(b: Builder, x: View, order: Sequence[int]) -> View:
    return _permuted(x, [dim % x.ndim for dim in order])


@RULES.lowers(aten.t_copy.default, aten.transpose_copy.int)
def transpose_copy(b: Builder, x: View, first: int = 0, second: int = -1) -> View:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permuted(x, order)


@RULES.lowers(aten.view_copy.default, aten.unsqueeze_copy.default, aten.squeeze_copy.dim)
def view_copy(b: Builder, x: View, *how: object) -> View:
    return x.reshaped(b.like.shape)


def _shuffled(b: Builder, x: View, split: Shape, order: Sequence[int]) -> View:
    return _permuted(x.reshaped(split), order).reshaped(b.like.shape)


@RULES.lowers(aten.pixel_shuffle.default)
def pixel_shuffle(b: Builder, x: View, factor: int) -> View:
    planes = sizes.product(b.like.shape[:-2])
    return _shuffled(b, x, (planes, factor, factor, *x.shape[-2:]), (0, 3, 1, 4, 2))


@RULES.lowers(aten.pixel_unshuffle.default)
def pixel_unshuffle(b: Builder, x: View, factor: int) -> View:
    planes, (height, width) = sizes.product(x.shape[:-2]), b.like.shape[-2:]
    return _shuffled(b, x, (planes, height, factor, width, factor), (0, 2, 4, 1, 3))


@RULES.lowers(aten.channel_shuffle.default)
def channel_shuffle(b: Builder, x: View, groups: Size) -> View:
    batch, channels, *plane = x.shape
    split = (batch, groups, sizes.floordiv(channels, groups), sizes.product(plane))
    return _shuffled(b, x, split, (0, 2, 1, 3))


def _require_apart(b: Builder) -> None:
    """A scatter keeps the layout of its base. Where that overlaps, one update changes several."""
    reach = 1
    hints = zip(map(sizes.hint, b.like.strides), map(sizes.hint, b.like.shape), strict=True)
    for stride, extent in sorted(hints):
        if extent > 1 and stride < reach:
            raise Unsupported("elements of its result share memory")
        reach += stride * (extent - 1)


def _zeros(b: Builder) -> View:
    return View((), b.like.dtype, element(0, (), b.like.dtype))


@RULES.lowers(aten.slice_scatter.default)
def slice_scatter(
    b: Builder,
    base: View,
    x: View,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> View:
    _require_apart(b)
    shape = b.like.shape
    dim, x = dim % len(shape), _converted(x, base.dtype)
    first = sizes.maximum(wrapped(0 if start is None else start, shape[dim]), 0)
    last = shape[dim] if end is None else sizes.minimum(wrapped(end, shape[dim]), shape[dim])
    length = sizes.ceildiv(sizes.maximum(last - first, 0), step)
    require_shape(b, x.shape, replaced(shape, dim, length))

    def updated(i: Coords) -> Expr:
        moved = i[dim] - first
        inside = ex.within(moved, x.shape[dim] * step) & ex.same(sizes.mod(moved, step), 0)
        # Where it is inside, this is `moved // step`. Elsewhere it is more often within `x`.
        position = sizes.floordiv(i[dim], step) - sizes.floordiv(first, step)
        own = x.at(replaced(i, dim, position), inside)
        return ex.where(inside, own, base.at(i))

    own = coordinates(x.shape)
    return _patched(b, updated, base, replaced(own, dim, first + own[dim] * step), x)


@RULES.lowers(aten.select_scatter.default)
def select_scatter(b: Builder, base: View, x: View, dim: int, position: Size) -> View:
    _require_apart(b)
    dim %= len(b.like.shape)
    require_shape(b, x.shape, b.like.shape[:dim] + b.like.shape[dim + 1 :])
    chosen = checked_position(b, position, b.like.shape[dim])

    def updated(i: Coords) -> Expr:
        own = element(x, i[:dim] + i[dim + 1 :], base.dtype)
        return ex.where(ex.same(i[dim], chosen), own, base.at(i))

    own = coordinates(x.shape)
    return _patched(b, updated, base, (*own[:dim], chosen, *own[dim:]), _converted(x, base.dtype))


def _patched(b: Builder, formula: Formula, base: View, place: Coords, x: View) -> View:
    """A stage for `formula`, which is `base` with each element of `x` put in its `place`."""
    result, stage = b.compute(b.like.shape, formula, b.like.dtype), b.steps.pop()
    assert isinstance(stage, Stage)
    store = Store(stage.store.out, only_axes(coordinates(x.shape)), place, x.element)
    b.steps.append(replace(stage, patch=Patch(base.element, store)))
    return result


@RULES.lowers(aten.slice_backward.default)
def slice_backward(b: Builder, grad: View, shape: Shape, dim: int, *bounds: Size) -> View:
    return slice_scatter(b, _zeros(b), grad, dim, *bounds)


@RULES.lowers(aten.select_backward.default)
def select_backward(b: Builder, grad: View, shape: Shape, dim: int, position: Size) -> View:
    return select_scatter(b, _zeros(b), grad, dim, position)


@RULES.lowers(aten.diagonal_scatter.default)
def diagonal_scatter(
    b: Builder, base: View, x: View, offset: int = 0, rows: int = 0, columns: int = 1
) -> Formula:
    _require_apart(b)
    shape = b.like.shape
    rest = sorted({*range(len(shape))} - {rows % len(shape), columns % len(shape)})
    length = sizes.minimum(shape[rows] + min(offset, 0), shape[columns] - max(offset, 0))
    require_shape(b, x.shape, [*(shape[dim] for dim in rest), sizes.maximum(length, 0)])

    def updated(i: Coords) -> Expr:
        others = [i[dim] for dim in rest]
        along = i[rows if offset >= 0 else columns]
        on_it = ex.same(i[rows] + offset, i[columns]) & ex.within(along, x.shape[-1])
        return ex.where(on_it, _converted(x, base.dtype).at([*others, along], on_it), base.at(i))

    return updated


@RULES.lowers(aten.diagonal_backward.default)
def diagonal_backward(b: Builder, grad: View, shape: Shape, *placement: int) -> Formula:
    return diagonal_scatter(b, _zeros(b), grad, *placement)


@RULES.lowers(aten.diag_embed.default)
def diag_embed(b: Builder, x: View, offset: int = 0, rows: int = -2, columns: int = -1) -> Formula:
    return diagonal_scatter(b, _zeros(b), x, offset, rows, columns)


@RULES.lowers(aten.unfold_backward.default)
def unfold_backward(b: Builder, grad: View, shape: Shape, dim: int, size: int, step: int) -> View:
    if not shape:
        return grad.reshaped([])
    dim %= len(shape)

    def share(i: Coords, r: Coords) -> Expr:
        window, offset = sizes.floordiv(i[dim], step) - r[0], sizes.mod(i[dim], step) + r[0] * step
        covers = ex.within(window, grad.shape[dim]) & ex.within(offset, size)
        return ex.where(covers, grad.at((*replaced(i, dim, window), offset), covers), 0)

    return b.fold(SUM, b.like.shape, [sizes.ceildiv(size, step)], share)


@RULES.lowers(with_windows)
def unfold_scatter(
    b: Builder, base: View, windows: View, dim: int, size: int, step: int
) -> Formula:
    dim %= base.ndim

    def updated(i: Coords) -> Expr:
        window, offset = sizes.floordiv(i[dim], step), sizes.mod(i[dim], step)
        covers = ex.within(window, windows.shape[dim]) & ex.within(offset, size)
        return ex.where(covers, windows.at((*replaced(i, dim, window), offset), covers), base.at(i))

    return updated
