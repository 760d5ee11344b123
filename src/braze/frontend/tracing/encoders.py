"""Takes apart the ops that `nn.TransformerEncoderLayer` and `nn.MultiheadAttention` call in
inference. Each hides a whole layer from fusion."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.frontend import nodes

aten = torch.ops.aten

_PADDING = 1  # the type of a mask of [batch, key]; others end in [query, key]


def _attention(
    qkv: tuple[Tensor, Tensor, Tensor],
    heads: int,
    inner: tuple[Tensor, Tensor],
    outer: tuple[Tensor, Tensor],
    mask: Tensor | None,
    mask_type: int | None,
    with_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Any number but 0 in the mask hides, and a query that sees no key gives NaN."""
    if qkv[0] is qkv[1] is qkv[2]:
        parts = F.linear(qkv[0], *inner).chunk(3, -1)
    else:
        parts = tuple(map(F.linear, qkv, *(x.chunk(3) for x in inner)))
    q, k, v = (torch.unflatten(x, -1, (heads, -1)).transpose(1, 2) for x in parts)
    hidden = None if mask is None else mask.bool()
    hidden = hidden[:, None, None] if hidden is not None and mask_type == _PADDING else hidden
    weights = None
    if with_weights:
        scores = q / math.sqrt(q.shape[-1]) @ k.mT
        weights = (scores if hidden is None else scores.masked_fill(hidden, -math.inf)).softmax(-1)
        blend = weights @ v
    elif hidden is None:
        blend = F.scaled_dot_product_attention(q, k, v)
    else:
        blend = F.scaled_dot_product_attention(q, k, v, ~hidden)
        blend = torch.where(hidden.all(-1, keepdim=True), math.nan, blend)
    return F.linear(blend.transpose(1, 2).flatten(2), *outer), weights


def _is_usual(x: Tensor, mask: Tensor | None, mask_type: int | None) -> bool:
    """Otherwise eager may have its own result, or its own error."""
    if x.is_nested or x.ndim != 3 or any(nodes.is_constant(n, 0) for n in x.shape):
        return False
    batch, length = x.shape[:2]
    shapes = {0: (length, length), _PADDING: (batch, length)}
    if mask is None or mask_type not in shapes:
        return mask is None or (mask_type == 2 and mask.ndim == 4)
    return mask.shape == shapes[mask_type]


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    op = aten._native_multi_head_attention.default
    q, k, v, _, heads, *weights, mask, wanted, averages, mask_type = nodes.positional(
        op, args, kwargs
    )
    if not (_is_usual(q, mask, mask_type) and q.shape == k.shape == v.shape):
        return NotImplemented
    inner, outer = (weights[0], weights[1]), (weights[2], weights[3])
    result, found = _attention((q, k, v), heads, inner, outer, mask, mask_type, wanted)
    return result, found.mean(1) if found is not None and averages else found


def _encoder_layer(*args: Any, **kwargs: Any) -> Any:
    given = nodes.named(aten._transformer_encoder_layer_fwd.default, args, kwargs)
    x, mask, mask_type = given["src"], given["mask"], given["mask_type"]
    if not _is_usual(x, mask, mask_type):
        return NotImplemented

    def pair(name: str, number: str = "") -> tuple[Tensor, Tensor]:
        return given[f"{name}_weight{number}"], given[f"{name}_bias{number}"]

    def attend(x: Tensor) -> Tensor:
        heads = given["num_heads"]
        return _attention((x, x, x), heads, pair("qkv"), pair("proj"), mask, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = F.gelu if given["use_gelu"] else F.relu
        return F.linear(activation(F.linear(x, *pair("ffn", "_1"))), *pair("ffn", "_2"))

    for block, number in ((attend, "_1"), (feed_forward, "_2")):
        norm = (x.shape[-1:], *pair("norm", number), given["eps"])
        if given["norm_first"]:
            x = block(F.layer_norm(x, *norm)) + x
        else:
            x = F.layer_norm(block(x) + x, *norm)
    return x


ENCODERS: Mapping[Any, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
