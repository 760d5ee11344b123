"""A Report as one HTML page. All of the user's text travels as JSON, and is shown as text."""

from __future__ import annotations

import json
import linecache
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from braze.debug.printing import statement
from braze.debug.provenance import aten_nodes, links, working
from braze.explain.gather import memory, report_on
from braze.explain.profile import Samples
from braze.explain.report import Report
from braze.explain.summary import summary
from braze.explain.tables import remarks
from braze.frontend import origins
from braze.hardware.costs import cost
from braze.ir.plan import Dispatch
from braze.pipeline import Compiled

CONTEXT = 3  # lines of source that are shown around each one that made a node

_SHOWN = ("bytes", "flops", "seconds", "bandwidth_share", "flops_share", "schedule", "reason")


def page(report: Report, graphs: Sequence[Compiled], samples: Samples) -> str:
    data = {
        "graphs": [_graph(graph, samples) for graph in graphs],
        "files": _files(graphs),
        "remarks": {"Summary": summary(report), **remarks(report)},
    }
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    html, style, script = (
        Path(__file__).with_suffix(suffix).read_text(encoding="utf-8")
        for suffix in (".html", ".css", ".js")
    )
    return html.replace("/*STYLE*/", style).replace("/*SCRIPT*/", script).replace("/*DATA*/", text)


def _graph(graph: Compiled, samples: Samples) -> dict[str, Any]:
    index, sources = links(graph)
    for entry, node in zip(index["nodes"], aten_nodes(graph.module), strict=True):
        entry["text"] = statement(node).replace("torch.ops.", "").replace('"', "")
    positions = {step: k for k, step in enumerate(working(graph))}
    for entry, step in zip(index["steps"], positions, strict=True):
        facts = vars(report_on(step, graph, samples))
        entry.update({name: facts.get(name) for name in _SHOWN}, peaks=cost(step).peaks)
    firsts = (s.cases[0][0] if isinstance(s, Dispatch) else s for s in graph.plan.steps)
    timeline = list(zip(memory(graph), map(positions.get, firsts), strict=True))
    return {**index, "sources": sources, "memory": timeline}


def _files(graphs: Iterable[Compiled]) -> dict[str, list[tuple[int, str]]]:
    """A line that cannot be read any more has the text that tracing saw."""
    nodes = (node for graph in graphs for node in aten_nodes(graph.module))
    places = (x for own in map(origins.origin, nodes) for x in (own, *own.twins) if x.file)
    files: dict[str, dict[int, str]] = {}
    for (file, line), text in {(x.file, x.line): x.text for x in places}.items():
        lines = files.setdefault(file, {})
        for near in range(line - CONTEXT, line + CONTEXT + 1):
            if found := linecache.getline(file, near):
                lines[near] = found.rstrip()
        lines.setdefault(line, text)
    return {file: sorted(lines.items()) for file, lines in files.items()}
