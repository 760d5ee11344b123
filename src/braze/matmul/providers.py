"""Where the choices for a product come from.

A provider is a function from a problem, a device and the options to candidates.
"""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from typing import TypeAlias

from braze import sizes
from braze.errors import OptionError, Unstorable
from braze.hardware import GPU_VECTOR_BYTES
from braze.hardware.info import DeviceInfo
from braze.ir.template import Template
from braze.matmul import cost, cpu
from braze.matmul.choices import Choice, Problem, Vendor, obstacle, ragged, runs
from braze.options import Options

Provider: TypeAlias = Callable[[Problem, DeviceInfo, Options], Iterable[Choice]]

ENTRY_POINTS = "braze.matmul_providers"
TIMED_TEMPLATES = 8  # that `max-autotune` tries, besides the unfused forms of the best
TIMED_ON_CPU = 3
SKINNY = 16  # the longest M or N that leaves the matrix units mostly idle
TALL = 128  # rows of a tile that suits any large M
SHORTEST_SLICE = 128  # of a decomposed K

# A row is M, N, bytes of K, warps and stages. Of the narrow tiles, N is the problem's long side.
_Rows: TypeAlias = Sequence[tuple[int, int, int, int, int]]

_TILES: _Rows = (
    (128, 256, 128, 8, 3),
    (128, 128, 128, 8, 3),
    (64, 128, 128, 4, 4),
    (128, 64, 128, 4, 4),
    (64, 64, 256, 4, 4),
    (64, 64, 128, 4, 4),
    (64, 32, 256, 4, 5),
    (32, 32, 256, 4, 4),
)
_TMA_TILES: _Rows = ((128, 256, 128, 8, 3), (128, 128, 128, 8, 5))
# The first is for a convolution whose terms do not fill longer steps.
_PATCH_TILES: _Rows = ((128, 64, 64, 4, 4), *_TILES[:6])
_SKINNY_TILES: _Rows = ((16, 32, 512, 4, 5), (16, 16, 512, 2, 5), (16, 64, 256, 4, 5))
# By whether the matrix is contiguous along K. Without timing, the first is taken.
_VECTOR_TILES: Mapping[bool, _Rows] = {
    True: ((1, 1, 4096, 4, 1), (1, 4, 1024, 4, 4), (1, 1, 4096, 8, 1), (1, 2, 2048, 4, 3)),
    False: ((1, 64, 128, 4, 3), (1, 32, 256, 4, 4), (1, 128, 64, 4, 4)),
}
LONG_VECTOR = 8192  # bytes; beyond this a ragged last step of the first tile costs too much


def standard_choices(problem: Problem, device: DeviceInfo, options: Options) -> list[Choice]:
    """All that braze offers by itself."""
    return [*vendor_choices(problem, device, options), *template_choices(problem, device, options)]


def vendor_choices(problem: Problem, device: DeviceInfo, options: Options) -> list[Vendor]:
    """Eager's own call, and the rewrites of it that can pay. Only timing can judge most."""
    choices = [Vendor()]
    if problem.op in ("_scaled_mm", "convolution"):
        return choices
    is_aligned = problem.a.is_aligned and problem.b.is_aligned and not ragged(problem)
    if device.kind != "cpu" and not is_aligned:
        choices.append(Vendor(padded=True))
    if options.autotune and problem.op in ("mm", "addmm"):
        choices += (Vendor(splits=count) for count in _split_counts(problem, device, options))
        if problem.b.strides[1] != 1 and problem.m > SKINNY and problem.k >= 8 * problem.n:
            choices.append(Vendor(contiguous_b=True))
    return choices


def _split_counts(problem: Problem, device: DeviceInfo, options: Options) -> list[int]:
    """Divisors of a long K. Those come first that keep slices aligned and just fill the device."""
    k, is_long = problem.k, problem.k >= options.decompose_k_ratio * max(problem.m, problem.n)
    if not is_long or "k" in problem.dynamic:
        return []
    ideal = max(2, device.cores / (math.ceil(problem.m / 128) * math.ceil(problem.n / 128)))

    def rank(count: int) -> tuple[bool, float]:
        is_uneven = k // count * problem.a.dtype.itemsize % GPU_VECTOR_BYTES != 0
        return is_uneven, abs(math.log(count / ideal))

    counts = (count for count in range(2, k // SHORTEST_SLICE + 1) if k % count == 0)
    return sorted(counts, key=rank)[: options.decompose_k_counts]


def template_choices(problem: Problem, device: DeviceInfo, options: Options) -> list[Template]:
    """The template that the cost model likes best or, to be timed, the best few."""
    if device.kind == "cpu":
        able = [t for t in cpu.templates(problem, device) if not obstacle(t, problem, device)]
        likely = [t for t in able[:1] if cpu.is_promising(t, problem, device)]
        return able[:TIMED_ON_CPU] if options.autotune else likely
    offered = dict.fromkeys(_templates(problem, device, options))
    fitting = (template for template in offered if not obstacle(template, problem, device))
    ranked = sorted(fitting, key=lambda t: cost.seconds(t, problem, device))
    if not options.autotune:
        return [template for template in ranked if cost.is_trusted(template, problem)][:1]
    best_of_tile: dict[Template, Template] = {}
    for template in ranked:
        best_of_tile.setdefault(replace(template, splits=1, prologue=True), template)
    best = list(best_of_tile.values())[:TIMED_TEMPLATES]
    if problem.epilogue is not None:
        best += (replace(template, epilogue=False) for template in best[:2])
    if problem.a.prologue or problem.b.prologue:
        best += (replace(template, prologue=not template.prologue) for template in best[:2])
    return best


def _templates(problem: Problem, device: DeviceInfo, options: Options) -> Iterator[Template]:
    """Each tile whole, and split so as to fill the device once or twice."""
    prologues = (True, False) if problem.a.prologue or problem.b.prologue else (True,)
    for tile in _tiles(problem, device, options):
        tiles = problem.batch * math.ceil(problem.m / tile.m) * math.ceil(problem.n / tile.n)
        filling = (min(waves * device.cores // tiles, problem.k // tile.k) for waves in (1, 2))
        counts = {1} if _serves_all_sizes(problem) else {1, *filling} - {0}
        for splits, prologue in itertools.product(sorted(counts), prologues):
            yield replace(tile, splits=splits, prologue=prologue)


def _serves_all_sizes(problem: Problem) -> bool:
    """No dispatch picks a convolution's kernel, so it must suit far more pixels than were seen."""
    return problem.op == "convolution" and "m" in problem.dynamic


def _tiles(problem: Problem, device: DeviceInfo, options: Options) -> Iterator[Template]:
    if problem.op == "convolution":
        least = TALL * _serves_all_sizes(problem)
        tall = [row for row in _PATCH_TILES[problem.k % 64 == 0 :] if row[0] >= least]
        yield from _fitted(tall, replace(problem, m=max(problem.m, least)))
        return
    short, is_wide = min(problem.m, problem.n), problem.m <= problem.n
    is_crowded = cost.is_crowded(problem)  # for which the widest tile leaves no registers
    if short == 1:
        along_k = runs(problem)[is_wide][1] == "k"
        is_long = along_k and problem.k * problem.a.dtype.itemsize > LONG_VECTOR
        rows = _VECTOR_TILES[along_k] if options.autotune else _VECTOR_TILES[along_k][is_long:][:1]
    else:
        rows = _SKINNY_TILES if short <= SKINNY else _TILES[is_crowded:]
    if short <= SKINNY and not is_wide:
        rows = [(n, m, k, warps, stages) for m, n, k, warps, stages in rows]
    is_aligned = problem.a.is_aligned and problem.b.is_aligned
    is_shifted = short > 1 and not (is_aligned and ragged(problem) <= {"n"})
    for tile in _fitted(rows, problem):
        yield replace(tile, stages=1) if is_shifted else tile  # which waits in registers
    has_tma = isinstance(device.arch, int) and device.arch >= 90
    if has_tma and short >= 64 and problem.batch == 1 and problem.a.dtype.itemsize <= 2:
        for tile in _fitted(_TMA_TILES[is_crowded:], problem):
            yield replace(tile, tma=True, realign=not is_aligned)


def _fitted(rows: _Rows, problem: Problem) -> Iterator[Template]:
    """No side is much longer than the problem's."""
    least = 1 if 1 in (problem.m, problem.n) else SKINNY
    most_m, most_n, most_k = map(sizes.power_of_two, (problem.m, problem.n, problem.k))
    for m, n, k, warps, stages in rows:
        m, n = max(min(m, most_m), least), max(min(n, most_n), least)
        k = max(min(k // problem.a.dtype.itemsize, most_k), 32)
        yield Template(m, n, k, warps=warps, stages=stages)


def candidates(problem: Problem, device: DeviceInfo, options: Options) -> list[Choice]:
    """What the user's provider offers or, without one, what all installed ones do."""
    providers = [options.matmul_provider] if options.matmul_provider else installed()
    found: list[Choice] = []
    for provider in providers:
        answer = provider(problem, device, options) or ()
        if isinstance(answer, str) or not isinstance(answer, Iterable):
            raise OptionError(f"the matmul provider {provider!r} gave {answer!r}, not a list")
        for choice in answer:
            if not isinstance(choice, Choice):
                raise OptionError(
                    f"the matmul provider {provider!r} gave {choice!r}, which is not a Vendor, "
                    "Template or External of braze.matmul"
                )
            found.append(choice)
    return list(dict.fromkeys(found))


def identity(options: Options) -> object:
    """What a cache of whole graphs must tell apart."""
    if options.matmul_provider is not None:
        raise Unstorable("nothing says that the matmul provider is the same next time")
    return [(e.name, e.value, e.dist and e.dist.version) for e in _entry_points()]


@functools.cache
def _entry_points() -> list[metadata.EntryPoint]:
    return sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name)


@functools.cache
def installed() -> list[Provider]:
    """A package that cannot be imported here, as for want of its library, is passed over."""
    providers = []
    for entry in _entry_points():
        try:
            providers.append(entry.load())
        except Exception as error:  # a missing shared library is an OSError
            warnings.warn(f"braze skips the matmul provider {entry.name}: {error}", stacklevel=1)
    return providers
