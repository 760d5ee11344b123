"""Views, lowered all at once: a traced tensor is a window into the storage that eager would have.

Tracing gives the shape, strides and offset of every view. Dividing an offset by the traced
strides of the value underneath turns it back into that value's coordinates, so a value's real
strides can be chosen later.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from braze import sizes
from braze.frontend.symbols import Symbols
from braze.ir import expr as ex
from braze.ir.expr import Value
from braze.ir.graph import Call, Window
from braze.ir.store import Store, coordinates, only_axes
from braze.ir.types import FORMATS
from braze.lower.builder import Builder, Formula, Like, Unsupported, View
from braze.sizes import Size

aten = torch.ops.aten

VIEWS = frozenset(
    [
        *(
            getattr(aten, name).default
            for name in (
                "alias", "as_strided", "detach", "diagonal", "expand", "lift_fresh", "permute",
                "split_with_sizes", "squeeze", "t", "unfold", "unsafe_split_with_sizes",
                "unsqueeze", "view", "_reshape_alias", "_unsafe_view",
            )
        ),
        aten.select.int, aten.slice.Tensor, aten.split.Tensor, aten.squeeze.dim,
        aten.squeeze.dims, aten.transpose.int, aten.unbind.int, aten.unsafe_split.Tensor,
        torch.ops.prims.broadcast_in_dim.default, torch.ops.prims.view_of.default,
    ]
)  # fmt: skip


def dense_order(shape: Sequence[Size], strides: Sequence[Size]) -> list[int] | None:
    """The dimensions above size 1, outermost first, if these strides leave no gap or overlap."""
    left = [dim for dim, n in enumerate(shape) if n != 1]
    order: list[int] = []
    step: Size = 1
    while left:
        dim = next((dim for dim in left if strides[dim] == step), None)
        if dim is None:
            return None
        left.remove(dim)
        order.insert(0, dim)
        step *= shape[dim]
    return order


class TracedLayouts:
    """Relates windows, whose strides are as traced, to the values of the graph being built."""

    def __init__(self, builder: Builder, symbols: Symbols) -> None:
        self._b = builder
        self._symbols = symbols
        self._wholes: dict[Value, Window] = {}
        self._originals: dict[Value, View] = {}  # what `relaid` copies are read from

    def like(self, example: torch.Tensor) -> Like:
        shape = tuple(map(self._symbols.size, example.shape))
        strides = tuple(map(self._symbols.stride, example.stride()))
        return Like(shape, strides, example.dtype, example.device)

    def computed(self, value: Value, like: Like) -> Window:
        """The window of a stage's result."""
        whole = self._wholes[value] = Window(value, like.shape, like.strides)
        return whole

    def external(self, name: str, like: Like) -> Window:
        """A tensor that arrives with its traced layout. Its value is its flat storage."""
        value = Value(name, (sizes.span(like.shape, like.strides),), like.dtype, like.device)
        self._b.strides[value] = (1,)
        return Window(value, like.shape, like.strides)

    def is_external(self, value: Value) -> bool:
        return value not in self._wholes

    def contains(self, window: Window) -> bool:
        """Whether `window` is known to lie within the stage's result that it is a window of."""
        whole, end = (
            self._wholes[window.value],
            window.offset + sizes.span(window.shape, window.strides),
        )
        return sizes.proves_le(end, sizes.span(whole.shape, whole.strides))

    def view(self, window: Window) -> View:
        value, whole = window.value, self._wholes.get(window.value)
        if window == whole:
            return self._elements(value)
        offset = window.offset + sizes.dot(coordinates(window.shape), window.strides)
        if whole is None:
            element = ex.load(value, (offset,))
        elif (order := dense_order(whole.shape, whole.strides)) is None:
            element = ex.load(self._b.once(_flat, whole), (offset,))
        else:
            found = sizes.unflatten(offset, [whole.shape[dim] for dim in order])
            coords = dict(zip(order, found, strict=True))
            at = tuple(coords.get(dim, 0) for dim in range(len(whole.shape)))
            original = self._originals.get(value)
            element = ex.load(value, at) if original is None else original.at(at)
        return View(window.shape, value.dtype, element)

    def _elements(self, value: Value) -> View:
        return self._originals.get(value) or View.of(value)

    def readable(self, x: Any) -> View:
        """`view`, for callers that have not checked what `x` is."""
        if not isinstance(x, Window) or x.value.dtype not in FORMATS:
            raise Unsupported("an operand is not a plain tensor of a dtype that is lowered")
        return self.view(x)

    def stored(self, formula: Formula, like: Like) -> Window:
        self._b.device = like.device
        value = self._b.compute(like.shape, formula, like.dtype).whole
        assert value is not None
        return self.computed(value, like)

    def claimed(self, view: View, like: Like) -> Window:
        """`view` as a traced result. A new value that it is all of takes that layout."""
        value = view.whole
        if value is None or not like.fits(value):
            return self.stored(view.at, like)
        self._b.strides.setdefault(value, like.packed().strides)
        return self.computed(value, like)

    def padded(self, view: View, like: Like) -> Window:
        """`claimed`, with any gaps between the rows that `like` has."""
        assert view.whole is not None
        self._b.strides[view.whole] = like.strides
        return self.computed(view.whole, like)

    def copy(self, x: Window, like: Like) -> Window:
        return self.allocate(like) if 0 in x.shape else self.stored(self.readable(x).at, like)

    def laid_out(self, x: Window, like: Like) -> Window:
        """`x` with the strides of `like`: a copy, unless those that matter are its own."""
        steps = zip(like.shape, x.strides, like.strides, strict=True)
        if 0 in x.shape or all(n == 1 or a == b for n, a, b in steps):
            return replace(x, shape=like.shape, strides=like.strides)
        return self.copy(x, like)

    def relaid(self, x: Window, like: Like) -> Window:
        """`x` as traced with the strides of `like`. Nothing may overwrite either of the two.

        What reads the copy reads `x` instead, so the copy is as a rule never made.
        """
        original = self.readable(x)
        window = self.stored(original.at, like)
        self._originals[window.value] = original
        return window

    def allocate(self, like: Like) -> Window:
        """A new tensor, left as the allocator gives it."""
        window = self.external(f"{self._b.origin.node}.{self._b.serial()}", like)
        self._b.steps.append(Call(None, (), (), (self._b.origin,), given=(window,)))
        return window

    def in_memory(self, window: Window) -> Window:
        """`window` over storage that really has the traced layout."""
        whole = self._wholes.get(window.value)
        if whole is None:
            return window
        self._b.device = whole.value.device
        found = self._b.strided(self._elements(whole.value), whole.strides)
        return replace(window, value=found.value, offset=found.offset + window.offset)


def _flat(b: Builder, whole: Window) -> Value:
    """A copy of a value with gaps in its layout, which offsets can address directly."""
    b.device = whole.value.device
    flat = b.value([sizes.span(whole.shape, whole.strides)], whole.value.dtype)
    coords = coordinates(whole.shape)
    offset = sizes.dot(coords, whole.strides)
    b.add(Store(flat, only_axes(coords), (offset,), ex.load(whole.value, coords)))
    return flat
