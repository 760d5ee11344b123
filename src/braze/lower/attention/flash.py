"""Attention on a GPU, as kernels that hold a tile of scores at a time.

Each is written as its plain formula. The target makes the forward pass a single sweep.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Dot, Expr, Reduce, Scores, apply, where
from braze.ir.kernel import Kernel, Launch, Visit
from braze.ir.ops import MAX, SUM
from braze.ir.partials import from_partials, rescaled, shifted
from braze.ir.store import Store
from braze.ir.template import Template
from braze.ir.types import F32, I32
from braze.lower.attention.dropout import Dropout
from braze.lower.attention.heads import normalised
from braze.lower.attention.sparsity import Run, Sparsity, dealt, peeled
from braze.lower.builder import Builder, Coords, Formula, View, lazy
from braze.sizes import Axis, Size
from braze.targets.protocol import NO_GRANULE, FlashAttention


class Share(NamedTuple):
    """Each score's part in the gradient of a tensor of `shape`.

    From a scaled product, its place and its score's gradient, `update` gives a place in that
    tensor, what to add there, and whether to.
    """

    shape: Coords
    update: Callable[[Expr, Coords, Expr], tuple[Coords, Expr, Expr]]


@dataclass(frozen=True)
class Attention:
    """Tensors have the shape [batch, head, row, column], with all the queries' batch and heads."""

    b: Builder
    q: View
    k: View
    v: View
    scale: float
    score: Callable[[Expr, Coords], Expr]  # of a scaled product, at a batch, head, query and key
    sparsity: Sparsity | None
    dropout: Dropout | None = None

    @staticmethod
    def of(
        b: Builder,
        qkv: Sequence[View],
        scale: float,
        score: Callable[[Expr, Coords], Expr],
        sparsity: Sparsity | None,
    ) -> Attention:
        """Keys and values may have fewer heads, and a batch of one."""
        q, k, v = map(b.uncopied, qkv)

        def repeated(x: View) -> View:
            group = sizes.floordiv(q.shape[1], x.shape[1])
            shape = (*q.shape[:2], *x.shape[2:])
            every = lazy(shape, lambda i: x.at((i[0], sizes.floordiv(i[1], group), *i[2:])))
            return replace(every, dtype=x.dtype)

        return Attention(b, q, repeated(k), repeated(v), scale, score, sparsity)

    def forward(self, unit: float = 1.0, floor: float = -math.inf) -> tuple[View, View, View]:
        """The result, and in `unit`s each row's log-sum-exp and largest score.

        A row with no score above `floor` is masked whole.
        """
        (batch, heads, queries, _), (keys, width) = self.q.shape, self.v.shape[2:]
        group = self._group()
        shape = (batch, sizes.floordiv(heads, group), queries * group, width, keys)
        b, h, m, d, n = (Axis(number, extent) for number, extent in enumerate(shape))
        tile = self._tile(b.extent * h.extent, m, n, products=2)
        part = Axis(5, self._flash.key_parts(tile, b.extent * h.extent, m.extent, keys))
        member, query = sizes.unflatten(m, (group, queries))
        row: Coords = (b, h * group + member, query)
        key = (b, h * group, n)

        products = self._products(self.q, row, self.k, key, (m, n), 6, self.scale)
        score = self.score(products, (*row, n))
        top = Reduce(MAX, (n,), score)
        weight = apply("quick_exp", score - shifted(top))
        total = Reduce(SUM, (n,), weight)
        drop = self.dropout
        kept = drop.kept(weight, drop.word(row), n) if drop else weight
        blend = Dot((n,), kept, self.v.at((*key, d)), self.q.dtype, False) * self._gain
        runs = self._runs((b, h * group, query if group == 1 else 0), tile, by_keys=False)
        rows: Coords = (batch, heads, queries)
        result, logs = normalised(blend, top, total, floor)
        if part.extent == 1:
            stores = [
                self._store((*rows, width), (*row, d), result, (b, h, m, d), self.q.dtype),
                *(self._store(rows, row, x / unit, (b, h, m)) for x in (logs, top)),
            ]
            whole, log_totals, tops = self._launch(n, tile, runs, stores, grows=True)
            return whole, log_totals, tops

        partials: dict[Expr, Store] = {}

        def stored(i: Coords, node: Expr) -> Expr:
            last, axes = (d, (b, h, part, m, d)) if d in node.axes else (0, (b, h, part, m))
            if node not in partials:
                shape = (*rows, part.extent, width if last is d else 1)
                partials[node] = self._store(shape, (*row, part, last), node, axes)
            return View.of(partials[node].out).at((*i[:3], part, i[-1]))

        def finished(whole: Expr) -> Formula:
            return lambda i: from_partials(n, part, partial(rescaled, partial(stored, i)))(whole)

        found = [lazy((*rows, width), finished(result))]
        found += (lazy(rows, finished(x / unit)) for x in (logs, top))
        count = ex.index(sizes.ceildiv(keys, tile.k), I32)
        runs = dealt(runs or [Run(count, lambda step: ex.index(step, I32), False)], part)
        stores = sorted(partials.values(), key=lambda store: d not in store.axes)
        self._launch(n, tile, runs, stores, grows=False)
        log_totals, tops = (self.b.compute(rows, x.at) for x in found[1:])
        return self.b.compute(found[0].shape, found[0].at, self.q.dtype), log_totals, tops

    def backward(
        self,
        grad: View,
        log_total: Callable[[Coords], Expr],
        mean: View,
        chained: Callable[[Expr, Coords, Expr], Expr],
        shares: Sequence[Share] = (),
    ) -> list[View]:
        """For each head, the gradients of the queries, keys and values, rounded as eager's are.
        Then the total of each of the `shares`, or if that is one number, each row's part in it.

        `mean` is what a row's gradients of the weights count from, and `chained` gives a scaled
        product's gradient from that of its score.
        """
        grad = self.b.uncopied(grad)
        shifts = self._by_query(lambda i: shifted(log_total(i)))
        means = self._by_query(lambda i: mean.at((*i, 0)))
        drop = self.dropout
        words = drop and self._by_query(drop.word, torch.int32)
        b, h = Axis(0, self.q.shape[0]), Axis(1, self.q.shape[1])
        m, n = Axis(2, self.q.shape[2]), Axis(3, self.k.shape[2])
        query, key, at = (b, h, m), (b, h, n), (b, h, m, n)

        def kept(x: Expr) -> Expr:
            return drop.kept(x, words.at(query), n) if drop and words else x

        def kernel(rows: Axis, swept: Axis, *wanted: tuple[View, bool]) -> list[View]:
            """Each result is that view times the gradients of the products, or else the weights."""
            sides = [(self.q, query, self.k, key), (grad, query, self.v, key)]
            sides = [(*side[2:], *side[:2]) for side in sides] if rows is n else sides
            products = self._products(*sides[0], (rows, swept), 5, self.scale)
            pull = self._products(*sides[1], (rows, swept), 6, self._gain)
            weight = apply("quick_exp", self.score(products, at) - shifts.at(query))
            incoming = weight * (kept(pull) - means.at(query))
            slope = chained(products, at, incoming)
            d = Axis(4, wanted[0][0].shape[3])
            axes, stores = (b, h, rows, d), []
            for x, is_sloped in wanted:
                left, factor = (slope, self.scale) if is_sloped else (kept(weight), self._gain)
                total = Dot((swept,), left, x.at((b, h, swept, d)), self.q.dtype, False) * factor
                shape = [axis.extent for axis in axes]
                stores.append(self._store(shape, axes, total, axes, self.q.dtype))
            for share in shares if rows is m else ():
                stores.append(self._added(share.shape, at, *share.update(products, at, incoming)))
            tile = self._tile(b.extent * h.extent, rows, swept, products=2 + len(wanted))
            runs = self._runs((b, h, rows), tile, by_keys=rows is n) or peeled(swept.extent, tile)
            return self._launch(swept, tile, runs, stores, grows=rows is m)

        q_grad, *totals = kernel(m, n, (self.k, True))
        others = [(self.q, True), (grad, False)]
        if self.q.shape[3] == grad.shape[3]:
            return [q_grad, *kernel(n, m, *others), *totals]
        return [q_grad, *(kernel(n, m, each)[0] for each in others), *totals]

    @property
    def _flash(self) -> FlashAttention:
        assert self.b.target.flash is not None
        return self.b.target.flash

    @property
    def _gain(self) -> float:
        return self.dropout.gain if self.dropout else 1.0

    @property
    def _granule(self) -> int:
        return self.sparsity.granule if self.sparsity else NO_GRANULE

    def _by_query(self, formula: Formula, dtype: torch.dtype = torch.float32) -> View:
        """In aligned rows, which the kernel along the keys loads as vectors."""
        batch, heads, queries = self.q.shape[:3]
        out = self.b.compute((batch, heads, queries), formula, dtype)
        pitch = sizes.ceildiv(queries, 4) * 4
        assert out.whole is not None
        self.b.strides[out.whole] = (heads * pitch, pitch, 1)
        return out

    def _group(self) -> int:
        """How many heads with the same keys and values have few enough queries for one tile."""
        heads, queries = self.q.shape[1:3]
        is_apart = self.sparsity is not None and self.sparsity.differs_by_head
        if is_apart or not (isinstance(heads, int) and isinstance(queries, int)):
            return 1
        for group in range(min(heads, min(self._flash.few_rows, self._granule) // queries), 1, -1):
            b, member = Axis(0, self.q.shape[0]), Axis(4, group)
            head = Axis(1, heads // group) * group + member
            at = [(b, head, Axis(2, x.shape[2]), Axis(3, x.shape[3])) for x in (self.k, self.v)]
            if heads % group == 0 and member not in self.k.at(at[0]).axes | self.v.at(at[1]).axes:
                return group
        return 1

    def _tile(self, batch: Size, rows: Axis, swept: Axis, products: int) -> Template:
        width = sizes.maximum(self.q.shape[3], self.v.shape[3])
        shape = (batch, rows.extent, swept.extent, width)
        return self._flash.tile(self.q.dtype, shape, products, self._granule)

    def _products(
        self,
        x: View,
        i: Coords,
        y: View,
        j: Coords,
        plane: tuple[Axis, Axis],
        number: int,
        scale: float,
    ) -> Expr:
        """Where that is exact, `x` is scaled once in place of every product."""
        c, dtype = Axis(number, x.shape[3]), self.q.dtype
        early = (
            scale if dtype is torch.bfloat16 and math.frexp(scale)[0] == 0.5 and scale < 1 else 1
        )
        return Scores((c,), x.at((*i, c)) * early, y.at((*j, c)), dtype, plane) * (scale / early)

    def _runs(self, place: Coords, tile: Template, by_keys: bool) -> Sequence[Run]:
        return self.sparsity.runs(place, tile, by_keys) if self.sparsity else ()

    def _store(
        self,
        shape: Sequence[Size],
        place: Coords,
        body: Expr,
        axes: tuple[Axis, ...],
        dtype: torch.dtype = torch.float32,
    ) -> Store:
        return Store(self.b.value(shape, dtype), axes, place, body)

    def _added(
        self, shape: Coords, axes: tuple[Axis, ...], place: Coords, amount: Expr, mask: Expr
    ) -> Store:
        amount, rows = ex.cast(amount, F32), axes[:-1]
        if not shape:
            total = Reduce(SUM, axes[-1:], where(mask, amount, 0))
            return self._store([axis.extent for axis in rows], rows, total, rows)
        zeros = self.b.compute(shape, lambda i: ex.const(0, F32)).whole
        return replace(self._store(shape, place, amount, axes), mask=mask, combine=SUM, over=zeros)

    def _launch(
        self, swept: Axis, tile: Template, runs: Sequence[Run], stores: list[Store], *, grows: bool
    ) -> list[View]:
        """The first store is along all the rows."""
        unit = max((run.unit for run in runs), default=1)
        step = Axis(8, sizes.ceildiv(swept.extent, unit * tile.k) * unit)
        visits = tuple(
            Visit(step, r.count, r.tile(step), r.is_unmasked, grows, unit, r.is_inside)
            for r in runs
        )
        kernel = Kernel(stores[0].axes, (swept,), tuple(stores), template=tile, visits=visits)
        self.b.steps.append(Launch((kernel,), (self.b.origin,)))
        return [View.of(store.out) for store in stores]
