"""Gives a result that the loss does not use no gradient at all, as eager does.

To autograd a compiled graph is one op, which gets zeros for such a result. An input that only that
result reads would then get zeros in place of None, and an infinite derivative would make NaN. So
the backward graph is given None, and what only that tangent reaches is cut out of it.
"""

from __future__ import annotations

import functools
import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from braze.errors import BrazeError
from braze.frontend import nodes, private
from braze.frontend.corrections import detours

aten = torch.ops.aten

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_REACHED_BY = "braze_reached_by"  # a key of a node's `meta`: a bit for each tangent's position
_FORMULA = "braze_formula"  # another: the number of the user's backward function that it is part of


def pass_none(function: Any) -> None:
    """`function` is AOTAutograd's."""
    with private.optional("leaving out the gradients of unused results"):
        forward, key = function.forward, function._compiled_autograd_key
        if function.maybe_subclass_metadata is not None:
            function.backward = staticmethod(_with_subclasses(function))

        def without_zeros(ctx: Any, *inputs: Any) -> Any:
            ctx.set_materialize_grads(False)
            return forward(ctx, *inputs)

        def with_zeros(ctx: Any) -> Any:
            """Compiled autograd asks for this before it traces the whole backward graph."""
            ctx.set_materialize_grads(True)
            return key(ctx)

        function.forward = staticmethod(without_zeros)
        function._compiled_autograd_key = staticmethod(with_zeros)


class _Finished(Exception):
    """Carries the gradients past AOTAutograd, which cannot make a tensor subclass of None."""


def _with_subclasses(function: Any) -> Callable[..., Any]:
    torchs, tangents = function.backward, function.metadata.subclass_tangent_meta
    gradients = function.maybe_subclass_metadata.grad_input_metas

    def run(graph: detours.Parts, inputs: list[Any]) -> Sequence[Any]:
        """AOTAutograd has passed a single None for all parts of a subclass."""
        place = next(iter(graph.tangents), 0)
        for width in map(_width, tangents):
            if inputs[place] is None:
                inputs[place : place + 1] = [None] * width
            place += width
        results = graph.run_part(inputs)
        if any(_lacks_a_part(meta, results) for meta in gradients):
            raise _Finished(*(_whole(meta, results) for meta in gradients))
        return results

    def backward(*arguments: Any) -> Any:
        try:
            with detours.through(run):
                return torchs(*arguments)
        except _Finished as finished:
            if torch.is_grad_enabled():
                raise BrazeError(
                    "Under create_graph=True, a compiled function cannot leave a tensor subclass "
                    "without a gradient. Detach the results that the loss does not use."
                ) from None
            return finished.args

    return torch.compiler.disable(backward)  # type: ignore[no-untyped-call, no-any-return]


def _width(meta: Any) -> int:
    return sum(map(_width, meta.attrs.values())) if hasattr(meta, "attrs") else 1


def _lacks_a_part(meta: Any, results: Sequence[Any]) -> bool:
    start = getattr(meta, "flat_tensor_start_idx", None)
    return start is not None and any(x is None for x in results[start : start + meta.arg_count])


def _whole(meta: Any, results: Sequence[Any]) -> Any:
    if not hasattr(meta, "attrs"):
        return results[meta.unwrapped_idx]
    return None if _lacks_a_part(meta, results) else meta.creation_fn(results, is_runtime=True)


def tangents_of(graph: Graph) -> tuple[int, ...]:
    """Their positions among the inputs of a backward graph."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    return tuple(k for k, node in inputs if re.fullmatch(r"tangents_\d+", node.name))


def mark_formulas(joint: Graph, tensors: Iterable[Any]) -> None:
    """Call this between the two passes of a joint trace, with the tensors that they share.

    Eager runs all of a user's backward function, on zeros, if any of its results has a gradient.
    torch's own formulas leave out the terms of a result that has none.
    """
    latest: dict[int, Node] = {}

    def enter(number: int, *gradients: Any) -> None:
        latest[number] = next(iter(reversed(joint.nodes)))

    def leave(number: int, *gradients: Any) -> None:
        for node in itertools.takewhile(lambda x: x is not latest[number], reversed(joint.nodes)):
            node.meta[_FORMULA] = number

    stack: list[Any] = [getattr(x, "grad_fn", None) for x in tensors]
    seen: set[Any] = {None}
    while stack:
        if (op := stack.pop()) not in seen:
            seen.add(op)
            stack += (earlier for earlier, _ in op.next_functions)
            if isinstance(op, torch.autograd.function.BackwardCFunction) or "CppNode" in op.name():
                op.register_prehook(functools.partial(enter, len(seen)))
                op.register_hook(functools.partial(leave, len(seen)))


def mark_reached(graph: Graph) -> None:
    """Notes which tangents lead to each node, or to any other node of its formula."""
    inputs = graph.find_nodes(op="placeholder")
    formulas: dict[Node, object] = {inputs[k]: inputs[k] for k in tangents_of(graph)}
    reached = defaultdict[object, int](int, {inputs[k]: 1 << k for k in tangents_of(graph)})
    for node in graph.nodes:
        if node.op == "output" or _is_token(node) or isinstance(node.meta.get("val"), _NUMBERS):
            continue
        if _has_effect(node) or any(x in formulas for x in node.all_input_nodes):
            formulas[node] = node.meta.get(_FORMULA, node)
    before = None
    while before != (before := dict(reached)):
        for node, formula in formulas.items():
            for operand in filter(formulas.__contains__, node.all_input_nodes):
                reached[formula] |= reached[formulas[operand]]
    for node, formula in formulas.items():
        node.meta[_REACHED_BY] = reached[formula] or -1


def _has_effect(node: Any) -> bool:
    return nodes.higher_order_name(node.target) == "with_effects"


def _is_token(node: Node) -> bool:
    return node.target is operator.getitem and _has_effect(node.args[0]) and not node.args[1]


def drop_tangents(graph: Graph, missing: Collection[int]) -> None:
    """The marked graph then lacks those inputs, and returns None where only they had a part."""
    present = ~sum(1 << k for k in missing)
    dead = [node for node in graph.nodes if not node.meta.get(_REACHED_BY, -1) & present]
    gone = set(dead)
    for node in dead:
        while user := next((x for x in node.users if x not in gone), None):
            if user.op == "output":
                user.args = ([None if x is node else x for x in user.args[0]],)
            elif _is_token(user):
                user.replace_all_uses_with(node.args[0])
                graph.erase_node(user)
            elif (other := _other_term(user, node)) is not None:
                user.replace_all_uses_with(other)
                graph.erase_node(user)
            else:
                user.replace_input_with(node, _zeros_like(node, user))
    for node in reversed(dead):
        graph.erase_node(node)


def _other_term(total: Node, zero: Node) -> Node | None:
    """What `total` adds to `zero`, if that could stand in for it."""
    others = [x for x in total.all_input_nodes if x is not zero]
    if total.target is not aten.add.Tensor or total.kwargs or len(others) != 1:
        return None
    return others[0] if _layout(others[0].meta["val"]) == _layout(total.meta["val"]) else None


def _layout(x: Any) -> str:
    """As text, since comparing symbolic sizes would add guards."""
    is_strided = isinstance(x, torch.Tensor) and x.layout is torch.strided
    return str((x.dtype, x.shape, x.stride(), x.storage_offset()) if is_strided else id(x))


def _zeros_like(node: Node, before: Node) -> Node:
    like = node.meta["val"]
    kind, example = {"dtype": like.dtype, "device": like.device}, nodes.example(like, like.shape)
    zeros = nodes.insert(before, aten.full.default, ([], 0), example, kind)
    zeros.update_arg(0, [*like.shape])  # FX warns of a new node with symbolic sizes
    return zeros
