"""Custom ops, collectives and checkpoint policies are cached until their rules change."""

import contextlib
import functools
import os
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from harness import randn
from torch import Tensor
from torch._subclasses import fake_impls
from torch.library import _scoped_library
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from braze import warm
from braze.backend import braze
from braze.errors import Unstorable
from braze.frontend.caching import functions

aten = torch.ops.aten
HIT = "graph taken from the cache"


@pytest.fixture
def hits(log, tmp_path, monkeypatch):
    """Starts a function anew, compares it with eager, and says whether its graph was cached."""
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))

    def hits(fn, grad=True, **settings):
        torch._dynamo.reset()
        before, x = log.getvalue().count(HIT), randn(4, 4, grad=grad)
        results = torch.compile(fn, backend=braze, fullgraph=True, **settings)(x), fn(x)
        torch.testing.assert_close(*results)
        if grad:
            torch.testing.assert_close(*(torch.autograd.grad(y[0].sum(), x) for y in results))
        return log.getvalue().count(HIT) > before

    return hits


def define(name="op", factor=2, **settings):
    def kernel(x: Tensor) -> Tensor:
        return x * factor

    op = torch.library.custom_op(f"braze_rules::{name}", kernel, mutates_args=(), **settings)
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, grad: grad * 2)
    return op


def test_a_new_kernel_is_run_from_the_cache_and_a_new_gradient_is_traced(hits):
    def fn(x):
        return torch.ops.braze_rules.op(x.sin())

    define()
    assert not hits(fn)
    op = define(factor=3)
    assert hits(fn)
    op.register_autograd(lambda ctx, grad: grad * 3)
    assert not hits(fn)


def test_a_cached_backward_with_a_custom_op_does_without_a_tangent(hits):
    op, inner = define(), define("inner")
    op.register_autograd(lambda ctx, grad: inner(grad))
    assert [hits(lambda x: (op(x), x.cos()), dynamic=True) for _ in range(2)] == [False, True]


def test_a_mutating_op_of_a_library_is_cached(hits):
    def fn(x):
        torch.ops.braze_rules.fill(y := x.cos(), x)
        return y + 1

    with _scoped_library("braze_rules", "FRAGMENT") as library:
        library.define("fill(Tensor(a!) y, Tensor x) -> ()")
        library.impl("fill", lambda y, x: (y.add_(x), None)[1], "CPU")
        torch.library.register_fake("braze_rules::fill", lambda y, x: None, lib=library)
        assert [hits(fn, grad=False) for _ in range(2)] == [False, True]


def test_an_op_whose_size_comes_from_data_is_cached(hits):
    @torch.library.custom_op("braze_rules::positive", mutates_args=())
    def positive(x: Tensor) -> Tensor:
        return x[x > 0]

    positive.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    assert [hits(lambda x: positive(x).exp(), grad=False) for _ in range(2)] == [False, True]


def test_the_real_kernel_may_run_on_a_constant_so_that_is_not_cached(hits, log):
    def fn(x):
        return x * torch.ops.braze_rules.op(torch.tensor(2)).item()

    for factor in (2, 3):
        define(factor=factor)
        assert not hits(fn, grad=False)
    assert "on a constant" in log.getvalue()


def test_a_change_to_the_code_that_calls_rules_is_seen(hits, log):
    op = define()
    with mock.patch.object(torch._library.utils, "fill_defaults", lambda schema, *rest: rest):
        assert not hits(lambda x: op(x), grad=False)
    assert "fill_defaults comes from outside torch" in log.getvalue()


def gradient_by_another(op, fake):
    define("inner").register_fake(fake)
    op.register_autograd(lambda ctx, grad: torch.ops.braze_rules.inner(grad))


def contiguous(x):
    return x.new_empty(x.shape)


CHANGES = {
    "nothing": lambda op: None,
    "schema": lambda op: define(schema="(Tensor y) -> Tensor"),
    "tag": lambda op: define(tags=[torch.Tag.needs_contiguous_strides]),
    "fake": lambda op: op.register_fake(contiguous),
    "backward": lambda op: op.register_autograd(lambda ctx, grad: grad * 3),
    "context": lambda op: op.register_autograd(op._backward_fn, setup_context=lambda **_: None),
    "autocast": lambda op: op.register_autocast("cpu", torch.bfloat16),
    "autocast's dtype": lambda op: op.register_autocast("cpu", torch.float16),
    "vmap": lambda op: op.register_vmap(lambda info, dims, x: (x, 0)),
    "effect": lambda op: op.register_effect(torch._library.effects.EffectType.ORDERED),
    "side effect": lambda op: torch.fx.node.has_side_effect(op._opoverload),
    "another op": lambda op: gradient_by_another(op, torch.empty_like),
    "another op's fake": lambda op: gradient_by_another(op, contiguous),
}


def test_all_that_is_registered_for_an_op_is_described(monkeypatch):
    monkeypatch.setattr(torch.fx.node, "_side_effectful_functions", set())

    def described(change):
        change(define())
        return functions.describe(torch.ops.braze_rules.op)

    found = [described(change) for change in CHANGES.values()]
    op = define()._opoverload
    for table in (torch._decomp.decomposition_table, fake_impls.op_implementations_dict):
        for rule in (contiguous, torch.sin):
            with mock.patch.dict(table, {op: rule}):
                found.append(functions.describe(op.overloadpacket))
    assert len(set(found)) == len(found)
    assert described(CHANGES["nothing"]) == found[0]


@pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
@pytest.mark.parametrize(
    "key", ["Autograd", "AutogradCPU", "AutocastCPU", "Functionalize", "CompositeImplicitAutograd"]
)
def test_a_kernel_that_only_the_dispatcher_holds_is_refused(key):
    op = define()
    with _scoped_library("braze_rules", "FRAGMENT") as library:
        library.impl("op", contiguous, key, allow_override=True)
        with pytest.raises(Unstorable, match=f"key {key}"):
            functions.describe(op)


def test_an_op_with_a_dispatch_rule_or_without_a_fake_is_refused():
    define("by_key")._opoverload.py_impl(torch._C.DispatchKey.Autograd)(contiguous)
    define("by_mode").register_torch_dispatch(torch._subclasses.FakeTensorMode, contiguous)
    with _scoped_library("braze_rules", "FRAGMENT") as library:
        library.define("by_meta(Tensor x) -> Tensor")
        library.impl("by_meta", contiguous, "Meta")
        for name in ("by_key", "by_mode", "by_meta"):
            with pytest.raises(Unstorable, match=name):
                functions.describe(getattr(torch.ops.braze_rules, name))


def rule(source, **values):
    """The function `f` of this source."""
    config = types.ModuleType("config")
    vars(config).update(values)
    names = {"torch": torch, "F": F, "os": os, "functools": functools, "config": config, **values}
    exec(source, names)
    return names["f"]


READS = {
    "constant": "f = lambda x: x * {}",
    "global": "n = {}\nf = lambda x: x * n",
    "closure": "f = (lambda n: lambda x: x * n)({})",
    "closure of inner code": "f = (lambda n: lambda x: [y * n for y in x])({})",
    "default": "f = lambda x, n={}: x * n",
    "keyword's default": "f = lambda x, *, n={}: x * n",
    "helper": "g = lambda x: f(x) * {}\nf = lambda x: g(x)",
    "attribute of a helper": "g = lambda: 0\ng.n = {}\nf = lambda x: x * g.n",
    "attribute of a module": "config.n = {}\nf = lambda x: x * config.n",
    "table": "t = dict(a=[{{1, {}}}])\nt['t'] = t\nf = lambda x: x * max(t['a'][0])",
    "partial": "f = functools.partial(torch.mul, other={})",
    "torch's function": "g = (0, 0, torch.sin, F.relu)[{}]\nf = lambda x: g(x)",
    "op": "g = torch.ops.aten.sin, torch.ops.aten.cos\ng = g[{} - 2]\nf = lambda x: g.default(x)",
    "shadowed builtin": "abs = (0, 0, abs, len)[{}]\nf = lambda x: abs(x)",
}


@pytest.mark.parametrize("name", READS)
def test_all_that_a_function_reads_is_described(name):
    first, again, other = (functions.describe(rule(READS[name].format(n))) for n in (2, 2, 3))
    assert first == again != other


def test_a_value_that_is_added_to_all_tensors_is_described():
    def described(value):
        with mock.patch.object(Tensor, "factor", value, create=True):
            return functions.describe(rule("f = lambda x: x * x.factor"))

    assert described(2) != described(3)


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda x: x * int(os.environ['N'])",
        "f = lambda x: x * int(os.getenv('N'))",
        "f = lambda x: x * int(open('n').read())",
        "f = lambda x: x * getattr(config, 'n')",
        "f = lambda x: x * (config if x else torch).n",
        "f = lambda x: x * (lambda c: c.n)(config)",
        "f = lambda x: x * globals()['n']",
        "f = lambda x: x * f.__globals__['n']",
        "f = lambda x: x * torch.distributed.get_world_size()",
        "f = lambda x: x * torch.initial_seed()",
        "f = lambda x: x * torch.tensor(2)",
        "f = lambda x: x * x.new_tensor(2)",
        "f = lambda x: x * undefined",
        "n = torch.ones(1)\nf = lambda x: x * n",
        "class C: n = 2\nf = lambda x: x * C.n",
        "class C(dict): n = 2\nc = C()\nf = lambda x: x * c.n",
        "g = {}.get\nf = lambda x: x * g('n')",
        "g = functools.cache(abs)\nf = lambda x: g(x)",
        "t = ()\nfor _ in range(2000): t = (t,)\nf = lambda x: t",
        "def f(x):\n import config",
        "def f(x):\n global n; n = 2",
        "def g(n):\n def f(x):\n  nonlocal n; n += 1\n return f\nf = g(2)",
    ],
)
def test_a_function_that_could_read_anything_else_is_refused(source):
    with pytest.raises(Unstorable, match="tracing runs"):
        functions.describe(rule(source))


def selective(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return lambda x: checkpoint(
        lambda x: (x @ x).sin(), x, use_reentrant=False, context_fn=contexts
    )


def test_a_checkpoint_is_cached_until_its_policy_changes(hits):
    saved = {aten.mm.default}

    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op in saved else CheckpointPolicy.PREFER_RECOMPUTE

    assert [hits(selective(policy)) for _ in range(2)] == [False, True]
    saved.add(aten.sin.default)
    assert not hits(selective(policy))
    assert functions.describe([aten.mm.default]) != functions.describe([aten.sin.default])


@pytest.fixture
def group():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_collectives_are_cached(hits, group):
    def fn(x):
        return funcol.all_reduce(x.sin(), "sum", group) * 2

    assert [hits(fn) for _ in range(2)] == [False, True]


@contextlib.contextmanager
def kernel(name, key):
    with _scoped_library("_c10d_functional", "FRAGMENT") as library:
        library.impl(name, contiguous, key, allow_override=True)
        yield


@pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
def test_a_collective_is_refused_while_it_or_its_gradient_is_changed():
    op = torch.ops._c10d_functional.all_gather_into_tensor
    before = functions.describe(op)
    for change in (
        kernel("all_gather_into_tensor", "Autograd"),
        kernel("reduce_scatter_tensor", "Meta"),
        kernel("broadcast", "Autograd"),
        torch._functorch.config.patch(_sync_decision_cross_ranks=True),
    ):
        with change, pytest.raises(Unstorable):
            functions.describe(op)
    assert functions.describe(op) == before


PROGRAM = """
import logging, sys, torch

FACTORS = {"a", "b", "c"}, int(sys.argv[1])

@torch.library.custom_op("mine::op", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return x * FACTORS[1]

op.register_fake(lambda x: torch.empty_like(x))
op.register_autograd(lambda ctx, grad: grad * FACTORS[1])
logging.basicConfig(stream=sys.stdout)
logging.getLogger("braze").setLevel(logging.INFO)
x = torch.ones(3, requires_grad=True)
torch.compile(lambda x: op(x).sum(), backend="braze")(x).backward()
assert x.grad.tolist() == [FACTORS[1]] * 3
"""


@pytest.mark.slow
def test_another_process_hits_unless_a_global_differs(tmp_path):
    def is_warm(factor):
        variables = os.environ | {"BRAZE_CACHE_DIR": str(tmp_path)}
        command = (sys.executable, "-c", PROGRAM, factor)
        return HIT in subprocess.check_output(command, env=variables, text=True)

    assert [is_warm(factor) for factor in "223"] == [False, True, False]


def test_data_that_is_attached_to_an_op_or_to_all_tensors_is_described(monkeypatch):
    def rule(ctx, grad):
        return grad * grad.scales[0] * torch.ops.aten.sin.default.scale

    def described(ops, tensors):
        monkeypatch.setattr(aten.sin.default, "scale", ops, raising=False)
        monkeypatch.setattr(Tensor, "scales", (tensors,), raising=False)
        return functions.describe(rule)

    assert len({described(1, 1), described(2, 1), described(1, 2)}) == 3


@pytest.mark.parametrize("grad", [False, True])
def test_training_through_a_custom_op_is_not_precompiled(grad):
    def backend(module, inputs):
        with pytest.raises(Unstorable, match="gradient") if grad else contextlib.nullcontext():
            warm.check_precompilable(module)
        return module

    op = define()
    torch.compile(lambda x: op(x), backend=backend, fullgraph=True)(randn(4, grad=grad))
