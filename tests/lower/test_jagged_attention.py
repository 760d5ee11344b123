"""Attention within sequences that lie end to end, which jagged nested tensors come down to."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from attending import BF16, aten
from harness import Engine, observe, randn
from torch.nested import nested_tensor_from_jagged

from braze.explain.report import Report

slow = pytest.mark.slow_on_cpu


def library(q, k, v, queries, keys, is_causal=False, window=(None, None)):
    sides = dict(zip(("window_size_left", "window_size_right"), window, strict=True))
    found = aten._flash_attention_forward(
        q, k, v, queries, keys, 400, 400, 0.0, is_causal, False, **sides
    )
    return found[0]


def exact(q, k, v, queries, keys, is_causal=False, window=(None, None)):
    """The ends of a sequence's queries and keys are aligned. A row that sees nothing gives 0."""
    left, right = (math.inf if side is None else side for side in window)
    parts, group = [], q.shape[1] // k.shape[1]
    for rows, columns in zip(
        *(itertools.pairwise(x.tolist()) for x in (queries, keys)), strict=True
    ):
        ahead = torch.arange(*columns) - columns[1] - (torch.arange(*rows)[:, None] - rows[1])
        seen = (ahead >= -left) & (ahead <= (0 if is_causal else right))
        own = q[slice(*rows)].double().transpose(0, 1)
        a, b = (
            x[slice(*columns)].double().transpose(0, 1).repeat_interleave(group, 0) for x in (k, v)
        )
        scores = (own @ a.mT / math.sqrt(q.shape[2])).masked_fill(~seen.to(q.device), -math.inf)
        parts.append((torch._safe_softmax(scores, -1) @ b).transpose(0, 1))
    return torch.cat(parts).to(q.dtype)


def operands(queries, keys, shared=2):
    offsets = [torch.tensor([0, *x]).cumsum(0).int() for x in (queries, keys)]
    shapes = (sum(queries), 2, 16), (sum(keys), shared, 16), (sum(keys), shared, 16)
    return [*(randn(*shape, dtype=BF16, grad=True) for shape in shapes), *offsets]


def check(engine, calls, dynamic=False, **settings):
    def fn(*args):
        for x in args[:3]:
            torch._dynamo.mark_static(x, 1)
            torch._dynamo.mark_static(x, 2)
        return library(*args, **settings)

    compiled = engine.compile(fn, graphs := [], dynamic=dynamic)
    for args in calls:
        got = observe(compiled, engine.copies(args))
        want = observe(lambda *x: exact(*x, **settings), engine.copies(args))
        torch.testing.assert_close(got, want, rtol=2**-6, atol=2**-6)
    report = Report.of(graphs)
    assert len(graphs) == 2 and not report.library_calls and not report.fallbacks


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ([30, 0, 200, 7], {"is_causal": True}),
        pytest.param([3, 9, 150, 70], {}, marks=slow),
        pytest.param([3, 9, 270, 70], {"is_causal": True}, marks=slow),
        pytest.param([30, 0, 200, 7], {"window": (150, 20)}, marks=slow),
    ],
)
def test_each_sequence_sees_only_itself(hopper, keys, settings):
    check(hopper, [operands([30, 0, 200, 7], keys, shared=1)], **settings)


@slow
def test_other_lengths_need_no_compile(hopper):
    check(hopper, [operands(x, x) for x in ([70, 5, 21], [3, 140, 1, 1, 60])], dynamic=True)


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_nested_tensor_trains_as_in_eager(is_causal):
    def attend(x):
        q, k, v = (each.unflatten(-1, (4, 64)).transpose(1, 2) for each in x.chunk(3, -1))
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal).transpose(1, 2)

    def run(fn, values):
        x = nested_tensor_from_jagged(values, offsets, min_seqlen=5, max_seqlen=700)
        out = fn(x).values()
        return out, torch.autograd.grad(out, values, out.detach().sin())

    offsets = torch.tensor([0, 700, 705, 1000, 1130], device="cuda")
    values = randn(1130, 768, dtype=BF16).cuda().requires_grad_()
    compiled = Engine("cuda").compile(attend, graphs := [])
    torch.testing.assert_close(run(compiled, values), run(attend, values), rtol=2**-6, atol=2**-6)
    is_own = not any("attention" in call.op for call in Report.of(graphs).library_calls)
    assert is_own == (torch.cuda.get_device_capability() == (9, 0))
