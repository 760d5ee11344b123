"""The geometry of a C kernel: which vectors a statement covers, and their names and indices.

Every value is a vector; one that does not vary along the lanes holds the same in each.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from braze import sizes
from braze.ir.expr import Const, Expr, Lookup, lookups_in
from braze.ir.kernel import step_along
from braze.ir.ops import Op
from braze.ir.types import BOOL, F32, Type
from braze.sizes import Axis, Div, Leaf, Max, Min, Mod, Size
from braze.targets.cpu.schedule import CpuSchedule
from braze.targets.cpu.scratch import Scratch
from braze.tile.text import Text, spell_size

FEWEST_LANES = 4

_FUNCTIONS = {
    Div: "floor_div({0}, {1})",
    Mod: "floor_mod({0}, {1})",
    Min: "least({0}, {1})",
    Max: "greatest({0}, {1})",
}
_TRUNCATING = {Div: "({0} / {1})", Mod: "({0} % {1})"}


@dataclass(frozen=True)
class Lanes:
    """Which vectors of the lane axis the statements being printed cover."""

    copies: int = 1
    partial: bool = False  # only the lanes of the mask `live` exist


class Vectors:
    """`k` numbers the copies of an unrolled statement."""

    def __init__(self, schedule: CpuSchedule, text: Text, scratch: Scratch) -> None:
        self.schedule = schedule
        self.lane = next((span.axis for span in schedule.spans if span.tile > 1), None)
        self._text = text
        self.scratch = scratch
        self._lanes = max(FEWEST_LANES, *(span.tile for span in schedule.spans), 0)

    def copies(self, axes: Container[Axis], lanes: Lanes) -> range:
        return range(lanes.copies if self.lane in axes else 1)

    def use(self, node: Expr, k: int) -> str:
        if isinstance(node, Const):
            return f"splat_{node.type.value}({_literal(node)})"
        return self._text.name(node) + (suffix(k) if self.lane in node.axes else "")

    def define(self, node: Expr, k: int, text: str) -> None:
        self._text.line(f"const {node.type.value}v {self.use(node, k)} = {text};")

    def size(
        self, size: Size, k: int = 0, lane: str = "0", instead: Mapping[Leaf, str] = {}
    ) -> str:
        """`size` at one lane of the k-th vector."""

        def leaf(leaf: Leaf) -> str:
            if leaf in instead:
                return instead[leaf]
            if isinstance(leaf, Lookup):
                own_lane = lane if self.lane in leaf.value.axes else 0
                return f"(i64){self.use(leaf.value, k)}[{own_lane}]"
            steps = [f"{k} * LANES"] * bool(k) + [lane] * (lane != "0")
            if leaf is not self.lane or not steps:
                return str(leaf)
            return f"({leaf} + {' + '.join(steps)})"

        return spell_size(size, leaf, _FUNCTIONS, _TRUNCATING)

    def step(self, size: Size) -> Size | None:
        return 0 if self.lane is None else step_along(size, self.lane)

    def pattern(self, size: Size) -> list[int] | None:
        """How far `size` is in each lane from that in the first, if every vector has the same.

        That holds for a division by 2 or by 64, since vectors start at multiples of their length.
        """
        span = next((span for span in self.schedule.spans if span.axis is self.lane), None)
        if span is None or any(span.axis in leaf.value.axes for leaf in lookups_in(size)):
            return None
        if not span.is_whole and sizes.known_factor(span.share or span.block) % span.tile:
            return None
        start = Axis(-1, span.axis.extent) * span.tile
        first, steps = sizes.substitute(size, {span.axis: start}), []
        for lane in range(span.tile):
            if not isinstance(
                step := sizes.substitute(size, {span.axis: start + lane}) - first, int
            ):
                return None
            steps.append(step)
        return steps

    def mask(self, mask: Expr | None, axes: Container[Axis], k: int, lanes: Lanes) -> str | None:
        parts = [] if mask is None else [self.use(mask, k)]
        return " & ".join(parts + ["live"] * (lanes.partial and self.lane in axes)) or None

    def declare(self, spelling: str, type: Type, name: str, *shape: Size) -> None:
        """An array of vectors, whose lanes are as wide as those of `type`."""
        self.scratch.declare(spelling, self._lanes * max(type.bits, 32) // 8, name, *shape)

    def declare_floats(self, name: str, *shape: Size) -> None:
        self.declare("f32v", F32, name, *shape)

    def declare_row(self, node: Expr) -> None:
        """Room for `node` along the whole lane axis."""
        assert self.lane is not None
        count = int(sizes.bounds(self.lane.extent)[1]) // self._lanes + 1
        self.declare(f"{node.type.value}v", node.type, f"{self._text.name(node)}_row", count)

    def in_row(self, node: Expr, k: int) -> str:
        return f"{self._text.name(node)}_row[(u64){self.lane} / LANES + {k}]"


def suffix(k: int) -> str:
    return "abcdefgh"[k] if k else ""


def applied(op: Op, type: Type, args: Sequence[str]) -> str:
    return op.c.format(*args, name=op.name, t=type.value, args=", ".join(args))


def _literal(node: Const) -> str:
    number = node.number
    if not node.type.is_float:
        return (
            str(number) if node.type is BOOL or number >= -(1 << 31) + 1 else f"{number + 1}LL - 1"
        )
    if math.isfinite(number):
        return repr(number) + ("f" if node.type is F32 else "")
    return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
