"""A product as the Problem that providers see, at given sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from braze import sizes
from braze.hardware import GPU_VECTOR_BYTES
from braze.ir.expr import Apply, Expr, Load, Value, axes_of, lookups_in
from braze.ir.kernel import Kernel, step_within
from braze.ir.ops import BRANCHING
from braze.ir.packed import word_of
from braze.ir.product import Product, axes_along
from braze.ir.walk import cost
from braze.sizes import Axis, Leaf, Size
from braze.targets.choices import Neighbour, Operand, Problem

SHORTEST_RUN = 4  # elements that are worth loading at once
SHORTEST_WORD = 16  # terms, of which some number must fill a word

Point = Mapping[Leaf, Size]
"""Sizes for some symbols. The others have their hints."""


def value_at(size: Size, point: Point) -> int:
    return sizes.hint(sizes.substitute(size, point))


def problem_at(product: Product, point: Point) -> Problem:
    *batch, m, n = (axis.extent for axis in product.roles.rows)
    extents = {"batch": sizes.product(batch), "m": m, "k": product.roles.k.extent, "n": n}
    dynamic = {name for name, extent in extents.items() if not isinstance(extent, int)}
    for name in "ab":
        window = product.windows[name]
        group = GPU_VECTOR_BYTES // window.value.dtype.itemsize
        places = (window.offset, *window.strides)
        if any(not isinstance(x, int) and sizes.known_factor(x) % group for x in places):
            dynamic.add("strides")
    epilogue = None
    if product.epilogue is not None:
        out = product.out
        epilogue = _neighbour(product.epilogue.launch.kernel, out, product.is_needed, point)
        reduces = {product.roles.m: "m", product.roles.n: "n", None: ""}[product.epilogue.along]
        is_strided, gap = product.epilogue.is_strided, product.epilogue.gap
        epilogue = replace(epilogue, is_strided=is_strided, reduces=reduces, gap=gap)
    addend = None
    if "bias" in product.windows and product.windows["bias"].shape == product.windows["out"].shape:
        addend = _operand(product, "bias", point)
    counts, groups = {name: value_at(extent, point) for name, extent in extents.items()}, ""
    if (ranges := product.kernel.ranges) is not None:
        dynamic.add(groups := "m" if ranges.axis is product.roles.m else "k")
        counts["batch"] = value_at(ranges.part.extent, point)
        counts[groups] = -(-counts[groups] // max(counts["batch"], 1))
    return Problem(
        op=product.op,
        batch=counts["batch"],
        m=counts["m"],
        k=counts["k"],
        n=counts["n"],
        a=_operand(product, "a", point),
        b=_operand(product, "b", point),
        out=_operand(product, "out", point),
        epilogue=epilogue,
        dynamic=frozenset(dynamic),
        images=tuple(value_at(n, point) for n in product.images),
        addend=addend if addend and 0 not in addend.strides else None,
        has_library=product.has_library,
        groups=groups,
        allows_tf32=product.dot.dtype is torch.float32 and product.dot.is_fast,
    )


def _operand(product: Product, name: str, point: Point) -> Operand:
    window, prologue = product.windows[name], product.prologues.get(name)
    dtype = window.value.dtype
    # A dimension of size 1 has no stride that matters.
    dims = zip(window.shape, window.strides, strict=True)
    *outer, rows, columns = (0 if n == 1 else value_at(stride, point) for n, stride in dims)
    starts = [value_at(window.offset, point), *outer, *(x for x in (rows, columns) if x != 1)]
    is_even = all(x * dtype.itemsize % GPU_VECTOR_BYTES == 0 for x in starts)
    before = None
    if prologue is not None:
        before = _neighbour(prologue.launch.kernel, window.value, False, point)
        element, axes = prologue.element, axes_along(name, product.addressing)[-2:]
        is_half = isinstance(element, Load) and element.value.dtype is torch.bfloat16
        only_widens = is_half and dtype is torch.float32
        before = replace(before, is_strided=_is_scattered(element, axes), only_widens=only_widens)
        before = replace(
            before, has_words=word_of(element, product.roles.k, SHORTEST_WORD) is not None
        )
    return Operand(
        dtype=dtype,
        strides=(rows, columns),
        is_aligned=is_even and 1 in (rows, columns),
        prologue=before,
    )


def _is_scattered(element: Expr, axes: Sequence[Axis]) -> bool:
    """Whether it is a load that has no contiguous runs along any of `axes`."""
    if not isinstance(element, Load) or lookups_in(element.coords[0]):
        return False
    return not any(step_within(element.coords[0], axis, SHORTEST_RUN) == 1 for axis in axes)


def _neighbour(kernel: Kernel, shared: Value, is_stored: bool, point: Point) -> Neighbour:
    """If `shared` `is_stored` even so, fusing trades reading it for writing it."""

    def total(accesses: Iterable[tuple[Value, Size]]) -> int:
        return sum(value.dtype.itemsize * touched(value, at) for value, at in accesses)

    def touched(value: Value, at: Size) -> int:
        points = value_at(sizes.product(axis.extent for axis in axes_of(at)), point)
        return (
            min(points, value_at(sizes.product(value.shape), point)) if lookups_in(at) else points
        )

    others = total((value, at) for value, at in kernel.accesses if value is not shared)
    own = max(total([access]) for access in kernel.accesses if access[0] is shared)
    each = [node for node in kernel.nodes if len(node.axes) == len(kernel.axes)]
    return Neighbour(
        bytes_apart=others + own,
        bytes_fused=others + own * is_stored,
        instructions=cost(each),
        branches=sum(isinstance(node, Apply) and node.op in BRANCHING for node in each),
    )
