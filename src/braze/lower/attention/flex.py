"""`flex_attention`, with the user's score and mask functions inlined.

A GPU's kernels visit only the blocks that the `BlockMask` lists. A CPU's visit all from a row's
first to its last. Where a kernel does not follow the lists exactly, they act as a further mask.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from braze import sizes
from braze.frontend import nodes, unfused_flex
from braze.frontend.attention import log_unit
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply
from braze.ir.graph import Window
from braze.ir.ops import SUM
from braze.ir.partials import shifted
from braze.ir.store import coordinates
from braze.ir.template import SMALLEST_MATRIX_TILE
from braze.ir.types import F64, I32, type_of
from braze.ir.walk import walk
from braze.lower.attention import blocked
from braze.lower.attention.backward import Backward
from braze.lower.attention.flash import Attention
from braze.lower.attention.heads import Heads, Rows, Statistics, is_masked, softmax, summed_heads
from braze.lower.attention.shares import Share
from braze.lower.attention.sparsity import PARTLY_SEEN, WHOLLY_SEEN, Listed, block_kinds
from braze.lower.builder import Coords, Formula, Like, Unsupported, View, checked, lazy
from braze.lower.formulas import Open, opened
from braze.lower.graph import Form, Lowering
from braze.lower.indexing import BAD_INDEX
from braze.lower.scatter import accumulated

SCATTER = "flex_lib.zeros_and_scatter.default"  # how a captured tensor's gradient is traced


class _Scattered(NamedTuple):
    """One point's share in the gradient of a captured tensor."""

    indices: Any
    amount: Any


class _Flex:
    """What both passes share. Scores have the shape [batch, head, query, key]."""

    def __init__(
        self,
        lowering: Lowering,
        qkv: Sequence[Window],
        scale: Any,
        blocks: Sequence[Any],
        score: GraphModule,
        captured: tuple[Sequence[Any], Sequence[Any]],
    ) -> None:
        self._lowering, self._b, self._block = lowering, lowering.b, tuple(blocks[-3:-1])
        tables = [x and lowering.layouts.readable(x) for x in unfused_flex.lists(blocks)]
        self._tables = tuple(x and _with_rank(x, 3 + k % 2) for k, x in enumerate(tables))
        self.q, self.k, self.v = map(lowering.layouts.readable, qkv)
        if any(0 in x.shape for x in qkv) or not isinstance(scale, float | int):
            raise Unsupported("an operand is empty, or the scale is not fixed")
        self.product = Heads(self._b, self.q, self.k).product
        self.dtype, self.scale, self._device = self.q.dtype, scale, qkv[0].value.device
        self.wide = torch.promote_types(self.dtype, torch.float32)
        self.shape = (*self.q.shape[:3], self.k.shape[2])
        places = [torch.int32] * 4
        (self._score,) = nodes.leaves(self.function(score, [self.dtype, *places], captured[0]))
        (self._mask,) = nodes.leaves(self.function(blocks[-1], places, captured[1]))

    def function(self, module: GraphModule, dtypes: Sequence[torch.dtype], captured: Any) -> Any:
        holes = [Like((), (), dtype, self._device) for dtype in dtypes]
        return opened(self._lowering, module, holes, captured, {SCATTER: _scatter})

    def apply(self, function: Open, product: Expr, i: Coords, *extra: Expr) -> Expr:
        """A function of the scaled product and the four coordinates."""
        operands = (product, *(ex.index(c, I32) for c in i), *extra)
        return function.at((), list(map(_constant, operands)))

    def is_seen(self, i: Coords, *, is_visit: bool = False) -> Expr:
        """In a visit to a listed block, the kernel knows whether that is wholly seen."""
        seen: Expr = self._mask.at((), [_constant(ex.index(c, I32)) for c in i])
        if is_visit:
            return ex.UNMASKED | seen
        if not self._tables:
            return seen
        kind = self._b.once(block_kinds, self._tables[:4], self._block, self.shape).at(i)
        return apply("eq", kind, WHOLLY_SEEN) | (apply("eq", kind, PARTLY_SEEN) & seen)

    def share(self, traced: Any, shape: Coords, is_seen: Callable[[Coords], Expr]) -> Share:
        """In a captured tensor of `shape`, from what the joint graph returns for it."""
        indices, amount = traced if isinstance(traced, _Scattered) else ((), traced)
        if len(indices) != len(shape) or any(x.view.shape for x in (*indices, amount)):
            raise Unsupported("a captured tensor is not read one element at a time")

        def update(product: Expr, i: Coords, incoming: Expr) -> tuple[Coords, Expr, Expr]:
            *found, term = (self.apply(x, product, i, incoming) for x in (*indices, amount))
            pairs = zip(found, shape, strict=True)
            place = tuple(checked(index, n, BAD_INDEX, wraps=True) for index, n in pairs)
            return place, term, is_seen(i)

        return Share(shape, update)

    def stored_scores(self) -> tuple[View, View]:
        """The scaled products, and what the user's functions make of them."""
        seen = lazy(self.shape, self.is_seen)  # its steps must not come between the two products
        raw = self.product(self.q, self.k, self.wide, flip_right=True)
        products = lazy(self.shape, lambda i: raw.at(i) * self.scale)

        def score(i: Coords) -> Expr:
            return ex.where(seen.at(i), self._modified(products.at(i), i), -math.inf)

        return products, self._b.compute(self.shape, score, self.wide)

    def fused(self) -> Attention | None:
        flash, qkv = self._b.target.flash, (self.q, self.k, self.v)
        widths = [x.shape[3] for x in qkv]
        if flash is None or not flash.accepts(self.dtype, *widths):
            return None
        if not self._reads_products():
            return None
        listed = self._listed()

        def score(product: Expr, i: Coords) -> Expr:
            seen = self.is_seen(i, is_visit=listed is not None)
            return ex.where(seen, self._modified(product, i), -math.inf)

        return Attention.of(self._b, qkv, self.scale, score, listed)

    def chained(self, statistics: Statistics) -> list[View] | None:
        """The forward pass as a CPU's chain, which visits only the listed stretch of each row."""
        b, qkv = self._b, (self.q, self.k, self.v)
        if not (self._tables and self._reads_products()):
            return None

        def score(product: Expr, i: Coords) -> Expr:
            return ex.where(self.is_seen(i), self._modified(product * self.scale, i), -math.inf)

        try:
            template = blocked.template_for(b, *qkv)
            return blocked.chain(b, qkv, template, score, statistics, self._band())
        except Unsupported:
            return None

    def _band(self) -> blocked.Band:
        b, height, (batch, heads, queries, keys) = self._b, self._block[0], self.shape
        kinds = b.once(block_kinds, self._tables[:4], self._block, self.shape)
        shape = (batch, heads, sizes.ceildiv(queries, height), keys)
        band = blocked.band_of(
            b, lazy(shape, lambda i: kinds.at((*i[:2], i[2] * height, i[3])) > 0)
        )
        return lambda row: band((*row[:2], sizes.floordiv(row[2], height)))

    def _reads_products(self) -> bool:
        """A fused kernel is built around them."""
        product = ex.load(self._score.holes[0], ())
        return product in walk([self._modified(product, coordinates(self.shape))])

    def _modified(self, product: Expr, i: Coords) -> Expr:
        return ex.cast(self.apply(self._score, product, i), type_of(self.wide))

    def _listed(self) -> Listed | None:
        suits = all(
            isinstance(n, int) and n < unfused_flex.NO_BLOCKS and n % SMALLEST_MATRIX_TILE == 0
            for n in self._block
        )
        return Listed(self._tables, self._block, self.shape[2:]) if suits and self._tables else None


def _with_rank(table: View, rank: int) -> View:
    """A table that was made by hand may lack batches and heads, along which it then broadcasts."""
    return (
        table if table.ndim == rank else lazy((*[1] * (rank - table.ndim), *table.shape), table.at)
    )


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
    a = _Flex(lowering, (q, k, v), scale, blocks, score, (score_captured, mask_captured))
    likes = list(map(lowering.layouts.like, node.meta["val"]))
    unit = log_unit(settings)

    def statistics(top: Expr, total: Expr) -> list[Expr]:
        return [(top + apply("log", total)) / unit, top / unit]

    if (fused := a.fused()) is not None:
        return list(map(lowering.layouts.claimed, fused.forward(statistics), likes))
    if (chained := a.chained(statistics)) is not None:
        return list(map(lowering.layouts.claimed, chained, likes))
    weights, top, total = softmax(lowering.b, a.stored_scores()[1], a.dtype)
    results = (
        a.product(weights, a.v, a.dtype).at,
        lambda i: (top.at((*i, 0)) + apply("log", total.at((*i, 0)))) / unit,
        lambda i: top.at((*i, 0)) / unit,
    )
    return list(map(lowering.layouts.stored, results, likes))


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
    b, layouts, unit = lowering.b, lowering.layouts, log_unit(settings)
    a = _Flex(lowering, (q, k, v), scale, blocks, score, (score_captured, mask_captured))
    type, result, logs = type_of(a.wide), layouts.readable(out), layouts.readable(log_total)
    zero = lazy(result.shape, lambda i: ex.const(0, type))
    grad = zero if out_grad is None else layouts.readable(out_grad)
    chained, *rest = a.function(joint, [a.dtype, *[torch.int32] * 4, a.dtype], score_captured)
    *examples, captured = node.meta["val"]
    likes = list(map(layouts.like, examples))

    def natural_log(i: Coords) -> Expr:
        return ex.cast(logs.at(i[:3]), type) * unit

    rows = Rows(lambda i: shifted(natural_log(i)))
    if log_total_grad is not None:
        log_grad = layouts.readable(log_total_grad)
        rows = rows._replace(log_grad=lambda i: ex.cast(log_grad.at(i), type) / unit)

    def summed(x: View, like: Like) -> Window:
        return layouts.claimed(summed_heads(b, x, like.shape), like)

    wanted = [k for k, x in enumerate(captured) if x is not None and rest[4 + k] is not None]
    shapes = {k: layouts.like(captured[k]).shape for k in wanted}
    fused = a.fused()
    is_seen = functools.partial(a.is_seen, is_visit=bool(fused and fused.sparsity))
    shares = [a.share(rest[4 + k], shape, is_seen) for k, shape in shapes.items()]

    def results(grads: Sequence[View], totals: Sequence[View]) -> list[Any]:
        found: list[Window | None] = [None] * len(captured)
        for k, total in zip(wanted, totals, strict=True):
            found[k] = layouts.stored(total.at, layouts.like(captured[k]))
        return [*map(summed, grads, likes), found]

    if fused is not None:

        def slope(product: Expr, i: Coords, incoming: Expr) -> Expr:
            return ex.where(is_seen(i), a.apply(chained, product, i, incoming), 0)

        found = Backward(fused, grad, result, rows, slope).gradients(shares)
        return results(found[:3], found[3:])

    mean = rows.mean(b, grad, result)
    products, scores = a.stored_scores()

    def weight(i: Coords) -> Expr:
        return ex.where(is_masked(natural_log(i)), 0, apply("exp", scores.at(i) - natural_log(i)))

    weights = b.compute(a.shape, weight, a.wide)
    pulls = a.product(grad, a.v, a.wide, flip_right=True)
    incoming = b.compute(a.shape, lambda i: weights.at(i) * (pulls.at(i) - mean.at(i[:3])), a.wide)

    def score_grad(i: Coords) -> Expr:
        slope = a.apply(chained, products.at(i), i, incoming.at(i))
        return ex.where(is_seen(i), slope * a.scale, 0)

    score_grads = b.compute(a.shape, score_grad, a.dtype)
    grads = (
        a.product(score_grads, a.k, a.dtype),
        a.product(score_grads, a.q, a.dtype, flip_left=True),
        a.product(weights, grad, a.dtype, flip_left=True),
    )

    def total(share: Share) -> View:
        def update(i: Coords) -> tuple[Coords, Expr, Expr]:
            place, amount, mask = share.update(products.at(i), i, incoming.at(i))
            return place, ex.cast(amount, type), mask

        if not share.shape:
            return b.fold(SUM, (), a.shape, lambda _, i: ex.where(is_seen(i), update(i)[1], 0))
        start = lazy(share.shape, lambda i: ex.const(0, type))
        return accumulated(b, start, a.shape, update, repeatable=type is not F64)

    return results(grads, list(map(total, shares)))


def _only_returns_scatters(joint: GraphModule) -> bool:
    scatters = [node for node in joint.graph.nodes if nodes.op_name(node.target) == SCATTER]
    return all(user.op == "output" for node in scatters for user in node.users)


def _scatter(
    lowering: Lowering, node: Node, shape: Any, indices: Any, amount: Window
) -> _Scattered:
    return _Scattered(indices, amount)


def _or_unfused(form: Form, unfused: Callable[..., Any]) -> Form:
    def lower(lowering: Lowering, node: Node, *args: Any) -> Any:
        try:
            return form(lowering, node, *args)
        except Unsupported as refusal:
            return lowering.call(node, unfused, (node.target, *args), {}, str(refusal))

    return lower


FORMS: Mapping[Any, Form] = {
    "flex_attention": _or_unfused(forward, unfused_flex.forward),
    "flex_attention_backward": _or_unfused(backward, unfused_flex.backward),
}
