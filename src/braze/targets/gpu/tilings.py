"""The size of a tile and the warps that share it, for each kind of kernel.

The constants come from timing the tilings `near` these on Hopper, over `benchmarks/widths.py`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from braze import sizes
from braze.hardware import Gpu
from braze.ir.expr import Expr, Reduce
from braze.ir.kernel import Kernel, has_runs, planned, traffic, volume
from braze.ir.ops import TRANSCENDENTAL
from braze.ir.walk import cost
from braze.sizes import Axis, Symbol
from braze.targets.gpu.folds import PER_THREAD
from braze.targets.gpu.online import with_fewer_sweeps
from braze.targets.gpu.plane import Plane, peeled

POINTWISE_BYTES = 4096  # of a tile of the largest operand
POINTWISE_WORK = 1 << 18  # instructions of a tile; at four times that, ptxas spilled kilobytes
ROW_TILE = 2048
LOOP_TILE = 4096
PER_FOLDING_THREAD = 32  # elements; with fewer, a reduction waits for its barriers
HELD_BYTES = 128 << 10  # of a row's operands, that stay in registers across passes
KEPT_BYTES = 192 << 10  # of the values computed from them; a multiprocessor has 256 KB
THREAD_BYTES = 256  # of operands, that a thread holds at once
TRANSPOSE_TILE = 64
COLUMN_TILE = 64  # columns; twice as many where the terms are stored too
OWN_COLUMNS = 512  # of a tile whose threads share no column, and so exchange nothing
NARROWEST_COLUMNS = 32  # that a tile shrinks to, so as to fit the columns
MANY_LOADS = 6  # for each point; if they are strided, a thread has registers for few points
SHORT_COLUMN = 512  # terms, beside which the exchange between warps at the end is costly
BUSY_TERM = 16  # instructions
MOST_THREADS = 1024
STAGES = 3
PEELED_STEPS = 8  # over which finding a peeled row, and what is constant in it, is shared


@dataclass(frozen=True)
class Tiling:
    height: int
    width: int
    warps: int
    stages: int = 1
    steps: int = 1  # pointwise: tiles of a row that one program takes


def for_points(kernel: Kernel, gpu: Gpu, multiples: tuple[Symbol, ...]) -> tuple[Plane, Tiling]:
    largest = max(kernel.accesses, key=lambda access: traffic(*access))[0]
    points = planned(kernel.rows, (), False)[0]
    size = POINTWISE_BYTES // min(max(largest.dtype.itemsize, 2), 4)
    work = cost(node for node in kernel.nodes if not node.axes.isdisjoint(kernel.rows[-1:]))
    while size > 128 and (points < size * gpu.cores or size * work > POINTWISE_WORK):
        size //= 2
    if (outer := kernel.transposed_axis) is not None:
        inner = kernel.rows[-1]
        kernel = kernel.flattened([axis for axis in kernel.rows if axis not in (outer, inner)])
        plane = Plane(kernel, outer, inner, multiples)
        height, width = (_fitted(TRANSPOSE_TILE, sizes.hint(a.extent)) for a in (outer, inner))
        height = _fitted(max(height, size // width), sizes.hint(outer.extent))  # beside few columns
        width = _fitted(max(width, size // height), sizes.hint(inner.extent))
        return plane, _transposing(plane, height, width, gpu)
    is_strided = _strided_loads(kernel) >= MANY_LOADS
    size = min(size, 256) if is_strided else size
    if len(kernel.rows) > 1 and (even := _even_width(kernel.rows[-1], size)) is not None:
        kernel = kernel.flattened(kernel.rows[:-1])
        plane, width = peeled(Plane(kernel, kernel.rows[0], kernel.rows[1], multiples)), even
        rows = planned(kernel.rows[:1], kernel.rows[1:], False)[0]
        height = _fitted(size // width, rows)
        if plane.is_skewed:
            height, width = 1, min(width, POINTWISE_BYTES // 4)
    else:
        kernel = kernel.flattened(kernel.rows)
        plane = peeled(Plane(kernel, None, next(iter(kernel.rows), None), multiples))
        height, width = 1, _fitted(size, points)
    fewest = PER_THREAD if plane.is_skewed and points >= 64 * width * gpu.cores else 2
    tile = height * width
    warps = _pointwise_warps(tile, fewest, gpu)
    warps = _warps(tile, PER_THREAD // (1 + (height == 1)), gpu) if is_strided else warps
    steps = _fitted(PEELED_STEPS, points // (64 * width * gpu.cores)) if plane.is_skewed else 1
    return plane, Tiling(height, width, warps, steps=steps)


def _strided_loads(kernel: Kernel) -> int:
    """Those that skip or repeat elements along the innermost axis, as in pooling."""
    pairs = ((x, axis) for x in kernel.loads for axis in kernel.rows[-1:] if axis in x.axes)
    return sum(not has_runs(x.coords[0], axis) for x, axis in pairs)


def _transposing(plane: Plane, height: int, width: int, gpu: Gpu) -> Tiling:
    """Unaligned floats take many registers, and a warp or two exchange their tile soonest."""
    is_low = height <= 16 or min(plane.streams, default=0) >= 4
    if plane.loses_vectors and is_low and height * width >= 1024:
        height = max(min(height, 16), 1024 // width)
        share = PER_FOLDING_THREAD if sum(plane.streams) <= 4 else 2 * PER_THREAD
        return Tiling(height, width, _warps(height * width, share, gpu))
    return Tiling(height, width, _pointwise_warps(height * width, 2, gpu))


def _pointwise_warps(tile: int, fewest: int, gpu: Gpu) -> int:
    """Four, unless a thread would then have under `fewest` elements, or over two vectors."""
    return max(_warps(tile, 2 * PER_THREAD, gpu), min(4, _warps(tile, fewest, gpu)))


def _even_width(axis: Axis, size: int) -> int | None:
    """A tile width that wastes few lanes on `axis` and keeps accesses long, if there is one."""
    if not isinstance(axis.extent, int):
        return _fitted(size, sizes.hint(axis.extent))
    width = min(axis.extent & -axis.extent, size)
    if width >= 64 or width == axis.extent >= PER_THREAD:
        return width
    return size if axis.extent >= 2 * size else None


def for_columns(plane: Plane, gpu: Gpu) -> Tiling:
    rows, scalar = volume(plane.kernel.rows), plane.loses_vectors
    stores = not plane.kernel.revisits and any(map(plane.kernel.is_wide, plane.kernel.stores))
    columns = 1 if plane.outer is None else sizes.hint(plane.outer.extent)
    height = _fitted(COLUMN_TILE // 2 if scalar else COLUMN_TILE * (1 + stores), columns)
    while height > NARROWEST_COLUMNS and not _fills(columns, height):
        height //= 2  # the last tile's idle threads would still take their share of instructions
    if (
        not plane.kernel.revisits
        and rows >= OWN_COLUMNS * 8 * gpu.cores
        and _fills(columns, OWN_COLUMNS)
    ):
        return Tiling(OWN_COLUMNS, 4, OWN_COLUMNS // (PER_THREAD * gpu.warp))
    lowest = 8 if min(plane.streams, default=1) >= 4 else 16  # floats fill a sector of 32 bytes
    while height > lowest and rows * _parts(plane.kernel, gpu) < height * gpu.cores:
        height //= 2
    length = _likely_length(plane)
    is_one_sweep = not with_fewer_sweeps(plane.kernel).revisits
    if length <= SHORT_COLUMN and rows >= 16 * height * gpu.cores and is_one_sweep:
        width = max(2, _fitted(16, length))
        share = PER_THREAD if scalar else _within_registers(plane, PER_FOLDING_THREAD, 64)
        return Tiling(height, width, _warps(height * width, share, gpu))
    # With much to compute for each term, a multiprocessor needs more than a few programs' warps.
    work = cost(node for node in plane.kernel.nodes if node.axes.issuperset(plane.kernel.axes))
    is_idle = work >= BUSY_TERM and not plane.kernel.split and rows < 4 * height * gpu.cores
    width = max(2, _fitted(ROW_TILE * (1 + is_idle) // height, length))
    stages = _stages(plane, height * width, gpu.shared_bytes // 4) if length >= 8 * width else 1
    share = _share(plane, rows, height, gpu) // (2 if scalar or stores or _folds(plane) > 1 else 1)
    return Tiling(height, width, _warps(height * width, max(share, PER_THREAD), gpu), stages)


def for_rows(plane: Plane, gpu: Gpu) -> Tiling:
    kernel = plane.kernel
    rows, longest = planned(kernel.rows, kernel.folded, False)[0], sizes.bounds(plane.length)[1]
    if is_held(plane, gpu):
        width = sizes.power_of_two(int(longest))
    elif _fits_registers(plane, length := _likely_length(plane), gpu):
        width = sizes.power_of_two(length)  # and a variant with a loop serves longer rows
    elif length > LOOP_TILE and _needs_cache(plane):
        return _revisited(plane, rows, length, gpu)
    else:
        width = _fitted(LOOP_TILE, length)
        if length > 2 * LOOP_TILE:
            return _streaming(plane, rows, gpu)
    shares = any(plane.outer not in n.axes for n in kernel.loads if plane.inner in n.axes)
    size = _shared_tile(width) if shares else ROW_TILE
    if plane.loses_vectors and (shares or width > gpu.warp):
        size = PER_FOLDING_THREAD * gpu.warp  # within a warp, an exchange needs no barrier
    elif shares and len(plane.streams) > 1 and width >= 1024:
        size //= 2  # as after a residual addition, whose two rows take twice the registers
    if is_mixed := plane.kernel.reads_across:
        size = max(16 * width, PER_FOLDING_THREAD * gpu.warp)  # a sector of each column
    elif kernel.scans:
        size = min(size, PER_FOLDING_THREAD * gpu.warp)
    height = 1 if plane.is_skewed or plane.outer is None else _fitted(size // width, rows)
    while height > 1 and rows * _parts(kernel, gpu) < 2 * height * gpu.cores:
        height //= 2
    width = max(width, 2)
    is_alone = is_mixed or (plane.loses_vectors and width > gpu.warp)
    most = PER_FOLDING_THREAD if is_alone else _per_thread(width)
    share = min(_share(plane, rows, height, gpu), most)
    return Tiling(height, width, _warps(height * width, share, gpu))


def _streaming(plane: Plane, rows: int, gpu: Gpu) -> Tiling:
    """For long rows. Memory is kept busy by about as many threads as a device holds."""
    programs = rows * _parts(plane.kernel, gpu)
    threads = min(max(sizes.power_of_two(MOST_THREADS * gpu.cores // programs), 128), 512)
    share = 2 * PER_THREAD if plane.is_skewed or plane.loses_vectors else PER_FOLDING_THREAD
    return Tiling(1, min(threads * share, LOOP_TILE), threads // gpu.warp)


def _revisited(plane: Plane, rows: int, length: int, gpu: Gpu) -> Tiling:
    """With more threads to a row, fewer rows are in flight, and those stay in the L2 cache.

    But a program that fills a multiprocessor leaves memory idle whenever it computes.
    """
    crowding = gpu.cores * length * sum(plane.streams) / (0.7 * gpu.l2_bytes)
    most = MOST_THREADS // 2 if plane.is_skewed else MOST_THREADS
    fewest, share = 512, 2 * PER_THREAD
    if len(plane.streams) < 2:  # many warps merge one sum quickly, but two folds slowly
        fewest, share = (256, PER_FOLDING_THREAD) if _folds(plane) > 1 else (MOST_THREADS, share)
    threads = min(max(sizes.power_of_two(int(MOST_THREADS * crowding)), fewest), most)
    if rows >= 4 * gpu.cores and _gathers(plane):
        threads, share = 256, 2 * PER_THREAD
    width = _fitted(
        min(threads * (PER_THREAD if plane.loses_vectors else share), 4 * LOOP_TILE), length
    )
    return Tiling(1, width, threads // gpu.warp)


def _gathers(plane: Plane) -> bool:
    """Whether a load along the row goes by elements, as that of a group norm's weights does."""
    along = (x for x in plane.kernel.loads if plane.inner in x.axes)
    return any(plane.inner is not None and not has_runs(x.coords[0], plane.inner) for x in along)


def for_mix_order(plane: Plane, gpu: Gpu) -> Tiling:
    """Few programs are resident, so each loads its next rows while it works on these."""
    kernel = plane.kernel
    width = max(2, sizes.power_of_two(int(sizes.bounds(plane.length)[1])))
    if kernel.transposed_axis is not None:
        height = max(1, min(16, 4 * LOOP_TILE // width))
    else:
        height = max(1, _shared_tile(width) // width)
    height = _fitted(height, planned(kernel.rows[-1:], kernel.folded, False)[0])
    share = _within_registers(plane, _per_thread(width))
    height = max(1, height * share // _per_thread(width))
    share = _within_registers(plane, PER_FOLDING_THREAD) if plane.kernel.reads_across else share
    stages = _stages(plane, height * width, gpu.shared_bytes * 3 // 5)
    return Tiling(height, width, _warps(height * width, share, gpu), stages)


def _within_registers(plane: Plane, share: int, room: int = THREAD_BYTES) -> int:
    """At most `share` elements for each thread, and fewer if each has many bytes of operands."""
    while share > PER_THREAD and share * sum(plane.streams) > room:
        share //= 2
    return share


def near(plane: Plane, first: Tiling, gpu: Gpu) -> Iterator[Tiling]:
    kernel = plane.kernel
    assert plane.inner is not None
    longest = sizes.power_of_two(sizes.hint(plane.length if kernel.folded else plane.inner.extent))
    shortest = min(longest, 512) if kernel.folded and not kernel.across_rows else 2
    taller = (1,) if plane.outer is None or plane.is_skewed or first.width > 4096 else (0.5, 1, 2)
    wider = (1,) if kernel.mix_order else (0.25, 0.5, 1, 2)  # its rows must be held
    for tall, wide, share in itertools.product(taller, wider, (1, 2, 4)):
        height, width = int(first.height * tall), int(first.width * wide)
        warps = height * width // (share * PER_THREAD * gpu.warp)
        if height >= 1 and shortest <= width <= longest and 1 <= warps <= MOST_THREADS // gpu.warp:
            loops = kernel.mix_order or (kernel.folded and width * 4 <= longest)
            yield Tiling(height, width, warps)
            if loops and _stages(plane, height * width, gpu.shared_bytes * 3 // 5) > 1:
                yield Tiling(height, width, warps, STAGES)
            if plane.is_skewed and not kernel.folded:
                yield Tiling(height, width, warps, steps=PEELED_STEPS)


def _fills(extent: int, tile: int) -> bool:
    return -extent % tile <= extent // 6


def _folds(plane: Plane) -> int:
    return sum(isinstance(node, Reduce) for node in plane.kernel.nodes)


def _fitted(tile: int, extent: int) -> int:
    return max(1, min(tile, sizes.power_of_two(extent)))


def _warps(elements: int, per_thread: int, gpu: Gpu) -> int:
    return max(1, min(elements // (per_thread * gpu.warp), MOST_THREADS // gpu.warp))


def _parts(kernel: Kernel, gpu: Gpu) -> int:
    if kernel.split is None:
        return 1
    count = kernel.split.part.extent
    return count if isinstance(count, int) else max(sizes.hint(count), gpu.cores)


def _likely_length(plane: Plane) -> int:
    """Chunks are sized for long rows, and so are the partial results of a symbolic length."""
    kernel = plane.kernel
    if kernel.split is None and not kernel.across_rows:
        return sizes.hint(plane.length)
    return max(sizes.hint(plane.length), int(min(sizes.bounds(plane.length)[1], ROW_TILE)))


def _stages(plane: Plane, elements: int, room: int) -> int:
    """Tiles that are loaded ahead wait in shared memory, of which they may take `room` bytes."""
    loads = [node for node in plane.kernel.loads if {plane.outer, plane.inner} & node.axes]
    each = sum(plane.streams) + len(loads) / 8  # the smaller loads too
    return STAGES if (STAGES - 1) * elements * each <= room and not plane.loses_vectors else 1


def is_held(plane: Plane, gpu: Gpu) -> bool:
    """Whether every row stays in registers."""
    return _fits_registers(plane, sizes.bounds(plane.length)[1], gpu)


def _fits_registers(plane: Plane, longest: float, gpu: Gpu) -> bool:
    """Whether rows of that length should. A second sweep is cheap while it is served from L2."""
    each = sum(plane.streams)
    if not plane.kernel.revisits or plane.kernel.split or longest > 8 * LOOP_TILE:
        return longest <= ROW_TILE
    width = sizes.power_of_two(int(longest))
    fits = width * each <= HELD_BYTES and width * 4 <= gpu.shared_bytes
    fits = fits and width * 4 * _most_kept(plane.kernel) <= KEPT_BYTES
    costly = any(cost([n]) >= TRANSCENDENTAL for n in plane.kernel.nodes if plane.inner in n.axes)
    brief = width <= (2 if costly else 4) * LOOP_TILE  # else programs must overlap their passes
    return fits and (brief or longest * each > HELD_BYTES // 2)


def _most_kept(kernel: Kernel) -> int:
    """How many values of each element wait at once for a reduction to finish."""
    last: dict[Expr, int] = {}
    for node in kernel.nodes:
        for x in (x for x in node.operands if x.axes.issuperset(kernel.axes)):
            last[x] = max(last.get(x, 0), kernel.passes[node] - isinstance(node, Reduce))
    ends = range(max(kernel.passes.values()))
    return max((sum(kernel.passes[x] <= k < last[x] for x in last) for k in ends), default=0)


def _shared_tile(width: int) -> int:
    """The elements of a tile whose rows share an operand, such as a weight.

    Triton gives that operand the layout of the rest only if its row has a vector for each thread,
    or fewer elements than there are threads. Otherwise each tile goes through shared memory.
    """
    threads = max(2 * width, 128) if width <= 128 else min(width // PER_THREAD, 128)
    return threads * _per_thread(width)


def _per_thread(width: int) -> int:
    return 2 * PER_THREAD if width <= 128 else PER_FOLDING_THREAD


def _needs_cache(plane: Plane) -> bool:
    """A lone peeled operand is faster in small programs, even if it is then read twice."""
    lone = plane.is_skewed and len(plane.streams) == 1 and not plane.loses_vectors
    return not lone and with_fewer_sweeps(plane.kernel).revisits


def _share(plane: Plane, rows: int, height: int, gpu: Gpu) -> int:
    """Elements for each thread. With few programs, more threads hide the latency."""
    programs = rows * _parts(plane.kernel, gpu) // height
    return PER_FOLDING_THREAD if programs >= gpu.cores * 3 // 2 else PER_THREAD
