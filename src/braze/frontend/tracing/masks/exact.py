"""The ops that give the same on every device, so that a CPU can evaluate them while compiling."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from braze.frontend import nodes, overrides

aten = torch.ops.aten

MOST_NODES = 512  # of one mask

RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze", "alias", "detach"}
VIEWS = RESHAPES | {"expand", "slice", "select", "permute", "transpose", "t"}
ORDERINGS = {"lt", "le", "gt", "ge"}
SUMS = {"add", "sub", "rsub", "neg"}
POINTWISE = {
    *ORDERINGS,
    *SUMS,
    *("eq", "ne", "mul", "abs", "floor_divide", "remainder", "div"),
    *(f"{kind}_{op}" for kind in ("bitwise", "logical") for op in ("and", "or", "xor", "not")),
    *("where", "masked_fill", "clone", "_to_copy"),
}
_MOVES = VIEWS | {"where", "masked_fill", "clone", "tril", "triu", "constant_pad_nd", "index"}
_KNOWN = _MOVES | POINTWISE | {"arange", "cumsum", "cat", "repeat"}
_FILLS = {
    spelling.format(name): value
    for name, value in (("zeros", 0), ("ones", 1), ("full", "fill_value"))
    for spelling in ("{}", "new_{}", "{}_like")
} | {"scalar_tensor": "s"}


class Unknown(Exception):
    """The mask cannot be described, so it stays."""


def name(node: Node) -> str:
    return nodes.op_name(node.target).split(".")[1] if nodes.is_builtin(node.target) else ""


def is_leaf(node: Node) -> bool:
    """Whether it reads no element of a tensor of the graph."""
    return name(node) in _FILLS or node.target is aten.lift_fresh_copy.default


def recipe(mask: Node) -> list[Node]:
    """All that `mask` is computed from, and then itself."""
    found, stack = {mask}, [mask]
    while stack:
        node = stack.pop()
        x = node.meta.get("val")
        if not (name(node) in _KNOWN or is_leaf(node)) or not nodes.is_pure(node.target):
            raise Unknown
        if not isinstance(x, Tensor) or not all(type(n) is int and n > 0 for n in x.shape):
            raise Unknown
        if any(overrides.on_device(node.target, kind) for kind in {"cpu", x.device.type}):
            raise Unknown
        new = set() if is_leaf(node) else set(node.all_input_nodes) - found
        found |= new
        stack += new
        if len(found) > MOST_NODES:
            raise Unknown
    return sorted(found)


def leaf(node: Node) -> Tensor:
    """A fill takes no memory."""
    x = node.meta["val"]
    if name(node) not in _FILLS:
        (literal,) = node.all_input_nodes
        if literal.op != "get_attr" or node.graph.owning_module is None:
            raise Unknown
        held: Tensor = operator.attrgetter(str(literal.target))(node.graph.owning_module)
        if type(held) is not Tensor:
            raise Unknown
        return held.cpu()
    value: Any = _FILLS[name(node)]
    if isinstance(value, str):
        value = nodes.named(node.target, node.args, node.kwargs)[value]
    if not isinstance(value, int | float):
        raise Unknown
    return torch.full((), value, dtype=x.dtype, device="cpu").expand(x.shape)


def call(node: Node, args: Any, kwargs: Mapping[str, Any]) -> Tensor:
    """The op of `node` on tensors of the CPU."""
    dtype = node.meta["val"].dtype
    if name(node) not in _MOVES and _may_round(name(node), dtype, nodes.leaves((args, kwargs))):
        raise Unknown
    assert callable(node.target)
    is_placed = "device" in nodes.argument_names(node.target)
    result: Tensor = node.target(*args, **{**kwargs, **({"device": "cpu"} if is_placed else {})})
    if result.dtype is not dtype:
        raise Unknown
    return result


def _may_round(op: str, dtype: torch.dtype, operands: list[Any]) -> bool:
    """Devices round arithmetic on floats at different points, which spares only zeros and ones."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    numbers = [x for x in operands if isinstance(x, int | float)]
    has_floats = any(x.is_floating_point() for x in tensors) or float in map(type, numbers)
    if dtype.is_complex or (op in ("div", "floor_divide", "remainder") and has_floats):
        return True
    if not (has_floats or dtype.is_floating_point):
        return False
    if op in ("_to_copy", "cat"):
        return not (dtype.is_floating_point or dtype is torch.bool)
    are_bits = all(((x == 0) | (x == 1)).all() for x in tensors)
    if op == "mul":  # by a number that the dtype holds
        held = (torch.tensor(n, dtype=dtype, device="cpu").item() == n for n in numbers)
        return not (are_bits and all(held))
    return op not in POINTWISE or not (are_bits and all(n in (0, 1) for n in numbers))
