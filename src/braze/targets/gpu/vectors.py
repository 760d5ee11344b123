"""How many neighbouring elements each thread takes of a tile.

Left alone, Triton gives a thread 16 bytes of the narrowest operand. That has two costs:

- A store of a wider dtype gets another layout, and the tile goes through shared memory to reach it.
- An access that is no vector goes by elements, and the threads of a warp then lie a vector apart,
  so each instruction touches many lines of the L1 cache.

A kernel gets shorter vectors by claiming less alignment for its pointers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from braze import sizes
from braze.ir.expr import Lookup, Value, axes_of
from braze.ir.kernel import Kernel, has_runs, traffic, volume
from braze.ir.program import ALIGNMENT
from braze.ir.tile import Span
from braze.sizes import Atom, Axis, Binary, Div, Mod, Size
from braze.targets.gpu.pairs import run_behind
from braze.targets.gpu.plane import Plane

LINE = 128  # bytes, which the L1 cache serves in a cycle
SECTOR = 32  # bytes, which a store writes at a time
CYCLES_PER_BYTE = 1 / 32  # of the L1 cache, that hide behind memory; it takes about twice as long
SHORTEST_MIXED = 4  # elements; with fewer, indices of 64 bits would halve the other accesses


def vector_length(plane: Plane, spans: Sequence[Span], warp: int, is_unmasked: bool) -> int:
    """The longest that keeps one layout, and that does not make the L1 cache the bottleneck."""
    kernel, tiled = plane.kernel, [span for span in spans if span.tile > 1]
    axes = {span.axis for span in tiled}
    accesses = [x for x in _accesses(kernel, tiled) if axes_of(x[1]) >= axes] if tiled else []
    along = [s for s in tiled if any(has_runs(at, s.axis) for _, at, _ in accesses)]
    if len(along) != 1:
        return ALIGNMENT  # a transposing kernel needs two layouts in any case
    (span,) = along
    span = replace(span, group=ALIGNMENT) if is_unmasked else span  # whose end splits no vector
    widths = [value.dtype.itemsize for value, at, _ in accesses if has_runs(at, span.axis)]
    longest = min(max(ALIGNMENT // max(widths), SHORTEST_MIXED), ALIGNMENT // min(widths))

    def cycles(length: int) -> float:
        return sum(_cycles(plane, span, *access, length, warp) for access in accesses)

    costs = {1 << k: cycles(1 << k) for k in range(longest.bit_length())}
    moved = {value: min(traffic(value, at), _reach(value, at)) for value, at, _ in accesses}
    hidden = warp * sum(moved.values()) / max(volume(kernel.axes), 1) * CYCLES_PER_BYTE
    length = max(n for n, cost in costs.items() if cost <= max(hidden, 1.25 * min(costs.values())))
    return ALIGNMENT if length == ALIGNMENT // min(widths) else length


def _accesses(kernel: Kernel, tiled: Sequence[Span]) -> list[tuple[Value, Size, bool]]:
    """The buffer and the offset of each, and whether it is a store."""
    runs = ((load, run_behind(load, tiled[-1], kernel)) for load in kernel.loads)
    loads = (
        (x.value, run.start + tiled[-1].axis if run else x.coords[0], False) for x, run in runs
    )
    found = list(dict.fromkeys(loads))
    return found + [(store.out, store.coords[0], True) for store in kernel.stores]


def _reach(value: Value, offset: Size) -> float:
    """The bytes between the first element that an access touches and the last."""
    low, high = sizes.bounds(offset)
    return (high - low + 1) * value.dtype.itemsize


def _cycles(
    plane: Plane, span: Span, value: Value, offset: Size, stores: bool, length: int, warp: int
) -> float:
    """For one element of each thread of a warp."""
    size = value.dtype.itemsize
    if _is_vector(plane, span, offset, length):
        return max(1 / length, warp * size / LINE)
    if stores and span.group > 1 and has_runs(offset, span.axis):
        return 1  # it gets a layout of its own, in which neighbouring threads store neighbours
    pieces = _spread(offset, span.axis, warp * length) * size / (SECTOR if stores else LINE)
    return min(max(pieces, 1), warp)


def _is_vector(plane: Plane, span: Span, offset: Size, length: int) -> bool:
    """Whether each thread's elements are an aligned run of memory, under one mask."""
    axis = span.axis
    if span.group > 1:
        rest = offset - axis - span.origin
    elif plane.is_even(axis.extent, length):
        thread, place = Axis(-1, axis.extent), Axis(-2, length)
        rest = sizes.substitute(offset, {axis: thread * length + place}) - place
        axis = place
    else:
        return False
    return axis not in axes_of(rest) and plane.is_even(rest, length)


def _spread(size: Size, axis: Axis, steps: int) -> int:
    """By the hints, about how far `size` moves within that many `steps` along `axis`."""

    def of(atom: Atom) -> int:
        if axis not in axes_of(atom):
            return 0
        if not isinstance(atom, Binary):
            return sizes.hint(atom.extent) if isinstance(atom, Lookup) else steps
        left, right = _spread(atom.left, axis, steps), max(sizes.hint(atom.right), 1)
        if isinstance(atom, Div):
            return left // right
        if isinstance(atom, Mod):
            return min(left, right)
        return max(left, _spread(atom.right, axis, steps))

    atoms = sizes.atoms_of(size)
    return sum(of(atom) * abs(sizes.hint(sizes.coefficient(size, atom))) for atom in atoms)
