"""Loads a shared library from its bytes, with no file that must be written or kept."""

from __future__ import annotations

import ctypes
import itertools
import os

_serials = itertools.count(1)


def load(image: bytes, symbol: str) -> int:
    """The address of the function `symbol`."""
    # The linker takes a path that it has seen for the same library, and descriptors are reused.
    # So each path spells a serial number in steps that lead nowhere.
    detour = "".join("./" if bit == "1" else "/" for bit in f"{next(_serials):b}")
    with open(os.memfd_create("braze-kernel"), "wb") as file:
        file.write(image)
        file.flush()
        library = ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
    return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0
