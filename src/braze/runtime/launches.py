"""The steps that launch one kernel."""

from __future__ import annotations

from braze import sizes
from braze.ir.kernel import Launch, Plan
from braze.ir.program import Step
from braze.runtime.catalogue import Catalogue, Listing
from braze.runtime.emitter import Emitter
from braze.runtime.tensors import Tensors
from braze.sizes import Leaf, Size
from braze.tile.anonymise import anonymise


def emit_launch(
    launch: Launch, plan: Plan, catalogue: Catalogue, tensors: Tensors, out: Emitter
) -> Listing:
    binding = anonymise(launch.kernel, plan.home)
    listing = catalogue.listing(binding, launch.origins)
    for value in launch.writes:
        tensors.allocate(value)
    homes = binding.buffers.values()
    mapping: dict[Leaf, Size] = dict(binding.symbols.items())
    variant = out.size(0)
    if listing.conditions is not None:
        unknown = [tensors.address(home) for home in homes if tensors.is_foreign(home)]
        variant = listing.conditions.select(out, mapping, unknown)
    schedule = listing.code.schedule
    # A grid may be rounded up to one block, but a kernel with no rows must not run.
    exists = [sizes.minimum(axis.extent, 1) for axis in schedule.kernel.rows]
    programs = sizes.substitute(schedule.programs * sizes.product(exists), mapping)
    numbers = (*binding.symbols.values(), *binding.scalars.values())
    operands = [out.size(programs), out.size(sizes.substitute(schedule.grain, mapping))]
    operands += [*map(tensors.address, homes), *map(out.size, numbers)]
    out.emit(Step.LAUNCH, listing.first, variant, *operands)
    return listing
