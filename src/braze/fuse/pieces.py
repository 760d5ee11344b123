"""Has a concatenation written in place by whatever computes each of its pieces."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Load, Value, is_op
from braze.ir.graph import AnyStep, Graph, Join, Stage, Window
from braze.ir.kernel import Launch, volume
from braze.ir.origin import Origin
from braze.ir.store import Store
from braze.ir.walk import walk
from braze.sizes import Axis, Leaf, Size

SELECTED_PIECES = 8  # choosing among more than this for each element is slow
MANY_ELEMENTS = 1 << 20  # from which reading a piece's operands again outlasts a launch
SHORTEST_RUN = 16  # elements of a piece's last dimension, that fill a sector of memory
SEARCHED = 32  # values behind a piece, among which it may share one with another


def write_pieces_in_place(graph: Graph) -> Graph:
    """Pointwise producers are better inlined into one stage that chooses among the pieces.

    A producer that ends a reduction cannot be, and would read its rows a second time. Pieces
    that are computed from the same operands, as the gradients of a gate's halves are, would each
    read those. Apart, they fuse into one kernel with a store for each.
    """
    stored = graph.interface.returned.union(*(s.reads for s in graph.steps if type(s) is not Stage))
    fused = _Redirecting(graph)
    reduced: set[Value] = set()
    steps: list[AnyStep] = []
    makers = {stage.store.out: stage for stage in graph.stages}
    patches: dict[Value, tuple[Store, ...]] = {}
    for step in graph.steps:
        if isinstance(step, Stage):
            out, follows = step.store.out, not reduced.isdisjoint(step.reads)
            if own := _patches_on_zeros(step, patches):
                patches[out] = own
            pieces = step.pieces or _covering(own, out)
            is_new = out in stored and out not in graph.interface.mutated
            if is_new and _are_large(pieces) and _share(pieces, makers):
                steps += _apart(replace(step, pieces=pieces))
                continue
            is_copy = step.is_dense and is_new
            if (step.pieces or is_copy) and (join := fused.in_place_of(step)):
                steps.append(join)
                continue
            # No load of a stack's pieces needs a mask, so each element would read them all.
            is_stack = is_new and _are_large(step.pieces) and _are_slabs(step)
            is_late = step.pieces and follows and out in stored
            if len(step.pieces) > SELECTED_PIECES or is_late or is_stack:
                steps += _apart(step)
                continue
            if step.folded or follows:
                reduced.add(out)
        steps.append(step)
    return replace(graph, steps=tuple(fused.redirected(steps)))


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


def _patches_on_zeros(stage: Stage, known: Mapping[Value, tuple[Store, ...]]) -> tuple[Store, ...]:
    """Those that make up `stage`, if it is the gradient of a slice or a sum of such."""
    store = stage.store
    if stage.patch is not None:
        return (stage.patch.store,) * (stage.patch.base is ex.const(0, store.body.type))
    if not (stage.is_dense and is_op(store.body, "add")):
        return ()
    loads = (x for x in store.body.operands if isinstance(x, Load) and x.mask is None)
    kind = store.out.shape, store.out.dtype  # a slice of a larger value has the same coordinates
    plain = (x.value for x in loads if x.coords == store.coords)
    terms = [
        known[value] for value in plain if value in known and (value.shape, value.dtype) == kind
    ]
    if len(terms) < 2 or sum(map(len, terms)) > SELECTED_PIECES:
        return ()
    return tuple(replace(patch, body=patch.body + 0) for term in terms for patch in term)


def _covering(patches: Sequence[Store], whole: Value) -> tuple[Store, ...]:
    """`patches`, if each element of `whole` lies in exactly one."""

    def corner(patch: Store, last: bool) -> list[Size]:
        point: dict[Leaf, Size] = {axis: (axis.extent - 1) * last for axis in patch.axes}
        return [sizes.substitute(coord, point) for coord in patch.coords]

    def precedes(a: Store, b: Store) -> bool:
        ends = zip(corner(a, last=True), corner(b, last=False), strict=True)
        return any(sizes.proves_le(end + 1, start) for end, start in ends)

    count = sum(sizes.product(axis.extent for axis in patch.axes) for patch in patches)
    pairs = itertools.combinations(patches, 2)
    fills = count == sizes.product(whole.shape)
    return (*patches,) if fills and all(precedes(a, b) or precedes(b, a) for a, b in pairs) else ()


def _are_large(pieces: Sequence[Store]) -> bool:
    """And alike, with long runs."""
    if len(pieces) < 2 or len({piece.axes for piece in pieces}) > 1:
        return False
    run = volume(ex.axes_of(pieces[0].coords[-1]))
    return volume(pieces[0].axes) >= MANY_ELEMENTS and run >= SHORTEST_RUN


def _are_slabs(stage: Stage) -> bool:
    return len(stage.pieces[0].axes) < len(stage.store.axes)


def _share(pieces: Sequence[Store], makers: Mapping[Value, Stage]) -> bool:
    """Whether they are all computed from some value of their size."""
    points = volume(pieces[0].axes)

    def behind(piece: Store) -> set[Value]:
        found = [node.value for node in walk([piece.body]) if isinstance(node, Load)]
        for value in itertools.islice(found, SEARCHED):
            if (stage := makers.get(value)) is not None and stage.is_dense and not stage.folded:
                found += (x.value for x in stage.loads if volume(x.axes) >= points)
        return set(found[1:])

    return bool(set.intersection(*map(behind, pieces)))


def _apart(stage: Stage) -> list[AnyStep]:
    whole, origins = stage.store.out, stage.origins
    stores = [replace(piece, out=piece_of(whole, k)) for k, piece in enumerate(stage.pieces)]
    join = joined((store.out for store in stores), whole, origins)
    return [*(Stage(store, origins) for store in stores), join]


class _Redirecting:
    """Has attention's kernels store straight into the concatenations and copies of their results.

    A store is known by what it wrote at first.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        kernels = (step.kernel for step in graph.steps if isinstance(step, Launch))
        self._stores = {s.out: s for kernel in kernels if kernel.is_chain for s in kernel.stores}
        self._writers = {value: [value] for value in self._stores}
        self._uses = Counter(value for step in graph.steps for value in step.reads)
        self._uses.update(graph.interface.returned)
        self._gone: set[Value] = set()
        self._dense = {stage.store.out: stage.store for stage in graph.stages if stage.is_dense}

    def in_place_of(self, stage: Stage) -> Join | None:
        """Moves the stores, if the pieces of `stage` are distinct results that only it reads."""
        whole, places = stage.store.out, dict[Value, tuple[Size, ...]]()
        copied: list[Value] = []
        for piece in stage.pieces or [stage.store]:
            if (
                not (found := self._places(piece, whole.dtype, copied))
                or found.keys() & places.keys()
            ):
                return None
            places |= found
        for k, (name, coords) in enumerate(places.items()):
            self._stores[name] = replace(self._stores[name], out=piece_of(whole, k), coords=coords)
        self._writers[whole] = list(places)
        self._gone.update(copied)
        return joined((self._stores[name].out for name in places), whole, stage.origins)

    def redirected(self, steps: Iterable[AnyStep]) -> Iterator[AnyStep]:
        for step in steps:
            if isinstance(step, Launch) and step.kernel.is_chain:
                stores = tuple(self._stores[store.out] for store in step.kernel.stores)
                yield step.running(replace(step.kernel, stores=stores))
            elif self._gone.isdisjoint(step.writes):
                yield step

    def _places(
        self, piece: Store, dtype: torch.dtype, copied: list[Value]
    ) -> dict[Value, tuple[Size, ...]]:
        """Where each store that `piece` copies belongs. Empty unless all can move.

        It may copy other copies. The values on the way are added to `copied`.
        """
        load, places = piece.body, {}
        if not isinstance(load, Load) or self._uses[load.value] > 1:
            return {}
        if load.value.dtype is not dtype:
            return {}
        copied.append(load.value)
        sources = {name: self._stores[name].coords for name in self._writers.get(load.value, ())}
        if not sources and load.value in self._dense and len(copied) <= SEARCHED:
            sources = self._places(self._dense[load.value], dtype, copied)
        for name, coords in sources.items():
            store = replace(self._stores[name], coords=coords)
            point = point_that_reads(self._graph, load, piece.axes, store)
            if point is None:
                return {}
            places[name] = tuple(sizes.substitute(coord, point) for coord in piece.coords)
        return places
