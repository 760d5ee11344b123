"""From a printed ATen graph back to FX. The class is never run: each line becomes a node."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from braze.errors import InputError

ANNOTATION = "braze_annotation"  # a key of a node's `meta`

_PLACE = re.compile(r"\s*# File: (.+):(\d+) in .*?, code: (.*)")
_NAMES = {"torch": torch, "operator": operator, "math": math, "device": torch.device}
_CONSTANTS = {"inf": math.inf, "nan": math.nan}
_OPERATORS: Mapping[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}

Constant = Callable[[str, str], torch.Tensor]
"""From an attribute's dotted name and its annotation to its value."""


def read_class(
    tree: ast.ClassDef,
    lines: Sequence[str],
    names: Mapping[str, Any],
    constant: Constant,
    prefix: str = "",
) -> GraphModule:
    """`lines` are the whole file's, and `names` what its statements may use beside torch."""
    attributes: dict[str, Any] = {
        inner.name: read_class(inner, lines, names, constant, f"{prefix}{inner.name}.")
        for inner in tree.body
        if isinstance(inner, ast.ClassDef)
    }
    forward = next((x for x in tree.body if isinstance(x, ast.FunctionDef)), None)
    if forward is None:
        raise InputError(f"the class {tree.name} has no forward method")
    graph = _Reader(lines, {**_NAMES, **_CONSTANTS, **names}).read(forward)
    output = graph.output_node()
    if not prefix:  # a score function, for one, returns a bare value
        (results,) = output.args
        output.args = (tuple(results) if isinstance(results, list | tuple) else (results,),)
    for node in graph.find_nodes(op="get_attr"):
        if node.target not in attributes:
            attributes[node.target] = constant(prefix + node.target, node.meta[ANNOTATION])
    return GraphModule(attributes, graph)


class _Reader:
    def __init__(self, lines: Sequence[str], names: dict[str, Any]) -> None:
        self._lines = lines
        self._names = names
        self._graph = Graph()

    def read(self, forward: ast.FunctionDef) -> Graph:
        for parameter in (x for x in forward.args.args if x.arg != "self"):
            self._define(
                self._graph.placeholder(parameter.arg), parameter.arg, parameter.annotation
            )
        trace, seen = None, forward.lineno
        for line in forward.body:
            for place in filter(None, map(_PLACE.match, self._lines[seen : line.lineno])):
                trace = f'File "{place[1]}", line {place[2]}, in forward\n    {place[3]}\n'
            seen = line.lineno
            try:
                self._statement(line, trace)
            except (NameError, AttributeError, KeyError, TypeError) as error:
                raise InputError(
                    f"line {line.lineno} is not an ATen op that this process knows: "
                    f"{ast.unparse(line)}\n{error!r}. For a custom op, import its library "
                    "at the top of the file."
                ) from None
        if not self._graph.find_nodes(op="output"):
            raise InputError("the graph has no return statement")
        return self._graph

    def _statement(self, line: ast.stmt, trace: str | None) -> None:
        match line:
            case ast.Return(value=ast.expr() as value):
                self._graph.output(self._value(value))
            case ast.Assign(value=ast.Constant(value=None)):
                pass  # FX drops each value after its last use
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                self._define(self._node(value, name), name, None, trace)
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                self._define(self._node(value, name), name, line.annotation, trace)
            case _:
                raise TypeError("it is no assignment")

    def _node(self, value: ast.expr, name: str) -> Node:
        keywords: dict[str, Any] = {}
        match value:
            case ast.Attribute(value=ast.Name(id="self"), attr=attribute):
                return self._graph.create_node("get_attr", attribute, name=name)
            case ast.Call(func=function, args=operands):
                target = self._value(function)
                keywords = {str(word.arg): self._value(word.value) for word in value.keywords}
            case ast.Subscript(value=whole, slice=position):
                target, operands = operator.getitem, [whole, position]
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                target, operands = _OPERATORS[type(sign)], [left, right]
            case ast.UnaryOp(sign, operand):
                target, operands = _OPERATORS[type(sign)], [operand]
            case _:
                raise TypeError("it is no call")
        arguments = tuple(map(self._value, operands))
        return self._graph.create_node("call_function", target, arguments, keywords, name)

    def _value(self, tree: ast.expr) -> Any:
        return eval(compile(ast.Expression(tree), "<graph>", "eval"), self._names)

    def _define(
        self, node: Node, name: str, annotation: ast.expr | None, trace: str | None = None
    ) -> None:
        self._names[name] = node
        text = annotation.value if isinstance(annotation, ast.Constant) else ""
        node.meta.update({ANNOTATION: text, "stack_trace": trace})
