"""What lowering rules are written with: views of elements, and a builder that adds stages."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, Load, Reduce, Scan, Value
from braze.ir.graph import AnyStep, Number, Stage, Window
from braze.ir.ops import MAX, SUM, Fault, Monoid
from braze.ir.origin import Origin
from braze.ir.store import Store, coordinates, only_axes
from braze.ir.types import DTYPES, HALVES, I64, Type, type_of
from braze.ir.walk import Rewriter, masked, still_checked, walk
from braze.lower.fixed_point import exact_sum, finite_size
from braze.options import Options
from braze.sizes import Axis, Leaf, Size
from braze.targets.protocol import Target, Targets, Traits

Shape: TypeAlias = Sequence[Size]
Coords: TypeAlias = tuple[Size, ...]
Formula: TypeAlias = Callable[[Coords], Expr]
"""A tensor given by its element at each coordinate."""

Scalar: TypeAlias = float | Size | Number
"""A Python number, which may be known only at run time."""

UNROLLED = 8  # reductions of at most this many elements become pointwise code
MANY_SHORT_ROWS = 1 << 20  # elements, from which another pass over them outlasts a launch
RECENT = 32  # steps that are searched for the stage behind an operand


class Unsupported(Exception):
    """Raised by a rule that declines a node, which then runs in ATen for the reason given."""


@dataclass(frozen=True)
class View:
    """A tensor as a rule sees it: `element` is an expression of `coordinates(shape)`."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    element: Expr

    @staticmethod
    def of(value: Value) -> View:
        return View(value.shape, value.dtype, ex.load(value, coordinates(value.shape)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> Type:
        return self.element.type

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @property
    def whole(self) -> Value | None:
        """The value that this is, element for element."""
        if isinstance(self.element, Load) and self == View.of(self.element.value):
            return self.element.value
        return None

    def at(self, coords: Shape, mask: Expr = ex.TRUE) -> Expr:
        """The element at `coords`, broadcasting as torch does. Unread where `mask` is false."""
        pairs = zip(reversed(coordinates(self.shape)), reversed(coords), strict=False)
        mapping: dict[Leaf, Size] = {
            own: _broadcast(given, own.extent)
            for own, given in pairs
            if isinstance(own, Axis) and own is not given
        }
        element = Rewriter(mapping)(self.element) if mapping else self.element
        return masked(still_checked(element, coords), mask)

    def reshaped(self, shape: Shape) -> View:
        position = sizes.flatten(coordinates(shape), shape)
        return View(tuple(shape), self.dtype, self.at(sizes.unflatten(position, self.shape)))


def _broadcast(coordinate: Size, extent: Size) -> Size:
    """A size such as `n - 2` stays symbolic where tracing found it to be 1 and broadcast it."""
    return sizes.minimum(coordinate, extent - 1) if sizes.hint(extent) == 1 else coordinate


def lazy(shape: Shape, formula: Formula) -> View:
    """A view that computes its elements wherever it is read."""
    element = formula(coordinates(shape))
    return View(tuple(shape), DTYPES[element.type], element)


def number(x: Scalar, type: Type) -> Expr:
    if isinstance(x, Number) and x.formula is not None:
        return ex.cast(x.formula, type)
    if isinstance(x, Number):
        return ex.cast(ex.as_float(x.size) if x.kind is float else ex.index(x.size), type)
    if isinstance(x, complex):
        raise Unsupported("complex numbers are not lowered")
    return ex.index(x, type) if isinstance(x, sizes.Poly) else ex.const(x, type)


def static(x: object) -> Any:
    """`x`, which the rule needs to know while compiling."""
    if isinstance(x, Number | sizes.Poly):
        raise Unsupported("an argument is known only at run time")
    return x


def replaced(coords: Shape, dim: int, by: Size) -> Coords:
    return (*coords[:dim], by, *coords[dim + 1 :])


def checked(position: Expr, extent: Size, fault: Fault, *, wraps: bool = False) -> Size:
    """An index from data as a coordinate. With `wraps`, negative ones count from the end."""
    position, end = ex.cast(position, I64), ex.index(extent)
    if wraps:
        position = ex.where(position < 0, position + end, position)
    bad = (position < 0) | (position >= end)
    return ex.lookup(ex.check(ex.where(bad, 0, position), bad, fault), extent)


@dataclass(frozen=True)
class Like:
    """What tracing found a result to be."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(window: Window) -> Like:
        return Like(window.shape, window.strides, window.value.dtype, window.value.device)

    def fits(self, value: Value) -> bool:
        return (value.shape, value.dtype) == (self.shape, self.dtype)

    def packed(self) -> Like:
        """With no gap or overlap, and the dimensions in the same order where there is one."""
        steps = [sizes.hint(stride) for stride in self.strides]
        order = None if 0 in steps else sorted(range(len(steps)), key=lambda dim: -steps[dim])
        return replace(self, strides=sizes.dense_strides(self.shape, order))


Result: TypeAlias = View | Formula | None
Rule: TypeAlias = Callable[..., Result | Sequence[Result]]
"""Takes a `Builder`, then the op's arguments with tensors as views. A formula gets the traced
shape and dtype of the result that it stands for."""

R = TypeVar("R", bound=Rule)
T = TypeVar("T")


class Rules(dict[Any, Rule]):
    """One family's table from ATen overloads to rules."""

    def lowers(self, *ops: Any) -> Callable[[R], R]:
        def add(rule: R) -> R:
            self.update(dict.fromkeys(ops, rule))
            return rule

        return add


class Builder:
    """Collects the steps of one graph. The attributes describe the node being lowered."""

    origin: Origin
    device: torch.device
    likes: Sequence[Like | None]

    def __init__(self, options: Options, targets: Targets, *, inference: bool) -> None:
        self._targets = targets
        self.options = options
        self.inference = inference
        self.steps: list[AnyStep] = []
        self.strides: dict[Value, tuple[Size, ...]] = {}
        self.seeds: dict[torch.device, tuple[View, Iterator[int]]] = {}  # with unused key numbers
        self._names = itertools.count()
        self._made: dict[Hashable, Any] = {}
        self._positions: dict[Value, int] = {}  # where each stage was added

    def nested(self) -> Builder:
        """An empty builder for a subgraph of the node being lowered."""
        inner = Builder(self.options, self._targets, inference=self.inference)
        inner.origin = self.origin
        return inner

    @property
    def like(self) -> Like:
        """The first result."""
        assert self.likes[0] is not None
        return self.likes[0]

    @property
    def target(self) -> Target:
        return self._targets(self.device)

    @property
    def traits(self) -> Traits:
        return self.target.traits

    @property
    def takes_quick_math(self) -> bool:
        """Whether the result is a 16-bit float, on a device whose memory outruns precise math."""
        is_half = self.like.dtype in HALVES
        return is_half and self.traits.has_quick_math and not self.options.exact_rounding

    def once(self, make: Callable[..., T], *operands: Hashable) -> T:
        """`make(self, *operands)`, whose steps are added only the first time."""
        if (key := (make, *operands)) not in self._made:
            self._made[key] = make(self, *operands)
        made: T = self._made[key]
        return made

    def serial(self) -> int:
        return next(self._names)

    def value(self, shape: Shape, dtype: torch.dtype) -> Value:
        return Value(f"{self.origin.node}.{self.serial()}", tuple(shape), dtype, self.device)

    def add(self, store: Store) -> View:
        self._positions[store.out] = len(self.steps)
        self.steps.append(Stage(store, (self.origin,), self.options.exact_rounding))
        return View.of(store.out)

    def compute(self, shape: Shape, formula: Formula, dtype: torch.dtype | None = None) -> View:
        """A stage. Whether it is stored, fused or recomputed is decided later."""
        coords = coordinates(shape)
        body = formula(coords)
        dtype = dtype or DTYPES[body.type]
        # Integers wrap at once. Floats keep their precision until they are stored.
        body = ex.cast(body, type_of(dtype)) if dtype.is_floating_point else ex.rounded(body, dtype)
        return self.add(Store(self.value(shape, dtype), only_axes(coords), coords, body))

    def fold(
        self,
        monoid: Monoid,
        shape: Shape,
        extents: Shape,
        term: Callable[[Coords, Coords], Expr],
        *,
        unrolled: int | None = None,
    ) -> View:
        """For each coordinate `i` of `shape`, `term(i, r)` combined over all `r` of `extents`."""
        count, inner = sizes.product(extents), coordinates(extents, first=len(shape))
        if unrolled is None:  # a symbolic extent would not be, and must give the same sum
            unrolled = 1 if self.options.batch_invariant and monoid is SUM else UNROLLED

        def total(i: Coords) -> Expr:
            if isinstance(count, int) and 0 < count <= unrolled:
                parts = [term(i, sizes.unflatten(k, extents)) for k in range(count)]
                start: Expr = ex.const(monoid.identity(parts[0].type), parts[0].type)
                return functools.reduce(functools.partial(ex.apply, monoid.op.name), parts, start)
            over, x = only_axes(inner), term(i, inner)
            if not self._adds_exactly(monoid, x):
                return Reduce(monoid, over, x)
            largest = self.compute(shape, lambda _: Reduce(MAX, over, finite_size(x)))
            return exact_sum(lambda monoid, x: Reduce(monoid, over, x), x, largest.at(i))

        return self.compute(shape, total)

    def reduce(self, monoid: Monoid, shape: Shape, dims: Sequence[int], formula: Formula) -> View:
        """`formula` over `shape`, combined along `dims`, which stay with size 1."""

        def term(i: Coords, r: Coords) -> Expr:
            inner = dict(zip(dims, r, strict=True))
            return formula(tuple(inner.get(dim, coord) for dim, coord in enumerate(i)))

        kept = [1 if dim in dims else n for dim, n in enumerate(shape)]
        extents = [shape[dim] for dim in dims]
        unrolled = 1 if self._is_short_row(shape, dims, formula) else None
        return self.fold(monoid, kept, extents, term, unrolled=unrolled)

    def _adds_exactly(self, monoid: Monoid, term: Expr) -> bool:
        return self.options.batch_invariant and monoid is SUM and term.type.is_float

    def _is_short_row(self, shape: Shape, dims: Sequence[int], formula: Formula) -> bool:
        """As for coordinates of 3. Unrolled, it could not fuse with the ops on whole rows."""
        is_short = sizes.hint(sizes.product(shape[dim] for dim in dims)) <= UNROLLED
        is_large = sizes.hint(sizes.product(shape)) >= MANY_SHORT_ROWS
        if not (is_short and is_large and self.traits.tiles_have_planes):
            return False
        return any(self.is_innermost(lazy(shape, formula), dim) for dim in dims)

    def scan(self, monoid: Monoid, shape: Shape, dim: int, formula: Formula) -> View:
        def running(i: Coords) -> Expr:
            along, x = only_axes(i[dim : dim + 1]), formula(i)
            if not (along and self._adds_exactly(monoid, x)):
                return Scan(monoid, along, x) if along else x
            largest = self.reduce(MAX, shape, [dim], lambda j: finite_size(formula(j)))
            return exact_sum(lambda monoid, x: Scan(monoid, along, x), x, largest.at(i))

        return self.compute(shape, running)

    def scatter(
        self,
        base: View,
        shape: Shape,
        update: Callable[[Coords], tuple[Shape, Expr, Expr]],
        combine: Monoid | None = None,
    ) -> View:
        """`base` after one update per coordinate of `shape`: a place, an element and a mask.

        `base` is a stage's result, which is overwritten, so nothing else may read it.
        """
        assert base.whole is not None
        coords = coordinates(shape)
        place, element, mask = update(coords)
        out, body = self.value(base.shape, base.dtype), ex.cast(element, base.type)
        guard = None if mask is ex.TRUE else mask
        return self.add(
            Store(out, only_axes(coords), tuple(place), body, guard, combine, base.whole)
        )

    def stage_of(self, value: Value) -> Stage | None:
        """The one that computes `value`, unless it has been moved."""
        position = self._positions.get(value, len(self.steps))
        step = self.steps[position] if position < len(self.steps) else None
        return step if isinstance(step, Stage) and step.store.out is value else None

    def keep(self, value: Value) -> None:
        """If a stage computes `value`, that is then not inlined."""
        if (stage := self.stage_of(value)) is not None:
            self.steps[self._positions[value]] = replace(stage, is_kept=True)

    def after(self, value: Value) -> list[AnyStep]:
        """The steps since the stage that computes `value`."""
        return self.steps[self._positions[value] + 1 :]

    def uncopied(self, view: View) -> View:
        """`view`, read from what the last few steps copied it from."""
        for step in self.steps[: -RECENT - 1 : -1]:
            if step.overwrites or not isinstance(load := view.element, Load):
                break
            if isinstance(step, Stage) and step.store.out is load.value and step.is_dense:
                source = step.store.body
                if (
                    not isinstance(source, Load)
                    or load.operands
                    or source.value.dtype is not view.dtype
                ):
                    break
                copied = View(load.value.shape, view.dtype, source)
                view = replace(view, element=copied.at(load.coords, ex.TRUE))
        return view

    def is_innermost(self, view: View, dim: int) -> bool:
        """Whether `dim` will likely have stride 1, as in what the last steps compute it from."""
        stages = (step for step in self.steps[-RECENT:] if isinstance(step, Stage))
        bodies = {s.store.out: s.store.body for s in stages if s.is_dense and not s.folded}
        element, axis = view.element, coordinates(view.shape)[dim]
        while isinstance(axis, Axis):
            loads = [x for x in walk([element]) if isinstance(x, Load) and x.axes == element.axes]
            if laid := [x for x in loads if x.value in self.strides]:
                offset = sizes.dot(laid[0].coords, self.strides[laid[0].value])
                return sizes.stride_along(sizes.recombine(offset), axis) == 1
            if (load := next((x for x in loads if x.value in bodies), None)) is None:
                break
            element = View(load.value.shape, load.value.dtype, bodies[load.value]).at(load.coords)
        return False

    def laid_out(self, view: View, order: Sequence[int]) -> View:
        """A copy that really is in memory, packed with its dimensions in `order`."""
        copy, stage = self.compute(view.shape, view.at, view.dtype), self.steps.pop()
        assert isinstance(stage, Stage)
        self.steps.append(replace(stage, is_kept=True))
        self.strides[stage.store.out] = sizes.dense_strides(view.shape, order)
        return copy

    def strided(self, view: View, strides: Shape) -> Window:
        """`view` in memory with these strides, copied only if it cannot be had in place."""
        strides = tuple(strides)
        if isinstance(load := view.element, Load) and load.mask is None:
            if view.whole is not None:
                self.strides.setdefault(view.whole, strides)
            if (actual := self.strides.get(load.value)) is not None:
                offset = sizes.recombine(sizes.dot(load.coords, actual))
                offset -= sizes.dot(coordinates(view.shape), strides)
                if not sizes.varies(offset):
                    return Window(load.value, view.shape, strides, offset)
        return self.once(Builder._copied, view, strides)

    def _copied(self, view: View, strides: Shape) -> Window:
        return self.strided(self.compute(view.shape, view.at, view.dtype), strides)
