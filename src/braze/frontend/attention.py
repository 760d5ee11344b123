"""What torch's attention ops mean beyond what their arguments say."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, Node

from braze.frontend import nodes

aten = torch.ops.aten

Judge: TypeAlias = Callable[[torch.device, torch.dtype, Sequence[int], bool], bool]
"""Whether to fuse attention that is written out. It gets the batch, the queries, the keys and the
two widths of a head, and whether there is dropout."""

# Keys of a node's `meta`.
REWRITTEN = "braze_rewritten_attention"  # its operands are not those of eager's call
_BOOLEAN = "braze_boolean_mask"

_ALIGNING = (aten.expand.default, aten.slice.Tensor, aten.constant_pad_nd.default)


def has_boolean_mask(node: Node) -> bool:
    """Whether `scaled_dot_product_attention` made the bias of this op from a boolean mask."""
    if _BOOLEAN in node.meta or not nodes.is_overload(node.target):
        return bool(node.meta.get(_BOOLEAN))
    bias = nodes.named(node.target, node.args, node.kwargs).get("attn_bias")
    while bias is not None and bias.target in _ALIGNING:
        bias = bias.args[0]
    if bias is None or bias.target is not aten.where.self:
        return False
    callers = [nodes.op_name(function) for _, function in bias.meta.get("source_fn_stack", ())]
    callers += bias.meta.get("torch_fn", ())  # which is all that an exported program has
    return any("scaled_dot_product_attention" in name.split(".") for name in callers)


def note_boolean_masks(joint: Graph) -> None:
    """A backward graph gets its bias as an input, which no longer shows how it was made."""
    for node in joint.nodes:
        if nodes.is_builtin(node.target) and "scaled_dot_product" in nodes.op_name(node.target):
            node.meta[_BOOLEAN] = has_boolean_mask(node)


def log_unit(kernel_options: Mapping[str, Any]) -> float:
    """What `flex_attention` multiplies its op's log-sum-exp and largest scores by."""
    is_natural = kernel_options.get("BACKEND") == "FLASH" and _knows_two_bases()
    return 1.0 if is_natural else math.log(2)


@functools.cache
def _knows_two_bases() -> bool:
    """torch 2.11 does not. Later ones tell the base to a function within `flex_attention`."""
    from torch.nn.attention.flex_attention import flex_attention

    inner = filter(inspect.iscode, inspect.unwrap(flex_attention).__code__.co_consts)
    return any("stats_are_log2" in code.co_varnames for code in inner)
