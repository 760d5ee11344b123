"""From a placed plan to a Program."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from braze.frontend import capturable, collectives, schemas
from braze.ir.expr import Value
from braze.ir.graph import Body, Branch, Call, Join, Native, Number, Opaque, Port, WhileLoop, Window
from braze.ir.host import Hole, Invoke, Unshare
from braze.ir.kernel import Launch
from braze.ir.origin import Origin
from braze.ir.partition import Partition
from braze.ir.plan import Arena, Dispatch, Plan
from braze.ir.program import Cell, Program, Step
from braze.runtime import dispatcher, shim
from braze.runtime.catalogue import Catalogue, Listing
from braze.runtime.control import (
    Routine,
    emit_branch,
    emit_loop,
    emit_partition,
    emit_routine,
    emit_table,
)
from braze.runtime.emitter import Emitter, Place
from braze.runtime.launches import emit_launch
from braze.runtime.tensors import Tensors
from braze.sizes import Size

_CELLS = {int: Cell.INT, float: Cell.FLOAT, bool: Cell.BOOL}
_HOOK = Origin("input", "A saved-tensor hook")
_DETACH = Invoke(torch.ops.aten.detach.default, (Hole(0),), {}, str(_HOOK), leaves=1)


@dataclass
class _Whole:
    """What a graph and its bodies share."""

    catalogue: Catalogue
    plans: Mapping[Body, Plan]
    out: Emitter = field(default_factory=Emitter)
    listings: dict[Launch, Listing] = field(default_factory=dict)
    constants: dict[int, object] = field(default_factory=dict)
    objects: dict[Opaque, int] = field(default_factory=dict)
    functions: dict[str, int] = field(default_factory=dict)
    routines: dict[Body, Routine] = field(default_factory=dict)


def assemble(
    plan: Plan, bodies: Mapping[Body, Plan], catalogue: Catalogue, *, owns_inputs: bool
) -> tuple[Program, dict[Launch, Listing]]:
    """With `owns_inputs`, as in a backward graph, no guard has seen the inputs. Each one's layout
    is checked before its first use, and it is dropped after its last."""
    whole = _Whole(catalogue, bodies)
    inputs, outputs = _Assembler(plan, whole, owns_inputs).run()
    program = Program(
        code=tuple(whole.out.code),
        registers=tuple(whole.out.registers),
        slots=whole.out.slots,
        constants=whole.constants,
        inputs=tuple(n for place in inputs for n in place),
        outputs=tuple(n for place in outputs for n in place),
        kernels=tuple(catalogue.slots),
        functions=tuple(whole.functions),
        callbacks=tuple(whole.out.callbacks),
    )
    return program, whole.listings


class _Assembler:
    """One pass over the steps of one plan."""

    def __init__(self, plan: Plan, whole: _Whole, owns_inputs: bool) -> None:
        self._plan = plan
        self._whole = whole
        self._owns_inputs = owns_inputs
        self._out = whole.out
        self._tensors = Tensors(plan, self._out)
        self._device: torch.device | None = None
        self._used = plan.interface.returned.union(*(step.reads for step in plan.steps))
        self._recorded: Partition | None = None  # the one whose units are being emitted
        self._pays: int | None = None  # a register; where it is 0, no result need be copied
        saved = plan.interface.inputs if owns_inputs else ()
        self._unchecked = {p.value: p for p in saved if isinstance(p, Window) and _has_layout(p)}

    def run(self) -> tuple[list[Place], list[Place]]:
        """Where the inputs go, and where the outputs end up."""
        plan, out, whole = self._plan, self._out, self._whole
        interface = plan.interface
        inputs = [self._receive(port) for port in interface.inputs]
        for port, item in interface.constants.items():
            whole.constants[self._receive(port)[1]] = item
        for fact in interface.facts:
            step = Step.STRIDE if fact.is_stride else Step.SIZE
            out.emit(step, out.define(fact.symbol), self._tensors.slot_of(fact.tensor), fact.dim)
        for port in interface.inputs:
            if isinstance(port, Window) and port.value in plan.donated:
                self._take_over(port.value)
        done = 0
        for partition in plan.partitions:
            self._steps(range(done, partition.steps.start))
            self._partition(partition)
            done = partition.steps.stop
        self._steps(range(done, len(plan.steps)))
        handed = {port: self._hand_over(port, []) for port in dict.fromkeys(interface.outputs)}
        return inputs, [handed[port] for port in interface.outputs]

    def _take_over(self, value: Value) -> None:
        """The slot first lets go of the tensor, so that whatever else holds it counts as a user of
        the storage."""
        place = [(Cell.SLOT, self._tensors.slot_of(value))]
        self._out.call_host(_DETACH, place, place)
        self._out.call_host(Unshare(), place, place)

    def _steps(self, positions: range, kept: Container[Value | Arena] = ()) -> None:
        plan = self._plan
        for k in positions:
            step = plan.steps[k]
            self._check_inputs(step)
            self._step(step)
            for dead in plan.frees.get(k, ()):
                if dead not in kept:
                    self._free(dead)

    def _step(self, step: Launch | Call) -> None:
        if isinstance(step, Launch):
            self._select(step.device)
            self._whole.listings[step] = emit_launch(
                step, self._plan, self._whole.catalogue, self._tensors, self._out
            )
        elif isinstance(step, Dispatch):
            self._dispatch(step)
        elif self._recorded and not self._recorded.copied.isdisjoint(step.writes):
            self._call_and_copy(step, self._recorded.copied)
        elif not isinstance(step, Join) and not (self._recorded and step.renames):
            self._call(step)

    def _dispatch(self, dispatch: Dispatch) -> None:
        for value in dispatch.writes:
            self._tensors.allocate(value)
        self._select(dispatch.writes[0].device)
        before, after = self._device, set()

        def emit_case(number: int) -> None:
            with self._tensors.scope():
                self._device = before
                for step in dispatch.cases[number]:
                    self._step(step)
            after.add(self._device)

        emit_table(self._out, self._out.size(dispatch.choice), dispatch.table, emit_case)
        self._device = before if after == {before} else None

    def _check_inputs(self, step: Launch | Call) -> None:
        for value in step.reads:
            if value in self._unchecked:
                self._tensors.expect(self._unchecked.pop(value), _HOOK)

    def _free(self, dead: Value | Arena) -> None:
        if self._owns_inputs or dead not in self._plan.interface.given:
            self._tensors.free(dead)

    def _partition(self, partition: Partition) -> None:
        """A replay skips the units, so all that outlasts one happens before or after them."""
        plan, out = self._plan, self._out
        self._select(partition.device)
        dying = (dead for k in partition.steps for dead in plan.frees.get(k, ()))
        kept = dict.fromkeys(dead for dead in dying if dead not in partition.inner)
        units = [
            (self._addresses(unit, partition), functools.partial(self._steps, unit, kept))
            for unit in partition.units
        ]
        pays = out.combine(Step.LESS, [out.size(0), out.size(partition.lag)])
        # A renamed result was shared before the units, so its tensor cannot be exchanged in them.
        renames = any(isinstance(s := plan.steps[k], Call) and s.renames for k in partition.steps)
        always_copies = renames or isinstance(partition.lag, int)
        self._recorded, self._pays = partition, None if always_copies else pays
        emit_partition(out, pays, units)
        self._recorded = None
        for dead in kept:
            self._free(dead)

    def _addresses(self, unit: range, partition: Partition) -> list[int]:
        """Allocates what the steps write, and gives the registers that hold all they touch."""
        plan, tensors = self._plan, self._tensors
        addresses: list[int] = []
        for step in plan.steps[unit.start : unit.stop]:
            self._check_inputs(step)
            if isinstance(step, Call) and step.renames:
                self._call(step)
            ports = (*step.given, *step.results) if type(step) is Call else ()
            windows = {port.value: port for port in ports if isinstance(port, Window)}
            for value in (*step.reads, *step.writes):
                if plan.home(value) not in partition.inner:
                    tensors.allocate(value, windows.get(value))
                    addresses.append(tensors.address(value))
        return addresses

    def _receive(self, port: Port | None) -> Place:
        if isinstance(port, Window):
            return Cell.SLOT, self._tensors.receive(port)
        if isinstance(port, Number):
            return _CELLS[port.kind], self._out.define(port.size)
        if port is None:
            return Cell.NOWHERE, 0
        slot = self._whole.objects[port] = self._out.slot()
        return Cell.SLOT, slot

    def _hand_over(self, port: Port, temporary: list[int]) -> Place:
        if isinstance(port, Number):
            return _CELLS[port.kind], self._out.size(port.size)
        if isinstance(port, Opaque):
            return Cell.SLOT, self._whole.objects[port]
        slot, made = self._tensors.tensor(port)
        temporary.extend([slot] * made)
        return Cell.SLOT, slot

    def _select(self, device: torch.device) -> None:
        is_new = device.type == "cuda" and device != self._device
        if is_new and not self._whole.catalogue.is_hosted(device):
            self._out.emit(Step.DEVICE, device.index or 0)
            self._device = device

    def _call_and_copy(self, call: Call, copied: Container[Value]) -> None:
        """A call whose sizes are too large to record keeps the library's tensors instead."""
        out, tensors = self._out, self._tensors
        kept = [port for port in call.results if isinstance(port, Window) and port.value in copied]
        unread = capturable.has_placeholders(call)
        raws = {
            port.value: replace(port, value=_raw(port.value))
            for port in kept
            if _has_layout(port) or not unread
        }
        if self._pays is not None:
            out.jump(called := out.register(), self._pays)
            for value in raws:
                tensors.free(value)
            out.mark(called)
        swaps: dict[Port | None, Port | None] = {port: raws.get(port.value) for port in kept}
        self._call(replace(call, results=tuple(swaps.get(port, port) for port in call.results)))
        for value, raw in raws.items():
            self._expect(raw, call)
            cases = (tensors.adopt, tensors.copy)
            if self._pays is None:
                tensors.copy(value, raw)
            else:
                emit_table(out, self._pays, (0, 1), lambda k: cases[k](value, raw))  # noqa: B023
            tensors.free(raw.value)

    def _call(self, call: Call) -> None:
        out, tensors = self._out, self._tensors
        if call.reads_bits:
            (element,), (bits,) = call.operands, call.results
            assert isinstance(element, Window) and isinstance(bits, Number)
            width = element.value.dtype.itemsize
            out.emit(Step.READ, out.define(bits.size), tensors.start(element), width)
            return
        if not (call.run or call.control or call.results or call.given):
            return  # it only kept steps in order
        for window in call.given:
            tensors.allocate(window.value, window)
        temporary: list[int] = []
        ports = (*call.given, *call.operands)
        places = {port: self._hand_over(port, temporary) for port in dict.fromkeys(ports)}
        operands = [places[port] for port in call.operands]
        results = [self._receive(port) for port in call.results]
        if call.control is not None:
            self._control(call.control, operands, results)
        elif call.run is None:
            out.assign(results, operands)
        else:
            skip = self._skip(call.unless)
            if call.native or self._recorded:
                for window in (port for port in places if isinstance(port, Window)):
                    # The op reads these off the tensor, so a recording depends on them too.
                    out.layout(window.shape, window.strides)
            native = self._without_python(call)
            is_twin = native and self._try_native(call, native, places, results, temporary)
            step = Step.ENQUEUE if self._recorded and not is_twin else Step.HOST
            out.call_host(call.run, [places[port] for port in ports], results, step)
            out.mark(skip)
        for slot in temporary:
            out.emit(Step.FREE, slot)
        for port in call.results if call.run or call.control else ():
            is_used = isinstance(port, Window) and port.value in self._used
            if isinstance(port, Window) and is_used and (_has_layout(port) or not call.trusted):
                self._expect(port, call)
        is_unknown = call.run and not (call.native or self._recorded) and call.unless is None
        if call.control or is_unknown:
            self._device = None  # a body or Python may have switched the device or the stream

    def _expect(self, result: Window, call: Call) -> None:
        """Python checks every result that is not trusted, which must not stop its recording."""
        step = Step.ENQUEUE if self._recorded and not call.trusted else Step.HOST
        self._tensors.expect(result, call.origins[-1], trusted=call.trusted, step=step)

    def _without_python(self, call: Call) -> Native | None:
        """The op, if the executor should try it alone.

        A failure is printed and then repeated in Python. So a fallback must have no effect, and be
        one that only enqueues work on a GPU, since the others raise for some data. A collective
        that failed to start has sent nothing, and a wait is not repeated.
        """
        values, invoked = (*call.reads, *call.writes), capturable.invoked(call)
        if invoked and invoked.op.name() in collectives.IN_SHIM and not self._recorded:
            return invoked if call.reads else None
        on_gpu = self._recorded or {value.device.type for value in values} == {"cuda"}
        if call.native or not on_gpu or call.ordered or capturable.obstacle(call):
            return call.native
        return invoked

    def _skip(self, pairs: Sequence[tuple[Size, Size]] | None) -> int:
        """A label that is jumped to if each pair is in order."""
        out, label = self._out, self._out.register()
        if pairs is not None:
            wrong = [out.combine(Step.LESS, [out.size(b), out.size(a)]) for a, b in pairs]
            any_wrong = out.combine(Step.OR, [out.size(0), *wrong])
            out.jump(label, out.combine(Step.LESS, [any_wrong, out.size(1)]))
        return label

    def _control(
        self, control: Branch | WhileLoop, operands: Sequence[Place], results: Sequence[Place]
    ) -> None:
        out, routines = self._out, [self._routine(body) for body in control.bodies]
        if isinstance(control, Branch):
            emit_branch(out, routines, out.size(control.choice), operands, results)
        else:
            emit_loop(out, routines[0], out.size(control.enters), operands, results)

    def _routine(self, body: Body) -> Routine:
        whole = self._whole
        if body not in whole.routines:
            inner = _Assembler(whole.plans[body], whole, owns_inputs=False)
            whole.routines[body] = emit_routine(whole.out, inner.run, whole.constants)
        return whole.routines[body]

    def _try_native(
        self,
        call: Call,
        native: Native,
        places: dict[Port, Place],
        results: Sequence[Place],
        temporary: list[int],
    ) -> bool:
        """Whether torch's C shim or its dispatcher can take the call."""
        out, device = self._out, (*call.writes, *call.reads)[0].device
        self._select(device)
        dropped = {k: out.slot() for k, (cell, _) in enumerate(results) if cell is Cell.NOWHERE}
        temporary += dropped.values()
        results = [(Cell.SLOT, dropped[k]) if k in dropped else x for k, x in enumerate(results)]
        given = [places[window][1] for window in call.given]
        step, name = Step.NATIVE, shim.function_name(native, device, results)
        operands = shim.arguments(out, native, lambda w: places[w][1], given, results)
        may_dispatch = not (given or collectives.name(native.op))
        if operands is None and may_dispatch and (self._recorded or device.type == "cuda"):
            step, name = Step.DISPATCH, schemas.of(native.op)
            slots = [index for _, index in results]
            operands = dispatcher.arguments(out, native, lambda w: places[w][1], slots)
        if operands is not None:
            functions = self._whole.functions
            out.emit(step, functions.setdefault(name, len(functions)), *operands)
        return operands is not None


def _raw(value: Value) -> Value:
    """What a library returns, before it is copied to `value`."""
    return Value(f"{value.name}.raw", value.shape, value.dtype, value.device)


def _has_layout(window: Window) -> bool:
    """Ops describe the placeholders among their results loosely: as empty tensors or scalars."""
    return bool(window.shape) and 0 not in window.shape
