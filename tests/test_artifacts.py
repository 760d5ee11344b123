"""`torch.compiler.save_cache_artifacts` and `load_cache_artifacts` carry the cache's entries."""

import subprocess
import sys
import time

import pytest
import torch
from harness import randn
from hiding import hidden
from torch.compiler._cache import CacheArtifactManager

from braze import cold
from braze.build import bundles, cache, jobs
from braze.frontend.caching import artifacts


@pytest.fixture
def move_to(tmp_path, monkeypatch):
    """Goes on as a new process would, on a machine whose caches are empty."""

    def move_to(machine):
        monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path / machine / "braze"))
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / machine / "torch"))
        monkeypatch.setattr(cache, "_used", set())
        torch._dynamo.reset()
        CacheArtifactManager.clear()

    monkeypatch.setattr(jobs, "_jobs", started := {})
    monkeypatch.setattr(jobs, "started", started.values())
    move_to("first")
    yield move_to
    CacheArtifactManager.clear()


def layer(x, w):
    return (x @ w).softmax(-1) * x


def test_graphs_and_kernels_travel_on_from_a_warm_start_too(native, move_to, monkeypatch):
    args = randn(4, 6), randn(6, 6, grad=True)
    native.compile(layer)(*native.copies(args))  # which needs none of the backward's kernels yet
    for machine in ("second", "third"):
        saved, _ = torch.compiler.save_cache_artifacts()
        monkeypatch.setattr(cold, "compile_module", lambda *a, **k: pytest.fail("it traced"))
        monkeypatch.setattr(cache.Cache, "write", lambda *args: pytest.fail("it built a kernel"))
        move_to(machine)
        torch.compiler.load_cache_artifacts(saved)
        native.agree(native.compile(layer), layer, args)
        assert not artifacts.loaded()


def carried(move_to, damage=lambda path: None):
    """The cache of another machine, once it has loaded what is saved here."""
    saved, _ = torch.compiler.save_cache_artifacts()
    move_to("second")
    torch.compiler.load_cache_artifacts(saved)
    for path in artifacts.loaded():
        damage(path)
    bundles.adopt_loaded()
    return cache.current()


def test_only_what_this_process_has_used_is_saved(move_to):
    for key in ("read", "unused"):
        cache.current().write(key, ".choice", b"1")
    move_to("first")
    assert torch.compiler.save_cache_artifacts() is None
    cache.current().read("read", ".choice")
    jobs.start("slow", ".so", lambda: time.sleep(0.1) or b"kernel")
    jobs.start("broken", ".so", lambda: 1 / 0)
    there = carried(move_to)
    assert (there.read("read", ".choice"), there.read("slow", ".so")) == (b"1", b"kernel")
    assert len(there.entries()) == 2


def test_a_damaged_entry_is_dropped(move_to):
    cache.current().write("key", ".choice", b"12")
    assert not carried(move_to, lambda path: path.write_bytes(path.read_bytes()[:-1])).entries()


def test_an_entry_that_others_may_write_is_refused(move_to):
    cache.current().write("key", ".choice", b"1")
    with pytest.warns(UserWarning, match="another user"):
        assert not carried(move_to, lambda path: path.chmod(0o666)).entries()


def test_what_inductor_saves_of_a_single_graph_holds_nothing_of_brazes(move_to):
    cache.current().write("key", ".choice", b"1")
    with CacheArtifactManager.with_fresh_cache():
        assert torch.compiler.save_cache_artifacts() is None


def test_a_torch_without_the_folder_still_compiles(cpu, log):
    with hidden("torch._functorch._aot_autograd.autograd_cache.AOTAutogradCache"):
        cpu.agree(cpu.compile(torch.sin), torch.sin, (randn(3),))
    assert "does without load_cache_artifacts" in log.getvalue()


PROGRAM = """
import pathlib, sys, torch

file = pathlib.Path(sys.argv[1])
if file.exists():
    assert torch.compiler.load_cache_artifacts(file.read_bytes()) and "braze" not in sys.modules
fn, x = lambda x: (x @ x).softmax(-1), torch.randn(32, 32)
torch.testing.assert_close(torch.compile(fn, backend="braze", mode="max-autotune")(x), fn(x))
assert ("braze.pipeline" in sys.modules) != file.exists()
file.write_bytes(torch.compiler.save_cache_artifacts()[0])
"""


@pytest.mark.slow
def test_a_program_loads_them_before_braze_is_imported(move_to, tmp_path):
    names = []
    for machine in ("first", "second"):
        move_to(machine)
        command = (sys.executable, "-c", PROGRAM, tmp_path / "saved")
        subprocess.run(command, check=True, umask=0o022)
        names.append(sorted(entry.path.name for entry in cache.current().entries()))
    assert names[0] == names[1]
    assert {name.rpartition(".")[2] for name in names[1]} >= {"graph", "so", "choice"}
