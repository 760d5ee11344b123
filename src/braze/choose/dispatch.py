"""The sizes that a product is tuned for, and the step that picks among the winners in each call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from braze import sizes
from braze.choose.problems import Point
from braze.errors import OptionError
from braze.ir.graph import Call, Window
from braze.ir.kernel import Launch
from braze.ir.plan import Dispatch
from braze.ir.product import Product
from braze.sizes import Size, Symbol

MOST_POINTS = 64
REACH = 2  # a choice for a size that was only seen serves from that over this to that times this

Steps = Sequence[Launch | Call]


@dataclass(frozen=True)
class Grid:
    """A product's own symbols: those with hints, and those that were only seen."""

    hinted: Mapping[Symbol, tuple[int, ...]]
    seen: tuple[Symbol, ...]

    @staticmethod
    def of(product: Product, hints: Mapping[Size, tuple[int, ...]]) -> Grid:
        leaves = {x for axis in product.kernel.axes for x in sizes.leaves(axis.extent)}
        if not product.is_given:
            return Grid({}, ())  # the library allocates its result, which no case may
        symbols = sorted((x for x in leaves if isinstance(x, Symbol)), key=lambda x: x.rank)
        hinted = {symbol: _possible(symbol, hints[symbol]) for symbol in symbols if symbol in hints}
        if (count := math.prod(map(len, hinted.values()))) > MOST_POINTS:
            raise OptionError(
                f"{product.origins[-1]} would be tuned for {count} combinations of size hints "
                f"({' x '.join(str(len(own)) for own in hinted.values())}), and the most is "
                f"{MOST_POINTS}. Give braze.size_hints fewer sizes."
            )
        return Grid(hinted, tuple(symbol for symbol in symbols if symbol not in hints))

    @property
    def points(self) -> list[Point]:
        combinations = itertools.product(*self.hinted.values())
        return [dict(zip(self.hinted, each, strict=True)) for each in combinations]

    @property
    def nearest(self) -> Size:
        """The position of the point that is nearest by ratio. Beyond reach, a larger number."""
        position: Size = 0
        for symbol, hints in self.hinted.items():
            borders = (math.isqrt(low * high) for low, high in itertools.pairwise(hints))
            position = position * len(hints) + sum(sizes.is_less(b, symbol) for b in borders)
        for symbol in self.seen:
            is_far = sizes.is_less(symbol * REACH, symbol.hint) + sizes.is_less(
                symbol.hint * REACH, symbol
            )
            position += is_far * len(self.points)
        return position


def _possible(symbol: Symbol, hints: Sequence[int]) -> tuple[int, ...]:
    """A hint that this graph never sees, such as 1, stands for the nearest size that it may."""
    return tuple(sorted({int(min(max(n, symbol.low), symbol.high)) for n in hints}))


def dispatch(
    product: Product, cases: Sequence[Steps], table: Sequence[int], choice: Size
) -> Dispatch:
    return Dispatch(
        None,
        tuple(Window(value, (), ()) for value in dict.fromkeys(product.reads)),
        (),
        product.origins,
        given=tuple(Window(value, (), ()) for value in product.writes),
        cases=tuple(map(tuple, cases)),
        choice=choice,
        table=tuple(table),
    )
