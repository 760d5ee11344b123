"""The run-time checks that pick a kernel's variant. braze adds no guards to Dynamo's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from braze import sizes
from braze.ir.expr import INT32_LIMIT
from braze.ir.program import ALIGNMENT, Step
from braze.ir.tile import Schedule, TileCode, likely_factor
from braze.runtime.emitter import Emitter
from braze.sizes import Atom, Binary, Div, Leaf, Mod, Position, Size, Symbol
from braze.targets.protocol import INDIVISIBLE, LONG, MISALIGNED, VARIANTS, WIDE


@dataclass(frozen=True)
class Conditions:
    """What decides the variant of one kernel, in terms of its own symbols."""

    always_wide: bool
    magnitudes: tuple[Size, ...]  # narrow if each is below 2**31
    multiples: tuple[Symbol, ...]
    excess: Size | None  # short unless this is positive

    @property
    def likely(self) -> int:
        too_large = any(sizes.hint(size) >= INT32_LIMIT for size in self.magnitudes)
        return WIDE * (self.always_wide or too_large)

    @property
    def possible(self) -> list[int]:
        free = MISALIGNED | WIDE * bool(self.magnitudes) | INDIVISIBLE * bool(self.multiples)
        free |= LONG * (self.excess is not None)
        return [n | WIDE * self.always_wide for n in range(VARIANTS) if n & free == n]

    def select(
        self, out: Emitter, mappings: Sequence[dict[Leaf, Size]], pointers: Sequence[int]
    ) -> int:
        """A register with the number of the variant that suits all `mappings` of the symbols.

        `pointers` are those of unknown alignment.
        """

        def values(of: Sequence[Size]) -> list[int]:
            return [out.size(sizes.substitute(size, each)) for size in of for each in mappings]

        def bit(weight: int, failed: int) -> int:
            return out.combine(Step.MUL, [failed, out.size(weight)])

        def any_remainder(registers: Sequence[int]) -> int:
            rest = out.combine(Step.MOD, [out.combine(Step.OR, registers), out.size(ALIGNMENT)])
            return out.combine(Step.LESS, [out.size(0), rest])

        bits = [out.size(WIDE)] * self.always_wide
        if pointers:
            bits.append(any_remainder(pointers))
        if self.magnitudes:
            largest = out.combine(Step.MAX, values(self.magnitudes))
            bits.append(bit(WIDE, out.combine(Step.LESS, [out.size(INT32_LIMIT - 1), largest])))
        if self.multiples:
            scaled = [symbol * (ALIGNMENT // likely_factor(symbol)) for symbol in self.multiples]
            bits.append(bit(INDIVISIBLE, any_remainder(values(scaled))))
        if self.excess is not None:
            largest = out.combine(Step.MAX, values([self.excess]))
            bits.append(bit(LONG, out.combine(Step.LESS, [out.size(0), largest])))
        return out.combine(Step.OR, bits or [out.size(0)])


def conditions(code: TileCode[Schedule]) -> Conditions:
    schedule = code.schedule
    indices = [*schedule.indices, *code.symbols, schedule.programs]
    magnitudes = dict.fromkeys(size for index in indices for size in _magnitudes(index))
    always = any(sizes.bounds(size)[0] >= INT32_LIMIT for size in magnitudes)
    unsure = [size for size in magnitudes if sizes.bounds(size)[1] >= INT32_LIMIT]
    return Conditions(always, () if always else tuple(unsure), schedule.multiples, schedule.excess)


def _magnitudes(index: Size) -> Iterator[Size]:
    """Bounds on all that computing `index` passes through."""
    yield magnitude(index)
    for atom in sizes.atoms_of(index):
        if isinstance(atom, Binary):
            yield from _magnitudes(atom.left)
            yield from _magnitudes(atom.right * 2)  # flooring adds the divisor to a remainder


def magnitude(size: Size) -> Size:
    """A bound on the absolute value of `size`, over all positions."""
    terms = sizes.terms(size)
    products = (sizes.product(map(_atom_magnitude, atoms)) for atoms, _ in terms)
    return sizes.dot(products, (abs(factor) for _, factor in terms))


def _atom_magnitude(atom: Atom) -> Size:
    if isinstance(atom, Position):
        return atom.extent
    if not atom.varies:
        return sizes.maximum(atom, -atom)
    assert isinstance(atom, Binary)
    left, right = magnitude(atom.left), magnitude(atom.right)
    if isinstance(atom, Div):
        return left if sizes.varies(atom.right) else sizes.floordiv(left, right) + 1
    return right if isinstance(atom, Mod) else sizes.maximum(left, right)
