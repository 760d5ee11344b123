"""A CPU's `scaled_dot_product_attention`, as products with a softmax between them.

The forward pass then becomes one kernel, like any attention that is written out by hand. Where
that would lose to the library's kernel, in time or in memory, the library keeps the op.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from braze import sizes
from braze.hardware.blas import has_own_products
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply
from braze.ir.ops import SUM
from braze.lower.attention_tiles import WIDEST_HEAD
from braze.lower.builder import Builder, Coords, Result, Rules, Unsupported, View, lazy
from braze.lower.heads import Heads, is_masked, softmax

aten = torch.ops.aten
RULES = Rules()

ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default

FEWEST_KEYS = 16
LONGEST_CAUSAL = 512  # keys; beyond this the library skips the blocks that are masked
MOST_STORED = 1 << 22  # scores, of which the backward pass holds two arrays


def _scores(
    b: Builder, qkv: Sequence[View], is_causal: bool, mask: View | None, scale: float | None
) -> tuple[Heads, View, float]:
    q, k, v = qkv
    if not has_own_products(b.target, b.options) or any(
        x.dtype is not torch.float32 for x in (*qkv, mask or q)
    ):
        raise Unsupported("braze's products would not be faster")
    if q.shape[0] != k.shape[0] or k.shape != v.shape:  # tracing does not compare them
        raise Unsupported("its operands may differ in size")
    most_keys = sizes.bounds(k.shape[2])[1]
    if most_keys < FEWEST_KEYS or (is_causal and most_keys > LONGEST_CAUSAL):
        raise Unsupported("the library suits this many keys")
    width = q.shape[3]
    if not (isinstance(width, int) and width <= WIDEST_HEAD and isinstance(scale, float | None)):
        raise Unsupported("its heads are wide, or their scale is not fixed")
    heads, factor = Heads(b, q, k), 1 / math.sqrt(width) if scale is None else scale
    products = heads.product(q, k, q.dtype, flip_right=True)

    def score(i: Coords) -> Expr:
        scaled = products.at(i) * factor
        seen = ex.where(ex.at_least(i[2], i[3]), scaled, -math.inf) if is_causal else scaled
        return seen if mask is None else seen + mask.at(i)

    return heads, lazy(products.shape, score), factor


@RULES.lowers(ATTENTION)
def attention(
    b: Builder,
    q: View,
    k: View,
    v: View,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: View | None = None,
    scale: float | None = None,
) -> Sequence[Result]:
    """The second result is each row's log-sum-exp, or 0 if all of it is masked."""
    if dropout != 0:
        raise Unsupported("the library refuses dropout")
    heads, scores, _ = _scores(b, (q, k, v), is_causal, attn_mask, scale)
    weights, top, total = softmax(b, scores, q.dtype)

    def log_total(i: Coords) -> Expr:
        largest = top.at((*i, 0))
        return ex.where(is_masked(largest), 0, largest + apply("log", total.at((*i, 0))))

    logs = b.compute(q.shape[:3], log_total)
    return heads.product(weights, v, q.dtype).at, logs


@RULES.lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(
    b: Builder,
    grad: View,
    q: View,
    k: View,
    v: View,
    out: View,
    logs: View,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: View | None = None,
    scale: float | None = None,
) -> Sequence[Result]:
    if sizes.bounds(sizes.product((*q.shape[:3], k.shape[2])))[1] > MOST_STORED:
        raise Unsupported("its scores would take too much memory")
    heads, scores, factor = _scores(b, (q, k, v), is_causal, attn_mask, scale)
    weights = b.compute(scores.shape, lambda i: apply("exp", scores.at(i) - logs.at(i[:3])))
    v_grad = heads.product(weights, grad, q.dtype, flip_left=True)
    mean = b.reduce(SUM, out.shape, [3], lambda i: out.at(i) * grad.at(i))
    pulls = heads.product(grad, v, q.dtype, flip_right=True)
    score_grads = b.compute(
        scores.shape, lambda i: weights.at(i) * (pulls.at(i) - mean.at(i)) * factor
    )
    q_grad = heads.product(score_grads, k, q.dtype)
    return q_grad.at, heads.product(score_grads, q, q.dtype, flip_left=True).at, v_grad.at
