"""An ATen graph as Python, in the form of FX's `print_readable`. `reading.py` reads both."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node

from braze.debug.notation import annotation
from braze.frontend import nodes, origins

_INDENT = "    "


def print_class(module: GraphModule, name: str = "Graph") -> Iterator[str]:
    yield f"class {name}(torch.nn.Module):"
    yield from (_INDENT + line for line in _forward(module))
    for child_name, child in module.named_children():
        if isinstance(child, GraphModule):
            yield ""
            yield from (line and _INDENT + line for line in print_class(child, child_name))


def comment(text: str) -> str:
    plain = text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)
    return f"# {plain}"


def statement(node: Node) -> str:
    if node.op == "output":
        return f"return {_spelled(node.args[0])}"
    traced = annotation(node.meta.get("val"))
    name = f'{node.name}: "{traced}"' if traced else node.name
    if node.op == "placeholder":
        return name
    if node.op == "get_attr":
        return f"{name} = self.{node.target}"
    keywords = (f"{key}={_spelled(item)}" for key, item in node.kwargs.items())
    return f"{name} = {_spelled(node.target)}({', '.join([*map(_spelled, node.args), *keywords])})"


def _forward(module: GraphModule) -> Iterator[str]:
    yield "def forward("
    yield f"{_INDENT}self,"
    yield from (f"{_INDENT}{statement(x)}," for x in module.graph.find_nodes(op="placeholder"))
    yield "):"
    last: object = None
    for node in module.graph.nodes:
        if node.op == "placeholder":
            continue
        at = origins.origin(node)
        if at.file and last != (last := (at.file, at.line)):
            within = at.module or "forward"
            yield _INDENT + comment(f"File: {at.file}:{at.line} in {within}, code: {at.text}")
        yield _INDENT + statement(node)


def _spelled(item: Any) -> str:
    if isinstance(item, Node):
        return item.name
    if isinstance(item, list):
        return f"[{', '.join(map(_spelled, item))}]"
    if isinstance(item, tuple):
        return f"({', '.join(map(_spelled, item))}{',' * (len(item) == 1)})"
    if isinstance(item, dict):
        return f"{{{', '.join(f'{key!r}: {_spelled(part)}' for key, part in item.items())}}}"
    if nodes.is_overload(item):
        return f"torch.ops.{item}"
    if name := nodes.higher_order_name(item):
        return f"torch.ops.higher_order.{name}"
    if callable(item) and hasattr(item, "__name__"):
        return f"{str(item.__module__).lstrip('_')}.{item.__name__}"
    return repr(item)
