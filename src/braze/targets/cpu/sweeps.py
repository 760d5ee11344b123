"""Lays a factor's formula along the lanes, so that its packed weights are read as they lie.

If a byte holds two weights, a vector of bytes gives two vectors of weights: the even terms and the
odd ones. Each is the formula at its own positions, where the divisions and the choices between
nibbles are decided while compiling. No packing is recognised: the cheapest order wins.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Apply, Expr, Load, Test, axes_of, lookups_in
from braze.ir.kernel import Kernel, step_along
from braze.ir.ops import CHEAP
from braze.ir.walk import Rewriter, guarded, sizes_in, walk
from braze.sizes import Axis, Div, Mod, Size
from braze.targets.cpu.tables import tabulated

PACKINGS = (1, 2, 4, 8, 16)  # weights in one element
LONGEST_STEP = 256  # terms
STEP_VECTORS = 4  # at least, which hides the loop's own instructions
SHUFFLE_COST = 3  # of a load whose lanes are near each other, in instructions


@dataclass(frozen=True)
class Sweep:
    """Each `step` covers `length` positions of `axis`. Those of neighbouring lanes are `apart`."""

    axis: Axis
    step: Axis
    lane: Axis
    length: int
    apart: int = 1

    @property
    def starts(self) -> list[int]:
        """Within a step, the position of the first lane of each vector."""
        run = self.apart * sizes.hint(self.lane.extent)
        return [first + k for first in range(0, self.length, run) for k in range(self.apart)]

    @property
    def is_ragged(self) -> bool:
        return sizes.known_factor(self.axis.extent) % self.length != 0

    def vectors(self, factor: Expr, *, is_last: bool = False) -> list[Expr]:
        """`factor` in one step. The last one reads nothing beyond the axis, and is zero there."""
        extent, found = self.axis.extent, []
        step = extent // self.length if is_last and isinstance(extent, int) else self.step
        for start in self.starts:
            position = step * self.length + start + self.lane * self.apart
            inside = ex.at_least(extent - 1, position) if is_last else ex.TRUE
            vector = guarded(Rewriter({self.axis: position})(factor), inside)
            found.append(ex.where(inside, tabulated(vector, self.lane), 0))
        return found

    def cost(self, factor: Expr) -> float:
        """Roughly, the instructions for one vector."""
        return sum(map(self._cost, walk(self.vectors(factor)))) / len(self.starts)

    def _cost(self, node: Expr) -> int:
        if not isinstance(node, Load):
            return max(node.op.cost, CHEAP) if isinstance(node, Apply) else isinstance(node, Test)
        (offset,), lanes = node.coords, sizes.hint(self.lane.extent)
        if step_along(offset, self.lane) in (0, 1):
            return CHEAP + (node.mask is not None)
        spread = offset - sizes.substitute(offset, {self.lane: 0})
        is_fixed = sizes.leaves(spread) == {self.lane} and not lookups_in(offset)
        is_near = is_fixed and max(map(abs, sizes.bounds(spread))) < 2 * lanes
        return SHUFFLE_COST if is_near and node.mask is None else SHUFFLE_COST * lanes


def new_sweep(kernel: Kernel, axis: Axis, lanes: int, length: int, apart: int = 1) -> Sweep:
    number = max(each.number for each in kernel.every_axis) + 1
    step = Axis(number, sizes.ceildiv(axis.extent, length))
    return Sweep(axis, step, Axis(number + 1, lanes), length, apart)


def along_terms(kernel: Kernel, factor: Expr, lanes: int) -> Sweep:
    """The cheapest. Its steps are whole groups of terms that share a scale, if those are short."""
    k, found = kernel.roles.k, []
    chunk = 0 if kernel.split is None else sizes.known_factor(kernel.split.chunk)
    groups = sorted({d for node in walk([factor]) for x in sizes_in(node) for d in _divisors(x, k)})
    for apart in (n for n in PACKINGS if n == 1 or any(group % n == 0 for group in groups)):
        length = apart * lanes
        if chunk % length == 0:
            for unit in (*groups, STEP_VECTORS * lanes):
                if (longer := math.lcm(length, unit)) <= LONGEST_STEP and chunk % longer == 0:
                    length = longer
            found.append(new_sweep(kernel, k, lanes, length, apart))
    return min(found, key=lambda sweep: sweep.cost(factor))


def _divisors(size: Size, axis: Axis) -> Iterator[int]:
    for atom in sizes.atoms_of(size):
        if isinstance(atom, Div | Mod) and isinstance(atom.right, int) and axis in axes_of(atom):
            yield atom.right
            yield from _divisors(atom.left, axis)
