"""One call of a module, and what tracing it has left behind."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from braze.frontend import nodes
from braze.frontend.blocks.history import History, dynamo, existed
from braze.frontend.caching.values import SPELLED
from braze.frontend.nodes import example_value

FEWEST_NODES = 6  # comparing two calls costs about as much as tracing a few

variables = dynamo.variables
SEQUENCES = (variables.TupleVariable, variables.ListVariable)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Unlike(Exception):
    """Why a call must be traced."""


class Call:
    """The module and its arguments: the sources of those that have one, and the others' shape."""

    def __init__(
        self, history: History, tracer: Any, module: Any, args: Any, kwargs: Mapping[str, Any]
    ) -> None:
        self.history, self.tracer, self.module = history, tracer, module
        self.given = [module, *args, *kwargs.values()]
        self.roots: list[Any] = []
        self.computed: list[Any] = []  # the variables of tensors and sizes that the graph computes
        self.shape = list(kwargs), [self._shape(x) for x in self.given]
        self.surroundings = history.surroundings(tracer)

    def _shape(self, given: Any) -> object:
        if (source := given.source) is not None:
            while isinstance(source, dynamo.source.NNModuleSource):
                source = source.base
            self.roots.append(source)
            return "root"
        kind = type(given)
        if kind in SEQUENCES:
            return kind, [self._shape(x) for x in given.items]
        if kind is variables.SymNodeVariable or is_plain_tensor(self.history, given):
            self.computed.append(given)
            return kind, signature(given.as_proxy().node)
        return spelled(given)


class Traced:
    """Make it before Dynamo traces the call, and `finish` it afterwards."""

    def __init__(self, call: Call) -> None:
        self.call, history = call, call.history
        modes = call.tracer.symbolic_torch_function_state.mode_stack
        changed = filter(existed, (*history.mutated, *history.assigned))
        self._reachable = history.within([*call.given, *modes, *changed])
        self._first_attributes = self._attributes()
        self._mutations, self._pushes = len(history.mutated), len(history.pushed)
        self._last, self._records = history.last_node(), history.records()
        computed = (x.as_proxy().node for x in call.computed)
        self._first_sights = {x: signature(x) for x in computed}

    def finish(self, result: Any) -> None:
        """Raises `Unlike` unless the nodes and the guards are all that the call has left."""
        history = self.call.history
        self.body = history.nodes_after(self._last)
        self.pushed = history.pushed[self._pushes :]
        self.is_quiet = history.records() == self._records
        if len(self.body) < FEWEST_NODES:
            raise Unlike("it is small")
        self.require_unchanged_objects()
        for node in self.body:
            is_call = node.op in ("call_function", "call_method") and "example_value" in node.meta
            if not is_call or "unbacked_bindings" in node.meta or _changes_layout(node):
                raise Unlike(f"it has the node {node.name}")
        own = set(self.body)
        outer = (x for node in self.body for x in node.all_input_nodes if x not in own)
        self.inputs = {x: signature(x) for x in outer}
        if any(signature(x) != seen for x, seen in self._first_sights.items()):
            raise Unlike("it changes the layout of an argument")
        self.result = self._template(result)
        for variable in self._reachable.values():
            if isinstance(variable, variables.functions.LocalGeneratorObjectVariable):
                raise Unlike("it may advance a generator")

    @functools.cached_property
    def touched(self) -> dict[int, Any]:
        """All variables that its code may have looked at, by id."""
        found = self.call.history.within(self.pushed)
        if any(isinstance(x.source, dynamo.source.ConstantSource) for x in found.values()):
            raise Unlike("it assumes a result to be constant")
        return found

    def require_unchanged_objects(self) -> None:
        """Of those that the call could reach, since its start. An attribute may be put back."""
        mutated = self.call.history.mutated[self._mutations :]
        if any(map(self._reaches, mutated)) or self._attributes() != self._first_attributes:
            raise Unlike("an object that it could read has changed")

    def _reaches(self, variable: Any) -> bool:
        return existed(variable) or id(variable) in self._reachable

    def _attributes(self) -> dict[int, dict[str, object]]:
        assigned = self.call.history.assigned.items()
        return {
            id(owner): {name: spelled(x.unwrap()) for name, x in attributes.items()}
            for owner, attributes in assigned
            if self._reaches(owner)
        }

    def _template(self, result: Any) -> Any:
        """Lists and tuples of nodes and constant variables."""
        if result.source is None or result.is_tensor() or result.is_constant_none():
            result = result.unwrap()
            if type(result) in SEQUENCES and id(result) not in self._reachable:
                made = map(self._template, result.items)
                return tuple(made) if type(result) is variables.TupleVariable else list(made)
            if type(result) is variables.ConstantVariable and type(result.value) in SPELLED:
                return variables.ConstantVariable.create(result.value)
            if is_plain_tensor(self.call.history, result):
                return result.as_proxy().node
        raise Unlike(f"it returns a {result.python_type_name()}")


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if type(value) is tuple else type(value) in SPELLED


def spelled(item: Any) -> object:
    """A plain value or its variable is its text. The caller must keep anything else alive."""
    value = item.value if type(item) is variables.ConstantVariable else item
    return repr(value) if is_plain(value) else id(item)


def is_plain_tensor(history: History, variable: Any) -> bool:
    is_tensor = type(variable) is variables.TensorVariable
    return is_tensor and not history.output.side_effects.has_pending_mutation(variable)


def _changes_layout(node: Node) -> bool:
    """As `t_` does. Dynamo then updates a variable, which a copy of the node would not."""
    name = nodes.op_name(node.target).removeprefix("aten.").partition(".")[0]
    packet = getattr(torch.ops.aten, name, None) if re.fullmatch(r".*[^_]_", name) else None
    overloads = [getattr(packet, x) for x in packet.overloads()] if packet else []
    return name == "requires_grad_" or any(torch.Tag.inplace_view in x.tags for x in overloads)


def signature(node: Node) -> object:
    """All that tracing can learn of a node's value. One that may tell more equals no other."""
    return [_signature(x) for x in nodes.leaves(example_value(node))]


def _signature(x: Any) -> object:
    if isinstance(x, _SYMBOLIC):
        return type(x), x.node.expr
    if type(x) is not torch._subclasses.FakeTensor:
        return spelled(x)
    if x.layout is not torch.strided or x.is_nested or x.constant is not None:
        return id(x)
    layout = [_signature(n) for n in (*x.shape, *x.stride(), x.storage_offset())]
    keys = torch._C._dispatch_keys(x).raw_repr()
    history = x.requires_grad, x.is_leaf, x._is_view(), isinstance(x, torch.nn.Parameter)
    return x.dtype, x.device, layout, keys, history
