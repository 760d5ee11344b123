"""Draws a category: the one whose weight is largest once divided by an exponential number."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr
from braze.ir.ops import MAX, Fault
from braze.lower import random
from braze.lower.builder import Builder, Coords, Result, Rules, Unsupported, View
from braze.lower.reductions import position_of_extreme
from braze.sizes import Size

aten = torch.ops.aten
RULES = Rules()

MOST_CATEGORIES = 1 << 24  # beyond which eager refuses
BAD_WEIGHT = Fault(RuntimeError, "probability tensor contains either `inf`, `nan` or element < 0")
NO_WEIGHT = Fault(RuntimeError, "invalid multinomial distribution (sum of probabilities <= 0)")


@RULES.lowers(aten.multinomial.default)
def multinomial(
    b: Builder, x: View, count: Size, replacement: bool = False, *, generator: object = None
) -> Result:
    if (
        count != 1
        or not x.type.is_float
        or not sizes.proves_within(x.shape[-1] - 1, MOST_CATEGORIES)
    ):
        raise Unsupported("it draws several from a row, or eager may refuse it")
    dims, result = [x.ndim - 1], b.likes
    b.likes = [replace(b.like, shape=x.shape, dtype=x.dtype)]
    wait, b.likes = random.exponential(b, x, 1, generator), result
    largest = b.reduce(MAX, x.shape, dims, x.at)

    def speed(i: Coords) -> Expr:
        weight = ex.rounded(x.at(i), x.dtype)
        return ex.check(weight, ~((weight >= 0) & (weight < math.inf)), BAD_WEIGHT) / wait(i)

    _, first = position_of_extreme(b, MAX, b.compute(x.shape, speed), dims)
    return lambda i: ex.check(first.at(i), ex.rounded(largest.at(i), x.dtype) <= 0, NO_WEIGHT)
