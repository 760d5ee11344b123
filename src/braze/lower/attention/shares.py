"""The gradient of a tensor that a score function reads, with the same bits in every run.

The backward pass has a kernel along the keys, and then one along the queries. Each may store
something for such a gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from braze.ir import expr as ex
from braze.ir.expr import Expr, Reduce, apply, axes_of, where
from braze.ir.ops import SUM
from braze.ir.store import Store
from braze.ir.types import F32, F64
from braze.lower.builder import Builder, Coords, View, lazy
from braze.lower.scatter import accumulated
from braze.sizes import Axis

MARGIN = 16  # by which a pivot exceeds the sum of all magnitudes, rounded down to a power of two


class Share(NamedTuple):
    """Each score's part in the gradient of a tensor of `shape`.

    From a scaled product, its place and its score's gradient, `update` gives a place in that
    tensor, what to add there, and whether to. If the places are the scores' own, the parts are
    stored as `dtype`.
    """

    shape: Coords
    update: Callable[[Expr, Coords, Expr], tuple[Coords, Expr, Expr]]
    dtype: torch.dtype = torch.float32


class Total:
    """Of one share. Its methods are called in their order."""

    def __init__(self, b: Builder, share: Share, at: tuple[Axis, ...], *, skips: bool) -> None:
        self._b, self._share, self._at, self._skips = b, share, at, skips
        self._last: Store

    def along_keys(self, product: Expr, incoming: Expr) -> list[Store]:
        place, amount, _ = self._update(product, incoming)
        if self._is_own(place) or not _varies(place, m := self._at[2]):
            return []
        self._last = self._line(m, apply("abs", amount) if _varies(place, self._at[3]) else amount)
        return [self._last]

    def along_queries(self, product: Expr, incoming: Expr) -> list[Store]:
        (place, amount, mask), (*_, m, n) = self._update(product, incoming), self._at
        if self._is_own(place):
            self._last = self._whole(place, amount, self._share.dtype, over_zeros=self._skips)
        elif not _varies(place, m):
            self._last = self._line(n, amount)
        elif _varies(place, n):
            pivot = self._pivot(View.of(self._last.out))
            on_grid = (ex.cast(amount, F64) + pivot) - pivot
            store = self._whole(place, on_grid, torch.float64, over_zeros=True)
            self._last = replace(store, mask=mask, combine=SUM)
        else:
            return []
        return [self._last]

    def result(self) -> View:
        b, shape, found = self._b, self._share.shape, View.of(self._last.out)
        if self._last.axes == self._at:
            return found
        if not shape:
            return b.fold(SUM, (), found.shape, lambda _, i: found.at(i))
        zero = ex.const(0, F32)

        def update(i: Coords) -> tuple[Coords, Expr, Expr]:
            point = (*i, 0) if self._last.axes[2] is self._at[2] else (*i[:2], 0, i[2])
            return self._share.update(zero, point, zero)[0], found.at(i), ex.TRUE

        return accumulated(b, lazy(shape, lambda i: zero), found.shape, update, repeatable=True)

    def _update(self, product: Expr, incoming: Expr) -> tuple[Coords, Expr, Expr]:
        place, amount, mask = self._share.update(product, self._at, incoming)
        return tuple(place), where(mask, ex.cast(amount, F32), 0), mask

    def _is_own(self, place: Coords) -> bool:
        return place == self._at and tuple(self._share.shape) == tuple(x.extent for x in self._at)

    def _line(self, kept: Axis, amount: Expr) -> Store:
        """The sum of `amount` for each query, or for each key."""
        rows, swept = (*self._at[:2], kept), tuple(x for x in self._at[2:] if x is not kept)
        out = self._b.value([axis.extent for axis in rows], torch.float32)
        return Store(out, rows, rows, Reduce(SUM, swept, amount))

    def _whole(self, place: Coords, body: Expr, dtype: torch.dtype, *, over_zeros: bool) -> Store:
        b, shape = self._b, self._share.shape
        zeros = b.compute(shape, lambda i: ex.const(0, F32), dtype).whole if over_zeros else None
        return Store(b.value(shape, dtype), self._at, place, body, over=zeros)

    def _pivot(self, magnitudes: View) -> Expr:
        """Adding it and taking it away rounds a part so that no sum of parts rounds in float64."""

        def finite(_: Coords, i: Coords) -> Expr:
            return where(magnitudes.at(i) < math.inf, magnitudes.at(i), 0)

        total = self._b.fold(SUM, (), magnitudes.shape, finite).element
        power = apply("bits_f32", apply("bits_i32", total) & 0x7F800000)
        return where(total < math.inf, ex.cast(power, F64) * MARGIN, 0)


def _varies(place: Coords, axis: Axis) -> bool:
    return any(axis in axes_of(coord) for coord in place)
