"""Puts the ops of `written_attention.py` in the place of the nodes that `matching.py` finds."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from braze.frontend import checkpoints, nodes
from braze.frontend.attention import Judge
from braze.frontend.symbols import size_hint
from braze.frontend.tracing.inserting import inverse
from braze.frontend.tracing.written.matching import RESHAPES, Match, arguments, factors, match
from braze.frontend.written_attention import attention, attention_backward

aten = torch.ops.aten

_TURNS = nodes.overloads("permute transpose.int")
_PLACEMENT = ("partitioner_tag", "recompute", "ac_graph_id", "custom")  # keys of a node's `meta`


def fuse_attention(joint: GraphModule, lowered: Container[Any], judge: Judge) -> None:
    """Linear in the number of nodes, since each search is bounded."""
    rewriter, op = _Rewriter(joint), aten._softmax_backward_data.default
    for incoming in reversed(joint.graph.find_nodes(op="call_function", target=op)):
        device = incoming.meta["val"].device
        if (found := match(incoming, lowered)) is None:
            continue
        q, v = factors(found.products)[0].meta["val"], arguments(found.result)[1].meta["val"]
        widths = q.shape[2], v.shape[2]
        is_fixed = all(type(n) is int for n in widths) and q.dtype is v.dtype
        shape = [size_hint(n) for n in (*q.shape[:2], v.shape[1], *widths)]
        if is_fixed and judge(device, q.dtype, shape, found.dropout is not None):
            rewriter.rewrite(found)


class _Rewriter:
    def __init__(self, joint: GraphModule) -> None:
        self._joint = joint
        self._seeds: dict[torch.device, Node] = {}
        self._in_rows: dict[Node, Node] = {}
        self._count = 0

    def rewrite(self, m: Match) -> None:
        owned = [m.result, *filter(None, m.gradients), *m.terms]
        first = min(x for x in (*m.replaced, *owned) if x in m.grad.users)
        outer = [x for each in (*m.scores[1:], *m.slopes) for x in each.all_input_nodes]
        inside = {*m.replaced, *owned}
        if (late := _needed_before(first, [x for x in outer if x not in inside], inside)) is None:
            return
        for node in late:
            first.prepend(node)
        m = _with_plain_products(m)
        inside.update(m.scores)
        self._count += 1
        qkv, scale = (*factors(m.products), arguments(m.result)[1]), _fold_scale(m)
        score, captured = self._function("score", m.scores[:1], m.scores, [m.scores[-1]])
        slopes, more = self._function(
            "slopes", [m.products, m.incoming], [*m.scores, *m.slopes], [m.slope, *m.terms]
        )
        drop = self._drop(m)

        rows = nodes.example(x := m.softmax.meta["val"], x.shape[:-1], dtype=torch.float32)
        examples = m.result.meta["val"], rows, nodes.example(rows, rows.shape)
        is_safe = m.softmax.target is aten._safe_softmax.default
        operands = *qkv, scale, _attribute(m.result, score), captured, drop, is_safe
        forward = _insert(m.result, attention, operands, examples)
        statistics = [
            _insert(m.result, operator.getitem, (forward, k), examples[k]) for k in (1, 2)
        ]

        grads = [
            node.meta["val"] if node else nodes.example(x := of.meta["val"], x.shape)
            for node, of in zip(m.gradients, qkv, strict=True)
        ]
        operands = (
            *(m.grad, [_kept(m.result, first), *statistics], *qkv, scale),
            *(_attribute(first, score), captured, drop, _attribute(first, slopes), more),
        )
        examples = (*grads, *(x.meta["val"] for x in m.terms))
        backward = _insert(first, attention_backward, operands, examples)

        flips = [x for node in (*owned, *m.replaced) for x in node.all_input_nodes]
        _take_from(forward, [m.result])
        _take_from(backward, [*m.gradients, *m.terms])
        for node in reversed(m.replaced):
            self._joint.graph.erase_node(node)
        for node in dict.fromkeys(x for x in flips if x not in inside and not x.users):
            nodes.erase_if_unused(node)
        for operand in qkv:
            _sink(operand, forward)

    def _function(
        self, name: str, holes: Sequence[Node], body: Sequence[Node], results: Sequence[Node]
    ) -> tuple[str, list[Node]]:
        """The name of a new subgraph, and the nodes that it takes after the `holes`."""
        graph, inside = Graph(), {*holes, *body}
        outer = [x for node in body if node not in holes for x in node.all_input_nodes]
        captured = {x: self._along_keys(x) for x in outer if x not in inside}
        copies: dict[Node, Node] = {}
        for node in (*holes, *captured):
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = captured.get(node, node).meta["val"]
        for node in (x for x in body if x not in holes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[x] for x in results])
        graph.eliminate_dead_code()
        for node in [x for x in captured if not copies[x].users]:
            graph.erase_node(copies[node])
            del captured[node]
        self._joint.add_submodule(name := f"{name}_{self._count}", GraphModule({}, graph))
        return name, list(captured.values())

    def _along_keys(self, node: Node) -> Node:
        """A bias whose keys are far apart is copied once, since each layer loads it in tiles."""
        x = node.meta["val"]
        if not isinstance(x, Tensor) or not x.ndim or 1 in map(size_hint, x.shape[-1:]):
            return node
        if size_hint(x.stride(-1)) > 1 and node not in self._in_rows:
            place = next(user for user in sorted(node.users))
            dense, layout = nodes.example(x, x.shape), torch.contiguous_format
            self._in_rows[node] = _insert(
                place, aten.clone.default, (node,), dense, memory_format=layout
            )
        return self._in_rows.get(node, node)

    def _drop(self, m: Match) -> tuple[Node, int, float] | None:
        if m.dropout is None:
            return None
        device = (example := m.result.meta["val"]).device
        if device not in self._seeds:
            self._seeds[device] = checkpoints.saved_seed(m.dropout, example)
        if (seed := self._seeds[device]) > m.result:
            m.result.prepend(seed)
        return seed, self._count, arguments(m.dropout)[1]


def _insert(place: Node, op: Any, args: Sequence[Any], result: Any, **kwargs: Any) -> Node:
    node = nodes.insert(place, op, args, result, kwargs)
    node.meta.update({key: place.meta[key] for key in _PLACEMENT if key in place.meta})
    return node


def _take_from(op: Node, results: Sequence[Node | None]) -> None:
    """These nodes stay, with all that is noted of them, and become the results of `op`."""
    for k, node in enumerate(results):
        if node is not None:
            node.target, node.args, node.kwargs = operator.getitem, (op, k), {}
            op.append(node)


def _with_plain_products(m: Match) -> Match:
    """A `baddbmm` becomes a `bmm` and the first ops of the score function."""
    if (whole := m.products).target is aten.bmm.default:
        return m
    given, example = nodes.named(whole.target, whole.args, whole.kwargs), whole.meta["val"]
    added = [_insert(whole, aten.bmm.default, factors(whole), example)]
    whole.target, whole.args, whole.kwargs = aten.mul.Tensor, (added[0], given["alpha"]), {}
    if given["beta"] != 0:  # or else even a NaN in the bias is ignored
        added.append(_insert(whole, aten.mul.Tensor, whole.args, example))
        whole.target, whole.args = aten.add.Tensor, (added[1], given["self"])
        whole.kwargs = {"alpha": given["beta"]}
    return replace(m, products=added[0], scores=added + m.scores, replaced=added + m.replaced)


def _attribute(place: Node, name: str) -> Node:
    with place.graph.inserting_before(place):
        return place.graph.get_attr(name)


def _needed_before(place: Node, operands: list[Node], inside: set[Node]) -> list[Node] | None:
    """The nodes that must move before `place` for it to have `operands`, if they can."""
    late = [x for x in dict.fromkeys(operands) if x > place]
    for node in late:
        if not inside.isdisjoint(node.all_input_nodes):
            return None
        if node.op != "get_attr" and not nodes.is_movable(node):
            return None
        late += [x for x in node.all_input_nodes if x > place and x not in late]
    return sorted(late)


def _sink(node: Node, place: Node) -> None:
    """Moves the copies behind `node` next to `place`, where lowering looks through them."""
    while node.target in RESHAPES and not any(x < place for x in node.users):
        place.prepend(node)
        place, node = node, arguments(node)[0]


def _onwards(node: Node) -> Iterator[Node]:
    """The nodes after `node`, as long as each has a single reader."""
    while len(node.users) == 1:
        yield (node := next(iter(node.users)))


def _kept(result: Node, place: Node) -> Node:
    """`result` as a view of its copy with the heads side by side, which is likely to be saved."""
    turn = next((x for x in _onwards(result) if x.target not in RESHAPES), None)
    copy = turn and turn.target in _TURNS and next(_onwards(turn), None)
    if not turn or not copy or copy.target is not aten.clone.default or copy > place:
        return result
    if not statically_known_true(copy.meta["val"].numel() == result.meta["val"].numel()):
        return result
    _, *dims = arguments(turn)
    if turn.target is aten.permute.default:
        dims = [inverse([dim % len(dims[0]) for dim in dims[0]])]
    op: Any = turn.target
    with (x := copy.meta["val"]).fake_mode:
        return _insert(place, op, (copy, *dims), op(x, *dims))


def _fold_scale(m: Match) -> float:
    """If the queries are scaled for this alone, and so their gradient, both become copies."""
    q, q_grad = factors(m.products)[0], m.gradients[0]
    uses = {m.products, *(arguments(m.gradients[1])[:1] if m.gradients[1] else ())}
    if (
        q_grad is None
        or not {*q.users} <= uses
        or any(len(x.users) > 1 for x in uses - {m.products})
    ):
        return 1.0
    while q.target in RESHAPES and len(arguments(q)[0].users) == 1:
        q = arguments(q)[0]
    back = next((x for x in _onwards(q_grad) if x.target not in RESHAPES), None)
    if back is None or not (q.target is back.target is aten.mul.Tensor):
        return 1.0
    if not isinstance(scale := q.args[1], float) or back.args[1] != scale or not 0 < scale <= 1:
        return 1.0
    if arguments(q)[0].meta["val"].dtype is not q.meta["val"].dtype:
        return 1.0
    for node in (q, back):
        node.meta[nodes.STANDS_FOR] = node.target
        node.target, node.args = aten.clone.default, node.args[:1]
    return scale
