"""Where the time of a call goes, with equal layers taken together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from braze.explain.report import CallReport, KernelReport, Report
from braze.explain.wording import folded, place, times


@dataclass(frozen=True)
class Share:
    name: str  # of the steps, with their number and their place
    steps: Sequence[KernelReport | CallReport]
    part: float  # of the time of all steps


def shares(report: Report) -> list[Share]:
    """The largest first. They are of the measured time if there is one, and else of the least."""
    is_measured = any(step.seconds for step in report.steps)

    def seconds(steps: Sequence[KernelReport | CallReport]) -> float:
        return sum(x.seconds or 0 if is_measured else x.least_seconds for x in steps)

    total = seconds(report.steps) or 1
    found = (
        Share(f"{times(len(steps))}{name}", steps, seconds(steps) / total)
        for (name,), steps in folded(report.steps, lambda step: (_name(step),)).items()
    )
    return sorted(found, key=lambda share: -share.part)


def _name(step: KernelReport | CallReport) -> str:
    phase = " (backward)" * (step.phase == "backward")
    if isinstance(step, CallReport):
        return f"{step.op}{phase} at {place(step.origin)}"
    return f"{step.name}{phase} at {place(step.origins[-1])}"
