"""The geometry of a Triton kernel: coordinates, shapes, masks and addresses of its tiles.

Each axis with a tile is one dimension of the broadcast shape, but for the one that a matrix
product folds: that stands in for N in one factor, and for M in the other. Attention's tiles lie
along its scores, but for its factors and results.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

from braze import sizes
from braze.ir.expr import Const, Expr, Load, Lookup, Value, axes_of, const, lookups_in
from braze.ir.kernel import step_along
from braze.ir.ops import Op
from braze.ir.program import ALIGNMENT
from braze.ir.tile import Loop, Span
from braze.ir.types import BOOL, F32, F64, I32, I64, Type
from braze.sizes import Axis, Div, Leaf, Max, Min, Mod, Size
from braze.targets.gpu.schedule import GpuSchedule
from braze.targets.protocol import Variant
from braze.tile.text import Text, spell_size

TYPES = {BOOL: "tl.int1", I32: "tl.int32", I64: "tl.int64", F32: "tl.float32", F64: "tl.float64"}

RAGGED_UNROLLING = 4  # steps whose loads are under way together

_ELEMENTS = {torch.bool: "uint8", torch.float8_e4m3fn: "float8e4nv", torch.float8_e5m2: "float8e5"}

_FUNCTIONS = {
    Div: "(({0} - ({0} % {1} + {1}) % {1}) // {1})",
    Mod: "(({0} % {1} + {1}) % {1})",
    Min: "tl.minimum({0}, {1})",
    Max: "tl.maximum({0}, {1})",
}
_TRUNCATING = {Div: "({0} // {1})", Mod: "({0} % {1})"}


class Tiles:
    """For an axis `i`, `i_at` is where the tile starts and `i_live` masks what exists.

    Along a span with groups, `i_place` counts from the group that the axis starts in, and the
    axis lies between `i_low` and `i_high`.
    """

    def __init__(
        self, schedule: GpuSchedule, variant: Variant, text: Text, layout: str | None = None
    ) -> None:
        """Gluon is told the `layout` of the tiles, which Triton finds by itself."""
        self.schedule = schedule
        self.layout = layout
        self.tiled = [span for span in schedule.spans if span.tile > 1]
        if schedule.kernel.scores:
            self.tiled = [self.tiled[0], self.tiled[-1]]
        elif schedule.multiplies:
            self.tiled.pop()
        self.index_type = I32 if variant.narrow else I64
        self.widening = "" if variant.narrow else ".to(tl.int64)"
        self.inside: Span | None = None  # whose tiles need no mask for now
        self._aligned = variant.aligned
        self._text = text

    def find_blocks(self) -> None:
        """The bounds of the kernel's ranges are in scope."""
        text, blocks, split = self._text, self.schedule.blocks, self.schedule.kernel.split
        ranges = self.schedule.kernel.ranges
        if split is not None:
            text.line(f"{split.part} = {self.size(blocks[split.axis])}")
        for span in self.schedule.spans:
            axis, start = span.axis, self._bound(blocks[span.axis] * span.block)
            if span.group > 1:
                text.line(f"{axis}_low = {self._bound(span.skew)}")
                text.line(f"{axis}_high = {axis}_low + {self.size(axis.extent)}")
            end = f"{axis}_high" if span.group > 1 else self._bound(axis.extent)
            if not span.is_whole and span.block != span.tile:
                end = f"tl.minimum({start} + {self.size(span.block)}, {end})"
            if ranges is not None and ranges.axis is axis:
                start, end = (text.name(x) + self.widening for x in (ranges.start, ranges.end))
            if span.loops or span.is_ragged:
                text.line(f"{axis}_end = {end}")
            if span.loops:
                text.line(f"{axis}_start = {start}")
            else:
                self.enter(span, start)

    def _bound(self, size: Size) -> str:
        """`size` as a value of the index type, which a Python integer would not be."""
        return full(const(size, self.index_type)) if isinstance(size, int) else self.size(size)

    def loop_header(self, loop: Loop) -> tuple[str, str]:
        """The line that opens `loop`, and where the tile of each step starts."""
        axis, tile, stages = loop.span.axis, loop.span.tile, self.schedule.stages
        if (fold := self.schedule.kernel.ragged) is not None and axis in fold.over:
            count = self._text.name(fold.count)
            count = f"tl.max({count})" if self.shape(fold.count.axes) else count
            end = f"tl.minimum({count}, {axis}_end).to({TYPES[self.index_type]})"
            steps = f"tl.range({axis}_start, {end}, loop_unroll_factor={RAGGED_UNROLLING})"
            return f"for {axis}_step in {steps}:", f"{axis}_step"
        steps = f"{axis}_start, {axis}_end, {tile}"
        ahead = stages > 1 and not self.schedule.multiplies  # which is loaded ahead unasked
        steps = f"tl.range({steps}, num_stages={stages})" if ahead else f"range({steps})"
        last = f"{axis}_start + ({axis}_end - {axis}_start - 1) // {tile} * {tile}"
        start = f"{last} - ({axis}_step - {axis}_start)" if loop.returns else f"{axis}_step"
        return f"for {axis}_step in {steps}:", start

    def enter(self, span: Span, start: str) -> None:
        """Define the coordinates of the tile that begins at `start`, and which of them exist."""
        axis, line = span.axis, self._text.line
        if span.tile == 1:
            line(f"{axis} = {start}")
            return
        line(f"{axis}_at = {start}")
        if span in self.tiled:
            self._spread(span)

    @contextmanager
    def in_plane(self, spans: Sequence[Span]) -> Iterator[None]:
        """Within this, tiles lie along `spans`."""
        outer, self.tiled = self.tiled, list(spans)
        for span, before in zip(spans, outer, strict=True):
            if span is not before:
                self._spread(span)
        yield
        self.tiled = outer
        for span, within in zip(outer, spans, strict=True):
            if span is not within and span in spans:
                self._spread(span)

    def _spread(self, span: Span) -> None:
        axis, line = span.axis, self._text.line
        sliced = f", tl.SliceLayout({int(span is self.tiled[0])}, {self.layout})"
        steps = f"tl.arange(0, {span.tile}{sliced if self.layout else ''}){self.widening}"
        if len(self.tiled) > 1:
            steps += f"[{', '.join(':' if other is span else 'None' for other in self.tiled)}]"
        place = f"{axis}_place" if span.group > 1 else axis
        line(f"{place} = {axis}_at + {steps}")
        if span.group > 1:
            line(f"{axis} = {place} - {axis}_low")
        if span.is_ragged:
            line(f"{axis}_live = ({place} < {axis}_end)" + f" & ({axis} >= 0)" * (span.skew != 0))

    def at_edge(self, span: Span) -> AbstractContextManager[None]:
        """A block that runs only for a tile that reaches beyond the axis."""
        axis = span.axis
        before = f" | ({axis}_at < {axis}_low)" * (span.skew != 0)
        return self._text.block(f"if ({axis}_at + {span.tile} > {axis}_end){before}:")

    def size(self, size: Size) -> str:
        def leaf(leaf: Leaf) -> str:
            if not isinstance(leaf, Lookup):
                return str(leaf)
            same = leaf.value.type is self.index_type
            return self._text.name(leaf.value) + f".to({TYPES[self.index_type]})" * (not same)

        return spell_size(size, leaf, _FUNCTIONS, _TRUNCATING)

    def shape(self, axes: Container[Axis]) -> list[int]:
        """Of a value that varies over `axes`. One that varies over no tile is a scalar."""
        shape = [span.tile if span.axis in axes else 1 for span in self.tiled]
        return shape if math.prod(shape) > 1 else []

    def mask(self, axes: Container[Axis], *others: Expr | str | None) -> str | None:
        ragged = (span for span in self.tiled if span.is_ragged and span is not self.inside)
        parts = [f"{span.axis}_live" for span in ragged if span.axis in axes]
        parts += (x if isinstance(x, str) else self._text.name(x) for x in others if x is not None)
        return " & ".join(parts) or None

    def address(self, buffer: Value, offset: Size, axes: Container[Axis], place: str = "") -> str:
        """Along a span with groups, `place` stands in for those of the tile."""
        if (span := self.grouped(offset)) is not None:
            start = sizes.floordiv(span.origin, span.group) * span.group
            rest = self.size(offset - span.axis - span.origin + start)
            address = f"{buffer} + ({rest} + {place or f'{span.axis}_place'})"
        else:
            address = f"{buffer} + ({self.size(offset)})"
        shape = self.shape(axes)
        varies = self.shape({a for a in axes_of(offset) if a in axes}) == shape
        return address if varies else f"{address} + tl.zeros({shape}, tl.int32)"

    def grouped(self, offset: Size) -> Span | None:
        """The span whose groups are aligned runs of memory for an access at `offset`."""
        for span in self.tiled if self._aligned else ():
            rest = offset - span.axis - span.origin
            aligned = sizes.known_factor(rest) % span.group == 0
            if span.group > 1 and aligned and span.axis not in axes_of(rest):
                return span
        return None

    def peels(self, load: Load) -> Span | None:
        """The span along which `load` may read whole vectors, its neighbours' elements included."""
        (offset,) = load.coords
        steps = [step_along(offset, axis) for axis in load.axes]
        rises = all(step is not None and sizes.proves_le(0, step) for step in steps)
        plain = load.mask is None and rises and not lookups_in(offset)
        return self.grouped(offset) if plain else None

    def overruns(self, load: Load) -> bool:
        """Whether the last vector that `load` reads may reach past its last element."""
        last: dict[Leaf, Size] = {span.axis: span.axis.extent - 1 for span in self.schedule.spans}
        if (span := self.peels(load)) is None:
            return False
        end = sizes.substitute(load.coords[0], last) + 1
        return sizes.known_factor(end) % _vector(span, load.value) != 0

    def last_vector(self, load: Load) -> str:
        """The place at which a load that overruns must stop reading whole vectors."""
        (offset,), spans, blocks = load.coords, self.schedule.spans, self.schedule.blocks
        span = self.peels(load)
        assert span is not None
        count = _vector(span, load.value)
        beyond = [sizes.maximum(s.axis.extent - (blocks[s.axis] + 1) * s.block, 0) for s in spans]
        gap = sizes.dot(beyond, [sizes.coefficient(offset, s.axis) for s in spans])
        room = f"tl.where({self._bound(gap)} < {count}, 0, {count - 1})"
        return f"({span.axis}_end + {room}) // {count} * {count}"

    def vectors(self, span: Span, buffer: Value, *, inside: bool, stop: str | None = None) -> str:
        """Masks the 16-byte vectors of `buffer` that the axis touches, or that lie `inside` it."""
        axis, count = span.axis, _vector(span, buffer)

        def rounded(end: str, up: bool) -> str:
            return f"({f'{end} + {count - 1}' if up else end}) // {count} * {count}"

        below = f"({axis}_place < {stop or rounded(f'{axis}_end', not inside)})"
        above = f" & ({axis}_place >= {rounded(f'{axis}_low', inside)})"
        return below + above * (span.skew != 0)


def _vector(span: Span, buffer: Value) -> int:
    return min(span.group, ALIGNMENT // buffer.dtype.itemsize)


def element(dtype: torch.dtype) -> str:
    """How `dtype` lies in memory."""
    return "tl." + _ELEMENTS.get(dtype, str(dtype).removeprefix("torch."))


def applied(op: Op, type: Type, args: Sequence[str]) -> str:
    template = op.triton_f64 if type is F64 and op.triton_f64 else op.triton
    return template.format(*args, name=op.name, args=", ".join(args))


def full(node: Const, shape: Sequence[int] = (), layout: str | None = None) -> str:
    number, type = node.number, TYPES[node.type]
    if node.type.is_float and number == 0 and math.copysign(1, number) < 0:
        # Triton takes -0.0 for 0.0.
        bits = -(1 << node.type.bits - 1)
        return f"tl.full({list(shape)}, {bits}, tl.int{node.type.bits}).to({type}, bitcast=True)"
    literal = repr(number) if math.isfinite(number) else f"float('{number}')"
    return f"tl.full({list(shape)}, {literal}, {type}{f', {layout}' if layout else ''})"
