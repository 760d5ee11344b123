"""A mask that depends on no input, and is causal or empty, is never built."""

import math
import random

import offline
import pytest
import torch
import torch.nn.functional as F
from attending import BF16, heads, library
from harness import Engine, observe, randn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from braze import hardware
from braze.frontend import nodes
from braze.frontend.tracing.masks import bounds
from braze.frontend.tracing.masks.exact import Unknown
from braze.frontend.tracing.passes import run_passes

aten = torch.ops.aten
LOWEST = torch.finfo(BF16).min


def grid(queries, keys, device="cpu"):
    return torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)


def packed(i, j, period=1 << 30):
    """As transformers tells documents apart, by where the positions start again."""
    positions = (j % period)[None].expand(2, -1)
    documents = (torch.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    batch = torch.arange(2, device=j.device)[:, None, None, None]
    return (
        i.new_ones((), dtype=torch.bool) & (j <= i) & (documents[batch, i] == documents[batch, j])
    )


def ones(i, j):
    return torch.ones(len(i), len(j), dtype=torch.bool, device=j.device)


def cropped(i, j):
    return i.new_ones(1, 1, 9000, 9000).tril().bool()[..., : len(i), : len(j)]


# For each, which keys a query sees, and what becomes of the mask.
MASKS = {
    "compared": (lambda i, j: j <= i, "causal"),
    "one document": (packed, "causal"),
    "a triangle": (lambda i, j: ones(i, j).tril(), "causal"),
    "no upper triangle": (lambda i, j: ~ones(i, j).triu(1), "causal"),
    "a long window": (lambda i, j: (i - j >= 0) & (i - j < len(j)), "causal"),
    "cropped": (cropped, "causal"),
    "everything": (lambda i, j: (j >= 0).expand(len(i), -1), "none"),
    "a window": (lambda i, j: (i - j >= 0) & (i - j < len(j) - 1), "kept"),
    "two documents": (lambda i, j: packed(i, j, len(j) - 1), "kept"),
    "one ahead": (lambda i, j: ones(i, j).tril(1), "kept"),
    "a prefix": (lambda i, j: (j <= i) | (j < 2), "kept"),
    "one hole": (lambda i, j: (j <= i) & ((i != 20) | (j != 7)), "kept"),
    "anticausal": (lambda i, j: j >= i, "kept"),
}


def additive(seen, hidden=-math.inf, dtype=BF16):
    return seen.new_zeros(seen.shape, dtype=dtype).masked_fill(~seen, hidden)


def verdicts(graph):
    """What each attention op of `graph` was left with."""
    calls = (x for x in graph.nodes if "scaled_dot_product" in nodes.op_name(x.target))
    return [
        "kept"
        if named.get("attn_bias") or named.get("attn_mask")
        else ("none", "causal")[named["is_causal"]]
        for named in (nodes.named(x.target, x.args, x.kwargs) for x in calls)
    ]


def after_passes(fn, *args):
    module = make_fx(fn, tracing_mode="fake")(*args)
    module.graph.eliminate_dead_code()
    run_passes(module)
    module.graph.lint()
    return module


def verdict(mask, queries=64, keys=64, op="cudnn", dtype=BF16, width=32, **settings):
    def fn(q, k):
        return library(op, q, k, k, mask(*grid(queries, keys), q), **settings)

    args = (heads(2, 1, length, width, dtype) for length in (queries, keys))
    (found,) = verdicts(after_passes(fn, *args).graph)
    return found


@pytest.mark.parametrize("length", [64, 8192])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_dropped_only_if_it_is_causal_or_empty(name, length):
    seen, expected = MASKS[name]
    assert verdict(lambda i, j, q: additive(seen(i, j)), length, length) == expected


@pytest.mark.parametrize("length", [64, 2048])
@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (lambda i, j, q: additive(j <= i, LOWEST), "causal"),
        (lambda i, j, q: (1.0 - (j <= i).to(BF16)) * LOWEST, "causal"),
        (lambda i, j, q: torch.where(j <= i, torch.tensor(0.0, dtype=BF16), -math.inf), "causal"),
        (lambda i, j, q: q.new_full((len(i), len(j)), -math.inf).triu(1), "causal"),
        (lambda i, j, q: additive(j <= i, -65504), "kept"),
        (lambda i, j, q: additive(j <= i, math.nan), "kept"),
        (lambda i, j, q: additive(j <= i, LOWEST).view(torch.float16).to(BF16), "kept"),
        (lambda i, j, q: additive(j <= i) + (j - i).to(BF16), "kept"),
        (lambda i, j, q: additive(j <= i) + q[0, 0, :, 0], "kept"),
        (lambda i, j, q: additive((j <= i) & (torch.rand(len(j)) < 2)), "kept"),
        (lambda i, j, q: additive((j <= i) & (j.float().cos() < 2)), "kept"),
        (lambda i, j, q: additive(j[j + 1] <= i), "kept"),  # which raises in each call
    ],
)
def test_a_bias_must_be_known_and_outweigh_any_score(mask, expected, length):
    assert verdict(mask, length, length) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"width": 4}, "kept"),  # whose scale is 0.5
        ({"queries": 32}, "kept"),
        ({"keys": 32}, "kept"),
        ({"dropout": 0.1}, "kept"),
        ({"op": "efficient"}, "kept"),
        ({"op": "efficient", "dtype": torch.float32}, "causal"),
    ],
)
def test_what_else_decides(settings, expected):
    assert verdict(lambda i, j, q: additive(j <= i, LOWEST, q.dtype), **settings) == expected


def test_one_query_that_sees_all_keys_needs_no_mask():
    assert verdict(lambda i, j, q: additive(j <= i + len(j) - 1), queries=1) == "none"


@pytest.mark.parametrize("name", ["compared", "a prefix", "one ahead"])
def test_false_hides_though_cudnn_gets_a_finite_number_for_it(name):
    def fn(q):
        bias = torch.where(MASKS[name][0](*grid(64, 64)), q.new_zeros(()), -65504)
        return library("cudnn", q, q, q, bias)

    module = make_fx(fn, tracing_mode="fake")(heads(1, 1, 64))
    for node in module.graph.nodes:
        node.meta["source_fn_stack"] = [("attention", F.scaled_dot_product_attention)]
    run_passes(module)
    assert verdicts(module.graph) == [MASKS[name][1]]


def random_mask(draw, i, j, depth):
    def position(x):
        return draw([x, x, x, x + draw([-1, 1, 9]), x // draw([2, 16]), draw([-x, x % 5])])

    if depth == 0:
        a, b = position(i), position(j)
        test = draw([torch.le, torch.lt, torch.ge, torch.gt, torch.eq, torch.ne])
        return test(a - b, draw([-9, 0, 1, 9])) if draw([0, 1]) else test(a, b)
    x = random_mask(draw, i, j, depth - 1)
    return draw(
        [
            lambda: x,
            lambda: ~x,
            lambda: x & random_mask(draw, i, j, 0),
            lambda: x | random_mask(draw, i, j, 0),
            lambda: x.tril(draw([-1, 0, 1, 9])),
            lambda: x.triu(draw([-9, 0, 1])),
            lambda: x[None, :].expand(2, -1, -1)[:1].squeeze(0),
            lambda: F.pad(x, draw([(0, 3), (1, 2)]))[:, : len(j)],
        ]
    )()


def traced_mask(seed, size):
    def mask():
        return random_mask(random.Random(seed).choice, *grid(*size), 1 + seed % 2)

    graph = make_fx(mask)().graph
    return *graph.output_node().all_input_nodes, mask()


def test_bounds_hold_for_random_formulas(monkeypatch):
    monkeypatch.setattr(bounds, "LARGEST", 20)
    proven = 0
    for seed in range(150):
        size = random.Random(seed).choice([(7, 7), (7, 7), (5, 8), (8, 5)])
        result, elements = traced_mask(seed, size)
        try:
            low, high = bounds.bounds_of(result, *size)
        except Unknown:
            continue
        i, j = grid(*size)
        sides = (j > i).long()
        assert (low.gather(1, sides) <= elements).all(), seed
        assert (high.gather(1, sides) >= elements).all(), seed
        proven += 1
    assert proven >= 30


@pytest.mark.parametrize("name", ["one document", "everything", "a prefix"])
def test_both_passes_give_eagers_results(cpu, name):
    seen, expected = MASKS[name]

    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, seen(*grid(40, 40)))

    graphs, qkv = [], [randn(2, 2, 40, 16, grad=True) for _ in "qkv"]
    cpu.agree(cpu.compile(fn, graphs), fn, qkv)
    assert [verdicts(graph.module.graph) for graph in graphs] == [[expected], [expected]]


def test_a_gpus_kernels_do_without_the_mask(gpu):
    def fn(q, k, v):
        return library("cudnn", q, k, v, additive(packed(*grid(40, 40, q.device)), LOWEST))

    def exact(*qkv):
        wide = (x.double() for x in qkv)
        return F.scaled_dot_product_attention(*wide, is_causal=True).to(BF16)

    graphs, qkv = [], [heads(2, 2, 40, grad=True) for _ in "qkv"]
    got, want = (observe(each, gpu.copies(qkv)) for each in (gpu.compile(fn, graphs), exact))
    torch.testing.assert_close(got, want, rtol=2**-6, atol=2**-6)
    assert [verdicts(graph.module.graph) for graph in graphs] == [["causal"], ["causal"]]


def repeated(x, group=2):
    return x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def layer(attend, q, k, v):
    seen = packed(*grid(q.shape[2], k.shape[2], q.device))
    return attend(q, repeated(k * 2), repeated(v * 2), seen)


def by_cudnn(q, k, v, seen):
    return library("cudnn", q, k, v, additive(seen, dtype=q.dtype))


def test_long_wide_heads_run_in_the_library_with_no_mask_and_no_repeats():
    qkv = heads(2, 4, 2048, 128), heads(2, 2, 2048, 128), heads(2, 2, 2048, 128)
    report = offline.report(hardware.H100, lambda *qkv: layer(by_cudnn, *qkv), *qkv)
    assert len(report.library_calls) == 1
    assert {origin.short_op for kernel in report.kernels for origin in kernel.origins} == {"mul"}


class WithoutCudnn(torch.fx.Interpreter):
    """Runs a graph on a CPU, with the same formula for both of cuDNN's passes."""

    def call_function(self, target, args, kwargs):
        if "cudnn" not in nodes.op_name(target):
            return target(*args, **kwargs)
        named = nodes.named(target, args, kwargs)
        qkv = [named[x].detach().requires_grad_() for x in ("query", "key", "value")]
        with torch.enable_grad():
            out = F.scaled_dot_product_attention(
                *qkv, named["attn_bias"], is_causal=named["is_causal"], enable_gqa=True
            )
        if "out" not in named:
            return out.detach(), *[None] * 8
        grads = torch.autograd.grad(out, qkv, named["grad_out"])
        return [torch.empty_like(x).copy_(grad) for x, grad in zip(qkv, grads, strict=True)]


@pytest.mark.parametrize(("length", "key_heads"), [(264, 2), (256, 4)])
def test_the_gradients_of_grouped_heads_need_no_sums(length, key_heads):
    def joint(q, k, v, upstream):
        out = layer(by_cudnn, q, k, v)
        return out, torch.autograd.grad(out, (q, k, v), upstream)

    args = [heads(2, count, length, 72, torch.float32, grad=True) for count in (4, 2, 2, 4)]
    before, after = make_fx(joint, tracing_mode="fake")(*args), after_passes(joint, *args)
    torch.testing.assert_close(WithoutCudnn(after).run(*args), WithoutCudnn(before).run(*args))
    calls = (x for x in after.graph.nodes if "cudnn" in nodes.op_name(x.target))
    keys = [nodes.named(x.target, x.args, x.kwargs)["key"].meta["val"] for x in calls]
    sums = after.graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)
    assert [key.shape[1] for key in keys] == 2 * [key_heads] and len(sums) == key_heads - 2


@pytest.mark.gpu
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("length", "width"), [(300, 64), (1024, 64), (1024, 128)])
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [(SDPBackend.CUDNN_ATTENTION, BF16), (SDPBackend.EFFICIENT_ATTENTION, torch.float32)],
)
def test_the_libraries_give_eagers_results(backend, dtype, length, width, grad):
    def fn(*qkv):
        with sdpa_kernel(backend):
            return layer(F.scaled_dot_product_attention, *qkv)

    engine, graphs = Engine("cuda"), []
    qkv = [heads(2, count, length, width, dtype, grad) for count in (4, 2, 2)]
    got, eager = (observe(each, engine.copies(qkv)) for each in (engine.compile(fn, graphs), fn))
    wide = engine.copies([x.detach().double().requires_grad_(grad) for x in qkv])
    exact = observe(lambda *qkv: layer(F.scaled_dot_product_attention, *qkv), wide)
    for own, eagers, truth in zip(*map(nodes.leaves, (got, eager, exact)), strict=True):
        assert (own - truth).norm() <= 1.1 * (eagers - truth).norm()
    assert [verdicts(graph.module.graph) for graph in graphs] == [["causal"]] * (1 + grad)
