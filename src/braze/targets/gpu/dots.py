"""Spells matrix products, and TMA's loads and stores, as Triton."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from braze.ir.expr import Apply, Dot, Expr, Load, Scores, Unpacked, Value, const
from braze.ir.tile import Begin, Feed, Let, Loop, Multiply, OnlineDot, Span, Statement
from braze.ir.types import F32
from braze.sizes import Size
from braze.targets.gpu.schedule import Matrix
from braze.targets.gpu.tiles import TYPES, Tiles, element
from braze.targets.protocol import Variant
from braze.tile.text import Text

# Each run of eight 16-bit numbers is cut from the two aligned vectors that it lies in, within one
# thread's registers. Only vectors that hold a wanted number are read, so no other page is touched.
LOAD_SHIFTED = """
@triton.jit
def vector_words(words, live, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    loaded = tl.reshape(tl.load(words, live, other=0), [ROWS, WIDTH // 8, 2, 2])
    even, odd = tl.split(loaded)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def halves(low, high, shift):
    word = tl.where(shift % 2 == 1, (low >> 16) | (high << 16), low)
    return word.to(tl.uint16), (word >> 16).to(tl.uint16)


@triton.jit
def load_shifted(buffer, starts, count, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    shift, places = starts % 8, tl.arange(0, WIDTH // 2)[None, :]
    words = buffer.to(tl.pointer_type(tl.uint32)) + (starts // 8 * 4 + places)
    end = tl.where(count > 0, shift + count, 0)
    a, b, c, d = vector_words(words, places // 4 * 8 < end, ROWS, WIDTH)
    e, f, g, h = vector_words(words + 4, places // 4 * 8 + 8 < end, ROWS, WIDTH)
    far = shift >= 4
    a, b, c = tl.where(far, c, a), tl.where(far, d, b), tl.where(far, e, c)
    d, e, f = tl.where(far, f, d), tl.where(far, g, e), tl.where(far, h, f)
    far = shift % 4 >= 2
    a, b, c = tl.where(far, b, a), tl.where(far, c, b), tl.where(far, d, c)
    d, e = tl.where(far, e, d), tl.where(far, f, e)
    x0, x1 = halves(a, b, shift)
    x2, x3 = halves(b, c, shift)
    x4, x5 = halves(c, d, shift)
    x6, x7 = halves(d, e, shift)
    even = tl.join(tl.join(x0, x4), tl.join(x2, x6))
    odd = tl.join(tl.join(x1, x5), tl.join(x3, x7))
    tile = tl.reshape(tl.join(even, odd), [ROWS, WIDTH])
    tile = tl.where(tl.arange(0, WIDTH)[None, :] < count, tile, 0)
    return tile.to(buffer.dtype.element_ty, bitcast=True)
"""

# A float32 is three bfloat16, and the matrix units find the nine products of those exactly. They
# round their sums towards zero, so the small products go first, and each step starts afresh.
#
# Each part counts 1/256 of the one before, so that none underflows. Near the largest float that can
# overflow, so a tile with a sum that is not finite is found again with no `SCALE`. An infinity or
# a NaN is in the first part alone, whose product then decides.
DOT_IN_PARTS = """
@triton.jit
def first_part(x, SCALE: tl.constexpr):
    part = tl.inline_asm_elementwise(
        "cvt.rz.bf16x2.f32 $0, $2, $1;", "=r,f,f", [x], tl.bfloat16, True, 2
    )
    return part, (x - part.to(tl.float32)) * SCALE


@triton.jit
def parts(x, SCALE: tl.constexpr):
    high, rest = first_part(x, SCALE)
    middle, rest = first_part(rest, SCALE)
    return high, middle, first_part(rest, SCALE)[0]


@triton.jit
def dot_in_parts(a, b, SCALE: tl.constexpr):
    if a.dtype == tl.bfloat16:
        a0 = a
        b0, b1, b2 = parts(b, SCALE)
        small = tl.dot(a0, b1, tl.dot(a0, b2) * (1 / SCALE))
    elif b.dtype == tl.bfloat16:
        a0, a1, a2 = parts(a, SCALE)
        b0 = b
        small = tl.dot(a1, b0, tl.dot(a2, b0) * (1 / SCALE))
    else:
        a0, a1, a2 = parts(a, SCALE)
        b0, b1, b2 = parts(b, SCALE)
        small = tl.dot(a1, b2, tl.dot(a2, b1, tl.dot(a2, b2) * (1 / SCALE)))
        small = tl.dot(a1, b1, tl.dot(a0, b2, tl.dot(a2, b0, small * (1 / SCALE))))
        small = tl.dot(a0, b1, tl.dot(a1, b0, small * (1 / SCALE)))
    if SCALE == 1:
        small = tl.where(tl.abs(small) < float("inf"), small, 0.0)
    return tl.dot(a0, b0, small * (1 / SCALE))
"""
PART_SCALE = 256


class Dots:
    def __init__(
        self,
        tiles: Tiles,
        text: Text,
        variant: Variant,
        statements: Callable[[Sequence[Statement]], None],
        stored: Callable[[Load], str],
    ) -> None:
        """The last two are the printer's, for what a factor needs."""
        self._statements = statements
        self._stored = stored
        self._tiles = tiles
        self._text = text
        self._variant = variant
        self._scale = PART_SCALE
        # TMA needs all that the first variant assumes. The others use pointers.
        self._descriptors = tiles.schedule.descriptors if variant == Variant() else ()

    def describe(self) -> None:
        size = self._tiles.size
        for each in self._descriptors:
            shape = ", ".join(size(span.axis.extent) for span in (each.outer, each.inner))
            tile = [each.outer.tile, each.inner.tile]
            layout = f"{each.buffer} + ({size(each.start)}), [{shape}], [{size(each.pitch)}, 1]"
            self._text.line(f"{self._name(each)} = tl.make_tensor_descriptor({layout}, {tile})")

    def load(self, node: Load) -> str | None:
        """The tile of `node` as it is stored, unless plain pointers are to fetch it."""
        access = (node.value, node.coords[0] if node.mask is None else None)
        if (found := _find(self._descriptors, *access)) is not None:
            return f"{self._name(found)}.load({_corner(found)}){self._turn(found)}"
        if self._variant.aligned and (found := _find(self._tiles.schedule.shifted, *access)):
            return self._shifted(found) + self._turn(found)
        return None

    def _shifted(self, matrix: Matrix) -> str:
        outer, inner, size = matrix.outer, matrix.inner, self._tiles.size
        rows = f"({outer.axis}_at + tl.arange(0, {outer.tile})[:, None])"
        starts = f"{rows} * ({size(matrix.pitch)}) + ({size(matrix.start)}) + {inner.axis}_at"
        count = f"{inner.axis}_end - {inner.axis}_at" if inner.is_ragged else str(inner.tile)
        if outer.is_ragged:
            count = f"tl.where({rows} < {outer.axis}_end, {count}, 0)"
        return f"load_shifted({matrix.buffer}, {starts}, {count}, {outer.tile}, {inner.tile})"

    def store(self, buffer: Value, offset: Size, tile: str) -> str | None:
        if (found := _find(self._descriptors, buffer, offset)) is None:
            return None
        whole = f"tl.broadcast_to({tile}, {[span.tile for span in self._tiles.tiled]})"
        return f"{self._name(found)}.store({_corner(found)}, {whole}{self._turn(found)})"

    def begin(self, dot: Dot) -> None:
        rows = self._tiles.schedule.kernel.rows[-2:]
        shape = [span.tile for span in self._tiles.schedule.spans if span.axis in rows]
        self._text.line(f"{self._text.name(dot)} = tl.zeros({shape}, {TYPES[dot.type]})")

    def finish(self, dot: Dot, before: Sequence[Statement]) -> None:
        """The matrix units leave no partial sums. The statements `before` have found `dot`."""
        if not self._is_in_parts(dot):
            return
        is_odd = f"tl.where(tl.abs({self._text.name(dot)}) < float('inf'), 0, 1)"
        with self._text.block(f"if tl.max({is_odd}) == 1:"):
            self._scale = 1
            self._statements([x for x in before if isinstance(x, Begin | Loop | Multiply)])
            self._scale = PART_SCALE

    def multiply(self, step: Multiply) -> None:
        """The folded axis is the second dimension of one factor, and the first of the other."""
        m, n, k = self._tiles.schedule.mnk
        for side, spans in enumerate([(m, k), (k, n)]):
            self.feed(Feed(step.dot, side, spans, step.factors[side]))
        self._add(step.dot)

    def feed(self, feed: Feed) -> None:
        """A factor that goes straight from memory to the matrix units never sees a register."""
        dot, body, factor = feed.dot, feed.body, feed.dot.factors[feed.side]
        if feed.twin is not None:
            self._text.line(f"{self._text.name(dot)}_b = {self._text.name(feed.twin)}_b")
            return
        with self._tiles.in_plane(feed.spans):
            direct = _stored_factor(factor, dot.dtype)
            if self._is_in_parts(dot) and list(map(_is_one_part, dot.factors)).count(True) == 1:
                direct = _stored_factor(factor, torch.bfloat16) if direct is None else direct
            if direct is not None and Let(direct) in body and dot.over[0] in direct.axes:
                self._statements([each for each in body if each not in (Let(direct), Let(factor))])
                self._factor(dot, feed.side, self._stored(direct))
            else:
                if isinstance(factor, Unpacked):
                    self._unpack(factor, feed)
                else:
                    self._statements(body)
                self._factor(dot, feed.side, self._narrowed(dot, factor))

    def _unpack(self, factor: Unpacked, feed: Feed) -> None:
        """Its parts are tiles of words, which each thread interleaves within its own registers."""
        k, count, turn = self._tiles.schedule.spans[-1], len(factor.parts), ".T" * feed.side
        words = Span(factor.word, k.tile // count, factor.word.extent)
        if words.is_ragged:
            self._text.line(f"{factor.word}_end = {k.axis}_end // {count}")
        self._tiles.enter(words, f"{k.axis}_at // {count}")
        with self._tiles.in_plane([words if span is k else span for span in feed.spans]):
            self._statements([each for each in feed.body if each != Let(factor)])
            shape = [span.tile for span in self._tiles.tiled]
        parts = [f"tl.broadcast_to({self._text.name(x)}, {shape}){turn}" for x in factor.parts]
        self._text.line(f"{self._text.name(factor)} = {_interleaved(parts)}{turn}")

    def score(self, scores: Scores) -> None:
        name = self._text.name(scores)
        self._text.line(f"{name} = tl.dot({name}_a, {name}_b.T{self._settings(scores)})")

    def accumulate(self, dot: Dot) -> None:
        """Its first factor is a tile of attention's weights, and the second has been fed."""
        if isinstance(dot, OnlineDot):
            total = self._text.name(dot.total)
            self._factor(dot, 0, f"{total}_terms.to({element(dot.dtype)})")
            self._text.line(f"{self._text.name(dot)} *= {total}_fade")
        else:
            self._factor(dot, 0, self._narrowed(dot, dot.factors[0]))
        self._add(dot)

    def _add(self, dot: Dot) -> None:
        name = self._text.name(dot)
        if self._is_in_parts(dot):
            self._text.line(f"{name} += dot_in_parts({name}_a, {name}_b, {self._scale})")
        else:
            self._text.line(f"{name} = tl.dot({name}_a, {name}_b, {name}{self._settings(dot)})")

    def _is_in_parts(self, dot: Dot) -> bool:
        template = self._tiles.schedule.kernel.template
        return dot.dtype is torch.float32 and template is not None and template.in_parts

    def _settings(self, dot: Dot) -> str:
        if not dot.type.is_float:
            return f", out_dtype={TYPES[dot.type]}"
        if dot.dtype.itemsize == 1 and not dot.is_fast:
            return f", max_num_imprecise_acc={self._tiles.schedule.spans[-1].tile}"
        precision = "tf32" if dot.is_fast else "ieee"
        return f", input_precision='{precision}'" * (dot.dtype is torch.float32)

    def _narrowed(self, dot: Dot, factor: Expr) -> str:
        tile, live = self._text.name(factor), self._tiles.mask(dot.over)
        tile = (
            tile if live is None else f"tl.where({live}, {tile}, {0.0 if dot.type.is_float else 0})"
        )
        return f"{tile}.to({element(dot.dtype)})"

    def _factor(self, dot: Dot, side: int, tile: str) -> None:
        shape = [span.tile for span in self._tiles.tiled]
        if self._tiles.shape(dot.factors[side].axes) != shape:
            tile = f"tl.broadcast_to({tile}, {shape})"
        if dot.dtype is torch.float32 and dot.is_fast and not self._is_in_parts(dot):
            tile = f"round_tf32({tile})"
        self._text.line(f"{self._text.name(dot)}_{'ab'[side]} = {tile}")

    def _name(self, matrix: Matrix) -> str:
        return f"{matrix.buffer}_tiles{self._descriptors.index(matrix)}"

    def _turn(self, matrix: Matrix) -> str:
        return ".T" * (matrix.outer is not self._tiles.tiled[0])


def _find(matrices: Sequence[Matrix], buffer: Value, offset: Size | None) -> Matrix | None:
    return next((x for x in matrices if (x.buffer, x.offset) == (buffer, offset)), None)


def _interleaved(tiles: Sequence[str]) -> str:
    if len(tiles) == 1:
        return tiles[0]
    return f"tl.interleave({_interleaved(tiles[::2])}, {_interleaved(tiles[1::2])})"


def _corner(matrix: Matrix) -> str:
    return f"[{matrix.outer.axis}_at, {matrix.inner.axis}_at]"


def _is_one_part(factor: Expr) -> bool:
    return _stored_factor(factor, torch.bfloat16) is not None


def _stored_factor(factor: Expr, dtype: torch.dtype) -> Load | None:
    """The load that `factor` is, with zeros under its mask, if the matrix units can take that.

    The two kinds of 8-bit float may meet in one product.
    """
    load, mask = factor, None
    if isinstance(factor, Apply) and factor.op.name == "where" and factor.args[2] is const(0, F32):
        mask, load, _ = factor.args
    if not isinstance(load, Load) or load.mask is not mask:
        return None
    stored = load.value.dtype
    is_fp8 = stored.is_floating_point and stored.itemsize == dtype.itemsize == 1
    return load if stored is dtype or is_fp8 else None
