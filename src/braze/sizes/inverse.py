"""From an offset back to the point that has it."""

from __future__ import annotations

from collections.abc import Sequence

from braze.sizes.algebra import floordiv, mod, stride_along
from braze.sizes.poly import Axis, Leaf, Size, atoms_of, coefficient, dot
from braze.sizes.proofs import hint, proves_le, proves_within


def is_affine(offset: Size) -> bool:
    moving = [atom for atom in atoms_of(offset) if atom.varies]
    return all(isinstance(a, Axis) and stride_along(offset, a) is not None for a in moving)


def solved(axes: Sequence[Axis], own: Size, wanted: Size) -> dict[Leaf, Size] | None:
    """The point of `axes` at which the offset `own` equals `wanted`, if there always is one."""
    strides = {axis: coefficient(own, axis) for axis in axes}
    if not is_affine(own) or own != dot(axes, strides.values()):
        return None
    mapping: dict[Leaf, Size] = {}
    for axis in sorted(axes, key=lambda axis: -hint(strides[axis])):
        if not proves_le(1, strides[axis]):
            return None
        mapping[axis] = floordiv(wanted, strides[axis])
        wanted = mod(wanted, strides[axis])
        if not proves_within(mapping[axis], axis.extent):
            return None
    return mapping if wanted == 0 else None
