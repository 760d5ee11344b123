"""Views are windows as traced, except where a number from data decides their place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from braze import sizes
from braze.ir.graph import Window
from braze.ir.host import map_leaves
from braze.lower.builder import Unsupported
from braze.lower.graph import Form, Lowering
from braze.lower.layouts import VIEWS
from braze.lower.positions import checked_position, wrapped
from braze.sizes import Size

aten = torch.ops.aten


def view(lowering: Lowering, node: Node, x: Window, /, *args: Any, **kwargs: Any) -> Any:
    if node.meta.get("unbacked_bindings"):
        raise Unsupported("its result decides a size")
    layouts, size = lowering.layouts, lowering.symbols.size
    start = node.all_input_nodes[0].meta["val"].storage_offset()
    if node.target is aten.as_strided.default and (
        layouts.is_external(x.value) or size(start) != x.offset
    ):
        raise Unsupported("it addresses storage that braze did not lay out")

    def window(example: torch.Tensor) -> Window:
        like, moved = layouts.like(example), size(example.storage_offset() - start)
        return Window(x.value, like.shape, like.strides, x.offset + moved)

    result = map_leaves(window, node.meta["val"])
    if node.target is aten.as_strided.default and not layouts.contains(result):
        raise Unsupported("it may reach past the end of its storage")
    return result


def select(lowering: Lowering, node: Node, x: Window, dim: int, index: Size) -> Any:
    dim %= len(x.shape)
    moved = checked_position(lowering.b, index, x.shape[dim]) * x.strides[dim]
    shape, strides = (row[:dim] + row[dim + 1 :] for row in (x.shape, x.strides))
    return _placed(lowering, node, x, Window(x.value, shape, strides, moved))


def slice_(
    lowering: Lowering,
    node: Node,
    x: Window,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Any:
    if not node.meta.get("unbacked_bindings"):
        return view(lowering, node, x)
    extent = x.shape[dim]
    first, last = (
        default if given is None else _clamped(wrapped(given, extent), extent)
        for given, default in ((start, 0), (end, extent))
    )
    shape, strides = list(x.shape), list(x.strides)
    shape[dim], strides[dim] = (
        sizes.ceildiv(sizes.maximum(last - first, 0), step),
        strides[dim] * step,
    )
    return _placed(
        lowering, node, x, Window(x.value, (*shape,), (*strides,), first * x.strides[dim])
    )


def contiguous(lowering: Lowering, node: Node, x: Window, **_: Any) -> Window:
    """Tracing leaves none. These are of saved tensors, from `frontend.saved`."""
    return lowering.layouts.relaid(x, lowering.layouts.like(node.meta["val"]))


def _clamped(position: Size, extent: Size) -> Size:
    return sizes.minimum(sizes.maximum(position, 0), extent)


def _placed(lowering: Lowering, node: Node, x: Window, result: Window) -> Any:
    """The result of `node`, given as a `result` whose offset counts from that of `x`."""
    if not node.meta.get("unbacked_bindings"):
        return view(lowering, node, x)
    start = node.all_input_nodes[0].meta["val"].storage_offset()
    if not lowering.symbols.is_known(start):
        raise Unsupported("the offset of its operand is known only to ATen")
    absolute = lowering.symbols.size(start) + result.offset
    lowering.learn(node, Window(x.value, result.shape, result.strides, absolute))
    like = lowering.layouts.like(node.meta["val"])
    return Window(x.value, like.shape, like.strides, x.offset + result.offset)


FORMS: Mapping[Any, Form] = {
    **dict.fromkeys(VIEWS, view),
    aten.contiguous.default: contiguous,
    aten.select.int: select,
    aten.slice.Tensor: slice_,
}
