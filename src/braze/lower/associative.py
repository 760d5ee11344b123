"""`associative_scan`: one scan kernel for a known monoid, else a loop of doubling steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from braze import sizes
from braze.frontend import nodes
from braze.ir import expr as ex
from braze.ir.expr import Expr
from braze.ir.graph import Window
from braze.ir.ops import MAX, MIN, PRODUCT, SUM, Monoid
from braze.lower.builder import Coords, Formula, Like, Unsupported, View
from braze.lower.control import loop
from braze.lower.formulas import Open, opened
from braze.lower.graph import Form, Lowering
from braze.sizes import Size


def associative_scan(
    lowering: Lowering, node: Node, combine: GraphModule, xs: Sequence[Window], fixed: Sequence[Any]
) -> Any:
    views, likes = (
        list(map(lowering.layouts.readable, xs)),
        list(map(lowering.layouts.like, node.meta["val"])),
    )
    if any(0 in x.shape for x in xs):
        raise Unsupported("an operand is empty")
    length = xs[0].shape[0]
    first, *others = _combiners(lowering, combine, xs, fixed)
    if not others and (monoid := _monoid(first)) is not None:
        running = lowering.b.scan(monoid, views[0].shape, 0, views[0].at)
        return [lowering.layouts.stored(running.at, likes[0])]

    def step(inner: Lowering, state: list[Any], given: list[Any]) -> tuple[Size, Sequence[Any]]:
        """Each element takes in the total that ends `distance` before it."""
        distance, *totals = state
        results, operands = (
            _combiners(inner, combine, totals, given),
            list(map(inner.layouts.readable, totals)),
        )
        after = [
            inner.layouts.stored(_doubled(result, own, operands, distance), Like.of(total))
            for result, own, total in zip(results, operands, totals, strict=True)
        ]
        return sizes.is_less(2 * distance, length), [2 * distance, *after]

    start = [lowering.layouts.copy(x, like.packed()) for x, like in zip(xs, likes, strict=True)]
    distance = lowering.symbols.bounded(1, max(sizes.bounds(length)[1], 1), 1)
    _, *totals = loop(
        lowering, lambda: sizes.is_less(1, length), [1, *start], fixed, step, {0: distance}
    )
    return list(map(lowering.layouts.laid_out, totals, likes))


def _combiners(
    lowering: Lowering, combine: GraphModule, xs: Sequence[Window], fixed: Sequence[Any]
) -> list[Open]:
    rows = [
        Like(x.shape[1:], sizes.dense_strides(x.shape[1:]), x.value.dtype, x.value.device)
        for x in xs
    ]
    return nodes.leaves(opened(lowering, combine, rows * 2, fixed))


def _monoid(result: Open) -> Monoid | None:
    a, b = (View.of(hole).element for hole in result.holes)
    if not result.view.type.is_float:
        return None
    for monoid in (SUM, PRODUCT, MIN, MAX):
        if result.view.element in (ex.apply(monoid.op.name, a, b), ex.apply(monoid.op.name, b, a)):
            return monoid
    return None


def _doubled(result: Open, own: View, operands: Sequence[View], distance: Size) -> Formula:
    def row(x: View, position: Size) -> Formula:
        return lambda coords: x.at((position, *coords))

    def total(i: Coords) -> Expr:
        positions = (sizes.maximum(i[0] - distance, 0), i[0])
        combined = result.at(i[1:], [row(x, p) for p in positions for x in operands])
        return ex.where(ex.at_least(i[0], distance), combined, own.at(i))

    return total


FORMS: Mapping[Any, Form] = {"associative_scan": associative_scan}
