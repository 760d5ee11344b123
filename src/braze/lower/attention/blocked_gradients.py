"""The backward pass of a CPU's attention.

With few scores it is five products, with kernels between them. Otherwise each gradient is a chain
that finds its scores again, and skips the hidden ones. That makes eight products.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from braze import sizes
from braze.hardware.blas import has_tuned_library
from braze.hardware.info import describe
from braze.ir import expr as ex
from braze.ir.expr import Dot, Expr, apply
from braze.ir.ops import SUM
from braze.ir.store import Store
from braze.ir.template import Template
from braze.ir.types import I64
from braze.lower.attention import blocked
from braze.lower.attention.blocked import Band
from braze.lower.attention.heads import Heads, summed_heads
from braze.lower.builder import Builder, Coords, Result, Rules, Unsupported, View, lazy
from braze.lower.products import in_rows
from braze.sizes import Axis

aten = torch.ops.aten
RULES = Rules()

MOST_STORED = 1 << 22  # scores, of which the five products hold two arrays
LONGEST_UNSKIPPED = 512  # keys, under a mask


class _Operands(NamedTuple):
    q: View
    k: View
    v: View
    grad: View


class _Softmax(NamedTuple):
    """A point is a batch, a head, a query and a key."""

    factor: float
    is_causal: bool
    mask: View | None
    logs: View
    mean: View  # of each row's pulls, by its weights

    def weight(self, product: Expr, point: Coords) -> Expr:
        score = blocked.masked(product * self.factor, point, self.is_causal, self.mask)
        return apply("exp", score - self.logs.at(point[:3]))

    def slope(self, weight: Expr, pull: Expr, point: Coords) -> Expr:
        """The gradient of a query times a key. The `pull` is that of their weight."""
        return weight * (pull - self.mean.at(point)) * self.factor


@RULES.lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(
    b: Builder,
    grad: View,
    q: View,
    k: View,
    v: View,
    out: View,
    logs: View,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: View | None = None,
    scale: float | None = None,
) -> Sequence[Result]:
    template, factor = blocked.checked(b, (q, k, v), attn_mask, scale)
    way = _way(b, q, k, is_causal, attn_mask)
    mean = b.reduce(SUM, out.shape, [3], lambda i: out.at(i) * grad.at(i))
    x, softmax = _Operands(q, k, v, grad), _Softmax(factor, is_causal, attn_mask, logs, mean)
    return [gradient.at for gradient in way(b, x, softmax, template)]


def _way(
    b: Builder, q: View, k: View, is_causal: bool, mask: View | None
) -> Callable[[Builder, _Operands, _Softmax, Template], list[View]]:
    """Five products in 16-bit floats would round the scores. A mask that varies by head is a bias
    for positions, and hides little."""
    scores = (*q.shape[:3], k.shape[2])
    is_long = sizes.hint(k.shape[2]) > LONGEST_UNSKIPPED
    by_head = mask is not None and mask.ndim == 4 and mask.shape[1] != 1
    searches = is_long and mask is not None and not by_head and not is_causal
    are_few = sizes.bounds(sizes.product(scores))[1] <= MOST_STORED
    if q.dtype is torch.float32 and are_few and not (searches or (is_long and is_causal)):
        return _by_products
    if not searches and has_tuned_library(describe(b.target.hardware, b.device)):
        raise Unsupported("the library hides as much, in five products")
    return _by_chains


def _by_products(b: Builder, x: _Operands, softmax: _Softmax, template: Template) -> list[View]:
    heads, dtype = Heads(b, x.q, x.k), x.q.dtype
    products = heads.product(x.q, x.k, dtype, flip_right=True)
    weights = b.compute(products.shape, lambda i: softmax.weight(products.at(i), i))
    of_v = heads.product(weights, x.grad, dtype, flip_left=True)
    pulls = heads.product(x.grad, x.v, dtype, flip_right=True)
    slopes = b.compute(products.shape, lambda i: softmax.slope(weights.at(i), pulls.at(i), i))
    of_q = heads.product(slopes, x.k, dtype)
    return [of_q, heads.product(slopes, x.q, dtype, flip_left=True), of_v]


def _by_chains(b: Builder, x: _Operands, softmax: _Softmax, template: Template) -> list[View]:
    """Those of the keys and values have a row for each key, and run along the queries."""
    group, scores = Heads(b, x.q, x.k).group, (*x.q.shape[:3], x.k.shape[2])
    q, k, v, grad = (in_rows(b, each) for each in x)
    k, v = (_for_each_head(each, scores[1], group) for each in (k, v))
    mask = softmax.mask
    turned = None if mask is None else lazy(_swapped(scores), lambda i: mask.at(_swapped(i)))

    def later(row: Coords) -> tuple[Expr, Expr]:
        return ex.index(sizes.minimum(row[2], scores[2])), ex.cast(ex.index(scores[2]), I64)

    of_rows = blocked.band_for(b, scores, softmax.is_causal, mask)
    of_columns = blocked.band_for(b, _swapped(scores), False, turned)
    of_columns = later if softmax.is_causal else of_columns

    def of_query(dot: _Dot, point: Coords) -> Expr:
        return softmax.slope(softmax.weight(dot(q, k), point), dot(grad, v), point)

    def of_value(dot: _Dot, point: Coords) -> Expr:
        return softmax.weight(dot(k, q), _swapped(point))

    def of_key(dot: _Dot, point: Coords) -> Expr:
        return softmax.slope(of_value(dot, point), dot(v, grad), _swapped(point))

    shared = q.dtype if group == 1 else torch.float32
    return [
        _chain(b, template, q, of_query, k, of_rows, q.dtype),
        summed_heads(b, _chain(b, template, k, of_key, q, of_columns, shared), x.k.shape),
        summed_heads(b, _chain(b, template, v, of_value, grad, of_columns, shared), x.v.shape),
    ]


_Dot = Callable[[View, View], Expr]
"""The product of a chain's own row in the first, and the row that it visits in the second."""


def _chain(
    b: Builder,
    template: Template,
    like: View,
    weigh: Callable[[_Dot, Coords], Expr],
    other: View,
    band: Band | None,
    dtype: torch.dtype,
) -> View:
    """Each row of the result is a weighted sum of the rows of `other`."""
    extents = (*like.shape, other.shape[2], like.shape[3], other.shape[2])
    batch, head, m, d, n, c, step = (Axis(*each) for each in enumerate(extents))

    def dot(own: View, visited: View) -> Expr:
        factors = own.at((batch, head, m, c)), visited.at((batch, head, n, c))
        return Dot((c,), *factors, like.dtype, False)

    weight, axes = weigh(dot, (batch, head, m, n)), (batch, head, m, d)
    result = Dot((n,), weight, other.at((batch, head, n, d)), like.dtype, False)
    store = Store(b.value(like.shape, dtype), axes, axes, result)
    return blocked.launch(b, [store], n, step, band and band(axes[:3]), template)[0]


def _for_each_head(x: View, heads: sizes.Size, group: sizes.Size) -> View:
    shape = (x.shape[0], heads, *x.shape[2:])
    repeated = lazy(shape, lambda i: x.at((i[0], sizes.floordiv(i[1], group), *i[2:])))
    return replace(repeated, dtype=x.dtype)


def _swapped(i: Coords) -> Coords:
    return (*i[:2], i[3], i[2])
