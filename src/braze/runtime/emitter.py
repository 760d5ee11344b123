"""Writes a Program's steps, and allocates the registers and slots that they name."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from braze import sizes
from braze.errors import InternalError
from braze.ir.host import HostCall
from braze.ir.program import Cell, Step
from braze.sizes import Atom, Binary, Div, Max, Min, Mod, Size

_STEPS = {Div: Step.DIV, Mod: Step.MOD, Min: Step.MIN, Max: Step.MAX}

Place = tuple[Cell, int]


class Emitter:
    """A register that holds a size is written once, and reused until the end of its scope."""

    def __init__(self) -> None:
        self.code: list[int] = []
        self.registers: list[int] = []
        self.slots = 0
        self.callbacks: dict[HostCall, int] = {}
        self.partitions = 0
        self._asked: set[Size] = set()
        self._constants: dict[int, int] = {}
        self._sizes: dict[Size, int] = {}
        self._computed: dict[tuple[Step, int, int], int] = {}

    def emit(self, step: Step, *operands: int) -> None:
        self.code += (step, len(operands), *operands)

    def register(self, initial: int = 0) -> int:
        self.registers.append(initial)
        return len(self.registers) - 1

    def slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def define(self, symbol: Size) -> int:
        """A register for a symbol, which the caller makes a step write."""
        register = self._sizes[symbol] = self.register()
        return register

    def size(self, size: Size) -> int:
        """A register that holds `size` from here on."""
        if isinstance(size, int):
            if size not in self._constants:
                self._constants[size] = self.register(size)
            return self._constants[size]
        self._asked.add(size)
        if size not in self._sizes:
            self._sizes[size] = self._compute(size)
        return self._sizes[size]

    def combine(self, step: Step, registers: Iterable[int]) -> int:
        return functools.reduce(functools.partial(self._binary, step), registers)

    def layout(self, shape: Sequence[Size], strides: Sequence[Size]) -> list[int]:
        return [len(shape), *map(self.size, shape), *map(self.size, strides)]

    def call_host(
        self,
        call: HostCall,
        operands: Sequence[Place],
        results: Sequence[Place],
        step: Step = Step.HOST,
    ) -> None:
        index = self.callbacks.setdefault(call, len(self.callbacks))
        places = [number for place in (*operands, *results) for number in place]
        self.emit(step, index, len(operands), *places)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """For steps that may be jumped over: what they compute is forgotten afterwards."""
        outer, computed = dict(self._sizes), len(self._computed)
        yield
        self._sizes = outer
        while len(self._computed) > computed:
            self._computed.popitem()

    def sizes_read(self, emit_steps: Callable[[], None]) -> list[int]:
        """Emits steps in a scope. Gives the registers of the outer, varying sizes that they use."""
        self._asked.clear()
        with self.scope():
            emit_steps()
        return sorted(self._sizes[size] for size in self._asked if size in self._sizes)

    def mark(self, label: int) -> None:
        """Make the register `label` hold the position of the next step."""
        self.registers[label] = len(self.code)

    def jump(self, label: int, condition: int | None = None) -> None:
        self.emit(Step.JUMP, label, self.size(1) if condition is None else condition)

    def assign(self, targets: Sequence[Place], sources: Sequence[Place]) -> None:
        for (cell, target), (_, source) in zip(targets, sources, strict=True):
            if cell is Cell.SLOT:
                self.emit(Step.SHARE, target, source)
            else:
                self.emit(Step.ADD, target, source, self.size(0))

    def release(self, places: Iterable[Place]) -> None:
        for cell, index in places:
            if cell is Cell.SLOT:
                self.emit(Step.FREE, index)

    def _binary(self, step: Step, a: int, b: int) -> int:
        if (step, a, b) not in self._computed:
            result = self._computed[step, a, b] = self.register()
            self.emit(step, result, a, b)
        return self._computed[step, a, b]

    def _compute(self, size: sizes.Poly) -> int:
        if isinstance(size, Binary):
            return self._binary(_STEPS[type(size)], self.size(size.left), self.size(size.right))
        if isinstance(size, Atom):
            raise InternalError(f"{size} is used before anything defines it")
        products = []
        for atoms, factor in size.terms:
            factors: list[Size] = [*atoms] if factor == 1 and atoms else [*atoms, factor]
            products.append(self.combine(Step.MUL, map(self.size, factors)))
        return self.combine(Step.ADD, products)
