"""Lets the backward of AOTAutograd's Function run parts of its graph, in place of the whole.

torch's wrappers lie between the two and pass on only tensors, so the request goes by the thread.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

Given: TypeAlias = tuple[tuple[int, int], ...]
"""Results whose tangent is their whole gradient, each with the position of that tangent."""


class Parts(Protocol):
    tangents: tuple[int, ...]  # their positions among the inputs

    def run_part(
        self, inputs: list[Any], given: Given = (), wanted: int | None = None
    ) -> Sequence[Any]:
        """The gradients of the inputs, or else only that of the `wanted` result."""


Detour: TypeAlias = Callable[[Parts, list[Any]], Sequence[Any]]

_thread = threading.local()


@contextlib.contextmanager
def through(detour: Detour) -> Iterator[None]:
    """Applies to the first backward graph that runs within this."""
    _thread.detour = detour
    try:
        yield
    finally:
        take()


def take() -> Detour | None:
    detour: Detour | None = vars(_thread).pop("detour", None)
    return detour
