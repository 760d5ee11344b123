"""A GPU's `scaled_dot_product_attention`: braze's kernels, and the library as their rival."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from braze import sizes
from braze.errors import InternalError
from braze.frontend import nodes
from braze.frontend.attention import has_boolean_mask
from braze.frontend.tracing.dropout import BACKWARDS, dropping
from braze.ir import expr as ex
from braze.ir.expr import Expr
from braze.ir.graph import Window
from braze.ir.partials import shifted
from braze.ir.rival import AttentionProblem, Rival
from braze.lower.attention.backward import Backward
from braze.lower.attention.dropout import Dropout
from braze.lower.attention.flash import Attention
from braze.lower.attention.heads import Rows, summed_heads
from braze.lower.attention.shares import Share
from braze.lower.attention.sparsity import Banded, Causal, Sparsity, made_infinite
from braze.lower.builder import Coords, Like, Unsupported, View, lazy
from braze.lower.calls import new_call
from braze.lower.graph import Form, Lowering
from braze.lower.random import key_of
from braze.targets.protocol import FlashAttention

# The libraries work in base 2, where a lower score, such as bfloat16's `finfo.min`, becomes -inf.
LOWEST_SCORE = torch.finfo(torch.float32).min * math.log(2)


def _attention(
    lowering: Lowering, node: Node, op: Any, named: Mapping[str, Any], key: Expr | None
) -> Attention:
    b, windows = lowering.b, [named[name] for name in ("query", "key", "value")]
    b.device = windows[0].value.device
    q, k, v = map(lowering.layouts.readable, windows)
    bias = None if named.get("attn_bias") is None else lowering.layouts.readable(named["attn_bias"])
    is_cudnn = "cudnn" in nodes.op_name(op)
    if is_cudnn and bias is not None and bias.shape[:-2] in ((), (1,)) and bias.ndim > 1:
        bias = bias.reshaped((1, 1, *bias.shape[-2:]))  # the other ops are given all four
    if (named["dropout_p"] != 0 and key is None) or named.get("return_debug_mask"):
        raise Unsupported("it has dropout, and no seed")
    flash = b.target.flash
    is_forced = b.options.batch_invariant and key is None
    suits = flash and suit(flash, q, k, v, bias) and (is_forced or q.dtype.itemsize == 2)
    if not (flash and suits and isinstance(named["scale"], float | None)):
        raise Unsupported("braze has no kernel for these operands")
    (queries, width), keys, is_causal = q.shape[2:], k.shape[2], named["is_causal"]
    if is_causal and queries != keys:
        raise Unsupported("the libraries differ in how they align unequal lengths")
    is_shared = bias is not None and not is_causal and not _varies_by_head(bias)
    if is_shared and key is not None:  # by what the backward pass knows too
        is_shared = _is_traced_without_heads(named["attn_bias"])
    skips = is_shared and flash.is_worth_searching(keys)

    scale = 1 / math.sqrt(sizes.hint(width)) if named["scale"] is None else named["scale"]
    q, k, v = map(b.uncopied, (q, k, v))
    is_triangle = is_causal and sizes.hint(keys) > 2 * flash.few_rows
    sparsity: Sparsity | None = Causal(keys) if is_triangle else None
    if bias is not None and skips:
        is_boolean = has_boolean_mask(node)
        if is_boolean and is_cudnn:  # which gets -65504 for False
            bias = b.once(made_infinite, _unexpanded(bias))
        shared = lazy((_unexpanded(bias).shape[0], 1, queries, keys), bias.at)
        if is_boolean:
            sparsity = Banded(b, shared)
        elif sizes.bounds(queries)[1] <= flash.few_rows:  # bounding costs as much as scoring
            sparsity = Banded.beyond_any_score(b, shared, q, scale)
        else:
            sparsity = Banded.beyond_these_scores(b, shared, q, k, scale)

    def score(product: Expr, i: Coords) -> Expr:
        if bias is not None:
            product = ex.where(ex.UNMASKED if skips else ex.FALSE, product, product + bias.at(i))
        masked = ex.where(ex.at_least(i[2], i[3]), product, -math.inf) if is_causal else product
        return ex.where(ex.UNMASKED if is_triangle else ex.FALSE, product, masked)

    dropout = None if key is None else Dropout(key, named["dropout_p"], q.shape[:3])
    return replace(Attention.of(b, (q, k, v), scale, score, sparsity), dropout=dropout)


def suit(flash: FlashAttention, q: View, k: View, v: View, bias: View | None) -> bool:
    """Tracing does not compare the sizes, and the library says what is wrong with them."""
    if any(x.ndim != 4 or 0 in x.shape or x.dtype is not q.dtype for x in (q, k, v, bias or q)):
        return False
    scores, widths = (*q.shape[:3], k.shape[2]), (q.shape[3], v.shape[3])
    return (
        flash.accepts(q.dtype, *widths)
        and all(isinstance(width, int) for width in widths)
        and (k.shape[0], k.shape[3], *k.shape[:3]) == (q.shape[0], q.shape[3], *v.shape[:3])
        and sizes.exact_div(q.shape[1], k.shape[1]) is not None
        and (bias is None or all(n in (1, own) for n, own in zip(bias.shape, scores, strict=True)))
    )


def _varies_by_head(bias: View) -> bool:
    """Such a bias is for positions, and hides little."""
    return any(axis.number == 1 for axis in bias.element.axes)


def _is_traced_without_heads(bias: Window) -> bool:
    return len(bias.shape) < 3 or bias.shape[-3] == 1 or bias.strides[-3] == 0


def _unexpanded(bias: View) -> View:
    varying = {axis.number for axis in bias.element.axes}
    return replace(bias, shape=tuple(n if k in varying else 1 for k, n in enumerate(bias.shape)))


def attend(lowering: Lowering, node: Node, *args: Any, **kwargs: Any) -> Any:
    named = nodes.named(node.target, args, kwargs)
    return _rivalled(
        lowering, node, node.target, named, _attention(lowering, node, node.target, named, None)
    )


def attend_with_dropout(
    lowering: Lowering, node: Node, seed: Window, number: int, op: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Both passes must take the same way, so only what they have in common may decide it."""
    named, key = nodes.named(op, args, kwargs), key_of(lowering.layouts.view(seed), number)
    try:
        attention = _attention(lowering, node, op, named, key)
    except Unsupported:
        return lowering.call(node, op, args, kwargs, None)
    try:
        return _rivalled(lowering, node, op, named, attention)
    except Unsupported as refusal:
        raise InternalError(
            f"one pass of attention with dropout has no kernel: {refusal}"
        ) from None


def _log_total(top: Expr, total: Expr) -> list[Expr]:
    return [ex.where(top <= LOWEST_SCORE, 0, top + ex.apply("log", total))]


def _forward(
    lowering: Lowering, node: Node, named: Mapping[str, Any], attention: Attention
) -> list[Any]:
    """The results after the log-sum-exp are the state of the library's dropout, which is unused."""
    layouts = lowering.layouts
    result, logs = attention.forward(_log_total, LOWEST_SCORE)

    def log_total(i: Coords) -> Expr:
        """As the library has it, which may run the backward pass. One op pads its rows."""
        own = logs.at(i[:3], exists := ex.within(i[2], logs.shape[2]))
        return ex.where(exists, own, math.inf)

    def given(position: int, like: Like) -> Window:
        if position == 0:
            return layouts.claimed(result, like)
        is_logs = position == 1 and 0 not in like.shape
        return layouts.stored(log_total, like) if is_logs else layouts.allocate(like)

    examples = enumerate(node.meta["val"])
    return [given(k, layouts.like(x)) if isinstance(x, torch.Tensor) else x for k, x in examples]


def _backward(
    lowering: Lowering, node: Node, named: Mapping[str, Any], attention: Attention
) -> list[Any]:
    layouts, b = lowering.layouts, lowering.b
    examples = node.meta["val"]
    grad, out, logs = map(
        layouts.readable, (next(iter(named.values())), named["out"], named["logsumexp"])
    )
    likes = list(map(layouts.like, examples[:3]))
    biases = [layouts.like(x) for x in examples[3:] if x is not None]
    scores = (*attention.q.shape[:3], attention.k.shape[2])
    if any(like.shape != scores for like in biases):
        raise Unsupported("the library gives no gradient for a bias that is not expanded")
    shares = [Share(scores, lambda x, i, slope: (i, slope, ex.TRUE), x.dtype) for x in biases]
    rows = Rows(lambda i: shifted(logs.at((*i, 0)[: logs.ndim])))
    grads = Backward(attention, grad, out, rows).gradients(shares)
    found = [
        layouts.claimed(summed_heads(b, x, like.shape), like)
        for x, like in zip(grads, likes, strict=False)
    ]
    found += map(layouts.padded, grads[3:], biases)
    return [*found, None][: len(examples)]


def _rivalled(
    lowering: Lowering, node: Node, op: Any, named: Mapping[str, Any], own: Attention
) -> list[Any]:
    """The results of braze's kernels. The library call that gives the same is added after them."""
    b, results = lowering.b, (_backward if "out" in named else _forward)(lowering, node, named, own)
    if lowering.in_memory(results) != results:
        raise Unsupported("a result has gaps")
    library = new_call(b.origin, op, (), lowering.in_memory(dict(named)), results)
    problem = AttentionProblem(
        q=named["query"].shape,
        v=named["value"].shape,
        has_bias=named.get("attn_bias") is not None,
        skips=isinstance(own.sparsity, Banded),
        has_dropout=own.dropout is not None,
        is_generic="efficient" in nodes.op_name(op),
        trains=not b.inference,
        is_backward="out" in named,
    )
    b.steps.append(Rival(None, library.operands, (), (b.origin,), library=library, problem=problem))
    return results


FORMS: Mapping[Any, Form] = {
    **dict.fromkeys((*BACKWARDS, *BACKWARDS.values()), attend),
    dropping: attend_with_dropout,
}
