"""Has attention's kernels sum the columns of their results, for the gradient of a bias.

Each program stores the totals of its tile of rows, and the sum then reads only those.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from braze import sizes
from braze.fuse.pieces import joined, piece_of, point_that_reads
from braze.ir import expr as ex
from braze.ir.expr import Fold, Load, Reduce, Value, axes_of
from braze.ir.graph import AnyStep, Graph, Join, Stage
from braze.ir.kernel import Launch, Split
from braze.ir.ops import SUM
from braze.ir.partials import from_partials
from braze.ir.store import Store
from braze.ir.types import DTYPES
from braze.sizes import Axis, Size


@dataclass(frozen=True)
class _Source:
    """A store of `step` that writes whole columns, each in several programs."""

    step: Launch
    store: Store
    column: tuple[Size, ...]  # along the axes that the sum keeps
    parts: tuple[Axis, ...]  # which tell those programs apart

    @property
    def count(self) -> Size:
        return sizes.product(axis.extent for axis in self.parts)

    def totals(self, out: Value) -> Store:
        rows = _tiles(self.step).axis
        total = Reduce(SUM, (rows,), ex.rounded(self.store.body, self.store.out.dtype))
        part = sizes.flatten(self.parts, [axis.extent for axis in self.parts])
        axes = tuple(axis for axis in self.store.axes if axis is not rows)
        return Store(out, axes, (part, *self.column), total)


def sum_in_producers(graph: Graph) -> Graph:
    """Linear in the number of steps."""
    totals = _Totals(graph)
    steps = [each for step in graph.steps for each in totals.in_place_of(step)]
    return replace(graph, steps=tuple(map(totals.with_stores, steps)))


class _Totals:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._writers: dict[Value, list[tuple[Launch, Store]]] = {}
        self._added: dict[AnyStep, list[Store]] = defaultdict(list)

    def in_place_of(self, step: AnyStep) -> Iterator[AnyStep]:
        writers = self._writers
        if isinstance(step, Launch) and step.kernel.scores:
            writers |= {store.out: [(step, store)] for store in step.kernel.stores}
        elif isinstance(step, Join) and all(piece in writers for piece in step.reads):
            writers[step.writes[0]] = [each for piece in step.reads for each in writers[piece]]
        elif isinstance(step, Stage) and any(value in writers for value in step.reads):
            folds = [node for node in step.nodes if isinstance(node, Fold)]
            if len(folds) == 1 and (sources := self._sources(step, folds[0])):
                yield from self._finished(step, folds[0], sources)
                return
        yield step

    def with_stores(self, step: AnyStep) -> AnyStep:
        if not isinstance(step, Launch) or step not in self._added:
            return step
        stores = (*step.kernel.stores, *self._added[step])
        return step.running(replace(step.kernel, stores=stores, split=_tiles(step)))

    def _sources(self, stage: Stage, fold: Fold) -> list[_Source]:
        """All that write what `fold` sums, or else none."""
        load, kept = fold.arg, stage.store.axes
        if not (isinstance(fold, Reduce) and fold.monoid is SUM and isinstance(load, Load)):
            return []
        sources = []
        for step, store in self._writers.get(load.value, ()):
            point = point_that_reads(self._graph, load, (*kept, *fold.over), store)
            if point is None or store.axes != step.kernel.rows:
                return []
            column, split = tuple(point[axis] for axis in kept), _tiles(step)
            across = frozenset[Axis]().union(*map(axes_of, column))
            along = [axis for axis in store.axes if axis not in across]
            is_apart = all(across.isdisjoint(axes_of(point[axis])) for axis in fold.over)
            if not (is_apart and split.axis in along and _length(along) == _length(fold.over)):
                return []
            parts = tuple(split.part if axis is split.axis else axis for axis in along)
            sources.append(_Source(step, store, column, parts))
        return sources if len({source.count for source in sources}) == 1 else []

    def _finished(self, stage: Stage, fold: Fold, sources: Sequence[_Source]) -> Iterator[AnyStep]:
        out, kept = stage.store.out, stage.store.axes
        part = Axis(fold.over[0].number, sources[0].count)
        shape = tuple(axis.extent for axis in (part, *kept))
        partial = Value(f"{out.name}.partial", shape, DTYPES[fold.type], out.device)
        pieces = [piece_of(partial, k) for k in range(len(sources))]
        for source, piece in zip(sources, pieces, strict=True):
            self._added[source.step].append(source.totals(piece))
        finish = from_partials(fold.over[0], part, lambda _: ex.load(partial, (part, *kept)))
        yield joined(pieces, partial, stage.origins)
        yield replace(stage, store=stage.store.rewritten(finish), pieces=(), patch=None)


def _tiles(step: Launch) -> Split:
    kernel = step.kernel
    assert kernel.template is not None
    return kernel.split_along(kernel.roles.m, kernel.template.m)


def _length(axes: Sequence[Axis]) -> Size:
    return sizes.product(axis.extent for axis in axes)
