"""A product takes quantised weights a word at a time.

Their formula is unrolled over the terms of one word. That decides each term's place in the word,
its shift and its scale while compiling. `bit_fields.py` then makes floats of the terms.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from braze import sizes
from braze.hardware import Gpu
from braze.ir import expr as ex
from braze.ir.expr import Dot, Expr, Load, Reduce, Unpacked, Value, is_op
from braze.ir.kernel import Kernel, step_along
from braze.ir.ops import SUM
from braze.ir.packed import word_of
from braze.ir.program import ALIGNMENT
from braze.ir.tile import Alias, Span
from braze.ir.types import I32
from braze.ir.walk import Rewriter, walk
from braze.sizes import Axis
from braze.targets.gpu.bit_fields import BitFields
from braze.targets.gpu.schedule import GpuSchedule

# Of a word. With 32 in a vector's, the loads of the vector itself take twice as long as the rest.
VECTOR_TERMS, TILE_TERMS = 16, 32
_LOADED = {4: torch.int32, 8: torch.int64}


def by_words(schedule: GpuSchedule, gpu: Gpu) -> GpuSchedule | None:
    """None, unless the weights are integers that lie along K in whole words.

    A vector's sums then run over the words, and each thread needs one. A tile's factor is put
    together from them, but for whole bytes, which Triton widens better by itself.
    """
    kernel, (*rows, k) = schedule.kernel, schedule.spans
    if schedule.multiplies:
        unroller = _Unroller(kernel, min(k.tile // 2, TILE_TERMS))
        is_plain = not (schedule.descriptors or schedule.shifted or k.overshoots)
        visit = unroller.dot if is_plain else None
    else:
        unroller = _Unroller(kernel, min(k.tile // (gpu.warp * schedule.warps), VECTOR_TERMS))
        visit = unroller.total if kernel.split is None else None
    if visit is None or unroller.terms == 1:
        return None
    rewrite = Rewriter(visit=visit)
    stores = tuple(store.rewritten(rewrite) for store in kernel.stores)
    if not schedule.multiplies:
        k = Span(unroller.word, k.tile // unroller.terms, unroller.word.extent)
    kernel, aliases = replace(kernel, folded=(k.axis,), stores=stores), tuple(unroller.aliases)
    unrolled = replace(schedule, kernel=kernel, spans=(*rows, k), aliases=aliases)
    return replace(unrolled, unaligned=schedule) if aliases else None


class _Unroller:
    def __init__(self, kernel: Kernel, most: int) -> None:
        (self._k,) = kernel.folded
        found = filter(None, (word_of(load, self._k, most) for load in kernel.loads))
        self.terms, _ = min(found, default=(1, 0))
        number = max(axis.number for axis in kernel.every_axis) + 1
        self.word = Axis(number, sizes.floordiv(self._k.extent, self.terms))
        self.aliases: dict[Alias, None] = {}
        self._fields = BitFields()

    def total(self, node: Expr) -> Expr:
        if not isinstance(node, Reduce) or node.over != (self._k,):
            return node
        total, *terms = self._parts(node.arg)
        for term in terms:
            is_fused = node.monoid is SUM and term.type.is_float and is_op(term, "mul")
            name, args = ("fma", term.operands) if is_fused else (node.monoid.op.name, (term,))
            total = ex.apply(name, *args, total)
        return Reduce(node.monoid, (self.word,), total)

    def dot(self, node: Expr) -> Expr:
        if not isinstance(node, Dot):
            return node
        left, right = (
            Unpacked(self._k, self.word, self._parts(x)) if self._is_packed(x) else x
            for x in node.factors
        )
        return Dot(node.over, left, right, node.dtype, node.is_fast)

    def _is_packed(self, factor: Expr) -> bool:
        terms, width = word_of(factor, self._k, self.terms) or (0, 0)
        return factor.type.is_float and terms > width

    def _parts(self, root: Expr) -> tuple[Expr, ...]:
        """`root` at each place in a word. What does not vary along K stays as it is."""
        fixed = {x: x for x in walk([root]) if self._k not in x.axes}
        places = (self.word * self.terms + place for place in range(self.terms))
        return tuple(Rewriter({self._k: at}, self._visit, fixed)(root) for at in places)

    def _visit(self, node: Expr) -> Expr:
        """A load that goes along the words becomes part of a wider one."""
        if not isinstance(node, Load):
            return self._fields.simplified(node)
        (offset,), dtype = node.coords, node.value.dtype
        step = step_along(offset, self.word)
        if node.mask is not None or not isinstance(step, int) or not self._fields.takes(dtype):
            return node
        run = min(step * dtype.itemsize, ALIGNMENT)
        if (width := min(run, max(_LOADED))) not in _LOADED or step.bit_count() > 1:
            return node
        count = width // dtype.itemsize
        if not isinstance(place := sizes.mod(offset, run // dtype.itemsize), int):
            return node
        words = Value(f"{node.value}_by{run}", (), _LOADED[width], node.value.device)
        self.aliases[Alias(words, node.value, run)] = None
        bits = ex.load(words, (sizes.floordiv(offset, count),))
        is_upper, low = divmod(place % count * dtype.itemsize * 8, 32)
        half = ex.cast(ex.apply("shr", bits, 32) if is_upper else bits, I32)
        return self._fields.element(half, low, dtype)
