"""What makes each IR well formed. `memory/checker.py` checks a placed plan's storage besides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from braze.errors import InternalError
from braze.ir import tile
from braze.ir.expr import Dot, Expr, Fold, Scores, Value, axes_of
from braze.ir.graph import AnyStep, Graph, Stage
from braze.ir.kernel import Kernel, Launch
from braze.ir.plan import Dispatch, Plan
from braze.ir.product import Product
from braze.ir.program import Program, Step, steps_of, typed_operands
from braze.ir.store import Store
from braze.ir.tile import Schedule, Statement, TileCode
from braze.ir.types import type_of
from braze.sizes import Axis


def verify(ir: Graph | Plan | TileCode[Schedule] | Program) -> None:
    """Raises `InternalError`. Linear in the size of `ir`."""
    if isinstance(ir, Program):
        _program(ir)
    elif isinstance(ir, TileCode):
        touched = {value for value, _ in ir.schedule.kernel.accesses}
        touched -= {alias.words for alias in ir.schedule.aliases}
        touched |= {alias.buffer for alias in ir.schedule.aliases}
        _require(touched <= {*ir.buffers}, f"{ir.name} touches a buffer that is no parameter")
        _statements(ir.body, set(), _looping(ir.schedule))
    else:
        defined = _steps(ir.steps, set(ir.interface.given))
        _require(ir.interface.returned <= defined, "it returns a value that nothing writes")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise InternalError(f"the IR is malformed: {problem}")


def _steps(steps: Iterable[AnyStep], defined: set[Value]) -> set[Value]:
    """Each value is written once, before it is read."""
    for step in steps:
        for value in step.reads:
            _require(value in defined, f"{value} is read before it is written")
        if isinstance(step, Stage):
            _kernel(Kernel(step.store.axes, step.folded, (step.store,)))
        for kernel in step.kernels if isinstance(step, Launch) else ():
            _kernel(kernel)
        if isinstance(step, Product):
            _require(len(step.kernel.dots) == 1, f"the product {step.out} has not just one Dot")
            _require({*step.writes} <= _steps(step.parts, {*step.reads}), "a result is unwritten")
        for case in step.cases if isinstance(step, Dispatch) else ():
            _require({*step.writes} <= _steps(case, {*step.reads}), "a result is unwritten")
        for value in step.writes:
            _require(value not in defined, f"{value} is written twice")
        defined.update(step.writes)
    return defined


def _kernel(kernel: Kernel) -> None:
    """A store varies only over its own axes, and every fold runs along the kernel's."""
    free = {each.part for each in (kernel.split, kernel.ranges) if each}
    for store in kernel.stores:
        name, axes = store.out, {*store.axes}
        _require(axes <= {*kernel.axes}, f"{name} is stored along an axis that no loop covers")
        used = frozenset[Axis]().union(*(x.axes for x in store.roots), *map(axes_of, store.coords))
        _require(used <= axes | free, f"{name} varies over an axis that it is not stored along")
        _require(store.body.type is type_of(name.dtype), f"{name} is stored from another type")
    accesses = [(x.value, x.coords) for x in kernel.loads] + [
        (s.out, s.coords) for s in kernel.stores
    ]
    for value, coords in accesses:
        _require(len(coords) in (1, len(value.shape)), f"{value} gets {len(coords)} coordinates")
    for fold in (node for node in kernel.nodes if isinstance(node, Fold)):
        is_along = {*fold.over} == {*kernel.folded} or {*fold.over} <= {*kernel.rows}
        _require(is_along or isinstance(fold, Dot), "a fold runs along other axes than its kernel")


def _looping(schedule: Schedule) -> frozenset[Axis]:
    return frozenset(span.axis for span in schedule.spans if span.loops)


def _statements(body: Sequence[Statement], outer: set[Expr], closed: frozenset[Axis]) -> set[Expr]:
    """Whatever is read is in scope, and varies over no axis whose loop is `closed`."""
    scope = set(outer)

    def read(nodes: Iterable[Expr], within: set[Expr] = scope) -> None:
        _require(within.issuperset(nodes), "a node is read outside its scope")

    for each in body:
        match each:
            case tile.Let(node):
                read(() if isinstance(node, Scores) else node.operands)
                _require(closed.isdisjoint(node.axes), "a node is computed outside its loop")
                scope.add(node)
            case Store():
                read(each.roots)
                _require(closed.isdisjoint(each.axes), f"{each.out} is stored outside its loop")
            case tile.Accumulate(fold) | tile.Advance(fold):
                read([fold.factors[0] if isinstance(fold, Dot) else fold.arg])
                scope.update([fold] * isinstance(each, tile.Advance))
            case tile.Finish(node) | tile.Recall(node):
                scope.update(node.results if isinstance(node, tile.OnlineSum) else [node])
            case tile.Keep(node):
                read([node])
            case tile.Multiply(dot, factors):
                for factor, own in zip(dot.factors, factors, strict=False):
                    read([factor], _statements(own, scope, closed))
            case tile.Feed(dot, side, _, own, None):
                read([dot.factors[side]], _statements(own, scope, closed))
            case tile.SparseLoop(span, visit, following, own):
                read([visit.count, visit.tile])
                read([following], _statements(own, scope, closed - {span.axis}))
            case tile.Loop(span, own):
                _statements(own, scope, closed - {span.axis})
            case tile.Phase(schedule, own):
                _statements(own, set(), _looping(schedule))
            case tile.Section() | tile.InPlane():
                _statements(each.body, scope, closed)
    return scope


def _program(program: Program) -> None:
    """Each operand names something that exists, and each jump leads to the start of a step."""
    tables = {"k": program.kernels, "f": program.functions, "c": program.callbacks}
    counts = {letter: len(table) for letter, table in tables.items()}
    counts |= {"r": len(program.registers), "w": len(program.registers), "s": program.slots}
    starts, labels, written = [0], set[int](), set[int]()
    for step, words in steps_of(program.code):
        starts.append(starts[-1] + 2 + len(words))
        labels.update(words[:1] if step is Step.JUMP else ())
        for letter, n in typed_operands(step, words):
            _require(letter == "#" or 0 <= n < counts[letter], f"{step.name} has no {letter}{n}")
            written.update([n] * (letter == "w"))
    _require({program.registers[n] for n in labels - written} <= {*starts}, "a jump goes astray")
