"""The schedule of a kernel with products within a product."""

from __future__ import annotations

from braze import sizes
from braze.gpu.online import with_fewer_sweeps
from braze.hardware import Gpu
from braze.ir.kernel import Kernel, traffic, volume
from braze.ir.template import SMALLEST_MATRIX_TILE
from braze.ir.tile import Schedule, Span
from braze.sizes import Axis, Symbol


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
