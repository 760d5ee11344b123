"""Keeps cuDNN from differentiating attention by a plan that was made for other strides.

torch 2.11 looks that plan up by the queries, keys, values and arguments, but builds the strides of
the incoming gradient into it. So a call is wrong if an earlier one of the process, even an eager
one, had a gradient in another layout. Where braze's layout may differ from eager's, the gradient
gets the result's layout, and the plan a key that no eager call has.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from braze.frontend import nodes, storage
from braze.frontend.attention import REWRITTEN

aten = torch.ops.aten

_BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)  # laid out as in eager


def keep_plans_apart(joint: Graph, *, eager_random: bool) -> None:
    """The key differs in the last bits of the chance of dropout, on which the passes must agree."""
    roots = storage.Roots()
    for node in joint.find_nodes(op="call_function", target=_BACKWARD):
        named = nodes.named(_BACKWARD, node.args, node.kwargs)
        grad, out, chance = named["grad_out"], named["out"], named["dropout_p"]
        is_eagers = roots[grad].target in _PRODUCTS and REWRITTEN not in node.meta
        if is_eagers or (chance and eager_random):
            continue
        node.update_arg(0, _laid_out(grad, out, node))
        for each in (node, named["logsumexp"].args[0]) if chance else (node,):
            position = nodes.argument_names(each.target).index("dropout_p")
            each.update_arg(position, chance * (1 - 2**-22) if chance else -0.0)


def _laid_out(x: Node, like: Node, before: Node) -> Node:
    example = like.meta["val"]
    if storage.same_layout(x.meta["val"], example):
        return x
    with example.fake_mode:
        empty, filled = torch.empty_like(example), torch.empty_like(example)
    target = nodes.insert(before, aten.empty_like.default, (like,), empty)
    return nodes.insert(before, aten.copy.default, (target, x), filled)
