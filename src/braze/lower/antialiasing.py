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
from braze.lower.builder import Builder, Coords, Rules, Unsupported, View, lazy, replaced, static
from braze.lower.pointwise import is_nan
from braze.lower.pooling import UNROLLED_TAPS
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


def _filtered(b: Builder, x: View, dim: int, by: Filter, is_backward: bool) -> View:
    """In the backward pass, each pixel gathers from the results that may have read it."""
    totals, reach = b.once(_totals, by), by.support / by.scale + 1
    made, read = (by.length, by.count) if is_backward else (by.count, by.length)
    taps = 2 * math.ceil(reach) + 1 if is_backward else by.taps

    def source(own: Size, tap: Size) -> Expr:
        earliest = ex.cast((ex.index(own, by.type) + 0.5) * (1 / by.scale) - reach, I32)
        return (apply("max", earliest, 0) if is_backward else by.first(own)) + ex.index(tap, I32)

    def share(i: Coords) -> Expr:
        """NaN stands for an element that is not read."""
        other = source(i[1], i[0])
        result = ex.lookup(apply("min", other, read - 1), read) if is_backward else i[1]
        weight, is_read = by.weight(result, ex.index(i[1], I32) if is_backward else other)
        return where(is_read & (other < read), weight / totals.at([result]), math.nan)

    shares = b.laid_out(lazy([taps, made], share), range(2))

    def term(i: Coords, r: Coords) -> Expr:
        weight = shares.at((r[0], i[dim]))
        place = replaced(i, dim, ex.lookup(apply("min", source(i[dim], r[0]), read - 1), read))
        return where(is_nan(weight), 0, x.at(place) * weight)

    return b.fold(SUM, replaced(x.shape, dim, made), [taps], term, unrolled=UNROLLED_TAPS)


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
    if aligns_corners:
        raise Unsupported("it aligns corners")
    shrinks = static(b.like.shape[2]) < static(x.shape[2])
    for dim in (2, 3) if shrinks else (3, 2):  # so that the gathers along rows have fewer of them
        length, count, scale = static(given.shape[dim]), static(resized.shape[dim]), scales[dim - 2]
        if length == count:
            raise Unsupported("eager's kernels differ on a size that stays")
        by = Filter(*kind, length, count, 1 / static(scale) if scale else length / count, x.type)
        x = _filtered(b, x, dim, by, is_backward)
    return x


for _name, _kind in (("bilinear", (_triangle, 1)), ("bicubic", (_cubic, 2))):
    for _suffix in ("", "_backward"):
        _op = getattr(aten, f"_upsample_{_name}2d_aa{_suffix}").default
        RULES[_op] = functools.partial(_resize, _kind, bool(_suffix))
