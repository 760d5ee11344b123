"""Dynamo's copies of equal blocks give the graph and the guards that tracing each would."""

import contextlib
import functools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import braze
from braze.frontend.blocks import reuse

pytestmark = pytest.mark.skipif(torch.__version__ < "2.14", reason="it traces every block")

DEPTH, ODD = 5, 4  # the block that is made to differ is one that would be a copy
SHARED = type("Shared", (), {})()


class Block(nn.Module):
    def __init__(self, index, body):
        super().__init__()
        self.index, self.body, self.scale, self.act = index, body, 0.5, F.relu
        self.weight, self.bias = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))
        self.other = nn.Parameter(torch.randn(4))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, *rest):
        x = self.act(F.linear(x, self.weight, self.bias)) * self.scale + x
        return self.body(self, (x - self.other).tanh(), *rest)


class Stack(nn.Module):
    """`step` makes the call of one block, and `body` ends each."""

    def __init__(self, body=lambda _, x: x, step=lambda _, block, k, x: block(x), edit=None):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.step = nn.ModuleList(Block(k, body) for k in range(DEPTH)), step
        vars(SHARED).clear()
        vars(SHARED).update(blocks=list(self.blocks), log=[], gain=1.0, ones=torch.ones(4))
        if edit is not None:
            edit(self.blocks[ODD])

    def forward(self, x):
        x = x + self.blocks[0].bias.sum()
        for k, block in enumerate(self.blocks):
            x = self.step(self, block, k, x)
        return x


@pytest.fixture
def copies(monkeypatch):
    made, original = [], reuse.copy
    monkeypatch.setattr(reuse, "copy", lambda x: made.append(x.call.module.value) or original(x))
    return made


def traced(model, *args, copying=True, **settings):
    """The results, the text of each graph, and the guards."""
    graphs, guards = [], set()

    def backend(module, inputs):
        names = {node: f"%{k}" for k, node in enumerate(module.graph.nodes)}
        for node in names:
            stack = [*node.meta.get("nn_module_stack", {}).values()] * (node.op != "placeholder")
            source = node.meta["grapharg"].source.name if node.op == "placeholder" else None
            target = getattr(node.target, "__name__", node.target)
            operands = torch.fx.map_arg((node.args, node.kwargs), names.get)
            graphs.append((source or target, str(operands), stack))
        found = torch._guards.TracingContext.get().guards_context.dynamo_guards
        guards.update((re.sub(r"___\d+", "", x.name), x.create_fn_name()) for x in found)
        return module.forward

    torch._dynamo.reset()
    with reuse.copying_equal_blocks() if copying else contextlib.nullcontext():
        return (
            torch.compile(model, backend=backend, fullgraph=True, **settings)(*args),
            graphs,
            guards,
        )


def outcome(make, run):
    model, x = make(), torch.randn(3, 4)
    random.seed(0)
    result, *rest = run(model, x)
    gradients = torch.autograd.grad(result.sum(), [*model.parameters()], allow_unused=True)
    return (result, gradients, dict(model.named_buffers()), list(SHARED.log)), rest


def check(make, **settings):
    eager, _ = outcome(make, lambda model, x: [model(x)])
    got, graphs_and_guards = outcome(make, lambda *x: traced(*x, **settings))
    torch.testing.assert_close(got, eager)
    return graphs_and_guards


def check_against_tracing(make, **settings):
    _, (graphs, guards) = outcome(make, lambda *x: traced(*x, copying=False, **settings))
    copied_graphs, copied_guards = check(make, **settings)
    assert copied_graphs == graphs
    assert copied_guards >= guards


def indices(copies):
    return sorted({x.index for x in copies})


def updating(block, x):
    block.total.add_(x.detach().sum(0))
    return x


def restoring(block, x):
    before, SHARED.gain = SHARED.gain, 2.0
    x, SHARED.gain = x * SHARED.gain, before
    return x


COPIED = {
    "plain": {},
    "dropout": {"body": lambda _, x: F.dropout(x, 0.5)},
    "updated buffer": {"body": updating},
    "attribute that is put back": {"body": restoring},
    "partial": {
        "body": lambda b, x: b.last(x),
        "edit": lambda _: [
            setattr(b, "last", functools.partial(F.gelu, approximate="tanh")) for b in SHARED.blocks
        ],
    },
    "global tensor": {"body": lambda _, x: x + SHARED.ones},
    "nested arguments and results": {
        "body": lambda _, x, pair, mask: (x * pair[1], [x + pair[0], pair[0]], mask),
        "step": lambda model, block, k, x: (lambda a, b, c: a + b[0])(*block(x, (x * 2, 2), None)),
    },
    "own argument": {
        "body": lambda _, x, y: x + y,
        "step": lambda model, block, k, x: block(x, SHARED.given[k]),
        "edit": lambda _: setattr(SHARED, "given", [torch.randn(4) for _ in range(DEPTH)]),
    },
    "one block again and again": {"step": lambda model, block, k, x: model.blocks[-1](x)},
}


@pytest.mark.parametrize("name", COPIED)
def test_equal_blocks_are_copied(copies, name):
    check_against_tracing(lambda: Stack(**COPIED[name]))
    assert indices(copies)[-1] == DEPTH - 1 and len(copies) >= DEPTH - 3


def test_blocks_with_dynamic_sizes_are_copied(copies):
    with torch._dynamo.config.patch(specialize_float=True):
        check_against_tracing(lambda: Stack(lambda _, x: x * x.shape[0]), dynamic=True)
    assert indices(copies)[-1] == DEPTH - 1


class Subclass(Block):
    def forward(self, x):
        return super().forward(x) + 1


def setting(name, value):
    return lambda block: setattr(block, name, value)


def switching(context):
    def step(model, block, k, x):
        with context(k == ODD):
            y = block(x).float()
        return y + x

    return step


def assigning(model, block, k, x):
    if k == 0:
        model.blocks[ODD].scale = 3.0
    return block(x)


def changing(model, block, k, x):
    if k == ODD:
        SHARED.gain = 3.0
    return block(x)


def collecting(model, block, k, x):
    if k == 0:
        SHARED.kept = []
    if k == ODD:
        SHARED.kept.append(x)
    return block(x)


def flagging(model, block, k, x):
    if k == ODD:
        x.flag = 2
    return block(x)


def by_mask(model, block, k, x):
    if k == 0:
        SHARED.mask = x * 2
    return block(x, x * 3 if k == ODD else SHARED.mask)


@torch.compiler.assume_constant_result
def is_odd(index):
    return index == ODD


ONE_DIFFERS = {
    "number": {"edit": setting("scale", 0.25)},
    "type of a number": {
        "edit": setting("scale", 1),
        "body": lambda b, x: x + (type(b.scale) is int),
    },
    "keyword of a partial": {
        "edit": lambda odd: [
            setattr(b, "act", functools.partial(F.elu, alpha=1 + (b is odd))) for b in SHARED.blocks
        ]
    },
    "function": {"edit": setting("act", F.gelu)},
    "missing parameter": {"edit": setting("bias", None)},
    "shape": {"edit": setting("other", nn.Parameter(torch.ones(3, 4)))},
    "tied parameters": {"edit": lambda b: setattr(b, "other", b.bias)},
    "new attribute": {"edit": setting("more", 2), "body": lambda b, x: x * getattr(b, "more", 1)},
    "attribute of a tensor": {
        "edit": lambda b: setattr(b.bias, "more", 2),
        "body": lambda b, x: x * getattr(b.bias, "more", 1),
    },
    "mode": {"edit": nn.Module.eval, "body": lambda b, x: x * (1 + b.training)},
    "class": {"edit": setting("__class__", Subclass)},
    "forward": {"edit": setting("forward", torch.sin)},
    "hook": {"edit": lambda b: b.register_forward_hook(lambda _, args, y: y * 2)},
    "pre-hook": {"edit": lambda b: b.register_forward_pre_hook(lambda _, args: args[0] * 2)},
    "argument": {"body": lambda _, x, n: x * n, "step": lambda _, b, k, x: b(x, 1 + (k == ODD))},
    "shape of an argument": {
        "body": lambda _, x: x * x.dim(),
        "step": lambda _, b, k, x: b(x[None])[0] if k == ODD else b(x),
    },
    "constant tensor": {
        "body": lambda _, x, n: x * n.item(),
        "step": lambda _, b, k, x: b(x, torch.tensor(1 + (k == ODD))),
    },
    "attribute of an argument": {"step": flagging},
    "argument that is also global": {"body": lambda _, x, m: x + m - SHARED.mask, "step": by_mask},
    "gradient mode": {"step": switching(lambda is_odd: torch.set_grad_enabled(not is_odd))},
    "autocast": {"step": switching(lambda is_odd: torch.autocast("cpu", enabled=is_odd))},
    "assigned attribute": {"step": assigning},
    "assigned global": {"body": lambda _, x: x * SHARED.gain, "step": changing},
    "list within a global": {"body": lambda _, x: x + len(SHARED.kept), "step": collecting},
    "identity": {"body": lambda b, x: x * (1 + (b is SHARED.blocks[ODD]))},
    "membership": {"body": lambda b, x: x * (1 + (b in SHARED.blocks[ODD : ODD + 1]))},
}


@pytest.mark.parametrize("name", ONE_DIFFERS)
def test_a_block_that_differs_is_traced(copies, name):
    check(lambda: Stack(**ONE_DIFFERS[name]))
    assert ODD not in indices(copies)


def logging_in(log):
    return lambda _, x: log(x.sum().detach()) or x


def counting(block, x):
    SHARED.gain += 1
    return x * SHARED.gain


def hooking(block, x):
    x.register_hook(lambda gradient: gradient * 2)
    return x


def with_square(model, block, k, x):
    if k == 0:
        SHARED.square = SHARED.ones.outer(torch.arange(4))
    return block(x)


def caching(model, block, k, x):
    if k == 0:
        SHARED.cache = {}
    return block(x, SHARED.cache) + len(SHARED.cache)


def keyed(block):
    SHARED.table = {x: k for k, x in enumerate(SHARED.blocks)}


def with_settings(odd):
    for block in SHARED.blocks:
        block.settings = type(SHARED)()
        block.settings.gain = 1 + (block is odd)
    SHARED.settings = [block.settings for block in SHARED.blocks]


ALL_DIFFER = {
    "object that was first met as a global": {
        "body": lambda b, x: x * b.settings.gain,
        "step": lambda _, b, k, x: b(x) if hasattr(SHARED.settings[k], "gain") else x,
        "edit": with_settings,
    },
    "index": {"body": lambda b, x: x + b.index},
    "list": {"body": logging_in(lambda x: SHARED.log.append(x))},
    "counter": {"body": counting},
    "cache": {"body": lambda b, x, cache: cache.setdefault(len(cache), x), "step": caching},
    "random": {"body": lambda _, x: x * random.random()},
    "hook on a tensor": {"body": hooking},
    "table by block": {"body": lambda b, x: x + SHARED.table[b], "edit": keyed},
    "all but the last": {"body": lambda b, x: x * (1 + (b in SHARED.blocks[:ODD]))},
    "changed layout": {"body": lambda _, x: x + SHARED.square.t_()[0], "step": with_square},
    "constant result": {"body": lambda b, x: x * (1 + is_odd(len(x)))},
}


@pytest.mark.parametrize("name", ALL_DIFFER)
def test_blocks_with_effects_or_places_of_their_own_are_traced(copies, name):
    check(lambda: Stack(**ALL_DIFFER[name]))
    assert not copies


@pytest.mark.parametrize("k", [0, 1, ODD])
def test_a_weight_of_one_block_that_all_read_stays_that_blocks(k):
    check(lambda: Stack(lambda _, x: x + SHARED.blocks[k].bias))


@pytest.mark.parametrize("name", ["number", "missing parameter", "forward", "class"])
def test_a_later_change_to_a_copied_block_is_seen(copies, name):
    model, x = Stack(), torch.randn(3, 4)
    with reuse.copying_equal_blocks():
        (compiled := torch.compile(model, backend="eager"))(x)
    assert ODD in indices(copies)
    ONE_DIFFERS[name]["edit"](model.blocks[ODD])
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        pytest.raises(RuntimeError, match="recompile"),
    ):
        compiled(x)


def test_braze_compile_copies_blocks_and_keeps_the_frame(copies, log):
    model, x = Stack(), torch.randn(3, 4)
    for _ in range(2):
        torch._dynamo.reset()
        with torch.no_grad():
            torch.testing.assert_close(braze.compile(lambda x: model(x))(x), model(x))
    assert [block.index for block in copies] == [2, 3, 4]
    assert "with no tracing" in log.getvalue()
