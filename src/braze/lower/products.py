"""Matrix products. Each is a formula around one `Dot`, beside the library call that equals it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from braze import sizes
from braze.ir.expr import Dot, Expr, Load
from braze.ir.graph import Call, Window
from braze.ir.kernel import Kernel, Roles, step_along
from braze.ir.product import Product, element, offset_in
from braze.ir.store import Store, coordinates, only_axes
from braze.ir.types import LOADABLE
from braze.lower.builder import Builder, Unsupported, View
from braze.lower.calls import LIBRARY, new_call
from braze.lower.graph import Form, Lowering, is_library_call
from braze.sizes import Axis, Size

aten = torch.ops.aten
_WHOLE = aten._int_mm.out


class Formula(NamedTuple):
    """`finish` takes the sum, and an element of each of the `operands` other than "a" and "b"."""

    operands: Mapping[str, Window]  # in the library's order
    finish: Callable[..., Expr] = lambda total: total
    is_fast: bool = False


def plain(out: Window, a: Window, b: Window) -> Formula | None:
    return Formula({"a": a, "b": b}) if _are_alike(out, a, b) else None


def biased(
    out: Window, bias: Window, a: Window, b: Window, beta: Any, alpha: Any
) -> Formula | None:
    """The library ignores what a zero multiplies, NaN included."""
    are_known = all(isinstance(factor, int | float) for factor in (alpha, beta))
    if not (_are_alike(out, bias, a, b) and are_known and alpha != 0):
        return None

    def finish(total: Expr, bias: Expr) -> Expr:
        return total * float(alpha) + bias * float(beta) if beta != 0 else total * float(alpha)

    return Formula({"bias": bias, "a": a, "b": b}, finish)


def scaled(out: Window, a: Window, b: Window, *rest: Any) -> Formula | None:
    """Only with a scale for each tensor or each row, and into a float of 16 bits or more."""
    (m, n), (scale_a, scale_b, bias, scale_out, _, is_fast) = out.shape, rest
    shapes = ((scale_a.shape, (m, 1)), (scale_b.shape, (1, n)))
    is_plain = all(shape in ((), (1,), (1, 1), by_rows) for shape, by_rows in shapes)
    if not is_plain or scale_out is not None or out.value.dtype.itemsize == 1:
        return None

    def finish(total: Expr, scale_a: Expr, scale_b: Expr, bias: Expr | None = None) -> Expr:
        return total * scale_a * scale_b if bias is None else total * scale_a * scale_b + bias

    operands = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}
    return Formula(operands | ({"bias": bias} if bias else {}), finish, bool(is_fast))


def whole(out: Window, a: Window, b: Window) -> Formula | None:
    """Bytes, of which those of A may be unsigned, with int32 sums."""
    are_bytes = a.value.dtype in (torch.int8, torch.uint8) and b.value.dtype is torch.int8
    return Formula({"a": a, "b": b}) if are_bytes else None


FORMULAS: Mapping[Any, Callable[..., Formula | None]] = {
    aten.mm.out: plain,
    aten.bmm.out: plain,
    aten.addmm.out: biased,
    aten.baddbmm.out: biased,
    aten._scaled_mm.out: scaled,
    _WHOLE: whole,
}


def in_rows(b: Builder, x: View) -> View:
    """`x` as a load of evenly spaced rows and columns. It is copied only if it must be."""
    if any(not isinstance(n, int) and sizes.hint(n) == 1 for n in x.shape):
        raise Unsupported("one of its sizes may be broadcast")
    source = b.uncopied(x)
    if isinstance(load := source.element, Load) and not load.operands:
        strides = b.strides.get(load.value)
        places = [sizes.recombine(sizes.dot(load.coords, strides))] if strides else load.coords
        axes = only_axes(coordinates(x.shape)[-2:])
        if all(step_along(at, axis) is not None for at in places for axis in axes):
            return source
    return b.laid_out(x, range(x.ndim))


def _are_alike(*tensors: Window) -> bool:
    """Tracing lets others pass, and the library refuses them."""
    return len({x.value.dtype for x in tensors}) == 1


def multiply(b: Builder, op: Any, args: Sequence[Any], out: Window, **kwargs: Any) -> None:
    """Fills `out`. What has no formula is left to the library."""
    call = new_call(b.origin, op, args, kwargs, [], given=out)
    assert call.native is not None
    dtypes = [value.dtype for value in (*call.reads, out.value)]
    are_floats = all(dtype in LOADABLE and dtype.is_floating_point for dtype in dtypes)
    formula, is_known = FORMULAS[op](out, *call.native.arguments[:-1]), are_floats or op is _WHOLE
    if formula is None or not is_known or 0 in (*out.shape, *formula.operands["a"].shape):
        b.steps.append(call)
        return
    b.device = out.value.device
    if formula.operands["a"].value.dtype is torch.float32:
        formula = formula._replace(is_fast=b.target.allows_tf32 and not b.options.batch_invariant)
    b.steps.append(_of_matrices(call, formula, out))


def multiply_bytes(b: Builder, left: Window, right: Window, out: Window) -> None:
    """Exactly, and in batches too. The library's sums saturate on some processors."""
    multiply_alone(b, _WHOLE, left, right, out)


def multiply_alone(b: Builder, op: Any, left: Window, right: Window, out: Window) -> None:
    """A product that the library's `op` only describes. It may have any number of batch axes."""
    call = new_call(b.origin, op, (left, right), {}, [], given=out)
    product = _of_matrices(call, Formula({"a": left, "b": right}), out)
    b.steps.append(replace(product, has_library=False))


def _of_matrices(call: Call, formula: Formula, out: Window) -> Product:
    extents = (*out.shape, formula.operands["a"].shape[-1])
    *batch, m, n, k = (Axis(number, extent) for number, extent in enumerate(extents))
    roles = Roles(tuple(batch), m, n, k)
    factors = [element(formula.operands, name, roles) for name in "ab"]
    return new_product(call, formula, roles, factors, out)


def new_product(
    library: Call,
    formula: Formula,
    roles: Roles,
    factors: Sequence[Expr],
    out: Window,
    images: tuple[Size, ...] = (),
) -> Product:
    operands, (left, right) = formula.operands, factors
    total = Dot((roles.k,), left, right, operands["a"].value.dtype, formula.is_fast)
    others = {x: element(operands, x, roles) for x in operands if x not in ("a", "b")}
    body = formula.finish(total, **others)
    store = Store(out.value, roles.rows, (offset_in(out, roles.rows),), body)
    kernel, windows = Kernel(roles.rows, (roles.k,), (store,)), {**operands, "out": out}
    return Product((kernel,), library.origins, library=library, windows=windows, images=images)


def product(lowering: Lowering, node: Node, *args: Any, **kwargs: Any) -> Window:
    if not is_library_call(node):
        raise Unsupported("a tensor is not a plain strided one on the CPU or a GPU")
    return _filled(lowering, node, LIBRARY[node.target], args, kwargs)


def product_of_bytes(lowering: Lowering, node: Node, a: Window, b: Window) -> Window:
    lowering.b.device = node.meta["val"].device
    is_even = all(sizes.known_factor(n) % 8 == 0 for n in b.shape)
    suits = is_even and not sizes.proves_le(a.shape[0], 16) and a.value.dtype is torch.int8
    if lowering.b.traits.needs_aligned_rows and not suits:
        raise Unsupported("the library refuses it")
    return _filled(lowering, node, _WHOLE, (a, b), {})


def into_dtype(lowering: Lowering, node: Node, op: Any, dtype: torch.dtype, *args: Any) -> Window:
    """torchao writes its products of bytes so. On a GPU, eager makes that an `_int_mm`."""
    lowering.b.device = node.meta["val"].device
    are_bytes = all(isinstance(x, Window) and x.value.dtype is torch.int8 for x in args)
    is_whole = op is aten.mm.default and dtype is torch.int32 and are_bytes
    if not is_whole or lowering.b.traits.multiplies_bytes:
        raise Unsupported("only a GPU's product of bytes is lowered")
    return product_of_bytes(lowering, node, *args)


def _filled(lowering: Lowering, node: Node, op: Any, args: Any, kwargs: Any) -> Window:
    args, kwargs = lowering.in_memory((args, kwargs))
    out: Window = lowering.result(node, node.meta["val"])
    multiply(lowering.b, op, args, out, **kwargs)
    return out


FORMS: Mapping[Any, Form] = {
    **{op: product for op, into in LIBRARY.items() if into in FORMULAS},
    aten._int_mm.default: product_of_bytes,
    "out_dtype": into_dtype,
}
