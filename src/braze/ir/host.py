"""What a Program asks of its host, as records. `runtime/host.py` carries them out in Python.

A call takes its step's operands and returns its results, both flat.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch


@dataclass(frozen=True)
class Hole:
    """Stands for an operand."""

    position: int


Path: TypeAlias = tuple[tuple[str, Any], ...]
"""From a result to a number, in steps such as ("item", 0), ("call", "size"), ("divide", 2)."""

Formula: TypeAlias = tuple[Any, ...] | Hole | float
"""A number, an operand, or the name of a symbolic function followed by its arguments."""


@dataclass(frozen=True, eq=False)
class Invoke:
    """Calls `target` with the holes in its arguments filled.

    Returns the leaves of the result, and then the number at the end of each of `paths`.
    """

    target: Any  # a Program can be stored only if this is an op
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    where: str  # the op and the user's line
    leaves: int = 0  # with 0 they are dropped
    paths: tuple[Path, ...] = ()
    constants: Mapping[int, float] = field(default_factory=dict)  # leaves traced as fixed


@dataclass(frozen=True)
class Allocate:
    """From sizes and strides to a new tensor."""

    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Conform:
    """From a result of `op`, and its traced sizes and strides, to a tensor that has those."""

    op: str
    dtype: torch.dtype
    device: torch.device
    restrides: bool  # other strides are repaired by a copy; else they are an error


@dataclass(frozen=True)
class Unshare:
    """From a tensor to itself if no other has its storage, and otherwise to a copy."""


@dataclass(frozen=True, eq=False)
class Evaluate:
    """Arithmetic on sizes that is not a polynomial."""

    formula: Formula
    kind: type
    where: str


@dataclass(frozen=True, eq=False)
class Verify:
    """Raises with the message of the first condition that is false."""

    conditions: tuple[tuple[Formula, str], ...]
    names: tuple[str, ...]  # of the operands


@dataclass(frozen=True)
class Refuse:
    """Raises. `{0}` in the message is the first operand, and so on."""

    exception: type[Exception]
    message: str


@dataclass(frozen=True)
class Poll:
    """Lets the host see a signal, such as Ctrl-C."""


@dataclass(frozen=True, eq=False)
class HostedLaunch:
    """Where the executor does not know the driver. It takes a variant, a grid and the words."""

    first: int  # the position of variant 0 among the program's kernels
    device: int


@dataclass(frozen=True)
class Fill:
    """Copies its other operands into the first, as 64-bit words. It stands in for a TABLE step."""


HostCall: TypeAlias = (
    HostedLaunch | Fill | Invoke | Allocate | Conform | Unshare | Evaluate | Verify | Refuse | Poll
)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list):
        return [map_leaves(function, item) for item in tree]
    if isinstance(tree, tuple):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return function(tree)
