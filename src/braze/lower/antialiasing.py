"""Resizing with a filter that widens as the image shrinks, one dimension after the other."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from braze.ir import expr as ex
from braze.ir.expr import Expr, apply, where
from braze.ir.ops import SUM
from braze.ir.types import I32, Type
from braze.lower.builder import Builder, Coords, Rules, Unsupported, View, replaced, static
from braze.sizes import Size

aten = torch.ops.aten
RULES = Rules()


def _triangle(d: Expr) -> Expr:
    return apply("max", 1 - d, 0)


def _cubic(d: Expr) -> Expr:
    """With a sharpness of -0.5, where plain bicubic resizing has -0.75."""
    near, far = (d * 1.5 - 2.5) * d * d + 1, (((d - 5) * d + 8) * d - 4) * -0.5
    return where(d < 1, near, where(d < 2, far, 0))


@dataclass(frozen=True)
class Filter:
    """From `length` pixels to `count`. `shape` gives a weight by distance, up to `radius`."""

    shape: Callable[[Expr], Expr]
    radius: int
    length: int
    count: int
    scale: float
    type: Type

    @property
    def support(self) -> float:
        return self.radius * max(self.scale, 1)

    @property
    def taps(self) -> int:
        return 2 * math.ceil(self.support) + 1

    def first(self, result: Size) -> Expr:
        return apply("max", ex.cast(self._centre(result) - self.support + 0.5, I32), 0)

    def weight(self, result: Size, pixel: Expr) -> tuple[Expr, Expr]:
        """Before it is normalised, and whether `result` reads that pixel."""
        centre = self._centre(result)
        end = apply("min", ex.cast(centre + self.support + 0.5, I32), self.length)
        distance = (ex.cast(pixel, self.type) - centre + 0.5) * (1 / max(self.scale, 1))
        return self.shape(apply("abs", distance)), (pixel >= self.first(result)) & (pixel < end)

    def _centre(self, result: Size) -> Expr:
        return (ex.index(result, self.type) + 0.5) * self.scale


def _totals(b: Builder, by: Filter) -> View:
    def term(i: Coords, r: Coords) -> Expr:
        weight, is_read = by.weight(i[0], by.first(i[0]) + ex.index(r[0], I32))
        return where(is_read, weight, 0)

    return b.fold(SUM, [by.count], [by.taps], term)


def _filtered(b: Builder, x: View, dim: int, by: Filter) -> View:
    totals = b.once(_totals, by)

    def term(i: Coords, r: Coords) -> Expr:
        weight, is_read = by.weight(i[dim], pixel := by.first(i[dim]) + ex.index(r[0], I32))
        place = replaced(i, dim, ex.lookup(where(is_read, pixel, 0), by.length))
        return where(is_read, x.at(place) * (weight / totals.at([i[dim]])), 0)

    return b.fold(SUM, replaced(x.shape, dim, by.count), [by.taps], term)


def _spread(b: Builder, grad: View, dim: int, by: Filter) -> View:
    """Each pixel gathers from the results that may have read it."""
    totals, reach = b.once(_totals, by), by.support / by.scale + 1

    def term(i: Coords, r: Coords) -> Expr:
        middle = (ex.index(i[dim], by.type) + 0.5) * (1 / by.scale)
        number = apply("max", ex.cast(middle - reach, I32), 0) + ex.index(r[0], I32)
        result = ex.lookup(apply("min", number, by.count - 1), by.count)
        weight, is_read = by.weight(result, ex.index(i[dim], I32))
        share = grad.at(replaced(i, dim, result)) * (weight / totals.at([result]))
        return where(is_read & (number < by.count), share, 0)

    return b.fold(SUM, replaced(grad.shape, dim, by.length), [2 * math.ceil(reach) + 1], term)


def _resize(
    kind: tuple[Callable[[Expr], Expr], int],
    is_backward: bool,
    b: Builder,
    x: View,
    size: Sequence[Size],
    *rest: object,
) -> View:
    aligns_corners, *scales = (*rest[is_backward:], None, None)
    given, resized = (b.like, x) if is_backward else (x, b.like)
    if aligns_corners or not x.dtype.is_floating_point or x.dtype.itemsize < 4:
        raise Unsupported("it aligns corners, or its dtype is narrow")
    for dim in (3, 2):
        length, count, scale = static(given.shape[dim]), static(resized.shape[dim]), scales[dim - 2]
        if length == count:
            raise Unsupported("eager's kernels differ on a size that stays")
        by = Filter(*kind, length, count, 1 / static(scale) if scale else length / count, x.type)
        x = (_spread if is_backward else _filtered)(b, x, dim, by)
    return x


for _name, _kind in (("bilinear", (_triangle, 1)), ("bicubic", (_cubic, 2))):
    for _suffix in ("", "_backward"):
        _op = getattr(aten, f"_upsample_{_name}2d_aa{_suffix}").default
        RULES[_op] = functools.partial(_resize, _kind, bool(_suffix))
