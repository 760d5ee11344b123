"""Follows a formula's small integers back to the bits of the word that they were loaded in.

Such a field becomes a float with two instructions, wherever it lies: it is masked in place and
given an exponent at which its lowest bit counts 1, and that power of two is subtracted.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from braze.ir import expr as ex
from braze.ir.expr import Apply, Const, Expr, Load, is_op
from braze.ir.types import F32, I32

MANTISSA, BIAS = 23, 127  # of a float32
WIDEST = 8  # bits of a field that becomes a float
EXACT = 256  # any 16-bit float holds the integers up to this
_WRAPS = {"round_u8": (8, False), "round_i8": (8, True), "round_i16": (16, True)}


class _Field(NamedTuple):
    """The number in `bits` of `word` from `low` on, `plus` a constant."""

    word: Expr
    low: int
    bits: int
    is_signed: bool
    plus: int = 0

    def lies_in(self, least: int, most: int) -> bool:
        start = self.plus - (self.is_signed << self.bits - 1)
        return least <= start and start + (1 << self.bits) - 1 <= most

    def as_integer(self) -> Expr:
        if self.is_signed:
            top = ex.apply("shl", self.word, 32 - self.low - self.bits)
            return ex.apply("shr", top, 32 - self.bits) + self.plus
        return (ex.apply("shr", self.word, self.low) & (1 << self.bits) - 1) + self.plus

    def as_float(self) -> Expr:
        """Flipping its sign bit makes a signed field count from its least value."""
        shift = 0 if self.low + self.bits <= MANTISSA else min(self.low, 16)
        word, low = ex.apply("shr", self.word, shift) if shift else self.word, self.low - shift
        half = self.is_signed << self.bits - 1
        flipped = (BIAS + MANTISSA - low) << MANTISSA | half << low
        bits = ex.apply("mask_xor", word, (1 << self.bits) - 1 << low, flipped)
        return ex.apply("bits_f32", bits) - ((1 << MANTISSA - low) + half - self.plus)


class BitFields:
    def __init__(self) -> None:
        self._fields: dict[Expr, _Field] = {}  # integers, and the floats that equal them
        self._halves: set[Expr] = set()  # bfloat16 that were cut from words

    def takes(self, dtype: torch.dtype) -> bool:
        return dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.bfloat16)

    def element(self, word: Expr, low: int, dtype: torch.dtype) -> Expr:
        """What loading the element at bit `low` of `word` would give."""
        if dtype is torch.bfloat16:
            top = word & 0xFFFF0000 if low else ex.apply("shl", word, 16)
            self._halves.add(half := ex.apply("bits_f32", top))
            return half
        return self._named(_Field(word, low, 8 * dtype.itemsize, dtype.is_signed), is_float=False)

    def simplified(self, node: Expr) -> Expr:
        """`node`, whose operands have been through this."""
        if not isinstance(node, Apply) or node in self._fields:
            return node
        if (field := self._field(node)) is not None:
            return self._named(field, is_float=node.type is F32)
        (first, *_) = node.args
        if node.op.name == "round_bf16" and is_op(first, "mul"):
            are_halves = all(map(self._is_bfloat16, first.operands))
            return ex.apply("mul_bf16", *first.operands) if are_halves else node
        return node

    def _named(self, field: _Field, *, is_float: bool) -> Expr:
        node = field.as_float() if is_float else field.as_integer()
        self._fields[node] = field
        return node

    def _is_bfloat16(self, node: Expr) -> bool:
        if node in self._fields:
            return self._fields[node].lies_in(-EXACT, EXACT)
        is_loaded = isinstance(node, Load) and node.value.dtype is torch.bfloat16
        return is_loaded or node in self._halves or is_op(node, "round_bf16", "mul_bf16")

    def _field(self, node: Apply) -> _Field | None:
        name, first, last = node.op.name, node.args[0], node.args[-1]
        number = last.number if isinstance(last, Const) else math.nan
        field = self._fields.get(first)
        if name == "and" and node.type is I32 and number > 0 and (int(number) + 1).bit_count() == 1:
            bits = int(number).bit_length()
            is_within = field is not None and not field.plus and bits <= field.bits
            return _Field(*(field[:2] if field and is_within else (first, 0)), bits, False)
        if field is None:
            return None
        if name in ("add", "sub") and abs(number) <= EXACT and number == int(number):
            moved = field._replace(plus=field.plus + int(number) * (1 if name == "add" else -1))
            return moved if moved.lies_in(-2 * EXACT, 2 * EXACT) else None
        if name == "shr" and not field.plus and 0 <= number < field.bits:
            return field._replace(low=field.low + int(number), bits=field.bits - int(number))
        if name in _WRAPS:
            bits, is_signed = _WRAPS[name]
            least = -(is_signed << bits - 1)
            return field if field.lies_in(least, least + (1 << bits) - 1) else None
        if name in ("round_bf16", "round_f16"):
            return field if field.lies_in(-EXACT, EXACT) else None
        return field if name == "to_f32" and first.type is I32 and field.bits <= WIDEST else None
