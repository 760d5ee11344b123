"""A Program to and from JSON and binary blobs. docs/deployment.md describes the result.

Packages keep what this writes for good: a name here, or a record's field, must stay readable.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from braze import sizes
from braze.errors import Unreadable, Unstorable
from braze.frontend import nodes
from braze.frontend.tensors import outside_tracing
from braze.ir.host import Hole, HostCall, HostedLaunch
from braze.ir.ops import Fault
from braze.ir.program import Binary, Cell, KernelSlot, Program, Step, steps_of
from braze.ir.signature import Dynamic, Operand, Range, Signature, Tree
from braze.targets.cpu.compiler import CSource
from braze.targets.gpu.compiler import TritonSource

_NAMES: Mapping[Any, str] = {
    kind: "Launch" if kind is HostedLaunch else kind.__name__
    for family in (
        (*get_args(HostCall), Hole),
        (KernelSlot, Fault, Binary, CSource, TritonSource),
        (Signature, Operand, Range, Dynamic, Tree),
    )
    for kind in family
}
RECORDS: Mapping[str, Any] = {name: kind for kind, name in _NAMES.items()}
_ERRORS = (RuntimeError, IndexError, ValueError, ZeroDivisionError)
_TYPES = {kind.__name__: kind for kind in (int, float, bool, *_ERRORS)}
_NAMED_IN_TORCH = (torch.dtype, torch.layout, torch.memory_format)
_OPCODES = {step.name: step.value for step in Step}


def encode(program: Program, blobs: dict[str, bytes]) -> str:
    """Adds the binaries and constants to `blobs`, each under a digest of its bytes."""
    fields = _fields(program)
    steps = [[step.name, *operands] for step, operands in steps_of(fields.pop("code"))]
    document = {name: encode_value(item, blobs) for name, item in fields.items()}
    return json.dumps({"steps": steps, **document}, separators=(",", ":"))


def decode(text: str | bytes, blobs: Mapping[str, bytes]) -> Program:
    try:
        document = json.loads(text)
        code: list[int] = []
        for name, *operands in document.pop("steps"):
            code += (_OPCODES[name], len(operands), *operands)
        fields = {name: decode_value(item, blobs) for name, item in document.items()}
        return Program(code=tuple(code), **fields)
    except Unreadable:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise Unreadable(f"it holds no Program that this braze knows ({error!r})") from error


def encode_value(item: Any, blobs: dict[str, bytes]) -> Any:
    """A tuple becomes an array, and whatever JSON lacks an object whose one key names its kind."""
    kind = type(item)
    if item is None or kind in (bool, int, str, Cell) or (kind is float and math.isfinite(item)):
        return item
    if kind is tuple:
        return [encode_value(part, blobs) for part in item]
    if kind in _NAMES:
        try:
            return {_NAMES[kind]: {k: encode_value(x, blobs) for k, x in _fields(item).items()}}
        except Unstorable as error:
            raise Unstorable(error.problem, error.where or getattr(item, "where", "")) from None
    if kind is bytes:
        digest = hashlib.sha256(item).hexdigest()[:32]
        blobs[digest] = item
        return {"blob": digest}
    tag, content = _tagged(item)
    return {tag: encode_value(content, blobs)}


def decode_value(item: Any, blobs: Mapping[str, bytes]) -> Any:
    if type(item) is list:
        return tuple([x if type(x) is int else decode_value(x, blobs) for x in item])
    if type(item) is not dict:
        return item
    ((tag, content),) = item.items()
    if tag in RECORDS:
        return RECORDS[tag](**{name: decode_value(x, blobs) for name, x in content.items()})
    return blobs[content] if tag == "blob" else _READERS[tag](decode_value(content, blobs))


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _tagged(item: Any) -> tuple[str, Any]:
    if isinstance(item, list):
        return "list", tuple(item)
    if isinstance(item, dict):
        return "dict", tuple(item.items())
    if type(item) in (float, complex, torch.device):
        return type(item).__name__, str(item)
    if isinstance(item, _NAMED_IN_TORCH):
        return "torch", str(item).removeprefix("torch.")
    if isinstance(item, type) and item in _TYPES.values():
        return "type", item.__name__
    if nodes.is_overload(item):
        return "op", str(item)
    if type(item) in (Tensor, torch.nn.Parameter) and _is_plain(item):
        return "tensor", (
            item.dtype,
            item.device,
            tuple(item.shape),
            item.stride(),
            storage_bytes(item),
        )
    if callable(item) and hasattr(item, "__name__"):
        raise Unstorable(f"it calls {item.__name__}, which exists only in Python")
    raise Unstorable(f"it holds a Python object, of type {type(item).__qualname__}")


def _is_plain(tensor: Tensor) -> bool:
    marked = tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.is_nested
    return tensor.layout is torch.strided and not (marked or tensor.is_meta)


def storage_bytes(tensor: Tensor) -> bytes:
    """From its first element to its last."""
    length = sizes.span(tensor.shape, tensor.stride())
    assert isinstance(length, int)
    data = bytearray(length * tensor.itemsize)
    with outside_tracing():
        _elements(data, tensor.dtype).copy_(tensor.detach().as_strided((length,), (1,)))
    return bytes(data)


def _tensor(parts: Sequence[Any]) -> Tensor:
    dtype, device, shape, strides, data = parts
    with outside_tracing():
        return _elements(bytearray(data), dtype).to(device, copy=True).as_strided(shape, strides)


def _elements(data: bytearray, dtype: torch.dtype) -> Tensor:
    return (
        torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    )


def _named_in_torch(name: str) -> Any:
    if not isinstance(found := vars(torch).get(name), _NAMED_IN_TORCH):
        raise Unreadable(f"it needs torch.{name}, which torch {torch.__version__} lacks")
    return found


def _op(name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), torch.ops)
    except AttributeError:
        raise Unreadable(f"it calls {name}. First import the library that defines it") from None


_READERS: Mapping[str, Callable[[Any], Any]] = {
    "list": list,
    "dict": dict,
    "float": float,
    "complex": complex,
    "device": torch.device,
    "torch": _named_in_torch,
    "type": _TYPES.__getitem__,
    "op": _op,
    "tensor": _tensor,
}
