"""A product to compute, and the ways of computing it. All is plain, hashable data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from braze.errors import OptionError
from braze.hardware import GPU_VECTOR_BYTES
from braze.ir.template import Template

SKINNY = 16  # the longest M or N that leaves matrix units mostly idle
UNPACKED_SHARE = 0.4  # of a prologue's traffic; reading int8 and writing 16 bits has a third


@dataclass(frozen=True, kw_only=True)
class Neighbour:
    """A kernel that writes an operand or reads the result, and could be taken in."""

    bytes_apart: int
    """What it reads and writes as a kernel of its own."""

    bytes_fused: int
    """What is left of that inside the product's kernel."""

    instructions: int
    """Roughly, for each element."""

    branches: int = 0
    """How many of its functions branch on a GPU, as an exact division or `tanh` does."""

    is_strided: bool = False
    """As an epilogue, it touches something that is not contiguous along N.

    As a prologue, it is a copy that reads its elements one by one.
    """

    has_words: bool = False
    """As a prologue, it reads integers whose neighbours along K are neighbours in memory."""

    only_widens: bool = False
    """As a prologue, it turns bfloat16 into float32 and does no more."""

    reduces: str = ""
    """For an epilogue with reductions, "m" or "n": the dimension that they run along."""

    gap: int = 0
    """For an epilogue that reads results in pairs, as a rotary embedding does: the columns from
    one to the other."""

    @property
    def is_pointwise(self) -> bool:
        """Whether it neither `reduces` nor has a `gap`."""
        return not (self.reduces or self.gap)


@dataclass(frozen=True, kw_only=True)
class Operand:
    dtype: torch.dtype
    strides: tuple[int, int]
    """Between rows, and between columns."""

    is_aligned: bool
    """It is contiguous one way, and each such run starts at a multiple of 16 bytes."""

    prologue: Neighbour | None = None

    @property
    def is_unpacked(self) -> bool:
        """Whether its prologue reads far fewer bytes than it writes, as with quantised weights."""
        before = self.prologue
        return before is not None and before.bytes_fused < UNPACKED_SHARE * before.bytes_apart


@dataclass(frozen=True, kw_only=True)
class Problem:
    """`batch` products of an `m` by `k` and a `k` by `n` matrix, at the sizes being tuned for."""

    op: str
    """"mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "_int_mm", "_grouped_mm",
    "_scaled_grouped_mm" or "convolution"."""

    batch: int
    m: int
    k: int
    n: int
    a: Operand
    b: Operand
    out: Operand
    epilogue: Neighbour | None = None
    dynamic: frozenset[str] = frozenset()
    """Those of "batch", "m", "k", "n" and "strides" that may be different in a call."""

    images: tuple[int, ...] = ()
    """Of a convolution, the shape of the input from which A is gathered."""

    addend: Operand | None = None
    """A whole matrix that is added to the product. The library first copies it into the result."""

    has_library: bool = True
    """False for the bytes of two dequantised operands, and for a sum of broadcast products.
    `Vendor()` is then a slow, plain sum."""

    groups: str = ""
    """For a grouped product, "m" or "k": the dimension that data cuts into `batch` groups. Its
    size here is their mean."""

    allows_tf32: bool = False
    """The factors are float32, and torch's settings let the matrix units round them to TF32."""

    def __str__(self) -> str:
        shape = [self.batch] * (self.batch > 1) + [self.m, self.k, self.n]
        return f"{self.op} {'x'.join(map(str, shape))} {str(self.a.dtype).removeprefix('torch.')}"


def runs(problem: Problem) -> list[tuple[Operand, str]]:
    """Both operands and the result, each with the dimension that it is contiguous along."""
    matrices = ((problem.a, "mk"), (problem.b, "kn"), (problem.out, "mn"))
    return [(x, dims[x.strides[0] != 1]) for x, dims in matrices]


def takes_epilogue(template: Template, problem: Problem) -> bool:
    """Only whole sums in whole tiles can be reduced, or read in pairs."""
    if (after := problem.epilogue) is None or after.is_pointwise:
        return template.epilogue
    is_whole = template.splits == 1 and not template.is_vector and 2 * after.gap <= template.n
    return template.epilogue and is_whole


def is_copied(name: str, template: Template, problem: Problem) -> bool:
    """Whether the factor `name` is copied first. Specialised warps take TF32 only along K."""
    factor, dim = runs(problem)["ab".index(name)]
    is_turned = template.specialised and problem.allows_tf32 and dim != "k"
    return template.realign and (is_turned or not factor.is_aligned)


def ragged(problem: Problem) -> set[str]:
    """The dimensions along which a contiguous run ends within a vector."""
    lengths = {dim: getattr(problem, dim) for dim in "mkn"}
    return {
        dim
        for x, dim in runs(problem)
        if lengths[dim] > 1 and lengths[dim] * x.dtype.itemsize % GPU_VECTOR_BYTES
    }


@dataclass(frozen=True, kw_only=True)
class Vendor:
    """The library that eager calls, perhaps on a rewritten problem."""

    splits: int = 1
    """Decompose K: one batched product of this many slices, and a kernel that adds them up."""

    contiguous_b: bool = False
    """First copy B so that its rows are contiguous."""

    padded: bool = False
    """First copy the operands into aligned ones, with M, K and N rounded up as needed."""

    def __post_init__(self) -> None:
        if type(self.splits) is not int or self.splits < 1:
            raise OptionError(f"a Vendor's splits must be a positive integer, not {self.splits!r}")


@dataclass(frozen=True)
class External:
    """Another library's kernel. `function` takes the arguments of the ATen op, and fills `out=`."""

    function: Callable[..., object]
    seconds: float = 0.0
    """Its likely time, which the default mode compares with its estimates for the others."""

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise OptionError(f"an External takes a function, not {self.function!r}")
        if not isinstance(self.seconds, int | float) or not self.seconds >= 0:
            raise OptionError(f"an External's seconds must be 0 or more, not {self.seconds!r}")


Choice: TypeAlias = Vendor | Template | External
