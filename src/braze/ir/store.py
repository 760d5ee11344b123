"""The Store: an expression, and where its elements go."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from braze.ir.expr import Expr, Value, lookups_in
from braze.ir.ops import Monoid
from braze.ir.walk import Rewriter
from braze.sizes import Axis, Size


def coordinates(shape: Sequence[Size], first: int = 0) -> tuple[Size, ...]:
    """One axis per dimension, numbered by position. A dimension of size 1 needs none."""
    return tuple(0 if n == 1 else Axis(first + dim, n) for dim, n in enumerate(shape))


def only_axes(coords: Sequence[Size]) -> tuple[Axis, ...]:
    return tuple(coord for coord in coords if isinstance(coord, Axis))


@dataclass(frozen=True)
class Store:
    """For every point of `axes` where `mask` holds, put `body` into `out` at `coords`.

    With `over`, `out` starts as that value and takes its storage. With `combine`, `body` is
    combined with what is there. Each coordinate is one-to-one in its axes, or has only lookups.
    """

    out: Value
    axes: tuple[Axis, ...]
    coords: tuple[Size, ...]
    body: Expr
    mask: Expr | None = None
    combine: Monoid | None = None
    over: Value | None = None

    @property
    def roots(self) -> list[Expr]:
        found = [leaf.value for coord in self.coords for leaf in lookups_in(coord)]
        return [*found, *([] if self.mask is None else [self.mask]), self.body]

    @property
    def scatters(self) -> bool:
        """Whether two points may store to one place."""
        return self.combine is not None or any(map(lookups_in, self.coords))

    @property
    def is_dense(self) -> bool:
        """Whether it gives each of its points an element of a new value."""
        return self.mask is None and self.over is None and not self.scatters

    def rewritten(self, rewrite: Rewriter) -> Store:
        return replace(
            self,
            axes=rewrite.axes(self.axes),
            coords=tuple(map(rewrite.size, self.coords)),
            body=rewrite(self.body),
            mask=rewrite.optional(self.mask),
        )
