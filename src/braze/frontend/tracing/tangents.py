"""The layout that a backward graph expects of its tangents. One with another is copied first."""

from __future__ import annotations

import torch
from torch.fx import GraphModule

from braze.frontend import nodes


def follow_outputs(module: GraphModule) -> bool:
    """Whether each is taken to have its output's strides, and not to be contiguous.

    A gradient most often does, as when attention reads transposed heads. But it never has the gaps
    of a slice or the overlaps of `unfold`.
    """
    found = (nodes.example_value(x) for x in module.graph.output_node().all_input_nodes)
    tensors = [x for x in nodes.leaves(list(found)) if getattr(x, "requires_grad", False)]
    return bool(tensors) and all(_is_dense(x) and _is_unambiguous(x) for x in tensors)


def _is_unambiguous(x: torch.Tensor) -> bool:
    """torch compares even the strides of dimensions of size 1, and would copy for those alone."""
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return 1 not in x.shape or not any(x.is_contiguous(memory_format=each) for each in formats)


def _is_dense(x: torch.Tensor) -> bool:
    """Only static sizes count, since torch ignores the strides of other outputs."""
    if x.layout is not torch.strided or x.is_nested:
        return False
    if not all(isinstance(n, int) for n in (*x.shape, *x.stride())):
        return False
    step = 1
    for stride, n in sorted(zip(x.stride(), x.shape, strict=True)):
        if n != 1 and stride != step:
            return False
        step *= n
    return True
