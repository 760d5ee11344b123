"""Decides which values of the forward pass the backward pass computes again, by a minimum cut.

The costs are bytes that kernels move. A saved value is read once, and written once unless the
forward pass stores it anyway. A value is computed again only inside a kernel that runs anyway, and
only if that reads no more than loading it would. So saving less never costs a pass over memory.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from braze.frontend import checkpoints, nodes, storage
from braze.frontend.symbols import size_hint
from braze.frontend.tracing import statistics
from braze.frontend.tracing.mincut import SOURCE, Network
from braze.ir.types import FORMATS

aten = torch.ops.aten

HOLDING = 0.5  # what holding a byte until the backward pass counts for, beside moving one
ARITHMETIC = 1 / 32  # bytes for each element of each op: only enough to break a tie
BYTES_PER_SAVE = 64  # so that of two cuts that are as large, the one with fewer tensors wins
SECTOR = 32  # the fewest bytes that reading at an index moves
MOST_SOURCES = 8  # stored tensors that one expression reads, and
LONGEST_CHAIN = 64  # ops in a row. The fuser would cut a larger one into several kernels.
BROADCAST = 4  # times, or more; what is read so often is not worth computing at each read


def _ops(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


_COPIES = _ops(
    "_to_copy clone constant_pad_nd flip lift_fresh_copy repeat roll tril triu arange full "
    "full_like new_full new_ones new_zeros ones ones_like scalar_tensor zeros zeros_like"
)
_GATHERS = _ops("_unsafe_index gather index index_select")
_ELEMENTWISE = _ops(  # though torch does not tag them so
    "_native_batch_norm_legit_no_training _prelu_kernel floor_divide glu hardswish masked_fill rsub"
)
_SUMS = _ops("mean sum")


def mark_recomputed(joint: Graph, outputs: int, lowered: Container[Any], *, bans: bool) -> None:
    """Tags the nodes that no checkpoint has tagged, for torch's partitioner to obey.

    The first so many `outputs` are the forward's. With `bans`, nothing else may be recomputed.
    """
    model = _Model(joint, outputs, lowered)
    chosen = model.recomputed()
    normalised = {node for node in chosen if statistics.pointwise_operands(node) is not None}
    for node in model.early:
        if node not in chosen:
            _tag([node] if bans and node in model.forward else [], CheckpointPolicy.MUST_SAVE)
        elif node not in normalised:
            _tag([node], CheckpointPolicy.PREFER_RECOMPUTE)
        else:
            saved, rest = statistics.separate(node)
            _tag(saved, CheckpointPolicy.MUST_SAVE)
            _tag(rest, CheckpointPolicy.PREFER_RECOMPUTE)


def _tag(group: Iterable[Node], policy: CheckpointPolicy) -> None:
    for node in group:
        if node.op == "call_function":
            node.meta.setdefault("recompute", policy)


class _Model:
    """Predicts from the ATen graph which values the two passes will store."""

    def __init__(self, joint: Graph, outputs: int, lowered: Container[Any]) -> None:
        self._lowered, self._roots = lowered, storage.Roots()
        results = nodes.leaves(joint.output_node().args[0])
        late = _after_tangents(joint)
        effects = [node for node in joint.nodes if _has_effect(node)]
        self.forward = _ancestors([*results[:outputs], *(x for x in effects if x not in late)])
        self.forward |= {x for node in self.forward for x in node.users if _is_result(x)}
        self._gradients = [x for x in results[outputs:] if isinstance(x, Node)]
        live = _ancestors([*self._gradients, *effects]) | self.forward
        live_tensors = [node for node in joint.nodes if node in live and _tensors(node)]
        self._mutated = storage.mutated_inputs(joint)
        self._operands = {node: self._fused_operands(node) for node in live_tensors}
        self._late = [
            node
            for node in joint.nodes
            if node in live
            and node.op == "call_function"
            and (
                node in late
                or checkpoints.must_recompute(node)
                or (node not in self.forward and self._operands.get(node, ()) is None)
            )
        ]
        in_backward = late.union(self._late)
        self.early = [node for node in live_tensors if node not in in_backward]
        self._stored = {self._roots[x] for x in results[:outputs] if isinstance(x, Node)}
        self._pinned = {self._roots[x] for x in self._gradients}  # recomputing would store them
        self._find_stored([node for node in joint.nodes if node in self.forward])
        for node in (x for x in joint.nodes if x in live and x not in self.forward):
            self._pinned.update(self._read_from_memory(node))

    def recomputed(self) -> set[Node]:
        """A value has two vertices. A cut between them saves it, and one before recomputes it."""
        network, early = Network(), set(self.early)
        for node in self.early:
            operands = self._operands[node]
            # A range or a constant is made again, so that the backward knows what it holds.
            is_pinned = node in self._pinned and node in self.forward and bool(operands)
            is_banned = operands is None or is_pinned
            network.connect(SOURCE, (node,), math.inf if is_banned else self._computing(node))
            network.connect((node,), node, self._saving(node))
            for operand in () if operands is None else early.intersection(operands):
                network.connect(operand, (node,))
        needed = (*self._gradients, *(x for node in self._late for x in node.all_input_nodes))
        found = network.cut(x for x in needed if x in early)
        return {node for node in self.early if (node,) in found}

    def _saving(self, node: Node) -> float:
        if not isinstance(node.meta["val"], Tensor):
            return 0 if self._operands[node] is None else math.inf  # its results count instead
        if self._is_view(node):
            return math.inf  # it would keep all of its storage alive
        is_written = node in self._mutated or not (
            node in self._stored or node.op != "call_function"
        )
        return BYTES_PER_SAVE + int(_bytes(node) * (1 + is_written + HOLDING))

    def _computing(self, node: Node) -> int:
        if self._is_view(node) or node not in self.forward:
            return 0
        if _packet(node) in _GATHERS:
            lookups = max(map(_elements, node.all_input_nodes[1:]), default=1)
            return max(_bytes(node), lookups * SECTOR)
        return int(_elements(node) * ARITHMETIC)

    def _is_view(self, node: Node) -> bool:
        return storage.viewed(node) is not None and self._operands.get(node) is not None

    def _fuses(self, node: Node) -> bool:
        """Whether the kernel of `node` can compute its operands as it reads them."""
        op = node.meta.get(nodes.STANDS_FOR, node.target)
        if op not in self._lowered or any(x in str(op) for x in ("convolution", "attention")):
            return False
        tensors = [x for each in (node, *node.all_input_nodes) for x in _tensors(each)]
        devices = {x.device for x in (*_tensors(node), *(x for x in tensors if x.ndim))}
        return len(devices) == 1 and all(map(_is_plain, tensors))

    def _fused_operands(self, node: Node) -> list[Node] | None:
        """What computing `node` again would need. None if it cannot be part of another kernel."""
        is_kept = node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE
        if node.op != "call_function" or node.meta.get("unbacked_bindings"):
            return None
        if storage.viewed(node) is not None:
            whole = node.all_input_nodes[0] if node.target is operator.getitem else node
            is_pure = nodes.is_builtin(whole.target) and nodes.is_pure(whole.target)
            return node.all_input_nodes if is_pure else None
        if node.target is operator.getitem:
            (whole,) = node.all_input_nodes
            if self._fused_operands(whole) is not None:
                return [whole]
            return statistics.pointwise_operands(node) if self._fuses(whole) else None
        if is_kept or not (nodes.is_pure(node.target) and self._fuses(node)):
            return None
        op = _packet(node)
        is_copy = op in _COPIES or op in _GATHERS
        is_copy |= op in _SUMS and _elements(node) == _elements(node.all_input_nodes[0])
        if is_copy or op in _ELEMENTWISE or torch.Tag.pointwise in node.target.tags:
            return node.all_input_nodes
        return statistics.pointwise_operands(node)

    def _read_from_memory(self, node: Node) -> Iterator[Node]:
        """The values that must be stored for `node` to read them."""
        if node.target is operator.getitem or self._is_view(node) or not _tensors(node):
            return
        operands = node.all_input_nodes
        if _skips_tiles(node):
            bias = nodes.named(node.target, node.args, node.kwargs)["attn_bias"]
            yield from (self._unrepeated(x) for x in operands if x is not bias)
        elif not self._fuses(node):
            yield from (self._roots[x] for x in operands)
        else:
            points = max(map(_points, (node, *operands)))
            tables = operands[:1] if _packet(node) in _GATHERS else ()
            often = (x for x in operands if _tensors(x) and _elements(x) * BROADCAST <= points)
            yield from (self._uncopied(x) for x in (*tables, *often))

    def _unrepeated(self, node: Node) -> Node:
        """The keys or values themselves, if `node` has a copy of them for each head of a group."""
        root = self._roots[node]
        is_repeat = _packet(root) is aten.clone and _elements(root.args[0]) < _elements(root)
        return self._roots[root.all_input_nodes[0]] if is_repeat else root

    def _uncopied(self, node: Node, scalings: int = 1) -> Node:
        """What `node` is a copy or a multiple of. That is cheap to compute, however often."""
        root = self._roots[node]
        operands = sorted(self._operands.get(root) or (), key=_elements)
        if operands and _packet(root) in _COPIES:
            return self._uncopied(operands[-1], scalings)
        is_scaled = _packet(root) is aten.mul and scalings and operands
        if is_scaled and all(_elements(x) * BROADCAST <= _elements(root) for x in operands[:-1]):
            return self._uncopied(operands[-1], scalings - 1)
        return root

    def _find_stored(self, forward: list[Node]) -> None:
        """A value is stored if a library makes or reads it, or if one runs between its readers."""
        level: dict[Node, int] = {}  # the most library calls on a path from the inputs
        levels: dict[Node, set[int]] = {}  # those of a value's readers
        for node in forward:
            is_free = node.target is operator.getitem or self._is_view(node) or not _tensors(node)
            is_call = node.op == "call_function" and not (is_free or self._fuses(node))
            level[node] = max((level[x] for x in node.all_input_nodes), default=0) + is_call
            self._stored.update(self._read_from_memory(node))
            if is_call or node.op != "call_function":
                self._stored.update(
                    [node, *(x for x in node.users if x.target is operator.getitem)]
                )
            for operand in () if is_free else node.all_input_nodes:
                levels.setdefault(self._roots[operand], set()).add(level[node] - is_call)
        self._stored.update(node for node, found in levels.items() if len(found) > 1)
        self._pin_costly(forward)

    def _pin_costly(self, forward: list[Node]) -> None:
        """Those that are stored anyway, and that read more to compute than to load.

        A residual stream is one: each layer's would be summed anew from all the layers before it.
        """
        sources: dict[Node, set[Node]] = {}
        depth: dict[Node, int] = {}
        for node in filter(_tensors, forward):
            operands = [x for x in self._operands[node] or () if x in sources]
            found = set[Node]().union(*(sources[x] for x in operands))
            depth[node] = max((depth[x] for x in operands), default=0) + (not self._is_view(node))
            is_whole = isinstance(node.meta["val"], Tensor) and not self._is_view(node)
            if is_whole and (len(found) > MOST_SOURCES or depth[node] > LONGEST_CHAIN):
                self._stored.add(node)
                self._pinned.add(node)
            elif (
                is_whole and node in self._stored and sum(map(_bytes, found)) * 8 > _bytes(node) * 9
            ):
                self._pinned.add(node)
            if self._roots[node] in self._stored or self._operands[node] is None:
                found, depth[node] = {node}, 0
            sources[node] = found


def _after_tangents(joint: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in joint.nodes:
        is_tangent = node.op == "placeholder" and "tangents" in node.name
        tag = node.meta.get("partitioner_tag")
        is_tagged = tag == "must_be_in_backward" or (tag == "is_backward" and _has_effect(node))
        if is_tangent or is_tagged or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _has_effect(node: Node) -> bool:
    return bool(nodes.mutated_arguments(node.target, node.args, node.kwargs))


def _ancestors(starts: Iterable[Any]) -> set[Node]:
    found: set[Node] = set()
    stack = [node for node in starts if isinstance(node, Node)]
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += node.all_input_nodes
    return found


def _skips_tiles(node: Node) -> bool:
    """Whether `node` is attention of a kind that a GPU runs as braze's own kernels.

    Those compute a mask where they need it, and read shared keys from where they were copied.
    """
    if not nodes.is_builtin(node.target) or "scaled_dot_product" not in str(node.target):
        return False
    given = nodes.named(node.target, node.args, node.kwargs)
    if given.get("attn_bias") is None or given["dropout_p"] != 0:
        return False
    bias = given["attn_bias"].meta["val"]
    is_shared = bias.ndim == 4 and (size_hint(bias.shape[1]) == 1 or size_hint(bias.stride(1)) == 0)
    return bool(bias.is_cuda and bias.dtype.itemsize == 2 and is_shared)


def _is_result(node: Node) -> bool:
    return node.target is operator.getitem


def _is_plain(x: Tensor) -> bool:
    return x.layout is torch.strided and x.dtype in FORMATS


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _tensors(node: Any) -> list[Tensor]:
    example = node.meta.get("val")
    results = example if isinstance(example, list | tuple) else [example]
    return [x for x in results if isinstance(x, Tensor)]


def _points(node: Node) -> int:
    return max((math.prod(map(size_hint, x.shape)) for x in _tensors(node)), default=0)


def _distinct(x: Tensor) -> int:
    strides = x.stride() if x.layout is torch.strided else [1] * x.ndim
    return math.prod(
        size_hint(n) for n, step in zip(x.shape, strides, strict=True) if size_hint(step)
    )


def _elements(node: Any) -> int:
    """The distinct ones."""
    return sum(map(_distinct, _tensors(node)))


def _bytes(node: Node) -> int:
    return sum(_distinct(x) * x.dtype.itemsize for x in _tensors(node))
