"""The two passes of attention that was written out, as torch code. GPUs lower them to kernels.

`q`, `k` and `v` are the operands of the two `bmm`s, so `k` is transposed. The `score` function
gets their products times `scale`, and then what it has `captured`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from braze.frontend.checkpoints import KEY_STEP

Drop = tuple[Tensor, int, float]  # a seed, the number of a key, and the chance of dropout


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    score: Callable[..., Sequence[Tensor]],
    captured: Sequence[Any],
    drop: Drop | None,
    is_safe: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and for each row what its scores count from and one over its sum of exponentials.

    A row that is all -inf gives zeros if it `is_safe`, and otherwise NaN.
    """
    scores = score(q @ k * scale, *captured)[0].float()
    top = scores.amax(-1)
    shift = top.masked_fill(is_hidden := top == -math.inf, 0)
    powers = (scores - shift[..., None]).exp()
    share = powers.sum(-1).reciprocal().masked_fill(is_hidden & is_safe, 0)
    weights = (powers * share[..., None]).view(*q.shape[:2], -1)
    return _dropped(weights, drop).to(v.dtype) @ v, shift, share


def attention_backward(
    grad: Tensor,
    results: Sequence[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    score: Callable[..., Sequence[Tensor]],
    captured: Sequence[Any],
    drop: Drop | None,
    slopes: Callable[..., Sequence[Tensor]],
    slopes_captured: Sequence[Any],
) -> tuple[Tensor, ...]:
    """The gradients of `q`, `k` and `v`, and then all but the first of the `slopes`.

    That function takes the scaled products and the gradient of the scores. It gives the gradient
    of those products, and the terms of any other, such as a bias's.
    """
    out, shift, share = results
    scores = score(products := q @ k * scale, *captured)[0]
    weights = ((scores - shift[..., None]).exp() * share[..., None]).view_as(products)
    mean = (grad.float() * out.reshape_as(grad)).sum(-1, keepdim=True)
    incoming = weights * (_dropped(grad.float() @ v.float().mT, drop) - mean)
    slope, *terms = slopes(products, incoming.to(scores.dtype).view_as(scores), *slopes_captured)
    v_grad = _dropped(weights, drop).to(v.dtype).mT @ grad
    return slope @ k.mT * scale, q.mT @ slope * scale, v_grad, *terms


def _dropped(x: Tensor, drop: Drop | None) -> Tensor:
    """Bit for bit as `lower/attention/dropout.py` does it."""
    if drop is None:
        return x
    seed, number, chance = drop
    rows, keys = (torch.arange(n, device=x.device) for n in (x.shape[0] * x.shape[1], x.shape[2]))
    key = seed + _signed(number * KEY_STEP - 2**63)
    start = _mixed(_mixed(key, 30, 0xBF58476D1CE4E5B9), 27, 0x94D049BB133111EB)
    z = _mixed(rows * _signed(KEY_STEP) + start, 33, 0x62A9D9ED799705F5)
    word = (_mixed(z, 28, 0xCB24D0A5C88C35B3, key) >> 32).int()[:, None]
    z = _mixed(_mixed(word + (keys * 0x9E3779B9).int(), 16, 0x21F0AAAD), 15, 0x735A2D97, word)
    return x.where(z.view_as(x) >= int(chance * 2**32) - 2**31, 0) / (1 - chance)


def _mixed(z: Tensor, shift: int, factor: int, salt: Tensor | int = 0) -> Tensor:
    return (z ^ (z >> shift) & ((1 << 8 * z.itemsize - shift) - 1) ^ salt) * _signed(factor)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
