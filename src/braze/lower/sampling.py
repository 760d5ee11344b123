"""`grid_sample` and its gradients: each point of a grid blends the pixels around it."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from braze.ir import expr as ex
from braze.ir.expr import Expr, apply, where
from braze.ir.ops import SUM
from braze.ir.types import DTYPES, I32
from braze.lower.builder import Builder, Coords, Formula, Result, Rules, Shape, Unsupported, View
from braze.lower.pointwise import is_nan
from braze.sizes import Size

aten = torch.ops.aten
RULES = Rules()

LINEAR, NEAREST, CUBIC = range(3)  # modes of interpolation
ZEROS, BORDER, REFLECTION = range(3)  # and of padding
SHARPNESS = -0.75  # of the cubic


class Tap(NamedTuple):
    """A pixel along one dimension. `slope` is the derivative of `weight` by the grid."""

    position: Size
    exists: Expr
    weight: Expr
    slope: Expr


@dataclass(frozen=True)
class Sampler:
    """Eager's kernels differ in what they make of a point that is not finite. A CPU's for images
    multiplies a missing pixel's 0 by its weight, where the others leave that pixel out."""

    x: View
    grid: View
    mode: int
    padding: int
    aligns_corners: bool
    spreads_nan: bool
    lost: float  # where a NaN is taken to be, before it is moved to the border

    @staticmethod
    def of(b: Builder, x: View, grid: View, mode: int, padding: int, aligns: bool) -> Sampler:
        rank = x.ndim - 2
        is_known = mode in range(3 if rank == 2 else 2) and padding in range(3)
        fits = grid.ndim == x.ndim and (grid.shape[0], grid.shape[-1]) == (x.shape[0], rank)
        if not (is_known and fits and x.dtype is grid.dtype and x.dtype.is_floating_point):
            raise Unsupported("eager refuses its operands")
        is_cpu, is_backward = b.device.type == "cpu", len(b.likes) > 1
        spreads_nan, lost = is_cpu and rank == 2, 0.0
        if not spreads_nan and mode != CUBIC:
            lost = math.nan if is_backward else math.inf if is_cpu else 0.0
        return Sampler(x, grid, mode, padding, aligns, spreads_nan, lost)

    def corners(self, point: Coords) -> Iterator[tuple[Tap, ...]]:
        """`point` has the batch and the place in the grid, whose last dimension is reversed."""
        extents = self.x.shape[2:]
        places = (self.grid.at((*point, k)) for k in reversed(range(len(extents))))
        return itertools.product(*map(self._taps, places, extents))

    def pixel(self, i: Coords, corner: Sequence[Tap]) -> Expr:
        """For the batch and the channel of `i`."""
        exists = _all_exist(corner)
        return where(exists, self.x.at((*i[:2], *(tap.position for tap in corner)), exists), 0)

    def term(self, corner: Sequence[Tap], product: Expr) -> Expr:
        is_kept = self.spreads_nan or self.mode == CUBIC
        return product if is_kept else where(_all_exist(corner), product, 0)

    def _taps(self, place: Expr, extent: Size) -> list[Tap]:
        n, one = ex.index(extent, place.type), ex.const(1, place.type)
        scale = (n - 1 if self.aligns_corners else n) * 0.5
        at = (place + 1) * scale - (0 if self.aligns_corners else 0.5)
        if self.mode == CUBIC:
            first = apply("floor", at)
            shares = enumerate(_cubic(at - first), -1)
            return [
                _tap(self._padded(first + k, n)[0], extent, weight, slope * scale)
                for k, (weight, slope) in shares
            ]
        at, turn = self._padded(at, n)
        if self.mode == NEAREST:
            return [_tap(apply("rint", at), extent, one, one * 0)]
        first, slope = apply("floor", at), turn * scale
        return [
            _tap(first, extent, first + 1 - at, -slope),
            _tap(first + 1, extent, at - first, slope),
        ]

    def _padded(self, at: Expr, n: Expr) -> tuple[Expr, Expr]:
        """The place that padding shows at `at`, and its derivative."""
        turn: Expr = ex.const(1, at.type)
        if self.padding == REFLECTION:
            low, span = (0.0, n - 1) if self.aligns_corners else (-0.5, n)
            distance = apply("abs", at - low)
            flips = apply("floor", distance / (2 * span))
            rest = apply("fma", -flips, 2 * span, distance)
            turn = where((at < low) ^ (rest >= span), -turn, turn)
            at = where(span > 0, apply("min", rest, 2 * span - rest) + low, 0)
        if self.padding == ZEROS:
            return at, turn
        is_inside = (at > 0) & (at < n - 1)
        clipped = apply("min", apply("max", where(is_nan(at), self.lost, at), 0), n - 1)
        return clipped, where(is_inside, turn, 0)


def _tap(at: Expr, extent: Size, weight: Expr, slope: Expr) -> Tap:
    exists = (at >= 0) & (at < ex.index(extent, at.type))
    last = ex.index(extent - 1, I32)  # which a float may have been rounded past
    position = apply("min", ex.cast(where(exists, at, 0), I32), last)
    return Tap(ex.lookup(position, extent), exists, weight, slope)


def _cubic(t: Expr) -> list[tuple[Expr, Expr]]:
    """The weights of the four pixels around a point that is `t` past the second, with slopes."""
    a = SHARPNESS

    def near(d: Expr) -> tuple[Expr, Expr]:
        return (d * (a + 2) - (a + 3)) * d * d + 1, (d * (3 * a + 6) - (2 * a + 6)) * d

    def far(d: Expr) -> tuple[Expr, Expr]:
        return ((d * a - 5 * a) * d + 8 * a) * d - 4 * a, (d * (3 * a) - 10 * a) * d + 8 * a

    return [far(t + 1), near(t), *((weight, -slope) for weight, slope in (near(1 - t), far(2 - t)))]


def _all_exist(corner: Sequence[Tap]) -> Expr:
    return functools.reduce(operator.and_, (tap.exists for tap in corner))


def _weight(corner: Sequence[Tap], sloped: int | None = None) -> Expr:
    factors = (tap.slope if dim == sloped else tap.weight for dim, tap in enumerate(corner))
    return functools.reduce(operator.mul, factors)


def _point(i: Coords) -> Coords:
    return (i[0], *i[2:])


@RULES.lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
@RULES.lowers(aten.cudnn_grid_sampler.default)
def grid_sample(
    b: Builder, x: View, grid: View, mode: int = LINEAR, padding: int = ZEROS, aligns: bool = True
) -> Formula:
    sampler = Sampler.of(b, x, grid, mode, padding, aligns)

    def blend(i: Coords) -> Expr:
        corners = sampler.corners(_point(i))
        terms = (sampler.term(c, sampler.pixel(i, c) * _weight(c)) for c in corners)
        return functools.reduce(operator.add, terms)

    return blend


@RULES.lowers(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(
    b: Builder,
    grad: View,
    x: View,
    grid: View,
    mode: int,
    padding: int,
    aligns: bool,
    wanted: Sequence[bool],
) -> Sequence[Result]:
    if not b.traits.keeps_order and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("its sums would race, and deterministic algorithms are on")
    sampler = Sampler.of(b, x, grid, mode, padding, aligns)
    return _of_pixels(b, sampler, grad) if b.likes[0] else None, _of_grid(b, sampler, grad)


@RULES.lowers(aten.cudnn_grid_sampler_backward.default)
def cudnn_backward(b: Builder, x: View, grid: View, grad: View) -> Sequence[Result]:
    return grid_sample_backward(b, grad, x, grid, LINEAR, ZEROS, True, (True, True))


def _of_pixels(b: Builder, sampler: Sampler, grad: View) -> View:
    def update(k: int, i: Coords) -> tuple[Shape, Expr, Expr]:
        corner = list(sampler.corners(_point(i)))[k]
        place = (*i[:2], *(tap.position for tap in corner))
        return place, grad.at(i) * _weight(corner), _all_exist(corner)

    total = b.compute(sampler.x.shape, lambda i: ex.const(0, grad.type), DTYPES[grad.type])
    for k in range({LINEAR: 2, NEAREST: 1, CUBIC: 4}[sampler.mode] ** (grad.ndim - 2)):
        total = b.scatter(total, grad.shape, functools.partial(update, k), SUM)
    return total


def _of_grid(b: Builder, sampler: Sampler, grad: View) -> Formula:
    def along(dim: int) -> View:
        def pull(i: Coords) -> Expr:
            corners = sampler.corners(_point(i))
            terms = (sampler.term(c, sampler.pixel(i, c) * _weight(c, dim)) for c in corners)
            return functools.reduce(operator.add, terms) * grad.at(i)

        return b.reduce(SUM, grad.shape, [1], pull)

    if sampler.mode == NEAREST:
        return lambda i: ex.const(0, grad.type)
    first, *others = map(along, reversed(range(grad.ndim - 2)))

    def interleaved(i: Coords) -> Expr:
        found = first.at(at := (i[0], 0, *i[1:-1]))
        for k, other in enumerate(others, 1):
            found = where(ex.same(i[-1], k), other.at(at), found)
        return found

    return interleaved
