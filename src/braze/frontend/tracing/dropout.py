"""Gives both passes of attention with dropout one seed, so that braze's kernels draw one mask."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from braze.frontend import checkpoints, nodes, overrides

aten = torch.ops.aten

BACKWARDS = {
    getattr(aten, name).default: getattr(aten, f"{name}_backward").default
    for name in (f"_scaled_dot_product_{x}_attention" for x in ("cudnn", "efficient", "flash"))
}


def dropping(seed: Tensor, number: int, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`op`. The two nodes with one `number` both run in braze's kernels, or both in the library,
    which hands its own state from one to the other."""
    return op(*args, **kwargs)


def seed_attention(joint: Graph) -> None:
    """After the tags for the partitioner are set, so that those are the op's own."""
    seeds: dict[torch.device, Node] = {}
    for number, node in enumerate(list(joint.nodes)):
        if node.target not in BACKWARDS or not (backwards := _backwards(node)):
            continue
        result = node.meta["val"][0]
        if result.device not in seeds:
            seeds[result.device] = checkpoints.saved_seed(node, result)
        for each in (node, *backwards):
            each.meta[nodes.STANDS_FOR] = each.target
            each.target, each.args = (
                dropping,
                (seeds[result.device], number, each.target, *each.args),
            )


def _backwards(forward: Node) -> list[Node]:
    """None unless the passes are sure to be judged alike. A dynamic size may gain other bounds."""
    named = nodes.named(forward.target, forward.args, forward.kwargs)
    chance, op = named["dropout_p"], BACKWARDS[forward.target]
    if not (isinstance(chance, float) and 0 < chance < 1) or named.get("return_debug_mask"):
        return []
    logs = (x for x in forward.users if x.target is operator.getitem and x.args[1] == 1)
    found = list(dict.fromkeys(user for x in logs for user in x.users))
    operands = [x.meta.get("val") for x in forward.all_input_nodes]
    is_plain = all(isinstance(x, Tensor) and all(type(n) is int for n in x.shape) for x in operands)
    if not is_plain or any(overrides.on_device(each, "cuda") for each in (forward.target, op)):
        return []
    is_alone = all(x.target is op for x in found)
    return found if is_alone and not checkpoints.must_recompute(forward) else []
