"""torch's stable C shim: its codes, and how an op's schema maps to a C function's arguments."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from braze.frontend import nodes
from braze.ir.expr import Value
from braze.ir.graph import Native, Number, Window
from braze.ir.program import Argument, Cell
from braze.runtime.emitter import Emitter, Place
from braze.runtime.loader import torch_library


@functools.cache
def dtype_code(dtype: torch.dtype) -> int | None:
    code = getattr(torch_library(), f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}", None)
    return None if code is None else int(code())


def kind(value: Value) -> tuple[int, int, int]:
    """The dtype, device type and device index of `value`."""
    dtype, index = dtype_code(value.dtype), value.device.index
    assert dtype is not None
    device = getattr(torch_library(), f"aoti_torch_device_type_{value.device.type}")()
    return dtype, device, -1 if index is None else index


def function_name(native: Native, device: torch.device, results: Sequence[Place]) -> str:
    if native.op is torch.ops.aten._local_scalar_dense.default:
        return f"aoti_torch_item_{'float64' if results[0][0] is Cell.FLOAT else 'int64'}"
    name = native.op.name().removeprefix("aten::").replace(".", "_")
    return f"aoti_torch_{device.type}_{name}"


def arguments(
    out: Emitter,
    native: Native,
    slot_of: Callable[[Window], int],
    given: Sequence[int],
    results: Sequence[Place],
) -> list[int] | None:
    """The operands of a NATIVE step; None if the shim cannot take one of the arguments.

    The slots of the `given` tensors go first. Each result that is a tensor has a slot.
    """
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
    count = len(native.arguments) - len(given)
    for type, x in zip(nodes.argument_types(native.op)[:count], native.arguments, strict=False):
        optional = type.startswith("Optional[")
        type = type.removeprefix("Optional[").removesuffix("]") if optional else type
        real = type in ("float", "number")
        if real and (isinstance(x, complex) or (isinstance(x, Number) and x.kind is not float)):
            return None
        if type == "number" and isinstance(x, int) and x != float(x):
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
