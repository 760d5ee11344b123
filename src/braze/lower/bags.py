"""Embedding bags on a GPU. A CPU's are ATen's, which has kernels of its own for each width."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Check, Expr, Ragged, apply, where
from braze.ir.ops import Fault
from braze.ir.types import I64
from braze.lower.builder import Builder, Coords, Result, Rules, Shape, Unsupported, View, checked
from braze.lower.indexing import BAD_ROW
from braze.lower.segments import Slices, sorted_sum
from braze.lower.sorting import passed
from braze.sizes import Axis, Size

aten = torch.ops.aten
RULES = Rules()

SUM, MEAN, MAX = range(3)  # modes
LONGEST_BAG = 12  # on average; on Hopper, even bags of 10 take 0.45 of ATen's time, uneven ones 1.2
BAD_OFFSETS = Fault(RuntimeError, "the offsets of an embedding bag must rise within its indices")


@RULES.lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    b: Builder,
    table: View,
    ids: View,
    offsets: View,
    by_frequency: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    weights: View | None = None,
    has_last_offset: bool = False,
    padding: Size = -1,
) -> Sequence[Result]:
    """The bags, the bag of each index, and each bag's size. The last bag ends with the indices."""
    if b.traits.keeps_order or mode not in (SUM, MEAN) or not ids.ndim == offsets.ndim == 1:
        raise Unsupported("it is not a sum or a mean on a GPU")
    bags, (count,) = b.like.shape[0], ids.shape
    if sizes.hint(count) > LONGEST_BAG * sizes.hint(bags):
        raise Unsupported("ATen's kernel is as quick for long bags")

    def span(bag: Size) -> tuple[Expr, Expr]:
        """Where a bag starts, and its length."""
        has_next, start = ex.within(bag + 1, bags), ex.cast(offsets.at([bag]), I64)
        end = where(has_next, ex.cast(offsets.at([bag + 1], has_next), I64), ex.index(count))
        is_bad = (start < 0) | (end < start) | (end > ex.index(count))
        return start, ex.check(where(is_bad, 0, end - start), is_bad, BAD_OFFSETS)

    def total(i: Coords, counts: bool = False) -> Expr:
        step, (start, length) = Axis(len(i), count), span(i[0])
        is_taken = ex.index(step) < (length.arg if isinstance(length, Check) else length)
        place = [ex.lookup(where(is_taken, start + ex.index(step), 0), count)]
        is_kept = is_taken & apply("ne", ex.cast(ids.at(place), I64), ex.index(padding))
        if counts:
            return Ragged.sum(step, length, ex.cast(is_kept, I64))
        row = checked(where(is_taken, ex.cast(ids.at(place), I64), 0), table.shape[0], BAD_ROW)
        term = table.at((row, i[1]), is_kept) * (1 if weights is None else weights.at(place))
        return Ragged.sum(step, length, where(is_kept, term, 0))

    def mean(i: Coords) -> Expr:
        return sums.at(i) / ex.cast(apply("max", lengths.at(i[:1]), 1), table.type)

    def owner(i: Coords) -> Expr:
        begun = passed(bags, lambda bag: ex.cast(offsets.at([bag]), I64) <= ex.index(i[0]))
        return apply("max", begun - 1, 0)

    def length(i: Coords) -> Expr:
        exists = ex.within(i[0], bags)
        return where(exists, lengths.at([sizes.minimum(i[0], bags - 1)]), 0)

    sums = b.compute(b.like.shape, total)
    lengths = b.compute([bags], lambda i: span(i[0])[1] if padding == -1 else total(i, True))
    return mean if mode == MEAN else sums.at, owner, length, lambda i: ex.const(0, I64)


@RULES.lowers(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    b: Builder,
    grad: View,
    ids: View,
    offsets: View,
    bags: View,
    bag_sizes: View,
    largest: View,
    rows: Size,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: View | None,
    padding: Size = -1,
) -> View:
    """`bags` has the bag of each index. A CPU's forward pass may leave it empty."""
    if by_frequency or mode == MAX or bags.shape != ids.shape or 0 in ids.shape:
        raise Unsupported("it is not a plain sum or mean of bags that are known")

    def update(i: Coords) -> tuple[Shape, Expr, Expr]:
        known = apply("max", ex.cast(bags.at(i[:1]), I64), 0)
        bag = ex.lookup(apply("min", known, ex.index(grad.shape[0] - 1)), grad.shape[0])
        term = grad.at((bag, i[1])) * (1 if weights is None else weights.at(i[:1]))
        if mode == MEAN:
            term /= ex.cast(bag_sizes.at([bag]), grad.type)
        counts = apply("ne", ex.cast(ids.at(i[:1]), I64), ex.index(padding))
        return (checked(ids.at(i[:1]), rows, BAD_ROW), i[1]), term, counts

    slices = Slices.of(b.like.shape, (ids.numel, grad.shape[1]), update)
    if b.traits.keeps_order or not slices.is_worth_sorting:
        raise Unsupported("ATen's kernel is as quick for it")
    return sorted_sum(b, View(b.like.shape, grad.dtype, ex.const(0, grad.type)), slices)
