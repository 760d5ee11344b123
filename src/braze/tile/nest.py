"""The loops that are open while a kernel is tiled, and the nodes that are in scope in them.

A node goes in the outermost loop that defines all it varies over, and is computed once there.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from braze.ir.expr import UNMASKED, Expr, Reduce, Scan, Value
from braze.ir.store import Store
from braze.ir.tile import Advance, Begin, Let, Loop, OnlineSum, Recall, Schedule, Span, Statement
from braze.ir.walk import walk
from braze.sizes import Axis


class Nest:
    """A subclass decides which loops to open, and what to compute in each."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._kernel = schedule.kernel
        self._bodies: list[list[Statement]] = [[]]  # of the open loops, outermost first
        self._axis_depth: dict[Axis, int] = {}
        self._depth: dict[Expr, int] = {}  # of the nodes in scope
        self._kept: dict[Expr, Store | None] = {}

    def _sweeps(
        self, wide: list[Store], apart: Sequence[Reduce] = ()
    ) -> list[tuple[list[Reduce], list[Store]]]:
        """Stores wait for the last sweep, since one may overwrite what an earlier one reads.

        The folds that are found `apart` get no sweep.
        """
        kernel = self._kernel
        online = (node for node in kernel.nodes if isinstance(node, OnlineSum))
        others = {*apart, *(x for node in online for x in node.results if x is not node)}
        folds = [node for node in kernel.nodes if isinstance(node, Reduce) and node not in others]
        waits = [kernel.passes[root] + 1 for store in wide for root in store.roots]
        count = max([*waits, *(kernel.passes[node] for node in folds)], default=0)
        return [
            ([node for node in folds if kernel.passes[node] == k], wide if k == count else [])
            for k in range(1, count + 1)
        ]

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
        self._compute(roots_of((), stores), len(self._bodies) - 1)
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


def roots_of(folds: Sequence[Reduce], stores: Sequence[Store]) -> list[Expr]:
    return [fold.arg for fold in folds] + [root for store in stores for root in store.roots]
