"""Attention on a GPU, as kernels that hold a tile of scores at a time.

Each is written as its plain formula. The target makes the forward pass a single sweep.
`backward.py` has the other pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Dot, Expr, Reduce, Scores, apply, where
from braze.ir.kernel import Kernel, Launch, Visit
from braze.ir.ops import MAX, SUM
from braze.ir.partials import from_partials, rescaled, shifted
from braze.ir.store import Store
from braze.ir.template import Template
from braze.ir.types import I32
from braze.lower.attention.dropout import Dropout
from braze.lower.attention.heads import Statistics
from braze.lower.attention.sparsity import Run, Sparsity, dealt
from braze.lower.builder import Builder, Coords, Formula, View, lazy
from braze.sizes import Axis, Size
from braze.targets.protocol import NO_GRANULE, FlashAttention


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

    def forward(self, statistics: Statistics, floor: float | None = -math.inf) -> list[View]:
        """The result, and then the `statistics` of each row.

        A row with no score above a `floor` is masked whole, and gives zeros.
        """
        (batch, heads, queries, _), (keys, width) = self.q.shape, self.v.shape[2:]
        group = self._group()
        shape = (batch, sizes.floordiv(heads, group), queries * group, width, keys)
        b, h, m, d, n = (Axis(number, extent) for number, extent in enumerate(shape))
        tile = self.tile(b.extent * h.extent, m, n, products=2)
        part = Axis(5, self.flash.key_parts(tile, b.extent * h.extent, m.extent, keys))
        member, query = sizes.unflatten(m, (group, queries))
        row: Coords = (b, h * group + member, query)
        key = (b, h * group, n)

        products = self.products(self.q, row, self.k, key, (m, n), 6, self.scale)
        score = self.score(products, (*row, n))
        top = Reduce(MAX, (n,), score)
        weight = apply("quick_exp", score - shifted(top))
        total = Reduce(SUM, (n,), weight)
        drop = self.dropout
        kept = drop.kept(weight, drop.word(row), n) if drop else weight
        blend = self.blend(n, kept, self.v.at((*key, d))) * self.gain
        runs = self.runs((b, h * group, query if group == 1 else 0), tile, by_keys=False)
        rows: Coords = (batch, heads, queries)
        result = blend * (1 / total if floor is None else where(top <= floor, 0, 1 / total))
        if part.extent == 1:
            stores = [
                self.store((*rows, width), (*row, d), result, (b, h, m, d), self.q.dtype),
                *(self.store(rows, row, x, (b, h, m)) for x in statistics(top, total)),
            ]
            return self.launch(n, tile, runs, stores, grows=True)

        partials: dict[Expr, Store] = {}

        def stored(i: Coords, node: Expr) -> Expr:
            last, axes = (d, (b, h, part, m, d)) if d in node.axes else (0, (b, h, part, m))
            if node not in partials:
                shape = (*rows, part.extent, width if last is d else 1)
                partials[node] = self.store(shape, (*row, part, last), node, axes)
            return View.of(partials[node].out).at((*i[:3], part, i[-1]))

        def finished(whole: Expr) -> Formula:
            return lambda i: from_partials(n, part, partial(rescaled, partial(stored, i)))(whole)

        found = [lazy((*rows, width), finished(result))]
        found += (lazy(rows, finished(x)) for x in statistics(top, total))
        count = ex.index(sizes.ceildiv(keys, tile.k), I32)
        runs = dealt(runs or [Run(count, lambda step: ex.index(step, I32), False)], part)
        stores = sorted(partials.values(), key=lambda store: d not in store.axes)
        self.launch(n, tile, runs, stores, grows=False)
        others = [self.b.compute(rows, x.at) for x in found[1:]]
        return [self.b.compute(found[0].shape, found[0].at, self.q.dtype), *others]

    @property
    def flash(self) -> FlashAttention:
        assert self.b.target.flash is not None
        return self.b.target.flash

    @property
    def gain(self) -> float:
        return self.dropout.gain if self.dropout else 1.0

    @property
    def _granule(self) -> int:
        return self.sparsity.granule if self.sparsity else NO_GRANULE

    def _group(self) -> int:
        """How many heads with the same keys and values have few enough queries for one tile."""
        heads, queries = self.q.shape[1:3]
        is_apart = self.sparsity is not None and self.sparsity.differs_by_head
        if is_apart or not (isinstance(heads, int) and isinstance(queries, int)):
            return 1
        for group in range(min(heads, min(self.flash.few_rows, self._granule) // queries), 1, -1):
            b, member = Axis(0, self.q.shape[0]), Axis(4, group)
            head = Axis(1, heads // group) * group + member
            at = [(b, head, Axis(2, x.shape[2]), Axis(3, x.shape[3])) for x in (self.k, self.v)]
            if heads % group == 0 and member not in self.k.at(at[0]).axes | self.v.at(at[1]).axes:
                return group
        return 1

    def tile(self, batch: Size, rows: Axis, swept: Axis, products: int) -> Template:
        width = sizes.maximum(self.q.shape[3], self.v.shape[3])
        shape = (batch, rows.extent, swept.extent, width)
        return self.flash.tile(self.q.dtype, shape, products, self._granule)

    def products(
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
        factors = x.at((*i, c)) * early, y.at((*j, c))
        return Scores((c,), *factors, dtype, self.flash.takes_tf32(dtype), plane) * (scale / early)

    def blend(self, over: Axis, weight: Expr, x: Expr) -> Expr:
        return Dot((over,), weight, x, self.q.dtype, self.flash.takes_tf32(self.q.dtype))

    def runs(self, place: Coords, tile: Template, by_keys: bool) -> Sequence[Run]:
        return self.sparsity.runs(place, tile, by_keys) if self.sparsity else ()

    def store(
        self,
        shape: Sequence[Size],
        place: Coords,
        body: Expr,
        axes: tuple[Axis, ...],
        dtype: torch.dtype = torch.float32,
    ) -> Store:
        return Store(self.b.value(shape, dtype), axes, place, body)

    def launch(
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
