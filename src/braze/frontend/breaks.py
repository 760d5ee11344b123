"""The graph breaks that Dynamo meets. It keeps them in two places, and neither has them all."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from braze.frontend import private
from braze.ir.origin import Origin

_utils = private.Module("torch._dynamo.utils")


@dataclass(frozen=True)
class Break:
    reason: str
    origin: Origin | None  # None where Dynamo gave up a whole function, and ran it uncompiled


@contextlib.contextmanager
def collected() -> Iterator[list[Break]]:
    """The list is filled when the block ends. A break within nested calls is in it once."""
    found: list[Break] = []
    earlier = None
    with private.optional("listing graph breaks"):
        earlier = len(_utils.graph_break_reasons.copy()), _counted()
    yield found
    if earlier is not None:
        located = [_located(x) for x in _utils.graph_break_reasons[earlier[0] :]]
        others = set(map(_headline, _counted() - earlier[1])) - {x.reason for x in located}
        found += [*dict.fromkeys(located), *(Break(reason, None) for reason in sorted(others))]


def _counted() -> Counter[str]:
    return Counter(_utils.counters.get("unimplemented"))


def _located(record: Any) -> Break:
    frames = (Origin("", "", x.filename, x.lineno, x.line or "") for x in record.user_stack[-1:])
    return Break(_headline(record.reason), next(frames, None))


def _headline(reason: str) -> str:
    """A branch has another name in each of Dynamo's two places."""
    is_branch = reason.startswith("generic_jump")
    return "Data-dependent branching" if is_branch else reason.partition("\n")[0]
