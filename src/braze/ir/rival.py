"""The library's attention, which stands beside braze's kernels in a Graph until one is chosen."""

from __future__ import annotations

from dataclasses import dataclass

from braze.ir.expr import Value
from braze.ir.graph import Call
from braze.sizes import Size


@dataclass(frozen=True, kw_only=True)
class AttentionProblem:
    """What the speed of either depends on. Shapes are [batch, head, row, column]."""

    q: tuple[Size, ...]
    v: tuple[Size, ...]
    has_bias: bool = False
    skips: bool = False  # braze's kernels search the bias for the tiles that it hides
    has_dropout: bool = False  # then both passes must get the same verdict
    is_generic: bool = False  # the library's kernel is the memory-efficient one
    is_jagged: bool = False  # the rows are those of several sequences
    trains: bool
    is_backward: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Rival(Call):
    """Keeps the operands of `library`, whose results are values that earlier steps write."""

    library: Call
    problem: AttentionProblem

    @property
    def contested(self) -> list[Value]:
        return self.library.writes
