"""For `freeze`: a constant B is copied once into the panels that a product reads."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace

import torch

from braze import sizes
from braze.choose.steps import pointwise
from braze.ir import expr as ex
from braze.ir.expr import Dot, Expr, Load, Value
from braze.ir.graph import Call
from braze.ir.kernel import Launch
from braze.ir.plan import Plan
from braze.ir.product import Packing
from braze.ir.store import Store
from braze.ir.walk import Rewriter, guarded, sizes_in, walk
from braze.sizes import Axis, Symbol
from braze.targets.protocol import Targets


def pack_panels(plan: Plan, constants: Container[Value], targets: Targets) -> Plan:
    """Products that read the same matrix share one copy."""
    packed: dict[tuple[Expr, Packing], Value] = {}

    def with_panels(step: Launch) -> Iterator[Launch]:
        kernel, (dot,), (_, _, n, k) = step.kernel, step.kernel.dots, step.kernel.roles
        left, right = dot.factors
        if (
            isinstance(left, Load)
            and left.value not in constants
            and _is_constant(right, constants)
            and right.axes == {n, k}
            and isinstance(n.extent, int)
            and isinstance(k.extent, int)
            and (packing := targets(step.device).packing(kernel))
        ):
            if (right, packing) not in packed:
                like = Value(f"panels.{len(packed)}", (), _dtype(dot), step.device)
                copy = pointwise(_copy(right, n, k, packing, like), step.origins)
                (packed[right, packing],) = copy.writes
                yield copy
            panels = ex.load(packed[right, packing], (packing.offset(n, k),))
            rewrite = Rewriter(known={dot: Dot(dot.over, left, panels, dot.dtype, dot.is_fast)})
            kernel = replace(kernel, stores=tuple(s.rewritten(rewrite) for s in kernel.stores))
        yield step.running(kernel)

    steps: list[Launch | Call] = []
    for step in plan.steps:
        is_product = isinstance(step, Launch) and len(step.kernel.dots) == 1
        steps += with_panels(step) if isinstance(step, Launch) and is_product else [step]
    return plan.with_steps(steps)


def _is_constant(factor: Expr, constants: Container[Value]) -> bool:
    nodes = walk([factor])
    leaves = (leaf for node in nodes for size in sizes_in(node) for leaf in sizes.leaves(size))
    is_static = not any(isinstance(leaf, Symbol) for leaf in leaves)
    return is_static and all(node.value in constants for node in nodes if isinstance(node, Load))


def _dtype(dot: Dot) -> torch.dtype:
    """Of B, which among 8-bit numbers need not be that of A."""
    right = dot.factors[1]
    return right.value.dtype if isinstance(right, Load) and dot.dtype.itemsize == 1 else dot.dtype


def _copy(element: Expr, n: Axis, k: Axis, packing: Packing, like: Value) -> Store:
    width, terms = packing
    extents = [sizes.ceildiv(n.extent, width), sizes.ceildiv(k.extent, terms), width, terms]
    panel, word, lane, part = axes = tuple(Axis(*each) for each in enumerate(extents))
    column, term = panel * width + lane, word * terms + part
    exists = ex.within(column, n.extent) & ex.within(term, k.extent)
    body = ex.where(exists, guarded(Rewriter({n: column, k: term})(element), exists), 0)
    out = Value(like.name, (sizes.product(extents),), like.dtype, like.device)
    return Store(out, axes, (sizes.flatten(axes, extents),), body)
