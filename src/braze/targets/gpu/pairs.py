"""Interleaved pairs, as in a rotary embedding or a complex product, are read as whole vectors.

A load that repeats, swaps or skips members of pairs would go by elements. It takes a contiguous run
instead, and each thread then picks among its own registers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from braze import sizes
from braze.ir.expr import Load, axes_of, lookups_in
from braze.ir.kernel import Kernel, step_along
from braze.ir.tile import Span
from braze.ir.walk import Rewriter
from braze.sizes import Axis, Size
from braze.targets.gpu.folds import PER_THREAD
from braze.targets.gpu.tiles import Tiles

PICK_MEMBERS = """
@triton.jit
def pick_members(x, first: tl.constexpr, second: tl.constexpr):
    members = tl.split(tl.reshape(x, [x.numel // 2, 2]))
    return tl.reshape(tl.join(members[first], members[second]), x.shape)
"""


def along_pairs(kernel: Kernel) -> Kernel:
    """With an innermost axis of two joined to the next, which together are contiguous."""
    is_paired = len(kernel.rows) > 2 and kernel.rows[-1].extent == 2
    return kernel.flattened(kernel.rows[-2:]) if is_paired else kernel


class Run(NamedTuple):
    """Contiguous elements from `start`, `scale` of them for each position along an axis."""

    start: Size
    scale: float
    members: tuple[int, ...] = ()  # that are taken of each pair in the run


def run_behind(load: Load, span: Span, kernel: Kernel) -> Run | None:
    """The run that `load` can be picked from, along the innermost tiled `span`."""
    axis, (offset,) = span.axis, load.coords
    step = step_along(offset, axis)
    is_looked_up = any(axis in leaf.value.axes for leaf in lookups_in(offset))
    if kernel.dots or span.group > 1 or step in (0, 1) or is_looked_up:
        return None
    is_evenly_masked = load.mask is None or load.mask.axes <= axes_of(offset) - {axis}
    member = _member(load, kernel)
    if step == 2 and is_evenly_masked and member is not None:
        return Run(offset - 2 * axis - member, 2, (member,))
    if not span.steps_evenly(2):
        return None
    if axis not in axes_of(start := offset - sizes.floordiv(axis, 2)) and is_evenly_masked:
        return Run(start, 0.5)
    pair = Axis(-1, sizes.floordiv(axis.extent, 2))
    even, odd = (Rewriter({axis: 2 * pair + k}) for k in (0, 1))
    start, gap = even.size(offset) - 2 * pair, odd.size(offset) - even.size(offset)
    if pair in axes_of(start) or even.optional(load.mask) is not odd.optional(load.mask):
        return None
    if gap == -1:
        return Run(start - 1, 1, (1, 0))
    return Run(start - member, 1, (member, member)) if gap == 0 and member is not None else None


def _member(load: Load, kernel: Kernel) -> int | None:
    """Which of its pair `load` reads. The kernel must read the other too, or that may not exist."""
    others = (Load(load.value, (load.coords[0] + gap,), load.mask) for gap in (1, -1))
    return next((member for member, other in enumerate(others) if other in kernel.loads), None)


def picked(load: Load, tiles: Tiles, plain: Callable[[Load], str]) -> str | None:
    """The tile of `load`, if it has a run. `plain` spells a load that is contiguous."""
    if not tiles.tiled or not (run := run_behind(load, tiles.tiled[-1], tiles.schedule.kernel)):
        return None
    span, axis = tiles.tiled[-1], tiles.tiled[-1].axis
    if run.scale == 1:
        whole = plain(Load(load.value, (run.start + axis,), load.mask))
        return f"pick_members({whole}, {run.members[0]}, {run.members[1]})"
    scaled = "<< 1" if run.scale == 2 else ">> 1"
    steps = f"(({axis}_at {scaled}) + tl.arange(0, {int(span.tile * run.scale)}){tiles.widening})"
    if run.scale < 1:  # so that a thread gets just what it needs, and no other layout arises
        share = min(tiles.schedule.vector, PER_THREAD, span.tile) // 2
        steps = f"tl.max_contiguous({steps}, {max(share, 1)})"
    steps += f"[{'None, ' * (len(tiles.tiled) - 1)}:]"
    live = f"({steps} < ({axis}_end {scaled}))" if span.is_ragged else None
    mask = tiles.mask(load.axes - {axis}, load.mask, live)
    masking = "" if mask is None else f", {mask}, other=0"
    whole = f"tl.load({load.value} + ({tiles.size(run.start)} + {steps}){masking})"
    if run.scale == 2:
        return f"tl.split(tl.reshape({whole}, {[*tiles.shape(load.axes), 2]}))[{run.members[0]}]"
    return f"tl.interleave({whole}, {whole})"
