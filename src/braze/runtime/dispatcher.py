"""How an op's schema maps to the stack of torch's dispatcher, which `dispatcher.c` builds."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from braze.frontend import nodes
from braze.ir.graph import Native, Number, Window
from braze.ir.program import Argument
from braze.runtime import shim
from braze.runtime.emitter import Emitter


class _Uncarried(Exception):
    """The dispatcher's C interface has no item for an argument."""


def arguments(
    out: Emitter, native: Native, slot_of: Callable[[Window], int], results: Sequence[int]
) -> list[int] | None:
    """The operands of a DISPATCH step; None if the C interface cannot carry them.

    `results` has a slot for each of the op's.
    """

    def items(kind: str, x: Any) -> Iterator[tuple[int, ...]]:
        outer, _, inner = kind.removesuffix("]").partition("[")
        if outer == "Optional" and x is None:
            yield Argument.INTEGER, out.size(0)
        elif outer == "Optional":
            yield from items(inner, x)
            yield (Argument.SOME,)
        elif outer == "List" and isinstance(x, list | tuple):
            for part in x:
                yield from items(inner, part)
            yield Argument.LIST, out.size(len(x))
        elif kind == "Tensor" and isinstance(x, Window):
            yield Argument.TENSOR, slot_of(x)
        elif kind == "str":
            yield Argument.TEXT, *map(out.size, x.encode())
        elif isinstance(x, Number) and kind == x.kind.__name__:
            yield Argument.INTEGER, out.size(x.size)
        elif (word := constant(kind, x)) is not None:
            yield Argument.INTEGER, out.size(word)
        else:
            raise _Uncarried

    if nodes.result_types(native.op) != ["Tensor"] * len(results):
        return None
    pairs = zip(nodes.exact_argument_types(native.op), native.arguments, strict=True)
    try:
        stack = [item for pair in pairs for item in items(*pair)]
    except _Uncarried:
        return None
    stack += ((Argument.SLOT_ADDRESS, slot) for slot in results)
    return [word for form, *operands in stack for word in (form, len(operands), *operands)]


def constant(kind: str, x: Any) -> int | None:
    """The item for an argument that fits one word, as a signed integer. A `Scalar` has none."""
    if kind == "float" and isinstance(x, int | float):
        return int(struct.unpack("q", struct.pack("d", x))[0])
    if kind == "Device" and isinstance(x, torch.device):
        return shim.code("device_type", x.type) << 32 | (-1 if x.index is None else x.index) % 2**32
    if kind == "ScalarType" and isinstance(x, torch.dtype):
        return shim.dtype_code(x)
    if kind == "Layout" and x is torch.strided:
        return shim.code("layout", x)
    if kind == "MemoryFormat" and isinstance(x, torch.memory_format):
        return shim.code("memory_format", x)
    is_whole = kind in ("int", "bool", "ScalarType", "Layout", "MemoryFormat")
    return int(x) if is_whole and isinstance(x, int) else None  # a schema's default is its number
