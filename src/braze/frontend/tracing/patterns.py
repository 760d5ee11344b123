"""A graph pass that replaces one pattern of torch ops with another.

A match takes two steps. The pattern's ops, traced once on the examples, find its operands whatever
their sizes. It is then traced on those very operands, and every argument of every op must agree.
"""

from __future__ import annotations

import functools
import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true, sym_eq

from braze.errors import OptionError
from braze.frontend import nodes
from braze.frontend.tracing import fragments
from braze.frontend.tracing.decompositions import FOR_TRAINING
from braze.frontend.tracing.fakes import FakeTensorMode

log = logging.getLogger("braze")

aten = torch.ops.aten

_SYNONYMS: Mapping[Any, Any] = {aten._unsafe_view.default: aten.view.default}


def replace_pattern(
    pattern: Callable[..., Any], replacement: Callable[..., Any], examples: Sequence[Tensor]
) -> Callable[[Graph], None]:
    """A pass, for `joint_passes` or `post_grad_passes`, that swaps in `replacement` for `pattern`.

    Args:
        pattern: A function of tensors. If it has several results, the last one that it computes
            must depend on the others.
        replacement: A function that takes the same tensors, and gives the same results.
        examples: Arguments for `pattern`. A match has their dtypes, ranks and kind of device, and
            any sizes.
    """
    if not (isinstance(examples, tuple | list) and all(isinstance(x, Tensor) for x in examples)):
        raise OptionError("replace_pattern takes its examples as a list of tensors.")
    forms = [_Form(pattern, examples, {})]
    if any(node.target in FOR_TRAINING for node in forms[0].outline.nodes):
        forms.append(_Form(pattern, examples, FOR_TRAINING))

    def replace(graph: Graph) -> None:
        if any("example_value" in x.meta and "val" not in x.meta for x in graph.nodes):
            raise OptionError("A pattern is one of ATen ops, so it cannot be in pre_grad_passes.")
        count = 0
        for node in list(graph.nodes):
            if found := next(filter(None, (form.ending_at(node) for form in forms)), None):
                _replace(node, replacement, *found)
                count += 1
        log.info("the pattern %s has %d matches", getattr(pattern, "__name__", pattern), count)

    return replace


class _Form:
    """The pattern as one table of decompositions traces it."""

    def __init__(
        self, pattern: Callable[..., Any], examples: Sequence[Tensor], table: Mapping[Any, Any]
    ) -> None:
        self._trace = functools.partial(fragments.trace, pattern, decompositions=table)
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        fakes = [mode.from_tensor(x, static_shapes=True) for x in examples]
        self.outline = self._trace(fakes, mode).graph
        if self.outline.find_nodes(op="get_attr"):
            raise OptionError("A pattern cannot hold a tensor of its own. Make it an argument.")
        if any(nodes.is_random(x.target, x.args, x.kwargs) for x in self.outline.nodes):
            raise OptionError("A pattern cannot draw random numbers, which a backward may share.")
        computes = any(node.op == "call_function" for node in self.outline.nodes)
        if not (computes and _match(self.outline, _last(self.outline), exact=False)):
            raise OptionError(
                "A pattern must compute its last result from all its arguments and other results."
            )

    def ending_at(self, node: Node) -> tuple[list[Node], list[Node]] | None:
        """The operands and the results of a match."""
        if not (found := _match(self.outline, node, exact=False)):
            return None
        fakes = [x.meta["val"] for x in found[0]]
        mode = fakes[0].fake_mode
        try:
            with mode.shape_env.suppress_guards():
                graph = self._trace(fakes, mode).graph
        except Exception:  # the pattern does not accept operands of these shapes
            return None
        exact = _match(graph, node, exact=True)
        return exact if exact == found else None


def _results(pattern: Graph) -> list[Any]:
    return nodes.leaves(pattern.output_node().args)


def _last(pattern: Graph) -> Node:
    return max(pattern.output_node().all_input_nodes)


def _match(pattern: Graph, end: Node, *, exact: bool) -> tuple[list[Node], list[Node]] | None:
    """Unless it is `exact`, only the ops and the way that tensors flow between them must agree."""
    bound: dict[Node, Node] = {}

    def agree(want: Any, got: Any) -> bool:
        if (
            isinstance(want, tuple | list)
            and isinstance(got, tuple | list)
            and len(want) == len(got)
        ):
            return all(map(agree, want, got))
        if not _holds_tensors(want):
            return not exact or _spelled(want) == _spelled(got)
        if want in bound or not _holds_tensors(got):
            return want in bound and bound[want] is got
        bound[want] = got
        if want.op == "placeholder":
            return _kind(want.meta["val"]) == _kind(got.meta["val"])
        if _SYNONYMS.get(want.target, want.target) != _SYNONYMS.get(got.target, got.target):
            return False
        return agree(_arguments(want), _arguments(got))

    inputs, results = pattern.find_nodes(op="placeholder"), _results(pattern)
    if not agree(_last(pattern), end) or not all(x in bound for x in (*inputs, *results)):
        return None
    return [bound[x] for x in inputs], [bound[x] for x in results]


def _kind(x: Any) -> object:
    return isinstance(x, Tensor) and (x.dtype, x.ndim, x.device.type)


def _holds_tensors(item: Any) -> bool:
    return isinstance(item, Node) and isinstance(item.meta.get("val"), Tensor | tuple | list)


def _arguments(node: Node) -> list[Any]:
    if nodes.is_overload(node.target):
        return nodes.positional(node.target, node.args, node.kwargs)
    return [*node.args, *sorted(node.kwargs.items())]


def _spelled(item: Any) -> str:
    return repr(item.meta.get("val") if isinstance(item, Node) else item)


def _replace(
    end: Node, replacement: Callable[..., Any], operands: list[Node], results: list[Node]
) -> None:
    """Whatever else reads the pattern's intermediate values, as a backward may, keeps them."""
    wanted = [x.meta["val"] for x in results]

    def replacing(*tensors: Tensor) -> list[Any]:
        given = nodes.leaves(replacement(*tensors))
        if len(given) != len(wanted) or not all(map(_are_alike, given, wanted)):
            raise OptionError(f"the replacement gives {_listed(given)}, not {_listed(wanted)}")
        return given

    following, graph = end.next, end.graph
    with graph.inserting_before(following):
        call = graph.call_function(replacing, tuple(operands))
        call.meta = end.meta | {"val": wanted}
        for k, old in enumerate(results):
            new = graph.call_function(operator.getitem, (call, k))
            new.meta = dict(old.meta)
            old.replace_all_uses_with(new, lambda user: user > call)


def _are_alike(got: Any, want: Tensor) -> bool:
    if not isinstance(got, Tensor) or (got.dtype, got.device) != (want.dtype, want.device):
        return False
    return statically_known_true(sym_eq(tuple(got.shape), tuple(want.shape)))


def _listed(items: Sequence[Any]) -> str:
    return ", ".join(
        f"{x.dtype}{list(x.shape)}" if isinstance(x, Tensor) else repr(x) for x in items
    )
