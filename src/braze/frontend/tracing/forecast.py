"""Predicts from a joint ATen graph what fusion will store, and what it can compute in passing.

The partitioner runs before the compiler, so this stands in for it. A wrong forecast costs time or
memory, and never an answer.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from braze.frontend import nodes, storage
from braze.frontend.symbols import size_hint
from braze.frontend.tracing import statistics
from braze.frontend.written_attention import attention, attention_backward
from braze.ir.types import FORMATS, THIN

aten = torch.ops.aten

# The fuser cuts an expression into several kernels if it is much larger than either of these.
MOST_SOURCES = 8  # stored tensors that it reads
LONGEST_CHAIN = 64  # ops in a row
BROADCAST = 4  # reads of each element, from which on a value is stored rather than inlined
EXTRA_READS = 9 / 8  # of a stored value's bytes, that computing it again may read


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


class Passes(NamedTuple):
    """The nodes that the forward pass needs, and the others that the backward pass does."""

    forward: Sequence[Node]
    backward: Sequence[Node]
    results: Sequence[Node]
    gradients: Sequence[Node]


class Forecast:
    """What fusion will do with each tensor of the two passes.

    `operands` gives what computing a tensor again would need, or None if no kernel can take it in.
    `stored` has the values that the forward pass writes to memory whether or not they are saved.
    `pinned` has those that would cost the backward pass a kernel or more reads to compute again.
    """

    def __init__(self, passes: Passes, lowered: Container[Any]) -> None:
        self._lowered, self._roots = lowered, storage.Roots()
        forward, backward = passes.forward, passes.backward
        self.operands = {x: self._fused_operands(x) for x in (*forward, *backward) if tensors(x)}
        self.stored = self._stored(forward).union(self._roots[x] for x in passes.results)
        self.pinned = {x for node in backward for x in self._read_from_memory(node)}
        self.pinned.update(self._roots[x] for x in passes.gradients)
        self._pin_costly(forward)

    def is_view(self, node: Node) -> bool:
        return storage.viewed(node) is not None and self.operands.get(node) is not None

    def _fuses(self, node: Node) -> bool:
        """Whether the kernel of `node` can compute its operands as it reads them."""
        op = node.meta.get(nodes.STANDS_FOR, node.target)
        if op not in self._lowered or any(x in str(op) for x in ("convolution", "attention")):
            return False
        examples = [x for each in (node, *node.all_input_nodes) for x in tensors(each)]
        devices = {x.device for x in (*tensors(node), *(x for x in examples if x.ndim))}
        return len(devices) == 1 and all(map(_is_plain, examples))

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
        is_copy |= op in _SUMS and elements(node) == elements(node.all_input_nodes[0])
        if is_copy or op in _ELEMENTWISE or nodes.is_pointwise(node.target):
            return node.all_input_nodes
        return statistics.pointwise_operands(node)

    def _read_from_memory(self, node: Node) -> Iterator[Node]:
        """The values that must be stored for `node` to read them."""
        if node.target is operator.getitem or self.is_view(node) or not tensors(node):
            return
        operands = node.all_input_nodes
        if _skips_tiles(node):
            bias = nodes.named(node.target, node.args, node.kwargs)["attn_bias"]
            yield from (self._unrepeated(x) for x in operands if x is not bias)
        elif node.target in (attention, attention_backward):
            factors = node.args[:3] if node.target is attention else node.args[2:5]
            yield from (self._uncloned(x) if x in factors else self._roots[x] for x in operands)
        elif _is_thin(node):
            yield from map(self._unwidened, operands)
        elif not self._fuses(node):
            yield from (self._roots[x] for x in operands)
        else:
            points = max(map(_points, (node, *operands)))
            tables = operands[:1] if is_gather(node) else ()
            often = (x for x in operands if tensors(x) and elements(x) * BROADCAST <= points)
            yield from (self._uncopied(x) for x in (*tables, *often))

    def _unrepeated(self, node: Node) -> Node:
        """The keys or values themselves, if `node` has a copy of them for each head of a group."""
        root = self._roots[node]
        is_repeat = _packet(root) is aten.clone and elements(root.args[0]) < elements(root)
        return self._roots[root.all_input_nodes[0]] if is_repeat else root

    def _uncloned(self, node: Node) -> Node:
        root = self._roots[node]
        while _packet(root) is aten.clone and self.operands.get(root):
            root = self._roots[root.all_input_nodes[0]]
        return root

    def _unwidened(self, node: Node) -> Node:
        """The 16-bit tensor, if `node` is a copy of one."""
        root = self._roots[node]
        operands = self.operands.get(root) if _packet(root) is aten._to_copy else None
        is_wider = operands and 2 * nbytes(operands[0]) == nbytes(root)
        return self._roots[operands[0]] if operands and is_wider else root

    def _uncopied(self, node: Node) -> Node:
        """What `node` is a copy or a multiple of. That is cheap to compute, however often."""
        root, may_scale = self._roots[node], True
        while operands := sorted(self.operands.get(root) or (), key=elements):
            if _packet(root) not in _COPIES:
                are_small = all(elements(x) * BROADCAST <= elements(root) for x in operands[:-1])
                if not (may_scale and _packet(root) is aten.mul and are_small):
                    break
                may_scale = False
            root = self._roots[operands[-1]]
        return root

    def _stored(self, forward: Sequence[Node]) -> set[Node]:
        """A value is stored if a library makes or reads it, or if one runs between its readers."""
        found: set[Node] = set()
        level: dict[Node, int] = {}  # the most library calls on a path from the inputs
        levels: dict[Node, set[int]] = {}  # those of a value's readers
        for node in forward:
            is_free = node.target is operator.getitem or self.is_view(node) or not tensors(node)
            is_call = node.op == "call_function" and not (is_free or self._fuses(node))
            level[node] = max((level[x] for x in node.all_input_nodes), default=0) + is_call
            found.update(self._read_from_memory(node))
            if is_call or node.op != "call_function":
                found.update([node], (x for x in node.users if x.target is operator.getitem))
            for operand in () if is_free else node.all_input_nodes:
                levels.setdefault(self._roots[operand], set()).add(level[node] - is_call)
        return found.union(node for node, apart in levels.items() if len(apart) > 1)

    def _pin_costly(self, forward: Sequence[Node]) -> None:
        """Those that are stored anyway, and that read more to compute than to load.

        A residual stream is one: each layer's would be summed anew from all the layers before it.
        """
        sources: dict[Node, set[Node]] = {}
        depth: dict[Node, int] = {}
        for node in filter(tensors, forward):
            operands = [x for x in self.operands[node] or () if x in sources]
            found = set[Node]().union(*(sources[x] for x in operands))
            depth[node] = max((depth[x] for x in operands), default=0) + (not self.is_view(node))
            read = sum(map(nbytes, found))
            is_whole = isinstance(node.meta["val"], Tensor) and not self.is_view(node)
            if is_whole and (len(found) > MOST_SOURCES or depth[node] > LONGEST_CHAIN):
                self.stored.add(node)
                self.pinned.add(node)
            elif is_whole and node in self.stored and read > nbytes(node) * EXTRA_READS:
                self.pinned.add(node)
            if self._roots[node] in self.stored or self.operands[node] is None:
                found, depth[node] = {node}, 0
            sources[node] = found


def _skips_tiles(node: Node) -> bool:
    """Whether `node` is attention of a kind that a GPU runs as braze's own kernels.

    Those compute a mask where they need it, and read shared keys from where they were copied.
    """
    if not nodes.is_builtin(node.target) or "scaled_dot_product" not in str(node.target):
        return False
    given = nodes.named(node.target, node.args, node.kwargs)
    if given.get("attn_bias") is None:
        return False
    bias = given["attn_bias"].meta["val"]
    is_shared = bias.ndim == 4 and (size_hint(bias.shape[1]) == 1 or size_hint(bias.stride(1)) == 0)
    return bool(bias.is_cuda and bias.dtype.itemsize == 2 and is_shared)


def _is_thin(node: Node) -> bool:
    """Whether `node` is a GPU's float32 product that widens its factors as it reads them."""
    if node.target is not aten.mm.default:
        return False
    result = node.meta["val"]
    is_thin = any(isinstance(n, int) and n <= THIN for n in result.shape)
    return bool(is_thin and result.is_cuda and result.dtype is torch.float32)


def _is_plain(x: Tensor) -> bool:
    return x.layout is torch.strided and x.dtype in FORMATS


def is_gather(node: Node) -> bool:
    return _packet(node) in _GATHERS


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def tensors(node: Any) -> list[Tensor]:
    example = node.meta.get("val")
    results = example if isinstance(example, list | tuple) else [example]
    return [x for x in results if isinstance(x, Tensor)]


def _points(node: Node) -> int:
    return max((math.prod(map(size_hint, x.shape)) for x in tensors(node)), default=0)


def _distinct(x: Tensor) -> int:
    strides = x.stride() if x.layout is torch.strided else [1] * x.ndim
    return math.prod(
        size_hint(n) for n, step in zip(x.shape, strides, strict=True) if size_hint(step)
    )


def elements(node: Any) -> int:
    """The distinct ones."""
    return sum(map(_distinct, tensors(node)))


def nbytes(node: Node) -> int:
    return sum(_distinct(x) * x.dtype.itemsize for x in tensors(node))
