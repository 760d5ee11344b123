"""A CPU's grouped product: a batch, in which each group covers only its own rows or terms."""

from __future__ import annotations

from dataclasses import replace

from braze.ir import expr as ex
from braze.ir.expr import Dot, Expr
from braze.ir.kernel import Kernel, Launch, Ranges
from braze.ir.ops import Fault
from braze.ir.store import Store
from braze.ir.types import I64
from braze.lower.builder import Builder, Coords, Formula, Unsupported, View, lazy
from braze.lower.products import in_rows
from braze.sizes import Axis, Size

BAD_OFFSETS = Fault(RuntimeError, "the offsets of a grouped product must not fall, nor be negative")


def by_rows(b: Builder, x: View, w: View, ends: View) -> Formula:
    """A row of no group is zeros."""
    found = _in_ranges(b, x, w, ends, of_rows=True)
    end = b.once(_starts, ends, x.shape[0]).at(ends.shape)
    return lambda i: ex.where(ex.index(i[0]) < end, found.at(i), 0)


def by_terms(b: Builder, x: View, y: View, ends: View) -> Formula:
    return _in_ranges(b, x, y, ends, of_rows=False).at


def _in_ranges(b: Builder, x: View, y: View, ends: View, *, of_rows: bool) -> View:
    if (template := b.target.blocked_chain(x.dtype, b.options)) is None:
        raise Unsupported("braze's products would not be faster")
    if b.options.batch_invariant:
        raise Unsupported("fewer rows would be added up in another order")
    x, y = in_rows(b, x), in_rows(b, y)
    starts = b.once(_starts, ends, x.shape[0 if of_rows else 1])
    extents = (*ends.shape, x.shape[0], y.shape[-1], x.shape[1])
    group, m, n, k = (Axis(*each) for each in enumerate(extents))
    total = Dot((k,), x.at((m, k)), y.at((group, k, n)[-y.ndim :]), x.dtype, False)
    place = (m, n) if of_rows else (group, m, n)
    store = Store(b.value([axis.extent for axis in place], x.dtype), (group, m, n), place, total)
    ranges = Ranges(m if of_rows else k, group, starts.at([group]), starts.at([group + 1]))
    kernel = Kernel(store.axes, (k,), (store,), template=template, ranges=ranges)
    b.steps.append(Launch((kernel,), (b.origin,)))
    return View.of(store.out)


def _starts(b: Builder, ends: View, length: Size) -> View:
    """Of each group, and then the end of the last. None lies beyond `length`."""

    def start(group: Size) -> Expr:
        exists = ex.at_least(group, 1)
        return ex.cast(ex.where(exists, ends.at((group - 1,), exists), 0), I64)

    def checked(i: Coords) -> Expr:
        falls = start(i[0]) < start(i[0] - 1)
        return ex.check(ex.apply("min", start(i[0]), ex.index(length)), falls, BAD_OFFSETS)

    return b.laid_out(lazy([ends.shape[0] + 1], checked), (0,))


def transposed(x: View) -> View:
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
    return replace(lazy(shape, lambda i: x.at((*i[:-2], i[-1], i[-2]))), dtype=x.dtype)
