"""The schedule of a matrix product. A program takes a block of the result, a panel at a time.

With few rows, copying B into panels would cost more than multiplying by it, so it is streamed.
"""

from __future__ import annotations

import math
from dataclasses import replace

from braze import sizes
from braze.hardware import Cpu
from braze.ir.expr import Apply, Dot, Expr, Load, Reduce
from braze.ir.kernel import Kernel, step_along
from braze.ir.product import Packing
from braze.ir.tile import Span
from braze.ir.types import DTYPES, F32
from braze.ir.walk import Rewriter
from braze.sizes import Size
from braze.targets.cpu.schedule import CpuSchedule, Panel, Stream, is_ranged
from braze.targets.cpu.sweeps import STEP_VECTORS, Sweep, along_terms, new_sweep
from braze.targets.cpu.templates import FEW_ROWS
from braze.targets.cpu.words import FLOATS, TILE_SIDE, Words, vector_words, words_for

THREAD_TERMS = 400_000  # that are worth waking a thread
THREAD_WEIGHTS = 50_000  # likewise, if they are streamed
LINE = 16  # elements
STREAMED_COLUMNS = 1024  # of a block, each of which copies A
CACHED_WORDS = 4096  # of A, that stay in the first-level cache while B passes through
TILE_ROWS = 4  # that one pass over B serves. A second pays only if B is narrower than floats.
TURN_COST = 4  # instructions for each vector of a transposed square


def product_schedule(kernel: Kernel, cpu: Cpu, *, may_stream: bool = True) -> CpuSchedule:
    """The template's sides are limits. Within them, blocks are as equal as they can be."""
    template, (batch, m, n, k), (dot,) = kernel.template, kernel.roles, kernel.dots
    assert template is not None
    lanes, terms = cpu.vector_bytes // 4, k.extent if kernel.split is None else kernel.split.chunk
    words = words_for(dot, cpu)
    stream = (
        _stream(kernel, cpu) if may_stream and not (template.in_order or kernel.ranges) else None
    )
    if stream is not None and sizes.proves_le(m.extent, FEW_ROWS):
        return _streaming(kernel, stream, lanes)
    width, sweep = panel_width(n.extent, words, cpu), None
    depth = even(terms, template.k * words.terms, LINE * words.terms)
    if not is_plain(dot.factors[1]):
        sweep = _cheapest_sweep(kernel, lanes)
        depth = even(
            terms, max(template.k, sweep.length), math.lcm(sweep.length, LINE * words.terms)
        )
    depth = template.k * words.terms if template.in_order else depth
    panel = Panel(tile_rows(words, cpu), width // lanes, depth, words, sweep)
    height, length = even(m.extent, template.m, panel.rows), even(n.extent, template.n, width)
    if stream is not None:
        height = max(height, even(FEW_ROWS, FEW_ROWS, panel.rows))  # few rows are one block
    columns = Span(n, lanes, length, share=width)
    rows = Span(m, 1, height, is_held=is_ranged(kernel, m))  # a program loops over its own
    spans = (*(Span(axis, 1, 1) for axis in batch), rows, columns, Span(k, 1, terms))
    least = THREAD_TERMS * words.terms // (height * width) + 1
    grain = sizes.ceildiv(least, sizes.maximum(terms, 1))
    return CpuSchedule(kernel, spans, panel=panel, stream=stream, prefetches=True, grain=grain)


def vector_schedule(kernel: Kernel, cpu: Cpu) -> CpuSchedule | None:
    """For one row, and computed weights that fill the lanes. Any other is a plain reduction."""
    (_, m, n, k), lanes = kernel.roles, cpu.vector_bytes // 4
    (total,) = (node for node in kernel.nodes if isinstance(node, Reduce))
    if m.extent != 1 or sizes.hint(n.extent) < lanes or total.type is not F32:
        return None
    if not isinstance(total.arg, Apply) or total.arg.op.name != "mul":
        return None
    left, right = total.arg.args
    if n in left.axes or is_plain(right):
        return None
    rewrite = Rewriter(known={total: Dot((k,), left, right, DTYPES[F32], False)})
    kernel = replace(kernel, stores=tuple(store.rewritten(rewrite) for store in kernel.stores))
    stream = _stream(kernel, cpu)
    return None if stream is None else _streaming(kernel, stream, lanes)


def packing(kernel: Kernel, cpu: Cpu) -> Packing | None:
    """For a constant B. Quantised weights stay as they are if reading them is most of the time."""
    (dot,), (_, m, n, _) = kernel.dots, kernel.roles
    if not is_plain(dot.factors[1]) and sizes.hint(m.extent) <= FEW_ROWS:
        return None
    words = words_for(dot, cpu)
    return Packing(panel_width(n.extent, words, cpu), words.terms)


def tile_rows(words: Words, cpu: Cpu) -> int:
    return 2 * TILE_SIDE if words.has_tiles else min(6, cpu.vector_bytes // 4)


def panel_width(columns: Size, words: Words, cpu: Cpu) -> int:
    """Six rows of totals, and one of B, take most of the 32 or 16 registers. AMX has two tiles."""
    lanes = cpu.vector_bytes // 4
    return even(columns, lanes * (4 if lanes == 16 and not words.has_tiles else 2), lanes)


def even(extent: Size, most: int, unit: int) -> int:
    """The multiple of `unit` that cuts `extent` into as few blocks as `most` does, and no more."""
    if isinstance(extent, int) and extent > 0:
        most = -(-extent // -(-extent // most))
    return -(-most // unit) * unit


def is_plain(factor: Expr) -> bool:
    """Whether it lies in memory, and is no formula."""
    return isinstance(factor, Load) and not factor.operands


def _cheapest_sweep(kernel: Kernel, lanes: int) -> Sweep:
    factor = kernel.dots[0].factors[1]
    down, across = (
        along_terms(kernel, factor, lanes),
        new_sweep(kernel, kernel.roles.n, lanes, lanes),
    )
    return down if down.cost(factor) + TURN_COST < across.cost(factor) else across


def _stream(kernel: Kernel, cpu: Cpu) -> Stream | None:
    """If there may be few rows, and B lies along a static K."""
    (dot,), (_, m, _, k), lanes = kernel.dots, kernel.roles, cpu.vector_bytes // 4
    is_static = isinstance(k.extent, int) and k.extent > 0 and kernel.split is None
    if not is_static or not sizes.bounds(m.extent)[0] <= FEW_ROWS:
        return None
    words = vector_words(dot, cpu) if is_plain(dot.factors[1]) else FLOATS
    if words is FLOATS:
        if is_plain(dot.factors[1]) and not sizes.proves_le(m.extent, TILE_ROWS):
            return None
        if (sweep := _cheapest_sweep(kernel, lanes)).axis is not k:
            return None
    elif all(isinstance(x, Load) and step_along(x.coords[0], k) == 1 for x in dot.factors):
        sweep = new_sweep(kernel, k, lanes, STEP_VECTORS * lanes * words.terms)
    else:
        return None
    most = int(min(sizes.bounds(m.extent)[1], FEW_ROWS))
    if not sizes.proves_le(min(2 * most - 2, FEW_ROWS) * lanes * words.terms, k.extent):
        return None  # adding up the lanes would take longer than copying B, as measured on a Zen 5
    rows = even(most, TILE_ROWS, 1)
    if most == 1 and sizes.proves_le(k.extent, CACHED_WORDS * words.terms):
        return Stream(1, 1, 1, 4, words, sweep)  # one run of memory is faster to read than several
    columns = 4 if lanes == 16 or rows <= 2 else 2
    return Stream(rows, -(-most // rows) * rows, columns, 2 if rows == 1 else 1, words, sweep)


def _streaming(kernel: Kernel, stream: Stream, lanes: int) -> CpuSchedule:
    batch, m, n, k = kernel.roles
    columns = Span(n, lanes, even(n.extent, STREAMED_COLUMNS, lanes), share=lanes)
    rows = Span(m, 1, int(sizes.bounds(m.extent)[1]))
    spans = (*(Span(axis, 1, 1) for axis in batch), rows, columns, Span(k, 1, k.extent))
    grain = sizes.ceildiv(THREAD_WEIGHTS // lanes, k.extent)
    return CpuSchedule(kernel, spans, stream=stream, grain=grain)
