"""Spells the vectors of a product's factors as C: from their formulas, or as words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from braze import sizes
from braze.ir.expr import Expr, Load, lookups_in
from braze.ir.kernel import step_along
from braze.ir.tile import Span
from braze.ir.types import LOADABLE
from braze.ir.walk import walk
from braze.sizes import Axis, Leaf, Size
from braze.targets.cpu.nodes import Nodes
from braze.targets.cpu.schedule import CpuSchedule
from braze.targets.cpu.sweeps import Sweep
from braze.targets.cpu.vectors import Vectors
from braze.targets.cpu.words import Words, is_offset
from braze.tile.text import Text

Places = Mapping[Axis, str]
"""What stands for some axes, in place of the variables of their names."""


class Feeds:
    def __init__(self, vectors: Vectors, text: Text) -> None:
        self._v, self._text = vectors, text
        (dot,), self._k = vectors.schedule.kernel.dots, vectors.schedule.kernel.roles.k
        self.left, self.right = dot.factors

    def size(self, size: Size, at: Mapping[Axis, str] = {}) -> str:
        return self._v.size(size, instead={axis: f"({text})" for axis, text in at.items()})

    def address(self, load: Load, at: Mapping[Axis, str] = {}) -> str:
        return f"{load.value} + ({self.size(load.coords[0], at)})"

    def steps(self, sweep: Sweep, first: str, end: str) -> Iterator[bool]:
        """Opens the loop over the whole steps between two positions, and then the last step's
        block if there may be one. Says in each whether it is the last."""
        step, length = sweep.step, sweep.length
        if not sizes.proves_le(sweep.axis.extent, length - 1):
            loop = (
                f"for (i64 {step} = {first} / {length}; {step} < ({end}) / {length}; {step}++) {{"
            )
            with self._text.block(loop, "}"):
                yield False
        if sweep.is_ragged:
            with self._text.block(f"if (({end}) % {length}) {{", "}"):
                self._text.line(f"const i64 {step} = ({end}) / {length};")
                yield True

    def computed(self, factor: Expr, sweep: Sweep, *, is_last: bool) -> list[str]:
        """The names of one step's vectors. The factor's other axes must be in scope."""
        lanes = sizes.hint(sweep.lane.extent)
        alone = CpuSchedule(self._v.schedule.kernel, (Span(sweep.lane, lanes, lanes),))
        nodes = Nodes(Vectors(alone, self._text, self._v.scratch))
        self._text.line(f"const i64 {sweep.lane} = 0;")
        return nodes.define(sweep.vectors(factor, is_last=is_last))

    def along(self, load: Load, words: Words, at: Places, count: str) -> str:
        """A vector of words, from neighbouring terms of which `count` exist."""
        return self.along_from(load, words, self.address(load, at), count)

    def along_from(self, load: Load, words: Words, address: str, count: str) -> str:
        read = f"along_{words.name}_{form_of(load)}({address}, {count})"
        return self._unsigned(load, words, read)

    def across(
        self, load: Load, words: Words, axis: Axis, at: Places, count: str, depth: str
    ) -> str:
        """A word for each of `count` positions along `axis`, from terms of which `depth` exist."""
        stride, step = (step_along(load.coords[0], each) for each in (axis, self._k))
        assert stride is not None and step is not None
        where = (
            f"{self.address(load, at)}, {self.size(stride)}, {count}, {self.size(step)}, {depth}"
        )
        return self._unsigned(load, words, f"across_{words.name}_{form_of(load)}({where})")

    def _unsigned(self, load: Load, words: Words, read: str) -> str:
        return f"offset({read})" if load is self.left and is_offset(words, load) else read


def matrices(factor: Expr, n: Axis, k: Axis) -> list[Load]:
    """What `factor` reads that differs along both axes, and can be fetched ahead. The one with the
    most bytes comes first: the weights, before their scales."""
    loads = (x for x in walk([factor]) if isinstance(x, Load) and not lookups_in(x.coords[0]))

    def bytes_of(load: Load) -> int:
        reach = moved(load, k, k.extent - 1) + moved(load, n, n.extent - 1)
        return sizes.hint(reach) * load.value.dtype.itemsize

    return sorted((load for load in loads if {n, k} <= load.axes), key=bytes_of, reverse=True)


def moved(load: Load, axis: Axis, count: Size) -> Size:
    """How far `load` is from its first element, that many positions along `axis`."""
    origin: dict[Leaf, Size] = dict.fromkeys(load.axes, 0)
    first, last = (sizes.substitute(load.coords[0], at) for at in (origin, origin | {axis: count}))
    return last - first


def form_of(load: Load) -> str:
    return LOADABLE[load.value.dtype].name


def element_of(load: Load, address: str) -> str:
    return f"widen_{form_of(load)}(SPLAT({form_of(load)}, *({address})))[0]"
