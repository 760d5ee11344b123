"""Partial results for each program, and a kernel that finishes them.

That serves reductions and scans with too few rows to fill the device, mix-order reductions, and
a product's split-K.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, Fold, Reduce, Scan, Value
from braze.ir.graph import Call
from braze.ir.kernel import Kernel, Launch, Split, planned
from braze.ir.moments import deviation, is_mean, moved, or_from_extremes, undivided
from braze.ir.ops import MAX, MIN, PRODUCT, SUM
from braze.ir.partials import from_partials
from braze.ir.plan import Plan
from braze.ir.product import Product
from braze.ir.store import Store
from braze.ir.types import DTYPES
from braze.ir.walk import walk
from braze.sizes import Axis, Size
from braze.targets.protocol import MOST_PARTS, Target, Targets


def split_reductions(plan: Plan, targets: Targets) -> Plan:
    """The chunks depend on the sizes and the device alone, so results are repeatable."""

    def rounds(launch: Launch) -> tuple[Launch, ...]:
        return tuple(map(launch.running, _in_rounds(launch.kernel, targets(launch.device))))

    steps: list[Launch | Call] = []
    for step in plan.steps:
        if isinstance(step, Product) and (after := step.epilogue) and after.along is not None:
            steps.append(replace(step, epilogue=after._replace(rounds=rounds(after.launch))))
        elif isinstance(step, Call) or step.kernel.dots or step.kernel.ragged is not None:
            steps.append(step)
        else:
            steps += rounds(step)
    return plan.with_steps(steps)


def _in_rounds(kernel: Kernel, target: Target) -> Iterator[Kernel]:
    if kernel.mix_order or target.traits.tiles_have_planes:
        kernel = kernel.flattened(kernel.folded)
    if kernel.mix_order:
        swept = [axis for axis in kernel.rows if axis in kernel.mix_order[0].over]
        batch = [axis for axis in kernel.rows if axis not in swept]
        kernel = replace(kernel, rows=(*batch, *swept)).flattened(swept)
        share = target.reductions.rows_per_program(kernel)
        chunk = None if sizes.proves_le(kernel.rows[-1].extent, share) else share
    elif _only_scans(kernel, target) and (chunk := target.reductions.chunk(kernel)) is not None:
        yield from _scanned_in_parts(kernel, chunk)
        return
    else:
        chunk = target.reductions.chunk(kernel) if _has_one_sweep(kernel, target) else None
    if chunk is None:
        yield kernel
        return
    partial, finish = divided(kernel, chunk)
    yield partial
    if sizes.bounds(finish.folded[0].extent)[0] > MOST_PARTS:
        yield from _in_rounds(finish.coalesced(), target)
    else:
        yield finish.coalesced()


def _has_one_sweep(kernel: Kernel, target: Target) -> bool:
    """A variance needs no second one, since each chunk can take it about its own mean."""
    passes = kernel.passes
    later = [deviation(n) for n in kernel.nodes if isinstance(n, Reduce) and passes[n] > 1]
    if later and not (target.traits.splits_variances and all(later)):
        return False
    swept = [root for store in kernel.stores if kernel.is_wide(store) for root in store.roots]
    swept += (pair[0] for pair in later if pair)
    return any(passes.values()) and not any(passes[x] for x in swept) and not kernel.scans


def _only_scans(kernel: Kernel, target: Target) -> bool:
    """Whether its folds are independent scans, of rows so few that reading them twice pays."""
    folds = [node for node in kernel.nodes if isinstance(node, Fold)]
    inner = walk(fold.arg for fold in folds)
    if not folds or any(kernel.passes.values()) or any(isinstance(node, Fold) for node in inner):
        return False
    if any(fold.monoid is PRODUCT and fold.type.is_float for fold in folds):
        return False  # one chunk may underflow and the next overflow, which would make NaN
    rows, length = planned(kernel.rows, kernel.folded, kernel.across_rows)
    few = target.reductions.starves(2 * rows, length, kernel.across_rows)
    return few and len(kernel.folded) == 1 and all(map(kernel.is_wide, kernel.stores))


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
    across = kernel.mix_order or kernel.template or kernel.dots or kernel.across_rows
    offset = part * rows + row if across else row * part.extent + part
    return split, offset, rows * part.extent


def divided(kernel: Kernel, chunk: Size) -> tuple[Kernel, Kernel]:
    """A kernel whose programs each reduce one `chunk`, and the kernel that finishes them."""
    axis, kept = kernel.folded[0], kernel.rows
    if kernel.mix_order:
        axis, kept = kernel.rows[-1], (*kernel.rows[:-1], *kernel.folded)
    split, offset, length = _partition(kernel, axis, kept, chunk)
    part = split.part
    late = [s for s in kernel.stores if axis not in s.axes]
    partials: list[Store] = []

    count, exact = replace(kernel, split=split).terms, undivided(kernel)
    later = (n for n in kernel.nodes if isinstance(n, Reduce) and kernel.passes[n] > 1)
    pairs = [(*pair, n.over) for n in later if (pair := deviation(n))]
    centred = {x for x, _, _ in pairs}
    off_centre = {x for x, r, over in pairs if not is_mean(r, Reduce(SUM, over, x))}

    @functools.cache
    def stored(node: Expr) -> Expr:
        name = f"{late[0].out.name}.partial{part.number}.{len(partials)}"
        value = Value(name, (length,), DTYPES[node.type], kernel.device)
        partials.append(Store(value, kept, (offset,), node))
        return ex.load(value, (offset,))

    def term(total: Reduce) -> Expr:
        n = ex.index(count, total.type)
        if (pair := deviation(total)) is not None and pair[0] in centred:
            x, r = pair
            mean = Reduce(SUM, total.over, x) / n
            squares = Reduce(SUM, total.over, (x - mean) * (x - mean))
            drift = Reduce(SUM, total.over, x - mean)
            share = moved(stored(squares), n, stored(mean), r, stored(drift))
            if x not in off_centre:
                return share
            extremes = [stored(Reduce(monoid, total.over, x)) for monoid in (MIN, MAX)]
            return or_from_extremes(share, stored(mean), extremes, r)
        is_for_mean = total.monoid is SUM and total.arg in centred and total not in exact
        return stored(total / n) * n if is_for_mean else stored(total)

    rewrite = from_partials(axis, part, term)
    finals = tuple(store.rewritten(rewrite) for store in late)
    early = (store for store in kernel.stores if axis in store.axes)
    first = replace(kernel, stores=(*early, *partials), split=split)
    return first, Kernel(kept, (part,), finals)
