"""Takes the offsets out of kernels, so that the steps of an unrolled loop share one.

First each pointer is advanced to where the kernel starts in that buffer, which leaves the kernel as
static as it was. Offsets that still differ among several kernels then become parameters.

Both steps keep an offset's remainder by the `alignment`, in bytes, that the compiler may assume of
a pointer. So what was known to be aligned, or known to be off by some elements, still is.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import INT32_LIMIT, Const, Expr, Index, Load, Scalar, Test, Value
from braze.ir.kernel import Kernel, step_along
from braze.ir.store import Store
from braze.ir.types import I64
from braze.ir.walk import Rewriter, sizes_in
from braze.sizes import Size, Symbol
from braze.tile.anonymise import Binding, anonymise

FEWEST_SHARING = 3  # kernels; fewer are built apart, and keep their offsets as constants

Site: TypeAlias = Expr | int
"""A node that holds an offset, or the position of a store among its kernel's."""


def rebased(kernel: Kernel, home: Callable[[Value], Value], alignment: int) -> Binding:
    """The nameless kernel whose buffers start at the lowest aligned element that it may touch."""
    offsets: dict[Value, list[Size]] = defaultdict(list)
    for value, offset in kernel.accesses:
        offsets[home(value)].append(offset)
    starts = {buffer: _start(own, _elements(alignment, buffer)) for buffer, own in offsets.items()}
    if starts := {buffer: start for buffer, start in starts.items() if start != 0}:
        moves = {site: -starts.get(home(value), 0) for site, value in _buffers(kernel).items()}
        kernel = _moved(kernel, moves, {})
    return replace(anonymise(kernel, home), starts=starts)


def _start(offsets: Sequence[Size], unit: int) -> Size:
    lows = []
    for offset in offsets:
        fixed = sizes.fixed_part(offset)
        if fixed == 0 or math.isinf(below := sizes.bounds(offset - fixed)[0]):
            return 0
        lows.append(fixed + int(below))
    start = _rounded_down(min(lows, key=sizes.hint), unit)
    is_lowest = all(sizes.proves_le(start, low) for low in lows)
    return start if is_lowest and sizes.proves_le(0, start) else 0


def generalised(
    bindings: Iterable[Binding], alignment: Callable[[Kernel], int]
) -> dict[Kernel, Binding]:
    """For each kernel that differs from several others only in offsets: the one kernel that serves
    them all, bound to just its further parameters. Linear in the kernels' nodes."""
    distinct = {binding.kernel: binding for binding in bindings}
    likenesses = {
        kernel: (len(kernel.nodes), kernel.axes, *binding.symbols, binding.packed)
        for kernel, binding in distinct.items()
    }
    counts = Counter(likenesses.values())
    groups: dict[Hashable, list[Kernel]] = defaultdict(list)
    for kernel, likeness in likenesses.items():
        if counts[likeness] >= FEWEST_SHARING:
            groups[likeness, _form(kernel, alignment(kernel))].append(kernel)
    large = (group for group in groups.values() if len(group) >= FEWEST_SHARING)
    return {k: b for group in large for k, b in zip(group, _shared(group), strict=True)}


def _form(kernel: Kernel, alignment: int) -> Kernel:
    """`kernel` with a hole for each offset, beside the remainder that vectors depend on.

    Symbolic terms leave no remainder, since a variant decides at run time if they are aligned.
    """
    runs = {a for a in kernel.axes if any(step_along(at, a) == 1 for _, at in kernel.accesses)}
    buffers, moves = _buffers(kernel), dict[Site, Size]()
    longest = max(_elements(alignment, buffer) for buffer in buffers.values())
    for site, index in _indices(kernel).items():
        unit = 1
        if any(step_along(index, axis) in (1, -1) for axis in runs):
            is_bound = isinstance(site, Test) and not site.exact  # of a mask, which vectors share
            unit = _elements(alignment, buffers[site]) if site in buffers else longest**is_bound
        fixed = sizes.fixed_part(index)
        remainder = dict(sizes.terms(fixed)).get((), 0) % unit
        moves[site] = _unbounded(f"hole{len(moves)}") - fixed + remainder
    keys = {key: Scalar(_unbounded(f"key{k}")) for k, key in enumerate(_keys(kernel))}
    return _moved(kernel, moves, keys)


def _shared(kernels: Sequence[Kernel]) -> list[Binding]:
    """Offsets that move in step share a parameter, so those that were equal still are."""
    symbols: dict[tuple[int, ...], Symbol] = {}

    def change(column: Sequence[int]) -> Size:
        """What to add to the first of `column`, to get that of the kernel that is launched."""
        least = min(column)
        if (step := math.gcd(*(n - least for n in column))) == 0:
            return 0
        counts = tuple((n - least) // step for n in column)
        odd = max(count for count in counts if count % 2)  # so that no variant expects a multiple
        symbol = symbols.setdefault(counts, Symbol(f"offset{len(symbols)}", 0, max(counts), odd))
        return symbol * step + least - column[0]

    tables = [_indices(kernel) for kernel in kernels]
    moves: dict[Site, Size] = {}
    for site, *indices in zip(tables[0], *(table.values() for table in tables), strict=True):
        terms = [dict(sizes.terms(sizes.fixed_part(index))) for index in indices]
        monomials = dict.fromkeys(atoms for own in terms for atoms in own)
        changes = [change([own.get(atoms, 0) for own in terms]) for atoms in monomials]
        moves[site] = sizes.dot(map(sizes.product, monomials), changes)
    columns = (keys for keys in zip(*map(_keys, kernels), strict=True) if len(set(keys)) > 1)
    scalars = {keys: _unbounded(f"key{k}") for k, keys in enumerate(columns)}
    kernel = _moved(kernels[0], moves, {keys[0]: Scalar(name) for keys, name in scalars.items()})
    return [
        Binding(
            kernel,
            {},
            {symbol: counts[k] for counts, symbol in symbols.items()},
            {name: int(keys[k].number) for keys, name in scalars.items()},
        )
        for k in range(len(kernels))
    ]


def _indices(kernel: Kernel) -> dict[Site, Size]:
    """In an order that only the kernel's form decides."""
    found: dict[Site, Size] = {node: size for node in kernel.nodes for size in sizes_in(node)}
    return found | {k: store.coords[0] for k, store in enumerate(kernel.stores)}


def _buffers(kernel: Kernel) -> dict[Site, Value]:
    found: dict[Site, Value] = {node: node.value for node in kernel.loads}
    return found | {k: store.out for k, store in enumerate(kernel.stores)}


def _keys(kernel: Kernel) -> list[Const]:
    """The large integers, which as a rule are each random op's offset from the graph's seed."""
    constants = (node for node in kernel.nodes if isinstance(node, Const) and node.type is I64)
    return [node for node in constants if abs(node.number) > INT32_LIMIT]


def _elements(alignment: int, buffer: Value) -> int:
    return max(alignment // buffer.dtype.itemsize, 1)


def _rounded_down(size: Size, unit: int) -> Size:
    """With each coefficient rounded down to a multiple of `unit`."""
    terms = sizes.terms(size)
    return sizes.dot((sizes.product(atoms) for atoms, _ in terms), (n - n % unit for _, n in terms))


def _unbounded(name: str) -> Symbol:
    return Symbol(name, -math.inf, math.inf, 0)


def _moved(kernel: Kernel, moves: Mapping[Site, Size], keys: Mapping[Const, Expr]) -> Kernel:
    """With `moves` added to the indices at their sites, and `keys` replaced."""
    rewrite = _Mover(moves, keys)

    def moved(position: int, store: Store) -> Store:
        store = store.rewritten(rewrite)
        return replace(store, coords=(store.coords[0] + moves.get(position, 0),))

    stores = tuple(moved(k, store) for k, store in enumerate(kernel.stores))
    return replace(kernel.with_bounds(rewrite), stores=stores)


class _Mover(Rewriter):
    def __init__(self, moves: Mapping[Site, Size], keys: Mapping[Const, Expr]) -> None:
        super().__init__(known=dict(keys.items()))
        self._moves = moves

    def _rebuild(self, node: Expr) -> Expr:
        if (move := self._moves.get(node, 0)) == 0:
            return super()._rebuild(node)
        if isinstance(node, Load):
            return ex.load(
                node.value, (self.size(node.coords[0]) + move,), self.optional(node.mask)
            )
        if isinstance(node, Index):
            return ex.index(self.size(node.size) + move, node.type)
        assert isinstance(node, Test)
        return Test(self.size(node.size) + move, node.exact)
