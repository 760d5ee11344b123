"""Which nodes share storage, and whether an op may write into an operand rather than a copy."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from braze.frontend import nodes

aten = torch.ops.aten

_SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def take(tensor: Tensor) -> Tensor:
    """Ends one value of a storage and starts the next. It goes before and after a mutating op."""
    return tensor


def part(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """A view whose offset counts from that of `base`, which tracing does not fix."""
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def same_layout(a: Tensor, b: Tensor) -> bool:
    """Whether two example tensors provably address their storage alike. Adds no guard."""
    if a.ndim != b.ndim or a.dtype is not b.dtype:
        return False
    pairs = [*zip(a.shape, b.shape, strict=True), (a.storage_offset(), b.storage_offset())]
    pairs += [
        (a.stride(d), b.stride(d)) for d in range(a.ndim) if not nodes.is_constant(a.size(d), 1)
    ]
    return all(statically_known_true(x == y) for x, y in pairs)


class Roots(dict[Node, Node]):
    """For each node, the one whose storage it is a view, or a later value, of.

    Answers are kept, so that a chain is walked once. They hold until an earlier node is rewritten.
    """

    def __missing__(self, node: Node) -> Node:
        chain = [node]
        while chain[-1] not in self and (source := viewed(chain[-1])) is not None:
            chain.append(source)
        self.update(dict.fromkeys(chain, self.get(chain[-1], chain[-1])))
        return self[node]


def mark_borrowed(forward: Graph, backward: Graph, results: int) -> None:
    """Marks the inputs of `backward` whose memory does not come back when it lets go of them.

    Those are the tangents, and what shares storage with an input or one of the leading `results`.
    """
    roots, returned = Roots(), nodes.leaves(forward.output_node().args)
    callers = {roots[x] for x in returned[:results] if isinstance(x, Node)}
    callers.update(forward.find_nodes(op="placeholder"))
    own = {x.name for x in returned if isinstance(x, Node) and roots[x] not in callers}
    for node in backward.find_nodes(op="placeholder"):
        node.meta[nodes.BORROWED] = node.name not in own


def may_overwrite(
    writer: Node, operand: Node, results: Iterable[Node], roots: Roots, *, inference: bool
) -> bool:
    """Whether nothing could tell if `writer` changed `operand` itself, making it `results`.

    An input qualifies if the graph overwrites it in the end anyway. In training its new value
    must not be saved, since the caller may change the input again before the backward pass.
    """
    latest = operand  # nothing reads what came before a `take`
    while latest.target is not take and (earlier := viewed(latest)) is not None:
        latest = earlier
    source, family = roots[latest], set(_sharing([latest]))
    uses = [x for x in nodes.leaves((writer.args, writer.kwargs)) if _is_among(x, family)]
    later = {user for member in family for user in member.users if user > writer}
    write_backs = {user for user in later if _writes_back(user, source, family)}
    if len(uses) > 1 or any(user.target not in _SIZE_QUERIES for user in later - write_backs):
        return False
    if source.op != "placeholder":
        return source.op == "call_function" and not _may_return_operands(source)
    saved = any(user.op == "output" for member in _sharing(results) for user in member.users)
    return (bool(write_backs) or latest is not source) and (inference or not saved)


def mutated_inputs(graph: Graph) -> set[Node]:
    writers = (node for node in graph.nodes if node.target in (take, aten.copy_.default))
    roots = Roots()
    written = (roots[node.all_input_nodes[0]] for node in writers)
    return {node for node in written if node.op == "placeholder"}


def _is_among(leaf: Any, family: set[Node]) -> bool:
    return isinstance(leaf, Node) and leaf in family


def _writes_back(node: Node, source: Node, family: set[Node]) -> bool:
    is_copy = node.target is aten.copy_.default
    return is_copy and node.args[0] is source and not _is_among(node.args[1], family)


def viewed(node: Node) -> Node | None:
    """The operand whose storage `node` shares, if it does."""
    target, first = node.target, next(iter(node.args), None)
    if node.op != "call_function" or not isinstance(first, Node):
        return None
    if target is operator.getitem:
        return first if viewed(first) is not None else None
    if target in (take, part) or (nodes.is_builtin(target) and nodes.may_alias(target)):
        return first
    declares = isinstance(target, OpOverload) and any(r.alias_info for r in target._schema.returns)
    return first if declares else None


def _may_return_operands(node: Node) -> bool:
    """Whether `node` is, or is a result of, an op that runs a subgraph."""
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    has_subgraph = any(x.op == "get_attr" and "val" not in x.meta for x in node.all_input_nodes)
    return isinstance(node.target, HigherOrderOperator) and has_subgraph


def _sharing(starts: Iterable[Node]) -> Iterator[Node]:
    """`starts`, and every later node that may hold their storage."""
    stack, seen = list(starts), set()
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            yield node
            stack += (u for u in node.users if viewed(u) is node or _may_return_operands(u))
