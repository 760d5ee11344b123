"""Spells reductions and scans as Triton."""

from __future__ import annotations

from collections.abc import Sequence

from braze.ir.expr import Const, Dot, Expr, Fold, Load, Reduce, Scan, const, is_op
from braze.ir.kernel import Kernel
from braze.ir.ops import MAX, OPS, SUM, Monoid
from braze.ir.tile import Drift, OnlineDot, OnlineSum, Span
from braze.ir.types import HALVES
from braze.ir.walk import walk
from braze.targets.gpu.tiles import TYPES, Tiles, applied, full
from braze.tile.text import Text

PER_THREAD = 8  # neighbouring elements: 16 bytes of the narrowest floats
EXACT_WEIGHTS = 128.0  # adding this rounds a weight so that a tile's sum is exact in float64


class Folds:
    def __init__(self, tiles: Tiles, text: Text, warp: int) -> None:
        self._tiles = tiles
        self._text = text
        self._threads = tiles.schedule.warps * warp

    def define_combiners(self, nodes: Sequence[Expr]) -> None:
        folds = [node for node in nodes if isinstance(node, Fold) and not isinstance(node, Dot)]
        folds += [node.total for node in nodes if isinstance(node, OnlineDot)]
        kinds = [(fold.monoid, fold.type) for fold in folds]
        kinds += [(SUM, fold.type) for fold in folds if isinstance(fold, OnlineSum)]
        for monoid, type in dict.fromkeys(kinds):
            self._text.line("")
            self._text.line("@triton.jit")
            with self._text.block(f"def {monoid.name}_{type.value}(a, b):"):
                self._text.line(f"return {applied(monoid.op, type, ['a', 'b'])}")

    def begin(self, fold: Fold) -> None:
        if not self._span(fold).loops:
            return
        name, tiles = self._text.name, self._tiles
        whole = isinstance(fold, Reduce) and not self._folds_each_tile(fold)
        shape = tiles.shape(fold.arg.axes | {*fold.over} if whole else fold.arg.axes - {*fold.over})
        row = tiles.shape(fold.arg.axes - {*fold.over})
        if self._is_by_thread(fold):
            shape = self._by_thread(fold)[:-3] + self._by_thread(fold)[-2:-1]
        if isinstance(fold, OnlineSum):
            zero = const(0, fold.type)
            self._text.line(f"{name(fold)} = {full(zero, shape)}")
            if fold.monoid is SUM:
                self._text.line(f"{name(fold)}_pivot = {full(zero, row)}")
                self._text.line(f"{name(fold)}_total = {full(zero, shape)}")
                self._text.line(f"{name(fold)}_seen = {full(const(0, tiles.index_type))}")
            elif self._is_by_thread(fold):
                self._text.line(f"{name(fold)}_tops = {full(_identity(fold), shape)}")
            self._text.line(f"{name(fold.leader)} = {full(_identity(fold), row)}")
        else:
            self._text.line(f"{name(fold)}_acc = {full(_identity(fold), shape, tiles.layout)}")

    def accumulate(self, fold: Reduce) -> None:
        if isinstance(fold, OnlineSum):
            (self._exponentials if fold.monoid is MAX else self._squares)(fold)
            return
        name, term = f"{self._text.name(fold)}_acc", self._term(fold)
        if self._is_of_products(fold, term):
            term = applied(OPS["fma"], fold.type, [*map(self._text.name, fold.arg.operands), name])
        elif self._span(fold).loops:
            term = self._reduced(fold, term) if self._folds_each_tile(fold) else term
            term = self._owned(fold, term)
            term = applied(fold.monoid.op, fold.type, [name, term])
        self._text.line(f"{name} = {term}")

    def finish(self, fold: Reduce) -> None:
        if isinstance(fold, OnlineSum):
            if not self._folds_each_tile(fold):
                (self._finish_exponentials if fold.monoid is MAX else self._finish_squares)(fold)
            drift = fold.results[-1]
            if isinstance(drift, Drift) and drift in self._tiles.schedule.kernel.nodes:
                self._find_drift(fold, drift)
            return
        name, loops = self._text.name(fold), self._span(fold).loops
        total = f"{name}_acc"
        total = total if loops and self._folds_each_tile(fold) else self._reduced(fold, total)
        if fold.monoid is SUM and fold.type.is_float and not loops:
            total += " + 0.0"  # a sum of negative zeros is zero
        self._text.line(f"{name} = {total}")

    def advance(self, fold: Scan) -> None:
        line, name, op = self._text.line, self._text.name(fold), fold.monoid.op
        line(f"{name}_in = {self._term(fold)}")
        combine = f"{fold.monoid.name}_{fold.type.value}"
        line(f"{name} = tl.associative_scan({name}_in, {len(self._tiles.tiled) - 1}, {combine})")
        if self._span(fold).loops:
            line(f"{name} = {applied(op, fold.type, [f'{name}_acc', name])}")
            total = self._reduced(fold, f"{name}_in")
            line(f"{name}_acc = {applied(op, fold.type, [f'{name}_acc', total])}")

    def _exponentials(self, fold: OnlineSum) -> None:
        """The quick exponential is least accurate for the terms that count least."""
        line, name, by_thread = self._text.line, self._text.name(fold), self._is_by_thread(fold)
        top = f"{name}_tops" if by_thread else self._text.name(fold.leader)
        folded = self._owned if by_thread else self._reduced
        line(f"{name}_in = {self._term(fold)}")
        line(f"{name}_top = {applied(MAX.op, fold.type, [top, folded(fold, f'{name}_in')])}")
        line(f"{name}_shift = {_finite(f'{name}_top')}")
        terms, shift = f"{name}_in", f"{name}_shift"
        line(f"{name}_fade = {_exp(fold, top, shift)}")
        if by_thread:
            terms = f"tl.reshape({terms}, {self._by_thread(fold)})"
            shift = f"tl.expand_dims({shift}, (-3, -1))"
        line(f"{name}_terms = {_exp(fold, terms, shift)}")
        line(f"{name} = {name} * {name}_fade + {folded(fold, f'{name}_terms', SUM)}")
        line(f"{top} = {name}_top")

    def _finish_exponentials(self, fold: OnlineSum) -> None:
        """Joins all threads."""
        name, top = self._text.name(fold), self._text.name(fold.leader)
        self._text.line(f"{top} = {self._reduced(fold, f'{name}_tops')}")
        faded = f"{name} * {_exp(fold, f'{name}_tops', _finite(top))}"
        self._text.line(f"{name} = {self._reduced(fold, faded, SUM)}")

    def _squares(self, fold: OnlineSum) -> None:
        """Welford's update in the form that joins two sets: all so far, and one tile.

        Means count from that of the first tile, since far from zero they would lose digits.
        Across rows, each place in a tile has a set of its own, so that threads exchange nothing.
        For 16-bit terms that would outlast their loads, so a place just adds up its squares.
        """
        line, name, span = self._text.line, self._text.name(fold), self._span(fold)
        axis, real = span.axis, f".to({TYPES[fold.type]})"
        seen, count, pivot, total = (f"{name}_{x}" for x in ("seen", "count", "pivot", "total"))

        def per(amount: str, among: str) -> str:
            return f"{amount} / tl.maximum({among}, 1){real}"

        first = f"tl.maximum({axis}_at, {axis}_low)" if span.group > 1 else f"{axis}_at"
        line(f"{count} = tl.minimum({axis}_at + {span.tile}, {axis}_end) - {first}")
        with self._text.block(f"if {seen} == 0:"):
            line(f"{pivot} = {per(self._reduced(fold, self._term(fold)), count)}")
            line(f"{pivot} = tl.where(tl.abs({pivot}) < float('inf'), {pivot}, 0.0)")
        if not self._folds_each_tile(fold):
            line(f"{name}_off = {self._term(fold, f' - {pivot}')}")
            if self._is_by_thread(fold):
                line(f"{name} += {self._owned(fold, f'{name}_off * {name}_off')}")
            elif _is_of_halves(fold):
                line(f"{name} = tl.fma({name}_off, {name}_off, {name})")
            else:
                line(f"{name}_n = {self._count_by_place(fold)}")
                mean = f"{total} * (1 / tl.maximum({name}_n, 1))"
                line(f"{name}_gap = {self._term(fold, f' - {pivot} - {mean}')}")
                line(f"{name}_weight = {name}_n / ({name}_n + 1)")
                line(f"{name} = tl.fma({name}_gap * {name}_weight, {name}_gap, {name})")
            line(f"{total} += {self._owned(fold, f'{name}_off')}")
            line(f"{seen} += {count}")
            return
        line(f"{name}_sum = {self._reduced(fold, self._term(fold, f' - {pivot}'))}")
        line(f"{name}_mean = {per(f'{name}_sum', count)}")
        line(f"{name}_off = {self._term(fold, f' - {pivot} - {name}_mean')}")
        line(f"{name}_gap = {name}_mean - {per(total, seen)}")
        line(f"{name}_weight = {per(f'{seen}{real} * {count}{real}', f'{seen} + {count}')}")
        squares = self._reduced(fold, f"{name}_off * {name}_off")
        line(f"{name} += {squares} + {name}_gap * {name}_weight * {name}_gap")
        line(f"{total} += {name}_sum")
        line(f"{seen} += {count}")
        line(f"{self._text.name(fold.leader)} = {total} + {pivot} * {seen}{real}")

    def _finish_squares(self, fold: OnlineSum) -> None:
        """Joins all places. Plain squares cancel by at most a factor of the number of tiles."""
        line, name = self._text.line, self._text.name(fold)
        seen = f"{name}_seen.to({TYPES[fold.type]})"
        line(f"{name}_sum = {self._reduced(fold, f'{name}_total')}")
        if _is_of_halves(fold):
            line(f"{name}_all = {self._reduced(fold, name)}")
            rest = f"tl.maximum({name}_all - {name}_sum * ({name}_sum / {seen}), 0)"
            line(f"{name} = tl.where({name}_all < float('inf'), {rest}, {name}_all)")
        else:
            line(f"{name}_each = {self._count_by_place(fold)}")
            line(f"{name}_far = {name}_total / tl.maximum({name}_each, 1) - {name}_sum / {seen}")
            line(f"{name}_far *= {name}_each * {name}_far")
            line(f"{name} = {self._reduced(fold, f'{name} + {name}_far')}")
        line(f"{self._text.name(fold.leader)} = {name}_sum + {name}_pivot * {seen}")

    def _count_by_place(self, fold: OnlineSum) -> str:
        """The terms so far. A ragged tile fills the first places, whether it is first or last."""
        tile, seen = self._span(fold).tile, f"{self._text.name(fold)}_seen"
        places = f"tl.arange(0, {tile})[{'None, ' * (len(self._tiles.tiled) - 1)}:]"
        return f"(({seen} + {tile - 1} - {places}) // {tile}).to({TYPES[fold.type]})"

    def _find_drift(self, fold: OnlineSum, drift: Drift) -> None:
        name, real = self._text.name, TYPES[fold.type]
        seen = f"{name(fold)}_seen.to({real})"
        total = f"{name(fold)}_{'total' if self._folds_each_tile(fold) else 'sum'}"
        mean = applied(OPS["div"], fold.type, [name(fold.leader), seen])
        self._text.line(f"{name(drift)} = {total} + ({name(fold)}_pivot - {mean}) * {seen}")

    def _is_of_products(self, fold: Reduce, term: str) -> bool:
        """Whether it is a vector's product with a matrix, whose whole tiles add up in a loop."""
        is_plain = term == self._text.name(fold.arg) and not self._folds_each_tile(fold)
        multiplies = fold.monoid is SUM and fold.type.is_float and is_op(fold.arg, "mul")
        has_template = self._tiles.schedule.kernel.template is not None
        return has_template and multiplies and is_plain and self._span(fold).loops

    def _span(self, fold: Fold) -> Span:
        (span,) = (span for span in self._tiles.schedule.spans if span.axis in fold.over)
        return span

    def _folds_each_tile(self, fold: Reduce) -> bool:
        """It saves registers across rows, and is free where a thread holds whole columns."""
        kernel, inner = self._tiles.schedule.kernel, self._tiles.schedule.spans[-1]
        if fold not in kernel.mix_order:
            is_apart = kernel.across_rows or self._is_by_thread(fold)
            return bool(kernel.scores) or (isinstance(fold, OnlineSum) and not is_apart)
        is_within_warp = self._tiles.layout is not None
        return kernel.across_rows or is_within_warp or inner.tile >= self._threads * PER_THREAD

    def _is_by_thread(self, fold: Fold) -> bool:
        """Whether each thread keeps one total of its own elements, and exchanges none in the loop.

        Wider floats have their squares joined a whole tile at a time.
        """
        is_squares = isinstance(fold, OnlineSum) and fold.monoid is SUM
        is_able = isinstance(fold, Reduce) and (not is_squares or _is_of_halves(fold))
        schedule, span = self._tiles.schedule, self._span(fold)
        return is_able and span.loops and span is schedule.spans[-1] and schedule.run > 1

    def _by_thread(self, fold: Fold) -> list[int]:
        """The shape of a tile of terms, with the folded axis as turns, threads and their runs."""
        *rows, width = self._tiles.shape(fold.arg.axes | {*fold.over})
        run = min(self._tiles.schedule.run, width)
        threads = min(self._threads, width // run)
        return [*rows, width // (threads * run), threads, run]

    def _owned(self, fold: Fold, tile: str, monoid: Monoid | None = None) -> str:
        """`tile`, folded as far as each thread can by itself."""
        if not self._is_by_thread(fold):
            return tile
        combine, shape = f"{(monoid or fold.monoid).name}_{fold.type.value}", self._by_thread(fold)
        turns = f"tl.reduce(tl.reshape({tile}, {shape}), {len(shape) - 3}, {combine})"
        return f"tl.reduce({turns}, {len(shape) - 2}, {combine})"

    def _term(self, fold: Fold, adjustment: str = "") -> str:
        """The operand of `fold` over a whole tile, with the identity where the axis has ended."""
        tiles = self._tiles
        term, shape = self._text.name(fold.arg), tiles.shape(fold.arg.axes | set(fold.over))
        if shape != tiles.shape(fold.arg.axes):
            term = f"tl.broadcast_to({term}, {shape})"
        term, live = term + adjustment, tiles.mask(fold.over)
        if live is None:
            return term
        span, name, identity = self._span(fold), f"{self._text.name(fold)}_term", _identity(fold)
        if not span.loops or tiles.schedule.multiplies:
            return f"tl.where({live}, {term}, {full(identity)})"
        self._text.line(f"{name} = {term}")
        with tiles.at_edge(span):
            self._text.line(f"{name} = tl.where({live}, {name}, {full(identity)})")
        return name

    def _reduced(self, fold: Fold, tile: str, monoid: Monoid | None = None) -> str:
        schedule, tiled, span = self._tiles.schedule, self._tiles.tiled, self._span(fold)
        combine = f"{(monoid or fold.monoid).name}_{fold.type.value}"
        if span not in tiled:
            return tile
        if (monoid or fold.monoid) is SUM and _adds_weights_exactly(schedule.kernel):
            whole = f"({tile}).to(tl.float64) + {EXACT_WEIGHTS} - {EXACT_WEIGHTS}"
            return f"tl.sum({whole}, {tiled.index(span)}, keep_dims=True).to(tl.float32)"
        # A product's tile has all its columns, even if its factors do not vary along them.
        is_of_product = schedule.multiplies and fold in schedule.kernel.mix_order
        if is_of_product or self._tiles.shape(fold.arg.axes - set(fold.over)):
            return f"tl.reduce({tile}, {tiled.index(span)}, {combine}, keep_dims=True)"
        return f"tl.reduce({tile}, {0 if len(tiled) == 1 else None}, {combine})"


def _adds_weights_exactly(kernel: Kernel) -> bool:
    """Only the matrix units fix the layout of attention's scores, and so the order of a sum."""
    in_order = kernel.template is not None and kernel.template.in_order
    return in_order and any(scores.dtype.itemsize == 4 for scores in kernel.scores)


def _exp(fold: Fold, x: str, shift: str) -> str:
    return applied(OPS["quick_exp"], fold.type, [f"{x} - {shift}"])


def _finite(top: str) -> str:
    return f"tl.where(tl.abs({top}) == float('inf'), 0.0, {top})"


def _is_of_halves(fold: Fold) -> bool:
    loads = (node for node in walk([fold.arg]) if isinstance(node, Load))
    dtypes = {x.value.dtype for x in loads if x.axes == fold.arg.axes}
    return bool(dtypes) and dtypes.issubset(HALVES)


def _identity(fold: Fold) -> Const:
    return const(fold.monoid.identity(fold.type), fold.type)
