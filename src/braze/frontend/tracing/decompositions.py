"""The few ops that are taken apart while a training graph is traced.

Written as row statistics and a pointwise rest, a log-softmax lets the partitioner save the
statistics and recompute the rest: cross-entropy then keeps only its input. Every other op is
lowered whole, because decomposing makes tracing slower.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from braze.frontend import nodes

aten = torch.ops.aten


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if x.ndim == 0 or not x.is_floating_point() or any(nodes.is_constant(n, 0) for n in x.shape):
        return NotImplemented
    wide = _widened(x.contiguous())
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


def _log_softmax_backward(grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    wide = _widened(grad)
    return (wide - _widened(output).exp() * wide.sum(dim, keepdim=True)).to(dtype).contiguous()


FOR_TRAINING: Mapping[Any, Callable[..., Any]] = {
    aten._log_softmax.default: _log_softmax,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
}
