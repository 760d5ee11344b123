"""Which rows a chunk has, and how it finds them in a tensor whose rows were sliced."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from braze.frontend.tracing.logits.region import Slice
from braze.frontend.tracing.logits.writer import Size, Writer, product, shape_of

aten = torch.ops.aten

ROUND_ROWS = 128  # a product's tile has at most so many


class Rows:
    """Chunk `number` of `count`, of a head with `total` rows.

    If that is symbolic, all chunks have one size of at least 2, which needs no guard. The rows past
    the end then repeat the last one. A row that a slice drops likewise takes a neighbour's inputs.
    """

    def __init__(self, w: Writer, total: Size, number: int, count: int) -> None:
        self._w, self._total = w, total
        self._found: dict[tuple[Slice, ...], tuple[Node, Node | None]] = {}
        self._first: Any
        self.size: Any
        if isinstance(total, int):
            unit = ROUND_ROWS if total >= count * ROUND_ROWS else 1
            ends = [total // unit * k // count * unit for k in range(count)] + [total]
            self._first, self.size = ends[number], ends[number + 1] - ends[number]
        else:
            self.size = w(operator.add, w(operator.floordiv, total, count), 2)
            self._first = w(operator.mul, self.size, number) if number else 0

    def of(self, matrix: Node, slices: tuple[Slice, ...] = ()) -> Node:
        if isinstance(self._total, int) and not slices:
            return self._w(aten.slice.Tensor, matrix, 0, self._first, self._first + self.size)
        return self._w(aten.index_select.default, matrix, 0, self._positions(slices)[0])

    def kept(self, slices: tuple[Slice, ...] = ()) -> Node | None:
        """A column that tells which rows exist after `slices`. None if all do."""
        if isinstance(self._total, int) and not slices:
            return None
        return self._w(aten.unsqueeze.default, self._positions(slices)[1], 1)

    def _positions(self, slices: tuple[Slice, ...]) -> tuple[Node, Node | None]:
        if slices not in self._found:
            self._found[slices] = self._sliced(slices) if slices else self._own()
        return self._found[slices]

    def _own(self) -> tuple[Node, Node | None]:
        w = self._w
        rows = w(aten.add.Tensor, w.arange(self.size), self._first)
        if isinstance(self._total, int):
            return rows, None
        return w(aten.clamp_max.default, rows, self._total - 1), w(
            aten.lt.Scalar, rows, self._total
        )

    def _sliced(self, slices: tuple[Slice, ...]) -> tuple[Node, Node]:
        w, (period, first, length) = self._w, slices[-1]
        rows, kept = self._positions(slices[:-1])
        start, within = _renumbered(w, rows, period, length)
        within = w(aten.sub.Tensor, within, first)
        nearest = w(aten.clamp.default, within, 0, length - 1)
        is_inside = w(aten.eq.Tensor, within, nearest)
        is_kept = is_inside if kept is None else w(aten.logical_and.default, kept, is_inside)
        return w(aten.add.Tensor, start, nearest), is_kept


def _renumbered(w: Writer, rows: Node, old: Size, new: Size) -> tuple[Node, Node]:
    """For groups of `old` rows: where each row's group starts among groups of `new`, and the row's
    position in it."""
    group = w(aten.div.Tensor_mode, rows, old, rounding_mode="floor")
    return w(aten.mul.Tensor, group, new), w(aten.remainder.Scalar, rows, old)


def joined(w: Writer, pieces: Sequence[Node], count: Size, slices: tuple[Slice, ...]) -> Node:
    """The `count` rows that `slices` leave, from a matrix for each chunk."""
    whole = w(aten.cat.default, [*pieces])
    if isinstance(count, int) and not slices:
        return whole
    rows = w.arange(count)
    for period, first, length in reversed(slices):
        start, within = _renumbered(w, rows, length, period)
        rows = w(aten.add.Tensor, w(aten.add.Tensor, start, within), first)
    return w(aten.index_select.default, whole, 0, rows)


def as_matrix(w: Writer, x: Node, shape: Sequence[Size], dim: int | None) -> Node:
    """`x` as it broadcasts to `shape`, whose classes lie along `dim`. The matrix has all rows or
    one, and all classes or one."""
    own = [1] * (len(shape) - len(shape_of(x))) + shape_of(x)
    if own != shape_of(x):
        x = w.reshaped(x, own)
    order = [k for k in range(len(shape)) if k != dim]
    rows, columns = [shape[k] for k in order], 1 if dim is None else own[dim]
    if all(own[k] == 1 for k in order):
        return w.reshaped(x, [1, columns])
    if dim is not None:
        x = w(aten.permute.default, x, [*order, dim])
    spread = w(aten.expand.default, x, rows if dim is None else [*rows, columns])
    return w.reshaped(spread, [product(rows), columns])
