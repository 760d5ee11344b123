"""The schedule of a kernel with products within a product, and what only it spells as Triton."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from braze import sizes
from braze.gpu.dots import stored_factor
from braze.gpu.online import with_fewer_sweeps
from braze.gpu.tiles import TYPES, Tiles, element
from braze.hardware import Gpu
from braze.ir.expr import Dot, Expr, Load, Scores
from braze.ir.kernel import Kernel, traffic, volume
from braze.ir.template import SMALLEST_MATRIX_TILE
from braze.ir.tile import Blend, Feed, Let, Schedule, Span, Statement, Tour
from braze.sizes import Axis, Symbol
from braze.tile.text import Text

Speller = Callable[[Sequence[Statement]], None]


def attention_schedule(kernel: Kernel, gpu: Gpu, multiples: tuple[Symbol, ...]) -> Schedule:
    """A program takes a tile of rows at their whole width, and sweeps the folded axis."""
    template, (*batch, m, d), (n,) = kernel.template, kernel.rows, kernel.folded
    assert template is not None
    widths = dict.fromkeys([d, *(axis for scores in kernel.scores for axis in scores.over)])
    # A visit may be to a part of a larger block, and always needs a loop.
    block = sizes.maximum(n.extent, 2 * template.k) if kernel.visits else n.extent
    overshoots = any(sizes.known_factor(n.extent) % (v.unit * template.k) for v in kernel.visits)
    spans = (
        *(Span(axis, 1, 1) for axis in batch),
        Span(m, template.m, template.m),
        *map(_whole, widths),
        Span(n, template.k, block, overshoots=overshoots),
    )
    return Schedule(
        with_fewer_sweeps(kernel) if spans[-1].loops else kernel,
        spans,
        template.warps,
        template.stages,
        multiples=multiples,
        band=_band(kernel, gpu) if kernel.visits else 1,
    )


def _whole(axis: Axis) -> Span:
    tile = max(sizes.power_of_two(int(sizes.bounds(axis.extent)[1])), SMALLEST_MATRIX_TILE)
    return Span(axis, tile, tile)


def _band(kernel: Kernel, gpu: Gpu) -> int:
    """As many matrices of the batch as the L2 cache holds the swept operands of."""
    batch, (n,) = kernel.rows[:-2], kernel.folded
    swept = (x for x in kernel.loads if n in x.axes and kernel.rows[-2] not in x.axes)
    each = sum(traffic(x.value, x.coords[0]) for x in swept) // max(volume(batch), 1)
    count = sizes.known_factor(sizes.product(axis.extent for axis in batch))
    most = min(count, gpu.l2_bytes // 2 // max(each, 1))
    return next((band for band in range(most, 1, -1) if count % band == 0), 1)


class Attention:
    def __init__(self, tiles: Tiles, text: Text) -> None:
        self._tiles = tiles
        self._text = text

    def tour(self, tour: Tour, statements: Speller) -> None:
        line, name, span = self._text.line, self._text.name, tour.span
        index = f".to({TYPES[self._tiles.index_type]})"
        step, first, following = tour.visit.step, name(tour.visit.tile), name(tour.following)
        number = f"{span.axis}_next"
        if moves := step in tour.following.axes:
            line(f"{number} = {first}")
        else:  # Triton 3.6 cannot pipeline a loop that hands on what it did not compute
            number = f"tl.where({step} == 0, {first}, {following})"
        with self._text.block(f"for {step} in range({name(tour.visit.count)}{index}):"):
            self._tiles.enter(span, f"{number}{index} * {span.tile}")
            statements(tour.body)
            if moves:
                line(f"{number} = {following}")

    def feed(self, feed: Feed, statements: Speller, stored: Callable[[Load], str]) -> None:
        dot, factor = feed.dot, feed.dot.factors[feed.side]
        if feed.twin is not None:
            self._text.line(f"{self._text.name(dot)}_b = {self._text.name(feed.twin)}_b")
            return
        with self._tiles.facing(feed.spans):
            direct = stored_factor(factor, dot.dtype)
            if direct is not None and Let(direct) in feed.body and dot.over[0] in direct.axes:
                statements([each for each in feed.body if each not in (Let(direct), Let(factor))])
                self._factor(dot, feed.side, stored(direct))
            else:
                statements(feed.body)
                self._factor(dot, feed.side, self._narrowed(dot, factor))

    def score(self, scores: Scores) -> None:
        name = self._text.name(scores)
        self._text.line(f"{name} = tl.dot({name}_a, {name}_b.T{_precision(scores)})")

    def accumulate(self, dot: Dot) -> None:
        line, name = self._text.line, self._text.name(dot)
        if isinstance(dot, Blend):
            spread = self._text.name(dot.spread)
            self._factor(dot, 0, f"{spread}_terms.to({element(dot.dtype)})")
            line(f"{name} *= {spread}_fade")
        else:
            self._factor(dot, 0, self._narrowed(dot, dot.factors[0]))
        line(f"{name} = tl.dot({name}_a, {name}_b, {name}{_precision(dot)})")

    def _narrowed(self, dot: Dot, factor: Expr) -> str:
        tile, live = self._text.name(factor), self._tiles.mask(dot.over)
        tile = tile if live is None else f"tl.where({live}, {tile}, 0.0)"
        return f"{tile}.to({element(dot.dtype)})"

    def _factor(self, dot: Dot, side: int, tile: str) -> None:
        shape = [span.tile for span in self._tiles.tiled]
        if self._tiles.shape(dot.factors[side].axes) != shape:
            tile = f"tl.broadcast_to({tile}, {shape})"
        self._text.line(f"{self._text.name(dot)}_{'ab'[side]} = {tile}")


def _precision(dot: Dot) -> str:
    return ", input_precision='ieee'" * (dot.dtype is torch.float32)
