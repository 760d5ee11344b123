"""The two axes that a tile lies along, and how accesses align with it. Other axes are flattened."""

from __future__ import annotations

from dataclasses import dataclass, replace

from braze import sizes
from braze.ir.expr import axes_of, lookups_in
from braze.ir.kernel import Kernel, has_runs, step_along, traffic
from braze.ir.program import ALIGNMENT
from braze.ir.tile import Span, likely_factor
from braze.sizes import Axis, Div, Leaf, Mod, Size, Symbol
from braze.tile.anonymise import Binding

SHORTEST_VECTOR = 4  # elements
SHORTEST_PEELED = 256  # elements of an unaligned run that are worth aligning tiles to


@dataclass(frozen=True)
class Plane:
    """A kernel with the axes that a tile's height and width lie along."""

    kernel: Kernel
    outer: Axis | None
    inner: Axis | None
    multiples: tuple[Symbol, ...]
    group: int = 1  # and `origin`: as in the inner `Span`
    origin: Size = 0

    @property
    def is_skewed(self) -> bool:
        return sizes.known_factor(self.origin) % self.group != 0

    def is_even(self, size: Size, group: int) -> bool:
        """Whether `size` is likely to be known as a multiple of `group`."""
        scaled: dict[Leaf, Size] = {s: s * likely_factor(s) for s in self.multiples}
        return sizes.known_factor(sizes.substitute(size, scaled)) % group == 0

    @property
    def loses_vectors(self) -> bool:
        """Whether a contiguous access is not aligned to the tiles, and so goes by elements."""
        runs = (x for _, at in self.kernel.accesses for x in _runs_in(at, self.inner))
        return not all(self.is_even(run, SHORTEST_VECTOR) for run in runs) or not all(
            self.is_even(at - axis - self.origin, ALIGNMENT // value.dtype.itemsize)
            for value, at in self.kernel.accesses
            for axis in self.kernel.axes
            if step_along(at, axis) == 1 and self.inner in axes_of(at)
        )

    @property
    def streams(self) -> list[int]:
        """The element sizes of the loads that vary along both sides of a tile."""
        axes = {self.outer, self.inner} - {None}
        return [node.value.dtype.itemsize for node in self.kernel.loads if node.axes >= axes]

    @property
    def length(self) -> Size:
        """What one program covers of the folded axis."""
        assert self.inner is not None
        split = self.kernel.split
        if split is not None and split.axis is self.inner:
            return split.chunk
        return Span(self.inner, 1, 1, self.group, self.origin).reach


def _runs_in(offset: Size, axis: Axis | None) -> list[Size]:
    """The lengths of the contiguous runs of an access along an axis that joins several."""
    parts = (x for x in sizes.atoms_of(offset) if isinstance(x, Div | Mod) and x.left is axis)
    return [x.right for x in parts] if axis is not None and has_runs(offset, axis) else []


def likely_multiples(binding: Binding) -> tuple[Symbol, ...]:
    """The symbols that alignment hangs on, if they are likely to be multiples of 8."""
    kernel = binding.kernel
    deciding = [*kernel.indices, *(a.extent for a in kernel.axes if kernel.contiguous_bytes(a))]
    uneven = (atoms for size in deciding for atoms, n in sizes.terms(size) if n % ALIGNMENT)
    found = {leaf for atoms in uneven for atom in atoms for leaf in sizes.leaves(atom)}
    likely = (s for s in binding.symbols if s in found and likely_factor(s) >= ALIGNMENT // 2)
    return () if binding.packed else tuple(likely)


def peeled(plane: Plane) -> Plane:
    """With tiles aligned to the largest contiguous access, if vectors would be lost otherwise."""
    axis, kernel = plane.inner, plane.kernel
    if axis is None or sizes.hint(axis.extent) < SHORTEST_PEELED:
        return plane
    runs = [(value, at) for value, at in kernel.accesses if step_along(at, axis) == 1]
    if not runs:
        return plane
    group = ALIGNMENT // min(value.dtype.itemsize for value, _ in runs)
    origin = max(runs, key=lambda run: traffic(*run))[1] - axis
    if plane.is_even(origin, group):
        return plane if plane.is_even(axis.extent, group) else replace(plane, group=group)
    plain = sizes.proves_le(0, origin) and not lookups_in(origin)
    if plain and sizes.proves_le(1, axis.extent):
        return replace(plane, group=group, origin=origin)
    return plane
