"""Operands, masks and the library's own ops, for the tests of a GPU's attention."""

import math

import torch
from harness import randn

aten = torch.ops.aten
BF16 = torch.bfloat16


def heads(batch, count, length, width=32, dtype=BF16, grad=False):
    """Laid out as a projection leaves them."""
    return randn(batch, length, count, width, dtype=dtype).transpose(1, 2).requires_grad_(grad)


def library(op, q, k, v, bias=None, is_causal=False, dropout=0.0):
    """What `scaled_dot_product_attention` calls on a GPU. Tracing it needs none."""
    if op == "flash":
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout, is_causal)[0]
    bias = None if bias is None else bias.expand(*q.shape[:3], k.shape[2])
    call = getattr(aten, f"_scaled_dot_product_{op}_attention")
    return call(q, k, v, bias, q.requires_grad, dropout, is_causal)[0]


def additive(seen, hidden=-math.inf):
    return torch.zeros(seen.shape, dtype=BF16).masked_fill(~seen, hidden)


def banded(queries, keys):
    """Tiles that are hidden, partly seen and wholly seen, and rows that see nothing."""
    distance = torch.arange(queries)[:, None] - torch.arange(keys)
    seen = torch.stack([distance >= 0, (distance >= 30) & (distance < 230)])[:, None]
    seen[0, 0, 200:, 70] = False
    return seen


def biased(attend, mask, *tensors):
    """Projections and then their biases: one for all of q, k and v, or one for each."""
    count = len(tensors) // 2
    parts = [x + bias for x, bias in zip(tensors[:count], tensors[count:], strict=True)]
    parts = parts if count == 3 else parts[0].split(32, 2)
    return attend(*(part.unflatten(2, (2, 16)).transpose(1, 2) for part in parts), mask)


def with_mask(q, k, v, mask):
    return library("cudnn", q, k, v, mask)
