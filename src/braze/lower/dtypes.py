"""The dtypes that eager's kernels take, for the ops whose fake kernels take more.

A rule computes in any dtype, so it would return a result where eager raises. A node that does not
fit its signature runs in ATen instead, which raises eager's own error. A signature that is too
strict therefore costs only speed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from braze.frontend import nodes
from braze.ir.types import FORMATS

_HALVES = {torch.float16, torch.bfloat16}
_FLOATS = {*_HALVES, torch.float32, torch.float64}
_INDICES = {torch.int32, torch.int64}


def _are_parameters(own: set[torch.dtype], first: torch.dtype) -> bool:
    return own == {first} or (own == {torch.float32} and first in _HALVES)


# A signature has a letter for each tensor argument, and its last letter stands for any further
# ones. Each test gets the dtypes of the operands with its letter, and that of the first operand.
_LETTERS: Mapping[str, Callable[[set[torch.dtype], torch.dtype], bool]] = {
    ".": lambda own, first: True,
    "T": lambda own, first: len(own) == 1,
    "N": lambda own, first: len(own) == 1 and torch.bool not in own,
    "F": lambda own, first: len(own) == 1 and own <= _FLOATS,
    "W": lambda own, first: len(own) == 1 and own <= _FLOATS - _HALVES,
    "A": lambda own, first: len(own) == 1 and own <= {*_FLOATS, torch.int64},
    "P": _are_parameters,
    "S": _are_parameters,  # saved statistics, which may be wider than the parameters
    "E": lambda own, first: own == {torch.promote_types(first, torch.float32)},
    "f": lambda own, first: own <= _FLOATS,
    "n": lambda own, first: torch.bool not in own,
    "z": lambda own, first: own.isdisjoint(_FLOATS),
    "s": lambda own, first: own.isdisjoint(_FLOATS) and own != {torch.bool},
    "a": lambda own, first: not own.isdisjoint(_FLOATS),  # they promote to a float
    "m": lambda own, first: own != {torch.bool},  # they promote to a number
    "L": lambda own, first: own == {torch.int64},
    "I": lambda own, first: own <= _INDICES,
    "J": lambda own, first: len(own) == 1 and own <= _INDICES,
    "C": lambda own, first: own <= {torch.int64, torch.uint8},
    "X": lambda own, first: own <= {*_INDICES, torch.bool, torch.uint8},
}

_PRODUCTS = "mm.default addmm.default bmm.default baddbmm.default mv addmv dot"
_MAX_POOLS = "max_pool2d_with_indices max_pool3d_with_indices"
_ROW_NORMS = "native_layer_norm native_group_norm"

# By signature, the names of ops or of single overloads. A foreach op has that of its single op.
_ON_ANY_DEVICE = {
    "F": """
        _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d
        _adaptive_avg_pool3d_backward adaptive_max_pool2d adaptive_max_pool3d avg_pool2d
        avg_pool2d_backward avg_pool3d avg_pool3d_backward convolution convolution_backward
        _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data
        _prelu_kernel _prelu_kernel_backward celu gelu gelu_backward glu glu_backward hardshrink
        hardsigmoid hardswish log_sigmoid_backward log_sigmoid_forward mish silu softplus
        reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
        replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
        _weight_norm_interface huber_loss_backward frac round.decimals std var
        bernoulli.default exponential normal_functional uniform
    """,
    "a": """
        elu_backward hardshrink_backward hardsigmoid_backward hardswish_backward hardtanh_backward
        leaky_relu_backward logit_backward sigmoid_backward silu_backward softplus_backward
        softshrink_backward tanh_backward addcdiv hypot lerp logaddexp logaddexp2 smooth_l1_loss
    """,
    "n": """
        argmax argmin ceil floor relu round rsub sub threshold topk trunc
        reflection_pad1d reflection_pad2d reflection_pad3d
    """,
    "m": """
        addcmul clamp.Tensor div.Tensor_mode floor_divide fmod remainder pow.Tensor_Tensor
        bucketize searchsorted threshold_backward
    """,
    "z": "bitwise_and bitwise_not bitwise_or bitwise_xor",
    "s": "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__",
    "T": "heaviside",
    "W": """
        _cdist_backward _cdist_forward _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward
        _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward
    """,
    "FJJF": "_embedding_bag _embedding_bag_forward_only",
    "FJJJJ.F": "_embedding_bag_backward",
    "f.": "binary_cross_entropy_with_logits huber_loss normal soft_margin_loss",
    ".f": "bernoulli.Tensor mish_backward",
    ".f.": "mse_loss_backward smooth_l1_loss_backward",
    ".fn": "soft_margin_loss_backward",
    "FF.": "binary_cross_entropy",
    "FFF.": "binary_cross_entropy_backward",
    "FCF": "nll_loss_forward",
    "FFCF.": "nll_loss_backward",
    "FLF": "nll_loss2d_forward",
    "FFLF": "nll_loss2d_backward",
    "FFL": """
        adaptive_max_pool2d_backward adaptive_max_pool3d_backward
        max_pool2d_with_indices_backward max_pool3d_with_indices_backward
    """,
    "FP": """
        native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
        _native_batch_norm_legit_no_training
    """,
    "FFPPPS": "native_batch_norm_backward",
    "FFSSP": "native_group_norm_backward native_layer_norm_backward",
    "FFFP": "_scaled_dot_product_flash_attention_for_cpu",
    "FFFFFEP": "_scaled_dot_product_flash_attention_for_cpu_backward",
    ".I": "embedding_dense_backward index_select",
    ".L.": "index_fill",
    "TIT": "index_add",
    "TLT": "index_copy",
    "TXT": "index_put",
}
_BY_DEVICE = {
    "cpu": {
        "n": "abs",
        "N": f"{_PRODUCTS} {_MAX_POOLS}",
        "A": "avg_pool2d avg_pool2d_backward",
        "W": "avg_pool3d avg_pool3d_backward",
        "FP": _ROW_NORMS,
    },
    "cuda": {"F": f"{_PRODUCTS} {_MAX_POOLS} {_ROW_NORMS} _fused_rms_norm"},
}


def eager_may_refuse(node: Node) -> bool:
    """Dtypes that kernels do not compute in, such as complex ones, are left to other checks."""
    if not nodes.is_builtin(node.target) or not (signatures := _signatures(node.target)):
        return False
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
    given = zip(
        nodes.positional(node.target, args, kwargs), nodes.argument_types(node.target), strict=True
    )
    operands = [x for x, kind in given if "Tensor" in kind]
    tensors = [x for x in nodes.leaves(operands) if isinstance(x, Tensor)]
    if not all(x.dtype in FORMATS for x in tensors):
        return False
    signature = signatures.get("cuda" if any(x.is_cuda for x in tensors) else "cpu", ".")
    calls: Any = [operands]
    if "_foreach_" in nodes.op_name(node.target):
        calls = zip(*(x for x in operands if isinstance(x, Sequence)), strict=True)
    return not all(_fits(signature, call) for call in calls)


@functools.cache
def _signatures(op: Any) -> dict[str, str]:
    """By the type of device. That of an overload goes before that of its op."""
    _, name, overload = nodes.op_name(op).replace("_foreach_", "").split(".")
    return {
        device: signature
        for wanted in (name, f"{name}.{overload}")
        for device, own in _BY_DEVICE.items()
        for signature, names in (*_ON_ANY_DEVICE.items(), *own.items())
        if wanted in names.split()
    }


def _fits(signature: str, operands: Sequence[Any]) -> bool:
    groups: dict[str, list[torch.dtype]] = {}
    for letter, operand in zip(
        signature.ljust(len(operands), signature[-1]), operands, strict=False
    ):
        for x in nodes.leaves(operand):
            if isinstance(x, Tensor):
                groups.setdefault(letter, []).append(x.dtype)
    first = next((own[0] for own in groups.values()), torch.bool)
    return all(_LETTERS[letter](set(own), first) for letter, own in groups.items())
