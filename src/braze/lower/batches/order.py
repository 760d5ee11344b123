"""Which nodes are independent of each other, and the order in which batches of them run."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from braze.frontend import nodes, storage

aten = torch.ops.aten

BATCHED: Mapping[Any, Any] = {
    aten.mm.default: aten.bmm.default,
    aten.addmm.default: aten.baddbmm.default,
}


class Level(NamedTuple):
    """It rises along every path, so no product or counted node depends on another of its level."""

    stretch: int  # see `stretches`
    products: int  # on the longest path to the node, itself included
    others: int  # counted nodes on that path, since the last product


def stretches(graph: Graph) -> dict[Node, int]:
    """Numbers the runs of nodes between effects, collectives and random ops, which nothing passes.

    Each of those is a run of its own.
    """
    found, count = {}, 0
    for node in graph.nodes:
        is_fixed = not (
            node.op == "get_attr" or node.target is storage.part or nodes.is_movable(node)
        )
        found[node], count = count + is_fixed, count + 2 * is_fixed
    return found


def levels(graph: Graph, counts: Callable[[Node], bool]) -> dict[Node, Level]:
    found: dict[Node, Level] = {}
    for node, stretch in stretches(graph).items():
        _, products, others = max(
            [Level(stretch, 0, 0), *map(found.__getitem__, node.all_input_nodes)]
        )
        is_product = node.target in BATCHED
        found[node] = Level(
            stretch, products + is_product, 0 if is_product else others + counts(node)
        )
    return found


def reorder(graph: Graph, batches: Container[Node]) -> None:
    """Each batch stands where its first member stood, so its operands may still come after it.

    Those move up. So does whatever reads a batch's results, up to the next product. One batch's
    chain of products thus ends, and frees its memory, before the next begins.
    """
    stretch = stretches(graph)
    position = {node: k for k, node in enumerate(_after_operands(graph.nodes))}
    latest: dict[Node, Node] = {}  # the last product that a node is or needs
    for node in position:
        if node in batches or node.target in BATCHED:
            latest[node] = node
        elif needed := [latest[x] for x in node.all_input_nodes if x in latest]:
            latest[node] = max(needed, key=position.__getitem__)

    def place(node: Node) -> tuple[int, int]:
        return stretch[node], position[latest[node] if latest.get(node) in batches else node]

    *order, output = _after_operands(sorted(position, key=place))
    for node in order:
        output.prepend(node)


def _after_operands(wanted: Iterable[Node]) -> dict[Node, None]:
    """In their order, except that a node runs as soon as another needs it."""
    placed: dict[Node, None] = {}
    for first in wanted:
        path = [(first, iter(first.all_input_nodes))]
        while path:
            operand = next((x for x in path[-1][1] if x not in placed), None)
            if operand is None:
                placed[path.pop()[0]] = None
            else:
                path.append((operand, iter(operand.all_input_nodes)))
    return placed
