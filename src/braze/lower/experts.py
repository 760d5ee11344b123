"""Grouped products with few rows for each group, as when a mixture of experts decodes.

Each row is a sum over the weights of its own group, so those of the other groups are never read.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr
from braze.ir.graph import Window
from braze.ir.ops import MAX, SUM
from braze.ir.types import HALVES, I32, I64
from braze.lower.builder import Builder, Coords, Unsupported, View
from braze.lower.graph import Form, Lowering
from braze.lower.stages import require_lowerable
from braze.sizes import Size


def grouped_product(
    lowering: Lowering,
    node: Node,
    a: Window,
    weights: Window,
    offs: Any = None,
    *rest: Any,
    **more: Any,
) -> Window:
    b, like = lowering.b, node.meta["val"]
    b.device = like.device
    if not b.traits.streams_groups:
        raise Unsupported("braze has no lowering for it")
    require_lowerable(node)
    is_plain = all(x is None for x in (*rest, *more.values())) and isinstance(offs, Window)
    if not is_plain or (len(a.shape), len(weights.shape)) != (2, 3) or 0 in (*a.shape, *like.shape):
        raise Unsupported("its groups are not of rows")
    x, w, ends = map(lowering.layouts.view, (a, weights, offs))
    (rows, terms), groups = x.shape, w.shape[0]
    is_alike = x.dtype is w.dtype is like.dtype and x.dtype in (torch.float32, *HALVES)
    if not is_alike or ends.shape != (groups,) or w.shape[1] != terms:
        raise Unsupported("the library refuses these arguments, though tracing did not")
    if not sizes.proves_le(rows, groups):
        raise Unsupported("its groups may have enough rows to share their weights")
    if weights.strides[1] != 1:
        raise Unsupported("its weights do not lie along its sums")
    x, owners = b.laid_out(x, (0, 1)), _owners(b, ends, rows)

    def term(i: Coords, r: Coords) -> Expr:
        group = ex.lookup(ex.cast(ex.apply("max", owners.at(i[:1]), 0), I64), groups)
        return x.at((i[0], r[0])) * w.at((group, r[0], i[1]))

    totals = b.fold(SUM, (rows, w.shape[2]), [terms], term)
    return lowering.layouts.stored(
        lambda i: ex.where(owners.at(i[:1]) < 0, 0, totals.at(i)), lowering.layouts.like(like)
    )


def _owners(b: Builder, ends: View, rows: Size) -> View:
    """For each row the last group that has it, or -1. The groups are slices, as Python's are."""

    def bound(group: Size, exists: Expr = ex.TRUE) -> Expr:
        end = ex.cast(ex.where(exists, ends.at((group,), exists), 0), I64)
        return ex.where(end < 0, end + ex.index(rows), end)

    def owner(i: Coords, r: Coords) -> Expr:
        row, (group,) = ex.index(i[0]), r
        has = (bound(group - 1, ex.at_least(group, 1)) <= row) & (row < bound(group))
        return ex.where(has, ex.index(group, I32), -1)

    return b.laid_out(b.fold(MAX, [rows], ends.shape, owner), (0,))


FORMS: Mapping[Any, Form] = {
    torch.ops.aten._grouped_mm.default: grouped_product,
    "transformers.grouped_mm_fallback.default": grouped_product,  # what it traces for float32
}
