"""Positions that may count from the end of a dimension, whose sign may not be known."""

from __future__ import annotations

from braze import sizes
from braze.ir.graph import Number
from braze.lower.builder import Builder
from braze.lower.calls import add_check
from braze.sizes import Size


def wrapped(position: Size, extent: Size) -> Size:
    """A position that may count from the end, as one that counts from the start."""
    return position + extent * sizes.is_less(position, 0)


def checked_position(b: Builder, position: Size, extent: Size) -> Size:
    """`position` within `range(extent)`, after a check if it may lie outside."""
    if not (sizes.proves_le(-extent, position) and sizes.proves_le(position + 1, extent)):
        pairs = ((-extent, position), (position + 1, extent))
        add_check(b, _verify_position, (Number(position), Number(extent)), pairs)
    known = sizes.proves_le(0, position) or sizes.proves_le(position, -1)
    return wrapped(position, extent) if known else sizes.mod(position, extent)


def _verify_position(position: int, extent: int) -> tuple[()]:
    if not -extent <= position < extent:
        raise IndexError(
            f"select(): index {position} out of range for a dimension of size {extent}"
        )
    return ()
