"""The instructions that a product adds its terms with. Some take several terms in each lane."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from braze.hardware import BF16, VNNI, Cpu
from braze.ir.expr import Dot, Load


@dataclass(frozen=True)
class Words:
    """A word is the 32 bits of one lane, and holds that many neighbouring `terms` of a factor.

    `name` is its spelling in `prelude/words.h`. The compiler calls its instruction set `feature`.
    """

    name: str
    terms: int
    feature: str | None = None


FLOATS = Words("floats", 1)
HALVES = Words("halves", 2, BF16)  # bfloat16
PAIRS = Words("pairs", 2)  # bytes, each widened to 16 bits
QUADS = Words("quads", 4, VNNI)  # bytes, of which those of A are unsigned


def words_for(dot: Dot, cpu: Cpu) -> Words:
    if not dot.dtype.is_floating_point:
        return QUADS if VNNI in cpu.features else PAIRS
    return HALVES if dot.dtype is torch.bfloat16 and BF16 in cpu.features else FLOATS


def is_offset(words: Words, left: Load) -> bool:
    """Whether 128 is added to A to make it unsigned. The sums then have 128 times B's too much."""
    return words is QUADS and left.value.dtype is torch.int8
