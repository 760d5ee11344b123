"""Partial results for each program, and a kernel that finishes them.

That serves reductions and scans with too few rows to fill the device, and reductions that cross
the rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from braze import sizes
from braze.fuse.layouts import coalesced
from braze.hardware import Cpu, Target, Targets
from braze.ir import expr as ex
from braze.ir.expr import Expr, Fold, Reduce, Scan, Value
from braze.ir.graph import Call, Store
from braze.ir.kernel import Kernel, Launch, Plan, Split, planned, volume
from braze.ir.ops import PRODUCT
from braze.ir.types import DTYPES
from braze.ir.walk import Rewriter, walk
from braze.sizes import Axis, Size

COLUMNS = 64  # rows that one program takes when they are neighbours in memory
GPU_SHARE = 16384  # elements that one GPU program folds in about the time of a launch
CPU_SHARE = 32768  # and that are worth waking a thread for
CPU_STREAMS = 32  # strided runs that the prefetcher follows at once
MOST_PARTS = 1024  # that one kernel finishes
CPU_ROWS = 64  # that one program adds up across, one after another


def holds_totals(target: Target, columns: Sequence[Axis], totals: int) -> bool:
    """Whether a program has room for a row and that many totals for each of its columns."""
    width = sizes.bounds(sizes.product(axis.extent for axis in columns))[1]
    if isinstance(target, Cpu):
        return width * totals <= 1 << 17  # on the stack
    return width <= 16384 and sizes.power_of_two(int(width)) * (totals + 2) <= 3 * 16384


def starves(target: Target, rows: int, length: int, across: bool) -> bool:
    """Whether folding `length` elements for each of `rows` leaves much of the device idle."""
    width = min(rows, COLUMNS) if across else 1
    programs = -(-rows // max(width, 1))
    if isinstance(target, Cpu):
        return programs < 2 * target.cores and length * width > 2 * CPU_SHARE
    return programs < 2 * target.cores and length * width > 2 * GPU_SHARE * max(1, programs // 32)


def split_reductions(plan: Plan, targets: Targets) -> Plan:
    """The chunks depend on the sizes and the device alone, so results are repeatable."""
    strides = dict(plan.strides)
    steps: list[Launch | Call] = []
    for step in plan.steps:
        if isinstance(step, Call) or step.kernel.template is not None:
            steps.append(step)
            continue
        for kernel in _in_rounds(step.kernel, targets(step.kernel.device)):
            steps.append(step.running(kernel))
            strides.update((s.out, (1,)) for s in kernel.stores if s.out not in strides)
    return replace(plan, steps=tuple(steps), strides=strides)


def _in_rounds(kernel: Kernel, target: Target) -> Iterator[Kernel]:
    if kernel.crossing or not isinstance(target, Cpu):
        kernel = kernel.flattened(kernel.folded)
    if kernel.crossing:
        kernel = kernel.flattened(kernel.rows)
        chunk = _rows_per_program(kernel, target)
    elif _only_scans(kernel, target) and (chunk := _chunk(kernel, target)) is not None:
        yield from _scanned_in_parts(kernel, chunk)
        return
    else:
        chunk = _chunk(kernel, target) if _has_one_sweep(kernel) else None
    if chunk is None:
        yield kernel
        return
    partial, finish = _divided(kernel, chunk)
    yield partial
    if sizes.bounds(finish.folded[0].extent)[0] > MOST_PARTS:
        yield from _in_rounds(coalesced(finish), target)
    else:
        yield coalesced(finish)


def _has_one_sweep(kernel: Kernel) -> bool:
    return any(kernel.passes.values()) and not kernel.revisits and not kernel.scans


def _only_scans(kernel: Kernel, target: Target) -> bool:
    """Whether its folds are independent scans, of rows so few that reading them twice pays."""
    folds = [node for node in kernel.nodes if isinstance(node, Fold)]
    inner = walk(fold.arg for fold in folds)
    if not folds or any(kernel.passes.values()) or any(isinstance(node, Fold) for node in inner):
        return False
    if any(fold.monoid is PRODUCT and fold.type.is_float for fold in folds):
        return False  # one chunk may underflow and the next overflow, which would make NaN
    rows, length = planned(kernel.rows, kernel.folded, kernel.across_rows)
    few = starves(target, 2 * rows, length, kernel.across_rows)
    return few and len(kernel.folded) == 1 and all(map(kernel.is_wide, kernel.stores))


def _chunk(kernel: Kernel, target: Target) -> Size | None:
    """How much of the outermost folded axis a program takes, if not all."""
    axis, across = kernel.folded[0], kernel.across_rows
    rows, length = planned(kernel.rows, kernel.folded, across)
    inner = max(1, volume(kernel.folded[1:]))
    width = min(rows, COLUMNS) if across else 1
    if isinstance(target, Cpu):
        if across and length >= 8 * CPU_STREAMS and rows > COLUMNS:
            chunk = max(1, CPU_STREAMS // inner)
        elif starves(target, rows, length, across):
            chunk = max(1, CPU_SHARE // (1 << (inner * width).bit_length() - 1))
        else:
            return None
        return chunk if chunk * inner < length else None
    if not starves(target, rows, length, across):
        return None
    parts = min(
        -(-8 * target.cores * width // rows), length * width // (GPU_SHARE // 2), MOST_PARTS
    )
    step = max(16, 4096 // sizes.power_of_two(width))  # so that tiles fill a chunk
    return sizes.maximum(sizes.ceildiv(axis.extent, parts * step), 1) * step


def _rows_per_program(kernel: Kernel, target: Target) -> Size | None:
    """A polynomial of the row count, so each call fills the device whatever the first one had."""
    rows = kernel.rows[0].extent
    if isinstance(target, Cpu):
        share = sizes.maximum(sizes.ceildiv(rows, 2 * target.cores), CPU_ROWS // 4)
        chunk = sizes.minimum(share, CPU_ROWS)
    else:
        width = sizes.power_of_two(volume(kernel.folded))
        # Whole tiles fill a chunk, since this is a multiple of the height that they will get.
        step = max(16 if kernel.across_rows else 4, 4096 // width if width <= 128 else 1)
        programs = target.cores * _resident_programs(width)
        chunk = sizes.maximum(sizes.ceildiv(rows, programs * step), 1) * step
    return None if sizes.proves_le(rows, chunk) else chunk


def _resident_programs(width: int) -> int:
    """How many programs that each keep totals of this width one multiprocessor runs at once."""
    if width > 512:
        return 1 if width > 4096 else 2
    return 3072 // width if width > 128 else 4


def _scanned_in_parts(kernel: Kernel, chunk: Size) -> tuple[Kernel, Kernel, Kernel]:
    """The total of each chunk; the running totals of those; and each chunk's scan after that."""
    split, offset, length = _partition(kernel, kernel.folded[0], kernel.rows, chunk)
    part, name = split.part, kernel.stores[0].out.name
    totals: list[Store] = []
    running: list[Store] = []

    def continued(node: Expr) -> Expr:
        if not isinstance(node, Scan):
            return node
        kind = ((length,), DTYPES[node.type], kernel.device)
        own, so_far = (Value(f"{name}.{what}{len(totals)}", *kind) for what in ("part", "parts"))
        totals.append(Store(own, kernel.rows, (offset,), Reduce(node.monoid, node.over, node.arg)))
        scan = Scan(node.monoid, (part,), ex.load(own, (offset,)))
        running.append(Store(so_far, (*kernel.rows, part), (offset,), scan))
        follows = ex.at_least(part, 1)
        before = ex.load(so_far, (sizes.substitute(offset, {part: part - 1}),), follows)
        return ex.where(follows, ex.apply(node.monoid.op.name, before, node), node)

    last = replace(kernel.rewritten({}, continued), split=split)
    return replace(last, stores=tuple(totals)), Kernel(kernel.rows, (part,), tuple(running)), last


def _partition(
    kernel: Kernel, axis: Axis, kept: Sequence[Axis], chunk: Size
) -> tuple[Split, Size, Size]:
    """The split of `axis`, the offset of a partial result, and how many of those there are."""
    split = kernel.split_along(axis, chunk)
    part, extents = split.part, [a.extent for a in kept]
    row, rows = sizes.flatten(kept, extents), sizes.product(extents)
    across = kernel.crossing or kernel.across_rows
    offset = part * rows + row if across else row * part.extent + part
    return split, offset, rows * part.extent


def _divided(kernel: Kernel, chunk: Size) -> tuple[Kernel, Kernel]:
    crosses = bool(kernel.crossing)
    axis, kept = (kernel.rows[0], kernel.folded) if crosses else (kernel.folded[0], kernel.rows)
    split, offset, length = _partition(kernel, axis, kept, chunk)
    part = split.part
    late = [s for s in kernel.stores if axis not in s.axes]
    partials: list[Store] = []

    def from_partials(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or axis not in node.over:
            return node
        name = f"{late[0].out.name}.partial{part.number}.{len(partials)}"
        value = Value(name, (length,), DTYPES[node.type], kernel.device)
        partials.append(Store(value, kept, (offset,), node))
        return Reduce(node.monoid, (part,), ex.load(value, (offset,)))

    rewrite = Rewriter(visit=from_partials)
    finals = tuple(store.rewritten(rewrite) for store in late)
    early = (store for store in kernel.stores if axis in store.axes)
    first = replace(kernel, stores=(*early, *partials), split=split)
    return first, Kernel(kept, (part,), finals)
