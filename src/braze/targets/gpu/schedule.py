"""A GPU's schedule: all that the tuner may vary about a kernel, and the printer then reads."""

from __future__ import annotations

from dataclasses import dataclass

from braze import sizes
from braze.ir.expr import Lookup, Value
from braze.ir.program import ALIGNMENT
from braze.ir.tile import Schedule, Span
from braze.sizes import Axis, Size

DESCRIPTOR_BYTES = 128


@dataclass(frozen=True)
class Matrix:
    """An access to tiles of a matrix whose rows are contiguous, and lie along `inner`."""

    buffer: Value
    offset: Size
    outer: Span
    inner: Span
    batch: tuple[Axis | Lookup, ...] = ()  # if any, a descriptor has a matrix for each of these

    @property
    def strides(self) -> list[Size]:
        """From one matrix of the batch to the next."""
        return [sizes.coefficient(self.offset, axis) for axis in self.batch]

    @property
    def pitch(self) -> Size:
        return sizes.coefficient(self.offset, self.outer.axis)

    @property
    def start(self) -> Size:
        within = self.pitch * self.outer.axis + self.inner.axis
        return self.offset - within - sizes.dot(self.strides, self.batch)


@dataclass(frozen=True, kw_only=True)
class GpuSchedule(Schedule):
    warps: int  # per program
    stages: int = 1  # tiles that a loop has loaded ahead, plus one
    vector: int = ALIGNMENT  # the most neighbouring elements that a thread takes
    run: int = 1  # the neighbours along a folded row that a thread is known to take at most
    registers: int | None = None  # the most that a thread may take
    resident: Size = 0  # if not 0, at most so many programs are launched, and they are persistent
    descriptors: tuple[Matrix, ...] = ()  # the accesses that TMA makes
    shifted: tuple[Matrix, ...] = ()  # unaligned loads, put together from aligned vectors
    held: GpuSchedule | None = None  # the same programs with no loop, for rows that fit one tile
    edge: Axis | None = None  # only the last tile along it gets a mask, which would split vectors
    halves: tuple[GpuSchedule, ...] = ()  # the product and its epilogue, if each has its own warps
    whole: GpuSchedule | None = None  # of which it is one of those
    unaligned: GpuSchedule | None = None  # the same programs, for pointers that words do not suit

    @property
    def phases(self) -> tuple[GpuSchedule, ...]:
        return self.halves

    @property
    def blocks(self) -> dict[Axis, Size]:
        return super().blocks if self.whole is None else self.whole.blocks

    @property
    def excess(self) -> Size | None:
        return None if self.held is None else self.spans[-1].reach - self.spans[-1].tile

    @property
    def indices(self) -> list[Size]:
        return super().indices + (self.unaligned.indices if self.unaligned else [])

    @property
    def multiplies(self) -> bool:
        """Whether it runs on the matrix units."""
        return self.kernel.template is not None and not self.kernel.template.is_vector

    def alignment(self, buffer: Value) -> int:
        """In bytes, what an aligned variant claims for `buffer`."""
        return min(ALIGNMENT, self.vector * buffer.dtype.itemsize)

    @property
    def grid(self) -> Size:
        return sizes.minimum(self.programs, self.resident) if self.resident != 0 else self.programs

    @property
    def scratch_bytes(self) -> Size:
        """Each program writes its descriptors there, through Triton's first hidden parameter."""
        return DESCRIPTOR_BYTES * len(self.descriptors) * self.resident

    def __str__(self) -> str:
        if self.kernel.is_chain:
            m, _, k = self.mnk
            return f"attention, {m.tile}x{k.tile} scores at a time, warps {self.warps}"
        tile = "x".join(str(span.tile) for span in self.spans) or 1
        return f"tile {tile}, warps {self.warps}" + ", specialised" * bool(self.halves)
