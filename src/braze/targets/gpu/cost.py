"""Estimates the time of a choice on a GPU, for the default mode and to shortlist for timing.

The constants were fitted on an H100. `tools/fit_costs.py` gives their error on other shapes, and
fits them again. Rates are shares of `device_info`'s peaks. The library's are the best that it
showed, so that a template is chosen only where it surely wins.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from braze import sizes
from braze.hardware import GPU_VECTOR_BYTES
from braze.hardware.info import DeviceInfo
from braze.ir.template import Template
from braze.ir.types import THIN
from braze.targets.choices import (
    Choice,
    External,
    Neighbour,
    Problem,
    Vendor,
    is_copied,
    ragged,
    runs,
    takes_epilogue,
)
from braze.targets.gpu import shared_memory

MARGIN = 1.05  # by which anything else must seem to beat eager's own call
SHORT_K = 768
# Terms. The ratios are TMA's time over a plain tile's on an H200, from `benchmarks/crossovers.py`.
SHORTEST_TMA = 128  # 1.14 at 64, and 0.92 at 128
SHORTEST_HEAVY_TMA = (
    1024  # a resident program waits for its epilogue's loads: 1.24 at 512, then 1.05
)
LONG_RUN = 256  # bytes

# Seconds.
LAUNCH = 1.2e-6  # of the shortest kernel
FINISH = 2.5e-6  # of the kernel that adds up the tiles' totals
VENDOR_START = 3.2e-6  # and down to a template's, below SHORT_K terms
TEMPLATE_START = 2.3e-6
DESCRIPTOR_SETUP = 3.5e-6  # a program's descriptors
LATENCY = 0.22e-6  # of a load

# Shares of the memory's bandwidth.
STREAMING = 0.95
SHORT_RUN_SLOWDOWN = 1.11  # for rows that are read in runs shorter than LONG_RUN
VENDOR_STREAMING = 0.89
TURNING_SLOWDOWN = 4  # of ATen's copy of a transposed matrix, on an H200
VENDOR_NARROW = 0.82  # with a vector, or a long K

# Shares of the peak FLOP/s. A template's pass 1, since the time of its loads is yet to be added.
VENDOR_RATE = 0.78
VENDOR_EPILOGUE_TERMS = 100  # terms that take as long as finishing a tile
UNALIGNED_RATE = 0.14
INT8_RATE = 0.42  # on an H200
RAGGED_RATE = (
    0.45  # if A lies along an M that ends within a vector, for which it has an older kernel
)
TEMPLATE_RATE = 1.09
TMA_RATE = 1.26
SMALL_TILE_LOSS = 0.37  # the rate falls as this power of a tile's area
SKINNY_RATE = 0.45  # with under 64 rows, of what a taller tile gets
DTYPE_SLOWDOWN = {1: 1.5, 2: 1.0, 4: 2.0}  # by the operands' bytes; the fit was to 16-bit floats

# Of specialised warps, on an H200. An epilogue slows the products beside it by most of its time.
SPECIALISED_START = 4e-6  # seconds
SPECIALISED_RATES = {128 * 128: 0.745, 128 * 256: 0.711}  # of the peak FLOP/s, by a tile's area
HANDING_ON = {128 * 128: 0.6e-6, 128 * 256: 0.25e-6}  # seconds for each tile
BESIDE_INSTRUCTION = 0.85  # of its own time
BESIDE_BYTES = 150e9  # a second, beyond those of the result
# With fewer terms, they take 1.1 of a plain tile's time for a batch norm, and 0.9 for a GELU.
SHORTEST_SPECIALISED = 512
COSTLY_EPILOGUE = 12  # instructions
EXCHANGING = 16  # instructions, where threads reduce or pair their results
BRANCH = 64  # more instructions, since its few warps wait; 56 for a division, and 110 for `tanh`

# Of float32 products, on an H200. The library's rate falls in proportion for a side under `THIN`.
FLOAT32_RATE = 0.72
FLOAT32_EPILOGUE_TERMS = 30
PARTS_SLOWDOWN = 1.7  # over the peak rates of the matrix units and of the instructions, in turn
FEWEST_IN_PARTS = 1 << 22  # FLOPs; below, a microsecond is not worth the second that a build takes
PLAIN_TERM = 20  # instructions that take as long as a term of a plain sum, with its loads
CUTTING = 9  # instructions that take a factor's element apart
SCALING = 8  # and that each total takes at each step

# Of the library's grouped products, on an H200.
GROUPED_START = 10e-6  # seconds, with the launch that lays out the groups
GROUPED_RATE = 0.68
GROUPED_STREAMING = 0.7
GROUPED_TILE = 128  # rows

# Of the library's convolutions.
CONVOLUTION_START = 5.5e-6  # seconds, with the launch that clears its workspace
CONVOLUTION_RATE = 0.61
CONVOLUTION_TILE = 128  # filters
FEW_FILTERS_LOSS = 0.6  # with fewer, the rate falls as this power of their number
CONVOLUTION_STEP = 32  # channels of one tap, however few there are

# Of one multiprocessor.
FETCH_BYTES = 130e9  # a second, from the L2 cache
STORE_BYTES = 85e9
UNALIGNED_LOAD_SLOWDOWN = 7.8
UNALIGNED_STORE_SLOWDOWN = 3.6
SHARED_SM_EPILOGUE_SLOWDOWN = 1.6  # when two programs share a multiprocessor
PROLOGUE_COST = 2.7  # the time of an instruction, which holds up the matrix units
EPILOGUE_COST = 1.5
GATHER_SLOWDOWN = 1.3  # for each 16 bytes or fewer of a convolution's input
OVERLAP_NORM = 1.35  # times that partly overlap add up in this p-norm
MEMORY_OVERLAP_NORM = 4.0  # and for the wait for main memory


def seconds(choice: Choice, problem: Problem, device: DeviceInfo) -> float:
    if isinstance(choice, External):
        return choice.seconds + _neighbours(problem, device)
    if isinstance(choice, Template) and choice.specialised:
        return _specialised(choice, problem, device)
    if isinstance(choice, Template):
        return MARGIN * _template(choice, problem, device)
    if not problem.has_library:
        terms = problem.batch * problem.m * problem.k * problem.n
        summing = terms * PLAIN_TERM / _instruction_rate(device) / device.cores
        return LAUNCH + summing + _neighbours(problem, device)
    if problem.groups:
        return _grouped(problem, device) + _neighbours(problem, device)
    if problem.op == "convolution":
        return _convolution(problem, device) + _neighbours(problem, device)
    return _vendor(choice, problem, device) * (1 if choice == Vendor() else MARGIN)


def is_trusted(template: Template, problem: Problem) -> bool:
    """The others ran up to many times slower than their estimates, so only timing picks them."""
    if template.is_vector:
        return runs(problem)[problem.m <= problem.n][1] == "k"  # the matrix's rows lie along K
    if problem.a.dtype is torch.float32 and not template.specialised:
        flops = 2 * problem.batch * problem.m * problem.k * problem.n
        return template.in_parts and flops >= FEWEST_IN_PARTS
    if problem.op == "_int_mm" and any(dim != "k" for _, dim in runs(problem)[:2]):
        return False
    if template.specialised:
        work = problem.epilogue.instructions if problem.epilogue else 0
        return problem.k >= SHORTEST_SPECIALISED or work >= COSTLY_EPILOGUE
    shortest = SHORTEST_HEAVY_TMA if has_heavy_epilogue(problem) else SHORTEST_TMA
    return not template.tma or (template.splits == 1 and problem.k >= shortest)


def has_heavy_epilogue(p: Problem, tensors: float = 1.5) -> bool:
    """Whether the epilogue moves more than so many tensors of the result's size."""
    return p.epilogue is not None and p.epilogue.bytes_fused > tensors * _bytes(p)[2]


def _stream(count: float, device: DeviceInfo) -> float:
    return LAUNCH + count / (STREAMING * device.bandwidth)


def _realigning(count: float, device: DeviceInfo) -> float:
    return _stream(2.2 * count, device)


def _apart(neighbour: Neighbour | None, device: DeviceInfo) -> float:
    """What it shares with the product goes through the L2 cache, if it fits."""
    if neighbour is None:
        return 0
    shared = neighbour.bytes_apart - neighbour.bytes_fused
    return _stream(neighbour.bytes_apart - shared * (2 * shared < device.caches[2]), device)


def _neighbours(problem: Problem, device: DeviceInfo) -> float:
    found = (problem.a.prologue, problem.b.prologue, problem.epilogue)
    return sum(_apart(neighbour, device) for neighbour in found)


def _bytes(p: Problem) -> list[int]:
    """Of both operands and the result."""
    distinct = min(p.m * p.k, math.prod(p.images)) if p.images else p.m * p.k
    counts = ((p.a, distinct), (p.b, p.k * p.n), (p.out, p.m * p.n))
    return [p.batch * count * x.dtype.itemsize for x, count in counts]


def _peak(p: Problem, device: DeviceInfo) -> float:
    if p.allows_tf32:
        return device.flops[torch.float16] / 2
    return device.flops.get(p.a.dtype, device.flops[torch.float32])


def _overlapped(*times: float, norm: float = OVERLAP_NORM) -> float:
    return float(sum(time**norm for time in times) ** (1 / norm))


def _vendor(vendor: Vendor, p: Problem, device: DeviceInfo) -> float:
    counts, uneven = _bytes(p), ragged(p)
    peak = _peak(p, device)
    # With a long K and few tiles, the library too ends with a kernel that adds up.
    is_long = p.batch * p.m * p.n <= 256 * 512 and p.k >= 16 * max(p.m, p.n, 256)
    is_long = is_long and vendor.splits == 1
    rate, share = VENDOR_RATE, VENDOR_NARROW if is_long or 1 in (p.m, p.n) else VENDOR_STREAMING
    is_aligned = not uneven - {"m"} and all(x.is_aligned for x in (p.a, p.b, p.out))
    if p.a.dtype is torch.int8:
        rate = INT8_RATE
    elif p.a.dtype.itemsize == 2 and not (is_aligned or vendor.padded or 1 in (p.m, p.n)):
        rate, share = UNALIGNED_RATE, share / 2
    elif p.a.dtype.itemsize == 2 and uneven and not vendor.padded:
        rate = RAGGED_RATE
    computing = 2 * p.batch * p.m * (p.k + VENDOR_EPILOGUE_TERMS) * p.n / (peak * rate)
    if p.a.dtype is torch.float32 and not p.allows_tf32 and min(p.m, p.n) > 1:
        rate = FLOAT32_RATE * min(min(p.m, p.n) / THIN, 1)
        computing = 2 * p.batch * p.m * (p.k + FLOAT32_EPILOGUE_TERMS) * p.n / (peak * rate)
    start = TEMPLATE_START + (VENDOR_START - TEMPLATE_START) * min(p.k / SHORT_K, 1)
    total = start + max(computing, sum(counts) / (share * device.bandwidth))
    if is_long:
        total += VENDOR_START + 2 * min(p.m * p.n, 128 * 128) * device.cores / device.bandwidth
    if vendor.splits > 1:
        total += _stream(4 * vendor.splits * p.m * p.n, device)
    elif p.addend is not None:
        is_turned = p.addend.strides[1] != 1
        total += _stream(2 * counts[2] * (TURNING_SLOWDOWN if is_turned else 1), device)
    if vendor.contiguous_b:
        total += _stream(2 * counts[1], device)
    for x, count, dims in zip((p.a, p.b, p.out), counts, ("mk", "kn", "mn"), strict=True):
        grown = uneven.intersection(dims)
        if vendor.padded and (grown or not x.is_aligned):
            total += _realigning(count, device) + LAUNCH * ("k" in grown)
    return total + _neighbours(p, device)


def _convolution(p: Problem, device: DeviceInfo) -> float:
    channels = p.images[1]
    terms = p.k // channels * math.ceil(channels / CONVOLUTION_STEP) * CONVOLUTION_STEP
    tile = min(sizes.power_of_two(p.n), CONVOLUTION_TILE)
    rate = CONVOLUTION_RATE * (tile / CONVOLUTION_TILE) ** FEW_FILTERS_LOSS
    computing = 2 * p.m * terms * math.ceil(p.n / tile) * tile / (_peak(p, device) * rate)
    streaming = sum(_bytes(p)) / (VENDOR_STREAMING * device.bandwidth)
    return CONVOLUTION_START + _overlapped(computing, streaming, norm=MEMORY_OVERLAP_NORM)


def _grouped(p: Problem, device: DeviceInfo) -> float:
    """Without a kernel for the card or the dtype, the library takes one group after another."""
    computing = (
        2 * _tiles(p, GROUPED_TILE, 1) * GROUPED_TILE * p.k / (_peak(p, device) * GROUPED_RATE)
    )
    streaming = sum(_bytes(p)) / (GROUPED_STREAMING * device.bandwidth)
    has_kernel = device.arch in (90, 100) and p.a.dtype is not torch.float16
    start = GROUPED_START * (1 if has_kernel else p.batch)
    return start + _overlapped(computing, streaming, norm=MEMORY_OVERLAP_NORM)


def _tiles(p: Problem, m: int, n: int) -> int:
    """The last tile of a group of rows is half empty, on average."""
    down = max(p.m / m + 0.5, 1) if p.groups == "m" else math.ceil(p.m / m)
    return math.ceil(p.batch * down) * math.ceil(p.n / n)


class _Feed(NamedTuple):
    """What one operand costs a template."""

    before: float  # seconds, in kernels of its own
    moved: float  # bytes from memory, in all
    fetched: float  # bytes, for one step of one program, counted more if they are slow
    instructions: float  # for that step


def _feed(side: int, t: Template, p: Problem, device: DeviceInfo) -> _Feed:
    (x, dim), count = runs(p)[side], _bytes(p)[side]
    elements = t.k * (t.m, t.n)[side]
    tile = elements * x.dtype.itemsize
    if p.images:
        pieces = max(GPU_VECTOR_BYTES / (p.images[1] * x.dtype.itemsize), 1)
        return _Feed(0, count, tile * pieces * (GATHER_SLOWDOWN, 1)[side], 0)
    if is_copied("ab"[side], t, p):
        return _Feed(_realigning(count, device), count, tile, 0)
    is_fused = x.prologue is not None and t.prologue
    ends_evenly = (t.tma and not is_fused) or dim not in ragged(p) | p.dynamic
    slowness = (
        1
        if x.is_aligned and ends_evenly and "strides" not in p.dynamic
        else UNALIGNED_LOAD_SLOWDOWN
    )
    if x.prologue is not None and is_fused:
        slowness = UNALIGNED_LOAD_SLOWDOWN if x.prologue.is_strided else slowness
        read, each = x.prologue.bytes_fused, (x.prologue.instructions + 2) * PROLOGUE_COST
        return _Feed(0, read, tile * read / count * slowness**2, elements * each)
    is_choppy = dim == "k" and t.k * x.dtype.itemsize < LONG_RUN <= p.k * x.dtype.itemsize
    is_choppy &= t.k * t.stages < p.k  # or else all of a row is asked for at once
    moved = count * (SHORT_RUN_SLOWDOWN if is_choppy else 1)
    return _Feed(_apart(x.prologue, device), moved, tile * slowness, 0)


def _template(t: Template, p: Problem, device: DeviceInfo) -> float:
    steps = math.ceil(p.k / (t.k * t.splits))
    splits = math.ceil(p.k / (t.k * steps))
    programs = _tiles(p, t.m, t.n) * splits
    feeds = _feed(0, t, p, device), _feed(1, t, p, device)
    others, moved, fetched, instructions = map(sum, zip(*feeds, strict=True))

    written, work = _bytes(p)[2], 2
    if p.epilogue is not None and takes_epilogue(t, p):
        written, work = p.epilogue.bytes_fused, work + p.epilogue.instructions
        work += BRANCH // 2 * p.epilogue.branches * t.tma  # it has twice the warps for them
        others += FINISH * bool(p.epilogue.reduces)
    else:
        others += _apart(p.epilogue, device)
    if splits > 1:
        partials = 4 * splits * p.batch * p.m * p.n
        others += _stream(partials + written, device)
        written, work = partials, 2
    else:
        moved += written
        written += _bytes(p)[2] * (p.addend is not None)
        written -= _bytes(p)[2] * (t.tma and p.out.is_aligned)  # that one leaves in the background

    slowness = 1 if p.out.is_aligned or t.is_vector else UNALIGNED_STORE_SLOWDOWN
    ending = t.m * t.n * work * EPILOGUE_COST / _instruction_rate(device)
    ending += max(written, 0) / programs / STORE_BYTES * slowness
    looping = steps * _step(t, p, device, instructions, fetched)
    waiting = LATENCY * steps / max(t.stages - 1, 1)

    turns = math.ceil(programs / device.cores)
    if t.tma:
        busy = DESCRIPTOR_SETUP + turns * (max(looping, waiting) + ending)
    else:
        # Programs that share a multiprocessor fill each other's waits.
        together = min(turns, _fitting(t, p, device))
        alone = _overlapped(looping, waiting + LATENCY) + ending
        crowded = (
            turns * _overlapped(looping, ending * SHARED_SM_EPILOGUE_SLOWDOWN)
            if together > 1
            else 0
        )
        busy = max(crowded, math.ceil(turns / together) * alone)
    times = busy, moved / (STREAMING * device.bandwidth)
    own = max(times) if t.is_vector else _overlapped(*times, norm=MEMORY_OVERLAP_NORM)
    return others + TEMPLATE_START + own


def _specialised(t: Template, p: Problem, device: DeviceInfo) -> float:
    """The last tile's epilogue has nothing to hide behind."""
    *factors, result = _bytes(p)
    others = _apart(p.a.prologue, device) + _apart(p.b.prologue, device)
    copied = (count for name, count in zip("ab", factors, strict=True) if is_copied(name, t, p))
    others += sum(_realigning(count, device) for count in copied)
    written, work, area = result, 0, t.m * t.n
    if (after := p.epilogue) is not None and takes_epilogue(t, p):
        written, work = after.bytes_fused, after.instructions + BRANCH * after.branches
        work += EXCHANGING * (not after.is_pointwise)
        others += FINISH * bool(after.reduces)
    else:
        others += _apart(after, device)
    tiles = _tiles(p, t.m, t.n)
    terms = area * math.ceil(p.k / t.k) * t.k
    rate = _peak(p, device) / device.cores * SPECIALISED_RATES.get(area, SKINNY_RATE)
    ending = area * work * BESIDE_INSTRUCTION / _instruction_rate(device)
    ending += max(written - result, 0) / tiles / BESIDE_BYTES
    each = 2 * terms / rate + HANDING_ON.get(area, 0) + ending
    times = math.ceil(tiles / device.cores) * each + ending, _stream(sum(factors) + written, device)
    return others + SPECIALISED_START + _overlapped(*times, norm=MEMORY_OVERLAP_NORM)


def _instruction_rate(device: DeviceInfo) -> float:
    """Of one multiprocessor, in a second."""
    return device.flops[torch.float32] / device.cores / 2


def _step(
    t: Template, p: Problem, device: DeviceInfo, instructions: float, fetched: float
) -> float:
    """Of one program. On no device is it taken to multiply faster than the library does."""
    terms, fetching = t.m * t.n * t.k, fetched / FETCH_BYTES
    if t.is_vector:
        return _overlapped((3 * terms + instructions) / _instruction_rate(device), fetching)
    if t.in_parts:
        return _overlapped(_step_in_parts(t, p, device, instructions), fetching)
    at_peak = 2 * terms * device.cores / _peak(p, device) * DTYPE_SLOWDOWN[p.a.dtype.itemsize]
    rate = (TMA_RATE if t.tma else TEMPLATE_RATE) * (t.m * t.n / (128 * 256)) ** SMALL_TILE_LOSS
    computing = at_peak / (rate * (SKINNY_RATE if t.m < 64 else 1))
    computing += instructions / _instruction_rate(device)
    return max(_overlapped(computing, fetching), at_peak / VENDOR_RATE)


def _step_in_parts(t: Template, p: Problem, device: DeviceInfo, instructions: float) -> float:
    """A factor that is only widened needs no cutting, and is one part."""
    whole = [t.prologue and x.prologue is not None and x.prologue.only_widens for x in (p.a, p.b)]
    whole = whole if sum(whole) == 1 else [False, False]
    cut = sum(side * t.k for side, is_whole in zip((t.m, t.n), whole, strict=True) if not is_whole)
    instructions = instructions * (not any(whole)) + CUTTING * cut + SCALING * t.m * t.n
    terms = max(t.m, 32) * max(t.n, 32) * t.k * (3 if any(whole) else 9)
    multiplying = 2 * terms * device.cores / device.flops[torch.bfloat16]
    return PARTS_SLOWDOWN * (multiplying + instructions / _instruction_rate(device))


def _fitting(t: Template, p: Problem, device: DeviceInfo) -> int:
    """How many programs one multiprocessor has the shared memory and the registers for."""
    operands = shared_memory.of_step(t.m, t.n, t.k, p.a.dtype.itemsize)
    shared = operands * (t.stages - t.is_vector)
    registers = 32 * t.warps * 32 + (operands if t.is_vector else t.m * t.n)
    return max(1, min(device.shared_bytes // max(shared, 1), 65536 // registers))
