"""Walking and rewriting expressions. Nothing here recurses, because graphs are deep."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import (
    Apply,
    Check,
    Dot,
    Expr,
    Fold,
    Index,
    Load,
    Ragged,
    Reduce,
    Scan,
    Scores,
    Test,
    Unpacked,
)
from braze.ir.ops import CHEAP, DOUBLE_SLOWDOWN
from braze.ir.types import F64, LOADABLE
from braze.sizes import Axis, Leaf, Size


def walk(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """Each node once, operands first, leaving out the `known` nodes and what only they read."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return order


def sizes_in(node: Expr) -> tuple[Size, ...]:
    """The polynomials that `node` itself evaluates."""
    if isinstance(node, Load):
        return node.coords
    return (node.size,) if isinstance(node, Index | Test) else ()


def cost(nodes: Iterable[Expr]) -> int:
    """Roughly, the instructions that computing `nodes` takes per element."""
    return sum(map(_cost, nodes))


def _cost(node: Expr) -> int:
    if not isinstance(node, Apply):
        return CHEAP * isinstance(node, Index | Test | Check)
    return node.op.cost * (DOUBLE_SLOWDOWN if node.type is F64 and node.op.cost > CHEAP else 1)


class Rewriter:
    """Rebuilds expressions with the leaves in `mapping` replaced and `visit` applied.

    `visit` sees each node after its operands have been rebuilt, and is not applied to what it
    returns. Results are remembered, so many roots cost no more than the DAG that they share.
    """

    def __init__(
        self,
        mapping: Mapping[Leaf, Size] = {},
        visit: Callable[[Expr], Expr] | None = None,
        known: Mapping[Expr, Expr] = {},
    ) -> None:
        """The `known` nodes become what they map to, unvisited."""
        self._mapping = dict(mapping)
        self._visit = visit
        self._done = dict(known)

    def __call__(self, root: Expr) -> Expr:
        for node in walk([root], self._done):
            rebuilt = self._rebuild(node)
            self._done[node] = self._visit(rebuilt) if self._visit else rebuilt
        return self._done[root]

    def optional(self, root: Expr | None) -> Expr | None:
        return None if root is None else self(root)

    def size(self, size: Size) -> Size:
        for leaf in ex.lookups_in(size):
            if leaf not in self._mapping:
                self._mapping[leaf] = ex.lookup(self(leaf.value), self.size(leaf.extent))
        return sizes.substitute(size, self._mapping)

    def axes(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        """The axes that `axes` become. One that is split gives its parts, outermost first."""
        found: dict[Axis, None] = {}
        for axis in axes:
            found.update(dict.fromkeys(_parts(self._mapping.get(axis, axis))))
        return tuple(found)

    def _rebuild(self, node: Expr) -> Expr:
        done = self._done
        if isinstance(node, Apply):
            args = tuple(done[arg] for arg in node.args)
            return node if args == node.args else _reapply(node, args)
        if isinstance(node, Load):
            mask = None if node.mask is None else done[node.mask]
            return ex.load(node.value, tuple(map(self.size, node.coords)), mask)
        if isinstance(node, Index):
            size = self.size(node.size)
            return node if size is node.size else ex.index(size, node.type)
        if isinstance(node, Test):
            return (ex.same if node.exact else ex.at_least)(self.size(node.size), 0)
        if isinstance(node, Check):
            return ex.check(done[node.arg], done[node.bad], node.fault)
        if isinstance(node, Unpacked):
            return Unpacked(node.axis, node.word, tuple(done[part] for part in node.parts))
        if isinstance(node, Dot):
            left, right = (done[factor] for factor in node.factors)
            if isinstance(node, Scores):
                over, plane = self.axes(node.over), self.axes(node.plane)
                return Scores(over, left, right, node.dtype, node.is_fast, plane)
            return Dot(self.axes(node.over), left, right, node.dtype, node.is_fast)
        if isinstance(node, Ragged) and len(over := self.axes(node.over)) == 1:
            return Ragged(node.monoid, over, done[node.arg], done[node.count])
        if isinstance(node, Fold):
            kind = Reduce if isinstance(node, Reduce) else Scan
            return kind(node.monoid, self.axes(node.over), done[node.arg])
        return node


@functools.lru_cache(maxsize=1 << 12)
def _parts(image: Size) -> list[Axis]:
    parts = [leaf for leaf in sizes.leaves(image) if isinstance(leaf, Axis)]
    return sorted(parts, key=lambda part: _magnitude(sizes.coefficient(image, part)), reverse=True)


def _magnitude(stride: Size) -> tuple[int, int]:
    """Grows whenever `stride` is multiplied by an extent, be that a constant or a symbol."""
    atoms, factor = sizes.terms(stride)[0] if stride != 0 else ((), 0)
    return len(atoms), factor


def _reapply(node: Apply, args: tuple[Expr, ...]) -> Expr:
    name = node.op.name
    if name.startswith("to_"):
        return ex.cast(args[0], node.type)
    if name.startswith("round_"):
        return ex.rounded(args[0], _NARROW_DTYPES[name])
    return ex.apply(name, *args)


_NARROW_DTYPES = {f"round_{form.name}": dtype for dtype, form in LOADABLE.items()}


def masked(root: Expr, mask: Expr) -> Expr:
    """`root`, made to read nothing out of range and raise nothing where `mask` is false."""

    def guard(node: Expr) -> Expr:
        if isinstance(node, Check):
            return ex.check(node.arg, node.bad & mask, node.fault)
        if isinstance(node, Load) and not all(
            map(sizes.proves_within, node.coords, node.value.shape)
        ):
            return ex.load(node.value, node.coords, mask if node.mask is None else node.mask & mask)
        return node

    return root if mask is ex.TRUE else Rewriter(visit=guard)(root)


def guarded(root: Expr, mask: Expr) -> Expr:
    """An addressed `root`, made to read nothing at all where `mask` is false."""

    def guard(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        return ex.load(node.value, node.coords, mask if node.mask is None else node.mask & mask)

    return root if mask is ex.TRUE else Rewriter(visit=guard)(root)


def still_checked(element: Expr, coords: Sequence[Size]) -> Expr:
    """`element`, read at `coords`, with their checks even if it does not depend on them."""
    looked_up = (leaf.value for coord in coords for leaf in ex.lookups_in(coord))
    if checks := [node for node in looked_up if isinstance(node, Check)]:
        kept = set(walk([element]))
        for lost in (node for node in checks if node not in kept):
            element = ex.check(element, lost.bad, lost.fault)
    return element
