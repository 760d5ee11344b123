"""The state that a graph switches, such as the gradient mode, and that tracing it leaves behind.

A graph may end within a block, and a trace may fail within one. Whatever runs the graph once more
must start from the same state as the first time.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import GraphModule

from braze.frontend import nodes

_KNOWN = ("_enter_autocast", "_set_grad_enabled", "_log_api_usage_once")
_DEVICES = ("cpu", "cuda")


def can_be_restored(module: GraphModule) -> bool:
    """For Dynamo's graph, in which a switch is a call with no operand and no value."""
    calls = (node for node in module.graph.nodes if node.op == "call_function")
    found = (x for x in calls if not x.all_input_nodes and nodes.example_value(x) is None)
    return all(nodes.op_name(node.target) in _KNOWN for node in found)


def restorer() -> Callable[[], None]:
    """Gives a function that puts back the present state."""
    grad_mode, caches, depth = torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), _depth()
    casts = [(x, torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _DEVICES]

    def restore() -> None:
        torch.set_grad_enabled(grad_mode)
        torch.set_autocast_cache_enabled(caches)
        for device, is_enabled, dtype in casts:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        for _ in range(_depth() - depth):
            torch.autocast_decrement_nesting()

    return restore


def _depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
