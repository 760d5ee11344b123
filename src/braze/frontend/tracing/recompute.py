"""Decides which values of the forward pass the backward pass computes again, by a minimum cut.

The costs are bytes that kernels move. A saved value is read once, and written once unless the
forward pass stores it anyway. A value is computed again only inside a kernel that runs anyway, and
only if that reads no more than loading it would. So saving less never costs a pass over memory.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor
from torch._functorch import config
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from braze.frontend import checkpoints, nodes, storage
from braze.frontend.corrections.gradients import MAY_CHANGE, mark_changeable
from braze.frontend.tracing import statistics
from braze.frontend.tracing.forecast import Forecast, Passes, elements, is_gather, nbytes
from braze.frontend.tracing.mincut import SOURCE, Network

HOLDING = 0.5  # what holding a byte until the backward pass counts for, beside moving one
ARITHMETIC = 1 / 32  # bytes for each element of each op: only enough to break a tie
BYTES_PER_SAVE = 64  # so that of two cuts that are as large, the one with fewer tensors wins
ACTIVATION = 1 << 20  # the bytes above which an input is not copied for fear of a write to it
SECTOR = 32  # the fewest bytes that reading at an index moves


def mark_recomputed(
    joint: Graph, outputs: int, weights: Container[int], lowered: Container[Any], *, bans: bool
) -> None:
    """Tags the nodes that no checkpoint has tagged, for torch's partitioner to obey.

    The first so many `outputs` are the forward's, and `weights` are the positions of parameters.
    With `bans`, nothing else may be recomputed.
    """
    cut = _Cut(joint, outputs, weights, lowered)
    chosen = cut.recomputed()
    normalised = {node for node in chosen if statistics.pointwise_operands(node) is not None}
    for node in cut.early:
        if node in normalised:
            saved, rest = statistics.separate(node)
            _tag(saved, CheckpointPolicy.MUST_SAVE)
            _tag(rest, CheckpointPolicy.PREFER_RECOMPUTE)
        elif node in chosen:
            _tag([node], CheckpointPolicy.PREFER_RECOMPUTE)
        elif bans and node in cut.forward:
            _tag([node], CheckpointPolicy.MUST_SAVE)


def has_budget(joint: Graph) -> bool:
    """Whether the user has asked torch's partitioner to recompute more, though that takes time."""
    notes = (key for node in joint.nodes for key in (*node.meta, *node.meta.get("custom", ())))
    is_asked = config.activation_memory_budget < 1 or config.aggressive_recomputation
    return is_asked or any(str(key).endswith("memory_budget") for key in notes)


def _tag(group: Iterable[Node], policy: CheckpointPolicy) -> None:
    for node in group:
        if node.op == "call_function":
            node.meta.setdefault("recompute", policy)


class _Cut:
    """`early` has the tensors that the forward pass could save, in order."""

    def __init__(
        self, joint: Graph, outputs: int, weights: Container[int], lowered: Container[Any]
    ) -> None:
        late = after_tangents(joint)
        passes = _passes(joint, outputs, late)
        checkpointed = filter(checkpoints.must_recompute, passes.forward)
        inputs = enumerate(joint.find_nodes(op="placeholder"))
        activations = {x for k, x in inputs if k not in weights and nbytes(x) > ACTIVATION}
        mark_changeable(joint, (*passes.backward, *checkpointed), activations)
        self.forward, self._mutated = set(passes.forward), storage.mutated_inputs(joint)
        self._forecast = forecast = Forecast(passes, lowered)
        late.update(filter(checkpoints.must_recompute, passes.forward))
        for node in passes.backward:
            is_unfused = node.op == "call_function" and forecast.operands.get(node, ()) is None
            if is_unfused or checkpoints.must_recompute(node):
                late.add(node)
        self.early = [x for x in joint.nodes if x in forecast.operands and x not in late]
        readers = (node for node in (*passes.forward, *passes.backward) if node in late)
        self._needed = [*passes.gradients, *(x for node in readers for x in node.all_input_nodes)]

    def recomputed(self) -> set[Node]:
        """A value has two vertices. A cut between them saves it, and one before recomputes it."""
        network, early = Network(), set(self.early)
        for node in self.early:
            network.connect(SOURCE, (node,), self._computing(node))
            network.connect((node,), node, self._saving(node))
            for operand in early.intersection(self._forecast.operands[node] or ()):
                network.connect(operand, (node,))
        found = network.cut(x for x in self._needed if x in early)
        return {node for node in self.early if (node,) in found}

    def _saving(self, node: Node) -> float:
        forecast = self._forecast
        if not isinstance(node.meta["val"], Tensor):
            return 0 if forecast.operands[node] is None else math.inf  # its results count instead
        if forecast.is_view(node):
            return math.inf  # it would keep all of its storage alive
        is_stored = node in forecast.stored or node.op != "call_function"
        is_written = node in self._mutated or bool(node.meta.get(MAY_CHANGE)) or not is_stored
        return BYTES_PER_SAVE + int(nbytes(node) * (1 + is_written + HOLDING))

    def _computing(self, node: Node) -> float:
        """A range or a constant is made again even if pinned, so that the backward knows it."""
        forecast = self._forecast
        if (operands := forecast.operands[node]) is None:
            return math.inf
        if forecast.is_view(node) or node not in self.forward:
            return 0
        if node in forecast.pinned and operands:
            return math.inf
        if is_gather(node):
            lookups = max(map(elements, node.all_input_nodes[1:]), default=1)
            return max(nbytes(node), lookups * SECTOR)
        return int(elements(node) * ARITHMETIC)


def _passes(joint: Graph, outputs: int, late: set[Node]) -> Passes:
    returned = nodes.leaves(joint.output_node().args[0])
    results, gradients = (
        [x for x in part if isinstance(x, Node)]
        for part in (returned[:outputs], returned[outputs:])
    )
    effects = list(filter(has_effect, joint.nodes))
    forward = ancestors([*results, *(x for x in effects if x not in late)])
    forward |= {x for node in forward for x in node.users if x.target is operator.getitem}
    backward = ancestors([*gradients, *effects]) - forward
    in_order = ([node for node in joint.nodes if node in each] for each in (forward, backward))
    return Passes(next(in_order), next(in_order), results, gradients)


def after_tangents(joint: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in joint.nodes:
        is_tangent = node.op == "placeholder" and "tangents" in node.name
        tag = node.meta.get("partitioner_tag")
        is_tagged = tag == "must_be_in_backward" or (tag == "is_backward" and has_effect(node))
        if is_tangent or is_tagged or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def has_effect(node: Node) -> bool:
    return bool(nodes.mutated_arguments(node.target, node.args, node.kwargs))


def ancestors(starts: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    stack = list(starts)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += node.all_input_nodes
    return found
