"""A second derivative through a compiled function is eager's or raises, and is never zero."""

import pytest
import torch
import torch.nn.functional as F
from harness import randn

import braze.backend

pytestmark = pytest.mark.filterwarnings("ignore:Under create_graph")

FUNCTIONS = {
    "saves its inputs": lambda x, w: (x @ w).tanh().sum(),
    "saves its output": lambda x, w: (x @ w).exp(),
    "saves neither": lambda x, w: ((x + 1) @ (w + 1)).tanh().sum(),
    "saves one input": lambda x, w: (x @ (w @ torch.eye(3))).sin().sum(),
}
SUMS = {"rtol": 1e-4, "atol": 1e-4}


def penalised(fn, x, w):
    y = fn(x, w).square().sum()
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    return y + slope.square().sum()


def arguments():
    return (randn(4, 5) / 4).requires_grad_(), torch.nn.Parameter(randn(5, 3) / 4)


def assert_same_penalty(compiled, fn, x, w, change=lambda x, w: (x, w)):
    got, want = (torch.autograd.grad(penalised(f, *change(x, w)), (x, w)) for f in (compiled, fn))
    torch.testing.assert_close(got, want, **SUMS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_gradient_penalty_is_eagers(cpu, name):
    fn, (x, w) = FUNCTIONS[name], arguments()
    compiled = cpu.compile(fn)
    with pytest.warns(UserWarning, match="runs again uncompiled"):
        assert_same_penalty(compiled, fn, x, w)
    assert_same_penalty(compiled, fn, x, w, lambda x, w: (y := x * 2, w * y.mean()))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_so_it_is_through_views_and_unused_results_and_under_autocast(engine, dynamic):
    def pieces(x, w):
        y = (x @ w).tanh()
        return y[0], y[1:], x.t(), w.sqrt(), x.argmax()

    def around(fn):
        def joined(x, w):
            with torch.autocast(engine.device, torch.bfloat16):
                first, rest, turned, _, _ = fn(x, w)
            return (first * rest).float().sum() + turned.sum()

        return joined

    compiled, args = engine.compile(pieces, dynamic=dynamic), engine.copies(arguments())
    got, want = (torch.autograd.grad(penalised(around(f), *args), args) for f in (compiled, pieces))
    torch.testing.assert_close(got, want, rtol=2e-2, atol=5e-2)


@pytest.mark.slow
def test_a_third_derivative_passes_a_graph_break():
    def fn(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return (y * y * x).sum()

    def third(each, x):
        y = each(x)
        for _ in range(3):
            y = torch.autograd.grad(y, x, create_graph=True)[0].sum()
        return y

    x = randn(5, grad=True)
    torch.testing.assert_close(third(torch.compile(fn, backend="braze"), x), third(fn, x))


def test_a_graph_from_the_cache_gives_it_too(log):
    for _ in range(2):
        torch._dynamo.reset()
        fn = FUNCTIONS["saves neither"]
        assert_same_penalty(torch.compile(fn, backend=braze.backend.braze), fn, *arguments())
    assert "taken from the cache" in log.getvalue()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_with_random_numbers_it_raises_whichever_tensor_it_is_taken_for(cpu, name):
    compiled = cpu.compile(lambda x, w: FUNCTIONS[name](x, w) * torch.rand(()))
    x, w = arguments()
    (slope,) = torch.autograd.grad(compiled(x, w).sum(), x, create_graph=True)
    assert slope.requires_grad
    for first, second in [(x, w), (x * 2, w * 2)]:
        for wanted in (None, first, second, w):
            with pytest.raises(RuntimeError, match=r"double backward.*random numbers"):
                penalised(compiled, first, second).backward(inputs=wanted, retain_graph=True)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, tangent):
        return 2 * ctx.saved_tensors[0] * tangent


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, b: (x + b).sin(), "freed"),
        (lambda x, b: (x + b).sin(), "updated since"),
        (lambda x, b: F.batch_norm(x, b, b + 1, training=True).sin(), "in place"),
        (lambda x, b: Square.apply(x + b), "autograd_function_apply"),
    ],
)
def test_it_raises_if_the_call_cannot_be_repeated(cpu, fn, reason):
    x, b = randn(4, 5, grad=True), torch.ones(5)
    y = cpu.compile(fn)(x, b.clone() if reason == "freed" else b).sum()
    if reason == "updated since":
        b += 1
    with pytest.raises(RuntimeError, match=reason):
        torch.autograd.grad(y, x, create_graph=True)[0].sum().backward()
