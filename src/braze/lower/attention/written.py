"""Attention that was written out, in training. `frontend/written_attention.py` has its meaning."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from braze import sizes
from braze.frontend import written_attention
from braze.ir import expr as ex
from braze.ir.expr import Apply, Const, Expr, is_op
from braze.ir.graph import Window
from braze.ir.partials import shifted
from braze.ir.store import coordinates
from braze.ir.walk import walk
from braze.lower.activations import quick_tanh
from braze.lower.attention.backward import Backward
from braze.lower.attention.dropout import Dropout
from braze.lower.attention.flash import Attention
from braze.lower.attention.heads import Rows, is_masked
from braze.lower.attention.shares import Share
from braze.lower.attention.sparsity import Banded, largest_product
from braze.lower.builder import Coords, Like, Unsupported, View, lazy
from braze.lower.formulas import Open, opened
from braze.lower.graph import Form, Lowering
from braze.lower.random import key_of

aten = torch.ops.aten

_SAME_SIZE = ("neg", "round_bf16", "round_f16")


class _Written:
    """What both passes share. The batch of the products is split as that of the `rows` is."""

    def __init__(
        self, lowering: Lowering, qkv: Sequence[Window], rows: Coords, scale: float, drop: Any
    ) -> None:
        self._lowering, self._device = lowering, qkv[0].value.device
        lowering.b.device = self._device
        self._batch = (sizes.product(rows[:-2]), rows[-2])
        q, k, v = (self.split(x) for x in qkv)
        self.shape = (*q.shape[:3], v.shape[2])
        flash = lowering.b.target.flash
        if flash is None or not flash.accepts(q.dtype, q.shape[3], v.shape[3]) or 0 in self.shape:
            raise Unsupported("braze has no kernel for these operands")
        self._flash = flash
        self.attention = Attention.of(lowering.b, (q, _flipped(k), v), scale, lambda x, i: x, None)
        if drop is not None:
            key = key_of(lowering.layouts.view(drop[0]), drop[1])
            self.attention = replace(self.attention, dropout=Dropout(key, drop[2], q.shape[:3]))

    def split(self, x: Window) -> View:
        view = self._lowering.layouts.readable(x).reshaped((*self._batch, *x.shape[1:]))
        return self._lowering.b.uncopied(view)

    def functions(self, module: GraphModule, count: int, captured: Sequence[Any]) -> list[Open]:
        """The results of `module` at each score. It has `count` operands at that same point."""
        layouts = self._lowering.layouts
        holes = module.graph.find_nodes(op="placeholder")[:count]
        given = self._lowering.in_memory(captured)
        found = opened(self._lowering, module, [layouts.like(x.meta["val"]) for x in holes], given)
        return [replace(x, view=x.view.reshaped(self.shape)) for x in found]

    def scored(self, score: Open, *, may_skip: bool) -> Attention:
        """If the function ends with a mask that all heads share, that is searched for tiles."""
        whole = replace(self.attention, score=lambda x, i: _at(score, i, x))
        if not (may_skip and self._flash.is_worth_searching(self.shape[3])):
            return whole
        product, i = _stand_in(score, 0), coordinates(self.shape)
        if (parts := _unmasked(_at(score, i, product), product)) is None:
            return whole
        numbers = {axis.number for axis in parts[1].axes}
        if 1 in numbers or 3 not in numbers:
            return whole
        shape = (self.shape[0] if 0 in numbers else 1, 1, *self.shape[2:])
        reach = _reach(parts[0], product, largest_product(whole.q) * whole.scale)
        sparsity = Banded.beyond(whole.b, View(shape, torch.float32, parts[1]), reach)

        def masked(x: Expr, i: Coords) -> Expr:
            own = _at(score, i, x)
            return ex.where(ex.UNMASKED, (_unmasked(own, x) or (own,))[0], own)

        return replace(whole, score=masked, sparsity=sparsity)


def _flipped(x: View) -> View:
    shape = (*x.shape[:2], x.shape[3], x.shape[2])
    return replace(lazy(shape, lambda i: x.at((*i[:2], i[3], i[2]))), dtype=x.dtype)


def _at(function: Open, i: Coords, *operands: Expr) -> Expr:
    return function.at(i, [functools.partial(lambda x, _: x, x) for x in operands])


def _stand_in(function: Open, position: int) -> Expr:
    hole = function.holes[position]
    return ex.load(hole, (0,) * len(hole.shape))


def _unmasked(score: Expr, product: Expr) -> tuple[Expr, Expr] | None:
    """`score` as a function of `product` and a bias, if it adds one or fills in a constant."""
    free = [product not in walk([x]) for x in score.operands]
    if is_op(score, "add") and free.count(True) == 1:
        return score.operands[free.index(False)], score.operands[free.index(True)]
    if is_op(score, "where") and free[0] and free.count(False) == 1:
        own, filler = score.operands[1:][:: 1 if free[2] else -1]
        if isinstance(filler, Const) and filler.number < 0:
            return own, ex.where(score.operands[0], *(0, filler)[:: 1 if free[2] else -1])
    return None


def _reach(x: Expr, product: Expr, largest: float) -> float:
    """A bound on the magnitude of `x`, given the `largest` of `product`."""
    if x is product or isinstance(x, Const):
        return abs(x.number) if isinstance(x, Const) else largest
    if is_op(x, "mul", *_SAME_SIZE):
        return math.prod(_reach(each, product, largest) for each in x.operands)
    if is_op(x, "div") and isinstance(by := x.operands[1], Const) and by.number:
        return _reach(x.operands[0], product, largest) / abs(by.number)
    floats = (each for each in walk([x]) if each.type is x.type)
    return 1 if is_op(x, "tanh") or x in map(quick_tanh, floats) else math.inf


def _is_linear(x: Expr, unknown: Expr) -> bool:
    """Whether `x` is a multiple of `unknown`. A user's own backward function may give anything."""
    if not isinstance(x, Apply):
        return x is unknown or (isinstance(x, Const) and x.number == 0)
    varying = [each for each in x.operands if unknown in walk([each])]
    if is_op(x, "add", "sub", "where"):
        terms = x.operands[-2:]
        return {*varying} <= {*terms} and all(_is_linear(each, unknown) for each in terms)
    is_scaled = is_op(x, "mul", *_SAME_SIZE) or (is_op(x, "div") and x.operands[1] not in varying)
    return is_scaled and len(varying) == 1 and _is_linear(varying[0], unknown)


def forward(
    lowering: Lowering,
    node: Node,
    q: Window,
    k: Window,
    v: Window,
    scale: float,
    score: GraphModule,
    captured: Sequence[Any],
    drop: Any,
    is_safe: bool,
) -> list[Window]:
    likes = list(map(lowering.layouts.like, node.meta["val"]))
    written = _Written(lowering, (q, k, v), likes[1].shape, scale, drop)
    attention = written.scored(written.functions(score, 1, captured)[0], may_skip=True)

    def statistics(top: Expr, total: Expr) -> list[Expr]:
        return [shifted(top), ex.where(is_masked(top), 0, 1 / total) if is_safe else 1 / total]

    found = attention.forward(statistics, -math.inf if is_safe else None)
    return _as_traced(lowering, found, likes)


def backward(
    lowering: Lowering,
    node: Node,
    grad: Window,
    results: Sequence[Window],
    q: Window,
    k: Window,
    v: Window,
    scale: float,
    score: GraphModule,
    captured: Sequence[Any],
    drop: Any,
    slopes: GraphModule,
    slopes_captured: Sequence[Any],
) -> list[Window]:
    layouts = lowering.layouts
    written = _Written(lowering, (q, k, v), results[1].shape, scale, drop)
    pull, likes = written.split(grad), list(map(layouts.like, node.meta["val"]))
    out = layouts.readable(results[0]).reshaped(pull.shape)
    shift, share = (layouts.readable(x).reshaped(pull.shape[:3]) for x in results[1:])
    slope, *terms = functions = written.functions(slopes, 2, slopes_captured)
    point, holes = coordinates(written.shape), [_stand_in(slope, k) for k in (0, 1)]
    is_linear = all(_is_linear(_at(x, point, *holes), holes[1]) for x in functions)
    attention = written.scored(written.functions(score, 1, captured)[0], may_skip=is_linear)

    def stored(term: Open, like: Like, position: int) -> Share:
        """Terms that are only summed need no more bits than the gradient of the products has."""
        readers = [x for item in node.users if item.args[1] == position for x in item.users]
        is_summed = all(x.target is aten.sum.dim_IntList for x in readers)
        dtype = pull.dtype if is_summed and pull.dtype is torch.bfloat16 else like.dtype
        return Share(written.shape, lambda x, i, dx: (i, _at(term, i, x, dx), ex.TRUE), dtype)

    shares = [stored(x, likes[k], k) for k, x in enumerate(terms, 3)]
    q_grad, k_grad, *rest = Backward(
        attention, pull, out, Rows(shift.at, share.at), lambda x, i, dx: _at(slope, i, x, dx)
    ).gradients(shares, corrects=is_linear)
    return _as_traced(lowering, (q_grad, _flipped(k_grad), *rest), likes)


def _as_traced(lowering: Lowering, views: Sequence[View], likes: Sequence[Like]) -> list[Window]:
    pairs = zip(views, likes, strict=True)
    return [lowering.layouts.claimed(x.reshaped(like.shape), like) for x, like in pairs]


FORMS: Mapping[Any, Form] = {
    written_attention.attention: forward,
    written_attention.attention_backward: backward,
}
