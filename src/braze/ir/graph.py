"""The Graph: one stage or library call per op, over values that never change."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from braze.interning import derived
from braze.ir.expr import Expr, Fold, Load, Value
from braze.ir.host import HostCall
from braze.ir.kernel import Launch
from braze.ir.origin import Origin
from braze.ir.store import Store, coordinates
from braze.ir.walk import walk
from braze.sizes import Axis, Size, Symbol


@dataclass(frozen=True)
class Patch:
    """An array that has the elements `base`, except where `store` puts others."""

    base: Expr
    store: Store


@dataclass(frozen=True, eq=False)
class Stage:
    """A store with its provenance. All its folds are over the same axes."""

    store: Store
    origins: tuple[Origin, ...]
    rounds: bool = False  # readers see it rounded to its dtype even if it is never stored
    pieces: tuple[Store, ...] = ()  # stores to disjoint parts, which together do the same
    patch: Patch | None = None  # the same again, as a change to part of another array
    is_kept: bool = False  # it is never inlined, since its layout is what its readers want

    @derived
    def nodes(self) -> list[Expr]:
        return walk(self.store.roots)

    @derived
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @derived
    def folded(self) -> tuple[Axis, ...]:
        """The axes that it reduces or scans."""
        return next((node.over for node in self.nodes if isinstance(node, Fold)), ())

    @derived
    def is_dense(self) -> bool:
        """Whether it defines each element of a new value, at that element's own coordinates."""
        store = self.store
        plain = store.over is None and store.mask is None
        return plain and store.coords == coordinates(store.out.shape)

    @property
    def reads(self) -> list[Value]:
        over = [] if self.store.over is None else [self.store.over]
        return [node.value for node in self.loads] + over

    @property
    def writes(self) -> list[Value]:
        return [self.store.out]

    @property
    def overwrites(self) -> list[Value]:
        return [] if self.store.over is None else [self.store.over]


@dataclass(frozen=True)
class Window:
    """A strided tensor in the storage of `value`. Offset and strides count elements."""

    value: Value
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0
    twin: int = 0  # tells apart outputs that are separate tensors, though alike in all else


@dataclass(frozen=True)
class Number:
    """A Python number known only at run time. A float is held as its bits.

    One with a `formula` is held nowhere: the kernels that need it compute it.
    """

    size: Size
    kind: type = int
    formula: Expr | None = None


@dataclass(frozen=True, eq=False)
class Opaque:
    """A Python object that braze hands on without looking inside."""

    name: str


Port: TypeAlias = Window | Number | Opaque
"""Whatever crosses between a program and the outside."""


@dataclass(frozen=True, eq=False)
class Call:
    """An op that runs outside braze's kernels.

    `run` takes the `operands` and returns the `results`, both flat. `native` is set for a
    library call that the executor can make without Python.

    With no `run` the executor does it alone. It follows `control` if there is one, and otherwise
    makes each result its operand; a number made from a tensor is the bits of its one element.
    """

    run: HostCall | None
    operands: tuple[Port, ...]
    results: tuple[Port | None, ...]  # None: dropped
    origins: tuple[Origin, ...]
    reason: str | None = None  # why it is not lowered; None for a library call by design
    native: Native | None = None
    given: tuple[Window, ...] = ()  # results that the caller allocates and passes first
    overwrites: tuple[Value, ...] = ()  # operands that it mutates
    aliases: bool = False  # its results may share storage with its operands
    ordered: bool = False  # it has an effect, so it keeps its place among such calls
    barrier: bool = False  # later steps rely on a size that it learns or a fact that it checks
    control: Branch | WhileLoop | None = None
    unless: tuple[tuple[Size, Size], ...] | None = None  # it is skipped if no pair descends
    trusted: bool = True  # its results are taken to be as traced, but for their strides

    @property
    def lets_go(self) -> bool:
        """Whether it is sure to keep no operand, and to return no view of one."""
        return self.native is not None and not self.aliases

    @property
    def renames(self) -> bool:
        """Whether it only gives its operand's storage a new value, around an op that mutates it."""
        return self.run is None and self.control is None and bool(self.overwrites)

    @property
    def reads_bits(self) -> bool:
        kinds = [type(port) for port in (*self.operands, *self.results)]
        return self.run is None and self.control is None and kinds == [Window, Number]

    @property
    def reads(self) -> list[Value]:
        return [port.value for port in self.operands if isinstance(port, Window)]

    @property
    def writes(self) -> list[Value]:
        return [port.value for port in (*self.given, *self.results) if isinstance(port, Window)]


class Join(Call):
    """Its operands are the pieces of its given value, written in its storage. Nothing runs."""


@dataclass(frozen=True, eq=False)
class Body:
    """A subgraph. It sees the symbols and opaque objects of the graphs around it."""

    graph: Graph


@dataclass(frozen=True)
class Branch:
    """Runs the body numbered `choice` on the operands."""

    bodies: tuple[Body, ...]
    choice: Size


@dataclass(frozen=True)
class WhileLoop:
    """If `enters`, runs `body` until its first output is 0.

    Its other outputs replace its leading inputs each time, and in the end are the results.
    """

    body: Body
    enters: Size

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)


@dataclass(frozen=True)
class Native:
    """An ATen overload with its arguments in schema order, tensors and sizes as ports."""

    op: Any
    arguments: tuple[object, ...]


@dataclass(frozen=True)
class Fact:
    """The run-time source of a symbol: a size or stride of an input."""

    symbol: Symbol
    tensor: Value
    dim: int
    is_stride: bool


@dataclass(frozen=True)
class Interface:
    """How a graph meets its caller. Every pass leaves it alone."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: Mapping[Port, object] = field(default_factory=dict)
    facts: tuple[Fact, ...] = ()
    mutated: frozenset[Value] = frozenset()  # the new values of inputs, in the inputs' storage
    hints: Mapping[Size, tuple[int, ...]] = field(default_factory=dict)  # the sizes to tune for
    borrowed: frozenset[Value] = frozenset()  # inputs of a backward graph that its caller holds too

    @derived
    def given(self) -> frozenset[Value]:
        """The values whose storage belongs to the caller or to the graph's module."""
        ports = (*self.inputs, *self.constants)
        return frozenset(port.value for port in ports if isinstance(port, Window))

    @derived
    def returned(self) -> frozenset[Value]:
        return frozenset(port.value for port in self.outputs if isinstance(port, Window))


AnyStep: TypeAlias = Stage | Launch | Call


@dataclass(frozen=True)
class Graph:
    """Steps in an order that can run. `strides` holds the layouts that are already fixed.

    A formula with a `Dot` has axes that fusion may not rearrange, so it is a launch from the start.
    """

    interface: Interface
    steps: tuple[AnyStep, ...]
    strides: Mapping[Value, tuple[Size, ...]]

    @property
    def stages(self) -> Iterator[Stage]:
        return (step for step in self.steps if isinstance(step, Stage))

    @property
    def bodies(self) -> Iterator[Body]:
        """Those of its own steps and, in turn, of theirs. One may occur many times."""
        for step in self.steps:
            for body in step.control.bodies if isinstance(step, Call) and step.control else ():
                yield body
                yield from body.graph.bodies
