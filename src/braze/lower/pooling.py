"""Pooling. A gradient gathers from the windows that cover each pixel, so it is deterministic."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from braze import sizes
from braze.frontend.nodes import overload
from braze.frontend.tracing.operands import MAX_POOL_BACKWARDS
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply
from braze.ir.ops import MAX, MIN, SUM, Monoid
from braze.ir.types import I64
from braze.lower.builder import Builder, Coords, Formula, Result, Rule, Rules, Shape, View, lazy
from braze.lower.pointwise import is_nan, trunc_divide
from braze.lower.reductions import position_type
from braze.sizes import Size

RULES = Rules()

UNROLLED_TAPS = 27  # 5 x 5 and 3 x 3 x 3 windows become pointwise code


@dataclass(frozen=True)
class Taps:
    """Along one dimension, the coordinates that each element of a result draws on.

    `source(coordinate, tap)` gives one of them, and whether it exists.
    """

    count: Size
    source: Callable[[Size, Size], tuple[Size, Expr]]


@dataclass(frozen=True)
class Windows:
    """Along one dimension: a window's pixels, a pixel's windows, and what an average divides by."""

    pixels: Taps
    covering: Taps
    length: Callable[[Size], Size]


def _sliding(
    extent: Size, count: Size, kernel: Size, stride: Size, pad: Size, dilation: Size, padded: bool
) -> Windows:
    """With `padded`, the padding counts towards a window's length."""
    reach = (kernel - 1) * dilation + 1

    def pixel(window: Size, tap: Size) -> tuple[Size, Expr]:
        position = window * stride - pad + tap * dilation
        return position, ex.within(position, extent)

    def covering(position: Size, tap: Size) -> tuple[Size, Expr]:
        window = sizes.floordiv(position + pad, stride) - tap
        offset = sizes.mod(position + pad, stride) + tap * stride
        return window, ex.within(window, count) & ex.within(offset, reach)

    def length(window: Size) -> Size:
        start, margin = window * stride - pad, pad if padded else 0
        return sizes.minimum(start + kernel, extent + margin) - sizes.maximum(start, -margin)

    return Windows(Taps(kernel, pixel), Taps(sizes.ceildiv(reach, stride), covering), length)


def _overlapped(cell: Size, cells: Size, others: Size) -> tuple[Size, Size]:
    """Where a line is cut into `cells` and into `others`: the first that `cell` meets, how many."""
    first = sizes.floordiv(cell * others, cells)
    return first, sizes.ceildiv((cell + 1) * others, cells) - first


def _overlaps(cells: Size, others: Size) -> Taps:
    if isinstance(cells, int) and isinstance(others, int):
        most: Size = max(sizes.hint(_overlapped(cell, cells, others)[1]) for cell in range(cells))
    else:
        most = sizes.exact_div(others, cells) or sizes.ceildiv(others, cells) + 1

    def source(cell: Size, tap: Size) -> tuple[Size, Expr]:
        first, count = _overlapped(cell, cells, others)
        return first + tap, ex.within(tap, count)

    return Taps(1, lambda cell, tap: (0, ex.TRUE)) if others == 1 else Taps(most, source)


def _adaptive(extent: Size, count: Size) -> Windows:
    return Windows(
        _overlaps(count, extent),
        _overlaps(extent, count),
        lambda window: _overlapped(window, count, extent)[1],
    )


def gathered(
    b: Builder,
    monoid: Monoid,
    shape: Shape,
    taps: Sequence[Taps],
    term: Callable[[Coords, Coords, Expr], Expr],
) -> View:
    """Combines `term(i, source, exists)` over the taps of the last dimensions of `shape`."""

    def tapped(i: Coords, r: Coords) -> Expr:
        lead = len(i) - len(taps)
        found = [along.source(*at) for along, *at in zip(taps, i[lead:], r, strict=True)]
        exists = functools.reduce(operator.and_, (exists for _, exists in found))
        x = term(i, (*i[:lead], *(source for source, _ in found)), exists)
        return ex.where(exists, x, monoid.identity(x.type))

    return b.fold(monoid, shape, [along.count for along in taps], tapped, unrolled=UNROLLED_TAPS)


def _position(pixel: Coords, shape: Shape, rank: int) -> Expr:
    """A pixel's row-major position in its plane, which is what ATen's indices hold."""
    plane = shape[-rank:]
    return ex.index(sizes.flatten(pixel[-rank:], plane), position_type(sizes.product(plane)))


def _maximum(b: Builder, x: View, windows: Sequence[Windows]) -> Sequence[Result]:
    """As in eager, the index is that of the last NaN, or else of the first tie."""
    shape, taps = b.like.shape, [along.pixels for along in windows]
    top = gathered(b, MAX, shape, taps, lambda i, pixel, exists: x.at(pixel, exists))

    def candidate(i: Coords, pixel: Coords, exists: Expr) -> Expr:
        y, position = x.at(pixel, exists), _position(pixel, x.shape, len(taps))
        tie = ex.where(apply("eq", y, top.at(i)), position, MIN.identity(position.type))
        return ex.where(is_nan(y), ~position, tie)

    first = gathered(b, MIN, shape, taps, candidate)
    return top, lambda i: apply("max", first.at(i), ~first.at(i))


def _maximum_backward(b: Builder, grad: View, chosen: View, windows: Sequence[Windows]) -> View:
    def share(i: Coords, window: Coords, exists: Expr) -> Expr:
        own = _position(i, b.like.shape, len(windows))
        if chosen.type is not I64:  # only the low bits were saved
            own = ex.rounded(own, chosen.dtype)
        won = apply("eq", ex.cast(chosen.at(window, exists), own.type), own)
        return ex.where(won, grad.at(window, exists), 0)

    return gathered(b, SUM, b.like.shape, [along.covering for along in windows], share)


def _divided(x: View, windows: Sequence[Windows], divisor: Size | None) -> Formula:
    def formula(i: Coords) -> Expr:
        lengths = (w.length(c) for w, c in zip(windows, i[-len(windows) :], strict=True))
        n = ex.index(sizes.product(lengths) if divisor is None else divisor, x.type)
        return x.at(i) / n if x.type.is_float else trunc_divide(x.at(i), n)

    return formula


def _summed(b: Builder, x: View, taps: Sequence[Taps]) -> View:
    return gathered(b, SUM, b.like.shape, taps, lambda i, source, exists: x.at(source, exists))


def _average(b: Builder, x: View, windows: Sequence[Windows], divisor: Size | None) -> Formula:
    return _divided(_summed(b, x, [along.pixels for along in windows]), windows, divisor)


def _average_backward(
    b: Builder, grad: View, windows: Sequence[Windows], divisor: Size | None
) -> View:
    shares = lazy(grad.shape, _divided(grad, windows, divisor))
    return _summed(b, shares, [along.covering for along in windows])


Setting: TypeAlias = Size | Sequence[Size]
"""One number for all the dimensions, or one for each."""


def _sliding_windows(
    rank: int,
    shapes: tuple[Shape, Shape],
    kernel: Setting,
    stride: Setting = (),
    pad: Setting = 0,
    dilation: Setting = 1,
    *,
    padded: bool = False,
) -> list[Windows]:
    def along(dim: int, setting: Setting) -> Size:
        return setting[dim % len(setting)] if isinstance(setting, Sequence) else setting

    def windows(dim: int) -> Windows:
        size, step, margin, gap = (along(dim, s) for s in (kernel, stride or kernel, pad, dilation))
        return _sliding(shapes[0][dim], shapes[1][dim], size, step, margin, gap, padded)

    return [windows(dim) for dim in range(-rank, 0)]


def _adaptive_windows(rank: int, image: Shape, pooled: Shape) -> list[Windows]:
    return list(map(_adaptive, image[-rank:], pooled[-rank:]))


def max_pool(rank: int, b: Builder, x: View, *settings: Setting) -> Sequence[Result]:
    """`ceil_mode` shows in the result's shape, and changes nothing else."""
    return _maximum(b, x, _sliding_windows(rank, (x.shape, b.like.shape), *settings[:4]))


def max_pool_backward(rank: int, b: Builder, grad: View, x: View, *rest: Any) -> View:
    windows = _sliding_windows(rank, (x.shape, grad.shape), *rest[:4])
    return _maximum_backward(b, grad, rest[-1], windows)


def avg_pool(
    rank: int,
    b: Builder,
    x: View,
    kernel: Setting,
    stride: Setting = (),
    pad: Setting = 0,
    ceil_mode: bool = False,
    padded: bool = True,
    divisor: Size | None = None,
) -> Formula:
    windows = _sliding_windows(rank, (x.shape, b.like.shape), kernel, stride, pad, padded=padded)
    return _average(b, x, windows, divisor)


def avg_pool_backward(rank: int, b: Builder, grad: View, x: View, *rest: Any) -> View:
    *settings, _, padded, divisor = rest
    windows = _sliding_windows(rank, (x.shape, grad.shape), *settings, padded=padded)
    return _average_backward(b, grad, windows, divisor)


def adaptive_max_pool(rank: int, b: Builder, x: View, size: Setting) -> Sequence[Result]:
    return _maximum(b, x, _adaptive_windows(rank, x.shape, b.like.shape))


def adaptive_max_pool_backward(rank: int, b: Builder, grad: View, x: View, chosen: View) -> View:
    return _maximum_backward(b, grad, chosen, _adaptive_windows(rank, x.shape, grad.shape))


def adaptive_avg_pool(rank: int, b: Builder, x: View, size: Setting) -> Formula:
    return _average(b, x, _adaptive_windows(rank, x.shape, b.like.shape), None)


def adaptive_avg_pool_backward(rank: int, b: Builder, grad: View, x: View) -> View:
    return _average_backward(b, grad, _adaptive_windows(rank, x.shape, grad.shape), None)


_BY_NAME: dict[str, tuple[Rule, Rule]] = {
    "max_pool{}d_with_indices": (max_pool, max_pool_backward),
    "avg_pool{}d": (avg_pool, avg_pool_backward),
    "adaptive_max_pool{}d": (adaptive_max_pool, adaptive_max_pool_backward),
    "_adaptive_avg_pool{}d": (adaptive_avg_pool, adaptive_avg_pool_backward),
}
for _name, (_forward, _backward) in _BY_NAME.items():
    for _rank in (2, 3):
        RULES[overload(_name.format(_rank))] = functools.partial(_forward, _rank)
        RULES[overload(_name.format(_rank) + "_backward")] = functools.partial(_backward, _rank)
for _rank, _op in MAX_POOL_BACKWARDS.items():
    RULES[_op] = functools.partial(max_pool_backward, _rank)
