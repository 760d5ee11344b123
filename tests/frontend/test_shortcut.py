"""Plain graphs are called past AOTAutograd's wrappers, and keep what those would have done."""

import sys
import weakref

import pytest
import torch
from harness import randn

from braze.backend import Backend


def compiled(fn, **settings):
    return torch.compile(fn, backend=Backend(), **settings)


def files_entered(call, attribute="co_filename"):
    files = set()
    sys.setprofile(lambda frame, event, arg: files.add(getattr(frame.f_code, attribute)))
    try:
        call()
    finally:
        sys.setprofile(None)
    return " ".join(files)


def bump(x, y):
    return x.add_(y) * 2


def bump_and_view(x, y):
    return x.add_(y)[1:]


@pytest.mark.parametrize(("fn", "wrapped"), [(bump, False), (bump_and_view, True)])
def test_only_a_graph_that_needs_the_wrappers_goes_through_them(fn, wrapped):
    run, x, y = compiled(fn), randn(8), randn(8)
    torch.testing.assert_close(run(x.clone(), y), fn(x.clone(), y))
    assert ("runtime_wrappers" in files_entered(lambda: run(x, y))) == wrapped


def test_autograd_sees_a_mutation():
    x, weight = randn(8), randn(8, grad=True)
    product = x * weight
    compiled(bump)(x, randn(8))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_the_gradient_mode_is_off_within_and_restored_after_an_error():
    def fn(w, rows):
        with torch.no_grad():
            return (w @ w)[rows]

    run, w = compiled(fn, dynamic=True), randn(4, 4, grad=True)
    torch.testing.assert_close(run(w, torch.tensor([1, 2])), fn(w, torch.tensor([1, 2])))
    with pytest.raises(IndexError):
        run(w, torch.tensor([1, 9]))
    assert torch.is_grad_enabled()


def test_a_later_graph_knows_which_sizes_vary():
    graphs = []
    first = compiled(torch.sin, dynamic=True)
    second = torch.compile(lambda x: x.cos(), backend=Backend(observer=graphs.append))
    for length in (5, 7):
        second(first(randn(length)))
    assert len(graphs) == 1


def layer(x, w, calls):
    calls.add_(1)
    y = (x @ w).tanh()
    return y.argmax(1), y * 2, x.shape[0] + 1, y.sum(0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_goes_past_the_wrappers_whether_compiled_or_loaded(dynamic):
    def step(fn):
        x, w, calls = torch.ones(5, 4).triu().requires_grad_(), weight.clone(), torch.zeros(())
        choice, y, rows, _ = fn(x, w, calls)
        assert not choice.requires_grad
        return choice, rows, calls, calls._version, torch.autograd.grad(y.t().sum(), (x, w))

    weight = randn(4, 4, grad=True)
    for _ in range(2):
        torch._dynamo.reset()
        run = compiled(layer, dynamic=dynamic)
        torch.testing.assert_close(step(run), step(layer))
        names = files_entered(lambda run=run: step(run), "co_name").split()
        assert not {"runtime_wrapper", "_backward_impl"} & set(names)


def test_a_backward_pass_lets_go_of_what_was_saved_unless_it_is_retained():
    def unpack(tensor):
        saved.append(weakref.ref(tensor))
        return tensor

    x, saved = randn(4, 4, grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, unpack):
        loss = compiled(lambda x: (x @ x).sin().sum())(x)
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert saved and all(each() is not None for each in saved)
    torch.testing.assert_close(torch.autograd.grad(loss, x), first)
    assert all(each() is None for each in saved)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_backward_pass_that_was_not_compiled_to_be_deterministic_says_so():
    loss = compiled(lambda x: x.sin().sum())(randn(4, grad=True))
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="previously generated during the forward"):
            loss.backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_graph_that_turns_gradients_on_itself_is_trained():
    def fn(x):
        with torch.enable_grad():
            return x.sin()

    x = randn(4, grad=True)
    with torch.no_grad():
        y = compiled(fn)(x)
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos())
