"""Attention within sequences that lie end to end, as those of a jagged nested tensor do.

Operands have the shape [token, head, column]. Each token sees a stretch of the other side's.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from braze import sizes
from braze.frontend import nodes
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply, where
from braze.ir.ops import SUM
from braze.ir.rival import AttentionProblem
from braze.ir.types import I32
from braze.lower.attention.backward import Backward
from braze.lower.attention.flash import Attention
from braze.lower.attention.heads import Rows, is_masked, summed_heads
from braze.lower.attention.sdpa import suit
from braze.lower.attention.sparsity import Stretches
from braze.lower.builder import Builder, Coords, Unsupported, View, lazy
from braze.lower.graph import Form, Lowering
from braze.sizes import Size

aten = torch.ops.aten

_UNSUPPORTED = ("seqused_k", "alibi_slopes", "block_table", "return_debug_mask", "dropout_p")

Window = tuple[int | None, int | None]  # how far before its own place a token sees, and after it


def _by_head(x: View) -> View:
    if x.ndim != 3:
        raise Unsupported("its sequences are not jagged")
    shape = (1, x.shape[1], x.shape[0], x.shape[2])
    return replace(lazy(shape, lambda i: x.at((i[2], i[1], i[3]))), dtype=x.dtype)


def _by_token(x: View) -> View:
    shape = (x.shape[2], x.shape[1], x.shape[3])
    return replace(lazy(shape, lambda i: x.at((0, i[1], i[0], i[2]))), dtype=x.dtype)


def _stretches(
    b: Builder, own: View, other: View, lengths: tuple[Size, Size], window: Window
) -> tuple[View, View]:
    """For each token, the first that it sees and their end. Both rise from token to token.

    `own` and `other` are the offsets of the two sides, whose sequences are aligned at their ends.
    """
    count = own.shape[0] - 1

    def has_ended(i: Coords, r: Coords) -> Expr:
        return ex.cast(ex.cast(own.at((r[0] + 1,)), I32) <= ex.index(i[0], I32), I32)

    sequence = b.fold(SUM, lengths[:1], [count], has_ended)

    def end(i: Coords, is_last: bool) -> Expr:
        def offset(offsets: View, step: int) -> Expr:
            number = apply("min", sequence.at(i) + step, ex.index(count, I32))
            return ex.cast(offsets.at((ex.lookup(number, count + 1),)), I32)

        first, last = offset(other, 0), offset(other, 1)
        found = last if is_last else first
        if (reach := window[is_last]) is not None:
            place = ex.index(i[0], I32) + last - offset(own, 1)
            found = _within(place + (reach + 1 if is_last else -reach), first, last)
        return _within(found, ex.const(0, I32), ex.index(lengths[1], I32))  # offsets are data

    first = b.compute(lengths[:1], lambda i: end(i, False))
    return first, b.compute(lengths[:1], lambda i: end(i, True))


def _within(x: Expr, low: Expr, high: Expr) -> Expr:
    return apply("min", apply("max", x, low), high)


def _attention(lowering: Lowering, named: Mapping[str, Any], *, is_backward: bool) -> Attention:
    b, read = lowering.b, lowering.layouts.readable
    b.device = named["query"].value.device
    q, k, v = (_by_head(read(named[name])) for name in ("query", "key", "value"))
    offsets = [read(named[f"cum_seq_{side}"]) for side in "qk"]
    reaches = [named[f"window_size_{side}"] for side in ("left", "right")]
    flash, scale = b.target.flash, named["scale"]
    suits = flash and suit(flash, q, k, v, None) and q.dtype.itemsize == 2
    if not (flash and suits and isinstance(scale, float | None)):
        raise Unsupported("braze has no kernel for these operands")
    are_plain = all(x.ndim == 1 and x.dtype is torch.int32 for x in offsets)
    are_fixed = all(isinstance(x, int | None) and (x or 0) < 1 << 30 for x in reaches)
    if any(map(named.get, _UNSUPPORTED)) or not (are_plain and are_fixed):
        raise Unsupported("braze has no kernel for these arguments")
    if offsets[0].shape != offsets[1].shape or sizes.hint(offsets[0].shape[0]) < 2:
        raise Unsupported("its offsets may differ in number")
    problem = AttentionProblem(
        q=q.shape, v=v.shape, is_jagged=True, trains=not b.inference, is_backward=is_backward
    )
    if not flash.beats_library(problem, absorbs=False):
        raise Unsupported("the library is faster")

    left, right = (None if x is None or x < 0 else x for x in reaches)
    right, lengths = 0 if named["is_causal"] else right, (q.shape[2], k.shape[2])
    sides = [b.once(_stretches, *offsets, lengths, (left, right))]
    if is_backward:
        sides.append(b.once(_stretches, *offsets[::-1], lengths[::-1], (right, left)))

    def score(product: Expr, i: Coords) -> Expr:
        (first, end), key = (x.at(i[2:3]) for x in sides[0]), ex.index(i[3], I32)
        return where(ex.UNMASKED | ((key >= first) & (key < end)), product, -math.inf)

    scale = 1 / math.sqrt(sizes.hint(q.shape[3])) if scale is None else scale
    return Attention.of(b, (q, k, v), scale, score, Stretches(sides))


def forward(lowering: Lowering, node: Node, *args: Any, **kwargs: Any) -> list[Any]:
    """The results after the log-sum-exp are the state of the library's dropout, which is unused."""
    layouts, named = lowering.layouts, nodes.named(node.target, args, kwargs)
    likes = list(map(layouts.like, node.meta["val"]))
    result, logs = _attention(lowering, named, is_backward=False).forward(
        lambda top, total: [where(is_masked(top), math.inf, top + apply("log", total))]
    )
    found = _by_token(result), logs.reshaped(likes[1].shape)
    return [*map(layouts.claimed, found, likes), *map(layouts.allocate, likes[2:])]


def backward(lowering: Lowering, node: Node, *args: Any, **kwargs: Any) -> list[Any]:
    b, layouts, named = lowering.b, lowering.layouts, nodes.named(node.target, args, kwargs)
    attention = _attention(lowering, named, is_backward=True)
    grad, out = (_by_head(layouts.readable(named[name])) for name in ("grad_out", "out"))
    logs = layouts.readable(named["logsumexp"])
    grads = Backward(attention, grad, out, Rows(logs.at)).gradients()
    return [
        layouts.claimed(_by_token(summed_heads(b, x, (1, heads, tokens, width))), like)
        for x, like in zip(grads, map(layouts.like, node.meta["val"]), strict=True)
        for tokens, heads, width in [like.shape]
    ]


FORMS: Mapping[Any, Form] = {
    aten._flash_attention_forward.default: forward,
    aten._flash_attention_backward.default: backward,
}
