"""Sorting, counting and searching.

A GPU sorts a short row by comparing every pair, which is an ordinary reduction.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply, where
from braze.ir.ops import MAX, MIN, SUM
from braze.ir.types import BOOL, I32, I64
from braze.lower.builder import (
    Builder,
    Coords,
    Formula,
    Result,
    Rules,
    Scalar,
    Unsupported,
    View,
    lazy,
    replaced,
    static,
)
from braze.lower.elementwise import common_dtype, element
from braze.lower.pointwise import is_nan
from braze.sizes import Size

aten = torch.ops.aten
RULES = Rules()

LONGEST_RANKED = 256  # elements of a row
# On an H100, a million comparisons take 0.6 us, and ATen's kernels 10 us or 1 to 2 ns for each row.
FEW_COMPARISONS, MOST_COMPARISONS = 2048, 24 << 20  # in one row, or else in all
# The first few of a long row are found in rounds, which each shorten it by one of these factors.
RUNS, MOST_CANDIDATES = (4, 8, 16, 32, 64), 512
ROUND = 8 << 20  # comparisons that take as long as its launches
PER_ELEMENT = 14  # comparisons; for each element of a long row, ATen takes as long as 23


def _key(x: Expr, dtype: torch.dtype) -> Expr:
    """An integer with the order of the stored `x`. NaNs are equal and last, and -0.0 is 0.0."""
    if not x.type.is_float:
        return ex.cast(x, I32) if x.type is BOOL else x
    type = I32 if x.type.bits == I32.bits else I64
    x = ex.rounded(x, dtype)
    size = apply(f"bits_{type.value}", apply("abs", x))
    return where(is_nan(x), MIN.identity(type), where(x < 0, -size, size))


def _ranked(b: Builder, x: View, dim: int, count: Size, descends: bool) -> Sequence[Result]:
    """The first `count` of each row, and their positions. Ties stay in order."""
    if x.ndim == 0 or b.traits.keeps_order:
        raise Unsupported("ATen's kernel is quicker")
    dim %= x.ndim
    length, rows = x.shape[dim], sizes.hint(sizes.product(replaced(x.shape, dim, 1)))
    run = min(RUNS, key=lambda run: _comparisons(rows, length, count, run))
    work, has_rounds = _comparisons(rows, length, count, run), _has_rounds(length, count, run)
    allowed = MOST_COMPARISONS + has_rounds * (4 * ROUND + PER_ELEMENT * sizes.hint(x.numel))
    if work > max(rows * FEW_COMPARISONS, allowed):
        raise Unsupported("its rows are too long to compare every pair")

    def key(i: Coords) -> Expr:
        return _key(x.at(i), x.dtype) if descends else ~_key(x.at(i), x.dtype)

    places = _largest(b, b.compute(x.shape, key), dim, count, run)
    return lambda i: x.at(replaced(i, dim, ex.lookup(places.at(i), length))), places.at


def _has_rounds(length: Size, count: Size, run: int) -> bool:
    if not (isinstance(length, int) and isinstance(count, int)):
        return False
    return max(LONGEST_RANKED, count * run) < length < ex.INT32_LIMIT // 2


def _comparisons(rows: int, length: Size, count: Size, run: int) -> float:
    """Finding a result costs about three for each element."""
    if _has_rounds(length, count, run):
        lengths = sizes.ceildiv(length, run), count * run
        return ROUND + sum(_comparisons(rows, each, count, run) for each in lengths)
    longest, most = sizes.bounds(length)[1], sizes.bounds(count)[1]
    return rows * longest * (longest + 3 * most) if longest <= MOST_CANDIDATES else math.inf


def _largest(b: Builder, keys: View, dim: int, count: Size, run: int) -> View:
    """The positions of the `count` largest of each row.

    In a long row they lie in the `count` runs whose own largest come first.
    """
    length = keys.shape[dim]
    if not _has_rounds(length, count, run):
        return _by_pairs(b, keys, lazy(keys.shape, lambda i: ex.index(i[dim], I32)), dim, count)
    least = MAX.identity(keys.type)

    def member(i: Coords, r: Coords) -> Expr:
        exists = ex.within(place := i[dim] * run + r[0], length)
        return where(exists, keys.at(replaced(i, dim, place), exists), least)

    def candidate(i: Coords) -> Expr:
        exists = (place := places.at(i)) < sizes.hint(length)
        found = keys.at(replaced(i, dim, ex.lookup(where(exists, place, 0), length)))
        return where(exists, found, least)

    def place(i: Coords) -> Expr:
        start = runs.at(replaced(i, dim, sizes.floordiv(i[dim], run))) * run
        return start + ex.index(sizes.mod(i[dim], run), I32)

    tops = b.fold(
        MAX, replaced(keys.shape, dim, sizes.ceildiv(length, run)), [run], member, unrolled=1
    )
    runs, shape = _largest(b, tops, dim, count, run), replaced(keys.shape, dim, count * run)
    places = b.laid_out(lazy(shape, place), order := range(keys.ndim))
    return _by_pairs(b, b.laid_out(lazy(shape, candidate), order), places, dim, count)


def _by_pairs(b: Builder, keys: View, places: View, dim: int, count: Size) -> View:
    """The `places` of the `count` largest keys. Of equal ones, the lower place comes first."""

    def precedes(i: Coords, r: Coords) -> Expr:
        own, other = keys.at(i), keys.at(j := replaced(i, dim, r[0]))
        return ex.cast(where(places.at(j) < places.at(i), own <= other, own < other), I32)

    ranks = b.fold(SUM, keys.shape, [keys.shape[dim]], precedes)

    def holder(i: Coords, r: Coords) -> Expr:
        j = replaced(i, dim, r[0])
        return where(apply("eq", ranks.at(j), ex.index(i[dim], I32)), places.at(j), 0)

    return b.fold(SUM, replaced(keys.shape, dim, count), [keys.shape[dim]], holder)


@RULES.lowers(aten.topk.default)
def topk(
    b: Builder, x: View, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Sequence[Result]:
    return _ranked(b, x, dim, k, largest)


@RULES.lowers(aten.sort.default, aten.sort.stable)
def sort(
    b: Builder, x: View, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> Sequence[Result]:
    return _ranked(b, x, dim, x.shape[dim] if x.ndim else 1, descending)


@RULES.lowers(aten.histc.default)
def histc(b: Builder, x: View, bins: int = 100, min: Scalar = 0, max: Scalar = 0) -> Result:
    """Of integers, which only a GPU takes. Their bins are exact."""
    has_range = isinstance(min, int) and isinstance(max, int) and -(1 << 30) < min < max < 1 << 30
    if b.traits.keeps_order or x.dtype not in (torch.int32, torch.int64) or not has_range:
        raise Unsupported("it is not of integers in a given range")
    if sizes.bounds(x.numel)[1] > LONGEST_RANKED:
        raise Unsupported("it has too many elements to compare each with every bin")
    low, high, flat = static(min), static(max), x.reshaped([x.numel])

    def falls_in(i: Coords, r: Coords) -> Expr:
        n = ex.cast(flat.at(r), I64)
        place = apply("min", apply("quot", (n - low) * bins, high - low), bins - 1)
        return ex.cast((n >= low) & (n <= high) & apply("eq", place, ex.index(i[0])), x.type)

    return b.fold(SUM, [bins], flat.shape, falls_in)


def passed(length: Size, is_past: Callable[[Size], Expr]) -> Expr:
    """How many of a row's first elements satisfy `is_past`, by eager's halving."""
    if (most := sizes.bounds(length)[1]) >= ex.INT32_LIMIT // 2:
        raise Unsupported("its length has no bound")
    start, end = ex.index(0, I32), ex.index(length, I32)
    for _ in range(int(most).bit_length()):
        middle, is_open = apply("shr", start + end, 1), start < end
        goes_on = is_past(ex.lookup(where(is_open, middle, 0), length)) & is_open
        start, end = where(goes_on, middle + 1, start), where(goes_on, end, middle)
    return start


@RULES.lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    b: Builder,
    row: View,
    x: View | Scalar,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: View | None = None,
) -> Formula:
    shape = x.shape if isinstance(x, View) else ()
    fits = row.ndim == 1 or (row.ndim > 1 and row.shape[:-1] == shape[:-1])
    if sorter is not None or not fits or side not in (None, "right", "left" * (not right)):
        raise Unsupported("it has a sorter, or operands that eager refuses")
    dtype = common_dtype([row, x])

    def position(i: Coords) -> Expr:
        wanted = ex.rounded(element(x, i, dtype), dtype)

        def is_past(k: Size) -> Expr:
            seen = ex.rounded(element(row, (*i[:-1], k), dtype), dtype)
            return ~(seen > wanted if right or side == "right" else seen >= wanted)

        return passed(row.shape[-1], is_past)

    return position


@RULES.lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(b: Builder, x: View | Scalar, boundaries: View, **options: bool) -> Formula:
    if boundaries.ndim != 1:
        raise Unsupported("its boundaries are not a vector")
    return searchsorted(b, boundaries, x, **options)  # type: ignore[arg-type]
