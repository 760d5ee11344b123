"""The schedule of two chained products: three ordinary kernels that share one block of scores."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from braze import sizes
from braze.hardware import Cpu
from braze.ir import expr as ex
from braze.ir.expr import Dot, Reduce, Value
from braze.ir.kernel import Kernel
from braze.ir.ops import MAX, MIN
from braze.ir.store import Store
from braze.ir.tile import Span
from braze.ir.types import I64
from braze.ir.walk import Rewriter
from braze.sizes import Axis, Size
from braze.targets.cpu.products import THREAD_TERMS, even, panel_width, product_schedule
from braze.targets.cpu.schedule import Chain, CpuSchedule

BLOCK_SCORES = 1 << 17  # so that a block stays in the second-level cache
FEWEST_ROWS = 48  # that are worth copying the keys and values into panels for
CHAINS = 2  # accumulators of a row's reductions


def chain_schedule(kernel: Kernel, cpu: Cpu) -> CpuSchedule:
    batch, m, d, n = kernel.roles
    first, second = kernel.dots
    lanes, rows = cpu.vector_bytes // 4, _rows(kernel, cpu)
    pitch = sizes.ceildiv(n.extent, lanes) * lanes + lanes
    scores = Value("scores", (), torch.float32, kernel.device)
    at = (m * pitch + n,)
    held = ex.load(scores, at)

    def product(axis: Axis, dot: Dot, stores: list[Store]) -> CpuSchedule:
        alone = Kernel((*batch, m, axis), dot.over, tuple(stores), template=kernel.template)
        # A stream takes all the terms, and the second product may have only a band of them.
        found = product_schedule(alone, cpu, may_stream=axis is n)
        *_, columns, terms = found.spans
        return replace(found, spans=(*outer, replace(columns, share=0), terms))

    outer = (*(Span(axis, 1, 1) for axis in batch), Span(m, 1, rows))
    weighed = Dot(second.over, held, second.factors[1], second.dtype, second.is_fast)
    rewrite = Rewriter(known={first: held, second: weighed})
    between = [store.rewritten(rewrite) for store in kernel.stores if d not in store.axes]
    between.append(Store(scores, (*batch, m, n), at, rewrite(second.factors[0])))
    unroll = CHAINS if sizes.hint(n.extent) >= CHAINS * lanes else 1
    phases = (
        product(n, first, [Store(scores, (*batch, m, n), at, first)]),
        CpuSchedule(
            Kernel((*batch, m), (n,), tuple(between)),
            (*outer, Span(n, lanes, n.extent)),
            unroll=unroll,
            keeps=True,
        ),
        product(d, weighed, [s.rewritten(rewrite) for s in kernel.stores if d in s.axes]),
    )
    band = Value("band", (), torch.int64, kernel.device) if kernel.visits else None
    finding = [CpuSchedule(_finding(kernel, band), outer)] if band else []
    unit = math.lcm(panel_width(n.extent, cpu), unroll * lanes)
    chain = Chain((*finding, *phases), scores, pitch, band, unit)
    spans = (*outer, Span(d, 1, d.extent), Span(n, 1, n.extent))
    terms = rows * n.extent * (first.over[0].extent + d.extent)
    grain = sizes.ceildiv(THREAD_TERMS, sizes.maximum(terms, 1))
    return CpuSchedule(kernel, spans, chain=chain, grain=grain)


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
    """Of one block: as many as the cache holds the scores of, yet few enough for every core."""
    assert kernel.template is not None
    batch, m, _, n = kernel.roles
    matrices, rows = sizes.hint(sizes.product(a.extent for a in batch)), sizes.hint(m.extent)
    most = min(kernel.template.m, BLOCK_SCORES // max(sizes.hint(n.extent), 1))
    if 0 < matrices < cpu.cores:
        most = min(most, -(-rows // -(-cpu.cores // matrices)))
    return even(m.extent, max(most, FEWEST_ROWS), 12)
