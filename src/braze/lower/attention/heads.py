"""The matrix products of attention, on tensors of the shape [batch, head, row, column]."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply
from braze.ir.graph import Window
from braze.ir.ops import MAX, SUM
from braze.ir.partials import shifted
from braze.lower.builder import Builder, Coords, Formula, Shape, Unsupported, View, lazy
from braze.lower.calls import new_window
from braze.lower.products import multiply

aten = torch.ops.aten

Statistics: TypeAlias = Callable[[Expr, Expr], Sequence[Expr]]
"""What to store of a row, from its largest score and its sum of exponentials about that."""


class Rows(NamedTuple):
    """What a backward pass knows of each query.

    A weight is the exponential of its score less the `shift`, times any `norm`.
    """

    shift: Formula
    norm: Formula | None = None
    log_grad: Formula | None = None  # the gradient of its log-sum-exp

    def mean(self, b: Builder, grad: View, out: View) -> View:
        """What the gradients of its weights count from."""
        mean = b.reduce(SUM, out.shape, [3], lambda i: out.at(i) * grad.at(i))
        return lazy(out.shape[:3], lambda i: self.less_log_grad(mean.at((*i, 0)), i))

    def less_log_grad(self, x: Expr, row: Coords) -> Expr:
        return x if self.log_grad is None else x - self.log_grad(row)


class Heads:
    """The query heads that share a key head are rows of one matrix."""

    def __init__(self, b: Builder, q: View, k: View) -> None:
        if (group := sizes.exact_div(q.shape[1], k.shape[1])) is None:
            raise Unsupported("the number of queries that share a key is not fixed")
        self._b, self._batch, self._heads, self.group = b, q.shape[0], k.shape[1], group

    def product(
        self,
        x: View,
        y: View,
        dtype: torch.dtype,
        *,
        flip_left: bool = False,
        flip_right: bool = False,
    ) -> View:
        """`x @ y` for each head."""
        rows, columns = x.shape[3 if flip_left else 2], y.shape[2 if flip_right else 3]
        shape = (self._batch, self._heads if flip_left else x.shape[1], rows, columns)
        out = new_window(self._b, self._b.value(shape, dtype))
        operands = (self._matrices(x, dtype, flip_left), self._matrices(y, dtype, flip_right))
        multiply(self._b, aten.bmm.out, operands, self._folded(out, False))
        return View.of(out.value)

    def _matrices(self, x: View, dtype: torch.dtype, flip: bool) -> Window:
        shape = (self._batch, *x.shape[1:])
        if (shape, dtype) != (x.shape, x.dtype):
            x = self._b.compute(shape, x.at, dtype)
        return self._folded(self._b.strided(x, sizes.dense_strides(shape)), flip)

    def _folded(self, x: Window, flip: bool) -> Window:
        batch, heads, rows, columns = x.shape
        if heads != self._heads:
            heads, rows = self._heads, rows * self.group
        if flip:
            return Window(
                x.value, (batch * heads, columns, rows), (rows * columns, 1, columns), x.offset
            )
        return Window(
            x.value, (batch * heads, rows, columns), (rows * columns, columns, 1), x.offset
        )


def softmax(b: Builder, scores: View, dtype: torch.dtype) -> tuple[View, View, View]:
    """The weights, each row's maximum, and its sum of exponentials. A masked row weighs nothing."""
    top = b.reduce(MAX, scores.shape, [3], scores.at)

    def weight(i: Coords) -> Expr:
        return apply("exp", scores.at(i) - shifted(top.at(i)))

    total = b.reduce(SUM, scores.shape, [3], weight)

    def share(i: Coords) -> Expr:
        return ex.where(is_masked(top.at(i)), 0, weight(i) * (1 / total.at(i)))

    return b.compute(scores.shape, share, dtype), top, total


def summed_heads(b: Builder, x: View, shape: Shape) -> View:
    """The gradient of a tensor of `shape` that several heads share, or the whole batch does."""
    if x.shape == tuple(shape):
        return x
    copies, group = (sizes.floordiv(x.shape[dim], shape[dim]) for dim in (0, 1))
    return b.fold(
        SUM, shape, (copies, group), lambda i, r: x.at((i[0] + r[0], i[1] * group + r[1], *i[2:]))
    )


def is_masked(top: Expr) -> Expr:
    return apply("eq", top, -math.inf)
