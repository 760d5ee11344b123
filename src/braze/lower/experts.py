"""Grouped products, as of a mixture of experts. The weights of an empty group are never read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from braze import sizes
from braze.frontend import nodes
from braze.ir import expr as ex
from braze.ir.expr import Expr
from braze.ir.graph import Window
from braze.ir.groups import ranges_of
from braze.ir.kernel import Kernel, Roles
from braze.ir.ops import MAX, SUM
from braze.ir.product import element
from braze.ir.types import HALVES, I32, I64
from braze.lower import blocked_groups
from braze.lower.blocked_groups import transposed
from braze.lower.builder import Builder, Coords, Unsupported, View, lazy
from braze.lower.calls import new_call
from braze.lower.graph import Form, Lowering
from braze.lower.products import Formula, new_product
from braze.lower.stages import require_lowerable
from braze.sizes import Axis, Size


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
    require_lowerable(node)
    is_plain = all(x is None for x in (*rest, *more.values())) and isinstance(offs, Window)
    if not is_plain or len(a.shape) != 2 or 0 in (*a.shape, *like.shape):
        raise Unsupported("its groups are not of rows or of terms")
    is_alike = a.value.dtype is weights.value.dtype is like.dtype
    if not (is_alike and like.dtype in (torch.float32, *HALVES) and _fit(a, weights, offs)):
        raise Unsupported("the library refuses these arguments, though tracing did not")
    has_template = b.traits.has_ranges and nodes.is_builtin(node.target)
    is_few = sizes.proves_le(a.shape[0], weights.shape[0])
    by_rows = not has_template if b.options.batch_invariant else is_few
    if by_rows and len(weights.shape) == 3 and weights.strides[1] == 1:
        return _by_rows(lowering, node, *map(lowering.layouts.view, (a, weights, offs)))
    if not has_template:
        multiply = blocked_groups.by_rows if len(weights.shape) == 3 else blocked_groups.by_terms
        found = multiply(b, *map(lowering.layouts.view, (a, weights, offs)))
        return lowering.layouts.stored(found, lowering.layouts.like(like))
    a, weights, offs = lowering.in_memory((a, weights, offs))
    return _by_tiles(lowering, node, (a, weights, offs), Formula({"a": a, "b": weights}), offs)


def gradients(lowering: Lowering, node: Node, *operands: Window) -> list[Window]:
    """Of transformers' op, whose forward pass has checked the sizes."""
    b, layouts = lowering.b, lowering.layouts
    likes, (x, w, ends, grad) = [*map(layouts.like, node.meta["val"])], map(layouts.view, operands)
    b.device = likes[0].device
    require_lowerable(node)
    if 0 in (*x.shape, *w.shape) or not x.dtype is w.dtype is grad.dtype:
        raise Unsupported("its operands are empty, or differ in dtype")
    of_x = blocked_groups.by_rows(b, grad, transposed(w), ends)
    if likes[1].strides[1] == 1:
        turned = blocked_groups.by_terms(b, transposed(grad), x, ends)
        of_weights = transposed(lazy(transposed(w).shape, turned)).at
    else:
        of_weights = lazy(w.shape, blocked_groups.by_terms(b, transposed(x), grad, ends)).at
    return list(map(layouts.stored, (of_x, of_weights), likes))


def scaled_grouped_product(lowering: Lowering, node: Node, *args: Any, **kwargs: Any) -> Window:
    """Of 8-bit floats, in groups of rows, with a scale for each row and each group's column."""
    lowering.b.device = node.meta["val"].device
    named = nodes.named(node.target, *lowering.in_memory((args, kwargs)))
    a, weights, rows, columns, offs = (
        named[x] for x in ("self", "mat2", "scale_a", "scale_b", "offs")
    )
    is_plain = named["bias"] is None and named["scale_result"] is None and offs is not None
    if not (
        lowering.b.traits.has_ranges and is_plain and len(a.shape) + 1 == len(weights.shape) == 3
    ):
        raise Unsupported("its groups are not of rows")
    by_rows = (rows.shape, columns.shape) == (a.shape[:1], weights.shape[::2])
    is_full = rows.value.dtype is torch.float32 and 0 not in (*a.shape, *weights.shape)
    if not (by_rows and is_full and _fit(a, weights, offs)):
        raise Unsupported("its scales are not of rows and columns")
    scales = {
        "rows": replace(rows, shape=(*rows.shape, 1), strides=(*rows.strides, 0)),
        "columns": replace(
            columns,
            shape=(columns.shape[0], 1, columns.shape[1]),
            strides=(columns.strides[0], 0, columns.strides[1]),
        ),
    }
    formula = Formula(
        {"a": a, "b": weights, **scales},
        lambda total, rows, columns: total * rows * columns,
        bool(named["use_fast_accum"]),
    )
    return _by_tiles(lowering, node, tuple(named.values()), formula, offs)


def _fit(a: Window, weights: Window, offs: Window) -> bool:
    has_ends = len(offs.shape) == 1 and offs.value.dtype is torch.int32
    return has_ends and weights.shape[:-1] in ((*offs.shape, a.shape[1]), a.shape[1:])


def _by_tiles(lowering: Lowering, node: Node, args: Any, formula: Formula, ends: Window) -> Window:
    """With a matrix for each group, the groups are of rows. With one, they are of terms."""
    out: Window = lowering.result(node, node.meta["val"])
    a = formula.operands["a"]
    call = new_call(lowering.b.origin, node.target, args, {}, [out])
    extents = (*ends.shape, *out.shape[-2:], a.shape[1])
    group, m, n, k = (Axis(number, extent) for number, extent in enumerate(extents))
    roles, is_of_rows = Roles((group,), m, n, k), len(out.shape) == 2
    factors = [element(formula.operands, name, roles) for name in "ab"]
    product = new_product(call, formula, roles, factors, out)
    rows, (store,) = roles.rows[is_of_rows:], product.kernel.stores
    ranges = ranges_of(ends, m if is_of_rows else k, group)
    kernel = Kernel(rows, (k,), (replace(store, axes=rows),), ranges=ranges)
    windows = {**product.windows, "ends": ends}
    lowering.b.steps.append(replace(product, kernels=(kernel,), windows=windows))
    return out


def _by_rows(lowering: Lowering, node: Node, x: View, w: View, ends: View) -> Window:
    """Each row is a sum over the weights of its own group."""
    b, like, (rows, terms), groups = lowering.b, node.meta["val"], x.shape, w.shape[0]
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
    "transformers.grouped_mm_fallback_backward.default": gradients,
    torch.ops.aten._scaled_grouped_mm.default: scaled_grouped_product,
}
