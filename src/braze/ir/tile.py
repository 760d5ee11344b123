"""Schedules, and the Tile code that a kernel and its schedule become.

Tile code is what both printers spell. A kernel runs as a grid of programs; a program covers one
block of each axis, a tile at a time.
"""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Generic, TypeAlias, TypeVar

from braze import sizes
from braze.ir.expr import Dot, Expr, Fold, Reduce, Scan, Value
from braze.ir.kernel import Kernel, Visit
from braze.ir.ops import MAX, SUM, Fault
from braze.ir.program import ALIGNMENT
from braze.ir.store import Store
from braze.sizes import Axis, Size, Symbol

PROGRAM = Symbol("program", 0, math.inf, 0)


@dataclass(frozen=True)
class Span:
    """A program covers `block` positions of `axis`, in steps of `tile`, a power of two.

    With a `group`, tiles keep to groups of that many elements of an array in which the axis
    starts at the element `origin`. Every block then starts `skew` positions early.

    With a `share`, a program covers only so many positions, and a CPU's thread joins its adjacent
    programs into blocks. That suits any number of threads.

    If it `overshoots`, a whole tile may lie beyond the axis. If it `is_held`, each call checks
    that one block covers the axis. If its blocks come from data, there are so many `parts`.
    """

    axis: Axis
    tile: int
    block: Size
    group: int = 1
    origin: Size = 0
    share: int = 0
    overshoots: bool = False
    is_held: bool = False
    parts: Size | None = None

    @property
    def skew(self) -> Size:
        return sizes.mod(self.origin, self.group)

    @property
    def reach(self) -> Size:
        """How many positions the blocks must cover."""
        return self.axis.extent + int(sizes.bounds(self.skew)[1])

    @property
    def is_whole(self) -> bool:
        """Whether one block covers the axis."""
        return self.is_held or sizes.proves_le(self.reach, self.share or self.block)

    @property
    def count(self) -> Size:
        if self.parts is not None:
            return self.parts
        return 1 if self.is_whole else sizes.ceildiv(self.reach, self.share or self.block)

    @property
    def loops(self) -> bool:
        return not sizes.proves_le(self.block, self.tile)

    @property
    def is_ragged(self) -> bool:
        """Whether a tile can reach past the end of its block."""
        return self.overshoots or not self.steps_evenly(self.tile)

    def steps_evenly(self, step: int) -> bool:
        ends = [self.axis.extent] if self.is_whole else [self.axis.extent, self.block]
        return self.skew == 0 and all(sizes.known_factor(end) % step == 0 for end in ends)


@dataclass(frozen=True)
class Alias:
    """`buffer` as wider `words`. A thread is to take `alignment` bytes of them at once."""

    words: Value
    buffer: Value
    alignment: int


@dataclass(frozen=True)
class Schedule:
    """How `kernel` runs. Any schedule gives the right answer for any sizes.

    This is the part that the tiler and the launch read. Each target adds what its printer needs.
    """

    kernel: Kernel
    spans: tuple[Span, ...]  # one per axis, outermost loop first
    _: KW_ONLY
    band: int = 1  # blocks of a product's M that adjacent programs take, before the next of N
    hoists: bool = False  # the loads that need no loop and no total come first
    keeps: bool = False  # later passes recall costly values instead of recomputing them
    prefetches: bool = False  # a row's costliest pass, or a transposing loop, fetches ahead
    multiples: tuple[Symbol, ...] = ()  # symbols whose `likely_factor` it pays to know
    grain: Size = 1  # the fewest programs that are worth a thread of the host
    aliases: tuple[Alias, ...] = ()  # that its kernel reads in place of parameters

    @property
    def mnk(self) -> tuple[Span, Span, Span]:
        """The spans of a product's M, N and K."""
        span, (_, m, n, k) = {each.axis: each for each in self.spans}, self.kernel.roles
        return span[m], span[n], span[k]

    @property
    def phases(self) -> tuple[Schedule, ...]:
        """If any, a program runs these in turn, in place of the kernel's own loops."""
        return ()

    @property
    def multiplies_first(self) -> bool:
        """Whether a block's product is found before the loops over its points."""
        return False

    @property
    def excess(self) -> Size | None:
        """If it has a variant for rows that fit one tile, how far a row reaches beyond that."""
        return None

    @property
    def indices(self) -> list[Size]:
        """The polynomials that the loops and the accesses of any of its variants evaluate."""
        return [*self.kernel.indices, *(x.reach + x.block + x.tile for x in self.spans)]

    @property
    def scratch_bytes(self) -> Size:
        """Of the memory that a launch passes after the kernel's own parameters."""
        return 0

    @property
    def programs(self) -> Size:
        return sizes.product(span.count for span in self.spans)

    @property
    def grid(self) -> Size:
        """How many programs are launched."""
        return self.programs

    @property
    def blocks(self) -> dict[Axis, Size]:
        """Which block of each axis the program numbered `PROGRAM` covers.

        Adjacent programs take adjacent memory, and across rows that lies within one chunk.
        """
        if self.kernel.scores:
            return self._longest_first()
        if self.kernel.template is not None:
            return self._banded_blocks()
        split = self.kernel.split
        outermost = split.axis if split and self.kernel.across_rows else None
        spans = sorted(self.spans, key=lambda span: span.axis is not outermost)
        numbers = sizes.unflatten(PROGRAM, [span.count for span in spans])
        return {span.axis: number for span, number in zip(spans, numbers, strict=True)}

    def _longest_first(self) -> dict[Axis, Size]:
        """Within a band of the batch, the rows that visit the most tiles start first."""
        batch, m = self.spans[: len(self.kernel.roles.batch)], self.mnk[0]
        extents = [span.count for span in batch]
        bands = sizes.floordiv(sizes.product(extents), self.band)
        band, row, within = sizes.unflatten(PROGRAM, [bands, m.count, self.band])
        numbers = sizes.unflatten(band * self.band + within, extents)
        blocks: dict[Axis, Size] = dict.fromkeys((span.axis for span in self.spans), 0)
        blocks.update(zip((span.axis for span in batch), numbers, strict=True))
        grows = any(visit.grows for visit in self.kernel.visits)
        return blocks | {m.axis: m.count - 1 - row if grows else row}

    def _banded_blocks(self) -> dict[Axis, Size]:
        batch, (m, n, k) = self.spans[: len(self.kernel.roles.batch)], self.mnk
        *outer, place = sizes.unflatten(
            PROGRAM, [*(s.count for s in (*batch, k)), m.count * n.count]
        )
        blocks = {span.axis: number for span, number in zip((*batch, k), outer, strict=True)}
        band: Size
        if sizes.proves_le(m.count, self.band):
            band, within, height = 0, place, m.count
        else:
            band, within = _divmod(place, self.band * n.count)
            is_full = sizes.known_factor(m.count) % self.band == 0
            height = self.band if is_full else sizes.minimum(m.count - band * self.band, self.band)
        column, row = _divmod(within, height)
        return blocks | {m.axis: band * self.band + row, n.axis: column}


def likely_factor(symbol: Symbol) -> int:
    return math.gcd(symbol.hint, ALIGNMENT)


def _divmod(n: Size, d: Size) -> tuple[Size, Size]:
    return sizes.floordiv(n, d), sizes.mod(n, d)


class OnlineSum(Reduce):
    """A sum that needs `leader`, yet is found in the same sweep, by correcting it as that moves.

    Beside a maximum it is the sum of `exp(arg - leader)`, with 0 for an infinite leader. Beside a
    sum it is the sum of squared distances from the mean.
    """

    @property
    def leader(self) -> Reduce:
        return Reduce(self.monoid, self.over, self.arg)

    @property
    def results(self) -> tuple[Reduce, ...]:
        """All that its statements find."""
        drift = [Drift(SUM, self.over, self.arg)] * (self.monoid is SUM)
        return (self, self.leader, *drift)


class Drift(Reduce):
    """The sum of distances from the mean once that is rounded. An `OnlineSum` finds it."""


class OnlineDot(Dot):
    """The sum of `exp(x - leader) * y` for its factors, corrected along with `total`."""

    @property
    def total(self) -> OnlineSum:
        return OnlineSum(MAX, self.over, self.factors[0])


@dataclass(frozen=True)
class Let:
    """Compute `node`, whose operands are in scope."""

    node: Expr


@dataclass(frozen=True)
class Begin:
    """Set the accumulator of `fold` to the identity."""

    fold: Fold


@dataclass(frozen=True)
class Accumulate:
    fold: Reduce


@dataclass(frozen=True)
class Multiply:
    """Compute a tile of each of `dot`'s factors, in a scope of its own, and add their product.

    With no `factors`, find the whole block's product from operands in memory.
    """

    dot: Dot
    factors: tuple[tuple[Statement, ...], ...]


@dataclass(frozen=True)
class Finish:
    """Combine the accumulator's tile, which brings `fold` into scope."""

    fold: Reduce


@dataclass(frozen=True)
class Advance:
    """Scan one tile and update the carry, which brings `fold` into scope."""

    fold: Scan


@dataclass(frozen=True)
class Keep:
    """Put a tile of `node` where `place` will store later, or else into a scratch row."""

    node: Expr
    place: Store | None


@dataclass(frozen=True)
class Recall:
    """Bring `node` back into scope from where it was kept."""

    node: Expr
    place: Store | None


@dataclass(frozen=True)
class Prefetch:
    """Start fetching a tile of `buffer`, which need not exist."""

    buffer: Value
    offset: Size
    soon: bool = False  # it is wanted within a few steps, so it goes to the nearest cache


@dataclass(frozen=True)
class Feed:
    """Hand a tile of one of `dot`'s factors to the matrix units. `body` computes what it needs."""

    dot: Dot
    side: int
    spans: tuple[Span, Span]  # that the tile lies along
    body: tuple[Statement, ...]
    twin: Dot | None = None  # that has just been fed the same tile


@dataclass(frozen=True)
class InPlane:
    """In `body`, tiles lie along `spans`."""

    spans: tuple[Span, Span]
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class SparseLoop:
    """A loop over the tiles of `visit`. Each step finds the `following` one's number."""

    span: Span
    visit: Visit  # with `tile` for the first step
    following: Expr
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Loop:
    """A sweep that `returns` over a row may run backwards, to start with what is still cached."""

    span: Span
    body: tuple[Statement, ...]
    returns: bool = False
    again: frozenset[Value] = frozenset()  # the buffers that a later sweep reads too


@dataclass(frozen=True)
class Barrier:
    """The loads before it are under way before anything after it begins."""


@dataclass(frozen=True)
class Section:
    """Only the programs whose block of `axis` is one of `blocks` run `body`."""

    axis: Axis
    blocks: range
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Phase:
    """One kernel of a chain, over all blocks of the axes that are its own."""

    schedule: Schedule
    body: tuple[Statement, ...]


Statement: TypeAlias = (
    Let | Begin | Accumulate | Multiply | Finish | Advance | Keep | Recall | Prefetch | Store | Loop
) | (Phase | Barrier | Section | Feed | InPlane | SparseLoop)


def bodies_of(statement: Statement) -> tuple[tuple[Statement, ...], ...]:
    if isinstance(statement, Multiply):
        return statement.factors
    if isinstance(statement, Loop | Phase | Section | Feed | InPlane | SparseLoop):
        return (statement.body,)
    return ()


S_co = TypeVar("S_co", bound=Schedule, covariant=True)


@dataclass(frozen=True)
class TileCode(Generic[S_co]):
    """The axes of spans that do not loop are in scope throughout `body`.

    The parameters are `buffers`, `symbols` and `scalars`, in that order. A kernel reports a
    fault by its position in `faults`, counted from one.

    A `packed` kernel instead takes a table and its number of rows. A row is the number of its
    first program, and then the parameters for its programs.
    """

    name: str
    schedule: S_co
    buffers: tuple[Value, ...]
    symbols: tuple[Symbol, ...]
    scalars: tuple[Symbol, ...]
    faults: tuple[Fault, ...]
    body: tuple[Statement, ...]
    packed: bool = False

    @property
    def parameters(self) -> tuple[Value | Symbol, ...]:
        return (*self.buffers, *self.symbols, *self.scalars)
