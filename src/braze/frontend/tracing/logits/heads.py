"""The products that are large enough to run in chunks. Most graphs have none."""

from __future__ import annotations

import torch
from torch.fx import Node

from braze.frontend.tracing.forecast import nbytes

aten = torch.ops.aten

SMALLEST_LOGITS = 256 << 20  # bytes


def is_large(node: Node) -> bool:
    if node.target not in (aten.mm.default, aten.addmm.default):
        return False
    example = node.meta["val"]
    is_plain = example.layout is torch.strided and example.dtype.is_floating_point
    return is_plain and nbytes(node) >= SMALLEST_LOGITS
