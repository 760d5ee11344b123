"""Takes apart the one op that `nn.TransformerEncoderLayer` is in inference, so that it fuses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.frontend import nodes

_LAYER = torch.ops.aten._transformer_encoder_layer_fwd.default
_MASKS = ((1, 2), (2, 4))  # the type and the rank of a mask by key, and of one by score


def _layer(*args: Any, **kwargs: Any) -> Any:
    given = nodes.named(_LAYER, args, kwargs)
    x, mask, mask_type = given["src"], given["mask"], given["mask_type"]
    is_plain = x.ndim == 3 and not (x.is_nested or any(nodes.is_constant(n, 0) for n in x.shape))
    if not is_plain or (mask is not None and (mask_type, mask.ndim) not in _MASKS):
        return NotImplemented

    def pair(name: str, number: str = "") -> tuple[Tensor, Tensor]:
        return given[f"{name}_weight{number}"], given[f"{name}_bias{number}"]

    def attend(x: Tensor) -> Tensor:
        qkv = torch.unflatten(F.linear(x, *pair("qkv")), -1, (3, given["num_heads"], -1))
        blend = _attention(qkv, mask if mask is None or mask.ndim == 4 else mask[:, None, None])
        return F.linear(blend.transpose(1, 2).flatten(2), *pair("proj"))

    def feed_forward(x: Tensor) -> Tensor:
        wide, form = F.linear(x, *pair("ffn", "_1")), "tanh" if x.is_cuda else "none"  # cuBLAS's
        wide = F.gelu(wide, approximate=form) if given["use_gelu"] else wide.relu()
        return F.linear(wide, *pair("ffn", "_2"))

    for block, number in ((attend, "_1"), (feed_forward, "_2")):
        norm = (x.shape[-1:], *pair("norm", number), given["eps"])
        if given["norm_first"]:
            x = block(F.layer_norm(x, *norm)) + x
        else:
            x = F.layer_norm(block(x) + x, *norm)
    return x


def _attention(qkv: Tensor, mask: Tensor | None) -> Tensor:
    """Any number but 0 in the mask hides, and a query that sees no key gives NaN."""
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    if mask is None:
        return F.scaled_dot_product_attention(q, k, v)
    hidden = mask.bool()
    blend = F.scaled_dot_product_attention(q, k, v, ~hidden)
    return torch.where(hidden.all(-1, keepdim=True), math.nan, blend)


ENCODERS: Mapping[Any, Callable[..., Any]] = {_LAYER: _layer}
