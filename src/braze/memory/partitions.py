"""Cuts a placed plan into the partitions that CUDA graphs may record. Linear in its steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from braze import sizes
from braze.frontend import capturable, collectives, constraints
from braze.ir.expr import Value
from braze.ir.graph import Call, Number, Window
from braze.ir.kernel import Launch
from braze.ir.partition import Gap, Partition
from braze.ir.plan import Arena, Dispatch, Plan
from braze.memory import pace
from braze.memory.footprint import Footprint
from braze.memory.pace import BYTES_PER_LAUNCH, BYTES_PER_REPLAY
from braze.options import Options
from braze.targets.protocol import Targets

# Library results up to these sizes are recorded even if the host has time to spare.
SMALL_COPY = BYTES_PER_LAUNCH // 2  # the GPU copies this while the host launches one kernel
SMALL_TEMPORARY = 2 * BYTES_PER_LAUNCH
LONG_LIFE = 16  # steps; a small result that lives longer is copied, to keep its unit short

_ESCAPES = "a library allocates its result, which outlives the partition"
_LARGE = "a library allocates its large result, and the host has the time to call it"
_PEAK = "holding the earlier steps' storage any longer would raise the peak of memory"
_APART = "not all of the graph's collectives can be recorded along with their waits"
_BUSY = "the steps from here on keep the GPU busy anyway"


def can_record(device: torch.device, targets: Targets) -> bool:
    return device.type == "cuda" and not targets(device).is_hosted


def draw_seeds_first(plan: Plan, targets: Targets) -> Plan:
    """No CUDA graph holds the drawing of a seed, so it moves ahead of the kernels around it.

    It passes no step that has an effect or decides a size.
    """
    steps: list[Launch | Call] = []
    start = 0  # of the latest steps that may be passed
    for step in plan.steps:
        is_seed = isinstance(step, Call) and step.ordered and step.lets_go and not step.operands
        position = start if is_seed and can_record(_device(step), targets) else len(steps)
        steps.insert(position, step)
        if isinstance(step, Call) and (step.ordered or step.barrier):
            start = position + 1
    return plan if tuple(steps) == plan.steps else replace(plan, steps=tuple(steps))


def partition(plan: Plan, targets: Targets, options: Options, owns_inputs: bool) -> Plan:
    if not options.cuda_graphs:
        return plan
    devices = {value.device for step in plan.steps for value in step.writes}
    gpus = {device for device in devices if can_record(device, targets)}
    if not gpus:
        return plan
    used = plan.interface.returned.union(*(step.reads for step in plan.steps))
    obstacles = (_obstacle(step, gpus, used, options) for step in plan.steps)
    reasons = {k: reason for k, reason in enumerate(obstacles) if reason}
    ends, copied = _unit_ends(plan, reasons)
    if apart := _collectives_left_out(plan, reasons):
        reasons |= apart
        ends, copied = _unit_ends(plan, reasons)
    footprint, lags = Footprint(plan, gpus, copied, owns_inputs), pace.lags_of_the_call(plan)
    partitions = []
    for run in _runs(plan, ends, reasons):
        if not _outlasts_a_replay(work := _work(plan, run)):
            continue
        # A burst of small steps starves the GPU too, if nothing is queued before it.
        lag = sizes.maximum(lags[run[0].start], pace.lag(plan, work))
        if sizes.bounds(lag)[1] <= 0:
            reasons[run[0].start] = _BUSY
            continue
        for units in _within_memory(run, footprint, reasons):
            if _outlasts_a_replay(work := _work(plan, units)):
                results = frozenset(value for step in work for value in library_results(step))
                inner, device = results - copied, _device(work[0])
                partitions.append(Partition(units, inner, results & copied, device, lag))
    gaps = (Gap(plan.steps[k].origins[-1], reasons[k]) for k in sorted(reasons))
    return replace(plan, partitions=tuple(partitions), gaps=tuple(gaps))


def _obstacle(
    step: Launch | Call, gpus: set[torch.device], used: frozenset[Value], options: Options
) -> str | None:
    """Why no CUDA graph can hold `step`."""
    if isinstance(step, Dispatch):
        found = (_obstacle(inner, gpus, used, options) for case in step.cases for inner in case)
        return next(filter(None, found), None)
    devices = {v.device for v in (*step.reads, *(v for v in step.writes if v in used))}
    if isinstance(step, Call):
        if step.control is not None:
            return "it is control flow"
        if step.reads_bits:
            return "it reads a number from the CPU's memory"
        if any(isinstance(port, Number) for port in step.results):
            return "it learns a size or a number at run time"
        if step.unless is not None:
            return "it checks a size at run time"
    if len(devices) > 1:
        return "it moves data between devices"
    if devices - gpus:
        return "it runs on the CPU"
    if isinstance(step, Launch) or step.run is None:
        return None
    return capturable.obstacle(step, options.capturable_ops) if devices else "it runs in Python"


def _collectives_left_out(plan: Plan, reasons: dict[int, str]) -> dict[int, str]:
    """A collective's result is never copied, so its unit reaches to its wait, or it has a reason.

    One that is left out may stand between another and its wait, so then all of them are.
    """
    found = [k for k, s in enumerate(plan.steps) if collectives.starts(s) or collectives.waits(s)]
    if reasons.keys().isdisjoint(found) and collectives.are_paired(plan.steps):
        return {}
    return {k: _APART for k in found if k not in reasons}


def library_results(step: Launch | Call) -> list[Value]:
    ports = step.results if isinstance(step, Call) and not step.renames else ()
    return [port.value for port in ports if isinstance(port, Window)]


def _unit_ends(plan: Plan, reasons: dict[int, str]) -> tuple[dict[int, int], set[Value]]:
    """For each step that can be recorded, the end of the steps that use what its library allocates.

    A replay would overwrite that storage, so it must die before the next step that has a reason.
    Otherwise it is among the results to copy, or the call gets a reason too.
    """
    deaths: dict[Value | Arena, int] = {x: k for k, freed in plan.frees.items() for x in freed}
    renamed = {plan.home(s.reads[0]) for s in plan.steps if isinstance(s, Call) and s.renames}
    largest = pace.largest_result_to_record(plan)
    ends, copied, limit = {}, set(), len(plan.steps)
    for k, step in reversed(list(enumerate(plan.steps))):
        lasts = {value: deaths.get(value, limit) for value in library_results(step)}
        escaping = {value for value, last in lasts.items() if last >= limit or value in renamed}
        if not all(_can_copy(step, value, max(largest, SMALL_COPY)) for value in escaping):
            reasons.setdefault(k, _ESCAPES)
        elif any(value.bytes > max(largest, SMALL_TEMPORARY) for value in lasts):
            reasons.setdefault(k, _LARGE)
        if k in reasons:
            limit = k
            continue
        lasting = (value for value, last in lasts.items() if last > k + LONG_LIFE)
        escaping.update(value for value in lasting if _can_copy(step, value, SMALL_COPY))
        ends[k] = 1 + max((lasts[value] for value in lasts.keys() - escaping), default=k)
        copied |= escaping
    return ends, copied


def _can_copy(call: Launch | Call, result: Value, most_bytes: int) -> bool:
    """A view must stay one, and a result that was traced as empty may not be."""
    assert isinstance(call, Call)
    is_view = call.aliases and not constraints.is_custom(getattr(call.run, "target", None))
    is_view &= not collectives.waits(call)  # of a result that nothing else reads
    is_whole = all(sizes.proves_le(1, extent) for extent in result.shape)
    is_known = is_whole or (0 in result.shape and capturable.has_placeholders(call))
    return is_known and not is_view and result.bytes <= most_bytes


def _units(ends: dict[int, int]) -> Iterator[range]:
    start = stop = 0
    for k in sorted(ends):
        if k >= stop:
            start = k
        stop = max(stop, ends[k])
        if stop == k + 1:
            yield range(start, stop)


def _runs(plan: Plan, ends: dict[int, int], reasons: dict[int, str]) -> list[list[range]]:
    """Units in a row on one device."""
    runs: list[list[range]] = []
    before = None
    for unit in _units(ends):
        devices = {_device(plan.steps[k]) for k in unit}
        if len(devices) > 1:
            reasons[unit.start] = "its result waits for steps on another device"
            continue
        if before != (unit.start, devices):
            runs.append([])
        runs[-1].append(unit)
        before = (unit.stop, devices)
    return runs


def _within_memory(
    run: Sequence[range], footprint: Footprint, reasons: dict[int, str]
) -> Iterator[tuple[range, ...]]:
    units: list[range] = []
    for unit in run:
        if units and not footprint.allows(units[0].start, unit):
            reasons[unit.start] = _PEAK
            yield tuple(units)
            units = []
        if units or footprint.allows(unit.start, unit):
            units.append(unit)
        else:
            reasons[unit.start] = _PEAK
    if units:
        yield tuple(units)


def _device(step: Launch | Call) -> torch.device:
    return (*step.reads, *step.writes)[0].device


def _work(plan: Plan, units: Sequence[range]) -> list[Launch | Call]:
    """The steps that launch something."""
    steps = plan.steps[units[0].start : units[-1].stop]
    return [step for step in steps if isinstance(step, Launch | Dispatch) or step.run is not None]


def _outlasts_a_replay(work: Sequence[Launch | Call]) -> bool:
    return sum(map(pace.host_time, work)) > BYTES_PER_REPLAY
