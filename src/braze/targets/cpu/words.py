"""The instructions that a product adds its terms with. Some take several terms in each lane."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from braze import sizes
from braze.hardware import AMX, BF16, VNNI, Cpu
from braze.ir.expr import Dot, Load, axes_of
from braze.ir.kernel import step_along
from braze.sizes import Axis, Div, Mod, Size


@dataclass(frozen=True)
class Words:
    """A word is the 32 bits of one lane, and holds that many neighbouring `terms` of a factor.

    `name` is its spelling in `prelude/words.h`. The compiler calls its instruction set `feature`.
    If it `has_tiles`, AMX multiplies squares of such words.
    """

    name: str
    terms: int
    feature: str | None = None
    has_tiles: bool = False


FLOATS = Words("floats", 1)
HALVES = Words("halves", 2, BF16)  # bfloat16
PAIRS = Words("pairs", 2)  # bytes, each widened to 16 bits
QUADS = Words("quads", 4, VNNI)  # bytes, of which those of A are unsigned
TILE_SIDE = 16  # the rows of a tile, and the words in each


def words_for(dot: Dot, cpu: Cpu) -> Words:
    """Of a product in panels."""
    words = vector_words(dot, cpu)
    has_tiles = AMX in cpu.features and words in (HALVES, QUADS)
    return replace(words, has_tiles=True) if has_tiles else words


def vector_words(dot: Dot, cpu: Cpu) -> Words:
    if not dot.dtype.is_floating_point:
        return QUADS if VNNI in cpu.features else PAIRS
    return HALVES if dot.dtype is torch.bfloat16 and BF16 in cpu.features else FLOATS


def is_offset(words: Words, left: Load) -> bool:
    """Whether 128 is added to A to make it unsigned. The sums then have 128 times B's too much."""
    return words is QUADS and left.value.dtype is torch.int8


def run_along(offset: Size, k: Axis) -> Size | None:
    """How many terms at a time are contiguous: all, or some as in a convolution's patch."""
    if (step := step_along(offset, k)) is not None or not isinstance(k.extent, int):
        return k.extent if step == 1 else None

    def jumps(term: int) -> bool:
        return sizes.substitute(offset, {k: term}) - sizes.substitute(offset, {k: term - 1}) != 1

    unit = math.gcd(k.extent, *_divisors(offset, k))
    if jumps(1):
        return None
    return math.gcd(k.extent, *filter(jumps, range(unit, k.extent, unit)))


def _divisors(size: Size, k: Axis) -> Iterator[int]:
    """`size` is linear in `k` between the multiples of their greatest common one."""
    for atom in sizes.atoms_of(size):
        if isinstance(atom, Div | Mod) and atom.left is k and isinstance(atom.right, int):
            yield atom.right
        elif isinstance(atom, Div | Mod) and isinstance(atom.left, Div | Mod):
            yield from _divisors(atom.left, k)
        elif atom is not k and k in axes_of(atom):
            yield 1


def lies_as_words(words: Words, left: Load, k: Axis) -> bool:
    """Whether A can be read where it is. The runs of a patch lie whole words apart."""
    if words is not QUADS or is_offset(words, left):
        return False
    run = run_along(left.coords[0], k)
    units = () if run is None else (sizes.known_factor(run), *_divisors(left.coords[0], k))
    return run is not None and math.gcd(*units) % words.terms == 0
