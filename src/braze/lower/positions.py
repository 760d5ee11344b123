"""Positions that may count from the end of a dimension, whose sign may not be known."""

from __future__ import annotations

from braze import sizes
from braze.ir.graph import Number
from braze.ir.host import Refuse
from braze.lower.builder import Builder
from braze.lower.calls import add_check
from braze.sizes import Size

_OUTSIDE = Refuse(IndexError, "select(): index {0} out of range for a dimension of size {1}")


def wrapped(position: Size, extent: Size) -> Size:
    """A position that may count from the end, as one that counts from the start."""
    return position + extent * sizes.is_less(position, 0)


def checked_position(b: Builder, position: Size, extent: Size) -> Size:
    """`position` within `range(extent)`, after a check if it may lie outside."""
    if not (sizes.proves_le(-extent, position) and sizes.proves_le(position + 1, extent)):
        pairs = ((-extent, position), (position + 1, extent))
        add_check(b, _OUTSIDE, (Number(position), Number(extent)), pairs)
    known = sizes.proves_le(0, position) or sizes.proves_le(position, -1)
    return wrapped(position, extent) if known else sizes.mod(position, extent)
