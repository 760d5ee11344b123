"""A CPU's schedule: all that the tuner may vary about a kernel, and the printer then reads."""

from __future__ import annotations

from dataclasses import dataclass

from braze import sizes
from braze.ir.expr import Load, Value, axes_of, lookups_in
from braze.ir.kernel import Kernel, step_along
from braze.ir.tile import Schedule
from braze.sizes import Axis, Size
from braze.targets.cpu.sweeps import Sweep
from braze.targets.cpu.words import Words


@dataclass(frozen=True)
class Panel:
    """How a CPU multiplies: `rows` by `vectors` totals stay in registers for `depth` terms.

    If B is a formula, the panel is computed by a `sweep`.
    """

    rows: int
    vectors: int
    depth: int
    words: Words
    sweep: Sweep | None


@dataclass(frozen=True)
class Stream:
    """How it multiplies up to `most_rows`: `rows` by `columns` totals stay in registers for one
    `sweep` of all the terms. Each is spread over the lanes of that many `chains` of vectors."""

    rows: int
    most_rows: int
    columns: int
    chains: int
    words: Words
    sweep: Sweep


@dataclass(frozen=True)
class Chain:
    """A program runs each of the `phases` over its block of rows. They share those rows of
    `scores`, which are `pitch` elements apart and exist only for the block.

    If there is a `band`, the first phase stores there the first key that any row visits, and the
    end of them. The others take only those keys, widened to multiples of `unit`.
    """

    phases: tuple[CpuSchedule, ...]
    scores: Value
    pitch: Size
    band: Value | None
    unit: int


@dataclass(frozen=True, kw_only=True)
class CpuSchedule(Schedule):
    unroll: int = 1  # tiles in flight in the innermost loop
    transposed: Axis | None = None  # loads that are contiguous along it are turned in blocks
    panel: Panel | None = None
    stream: Stream | None = None
    chain: Chain | None = None

    @property
    def phases(self) -> tuple[CpuSchedule, ...]:
        return self.chain.phases if self.chain else ()

    @property
    def multiplies_first(self) -> bool:
        return self.panel is not None or self.stream is not None

    @property
    def features(self) -> set[str]:
        """The instruction sets that its words need."""
        own = (each.words.feature for each in (self.panel, self.stream) if each is not None)
        return {name for name in own if name}.union(*(phase.features for phase in self.phases))

    def __str__(self) -> str:
        if self.chain is not None:
            return f"chained products, {self.mnk[0].block} rows at a time"
        if (panel := self.panel) is not None:
            m, n, _ = self.mnk
            return f"block {m.block}x{n.block}, tile {panel.rows}x{panel.vectors * n.tile}"
        if (stream := self.stream) is not None:
            return f"streamed, tile {stream.rows}x{stream.columns}x{stream.sweep.length}"
        return f"tile {'x'.join(str(span.tile) for span in self.spans) or 1}, unroll {self.unroll}"


def turned_loads(kernel: Kernel, outer: Axis | None) -> list[Load]:
    """The loads that are contiguous along `outer`, and evenly strided along the innermost axis."""
    return [
        node
        for node in kernel.loads
        if outer is not None and node.mask is None and not lookups_in(at := node.coords[0])
        if step_along(at, outer) == 1 and step_along(at, kernel.rows[-1]) not in (None, 0, 1)
        if outer not in axes_of(sizes.coefficient(at, kernel.rows[-1]))
    ]


def is_ranged(kernel: Kernel, axis: Axis) -> bool:
    """Whether each member of the batch covers only its own range of `axis`."""
    return kernel.ranges is not None and kernel.ranges.axis is axis
