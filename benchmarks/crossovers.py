"""Times both sides of the thresholds by which the default mode picks a GPU kernel.

Each row gives kernel time in microseconds, in bfloat16 and from a cold L2 cache. A threshold
belongs where the ratio of the two passes 1.
"""

import argparse
import functools
import json
import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks import together
from benchmarks.products import kernel_times, operands
from braze.matmul import Template
from braze.targets.gpu.attention_tiles import AttentionTiles

PLAIN = Template(128, 128, 64, warps=8, stages=3)


def attention(length, width, scores, *, trains, is_joined=False, **settings):
    """braze's kernels, and the library's. If `is_joined`, q, k and v are one biased projection."""
    shape = (max(scores // (8 * length**2), 1), length, 8, width)
    shapes = [(*shape[:2], 3, *shape[2:]), (3, *shape[2:])] if is_joined else [shape] * 3
    given = [torch.randn(x, device="cuda").bfloat16().requires_grad_(trains) for x in shapes]
    grad = torch.randn(shape, device="cuda").bfloat16().transpose(1, 2)

    def call(fn):
        return torch.autograd.grad(fn(*given), given, grad) if trains else fn(*given)

    def attend(*given):
        qkv = (given[0] + given[1]).unbind(2) if is_joined else given
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), **settings)

    return _either_way("beats_library", attend, call)


def written(batch, heads, length, width, dtype):
    """Training with attention that is written out: braze's kernels, and separate products."""

    def attend(q, k, v):
        return (q @ k.mT * width**-0.5).softmax(-1, dtype=torch.float32).to(dtype) @ v

    train = _training((batch, heads, length, width), dtype)

    def call(fn):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        try:
            return train(fn)
        finally:
            torch.backends.cuda.matmul.fp32_precision = "none"

    return _either_way("beats_products", attend, call)


def jagged(count, longest, heads, width, is_causal):
    """Training on sequences of random lengths: braze's kernels, and the library's."""
    lengths = torch.randint(1, longest, (count,), generator=torch.Generator().manual_seed(0))
    offsets = F.pad(lengths.cumsum(0), (1, 0)).int().cuda()

    def attend(*qkv):
        settings = offsets, offsets, longest, longest, 0.0, is_causal, False
        return torch.ops.aten._flash_attention_forward(*qkv, *settings)[0]

    return _either_way("beats_library", attend, _training((int(lengths.sum()), heads, width)))


def _training(shape, dtype=torch.bfloat16):
    grad, *qkv = (torch.randn(shape, device="cuda", dtype=dtype) for _ in range(4))
    qkv = [x.requires_grad_() for x in qkv]
    return lambda fn: torch.autograd.grad(fn(*qkv), qkv, grad)


def _either_way(rule, attend, call):
    def compiled(is_own):
        fn = torch.compile(together.unshared(attend), backend="braze")
        with (
            mock.patch.object(AttentionTiles, rule, return_value=is_own),
            torch.compiler.config.patch(cache_key_tag=str(is_own)),
        ):
            call(fn)
        return functools.partial(call, fn)

    return [compiled(True), compiled(False)]


def templates(m, k, n, *, choices, has_residual=False):
    a, b = operands("nt", m, k, n)
    residual = a @ b if has_residual else 0

    def compiled(choice):
        fn = together.unshared(lambda a, b, residual: (a @ b).relu() + residual)
        fn = torch.compile(fn, backend="braze", options={"matmul_provider": lambda *_: [choice]})
        fn(a, b, residual)
        return functools.partial(fn, a, b, residual)

    return [compiled(choice) for choice in choices]


_tma = functools.partial(templates, choices=(replace(PLAIN, tma=True, stages=5), PLAIN))
_vectors = Template(1, 1, 2048, warps=4, stages=1), Template(1, 4, 512, warps=4, stages=4)

# Each title, with what makes the two calls and the sizes that they are timed at.
CROSSOVERS = {
    "Attention over the library's: length, width, scores": (
        functools.partial(attention, trains=False),
        [(n, 64, 1 << e) for e in (20, 22, 24) for n in (64, 128, 256, 384, 512)]
        + [(n, 128, 1 << 22) for n in (128, 256, 512)],
    ),
    "The same, forward and backward": (
        functools.partial(attention, trains=True),
        [(n, 64, 1 << 25) for n in (128, 192, 256, 320, 384, 512)]
        + [(n, 128, 1 << 24) for n in (128, 256)],
    ),
    "The same, from one projection": (
        functools.partial(attention, trains=True, is_joined=True),
        [(n, 64, 1 << 25) for n in (384, 768, 1024)] + [(n, 128, 1 << 24) for n in (128, 256)],
    ),
    "The same, apart and with dropout": (
        functools.partial(attention, trains=True, dropout_p=0.1),
        [(n, width, 1 << 26) for width in (64, 128) for n in (128, 256, 512, 1024, 4096)],
    ),
    "The same, and causal": (
        functools.partial(attention, trains=True, dropout_p=0.1, is_causal=True),
        [(n, width, 1 << 26) for width in (64, 128) for n in (256, 1024, 4096)],
    ),
    "Jagged attention over the library's: sequences, longest, heads, width, causal": (
        jagged,
        [(512, 64, 8, 64, True), (64, 512, 12, 64, False), (8, 4096, 16, 128, True)],
    ),
    "Fused attention over products: batch, heads, length, width, dtype": (
        written,
        [(*x, torch.bfloat16) for x in ((64, 12, 197, 64), (2, 16, 2048, 128), (16, 8, 256, 256))]
        + [(*x, torch.float32) for x in ((4, 12, 1024, 64), (4, 8, 1024, 128))],
    ),
    "A tile with TMA over one without: M, K, N": (
        _tma,
        [(6144, k, 3584) for k in (32, 64, 128, 256)],
    ),
    "The same, with a residual": (
        functools.partial(_tma, has_residual=True),
        [(6144, k, 3584) for k in (128, 256, 512, 1024)],
    ),
    "A vector's program for one row over that for four: M, K, N": (
        functools.partial(templates, choices=_vectors),
        [(1, k, 6144) for k in (1536, 3072, 4096, 5120, 7168, 10240)],
    ),
}


def compiled(title, sizes):
    return CROSSOVERS[title][0](*sizes)


def timed(title, sizes, calls):
    return [{"title": title, "sizes": sizes, "us": kernel_times(calls)}]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.crossovers", description=__doc__)
    parser.add_argument("json", type=Path, help="the file of JSON lines to save results in")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    parser.add_argument("--only", default="", help="a regular expression for the titles")
    settings = parser.parse_args()
    chosen = {x: each for x, (_, each) in CROSSOVERS.items() if re.search(settings.only, x)}
    points = [(title, sizes) for title, each in chosen.items() for sizes in each]
    together.measure(points, compiled, timed, settings.jobs, settings.json)
    rows = map(json.loads, settings.json.read_text().splitlines())
    times = {(row["title"], tuple(row["sizes"])): row["us"] for row in rows}
    for title, each in chosen.items():
        print(f"\n{title}")
        for sizes in each:
            first, second = times[title, sizes]
            print(f"{sizes!s:24}{first:9.1f}{second:9.1f}{first / second:7.2f}")


if __name__ == "__main__":
    main()
