"""A result that the loss does not use has no gradient, as in eager."""

import pytest
import torch
import torch.nn.functional as F
from harness import Engine, randn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from braze.debug import case


def gradients(fn, args, used):
    args = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in args]
    results = fn(*args)
    sum(results[k].sum() for k in used).backward()
    return [x.grad for x in args]


def assert_same(compiled, fn, args, *uses):
    for used in uses:
        torch.testing.assert_close(gradients(compiled, args, used), gradients(fn, args, used))


def branches(x, y):
    first, second = x.split(x.shape[0] // 2 + 1)
    return first.exp(), second.sqrt(), y.sqrt() + x.sum()


def with_zeros(n):
    return [torch.tensor([1.0] * (n - 1) + [0.0]), torch.zeros(n)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_unused_result_gives_neither_zeros_nor_nan(engine, dynamic):
    compiled = engine.compile(branches, dynamic=dynamic)
    for n in (6, 9):
        assert_same(compiled, branches, engine.copies(with_zeros(n)), [0], [0, 2], [1], [0, 1, 2])


def test_a_formula_runs_whole_if_any_of_its_results_is_used():
    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            return x * 2, y * 3

        @staticmethod
        def backward(ctx, a, b):
            return a * 2, b * 3 + 1

    def fn(x, y, z):
        return *Affine.apply(x, y), z.sin()

    assert_same(torch.compile(fn, backend="braze"), fn, [randn(4) for _ in "xyz"], [0], [2])


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, tangent):
        return tangent / (2 * ctx.saved_tensors[0])


class Announced(Root):
    @staticmethod
    def backward(ctx, tangent):
        torch.ops.aten._print("announced")
        return tangent / (2 * ctx.saved_tensors[0])


@pytest.mark.parametrize("function", [Root, Announced])
def test_each_call_of_a_function_is_a_formula_with_its_own_effects(function, capfd):
    def fn(x, y):
        return function.apply(x + 1), function.apply(y)

    assert_same(torch.compile(fn, backend="braze", fullgraph=True), fn, with_zeros(4), [0], [1])
    assert capfd.readouterr().out.count("announced") == (4 if function is Announced else 0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: torch.linalg.eigh(x + y),  # whose eigenvalues repeat
        pytest.param(lambda x, y: torch.linalg.svd(x + y)[1::-1], marks=pytest.mark.slow),
        lambda x, y: torch._foreach_sqrt([x + 1, y]),
        pytest.param(lambda x, y: torch.var_mean((x + y).log())[::-1], marks=pytest.mark.slow),
    ],
)
def test_one_op_may_give_a_used_and_an_unused_result(fn):
    args = [torch.eye(3), torch.zeros(3, 3)]
    got, want = (gradients(each, args, [0]) for each in (torch.compile(fn, backend="braze"), fn))
    torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_graph_with_tensor_subclasses_is_pruned(dynamic):
    def fn(x, y, z):
        return x.sqrt(), y.sqrt(), z.sqrt() + 1

    def leaves(each, used):
        x, z = with_zeros(4)
        found = gradients(each, [TwoTensor(x, x * 2), z, TwoTensor(z, z + 1)], used)
        return [(g.a, g.b) if isinstance(g, TwoTensor) else g for g in found]

    compiled = torch.compile(fn, backend="braze", dynamic=dynamic)
    for used in ([0], [1], [0, 2]):
        torch.testing.assert_close(leaves(compiled, used), leaves(fn, used))


@pytest.mark.parametrize("kept", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_region_may_give_a_used_and_an_unused_result(kept):
    @torch.compiler.nested_compile_region
    def region(x, y):
        return x.exp(), y.sqrt()

    def fn(x, y):
        return [a + b for a, b in zip(region(x, y), region(x * 2, y), strict=True)][:kept]

    assert_same(torch.compile(fn, backend="braze", fullgraph=True), fn, with_zeros(4), [0])


def test_no_gradient_passes_a_graph_break_as_none():
    def fn(x, y):
        root = y.sqrt()
        torch._dynamo.graph_break()
        return x.sin(), root * 2

    assert_same(torch.compile(fn, backend="braze"), fn, with_zeros(4), [0], [1])


def with_logits(x, w, labels):
    logits = F.layer_norm(x, x.shape[-1:]) @ w
    return F.cross_entropy(logits, labels), logits


def test_unused_logits_take_no_tangent():
    graphs, args = [], [randn(8, 16), randn(16, 50), torch.arange(8)]
    assert_same(Engine("c").compile(with_logits, graphs), with_logits, args, [0], [0])
    _, whole, pruned = (each.module.graph.find_nodes(op="placeholder") for each in graphs)
    assert len(pruned) == len(whole) - 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cached_graph_is_pruned_too(dynamic, log, monkeypatch):
    def start(*uses):
        torch._dynamo.reset()
        compiled = torch.compile(branches, backend="braze", dynamic=dynamic)
        assert_same(compiled, branches, with_zeros(12), *uses)
        assert_same(compiled, branches, with_zeros(12 + 3 * dynamic), *uses)

    start([0])
    start([1], [0, 2])
    assert "taken from the cache" in log.getvalue()
    monkeypatch.setattr(case, "Case", None)  # so that compiling again would raise
    start([0], [1], [0, 2])


def test_a_later_start_prunes_a_graph_with_sizes_from_data():
    def masked(x, y, keep):
        return x[keep].sin(), y[keep].cos() * x[keep]

    for used in ([0, 1], [0]):
        torch._dynamo.reset()
        compiled = torch.compile(masked, backend="braze", fullgraph=True)
        for count in (3, 1, 0):
            assert_same(compiled, masked, [randn(6, 4), randn(6, 4), torch.arange(6) < count], used)


def test_compiled_autograd_still_gets_every_tangent():
    args = [randn(8, 16).requires_grad_(), randn(16, 50), torch.arange(8)]
    loss, _ = torch.compile(with_logits, backend="braze")(*args)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="braze")):
        loss.backward()
    torch.testing.assert_close(args[0].grad, gradients(with_logits, args, [0])[0])


def test_a_graph_is_pruned_under_a_dispatch_mode():
    compiled, args = torch.compile(branches, backend="braze"), with_zeros(7)
    first = compiled(*(x.requires_grad_() for x in args))[0]
    with FlopCounterMode(display=False):
        found = torch.autograd.grad(first.sum(), args, allow_unused=True)
    torch.testing.assert_close(list(found), gradients(branches, args, [0]))
