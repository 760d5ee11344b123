"""Finds both passes of attention that is written out, in a joint graph.

Between its products there may be only reshapes and pointwise ops, a softmax along the keys, and
dropout. So each element depends on its own product alone, but for its row's statistics. Only the
meaning of the nodes counts, and not whether autograd wrote them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from braze.frontend import nodes, overrides

aten = torch.ops.aten

MOST_NODES = 128  # that are searched for a score function, or for its gradient

RESHAPES = nodes.overloads(
    "_unsafe_view alias clone expand squeeze.dim squeeze.dims unsqueeze view"
)
_FIRST_PRODUCTS = nodes.overloads("baddbmm bmm")
_SOFTMAXES = nodes.overloads("_softmax _safe_softmax")
_UNTAGGED = nodes.overloads("_to_copy masked_fill.Scalar masked_fill.Tensor rsub.Scalar")
_DROPOUT, _UNDROP = aten.native_dropout.default, aten.native_dropout_backward.default

_Step = Callable[[Node], Iterable[Node]]
_USERS, _OPERANDS = operator.attrgetter("users"), operator.attrgetter("all_input_nodes")


@dataclass(frozen=True)
class Match:
    products: Node  # of the queries and the keys, perhaps scaled and biased
    scores: list[Node]  # from `products` to the operand of `softmax`, in order
    softmax: Node
    dropout: Node | None
    result: Node
    grad: Node  # of `result`
    incoming: Node  # the gradient of the scores
    slopes: list[Node]  # what is computed from that and from `scores`, point by point
    slope: Node  # the gradient of `products`
    gradients: tuple[Node | None, ...]  # of q, k and v
    terms: list[Node]  # those of `incoming` and the `slopes` that other nodes read
    replaced: list[Node]  # all but the `gradients`, the `terms` and the `result`


def match(incoming: Node, lowered: Container[Any]) -> Match | None:
    """From the gradient of a softmax. None if the weights or the scores have other uses."""
    pulled, softmax, dim, _ = arguments(incoming)
    if softmax.target not in _SOFTMAXES:
        return None
    last = softmax.meta["val"].ndim - 1
    if last < 2 or not {dim, softmax.args[1]} <= {-1, last}:
        return None
    region = _Region(softmax.meta["val"], lowered)
    pulls = region.way_back(pulled, _UNDROP)
    if not all(map(region.is_whole, (softmax, incoming, *pulls))) or not _is_product(pulls[-1]):
        return None
    grad, flipped = arguments(pulls[-1])
    values = _unflipped(flipped)
    for result in filter(_is_product, values.users if values else ()):
        weights = region.way_back(arguments(result)[0], _DROPOUT)
        if result.args[1] is not values or weights[-1] is not softmax:
            continue
        passed = (nodes.leaves(x.meta["val"])[0] for x in (*weights, *pulls, incoming))
        is_rounded_once = {x.dtype for x in passed} <= {result.meta["val"].dtype, torch.float32}
        if is_rounded_once and _drop_alike(weights, pulls):
            return region.around(weights, result, pulls, grad, incoming)
    return None


def arguments(node: Node) -> tuple[Any, ...]:
    return node.args


def factors(product: Node) -> tuple[Any, ...]:
    return product.args[-2:]


class _Region:
    """The nodes that have an element for each score, in the same order."""

    def __init__(self, scores: Tensor, lowered: Container[Any]) -> None:
        self._scores, self._lowered = scores, lowered

    def is_whole(self, node: Node) -> bool:
        x, like = nodes.leaves(node.meta.get("val"))[0], self._scores
        if not isinstance(x, Tensor) or (x.layout, x.device) != (torch.strided, like.device):
            return False
        is_all = statically_known_true(x.numel() == like.numel()) and _is_contiguous(x)
        return is_all and not overrides.on_device(node.target, x.device.type)

    def is_pointwise(self, node: Node) -> bool:
        op = node.target
        is_formula = op in self._lowered and (nodes.is_pointwise(op) or op in _UNTAGGED)
        is_single = isinstance(node.meta.get("val"), Tensor) and nodes.is_pure(op)
        return (op in RESHAPES or is_formula) and is_single and self.is_whole(node)

    def way_back(self, node: Node, dropout: Any) -> list[Node]:
        """From `node` through reshapes, casts and `dropout`, to the first that is none of them."""
        way = [node]
        while self.is_whole(node) and (
            node.target in RESHAPES
            or node.target is dropout
            or (node.target is operator.getitem and node.args[1] == 0)
            or node.target is aten._to_copy.default
        ):
            way.append(node := arguments(node)[0])
        return way

    def around(
        self, weights: list[Node], result: Node, pulls: list[Node], grad: Node, incoming: Node
    ) -> Match | None:
        softmax, before = weights[-1], weights[-1].all_input_nodes[:1]
        upstream = self._closure(before, lambda x: x.all_input_nodes * self.is_pointwise(x))
        for products in sorted(x for x in upstream if x.target in _FIRST_PRODUCTS):
            rows = (x.meta["val"].shape for x in (products, weights[0], pulls[-1]))
            if not self.is_whole(products) or not _are_rows(softmax, *rows):
                continue
            scores = self._within({*filter(self.is_pointwise, upstream)}, [products], _USERS)
            if (found := self._slopes(products, scores, incoming)) is None:
                continue
            slope, slopes, q_grad, k_grad = found
            gradients = q_grad, k_grad, _flipped_product(weights[0], grad)
            dropout = next((x for x in weights if x.target is _DROPOUT), None)
            inside = {*scores, *weights, *pulls, incoming, *slopes, result, *gradients}
            inside.update(dropout.users if dropout else ())
            inside.update(x for x in weights[0].users if _unflipped(x) and {*x.users} <= inside)
            terms = [x for x in sorted({incoming, *slopes}) if not {*x.users} <= inside]
            replaced = sorted(x for x in inside - {result, *gradients, *terms} if x)
            late = self._within(slopes, [incoming], _USERS)
            if late.issuperset(terms) and all({*x.users} <= inside for x in replaced):
                return Match(
                    products, sorted(scores), softmax, dropout, result,
                    grad, incoming, sorted(slopes), slope, gradients, terms, replaced,
                )  # fmt: skip
        return None

    def _slopes(
        self, products: Node, scores: set[Node], incoming: Node
    ) -> tuple[Node, set[Node], Node | None, Node | None] | None:
        """The gradient of `products`, the nodes that lead to it or need a score, and its uses."""
        q, k = factors(products)
        later = self._closure([incoming], lambda x: filter(self.is_pointwise, x.users))
        for slope in sorted(later):
            uses = (x for x in slope.users if _is_product(x) and x.args[0] is slope)
            q_grad = next((x for x in uses if _unflipped(arguments(x)[1]) is k), None)
            if (k_grad := _flipped_product(q, slope)) or q_grad:
                reach = later | self._closure(scores, lambda x: filter(self.is_pointwise, x.users))
                readers = (x for x in reach if not scores.isdisjoint(x.all_input_nodes))
                needed = self._within(reach, [slope, *readers], _OPERANDS)
                return slope, needed - scores - {incoming}, q_grad, k_grad
        return None

    def _within(self, among: set[Node], starts: Iterable[Node], following: _Step) -> set[Node]:
        return self._closure(starts, lambda x: among.intersection(following(x)))

    @staticmethod
    def _closure(starts: Iterable[Node], following: _Step) -> set[Node]:
        found = list(dict.fromkeys(starts))
        for node in found:
            if len(found) < MOST_NODES:
                found += [x for x in sorted(following(node)) if x not in found]
        return set(found)


def _is_contiguous(x: Tensor) -> bool:
    """Unlike the method, this adds no guard."""
    dims = (dim for dim in range(x.ndim) if not nodes.is_constant(x.shape[dim], 1))
    return all(statically_known_true(x.stride(d) == math.prod(x.shape[d + 1 :])) for d in dims)


def _is_product(node: Node) -> bool:
    return node.target is aten.bmm.default and not node.kwargs


def _unflipped(node: Node) -> Node | None:
    is_flip = node.target is aten.transpose.int and {d % 3 for d in arguments(node)[1:]} == {1, 2}
    return arguments(node)[0] if is_flip and node.meta["val"].ndim == 3 else None


def _flipped_product(left: Node, right: Node) -> Node | None:
    """The node for `left.mT @ right`."""
    uses: Iterator[Node] = (x for x in right.users if _is_product(x) and x.args[1] is right)
    return next((x for x in uses if _unflipped(arguments(x)[0]) is left), None)


def _are_rows(softmax: Node, *shapes: Any) -> bool:
    """Whether these have the queries and the keys of `softmax`."""
    own = softmax.meta["val"].shape
    return all(statically_known_true(own[d] == each[d]) for each in shapes for d in (-2, -1))


def _drop_alike(weights: list[Node], pulls: list[Node]) -> bool:
    """Whether neither way has dropout, or both have the same."""
    drops, undrops = (
        [x for x in way if x.target in (_DROPOUT, _UNDROP)] for way in (weights, pulls)
    )
    if not (len(drops) == len(undrops) == 1):
        return not drops and not undrops
    (_, chance, trains), (_, mask, gain) = arguments(drops[0]), arguments(undrops[0])
    is_fixed = isinstance(chance, float) and 0 < chance < 1 and trains is not False
    return is_fixed and mask.args == (drops[0], 1) and gain == 1 / (1 - chance)
