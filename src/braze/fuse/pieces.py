"""Has a concatenation written in place by whatever computes each of its pieces."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from braze import sizes
from braze.ir.expr import Load, Value
from braze.ir.graph import Call, Graph, Join, Origin, Stage, Store, Window
from braze.ir.kernel import Fused
from braze.sizes import Axis, Leaf, Size

SELECTED_PIECES = 8  # choosing among more than this for each element is slow


def write_pieces_in_place(graph: Graph) -> Graph:
    """Pointwise producers are better inlined into one stage that chooses among the pieces.

    A producer that ends a reduction cannot be, and would read its rows a second time.
    """
    calls = [step for step in graph.steps if isinstance(step, Call)]
    stored = graph.interface.returned.union(*(call.reads for call in calls))
    fused = _Redirecting(graph)
    reduced: set[Value] = set()
    steps: list[Stage | Call] = []
    for step in graph.steps:
        if isinstance(step, Stage):
            out, follows = step.store.out, not reduced.isdisjoint(step.reads)
            if step.pieces and fused.takes(step):
                steps.append(_join(step))
                continue
            if len(step.pieces) > SELECTED_PIECES or (step.pieces and follows and out in stored):
                steps += (*(Stage(piece, step.origins) for piece in _pieces(step)), _join(step))
                continue
            if step.folded or follows:
                reduced.add(out)
        steps.append(step)
    return replace(graph, steps=tuple(map(fused.redirected, steps)))


def piece_of(whole: Value, number: int) -> Value:
    return Value(f"{whole.name}.{number}", whole.shape, whole.dtype, whole.device)


def joined(pieces: Iterable[Value], whole: Value, origins: tuple[Origin, ...]) -> Join:
    windows = tuple(Window(piece, (), ()) for piece in pieces)
    return Join(None, windows, (), origins, given=(Window(whole, (), ()),))


def point_that_reads(
    graph: Graph, load: Load, axes: Sequence[Axis], store: Store
) -> dict[Leaf, Size] | None:
    """The point at which `load` reads what `store` writes, if its `axes` read each element once."""
    value = load.value
    is_all = sizes.product(axis.extent for axis in axes) == sizes.product(value.shape)
    if not is_all or load.operands or store.over is not None:
        return None
    strides = graph.strides.get(value) or sizes.dense_strides(value.shape)
    read, written = (sizes.recombine(sizes.dot(x.coords, strides)) for x in (load, store))
    return sizes.solved(axes, read, written)


def _pieces(stage: Stage) -> list[Store]:
    whole = stage.store.out
    return [replace(piece, out=piece_of(whole, k)) for k, piece in enumerate(stage.pieces)]


def _join(stage: Stage) -> Join:
    return joined((piece.out for piece in _pieces(stage)), stage.store.out, stage.origins)


class _Redirecting:
    """Has fused kernels, such as those of attention's gradients, store straight into pieces."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        kernels = (step.kernel for step in graph.steps if isinstance(step, Fused))
        self._stores = {s.out: s for kernel in kernels for s in kernel.stores}
        self._uses = Counter(value for step in graph.steps for value in step.reads)
        self._uses.update(graph.interface.returned)
        self._moved: dict[Value, Store] = {}

    def takes(self, stage: Stage) -> bool:
        """Whether all the pieces of `stage` are such results, which nothing else reads."""
        moved = dict(filter(None, map(self._into, _pieces(stage))))
        if is_taken := len(moved) == len(stage.pieces):
            self._moved |= moved
        return is_taken

    def redirected(self, step: Stage | Call) -> Stage | Call:
        if not isinstance(step, Fused):
            return step
        stores = tuple(self._moved.get(store.out, store) for store in step.kernel.stores)
        return Fused.of(replace(step.kernel, stores=stores), step.origins)

    def _into(self, piece: Store) -> tuple[Value, Store] | None:
        load = piece.body
        if not isinstance(load, Load) or load.value not in self._stores:
            return None
        value, store = load.value, self._stores[load.value]
        if self._uses[value] > 1 or value.dtype is not piece.out.dtype:
            return None
        if (point := point_that_reads(self._graph, load, piece.axes, store)) is None:
            return None
        coords = tuple(sizes.substitute(coord, point) for coord in piece.coords)
        return value, replace(store, out=piece.out, coords=coords)
