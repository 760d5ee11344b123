"""What is worth changing. A rule gives sentences, each with the part of the time at stake."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from braze.explain.report import CallReport, Report
from braze.explain.shares import Share
from braze.explain.wording import place

Advice = Iterator[tuple[float, str]]

LARGE = 0.1  # the part of the time from which steps are worth speeding up
SHORT = 20e-6  # seconds; a shorter step is bound by its launch, whatever its schedule
FAR, NEAR = 0.3, 0.7  # from the device's peak
# These cost time outside the steps, which the report does not measure.
BREAK, SPLIT, UNCACHED = 1.0, 0.3, 0.1


def advice(report: Report, shares: Sequence[Share]) -> list[str]:
    """What promises most comes first. Each rule has its say before any speaks twice."""
    rules = (_breaks, _splits, _uncached, _fallbacks, _far_from_peak, _bandwidth)
    ranked = (sorted(dict.fromkeys(rule(report, shares)), key=lambda x: -x[0]) for rule in rules)
    turns = [(turn, -stake, text) for own in ranked for turn, (stake, text) in enumerate(own)]
    return [text for *_, text in sorted(turns)]


def _breaks(report: Report, shares: Sequence[Share]) -> Advice:
    for x in report.breaks:
        if x.origin is None:
            yield 2 * BREAK, "Find the function that runs uncompiled, with TORCH_LOGS=graph_breaks."
        else:
            yield (
                BREAK,
                f"Remove the break at {place(x.origin)}. With fullgraph=True, torch says how.",
            )


def _splits(report: Report, shares: Sequence[Share]) -> Advice:
    for x in report.splits:
        yield SPLIT, f"Avoid {x.op} at {place(x.origin)}. It splits CUDA graphs because {x.reason}."


def _uncached(report: Report, shares: Sequence[Share]) -> Advice:
    for graph in report.graphs:
        if graph.uncacheable:
            yield UNCACHED, f"Make the graph cacheable. It is not, because {graph.uncacheable}."


def _fallbacks(report: Report, shares: Sequence[Share]) -> Advice:
    for x in shares:
        if isinstance(step := x.steps[0], CallReport) and step.reason:
            yield x.part, f"Replace {x.name}. It runs in ATen, unfused, because {step.reason}."


def _far_from_peak(report: Report, shares: Sequence[Share]) -> Advice:
    tunable = {choice.origin for choice in report.choices}
    for x in () if report.options.autotune else shares:
        step = x.steps[0]
        is_tunable = not isinstance(step, CallReport) or step.origin in tunable
        if is_tunable and (peak := max(_of_peaks(x), default=1)) < FAR:
            yield (
                x.part * (1 - peak),
                f'Try mode="max-autotune": {x.name} reaches {peak:.0%} of peak.',
            )


def _bandwidth(report: Report, shares: Sequence[Share]) -> Advice:
    for x in shares:
        if (peaks := _of_peaks(x)) and peaks[0] > NEAR:
            yield (
                x.part / 2,
                f"Use a narrower dtype in {x.name}: only fewer bytes will speed it up.",
            )


def _of_peaks(share: Share) -> tuple[float, ...]:
    """The slowest step's shares of the peak bandwidth and FLOP/s, unless it hardly counts."""
    step = max(share.steps, key=lambda step: step.seconds or 0)
    if share.part < LARGE or (step.seconds or 0) < SHORT:
        return ()
    return step.bandwidth_share or 0, step.flops_share or 0
