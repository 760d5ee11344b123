"""Bounds a mask's elements in each row, in time and memory that are linear in its length.

Small tensors, such as positions, are evaluated. A large one is known only by its `Bounds`.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from braze.frontend import nodes
from braze.frontend.tensors import outside_tracing, without_autocast
from braze.frontend.tracing.masks import exact
from braze.frontend.tracing.masks.exact import Unknown

LARGEST = 1 << 19  # elements of a tensor that is evaluated
BUDGET = 1 << 24  # elements of all of them together
SMALL_INTEGER = 1 << 31  # below which no sum overflows, even with an `alpha`


class Bounds(NamedTuple):
    """Of a tensor's top left corner, which has a row for each query and a column for each key.

    The last dimension has two entries: for a row's keys up to the diagonal, and for those after
    it. A row with none after it counts its last key there.
    """

    low: Tensor
    high: Tensor


def bounds_of(mask: Node, queries: int, keys: int) -> Bounds:
    """Raises `Unknown` if `mask` depends on an input, or on an op that has no rule here."""
    steps = exact.recipe(mask)
    with outside_tracing(), without_autocast():
        evaluator = _Evaluator(queries, keys)
        try:
            for node in steps:
                evaluator.add(node)
        except (RuntimeError, IndexError) as error:  # it is for each call to raise
            raise Unknown from error
        return evaluator.bounds(mask)


class _Evaluator:
    def __init__(self, queries: int, keys: int) -> None:
        self._size = queries, keys
        self._known: dict[Node, Tensor | Bounds] = {}
        self._spent = 0
        self._rows = rows = torch.arange(queries, device="cpu")[:, None]
        self._columns = Bounds(
            torch.cat([0 * rows, rows + 1], 1).clamp(max=keys - 1),
            torch.cat([rows, 0 * rows + keys], 1).clamp(max=keys - 1),
        )

    def add(self, node: Node) -> None:
        if exact.is_leaf(node):
            self._known[node] = exact.leaf(node)
            return
        op, shape = exact.name(node), node.meta["val"].shape
        count = 0 if op in exact.VIEWS else math.prod(shape)
        is_square = len(shape) >= 2 and all(map(int.__ge__, shape[-2:], self._size))
        if count <= LARGEST and all(type(self._known[x]) is Tensor for x in node.all_input_nodes):
            self._spend(count)
            args, kwargs = map_arg((node.args, node.kwargs), self._known.__getitem__)
            self._known[node] = exact.call(node, args, kwargs)
        elif is_square:
            self._spend(4 * math.prod(shape[:-2]) * self._size[0])
            rule = self._pointwise if op in exact.POINTWISE else self._moved
            found = (self._triangle if op in ("tril", "triu") else rule)(node)
            self._known[node] = Bounds(*(x.expand(*shape[:-2], -1, -1) for x in found))
        else:
            raise Unknown

    def _spend(self, elements: int) -> None:
        self._spent += elements
        if self._spent > BUDGET:
            raise Unknown

    def bounds(self, node: Node) -> Bounds:
        if isinstance(x := self._known[node], Bounds):
            return x
        x = x[(None,) * (2 - x.ndim)][..., : self._size[0], : self._size[1]]
        x = x[tuple(slice(None if stride else 1) for stride in x.stride())]
        shape = (*x.shape[:-2], self._size[0], 2)
        if max(x.numel(), math.prod(shape) // 2) > LARGEST or x.isnan().any():
            raise Unknown
        self._spend(4 * x.numel() + 2 * math.prod(shape))
        if x.shape[-1] == 1:
            return Bounds(x.expand(shape), x.expand(shape))
        ends = self._columns.high[:, :1], self._size[1] - 1 - self._columns.low[:, 1:]

        def extremes(running: Any) -> Tensor:
            sides = (running(side, -1).values.expand(*shape[:-1], -1) for side in (x, x.flip(-1)))
            at = (end.expand(*shape[:-1], 1) for end in ends)
            return torch.cat(
                [side.gather(-1, end) for side, end in zip(sides, at, strict=True)], -1
            )

        return Bounds(extremes(torch.cummin), extremes(torch.cummax))

    def _pointwise(self, node: Node) -> Bounds:
        """Any op on operands that are constant on each side, or else one that is monotonic."""
        choices = {x: self._extremes(x) for x in node.all_input_nodes}
        if any(len(each) > 1 for each in choices.values()):
            numbers = [x for x in nodes.leaves((node.args, node.kwargs)) if not isinstance(x, Node)]
            operands = itertools.chain(numbers, *choices.values())
            is_monotonic = exact.name(node) in exact.ORDERINGS | exact.SUMS
            if not (is_monotonic and all(map(_is_small_integer, operands))):
                raise Unknown
        corners = (dict(zip(choices, x, strict=True)) for x in itertools.product(*choices.values()))
        results = [exact.call(node, *map_arg((node.args, node.kwargs), x.get)) for x in corners]
        low, high = (functools.reduce(pick, results) for pick in (torch.minimum, torch.maximum))
        return Bounds(low, high)

    def _extremes(self, node: Node) -> tuple[Tensor, ...]:
        """A tensor without dimensions stays so, since that decides how it is promoted."""
        if isinstance(x := self._known[node], Tensor) and x.ndim == 0:
            return (x,)
        found = self.bounds(node)
        return found[:1] if torch.equal(*found) else found

    def _triangle(self, node: Node) -> Bounds:
        diagonal = nodes.named(node.target, node.args, node.kwargs)["diagonal"]
        test = torch.le if exact.name(node) == "tril" else torch.ge
        first, last = (test(end - self._rows, diagonal) for end in self._columns)
        if not torch.equal(first, last):
            raise Unknown
        low, high = self.bounds(node.all_input_nodes[0])
        return Bounds(low.masked_fill(~first, 0), high.masked_fill(~first, 0))

    def _moved(self, node: Node) -> Bounds:
        """Views and padding that leave the corner in its place."""
        op, source = exact.name(node), node.all_input_nodes[0]
        old, new = source.meta["val"].shape, node.meta["val"].shape
        named = nodes.named(node.target, node.args, node.kwargs)
        if op == "expand":
            return self.bounds(source)
        if len(old) < 2 or not all(map(int.__ge__, old[-2:], self._size)):
            raise Unknown
        if source.meta["val"].dtype is not node.meta["val"].dtype:
            raise Unknown
        whole = (x.expand(*old[:-2], -1, -1) for x in self.bounds(source))
        if op in exact.RESHAPES and old[-2:] == new[-2:]:
            return Bounds(*(x.reshape(*new[:-2], -1, 2) for x in whole))
        if op == "slice" and not named["start"] and named["step"] == 1:
            return Bounds(*(x[tuple(map(slice, new[:-2]))] for x in whole))
        if op == "constant_pad_nd" and old[:-2] == new[:-2] and not any(named["pad"][::2]):
            return Bounds(*whole)
        raise Unknown


def _is_small_integer(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.dtype is torch.int64 and bool(((x > -SMALL_INTEGER) & (x < SMALL_INTEGER)).all())
    return type(x) is int and abs(x) < SMALL_INTEGER
