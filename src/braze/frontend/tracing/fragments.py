"""Traces a few torch ops on their own, to find them in an ATen graph or to put them into one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from braze.errors import OptionError
from braze.frontend import private
from braze.frontend.corrections import fake_kernels, interpolation
from braze.frontend.corrections.strides import WITH_EAGERS_STRIDES
from braze.frontend.tensors import without_autocast

_proxies = private.Module("torch.fx.experimental.proxy_tensor")
_functional = private.Module("torch._subclasses.functional_tensor")
_mutations = private.Module("torch._functorch._aot_autograd.functional_utils")
_dispatch = private.Module("torch._dispatch.python")

# The keys of a node's `meta` that describe its own call, and not its place in the program.
_OF_THE_CALL = {"val", "tensor_meta", "unbacked_bindings", "eager_input_vals", "original_aten"}


def trace(
    function: Callable[..., Any],
    fakes: Sequence[Any],
    mode: Any,
    decompositions: Mapping[Any, Any] = {},
) -> GraphModule:
    """The functional ATen graph that AOTAutograd would make. `mode` is that of the `fakes`."""

    def pure(*inputs: Any) -> Any:
        results = function(*inputs)
        if any(_mutations.has_data_mutation(x) for x in inputs if isinstance(x, Tensor)):
            raise OptionError("it writes to an operand, and the graph must stay functional")
        return results

    functional = _functional.dispatch_functionalize(pure, _functional.FunctionalTensorMode())
    table = {**WITH_EAGERS_STRIDES, **fake_kernels.WITH_EAGERS_DTYPES, **decompositions}
    with (
        torch.no_grad(),
        without_autocast(),
        _dispatch.enable_python_dispatcher(),
        interpolation.as_in_eager(),
        mode,
    ):
        distinct = [x.detach() if isinstance(x, Tensor) else x for x in fakes]
        module: GraphModule = _proxies.make_fx(functional, table)(*distinct)
    module.graph.eliminate_dead_code()
    return module


def inline(node: Node, fragment: GraphModule) -> None:
    """Puts `fragment` in the place of `node`, whose input nodes are its inputs."""
    graph, owner = node.graph, node.graph.owning_module
    copies = dict(
        zip(fragment.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True)
    )
    with graph.inserting_before(node):
        results = fragment.graph.process_outputs(graph.graph_copy(fragment.graph, copies))
    place = {key: item for key, item in node.meta.items() if key not in _OF_THE_CALL}
    for original, copy in copies.items():
        if original.op != "placeholder":
            copy.meta = place | {k: x for k, x in original.meta.items() if k in _OF_THE_CALL}
        if original.op == "get_attr":
            copy.target = f"_inlined_{len(dir(owner))}"
            setattr(owner, copy.target, operator.attrgetter(str(original.target))(fragment))
    _substitute(node, results)


def _substitute(node: Node, result: Any) -> None:
    for user in list(node.users):
        if user.target is operator.getitem and isinstance(result, tuple | list):
            _substitute(user, operator.getitem(result, user.args[1]))
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)
