"""Pickles what Dynamo has made of a frame: bytecode, the sources of guards, and FX graphs."""

from __future__ import annotations

import io
import operator
import pickle
import pkgutil
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Graph, GraphModule, Node

from braze.errors import Unreadable, Unstorable
from braze.frontend import private
from braze.frontend.caching.functions import CODE

_GlobalSource = private.find("torch._dynamo.source.GlobalSource")
_MORE_CODE = (
    *("co_consts", "co_nlocals", "co_stacksize", "co_name", "co_qualname", "co_filename"),
    *("co_firstlineno", "co_linetable"),
)


def dumps(item: object, renamed: Mapping[str, str] = {}) -> bytes:
    """`renamed` gives other names to globals that guards read."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if type(part) is _GlobalSource and part.global_name in renamed:
                return _GlobalSource, (renamed[part.global_name],)
            return _reduced(part)

    try:
        Pickler(file := io.BytesIO()).dump(item)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise Unstorable(f"a part of it does not pickle ({error})") from error
    return file.getvalue()


def loads(content: bytes) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, home: str, name: str) -> Any:
            module(home)
            return super().find_class(home, name)

    return Unpickler(io.BytesIO(content)).load()


def module(name: str) -> Any:
    """An entry may be another program's, so it must not import what this one would not."""
    if name in sys.modules:
        return sys.modules[name]
    if name.partition(".")[0] not in ("torch", "braze", "sympy", *sys.stdlib_module_names):
        raise Unreadable(f"{name} is not imported")
    return pkgutil.resolve_name(f"{name}:")


def _reduced(item: Any) -> Any:
    if isinstance(item, types.CodeType):
        return _code, ({name: getattr(item, name) for name in (*CODE, *_MORE_CODE)},)
    if isinstance(item, types.ModuleType):
        return module, (item.__name__,)
    if isinstance(item, OpOverload | OpOverloadPacket):
        return _op, (str(item),)
    if isinstance(item, HigherOrderOperator):
        return _op, (f"higher_order.{item.__name__}",)
    if isinstance(item, GraphModule):
        steps = [(n.name, n.op, n.target, n.args, n.kwargs) for n in item.graph.nodes]
        return _graph_module, (dict(item.named_children()), steps)
    if isinstance(item, Node):
        return _Result, (item.name,)
    if isinstance(item, types.FunctionType) and "<locals>" in item.__qualname__:
        home = sys.modules.get(item.__module__)  # as for `max_pool2d`, which a decorator makes
        if getattr(home, name := item.__name__, None) is item:
            return getattr, (home, name)
    if isinstance(item, torch.Tensor):
        raise Unstorable("it holds a tensor of this process")
    return NotImplemented


class _Result(str):
    """The name of a node."""


def _code(fields: dict[str, Any]) -> types.CodeType:
    return _code.__code__.replace(**fields)


def _op(path: str) -> Any:
    return operator.attrgetter(path)(torch.ops)


def _graph_module(children: dict[str, GraphModule], steps: list[Any]) -> GraphModule:
    """FX's own way is to trace the module's text again, which fails for a higher-order op."""
    graph, made = Graph(), dict[str, Node]()
    for name, op, target, *operands in steps:
        args, kwargs = torch.fx.node.map_aggregate(
            tuple(operands), lambda x: made[x] if isinstance(x, _Result) else x
        )
        made[name] = graph.create_node(op, target, args, dict(kwargs), name)
    return GraphModule(children, graph)
