"""Equal layers go through AOTAutograd once, and give the graphs that tracing them all gives."""

import contextlib
import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from torch import nn
from torch.fx.node import map_arg
from torch.nn.attention import SDPBackend, sdpa_kernel

from braze.frontend.corrections import unused_results
from braze.frontend.origins import origin
from braze.frontend.tensors import storage_address
from braze.frontend.tracing import autograd, stand_ins
from braze.lower import RULES

COPIED = "2 layers are copies of others"


class Block(nn.Module):
    def __init__(self, end=lambda self, x, y: x + y):
        super().__init__()
        self.linear, self.end = nn.Linear(6, 12), end
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        gate, value = self.linear(F.layer_norm(x, (6,))).chunk(2, -1)
        return self.end(self, x, F.silu(gate) * value.tanh())


class Stack(nn.Module):
    def __init__(self, block=Block, between=lambda k, x: x):
        super().__init__()
        self.blocks, self.between = nn.ModuleList(block() for _ in range(4)), between

    def forward(self, x):
        kept = []
        for k, block in enumerate(self.blocks):
            x = block(self.between(k, x))
            if isinstance(x, tuple):
                x, extra = x
                kept += extra if isinstance(extra, list) else [extra]
        return x.sum(), *kept


def ending(end):
    return lambda: Stack(lambda: Block(end))


def listing(graph):
    """All that the compiler reads of each node, but for its name."""
    positions, storages = {node: k for k, node in enumerate(graph.nodes)}, {}
    unused_results.mark_reached(graph)
    for node in graph.nodes:
        x, place = node.meta.get("val"), origin(node)
        yield node.op, node.op == "call_function" and node.target, place.module, place.line
        yield str(map_arg((node.args, node.kwargs), positions.get))
        yield {key: note for key, note in node.meta.items() if type(note) in (int, bool)} | SKIPPED
        if isinstance(x, torch.Tensor):
            storage = storages.setdefault(storage_address(x), len(storages))
            yield x.dtype, x.device, x.shape, x.stride(), x.storage_offset(), storage


SKIPPED = dict.fromkeys(("seq_nr", "dist_from_bw"))


def traced(model, x):
    lines = []

    def keep(module, phase):
        lines.extend(listing(module.graph))
        return SimpleNamespace(run=lambda inputs: torch.fx.Interpreter(module).run(*inputs))

    def backend(module, inputs):
        wrapped = autograd.trace(module, inputs, keep, RULES)
        lines.extend(([x for x in wrapped.noted if x[0] >= 0], sorted(wrapped.noted)))
        return wrapped.function(module)

    torch._dynamo.reset()
    torch.compile(model, backend=backend, fullgraph=True)(x)
    return lines


def frozen(model):
    for block in model.blocks:
        block.linear.bias.requires_grad_(False)
    return model


def unequal(model):
    model.blocks[1].end = lambda self, x, y: x + y * 2
    return model


def restriding(k, x):
    return x if k != 1 else x.sum(0, keepdim=True).repeat(2, 1, 1)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 4)


# Each model, and what is logged of it.
CASES = {
    "several results": (ending(lambda self, x, y: (x + y, y)), COPIED),
    "other strides of a gradient": (
        lambda: Stack(between=restriding),
        "each layer is traced, since their tensors have other strides",
    ),
    "a result without a gradient": (ending(lambda self, x, y: (x + y, y > 0)), COPIED),
    "results that follow each other": (
        ending(lambda self, x, y: (x + (z := y.sin()), [z, y])),
        COPIED,
    ),
    "returned hidden states": (ending(lambda self, x, y: (z := x + y, z)), None),
    "a frozen parameter": (lambda: frozen(Stack()), COPIED),
    "a constant": (
        ending(lambda self, x, y: x + y * torch.tensor([2.0] * 6, device=x.device)),
        COPIED,
    ),
    "a mutated temporary": (ending(lambda self, x, y: x + (y * 2).relu_()), COPIED),
    "a view as its result": (ending(lambda self, x, y: (x + y).view(-1).view_as(x)), COPIED),
    "attention and dropout": (encoder, COPIED),
    "a mutated buffer": (ending(lambda self, x, y: x + y * self.count.add_(1)), None),
    "a returned input": (ending(lambda self, x, y: (x + y, x[0])), None),
    "results that share memory": (ending(lambda self, x, y: (z := x + y, z[0])), None),
    "one that differs": (lambda: unequal(Stack()), None),
}
QUICK = ("several results", "other strides of a gradient")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow_on_cpu) for x in CASES]
)
def test_the_graphs_are_those_of_tracing_each_layer(native, monkeypatch, log, name):
    make, message = CASES[name]
    model, x = make().to(native.device), randn(2, 3, 6).to(native.device).requires_grad_()
    got = traced(model, x)
    assert message in log.getvalue() if message else "copies" not in log.getvalue()
    assert message != COPIED or "each layer is traced" not in log.getvalue()
    monkeypatch.setattr(stand_ins, "repeated", lambda module: [])
    assert got == traced(model, x)


@pytest.mark.slow_on_cpu
def test_each_copy_has_its_own_weights_and_gradients(native, log):
    model = ending(lambda self, x, y: (x + y, y))().to(native.device)
    eager, x = copy.deepcopy(model), randn(2, 3, 6).to(native.device).requires_grad_()
    for each in (native.compile(model), eager):
        total, first, *_ = each(x)  # the other results get no gradient
        (total + first.sum()).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, eager)))
    assert COPIED in log.getvalue()


def retaining(total, states):
    for state in states:
        state.retain_grad()
    total.backward()
    return [state.grad for state in states]


def hooking(total, states):
    seen = {}
    for k, state in enumerate(states):
        state.register_hook(lambda gradient, k=k: seen.setdefault(k, gradient) * (k + 2))
    (total + states[2].sum()).backward()
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("use", [retaining, hooking, torch.autograd.grad])
@pytest.mark.parametrize("name", ["results that follow each other", "returned hidden states"])
def test_a_returned_state_has_its_whole_gradient(cpu, log, name, use):
    make, message = CASES[name]
    eager, x = copy.deepcopy(model := make().double()), randn(2, 3, 6, grad=True).double()
    seen = []
    for each in (cpu.compile(model, graphs=[]), eager):  # which is never cached
        total, *states = each(x)
        seen.append((use(total, states), [p.grad for p in each.parameters()]))
    torch.testing.assert_close(*seen)
    assert (COPIED in log.getvalue()) == (message == COPIED)


@pytest.mark.slow_on_cpu
def test_each_copy_draws_its_own_mask(native, log):
    model = ending(lambda self, x, y: (x + (z := F.dropout(y)), z == 0))().to(native.device)
    _, *masks = native.compile(model)(randn(8, 3, 6, grad=True).to(native.device))
    assert len(torch.stack(masks).unique(dim=0)) == len(masks) == 4
    assert COPIED in log.getvalue()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Error detected in")
def test_a_last_layer_without_a_gradient_has_all_traced(cpu, log):
    class Branches(Stack):
        def forward(self, x):
            a, b, c, d = (block(x) for block in self.blocks)
            return a + b * c.detach() + d

    eager, x = copy.deepcopy(model := Branches()), randn(2, 3, 6)
    for each in (cpu.compile(model), eager):
        each(x).sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, eager)))
    assert "each layer is traced" in log.getvalue()


@pytest.mark.slow
def test_layers_on_either_side_of_a_switch_of_autocast_are_not_equal(monkeypatch):
    class Mixed(Stack):
        def forward(self, x):
            x = self.blocks[1](self.blocks[0](x))
            with torch.autocast("cpu"):
                return self.blocks[3](self.blocks[2](x))

    model, x = Mixed(), randn(2, 3, 6, grad=True)
    got = traced(model, x)
    monkeypatch.setattr(stand_ins, "repeated", lambda module: [])
    assert got == traced(model, x)


@pytest.mark.slow
def test_a_norm_that_updates_its_statistics_unseen_is_traced_in_each_layer(cpu):
    def end(self, x, y):
        return x + F.batch_norm(y.flatten(0, 1), self.mean, self.var, training=True).view_as(x)

    model = ending(end)()
    for block in model.blocks:
        block.register_buffer("mean", torch.zeros(6))
        block.register_buffer("var", torch.ones(6))
    eager, x = copy.deepcopy(model), randn(2, 3, 6, grad=True)
    torch.testing.assert_close(cpu.compile(model)(x), eager(x))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    "block",
    [torch.no_grad, lambda: torch.autocast("cpu"), lambda: sdpa_kernel(SDPBackend.MATH), None],
)
def test_a_failed_attempt_leaves_no_switch_behind(monkeypatch, block):
    class Switching(Stack):
        def forward(self, x):
            before = F.scaled_dot_product_attention(*[x[None] @ x.mT] * 3)
            with block() if block else contextlib.nullcontext():
                results = super().forward(x)
            if block is None:
                torch.set_grad_enabled(False)
            return before, *results

    def end(self, x, y):
        statistics = self.mean, self.var, True, 0.1, 1e-5
        return x + torch.native_batch_norm(y.float(), None, None, *statistics)[0]

    model = Switching(lambda: Block(end)) if block else Switching(between=restriding)
    model.blocks.append(copy.deepcopy(model.blocks[0]))
    for each in model.blocks:
        each.register_buffer("mean", torch.zeros(3))
        each.register_buffer("var", torch.ones(3))
    x, graphs = randn(2, 3, 6, grad=True), []
    for _ in range(2):
        with torch.enable_grad():
            graphs.append(traced(model, x))
        monkeypatch.setattr(stand_ins, "repeated", lambda module: [])
    assert graphs[0] == graphs[1]
