"""Gives attention `is_causal`, or nothing, in the place of a mask that is proven to mean that."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from braze.frontend import nodes, overrides
from braze.frontend.attention import REWRITTEN, has_boolean_mask
from braze.frontend.tensors import outside_tracing
from braze.frontend.tracing.masks.bounds import bounds_of
from braze.frontend.tracing.masks.exact import Unknown

aten = torch.ops.aten

LARGEST_SCALE = 0.49  # below which no two float32 scores are as far apart as `SURELY_HIDDEN`
SURELY_HIDDEN = torch.finfo(torch.bfloat16).min
WIDEST_QUICKER = 128  # head of 16-bit floats, for which braze's kernels search the mask

_MASK_NAMES = {
    getattr(aten, f"_scaled_dot_product_{op}{suffix}").default: mask
    for op, mask in (
        ("cudnn_attention", "attn_bias"),
        ("efficient_attention", "attn_bias"),
        ("flash_attention_for_cpu", "attn_mask"),
    )
    for suffix in ("", "_backward")
}


class _Triangular(NamedTuple):
    """A mask that is 0 up to the diagonal."""

    is_empty: bool  # it is 0 beyond it too
    highest: float  # beyond the diagonal


def drop_masks(module: GraphModule) -> None:
    """Each distinct mask is examined once. Both passes of attention get the same verdict."""
    examined, graph = functools.cache(_examined), module.graph
    for node in [x for op in _MASK_NAMES for x in graph.find_nodes(op="call_function", target=op)]:
        named = nodes.named(node.target, node.args, node.kwargs)
        mask = named[_MASK_NAMES[node.target]]
        if mask is None or not _may_do_without(node, named, mask.meta["val"]):
            continue
        queries, keys = (named[x].meta["val"].shape[2] for x in ("query", "key"))
        if (found := examined(mask, queries, keys)) is None:
            continue
        if not found.is_empty:
            if queries != keys or not _hides(node, named, found.highest):
                continue
            _set(node, named, "is_causal", True)
        _set(node, named, _MASK_NAMES[node.target], None)
        node.meta[REWRITTEN] = True
        nodes.erase_if_unused(mask)


def _may_do_without(node: Node, named: Mapping[str, Any], mask: Tensor) -> bool:
    """What the library would refuse is left for it to refuse."""
    q, k = (named[x].meta["val"] for x in ("query", "key"))
    if (q.ndim, k.ndim, mask.dtype, mask.device) != (4, 4, q.dtype, q.device):
        return False
    scores = (*q.shape[:3], k.shape[2])
    if not all(type(n) is int for n in (*scores[2:], *mask.shape, q.shape[3])):
        return False
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim not in (2, 4) or not all(n == 1 or nodes.is_constant(own, n) for n, own in pairs):
        return False
    if named["dropout_p"] != 0 or named.get("return_debug_mask"):
        return False
    if "efficient" in nodes.op_name(node.target):
        has_gradient = "out" in named and node.meta["val"][3] is not None
        if has_gradient or (q.itemsize == 2 and q.shape[3] <= WIDEST_QUICKER):
            return False
    return not overrides.on_device(node.target, q.device.type)


def _examined(mask: Node, queries: int, keys: int) -> _Triangular | None:
    try:
        low, high = bounds_of(mask, queries, keys)
    except Unknown:
        return None
    with outside_tracing():
        is_zero = (low == 0) & (high == 0)
        if is_zero.all():
            return _Triangular(True, 0)
        if not is_zero[..., 0].all() or queries == 1:
            return None
        return _Triangular(False, high[..., :-1, 1].max().item())


def _hides(node: Node, named: Mapping[str, Any], bias: float) -> bool:
    """Whether no score could outweigh `bias`. cuDNN gets a boolean mask's False as -65504."""
    if bias == -math.inf:
        return True
    q, scale = named["query"].meta["val"], named["scale"]
    if "attn_bias" not in named or q.dtype is torch.float64:
        return False
    scale = q.shape[3] ** -0.5 if scale is None else scale
    is_small = isinstance(scale, float) and abs(scale) < LARGEST_SCALE
    return (bias < 0 and has_boolean_mask(node)) or (bias <= SURELY_HIDDEN and is_small)


def _set(node: Node, named: Mapping[str, Any], name: str, value: Any) -> None:
    if (position := list(named).index(name)) < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)
