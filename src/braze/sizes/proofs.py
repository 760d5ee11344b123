"""What is certain about a size (`bounds`, `proves_*`) and what is likely (`hint`).

Proofs decide what is legal and may answer "not proven". Hints decide only what is profitable.
A proof about a position assumes that it exists, that is, that its extent is not zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from braze.sizes.poly import (
    Atom,
    Binary,
    Div,
    Leaf,
    Max,
    Min,
    Mod,
    Position,
    Size,
    Symbol,
    atoms_of,
    coefficient,
    leaves,
    product,
    terms,
    varies,
)

Interval = tuple[float, float]  # exact ints, or infinities

MOST_GOALS = 200  # that one proof may try


def evaluate(size: Size, values: Mapping[Leaf, int]) -> int:
    """The value of `size`. As in the executor, dividing by zero gives zero."""
    return sum(
        factor * math.prod(_evaluate_atom(atom, values) for atom in atoms)
        for atoms, factor in terms(size)
    )


def _evaluate_atom(atom: Atom, values: Mapping[Leaf, int]) -> int:
    if isinstance(atom, Leaf):
        return values[atom]
    assert isinstance(atom, Binary)
    a, b = evaluate(atom.left, values), evaluate(atom.right, values)
    if isinstance(atom, Min | Max):
        return min(a, b) if isinstance(atom, Min) else max(a, b)
    return 0 if b == 0 else a // b if isinstance(atom, Div) else a % b


def hint(size: Size) -> int:
    """The value of `size` on the example inputs, with every position at zero."""
    if isinstance(size, int):
        return size
    return evaluate(size, {x: x.hint if isinstance(x, Symbol) else 0 for x in leaves(size)})


@functools.lru_cache(maxsize=1 << 14)
def bounds(size: Size) -> Interval:
    """Numbers that `size` stays between, both included."""
    low: float = 0
    high: float = 0
    for atoms, factor in terms(size):
        term: Interval = (factor, factor)
        for atom in atoms:
            ends = [a * b if a and b else 0 for a in term for b in _atom_bounds(atom)]
            term = (min(ends), max(ends))
        low, high = low + term[0], high + term[1]
    return low, high


def _atom_bounds(atom: Atom) -> Interval:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    if isinstance(atom, Position):
        return 0, max(bounds(atom.extent)[1] - 1, 0)
    assert isinstance(atom, Binary)
    (a, b), (c, d) = bounds(atom.left), bounds(atom.right)
    if isinstance(atom, Min):
        return min(a, c), min(b, d)
    if isinstance(atom, Max):
        return max(a, c), max(b, d)
    if isinstance(atom, Mod):
        return min(c + 1, 0), max(d - 1, 0)
    if c < 0:
        return -max(-a, b), max(-a, b)
    ends = [_floor_ratio(n, m) for n in (a, b) for m in (max(c, 1), max(d, 1))]
    ends += [0] if c == 0 else []
    return min(ends), max(ends)


def _floor_ratio(n: float, d: float) -> float:
    if math.isinf(n):
        return n
    return -(n < 0) if math.isinf(d) else n // d


def proves_le(a: Size, b: Size) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    return _nonnegative(b - a)


def proves_within(index: Size, extent: Size) -> bool:
    """Whether `0 <= index < extent` always holds."""
    return proves_le(0, index) and proves_le(index + 1, extent)


@functools.lru_cache(maxsize=1 << 14)
def _nonnegative(size: Size) -> bool:
    return _Search().proves(size)


class _Search:
    """For a proof that a size is not negative.

    Its cases can double with each atom, so it gives up after `MOST_GOALS`. It shares no goals with
    other searches, or what it can prove would depend on what was compiled before.
    """

    def __init__(self) -> None:
        self._goals: dict[Size, bool] = {}

    def proves(self, size: Size) -> bool:
        low, high = bounds(size)
        if low >= 0 or high < 0:
            return low >= 0
        if size not in self._goals and len(self._goals) < MOST_GOALS:
            self._goals[size] = False  # it counts while its cases are tried
            self._goals[size] = self._by_cases(size)
        return self._goals.get(size, False)

    def _by_cases(self, size: Size) -> bool:
        atoms = atoms_of(size)
        if not varies(size) and _dominates(size, atoms):
            return True
        for atom in atoms:
            if isinstance(atom, Min | Max):
                cases = (self.proves(_replace(size, atom, x)) for x in (atom.left, atom.right))
                slope = self._slope(size, atom)
                either = slope is not None and (slope < 0) == isinstance(atom, Min)
                return any(cases) if either else all(cases)
        # An atom goes before those that its bounds may mention: what varies first, compounds first.
        for atom in sorted(atoms, key=lambda atom: (not atom.varies, isinstance(atom, Leaf))):
            if not isinstance(atom, Symbol) and (slope := self._slope(size, atom)) is not None:
                return self._at_end(size, atom, top=slope < 0)
        return False

    def _at_end(self, size: Size, atom: Atom, top: bool) -> bool:
        """Try the proof with `atom` at the end of its range that makes `size` least."""
        if isinstance(atom, Position):
            return self.proves(_replace(size, atom, atom.extent - 1 if top else 0))
        assert isinstance(atom, Div | Mod)
        n, d = atom.left, atom.right
        if bounds(d)[0] < (0 if atom.varies else 1):
            return False
        if isinstance(atom, Mod):
            return self.proves(_replace(size, atom, d - 1 if top else 0))
        end = _atom_bounds(atom)[top]
        if not math.isinf(end) and self.proves(_replace(size, atom, int(end))):
            return True
        # n - d < d * (n // d) <= n, and an integer above -1 is not negative.
        slope = coefficient(size, atom)
        scaled = (size - slope * atom) * d + slope * (n if top else n - d + 1)
        return bounds(d)[0] >= 1 and self.proves(scaled + d - 1)

    def _slope(self, size: Size, atom: Atom) -> int | None:
        """1 if `size` never falls as `atom` grows, -1 if it never rises, else None."""
        if any(atoms.count(atom) > 1 for atoms, _ in terms(size)):
            return None
        slope = coefficient(size, atom)
        return 1 if self.proves(slope) else -1 if self.proves(-slope) else None


def _dominates(size: Size, atoms: list[Atom]) -> bool:
    """Whether no coefficient is negative once each atom counts from its lower bound."""
    for atom in atoms:
        low = _atom_bounds(atom)[0]
        if math.isinf(low):
            return False
        size = _replace(size, atom, atom + int(low))
    return all(factor >= 0 for _, factor in terms(size))


def _replace(size: Size, atom: Atom, by: Size) -> Size:
    total: Size = 0
    for atoms, factor in terms(size):
        total += product(by if other is atom else other for other in atoms) * factor
    return total
