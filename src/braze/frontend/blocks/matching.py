"""Decides whether tracing a call would repeat an earlier one, with other tensors in its nodes.

Dynamo's guards say what a trace depends on. Those that begin at the earlier module or its arguments
are moved to the new ones, and must hold there. This asks more than the guards do: each object on
the way to a guarded value must have its twin, with the same type and the same keys.
"""

from __future__ import annotations

import dataclasses
import functools
import types
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from braze.frontend.blocks.calls import (
    Call,
    Traced,
    Unlike,
    is_plain,
    is_plain_tensor,
    signature,
    spelled,
    variables,
)
from braze.frontend.blocks.history import dynamo

# The guards that an object passes if its twin does. Any other needs the very same object.
_STRUCTURAL = {
    *("TYPE_MATCH", "TENSOR_MATCH", "HASATTR", "NOT_PRESENT_IN_GENERIC_DICT", "NOT_NONE_MATCH"),
    *("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT", "DICT_KEYS_MATCH", "DUPLICATE_INPUT"),
    *("DICT_CONTAINS", "DICT_NOT_CONTAINS"),
}
_MEMBERS = ("_parameters", "_buffers", "_modules")  # which a module's `__getattr__` searches


class Match:
    """Of `call` to `model`. Raises `Unlike` if there is none.

    A *place* is a source or a position among the computed arguments, in the model's terms.
    """

    def __init__(self, model: Traced, call: Call) -> None:
        self.model, self.call, self._history = model, call, call.history
        self.sources: dict[Any, Any] = {}  # of all that the model has read through its own roots
        self.differing: set[object] = set()  # the places where the two calls have other objects
        self.inputs: dict[Node, Any] = {}  # the call's variables, by the nodes of the model's
        self._twins: dict[int, int] = {}
        self._originals: dict[int, int] = {}
        self._tensors: list[tuple[Node, Any]] = []
        self._floats: list[Any] = []
        earlier = model.call
        if (earlier.shape, earlier.surroundings) != (call.shape, call.surroundings):
            raise Unlike("its arguments or its surroundings differ")
        self._seen = model.touched
        for k, (old, new) in enumerate(zip(earlier.computed, call.computed, strict=True)):
            self._pair(old.as_proxy().node, new.as_proxy().node, k)
            self.inputs[old.as_proxy().node] = new
            if old is not new:
                self._require_unseen(new)
        self._roots = dict(zip(earlier.roots, call.roots, strict=True))
        if [self._roots[root] for root in earlier.roots] != call.roots:
            raise Unlike("an argument is given twice")
        self._moved = {old: new for old, new in self._roots.items() if old != new}
        self.differing.update(self._moved)
        for root in list(self._moved):
            self._compare_from(root)

    def moved(self, source: Any) -> Any:
        """The call's source for one of the model's."""
        if source not in self._moved:
            parts = {
                field.name: moved
                for field in dataclasses.fields(source)
                if isinstance(part := getattr(source, field.name), torch._guards.Source)
                and (moved := self.moved(part)) != part
            }
            self._moved[source] = dataclasses.replace(source, **parts) if parts else source
        return self._moved[source]

    def guards(self) -> Iterator[Any]:
        """The call's, but for those that come with its tensors."""
        for old, new in self.sources.items():
            for guard in self._history.guards(old):
                create = guard.create_fn
                if guard.create_fn_name() == "DUPLICATE_INPUT":
                    other = self.moved(create.keywords["source_b"])
                    create = functools.partial(create, source_b=other)
                if guard.create_fn_name() != "TENSOR_MATCH":
                    yield dataclasses.replace(
                        guard, originating_source=new, create_fn=create, _hash=None
                    )

    def take_inputs(self) -> None:
        """Has Dynamo take the call's tensors and floats, which may give them symbolic sizes."""
        for source in self._floats:
            if type(self._taken(source)) is not variables.ConstantVariable:
                raise Unlike(f"{source.name} varies")
        for node, source in sorted(self._tensors, key=lambda pair: pair[0]):
            self.inputs[node] = variable = self._taken(source)
            if not is_plain_tensor(self._history, variable):
                raise Unlike(f"{source.name} is not a plain tensor")
            if signature(node) != signature(variable.as_proxy().node):
                raise Unlike(f"{source.name} has another layout")

    def repeats(self, traced: Traced) -> bool:
        """Whether the call, once it was traced, has given what a copy of the model would."""
        if len(self.model.body) != len(traced.body):
            return False
        nodes = {old: new.as_proxy().node for old, new in self.inputs.items()}
        nodes |= dict(zip(self.model.body, traced.body, strict=True))

        def contents(each: Traced, renamed: dict[Node, Node]) -> object:
            def spell(x: Any) -> Any:
                return renamed.get(x, x) if isinstance(x, Node) else spelled(x)

            steps: Any = [(node.op, node.target, node.args, node.kwargs) for node in each.body]
            return map_aggregate([steps, each.result], spell)

        return contents(self.model, nodes) == contents(traced, {})

    def _compare_from(self, root: Any) -> None:
        shared: set[Any] = set()  # the sources of objects that both calls have
        for source in self._history.read_through(root):
            if source != root and source in self._roots:
                raise Unlike("an argument is part of another")
            self.sources[source] = moved = self.moved(source)
            if source != root and source.base in shared:
                shared.add(source)
                continue
            old, new = self._history.value(source), self._history.value(moved)
            if is_plain(old) or is_plain(new):
                self._compare_plain(source, old, new)
                shared.add(source)
                continue
            if not isinstance(old, type | types.FunctionType | types.MethodType):
                self._pair(old, new, source)
            if old is new:
                shared.add(source)
            else:
                self._compare_objects(source, old, new)
            if isinstance(old, Tensor) and (variable := self._history.variable(old)) is not None:
                self._tensors.append((variable.as_proxy().node, moved))
            for guard in self._history.guards(source):
                self._check(guard, old, new)

    def _compare_plain(self, source: Any, old: Any, new: Any) -> None:
        if not (is_plain(old) and is_plain(new) and repr(old) == repr(new)):
            raise Unlike(f"{self.moved(source).name} differs")
        symbolic = self._history.output.unspec_variable_map
        if any(x.name in symbolic for x in self._history.read_through(source)):
            raise Unlike(f"{source.name} varies")
        if type(old) is float and any(map(_is_by_value, self._history.guards(source))):
            self._floats.append(self.moved(source))

    def _compare_objects(self, source: Any, old: Any, new: Any) -> None:
        if type(old) is not type(new) or (keys := _keys(old)) is None or keys != _keys(new):
            raise Unlike(f"{self.moved(source).name} differs")
        effects = self._history.output.side_effects
        for variable in filter(None, map(self._history.variable, (old, new))):
            if effects.is_modified(variable):
                raise Unlike(f"{self.moved(source).name} has been changed")
        if (known := self._history.variable(old)) and self.moved(known.source) == known.source:
            raise Unlike(f"the guards on {source.name} are on {known.source.name}")
        self._require_unseen(self._history.variable(new))

    def _check(self, guard: Any, old: Any, new: Any) -> None:
        kind, given = guard.create_fn_name(), getattr(guard.create_fn, "keywords", {})
        if kind == "DUPLICATE_INPUT":
            holds = self._history.value(self.moved(given["source_b"])) is new
        elif kind == "HASATTR":
            holds = hasattr(old, given["attr"]) == hasattr(new, given["attr"])
        else:
            holds = old is new or kind in _STRUCTURAL
        if not holds:
            raise Unlike(f"a guard on {self.moved(guard.originating_source).name} fails")

    def _pair(self, old: object, new: object, place: object) -> None:
        twins = (
            self._twins.setdefault(id(old), id(new)),
            self._originals.setdefault(id(new), id(old)),
        )
        if twins != (id(new), id(old)):
            raise Unlike("its objects are shared otherwise")
        if old is not new:
            self.differing.add(place)

    def _require_unseen(self, variable: Any) -> None:
        """Code that has met the new object by another way may compare it with its own."""
        if variable is None or id(variable) not in self._seen:
            return
        if not variable.is_tensor() or variable.as_proxy().node not in self.model.body:
            raise Unlike("an earlier call has read a part of it")

    def _taken(self, source: Any) -> Any:
        builder = variables.builder.VariableBuilder(self.call.tracer, source)
        return builder(self._history.value(source)).realize()


def _is_by_value(guard: Any) -> bool:
    return guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH")


def _keys(value: Any) -> object:
    """What code can learn of an object without reading a part of it. None if that is not known."""
    kind: Any = type(value)
    if kind in (tuple, list):
        return len(value)
    if kind in (dict, OrderedDict, set):
        return [repr(x) for x in value] if all(map(is_plain, value)) else None
    if kind is functools.partial:
        return list(vars(value))
    if kind is types.MethodType:
        return value.__func__
    if kind in (Tensor, torch.nn.Parameter):
        names = [name for name in vars(value) if name != "_dynamo_static_input_type"]
        return names, value.layout, value.dtype, value.requires_grad, value.is_leaf
    if isinstance(value, torch.nn.Module):
        if dynamo.side_effects.SideEffects.cls_supports_mutation_side_effects(kind):
            return list(vars(value)), [list(vars(value)[name]) for name in _MEMBERS]
    elif kind.__new__ is object.__new__ and kind.__getattribute__ is object.__getattribute__:
        return list(getattr(value, "__dict__", ())) or None
    return None
