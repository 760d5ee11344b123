"""Drops what is dead, and inlines the pointwise stages that are not worth storing."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Apply, Check, Expr, Load, Reduce, Test, Value
from braze.ir.flow import live_steps, origins_of, storage_owners
from braze.ir.graph import AnyStep, Call, Graph, Stage
from braze.ir.intervals import deciding
from braze.ir.kernel import Launch, step_along, volume
from braze.ir.ops import SUM, TRANSCENDENTAL
from braze.ir.types import HALVES
from braze.ir.walk import Rewriter, cost, masked, sizes_in, still_checked, walk
from braze.sizes import Axis, Binary, Leaf, Size
from braze.targets.protocol import Targets

LARGEST_INLINED = 160  # nodes; bounds both the cost of this pass and the size of a stage
# Chains of copies and of reshapes add no nodes. Each reshape may double the size of an index.
MOST_ORIGINS = 2 * LARGEST_INLINED
LARGEST_INDEX = 48  # divisions, remainders and extrema, counted as they would be spelled out
RECOMPUTED_COST = 10  # instructions per element that each of several readers may repeat
BROADCAST_COST = 2  # and that may be repeated for every element of a larger reader
# Under half of the instructions that an H100 runs while it writes a byte and reads it again.
STORED_BYTE_COST = 6


@dataclass
class _Uses:
    loads: list[Load] = field(default_factory=list)  # the distinct ones of each reader
    points: int = 0  # of the largest reader
    last: int = 0  # position of the last reader


def simplify(graph: Graph, targets: Targets) -> Graph:
    """Linear in the number of stages, since an inlined expression has a bounded size."""
    steps = live_steps(graph.interface, graph.steps)
    stored, uses = _needed_in_memory(graph, steps), _count_uses(steps)
    expiry = _expiry(steps)
    totals = {step.store.out for step in steps if isinstance(step, Stage) and step.folded}
    rounded = stored | _narrowed_again(steps)
    inlined: dict[Value, Stage] = {}
    result: list[AnyStep] = []
    for step in steps:
        if isinstance(step, Stage):
            if not _writes_back(graph, step):
                step = _expanded(step, inlined)
            out = step.store.out
            lasts = all(expiry.get(value, len(steps)) > uses[out].last for value in step.reads)
            # What follows a reduction, such as a mean's division, can run in that one's kernel.
            launch = targets(out.device).traits.launch_cost * totals.isdisjoint(step.reads)
            if lasts and _is_worth_inlining(step, uses[out], out in stored, launch):
                inlined[out] = replace(step, rounds=step.rounds or out in rounded)
        elif isinstance(step, Launch) and (loads := _free_loads(step)):
            own = {x.value: inlined[x.value] for x in loads if x.value in inlined}
            kernel = step.kernel.rewritten({}, functools.partial(_inline, own))
            step = Launch((kernel,), origins_of([*own.values(), step]))
        result.append(step)
    return replace(graph, steps=tuple(live_steps(graph.interface, result)))


def _writes_back(graph: Graph, stage: Stage) -> bool:
    return stage.store.out in graph.interface.mutated


def _needed_in_memory(graph: Graph, steps: Sequence[AnyStep]) -> set[Value]:
    """A write-back's source is among these, so that it never reads what it overwrites."""
    found = set(graph.interface.returned)
    for step in steps:
        if isinstance(step, Stage):
            found.update(step.reads if _writes_back(graph, step) else step.overwrites)
        else:
            found.update(set(step.reads).difference(node.value for node in _free_loads(step)))
    return found


def _narrowed_again(steps: Sequence[AnyStep]) -> set[Value]:
    """Those that are widened and then cast back, which is as good as storing them."""
    widened: dict[Value, Value] = {}
    found = set[Value]()
    for stage in (step for step in steps if isinstance(step, Stage) and len(step.loads) == 1):
        (load,), out, body = stage.loads, stage.store.out, stage.store.body
        if body is load and load.value.dtype in HALVES and out.dtype is torch.float32:
            widened[out] = load.value
        elif load.value in widened and widened[load.value].dtype is out.dtype:
            found.update([widened[load.value]] * (body is ex.rounded(load, out.dtype)))
    return found


def _free_loads(step: AnyStep) -> list[Load]:
    """Those that any expression may replace. Between a blocked chain's products, a mask is one."""
    if isinstance(step, Stage):
        return step.loads
    if not (isinstance(step, Launch) and step.kernel.is_blocked_chain):
        return []
    factors = {x.value for dot in step.kernel.dots for x in dot.factors if isinstance(x, Load)}
    return [node for node in step.kernel.loads if node.value not in factors]


def _count_uses(steps: Sequence[AnyStep]) -> dict[Value, _Uses]:
    uses: dict[Value, _Uses] = defaultdict(_Uses)
    for position, step in enumerate(steps):
        if isinstance(step, Call) or not (loads := _free_loads(step)):
            continue
        if isinstance(step, Stage):
            points = volume({*step.store.axes, *step.folded})
        else:
            points = volume({*step.kernel.axes} - {step.kernel.roles.n})
        for node in loads:
            use = uses[node.value]
            use.points, use.last = max(use.points, points), position
            use.loads.append(node)
    return uses


def _visit_all(*loads: Load) -> bool:
    """Whether they read each element between them. Several must be evenly spaced."""
    shape, axes = loads[0].value.shape, list(loads[0].axes)
    offset, *others = (sizes.recombine(sizes.flatten(x.coords, shape)) for x in loads)
    if others:
        gap, turn = others[0] - offset, Axis(-2, len(loads))
        if sizes.varies(gap) or others != [offset + k * gap for k in range(1, len(loads))]:
            return False
        offset, axes = offset + turn * gap, [*axes, turn]
    is_plain = not any(load.operands for load in loads)
    return is_plain and sizes.solved(axes, offset, Axis(-1, sizes.product(shape))) is not None


def _expiry(steps: Sequence[AnyStep]) -> dict[Value, int]:
    """The position of the step that overwrites a value, or something that it is a view of."""
    expiry: dict[Value, int] = {}
    owners = storage_owners(steps)
    views: dict[Value, list[Value]] = defaultdict(list)  # those made since the last overwrite
    for position, step in enumerate(steps):
        for value in step.overwrites:
            for owner in (value, *owners.get(value, ())):
                for victim in (owner, *views.pop(owner, ())):
                    expiry.setdefault(victim, position)
        for view in step.writes:
            for owner in owners.get(view, ()):
                views[owner].append(view)
    return expiry


def _expanded(stage: Stage, inlined: Mapping[Value, Stage]) -> Stage:
    producers = [inlined[node.value] for node in stage.loads if node.value in inlined]
    if not producers:
        return stage

    def expand(node: Expr) -> Expr:
        return _collapsed(node) if isinstance(node, Reduce) else _inline(inlined, node)

    store = stage.store.rewritten(Rewriter(visit=expand))
    if any(isinstance(node, Check) for node in stage.nodes):
        store = store.rewritten(deciding())
    return Stage(store, origins_of([*producers, stage]), stage.rounds, is_kept=stage.is_kept)


def _inline(inlined: Mapping[Value, Stage], node: Expr) -> Expr:
    if not isinstance(node, Load) or node.value not in inlined:
        return node
    producer = inlined[node.value]
    body = producer.store.body
    mapping: dict[Leaf, Size] = {
        own: given
        for own, given in zip(producer.store.coords, node.coords, strict=True)
        if isinstance(own, Axis) and own is not given
    }
    body = still_checked(Rewriter(mapping)(body), node.coords) if mapping else body
    body = ex.rounded(body, node.value.dtype) if producer.rounds else body
    return body if node.mask is None else masked(body, node.mask)


def _collapsed(total: Reduce) -> Expr:
    """A sum that is zero at all positions but one, as over a one-hot row, is that one term."""
    if total.monoid is not SUM or len(total.over) != 1:
        return total
    (axis,), zero = total.over, ex.const(0, total.type)
    for test in (node for node in walk([total.arg]) if isinstance(node, Test) and node.exact):
        if step_along(test.size, axis) not in (1, -1):
            continue
        position = axis - test.size * sizes.coefficient(test.size, axis)
        elsewhere = Rewriter(visit=lambda node, test=test: ex.FALSE if node is test else node)  # type: ignore[misc]
        if sizes.proves_within(position, axis.extent) and elsewhere(total.arg) is zero:
            return Rewriter({axis: position})(total.arg) + 0
    return total


def _is_large(stage: Stage) -> bool:
    if len(stage.nodes) > LARGEST_INLINED or len(stage.origins) > MOST_ORIGINS:
        return True
    return any(_operations(size) > LARGEST_INDEX for n in stage.nodes for size in sizes_in(n))


@functools.lru_cache(maxsize=1 << 12)
def _operations(index: Size) -> int:
    compound = (atom for atom in sizes.atoms_of(index) if isinstance(atom, Binary) and atom.varies)
    return sum(1 + _operations(atom.left) + _operations(atom.right) for atom in compound)


def _is_worth_inlining(stage: Stage, uses: _Uses, stored: bool, launch_cost: int) -> bool:
    if not stage.is_dense or stage.folded or not uses.loads or stage.is_kept or _is_large(stage):
        return False
    may_raise = any(isinstance(node, Check) for node in stage.nodes)
    # The terms of an unrolled sum share out a gather, as when experts' results are combined.
    is_small = len(stage.nodes) * len(uses.loads) <= LARGEST_INLINED
    is_shared_out = may_raise and is_small and _visit_all(*uses.loads)
    if may_raise and not (stored or is_shared_out or any(map(_visit_all, uses.loads))):
        return False  # eager raises for the elements that nothing reads, too
    out, axes = stage.store.out, frozenset(stage.store.axes)
    work = cost(node for node in stage.nodes if node.axes == axes)
    read = sum(min(n.value.bytes, volume(n.axes) * n.value.dtype.itemsize) for n in stage.loads)
    repeated = uses.points > volume(axes)
    wasted = work * (uses.points - volume(axes))
    is_costly = work > BROADCAST_COST and wasted > STORED_BYTE_COST * out.bytes
    if axes and is_costly and work * uses.points > launch_cost:  # a scalar is hoisted
        return False
    ops = (node.op for node in stage.nodes if isinstance(node, Apply))
    if repeated and not axes and sum(op.cost for op in ops) >= TRANSCENDENTAL:
        return False  # as for an optimizer's corrections, which then share one launch
    if stored:
        return work <= RECOMPUTED_COST and read * 4 <= out.bytes * 3
    is_read_once = len(uses.loads) == 1 or is_shared_out
    # A widened value, such as soft-capped logits, is worth more work for the bytes that it saves.
    spared = STORED_BYTE_COST * max(out.bytes - read, 0) // max(volume(axes), 1) if read else 0
    return is_read_once or (work <= RECOMPUTED_COST + spared and read * 8 <= out.bytes * 9)
