"""Spells Tile code as C. The names that it uses are those of `prelude/`.

Every value is a vector; one that does not vary along the lanes holds the same in each. A loop
along the lanes is printed twice: unrolled over whole vectors, then masked for what is left.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from braze import sizes
from braze.ir.expr import (
    Apply,
    Check,
    Const,
    Expr,
    Fold,
    Index,
    Load,
    Lookup,
    Scalar,
    Test,
    axes_of,
    const,
)
from braze.ir.graph import Store
from braze.ir.kernel import step_along
from braze.ir.ops import SUM, Op
from braze.ir.tile import (
    Accumulate,
    Advance,
    Begin,
    Finish,
    Keep,
    Let,
    Loop,
    Recall,
    Span,
    Statement,
    TileCode,
)
from braze.ir.types import BOOL, F32, FORMATS, Type
from braze.sizes import Axis, Div, Leaf, Max, Min, Mod, Size
from braze.tile.text import Text, spell_size

ENTRY = "kernel"
SHORT_SUM = 64  # additions after which a partial sum is moved into a compensated one

_FUNCTIONS = {
    Div: "floor_div({0}, {1})",
    Mod: "floor_mod({0}, {1})",
    Min: "least({0}, {1})",
    Max: "greatest({0}, {1})",
}
_TRUNCATING = {Div: "({0} / {1})", Mod: "({0} % {1})"}


@dataclass(frozen=True)
class _Lanes:
    """Which vectors of the lane axis the statements being printed cover."""

    copies: int = 1
    partial: bool = False  # only the lanes of the mask `live` exist


def print_c(code: TileCode) -> str:
    return _Printer(code).run()


def lanes_of(code: TileCode) -> int:
    return max([4, *(span.tile for span in code.schedule.spans)])


class _Printer:
    def __init__(self, code: TileCode) -> None:
        self._code = code
        self._text = Text()
        self._spans = code.schedule.spans
        self._lane = next((span.axis for span in self._spans if span.tile > 1), None)

    def run(self) -> str:
        code, text = self._code, self._text
        with text.block(
            f"int {ENTRY}(const i64 *args, i64 first, i64 last) {{  // {code.name}", "}"
        ):
            for k, value in enumerate(code.buffers):
                element = f"{FORMATS[value.dtype].name}_t"
                text.line(f"{element} *const {value} = ({element} *)args[{k}];")
            for k, symbol in enumerate((*code.symbols, *code.scalars), len(code.buffers)):
                text.line(f"const i64 {symbol} = args[{k}];")
            for node in _kept(code.body):
                extent = int(sizes.bounds(self._code.schedule.kernel.folded[0].extent)[1])
                text.line(f"{node.type.value}v {text.name(node)}_row[{extent} / LANES + 1];")
            with text.block("for (i64 program = first; program < last; program++) {", "}"):
                self._find_blocks()
                self._statements(code.body, self._enter_unlooped())
            text.line("return 0;")
        return str(text)

    def _find_blocks(self) -> None:
        blocks, split = self._code.schedule.blocks, self._code.schedule.kernel.split
        if split is not None:
            self._text.line(f"const i64 {split.part} = {self._size(blocks[split.axis])};")
        for span in self._spans:
            axis, end = span.axis, self._size(span.axis.extent)
            if not span.is_whole:
                end = f"least({axis}_start + {self._size(span.block)}, {end})"
            start = self._size(blocks[axis] * span.block)
            self._text.line(f"const i64 {axis}_start = {start}, {axis}_end = {end};")

    def _enter_unlooped(self) -> _Lanes:
        lanes = _Lanes()
        for span in self._spans:
            if not span.loops:
                self._text.line(f"const i64 {span.axis} = {span.axis}_start;")
                if span.tile > 1 and span.is_ragged:
                    lanes = self._enter_tail(span)
        return lanes

    def _enter_tail(self, span: Span) -> _Lanes:
        self._text.line(f"const boolv live = first_lanes({span.axis}_end - {span.axis});")
        return _Lanes(1, partial=True)

    def _statements(self, body: Sequence[Statement], lanes: _Lanes) -> None:
        for statement in body:
            match statement:
                case Loop(span, inner):
                    self._loop(span, inner, lanes)
                case Let(node):
                    for k in self._copies(node.axes, lanes):
                        self._let(node, k, lanes)
                case Store():
                    for k in self._copies(statement.axes, lanes):
                        self._store(statement, k, lanes)
                case Begin(fold):
                    self._begin(fold, lanes)
                case Accumulate(fold):
                    self._accumulate(fold, lanes)
                case Finish(fold):
                    self._finish(fold, lanes)
                case Advance(fold):
                    self._advance(fold, lanes)
                case Keep(node) | Recall(node):
                    for k in self._copies(node.axes, lanes):
                        place = f"{self._text.name(node)}_row[(u64){self._lane} / LANES + {k}]"
                        if isinstance(statement, Keep):
                            self._text.line(f"{place} = {self._use(node, k)};")
                        else:
                            self._define(node, k, place)

    def _loop(self, span: Span, body: Sequence[Statement], lanes: _Lanes) -> None:
        text, axis = self._text, span.axis
        if span.tile == 1:
            with text.block(
                f"for (i64 {axis} = {axis}_start; {axis} < {axis}_end; {axis}++) {{", "}"
            ):
                self._statements(body, lanes)
            return
        unroll = self._code.schedule.unroll
        step = f"{unroll} * LANES" if unroll > 1 else "LANES"
        with text.block("{", "}"):
            text.line(f"i64 {axis} = {axis}_start;")
            with text.block(f"for (; {axis} + {step} <= {axis}_end; {axis} += {step}) {{", "}"):
                self._statements(body, _Lanes(unroll))
            if not span.steps_evenly(span.tile * unroll):
                with text.block(f"for (; {axis} < {axis}_end; {axis} += LANES) {{", "}"):
                    self._statements(body, self._enter_tail(span) if span.is_ragged else _Lanes())

    def _copies(self, axes: Container[Axis], lanes: _Lanes) -> range:
        return range(lanes.copies if self._lane in axes else 1)

    def _use(self, node: Expr, k: int) -> str:
        if isinstance(node, Const):
            return f"splat_{node.type.value}({_literal(node)})"
        return self._text.name(node) + (_suffix(k) if self._lane in node.axes else "")

    def _define(self, node: Expr, k: int, text: str) -> None:
        self._text.line(f"const {node.type.value}v {self._use(node, k)} = {text};")

    def _size(self, size: Size, k: int = 0, lane: str = "0") -> str:
        """`size` at one lane of the k-th vector."""

        def leaf(leaf: Leaf) -> str:
            if isinstance(leaf, Lookup):
                own_lane = lane if self._lane in leaf.value.axes else 0
                return f"(i64){self._use(leaf.value, k)}[{own_lane}]"
            steps = [f"{k} * LANES"] * bool(k) + [lane] * (lane != "0")
            if leaf is not self._lane or not steps:
                return str(leaf)
            return f"({leaf} + {' + '.join(steps)})"

        return spell_size(size, leaf, _FUNCTIONS, _TRUNCATING)

    def _step(self, size: Size) -> Size | None:
        return 0 if self._lane is None else step_along(size, self._lane)

    def _mask(self, mask: Expr | None, axes: Container[Axis], k: int, lanes: _Lanes) -> str | None:
        parts = [] if mask is None else [self._use(mask, k)]
        return " & ".join(parts + ["live"] * (lanes.partial and self._lane in axes)) or None

    def _let(self, node: Expr, k: int, lanes: _Lanes) -> None:
        if isinstance(node, Apply):
            args = [self._use(arg, k) for arg in node.args]
            self._define(node, k, _applied(node.op, node.args[-1].type, args))
        elif isinstance(node, Load):
            self._define(node, k, self._load(node, k, lanes))
        elif isinstance(node, Index):
            self._define(node, k, self._index(node.size, node.type, k))
        elif isinstance(node, Test):
            self._define(node, k, self._test(node, k))
        elif isinstance(node, Scalar):
            self._define(node, k, f"splat_i64({node.symbol})")
        elif isinstance(node, Check):
            fault = self._code.faults.index(node.fault) + 1
            self._text.line(
                f"if (any({self._mask(node.bad, node.axes, k, lanes)})) return {fault};"
            )
            self._define(node, k, self._use(node.arg, k))

    def _index(self, size: Size, type: Type, k: int) -> str:
        t, step = type.value, self._step(size)
        if step is None:
            return f"BY_LANE({t}, {self._size(size, k, 'lane')})"
        first = f"splat_{t}({self._size(size, k)})"
        return first if step == 0 else f"{first} + iota_{t}() * ({t}_t)({self._size(step)})"

    def _test(self, node: Test, k: int) -> str:
        sign, step = "==" if node.exact else ">=", self._step(node.size)
        if step == 0:
            return f"splat_bool({self._size(node.size, k)} {sign} 0)"
        if isinstance(step, int) and abs(step) < 1 << 20:
            return f"saturate({self._size(node.size, k)}) + iota_i32() * {step} {sign} 0"
        return f"BY_LANE(bool, -({self._size(node.size, k, 'lane')} {sign} 0))"

    def _load(self, node: Load, k: int, lanes: _Lanes) -> str:
        (offset,), form = node.coords, FORMATS[node.value.dtype].name
        mask = self._mask(node.mask, node.axes, k, lanes)
        if self._step(offset) == 1:
            address = f"{node.value} + ({self._size(offset, k)})"
            return (
                f"load_{form}({address})" if mask is None else f"load_{form}_if({address}, {mask})"
            )
        if self._lane in axes_of(offset):
            fill, wanted = "GATHER", f"({mask})[lane]"
        else:
            fill, wanted = "SPLAT", f"any({mask})"
        element = f"{node.value}[{self._size(offset, k, 'lane')}]"
        if mask is not None:
            element = f"{wanted} ? {element} : 0"
        return f"widen_{form}({fill}({form}, {element}))"

    def _store(self, store: Store, k: int, lanes: _Lanes) -> None:
        (offset,), form, text = store.coords, FORMATS[store.out.dtype].name, self._text
        mask, value = self._mask(store.mask, store.axes, k, lanes), self._use(store.body, k)
        if self._step(offset) == 1:
            address = f"{store.out} + ({self._size(offset, k)})"
            guard, masked = ("", "") if mask is None else (f", {mask}", "_if")
            if store.combine is not None:
                old = f"load_{form}{masked}({address}{guard})"
                value = _applied(store.combine.op, store.body.type, [old, value])
            text.line(f"store_{form}{masked}({address}, {value}{guard});")
            return
        # One lane at a time and in order, since two of them may hit the same element.
        place = f"{store.out}[{self._size(offset, k, 'lane')}]"
        if store.combine is not None:
            old = f"widen_{form}(SPLAT({form}, {place}))"
            value = _applied(store.combine.op, store.body.type, [old, value])
        count = "LANES" if self._lane in store.axes else "1"
        with text.block(f"for (int lane = 0; lane < {count}; lane++)"):
            guard = "" if mask is None else f"if (({mask})[lane]) "
            text.line(f"{guard}{place} = narrow_{form}({value})[lane];")

    def _accumulators(self, fold: Fold, lanes: _Lanes) -> list[str]:
        """Along the lanes, each unrolled copy has its own until the end."""
        count = (
            self._code.schedule.unroll
            if self._lane in fold.over
            else len(self._copies(fold.arg.axes, lanes))
        )
        return [f"{self._text.name(fold)}_acc{_suffix(k)}" for k in range(count)]

    def _is_long_sum(self, fold: Fold) -> bool:
        spans = [span for span in self._spans if span.axis in fold.over]
        additions = math.prod(sizes.bounds(span.block)[1] / span.tile for span in spans)
        return fold.monoid is SUM and fold.type.is_float and additions > 4 * SHORT_SUM

    def _identity(self, fold: Fold) -> str:
        return self._use(const(fold.monoid.identity(fold.type), fold.type), 0)

    def _begin(self, fold: Fold, lanes: _Lanes) -> None:
        names = self._accumulators(fold, lanes)
        if self._is_long_sum(fold):
            self._text.line(f"u32 {self._text.name(fold)}_steps = 0;")
            names += [f"{name}_high" for name in names]
        for name in names:
            self._text.line(f"{fold.type.value}v {name} = {self._identity(fold)};")

    def _accumulate(self, fold: Fold, lanes: _Lanes) -> None:
        text, t = self._text, fold.type.value
        names = self._accumulators(fold, lanes)[: lanes.copies]
        for k, name in enumerate(names):
            term = self._use(fold.arg, k)
            if lanes.partial and self._lane in fold.over:
                term = f"where_{t}(live, {term}, {self._identity(fold)})"
            text.line(f"{name} = {_applied(fold.monoid.op, fold.type, [name, term])};")
        if self._is_long_sum(fold):
            with text.block(f"if (++{text.name(fold)}_steps % {SHORT_SUM} == 0) {{", "}"):
                for name in self._accumulators(fold, lanes):
                    text.line(f"carry_{t}(&{name}_high, &{name});")

    def _finish(self, fold: Fold, lanes: _Lanes) -> None:
        totals = self._accumulators(fold, lanes)
        if self._is_long_sum(fold):
            totals = [f"({name}_high + {name})" for name in totals]
        if self._lane in fold.over:
            while len(totals) > 1:
                pairs = zip(totals[::2], totals[1::2], strict=True)
                totals = [f"({_applied(fold.monoid.op, fold.type, pair)})" for pair in pairs]
            totals = [f"across_{fold.monoid.name}_{fold.type.value}({totals[0]})"]
        for k, total in enumerate(totals):
            self._define(fold, k, total)

    def _advance(self, fold: Fold, lanes: _Lanes) -> None:
        text, t = self._text, fold.type.value
        (carry,), term = self._accumulators(fold, replace(lanes, copies=1)), self._use(fold.arg, 0)
        if self._lane not in fold.over:
            text.line(f"{carry} = {_applied(fold.monoid.op, fold.type, [carry, term])};")
            self._define(fold, 0, carry)
            return
        if lanes.partial:
            term = f"where_{t}(live, {term}, {self._identity(fold)})"
        step = _applied(fold.monoid.op, fold.type, [carry, f"splat_{t}({term}[lane])"])
        self._define(fold, 0, f"BY_LANE({t}, ({carry} = {step})[0])")


def _suffix(k: int) -> str:
    return "abcdefgh"[k] if k else ""


def _applied(op: Op, type: Type, args: Sequence[str]) -> str:
    return op.c.format(*args, name=op.name, t=type.value, args=", ".join(args))


def _literal(node: Const) -> str:
    number = node.number
    if not node.type.is_float:
        return (
            str(number) if node.type is BOOL or number >= -(1 << 31) + 1 else f"{number + 1}LL - 1"
        )
    if math.isfinite(number):
        return repr(number) + ("f" if node.type is F32 else "")
    return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"


def _kept(body: Sequence[Statement]) -> list[Expr]:
    found = [statement.node for statement in body if isinstance(statement, Keep)]
    return found + [n for s in body if isinstance(s, Loop) for n in _kept(s.body)]
