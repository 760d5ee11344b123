"""The steps between the chunks of a loss, from `frontend/tracing/logits/`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from braze.frontend.tracing.logits import ops
from braze.ir.graph import Call, Window
from braze.lower.calls import add_call
from braze.lower.graph import Form, Lowering

aten = torch.ops.aten


def after(lowering: Lowering, node: Node, x: Window, *earlier: Window) -> Window:
    stored = lowering.in_memory(earlier)
    lowering.b.steps.append(Call(None, (*stored,), (), (lowering.b.origin,), barrier=True))
    return x


def add_product(
    lowering: Lowering, node: Node, total: Window | None, a: Window, b: Window
) -> Window:
    operands, dtype = lowering.in_memory((a, b)), node.meta["val"].dtype
    overload, extra = ("out", ()) if dtype is a.value.dtype else ("dtype_out", (dtype,))
    if total is None:
        out: Window = lowering.result(node, node.meta["val"])
        add_call(lowering.b, getattr(aten.mm, overload), (*operands, *extra), {}, [], given=out)
        return out
    args = total, *operands, *extra  # nothing else reads the old total, so it needs no new value
    add_call(lowering.b, getattr(aten.addmm, overload), args, {"out": total}, [])
    return total


FORMS: Mapping[Any, Form] = {ops.after: after, ops.add_product: add_product}
