"""Takes the numbers out of nameless kernels, so that one build serves tensors of many sizes."""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Apply, Const, Expr, Lookup, Scalar
from braze.ir.kernel import Kernel, Split
from braze.ir.ops import OPS
from braze.ir.walk import Rewriter
from braze.sizes import Atom, Axis, Leaf, Size, Symbol
from braze.tile.anonymise import Binding

LARGEST_FACTOR = 1 << 12  # of a size, that a tile could make use of


@functools.lru_cache(maxsize=1 << 10)
def outline(kernel: Kernel) -> tuple[Kernel, tuple[Size | Const, ...]] | None:
    """`kernel` with holes for its sizes and float constants, and what was in the holes.

    A quotient or a remainder keeps its numbers. None if one of those is known only at run time.
    """
    atoms = (atom for index in kernel.indices for atom in sizes.atoms_of(index))
    whole = (atom for atom in atoms if atom.varies and not isinstance(atom, Axis | Lookup))
    if any(isinstance(leaf, Symbol) for atom in whole for leaf in sizes.leaves(atom)):
        return None
    numbers: list[Size | Const] = []

    def hole(number: Size | Const) -> Size | Expr:
        numbers.append(number)
        symbol = Symbol(f"hole{len(numbers)}", -math.inf, math.inf, 0)
        return _parameter(symbol, number) if isinstance(number, Const) else symbol

    return _Refiller(kernel, hole).run(), tuple(numbers)


def shared(bindings: Sequence[Binding]) -> list[Binding]:
    """Bindings of equal outlines, bound to one kernel that takes whatever differs among them."""
    columns = zip(*map(_numbers, bindings), strict=True)
    symbols: dict[tuple[Size, ...], Symbol] = {}
    scalars: dict[tuple[Size, ...], Symbol] = {}

    def fill(number: Size | Const) -> Any:
        column = next(columns)
        if len(set(column)) == 1 and not isinstance(column[0], sizes.Poly):
            return column[0]
        if isinstance(number, Const):
            bits = tuple(struct.unpack("q", struct.pack("d", x.number))[0] for x in column)
            name = Symbol(f"c{len(scalars)}", -math.inf, math.inf, 0)
            return _parameter(scalars.setdefault(bits, name), number)
        factor = math.gcd(LARGEST_FACTOR, *map(sizes.known_factor, column))
        values = tuple(sizes.floordiv(size, factor) for size in column)
        lows, highs = zip(*map(sizes.bounds, values), strict=True)
        name = Symbol(f"n{len(symbols)}", min(lows), max(highs), max(map(sizes.hint, values)))
        return symbols.setdefault(values, name) * factor

    kernel = _Refiller(bindings[0].kernel, fill).run()
    return [
        Binding(
            kernel,
            binding.buffers,
            {symbol: values[k] for values, symbol in symbols.items()},
            {**binding.scalars, **{symbol: bits[k] for bits, symbol in scalars.items()}},
            packed=True,
            starts=binding.starts,
        )
        for k, binding in enumerate(bindings)
    ]


def _numbers(binding: Binding) -> list[Size | Const]:
    found = outline(binding.kernel)
    assert found is not None
    mapping: dict[Leaf, Size] = dict(binding.symbols.items())
    return [x if isinstance(x, Const) else sizes.substitute(x, mapping) for x in found[1]]


def _parameter(symbol: Symbol, like: Const) -> Expr:
    return ex.cast(Apply(OPS["bits_f64"], (Scalar(symbol),)), like.type)


class _Refiller(Rewriter):
    """Puts `fill(number)` for each number of a kernel, in an order that only its form decides."""

    def __init__(self, kernel: Kernel, fill: Callable[..., Size | Expr]) -> None:
        self._kernel = kernel
        self._fill: Callable[..., Size] = fill  # type: ignore[assignment]  # a size for a size
        axes = itertools.chain(kernel.axes, [kernel.split.part] if kernel.split else [])
        self._axes: dict[Leaf, Size] = {a: Axis(a.number, self._fill(a.extent)) for a in axes}
        super().__init__(self._axes)

    def run(self) -> Kernel:
        kernel, split = self._kernel, self._kernel.split
        if split is not None:
            axis, part = self.axes([split.axis, split.part])
            split = Split(axis, part, self._fill(split.chunk))
        stores = tuple(store.rewritten(self) for store in kernel.stores)
        rows, folded = self.axes(kernel.rows), self.axes(kernel.folded)
        return replace(kernel, rows=rows, folded=folded, stores=stores, split=split)

    def size(self, size: Size) -> Size:
        factors: dict[tuple[Atom, ...], Size] = defaultdict(int, {(): 0})
        for atoms, factor in sizes.terms(size):
            fixed = sizes.product(atom for atom in atoms if not atom.varies)
            factors[tuple(atom for atom in atoms if atom.varies)] += fixed * factor
        return sizes.dot(
            [Rewriter.size(self, sizes.product(axes)) for axes in factors],
            (1 if axes and x == 1 else self._fill(x) for axes, x in factors.items()),
        )

    def _rebuild(self, node: Expr) -> Expr:
        if isinstance(node, Const) and node.type.is_float:
            return self._fill(node)  # type: ignore[return-value]  # an expression for a constant
        return super()._rebuild(node)
