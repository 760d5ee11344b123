"""A CPU's `scaled_dot_product_attention`, which holds a block of whole rows of scores.

The forward pass is one chain, and the backward pass is products with kernels between them. Where
that would lose to the library's kernel, in time or in memory, the library keeps the op.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Dot, Expr, Load, Reduce, apply
from braze.ir.kernel import Kernel, Launch, step_along
from braze.ir.ops import MAX, SUM
from braze.ir.partials import shifted
from braze.ir.store import Store, coordinates, only_axes
from braze.ir.template import Template
from braze.lower.attention.heads import Heads, is_masked
from braze.lower.builder import Builder, Coords, Result, Rules, Unsupported, View, lazy
from braze.sizes import Axis
from braze.targets.protocol import FEWEST_KEYS, WIDEST_HEAD

aten = torch.ops.aten
RULES = Rules()

LONGEST_CAUSAL = 512  # keys; beyond this the library skips the blocks that are masked
MOST_STORED = 1 << 22  # scores, of which the backward pass holds two arrays


def _checked(
    b: Builder, qkv: Sequence[View], is_causal: bool, mask: View | None, scale: float | None
) -> tuple[Template, float]:
    """The forward pass's template, and the scale."""
    q, k, v = qkv
    template = b.target.blocked_chain(q.dtype, b.options)
    if template is None or any(x.dtype is not q.dtype for x in (k, v, mask or q)):
        raise Unsupported("braze's products would not be faster")
    scores = (*q.shape[:3], k.shape[2])
    dims = zip(reversed(mask.shape if mask else ()), reversed(scores), strict=False)
    broadcasts = (mask is None or mask.ndim in (2, 4)) and all(n in (1, own) for n, own in dims)
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]) or k.shape != v.shape or not broadcasts:
        raise Unsupported("its operands may differ in size")  # tracing does not compare them
    most_keys = sizes.bounds(k.shape[2])[1]
    if most_keys < FEWEST_KEYS or (is_causal and most_keys > LONGEST_CAUSAL):
        raise Unsupported("the library suits this many keys")
    width = q.shape[3]
    if not (isinstance(width, int) and width <= WIDEST_HEAD and isinstance(scale, float | None)):
        raise Unsupported("its heads are wide, or their scale is not fixed")
    return template, 1 / math.sqrt(width) if scale is None else scale


def _score(scaled: Expr, i: Coords, is_causal: bool, mask: View | None) -> Expr:
    seen = ex.where(ex.at_least(i[2], i[3]), scaled, -math.inf) if is_causal else scaled
    return seen if mask is None else seen + mask.at(i)


def _in_rows(b: Builder, x: View) -> View:
    """`x` as a load of evenly spaced rows and columns. It is copied only if it must be."""
    if any(not isinstance(n, int) and sizes.hint(n) == 1 for n in x.shape):
        raise Unsupported("one of its sizes may be broadcast")
    source = b.uncopied(x)
    if isinstance(load := source.element, Load) and not load.operands:
        strides = b.strides.get(load.value)
        places = [sizes.recombine(sizes.dot(load.coords, strides))] if strides else load.coords
        axes = only_axes(coordinates(x.shape)[2:])
        if all(step_along(at, axis) is not None for at in places for axis in axes):
            return source
    return b.laid_out(x, range(4))


@RULES.lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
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
    template, factor = _checked(b, (q, k, v), is_causal, attn_mask, scale)
    group, (_, _, queries, width) = Heads(b, q, k).group, q.shape
    q, k, v = (_in_rows(b, x) for x in (q, k, v))
    extents = (*k.shape[:2], group * queries, width, k.shape[2], width)
    batch, head, m, d, n, c = (Axis(number, extent) for number, extent in enumerate(extents))
    member, query = sizes.unflatten(m, (group, queries))
    row, key = (batch, head * group + member, query), (batch, head, n)

    product = Dot((c,), q.at((*row, c)), k.at((*key, c)), q.dtype, False)
    score = _score(product * factor, (*row, n), is_causal, attn_mask)
    top = Reduce(MAX, (n,), score)
    power = apply("exp", score - shifted(top))
    total = Reduce(SUM, (n,), power)
    weight = ex.where(is_masked(top), 0, power * (1 / total))
    result = Dot((n,), weight, v.at((*key, d)), q.dtype, False)
    log_total = ex.where(is_masked(top), 0, top + apply("log", total))
    stores = (
        Store(b.value(q.shape, q.dtype), (batch, head, m, d), (*row, d), result),
        Store(b.value(q.shape[:3], q.dtype), (batch, head, m), row, log_total),
    )
    b.steps.append(Launch((Kernel(stores[0].axes, (n,), stores, template=template),), (b.origin,)))
    return [View.of(store.out) for store in stores]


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
    heads, (_, factor) = Heads(b, q, k), _checked(b, (q, k, v), is_causal, attn_mask, scale)
    products = heads.product(q, k, q.dtype, flip_right=True)
    scores = lazy(
        products.shape, lambda i: _score(products.at(i) * factor, i, is_causal, attn_mask)
    )
    weights = b.compute(scores.shape, lambda i: apply("exp", scores.at(i) - logs.at(i[:3])))
    v_grad = heads.product(weights, grad, q.dtype, flip_left=True)
    mean = b.reduce(SUM, out.shape, [3], lambda i: out.at(i) * grad.at(i))
    pulls = heads.product(grad, v, q.dtype, flip_right=True)
    score_grads = b.compute(
        scores.shape, lambda i: weights.at(i) * (pulls.at(i) - mean.at(i)) * factor
    )
    q_grad = heads.product(score_grads, k, q.dtype)
    return q_grad.at, heads.product(score_grads, q, q.dtype, flip_left=True).at, v_grad.at
