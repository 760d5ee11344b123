"""How a report spells amounts and places, and folds equal layers into one row."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from braze.ir.origin import Origin

T = TypeVar("T")
Cells = tuple[str, ...]


def folded(items: Iterable[T], cells: Callable[[T], Cells]) -> dict[Cells, list[T]]:
    """Items whose cells differ at most in the numbers of layers share a row, with `*` for those."""
    rows: dict[Cells, list[T]] = {}
    for item in items:
        rows.setdefault(tuple(map(_of_any_layer, cells(item))), []).append(item)
    return {
        cells(own[0]) if len(set(map(cells, own))) == 1 else row: own for row, own in rows.items()
    }


def _of_any_layer(text: str) -> str:
    return re.sub(r"module \S+", lambda path: re.sub(r"\b\d+\b", "*", path[0]), text)


def place(origin: Origin) -> str:
    """A model made of torch's own modules has no line of the user's."""
    if not origin.file:
        return f"module {origin.module}" if origin.module else "?"
    return f"{os.path.basename(origin.file)}:{origin.line}"


def line(origin: Origin) -> str:
    return f"{place(origin)}: {origin.text}" if origin.file else place(origin)


def amount(count: float) -> str:
    unit = next((k for k in range(4) if count < 999.5 * 1000**k), 4)
    return f"{count / 1000**unit:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def times(count: int) -> str:
    return f"{count} x " if count > 1 else ""


def printable(text: str) -> str:
    """A terminal would obey an escape code in a source line."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)
