"""cuDNN's plan for attention's gradient holds strides that torch 2.11 does not look it up by."""

import pytest
import torch
import torch.nn.functional as F
from attending import heads, library
from harness import Engine
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from braze.frontend import nodes
from braze.frontend.corrections.cudnn_plans import keep_plans_apart


@pytest.mark.parametrize("chance", [0.0, 0.5])
@pytest.mark.parametrize("is_projected", [False, True])
def test_only_a_gradient_whose_layout_is_a_guess_gets_its_own_plan(chance, is_projected):
    def joint(q, upstream):
        out = library("cudnn", q, q, q, dropout=chance)
        return torch.autograd.grad(out @ upstream[0, 0, :32] if is_projected else out, q, upstream)

    q = heads(2, 2, 40, grad=True)
    graph = make_fx(joint, tracing_mode="fake")(q, q.detach().contiguous()).graph
    keep_plans_apart(graph, eager_random=False)
    calls = (node for node in graph.nodes if "cudnn" in str(node.target))
    forward, backward = (nodes.named(x.target, x.args, x.kwargs) for x in calls)
    keys = [torch.tensor(x).view(torch.int32).item() for x in (backward["dropout_p"], chance)]
    strides = [backward[name].meta["val"].stride() for name in ("grad_out", "out")]
    assert (keys[0] == keys[1]) is (strides[0] != strides[1]) is is_projected
    assert forward["dropout_p"] == backward["dropout_p"] == pytest.approx(chance)


@pytest.mark.gpu
@pytest.mark.parametrize("chance", [0.0, 0.25])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("is_eager_first", [False, True])
def test_eager_and_compiled_calls_leave_each_other_right(chance, dynamic, is_eager_first):
    def fn(q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, dropout_p=chance)

    engine, length = Engine("cuda"), 1024 + 8 * dynamic + 16 * is_eager_first
    q, k, v = engine.copies([heads(2, 4, length, 64, grad=True) for _ in "qkv"])
    compiled = engine.compile(fn, dynamic=dynamic)
    upstream = torch.randn_like(q) if dynamic else torch.randn_like(q).contiguous()  # not as traced
    for each in (fn, compiled) if is_eager_first else (compiled, fn):
        out = each(q, k, v)
        (grad,) = torch.autograd.grad(out, v, upstream)
        # The result is linear in the values, so these agree head by head.
        got, want = ((x.float() * y).sum((2, 3)) for x, y in ((grad, v), (out, upstream)))
        torch.testing.assert_close(got, want, rtol=0, atol=0.5)  # each is about 13 in size
