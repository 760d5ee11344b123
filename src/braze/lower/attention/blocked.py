"""A CPU's attention, which holds a block of whole rows of scores.

The forward pass is one chain. The library keeps the op where braze has no kernel for it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import INT32_LIMIT, Dot, Expr, Reduce, apply
from braze.ir.kernel import Kernel, Launch, Visit
from braze.ir.ops import MAX, MIN, SUM, Monoid
from braze.ir.partials import shifted
from braze.ir.store import Store, coordinates
from braze.ir.template import Template
from braze.ir.types import HALVES, I32, I64
from braze.lower.attention.heads import Heads, Statistics, is_masked
from braze.lower.builder import Builder, Coords, Result, Rules, Unsupported, View, lazy
from braze.lower.fixed_point import exact_sum
from braze.lower.products import in_rows
from braze.sizes import Axis, Size
from braze.targets.protocol import FEWEST_KEYS, WIDEST_HEAD

aten = torch.ops.aten
RULES = Rules()

SHORTEST_SEARCHED = 256  # keys; a block's band would be most of a shorter row

Band: TypeAlias = Callable[[Coords], tuple[Expr, Expr]]
"""From a row to its first key and the end of its keys. All others must score -inf."""


def checked(
    b: Builder, qkv: Sequence[View], mask: View | None, scale: float | None
) -> tuple[Template, float]:
    """The forward pass's template, and the scale."""
    q, k, v = qkv
    template, scores = template_for(b, q, k, v), (*q.shape[:3], k.shape[2])
    dims = zip(reversed(mask.shape if mask else ()), reversed(scores), strict=False)
    broadcasts = (mask is None or mask.ndim in (2, 4)) and all(n in (1, own) for n, own in dims)
    if k.shape != v.shape or not broadcasts or (mask or q).dtype is not q.dtype:
        raise Unsupported("its operands may differ in size or dtype")
    if not isinstance(scale, float | None):
        raise Unsupported("its scale is not fixed")
    return template, 1 / math.sqrt(sizes.hint(q.shape[3])) if scale is None else scale


def masked(scaled: Expr, i: Coords, is_causal: bool, mask: View | None) -> Expr:
    seen = ex.where(ex.at_least(i[2], i[3]), scaled, -math.inf) if is_causal else scaled
    return seen if mask is None else seen + mask.at(i)


@RULES.lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention(
    b: Builder,
    q: View,
    k: View,
    v: View,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: View | None = None,
    scale: float | None = None,
) -> Sequence[Result]:
    """The second result is each row's log-sum-exp, or 0 if all of it is masked."""
    if dropout != 0:
        raise Unsupported("the library refuses dropout")
    if b.options.batch_invariant and q.dtype in HALVES and q.dtype is k.dtype is v.dtype:
        q, k, v = (b.compute(x.shape, x.at, torch.float32) for x in (q, k, v))
        attn_mask = attn_mask and lazy(attn_mask.shape, attn_mask.at)
    template, factor = checked(b, (q, k, v), attn_mask, scale)

    def log_total(top: Expr, total: Expr) -> list[Expr]:
        return [ex.where(is_masked(top), 0, top + apply("log", total))]

    def score(product: Expr, i: Coords) -> Expr:
        return masked(product * factor, i, is_causal, attn_mask)

    band = band_for(b, (*q.shape[:3], k.shape[2]), is_causal, attn_mask)
    return chain(b, (q, k, v), template, score, log_total, band)


def band_for(b: Builder, scores: Coords, is_causal: bool, mask: View | None) -> Band | None:
    def earlier(row: Coords) -> tuple[Expr, Expr]:
        return ex.const(0, I64), ex.index(sizes.minimum(row[2] + 1, scores[3]))

    if mask is not None and not is_causal and sizes.hint(scores[3]) > SHORTEST_SEARCHED:
        return b.once(_band_of_mask, mask, scores)
    return earlier if is_causal else None


def _band_of_mask(b: Builder, mask: View, scores: Coords) -> Band:
    """Only -inf is sure to hide a key, whatever its score."""
    varying = mask.at(i := coordinates(scores)).axes
    rows = [n if axis in varying else 1 for axis, n in zip(i[:3], scores, strict=False)]
    return band_of(b, lazy((*rows, scores[3]), lambda i: apply("ne", mask.at(i), -math.inf)))


def band_of(b: Builder, seen: View) -> Band:
    """From each row's first key that is `seen` to its last."""
    *rows, keys = seen.shape
    type = I32 if sizes.proves_le(keys, INT32_LIMIT - 1) else I64

    def end(monoid: Monoid, past: int, unseen: Size) -> View:
        def term(i: Coords, r: Coords) -> Expr:
            return ex.where(seen.at((*i, *r)), ex.index(r[0] + past, type), ex.index(unseen, type))

        return b.fold(monoid, rows, [keys], term)

    first, last = end(MIN, 0, keys), end(MAX, 1, 0)
    return lambda row: (  # with no keys, the folds give their identities
        apply("min", ex.cast(first.at(row), I64), ex.index(keys)),
        apply("max", ex.cast(last.at(row), I64), 0),
    )


def chain(
    b: Builder,
    qkv: Sequence[View],
    template: Template,
    score_of: Callable[[Expr, Coords], Expr],
    statistics: Statistics,
    band: Band | None,
) -> list[View]:
    """The result, and the `statistics` of each row's maximum and its sum of exponentials."""
    group = Heads(b, *qkv[:2]).group
    q, k, v = (in_rows(b, x) for x in qkv)
    queries = q.shape[2]
    extents = (*k.shape[:2], group * queries, v.shape[3], k.shape[2], q.shape[3], k.shape[2])
    batch, head, m, d, n, c, step = (Axis(number, x) for number, x in enumerate(extents))
    member, query = sizes.unflatten(m, (group, queries))
    row, key = (batch, head * group + member, query), (batch, head, n)

    score = score_of(Dot((c,), q.at((*row, c)), k.at((*key, c)), q.dtype, False), (*row, n))
    top = Reduce(MAX, (n,), score)
    power = apply("exp", score - shifted(top))
    total: Expr = Reduce(SUM, (n,), power)
    if template.in_order:
        total = exact_sum(lambda monoid, x: Reduce(monoid, (n,), x), power, ex.const(1, power.type))
    # Dividing last spares a pass over the scores, and in bfloat16 the largest weight stays exact.
    share = ex.where(is_masked(top), 0, 1 / total)
    result = Dot((n,), power, v.at((*key, d)), q.dtype, False) * share
    out = b.value((*q.shape[:3], v.shape[3]), q.dtype)
    stores = [Store(out, (batch, head, m, d), (*row, d), result)]
    for each in statistics(top, total):
        stores.append(Store(b.value(q.shape[:3], torch.float32), (batch, head, m), row, each))
    return launch(b, stores, n, step, band and band(row), template)


def launch(
    b: Builder,
    stores: Sequence[Store],
    n: Axis,
    step: Axis,
    ends: tuple[Expr, Expr] | None,
    template: Template,
) -> list[View]:
    """A chain along `n`, of which a row needs only the `step`s between its `ends`."""
    visits = []
    if ends is not None:
        first, end = ends
        first = ex.const(0, I64) if template.in_order else first  # where the sum's steps start
        visits.append(Visit(step, end - first, first + ex.index(step), False, False, 1, True))
    kernel = Kernel(stores[0].axes, (n,), tuple(stores), template=template, visits=tuple(visits))
    b.steps.append(Launch((kernel,), (b.origin,)))
    return [View.of(store.out) for store in stores]


def template_for(b: Builder, q: View, k: View, v: View) -> Template:
    """Raises `Unsupported` unless a chain suits these operands."""
    template = b.target.blocked_chain(q.dtype, b.options)
    if template is None or any(x.dtype is not q.dtype for x in (k, v)):
        raise Unsupported("braze's products would not be faster")
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]) or k.shape[:3] != v.shape[:3]:
        raise Unsupported("its operands may differ in size")  # tracing does not compare them
    if sizes.bounds(k.shape[2])[1] < FEWEST_KEYS and not template.in_order:
        raise Unsupported("the library suits so few keys")
    if not all(isinstance(x.shape[3], int) and x.shape[3] <= WIDEST_HEAD for x in (q, v)):
        raise Unsupported("its heads are wide")
    return template
