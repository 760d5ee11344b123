"""Reading a tensor's one element into a number of the program's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from braze.ir import expr as ex
from braze.ir.graph import Number, Window
from braze.lower.calls import add_call
from braze.lower.graph import Form, Lowering
from braze.sizes import Size

aten = torch.ops.aten


def read(lowering: Lowering, element: Window, number: Number) -> Number:
    """Add the step that makes `number` the one element of a tensor, on any device."""
    operand = lowering.layouts.in_memory(element)
    learned = [(number, ())]
    add_call(lowering.b, aten._local_scalar_dense.default, (operand,), {}, [], learned=learned)
    return number


def truth(lowering: Lowering, condition: Window | Number | bool) -> Size:
    """1 or 0."""
    if not isinstance(condition, Window):
        return condition.size if isinstance(condition, Number) else int(condition)
    if condition.value.dtype is not torch.bool:
        view, lowering.b.device = lowering.layouts.readable(condition), condition.value.device
        nonzero = lowering.b.compute((), lambda i: ex.apply("ne", view.at([0] * view.ndim), 0))
        condition = lowering.b.strided(nonzero, ())
    return read(lowering, condition, lowering.symbols.bounded(0, 1, 1)).size


def item(lowering: Lowering, node: Node, x: Window) -> Any:
    for number, _ in lowering.symbols.learned_by(node):
        read(lowering, x, number)
    return node.meta["val"]


FORMS: Mapping[Any, Form] = {aten._local_scalar_dense.default: item}
