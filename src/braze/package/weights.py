"""Weights as safetensors."""

from __future__ import annotations

import ctypes
import json
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from braze.errors import Unreadable, Unstorable
from braze.ir.signature import Operand
from braze.package.archive import Archive, parsing
from braze.package.inputs import packed_copy

ENTRY = "weights.safetensors"
READERS = 8  # threads; summing takes longer than reading from the page cache

_HEADER_LENGTH = struct.Struct("<Q")


def save(tensors: Mapping[str, Tensor], path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    plain: dict[str, Tensor] = {}
    storages = set()
    for name, tensor in tensors.items():
        if tensor.is_meta or type(tensor) not in (Tensor, torch.nn.Parameter):
            raise Unstorable(f"the weight {name} has no data. Pass weights=False to leave it out")
        packed = tensor.detach().resolve_conj().resolve_neg().contiguous()
        storage = packed.untyped_storage()
        is_whole = storage.nbytes() == packed.nbytes and storage.data_ptr() not in storages
        storages.add(storage.data_ptr())
        plain[name] = packed if is_whole else packed.clone()  # the library refuses views
    try:
        save_file(plain, path, {"format": "pt"})
    except KeyError as dtype:
        raise Unstorable(f"safetensors cannot hold a weight of {dtype}") from None
    except SafetensorError as error:
        raise OSError(f"could not write the weights: {error}") from None


def dtype_name(dtype: torch.dtype) -> str:
    """As a header spells it."""
    from safetensors.torch import save

    file = save({"probe": torch.empty(0, dtype=dtype, device="cpu")})
    return str(json.loads(file[_HEADER_LENGTH.size :])["probe"]["dtype"])


def pieces(path: Path) -> Iterator[bytes]:
    """The header of a file, and then each tensor that has elements."""
    with path.open("rb") as file:
        header = file.read(_HEADER_LENGTH.size)
        header += file.read(*_HEADER_LENGTH.unpack(header))
        yield header
        for start, end in sorted(places(header).values()):
            if end > start:
                yield file.read(end - start)


def read(archive: Archive, operands: Sequence[Operand]) -> list[Tensor | None]:
    """None for those that were left out. Each goes straight into memory of its own, since
    kernels need an alignment that the file does not have."""
    with parsing():
        found = places(archive.read(ENTRY))
        starts = [_start(archive, x, found[x.name]) if x.name in found else None for x in operands]

    def one(operand: Operand, start: int | None) -> Tensor | None:
        if start is None:
            return None
        shape: Any = operand.shape
        tensor = torch.empty(shape, dtype=operand.dtype, device="cpu")
        if tensor.nbytes:
            memory = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
            archive.read_into(memoryview(memory), ENTRY, start)
        is_ready = operand.device.type == "cpu" and list(operand.order) == sorted(operand.order)
        return tensor if is_ready else packed_copy(tensor, operand)

    with ThreadPoolExecutor(READERS) as readers:
        return list(readers.map(one, operands, starts))


def _start(archive: Archive, operand: Operand, place: tuple[int, int]) -> int:
    assert operand.dtype is not None
    shape: Any = operand.shape
    start, end = place
    stored = archive.length(ENTRY, start) if end > start else 0
    if stored != math.prod(shape) * operand.dtype.itemsize:
        raise Unreadable(f"the weight {operand.name} has {stored} bytes, but is to be {operand}")
    return start


def places(header: bytes) -> dict[str, tuple[int, int]]:
    """Where each tensor starts and ends in the file."""
    listed = json.loads(header[_HEADER_LENGTH.size :])
    offsets = {name: x["data_offsets"] for name, x in listed.items() if name != "__metadata__"}
    return {name: (len(header) + a, len(header) + b) for name, (a, b) in offsets.items()}
