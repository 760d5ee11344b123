"""Spells Tile code as Triton. Each axis with a tile is one dimension of the broadcast shape."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from braze.build.toolchain import Variant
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
from braze.ir.ops import MAX, MIN, SUM, Op
from braze.ir.tile import (
    PROGRAM,
    Accumulate,
    Advance,
    Begin,
    Finish,
    Let,
    Loop,
    Span,
    Statement,
    TileCode,
)
from braze.ir.types import BOOL, F32, F64, FORMATS, I32, I64, Type
from braze.sizes import Axis, Div, Leaf, Max, Min, Mod, Size
from braze.tile.text import Text, spell_size

HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""

_PHILOX = """
@triton.jit
def philox(key, low, high):
    low, high = tl.broadcast(low.to(tl.uint32), high.to(tl.uint32))
    word, _, _, _ = tl.philox(key, low, high, low * 0, low * 0)
    return word.to(tl.int32, bitcast=True)
"""

_TYPES = {BOOL: "tl.int1", I32: "tl.int32", I64: "tl.int64", F32: "tl.float32", F64: "tl.float64"}
_NARROW = {
    "u8": "tl.uint8",
    "i8": "tl.int8",
    "i16": "tl.int16",
    "f16": "tl.float16",
    "bf16": "tl.bfloat16",
}
_ATOMICS = {SUM: "tl.atomic_add", MAX: "tl.atomic_max", MIN: "tl.atomic_min"}
_FUNCTIONS = {
    Div: "(({0} - ({0} % {1} + {1}) % {1}) // {1})",
    Mod: "(({0} % {1} + {1}) % {1})",
    Min: "tl.minimum({0}, {1})",
    Max: "tl.maximum({0}, {1})",
}
_TRUNCATING = {Div: "({0} // {1})", Mod: "({0} % {1})"}


def print_triton(code: TileCode, variant: Variant) -> str:
    return _Printer(code, variant).run()


class _Printer:
    def __init__(self, code: TileCode, variant: Variant) -> None:
        self._code = code
        self._text = Text()
        self._spans = code.schedule.spans
        self._tiled = [span for span in self._spans if span.tile > 1]
        self._index_type = I32 if variant.narrow else I64
        self._fenced = False

    def run(self) -> str:
        code, text = self._code, self._text
        nodes = code.schedule.kernel.nodes
        folds = {(n.monoid, n.type): n for n in nodes if isinstance(n, Fold)}
        for monoid, type in folds:
            text.line("")
            text.line("@triton.jit")
            with text.block(f"def {monoid.name}_{type.value}(a, b):"):
                text.line(f"return {_applied(monoid.op, type, ['a', 'b'])}")
        text.line("")
        text.line("@triton.jit")
        parameters = ", ".join(map(str, (*code.buffers, *code.symbols, *code.scalars)))
        with text.block(f"def {code.name}({parameters}):"):
            self._find_blocks()
            self._statements(code.body)
        draws = any(isinstance(node, Apply) and node.op.name == "philox" for node in nodes)
        return HEADER + _PHILOX * draws + str(text)

    def _find_blocks(self) -> None:
        text, schedule = self._text, self._code.schedule
        blocks, split = schedule.blocks, schedule.kernel.split
        text.line(f"{PROGRAM} = tl.program_id(0){self._widening}")
        if split is not None:
            text.line(f"{split.part} = {self._size(blocks[split.axis])}")
        for span in self._spans:
            axis, start = span.axis, blocks[span.axis] * span.block
            if not span.loops:
                self._enter(span, self._size(start))
                continue
            text.line(f"{axis}_start = {self._size(start)}")
            end = self._size(axis.extent)
            if not span.is_whole:
                end = f"tl.minimum({axis}_start + {self._size(span.block)}, {end})"
            text.line(f"{axis}_end = {end}")

    @property
    def _widening(self) -> str:
        return ".to(tl.int64)" if self._index_type is I64 else ""

    def _enter(self, span: Span, start: str) -> None:
        """Define the coordinates of the tile that begins at `start`, and which of them exist."""
        axis = span.axis
        if span.tile == 1:
            self._text.line(f"{axis} = {start if start != '0' else 'program * 0'}")
            return
        layout = ", ".join(":" if other is span else "None" for other in self._tiled)
        steps = f"tl.arange(0, {span.tile}){self._widening}" + f"[{layout}]" * (
            len(self._tiled) > 1
        )
        self._text.line(f"{axis} = {steps if start == '0' else f'{start} + {steps}'}")
        if span.is_ragged:
            end = f"{axis}_end" if span.loops else self._size(axis.extent)
            if not span.loops and not span.is_whole and span.block != span.tile:
                end = f"tl.minimum({start} + {self._size(span.block)}, {end})"
            self._text.line(f"{axis}_live = {axis} < {end}")

    def _statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Loop(span, inner):
                    axis = span.axis
                    with self._text.block(
                        f"for {axis}_at in range({axis}_start, {axis}_end, {span.tile}):"
                    ):
                        self._enter(span, f"{axis}_at")
                        self._statements(inner)
                    self._fenced = False
                case Let(node):
                    self._let(node)
                case Store():
                    self._store(statement)
                case Begin(fold):
                    if self._loops(fold):
                        shape = self._shape(
                            fold.arg.axes | set(fold.over)
                            if _reduces(fold)
                            else fold.arg.axes - set(fold.over)
                        )
                        self._text.line(
                            f"{self._text.name(fold)}_acc = {_full(_identity(fold), shape)}"
                        )
                case Accumulate(fold):
                    self._accumulate(fold)
                case Finish(fold):
                    name = self._text.name(fold)
                    self._text.line(f"{name} = {self._reduced(fold, f'{name}_acc')}")
                case Advance(fold):
                    self._advance(fold)

    def _use(self, node: Expr) -> str:
        return self._text.name(node)

    def _size(self, size: Size) -> str:
        def leaf(leaf: Leaf) -> str:
            if not isinstance(leaf, Lookup):
                return str(leaf)
            same = leaf.value.type is self._index_type
            return self._use(leaf.value) + ("" if same else f".to({_TYPES[self._index_type]})")

        return spell_size(size, leaf, _FUNCTIONS, _TRUNCATING)

    def _shape(self, axes: Container[Axis]) -> list[int]:
        """Of a value that varies over `axes`. One that varies over no tile is a scalar."""
        shape = [span.tile if span.axis in axes else 1 for span in self._tiled]
        return shape if math.prod(shape) > 1 else []

    def _mask(self, mask: Expr | None, axes: Container[Axis]) -> str | None:
        parts = [f"{s.axis}_live" for s in self._tiled if s.is_ragged and s.axis in axes]
        return " & ".join(parts + ([] if mask is None else [self._use(mask)])) or None

    def _address(self, buffer: object, offset: Size, axes: Container[Axis]) -> str:
        address = f"{buffer} + ({self._size(offset)})"
        shape = self._shape(axes)
        return (
            address
            if self._shape(axes_of(offset)) == shape
            else f"{address} + tl.zeros({shape}, tl.int32)"
        )

    def _let(self, node: Expr) -> None:
        if isinstance(node, Const):
            text = _full(node, [])
        elif isinstance(node, Apply):
            text = _applied(node.op, node.args[-1].type, list(map(self._use, node.args)))
        elif isinstance(node, Load):
            mask = self._mask(node.mask, node.axes)
            address = self._address(node.value, node.coords[0], node.axes)
            text = f"tl.load({address}{'' if mask is None else f', {mask}, other=0'})"
            text += (
                " != 0"
                if node.type is BOOL
                else f".to({_TYPES[node.type]})" * FORMATS[node.value.dtype].is_narrow
            )
        elif isinstance(node, Index):
            text = f"({self._size(node.size)}).to({_TYPES[node.type]})"
        elif isinstance(node, Test):
            text = f"{self._size(node.size)} {'==' if node.exact else '>='} 0"
        elif isinstance(node, Scalar):
            text = f"{node.symbol}.to(tl.int64)"
        else:
            assert isinstance(node, Check)
            bad = self._mask(node.bad, node.bad.axes)
            if node.fault.on_gpu:
                self._text.line(f"tl.device_assert(~({bad}), {node.fault.message!r})")
            shape = self._shape(node.axes)
            text = self._use(node.arg)
            text += (
                ""
                if shape == self._shape(node.arg.axes)
                else f" + tl.zeros({shape}, {_TYPES[node.type]})"
            )
        self._text.line(f"{self._use(node)} = {text}")

    def _store(self, store: Store) -> None:
        kernel, form = self._code.schedule.kernel, FORMATS[store.out.dtype]
        in_place = any(node.value is store.out for node in kernel.loads)
        if in_place and len(kernel.stores) > 1 and not self._fenced:
            # Another thread may still need the old value, for another of the stores.
            self._text.line("tl.debug_barrier()")
            self._fenced = True
        value = self._use(store.body)
        value += f".to({_NARROW.get(form.name, 'tl.uint8')})" * (
            form.is_narrow or form.type is BOOL
        )
        mask = self._mask(store.mask, store.axes)
        operands = f"{self._address(store.out, store.coords[0], store.axes)}, {value}"
        operands += "" if mask is None else f", {mask}"
        if store.combine is None:
            self._text.line(f"tl.store({operands})")
        else:
            self._text.line(f"{_ATOMICS[store.combine]}({operands}, sem='relaxed')")

    def _loops(self, fold: Fold) -> bool:
        return any(span.loops for span in self._spans if span.axis in fold.over)

    def _term(self, fold: Fold) -> str:
        """The operand of `fold` over a whole tile, with the identity where the axis has ended."""
        term, shape = self._use(fold.arg), self._shape(fold.arg.axes | set(fold.over))
        if shape != self._shape(fold.arg.axes):
            term = f"tl.broadcast_to({term}, {shape})"
        live = self._mask(None, fold.over)
        return term if live is None else f"tl.where({live}, {term}, {_full(_identity(fold), [])})"

    def _accumulate(self, fold: Fold) -> None:
        name, term = f"{self._use(fold)}_acc", self._term(fold)
        if self._loops(fold):
            term = _applied(fold.monoid.op, fold.type, [name, term])
        elif fold.monoid is SUM and fold.type.is_float:
            term += " + 0.0"  # a sum of negative zeros is zero
        self._text.line(f"{name} = {term}")

    def _reduced(self, fold: Fold, tile: str) -> str:
        combine, last = f"{fold.monoid.name}_{fold.type.value}", len(self._tiled) - 1
        if self._shape(fold.arg.axes - set(fold.over)):
            return f"tl.reduce({tile}, {last}, {combine}, keep_dims=True)"
        return f"tl.reduce({tile}, {0 if last == 0 else None}, {combine})"

    def _advance(self, fold: Fold) -> None:
        text, name, op = self._text, self._use(fold), fold.monoid.op
        text.line(f"{name}_in = {self._term(fold)}")
        combine = f"{fold.monoid.name}_{fold.type.value}"
        text.line(f"{name} = tl.associative_scan({name}_in, {len(self._tiled) - 1}, {combine})")
        if self._loops(fold):
            text.line(f"{name} = {_applied(op, fold.type, [f'{name}_acc', name])}")
            total = self._reduced(fold, f"{name}_in")
            text.line(f"{name}_acc = {_applied(op, fold.type, [f'{name}_acc', total])}")


def _reduces(fold: Fold) -> bool:
    return fold.axes.isdisjoint(fold.over)


def _identity(fold: Fold) -> Const:
    return const(fold.monoid.identity(fold.type), fold.type)


def _applied(op: Op, type: Type, args: Sequence[str]) -> str:
    template = op.triton_f64 if type is F64 and op.triton_f64 else op.triton
    return template.format(*args, name=op.name, args=", ".join(args))


def _full(node: Const, shape: Sequence[int]) -> str:
    number, type = node.number, _TYPES[node.type]
    if node.type.is_float and number == 0 and math.copysign(1, number) < 0:
        # Triton takes -0.0 for 0.0.
        bits = -(1 << node.type.bits - 1)
        return f"tl.full({list(shape)}, {bits}, tl.int{node.type.bits}).to({type}, bitcast=True)"
    literal = repr(number) if math.isfinite(number) else f"float('{number}')"
    return f"tl.full({list(shape)}, {literal}, {type})"
