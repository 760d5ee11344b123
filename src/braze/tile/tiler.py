"""Places every node of a kernel in the loops of its schedule.

The depth of the reductions gives the passes: a row that fits one tile has no loop, so all its
passes share their loads, while a longer row is swept once per pass. A mix-order reduction begins
before the loop over a program's rows and finishes after it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from braze import sizes
from braze.ir.expr import Check, Dot, Expr, Load, Reduce, Unpacked, lookups_in
from braze.ir.kernel import Kernel, step_along
from braze.ir.ops import TRANSCENDENTAL
from braze.ir.store import Store
from braze.ir.tile import (
    Accumulate,
    Barrier,
    Begin,
    Finish,
    Keep,
    Multiply,
    OnlineSum,
    Phase,
    Prefetch,
    Schedule,
    Section,
    Span,
    Statement,
    TileCode,
)
from braze.ir.types import DTYPES
from braze.ir.walk import cost, walk
from braze.sizes import Axis
from braze.tile.anonymise import Binding
from braze.tile.attention import AttentionTiler
from braze.tile.nest import Nest, roots_of

LONGEST_SCRATCH_ROW = 1 << 16  # elements
SCRATCH_ELEMENTS = 1 << 18  # in all of a kernel's scratch rows
AHEAD_BYTES = 1024  # that arrive in about the time of one access to memory


def tile(name: str, binding: Binding, schedule: Schedule) -> TileCode[Schedule]:
    """Linear in the kernel's nodes times its passes."""
    checks = (node for node in schedule.kernel.nodes if isinstance(node, Check))
    faults = [node.fault for node in checks]
    return TileCode(
        name,
        schedule,
        tuple(binding.buffers),
        tuple(binding.symbols),
        tuple(binding.scalars),
        tuple(dict.fromkeys(faults)),
        (AttentionTiler if schedule.kernel.scores else _Tiler)(schedule).run(),
        binding.packed,
    )


class _Tiler(Nest):
    def run(self) -> tuple[Statement, ...]:
        kernel, spans = self._kernel, self._schedule.spans
        if self._schedule.phases:
            return tuple(Phase(each, _Tiler(each).run()) for each in self._schedule.phases)
        if self._schedule.multiplies_first:
            return self._product()
        if kernel.dots and kernel.mix_order:
            return self._product_with_totals()
        if kernel.sections:
            return tuple(self._section(*each) for each in kernel.siblings.items())
        if self._schedule.hoists:
            self._hoist()
        inner = [span for span in spans if span.axis in kernel.folded]
        stores = [store for store in kernel.stores if not kernel.is_mix_order(store)]
        sweeps = self._sweeps([store for store in stores if kernel.is_wide(store)])
        costliest = _costliest(sweeps) if sweeps and self._schedule.prefetches else None
        if kernel.mix_order:
            with self._loops(inner):
                self._bodies[-1].extend(map(Begin, kernel.mix_order))
        with self._loops([span for span in spans if span not in inner]):
            if kernel.ragged is not None:
                self._compute([kernel.ragged.count], len(self._bodies) - 1)
            if self._schedule.prefetches and not sweeps:
                self._bodies[-1].extend(self._runs_ahead(spans[-1].axis))
            for k, (folds, wide) in enumerate(sweeps):
                later = [root for sweep in sweeps[k + 1 :] for root in roots_of(*sweep)]
                ahead = self._prefetches(k == len(sweeps) - 1) if k == costliest else []
                returns = k % 2 == 1 and not kernel.scans
                self._sweep(inner, folds, wide, later, returns, ahead)
            self._store([store for store in stores if not kernel.is_wide(store)])
        if kernel.mix_order:
            with self._loops(inner):
                for fold in kernel.mix_order:
                    self._add(Finish(fold), fold, len(self._bodies) - 1)
                self._store(list(filter(kernel.is_mix_order, kernel.stores)))
        return tuple(self._bodies[0])

    def _section(self, run: range, kernel: Kernel) -> Section:
        n, body = self._schedule.mnk[1], _Tiler(replace(self._schedule, kernel=kernel)).run()
        return Section(n.axis, range(run.start // n.tile, -(-run.stop // n.tile)), body)

    def _hoist(self) -> None:
        """No load moves up across a reduction by itself. Without a barrier, ptxas even holds back
        those of a second pass until the operands of the first have come."""
        kernel, looping = self._kernel, {span.axis for span in self._schedule.spans if span.loops}
        first = set(walk(self._sweeps([])[0][0] if kernel.revisits else ()))
        loads = (n for n in kernel.loads if not kernel.passes[n] and looping.isdisjoint(n.axes))
        self._compute(sorted((n for n in loads if n not in first), key=lambda n: -len(n.axes)), 0)
        self._bodies[0] += [Barrier()] * kernel.revisits

    def _product(self) -> tuple[Statement, ...]:
        (dot,) = self._kernel.dots
        self._bodies[0].append(Multiply(dot, ()))
        with self._loops(self._schedule.spans[:-1]):
            self._add(Finish(dot), dot, len(self._bodies) - 1)
            self._store(self._kernel.stores)
        return tuple(self._bodies[0])

    def _product_with_totals(self) -> tuple[Statement, ...]:
        """A program has one tile, which its epilogue reduces along M or N."""
        self._sweep([self._schedule.mnk[2]], self._kernel.dots, (), (), False, ())
        for fold in self._kernel.mix_order:
            self._compute([fold.arg], 0)
            self._bodies[0] += [Begin(fold), Accumulate(fold)]
            self._add(Finish(fold), fold, 0)
        self._store(self._kernel.stores)
        return tuple(self._bodies[0])

    def _prefetches(self, is_last: bool) -> list[Prefetch]:
        """What the next row loads, and the next stores: memory is idle while a sweep computes."""
        kernel = self._kernel
        row, column = kernel.rows[-1], kernel.folded[-1]
        loaded = {node.value for node in kernel.loads}
        return [
            Prefetch(value, at + step * (value in loaded or is_last))
            for value, at in dict.fromkeys(kernel.accesses)
            if step_along(at, column) == 1 and not lookups_in(at)
            if (step := step_along(at, row)) is not None and step != 0
        ]

    def _runs_ahead(self, axis: Axis) -> list[Prefetch]:
        """For the runs of memory along `axis`. The hardware stops fetching at each page's end."""
        return [
            Prefetch(value, at + AHEAD_BYTES // value.dtype.itemsize, soon=True)
            for value, at in dict.fromkeys(self._kernel.accesses)
            if step_along(at, axis) == 1 and not lookups_in(at)
        ]

    def _sweep(
        self,
        spans: Sequence[Span],
        folds: Sequence[Reduce],
        stores: Sequence[Store],
        later: Sequence[Expr],
        returns: bool,
        ahead: Sequence[Prefetch],
    ) -> None:
        outside = len(self._bodies) - 1
        own = [fold for fold in folds if fold not in self._kernel.mix_order]
        done = [*own, *(x for fold in own if isinstance(fold, OnlineSum) for x in fold.results)]
        again = frozenset(
            n.value for n in walk(later, {*done, *self._depth}) if isinstance(n, Load)
        )
        self._bodies[-1].extend(map(Begin, own))
        with self._loops(spans, returns, again):
            self._bodies[-1].extend(ahead)
            for dot in (fold for fold in folds if isinstance(fold, Dot)):
                words = [x.word for x in dot.factors if isinstance(x, Unpacked)]
                factors = tuple(self._apart([x], [*dot.over, *words]) for x in dot.factors)
                self._bodies[-1].append(Multiply(dot, factors))
            folds = [fold for fold in folds if not isinstance(fold, Dot)]
            self._compute(roots_of(folds, stores), outside)
            self._bodies[-1].extend(map(Accumulate, folds))
            if self._schedule.keeps and len(self._bodies) - 1 > outside:
                self._keep_for(later, outside)
            self._store(stores)
        self._bodies[-1].extend(map(Finish, own))
        self._depth.update(dict.fromkeys(done, outside))

    def _keep_for(self, later: Sequence[Expr], outside: int) -> None:
        """Keep the costly nodes of this sweep that the `later` ones start from."""
        hoisted = {node for node, depth in self._depth.items() if depth <= outside}
        reads = [x for node in walk(later, self._depth) for x in node.operands]
        for node in dict.fromkeys([*later, *reads]):
            fresh = node in self._depth and node not in hoisted and node not in self._kept
            if fresh and cost(walk([node], {*hoisted, *self._kept})) >= TRANSCENDENTAL:
                place = self._room_for(node)
                if place or self._has_scratch_row():
                    self._kept[node] = place
                    self._bodies[-1].append(Keep(node, place))

    def _has_scratch_row(self) -> bool:
        length = sizes.bounds(self._kernel.folded[0].extent)[1]
        rows = 1 + sum(place is None for place in self._kept.values())
        return length <= LONGEST_SCRATCH_ROW and rows * length <= SCRATCH_ELEMENTS

    def _room_for(self, node: Expr) -> Store | None:
        """A row of output that is idle until the last sweep. It takes no more of the cache."""
        kernel = self._kernel
        uses = Counter(value for value, _ in kernel.accesses)
        for store in kernel.stores:
            (at,), plain = store.coords, store.mask is None and store.combine is None
            whole = store.axes == kernel.axes and step_along(at, kernel.folded[0]) == 1
            idle = uses[store.out] == 1 and store not in self._kept.values()
            if (
                plain
                and whole
                and idle
                and store.out.dtype is DTYPES[node.type]
                and not lookups_in(at)
            ):
                return store
        return None


def _costliest(sweeps: Sequence[tuple[list[Reduce], list[Store]]]) -> int:
    """The position of the sweep that computes the most for the first time."""
    known: set[Expr] = set()
    costs = []
    for folds, stores in sweeps:
        fresh = walk(roots_of(folds, stores), known)
        known.update(fresh)
        costs.append(cost(fresh))
    return costs.index(max(costs))
