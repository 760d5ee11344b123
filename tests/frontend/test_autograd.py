"""The ways in which users drive autograd and Dynamo around a compiled function."""

import copy

import pytest
import torch
from harness import randn
from torch import nn

from braze.backend import Backend
from braze.explain.report import Report

SUMS = {"rtol": 1e-4, "atol": 1e-4}


def layers(x, w):
    return ((x @ w).tanh() @ w).softmax(1).sin()


def test_a_retained_graph_gives_the_same_gradients_again(native):
    x, w = native.copies([randn(6, 8, grad=True), randn(8, 8, grad=True)])
    upstream = torch.randn_like(x)
    want, compiled = torch.autograd.grad(layers(x, w), [x, w], upstream), native.compile(layers)
    for retained in ([False], [True, True, False]):
        y = compiled(x, w)
        for retain in retained:
            got = torch.autograd.grad(y, [x, w], upstream, retain_graph=retain)
            torch.testing.assert_close(got, want, **SUMS)
    with pytest.raises(RuntimeError, match="second time"):
        y.backward(upstream)


def test_a_mutation_is_seen_by_autograds_version_check(native):
    x, w = native.copies([randn(5), randn(5, grad=True)])
    product = x * w
    native.compile(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_inference_mode(native):
    def fn(x, w, cache):
        cache[:, 2:4] = layers(x, w)[:, :2]
        return cache.sum(1), x.reshape(-1)[1:] * 2

    with torch.inference_mode():
        args = randn(6, 8), randn(8, 8), randn(6, 9)
        native.matches_eager(fn, *args, **SUMS)
        assert native.compile(fn)(*native.copies(args))[0].is_inference()


@pytest.mark.parametrize(
    "fn",
    [lambda x: x.add_(1) * 2, lambda x: x[0].add_(1) * 2, lambda x: x.add_(1)[1:]],
    ids=["recorded", "past the wrappers", "within them"],
)
def test_an_inference_tensor_is_updated_only_in_inference_mode(fn):
    compiled, ordinary = torch.compile(fn, backend=Backend()), torch.zeros(3, 4)
    with torch.inference_mode():
        special = torch.zeros(3, 4)
        for x in (ordinary, special):
            compiled(x)
    for run in (compiled, fn):
        assert torch.equal(special, ordinary)
        with torch.no_grad(), pytest.raises(RuntimeError, match="Inplace update to inference"):
            run(special)


def test_a_custom_op_may_write_to_an_inference_tensor(cpu):
    @torch.library.custom_op("braze_tests::fill_through_numpy", mutates_args=["x"])
    def fill(x: torch.Tensor, value: float) -> None:
        x.numpy().fill(value)

    with torch.inference_mode():
        x = torch.zeros(4)
    fill(x, 1.0)
    cpu.compile(lambda x: fill(x, 2.0))(x)
    assert x.tolist() == [2.0] * 4


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_missing_tangent_gives_no_gradient(cpu, shape):
    y = cpu.compile(lambda x: x.sin())(randn(*shape, grad=True))
    assert y.grad_fn.apply(None) == (None,)


def test_gradients_and_mutations_cross_graph_breaks(native):
    def fn(x, w, count):
        hidden = (x @ w).tanh()
        count.add_(1)
        if hidden.sum() > 0:
            hidden = hidden.t()
        torch._dynamo.graph_break()
        return hidden.exp() * count, hidden

    calls = [
        (x.requires_grad_(), randn(8, 8).abs(), torch.ones(()))
        for x in (randn(6, 8) + 2, randn(6, 8) - 2)
    ]
    report = native.matches_eager(fn, *calls[0], then=calls[1:], fullgraph=False, **SUMS)
    assert sum(kernel.phase == "backward" for kernel in report.kernels) >= 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_hook_may_return_saved_tensors_with_other_strides(native, dynamic):
    """As `save_on_cpu` does with pinned memory."""

    def fn(gapped, turned, expanded):
        return (gapped * turned * expanded).sin().sum(0)

    args = randn(6, 16)[:, ::2], randn(8, 6, grad=True).t(), randn(8).expand(6, 8)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        native.matches_eager(fn, *args, dynamic=dynamic, **SUMS)


def test_a_smaller_memory_budget_saves_less_and_changes_no_gradient(native):
    def saved_bytes(budget):
        def count(x):
            sizes.append(x.nbytes)
            return x

        sizes, args = [], (randn(256, 8, grad=True), randn(8, 8, grad=True))
        with torch._functorch.config.patch(activation_memory_budget=budget):
            native.matches_eager(deep, *args, rtol=1e-3, atol=1e-3)
            with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
                native.compile(deep)(*native.copies(args))
        return sum(sizes)

    def deep(x, w):
        for _ in range(4):
            x = (x @ w / 3).sin()
        return x

    assert saved_bytes(0.0) < saved_bytes(0.5) < saved_bytes(1.0)


def test_compiled_autograd_captures_hooks_and_accumulation(native):
    def step(model, x):
        hidden = model[0](x)
        hidden.register_hook(lambda grad: grad * 2)
        model[1:](hidden).square().mean().backward()

    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))
    model, graphs = model.to(native.device), []
    eager = copy.deepcopy(model)
    for rows in (5, 5, 9):
        x = randn(rows, 8).to(native.device)
        step(eager, x)
        with torch._dynamo.compiled_autograd._enable(lambda graph: native.compile(graph, graphs)):
            step(model, x)
    torch._dynamo.compiled_autograd.reset()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, eager)), **SUMS)
    assert Report.of(graphs).kernels


def test_function_transforms_inside_a_graph(native):
    def per_sample(x, w):
        return torch.vmap(torch.func.grad(lambda w, row: layers(row[None], w).sum()), (None, 0))(
            w, x
        )

    native.matches_eager(per_sample, randn(6, 8), randn(8, 8), **SUMS)


def test_an_output_whose_elements_overlap_gets_the_gradient_of_each(native):
    native.matches_eager(lambda x: (x * 2).unfold(0, 3, 2), randn(9, grad=True))


def overwrites_a_term(x, w):
    y = (x + w).mul_(w).mul_(w)
    x.neg_()
    return y


def overwrites_a_factor(x, w):
    return x.mul_(w).sum(0)


def overwrites_under_a_view(x, w):
    y = (x.t()[::2, :2] + w[:2, :2]).sin()
    x[1:].zero_()
    return y


@pytest.mark.parametrize("fn", [overwrites_a_term, overwrites_a_factor, overwrites_under_a_view])
def test_the_backward_sees_an_input_as_it_was_before_a_mutation(native, fn):
    native.matches_eager(fn, randn(6, 4), randn(6, 4, grad=True), **SUMS)


RETURNED_VIEWS = {
    "alone": lambda x: x[x.shape[0] // 2 :],
    "beside a result": lambda x: (x.sum(1), x[x.shape[0] // 2 :]),
    "a chain": lambda x: (x.mT[-1, : x.shape[2] - 1].unsqueeze(1), x.sin(), x.shape[0] + 1),
    "a piece": lambda x: (x.split(x.shape[0] - 1)[1], x.detach()[x.shape[0] // 2], x * 2),
}


@pytest.mark.parametrize("name", RETURNED_VIEWS)
def test_a_returned_view_of_an_expanded_input_passes_back_its_own_elements(native, name):
    first, second = (
        randn(rows, width).expand(n, -1, -1).requires_grad_()
        for n, rows, width in [(3, 4, 8), (7, 5, 6)]
    )
    native.matches_eager(RETURNED_VIEWS[name], first, then=[(second,)], dynamic=True, **SUMS)


def test_a_foreach_update_reaches_a_gradient_that_the_function_itself_enables(native):
    @torch.enable_grad()
    def fn(x):
        product = x @ x
        torch._foreach_mul_([product], [x])
        return product[-1]

    x = native.copies([randn(2, 3, 3, grad=True)])[0]
    with torch.no_grad():
        results = native.compile(fn)(x), fn(x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results), **SUMS)


def test_a_foreach_update_of_a_view_reaches_the_gradient(native):
    def fn(x):
        product, row, whole = x @ x, (x + 1)[0], x.sin()
        torch._foreach_mul_([product, whole], [x, x])
        torch._foreach_sigmoid_([row])
        return product[-1], row * 2, whole

    native.matches_eager(fn, randn(2, 3, 3, grad=True), **SUMS)
