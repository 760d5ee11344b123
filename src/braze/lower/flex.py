"""`flex_attention` as products, with the user's score and mask functions fused between them.

Every score is computed, and as in eager only the mask's function decides what is seen.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from braze.frontend import nodes
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply
from braze.ir.graph import Window
from braze.ir.ops import SUM
from braze.ir.types import I32, type_of
from braze.lower.builder import Coords, Formula, Like, Unsupported, View, checked, lazy
from braze.lower.formulas import Open, opened
from braze.lower.graph import Form, Lowering
from braze.lower.heads import Heads, is_masked, softmax
from braze.lower.indexing import BAD_INDEX
from braze.lower.scatter import accumulated

LN2 = math.log(2)
SCATTER = "flex_lib.zeros_and_scatter.default"  # how a captured tensor's gradient is traced


class _Scattered(NamedTuple):
    """One point's share in the gradient of a captured tensor."""

    indices: Any
    amount: Any


class _Attention:
    """What both passes share. Scores have the shape [batch, head, query, key]."""

    def __init__(
        self,
        lowering: Lowering,
        qkv: Sequence[Window],
        scale: Any,
        mask: GraphModule,
        captured: Any,
    ) -> None:
        self._lowering, self._b = lowering, lowering.b
        self.q, self.k, self.v = map(lowering.layouts.readable, qkv)
        if any(0 in x.shape for x in qkv) or not isinstance(scale, float | int):
            raise Unsupported("an operand is empty, or the scale is not fixed")
        self.product = Heads(self._b, self.q, self.k).product
        self.dtype, self.scale, self._device = self.q.dtype, scale, qkv[0].value.device
        self.wide = torch.promote_types(self.dtype, torch.float32)
        self.shape = (*self.q.shape[:3], self.k.shape[2])
        (self._mask,) = nodes.leaves(self.function(mask, [torch.int32] * 4, captured))
        self._products = self.product(self.q, self.k, self.wide, flip_right=True)

    def function(self, module: GraphModule, dtypes: Sequence[torch.dtype], captured: Any) -> Any:
        holes = [Like((), (), dtype, self._device) for dtype in dtypes]
        return opened(self._lowering, module, holes, captured, {SCATTER: _scatter})

    def apply(self, function: Open, i: Coords, *extra: Expr) -> Expr:
        """A function of the score and the four coordinates."""
        operands = (self._products.at(i) * self.scale, *(ex.index(c, I32) for c in i), *extra)
        return function.at((), list(map(_constant, operands)))

    def is_seen(self, i: Coords) -> Expr:
        seen: Expr = self._mask.at((), [_constant(ex.index(c, I32)) for c in i])
        return seen

    def scores(self, module: GraphModule, captured: Any) -> View:
        dtypes = [self.dtype, *[torch.int32] * 4]
        (modified,) = nodes.leaves(self.function(module, dtypes, captured))

        def score(i: Coords) -> Expr:
            value = ex.cast(self.apply(modified, i), type_of(self.wide))
            return ex.where(self.is_seen(i), value, -math.inf)

        return self._b.compute(self.shape, score, self.wide)


def _constant(element: Expr) -> Formula:
    return lambda coords: element


def forward(
    lowering: Lowering,
    node: Node,
    q: Window,
    k: Window,
    v: Window,
    score: GraphModule,
    blocks: Sequence[Any],
    scale: Any,
    settings: Any,
    score_captured: Sequence[Any] = (),
    mask_captured: Sequence[Any] = (),
) -> Any:
    b, a = lowering.b, _Attention(lowering, (q, k, v), scale, blocks[-1], mask_captured)
    weights, top, total = softmax(b, a.scores(score, score_captured), a.dtype)
    results = (
        a.product(weights, a.v, a.dtype).at,
        lambda i: (top.at((*i, 0)) + apply("log", total.at((*i, 0)))) / LN2,
        lambda i: top.at((*i, 0)) / LN2,
    )
    return list(map(lowering.layouts.stored, results, map(lowering.layouts.like, node.meta["val"])))


def backward(
    lowering: Lowering,
    node: Node,
    q: Window,
    k: Window,
    v: Window,
    out: Window,
    log_total: Window,
    out_grad: Window | None,
    log_total_grad: Window | None,
    score: GraphModule,
    joint: GraphModule | None,
    blocks: Sequence[Any],
    scale: Any,
    settings: Any,
    score_captured: Sequence[Any] = (),
    mask_captured: Sequence[Any] = (),
) -> Any:
    if joint is None or not _only_returns_scatters(joint):
        raise Unsupported("the gradient of a captured tensor is not one plain scatter")
    b, a = lowering.b, _Attention(lowering, (q, k, v), scale, blocks[-1], mask_captured)
    type, scores = type_of(a.wide), a.scores(score, score_captured)
    result, logs = lowering.layouts.readable(out), lowering.layouts.readable(log_total)
    zero = lazy(result.shape, lambda i: ex.const(0, type))
    grad = zero if out_grad is None else lowering.layouts.readable(out_grad)
    log_grad = None if log_total_grad is None else lowering.layouts.readable(log_total_grad)

    def weight(i: Coords) -> Expr:
        shift = ex.cast(logs.at(i[:3]), type) * LN2
        return ex.where(is_masked(shift), 0, apply("exp", scores.at(i) - shift))

    weights = b.compute(a.shape, weight, a.wide)
    weight_grads = a.product(grad, a.v, a.wide, flip_right=True)
    mean = b.reduce(SUM, result.shape, [3], lambda i: result.at(i) * grad.at(i))

    def modified_grad(i: Coords) -> Expr:
        centred = weight_grads.at(i) - mean.at(i)
        if log_grad is not None:
            centred += ex.cast(log_grad.at(i[:3]), type) / LN2
        return weights.at(i) * centred

    incoming = b.compute(a.shape, modified_grad, a.wide)
    chained, *rest = a.function(joint, [a.dtype, *[torch.int32] * 4, a.dtype], score_captured)

    def at(function: Open, i: Coords) -> Expr:
        return a.apply(function, i, incoming.at(i))

    score_grads = b.compute(
        a.shape, lambda i: ex.where(a.is_seen(i), at(chained, i) * a.scale, 0), a.dtype
    )
    grads = (
        a.product(score_grads, a.k, a.dtype),
        a.product(score_grads, a.q, a.dtype, flip_left=True),
        a.product(weights, grad, a.dtype, flip_left=True),
    )

    def summed(x: View, example: torch.Tensor) -> Window:
        like = lowering.layouts.like(example)
        shared = like.shape[0] != x.shape[0]  # keys and values that serve the whole batch
        return lowering.layouts.stored(
            (b.reduce(SUM, x.shape, [0], x.at) if shared else x).at, like
        )

    def captured_grad(share: Any, example: torch.Tensor | None) -> Window | None:
        if share is None or example is None:
            return None
        like = lowering.layouts.like(example)
        indices, amount = share if isinstance(share, _Scattered) else ((), share)
        if len(indices) != len(like.shape) or any(x.view.shape for x in (*indices, amount)):
            raise Unsupported("a captured tensor is not read one element at a time")
        if not indices:
            return lowering.layouts.stored(
                b.fold(SUM, (), a.shape, lambda _, i: at(amount, i)).at, like
            )

        def update(i: Coords) -> tuple[Coords, Expr, Expr]:
            pairs = zip(indices, like.shape, strict=True)
            place = tuple(checked(at(index, i), n, BAD_INDEX, wraps=True) for index, n in pairs)
            return place, at(amount, i), a.is_seen(i)

        start = lazy(like.shape, lambda i: ex.const(0, type_of(like.dtype)))
        return lowering.layouts.stored(
            accumulated(b, start, a.shape, update, repeatable=False).at, like
        )

    *examples, captured = node.meta["val"]
    return [*map(summed, grads, examples), list(map(captured_grad, rest[4:], captured))]


def _only_returns_scatters(joint: GraphModule) -> bool:
    scatters = [node for node in joint.graph.nodes if nodes.op_name(node.target) == SCATTER]
    return all(user.op == "output" for node in scatters for user in node.users)


def _scatter(
    lowering: Lowering, node: Node, shape: Any, indices: Any, amount: Window
) -> _Scattered:
    return _Scattered(indices, amount)


FORMS: Mapping[Any, Form] = {
    "flex_attention": forward,
    "flex_attention_backward": backward,
}
