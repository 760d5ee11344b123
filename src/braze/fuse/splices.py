"""The rules that make one kernel of a product with a template and another kernel.

A product here has a template, the rows M and N, a static N and K, and no split. A rule gives
the kernel, or the reason why there is none.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from braze import sizes
from braze.hardware import GPU_VECTOR_BYTES
from braze.ir import expr as ex
from braze.ir.expr import Expr, Load, Reduce, Value
from braze.ir.kernel import Kernel, step_along, step_within
from braze.ir.packed import CODES
from braze.ir.template import SMALLEST_MATRIX_TILE, Template
from braze.ir.walk import Rewriter, cost
from braze.sizes import Axis, Leaf, Size

MOST_SUMS = 2  # that a program finds for each of its points
NORMED_ROWS = 4  # of the matrix, that a program multiplies by the norm that it has found
NORMED_PER_WARP = 512  # terms of each of those rows
LONGEST_NORM = 8192  # terms, which stay in registers
NORM_LOADS = 4  # vectors that a norm may read, since every program reads them
NORM_INSTRUCTIONS = 24  # and what it may compute for each term

_UNLIKE = "the products differ in their tiles or in their first factor, or are not aligned"


def in_reader(product: Kernel, reader: Kernel) -> Kernel | str:
    """`reader`, which finds the results of `product` where it loaded them, and none twice.

    It is a product of the same operand, or else pointwise.
    """
    if len(product.stores) > 1 or not product.stores[0].is_dense:
        return "the product stores more than one whole result"
    if reader.template is not None:
        found = _inlined(product, reader) if _are_siblings(product, reader) else None
        return found or _UNLIKE
    is_pointwise = all({*s.axes} == {*reader.rows} and s.combine is None for s in reader.stores)
    if reader.folded or not is_pointwise:
        return "a product's tile does not hold the whole of a reduction"
    shaped = (_over_rows(product, each) for each in _unrolled(reader))
    found = next(filter(None, (each and _inlined(product, each) for each in shaped)), None)
    return found or "some of the product's results would be computed twice, or by another program"


def by_product(products: Sequence[Kernel], reader: Kernel) -> list[Kernel]:
    """A pointwise `reader` in parts, if each store fits just one of `products`. Else it, whole."""
    parts = []
    for product in products:
        out = product.stores[0].out
        own = (s for s in reader.stores if _loads_of(replace(reader, stores=(s,)), out))
        parts.append(replace(reader, stores=tuple(own)))
    stores = [store for part in parts for store in part.stores]
    is_cut = not reader.folded and len(stores) == len({*stores}) == len(reader.stores)
    fit = is_cut and all(isinstance(x, Kernel) for x in map(in_reader, products, parts))
    return parts if fit else [reader]


def with_residual(product: Kernel, norm: Kernel) -> tuple[Kernel, Kernel] | None:
    """What `norm` stores before its first total, as the epilogue of `product`, and the rest."""
    early = (s for s in norm.stores if s.axes == norm.folded and not norm.passes[s.body])
    store = next((s for s in early if s.is_dense), None)
    if store is None or norm.rows or norm.split or norm.scans or len(norm.stores) == 1:
        return None
    element = ex.rounded(store.body, store.out.dtype)
    stored = Rewriter(known={element: ex.load(store.out, store.coords)})
    rest = replace(norm, stores=tuple(s.rewritten(stored) for s in norm.stores if s is not store))
    first = in_reader(product, Kernel(norm.folded, (), (store,)))
    is_done = all(node.value is not product.stores[0].out for node in rest.loads)
    return (first, rest) if isinstance(first, Kernel) and is_done else None


def side_by_side(first: Kernel, second: Kernel) -> Kernel | str:
    """Two products of one operand, laid end to end along N."""
    _, m, n, _ = first.roles
    start, length = sizes.hint(n.extent), sizes.hint(second.roles.n.extent)
    if not _are_siblings(first, second):
        return _UNLIKE
    whole = Axis(n.number, start + length)
    stores = first.rewritten({n: whole}).stores
    stores += second.rewritten({second.roles.n: whole - start}).stores
    later = (range(start + run.start, start + run.stop) for run in _sections(second))
    sections = (*_sections(first), *later)
    joined = replace(first, rows=(m, whole), stores=stores, sections=sections)
    width = fitted(joined).n
    is_even = all(run.start % width == 0 for run in sections)
    return joined if is_even else "a tile would span two of the products"


def with_norm(norm: Kernel, product: Kernel) -> Kernel | str:
    """A vector's `product`, each of whose programs computes the one row that `norm` stores.

    Quantised weights come too fast for that: their product took 1.2 to 1.4 times as long.
    """
    (k,), store, template = product.folded, norm.stores[0], _template(product)
    if norm.rows or norm.split or norm.scans or len(norm.stores) > 1 or len(norm.folded) != 1:
        return "only the norm of a single row is worth computing in every program"
    (j,), vector = norm.folded, Load(store.out, (k,), None)
    wide = [node for node in norm.nodes if j in node.axes]
    if not (
        template.m == product.roles.m.extent == 1
        and store.is_dense
        and store.coords == (j,)
        and j.extent == k.extent
        and sizes.hint(k.extent) <= LONGEST_NORM
        and sum(isinstance(node, Load) for node in wide) <= NORM_LOADS
        and cost(wide) <= NORM_INSTRUCTIONS
        and _loads_of(product, store.out) == [vector]
        and not product.revisits
        and _streams(product)
        and all(x.value.dtype.is_floating_point for x in product.loads if k in x.axes)
    ):
        return "the norm is too costly to compute in every program, or the product is no vector's"
    element = ex.rounded(Rewriter({j: k})(store.body), store.out.dtype)
    rewrite = Rewriter(known={vector: element})
    terms = max(sizes.power_of_two(sizes.hint(k.extent)), SMALLEST_MATRIX_TILE)
    tile = Template(1, NORMED_ROWS, terms, warps=max(terms // NORMED_PER_WARP, 1), stages=1)
    return replace(
        product, stores=tuple(s.rewritten(rewrite) for s in product.stores), template=tile
    )


def fitted(product: Kernel) -> Template:
    """A program with more sums for each point takes fewer points, and so as much of the matrices.
    But for quantised ones, the loads of a vector would then be the limit.

    A vector's tile also shrinks until the sections start at its boundaries.
    """
    template = _template(product)
    are_light = template.is_vector and any(
        x.value.dtype in CODES for x in product.loads if len(x.axes) > 1
    )
    n = max(
        template.n // (1 if are_light else most_sums(product)),
        1 if template.is_vector else SMALLEST_MATRIX_TILE,
    )
    if template.is_vector:
        n = math.gcd(n, *(run.start for run in product.sections))
    return replace(template, n=n)


def most_sums(product: Kernel) -> int:
    n, siblings = product.roles.n, product.siblings.values() or [product]
    counts = (sum(isinstance(x, Reduce) and n in x.axes for x in own.nodes) for own in siblings)
    return max(1, *counts)


def operand(product: Kernel) -> frozenset[Load]:
    """The loads that make up A."""
    _, _, n, k = product.roles
    return frozenset(node for node in product.loads if k in node.axes and n not in node.axes)


def _are_siblings(a: Kernel, b: Kernel) -> bool:
    is_alike = (a.template, a.roles.m, a.folded) == (b.template, b.roles.m, b.folded)
    return (
        is_alike
        and a.ranges == b.ranges
        and operand(a) == operand(b)
        and _streams(a)
        and _streams(b)
    )


def _template(product: Kernel) -> Template:
    assert product.template is not None
    return product.template


def _sections(product: Kernel) -> tuple[range, ...]:
    return product.sections or (range(sizes.hint(product.roles.n.extent)),) * len(product.stores)


def _loads_of(kernel: Kernel, value: Value) -> list[Load]:
    return [node for node in kernel.loads if node.value is value]


def _streams(product: Kernel) -> bool:
    """Whether the matrices come in aligned vectors, which for a vector's must lie along K."""
    _, _, n, k = product.roles
    along = (k,) if _template(product).is_vector else product.axes

    def is_aligned(node: Load) -> bool:
        (at,), group = node.coords, GPU_VECTOR_BYTES // node.value.dtype.itemsize
        if along == (k,) and step_within(at, k, 2) == 0:
            return True  # packed weights, or the scales of their groups
        runs = ((at - axis, axis.extent) for axis in along if step_along(at, axis) == 1)
        return any(math.gcd(*map(sizes.known_factor, run)) % group == 0 for run in runs)

    return all(is_aligned(node) for node in product.loads if node.axes >= {n, k})


def _unrolled(reader: Kernel) -> Iterator[Kernel]:
    """As it is, and with two stores for each: to the halves of its last axis, or to neighbours."""
    yield reader
    if not reader.rows or sizes.known_factor((axis := reader.rows[-1]).extent) % 2:
        return
    half = Axis(axis.number, sizes.floordiv(axis.extent, 2))
    for places in ((half, half + half.extent), (2 * half, 2 * half + 1)):
        one, other = (reader.rewritten({axis: place}) for place in places)
        yield replace(one, stores=one.stores + other.stores)


def _over_rows(product: Kernel, reader: Kernel) -> Kernel | None:
    """A pointwise `reader` as a product with no sums yet: its points are cut into M rows."""
    (_, m, n, _), extents = product.roles, [axis.extent for axis in reader.rows]
    width = sizes.exact_div(sizes.product(extents), m.extent)
    if not isinstance(width, int) or width < 2:
        return None
    n = Axis(n.number, width)
    place = sizes.unflatten(n + m * width * (m.extent != 1), extents)
    rewrite = Rewriter(dict(zip(reader.rows, place, strict=True)))
    stores = tuple(replace(store.rewritten(rewrite), axes=(m, n)) for store in reader.stores)
    return replace(product, rows=(m, n), stores=stores)


def _inlined(product: Kernel, reader: Kernel) -> Kernel | None:
    n, (store,) = product.roles.n, product.stores
    row, loads = store.coords[0] - n, _loads_of(reader, store.out)
    points = len(loads) * sizes.hint(reader.roles.n.extent)
    if n in sizes.leaves(row) or points > sizes.hint(n.extent):
        return None
    results: dict[Expr, Expr] = {}
    for node in loads:
        column: Size = node.coords[0] - row
        is_along_n = sizes.leaves(column) == {reader.roles.n}
        if not is_along_n or not sizes.proves_within(column, n.extent):
            return None
        mapping: dict[Leaf, Size] = {n: column}
        results[node] = ex.rounded(Rewriter(mapping)(store.body), store.out.dtype)
    rewrite = Rewriter(known=results)
    merged = replace(reader, stores=tuple(each.rewritten(rewrite) for each in reader.stores))
    is_able = not merged.revisits and most_sums(merged) <= MOST_SUMS and _streams(merged)
    return merged if is_able else None
