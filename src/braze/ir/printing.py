"""Each IR as text. `docs/architecture.md` follows one function through all four."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from braze.ir import tile
from braze.ir.expr import (
    Apply,
    Check,
    Const,
    Dot,
    Expr,
    Fold,
    Index,
    Load,
    Scalar,
    Test,
    Value,
    lookups_in,
)
from braze.ir.graph import AnyStep, Call, Graph, Number, Port, Stage, Window
from braze.ir.kernel import Kernel, Launch
from braze.ir.plan import Dispatch, Plan
from braze.ir.product import Product
from braze.ir.program import Cell, Program, steps_of, typed_operands
from braze.ir.store import Store
from braze.ir.tile import Schedule, Statement, TileCode
from braze.ir.walk import walk
from braze.sizes import Axis, Size

LONGEST_INLINE = 40  # characters of an expression that gets no line of its own


def text(ir: Graph | Plan | TileCode[Schedule] | Program) -> str:
    if isinstance(ir, Program):
        return "\n".join(_program(ir))
    return "\n".join(_tile_code(ir) if isinstance(ir, TileCode) else _steps(ir))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _list(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _axes(axes: Iterable[Axis]) -> str:
    return _list(f"{axis} < {axis.extent}" for axis in axes)


def _typed(value: Value) -> str:
    return f"{value}: {str(value.dtype).removeprefix('torch.')}[{_list(value.shape)}]"


def _port(port: Port | None) -> str:
    if isinstance(port, Window):
        return f"{port.value}[{_list(port.shape)}]" if port.shape else str(port.value)
    return str(port.size) if isinstance(port, Number) else port.name if port else "_"


class _Names(dict[Expr, str]):
    """The text that stands for each node so far."""

    count = 0

    def spelled(self, node: Expr) -> str:
        if isinstance(node, Const):
            return str(node.literal)
        if isinstance(node, Load):
            return self.element(node.value, node.coords, node.mask)
        if isinstance(node, Index | Scalar):
            return self.size(node.size if isinstance(node, Index) else node.symbol)
        if isinstance(node, Test):
            return f"({self.size(node.size)} {'==' if node.exact else '>='} 0)"
        name, args = type(node).__name__.lower(), node.operands
        if isinstance(node, Fold):
            name = name if isinstance(node, Dot) else f"{name} {node.monoid.name}"
            name += f" over {_list(node.over)} "
            args = node.factors if isinstance(node, Dot) else node.operands
        return f"{node.op.name if isinstance(node, Apply) else name}({_list(map(self.of, args))})"

    def of(self, node: Expr) -> str:
        return self.get(node) or self.spelled(node)

    def define(self, node: Expr) -> str:
        self[node], self.count = f"%{self.count}", self.count + 1
        return self[node]

    def size(self, size: Size) -> str:
        names = {repr(leaf): self.of(leaf.value) for leaf in lookups_in(size)}
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(size))

    def element(self, value: Value, coords: Sequence[Size], mask: Expr | None) -> str:
        condition = "" if mask is None else f" if {self.of(mask)}"
        return f"{value}[{_list(map(self.size, coords))}{condition}]"

    def store(self, store: Store) -> str:
        place = self.element(store.out, store.coords, store.mask)
        line = f"{place} {store.combine.name if store.combine else ''}= {self.of(store.body)}"
        return f"{line}, over {store.over}" if store.over else line

    def lines(self, roots: Sequence[Expr]) -> Iterator[str]:
        """For the nodes that are shared or long, or that fold or may raise."""
        nodes = walk(roots)
        uses = Counter([*roots, *(operand for node in nodes for operand in node.operands)])
        for node in nodes:
            self[node] = spelled = self.spelled(node)
            is_plain = len(spelled) <= LONGEST_INLINE and not isinstance(node, Fold | Check)
            if not isinstance(node, Const) and (uses[node] > 1 or not (is_plain or node in roots)):
                yield f"{self.define(node)} = {spelled}"


def _steps(ir: Graph | Plan) -> Iterator[str]:
    yield f"{type(ir).__name__.lower()}({_list(map(_port, ir.interface.inputs))}):"
    for k, step in enumerate(ir.steps):
        yield from _indented(_step(step))
        if isinstance(ir, Plan):
            homes = (value for value in step.writes if ir.home(value) is not value)
            yield from (f"    {value} takes the storage of {ir.home(value)}" for value in homes)
            if dead := ir.frees.get(k):
                yield f"  free {_list(x if isinstance(x, Value) else 'an arena' for x in dead)}"
    yield f"  return {_list(map(_port, ir.interface.outputs))}"


def _step(step: AnyStep) -> Iterator[str]:
    ops = f"  # {_list(dict.fromkeys(origin.short_op for origin in step.origins))}"
    if isinstance(step, Stage):
        names, axes = _Names(), dict.fromkeys((*step.store.axes, *step.folded))
        yield f"stage {_typed(step.store.out)}, for {_axes(axes) or 'one point'}:{ops}"
        yield from _indented([*names.lines(step.store.roots), names.store(step.store)])
    elif isinstance(step, Launch):
        for kernel in step.kernels:
            head, *body = _kernel(kernel)
            yield f"{'product' if isinstance(step, Product) else 'launch'} {head}:{ops}"
            yield from _indented(body)
        if isinstance(step, Product):
            fused = {f"prologue of {name}": x.launch for name, x in step.prologues.items()}
            for role, launch in (
                fused | {"epilogue": step.epilogue and step.epilogue.launch}
            ).items():
                yield from _indented([f"{role}:", *_indented(_step(launch))] if launch else [])
    elif isinstance(step, Dispatch):
        yield f"dispatch on {step.choice} to case {list(step.table)}:{ops}"
        for k, case in enumerate(step.cases):
            yield from _indented([f"case {k}:", *_indented(x for s in case for x in _step(s))])
    else:
        yield _call(step) + (f"  # {step.reason}" if step.reason else "")


def _call(call: Call) -> str:
    name = call.native.op if call.native else call.origins[-1].op
    results, operands = map(_port, (*call.given, *call.results)), map(_port, call.operands)
    kind = type(call.control or call).__name__.lower()
    return f"{kind} {_list(results)} = {name}({_list(operands)})"


def _kernel(kernel: Kernel) -> Iterator[str]:
    head = [f"for {_axes(kernel.rows) or 'one point'}"]
    head += [f"folding {_axes(kernel.folded)}"] * bool(kernel.folded)
    if split := kernel.split:
        head.append(f"with {split.axis} in chunks of {split.chunk} numbered {split.part}")
    if t := kernel.template:
        head.append(f"in tiles of {t.m}x{t.n}x{t.k}")
    yield _list(head)
    names = _Names()
    yield from names.lines([*kernel.bounds, *(x for store in kernel.stores for x in store.roots)])
    if ranges := kernel.ranges:
        ends = f"from {names.of(ranges.start)} to {names.of(ranges.end)}"
        yield f"cover {ranges.axis} {ends} for {_axes([ranges.part])}"
    for visit in kernel.visits:
        yield f"visit tile {names.of(visit.tile)} for {visit.step} < {names.of(visit.count)}"
    yield from map(names.store, kernel.stores)


def _tile_code(code: TileCode[Schedule]) -> Iterator[str]:
    yield f"kernel {code.name}({_list(code.parameters)}):  # {code.schedule}"
    yield from _indented(_spans(code.schedule))
    yield from _indented(_statements(code.body, _Names()))


def _spans(schedule: Schedule) -> Iterator[str]:
    for span in schedule.spans:
        yield f"{_axes([span.axis])}: blocks of {span.block}, tiles of {span.tile}"


def _statements(body: Iterable[Statement], names: _Names) -> Iterator[str]:
    for each in body:
        words = type(each).__name__.lower()
        match each:
            case tile.Let(Const()):
                continue
            case tile.Let(node):
                spelled = names.spelled(node)
                yield f"{names.define(node)} = {spelled}"
            case Store():
                yield names.store(each)
            case tile.Begin(fold):
                yield f"begin {names.define(fold)}"
            case tile.Accumulate(fold) | tile.Advance(fold) | tile.Multiply(fold):
                yield from _statements([x for own in tile.bodies_of(each) for x in own], names)
                yield f"{words} {names.get(fold) or names.define(fold)} = {names.spelled(fold)}"
            case tile.Finish(node) | tile.Keep(node) | tile.Recall(node):
                yield f"{words} {names.of(node)}"
            case tile.Prefetch(buffer, offset):
                yield f"prefetch {buffer}[{offset}]"
            case tile.Barrier():
                yield words
            case _:
                yield f"{words} {_subject(each)}:"
                yield from _indented(_statements(each.body, names))


def _subject(block: Statement) -> object:
    match block:
        case tile.Loop(span) | tile.SparseLoop(span):
            return span.axis
        case tile.Section(axis, blocks):
            return f"{axis}, blocks {blocks.start} to {blocks.stop}"
        case tile.Feed(spans=spans) | tile.InPlane(spans):
            return _list(span.axis for span in spans)
    assert isinstance(block, tile.Phase)
    return block.schedule


def _program(program: Program) -> Iterator[str]:
    """A register that nothing writes is shown as its value."""
    steps = [(step, typed_operands(step, words)) for step, words in steps_of(program.code)]
    inputs, outputs = (
        [("s" if cell == Cell.SLOT else "w", n) for cell, n in zip(x[::2], x[1::2], strict=True)]
        for x in (program.inputs, program.outputs)
    )
    written = {n for letter, n in (*inputs, *(x for _, own in steps for x in own)) if letter == "w"}

    def operand(letter: str, n: int) -> object:
        if letter in "rw":
            return f"r{n}" if n in written else program.registers[n]
        if letter == "c":
            return getattr(call := program.callbacks[n], "target", type(call).__name__)
        if letter in "kf":
            return program.kernels[n].name if letter == "k" else program.functions[n]
        return f"s{n}" if letter == "s" else n

    yield f"program({_list(operand(*x) for x in inputs)}):"
    for step, operands in steps:
        yield f"  {step.name.lower()} {_list(operand(*x) for x in operands)}"
    yield f"  return {_list(operand(*x) for x in outputs)}"
