"""How a graph's mutated inputs shared memory with the others when it was traced.

A graph holds only for that sharing, but Dynamo does not guard on it.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from braze.frontend.tensors import storage_address


@dataclass(frozen=True)
class Sharing:
    """Positions count the `parts` of all inputs, those that the module holds first."""

    mutated: bytes  # a flag for each position
    views: tuple[dict[int, int], ...]  # by position, the offsets of those traced in one storage
    is_flat: bool  # each input is its own only part

    def allows(self, inputs: Sequence[Any], overlapping: Iterable[tuple[int, int]]) -> bool:
        """Whether the traced views are as they were, and only they are among the `overlapping`."""
        for offsets in self.views:
            is_moved = any(hint(inputs[k].storage_offset()) != n for k, n in offsets.items())
            if is_moved or len({storage_address(inputs[k]) for k in offsets}) > 1:
                return False
        return all(any(j in views and k in views for views in self.views) for j, k in overlapping)


def sharing(
    inputs: Sequence[Any], mutated: Collection[int] | None, in_backward: Collection[int] = ()
) -> Sharing | None:
    """None if it cannot matter. With None for `mutated`, any of the inputs may be.

    Tracing takes no note of the views of an input that is mutated `in_backward`.
    """
    flat = tuple(parts(inputs))
    is_flat = list(map(id, flat)) == list(map(id, inputs))
    if len(flat) < 2 or not (mutated is None or mutated):
        return None
    flags = bytes(mutated is None or not is_flat or k in mutated for k in range(len(flat)))
    storages: dict[int, list[int]] = {}
    for k, x in enumerate(flat):
        if isinstance(x, Tensor) and x.layout is torch.strided:
            storages.setdefault(storage_address(x), []).append(k)
    views = (
        {k: hint(flat[k].storage_offset()) for k in group}
        for group in storages.values()
        if len(group) > 1 and any(flags[k] for k in group)
        if not any(k in in_backward for k in group) and not _are_disjoint([flat[k] for k in group])
    )
    return Sharing(flags, tuple(views), is_flat)


def is_refusal(error: AssertionError) -> bool:
    """Whether AOTAutograd says that it cannot make the inputs in one storage views of one base."""
    return "does not yet handle" in str(error) and "input mutations" in str(error)


def parts(inputs: Iterable[Any]) -> Iterator[Any]:
    """With the tensors inside each subclass, and inside the lists of compiled autograd."""
    for x in inputs:
        if isinstance(x, list | tuple):
            yield from parts(x)
        elif isinstance(x, Tensor) and hasattr(x, "__tensor_flatten__"):
            yield from parts(getattr(x, name) for name in x.__tensor_flatten__()[0])
        else:
            yield x


def _are_disjoint(views: Sequence[Tensor]) -> bool:
    """Only in the plain case in which AOTAutograd thinks so too, and so does not merge them."""
    ranges = []
    for x in views:
        length = x.itemsize
        for extent, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
            if hint(extent) != 1 and hint(stride) * x.itemsize != length:
                return False
            length *= hint(extent)
        start = hint(x.storage_offset()) * x.itemsize
        ranges.append((start, start + length))
    return all(end <= start for (_, end), (start, _) in itertools.pairwise(sorted(ranges)))


def hint(size: int | torch.SymInt) -> int:
    """A subgraph, such as a bucket of DDP's, is compiled for fake tensors. This adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint or 0)
