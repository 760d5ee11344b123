"""Reading at indices that come from data. Every index is checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from braze.ir.expr import Expr
from braze.ir.ops import Fault
from braze.lower.builder import (
    Builder,
    Coords,
    Formula,
    Rules,
    Unsupported,
    View,
    checked,
    replaced,
)
from braze.lower.elementwise import broadcast_shape
from braze.lower.shapes import broadcast

aten = torch.ops.aten
RULES = Rules()

# Eager raises IndexError from some of these ops and RuntimeError from others.
BAD_INDEX = Fault(IndexError, "index is out of bounds")
BAD_POSITION = Fault(RuntimeError, "index is out of bounds")
BAD_ROW = Fault(IndexError, "index out of range in self")


def at_least_1d(x: View) -> View:
    return x if x.ndim else x.reshaped([1])


@RULES.lowers(aten.embedding.default)
def embedding(b: Builder, table: View, ids: View, *args: Any, **kwargs: Any) -> Formula:
    return lambda i: table.at((checked(ids.at(i[:-1]), table.shape[0], BAD_ROW), i[-1]))


@RULES.lowers(aten.index_select.default)
def index_select(b: Builder, x: View, dim: int, ids: View) -> Formula:
    if ids.ndim > 1:
        raise Unsupported("its index is not a vector")
    x = at_least_1d(x)
    dim %= x.ndim

    def select(i: Coords) -> Expr:
        i = i or (0,)
        return x.at(replaced(i, dim, checked(ids.at([i[dim]]), x.shape[dim], BAD_ROW)))

    return select


@RULES.lowers(aten.gather.default)
def gather(b: Builder, x: View, dim: int, ids: View, sparse_grad: bool = False) -> Formula:
    x = at_least_1d(x)
    dim %= x.ndim
    return lambda i: x.at(replaced(i or (0,), dim, checked(ids.at(i), x.shape[dim], BAD_POSITION)))


def advanced_index(
    b: Builder, x: View, indices: Sequence[View | None]
) -> tuple[Coords, Callable[[Coords], Coords]]:
    """The shape of `x[indices]`, and the map from its coordinates to those of `x`."""
    given = {dim: ids for dim, ids in enumerate(indices) if ids is not None}
    if any(ids.dtype not in (torch.int64, torch.int32) for ids in given.values()):
        raise Unsupported("it is indexed by a mask, or by what is no index")
    if len(indices) > x.ndim:
        raise Unsupported("it has more indices than dimensions")
    picked = broadcast_shape(list(given.values()))
    given = {dim: broadcast(b, ids, picked) for dim, ids in given.items()}
    rank = len(picked)
    # The indexed dimensions stay in place if they are adjacent, and otherwise go first.
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [n for dim, n in enumerate(x.shape) if dim not in given]

    def source(i: Coords) -> Coords:
        inner, rest = i[first : first + rank], iter(i[:first] + i[first + rank :])
        return tuple(
            checked(given[dim].at(inner), n, BAD_INDEX, wraps=True) if dim in given else next(rest)
            for dim, n in enumerate(x.shape)
        )

    return (*others[:first], *picked, *others[first:]), source


@RULES.lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(b: Builder, x: View, indices: Sequence[View | None]) -> Formula:
    _, source = advanced_index(b, x, indices)
    return lambda i: x.at(source(i))
