"""Reductions with too few rows to fill the device: partial results, and a kernel that finishes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from braze import sizes
from braze.fuse.layouts import coalesced
from braze.hardware import Cpu, Target, Targets
from braze.ir import expr as ex
from braze.ir.expr import Expr, Reduce, Value
from braze.ir.graph import Call, Store
from braze.ir.kernel import Kernel, Launch, Plan, Split, volume
from braze.ir.types import DTYPES
from braze.ir.walk import Rewriter
from braze.sizes import Axis, Size

COLUMNS = 64  # rows that one program takes when they are neighbours in memory
GPU_SHARE = 16384  # elements that one GPU program folds in about the time of a launch
CPU_SHARE = 32768  # and that are worth waking a thread for
CPU_STREAMS = 32  # strided runs that the prefetcher follows at once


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
        if isinstance(step, Call):
            steps.append(step)
            continue
        for kernel in _in_rounds(step.kernel, targets(step.kernel.device)):
            steps.append(step.running(kernel))
            strides.update((s.out, (1,)) for s in kernel.stores if s.out not in strides)
    return replace(plan, steps=tuple(steps), strides=strides)


def _in_rounds(kernel: Kernel, target: Target) -> Iterator[Kernel]:
    if not isinstance(target, Cpu):
        kernel = kernel.flattened(kernel.folded)
    if not _has_one_sweep(kernel) or (chunk := _chunk(kernel, target)) is None:
        yield kernel
        return
    partial, finish = _divided(kernel, chunk)
    yield partial
    yield from _in_rounds(coalesced(finish), target)


def _has_one_sweep(kernel: Kernel) -> bool:
    depths = [kernel.passes[root] for s in kernel.stores if kernel.is_wide(s) for root in s.roots]
    return max(kernel.passes.values()) == 1 and not any(depths) and not kernel.scans


def _chunk(kernel: Kernel, target: Target) -> Size | None:
    """How much of the outermost folded axis a program takes, if not all."""
    rows, length, across = volume(kernel.rows), volume(kernel.folded), kernel.across_rows
    axis = kernel.folded[0]
    extent, inner = sizes.hint(axis.extent), volume(kernel.folded[1:])
    width = min(rows, COLUMNS) if across else 1
    if isinstance(target, Cpu):
        if across and length >= 8 * CPU_STREAMS and rows > COLUMNS:
            chunk = max(1, CPU_STREAMS // inner)
        elif starves(target, rows, length, across):
            chunk = max(1, CPU_SHARE // (1 << (inner * width).bit_length() - 1))
        else:
            return None
        return chunk if chunk < extent else None
    if not starves(target, rows, length, across):
        return None
    parts = min(-(-8 * target.cores * width // rows), length * width // (GPU_SHARE // 2))
    step = max(16, 4096 // (1 << (width - 1).bit_length()))  # so that tiles fill a chunk
    return sizes.maximum(sizes.ceildiv(axis.extent, parts * step), 1) * step


def _divided(kernel: Kernel, chunk: Size) -> tuple[Kernel, Kernel]:
    axis, extents = kernel.folded[0], [axis.extent for axis in kernel.rows]
    part = Axis(max(a.number for a in kernel.axes) + 1, sizes.ceildiv(axis.extent, chunk))
    row, rows = sizes.flatten(kernel.rows, extents), sizes.product(extents)
    offset = part * rows + row if kernel.across_rows else row * part.extent + part
    partials: list[Store] = []

    def from_partials(node: Expr) -> Expr:
        if not isinstance(node, Reduce):
            return node
        name = f"{kernel.stores[0].out.name}.partial{part.number}.{len(partials)}"
        value = Value(name, (rows * part.extent,), DTYPES[node.type], kernel.device)
        partials.append(Store(value, kernel.rows, (offset,), node))
        return Reduce(node.monoid, (part,), ex.load(value, (offset,)))

    rewrite = Rewriter(visit=from_partials)
    finals = tuple(s.rewritten(rewrite) for s in kernel.stores if not kernel.is_wide(s))
    wide = tuple(filter(kernel.is_wide, kernel.stores))
    first = replace(kernel, stores=(*wide, *partials), split=Split(axis, part, chunk))
    return first, Kernel(kernel.rows, (part,), finals)
