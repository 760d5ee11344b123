"""Draws the field suite's table in docs/benchmarks.md as a chart. Needs matplotlib."""

import itertools
import json
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
IMAGE, HEADING, BASELINE = DOCS / "field.png", "## The field suite", "Inductor best"
COLOURS = {"braze": "tab:red", "Eager": "0.6"}


def call_times(page):
    """Microseconds by workload and engine, for the rows that have braze's and the baseline's."""
    lines = page.partition(HEADING)[2].partition("\n## ")[0].splitlines()
    table = itertools.takewhile(
        bool, itertools.dropwhile(lambda x: BASELINE + " |" not in x, lines)
    )
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table]
    calls = {
        row[0]: {
            engine: float(cell.replace(",", ""))
            for engine, cell in zip(rows[0], row, strict=True)
            if cell[:1].isdigit() and engine in (BASELINE, *COLOURS)
        }
        for row in rows[2:]
    }
    return {name: times for name, times in calls.items() if {BASELINE, "braze"} <= times.keys()}


def figures():
    return call_times((DOCS / "benchmarks.md").read_text())


def draw(calls):
    from matplotlib.figure import Figure

    def speed(times, engine):
        return times[BASELINE] / times[engine]

    names = sorted(calls, key=lambda name: -speed(calls[name], "braze"))
    engines = [e for e in COLOURS if any(e in times for times in calls.values())]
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
    axes.set_xlabel("Speed of a call, over Inductor's best mode (higher is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(IMAGE, dpi=100, metadata={"Description": json.dumps(calls)})  # a test reads it


if __name__ == "__main__":
    draw(figures())
