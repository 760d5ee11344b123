"""Inlines a `nested_compile_region` if a backward pass may use only some of its results.

To autograd a region is one op, which would take zeros for the others. Eager has no such op.
"""

from __future__ import annotations

import operator
from collections import defaultdict

from torch.fx import GraphModule, Node

from braze.frontend import nodes


def inline_partly_used(module: GraphModule) -> None:
    """For Dynamo's graph."""
    for owner in nodes.graph_modules(module):
        calls = [n for n in owner.graph.nodes if _is_region(n)]
        reached = _results_reached(owner) if calls else {}
        for call in calls:
            items = (x for x in call.users if x.target is operator.getitem and _has_gradient(x))
            found = {x.args[1]: reached[x] for x in items}
            examples = enumerate(call.meta.get("example_value", ()))
            uses = {found.get(k, 0) for k, x in examples if getattr(x, "requires_grad", False)}
            if len(uses) > 1:
                body, _, *operands = call.args
                call.op, call.target, call.args = "call_module", body.target, tuple(operands)
                owner.recompile()


def _is_region(node: Node) -> bool:
    return nodes.higher_order_name(node.target) == "invoke_subgraph"


def _has_gradient(node: Node) -> bool:
    examples = nodes.leaves(nodes.example_value(node))
    return any(getattr(x, "requires_grad", False) for x in examples)


def _results_reached(module: GraphModule) -> dict[Node, int]:
    """For each node, a bit for each of the graph's results whose gradient leads to it."""
    results = module.graph.output_node().all_input_nodes
    reached = defaultdict(int, {x: 1 << k for k, x in enumerate(results)})
    for node in reversed(module.graph.nodes):
        for operand in node.all_input_nodes if _has_gradient(node) else ():
            reached[operand] |= reached[node]
    return reached
