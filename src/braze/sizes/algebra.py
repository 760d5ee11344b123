"""Division, extrema and substitution, each simplified as far as the proofs allow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from braze.sizes.poly import (
    Atom,
    Binary,
    Div,
    Leaf,
    Max,
    Min,
    Mod,
    Monomial,
    Poly,
    Size,
    atoms_of,
    coefficient,
    collect,
    dot,
    leaves,
    product,
    terms,
    varies,
)
from braze.sizes.proofs import proves_le, proves_within


def floordiv(n: Size, d: Size) -> Size:
    return _divide(n, d)[0]


def mod(n: Size, d: Size) -> Size:
    return _divide(n, d)[1]


def ceildiv(n: Size, d: Size) -> Size:
    """For a positive `d`."""
    return floordiv(n + d - 1, d)


def power_of_two(n: int) -> int:
    """The least one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def exact_div(n: Size, d: Size) -> Size | None:
    """`n / d` if that is a polynomial."""
    if d == 0:
        return None
    quotient, rest = _long_division(n, d)
    return quotient if rest == 0 else None


def minimum(a: Size, b: Size) -> Size:
    return a if proves_le(a, b) else b if proves_le(b, a) else Min(*sorted((a, b), key=repr))


def maximum(a: Size, b: Size) -> Size:
    return b if proves_le(a, b) else a if proves_le(b, a) else Max(*sorted((a, b), key=repr))


def is_less(a: Size, b: Size) -> Size:
    """1 or 0."""
    return minimum(maximum(b - a, 0), 1)


@functools.lru_cache(maxsize=1 << 14)
def _divide(n: Size, d: Size) -> tuple[Size, Size]:
    """Quotient and remainder. Where `d` is zero at run time, they mean nothing."""
    if d == 0:
        return 0, 0
    if isinstance(n, int) and isinstance(d, int):
        return divmod(n, d)
    if not proves_le(0, d):
        return Div(n, d), Mod(n, d)
    whole, rest = _long_division(n, d)
    if proves_within(rest, d):
        return whole, rest
    if proves_within(rest + d, d):
        return whole - 1, rest + d
    for unit in _common_factors(rest, d):
        units, small = _long_division(rest, unit)
        if proves_within(small, unit) and (count := exact_div(d, unit)) is not None:
            quotient, remainder = _divide(units, count)
            return whole + quotient, remainder * unit + small
    if isinstance(rest, Div) and proves_le(0, rest.right):
        return whole + floordiv(rest.left, rest.right * d), Mod(rest, d)
    if isinstance(rest, Mod) and (count := exact_div(rest.right, d)) is not None:
        return whole + mod(floordiv(rest.left, d), count), mod(rest.left, d)
    return whole + Div(rest, d), Mod(rest, d)


def _long_division(n: Size, d: Size) -> tuple[Size, Size]:
    """Some `q` and `r` with `n == q * d + r`, taking all that `d`'s leading term divides."""
    if isinstance(n, int) and isinstance(d, int):
        return divmod(n, d)
    lead, lead_factor = terms(d)[0]
    quotient: Size = 0
    kept: list[tuple[Monomial, int]] = []
    while n != 0:
        atoms, factor = terms(n)[0]
        others = _without(atoms, lead)
        times = factor // lead_factor
        if atoms and times < 0:  # round towards zero, so that the factor shrinks
            times = -(-factor // lead_factor)
        if others is None or times == 0:
            kept.append((atoms, factor))
            n = collect(terms(n)[1:])
        else:
            step = collect([(others, times)])
            quotient, n = quotient + step, n - step * d
    return quotient, collect(kept)


def _without(atoms: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(atoms)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _common_factors(n: Size, d: Size) -> list[Size]:
    """Candidates, other than 1 and `d`, for a factor of `d` that most of `n` shares."""
    content = math.gcd(*(factor for _, factor in terms(d)))
    found = [coefficient(n, atom) for atom in atoms_of(n) if atom.varies]
    found += sorted({math.gcd(content, factor) for _, factor in terms(n)}, reverse=True)
    return [f for f in found if f not in (0, 1, d) and not varies(f) and proves_le(0, f)]


_BUILD: Mapping[type, Callable[[Size, Size], Size]] = {
    Div: floordiv,
    Mod: mod,
    Min: minimum,
    Max: maximum,
}


def substitute(size: Size, mapping: Mapping[Leaf, Size]) -> Size:
    """Replace all the leaves in `mapping` at once."""
    if isinstance(size, int):
        return size
    if isinstance(size, Leaf):
        return mapping.get(size, size)
    pairs = tuple((leaf, mapping[leaf]) for leaf in size.leaves if leaf in mapping)
    return _substitute(size, pairs) if pairs else size


@functools.lru_cache(maxsize=1 << 15)
def _substitute(size: Poly, pairs: tuple[tuple[Leaf, Size], ...]) -> Size:
    mapping = dict(pairs)
    if isinstance(size, Binary):
        return _BUILD[type(size)](substitute(size.left, mapping), substitute(size.right, mapping))
    products = (product(substitute(atom, mapping) for atom in atoms) for atoms, _ in size.terms)
    return recombine(dot(products, (factor for _, factor in size.terms)))


@functools.lru_cache(maxsize=1 << 14)
def recombine(size: Size) -> Size:
    """Turn `x // d * d + x % d` back into `x`, wherever it occurs."""
    for atom in atoms_of(size):
        if isinstance(atom, Mod):
            spelled_out = atom.left - atom.right * floordiv(atom.left, atom.right)
            simpler = size + coefficient(size, atom) * (spelled_out - atom)
            if _divisions(simpler) < _divisions(size):
                return recombine(simpler)
    return size


def _divisions(size: Size) -> int:
    return sum(1 + _divisions(atom.left) for atom in atoms_of(size) if isinstance(atom, Div | Mod))


def span(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """How many elements a non-empty strided tensor reaches over."""
    return 0 if 0 in shape else 1 + dot([n - 1 for n in shape], strides)


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """The strides that pack `shape` with its dimensions in `order`, outermost first."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= shape[dim] if shape[dim] != 0 else 1
    return tuple(strides)


def flatten(coords: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of `coords`."""
    return recombine(dot(coords, dense_strides(shape)))


def unflatten(position: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
    """The coordinates of a row-major position that lies within `shape`."""
    coords: list[Size] = [0] * len(shape)
    dims = [dim for dim, extent in enumerate(shape) if extent != 1]
    for dim in reversed(dims[1:]):
        position, coords[dim] = _divide(position, shape[dim])
    if dims:
        coords[dims[0]] = position
    return tuple(coords)


@functools.lru_cache(maxsize=1 << 15)
def stride_along(size: Size, atom: Atom) -> Size | None:
    """How much `size` grows with each step of `atom`, if that is the same everywhere."""
    step = coefficient(size, atom)
    return None if varies(step) or atom in leaves(size - step * atom) else step
