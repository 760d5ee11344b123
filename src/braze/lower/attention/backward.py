"""The backward pass on a GPU: a kernel along the keys, and then one along the queries."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from braze import sizes
from braze.ir.expr import Expr, Load, Reduce, apply, where
from braze.ir.ops import SUM
from braze.ir.store import Store
from braze.lower.attention.flash import Attention
from braze.lower.attention.heads import Rows
from braze.lower.attention.shares import Share, Total
from braze.lower.attention.sparsity import peeled
from braze.lower.builder import Coords, Formula, View, lazy
from braze.sizes import Axis

Chain: TypeAlias = Callable[[Expr, Coords, Expr], Expr]
"""From a scaled product, its place and its score's gradient, to the gradient of that product."""


class _Point(NamedTuple):
    """One score, in the kernel whose programs each hold a tile of that axis."""

    held: Axis
    product: Expr
    weight: Expr
    incoming: Expr  # the gradient of the score


class Backward:
    """The gradients of a row's weights count from a mean, which is found from the rounded `out`.

    So the gradients of its scores add up to a small error. Libraries leave that in, and it counts
    where the keys and the values both have an offset. Products that are written out have none.
    """

    def __init__(
        self,
        attention: Attention,
        grad: View,
        out: View,
        rows: Rows,
        chained: Chain = lambda product, i, incoming: incoming,
    ) -> None:
        self._a, self._b, self._chained = attention, attention.b, chained
        self._grad, self._rows = self._b.uncopied(grad), rows
        self._shifts = self._by_query(rows.shift)
        self._norms = rows.norm and self._by_query(rows.norm)
        self._means = self._aligned(rows.mean(self._b, self._grad, out).at)
        self._words = attention.dropout and self._aligned(attention.dropout.word, torch.int32)
        extents = (*attention.q.shape[:3], attention.k.shape[2])
        self._at = tuple(Axis(number, extent) for number, extent in enumerate(extents))

    def gradients(self, shares: Sequence[Share] = (), *, corrects: bool = False) -> list[View]:
        """For each head, those of the queries, keys and values. Then the total of each share.

        If it `corrects`, which needs a linear chain, one more product takes the error out of the
        queries' gradient. The other gradients lose it then too, or if there are `shares`.
        """
        skips = self._a.sparsity is not None
        totals = [Total(self._b, share, self._at, skips=skips) for share in shares]
        q_grad, means = self._along_keys(totals, corrects)
        return [q_grad, *self._along_queries(totals, means), *(x.result() for x in totals)]

    def _along_keys(self, totals: Sequence[Total], corrects: bool) -> tuple[View, View]:
        """The gradient of the queries, and the means for the next kernel."""
        a, query, (m, n) = self._a, self._at[:3], self._at[2:]
        point, has_room = self._point(m, self._means), a.flash.holds_both(a.k.shape[3])
        error = self._rows.less_log_grad(Reduce(SUM, (n,), point.incoming), query)
        q_grad = self._sloped(point, point.incoming, a.k)
        if corrects:
            per_error = self._sloped(point, point.weight, a.k)
            if not has_room:
                store = self._store(m, a.k, per_error)
                per_error = self._launch(m, [store], products=3)[0].at(store.axes)
            # A row that sees nothing has NaN for its weights, yet a mask may give it no gradient.
            q_grad -= where(apply("abs", error) < math.inf, error, 0) * per_error
        stores = [self._store(m, a.k, q_grad)]
        if corrects or totals:
            stores.append(a.store(self._means.shape, query, self._means.at(query) + error, query))
            self._b.strides[stores[-1].out] = self._aligned_rows
        stores += (x for each in totals for x in each.along_keys(point.product, point.incoming))
        found = self._launch(m, stores, products=3 + (corrects and has_room))
        return found[0], found[1] if corrects or totals else self._means

    def _along_queries(self, totals: Sequence[Total], means: View) -> list[View]:
        """The gradients of the keys and of the values."""
        a, grad, point = self._a, self._grad, self._point(n := self._at[3], means)
        keys = self._store(n, a.q, self._sloped(point, point.incoming, a.q))
        values = self._store(n, grad, self._blend(n, self._kept(point.weight), grad) * a.gain)
        more = [x for each in totals for x in each.along_queries(point.product, point.incoming)]
        if a.q.shape[3] == grad.shape[3] and a.flash.holds_both(grad.shape[3]):
            return self._launch(n, [keys, values, *more], products=4)[:2]
        return [self._launch(n, each, products=3)[0] for each in ([keys, *more], [values])]

    def _point(self, held: Axis, means: View) -> _Point:
        a, (b, h, m, n), plane = self._a, self._at, (held, self._swept(held))
        query, key = (b, h, m), (b, h, n)
        sides = [(a.q, query, a.k, key), (self._grad, query, a.v, key)]
        sides = [(*side[2:], *side[:2]) for side in sides] if held is n else sides
        product = a.products(*sides[0], plane, 5, a.scale)
        pull = a.products(*sides[1], plane, 6, a.gain)
        weight = apply("quick_exp", a.score(product, self._at) - self._shifts.at(query))
        weight = weight * self._norms.at(query) if self._norms else weight
        return _Point(held, product, weight, weight * (self._kept(pull) - means.at(query)))

    def _swept(self, held: Axis) -> Axis:
        return self._at[3] if held is self._at[2] else self._at[2]

    def _kept(self, x: Expr) -> Expr:
        drop, words = self._a.dropout, self._words
        return drop.kept(x, words.at(self._at[:3]), self._at[3]) if drop and words else x

    def _sloped(self, point: _Point, incoming: Expr, x: View) -> Expr:
        """`x` times the gradients of the products."""
        slope = self._chained(point.product, self._at, incoming)
        return self._blend(point.held, slope, x) * self._a.scale

    def _blend(self, held: Axis, left: Expr, x: View) -> Expr:
        swept = self._swept(held)
        return self._a.blend(swept, left, x.at((*self._at[:2], swept, Axis(4, x.shape[3]))))

    def _store(self, held: Axis, like: View, total: Expr) -> Store:
        """Of a blend that is as wide as `like`, rounded as eager's is."""
        axes = (*self._at[:2], held, Axis(4, like.shape[3]))
        return self._a.store([axis.extent for axis in axes], axes, total, axes, self._a.q.dtype)

    def _launch(self, held: Axis, stores: list[Store], *, products: int) -> list[View]:
        a, (b, h, m, _), swept = self._a, self._at, self._swept(held)
        tile = a.tile(b.extent * h.extent, held, swept, products)
        runs = a.runs((b, h, held), tile, by_keys=held is not m) or peeled(swept.extent, tile)
        return a.launch(swept, tile, runs, stores, grows=held is m)

    @property
    def _aligned_rows(self) -> Coords:
        """The strides of a number for each query, which a kernel along them loads as vectors."""
        pitch = sizes.ceildiv(self._a.q.shape[2], 4) * 4
        return self._a.q.shape[1] * pitch, pitch, 1

    def _by_query(self, formula: Formula) -> View:
        given = lazy(self._a.q.shape[:3], formula)
        return given if isinstance(given.element, Load) else self._aligned(formula)

    def _aligned(self, formula: Formula, dtype: torch.dtype = torch.float32) -> View:
        out = self._b.compute(self._a.q.shape[:3], formula, dtype)
        assert out.whole is not None
        self._b.strides[out.whole] = self._aligned_rows
        return out
