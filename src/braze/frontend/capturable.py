"""Which ops a CUDA graph can hold.

A replay repeats what an op put on its stream, and nothing else that the op did. So it must not wait
for the GPU, read the host's memory, advance a generator, or keep anything for later. torch's own
ops are taken to qualify unless they are listed here. The executor refuses a recording in which one
turns out not to, so a gap in the list costs a failed capture and no result.
"""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from braze.frontend import collectives, nodes, overrides, user_kernels
from braze.ir.graph import Call, Native, Opaque, Window
from braze.ir.host import Hole, Invoke, map_leaves

_WAITS = "it waits for the GPU, or reads the host's memory"

# Patterns of the names of ATen ops, by what keeps them out.
_NEVER: Mapping[str, tuple[str, ...]] = {
    _WAITS: (
        *("linalg_[!cv]*", "_linalg_*", "*cholesky*", "geqrf", "ormqr", "triangular_solve"),
        *("*ctc_loss*", "_pack_padded_sequence", "*nested*", "*jagged*", "*sparse*"),
        *("_fused_moving_avg_obs*", "_fake_quantize_learnable*", "*quantize_per_channel*"),
        *("quantize_per_tensor*", "isin", "mode", "nanmedian", "masked_scatter_backward"),
    ),
    "its library may free the plan that a replay would use": ("_fft_*", "_cudnn_rnn*"),
    "its result is not plain memory": ("_conj", "_neg_view", "_efficientzerotensor", "_lazy_clone"),
    "it has an effect on the host": (
        *("_print", "record_stream", "_pin_memory", "set_", "resize_", "resize_as_"),
        *("_assert_scalar", "sym_constrain_range*"),
    ),
}


def _has_a_mask(given: Mapping[str, Any]) -> bool:
    indices = (x for x in given["indices"] if isinstance(x, Window))
    return any(x.value.dtype in (torch.bool, torch.uint8) for x in indices)


# Ops that wait for the GPU only with certain arguments.
_WAITS_IF: Mapping[str, Callable[[Mapping[str, Any]], bool]] = {
    "histc": lambda given: given["min"] == given["max"],
    "searchsorted": lambda given: given["sorter"] is not None,
    "segment_reduce": lambda given: not given["unsafe"],
    "_grouped_mm": lambda given: given["self"].value.dtype is not torch.bfloat16,
    **dict.fromkeys(("index_put", "_index_put_impl", "_unsafe_index_put"), _has_a_mask),
}

# These repeat the forward's dropout, from a seed that lies in the GPU's memory.
_SEEDED_ON_THE_GPU = (
    "_scaled_dot_product_cudnn_attention_backward",
    "_scaled_dot_product_flash_attention_backward",
)


def invoked(call: Call) -> Native | None:
    """The op that `call` runs, whether that is a library call or a fallback."""
    if call.native or not isinstance(call.run, Invoke) or not nodes.is_overload(call.run.target):
        return call.native
    ports = (*call.given, *call.operands)
    args, kwargs = map_leaves(
        lambda leaf: ports[leaf.position] if isinstance(leaf, Hole) else leaf,
        (call.run.args, call.run.kwargs),
    )
    return Native(call.run.target, tuple(nodes.positional(call.run.target, args, kwargs)))


def obstacle(call: Call, declared: Collection[str] = ()) -> str | None:
    """Why the op of a call on a GPU cannot be recorded. `declared` names custom ops that can."""
    if any(isinstance(port, Opaque) for port in (*call.operands, *call.results)):
        return "it takes or returns a Python object"
    if (native := invoked(call)) is None:
        is_kernel = isinstance(call.run, Invoke) and user_kernels.only_launches(call.run.target)
        return None if is_kernel else "it runs in Python"
    op, given = native.op, _by_name(native)
    if torch.Tag.cudagraph_unsafe in op.tags:
        return "it is tagged cudagraph_unsafe"
    if nodes.is_random(op, native.arguments, {}) and _name(op) not in _SEEDED_ON_THE_GPU:
        return "it draws from torch's generator"
    if not nodes.is_builtin(op):
        is_declared = op.namespace in declared or f"{op.namespace}::{_name(op)}" in declared
        if collectives.name(op):
            return _of_collective(call, is_declared)
        return None if is_declared else "it is a custom op that capturable_ops does not name"
    if call.native is None and overrides.on_device(op, (*call.reads, *call.writes)[0].device.type):
        return "its kernel is overridden"
    waits = _WAITS_IF.get(_name(op))
    return _WAITS if waits and waits(given) else _listed(_name(op))


def _of_collective(call: Call, is_declared: bool) -> str | None:
    if not is_declared:
        return "it is a collective that capturable_ops does not name"
    is_on_nccl = collectives.starts(call) and collectives.group(call) in collectives.nccl_groups()
    return None if is_on_nccl or collectives.waits(call) else "it is no collective of NCCL's"


def has_placeholders(call: Call) -> bool:
    """Whether its results that were traced as empty or as scalars hold nothing that is ever read.

    Other ops may return more than was traced, such as a library's workspace.
    """
    native = invoked(call)
    name = _name(native.op) if native and nodes.is_builtin(native.op) else ""
    return "_attention" in name or name.startswith("_embedding_bag")


def _name(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def _by_name(native: Native) -> dict[str, Any]:
    return dict(zip(nodes.argument_names(native.op), native.arguments, strict=True))


@functools.cache
def _listed(name: str) -> str | None:
    matches = functools.partial(fnmatch.fnmatchcase, name)
    return next((why for why, patterns in _NEVER.items() if any(map(matches, patterns))), None)
