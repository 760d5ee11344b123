"""Interleaved pairs, as in a rotary embedding or a complex product, are read as whole vectors.

A load that repeats or swaps the members of each pair would go by elements. It takes the pairs as
they lie instead, and each thread then picks among its own registers.
"""

from __future__ import annotations

from braze import sizes
from braze.ir.expr import Load, axes_of, lookups_in
from braze.ir.kernel import Kernel, step_along
from braze.ir.tile import Span
from braze.ir.walk import Rewriter
from braze.sizes import Axis, Size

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


def whole_pairs(load: Load, span: Span, kernel: Kernel) -> tuple[Load, int, int] | None:
    """The contiguous load of the pairs along `span`, and which members `load` takes of each.

    The kernel must read both members somewhere, since otherwise the last may not exist.
    """
    axis, (offset,) = span.axis, load.coords
    is_even = span.group == 1 and span.steps_evenly(2)
    if kernel.dots or not is_even or step_along(offset, axis) in (0, 1):
        return None
    if any(axis in leaf.value.axes for leaf in lookups_in(offset)):
        return None
    pair = Axis(-1, sizes.floordiv(axis.extent, 2))
    even, odd = (Rewriter({axis: 2 * pair + k}) for k in (0, 1))
    start = even.size(offset) - 2 * pair
    if pair in axes_of(start) or even.optional(load.mask) is not odd.optional(load.mask):
        return None

    def at(offset: Size) -> Load:
        return Load(load.value, (offset,), load.mask)

    if (gap := odd.size(offset) - even.size(offset)) == -1:
        return at(start - 1 + axis), 1, 0
    for member in (0, 1) if gap == 0 else ():
        whole, other = at(start - member + axis), at(offset + 1 - 2 * member)
        if whole in kernel.loads or other in kernel.loads:
            return whole, member, member
    return None
