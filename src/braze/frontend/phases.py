"""What the front end asks of a compiler."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from torch.fx import GraphModule


class Phase(enum.Enum):
    INFERENCE = "inference"
    FORWARD = "forward"
    BACKWARD = "backward"


Run: TypeAlias = Callable[[list[Any]], Sequence[Any]]
"""Takes the inputs in a list, and empties it so that they can be freed early."""


class Executable(Protocol):
    """One compiled ATen graph."""

    @property
    def run(self) -> Run: ...


Compiler: TypeAlias = Callable[[GraphModule, Phase], Executable]
