"""The steps that launch one kernel, or one pack."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from braze import sizes
from braze.gpu import table
from braze.ir.kernel import Launch, Plan
from braze.ir.program import Step
from braze.ir.tile import Schedule
from braze.runtime.catalogue import Catalogue, Listing
from braze.runtime.emitter import Emitter
from braze.runtime.tensors import Tensors
from braze.sizes import Leaf, Size
from braze.tile.anonymise import Binding, anonymise
from braze.tile.outline import shared
from braze.tile.packing import bind_member


def emit_launch(
    launch: Launch, plan: Plan, catalogue: Catalogue, tensors: Tensors, out: Emitter
) -> Listing:
    if len(launch.kernels) == 1:
        bindings = [anonymise(launch.kernel, plan.home)]
    else:
        bindings = shared(list(map(bind_member, launch.kernels)))
    listing = catalogue.listing(bindings[0], launch.origins)
    schedule = listing.code.schedule
    for value in launch.writes:
        tensors.allocate(value)
    variant = out.size(0)
    if listing.conditions is not None:
        homes = (value for binding in bindings for value in binding.buffers.values())
        unknown = [tensors.address(home) for home in homes if tensors.is_foreign(home)]
        variant = listing.conditions.select(out, list(map(_mapping, bindings)), unknown)

    programs = out.size(0)
    words: list[int] = []
    for binding in bindings:
        numbers = (*binding.symbols.values(), *binding.scalars.values())
        words += (
            programs,
            *map(tensors.address, binding.buffers.values()),
            *map(out.size, numbers),
        )
        own = out.size(_programs(schedule, binding))
        programs = own if binding is bindings[0] else out.combine(Step.ADD, [programs, own])
    largest = max(bindings, key=lambda binding: sizes.hint(_programs(schedule, binding)))
    grain = out.size(sizes.substitute(schedule.grain, _mapping(largest)))
    head = (Step.LAUNCH, listing.first, variant, programs, grain)
    if not listing.code.packed:
        out.emit(*head, *words[1:])
        return listing
    slot, address = tensors.scratch(8 * len(words), launch.device)
    _write_table(out, catalogue, launch.device, address, words)
    out.emit(*head, address, out.size(len(bindings)))
    out.emit(Step.FREE, slot)
    return listing


def _mapping(binding: Binding) -> dict[Leaf, Size]:
    return dict(binding.symbols.items())


def _programs(schedule: Schedule, binding: Binding) -> Size:
    """A grid may be rounded up to one block, but a kernel with nothing to store must not run."""
    kernel = schedule.kernel
    exists = [sizes.minimum(axis.extent, 1) for axis in kernel.rows if not kernel.crossing]
    return sizes.substitute(schedule.programs * sizes.product(exists), _mapping(binding))


def _write_table(
    out: Emitter, catalogue: Catalogue, device: torch.device, address: int, words: Sequence[int]
) -> None:
    for start in range(0, len(words), table.CAPACITIES[-1]):
        part = words[start : start + table.CAPACITIES[-1]]
        capacity = min(n for n in table.CAPACITIES if n >= len(part))
        writer = -1 if device.type == "cpu" else catalogue.table_writer(capacity, device)
        target = out.combine(Step.ADD, [address, out.size(8 * start)])
        out.emit(Step.TABLE, writer, capacity, target, *part)
