"""Spells the nodes of an expression as C, a vector at a time."""

from __future__ import annotations

from collections.abc import Sequence

from braze.ir.expr import Apply, Const, Expr, Index, Load, Scalar, Test, axes_of
from braze.ir.types import LOADABLE, Type
from braze.ir.walk import walk
from braze.sizes import Size
from braze.targets.cpu.vectors import Lanes, Vectors, applied


class Nodes:
    def __init__(self, vectors: Vectors) -> None:
        self._v = vectors

    def define(self, roots: Sequence[Expr]) -> list[str]:
        """Computes one whole vector of each, from nothing that is in scope. Gives their names."""
        for node in walk(roots):
            if not isinstance(node, Const):
                self._v.define(node, 0, self.spelled(node, 0, Lanes()))
        return [self._v.use(root, 0) for root in roots]

    def spelled(self, node: Expr, k: int, lanes: Lanes) -> str:
        """The k-th vector of `node`, whose operands are in scope."""
        if isinstance(node, Apply):
            return applied(node.op, node.args[-1].type, [self._v.use(arg, k) for arg in node.args])
        if isinstance(node, Load):
            return self._load(node, k, lanes)
        if isinstance(node, Index):
            return self._index(node.size, node.type, k)
        if isinstance(node, Test):
            return self._test(node, k)
        assert isinstance(node, Scalar)
        return f"splat_i64({node.symbol})"

    def _index(self, size: Size, type: Type, k: int) -> str:
        t, step = type.value, self._v.step(size)
        if step is None:
            return f"BY_LANE({t}, {self._v.size(size, k, 'lane')})"
        first = f"splat_{t}({self._v.size(size, k)})"
        return first if step == 0 else f"{first} + iota_{t}() * ({t}_t)({self._v.size(step)})"

    def _test(self, node: Test, k: int) -> str:
        sign, step = "==" if node.exact else ">=", self._v.step(node.size)
        if step == 0:
            return f"splat_bool({self._v.size(node.size, k)} {sign} 0)"
        if isinstance(step, int) and abs(step) < 1 << 20:
            return f"saturate({self._v.size(node.size, k)}) + iota_i32() * {step} {sign} 0"
        if (steps := self._v.pattern(node.size)) and max(map(abs, steps)) < 1 << 20:
            listed = ", ".join(map(str, steps))
            return f"saturate({self._v.size(node.size, k)}) + (i32v){{{listed}}} {sign} 0"
        return f"BY_LANE(bool, -({self._v.size(node.size, k, 'lane')} {sign} 0))"

    def _load(self, node: Load, k: int, lanes: Lanes) -> str:
        (offset,), form = node.coords, LOADABLE[node.value.dtype].name
        mask = self._v.mask(node.mask, node.axes, k, lanes)
        if self._v.step(offset) == 1:
            address = f"{node.value} + ({self._v.size(offset, k)})"
            return (
                f"load_{form}({address})" if mask is None else f"load_{form}_if({address}, {mask})"
            )
        steps = self._v.pattern(offset) if self._v.lane in axes_of(offset) else [0]
        if steps and any(steps) and mask is None and (found := self._shuffled(node, steps, k)):
            return f"widen_{form}({found})"
        if steps is None or any(steps):
            fill, wanted, lane = "GATHER", f"({mask})[lane]", "lane"
        else:
            fill, wanted, lane = "SPLAT", f"any({mask})", "0"
        element = f"{node.value}[{self._v.size(offset, k, lane)}]"
        if mask is not None:
            element = f"{wanted} ? {element} : 0"
        return f"widen_{form}({fill}({form}, {element}))"

    def _shuffled(self, node: Load, steps: Sequence[int], k: int) -> str | None:
        """From the run of memory that its lanes lie in, as for pairs or a flip. Nothing beyond
        their first and their last is read."""
        form, lanes, low = LOADABLE[node.value.dtype].name, len(steps), min(steps)
        start, count = (
            f"{node.value} + ({self._v.size(node.coords[0], k)}) + {low}",
            max(steps) - low + 1,
        )
        if 1 < count <= lanes // 2:
            a = b = f"read_{form}_first({start}, {count})"
        elif lanes <= count <= 2 * lanes:
            a, b = (f"read_{form}({start} + {skip})" for skip in (0, count - lanes))
        else:
            return None
        picks = (at if at < lanes else at + 2 * lanes - count for at in (n - low for n in steps))
        return f"SHUFFLE(i{max(node.type.bits, 32)}, {a}, {b}, {', '.join(map(str, picks))})"
