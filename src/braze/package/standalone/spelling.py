"""Python's values as C writes them."""

from __future__ import annotations

import hashlib
import re
import string
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

import torch

from braze.errors import Unstorable
from braze.runtime import shim

Files: TypeAlias = dict[str, bytes]
"""By their paths within the project."""

_NAMED_DTYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


class Embedded:
    """The binary files that one C file includes."""

    def __init__(self) -> None:
        self.files: Files = {}
        self._lines: dict[str, str] = {}

    def add(self, folder: str, stem: str, suffix: str, content: bytes) -> str:
        """The symbol for `content`. Its digest makes CMake see when it changes."""
        symbol = f"{stem}_{hashlib.sha256(content).hexdigest()[:12]}"
        self.files[path := f"{folder}/{symbol}.{suffix}"] = content
        self._lines[symbol] = f'BRAZE_EMBED({symbol}, "{path}");'
        return symbol

    def __str__(self) -> str:
        return "\n".join(self._lines.values())


def filled(template: str, name: str, **parts: object) -> bytes:
    text = Path(__file__).with_name("templates").joinpath(f"{template}.in").read_text()
    return string.Template(text).substitute(parts, name=name, NAME=name.upper()).encode()


def text(content: str) -> str:
    """`?` is escaped too, as it could start a trigraph."""
    escaped = re.sub(rb'["\\?]', rb"\\\g<0>", content.encode())
    return '"' + "".join(chr(b) if 32 <= b < 127 else f"\\{b:03o}" for b in escaped) + '"'


def integer(number: int) -> str:
    return "INT64_MIN" if number == -(2**63) else str(int(number))


def dtype(of: torch.dtype) -> str:
    if of in _NAMED_DTYPES:
        return f"BRAZE_{str(of).removeprefix('torch.').upper()}"
    if (code := shim.dtype_code(of)) is None:
        raise Unstorable(f"torch's C shim does not know {of}")
    return str(code)


def device(of: torch.device) -> str:
    return "BRAZE_CPU" if of.type == "cpu" else str(of.index or 0)


def items(kind: str, parts: Iterable[object], *, one_a_line: bool = False) -> str:
    """A `BRAZE_LIST`."""
    separator = ",\n        " if one_a_line else ", "
    listed = "".join(f"{separator}{part}" for part in parts)
    return f"BRAZE_ITEMS({kind}{listed})" if listed else "{0}"
