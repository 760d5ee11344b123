"""Finds the quantised weights whose neighbours along K are neighbours in memory."""

from __future__ import annotations

import torch

from braze import sizes
from braze.ir.expr import Expr, Load
from braze.ir.kernel import step_along
from braze.ir.walk import walk
from braze.sizes import Axis

WORD_BYTES = (16, 8, 4)
CODES = (torch.int8, torch.uint8, torch.int16, torch.int32)


def word_of(factor: Expr, k: Axis, most: int) -> tuple[int, int] | None:
    """The terms and the bytes of the widest aligned word that has at most so many terms."""
    loads = (x for x in walk([factor]) if isinstance(x, Load) and x.value.dtype in CODES)
    matrices = (x for x in loads if k in x.axes and len(x.axes) > 1)
    return min(filter(None, (_word(x, k, most) for x in matrices)), default=None)


def _word(load: Load, k: Axis, most: int) -> tuple[int, int] | None:
    for terms in (most >> shift for shift in range(most.bit_length() - 1)):
        start = sizes.substitute(load.coords[0], {k: k * terms})
        step = step_along(start, k)
        if (
            not isinstance(step, int)
            or (width := step * load.value.dtype.itemsize) not in WORD_BYTES
        ):
            continue
        if sizes.known_factor(start) % step == 0 == sizes.known_factor(k.extent) % terms:
            return terms, width
    return None
