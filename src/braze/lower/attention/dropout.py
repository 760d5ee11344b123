"""Which of attention's weights are dropped. Either pass finds that from a weight's place alone.

Each query gets 32 random bits, as any random op's element does. A weight hashes those with the
number of its key, in 32-bit arithmetic, since there are many times more weights than elements.
"""

from __future__ import annotations

from dataclasses import dataclass

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply
from braze.ir.types import I32
from braze.lower.builder import Coords, Shape
from braze.sizes import Size


@dataclass(frozen=True)
class Dropout:
    key: Expr
    chance: float
    rows: Shape  # the batch, the heads and the queries

    @property
    def gain(self) -> float:
        return 1 / (1 - self.chance)

    def word(self, row: Coords) -> Expr:
        return apply("splitmix", self.key, ex.index(sizes.flatten(row, self.rows)))

    def kept(self, x: Expr, word: Expr, column: Size) -> Expr:
        """`x` or 0. The word enters twice, so rows whose counters overlap still differ."""
        z = word + ex.index(column, I32) * 0x9E3779B9
        z = (z ^ _shifted(z, 16)) * 0x21F0AAAD
        z = (z ^ _shifted(z, 15) ^ word) * 0x735A2D97
        return ex.where(z >= int(self.chance * 2**32) - 2**31, x, 0)


def _shifted(z: Expr, bits: int) -> Expr:
    return apply("shr", z, bits) & ((1 << (32 - bits)) - 1)
