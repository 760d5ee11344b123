"""From a placed plan to a Program."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from braze.ir.expr import Value
from braze.ir.graph import Call, Join, Number, Opaque, Origin, Port, Window
from braze.ir.kernel import Launch, Plan
from braze.ir.program import Cell, Program, Step
from braze.runtime import shim
from braze.runtime.catalogue import Catalogue, Listing
from braze.runtime.emitter import Emitter, Place
from braze.runtime.launches import emit_launch
from braze.runtime.tensors import Tensors

_CELLS = {int: Cell.INT, float: Cell.FLOAT, bool: Cell.BOOL}
_HOOK = Origin("input", "A saved-tensor hook")


class Assembler:
    """One pass over the steps.

    With `owns_inputs`, as in a backward graph, no guard has seen the inputs. Each one's layout is
    checked before its first use, and it is dropped after its last.
    """

    def __init__(self, plan: Plan, catalogue: Catalogue, *, owns_inputs: bool) -> None:
        self.listings: dict[Launch, Listing] = {}
        self._plan = plan
        self._catalogue = catalogue
        self._owns_inputs = owns_inputs
        self._out = Emitter()
        self._tensors = Tensors(plan, self._out)
        self._objects: dict[Opaque, int] = {}
        self._functions: dict[str, int] = {}
        self._device: torch.device | None = None
        self._used = plan.interface.returned.union(*(step.reads for step in plan.steps))

    def run(self) -> Program:
        plan, out = self._plan, self._out
        interface = plan.interface
        inputs = [self._receive(port) for port in interface.inputs]
        constants = {self._receive(port)[1]: item for port, item in interface.constants.items()}
        for fact in interface.facts:
            step = Step.STRIDE if fact.is_stride else Step.SIZE
            out.emit(step, out.define(fact.symbol), self._tensors.slot_of(fact.tensor), fact.dim)
        saved = interface.inputs if self._owns_inputs else ()
        unchecked = {p.value: p for p in saved if isinstance(p, Window) and _has_layout(p)}
        for k, planned in enumerate(plan.steps):
            for value in planned.reads:
                if value in unchecked:
                    self._tensors.expect(unchecked.pop(value), _HOOK)
            if isinstance(planned, Launch):
                self._select(planned.device)
                self.listings[planned] = emit_launch(
                    planned, plan, self._catalogue, self._tensors, out
                )
            elif not isinstance(planned, Join):
                self._call(planned)
            for freed in plan.frees.get(k, ()):
                if self._owns_inputs or freed not in interface.given:
                    self._tensors.free(freed)
        handed = {port: self._hand_over(port, []) for port in dict.fromkeys(interface.outputs)}
        return Program(
            code=tuple(out.code),
            registers=tuple(out.registers),
            slots=out.slots,
            constants=constants,
            inputs=tuple(n for place in inputs for n in place),
            outputs=tuple(n for port in interface.outputs for n in handed[port]),
            kernels=tuple(self._catalogue.slots),
            functions=tuple(self._functions),
            callbacks=tuple(out.callbacks),
        )

    def _receive(self, port: Port | None) -> Place:
        if isinstance(port, Window):
            return Cell.SLOT, self._tensors.receive(port)
        if isinstance(port, Number):
            return _CELLS[port.kind], self._out.define(port.size)
        if port is None:
            return Cell.NOWHERE, 0
        self._objects[port] = self._out.slot()
        return Cell.SLOT, self._objects[port]

    def _hand_over(self, port: Port, temporary: list[int]) -> Place:
        if isinstance(port, Number):
            return _CELLS[port.kind], self._out.size(port.size)
        if isinstance(port, Opaque):
            return Cell.SLOT, self._objects[port]
        slot, made = self._tensors.tensor(port)
        temporary.extend([slot] * made)
        return Cell.SLOT, slot

    def _select(self, device: torch.device) -> None:
        if device.type == "cuda" and device != self._device:
            self._out.emit(Step.DEVICE, device.index or 0)
            self._device = device

    def _call(self, call: Call) -> None:
        out, tensors = self._out, self._tensors
        if call.run is None:
            (element,), (bits,) = call.operands, call.results
            assert isinstance(element, Window) and isinstance(bits, Number)
            width = element.value.dtype.itemsize
            out.emit(Step.READ, out.define(bits.size), tensors.start(element), width)
            return
        for window in call.given:
            tensors.allocate(window.value, window)
        temporary: list[int] = []
        ports = (*call.given, *call.operands)
        places = {port: self._hand_over(port, temporary) for port in dict.fromkeys(ports)}
        results = [self._receive(port) for port in call.results]
        if call.native is not None:
            self._try_native(call, places, results, temporary)
        out.call_host(call.run, [places[port] for port in ports], results)
        for slot in temporary:
            out.emit(Step.FREE, slot)
        for port in call.results:
            if isinstance(port, Window) and port.value in self._used and _has_layout(port):
                tensors.expect(port, call.origins[-1])
        if call.native is None:
            self._device = None  # Python may have switched the device or the stream

    def _try_native(
        self, call: Call, places: dict[Port, Place], results: Sequence[Place], temporary: list[int]
    ) -> None:
        assert call.native is not None
        values: list[Value] = [*call.writes, *call.reads]
        self._select(values[0].device)
        slots = [index if cell is Cell.SLOT else self._out.slot() for cell, index in results]
        temporary += (
            s for s, (cell, _) in zip(slots, results, strict=True) if cell is not Cell.SLOT
        )
        given = [places[window][1] for window in call.given]
        operands = shim.arguments(self._out, call.native, lambda w: places[w][1], given, slots)
        if operands is not None:
            name = shim.function_name(call.native, values[0].device)
            self._out.emit(
                Step.NATIVE, self._functions.setdefault(name, len(self._functions)), *operands
            )


def _has_layout(window: Window) -> bool:
    """Ops describe the placeholders among their results loosely: as empty tensors or scalars."""
    return bool(window.shape) and 0 not in window.shape
