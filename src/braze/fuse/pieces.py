"""Has a concatenation written in place by whatever computes each of its pieces."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from braze.ir.expr import Value
from braze.ir.graph import Call, Graph, Join, Stage, Window

SELECTED_PIECES = 8  # choosing among more than this for each element is slow


def write_pieces_in_place(graph: Graph) -> Graph:
    """Pointwise producers are better inlined into one stage that chooses among the pieces.

    A producer that ends a reduction cannot be, and would read its rows a second time.
    """
    calls = [step for step in graph.steps if isinstance(step, Call)]
    stored = graph.interface.returned.union(*(call.reads for call in calls))
    reduced: set[Value] = set()
    steps: list[Stage | Call] = []
    for step in graph.steps:
        if isinstance(step, Stage):
            out, follows = step.store.out, not reduced.isdisjoint(step.reads)
            if len(step.pieces) > SELECTED_PIECES or (step.pieces and follows and out in stored):
                steps += _in_pieces(step)
                continue
            if step.folded or follows:
                reduced.add(out)
        steps.append(step)
    return replace(graph, steps=tuple(steps))


def _in_pieces(stage: Stage) -> Iterator[Stage | Call]:
    whole = stage.store.out
    kind = (whole.shape, whole.dtype, whole.device)
    parts = [Value(f"{whole.name}.{k}", *kind) for k in range(len(stage.pieces))]
    for part, piece in zip(parts, stage.pieces, strict=True):
        yield Stage(replace(piece, out=part), stage.origins)
    windows = tuple(Window(part, (), ()) for part in parts)
    yield Join(None, windows, (), stage.origins, given=(Window(whole, (), ()),))
