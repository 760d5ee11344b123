"""A later torch may lack a private name, or give a function of its C shim other arguments."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import LIBRARY_PRODUCTS, randn
from hiding import hidden

import braze
from braze import cli
from braze.backend import braze as backend
from braze.commands import doctor
from braze.frontend import private
from braze.frontend.tracing import autograd, traced
from braze.lower.calls import LIBRARY
from braze.runtime import shim

SOURCE = Path(braze.__file__).parent


def layer(x, w):
    x.add_(1)
    return F.gelu(x @ w).sum(1)


def check(kinds=("plain", "dynamic", "training")):
    """Twice each, so that whatever was stored is taken again."""
    for kind in (*kinds, *kinds):
        torch._dynamo.reset()
        x, w = randn(4, 6), randn(6, 6, grad=kind == "training")
        compiled = torch.compile(layer, backend=backend, dynamic=kind == "dynamic", fullgraph=True)
        got, want = compiled(x.clone(), w), layer(x, w)
        torch.testing.assert_close(got, want)
        if w.requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in (got, want)))


READ_WHILE_COMPILING = {
    "plain": (
        "torch._C._get_nnpack_enabled",
        "torch._C._dispatch_dump",
        "torch._C._dynamo.guards.GlobalStateGuard",
        "torch.library._impls",
        "torch.autograd.forward_ad._current_level",
        "torch._subclasses.FakeTensor",
        "torch._dynamo.config.caching_precompile",
    ),
    "dynamic": ("torch._functorch._aot_autograd.runtime_wrappers",),
    "training": (
        *(f"torch._functorch.config.{name}" for name in {**autograd._SETTINGS, **traced._BUNDLING}),
        "torch._functorch._aot_autograd.autograd_cache.autograd_cache_key",
        "torch._dynamo.utils.counters",
        "torch._guards.tracing",
    ),
}


@pytest.mark.parametrize(
    ("kind", "path"), [(kind, x) for kind, paths in READ_WHILE_COMPILING.items() for x in paths]
)
def test_a_missing_name_costs_no_compile_and_is_logged(log, kind, path):
    with hidden(path), torch.compiler.config.patch(cache_key_tag=path):
        check([kind])
    assert path.rpartition(".")[2] in log.getvalue()


def found_on_import():
    sources = "".join(path.read_text() for path in SOURCE.glob("frontend/**/*.py"))
    return sorted(set(re.findall(r'private\.find\(\s*"([\w.]+)"', sources)))


PROGRAM = """
import contextlib, sys, torch._dynamo
from hiding import hidden

with contextlib.ExitStack() as stack:
    for path in sys.argv[1:]:
        stack.enter_context(hidden(path))
    from test_next_torch import check
    check()
"""


@pytest.mark.parametrize(
    "paths",
    [found_on_import(), *(pytest.param([x], marks=pytest.mark.slow) for x in found_on_import())],
    ids=lambda paths: "all" if len(paths) > 1 else paths[0],
)
def test_a_name_that_is_missing_on_import_costs_no_compile(paths, tmp_path):
    search = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    variables = {"PYTHONPATH": search, "BRAZE_CACHE_DIR": str(tmp_path)}
    command = (sys.executable, "-c", PROGRAM, *paths)
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_graph_that_cannot_do_without_a_name_is_told_which():
    absent = private.find("torch._C._no_such_name")
    assert not isinstance(torch.ones(1), absent)
    with pytest.raises(braze.BrazeError, match=r"needs torch\._C\._no_such_name, which torch"):
        absent()


def test_a_mistake_of_brazes_own_is_not_taken_for_a_missing_name():
    with pytest.raises(AttributeError), private.optional("anything"):
        private.require(braze.Options(), "no_such_option")


def test_the_signatures_are_those_of_torchs_headers():
    folder = Path(torch.__file__).parent / "include/torch/csrc/inductor/aoti_torch/generated"
    headers = "".join((folder / f"c_shim_{kind}.h").read_text() for kind in ("cpu", "cuda"))
    declared = dict(re.findall(r"aoti_torch_(?:cpu|cuda)_(\w+)\((.*)\)", headers))
    # The forward op's schema has outgrown its function, so neither pass is called through the shim.
    jagged = {"_flash_attention_forward", "_flash_attention_backward"}
    for op in (into or op for op, into in LIBRARY.items() if not op.is_view):
        name = op.name().removeprefix("aten::").replace(".", "_")
        if op.name() in shim.SIGNATURES or name in declared.keys() - jagged:
            given = [x for x in declared[name].split(", ") if not x.endswith("_len_")]
            returned = sum(bool(re.search(r" ret\d+$", x)) for x in given)
            assert shim.SIGNATURES[op.name()] == (len(given) - returned, returned or 1), name


@pytest.mark.parametrize("has_grown", [False, True])
def test_an_op_whose_schema_has_grown_is_called_from_python(cpu, monkeypatch, log, has_grown):
    if has_grown:
        monkeypatch.setitem(shim.SIGNATURES, "aten::mm.out", (2, 1))
    compiled = cpu.compile(lambda a, b: a @ b, graphs := [], options=LIBRARY_PRODUCTS)
    cpu.agree(compiled, torch.mm, (randn(5, 4), randn(4, 3)))
    assert ("aoti_torch_cpu_mm_out" in graphs[0].program.functions) != has_grown
    assert ("changed its arguments" in log.getvalue()) == has_grown


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_doctor_says_when_a_release_is_newer_than_those_tested(monkeypatch, capsys, name):
    monkeypatch.setattr(doctor, "_kernel", lambda device: doctor.Finding("skipped"))
    monkeypatch.setattr(f"{name}.__version__", "9.0.0")
    assert cli.main(["doctor"]) == 0
    assert f"newer than {name} " in capsys.readouterr().out
