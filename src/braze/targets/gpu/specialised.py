"""The schedule of a product whose warps are specialised. `hopper.py` spells it.

One warp has TMA fetch the factors. Two groups of warps multiply, each for half of a tile's rows,
and leave the rounded results in shared memory. A third group runs the epilogue from there, as a
kernel of its own would, while the others go on to the next tile.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from braze import sizes
from braze.hardware import Gpu
from braze.ir import expr as ex
from braze.ir.expr import Dot, Expr, Load, Value, is_op
from braze.ir.kernel import Kernel, step_within
from braze.ir.product import HEAD_RUN
from braze.ir.store import Store
from braze.ir.tile import Span
from braze.ir.types import HALVES
from braze.ir.walk import Rewriter, walk
from braze.targets.gpu.schedule import GpuSchedule

GROUP = 4  # warps
TEAMS = 2  # groups that multiply
TILES = ((128, 128), (128, 256), (256, 128))
SLICE = 8192  # results that the epilogue takes at a time, and half as many if it holds more of each


def specialised(schedule: GpuSchedule, gpu: Gpu) -> GpuSchedule | None:
    """None, unless its descriptors are both factors, and its epilogue runs along N."""
    kernel, (m, n, k) = schedule.kernel, schedule.mnk
    if len(kernel.dots) != 1 or (m.tile, n.tile) not in TILES or k.block != k.axis.extent:
        return None
    if k.overshoots:
        return None  # TMA would fetch the next group's terms
    (dot,) = kernel.dots
    loads = tuple(ex.load(x.buffer, (x.offset,)) for x in schedule.descriptors)
    are_boxed = dot.factors == loads and {x.buffer.dtype for x in schedule.descriptors} == {
        dot.dtype
    }
    is_tf32 = dot.dtype is torch.float32 and dot.is_fast
    is_taken = dot.dtype in HALVES or (is_tf32 and all(x.inner is k for x in schedule.descriptors))
    if not (are_boxed and is_taken and sizes.proves_le(1, k.axis.extent)):
        return None
    if (result := _result(kernel, dot)) is None or not _runs_along(kernel, dot):
        return None
    staged = Value("staged", (), dot.dtype, kernel.device)
    offset = m.axis * n.axis.extent + n.axis
    rewrite = Rewriter(known={result: ex.load(staged, (offset,))})
    stores = tuple(store.rewritten(rewrite) for store in kernel.stores)
    first = replace(kernel, stores=(Store(staged, kernel.rows, (offset,), result),), split=None)
    second = Kernel(kernel.rows[:-1], (n.axis,), stores, kernel.split, ranges=kernel.ranges)
    if second.dots or any(second.passes[fold] > 1 for fold in second.mix_order):
        return None
    tiles = sum(x.axes >= {m.axis, n.axis} for x in second.loads)
    is_heavy = tiles > 2 or max(second.passes.values()) > 1
    rows, batch = SLICE // n.tile // (1 + is_heavy), schedule.spans[:-3]
    whole = replace(schedule, resident=gpu.cores, shifted=(), registers=None)

    def half(kernel: Kernel, warps: int, *spans: Span) -> GpuSchedule:
        return GpuSchedule(kernel, (*batch, *spans), warps=warps, whole=whole)

    # Beside the smallest tile there are registers for a second group, which hides more loads.
    warps = GROUP * (1 + (m.tile == n.tile and tiles > 1))
    multiplying = half(first, GROUP, replace(m, tile=m.tile // TEAMS), n, k)
    return replace(whole, halves=(multiplying, half(second, warps, replace(m, tile=rows), n)))


def _result(kernel: Kernel, dot: Dot) -> Expr | None:
    """The product with its bias, if it is needed only as rounded to the factors' dtype."""
    if dot.dtype is torch.float32:
        return dot
    after: dict[Expr, None] = {dot: None}
    for node in kernel.nodes:
        if not after.keys().isdisjoint(node.operands):
            after[node] = None
    roundings = (x for x in after if is_op(x, "round_bf16") or is_op(x, "round_f16"))
    result = next((x.operands[0] for x in roundings), kernel.stores[0].body)
    readers = {node for node in kernel.nodes if result in node.operands}
    dtypes = {store.out.dtype for store in kernel.stores if store.body is result}
    is_rounded = readers <= {ex.rounded(result, dot.dtype)} and dtypes <= {dot.dtype}
    # The warps that multiply have registers for a bias, but not for another whole tile.
    beside = (x for x in walk([result], {dot}) if isinstance(x, Load))
    is_light = not any(x.axes.issuperset(kernel.rows[-2:]) for x in beside)
    return result if result in after and is_rounded and is_light else None


def _runs_along(kernel: Kernel, dot: Dot) -> bool:
    n = kernel.roles.n
    accesses = [(x.value, x.coords[0]) for x in kernel.loads if x not in dot.factors]
    accesses += ((store.out, store.coords[0]) for store in kernel.stores)
    return all(step_within(at, n, HEAD_RUN) in (0, 1) for _, at in accesses)
