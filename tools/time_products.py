"""Times the choices for randomly drawn products on a GPU, for `fit_costs.py`.

    python -m tools.time_products tools/product_timings.jsonl --jobs 16

Each line has a problem, and the kernel time of each choice in microseconds, from a cold L2 cache.
No shape is taken from the benchmarks, so that those can judge the fit.
"""

import argparse
import dataclasses
import random
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks import together
from benchmarks.products import kernel_times, operands
from braze.matmul import Template, Vendor
from braze.runtime.loader import load
from braze.tune import products, schedules
from braze.tune.products import race

MOST_FLOPS = 2e11  # beyond this, only the rate of the main loop shows
BEST, OTHERS = 3, 2  # of the templates that are offered for a problem

NEIGHBOURS = {
    "none": lambda product, a, b, c: product(a, b),
    "activation": lambda product, a, b, c: F.gelu(product(a, b)),
    "residual": lambda product, a, b, c: product(a, b).relu() + c,
    "prologue": lambda product, a, b, c: product(a.relu(), b),
}


def drawn(seed):
    """The kind, the neighbours and the sizes of one problem."""
    draw = random.Random(seed)

    def size(least, most, unit):
        return max(unit, round(least * (most / least) ** draw.random() / unit) * unit)

    neighbours = draw.choices([*NEIGHBOURS], (3, 3, 3, 1))[0]
    if draw.random() < 0.2:
        images = size(1, 64, 1), size(32, 1024, 32), size(7, 96, 1)
        while images[0] * images[1] * images[2] ** 2 > 1 << 26:
            images = *images[:2], images[2] // 2
        taps = draw.choice((2, 3, 3))
        return (
            "convolution",
            neighbours.replace("prologue", "none"),
            *images,
            size(32, 512, 32),
            taps,
        )
    while True:
        m = draw.choices((1, size(2, 32, 1), size(64, 16384, 32)), (2, 2, 9))[0]
        k, n = (size(1024 if m <= 32 else 64, 16384, 64) for _ in "kn")
        k, n = (x + (draw.random() < 0.06) for x in (k, n))
        batch = [size(4, 256, 1)] * (m > 32 and m * n <= 1 << 19 and draw.random() < 0.3)
        if 2 * m * k * n * max([1, *batch]) <= MOST_FLOPS:
            return (
                draw.choice(("nt", "nt", "nn", "tn" if m > 32 else "nt")),
                neighbours,
                m,
                k,
                n,
                *batch,
            )


def compiled(seed):
    """Each choice as a Program of its own, as `max-autotune` would time it."""
    kind, neighbours, *sizes = drawn(seed)
    if kind == "convolution":
        count, channels, side, filters, taps = sizes
        shapes = (count, side, side, channels), (filters, taps, taps, channels)
        a, b = (torch.randn(s, device="cuda").bfloat16().permute(0, 3, 1, 2) for s in shapes)
    else:
        a, b = operands(kind, *sizes)

    def product(a, b):
        return F.conv2d(a, b, padding=1) if kind == "convolution" else a @ b

    found = []

    def judge(contests, plan, targets, options):
        for contest in contests:
            each = race(contest, plan, targets, options)
            builds = {each.candidates[k]: each.start(k) for k in _sample(each.candidates, seed)}
            found.append((contest, each.trial, {c: build() for c, build in builds.items()}))
        return [Vendor()] * len(contests)

    fn = together.unshared(NEIGHBOURS[neighbours])
    with (
        mock.patch.object(products, "by_timing", judge),
        mock.patch.object(schedules, "fastest", None),
    ):
        torch.compile(fn, backend="braze", mode="max-autotune")(product, a, b, product(a, b))
    torch.cuda.empty_cache()
    return found


def _sample(choices, seed):
    """The positions of the library's calls, of the likeliest templates and of a few others."""
    calls = [k for k, choice in enumerate(choices) if choice in (Vendor(), Vendor(padded=True))]
    templates = [k for k, choice in enumerate(choices) if isinstance(choice, Template)]
    rest = templates[BEST:]
    return [*calls, *templates[:BEST], *random.Random(seed).sample(rest, min(OTHERS, len(rest)))]


def timed(seed, found):
    for contest, trial, programs in found:
        inputs = [torch.randn(n, device=device).to(dtype) for n, dtype, device in trial.buffers]
        runs = map(load, programs.values())
        times = kernel_times([lambda run=run, given=inputs: run([*given]) for run in runs])
        device = contest.device
        yield {
            "device": {
                **{name: getattr(device, name) for name in ("name", "arch", "cores", "bandwidth")},
                "l2_bytes": device.caches[2],
                "shared_bytes": device.shared_bytes,
                "flops": {str(dtype): rate for dtype, rate in device.flops.items()},
            },
            "seed": seed,
            "problem": _plain(contest.problem),
            "times": [[_plain(c), round(us, 2)] for c, us in zip(programs, times, strict=True)],
        }


def _plain(x):
    """Without the fields that have their defaults."""
    if not dataclasses.is_dataclass(x):
        return str(x) if isinstance(x, torch.dtype) else x
    fields = (f for f in dataclasses.fields(x) if getattr(x, f.name) != f.default)
    return {field.name: _plain(getattr(x, field.name)) for field in fields}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="the file of JSON lines to save timings in")
    parser.add_argument("--count", type=int, default=150, help="of problems")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    settings = parser.parse_args()
    seeds = [(seed,) for seed in range(settings.count)]
    together.measure(seeds, compiled, timed, settings.jobs, settings.json)
