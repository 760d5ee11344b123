"""Refuses a plan in which the bits of a row might depend on the batch around it.

It trusts no other pass. A step passes only if its sums are of integers or in a fixed order, or if
it computes no floats.
"""

from __future__ import annotations

from braze.errors import OptionError
from braze.frontend import collectives, nodes
from braze.ir.expr import Dot, Fold, Scan
from braze.ir.graph import Call
from braze.ir.host import Invoke
from braze.ir.kernel import Kernel, Launch
from braze.ir.ops import PRODUCT, SUM
from braze.ir.plan import Plan
from braze.lower import FORMS
from braze.targets.protocol import Targets

# ATen's ops that only move, select or count their operands' elements, or read none.
_EXACT = frozenset(
    """
    _assert_async _local_scalar_dense _to_copy _unique2 _unsafe_index _unsafe_view amax amin cat
    clone copy cummax cummin embedding empty empty_like empty_permuted empty_strided eye flip full
    gather histc index index_select lift_fresh_copy masked_scatter masked_select new_empty
    new_empty_strided nonzero nonzero_static repeat repeat_interleave resolve_conj roll searchsorted
    sort take unique_consecutive unique_dim view_as_complex view_as_real isin zeros ones
    """.split()  # noqa: SIM905
)


def refuse_variation(plan: Plan, targets: Targets) -> None:
    for step in plan.all_steps:
        if isinstance(step, Launch):
            keeps_order = targets(step.device).traits.keeps_order
            varies = any(_varies(kernel, keeps_order) for kernel in step.kernels)
            reason = "it combines floats in an order that may depend on the sizes" * varies
        else:
            reason = _why_call_varies(step)
        if reason:
            where = "\n".join(dict.fromkeys(map(str, step.origins)))
            raise OptionError(
                f"batch_invariant cannot cover this, since {reason}:\n{where}\n"
                "Use other ops, or leave it out with torch.compiler.disable."
            )


def _varies(kernel: Kernel, keeps_order: bool) -> bool:
    """Attention's totals go by the tiles of its products."""
    in_order = kernel.template is not None and kernel.template.in_order
    folds = (node for node in kernel.nodes if isinstance(node, Fold) and node.type.is_float)
    for fold in (fold for fold in folds if fold.monoid in (SUM, PRODUCT)):
        is_tiled = in_order and (isinstance(fold, Dot) or bool(kernel.scores))
        if not (is_tiled or (keeps_order and isinstance(fold, Scan) and fold.monoid is PRODUCT)):
            return True
    combined = (store for store in kernel.stores if store.combine in (SUM, PRODUCT))
    return not keeps_order and any(store.out.dtype.is_floating_point for store in combined)


def _why_call_varies(call: Call) -> str:
    """A custom op is its author's to answer for, and random numbers go by position anyway."""
    values = (*call.reads, *call.writes)
    has_floats = any(x.dtype.is_floating_point or x.dtype.is_complex for x in values)
    is_void = all(0 in x.shape for x in (*call.writes, *call.overwrites))
    if not isinstance(call.run, Invoke) or not has_floats or is_void:
        return ""
    op, args, kwargs = call.run.target, call.run.args, call.run.kwargs
    if "reduce" in (collectives.name(op) or ""):
        return "a collective adds in an order that depends on its size"
    if not nodes.is_builtin(op):
        is_exact = not nodes.is_overload(op) or nodes.op_name(op) not in FORMS
    else:
        is_empty = any(0 in x.shape for x in call.reads[:1])
        is_exact = (
            op.overloadpacket.__name__ in _EXACT or is_empty or nodes.is_random(op, args, kwargs)
        )
    why = f" ({call.reason})" if call.reason else ""
    return "" if is_exact else f"it runs in a library{why}, whose kernel may depend on the sizes"
