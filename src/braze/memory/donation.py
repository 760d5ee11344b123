"""Lets a backward pass write over the saved tensors whose place would otherwise raise its peak.

The gradient of a language model's logits is the usual case. Only a call can tell whether the
graph is retained or a hook has kept the tensor, so the Program checks that, and copies it if so.
"""

from __future__ import annotations

from dataclasses import replace

from braze.ir.expr import Value
from braze.ir.graph import Window
from braze.ir.plan import Plan
from braze.memory.footprint import live_bytes
from braze.memory.placement import place

SMALLEST_DONATED = 16 << 20  # bytes; a GPU takes longer over them than the host over the check


def may_be_donated(plan: Plan, owns_inputs: bool) -> frozenset[Value]:
    inputs = {port.value for port in plan.interface.inputs if isinstance(port, Window)}
    own = inputs - plan.interface.borrowed if owns_inputs else ()
    return frozenset(value for value in own if value.bytes >= SMALLEST_DONATED)


def donate(plan: Plan, owns_inputs: bool) -> Plan:
    """Places the plan twice, unless it has no large input of its own."""
    if not (own := may_be_donated(plan, owns_inputs)):
        return plan
    all_donated = place(replace(plan, donated=own), owns_inputs)
    limit = max(live_bytes(all_donated, owns_inputs), default=0) + SMALLEST_DONATED // 2
    live = live_bytes(place(plan, owns_inputs), owns_inputs)
    crowded = (step for step, taken in zip(plan.steps, live, strict=True) if taken > limit)
    homes = (set(map(all_donated.home, step.writes)).intersection(step.reads) for step in crowded)
    return replace(plan, donated=own & set().union(*homes))
