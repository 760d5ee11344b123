"""Places every node of a kernel in the loops of its schedule.

A node goes in the outermost loop that defines all it varies over, and is computed once there.
The depth of the reductions gives the passes: a row that fits one tile has no loop, so all its
passes share their loads, while a longer row is swept once per pass. A crossing reduction begins
before the loop over a program's rows and finishes after it.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from braze import sizes
from braze.ir.expr import UNMASKED, Check, Dot, Expr, Load, Reduce, Scan, Scores, Value, lookups_in
from braze.ir.graph import Store
from braze.ir.kernel import Kernel, Visit, step_along
from braze.ir.ops import NO_SCRATCH, TRANSCENDENTAL
from braze.ir.tile import (
    Accumulate,
    Advance,
    Barrier,
    Begin,
    Blend,
    Facing,
    Feed,
    Finish,
    Keep,
    Let,
    Loop,
    Multiply,
    Phase,
    Prefetch,
    Recall,
    Schedule,
    Section,
    Span,
    Spread,
    Statement,
    TileCode,
    Tour,
)
from braze.ir.types import DTYPES
from braze.ir.walk import Rewriter, cost, walk
from braze.sizes import Axis
from braze.tile.anonymise import Binding

LONGEST_SCRATCH_ROW = 1 << 16  # elements; scratch rows are on the stack
SCRATCH_ELEMENTS = 1 << 18  # in all of a kernel's scratch rows
AHEAD_BYTES = 1024  # that arrive in about the time of one access to memory


def tile(name: str, binding: Binding, schedule: Schedule) -> TileCode:
    """Linear in the kernel's nodes times its passes."""
    checks = (node for node in schedule.kernel.nodes if isinstance(node, Check))
    faults = [*(node.fault for node in checks), *([NO_SCRATCH] if schedule.chain else [])]
    return TileCode(
        name,
        schedule,
        tuple(binding.buffers),
        tuple(binding.symbols),
        tuple(binding.scalars),
        tuple(dict.fromkeys(faults)),
        (_AttentionTiler if schedule.kernel.scores else _Tiler)(schedule).run(),
        binding.packed,
    )


class _Tiler:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._kernel = schedule.kernel
        self._bodies: list[list[Statement]] = [[]]  # of the open loops, outermost first
        self._axis_depth: dict[Axis, int] = {}
        self._depth: dict[Expr, int] = {}  # of the nodes in scope
        self._kept: dict[Expr, Store | None] = {}

    def run(self) -> tuple[Statement, ...]:
        kernel, spans = self._kernel, self._schedule.spans
        if self._schedule.chain is not None:
            return tuple(Phase(each, _Tiler(each).run()) for each in self._schedule.chain.phases)
        if self._schedule.panel is not None:
            return self._product()
        if kernel.sections:
            return tuple(self._section(*each) for each in kernel.siblings.items())
        if self._schedule.hoists:
            self._hoist()
        inner = [span for span in spans if span.axis in kernel.folded]
        stores = [store for store in kernel.stores if not kernel.is_crossing(store)]
        sweeps = self._sweeps([store for store in stores if kernel.is_wide(store)])
        costliest = _costliest(sweeps) if sweeps and self._schedule.prefetches else None
        if kernel.crossing:
            with self._loops(inner):
                self._bodies[-1].extend(map(Begin, kernel.crossing))
        with self._loops([span for span in spans if span not in inner]):
            if self._schedule.prefetches and not sweeps:
                self._bodies[-1].extend(self._runs_ahead(spans[-1].axis))
            for k, (folds, wide) in enumerate(sweeps):
                later = [root for sweep in sweeps[k + 1 :] for root in _roots(*sweep)]
                ahead = self._prefetches(k == len(sweeps) - 1) if k == costliest else []
                returns = k % 2 == 1 and not kernel.scans
                self._sweep(inner, folds, wide, later, returns, ahead)
            self._store([store for store in stores if not kernel.is_wide(store)])
        if kernel.crossing:
            with self._loops(inner):
                for fold in kernel.crossing:
                    self._add(Finish(fold), fold, len(self._bodies) - 1)
                self._store(list(filter(kernel.is_crossing, kernel.stores)))
        return tuple(self._bodies[0])

    def _section(self, run: range, kernel: Kernel) -> Section:
        n, body = self._schedule.spans[-2], _Tiler(replace(self._schedule, kernel=kernel)).run()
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

    def _sweeps(self, wide: list[Store]) -> list[tuple[list[Reduce], list[Store]]]:
        """Stores wait for the last sweep, since one may overwrite what an earlier one reads."""
        kernel = self._kernel
        others = {*kernel.scores, *(n.leader for n in kernel.nodes if isinstance(n, Spread))}
        folds = [node for node in kernel.nodes if isinstance(node, Reduce) and node not in others]
        waits = [kernel.passes[root] + 1 for store in wide for root in store.roots]
        count = max([*waits, *(kernel.passes[node] for node in folds)], default=0)
        return [
            ([node for node in folds if kernel.passes[node] == k], wide if k == count else [])
            for k in range(1, count + 1)
        ]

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
        own = [fold for fold in folds if fold not in self._kernel.crossing]
        done = [*own, *(fold.leader for fold in own if isinstance(fold, Spread))]
        again = frozenset(
            n.value for n in walk(later, {*done, *self._depth}) if isinstance(n, Load)
        )
        self._bodies[-1].extend(map(Begin, own))
        with self._loops(spans, returns, again):
            self._bodies[-1].extend(ahead)
            for dot in (fold for fold in folds if isinstance(fold, Dot)):
                factors = tuple(self._apart([factor], dot.over) for factor in dot.factors)
                self._bodies[-1].append(Multiply(dot, factors))
            folds = [fold for fold in folds if not isinstance(fold, Dot)]
            self._compute(_roots(folds, stores), outside)
            self._bodies[-1].extend(map(Accumulate, folds))
            if self._schedule.keeps and len(self._bodies) - 1 > outside:
                self._keep_for(later, outside)
            self._store(stores)
        self._bodies[-1].extend(map(Finish, own))
        self._depth.update(dict.fromkeys(done, outside))

    def _apart(self, roots: Sequence[Expr], axes: Sequence[Axis]) -> tuple[Statement, ...]:
        """The statements for what varies along `axes` in `roots`. They leave nothing in scope."""
        outer, depth = dict(self._axis_depth), len(self._bodies)
        self._axis_depth |= dict.fromkeys(axes, depth)
        self._bodies.append([])
        self._compute(roots, depth)
        self._axis_depth = outer
        self._depth = {known: at for known, at in self._depth.items() if at < depth}
        return tuple(self._bodies.pop())

    def _store(self, stores: Sequence[Store]) -> None:
        self._compute(_roots((), stores), len(self._bodies) - 1)
        self._bodies[-1].extend(stores)

    def _compute(self, roots: Iterable[Expr], outside: int) -> None:
        """Bring `roots` into scope. A scan's carry starts at the depth `outside`."""
        recalled = self._kept.keys() - self._depth.keys()
        roots = list(roots)
        needed = walk(roots, self._depth.keys() | recalled)
        for node in dict.fromkeys([*roots, *(x for user in needed for x in user.operands)]):
            if node in recalled:
                self._add(Recall(node, self._kept[node]), node, len(self._bodies) - 1)
        for node in needed:
            if isinstance(node, Scan):
                self._bodies[outside].append(Begin(node))
                self._add(Advance(node), node, len(self._bodies) - 1)
            else:
                depths = [self._axis_depth.get(axis, 0) for axis in node.axes]
                depths += [self._depth[operand] for operand in node.operands]
                depths += [len(self._bodies) - 1] * (node is UNMASKED)
                self._add(Let(node), node, max(depths, default=0))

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

    def _add(self, statement: Statement, node: Expr, depth: int) -> None:
        self._bodies[depth].append(statement)
        self._depth[node] = depth

    @contextlib.contextmanager
    def _loops(
        self, spans: Sequence[Span], returns: bool = False, again: frozenset[Value] = frozenset()
    ) -> Iterator[None]:
        """A loop joins its parent when it closes, so what was hoisted out of it comes first."""
        looping = [span for span in spans if span.loops]
        for span in looping:
            self._axis_depth[span.axis] = len(self._bodies)
            self._bodies.append([])
        yield
        for span in reversed(looping):
            body = self._bodies.pop()
            self._bodies[-1].append(Loop(span, tuple(body), returns, again))
        self._depth = {n: depth for n, depth in self._depth.items() if depth < len(self._bodies)}


class _AttentionTiler(_Tiler):
    """A kernel along rows of scores. Only what varies along the last row axis faces another way."""

    def run(self) -> tuple[Statement, ...]:
        kernel, span = self._kernel, {each.axis: each for each in self._schedule.spans}
        m, d, n = (span[axis] for axis in kernel.axes[-3:])
        for scores in kernel.scores:
            self._feed(scores, 0, m, span[scores.over[0]])
        for folds, wide in self._sweeps(list(filter(kernel.is_wide, kernel.stores))):
            dots = [fold for fold in folds if isinstance(fold, Dot)]
            spreads = (dot.spread for dot in dots if isinstance(dot, Blend))
            folds = list(dict.fromkeys([*spreads, *(f for f in folds if f not in dots), *dots]))
            roots = [f.factors[0] if isinstance(f, Dot) else f.arg for f in folds]
            roots += _roots((), wide)
            self._bodies[0].extend(map(Begin, folds))
            for visit in kernel.visits or [None]:
                with self._loops([n]) if visit is None else self._tour(n, m, visit):
                    needed = [x for x in walk(roots, self._depth) if isinstance(x, Scores)]
                    fed: dict[object, Dot] = {}
                    for dot in (*needed, *dots):
                        across = d if dot in dots else span[dot.over[0]]
                        same = Rewriter({across.axis: Axis(-1, across.axis.extent)})(dot.factors[1])
                        twin = fed.setdefault((same, across.axis.extent), dot)
                        if twin is dot:
                            self._feed(dot, 1, n, across)
                        else:
                            self._bodies[-1].append(Feed(dot, 1, (n, across), (), twin))
                    for scores in needed:
                        self._add(Let(scores), scores, len(self._bodies) - 1)
                    self._compute(roots, 0)
                    self._bodies[-1].extend((*map(Accumulate, folds), *wide))
            self._bodies[0].extend(map(Finish, folds))
            leaders = (fold.leader for fold in folds if isinstance(fold, Spread))
            self._depth.update(dict.fromkeys((*folds, *leaders), 0))
        self._store([s for s in kernel.stores if not {n.axis, d.axis} & {*s.axes}])
        results = [store for store in kernel.stores if d.axis in store.axes]
        before = self._apart(_roots((), results), [d.axis])
        return (*self._bodies[0], Facing((m, d), (*before, *results)))

    def _feed(self, dot: Dot, side: int, down: Span, across: Span) -> None:
        """What varies only along the folded axis lies the other way here, so none is shared."""
        m, n = self._kernel.rows[-2], self._kernel.folded[0]
        self._depth = {x: at for x, at in self._depth.items() if m in x.axes or n not in x.axes}
        body = self._apart([dot.factors[side]], [n, across.axis])
        self._bodies[-1].append(Feed(dot, side, (down, across), body))

    @contextlib.contextmanager
    def _tour(self, span: Span, rows: Span, visit: Visit) -> Iterator[None]:
        """A tile's number is found a step early, so that its loads need not wait for it."""
        step, top = visit.step, self._schedule.blocks[rows.axis] * rows.tile
        visit = visit.rewritten(Rewriter({rows.axis: top}))
        following = Rewriter({step: sizes.minimum(step + 1, step.extent - 1)})(visit.tile)
        visit = replace(visit, tile=Rewriter({step: 0})(visit.tile))
        self._compute([visit.count, visit.tile], 0)
        self._axis_depth |= dict.fromkeys((span.axis, step), 1)
        self._bodies.append([])
        yield
        self._compute([following], 0)
        body = tuple(self._bodies.pop())
        self._bodies[0].append(Tour(span, visit, following, body))
        self._depth = {node: depth for node, depth in self._depth.items() if depth == 0}


def _costliest(sweeps: Sequence[tuple[list[Reduce], list[Store]]]) -> int:
    """The position of the sweep that computes the most for the first time."""
    known: set[Expr] = set()
    costs = []
    for folds, stores in sweeps:
        fresh = walk(_roots(folds, stores), known)
        known.update(fresh)
        costs.append(cost(fresh))
    return costs.index(max(costs))


def _roots(folds: Sequence[Reduce], stores: Sequence[Store]) -> list[Expr]:
    return [fold.arg for fold in folds] + [root for store in stores for root in store.roots]
