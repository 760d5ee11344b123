"""Kernel time of softmax and the norms over row widths, forward and backward, on a GPU.

Each point has about the same number of bfloat16 elements. All processes compile at once, and then
time their points one process at a time. The command fails if any result of braze's is wrong.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks import together
from benchmarks.accuracy import mismatches
from benchmarks.calls import ENGINES
from benchmarks.targets import SWEEP_LIMIT
from benchmarks.worker import PROFILED_CALLS, device_events, own_times

ELEMENTS = 1 << 26
WIDTHS = (64, 200, 511, 1024, 3001, 5120, 8192, 16384, 24000, 50257, 131072)
COMPARED = ("eager", "inductor", "braze")
# Each op with its number of parameters, and each direction with the copies of x that it moves.
OPS = {
    "softmax": (lambda x: x.softmax(-1), 0),
    "layer norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), 2),
    "RMS norm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), 1),
}
DIRECTIONS = {"forward": 2, "backward": 3}


def operands(op, width, dtype=torch.bfloat16):
    """The arguments, and an upstream gradient."""
    torch.manual_seed(0)
    shape = (ELEMENTS // width, width)
    shapes = [shape, *[(width,)] * OPS[op][1], shape]
    *args, upstream = (torch.randn(s, device="cuda").bfloat16().to(dtype) for s in shapes)
    return [x.requires_grad_() for x in args], upstream


def results(fn, args, upstream):
    output = fn(*args)
    return dict(enumerate([output.detach(), *torch.autograd.grad(output, args, upstream)]))


def compiled(op, width):
    fns = {}
    for engine in COMPARED:
        fns[engine] = ENGINES[engine](together.unshared(OPS[op][0]))
        results(fns[engine], *operands(op, width))
    torch.cuda.empty_cache()
    return fns


def timed(op, width, fns):
    args, upstream = operands(op, width)
    found = [results(fns[engine], args, upstream) for engine in ("braze", "eager")]
    exact = results(fns["eager"], *operands(op, width, torch.float32))
    wrong = list(mismatches(*found, exact, torch.bfloat16))
    points = {d: {"op": op, "direction": d, "width": width, "wrong": wrong} for d in DIRECTIONS}
    for engine, fn in fns.items():
        outputs = []
        calls = (
            lambda fn=fn, outputs=outputs: outputs.append(fn(*args)),
            lambda outputs=outputs: torch.autograd.grad(outputs.pop(), args, upstream),
        )
        for direction, call in zip(DIRECTIONS, calls, strict=True):
            total = sum(us for _, us in own_times(device_events(call)))
            points[direction][engine] = total / PROFILED_CALLS
    return list(points.values())


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.5), layout="constrained")
    grid = figure.subplots(len(DIRECTIONS), len(OPS), sharex=True, sharey=True)
    for axes, (direction, op) in zip(grid.flat, itertools.product(DIRECTIONS, OPS), strict=True):
        own = [row for row in rows if (row["op"], row["direction"]) == (op, direction)]
        terabytes = DIRECTIONS[direction] * ELEMENTS * 2 / 1e12
        for engine, colour in zip(COMPARED, ("0.6", "tab:blue", "tab:red"), strict=True):
            rates = [terabytes / (row[engine] / 1e6) for row in own]
            axes.semilogx([row["width"] for row in own], rates, ".-", color=colour, label=engine)
        axes.set(title=f"{op}, {direction}", xlabel="width", ylabel="TB/s")
        axes.label_outer()
    grid[0, 0].set_ylim(bottom=0)
    grid[0, 0].legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.widths", description=__doc__)
    parser.add_argument("json", type=Path, help="the file of JSON lines to save results in")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    parser.add_argument("--show", action="store_true", help="print saved results; run nothing")
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help="needs matplotlib")
    settings = parser.parse_args()
    if not settings.show:
        if not torch.cuda.is_available():
            parser.error("torch sees no CUDA device")
        points = list(itertools.product(OPS, WIDTHS))
        together.measure(points, compiled, timed, settings.jobs, settings.json)
    rows = list(map(json.loads, settings.json.read_text().splitlines()))
    rows.sort(key=lambda row: (row["op"], row["direction"], row["width"]))
    print(f"{'microseconds':29}{''.join(f'{engine:>10}' for engine in COMPARED)}  braze / best")
    for row in rows:
        ratio = row["braze"] / min(row["eager"], row["inductor"])
        verdict = "; ".join(row["wrong"]) or "missed" * (ratio > SWEEP_LIMIT)
        times = "".join(f"{row[engine]:10.1f}" for engine in COMPARED)
        print(f"{row['op']:12}{row['direction']:10}{row['width']:7}{times}  {ratio:.2f} {verdict}")
    if settings.plot:
        plot(rows, settings.plot)
    return int(any(row["wrong"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
