"""The two ops that chunks need beside ATen's. `lower/chunks.py` lowers them."""

from __future__ import annotations

import torch
from torch import Tensor


def after(x: Tensor, *earlier: Tensor) -> Tensor:
    """`x`, once `earlier` are stored. No later step runs or fuses with one before that."""
    return x


def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """`total + a @ b`, never rounded to 16 bits. It takes the storage of `total`."""
    dtype = widened(a.dtype)
    product = a.to(dtype) @ b.to(dtype)
    return product if total is None else total + product


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
