"""Padding with a constant, by reflection and by replication."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch

from braze import sizes
from braze.frontend.nodes import overload
from braze.ir import expr as ex
from braze.ir.expr import Expr
from braze.ir.ops import SUM
from braze.lower.builder import Builder, Coords, Formula, Rules, Scalar, Shape, View, lazy, replaced
from braze.lower.elementwise import element
from braze.sizes import Size

aten = torch.ops.aten
RULES = Rules()

Unpad: TypeAlias = Callable[[Builder, View, int, Size, Size], View]
"""Takes a gradient back along one dimension, given the padding before it and the extent."""


def _margins(x: View, widths: Shape) -> Iterator[tuple[int, Size]]:
    """Each padded dimension, and how much goes before it."""
    return zip(reversed(range(x.ndim)), widths[::2], strict=False)


def _or_zero(x: View, i: Coords, dim: int, position: Size, wanted: Expr = ex.TRUE) -> Expr:
    inside = wanted & ex.within(position, x.shape[dim])
    return ex.where(inside, x.at(replaced(i, dim, position), inside), 0)


@RULES.lowers(aten.constant_pad_nd.default)
def constant_pad(b: Builder, x: View, widths: Shape, fill: Scalar = 0) -> Formula:
    def padded(i: Coords) -> Expr:
        inside: Expr = ex.TRUE
        for dim, before in _margins(x, widths):
            i = replaced(i, dim, i[dim] - before)
            inside &= ex.within(i[dim], x.shape[dim])
        return ex.where(inside, x.at(i, inside), element(fill, i, x.dtype))

    return padded


def _reflected(position: Size, extent: Size) -> Size:
    distance = sizes.maximum(position, -position)
    return sizes.minimum(distance, 2 * (extent - 1) - distance)


def _replicated(position: Size, extent: Size) -> Size:
    return sizes.minimum(sizes.maximum(position, 0), extent - 1)


def _pad(source: Callable[[Size, Size], Size], b: Builder, x: View, widths: Shape) -> Formula:
    def padded(i: Coords) -> Expr:
        for dim, before in _margins(x, widths):
            i = replaced(i, dim, source(i[dim] - before, x.shape[dim]))
        return x.at(i)

    return padded


def _unreflect(b: Builder, grad: View, dim: int, before: Size, extent: Size) -> View:
    def images(i: Coords) -> Expr:
        at, last = i[dim], extent - 1
        left = _or_zero(grad, i, dim, before - at, ex.at_least(at, 1))
        right = _or_zero(grad, i, dim, before + 2 * last - at, ex.at_least(last - 1, at))
        return left + _or_zero(grad, i, dim, before + at) + right

    return lazy(replaced(grad.shape, dim, extent), images)


def _unreplicate(b: Builder, grad: View, dim: int, before: Size, extent: Size) -> View:
    def margin(start: Size, width: Size) -> View:
        shape = replaced(grad.shape, dim, sizes.maximum(width, 1))
        padded = ex.at_least(width, 1)
        return b.reduce(SUM, shape, [dim], lambda i: _or_zero(grad, i, dim, start + i[dim], padded))

    end = before + extent
    left, right = margin(0, before), margin(end, grad.shape[dim] - end)

    def copies(i: Coords) -> Expr:
        first = ex.where(ex.same(i[dim], 0), left.at(i), 0)
        last = ex.where(ex.same(i[dim], extent - 1), right.at(i), 0)
        return first + _or_zero(grad, i, dim, before + i[dim]) + last

    return lazy(replaced(grad.shape, dim, extent), copies)


def _pad_backward(unpad: Unpad, b: Builder, grad: View, x: View, widths: Shape) -> View:
    for dim, before in _margins(x, widths):
        grad = unpad(b, grad, dim, before, x.shape[dim])
    return grad


for _name, _source, _unpad in (
    ("reflection", _reflected, _unreflect),
    ("replication", _replicated, _unreplicate),
):
    for _rank in (1, 2, 3):
        RULES[overload(f"{_name}_pad{_rank}d")] = functools.partial(_pad, _source)
        RULES[overload(f"{_name}_pad{_rank}d_backward")] = functools.partial(_pad_backward, _unpad)
