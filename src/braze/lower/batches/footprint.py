"""Estimates the memory that is held while a product waits for the others of its batch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from torch import Tensor
from torch.fx import Graph, Node

from braze.frontend import nodes, storage
from braze.frontend.symbols import size_hint


class Footprint:
    """The bytes of the temporaries that are alive before each node, in the graph's first order."""

    def __init__(self, graph: Graph) -> None:
        self._position = {node: k for k, node in enumerate(graph.nodes)}
        roots, lasting = storage.Roots(), nodes.escaping(graph)
        ends = {roots[x]: k for node, k in self._position.items() for x in node.all_input_nodes}
        changes = [0] * (len(self._position) + 1)
        for node, end in ends.items():
            x = node.meta.get("val")
            if isinstance(x, Tensor) and node.op == "call_function" and node not in lasting:
                size = math.prod(map(size_hint, x.shape)) * x.itemsize
                changes[self._position[node] + 1] += size
                changes[end + 1] -= size
        self._alive = list(itertools.accumulate(changes))

    def held(self, members: Sequence[Node]) -> int:
        """The most that is alive at one of `members`, and would be freed before the next."""
        pairs = itertools.pairwise(map(self._position.__getitem__, members))
        return max(self._alive[k] - min(self._alive[k:following]) for k, following in pairs)
