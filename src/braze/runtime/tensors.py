"""The steps that allocate, view, check and free tensors, following a plan's placement."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from braze import sizes
from braze.ir.expr import Value
from braze.ir.graph import Window
from braze.ir.host import Allocate, Conform
from braze.ir.origin import Origin
from braze.ir.plan import Arena, Plan
from braze.ir.program import Cell, Step
from braze.runtime import shim
from braze.runtime.emitter import Emitter, Place
from braze.sizes import Size

LANE_ALIGNMENT = 256  # bytes; what cuBLAS needs to pick its fastest kernels
# torch's GPU allocator keeps blocks of this size apart from small ones. So the small results that a
# caller keeps do not take such an arena's place, and its address, a key of CUDA graphs, repeats.
STEADY_BYTES = (1 << 20) + LANE_ALIGNMENT


class Tensors:
    """Tracks which slot holds each home's storage, and as which window."""

    def __init__(self, plan: Plan, emitter: Emitter) -> None:
        self._plan = plan
        self._out = emitter
        self._held: dict[Value, tuple[int, Window]] = {}
        self._addresses: dict[Value, int] = {}
        self._foreign: set[Value] = set()
        self._arena_of = {value: arena for arena in plan.arenas for value in arena.values}
        self._arena_slots: dict[Arena, int] = {}
        # A home is allocated as the window that it is returned as, to save making a view.
        self._returned_as = {
            plan.home(port.value): port
            for port in plan.interface.outputs
            if isinstance(port, Window) and self._is_all_of_its_home(port)
        }

    def _is_all_of_its_home(self, window: Window) -> bool:
        reach = sizes.dot([n - 1 for n in window.shape], window.strides) + 1
        return window.offset == 0 and reach == self._plan.elements(window.value)

    def receive(self, window: Window) -> int:
        """A slot for a tensor that something else allocates."""
        slot = self._out.slot()
        self._held[window.value] = (slot, window)
        self._foreign.add(window.value)
        return slot

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """For steps that may be jumped over. What they allocate is freed when they end."""
        held, addresses = len(self._held), len(self._addresses)
        yield
        while len(self._held) > held:  # both only grow, and the latest entry is last
            self.free(next(reversed(self._held)))
            self._held.popitem()
        while len(self._addresses) > addresses:
            self._addresses.popitem()

    def is_foreign(self, value: Value) -> bool:
        return self._plan.home(value) in self._foreign

    def slot_of(self, value: Value) -> int:
        return self._held[self._plan.home(value)][0]

    def allocate(self, value: Value, window: Window | None = None) -> None:
        """Make sure that `value` has storage."""
        home = self._plan.home(value)
        if home in self._held or home in self._addresses:
            return
        if home in self._arena_of:
            self._open(self._arena_of[home])
            return
        window = (
            window
            or self._returned_as.get(home)
            or Window(home, home.shape, self._plan.strides[home])
        )
        self._held[home] = (self._new(window), replace(window, value=home))

    def address(self, value: Value) -> int:
        home = self._plan.home(value)
        if home not in self._addresses:
            self._addresses[home] = self._out.register()
            self._out.emit(Step.DATA, self._addresses[home], self.slot_of(home))
        return self._addresses[home]

    def start(self, window: Window) -> int:
        """A register with the address of the first element of `window`."""
        offset = self._out.size(window.offset * window.value.dtype.itemsize)
        return self._out.combine(Step.ADD, [self.address(window.value), offset])

    def tensor(self, window: Window) -> tuple[int, bool]:
        """A slot that holds `window`, and whether it was made for this use."""
        out, home = self._out, self._plan.home(window.value)
        if home in self._held and self._held[home][1] == replace(window, value=home):
            return self.slot_of(home), False
        slot, layout = out.slot(), out.layout(window.shape, window.strides)
        if home in self._held:
            out.emit(Step.VIEW, slot, self.slot_of(home), out.size(window.offset), *layout)
        else:
            out.emit(Step.WRAP, slot, self.start(window), *shim.kind(home), *layout)
        return slot, True

    def expect(
        self, window: Window, origin: Origin, *, trusted: bool = True, step: Step = Step.HOST
    ) -> None:
        """Check that a received tensor is as it was traced. A `trusted` one may be restrided."""
        slot, value = self.slot_of(window.value), window.value
        layout, place = self._out.layout(window.shape, window.strides), (Cell.SLOT, slot)
        if trusted and (dtype := shim.dtype_code(value.dtype)) is not None:
            self._out.emit(Step.EXPECT, slot, dtype, *layout)
        conform = Conform(origin.op, value.dtype, value.device, trusted)
        self._out.call_host(conform, [place, *_numbers(layout)], [place], step)

    def copy(self, target: Value, source: Window) -> None:
        """Copy all that `source` reaches over, on a GPU."""
        length = self._out.size(sizes.span(source.shape, source.strides) * target.dtype.itemsize)
        self._out.emit(Step.COPY, self.address(target), self.address(source.value), length)

    def adopt(self, target: Value, source: Window) -> None:
        """Make `source` the storage of `target`, which no step may have used yet."""
        self._foreign.add(target)
        self._out.emit(Step.SHARE, self.slot_of(target), self.slot_of(source.value))
        self._out.emit(Step.DATA, self.address(target), self.slot_of(target))

    def scratch(self, length: Size, device: torch.device, step: Step = Step.NEW) -> tuple[int, int]:
        """A slot with `length` bytes that hold no value, and a register with their address."""
        storage = Value("scratch", (length,), torch.uint8, device)
        slot, address = self._new(Window(storage, (length,), (1,)), step), self._out.register()
        self._out.emit(Step.DATA, address, slot)
        return slot, address

    def free(self, what: Value | Arena) -> None:
        if isinstance(what, Arena):
            step = Step.SPARE if what.device.type == "cpu" else Step.FREE
            self._out.emit(step, self._arena_slots[what])
        else:
            self._out.emit(Step.FREE, self.slot_of(what))

    def _new(self, window: Window, step: Step = Step.NEW) -> int:
        out, value = self._out, window.value
        slot, layout = out.slot(), out.layout(window.shape, window.strides)
        if shim.dtype_code(value.dtype) is not None:
            out.emit(step, slot, *shim.kind(value), *layout)
        out.call_host(Allocate(value.dtype, value.device), _numbers(layout), [(Cell.SLOT, slot)])
        return slot

    def _open(self, arena: Arena) -> None:
        """Lanes lie end to end, each as wide as its widest turn is in this call."""
        out = self._out
        starts: dict[Value, Size] = {}
        end: Size = 0
        for lane in arena.lanes:
            widths: dict[Size, None] = {}
            for turn in lane:
                *offsets, width = itertools.accumulate(map(self._room, turn), initial=0)
                starts.update(zip(turn, (end + offset for offset in offsets), strict=True))
                widths[width] = None
            end += functools.reduce(sizes.maximum, widths)
        if any(partition.device == arena.device for partition in self._plan.partitions):
            end = sizes.maximum(end, STEADY_BYTES)
        step = Step.REUSE if arena.device.type == "cpu" else Step.NEW
        self._arena_slots[arena], base = self.scratch(end, arena.device, step)
        for value, start in starts.items():
            self._addresses[value] = out.combine(Step.ADD, [base, out.size(start)])

    def _room(self, value: Value) -> Size:
        need = sizes.maximum(self._plan.elements(value) * value.dtype.itemsize, 1)
        return sizes.ceildiv(need, LANE_ALIGNMENT) * LANE_ALIGNMENT


def _numbers(layout: Sequence[int]) -> list[Place]:
    return [(Cell.INT, register) for register in layout[1:]]
