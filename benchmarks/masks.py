"""Attention under a causal mask that is an input, beside cuDNN's under `is_causal`, on a GPU."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.products import kernel_times
from benchmarks.targets import MASKED_RATE

SHAPES = ((32, 8192, 128), (64, 2048, 64))  # heads, tokens and the width of a head
LAYERS = 4  # that share the search of the mask


def masked(layers, mask):
    return [F.scaled_dot_product_attention(*qkv, attn_mask=mask) for qkv in layers]


def causal(layers, mask):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return [F.scaled_dot_product_attention(*qkv, is_causal=True) for qkv in layers]


def rates(fn, heads, tokens, width):
    """TFLOP/s of each pass, in which a hidden weight counts for nothing."""
    shape, kind = (1, heads, tokens, width), {"device": "cuda", "dtype": torch.bfloat16}
    layers = [[torch.randn(shape, **kind).requires_grad_() for _ in "qkv"] for _ in range(LAYERS)]
    mask = torch.ones(1, 1, tokens, tokens, dtype=torch.bool, device="cuda").tril()
    upstream, leaves = [torch.randn(shape, **kind)] * LAYERS, [x for qkv in layers for x in qkv]
    calls = [
        lambda: fn(layers, mask),
        lambda: torch.autograd.grad(fn(layers, mask), leaves, upstream),
    ]
    calls[1]()
    forward, both = kernel_times(calls)
    flops = 2 * LAYERS * heads * tokens**2 * width / 1e6
    return flops / forward, 2.5 * flops / (both - forward)


if __name__ == "__main__":
    compiled = torch.compile(masked, backend="braze", dynamic=False)
    for shape in SHAPES:
        figures = zip(
            ("forward", "backward"), rates(compiled, *shape), rates(causal, *shape), strict=True
        )
        for name, own, peers in figures:
            verdict = "met" if own >= MASKED_RATE * peers else "missed"
            print(f"{verdict:8}{shape} {name}: {own:.0f} TFLOP/s, {own / peers:.2f} of {peers:.0f}")
