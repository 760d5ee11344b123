"""What the pipeline needs from a code generator."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from braze.hardware import Target
from braze.ir.program import Request
from braze.ir.tile import Schedule, TileCode
from braze.tile.anonymise import Binding

MISALIGNED, WIDE, INDIVISIBLE = 1, 2, 4  # bits of a variant's number
VARIANTS = 8


@dataclass(frozen=True)
class Variant:
    """What one build of a kernel assumes. The program checks it on every call."""

    aligned: bool = True  # every pointer is a multiple of ALIGNMENT
    narrow: bool = True  # every index fits 32 bits
    divisible: bool = True  # the schedule's `multiples` are multiples of ALIGNMENT

    @staticmethod
    def numbered(failures: int) -> Variant:
        return Variant(*(not failures & bit for bit in (MISALIGNED, WIDE, INDIVISIBLE)))


class Toolchain(Protocol):
    @property
    def target(self) -> Target: ...

    @property
    def specialises(self) -> bool:
        """Whether variants differ. If not, only the default one is asked for."""

    def schedules(self, binding: Binding) -> Iterator[Schedule]:
        """The preferred one, and then others that are worth timing."""

    def source(self, code: TileCode, variant: Variant) -> str: ...

    def request(self, code: TileCode, variant: Variant) -> Request: ...
