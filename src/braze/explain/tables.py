"""The details of a Report. What comes from the user goes in as `Text`, which is never markup."""

from __future__ import annotations

import dataclasses
import io
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from braze.explain.report import CallReport, KernelReport, Report, Work
from braze.explain.summary import cache_state
from braze.explain.wording import amount, duration, folded, line, printable, times
from braze.ir.origin import Origin

W = TypeVar("W", bound=Work)

WIDTH = 120  # where there is no terminal
MOST_OPS, MOST_LINES = 12, 6  # of one kernel


def plain(report: Report) -> str:
    """Only tables are wrapped, so that the lines of a note can be searched for."""
    width = max(shutil.get_terminal_size((WIDTH, 0)).columns, 80)
    console = Console(file=io.StringIO(), width=width, force_jupyter=False)
    rendered = console.render_lines(Group(*_all_steps(report)), pad=False)
    lines = ["".join(part.text for part in row).rstrip() for row in rendered]
    return "\n".join([*lines, *map(printable, _notes(report))]).strip("\n")


def _all_steps(report: Report) -> Iterator[RenderableType]:
    yield from _steps("Kernels", ("Kernel", "Ops", "Lines"), report.kernels, _kernel)
    yield from _steps("Library calls", ("Op", "Line"), report.library_calls, _call)
    yield from _steps("Fallbacks", ("Op", "Line"), report.fallbacks, _call)


def _notes(report: Report) -> Iterator[str]:
    for title, items in remarks(report).items():
        yield title
        for (item,), equal in folded(items, lambda item: (item,)).items():
            yield f"  {times(len(equal))}{item}".replace("\n", "\n      ")


def remarks(report: Report) -> dict[str, list[str]]:
    """All that is not a step, by heading."""
    found = {
        f"Graphs: {len(report.graphs)}": [
            f"{' and '.join(x.phases)}: {cache_state(x)}" for x in report.graphs
        ],
        f"Graph breaks: {len(report.breaks)}": [
            f"{line(x.origin) if x.origin else 'a function runs uncompiled'}\n{x.reason}"
            for x in report.breaks
        ],
        f"Not fused: {len(report.refusals)}": [
            f"{_op_at(x.first)}\nwith {_op_at(x.second)}\nbecause {x.reason}"
            for x in report.refusals
        ],
        f"Tuning choices: {len(report.choices)}": [
            f"{x.problem} at {line(x.origin)}\nruns as {_choice(x.winner)}, "
            f"of {len(x.candidates)} considered"
            for x in report.choices
        ],
    }
    if report.partitions or report.splits:
        found[f"CUDA graph partitions: {report.partitions}"] = [
            f"split at {_op_at(x.origin)}\nbecause {x.reason}" for x in report.splits
        ]
    found[f"Peak memory: {amount(report.peak_bytes)}"] = []
    spent = [
        f"{name} {seconds:.2f}" for name, seconds in report.timings.items() if seconds >= 0.005
    ]
    found[f"Compile time: {sum(report.timings.values()):.2f} s"] = [", ".join(spent)] * bool(spent)
    return found


def _steps(
    title: str, headings: Sequence[str], steps: Sequence[W], cells: Callable[[W], tuple[str, ...]]
) -> Iterator[RenderableType]:
    """Equal steps share a row, which has their median time."""
    timed = [step.seconds for step in steps if step.seconds is not None]
    yield _text(f"{title}: {len(steps)}" + (f", in {duration(sum(timed))}" if timed else ""))
    if not steps:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("", justify="right", no_wrap=True)
    for heading in headings:
        table.add_column(heading, overflow="fold", max_width=24 if heading == "Ops" else None)
    for heading in ("Bytes", "Time", "Of peak")[: 3 if timed else 1]:
        table.add_column(heading, justify="right", no_wrap=True)
    for own, equal in folded(steps, lambda step: (*cells(step), amount(step.bytes))).items():
        row = (times(len(equal)), *own, *(_measured(equal) if timed else ()))
        table.add_row(*map(_text, row))
    yield from (table, Text())


def _measured(steps: Sequence[Work]) -> tuple[str, str]:
    ran = sorted((x for x in steps if x.seconds is not None), key=lambda x: x.seconds or 0)
    if not ran:
        return "not run", ""
    step = ran[len(ran) // 2]
    shares = ((step.bandwidth_share or 0, "bandwidth"), (step.flops_share or 0, "FLOP/s"))
    return duration(step.seconds or 0), "{:.0%} {}".format(*max(shares))


def _kernel(kernel: KernelReport) -> tuple[str, ...]:
    ops = _some((origin.short_op for origin in kernel.origins), MOST_OPS)
    lines = _some(map(line, sorted(kernel.origins, key=lambda x: (x.file, x.line))), MOST_LINES)
    return f"{kernel.name}\n{kernel.phase}; {kernel.schedule}", " ".join(ops), "\n".join(lines)


def _call(call: CallReport) -> tuple[str, ...]:
    why = f"\nbecause {call.reason}" if call.reason else ""
    return f"{call.op} ({call.phase})", line(call.origin) + why


def _some(items: Iterable[str], most: int) -> list[str]:
    distinct = list(dict.fromkeys(items))
    return distinct[:most] + [f"and {len(distinct) - most} more"] * (len(distinct) > most)


def _op_at(origin: Origin) -> str:
    return f"{origin.op} at {line(origin)}"


def _choice(choice: object) -> str:
    """Without the fields that have their defaults."""
    assert dataclasses.is_dataclass(choice)
    values = ((x, getattr(choice, x.name)) for x in dataclasses.fields(choice))
    own = (f"{x.name}={getattr(v, '__name__', v)}" for x, v in values if v != x.default)
    return f"{type(choice).__name__}({', '.join(own)})"


def _text(text: str) -> Text:
    return Text(printable(text))
