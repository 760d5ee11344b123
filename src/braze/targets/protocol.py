"""All that the passes may ask of a device. None of them tests which device it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch

from braze.hardware import Hardware
from braze.ir.kernel import Kernel
from braze.ir.product import Packing
from braze.ir.program import Request
from braze.ir.rival import AttentionProblem
from braze.ir.template import Template
from braze.ir.tile import Schedule, TileCode
from braze.options import Options
from braze.sizes import Axis, Size
from braze.tile.anonymise import Binding

MISALIGNED, WIDE, INDIVISIBLE, LONG = 1, 2, 4, 8  # bits of a variant's number
VARIANTS = 16
FEWEST_KEYS = 16  # that make a chain of two products worth its kernel
WIDEST_HEAD = 256  # of attention; with wider ones, each product does better alone
NO_GRANULE = 1 << 30  # which every tile divides
MOST_PARTS = 1024  # of a split reduction, that one kernel finishes


@dataclass(frozen=True)
class Variant:
    """What one build of a kernel assumes. The program checks it on every call."""

    aligned: bool = True  # every pointer is a multiple of ALIGNMENT
    narrow: bool = True  # every index fits 32 bits
    divisible: bool = True  # the schedule's `multiples` have their likely factors
    short: bool = True  # the schedule's `excess` is not positive

    @staticmethod
    def numbered(failures: int) -> Variant:
        return Variant(*(not failures & bit for bit in (MISALIGNED, WIDE, INDIVISIBLE, LONG)))


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The answers that are plain data. The first four describe eager's kernels for the device."""

    accumulates_in_double: bool  # in float32 ranges and running totals
    divides_by_reciprocal: bool  # if the divisor is a Python number
    keeps_order: bool  # scatters and scans take their terms one after another
    rounds_before_bias: bool  # in a convolution

    launch_cost: int  # instructions that take as long as a launch
    has_quick_math: bool  # instructions for `exp` and the like, precise enough for 16-bit results
    tiles_have_planes: bool  # a tile spans two axes, and not only the lanes of a vector
    needs_aligned_rows: bool  # for its library to multiply at full speed
    computes_operands: bool  # a factor may be any expression, and not only a load or weights
    multiplies_bytes: bool  # it pays to multiply the bytes of two dequantised factors
    joins_products: bool  # it pays to give several products one launch
    least_reduced_bytes: float  # of a product's result, for its tiles to take in a reduction of it
    templates_suit_any_size: bool  # so one that was chosen for a size also serves far from it
    splits_variances: bool  # a row has so few chunks that one program merges all their moments
    unrolled_taps: tuple[float, float]  # the most of a depthwise filter: in one row, and in all
    unrolled_rows: int  # of such a filter
    has_ranges: bool  # a template's rows or terms may have ranges that come from data


class Reductions(Protocol):
    """How many programs a device needs, and how much each can hold."""

    def starves(self, rows: int, length: int, across: bool) -> bool:
        """Whether folding `length` elements for each of `rows` leaves much of the device idle."""

    def chunk(self, kernel: Kernel) -> Size | None:
        """How much of the outermost folded axis a program takes, if not all."""

    def holds_totals(self, columns: Sequence[Axis], totals: int) -> bool:
        """Whether a program has room for a row and that many totals for each of its columns."""

    def rows_per_program(self, kernel: Kernel) -> Size:
        """For a mix-order reduction. As a polynomial of the row count, it suits every call."""


class FlashAttention(Protocol):
    """Kernels that hold one tile of scores at a time, and so may skip tiles."""

    @property
    def few_rows(self) -> int:
        """The most queries that one program takes all of."""

    def accepts(self, dtype: torch.dtype, *widths: Size) -> bool: ...

    def takes_tf32(self, dtype: torch.dtype) -> bool:
        """Whether torch's settings let it round such factors to TF32."""

    def is_worth_searching(self, keys: Size) -> bool:
        """Whether it pays to search a mask for the tiles to skip."""

    def beats_library(self, problem: AttentionProblem, *, absorbs: bool) -> bool:
        """If they `absorb` their readers, the library would need a kernel after it."""

    def beats_products(self, dtype: torch.dtype, shape: Sequence[int]) -> bool:
        """In training. `shape` is the batch, the queries, the keys and both widths of a head."""

    def holds_both(self, width: Size) -> bool:
        """Whether one program has room for two results that are so wide."""

    def tile(
        self, dtype: torch.dtype, shape: Sequence[Size], products: int, granule: int
    ) -> Template:
        """`shape` is the batch, the rows, the swept axis and the widest head."""

    def starves(self, tile: Template, batch: Size, rows: Size, keys: Size) -> bool:
        """Whether a few programs would sweep many keys while most of the device waits."""

    def key_parts(self, tile: Template, batch: Size, rows: Size, keys: Size) -> int:
        """How many programs share the keys of one row."""


class Target(Protocol):
    @property
    def hardware(self) -> Hardware: ...

    @property
    def traits(self) -> Traits: ...

    @property
    def reductions(self) -> Reductions: ...

    @property
    def flash(self) -> FlashAttention | None: ...

    @property
    def specialises(self) -> bool:
        """Whether variants differ. If not, only the default one is asked for."""

    @property
    def is_hosted(self) -> bool:
        """Whether Python launches its kernels, since the executor cannot."""

    @property
    def converts_fp8(self) -> bool:
        """Whether its kernels convert to and from the 8-bit floats, and round as eager does."""

    def batch_invariant(self) -> Target:
        """One whose attention takes each row's keys in the same tiles at all sizes."""

    @property
    def allows_tf32(self) -> bool:
        """Whether its matrix units have TF32, and torch's settings let products use that."""

    def is_product_as_precise(self, dtype: torch.dtype) -> bool:
        """Whether torch's settings let a product stand in for a convolution."""

    def blocked_chain(self, dtype: torch.dtype, options: Options) -> Template | None:
        """For a chain whose programs each keep a block of whole rows of scores in memory, and
        for other products that are lowered with no library call to be weighed against."""

    def has_room(self, template: Template, width: int, sums: int) -> bool:
        """For factors of `width` bytes, in a product that finds that many `sums` for each point."""

    def starts_early(self, kernel: Kernel) -> bool:
        """Whether `kernel` may start before the one before it ends, and lets the next do so."""

    def packing(self, kernel: Kernel) -> Packing | None:
        """The panels that a product's B is best copied into once, if it is constant."""

    def schedules(self, binding: Binding) -> Iterator[Schedule]:
        """The preferred one, and then others that are worth timing. Each target has its type."""

    def source(self, code: TileCode[Any], variant: Variant) -> str: ...

    def request(self, code: TileCode[Any], variant: Variant) -> Request: ...


Targets: TypeAlias = Callable[[torch.device], Target]
