"""The steps of branches, loops and partitions.

A body is a subroutine with registers and slots of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from braze.ir.host import Poll
from braze.ir.program import Cell, Step
from braze.runtime.emitter import Emitter, Place

TURNS_BETWEEN_POLLS = 1024  # how often a loop lets the host see a signal, such as Ctrl-C


@dataclass(frozen=True)
class Routine:
    """Nothing calls itself, so one register can hold the place to return to."""

    entry: int
    back: int
    inputs: Sequence[Place]
    outputs: Sequence[Place]

    def call(self, out: Emitter, operands: Sequence[Place], results: Sequence[Place]) -> None:
        after = out.register()
        out.assign(self.inputs, operands)
        out.emit(Step.ADD, self.back, after, out.size(0))
        out.jump(self.entry)
        out.mark(after)
        out.assign(results, self.outputs)
        out.release(self.outputs)


def emit_routine(
    out: Emitter,
    emit_body: Callable[[], tuple[list[Place], list[Place]]],
    constants: Container[int],
) -> Routine:
    """Steps that only a call reaches. They leave all their slots empty but those of the results."""
    entry, back, end = (out.register() for _ in range(3))
    out.jump(end)
    out.mark(entry)
    with out.scope():
        first = out.slots
        inputs, returned = emit_body()
        own = [(Cell.SLOT, slot) for slot in range(first, out.slots) if slot not in constants]
        outputs = [(c, out.slot() if c is Cell.SLOT else out.register()) for c, _ in returned]
        out.assign(outputs, returned)
        out.release(own)
        out.jump(back)
    out.mark(end)
    return Routine(entry, back, inputs, outputs)


def emit_branch(
    out: Emitter,
    routines: Sequence[Routine],
    choice: int,
    operands: Sequence[Place],
    results: Sequence[Place],
) -> None:
    for number, routine in enumerate(routines):
        skip = out.register()
        out.jump(skip, out.combine(Step.ADD, [choice, out.size(-number)]))
        routine.call(out, operands, results)
        out.mark(skip)


def emit_table(
    out: Emitter, choice: int, table: Sequence[int], emit_case: Callable[[int], None]
) -> None:
    """Runs the case numbered `table[choice]`. The last entry serves any larger choice."""
    labels, end = {case: out.register() for case in table}, out.register()
    with out.scope():
        for position, case in enumerate(table[:-1]):
            out.jump(labels[case], out.combine(Step.LESS, [choice, out.size(position + 1)]))
    out.jump(labels[table[-1]])
    for case, label in labels.items():
        out.mark(label)
        with out.scope():
            emit_case(case)
        out.jump(end)
    out.mark(end)


def emit_loop(
    out: Emitter, routine: Routine, enters: int, operands: Sequence[Place], state: Sequence[Place]
) -> None:
    """The leading operands are the first state. The routine returns "again?" and the next one."""
    top, polled, end, turns, rest = (out.register() for _ in range(5))
    again = (Cell.INT, out.register())
    out.assign(state, operands[: len(state)])
    out.jump(end, out.combine(Step.LESS, [enters, out.size(1)]))
    out.mark(top)
    routine.call(out, [*state, *operands[len(state) :]], [again, *state])
    out.emit(Step.ADD, turns, turns, out.size(1))
    out.emit(Step.MOD, rest, turns, out.size(TURNS_BETWEEN_POLLS))
    out.jump(polled, rest)
    out.call_host(Poll(), [], [])
    out.mark(polled)
    out.jump(top, again[1])
    out.mark(end)


def emit_partition(
    out: Emitter, pays: int, units: Sequence[tuple[Sequence[int], Callable[[], None]]]
) -> None:
    """Steps that only a PARTITION step reaches. Each unit comes with its addresses' registers."""
    after = out.register()
    out.jump(after)
    begin, first_slot = len(out.code), out.slots
    table: list[int] = []
    for addresses, emit_unit in units:
        key = dict.fromkeys([*addresses, *out.sizes_read(emit_unit)])
        table += (len(out.code), len(key), *key)
    out.mark(after)
    bounds = (begin, len(out.code), first_slot, out.slots)
    out.emit(Step.PARTITION, out.partitions, pays, *bounds, len(units), *table)
    out.partitions += 1
