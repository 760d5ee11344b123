"""The Kernel: stores that share one loop nest. A Plan is a Graph whose stages became kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from braze import sizes
from braze.interning import derived
from braze.ir.expr import Expr, Load, Reduce, Scan, Value, axes_of
from braze.ir.graph import Call, Interface, Origin, Store, span
from braze.ir.walk import Rewriter, sizes_in, walk
from braze.sizes import Axis, Leaf, Size


@dataclass(frozen=True)
class Split:
    """`axis` is cut into chunks, and a reduction over it covers only the chunk numbered `part`."""

    axis: Axis
    part: Axis
    chunk: Size


@dataclass(frozen=True)
class Kernel:
    """Independent `rows`, and the `folded` axes that every reduction or scan in it runs along.

    Both are ordered outermost first. Once addressed, loads and stores have a single coordinate:
    the offset in elements.
    """

    rows: tuple[Axis, ...]
    folded: tuple[Axis, ...]
    stores: tuple[Store, ...]
    split: Split | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.rows + self.folded

    @property
    def device(self) -> torch.device:
        return self.stores[0].out.device

    @derived
    def nodes(self) -> list[Expr]:
        return walk(root for store in self.stores for root in store.roots)

    @derived
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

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
            depth[node] = isinstance(node, Reduce) + max(
                map(depth.__getitem__, node.operands), default=0
            )
        return depth

    @property
    def scans(self) -> bool:
        return any(isinstance(node, Scan) for node in self.nodes)

    def is_wide(self, store: Store) -> bool:
        """Whether `store` writes along the folded axes, rather than once per row."""
        return any(axis in store.axes for axis in self.folded)

    def rewritten(
        self, mapping: Mapping[Leaf, Size], visit: Callable[[Expr], Expr] | None = None
    ) -> Kernel:
        rewrite = Rewriter(mapping, visit)
        split = self.split
        if split is not None:
            (axis,), (part,) = rewrite.axes([split.axis]), rewrite.axes([split.part])
            split = Split(axis, part, rewrite.size(split.chunk))
        stores = tuple(store.rewritten(rewrite) for store in self.stores)
        return Kernel(rewrite.axes(self.rows), rewrite.axes(self.folded), stores, split)

    def flattened(self, axes: Sequence[Axis]) -> Kernel:
        """With `axes` replaced by one axis that runs over them in row-major order."""
        if len(axes) < 2:
            return self
        extents = [axis.extent for axis in axes]
        whole = Axis(axes[-1].number, sizes.product(extents))
        mapping: dict[Leaf, Size] = dict(zip(axes, sizes.unflatten(whole, extents), strict=True))
        return self.rewritten(mapping)

    @derived
    def across_rows(self) -> bool:
        """Whether neighbours in memory belong to different rows, as in a column sum."""
        return runs_across_rows(self.rows, self.folded, self.accesses)

    def contiguous_bytes(self, axis: Axis) -> int:
        """The traffic of the accesses that are contiguous along `axis`."""
        return sum(
            traffic(value, offset)
            for value, offset in self.accesses
            if step_along(offset, axis) == 1
        )


def runs_across_rows(
    rows: Sequence[Axis], folded: Sequence[Axis], accesses: Iterable[tuple[Value, Size]]
) -> bool:
    """Whether more bytes are contiguous along a row axis than along a folded one."""
    balance = 0
    for value, offset in accesses:
        if any(step_along(offset, axis) == 1 for axis in folded):
            balance -= traffic(value, offset)
        elif any(step_along(offset, axis) == 1 for axis in rows):
            balance += traffic(value, offset)
    return balance > 0


def traffic(value: Value, offset: Size) -> int:
    """By the hints, the bytes that one access touches."""
    return volume(axes_of(offset)) * value.dtype.itemsize


def volume(axes: Iterable[Axis]) -> int:
    """By the hints, the number of points."""
    return math.prod(sizes.hint(axis.extent) for axis in axes)


def step_along(offset: Size, axis: Axis) -> Size | None:
    """The constant stride of an access along `axis`; None if it has none."""
    step = sizes.stride_along(offset, axis)
    return None if step is None or axis in axes_of(offset - step * axis) else step


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    origins: tuple[Origin, ...]

    @derived
    def reads(self) -> list[Value]:
        over = [store.over for store in self.kernel.stores if store.over is not None]
        return list(dict.fromkeys([node.value for node in self.kernel.loads] + over))

    @property
    def writes(self) -> list[Value]:
        return [store.out for store in self.kernel.stores]

    @property
    def device(self) -> torch.device:
        return self.kernel.device

    def running(self, kernel: Kernel) -> Launch:
        return replace(self, kernel=kernel)


@dataclass(frozen=True)
class Refusal:
    """Why two steps that share data were not fused."""

    first: Origin
    second: Origin
    reason: str


@dataclass(frozen=True)
class Plan:
    """Steps in the order that they run. The last three fields are empty until placement."""

    interface: Interface
    steps: tuple[Launch | Call, ...]
    strides: Mapping[Value, tuple[Size, ...]]
    refusals: tuple[Refusal, ...] = ()
    homes: Mapping[Value, Value] = field(default_factory=dict)  # whose storage a value takes
    arenas: tuple[Arena, ...] = ()
    frees: Mapping[int, tuple[Value | Arena, ...]] = field(default_factory=dict)  # after a step

    def home(self, value: Value) -> Value:
        return self.homes.get(value, value)

    def elements(self, value: Value) -> Size:
        """How many elements the storage of `value` holds."""
        return span(value.shape, self.strides[value])


@dataclass(frozen=True, eq=False)
class Arena:
    """One allocation on `device`, cut into lanes. The values of a lane take turns in it."""

    device: torch.device
    lanes: tuple[tuple[Value, ...], ...]
