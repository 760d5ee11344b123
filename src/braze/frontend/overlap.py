"""Notices when a mutated input shares memory with another in a way that was not traced.

A graph holds only for the sharing that it was traced with, but Dynamo does not guard on that.
"""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _storage_address  # type: ignore[attr-defined]
from torch.fx import GraphModule

_WARNING = (
    "A compiled function mutates an input, and its inputs overlap in memory differently from "
    "when it was compiled. This call runs uncompiled. To avoid that, pass the tensor that they "
    "are views of, and take the views inside the function."
)


def watch_overlap(
    compiled: Callable[..., Any], module: GraphModule, inputs: Sequence[Any], metadata: Any
) -> Callable[..., Any]:
    """`metadata` is AOTAutograd's. Parameters and buffers are not watched: they are many."""
    if metadata is None:
        return compiled
    mutated = {k for k, info in enumerate(metadata.input_info) if info.mutates_data}
    static = set(metadata.static_input_indices)
    if mutated and len(metadata.input_info) != len(inputs):  # it merged or flattened some
        mutated, static = set(range(len(inputs))), set()
    watched = [
        k
        for k, x in enumerate(inputs)
        if type(x) is Tensor and x.layout == torch.strided and k not in static
    ]
    if len(watched) < 2 or mutated.isdisjoint(watched):
        return compiled
    pick, traced = operator.itemgetter(*watched), _sharing(inputs, watched, mutated)

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        apart = len(set(map(_storage_address, pick(args)))) == len(watched)
        if (apart and not traced) or _sharing(args, watched, mutated) == traced:
            return compiled(*args)
        warnings.warn(_WARNING, stacklevel=1)
        return module(*args)

    return run


def _sharing(
    args: Sequence[Any], watched: Sequence[int], mutated: Collection[int]
) -> set[tuple[int, ...]]:
    """The positions and offsets of each pair that may overlap, and of which one is mutated."""
    storages: dict[int, list[int]] = {}
    for k in watched:
        storages.setdefault(_storage_address(args[k]), []).append(k)
    return {
        (j, k, args[j].storage_offset(), args[k].storage_offset())
        for group in storages.values()
        for j, k in itertools.combinations(group, 2)
        if (j in mutated or k in mutated) and not _are_disjoint(args[j], args[k])
    }


def _are_disjoint(a: Tensor, b: Tensor) -> bool:
    """Only in the plain case in which AOTAutograd thinks so too."""
    low, high = sorted((a, b), key=Tensor.data_ptr)
    dense = a.is_contiguous() and b.is_contiguous()
    return dense and low.data_ptr() + low.nbytes <= high.data_ptr()
