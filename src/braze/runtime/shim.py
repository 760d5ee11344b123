"""torch's stable C shim: its codes, and how an op's schema maps to a C function's arguments."""

from __future__ import annotations

import functools
import logging
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from braze.frontend import collectives, nodes
from braze.ir.expr import Value
from braze.ir.graph import Native, Number, Window
from braze.ir.program import Argument, Cell
from braze.runtime.emitter import Emitter, Place
from braze.runtime.loader import torch_library

log = logging.getLogger("braze")

LONGEST_TEXT = 255  # bytes, so that two fit the executor's cells

# The ops whose C functions braze calls, with the numbers of arguments and results that those take.
# torch never changes such a function: when a schema grows, it adds another, named `_v2`.
SIGNATURES = {
    "aten::_local_scalar_dense": (1, 1),
    "aten::mm.out": (3, 1),
    "aten::bmm.out": (3, 1),
    "aten::addmm.out": (6, 1),
    "aten::baddbmm.out": (6, 1),
    "aten::_scaled_mm.out": (9, 1),
    "aten::_int_mm.out": (3, 1),
    "aten::addmv": (5, 1),
    "aten::addbmm": (5, 1),
    "aten::histc": (4, 1),
    "aten::randint.low_out": (4, 1),
    "aten::convolution": (9, 1),
    "aten::convolution_backward": (11, 3),
    "aten::_scaled_dot_product_cudnn_attention": (9, 9),
    "aten::_scaled_dot_product_cudnn_attention_backward": (16, 3),
    "aten::_scaled_dot_product_efficient_attention": (8, 4),
    "aten::_scaled_dot_product_efficient_attention_backward": (13, 4),
    "aten::_scaled_dot_product_flash_attention": (7, 9),
    "aten::_scaled_dot_product_flash_attention_backward": (15, 3),
    "aten::_scaled_dot_product_flash_attention_for_cpu": (7, 2),
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": (10, 3),
    "_c10d_functional::all_reduce": (3, 1),
    "_c10d_functional::wait_tensor": (1, 1),
}


@functools.cache
def dtype_code(dtype: torch.dtype) -> int | None:
    get = getattr(torch_library(), f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}", None)
    return None if get is None else int(get())


def code(family: str, member: object) -> int:
    """The shim's number for a device type, a layout or a memory format."""
    return int(getattr(torch_library(), f"aoti_torch_{family}_{str(member).split('.')[-1]}")())


def kind(value: Value) -> tuple[int, int, int]:
    """The dtype, device type and device index of `value`."""
    dtype, index = dtype_code(value.dtype), value.device.index
    assert dtype is not None
    return dtype, code("device_type", value.device.type), -1 if index is None else index


def function_name(native: Native, device: torch.device, results: Sequence[Place]) -> str:
    if native.op is torch.ops.aten._local_scalar_dense.default:
        return f"aoti_torch_item_{'float64' if results[0][0] is Cell.FLOAT else 'int64'}"
    name = native.op.name().removeprefix("aten::").replace(".", "_")
    return collectives.IN_SHIM.get(native.op.name(), f"aoti_torch_{device.type}_{name}")


def _has_known_signature(op: Any) -> bool:
    """Arguments are laid out from the op's schema, so that must be the one its function has."""
    known = SIGNATURES.get(op.name())
    current = len(nodes.argument_types(op)), len(nodes.result_types(op))
    if known not in (None, current):
        log.info("%s is called from Python, since torch has changed its arguments", op)
    return known == current


def arguments(
    out: Emitter,
    native: Native,
    slot_of: Callable[[Window], int],
    given: Sequence[int],
    results: Sequence[Place],
) -> list[int] | None:
    """The operands of a NATIVE step; None if the shim has no function that takes the arguments.

    The slots of the `given` tensors go first. Each result that is a tensor has a slot.
    """
    if not _has_known_signature(native.op):
        return None
    words: list[int] = []

    def add(argument: Argument, *operands: int) -> None:
        words.extend((argument, len(operands), *operands))

    def register(x: Any, real: bool = False) -> int:
        if isinstance(x, Number):
            return out.size(x.size)
        x = dtype_code(x) if isinstance(x, torch.dtype) else x
        return out.size(struct.unpack("q", struct.pack("d", x))[0] if real else int(x))

    for slot in given:
        add(Argument.TENSOR, slot)
    # With no terms, a product only scales its addend, and integers refuse a double for that.
    tensors = (x for x in native.arguments if isinstance(x, Window))
    scales_integers = any(0 in x.shape and not x.value.dtype.is_floating_point for x in tensors)
    count = len(native.arguments) - len(given)
    for type, x in zip(nodes.argument_types(native.op)[:count], native.arguments, strict=False):
        optional = type.startswith("Optional[")
        type = type.removeprefix("Optional[").removesuffix("]") if optional else type
        real = type in ("float", "number")
        if real and (isinstance(x, complex) or (isinstance(x, Number) and x.kind is not float)):
            return None
        if type == "number" and isinstance(x, int) and (x != float(x) or scales_integers):
            return None  # the shim takes scalars as doubles
        if x is None and optional:
            add(Argument.INTEGER, out.size(0))
        elif type == "Tensor":
            if not isinstance(x, Window | None):
                return None
            if x is None:
                add(Argument.UNDEFINED)
            else:
                add(Argument.SLOT_ADDRESS if optional else Argument.TENSOR, slot_of(x))
        elif type in ("str", "Any"):
            if not isinstance(x, str) or len(x.encode()) > LONGEST_TEXT:
                return None
            add(Argument.TEXT, *map(out.size, x.encode()))
        elif type.startswith("List["):
            form = Argument.OPTIONAL_ARRAY if optional else Argument.ARRAY
            add(Argument.FLAGS if type == "List[bool]" else form, *map(register, x))  # type: ignore[call-overload]
        elif optional:
            add(Argument.ARRAY, register(x, real))
        else:
            add(Argument.REAL if real else Argument.INTEGER, register(x, real))
        if type.startswith("List["):
            add(Argument.INTEGER, out.size(len(x or ())))  # type: ignore[arg-type]
    for type, (cell, index) in zip(nodes.result_types(native.op), results, strict=False):
        if type == "Tensor":
            add(Argument.SLOT_ADDRESS, index)
        elif cell is Cell.SLOT:
            add(Argument.ARRAY, out.size(0))
        else:
            add(Argument.REGISTER_ADDRESS, index)
    return words
