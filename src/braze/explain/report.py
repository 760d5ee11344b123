"""The report that `braze.explain` returns, and its text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from braze.ir.graph import Origin
    from braze.ir.kernel import Refusal
    from braze.pipeline import Compiled


@dataclass(frozen=True)
class KernelReport:
    """One launch. Equal layers launch the same kernel, so a name can occur many times."""

    name: str
    source: str
    origins: tuple[Origin, ...]
    phase: str  # "inference", "forward" or "backward"


@dataclass(frozen=True)
class CallReport:
    """One op that runs in ATen or Python, or that splits CUDA graphs. Most have a `reason`."""

    origin: Origin
    phase: str
    reason: str | None

    @property
    def op(self) -> str:
        return self.origin.op


@dataclass(frozen=True)
class Report:
    kernels: tuple[KernelReport, ...]
    library_calls: tuple[CallReport, ...]
    fallbacks: tuple[CallReport, ...]
    refusals: tuple[Refusal, ...]
    partitions: int  # the runs of steps that CUDA graphs may record
    splits: tuple[CallReport, ...]  # where and why they end
    timings: dict[str, float]  # seconds by pass, over all graphs

    @staticmethod
    def of(graphs: Sequence[Compiled]) -> Report:
        from braze.ir.kernel import Launch  # a warm start imports this module, but no IR

        kernels, calls = [], []
        timings: dict[str, float] = defaultdict(float)
        for graph in graphs:
            phase = graph.phase.value
            for step in (step for plan in (graph.plan, *graph.bodies) for step in plan.all_steps):
                if isinstance(step, Launch):
                    listing = graph.listings[step]
                    kernels.append(
                        KernelReport(listing.code.name, listing.source, step.origins, phase)
                    )
                elif step.run is not None and step.unless is None:
                    calls.append(CallReport(step.origins[-1], phase, step.reason))
            for name, seconds in graph.timings.items():
                timings[name] += seconds
        plans = [(g.phase.value, plan) for g in graphs for plan in (g.plan, *g.bodies)]
        return Report(
            tuple(kernels),
            tuple(call for call in calls if call.reason is None),
            tuple(call for call in calls if call.reason is not None),
            tuple(refusal for _, plan in plans for refusal in plan.refusals),
            sum(len(plan.partitions) for _, plan in plans),
            tuple(CallReport(g.origin, phase, g.reason) for phase, p in plans for g in p.gaps),
            dict(timings),
        )

    def __str__(self) -> str:
        sections = {
            "Kernels": (
                f"{k.name} ({k.phase})"
                + "".join(f"\n      {o}" for o in dict.fromkeys(map(str, k.origins)))
                for k in self.kernels
            ),
            "Library calls": (str(call.origin) for call in self.library_calls),
            "Fallbacks": (f"{call.origin}\n      because {call.reason}" for call in self.fallbacks),
            "Not fused": (
                f"{r.first}\n      with {r.second}\n      because {r.reason}" for r in self.refusals
            ),
        }
        lines = [line for title, items in sections.items() for line in _section(title, items)]
        if self.partitions or self.splits:
            splits = (f"{split.origin}\n      because {split.reason}" for split in self.splits)
            lines += [f"CUDA graph partitions: {self.partitions}", *_section("Splits", splits)]
        spent = ", ".join(f"{name} {seconds:.2f}" for name, seconds in self.timings.items())
        return "\n".join([*lines, f"Seconds: {spent}"])


def _section(title: str, items: Iterable[str]) -> list[str]:
    counts = Counter(items)
    lines = [f"  {f'{n} x ' if n > 1 else ''}{item}" for item, n in counts.items()]
    return [f"{title}: {counts.total()}", *lines]
