"""Plain inference graphs are traced in one pass, and all others are left to AOTAutograd."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from braze.frontend import nodes, origins
from braze.frontend.tracing import autograd, recording


@pytest.fixture
def traced_by_autograd(monkeypatch):
    graphs, trace = [], autograd.trace
    monkeypatch.setattr(autograd, "trace", lambda *a, **k: graphs.append(a[0]) or trace(*a, **k))
    return graphs


def in_place(x):
    y = x * 2
    y += x
    return y.relu_().t().sigmoid()


def in_place_through_a_view(x):
    return (x + 1).view(-1).clamp_(0, 1).mul_(3)


def in_lists(x):
    tensors = [x, x.sin()]
    torch._foreach_mul_(tensors, 2)
    torch._foreach_addcmul_(tensors, [x.cos(), x.cos()], [x.exp(), x.abs()], value=0.5)
    return tensors[1]


def in_blocks(x):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        return (x @ x.t()).float()


def stale_view(x):
    y = x * 2
    row = y[0]
    y.add_(1)
    return row + 1


def part_of_a_tensor(x):
    y = x * 2
    y[1:3] += 1
    return y


def part_of_an_input(x):
    before, column = x.sum(0), x.t()[2]
    x[1, ::2] = x[2, 1::2] * 2
    x[:, -1].mul_(3)
    return before, column + 1


PLAIN = {
    "view of a mutated tensor": stale_view,
    "part of a tensor": part_of_a_tensor,
    "part of an input": part_of_an_input,
    "in place": in_place,
    "in place through a view": in_place_through_a_view,
    "input mutated": lambda x: (x.t() * 3, x.mul_(2).t() + 1, x.sub_(1).sum()),
    "lists mutated": in_lists,
    "several results": lambda x: (*x.exp().split(2), *x.max(1), x.sort(0).indices),
    "aliased outputs": lambda x: (y := x.sin(), y.t(), y[1]),
    "constants": lambda x: x[torch.tensor([2, 0])] * torch.tensor(0.5),
    "blocks": in_blocks,
    "vmap": lambda x: torch.vmap(lambda row: row.cumsum(0) * row)(x),
}


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_graph_needs_no_autograd(native, traced_by_autograd, name):
    native.matches_eager(PLAIN[name], randn(4, 6), fallbacks=None)
    assert not traced_by_autograd


DYNAMIC = {
    **{name: PLAIN[name] for name in ("in place", "input mutated", "part of an input")},
    "arithmetic": lambda x: x.flatten()[: len(x) ** 2 // 3 + len(x) % 3] * max(x.shape),
    "size returned": lambda x: (x.view(-1, 2).softmax(0), x.numel() // 2 + 1),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_so_is_one_with_dynamic_sizes(cpu, traced_by_autograd, name):
    compiled = cpu.compile(DYNAMIC[name], graphs := [], dynamic=True)
    for shape in ((4, 6), (5, 10)):
        cpu.agree(compiled, DYNAMIC[name], (randn(*shape),))
    assert len(graphs) == 1 and not traced_by_autograd


def stale_base(x):
    y = x * 2
    y.view(-1).add_(1)
    return y + 1


def refused_within_blocks(x):
    with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH), torch.no_grad():
        return x.t().add_(1) * 2


def new_leaf(x):
    return torch.func.grad(lambda y: y.sin().sum())(x)


NOT_PLAIN = {
    "input mutated and returned": lambda x: x.mul_(2),
    "input mutated through a view": lambda x: x.t().mul_(2) + 1,
    "input reshaped": lambda x: torch.ops.aten.t_.default(x) + 1,
    "input returned": lambda x: (x[1], x + 1),
    "stale base": stale_base,
    "part of a transposed tensor": lambda x: (y := x * 2).t()[1].add_(1) + y[:, 0],
    "promoting in place": lambda x: (x * 2).add_(x.double()),
    "reshaping in place": lambda x: (x * 2).unsqueeze_(0),
    "an effect": lambda x: torch.linalg.inv(x[:, :4] + 9 * torch.eye(4, device=x.device)),
    "within blocks": refused_within_blocks,
}


@pytest.mark.parametrize("name", NOT_PLAIN)
def test_any_other_is_refused_and_leaves_no_mark(native, traced_by_autograd, name):
    native.matches_eager(NOT_PLAIN[name], randn(4, 6), fallbacks=None)
    assert traced_by_autograd
    assert torch.is_grad_enabled() and torch.backends.cuda.flash_sdp_enabled()
    assert not torch.is_autocast_enabled("cpu")


def test_autograd_learns_that_an_input_was_mutated(cpu, traced_by_autograd):
    x, w = randn(5), randn(5, grad=True)
    loss = (x * w).sum()
    cpu.compile(lambda x: x.add_(1).sum())(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert not traced_by_autograd


def test_inputs_that_share_memory_are_mutated_by_autograd(cpu, traced_by_autograd):
    x = randn(5)
    cpu.matches_eager(lambda a, b: a.add_(1) * b, x, x.view(1, 5), fallbacks=None)
    assert traced_by_autograd


def test_gradients_that_the_graph_turns_on_are_kept(cpu):
    def fn(x):
        with torch.enable_grad():
            return x.sin()

    x = randn(5, grad=True)
    with torch.no_grad():
        result = cpu.compile(fn)(x)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], x.cos())


def test_a_gradient_taken_within_the_graph_is_right(cpu):
    cpu.matches_eager(new_leaf, randn(4, 6))


def test_autocast_around_a_call_does_not_reach_the_graphs_own_ops(cpu, traced_by_autograd):
    def fn(x):
        with torch.autocast("cpu", enabled=False):
            exact = torch.addbmm(x[0], x, x)
        return exact, x @ x

    with torch.autocast("cpu", torch.bfloat16):
        cpu.matches_eager(fn, randn(2, 5, 5), fallbacks=None)
    assert not traced_by_autograd


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.qkv, self.norm = nn.Linear(8, 24), nn.LayerNorm(8)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 2).flatten(2).mT
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.dropout(F.scaled_dot_product_attention(*heads), training=False).softmax(-1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_finds_the_ops_and_the_lines_that_autograd_finds(native, mode):
    found = []

    def note(graph, phase=None):
        calls = (n for n in graph.graph.nodes if nodes.is_op(n.target))
        costly = (
            n for n in calls if nodes.result_types(n.target) and not nodes.may_alias(n.target)
        )
        found.append(Counter((n.target, origins.origin(n).line) for n in costly))
        return type("Executable", (), {"run": None})

    def backend(module, inputs):
        note(recording.record(module, inputs))
        autograd.trace(module, inputs, note, ())
        return module

    with mode():
        model = Block().to(native.device).eval()
        torch.compile(model, backend=backend)(randn(2, 3, 8, 8).to(native.device))
    assert found[0] == found[1]
    assert len(found[0]) > 6
