"""`braze.compile`: a later start traces nothing, and never gives a stale result."""

import builtins
import copy
import os
import subprocess
import sys
import types

import pytest
import torch
from harness import randn
from hiding import hidden
from torch import nn

import braze
from braze.build import cache
from braze.errors import OptionError

skips_dynamo = pytest.mark.skipif(torch.__version__ < "2.14", reason="it traces in each start")


@pytest.fixture
def traces(monkeypatch):
    """The functions that Dynamo has traced."""
    seen, original = [], torch._dynamo.convert_frame._compile

    def trace(code, *args, **kwargs):
        seen.append(code.co_name)
        return original(code, *args, **kwargs)

    monkeypatch.setattr(torch._dynamo.convert_frame, "_compile", trace)
    return seen


@pytest.fixture
def start(tmp_path, monkeypatch, traces):
    """Runs a program's text anew, as another process would, and gives its `model`."""

    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path / "cache"))

    def imported(name, text):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        (path := tmp_path / f"{name}.py").write_text(PREAMBLE + text)
        exec(compile(PREAMBLE + text, str(path), "exec"), vars(module))
        vars(torch._dynamo.external_utils).pop(f"__import_{name}", None)
        return module

    def run(program, library=""):
        torch._dynamo.reset()
        torch._dynamo.symbolic_convert._import_module.cache_clear()
        monkeypatch.setattr(torch._dynamo.trace_rules._builtin_constant_ids, "function_ids", None)
        torch.manual_seed(0)
        traces.clear()
        imported("library", library)
        return imported("program", "import library\n" + program).model

    return run


PREAMBLE = """
import abc, contextvars, dataclasses, enum, functools, importlib.metadata, math, os, types
import torch, torch.nn.functional as F
from torch import nn
"""
NETWORK = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 6), nn.BatchNorm1d(6)
    def forward(self, x):
        return x + F.gelu(self.norm(self.linear(x)))
model = nn.Sequential(Block(), Block())
"""
BREAKS = """
def model(x):
    scale = 3
    with torch.no_grad():
        y = x.sin()
        torch._dynamo.graph_break()
        y = y + (lambda: scale)()
    if x.sum() > 0:
        return y * x
    torch._dynamo.graph_break()
    return y - x
"""


def agree(compiled, eager, x):
    got, want = compiled(x), eager(x)
    torch.testing.assert_close(got, want)
    if isinstance(eager, nn.Module):
        torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
        weights = torch.randn_like(got)
        gradients = (
            torch.autograd.grad(y, list(model.parameters()), weights)
            for y, model in ((got, compiled), (want, eager))
        )
        torch.testing.assert_close(*gradients)


@skips_dynamo
def test_a_second_start_trains_with_no_tracing(native, start, traces):
    for expected in (1, 0):
        model = start(NETWORK).to(native.device)
        eager = copy.deepcopy(model)
        agree(braze.compile(model, fullgraph=True), eager, randn(8, 6).to(native.device))
        assert len(traces) == expected


@skips_dynamo
def test_graph_breaks_are_kept_and_a_new_branch_is_traced(native, start, traces, log):
    x = randn(4).abs().to(native.device)
    for signs, expected in (([1], 3), ([1], 0), ([1, -1], 2), ([-1, 1], 0)):
        model = start(BREAKS)
        for sign in signs:
            agree(braze.compile(model), model, x * sign)
        assert len(traces) == expected, log.getvalue()


@skips_dynamo
def test_sizes_become_dynamic_as_they_would_by_tracing(start, traces):
    program = "def model(x): return x * 2 if x.shape[0] < 20 else x * 3"
    for sizes, expected in (((4, 5, 6), 2), ((4, 9, 7, 30), 1), ((4, 40, 8), 0), ((7,), 1)):
        compiled = braze.compile(model := start(program))
        for size in sizes:
            agree(compiled, model, randn(size))
        assert len(traces) == expected


@skips_dynamo
def test_a_size_that_is_dynamic_from_the_start_needs_no_tracing(start, traces):
    for size, expected in ((4, 1), (50, 0), (1, 1)):
        model = start("def model(x): return x.flip(0) + x.shape[0]")
        agree(braze.compile(model, dynamic=True), model, randn(size))
        assert len(traces) == expected


@skips_dynamo
def test_guards_are_checked_in_each_call(start, traces):
    for _ in range(2):
        model = start("def model(x): return library.act(x)", "act = torch.sin")
        agree(compiled := braze.compile(model), model, randn(4))
    assert not traces
    sys.modules["library"].act = torch.cos
    agree(compiled, model, randn(4))
    agree(compiled, model, randn(4).double())


MODULE = """
class Model(nn.Module):
    %s
    def forward(self, x):
        return %s
model = Model()
"""
CALL = "def model(x): return %s\n"

# A program, a library, and two texts to put in place of `@@` that change the result.
EDITS = {
    "the function": (CALL % "x * @@", "", "2", "3"),
    "a constant's type": (CALL % "(x > 0) * @@", "", "1", "1.0"),
    "a library's function": (CALL % "library.f(x)", "def f(x): return x * @@", "2", "3"),
    "a library's global": (CALL % "library.f(x)", "K = @@\ndef f(x): return x * K", "2", "3"),
    "a configuration": (CALL % "x * library.config['k']", "config = {'k': @@}", "2", "3"),
    "a version": (CALL % "x * len(library.__version__)", "__version__ = @@", "'1'", "'10'"),
    "a default": (CALL % "library.f(x)", "def f(x, *, k=@@): return x * k", "2", "3"),
    "a closure": (CALL % "library.f(x)", "f = (lambda k: lambda x: x * k)(@@)", "2", "3"),
    "an operator": (CALL % "library.f(x)", "f = torch.@@", "sin", "cos"),
    "a module's operator": (MODULE % ("", "self.f(x)") + "model.f = F.@@", "", "relu", "gelu"),
    "a method": (MODULE % ("def f(self, x): return x * @@", "self.f(x)"), "", "2", "3"),
    "a property": (MODULE % ("k = property(lambda self: @@)", "x * self.k"), "", "2", "3"),
    "a class's value": (MODULE % ("k = @@", "x * self.k"), "", "2", "3"),
    "a layer's type": ("model = nn.Sequential(nn.@@())", "", "ReLU", "Tanh"),
    "a layer's setting": ("model = nn.Sequential(nn.LeakyReLU(@@))", "", "0.5", "0.25"),
    "one more layer": ("model = nn.Sequential(*[nn.Tanh() for _ in range(@@)])", "", "1", "2"),
    "the mode": ("model = nn.Dropout(1.0).train(@@)", "", "True", "False"),
    "a hook": (
        "model = nn.Sequential(nn.Tanh())\n@@",
        "",
        "",
        "model[0].register_forward_hook(lambda module, args, y: y * 2)",
    ),
    "a patched forward": (
        "class A(nn.Module):\n def forward(self, x): return x * 2\nmodel = nn.Sequential(A())\n@@",
        "",
        "",
        "A.forward = lambda self, x: x * 3",
    ),
    "the order of layers": (
        "model = nn.Sequential()\nfor k in @@: model.add_module(k, getattr(nn, k)())",
        "",
        "('Sigmoid', 'Tanh')",
        "('Tanh', 'Sigmoid')",
    ),
    "an enum's value": (CALL % "x * library.E.A.value", "class E(enum.Enum): A = @@", "2", "3"),
    "a dataclass's default": (
        CALL % "x * library.C().k",
        "@dataclasses.dataclass\nclass C: k: int = @@",
        "2",
        "3",
    ),
    "a base class": (
        CALL % "x * (2 if isinstance(library.o, library.A) else 3)",
        "class A: pass\nclass B(@@): pass\no = B()",
        "A",
        "",
    ),
    "a signature": (
        "import inspect\n" + CALL % "x * len(inspect.signature(library.f).parameters)",
        "def f(@@): pass",
        "a",
        "a, b",
    ),
    "a context variable": (
        CALL % "x * library.k.get()",
        "k = contextvars.ContextVar('k', default=@@)",
        "2",
        "3",
    ),
    "a set": (CALL % "x * (2 if 'a' in library.s else 3)", "s = {@@}", "'a'", "'b'"),
    "a list": (CALL % "x * sum(library.s)", "s = [@@]", "1, 2", "1, 2, 3"),
    "a namespace": (CALL % "x * library.o.k", "o = types.SimpleNamespace(k=@@)", "2", "3"),
    "a tensor's attribute": (CALL % "x * library.t.k", "t = torch.ones(1); t.k = @@", "2", "3"),
    "a tensor's offset": (
        CALL % "x * library.t.storage_offset()",
        "t = torch.ones(9)[@@:][:2]",
        "2",
        "3",
    ),
    "a class that is made": (CALL % "x * library.C().k", "class C: k = @@", "2", "3"),
    "a cached function": (CALL % "x * library.k()", "k = functools.cache(lambda: @@)", "2", "3"),
    "a partial": (CALL % "library.f(x)", "f = functools.partial(torch.mul, other=@@)", "2", "3"),
    "a hidden builtin": (CALL % "x * abs(-2)" + "@@", "", "", "def abs(k): return k"),
    "a library's hidden builtin": (
        CALL % "library.f(x)",
        "def f(x): return x * abs(-2)\n@@",
        "",
        "def abs(k): return k",
    ),
    "a new attribute": (CALL % "x * getattr(library, 'k', 2)", "@@", "", "k = 3"),
    "a caught attribute": (
        "def model(x):\n try: return x * library.o.k\n except AttributeError: return x * 2",
        "class C: pass\no = C()\n@@",
        "",
        "o.k = 3",
    ),
    "a caught key": (
        "def model(x):\n try: return x * library.d['k']\n except KeyError: return x * 2",
        "d = {@@}",
        "",
        "'k': 3",
    ),
    "a new variable": (CALL % "x * int(os.environ.get('K', 2))", "@@", "", "os.environ['K'] = '3'"),
    "a variable": (CALL % "x * int(os.getenv('K'))", "os.environ['K'] = @@", "'2'", "'3'"),
    "a constant result": (
        CALL % "x * library.k()",
        "K = @@\n@torch.compiler.assume_constant_result\ndef k(): return K",
        "2",
        "3",
    ),
    "which objects are one": (
        CALL % "x * (2 if library.a is library.b else 3)",
        "a = object(); b = @@",
        "object()",
        "a",
    ),
    "a custom gradient": (
        "class F(torch.autograd.Function):\n"
        " forward = staticmethod(lambda ctx, x: x * 2)\n"
        " backward = staticmethod(lambda ctx, g: g * @@)\n"
        + MODULE % ("", "F.apply(x * self.w)")
        + "model.w = nn.Parameter(torch.ones(()))",
        "",
        "2",
        "3",
    ),
}
MAKER = "def make(k):\n class C:\n  def f(self): return %s\n return C\n"
# Dynamo has no guard on any of these. Each has a factor, a library, and perhaps the two texts.
UNGUARDED = {
    "a base's value": ("D().f()", "class C: k = [@@]\nclass D(C):\n def f(s): return super().k[0]"),
    "a base's private value": (
        "D().f()",
        "class C: _k = @@\nclass D(C):\n def f(self): return super()._k",
    ),
    "a metaclass's value": ("C._k", "class M(type): _k = @@\nclass C(metaclass=M): pass"),
    "a method's closure": ("C().f()", MAKER % "k" + "C = make(@@)"),
    "a class in a closure": ("C().f()", MAKER % "k._k" + "class D: _k = @@\nC = make(D)"),
    "a module in a closure": (
        "C().f()",
        MAKER % "k.K" + "import library\nK = @@\nC = make(library)",
    ),
    "a method's default": ("C().k", "class C:\n def __init__(s, d={'k': @@}): s.k = d['k']"),
    "an annotation": ("f.__annotations__['a']", "def f(a: @@): pass"),
    "a function's new attribute": (
        "g()",
        "def f(): pass\ndef g(): return getattr(f, 'k', 2)\n@@",
        *("", "f.k = 3"),
    ),
    "torch's new attribute": (
        "f()",
        "def f(): return getattr(torch, 'mine', 2)\n@@",
        *("", "torch.mine = 3"),
    ),
    "a new builtin": ("f()", "import builtins\nbuiltins.mine = @@\ndef f(): return mine"),
    "a field": (
        "f()",
        "@dataclasses.dataclass(init=False, eq=False)\nclass C: @@\n"
        "o = C()\ndef f(): return len(dataclasses.fields(o))",
        *("a: int", "a: int; b: int"),
    ),
    "a virtual subclass": (
        "f()",
        "class A(abc.ABC): pass\ndef f(): return 2 + isinstance(1, A)\n@@",
        *("", "A.register(int)"),
    ),
    "what a metaclass checks": (
        "f()",
        "class M(type):\n def __instancecheck__(c, o): return K\nclass A(metaclass=M): pass\n"
        "class B: pass\nK, o = @@, B()\ndef f(): return 2 + isinstance(o, A)",
        *("False", "True"),
    ),
    "a class's item": ("C[0]", "K = @@\nclass C:\n def __class_getitem__(c, k): return K"),
    "a member's attribute": (
        "E(1).k",
        "K = @@\nclass E(enum.Enum):\n A = 1\n def __init__(self, v): self.k = K",
    ),
}
EDITS |= {
    name: (CALL % f"x * library.{factor}", library, *(texts or "23"))
    for name, (factor, library, *texts) in UNGUARDED.items()
}
QUICK = ("the function", "a library's global", "a version", "a module's operator", "a hook")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in EDITS]
)
def test_an_edit_between_two_starts_gives_the_new_result(start, traces, monkeypatch, log, name):
    program, library, before, after = EDITS[name]
    monkeypatch.setenv("K", "")
    monkeypatch.delenv("K")
    for module in (torch, builtins):  # so that it is removed afterwards
        monkeypatch.setitem(vars(module), "mine", None)
        del module.mine
    for edit, is_warm in ((before, False), (before, True), (after, False)):
        model = start(program.replace("@@", edit), library.replace("@@", edit))
        eager, x = copy.deepcopy(model), randn(4)
        if list(getattr(model, "parameters", list)()):
            agree(braze.compile(model), eager, x)
        else:
            torch.testing.assert_close(braze.compile(model)(x), eager(x))
        assert not (traces and is_warm) or torch.__version__ < "2.14", log.getvalue()


@skips_dynamo
def test_a_new_version_of_a_traced_library_is_traced(start, traces, log):
    for version in ("1.0", "1.1"):
        model = start(CALL % "library.f(x)", f"__version__ = '{version}'\ndef f(x): return x * 2")
        agree(braze.compile(model), model, randn(4))
        assert traces
    assert "G['library'] has changed" in log.getvalue()


@pytest.mark.slow
@skips_dynamo
def test_an_edited_rule_of_a_custom_op_gives_the_new_gradient(start, traces):
    library = """
@torch.library.custom_op("starts::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor: return x * 2
double.register_fake(lambda x: torch.empty_like(x))
double.register_autograd(lambda ctx, g: g * %d)
"""
    for factor, expected in ((2, 1), (2, 0), (3, 1)):
        x = randn(4, grad=True)
        braze.compile(start(CALL % "library.double(x)", library % factor))(x).sum().backward()
        assert (x.grad.tolist(), len(traces)) == ([factor] * 4, expected)


DOUBTS = {
    "x * (x._base is None)": "the base of a view",
    "x * len(importlib.metadata.version('torch'))": "may have called version",
    "(x * 2, id(library.layer))": "keeps the id of an object",
    "x * library.k(library.layer)": "assumed to be constant",
    "library.whole(x)": "a graph of it is not",
}


@pytest.mark.slow
@pytest.mark.parametrize("expression", DOUBTS)
@skips_dynamo
def test_a_doubt_is_logged_and_the_function_is_traced(start, traces, log, expression):
    library = (
        "layer = nn.Tanh()\n"
        "k = torch.compiler.assume_constant_result(lambda layer: 2)\n"
        "@torch.compiler.allow_in_graph\ndef whole(x): return x * 2"
    )
    for _ in range(2):
        agree(braze.compile(model := start(CALL % expression, library)), model, randn(4))
        assert traces
    assert DOUBTS[expression] in log.getvalue()


@skips_dynamo
def test_options_and_torchs_state_are_part_of_the_key(start, traces):
    def is_traced(**settings):
        braze.compile(start(CALL % "x * 2"), **settings)(randn(4))
        return bool(traces)

    assert (is_traced(), is_traced()) == (True, False)
    assert is_traced(options={"eager_random": True})
    with torch.no_grad():
        assert is_traced()
    with torch.compiler.config.patch(force_disable_caches=True):
        assert (is_traced(), is_traced()) == (True, True)


@skips_dynamo
def test_a_call_with_overlapping_inputs_still_runs_uncompiled(start, traces):
    for _ in range(2):
        model = start("def model(x, y): return x.add_(1) + y")
        (compiled := braze.compile(model))(randn(4), randn(4))
    x = randn(4)
    twin = x.clone()
    with pytest.warns(UserWarning, match="overlap"):
        torch.testing.assert_close(compiled(x, x.detach()), model(twin, twin.detach()))
    assert not traces


@skips_dynamo
def test_a_graph_that_has_left_the_cache_is_traced_again(start, traces, log):
    for _ in range(2):
        agree(braze.compile(model := start(CALL % "x * 2")), model, randn(4))
        assert traces
        for path in cache.current().folder.glob("*.graph"):
            path.unlink()
    assert "has left the cache" in log.getvalue()


@pytest.mark.parametrize(
    "path", ["torch._dynamo.convert_frame.DynamoOutput", "torch._dynamo.guards.ShapeCodeParts"]
)
def test_a_missing_private_name_costs_only_the_trace(start, traces, path):
    for _ in range(2):
        with hidden(path):
            agree(braze.compile(model := start(CALL % "x * 2")), model, randn(4))
        assert traces


def test_a_module_keeps_its_type_attributes_and_keys(start):
    model = start(NETWORK)
    model.note, keys = "mine", list(model.state_dict())
    compiled = braze.compile(model)
    assert (type(compiled), compiled.note) == (nn.Sequential, "mine")
    assert list(compiled.state_dict()) == keys


def test_it_takes_the_arguments_of_torch_compile(traces):
    def double(x):
        return x * 2

    x = randn(4)
    torch.testing.assert_close(braze.compile(disable=True)(double)(x), x * 2)
    assert not traces
    torch.testing.assert_close(braze.compile(mode="default", backend="braze")(double)(x), x * 2)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        braze.compile(lambda x: print(x), fullgraph=True)(x)
    with pytest.raises(OptionError, match="no other backend"):
        braze.compile(double, backend="eager")
    with pytest.raises(OptionError, match="eager_random"):
        braze.compile(double, options={"eager_randm": True})


@pytest.mark.parametrize("program", ["model = nn.Sequential(nn.Tanh())", CALL % "x.tanh()"])
def test_explain_takes_it_with_its_options(start, program):
    compiled = braze.compile(start(program), options={"eager_random": True})
    compiled(x := randn(4))
    report = braze.explain(compiled, x)
    assert (len(report.graphs), report.options.eager_random) == (1, True)
    torch.testing.assert_close(compiled(x), x.tanh())


SCRIPT = """
import sys, torch, braze, transformers
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=1,
    num_attention_heads=2, hidden_act=sys.argv[2],
)
model = transformers.LlamaForCausalLM(config).to(sys.argv[1])
ids = torch.randint(50, (2, 8), device=sys.argv[1])
losses = [model(ids, labels=ids).loss, braze.compile(model)(ids, labels=ids).loss]
torch.testing.assert_close(*losses)
torch.testing.assert_close(*(torch.autograd.grad(x, list(model.parameters())) for x in losses))
print(torch._dynamo.utils.counters["stats"]["unique_graphs"], "braze.cold" in sys.modules)
"""


@pytest.mark.slow_on_cpu
@skips_dynamo
def test_another_process_traces_nothing_of_a_real_model(native, tmp_path):
    pytest.importorskip("transformers")
    (script := tmp_path / "script.py").write_text(SCRIPT)

    def graphs(activation):
        command = (sys.executable, script, str(native.device), activation)
        done = subprocess.run(command, env=os.environ, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    assert [graphs(x) for x in ("silu", "silu", "gelu")] == [
        ["1", "True"],
        ["0", "False"],
        ["1", "True"],
    ]
