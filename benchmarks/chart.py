"""Draws the README's chart from the table of H100 calls in docs/benchmarks.md. Needs matplotlib."""

import itertools
import json
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
IMAGE = DOCS / "calls.png"
SECTION = "## Calls on an H100"
BASELINE = "Inductor default"
COLOURS = {"braze": "tab:red", "Inductor best": "tab:blue", "Eager": "0.6"}  # of those it has


def call_times():
    """Microseconds by workload and engine. An empty cell is left out."""
    lines = (DOCS / "benchmarks.md").read_text().partition(SECTION)[2].splitlines()
    table = itertools.takewhile(bool, itertools.dropwhile(lambda x: not x.startswith("|"), lines))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    return {
        row[0]: {
            engine: float(cell.replace(",", ""))
            for engine, cell in zip(header, row, strict=True)
            if cell and engine in (BASELINE, *COLOURS)
        }
        for row in rows
    }


def speed(times, engine):
    return times[BASELINE] / times[engine]


def draw(calls):
    from matplotlib.figure import Figure

    names = sorted(calls, key=lambda name: -speed(calls[name], "braze"))
    engines = [engine for engine in COLOURS if any(engine in times for times in calls.values())]
    height = 0.8 / len(engines)
    figure = Figure(figsize=(8, 1 + 0.27 * len(names)), layout="constrained")
    axes = figure.subplots()
    for k, engine in enumerate(engines):
        own = {row: calls[name] for row, name in enumerate(names) if engine in calls[name]}
        places = [row - 0.4 + (k + 0.5) * height for row in own]
        speeds = [speed(times, engine) for times in own.values()]
        bars = axes.barh(places, speeds, height, color=COLOURS[engine], label=engine)
        if engine == "braze":
            labels = [f"{times[engine]:,.0f} µs" for times in own.values()]
            axes.bar_label(bars, labels, padding=4, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--", label=BASELINE)
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.margins(x=0.1)
    axes.set_xlabel("Speed of a call on an H100, over Inductor's default mode (higher is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(IMAGE, dpi=100, metadata={"Description": json.dumps(calls)})  # a test reads it


if __name__ == "__main__":
    draw(call_times())
