"""The gradient of a result includes what comes through results that are computed from it."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from braze.errors import BrazeError

REFUSAL = "computed from another"


def layers(x, w):
    first = (x @ w).tanh()
    second = first + (first @ w).sin()
    return first, second, (second * first).sum()


def with_a_view(x, w):
    hidden = (x @ w).tanh()
    first = hidden[0]
    return hidden, first, first.exp().sum() + hidden.square().sum()


def arguments(rows=4):
    torch.manual_seed(0)
    return randn(rows, 5, grad=True), randn(5, 5, grad=True)


def assert_same(use, fn, compiled=None, make=arguments):
    """`use` takes the results, and returns what it has seen."""
    seen = []
    for each in (compiled or torch.compile(fn, backend="braze", fullgraph=True), fn):
        args = make()
        seen.append((use(*each(*args)), [x.grad for x in args]))
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-5)


def retaining(first, second, loss):
    first.retain_grad()
    second.retain_grad()
    loss.backward(retain_graph=True)
    once = first.grad.clone(), second.grad.clone()
    (loss + second.cos().sum()).backward()
    return once, first.grad, second.grad


def hooking(first, second, loss):
    seen = []
    first.retain_grad()
    first.register_hook(seen.append)
    first.register_hook(lambda gradient: gradient.t().contiguous().t() * 2)
    second.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    second.register_hook(seen.append)
    second.register_hook(torch.zeros_like).remove()
    loss.backward()
    return seen, first.grad


def test_retain_grad_and_hooks_see_the_whole_gradient(cpu):
    compiled = cpu.compile(layers)
    assert_same(retaining, layers, compiled)
    assert_same(hooking, layers, compiled)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_so_they_do_on_every_engine(engine, dynamic):
    compiled = engine.compile(layers, dynamic=dynamic)
    for rows in (4, 7):
        assert_same(hooking, layers, compiled, lambda n=rows: engine.copies(arguments(n)))


def test_so_they_do_in_a_graph_from_the_cache(log):
    for use in (retaining, hooking):
        torch._dynamo.reset()
        assert_same(use, layers)
    assert "taken from the cache" in log.getvalue()


def test_a_hook_outlives_its_tensor_and_is_not_called_without_a_gradient():
    def dropping(fn):
        seen, args = [], arguments()
        first, second, loss = fn(*args)
        first.register_hook(seen.append)
        second.register_hook(seen.append)
        del second
        first.sum().backward(retain_graph=True)
        del first
        loss.backward()
        return seen

    torch.testing.assert_close(dropping(torch.compile(layers, backend="braze")), dropping(layers))


@pytest.mark.slow
def test_an_update_in_place_gives_the_result_another_history():
    def doubled(x, w):
        hidden = x @ w
        return hidden, (hidden * 2).sum()

    def updating(hidden, loss):
        seen = []
        hidden.register_hook(seen.append)
        hidden.mul_(3).retain_grad()
        hidden.register_hook(seen.append)
        (loss + hidden.sin().sum()).backward()
        return seen, hidden.grad

    assert_same(updating, doubled)


@pytest.mark.slow
def test_grad_cam_reads_the_features_of_a_convolution():
    def classify(images, filters):
        features = F.conv2d(images, filters).relu()
        return features, F.max_pool2d(features, 2).mean((2, 3))

    def explain(features, scores):
        features.retain_grad()
        scores[:, 1].sum().backward()
        return features.grad

    def make():
        torch.manual_seed(0)
        return randn(2, 3, 8, 8, grad=True), randn(8, 3, 3, 3, grad=True)

    assert_same(explain, classify, make=make)


@pytest.mark.slow
def test_the_stages_see_one_dropout_mask_and_unpack_a_checkpoint_once():
    def dropped(x, w):
        hidden = x @ w
        return hidden, F.dropout(hidden, 0.5)

    x, w = arguments()
    hidden, kept = checkpoint(torch.compile(dropped, backend="braze"), x, w, use_reentrant=False)
    hidden.retain_grad()
    kept.sum().backward()
    torch.testing.assert_close(hidden.grad, (kept != 0) * 2.0)
    torch.testing.assert_close(w.grad, x.t() @ hidden.grad)


def test_a_view_retains_its_gradient_and_refuses_a_hook():
    compiled = torch.compile(with_a_view, backend="braze")
    assert_same(retaining, with_a_view, compiled)
    _, first, loss = compiled(*arguments())
    first.register_hook(print)
    with pytest.raises(BrazeError, match=REFUSAL):
        loss.backward()


@pytest.mark.parametrize("fn", [layers, with_a_view])
def test_autograd_grad_gives_the_whole_gradient(fn):
    def slopes(each):
        x, w = arguments()
        first, second, loss = each(x, w)
        edge = torch.autograd.graph.get_gradient_edge(first)
        found = [
            torch.autograd.grad(total, wanted, retain_graph=True)
            for total in (loss, loss + second.sum())
            for wanted in (second, [w, second, first], edge)
        ]
        with pytest.raises(RuntimeError, match="not have been used"):
            torch.autograd.grad(first.sum(), second, retain_graph=True)
        first.backward(torch.autograd.grad(loss, first))
        return found, x.grad

    torch.testing.assert_close(slopes(torch.compile(fn, backend="braze")), slopes(fn))


@pytest.mark.slow
def test_so_it_does_within_compiled_code_and_for_a_batch_of_tangents():
    def slopes(x, w):
        first, second, loss = layers(x, w)
        torch._dynamo.graph_break()
        batch = torch.arange(40.0).view(2, 4, 5)
        many = torch.autograd.grad(second, first, batch, retain_graph=True, is_grads_batched=True)
        return many, torch.autograd.grad(loss + first.sum(), first)

    compiled = torch.compile(slopes, backend="braze")
    torch.testing.assert_close(compiled(*arguments()), slopes(*arguments()))


@pytest.mark.slow
def test_what_cannot_run_in_stages_raises():
    def updating(x, w):
        return (x.mul_(2) @ w).sum()

    x, w = arguments()
    loss = torch.compile(updating, backend="braze")(hidden := x * 1, w)
    hidden.retain_grad()
    with pytest.raises(BrazeError, match="updates in place"):
        loss.backward()

    compiled = torch.compile(layers, backend="braze")
    first, _, loss = compiled(x, w)
    first.retain_grad()
    with pytest.raises(BrazeError, match="create_graph"):
        torch.autograd.grad(loss, w, create_graph=True)
    compiling = torch._dynamo.compiled_autograd._enable(torch.compile(backend="braze"))
    with compiling, pytest.raises(BrazeError, match="compiled autograd"):
        loss.backward()

    first, second, loss = compiled(*(TwoTensor(a, a).detach().requires_grad_() for a in (x, w)))
    first.retain_grad()
    with pytest.raises(BrazeError, match="subclasses"):
        (first.sum() + second.sum() + loss).backward()


def test_those_who_do_not_ask_run_one_graph_and_keep_no_result_alive(cpu):
    def marks_the_time(gradient):
        calls.append(gradient)

    marks_the_time.__module__ = "torch.distributed.fsdp"
    graphs, calls = [], []
    first, second, loss = cpu.compile(layers, graphs)(*arguments())
    first.register_hook(marks_the_time)
    loss.retain_grad()
    total, dropped = first.sum() + second.sum() + loss, weakref.ref(second)
    gc.disable()
    try:
        del second
        assert dropped() is None
    finally:
        gc.enable()
    total.backward()
    assert (len(graphs), len(calls)) == (2, 1)
