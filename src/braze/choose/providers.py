"""Where the choices for a product come from.

A provider is a function from a problem, a device and the options to candidates.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from importlib import metadata
from typing import TypeAlias

from braze.errors import OptionError, Unstorable
from braze.hardware import GPU_VECTOR_BYTES
from braze.hardware.info import DeviceInfo
from braze.ir.template import Template
from braze.options import Options
from braze.targets.choices import SKINNY, Choice, External, Problem, Vendor
from braze.targets.templates import templates_of

Provider: TypeAlias = Callable[[Problem, DeviceInfo, Options], Iterable[Choice]]

ENTRY_POINTS = "braze.matmul_providers"
SHORTEST_SLICE = 128  # of a decomposed K


def standard_choices(problem: Problem, device: DeviceInfo, options: Options) -> list[Choice]:
    """All that braze offers by itself."""
    return [*vendor_choices(problem, device, options), *template_choices(problem, device, options)]


def vendor_choices(problem: Problem, device: DeviceInfo, options: Options) -> list[Vendor]:
    """Eager's own call, and the rewrites of it that can pay. Only timing can judge most."""
    choices = [Vendor()]
    if problem.op not in ("mm", "addmm", "bmm", "baddbmm") or not problem.has_library:
        return choices
    if templates_of(device).is_worth_padding(problem):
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
    return templates_of(device).offered(problem, device, options)


def obstacle(choice: Choice, problem: Problem, device: DeviceInfo) -> str | None:
    """Why `choice` cannot be carried out, if it cannot."""
    width, templates = problem.a.dtype.itemsize, templates_of(device)
    is_tiled = isinstance(choice, Template) and not choice.is_vector
    if problem.op == "convolution" and not (is_tiled or choice == Vendor()):
        return "a convolution is the library's own, or a tiled template"
    if problem.op == "convolution" and isinstance(choice, Template) and choice.realign:
        return "a convolution's operands cannot be copied"
    if problem.groups and choice != Vendor() and not (is_tiled and _is_whole(choice)):
        return "a grouped product is the library's own, or a tiled template with no split or copy"
    if isinstance(choice, External) or choice == Vendor():
        return None
    if isinstance(choice, Template):
        return templates.obstacle(choice, problem, device)
    if width == 1:
        return "8-bit numbers cannot be copied or decomposed"
    if not problem.has_library:
        return "the library has no call that could be rewritten"
    if choice.splits == 1:
        return None
    if problem.op not in ("mm", "addmm") or choice.padded:
        return "only a single, unpadded product can be decomposed"
    if "k" in problem.dynamic or problem.k % choice.splits:
        return "the splits do not divide K"
    is_refused = width < 4 and not templates.gives_float32(problem.a.dtype, device)
    return "torch would refuse to give float32 partial sums" if is_refused else None


def _is_whole(choice: Choice) -> bool:
    return isinstance(choice, Template) and choice.splits == 1 and not choice.realign


def candidates(problem: Problem, device: DeviceInfo, options: Options) -> list[Choice]:
    """What the user's provider offers or, without one, what all installed ones do."""
    if options.batch_invariant and problem.a.dtype.is_floating_point:
        return [*templates_of(device).in_order(problem, device, options)]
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
