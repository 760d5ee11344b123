"""Expressions over elements: an interned DAG in which each node knows the axes it varies over.

Nodes are made through the lower-case functions below, which fold what is exactly foldable.
"""

from __future__ import annotations

import functools
import math
import struct
from dataclasses import dataclass
from typing import TypeAlias

import torch

from braze import sizes
from braze.interning import Interned, derived
from braze.ir.ops import OPS, SUM, Fault, Monoid, Op
from braze.ir.types import BOOL, F32, F64, HALVES, I32, I64, LOADABLE, Type, type_of
from braze.sizes import Axis, Position, Size, Symbol

Operand: TypeAlias = "Expr | float"
INT32_LIMIT = 1 << 31


@dataclass(frozen=True, eq=False, repr=False)
class Value(metaclass=Interned):
    """An array that never changes. It has a shape; strides and storage are decided later."""

    name: str
    shape: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device

    @derived
    def bytes(self) -> int:
        """By the hints."""
        return sizes.hint(sizes.product(self.shape)) * self.dtype.itemsize

    def __repr__(self) -> str:
        return self.name


class Expr(metaclass=Interned):
    """The operators build nodes, and give a Python number the type of the other operand."""

    type: Type
    operands: tuple[Expr, ...]  # every node read, those behind a `Lookup` included
    axes: frozenset[Axis]

    def _derive(self, type: Type, *reads: Expr | Size | None, bound: tuple[Axis, ...] = ()) -> None:
        """Set the three attributes at creation, so that no later walk needs to recurse."""
        operands = [read for read in reads if isinstance(read, Expr)]
        axes: set[Axis] = set()
        for read in reads:
            if isinstance(read, sizes.Poly):
                axes.update(leaf for leaf in read.leaves if isinstance(leaf, Axis))
                operands += (leaf.value for leaf in lookups_in(read))
        axes.update(*(operand.axes for operand in operands))
        vars(self).update(type=type, operands=tuple(operands), axes=frozenset(axes) - set(bound))

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply("xor", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth while compiling; use `where`")

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    """Floats are held as text, which tells -0.0 from 0.0 and makes NaN equal itself."""

    literal: int | str
    of: Type

    def __post_init__(self) -> None:
        self._derive(self.of)

    @property
    def number(self) -> float:
        return float(self.literal) if isinstance(self.literal, str) else self.literal


@dataclass(frozen=True, eq=False, repr=False)
class Index(Expr):
    """A size or a coordinate used as a number. It fits its type."""

    size: Size
    of: Type

    def __post_init__(self) -> None:
        self._derive(self.of, self.size)


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(Expr):
    """A 64-bit kernel parameter. It stands for an `Index` that the host computes."""

    symbol: Symbol

    def __post_init__(self) -> None:
        self._derive(I64)


@dataclass(frozen=True, eq=False, repr=False)
class Test(Expr):
    """`size == 0` if `exact`, else `size >= 0`."""

    __test__ = False

    size: Size
    exact: bool

    def __post_init__(self) -> None:
        self._derive(BOOL, self.size)


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    """An element of `value`. Where `mask` is false nothing is read and the result is arbitrary."""

    value: Value
    coords: tuple[Size, ...]
    mask: Expr | None

    def __post_init__(self) -> None:
        self._derive(type_of(self.value.dtype), *self.coords, self.mask)


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expr):
    op: Op
    args: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._derive(self.op.result or self.args[-1].type, *self.args)


@dataclass(frozen=True, eq=False, repr=False)
class Check(Expr):
    """`arg`, after raising `fault` if `bad` holds anywhere."""

    arg: Expr
    bad: Expr
    fault: Fault

    def __post_init__(self) -> None:
        self._derive(self.arg.type, self.arg, self.bad)


@dataclass(frozen=True, eq=False, repr=False)
class Fold(Expr):
    """`arg` combined along the axes `over`."""

    monoid: Monoid
    over: tuple[Axis, ...]
    arg: Expr


class Reduce(Fold):
    """The total, in any order."""

    def __init__(self, monoid: Monoid, over: tuple[Axis, ...], arg: Expr) -> None:
        super().__init__(monoid, over, arg)
        self._derive(arg.type, arg, bound=over)


class Ragged(Reduce):
    """A total whose terms from `count` on are the identity, so that its loop may stop there."""

    count: Expr

    def __init__(self, monoid: Monoid, over: tuple[Axis, ...], arg: Expr, count: Expr) -> None:
        super().__init__(monoid, over, arg)
        self._derive(arg.type, arg, count, bound=over)
        vars(self).update(count=count)

    @staticmethod
    def sum(axis: Axis, count: Expr, term: Expr) -> Ragged:
        """Of the first `count` terms along `axis`, which has at least so many."""
        return Ragged(SUM, (axis,), where(index(axis, count.type) < count, term, 0), count)


class Dot(Reduce):
    """A sum of products, found a tile at a time. `dtype` holds both `factors` exactly.

    The sum has their type, so narrower floats are added up in float32. But if it `is_fast`, 8-bit
    floats are added up with the matrix units' own, reduced precision, and float32 factors may be
    rounded to TF32.
    """

    factors: tuple[Expr, Expr]
    dtype: torch.dtype
    is_fast: bool

    def __init__(
        self, over: tuple[Axis, ...], left: Expr, right: Expr, dtype: torch.dtype, is_fast: bool
    ) -> None:
        super().__init__(SUM, over, Apply(OPS["mul"], (left, right)))
        self._derive(left.type, left, right, bound=over)
        vars(self).update(factors=(left, right), dtype=dtype, is_fast=is_fast)


class Scores(Dot):
    """A product within a GPU's kernel, with a value for each point of `plane`: a row axis and the
    folded one. It is found a tile at a time, like a load."""

    plane: tuple[Axis, ...]

    def __init__(
        self,
        over: tuple[Axis, ...],
        left: Expr,
        right: Expr,
        dtype: torch.dtype,
        is_fast: bool,
        plane: tuple[Axis, ...],
    ) -> None:
        super().__init__(over, left, right, dtype, is_fast)
        vars(self).update(axes=self.axes.union(plane), plane=plane)


@dataclass(frozen=True, eq=False, repr=False)
class Unpacked(Expr):
    """A factor in a GPU's schedule. Along `axis` come all the `parts` of each `word` in turn."""

    axis: Axis
    word: Axis
    parts: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._derive(self.parts[0].type, *self.parts, self.axis, bound=(self.word,))


class Unmasked(Expr):
    """True in the tiles of a `Visit` that says so, and false in all others."""

    def __init__(self) -> None:
        self._derive(BOOL)


class Scan(Fold):
    """The running total, with `over` in row-major order."""

    def __init__(self, monoid: Monoid, over: tuple[Axis, ...], arg: Expr) -> None:
        super().__init__(monoid, over, arg)
        self._derive(arg.type, arg, *over)


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Position):
    """A coordinate that comes from data. `value` is in range even where its reader is masked."""

    value: Expr
    extent: Size

    def __repr__(self) -> str:
        return f"lookup{self.rank[1]}"


@functools.lru_cache(maxsize=1 << 14)
def lookups_in(size: Size) -> tuple[Lookup, ...]:
    found = [leaf for leaf in sizes.leaves(size) if isinstance(leaf, Lookup)]
    return tuple(sorted(found, key=lambda leaf: leaf.rank))


def axes_of(size: Size) -> frozenset[Axis]:
    """The axes that a coordinate varies over, directly or through data."""
    direct = frozenset(leaf for leaf in sizes.leaves(size) if isinstance(leaf, Axis))
    return direct.union(*(leaf.value.axes for leaf in lookups_in(size)))


def const(number: float, type: Type) -> Const:
    """`number` converted as a cast would convert it."""
    if type is BOOL:
        return Const(int(bool(number)), type)
    if type.is_float:
        return Const(repr(_to_single(number) if type is F32 else float(number)), type)
    half = 1 << (type.bits - 1)
    whole = int(number) if math.isfinite(number) else -half
    return Const((whole + half) % (2 * half) - half, type)


def _to_single(number: float) -> float:
    try:
        return float(struct.unpack("<f", struct.pack("<f", number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


TRUE, FALSE = const(True, BOOL), const(False, BOOL)
UNMASKED = Unmasked()


def index(size: Size, type: Type = I64) -> Expr:
    """`size` as a number of any type."""
    if isinstance(size, int):
        return const(size, type)
    low, high = sizes.bounds(size)
    if type is not I64 and low >= -INT32_LIMIT and high < INT32_LIMIT:
        return Index(size, I32) if type is I32 else _convert(Index(size, I32), type)
    return Index(size, I64) if type is I64 else _convert(Index(size, I64), type)


def at_least(a: Size, b: Size) -> Expr:
    if sizes.proves_le(b, a):
        return TRUE
    return FALSE if sizes.proves_le(a + 1, b) else Test(a - b, False)


def same(a: Size, b: Size) -> Expr:
    if a == b:
        return TRUE
    return FALSE if sizes.proves_le(a + 1, b) or sizes.proves_le(b + 1, a) else Test(a - b, True)


def within(position: Size, extent: Size) -> Expr:
    return at_least(position, 0) & at_least(extent - 1, position)


def load(value: Value, coords: tuple[Size, ...], mask: Expr | None = None) -> Expr:
    if mask is FALSE:
        return const(0, type_of(value.dtype))
    return Load(value, coords, None if mask is TRUE else mask)


def check(arg: Expr, bad: Expr, fault: Fault) -> Expr:
    return arg if bad is FALSE else Check(arg, bad, fault)


def lookup(value: Expr, extent: Size) -> Size:
    """An integer that is known to be in `range(extent)`, as a coordinate."""
    known = _as_size(value)
    return Lookup(value, extent) if known is None else known


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    type = a.type if isinstance(a, Expr) else b.type if isinstance(b, Expr) else None
    assert type is not None, "one branch must be an expression"
    return _build(OPS["where"], (condition, _typed(a, type), _typed(b, type)))


def apply(name: str, *operands: Operand) -> Expr:
    """The op `name` of `OPS`."""
    if name == "where":
        assert isinstance(operands[0], Expr)
        return where(operands[0], *operands[1:])
    type = next(operand.type for operand in reversed(operands) if isinstance(operand, Expr))
    return _build(OPS[name], tuple(_typed(operand, type) for operand in operands))


def is_op(node: Expr, *names: str) -> bool:
    return isinstance(node, Apply) and node.op.name in names


def is_partner(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op.name.startswith("partner_")


def cast(x: Expr, type: Type) -> Expr:
    if x.type is type:
        return x
    if isinstance(x, Const):
        return const(x.number, type)
    if isinstance(x, Index):
        return index(x.size, type)
    return _convert(x, type)


def _convert(x: Expr, type: Type) -> Expr:
    if type is BOOL:
        return apply("ne", x, 0)
    if x.type is BOOL:
        return where(x, const(1, type), 0)
    if isinstance(x, Apply) and (x.op.name, x.args[0].type) in (("to_i64", I32), ("to_f64", F32)):
        return cast(x.args[0], type)  # widening lost nothing
    return Apply(OPS[f"to_{type.value}"], (x,))


def rounded(x: Expr, dtype: torch.dtype) -> Expr:
    """What storing `x` as `dtype` and loading it again gives."""
    form = LOADABLE[dtype]
    if x.type.is_float and dtype is torch.uint8:
        x = cast(x, I64)  # as in eager, so that negative numbers wrap
    x = cast(x, form.type)
    if not form.is_narrow or (isinstance(x, Load) and x.value.dtype is dtype):
        return x
    if isinstance(x, Const):
        return const(_narrowed(x.number, dtype), form.type)
    op = OPS[f"round_{form.name}"]
    is_exact = dtype in HALVES and is_converted_byte(x)
    return x if is_exact or (isinstance(x, Apply) and x.op is op) else Apply(op, (x,))


def is_converted_byte(x: Expr) -> bool:
    """Whether `x` is an 8-bit integer as a float32, as a quantised weight is."""
    if not isinstance(x, Apply) or x.op.name != "to_f32":
        return False
    if isinstance(whole := x.args[0], Load):
        return whole.value.dtype in (torch.int8, torch.uint8)
    return isinstance(whole, Apply) and whole.op.name in ("round_i8", "round_u8")


def _narrowed(number: float, dtype: torch.dtype) -> float:
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return (number - limits.min) % (1 << limits.bits) + limits.min
    if not math.isfinite(number):
        return number
    facts = torch.finfo(dtype)
    step = facts.eps * 2.0 ** (math.frexp(max(abs(number), facts.tiny))[1] - 1)
    size = round(abs(number) / step) * step
    return math.copysign(size if size <= facts.max else math.inf, number)


def _typed(operand: Operand, type: Type) -> Expr:
    return operand if isinstance(operand, Expr) else const(operand, type)


def _as_size(x: Expr) -> Size | None:
    if isinstance(x, Const) and x.type in (I32, I64):
        return int(x.number)
    return x.size if isinstance(x, Index) else None


def _build(op: Op, args: tuple[Expr, ...]) -> Expr:
    first = 1 if op.name == "where" else 0
    assert all(arg.type is args[-1].type for arg in args[first:]), f"{op} mixes types"
    for fold in (_fold_logic, _fold_identity, _fold_indices):
        if (simpler := fold(op.name, args)) is not None:
            return simpler
    return Apply(op, args)


def _fold_logic(name: str, args: tuple[Expr, ...]) -> Expr | None:
    if name == "where":
        condition, a, b = args
        return a if condition is TRUE or a is b else b if condition is FALSE else None
    if name == "not" and isinstance(args[0], Const):
        return const(not args[0].number, BOOL) if args[0].type is BOOL else None
    if name in ("and", "or") and args[0].type is BOOL:
        neutral, decisive = (TRUE, FALSE) if name == "and" else (FALSE, TRUE)
        a, b = args
        return (
            decisive
            if decisive in args
            else a
            if b in (neutral, a)
            else b
            if a is neutral
            else None
        )
    return None


def _fold_identity(name: str, args: tuple[Expr, ...]) -> Expr | None:
    """Multiplying by one changes nothing; adding zero changes -0.0, so only integers fold."""
    if name == "div" and isinstance(divisor := args[1], Const):
        fraction, exponent = math.frexp(divisor.number)
        if abs(fraction) == 0.5 and abs(exponent) < 100:  # its reciprocal is exact
            return args[0] * (1 / divisor.number)
    if name in ("mul", "div") or (name in ("add", "sub") and not args[0].type.is_float):
        a, b = args
        neutral = const(name in ("mul", "div"), a.type)
        return a if b is neutral else b if a is neutral and name in ("add", "mul") else None
    return None


def _fold_indices(name: str, args: tuple[Expr, ...]) -> Expr | None:
    """Arithmetic on coordinates stays in the size algebra, where ranges can decide it."""
    if name not in ("add", "sub", "lt", "le", "eq", "ne"):
        return None
    a, b = map(_as_size, args)
    if a is None or b is None:
        return None
    if any(abs(factor) >= INT32_LIMIT for x in (a, b) for _, factor in sizes.terms(x)):
        return None  # the result might wrap, which polynomials do not
    if name in ("add", "sub"):
        return index(a + b if name == "add" else a - b, args[0].type)
    if name in ("lt", "le"):
        return at_least(b, a + (name == "lt"))
    return same(a, b) if name == "eq" else ~same(a, b)


def as_float(bits: Size) -> Expr:
    """The float64 whose bits a symbol holds."""
    return Apply(OPS[f"bits_{F64.value}"], (index(bits),))
