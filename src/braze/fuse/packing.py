"""Packs independent kernels of one outline into one launch. This is all that foreach ops need."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from braze import sizes
from braze.fuse.ordering import Ordering
from braze.ir.expr import Apply
from braze.ir.flow import origins_of, storage_owners
from braze.ir.graph import Call, Join
from braze.ir.kernel import Kernel, Launch, traffic, volume
from braze.ir.plan import Plan
from braze.tile.anonymise import anonymise, member_homes
from braze.tile.outline import outline

FEWEST_PACKED = 4  # kernels; writing a pack's table takes a launch too
LARGEST_PACKED = 256 << 20  # bytes of traffic; beside more, a launch costs nothing
ANY_WIDTH_BYTES = 4 << 20  # and up to which idle threads cost less than a launch
WIDEST_TILE = 2048
HELD_BYTES = 64 << 20  # of temporaries that a pack may make live at once
HELD_ACROSS_CALLS = 1 << 20  # and where that spans library calls, as between a model's layers
HOISTED_BYTES = 12 << 20  # that fills may allocate early, and steps that pass those calls with it
OPEN_PACKS = 4  # of one outline, that a kernel tries to join


@dataclass
class _Pack:
    members: list[int]
    calls_before: int
    held: int
    hoisted: int = 0


def pack(plan: Plan) -> Plan:
    """Costs one bounded search of the order for each kernel that has several like it."""
    launches = {k: step for k, step in enumerate(plan.steps) if isinstance(step, Launch)}
    likenesses = {k: _likeness(launch) for k, launch in launches.items()}
    counts = Counter(likenesses.values())
    if max(counts.values(), default=0) < FEWEST_PACKED:
        return plan
    order = Ordering(plan.steps, storage_owners(plan.steps))
    packs: dict[Hashable, list[_Pack]] = defaultdict(list)
    divides = (isinstance(step, Call) and not isinstance(step, Join) for step in plan.steps)
    calls = list(itertools.accumulate(map(int, divides)))
    nearby = Counter((calls[k], likeness) for k, likeness in likenesses.items())
    for k, likeness in likenesses.items():
        if counts[likeness] < FEWEST_PACKED:
            continue
        lasting = _held(launches[k], plan, lasting=True)
        is_heavy = lasting * FEWEST_PACKED > HELD_ACROSS_CALLS
        if is_heavy and nearby[calls[k], likeness] < FEWEST_PACKED:
            continue  # its pack would never fill, yet hold memory and keep lighter kernels out
        if key := _outline(launches[k].kernel):
            own = _Pack([k], calls[k], _held(launches[k], plan, lasting=False))
            recent = packs[key][-OPEN_PACKS:]
            if not any(_joined(other, own, lasting, order, plan) for other in recent):
                packs[key].append(own)
    members = {each.members[0]: each.members for found in packs.values() for each in found}

    def steps() -> Iterator[Launch | Call]:
        for k in sorted(order.position, key=order.position.__getitem__):
            if len(group := members.get(k, [k])) < FEWEST_PACKED:
                yield from (plan.steps[member] for member in group)
                continue
            packed = [launches[member] for member in group]
            yield Launch(tuple(launch.kernel for launch in packed), origins_of(packed))

    return replace(plan, steps=tuple(steps()))


def _likeness(launch: Launch) -> Hashable:
    """Quick to find, and equal for kernels of one outline."""
    ops = tuple(node.op for node in launch.kernel.nodes if isinstance(node, Apply))
    return ops, len(launch.stores), len(launch.kernel.rows), len(launch.kernel.folded)


def _outline(kernel: Kernel) -> Hashable | None:
    """A pack has one tile, which suits its widest rows. Much narrower ones would leave it idle."""
    moved = sum(traffic(*access) for access in kernel.accesses)
    if kernel.template or moved > LARGEST_PACKED:
        return None
    found = outline(anonymise(kernel, member_homes(kernel)).kernel)
    is_tiled = len(kernel.axes) > 1 and moved > ANY_WIDTH_BYTES
    width = sizes.power_of_two(min(volume(kernel.axes[-1:]), WIDEST_TILE)) if is_tiled else None
    return None if found is None else (found[0], width)


def _held(launch: Launch, plan: Plan, *, lasting: bool) -> int:
    """The bytes whose life grows if `launch` moves. Outputs count only if that is for long."""
    interface = plan.interface
    values = [value for value in launch.reads if value not in interface.given or lasting]
    values += (store.out for store in launch.stores if store.over is None)
    wanted = {value for value in values if lasting or value not in interface.returned}
    return sum(traffic(value, at) for value, at in launch.kernel.accesses if value in wanted)


def _joined(pack: _Pack, new: _Pack, lasting: int, order: Ordering, plan: Plan) -> bool:
    near = pack.calls_before == new.calls_before
    held = pack.held + (new.held if near else lasting)
    a, b, limit = pack.members[0], new.members[0], HELD_BYTES if near else HELD_ACROSS_CALLS
    if held > limit or a in order.before[b]:
        return False
    if order.position[a] > order.position[b] or (obstacles := order.obstacles(a, b)) is None:
        return False
    following, leading = obstacles
    # A fill, such as a scatter starts from, frees nothing by running early.
    fills = {k for k in (*leading, b) if not plan.steps[k].reads}
    overtaking = fills.union(leading if following and not near else ())
    hoisted = pack.hoisted + sum(_allocated(plan.steps[k]) for k in overtaking)
    # What such a step gives to later readers too is held across the calls that it passes.
    shared = (k for k in overtaking - fills if not order.after[k] <= {b, *leading})
    held += sum(_allocated(plan.steps[k]) for k in shared)
    if held > limit or hoisted > HOISTED_BYTES:
        return False
    order.merge(a, b, obstacles, early=True)
    pack.members.append(b)
    pack.held, pack.hoisted = held, hoisted
    return True


def _allocated(step: Launch | Call) -> int:
    return sum(value.bytes for value in step.writes) - sum(value.bytes for value in step.overwrites)
