"""A formula of an integer with few values becomes a table in a register, and one shuffle.

So 4-bit weights are decoded once for each of their 16 values, and not once for each weight. The
table is the same formula, with its scale and its roundings, and so no result changes.
"""

from __future__ import annotations

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Apply, Const, Expr, Load
from braze.ir.intervals import values_of
from braze.ir.ops import CHEAP, Op
from braze.ir.types import F32, I32, I64
from braze.ir.walk import Rewriter, walk
from braze.sizes import Axis

# The lane of its second operand that the low bits of the first one number. Since it crosses lanes,
# nothing may rewrite an expression once that has it.
PICK = Op("pick", CHEAP, c="pick({args})")


def tabulated(root: Expr, lane: Axis) -> Expr:
    """With a table for each largest float that varies along `lane` only through such an integer."""
    lanes, nodes = sizes.hint(lane.extent), walk([root])
    values: dict[Expr, range] = {}
    keys: dict[Expr, Expr | None] = {}  # of the nodes that vary along the lanes
    for node in nodes:
        if node.type in (I32, I64):
            values[node] = values_of(node, values)
        if lane in node.axes:
            is_looked_up = isinstance(node, Load) and lane not in sizes.leaves(node.coords[0])
            follows = isinstance(node, Apply) or is_looked_up
            own = {keys[x] for x in node.operands if x in keys} if follows else ()
            key, *others = own or [None]
            is_key = node.type is I32 and len(values[node]) <= lanes
            keys[node] = key if key is not None and not others else node if is_key else None
    read = {root, *(x for node in nodes if keys.get(node) is None for x in node.operands)}
    picks = {
        node: _pick(node, key, values[key], lane)
        for node, key in keys.items()
        if key is not None and node in read and node.type is F32
    }
    return Rewriter(known=picks)(root) if picks else root


def _pick(node: Expr, key: Expr, values: range, lane: Axis) -> Expr:
    """Each value of `key` is in the lane that its low bits number."""
    low_bits = sizes.hint(lane.extent) - 1
    entry = ((ex.index(lane, I32) - values.start) & low_bits) + values.start
    if (masked := _masked(key)) is not None and masked[1] & low_bits == masked[1]:
        index, entry = masked[0], ex.index(lane, I32) & masked[1]
    else:
        index = key
    return Apply(PICK, (index, Rewriter(known={key: entry})(node)))


def _masked(node: Expr) -> tuple[Expr, int] | None:
    """If `node` is the bits of something that a positive constant keeps, those two."""
    if isinstance(node, Apply) and node.op.name == "and":
        for x, mask in (node.args, node.args[::-1]):
            if isinstance(mask, Const) and mask.number >= 0:
                return x, int(mask.number)
    return None
