"""Merges neighbouring small collectives into one, on a flat tensor. Linear in the graph's nodes.

Every rank must make the same buckets. So this works on the ATen graph, which depends on no device,
and reads only its dataflow and the collectives' own arguments and static sizes, never a hint.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from braze.frontend import collectives, nodes
from braze.frontend.tracing.inserting import Inserting

_GATHER, _SCATTER = "all_gather_into_tensor", "reduce_scatter_tensor"
_MERGED = ("all_reduce", "broadcast", _GATHER, _SCATTER)


@dataclass
class _Bucket:
    kind: object
    bytes: int = 0
    members: list[Node] = field(default_factory=list)
    waiting: dict[Node, None] = field(default_factory=dict)  # the members, and all that needs them


def merge_collectives(graph: Graph, most_bytes: int) -> None:
    """First drops each wait for a wait, which tracing leaves where the user wrote one."""
    for node in [node for node in graph.nodes if collectives.is_wait(node.target)]:
        if collectives.is_wait((source := node.all_input_nodes[0]).target):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
    for bucket in _buckets(graph, most_bytes) if most_bytes else ():
        if len(bucket.members) > 1:
            _merge(bucket)


def _buckets(graph: Graph, most_bytes: int) -> Iterator[_Bucket]:
    """Any other collective or effect ends a bucket, so none of them changes its place."""
    bucket = _Bucket(None)
    for node in list(graph.nodes):
        waits = any(x in bucket.waiting for x in node.all_input_nodes)
        if _may_be_passed(node):
            bucket.waiting.update({node: None} if waits else {})
            continue
        kind = _kind(node)
        size = max(x.meta["val"].nbytes for x in (node, *node.all_input_nodes[:1])) if kind else 0
        if not kind or kind != bucket.kind or waits or bucket.bytes + size > most_bytes:
            yield bucket
            bucket = _Bucket(kind)
        if kind:
            bucket.bytes += size
            bucket.members.append(node)
            bucket.waiting[node] = None


def _may_be_passed(node: Node) -> bool:
    """Ranks may differ in the ops that braze's own passes add, and in torch's kind of attention."""
    if node.op != "call_function":
        return node.op == "get_attr"
    op = node.meta.get(nodes.STANDS_FOR, node.target)  # attention is wrapped only for its dropout
    if nodes.is_builtin(op) and "_attention" in str(op):
        draws = op is not node.target or nodes.is_random(op, node.args, node.kwargs)
        return "backward" in str(op) or not draws
    is_added = str(node.target.__module__).startswith("braze.frontend.tracing.")
    return is_added or collectives.is_wait(node.target) or nodes.is_movable(node)


def _kind(node: Node) -> object:
    """What the members of a bucket share. None if `node` joins none."""
    if collectives.name(node.target) not in _MERGED or node.kwargs:
        return None
    x, result = node.all_input_nodes[0].meta["val"], node.meta["val"]
    if not all(isinstance(n, int) and n > 0 for n in (*x.shape, *result.shape)):
        return None
    is_awaited = [collectives.is_wait(user.target) for user in node.users] == [True]
    is_even = x.numel() == result.numel() * _parts(node, _SCATTER) // _parts(node, _GATHER)
    return (node.target, node.args[1:], x.dtype, x.device.type) if is_awaited and is_even else None


def _parts(node: Node, name: str) -> int:
    """The size of the group if `node` is that collective, and otherwise 1."""
    given = nodes.named(node.target, node.args, node.kwargs)
    return int(given["group_size"]) if collectives.name(node.target) == name else 1


def _merge(bucket: _Bucket) -> None:
    """It stands in the last member's place. Each rank's share of all the members is one row."""
    last, waits = bucket.members[-1], [next(iter(member.users)) for member in bucket.members]
    waiting = list(bucket.waiting)
    for node in reversed(waiting[: waiting.index(last)]):
        last.append(node)
    sent, received = _parts(last, _SCATTER), _parts(last, _GATHER)
    inserting = Inserting()
    inserting.place = last
    with last.meta["val"].fake_mode:
        operands = (inserting.example(member.all_input_nodes[0]) for member in bucket.members)
        with inserting:
            flat = torch.cat([x.reshape(sent, -1) for x in operands], 1).view(-1)
        pending, arrived = (flat.new_empty(len(flat) * received // sent) for _ in range(2))
        inserting.add(last.target, (inserting.node(flat), *last.args[1:]), {}, pending)
        inserting.add(waits[0].target, (inserting.node(pending),), {}, arrived)
        wanted = [wait.meta["val"] for wait in waits]
        with inserting:
            widths = [x.numel() // received for x in wanted]
            pieces = arrived.view(received, -1).split_with_sizes(widths, 1)
            copies = [piece.clone(memory_format=torch.contiguous_format) for piece in pieces]
            results = [x.view(like.shape) for x, like in zip(copies, wanted, strict=True)]
    for wait, result in zip(waits, results, strict=True):
        wait.replace_all_uses_with(inserting.node(result))
    for node in (*waits, *bucket.members):
        node.graph.erase_node(node)
