"""The dozen lines that a Report prints as."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from braze.explain.advice import advice
from braze.explain.report import GraphReport, Report
from braze.explain.shares import Share, shares
from braze.explain.wording import amount, duration, line, printable

MOST_STATES, MOST_BREAKS, MOST_SHARES, MOST_ADVICE = 2, 2, 3, 3  # lines


def summary(report: Report) -> list[str]:
    ranked = shares(report)
    lines = [*_graphs(report), *_time(report, ranked), *_changes(report, ranked)]
    return [printable(text.replace("\n", " ")) for text in lines]


def cache_state(graph: GraphReport) -> str:
    if graph.uncacheable:
        return f"never cached, because {graph.uncacheable}"
    if graph.cached:
        return "in the cache"
    return "not in the cache, which has nothing yet for this code, these sizes and these options"


def _graphs(report: Report) -> Iterator[str]:
    parts = {
        "graph": report.graphs,
        "break": report.breaks,
        "kernel": report.kernels,
        "library call": report.library_calls,
        "fallback": report.fallbacks,
    }
    counts = ", ".join(_counted(len(items), noun) for noun, items in parts.items())
    yield f"{counts}; peak memory {amount(report.peak_bytes)}"
    worst_first = sorted(report.graphs, key=lambda graph: (not graph.uncacheable, graph.cached))
    states = Counter(map(cache_state, worst_first))
    yield from _first([f"  {_counted(n, 'graph')} {x}" for x, n in states.items()], MOST_STATES)
    breaks = [
        f"  break at {line(x.origin)} ({x.reason})"
        if x.origin
        else f"  a function runs uncompiled ({x.reason})"
        for x in report.breaks
    ]
    yield from _first(breaks, MOST_BREAKS)


def _time(report: Report, ranked: Sequence[Share]) -> Iterator[str]:
    slowest = Counter(report.timings).most_common(MOST_SHARES)
    passes = ", ".join(f"{name} {seconds:.1f}" for name, seconds in slowest)
    yield f"Compiling took {sum(report.timings.values()):.1f} s ({passes})"
    if measured := sum(step.seconds or 0 for step in report.steps):
        yield f"The steps of a call take {duration(measured)}"
    elif ranked:
        yield "The time of a call, estimated from bytes and FLOPs (profile=True measures it)"
    yield from (f"  {share.part:4.0%} {share.name}" for share in ranked[:MOST_SHARES])


def _changes(report: Report, ranked: Sequence[Share]) -> Iterator[str]:
    best = advice(report, ranked)[:MOST_ADVICE]
    heading = "Worth changing" if best else "Nothing stands out to change"
    yield f"{heading} (report.details() lists every step)"
    yield from (f"  {k}. {text}" for k, text in enumerate(best, 1))


def _first(lines: list[str], most: int) -> list[str]:
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], f"{lines[most - 1]}, and {len(lines) - most} more"]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
