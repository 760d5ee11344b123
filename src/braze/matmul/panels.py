"""For `freeze`: a constant B is copied once into the panels that a CPU's product reads."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from braze import sizes
from braze.cpu.products import factors, in_panels, panel_width
from braze.hardware import Cpu, Targets
from braze.ir import expr as ex
from braze.ir.expr import Dot, Load, Value
from braze.ir.graph import Call, Store
from braze.ir.kernel import Kernel, Launch, Plan
from braze.ir.walk import Rewriter
from braze.matmul.select import with_temporaries
from braze.matmul.steps import plain
from braze.sizes import Axis


def pack_panels(plan: Plan, constants: Container[Value], targets: Targets) -> Plan:
    """Products that read the same matrix share one copy."""
    steps: list[Launch | Call] = []
    packed: dict[Load, Value] = {}
    for step in plan.steps:
        is_product = isinstance(step, Launch) and len(step.kernel.dots) == 1
        if isinstance(step, Launch) and is_product and isinstance(cpu := targets(step.device), Cpu):
            kernel, (dot,), (left, right) = step.kernel, step.kernel.dots, factors(step.kernel)
            n, k = kernel.rows[-1], kernel.folded[0]
            is_static = isinstance(n.extent * k.extent, int) and right.axes == {n, k}
            if is_static and right.value in constants and left.value not in constants:
                width = panel_width(n.extent, cpu)
                if right not in packed:
                    steps.append(step.running(_copy(right, n, k, width, f"panels.{len(packed)}")))
                    (packed[right],) = steps[-1].writes
                panels = ex.load(packed[right], (in_panels(n, k, width),))
                rewrite = Rewriter(known={dot: Dot(dot.over, left, panels, dot.dtype, dot.is_fast)})
                stores = tuple(store.rewritten(rewrite) for store in kernel.stores)
                step = step.running(replace(kernel, stores=stores))
        steps.append(step)
    return with_temporaries(replace(plan, steps=tuple(steps)))


def _copy(element: Load, n: Axis, k: Axis, width: int, name: str) -> Kernel:
    """The last panel ends in zeros."""
    axes = Axis(0, sizes.ceildiv(n.extent, width)), Axis(1, k.extent), Axis(2, width)
    panel, term, lane = axes
    column, extents = panel * width + lane, [axis.extent for axis in axes]
    exists = ex.within(column, n.extent)
    at = sizes.substitute(element.coords[0], {n: column, k: term})
    body = ex.where(exists, ex.load(element.value, (at,), exists), 0)
    out = Value(name, (sizes.product(extents),), element.value.dtype, element.value.device)
    return plain(axes, (), [Store(out, axes, (sizes.flatten(axes, extents),), body)])
