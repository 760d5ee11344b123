"""The values that an integer expression may have, whatever the data."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from braze.ir import expr as ex
from braze.ir.expr import Apply, Const, Expr, Load, is_op
from braze.ir.types import DTYPES, I32, I64
from braze.ir.walk import Rewriter, walk

_NARROWINGS = {"round_u8": torch.uint8, "round_i8": torch.int8, "round_i16": torch.int16}


def values_of(node: Expr, known: Mapping[Expr, range]) -> range:
    """Those of its integer operands are `known`."""
    if isinstance(node, Const):
        return range(int(node.number), int(node.number) + 1)
    if isinstance(node, Load):
        return _of_dtype(node.value.dtype)
    if not isinstance(node, Apply):
        return _of_dtype(DTYPES[node.type])
    limits = _of_dtype(_NARROWINGS.get(node.op.name, DTYPES[node.type]))
    own = _unwrapped(node, [known[x] for x in node.args if x.type in (I32, I64)])
    return own if own and own.start in limits and own[-1] in limits else limits


def _unwrapped(node: Apply, operands: list[range]) -> range | None:
    if not operands:
        return None
    name, a, b = node.op.name, operands[0], operands[-1]
    if name in (*_NARROWINGS, "to_i32", "to_i64"):
        return a
    if name == "and" and max(a.start, b.start) >= 0:
        return range(min(x.stop for x in operands if x.start >= 0))
    if name == "shr" and b.start >= 0:
        ends = [x >> count for x in (a.start, a[-1]) for count in (b.start, min(b[-1], 64))]
        return range(min(ends), max(ends) + 1)
    if name == "add":
        return range(a.start + b.start, a[-1] + b.stop)
    return range(min(a.start, b.start), max(a.stop, b.stop)) if name == "where" else None


def _of_dtype(dtype: torch.dtype) -> range:
    return range(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)


def deciding() -> Rewriter:
    """Replaces each order of two integers that their values decide. So an index that is four bits
    of a weight needs no check, in a table of sixteen."""
    known: dict[Expr, range] = {}

    def visit(node: Expr) -> Expr:
        for each in walk([node], known):
            known[each] = values_of(each, known) if each.type in (I32, I64) else range(0)
        if is_op(node, "lt", "le") and all(known[x] for x in node.operands):
            (a, b), gap = (known[x] for x in node.operands), is_op(node, "lt")
            return (
                ex.TRUE if a[-1] + gap <= b.start else ex.FALSE if a.start + gap > b[-1] else node
            )
        return node

    return Rewriter(visit=visit)
