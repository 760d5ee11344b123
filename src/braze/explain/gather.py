"""From compiled graphs to a Report."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from braze.debug.provenance import working
from braze.explain.profile import Samples
from braze.explain.report import CallReport, KernelReport, Report
from braze.frontend.phases import Phase
from braze.hardware.costs import cost
from braze.ir.graph import Call
from braze.ir.kernel import Launch
from braze.ir.origin import Origin
from braze.memory.footprint import live_bytes
from braze.pipeline import Compiled


def gather(graphs: Sequence[Compiled], samples: Samples) -> Report:
    reports = [report_on(step, graph, samples) for graph in graphs for step in working(graph)]
    calls = [report for report in reports if isinstance(report, CallReport)]
    plans = [(graph.phase.value, plan) for graph in graphs for plan in graph.plans]
    timings: dict[str, float] = defaultdict(float)
    for name, seconds in (item for graph in graphs for item in graph.timings.items()):
        timings[name] += seconds
    return Report(
        kernels=tuple(report for report in reports if isinstance(report, KernelReport)),
        library_calls=tuple(call for call in calls if call.reason is None),
        fallbacks=tuple(call for call in calls if call.reason is not None),
        refusals=tuple(refusal for _, plan in plans for refusal in plan.refusals),
        partitions=sum(len(plan.partitions) for _, plan in plans),
        splits=tuple(CallReport(g.origin, phase, g.reason) for phase, p in plans for g in p.gaps),
        timings=dict(timings),
        choices=tuple(decision for _, plan in plans for decision in plan.decisions),
        peak_bytes=max((amount for graph in graphs for amount in memory(graph)), default=0),
        _graphs=tuple(graphs),
        _samples=samples,
    )


def memory(graph: Compiled) -> list[int]:
    return live_bytes(graph.plan, owns_inputs=graph.phase is Phase.BACKWARD)


def with_twins(origins: Sequence[Origin]) -> tuple[Origin, ...]:
    return tuple(each for origin in origins for each in (*origin.twins, origin))


def report_on(step: Launch | Call, graph: Compiled, samples: Samples) -> KernelReport | CallReport:
    least = cost(step)
    work: dict[str, Any] = {"bytes": least.bytes, "flops": least.flops, "_cost": least}
    if step in samples:
        seconds, (bandwidth, flops) = statistics.median(samples[step]), least.peaks
        work["seconds"] = seconds
        work["bandwidth_share"] = least.bytes / seconds / bandwidth
        work["flops_share"] = least.flops / seconds / flops
    if isinstance(step, Call):
        return CallReport(step.origins[-1], graph.phase.value, step.reason, **work)
    listing = graph.listings[step]
    name, schedule = listing.code.name, str(listing.code.schedule)
    origins = with_twins(step.origins)
    return KernelReport(name, listing.source, origins, graph.phase.value, schedule, **work)
