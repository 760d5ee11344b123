"""Finds each matrix product of a plan, with the pointwise kernels that it could take in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from braze import sizes
from braze.fuse.ordering import Ordering
from braze.hardware import Cpu, Targets
from braze.ir import expr as ex
from braze.ir.expr import Check, Expr, Load, Value
from braze.ir.flow import readers_in, storage_owners, writers_in
from braze.ir.graph import Call, Store, Window
from braze.ir.kernel import Kernel, Launch, Plan, step_along
from braze.ir.types import LOADABLE
from braze.ir.walk import Rewriter
from braze.matmul.convolutions import Patches, as_product
from braze.sizes import Axis, Size

aten = torch.ops.aten

NEAR = 16  # steps; a neighbour further away would keep the operands alive for too long
MOST_STREAMS = 4  # of a prologue, each waiting in shared memory; a stencil has more

# The names of each product's arguments. Its tensors come first.
ARGUMENTS: Mapping[Any, tuple[str, ...]] = {
    aten.mm.out: ("a", "b"),
    aten.bmm.out: ("a", "b"),
    aten.addmm.out: ("bias", "a", "b", "beta", "alpha"),
    aten.baddbmm.out: ("bias", "a", "b", "beta", "alpha"),
    aten._scaled_mm.out: ("a", "b", "scale_a", "scale_b", "bias", "scale", "dtype", "is_fast"),
}


@dataclass(frozen=True)
class Prologue:
    position: int
    launch: Launch
    element: Expr  # of the operand, over the product's axes
    is_copy: bool  # the element is a load that is contiguous one way, and strided along K


@dataclass(frozen=True)
class Epilogue:
    position: int
    launch: Launch
    stores: tuple[Store, ...]  # over the product's axes
    is_strided: bool  # it touches something that is not contiguous along N


@dataclass(frozen=True, eq=False)
class Region:
    """A product, its axes, and its neighbours. `rows` are the batch if there is one, M and N."""

    position: int
    call: Call
    arguments: Mapping[str, Any]
    rows: tuple[Axis, ...]
    k: Axis
    prologues: Mapping[str, Prologue]  # by the name of the operand
    epilogue: Epilogue | None
    is_needed: bool  # whether anything but the epilogue reads the result
    on_cpu: bool
    gathered: Patches | None = None  # of a convolution

    @property
    def op(self) -> str:
        assert self.call.native is not None
        return str(self.call.native.op.name()).removeprefix("aten::").removesuffix(".out")

    def window(self, name: str) -> Window:
        window: Window = self.arguments.get(name) or self.call.given[0]
        return window

    def axes(self, name: str) -> tuple[Axis, ...]:
        """That the argument `name` lies along. Scales and biases broadcast over the result."""
        *batch, m, n = self.rows
        return {"a": (*batch, m, self.k), "b": (*batch, self.k, n)}.get(name, self.rows)

    def offset(self, name: str) -> Size:
        if name == "a" and self.gathered is not None:
            return self.gathered.offset
        return offset_in(self.window(name), self.axes(name))

    def element(self, name: str) -> Expr:
        mask = ex.TRUE if self.gathered is None else self.gathered.masks[name]
        return ex.where(mask, ex.load(self.window(name).value, (self.offset(name),), mask), 0)

    @property
    def steps(self) -> list[Launch | Call]:
        """As they were."""
        after = [self.epilogue.launch] if self.epilogue else []
        return [*(prologue.launch for prologue in self.prologues.values()), self.call, *after]

    @property
    def reads(self) -> list[Value]:
        inside = {value for step in self.steps for value in step.writes}
        return list(dict.fromkeys(v for step in self.steps for v in step.reads if v not in inside))

    @property
    def results(self) -> list[Value]:
        own = self.call.writes if self.is_needed else []
        return own + (self.epilogue.launch.writes if self.epilogue else [])


def offset_in(window: Window, axes: Sequence[Axis]) -> Size:
    dims = zip(reversed(window.shape), reversed(window.strides), reversed(axes), strict=False)
    return sum((stride * axis for n, stride, axis in dims if n != 1), window.offset)


def find_regions(plan: Plan, targets: Targets) -> tuple[list[Region], list[int]]:
    """No two regions share a step. In the order that comes with them, each stands at its product.

    Costs up to three bounded searches for each product.
    """
    calls = [(k, step) for k, step in enumerate(plan.steps) if isinstance(step, Call)]
    products = [
        r for k, call in calls if (r := _product(k, call, targets) or _patches(k, call, targets))
    ]
    if not products:
        return [], list(range(len(plan.steps)))
    finder = _Finder(plan)
    regions = [finder.with_epilogue(region) for region in products]
    regions = [finder.with_prologues(region) for region in regions]
    return regions, finder.order()


def products_in(plan: Plan, targets: Targets) -> Iterator[Region]:
    """The library's matrix products, with no neighbours yet."""
    for k, step in enumerate(plan.steps):
        if isinstance(step, Call) and (region := _product(k, step, targets)):
            yield region


def _product(position: int, step: Call, targets: Targets) -> Region | None:
    if step.native is None or step.native.op not in ARGUMENTS:
        return None
    arguments = dict(zip(ARGUMENTS[step.native.op], step.native.arguments, strict=False))
    (out,), a = step.given, arguments["a"]
    assert isinstance(a, Window)
    dtypes = [value.dtype for value in (*step.reads, out.value)]
    is_alike = len(set(dtypes)) == 1  # tracing lets others pass, and the library refuses them
    factors = [arguments.get(name, 1) for name in ("alpha", "beta")]
    if (
        0 in (*out.shape, *a.shape)
        or not all(dtype in LOADABLE and dtype.is_floating_point for dtype in dtypes)
        or not all(isinstance(factor, int | float) for factor in factors)
        or factors[0] == 0  # the library then ignores the operands, NaN included
        or not (_scales_plainly(arguments, out) if "scale_a" in arguments else is_alike)
    ):
        return None
    *rows, k = (Axis(number, n) for number, n in enumerate((*out.shape, a.shape[-1])))
    on_cpu = isinstance(targets(out.value.device), Cpu)
    return Region(position, step, arguments, tuple(rows), k, {}, None, True, on_cpu)


def _patches(position: int, call: Call, targets: Targets) -> Region | None:
    if (found := as_product(call, targets)) is None:
        return None
    *rows, k = found.axes
    on_cpu = isinstance(targets(call.writes[0].device), Cpu)
    return Region(position, call, found.windows, tuple(rows), k, {}, None, True, on_cpu, found)


def _scales_plainly(arguments: Mapping[str, Any], out: Window) -> bool:
    """Per tensor or per row, and into a float of 16 bits or more."""
    m, n = out.shape
    rows = {"scale_a": (m, 1), "scale_b": (1, n)}
    is_plain = (arguments[name].shape in ((), (1,), (1, 1), shape) for name, shape in rows.items())
    return all(is_plain) and arguments["scale"] is None and out.value.dtype.itemsize > 1


class _Finder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._order = Ordering(plan.steps, storage_owners(plan.steps))
        self._writers, self._readers = writers_in(plan.steps), readers_in(plan.steps)
        self._leaders: dict[int, int] = {}  # by a product, the step that now stands for its region
        self._taken: set[int] = set()

    def order(self) -> list[int]:
        products = {leader: product for product, leader in self._leaders.items()}
        position = self._order.position
        return [products.get(k, k) for k in sorted(position, key=position.__getitem__)]

    def with_epilogue(self, region: Region) -> Region:
        out = region.window("out").value
        readers = self._readers[out]
        for k, launch in self._pointwise(readers, region):
            epilogue = as_epilogue(k, launch, region)
            if epilogue is not None and self._merge(region.position, k):
                self._taken.add(k)
                is_needed = len(readers) > 1 or out in self._plan.interface.returned
                return replace(region, epilogue=epilogue, is_needed=is_needed)
        return region

    def with_prologues(self, region: Region) -> Region:
        prologues = {}
        for name in "ab" if region.gathered is None else "":
            value = region.window(name).value
            leader = self._leaders.get(region.position, region.position)
            if len(self._readers[value]) > 1 or value in self._plan.interface.returned:
                continue
            writers = [self._writers[value]] if value in self._writers else []
            for k, launch in self._pointwise(writers, region):
                prologue = as_prologue(k, launch, region, name)
                if prologue and self._order.after[k] == {leader} and self._merge(k, leader):
                    self._leaders[region.position] = k
                    self._taken.add(k)
                    prologues[name] = prologue
        return replace(region, prologues=prologues)

    def _pointwise(self, positions: Sequence[int], region: Region) -> Iterator[tuple[int, Launch]]:
        for k in positions:
            step = self._plan.steps[k]
            is_free = k not in self._taken and abs(k - region.position) <= NEAR
            if is_free and isinstance(step, Launch) and is_pointwise(step):
                yield k, step

    def _merge(self, first: int, second: int) -> bool:
        """Not across an effect, such as the wait for a collective, which the product overlaps."""
        if (obstacles := self._order.obstacles(first, second)) is None:
            return False
        between = (self._plan.steps[k] for k in obstacles[1])
        if any(isinstance(step, Call) and step.ordered for step in between):
            return False
        self._order.merge(first, second, obstacles, early=isinstance(self._plan.steps[first], Call))
        return True


def is_pointwise(launch: Launch) -> bool:
    """Each point stores its own element of new values, and nothing can fail."""
    kernel = launch.kernel
    plain = (
        s.mask is None and s.over is None and sizes.is_affine(s.coords[0]) for s in kernel.stores
    )
    return not kernel.folded and all(plain) and not any(isinstance(n, Check) for n in kernel.nodes)


def as_epilogue(position: int, launch: Launch, region: Region) -> Epilogue | None:
    """A pointwise `launch` can be one if it reads each result exactly once."""
    kernel, out = launch.kernel, region.window("out")
    loads = [node for node in kernel.loads if node.value is out.value]
    points = sizes.product(axis.extent for axis in kernel.rows)
    if len(loads) != 1 or loads[0].mask is not None or points != sizes.product(out.shape):
        return None
    if (mapping := sizes.solved(kernel.rows, loads[0].coords[0], region.offset("out"))) is None:
        return None
    rewrite = Rewriter(mapping)
    stores = tuple(replace(store.rewritten(rewrite), axes=region.rows) for store in kernel.stores)
    steps = {step_along(at, region.rows[-1]) for _, at in Kernel(region.rows, (), stores).accesses}
    return Epilogue(position, launch, stores, is_strided=not steps <= {0, 1})


def as_prologue(position: int, launch: Launch, region: Region, name: str) -> Prologue | None:
    kernel = launch.kernel
    store, *others = kernel.stores
    if others:
        return None
    if (mapping := sizes.solved(kernel.rows, store.coords[0], region.offset(name))) is None:
        return None
    element = ex.rounded(Rewriter(mapping)(store.body), store.out.dtype)
    streams = sum(node.axes == {*kernel.rows} for node in kernel.loads)
    loads_each = 0 < streams <= MOST_STREAMS
    is_copy = region.on_cpu and _is_copy(element, region, name)
    return Prologue(position, launch, element, is_copy) if loads_each or is_copy else None


def _is_copy(element: Expr, region: Region, name: str) -> bool:
    """The rows of A may start anywhere, and so may the matrices of a batch."""
    dtype = region.window(name).value.dtype
    if not isinstance(element, Load) or element.operands or element.value.dtype is not dtype:
        return False
    side = region.rows[-2 if name == "a" else -1]
    down, across = (step_along(element.coords[0], axis) for axis in (region.k, side))
    return down is not None and 1 in (down, across) and (name == "a" or across is not None)
