"""A backward pass writes over a large saved tensor, unless something else can still see it."""

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from torch.autograd.graph import saved_tensors_hooks

from braze.memory.footprint import live_bytes
from braze.runtime import host

ROWS, WORDS = 2048, 2304
LOGITS = ROWS * WORDS * 4  # bytes


def loss(x, w, target):
    return F.cross_entropy(x @ w.t(), target)


def inputs(engine, words=WORDS):
    args = randn(ROWS, 8, grad=True), randn(words, 8, grad=True), torch.randint(words, (ROWS,))
    return engine.copies(args)


def assert_eagers(grads, args):
    want = torch.autograd.grad(loss(*args), args[:2])
    torch.testing.assert_close(grads, want, rtol=1e-4, atol=1e-6)


@pytest.fixture
def copies(monkeypatch):
    """The sizes of the tensors that a Program had to copy."""
    found, copy = [], host._copy
    monkeypatch.setattr(host, "_copy", lambda x, *rest: found.append(x.nbytes) or copy(x, *rest))
    return found


@pytest.mark.parametrize("words", [WORDS, WORDS + 3])
def test_the_gradient_of_the_logits_takes_their_place(native, copies, words):
    graphs, args = [], inputs(native, words)
    compiled = native.compile(loss, graphs)
    for _ in range(3):
        assert_eagers(torch.autograd.grad(compiled(*args), args[:2]), args)
    assert max(live_bytes(graphs[1].plan, owns_inputs=True)) < 1.2 * LOGITS
    assert not copies


def test_whatever_else_holds_the_saved_tensor_finds_it_unchanged(native, copies):
    args, compiled = inputs(native), native.compile(loss)
    result = compiled(*args)
    for retains in (True, True, False):
        assert_eagers(torch.autograd.grad(result, args[:2], retain_graph=retains), args)
    assert copies == [LOGITS] * 2

    logits = (args[0] @ args[1].t()).detach()
    holders = [lambda t: t, lambda t: t.view(-1), torch.Tensor.untyped_storage]
    for hold in holders:
        kept = []
        with saved_tensors_hooks(lambda t: kept.append(hold(t)) or t, lambda t: t):  # noqa: B023
            result = compiled(*args)
        assert_eagers(torch.autograd.grad(result, args[:2]), args)
        storages = (x.untyped_storage() if isinstance(x, torch.Tensor) else x for x in kept)
        seen = logits.new_empty(0).set_(max(storages, key=len))
        torch.testing.assert_close(seen.view(logits.shape), logits, rtol=1e-4, atol=1e-4)


def test_memory_that_a_hook_lends_is_not_overwritten(cpu):
    args, buffers = inputs(cpu), []

    def pack(t):
        buffers.append(bytearray(t.nbytes))
        torch.frombuffer(buffers[-1], dtype=t.dtype).view(t.shape).copy_(t)
        return buffers[-1], t.dtype, t.shape

    def unpack(packed):
        return torch.frombuffer(packed[0], dtype=packed[1]).view(packed[2]).detach()

    with saved_tensors_hooks(pack, unpack):
        result = cpu.compile(loss)(*args)
    before = list(map(bytes, buffers))
    assert_eagers(torch.autograd.grad(result, args[:2]), args)
    assert before == buffers


def test_each_of_a_batch_of_gradients_reads_the_saved_tensor(cpu):
    args = inputs(cpu)
    result = cpu.compile(loss)(*args)
    grads = torch.autograd.grad(result, args[:2], torch.ones(2), is_grads_batched=True)
    for k in range(2):
        assert_eagers(tuple(grad[k] for grad in grads), args)


def test_an_input_or_a_result_of_the_forward_pass_is_never_donated(cpu):
    def with_logits(x, w, target):
        logits = x @ w.t()
        return F.cross_entropy(logits, target), logits.detach()

    x, w, target = inputs(cpu)
    for fn, args in ((F.cross_entropy, (x @ w.t(), target)), (with_logits, (x, w, target))):
        graphs = []
        cpu.compile(fn, graphs)(*cpu.copies(args))
        assert not graphs[1].plan.donated
