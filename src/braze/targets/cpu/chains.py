"""The schedule of chained products: ordinary kernels that share one block of scores.

A gradient's chain begins with two products, whose results lie side by side in each row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from braze import sizes
from braze.hardware import Cpu
from braze.ir import expr as ex
from braze.ir.expr import Dot, Expr, Reduce, Value
from braze.ir.kernel import Kernel
from braze.ir.ops import MAX, MIN
from braze.ir.store import Store
from braze.ir.tile import Span
from braze.ir.types import I64
from braze.ir.walk import Rewriter, walk
from braze.sizes import Axis, Size
from braze.targets.cpu.products import THREAD_TERMS, even, panel_width, product_schedule, tile_rows
from braze.targets.cpu.schedule import Chain, CpuSchedule, turned_loads
from braze.targets.cpu.words import words_for

FEWEST_ROWS = 48  # that are worth copying the keys and values into panels for
TURNED_KEYS = 64  # of a mask, that are transposed at a time
CHAINS = 2  # accumulators of a row's reductions


def chain_schedule(kernel: Kernel, cpu: Cpu) -> CpuSchedule:
    batch, m, d, n = kernel.roles
    *firsts, second = kernel.dots
    lanes, rows = cpu.vector_bytes // 4, _rows(kernel, cpu)
    length = sizes.ceildiv(n.extent, lanes) * lanes
    pitch, scores = len(firsts) * length + lanes, Value("scores", (), torch.float32, kernel.device)
    places = {first: (m * pitch + k * length + n,) for k, first in enumerate(firsts)}
    known: dict[Expr, Expr] = {first: ex.load(scores, at) for first, at in places.items()}
    at = places[firsts[0]]

    def product(axis: Axis, dot: Dot, stores: list[Store]) -> CpuSchedule:
        alone = Kernel((*batch, m, axis), dot.over, tuple(stores), template=kernel.template)
        # A stream takes all the terms, and the second product may have only a band of them.
        found = product_schedule(alone, cpu, may_stream=axis is n)
        *_, columns, terms = found.spans
        spans = (*outer, replace(columns, share=0), terms)
        return replace(found, spans=spans, prefetches=axis is d)  # the scores are in the cache

    outer = (*(Span(axis, 1, 1) for axis in batch), Span(m, 1, rows))
    weighed = Dot(second.over, known[firsts[0]], second.factors[1], second.dtype, second.is_fast)
    rewrite = Rewriter(known=dict(known))
    between = [store.rewritten(rewrite) for store in kernel.stores if d not in store.axes]
    between.append(Store(scores, (*batch, m, n), at, rewrite(second.factors[0])))
    results = [store for store in kernel.stores if d in store.axes]
    known[second] = weighed
    for spare, node in enumerate(_of_rows(results, second, d), -lanes):  # after the row's scores
        place = ((m + 1) * pitch + spare,)
        between.append(Store(scores, (*batch, m), place, rewrite(node)))
        known[node] = ex.load(scores, place)
    middle = _between(kernel, between, outer, lanes)
    phases = (
        *(product(n, x, [Store(scores, (*batch, m, n), places[x], x)]) for x in firsts),
        middle,
        product(d, weighed, [s.rewritten(Rewriter(known=known)) for s in results]),
    )
    band = Value("band", (), torch.int64, kernel.device) if kernel.visits else None
    finding = [CpuSchedule(_finding(kernel, band), outer)] if band else []
    unit = math.lcm(panel_width(n.extent, words_for(second, cpu), cpu), middle.unroll * lanes)
    chain = Chain((*finding, *phases), scores, pitch, band, unit)
    spans = (*outer, Span(d, 1, d.extent), Span(n, 1, n.extent))
    terms = rows * n.extent * (sum(first.over[0].extent for first in firsts) + d.extent)
    grain = sizes.ceildiv(THREAD_TERMS, sizes.maximum(terms, 1))
    return CpuSchedule(kernel, spans, chain=chain, grain=grain)


def _between(
    chain: Kernel, stores: Sequence[Store], outer: Sequence[Span], lanes: int
) -> CpuSchedule:
    """The gradients of keys and values reduce nothing, and read a mask down its columns."""
    batch, m, _, n = chain.roles
    points = Kernel((*batch, m, n), (), tuple(stores))
    if turned_loads(points, m) and not any(isinstance(node, Reduce) for node in points.nodes):
        spans = (*outer, Span(n, lanes, TURNED_KEYS))
        return CpuSchedule(points, spans, prefetches=True, transposed=m)
    unroll = CHAINS if sizes.hint(n.extent) >= CHAINS * lanes else 1
    rows = Kernel((*batch, m), (n,), tuple(stores))
    return CpuSchedule(rows, (*outer, Span(n, lanes, n.extent)), unroll=unroll, keeps=True)


def _of_rows(results: Sequence[Store], second: Dot, d: Axis) -> list[Expr]:
    """What the results need of the reductions along their rows, such as a softmax's divisor."""
    wide = (x for x in walk([s.body for s in results], {second}) if d in x.axes)
    narrow = dict.fromkeys(x for node in wide for x in node.operands if d not in x.axes)
    return [x for x in narrow if any(isinstance(node, Reduce) for node in walk([x]))]


def _finding(kernel: Kernel, band: Value) -> Kernel:
    """Each row visits one stretch of keys. The rest are masked, so a block may take more."""
    (visit,), (batch, m, _, _) = kernel.visits, kernel.roles
    first = ex.cast(Rewriter({visit.step: 0})(visit.tile), I64)
    count = ex.cast(visit.count, I64)
    ends = (
        Reduce(MIN, (m,), ex.where(count > 0, first, MIN.identity(I64))),
        Reduce(MAX, (m,), ex.where(count > 0, first + count, 0)),
    )
    return Kernel(batch, (m,), tuple(Store(band, batch, (k,), x) for k, x in enumerate(ends)))


def _rows(kernel: Kernel, cpu: Cpu) -> Size:
    """Of one block: their scores fill half of the cache at most, and every core has a block."""
    assert kernel.template is not None
    batch, m, _, n = kernel.roles
    matrices, rows = sizes.hint(sizes.product(a.extent for a in batch)), sizes.hint(m.extent)
    scores = max(sizes.hint(n.extent), 1) * (len(kernel.dots) - 1)
    most = min(kernel.template.m, cpu.l2_bytes // 8 // scores)
    if 0 < matrices < cpu.cores:
        most = min(most, -(-rows // -(-cpu.cores // matrices)))
    unit = tile_rows(words_for(kernel.dots[0], cpu), cpu)
    return even(m.extent, max(most, FEWEST_ROWS), math.lcm(unit, 4))
