"""The Kernel, which is stores that share one loop nest, and the step that launches one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from braze import sizes
from braze.interning import derived
from braze.ir.expr import Dot, Expr, Fold, Load, Ragged, Reduce, Scan, Scores, Value, axes_of
from braze.ir.origin import Origin
from braze.ir.store import Store
from braze.ir.template import Template
from braze.ir.walk import Rewriter, sizes_in, walk
from braze.sizes import Axis, Leaf, Mod, Size

LARGE_TENSOR = 1 << 26  # elements


@dataclass(frozen=True)
class Split:
    """`axis` is cut into chunks, and a reduction over it covers only the chunk numbered `part`."""

    axis: Axis
    part: Axis
    chunk: Size


class Ranges(NamedTuple):
    """For each `part`, a product covers `axis` only from `start` to `end`, which come from data.

    If that is K, the parts are its batch. If it is M, they are an axis of their own on a GPU.
    """

    axis: Axis
    part: Axis
    start: Expr
    end: Expr

    def rewritten(self, rewrite: Rewriter) -> Ranges:
        (axis,), (part,) = rewrite.axes([self.axis]), rewrite.axes([self.part])
        return Ranges(axis, part, rewrite(self.start), rewrite(self.end))


@dataclass(frozen=True)
class Visit:
    """`count` of a template's tiles along the folded axis. At `step` comes the one numbered `tile`.

    Both are the same for all rows of a tile. If it `grows`, later rows are likely to visit more.
    Tiles come in aligned blocks of `unit`, whose last may end beyond the axis.
    """

    step: Axis
    count: Expr
    tile: Expr
    is_unmasked: bool
    grows: bool
    unit: int
    is_inside: bool  # none of its tiles reaches beyond the axis

    def rewritten(self, rewrite: Rewriter) -> Visit:
        (step,) = rewrite.axes([self.step])
        return replace(self, step=step, count=rewrite(self.count), tile=rewrite(self.tile))


class Roles(NamedTuple):
    """The axes of a product: for each point of `batch`, `m` by `n` sums of the terms along `k`."""

    batch: tuple[Axis, ...]
    m: Axis
    n: Axis
    k: Axis

    @property
    def rows(self) -> tuple[Axis, ...]:
        return (*self.batch, self.m, self.n)


@dataclass(frozen=True)
class Kernel:
    """Independent `rows`, and the `folded` axes that every reduction or scan in it runs along.

    The exception is a mix-order reduction, which runs along the rows instead, and which only stores
    without those axes may read. It may leave out some rows, which are then a batch.

    Both are ordered outermost first. Once addressed, loads and stores have a single coordinate:
    the offset in elements.

    The axes of a product have `roles`, and it gets a `template` once braze is to compute it. With
    `visits`, its folds cover only those tiles.
    """

    rows: tuple[Axis, ...]
    folded: tuple[Axis, ...]
    stores: tuple[Store, ...]
    split: Split | None = None
    template: Template | None = None
    visits: tuple[Visit, ...] = ()
    sections: tuple[range, ...] = ()  # if any: for each store, the run of N that it is made in
    prefetches: bool = False  # while it waits for the kernel before it
    ranges: Ranges | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.rows + self.folded

    @derived
    def roles(self) -> Roles:
        """Of a product, which keeps M and N even if their extent is 1.

        In a chain they are those of the last product: M is the queries, N the width of a value, and
        K the keys.
        """
        (*batch, m, n), (k,) = self.rows, self.folded
        return Roles(tuple(batch), m, n, k)

    @property
    def every_axis(self) -> tuple[Axis, ...]:
        """With those of its parts, its products and its visits."""
        others = [each.part for each in (self.split, self.ranges) if each]
        others += (axis for dot in self.dots for axis in dot.over)
        return tuple(dict.fromkeys((*self.axes, *others, *(visit.step for visit in self.visits))))

    @property
    def device(self) -> torch.device:
        return self.stores[0].out.device

    @derived
    def nodes(self) -> list[Expr]:
        return walk([*self.bounds, *(root for store in self.stores for root in store.roots)])

    @property
    def bounds(self) -> list[Expr]:
        """What its visits and its ranges need."""
        lists = [root for visit in self.visits for root in (visit.count, visit.tile)]
        return lists + ([self.ranges.start, self.ranges.end] if self.ranges else [])

    def with_bounds(self, rewrite: Rewriter) -> Kernel:
        visits = tuple(visit.rewritten(rewrite) for visit in self.visits)
        return replace(self, visits=visits, ranges=self.ranges and self.ranges.rewritten(rewrite))

    @derived
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @derived
    def dots(self) -> list[Dot]:
        """In a chain, all but the last run along an axis of their own, and feed that one."""
        return [node for node in self.nodes if isinstance(node, Dot)]

    @derived
    def is_chain(self) -> bool:
        """Whether one of its products runs along the results of another, as in attention."""
        return any(dot.over != self.folded for dot in self.dots)

    @property
    def is_blocked_chain(self) -> bool:
        """Whether its scores lie in memory, a block of rows at a time, between two products."""
        return self.is_chain and not self.scores

    @derived
    def scores(self) -> list[Scores]:
        return [node for node in self.dots if isinstance(node, Scores)]

    @derived
    def indices(self) -> list[Size]:
        """Every polynomial that it evaluates."""
        found = [size for node in self.nodes for size in sizes_in(node)]
        return list(dict.fromkeys(found + [c for store in self.stores for c in store.coords]))

    @derived
    def accesses(self) -> list[tuple[Value, Size]]:
        """The value and offset of each load and store of an addressed kernel."""
        loads = [(node.value, node.coords[0]) for node in self.loads]
        return loads + [(store.out, store.coords[0]) for store in self.stores]

    @derived
    def passes(self) -> dict[Expr, int]:
        """For each node, how many sweeps of the folded axes must end before it is known."""
        depth: dict[Expr, int] = {}
        for node in self.nodes:
            sweeps = isinstance(node, Reduce) and not isinstance(node, Scores)
            depth[node] = sweeps + max(map(depth.__getitem__, node.operands), default=0)
        return depth

    @derived
    def siblings(self) -> dict[range, Kernel]:
        """What each section computes. None of it may be evaluated elsewhere, and it fills tiles."""
        stores: dict[range, list[Store]] = {section: [] for section in self.sections}
        for section, store in zip(self.sections, self.stores, strict=False):
            stores[section].append(store)
        return {at: replace(self, stores=tuple(own), sections=()) for at, own in stores.items()}

    @property
    def scans(self) -> bool:
        return any(isinstance(node, Scan) for node in self.nodes)

    @property
    def revisits(self) -> bool:
        """Whether it sweeps a row again after a reduction has finished."""
        wide = [root for store in self.stores if self.is_wide(store) for root in store.roots]
        return max(self.passes.values()) > 1 or any(self.passes[root] for root in wide)

    @derived
    def ragged(self) -> Ragged | None:
        """Its fold, if that is ragged and nothing else needs the folded axis."""
        folds = [node for node in self.nodes if isinstance(node, Fold)]
        is_alone = len(folds) == len(self.folded) == 1 and not any(map(self.is_wide, self.stores))
        return folds[0] if is_alone and isinstance(folds[0], Ragged) else None

    @property
    def terms(self) -> Size:
        """How many one program folds for each of its rows."""
        extents = {axis: axis.extent for axis in self.folded}
        if (split := self.split) is not None and split.axis in extents:
            rest = split.axis.extent - split.part * split.chunk
            extents[split.axis] = sizes.minimum(split.chunk, rest)
        return sizes.product(extents.values())

    @derived
    def mix_order(self) -> list[Reduce]:
        return [n for n in self.nodes if isinstance(n, Reduce) and set(n.over) & set(self.rows)]

    def is_wide(self, store: Store) -> bool:
        """Whether `store` writes along the folded axes, rather than once per row."""
        return any(axis in store.axes for axis in self.folded)

    def is_mix_order(self, store: Store) -> bool:
        """Whether `store` writes once for all the rows that a mix-order reduction covers."""
        return any(set(fold.over).isdisjoint(store.axes) for fold in self.mix_order)

    def rewritten(
        self, mapping: Mapping[Leaf, Size], visit: Callable[[Expr], Expr] | None = None
    ) -> Kernel:
        rewrite = Rewriter(mapping, visit)
        split = self.split
        if split is not None:
            (axis,), (part,) = rewrite.axes([split.axis]), rewrite.axes([split.part])
            split = Split(axis, part, rewrite.size(split.chunk))
        stores = tuple(store.rewritten(rewrite) for store in self.stores)
        rows, folded = rewrite.axes(self.rows), rewrite.axes(self.folded)
        return replace(
            self.with_bounds(rewrite), rows=rows, folded=folded, stores=stores, split=split
        )

    def split_along(self, axis: Axis, chunk: Size) -> Split:
        number = max(each.number for each in self.every_axis) + 1
        return Split(axis, Axis(number, sizes.ceildiv(axis.extent, chunk)), chunk)

    def flattened(self, axes: Sequence[Axis]) -> Kernel:
        """With `axes` replaced by one axis that runs over them in row-major order."""
        if len(axes) < 2:
            return self
        extents = [axis.extent for axis in axes]
        whole = Axis(axes[-1].number, sizes.product(extents))
        mapping: dict[Leaf, Size] = dict(zip(axes, sizes.unflatten(whole, extents), strict=True))
        return self.rewritten(mapping)

    def coalesced(self) -> Kernel:
        """With neighbouring axes joined wherever every index runs over them as over one."""
        mapping: dict[Leaf, Size] = {}
        for axes in (self.rows, self.folded):
            runs: list[list[Axis]] = []
            for axis in axes:
                if runs and all(_continues(index, runs[-1][-1], axis) for index in self.indices):
                    runs[-1].append(axis)
                else:
                    runs.append([axis])
            for run in (run for run in runs if len(run) > 1):
                mapping.update(dict.fromkeys(run[:-1], 0))
                mapping[run[-1]] = Axis(run[-1].number, sizes.product(a.extent for a in run))
        return self.rewritten(mapping) if mapping else self

    def squeezed(self) -> Kernel:
        """A product's axes as any other kernel has them: none has extent 1, or could be joined."""
        return self.rewritten({axis: 0 for axis in self.rows if axis.extent == 1}).coalesced()

    @derived
    def across_rows(self) -> bool:
        """Whether neighbours in memory belong to different rows, as in a column sum."""
        return runs_across_rows(self.rows, self.folded, self.accesses)

    @derived
    def reads_across(self) -> bool:
        """Whether even one whole operand is so, as for a norm that changes the layout."""
        whole = (x.coords[0] for x in self.loads if x.axes.issuperset(self.axes))
        return any(has_runs(offset, axis) for offset in whole for axis in self.rows[-1:])

    @derived
    def transposed_axis(self) -> Axis | None:
        """An outer axis along which much of what is strided along the innermost is contiguous."""

        def share(axis: Axis) -> int:
            return sum(
                traffic(value, offset)
                for value, offset in self.accesses
                if step_along(offset, axis) == 1 and self.axes[-1] in axes_of(offset)
            )

        best = max(self.axes[:-1], key=share, default=None)
        total = sum(traffic(*access) for access in self.accesses)
        return best if best is not None and share(best) * 8 > total else None

    def contiguous_bytes(self, axis: Axis) -> int:
        """The traffic of the accesses that are contiguous along `axis`."""
        return sum(
            traffic(value, offset)
            for value, offset in self.accesses
            if step_along(offset, axis) == 1
        )


def _continues(index: Size, outer: Axis, inner: Axis) -> bool:
    step = sizes.stride_along(index, inner)
    return step is not None and sizes.stride_along(index, outer) == step * inner.extent


def runs_across_rows(
    rows: Sequence[Axis], folded: Sequence[Axis], accesses: Iterable[tuple[Value, Size]]
) -> bool:
    """Whether more bytes are contiguous along a row axis than along a folded one."""
    balance = 0
    for value, offset in accesses:
        if any(has_runs(offset, axis) for axis in folded):
            balance -= traffic(value, offset)
        elif any(has_runs(offset, axis) for axis in rows):
            balance += traffic(value, offset)
    return balance > 0


def has_runs(offset: Size, axis: Axis) -> bool:
    """Whether an access is contiguous along `axis`, or the innermost axis joined in it."""
    wrapped = (x for x in sizes.atoms_of(offset) if isinstance(x, Mod) and x.left is axis)
    return any(sizes.coefficient(offset, x) == 1 for x in (axis, *wrapped))


def traffic(value: Value, offset: Size) -> int:
    """By the hints, the bytes that one access touches."""
    return volume(axes_of(offset)) * value.dtype.itemsize


def volume(axes: Iterable[Axis]) -> int:
    """By the hints, the number of points."""
    return math.prod(sizes.hint(axis.extent) for axis in axes)


def planned(rows: Sequence[Axis], folded: Sequence[Axis], across: bool) -> tuple[int, int]:
    """The row count and row length to schedule for.

    A symbolic count, such as a batch's, is taken to be large whatever its hint. A schedule for
    many loses microseconds on few, while one for few can lose a large factor on many.
    """
    count, length = volume(rows), volume(folded)

    def grown(axes: Sequence[Axis], beside: int) -> int:
        most = sizes.bounds(sizes.product(axis.extent for axis in axes))[1]
        return max(volume(axes), int(min(most, LARGE_TENSOR // max(beside, 1))))

    if across or all(isinstance(axis.extent, int) for axis in rows):
        return count, grown(folded, count)
    return grown(rows, length), length


def step_along(offset: Size, axis: Axis) -> Size | None:
    """The constant stride of an access along `axis`; None if it has none."""
    step = sizes.stride_along(offset, axis)
    return None if step is None or axis in axes_of(offset - step * axis) else step


def step_within(offset: Size, axis: Axis, run: int) -> Size | None:
    """`step_along`, within each aligned `run` of positions."""
    lane = Axis(-1, run)
    return step_along(sizes.substitute(offset, {axis: axis * run + lane}), lane)


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel, or a pack: independent kernels that differ only in operands and sizes."""

    kernels: tuple[Kernel, ...]
    origins: tuple[Origin, ...]

    @property
    def kernel(self) -> Kernel:
        (only,) = self.kernels
        return only

    @property
    def device(self) -> torch.device:
        return self.kernels[0].device

    @derived
    def stores(self) -> list[Store]:
        return [store for kernel in self.kernels for store in kernel.stores]

    @derived
    def reads(self) -> list[Value]:
        loaded = [node.value for kernel in self.kernels for node in kernel.loads]
        return list(dict.fromkeys(loaded + self.overwrites))

    @property
    def writes(self) -> list[Value]:
        return [store.out for store in self.stores]

    @property
    def overwrites(self) -> list[Value]:
        return [store.over for store in self.stores if store.over is not None]

    def running(self, kernel: Kernel) -> Launch:
        return replace(self, kernels=(kernel,))
