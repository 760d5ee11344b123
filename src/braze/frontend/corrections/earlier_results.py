"""Finds the results from which other results are computed, and the whole gradient of each.

To autograd a compiled graph is one op, so it knows only the gradient that reaches a result from
outside. Tracing marks the node that adds what comes through later results, and a part of the
backward graph may end or start there. `gradient_readers.py` runs those parts.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental import proxy_tensor

from braze.errors import BrazeError
from braze.frontend import private
from braze.frontend.corrections import detours
from braze.frontend.corrections.overlap import parts

Noted: TypeAlias = tuple[int, bool]
"""A result's position, or the complement of an input's, and whether its gradient is a tangent."""

FEATURE = "the gradient of a result that another is computed from"

_GRADIENT_OF = "braze_gradient_of"  # a key of a node's `meta`: a bit for each result's position
_from_functional = private.find("torch._functorch._aot_autograd.functional_utils.from_fun")


class Earlier(NamedTuple):
    """A result, or an input that the graph updates, from which another result is computed."""

    position: int
    tangent: int | None  # which of them. A view that AOTAutograd takes anew has none.
    obstacle: str  # to running the backward graph in parts


def mark(noted: list[Noted], tracer: Any, inputs: Sequence[Any], results: Sequence[Any]) -> None:
    """Call this between the two passes of a joint trace. The second one then fills `noted`."""

    def note(position: int, gradient: Tensor | None) -> None:
        with private.optional(FEATURE):
            if gradient is not None:
                node = node_of(gradient, tracer)
                noted.append((position, node.op == "placeholder"))
                if position >= 0:
                    node.meta[_GRADIENT_OF] = node.meta.get(_GRADIENT_OF, 0) | 1 << position

    derived = [(k, x) for k, x in enumerate(results) if getattr(x, "grad_fn", None)]
    updated = [(~k, x) for k, x in enumerate(inputs) if getattr(x, "grad_fn", None)]
    for position, x in (*(derived if len(derived) > 1 else ()), *updated):
        x.register_hook(functools.partial(note, position))


def node_of(gradient: Tensor, tracer: Any) -> Node:
    part = next(parts([_from_functional(gradient)]))
    return proxy_tensor.get_proxy_slot(part, tracer).proxy.node  # type: ignore[no-any-return]


def amend(noted: list[Noted], graph: Graph, wholes: Mapping[int, Node]) -> None:
    """For results of copied layers, whose gradients `mark` saw in part. Later ones come first."""
    slots = [k for k, (position, _) in enumerate(noted) if position in wholes]
    positions = [position for position in wholes if position in dict(noted)]
    others = ~sum(1 << position for position in positions)
    for node in graph.nodes if positions else ():
        if bits := node.meta.pop(_GRADIENT_OF, 0) & others:
            node.meta[_GRADIENT_OF] = bits
    for slot, position in zip(slots, positions, strict=True):
        node = wholes[position]
        noted[slot] = position, node.op == "placeholder"
        node.meta[_GRADIENT_OF] = node.meta.get(_GRADIENT_OF, 0) | 1 << position


def among(noted: Sequence[Noted], function: Any) -> Iterator[Earlier]:
    """`function` is AOTAutograd's. Later results come first."""
    metadata, obstacle = function.metadata, ""
    if function.maybe_subclass_metadata is not None or metadata.tokens:
        obstacle = "in a graph with tensor subclasses or ordered effects"
    updated = [metadata.input_info[k] for k in metadata.mutated_inp_runtime_indices]
    first = sum(info.mutates_data and info.requires_grad for info in updated)
    own = (
        k
        for k, info in enumerate(metadata.output_info)
        if info.output_type.name in ("non_alias", "unsafe_view_alias", "custom_function_view")
        if getattr(info, "requires_grad_for_backward", info.requires_grad)
    )
    tangents = {k: n for n, k in enumerate(own, first)}
    for k, is_tangent in noted:
        is_own = k in tangents or k < 0  # the tangent that its gradient starts from
        if is_own and is_tangent:
            continue
        if k < 0 and first:
            yield Earlier(k, None, "for an input that the function updates in place")
        elif k >= 0 and metadata.output_info[k].output_type.name != "is_input":
            yield Earlier(k, tangents.get(k), obstacle)


def is_whole_gradient(node: Node) -> bool:
    return _GRADIENT_OF in node.meta


def is_marked(graph: Graph) -> bool:
    return any(map(is_whole_gradient, graph.nodes))


def cut(graph: Graph, given: detours.Given, wanted: int | None) -> None:
    """Makes a backward graph start from the `given` gradients, and end at the `wanted` one."""
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    for position, tangent in given:
        whole = _gradient_of(graph, position)
        whole.target, whole.args = torch.ops.aten.mul.Tensor, (inputs[tangent], 1)
        whole.kwargs = {}
    if wanted is not None:
        output.args = ([_gradient_of(graph, wanted)],)
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    elif given:
        graph.eliminate_dead_code()


def _gradient_of(graph: Graph, position: int) -> Node:
    marked: Iterator[Node] = (x for x in graph.nodes if x.meta.get(_GRADIENT_OF, 0) >> position & 1)
    return next(marked, None) or refuse("after a graph pass has replaced it")


def refuse(case: str) -> NoReturn:
    raise BrazeError(
        "One result of a compiled function is computed from another. braze cannot give the whole "
        f"gradient of the earlier one {case}. Compute the later one in another function."
    )
