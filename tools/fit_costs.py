"""Fits the constants of `targets/gpu/cost.py` to the timings that `time_products.py` took.

    python -m tools.fit_costs

A third of the problems is held out. The report gives the error of the constants in the source, and
of newly fitted ones, on both parts. It then lists the constants that the fit would change.
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from braze.hardware.info import DeviceInfo
from braze.hardware.peaks import Peaks
from braze.matmul import Neighbour, Operand, Problem, Template, Vendor
from braze.targets.gpu import cost

TIMINGS = Path(__file__).with_name("product_timings.jsonl")
UNFITTED = {"MARGIN"}  # a policy, and not a measurement
CONSTANTS = [n for n, x in vars(cost).items() if isinstance(x, float) and n not in UNFITTED]
STEPS = (1.3, 1.15, 1.07, 1.03)  # the factors by which a constant moves, coarse to fine
PULL = 0.01  # towards the source's constants, which keeps those that few timings bear on
OPTIMISM = 2  # overrating the library counts that much less, so that close calls go to it
CAUTION = 10  # and a pick that is slower than the library counts that much more


class Sample(NamedTuple):
    device: DeviceInfo
    problem: Problem
    seconds: dict  # by choice, for those that the default mode may take
    is_held_out: bool


def samples(path=TIMINGS):
    for row in map(json.loads, path.read_text().splitlines()):
        problem = _problem(**row["problem"])
        timed = {Template(**c) if "m" in c else Vendor(**c): us / 1e6 for c, us in row["times"]}
        seconds = {
            choice: taken
            for choice, taken in timed.items()
            if isinstance(choice, Vendor) or cost.is_trusted(choice, problem)
        }
        yield Sample(_device(**row["device"]), problem, seconds, row["seed"] % 3 == 2)


def _dtype(name):
    return getattr(torch, name.removeprefix("torch."))


def _device(name, arch, cores, bandwidth, l2_bytes, shared_bytes, flops):
    peaks = Peaks("timings", {_dtype(dtype): rate for dtype, rate in flops.items()}, bandwidth)
    return DeviceInfo(name, "cuda", arch, cores, {2: l2_bytes}, shared_bytes, lambda: peaks)


def _operand(dtype, strides, is_aligned, prologue=None):
    prologue = prologue and Neighbour(**prologue)
    return Operand(
        dtype=_dtype(dtype), strides=(*strides,), is_aligned=is_aligned, prologue=prologue
    )


def _problem(a, b, out, epilogue=None, images=(), **sizes):
    a, b, out = (_operand(**x) for x in (a, b, out))
    epilogue = epilogue and Neighbour(**epilogue)
    return Problem(a=a, b=b, out=out, epilogue=epilogue, images=(*images,), **sizes)


def errors(part, constants):
    """Each choice, with the logarithm of its estimate over its time."""
    with mock.patch.dict(vars(cost), constants, MARGIN=1.0):
        return [
            (choice, math.log(cost.seconds(choice, s.problem, s.device) / taken))
            for s in part
            for choice, taken in s.seconds.items()
        ]


def regrets(part, constants):
    """For each problem, the time of the pick over the fastest choice's, and over the library's."""
    with mock.patch.dict(vars(cost), constants):
        picks = [
            min(s.seconds, key=lambda c, s=s: cost.seconds(c, s.problem, s.device)) for s in part
        ]
    return [
        (s.seconds[pick] / min(s.seconds.values()), s.seconds[pick] / s.seconds[Vendor()])
        for s, pick in zip(part, picks, strict=True)
    ]


def fitted(part):
    """Coordinate descent on the mean error and the time that the picks lose, to three digits."""
    first = {name: getattr(cost, name) for name in CONSTANTS}

    def loss(constants):
        drift = sum(abs(math.log(constants[name] / first[name])) for name in first)
        weighted = (
            abs(error) / (OPTIMISM if isinstance(choice, Vendor) and error < 0 else 1)
            for choice, error in errors(part, constants)
        )
        lost = (
            math.log(over_best) + CAUTION * max(math.log(over_library), 0)
            for over_best, over_library in regrets(part, constants)
        )
        return statistics.fmean(weighted) + statistics.fmean(lost) + PULL * drift

    best, least = first, loss(first)
    for step in STEPS:
        before = math.inf
        while least < before:
            before = least
            for name, factor in ((name, f) for name in first for f in (step, 1 / step)):
                moved = best | {name: float(f"{best[name] * factor:.3g}")}
                if (found := loss(moved)) < least:
                    best, least = moved, found
    return {name: value for name, value in best.items() if value != first[name]}


def report(part, constants):
    """The figures of one line of the table."""
    off = sorted(math.expm1(abs(error)) for _, error in errors(part, constants))
    over_best, over_library = zip(*regrets(part, constants), strict=True)
    return {
        "timings": len(off),
        "median error": statistics.median(off),
        "90th percentile": off[len(off) * 9 // 10],
        "pick/fastest": statistics.geometric_mean(over_best),
        "pick/library": statistics.geometric_mean(over_library),
        "worst/library": max(over_library),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, nargs="?", default=TIMINGS)
    every = list(samples(parser.parse_args().timings))
    parts = {
        name: [sample for sample in every if sample.is_held_out == is_held_out]
        for name, is_held_out in (("fitted", False), ("held out", True))
    }
    changes = fitted(parts["fitted"])
    for title, constants in (("The source's constants", {}), ("Fitted again", changes)):
        print(title)
        for name, part in parts.items():
            figures = (f"{key} {x:.3g}" for key, x in report(part, constants).items())
            print(f"  {name:9}{', '.join(figures)}")
    for name, value in changes.items():
        print(f"{name} = {value:g}  # from {getattr(cost, name):g}")


if __name__ == "__main__":
    main()
