"""Draws memory-bound patterns from a seed, and lists those that are furthest from the roofline.

All processes compile and check their patterns at once, and then time them one process at a time.
The command fails if any result is wrong.
"""

import argparse
import collections
import functools
import inspect
import json
import random
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import roofline, timing, together
from benchmarks.accuracy import mismatches
from benchmarks.patterns import KINDS, Draw
from benchmarks.worker import PROFILED_CALLS, device_events, own_times

MEDIAN_TARGET, WORST_TARGET = 0.9, 0.6  # shares of the bandwidth of a copy
DYNAMIC = 0.15  # the share of patterns that are compiled for any sizes
LISTED = 25
CPU_SECONDS = 0.02


@dataclass
class Pattern:
    kind: str
    fn: object
    args: list
    has_gradients: bool
    is_dynamic: bool

    def __str__(self):
        x = self.args[0]
        words = [self.kind, str(x.dtype).removeprefix("torch."), "x".join(map(str, x.shape))]
        words += [f"strides {','.join(map(str, x.stride()))}"] * (not x.is_contiguous())
        return " ".join(words + ["dynamic"] * self.is_dynamic + ["+grad"] * self.has_gradients)


def drawn(seed, number, least_bytes, device):
    """Each run of as many patterns as there are kinds has every kind once."""
    turn, place = divmod(number, len(KINDS))
    name = random.Random(f"{seed} turn {turn}").sample(sorted(KINDS), len(KINDS))[place]
    draw = Draw(f"{seed} {number}", least_bytes, device)
    torch.manual_seed(number)
    fn, *args = KINDS[name].make(draw)
    has_gradients = draw.random() < 0.5 and KINDS[name].has_gradients
    args = [x.requires_grad_(has_gradients and x.is_floating_point()) for x in args]
    return Pattern(name, fn, args, has_gradients, draw.random() < DYNAMIC)


def results(fn, args, upstream):
    """The outputs, and then the gradients for those of the outputs in `upstream`."""
    outputs = tree_leaves(fn(*args))
    if not upstream:
        return outputs
    roots, leaves = ([x for x in each if x.requires_grad] for each in (outputs, args))
    gradients = torch.autograd.grad(roots, leaves, upstream, allow_unused=True)
    return [x.detach() for x in (*outputs, *gradients) if x is not None]


def upstream_of(fn, args):
    return [torch.randn_like(x) for x in tree_leaves(fn(*args)) if x.requires_grad]


def fewest_bytes(pattern, upstream, found):
    """Each operand and result crosses memory once. The backward pass also reads the inputs again,
    or what eager saves if that is less."""
    kind, args, saved = KINDS[pattern.kind], pattern.args, {}

    def note(x):
        saved[x.data_ptr()] = x.nbytes

    def distinct(tensors):
        return sum({x.data_ptr(): x.nbytes for x in tensors}.values())

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        pattern.fn(*args)
    again = min(sum(saved.values()), distinct(args), kind.saves * args[0].nbytes)
    written = distinct([*upstream, *found]) - distinct(upstream)  # a gradient may just be passed on
    return (distinct([*args, *upstream]) + again) * kind.sweeps + written


def errors(pattern, upstream, found):
    """How `found` is further than eager from the same function in a wider dtype."""
    fn, dtype = pattern.fn, pattern.args[0].dtype
    if "kept" in inspect.signature(fn).parameters:
        fn = functools.partial(fn, kept=next(x for x in found if x.dtype is torch.bool))
    wide = torch.float64 if dtype is torch.float32 else torch.float32

    def widened(tensors):
        return [x.to(wide) if x.is_floating_point() else x for x in tensors]

    def named(tensors):
        return {k: x if x.is_floating_point() else x.float() for k, x in enumerate(tensors)}

    exact = results(fn, widened(pattern.args), widened(upstream))
    eager = results(fn, pattern.args, upstream)
    return list(mismatches(named(found), named(eager), named(exact), dtype))


def checked(pattern, fn):
    upstream = upstream_of(fn, pattern.args)
    found = results(fn, pattern.args, upstream)
    return {
        "bytes": fewest_bytes(pattern, upstream, found),
        "wrong": errors(pattern, upstream, found),
    }


def compiled(*point):
    """The function, or None if it fails, and what is known of the pattern before it is timed."""
    pattern = drawn(*point)
    row = {"number": point[1], "kind": pattern.kind, "pattern": str(pattern)}
    fn = torch.compile(
        together.unshared(pattern.fn), backend="braze", fullgraph=True, dynamic=pattern.is_dynamic
    )
    try:
        row |= checked(pattern, fn)
    except Exception as error:  # a finding like any other, so the sweep goes on
        fn, row["wrong"] = None, [f"{type(error).__name__}: {error}"]
    torch.cuda.empty_cache()
    return fn, row


def kernel_times(call, device):
    """Microseconds by the name of a kernel. On a CPU the whole call stands for its kernels."""
    call()
    if device == "cpu":
        return {"call": min(timing.rounds_us(call, device, CPU_SECONDS))}
    times = collections.Counter()
    for event, us in own_times(device_events(call)):
        times[event.name] += us / PROFILED_CALLS
    return dict(times)


copy_rate = functools.cache(roofline.copy_rate)


def timed(seed, number, least_bytes, device, known):
    fn, row = known
    if fn is None:
        return [row | {"share": 0}]
    args = drawn(seed, number, least_bytes, device).args
    kernels = kernel_times(functools.partial(results, fn, args, upstream_of(fn, args)), device)
    us, rate = sum(kernels.values()), copy_rate(device)
    share = row["bytes"] / rate * 1e6 / us
    return [row | {"share": share, "us": us, "copy_rate": rate, "kernels": kernels}]


def report(rows):
    rows = sorted(rows, key=lambda row: row["share"])
    yield "share of copy bandwidth, microseconds, kernels, number, pattern"
    for row in rows[:LISTED]:
        figures = f"{row['share']:5.0%}{row.get('us', 0):8.0f}{len(row.get('kernels', ())):3}"
        yield f"{figures}{row['number']:5}  {row['pattern']}"
    yield from (f"WRONG {x['number']} {x['pattern']}: {why}" for x in rows for why in x["wrong"])
    median, worst = statistics.median(row["share"] for row in rows), rows[0]["share"]
    under = sum(row["share"] < WORST_TARGET for row in rows)
    verdicts = ["met" if met else "missed" for met in (median >= MEDIAN_TARGET, not under)]
    yield f"median of {len(rows)}: {median:.0%} (target {MEDIAN_TARGET:.0%}, {verdicts[0]})"
    yield f"worst: {worst:.0%}, with {under} under {WORST_TARGET:.0%} (target none, {verdicts[1]})"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("json", type=Path, help="the file of JSON lines to save results in")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200, help="patterns to draw")
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="just these of them")
    parser.add_argument("--mb", type=float, default=64, help="the least size of the first operand")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    parser.add_argument("--show", action="store_true", help="print saved results; run nothing")
    settings = parser.parse_args()
    if not settings.show:
        if settings.device == "cuda" and not torch.cuda.is_available():
            parser.error("torch sees no CUDA device; pass --device cpu")
        numbers, size = settings.only or range(settings.count), int(settings.mb * 2**20)
        points = [(settings.seed, number, size, settings.device) for number in numbers]
        together.measure(points, compiled, timed, settings.jobs, settings.json, settings.device)
    rows = list(map(json.loads, settings.json.read_text().splitlines()))
    print(*report(rows), sep="\n")
    return int(any(row["wrong"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
