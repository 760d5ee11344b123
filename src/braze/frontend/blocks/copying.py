"""Gives Dynamo's graph the nodes and the guards of a call, from those of an equal one."""

from __future__ import annotations

from typing import Any

from torch.fx import Node, map_arg

from braze.frontend.blocks.calls import variables
from braze.frontend.blocks.history import dynamo
from braze.frontend.blocks.matching import Match

_STACK = "nn_module_stack"


def copy(match: Match) -> Any:
    """Gives the call's result. Each op runs on fake tensors, for its aliases and its history."""
    call, model, tracer = match.call, match.model, match.call.tracer
    output = tracer.output
    dynamo.guards.install_guard(*match.guards())
    output.root_tracer.traced_sources.update(match.sources.values())
    ordered = output.guard_on_key_order
    ordered.update([new for old, new in match.sources.items() if old in ordered])
    call.history.pushed += model.pushed

    made = dict(match.inputs)
    copies, stacks = {old: new.as_proxy().node for old, new in made.items()}, _Stacks(match)
    with dynamo.utils._disable_saved_tensors_hooks_during_tracing():
        for node in model.body:
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: copies.get(x, x))
            copies[node] = new = output.create_node(node.op, node.target, args, kwargs, node.name)
            new.meta |= {k: x for k, x in node.meta.items() if k != "example_value"}
            new.meta[_STACK] = stacks.moved(node.meta[_STACK])
            example = dynamo.utils.get_fake_value(new, tracer, allow_non_graph_fake=True)
            dynamo.utils.set_example_value(new, example)

    def built(part: Any) -> Any:
        if type(part) is tuple:
            return variables.TupleVariable([*map(built, part)])
        if type(part) is list:
            is_new = variables.base.ValueMutationNew()
            return variables.ListVariable([*map(built, part)], mutation_type=is_new)
        if isinstance(part, Node) and part not in made:
            made[part] = _variable(tracer, copies[part])
        return made[part] if isinstance(part, Node) else part

    return built(model.result)


def _variable(tracer: Any, node: Node) -> Any:
    proxy, example = tracer.output.root_tracer.proxy(node), node.meta["example_value"]
    kind = variables.TensorVariable
    return variables.builder.handle_traced_output(example, tracer, proxy, {}, None, kind)


class _Stacks:
    """Each node notes the calls of modules that it is within, as a key, a path and a class."""

    def __init__(self, match: Match) -> None:
        module, tracer = match.call.module, match.call.tracer
        place = str(id(module.value)), module.get_nn_module_stack_source(), tracer, module.value
        with variables.nn_module.record_nn_module_stack(*place):
            self._outer = dict(tracer.nn_module_stack)

    def moved(self, stack: dict[str, Any]) -> dict[str, Any]:
        key, (path, _) = next(reversed(self._outer.items()))
        (_, (old_path, _)), *inner = list(stack.items())[len(self._outer) - 1 :]
        moved = {f"{key}/{k}": (x.replace(old_path, path, 1), kind) for k, (x, kind) in inner}
        return self._outer | moved
