"""The distributions are complete, and an installed braze works away from the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = ("src", "pyproject.toml", "setup.py", "MANIFEST.in", "README.md")
BUILT = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")

# Only the entry point can bring braze in, and it has to be the installed copy's.
PROGRAM = """
import importlib.metadata, os, sys, torch

def fn(x):
    return (x * 2).softmax(-1)

site = os.environ["PYTHONPATH"]
(entry,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="braze")
assert str(entry.dist.locate_file("")) == site
x = torch.randn(5, 33)
torch.testing.assert_close(torch.compile(fn, backend="braze")(x), fn(x))
for name in ("braze", "braze.runtime._native"):
    assert sys.modules[name].__file__.startswith(site), sys.modules[name]
"""

# The frame cache reads bytecode, which each version of Python has its own of.
TOUR = """
import sys, torch, braze

torch.manual_seed(0)
model, x = torch.nn.TransformerEncoderLayer(32, 2, 64, 0.0), torch.randn(20, 3, 32)
weights, loss = list(model.parameters()), lambda x: (model(x) * x).sum()
got, want = (torch.autograd.grad(f(x), weights) for f in (braze.compile(loss), loss))
torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
assert ("braze.pipeline" in sys.modules) == (sys.argv[1] == "cold")
assert "graph" in str(braze.explain(model, x))
packaged = braze.load(braze.package(torch.export.export(model.eval(), (x,)), "model.braze"))
torch.testing.assert_close(packaged(x), model(x), rtol=1e-4, atol=1e-4)
"""


def run(*command, cwd, **variables):
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "CC")}
    return subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, check=False
    )


def succeed(*command, cwd, **variables):
    done = run(*command, cwd=cwd, **variables)
    assert done.returncode == 0, done.stdout + done.stderr


def install(what, folder, **variables):
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir")
    succeed(*pip, "--target", folder / "site", what, cwd=folder, **variables)
    return folder / "site"


def assert_compiles(site, folder, python=sys.executable, **variables):
    cache = folder / "cache"
    variables |= {"PYTHONPATH": site, "BRAZE_CACHE_DIR": cache}
    succeed(python, "-c", PROGRAM, cwd=folder, **variables)
    assert list(cache.rglob("*.so")), "no kernel was built"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of the sources, with nothing built."""
    folder = tmp_path_factory.mktemp("project")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=BUILT)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def dist(project, tmp_path_factory):
    """The sdist, and the wheel that was built from it."""
    folder = tmp_path_factory.mktemp("dist")
    succeed(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=project)
    return folder


@pytest.fixture(scope="module")
def site(dist, tmp_path_factory):
    (wheel,) = dist.glob("*.whl")
    return install(wheel, tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def no_compiler(tmp_path):
    """A PATH with only what git needs."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("git", "sh", "uname"):
        (folder / name).symlink_to(shutil.which(name))
    return folder


def test_the_distributions_hold_every_source_file(project, dist):
    package = project / "src" / "braze"
    files = {str(f.relative_to(package.parent)) for f in package.rglob("*") if f.is_file()}
    assert {"braze/py.typed", "braze/targets/cpu/prelude/math.h"} <= files

    (sdist,), (wheel,) = dist.glob("*.tar.gz"), dist.glob("*.whl")
    with tarfile.open(sdist) as archive:
        assert files <= {name.partition("/src/")[2] for name in archive.getnames()}
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == files | {"braze/runtime/_native.abi3.so"}
    assert "-cp311-abi3-" in wheel.name


def test_the_wheel_runs_through_the_entry_point(site, tmp_path):
    assert_compiles(site, tmp_path)


def test_with_no_compiler_the_error_says_how_to_get_one(site, no_compiler, tmp_path):
    program = "import sys; sys.modules['ziglang'] = None" + PROGRAM
    variables = {"PATH": no_compiler, "PYTHONPATH": site, "BRAZE_CACHE_DIR": tmp_path / "cache"}
    done = run(sys.executable, "-c", program, cwd=tmp_path, **variables)
    assert done.returncode != 0
    assert "Install gcc or clang" in done.stderr
    assert "pip install 'torch-braze[cc]'" in done.stderr


@pytest.mark.slow
@pytest.mark.network
def test_a_git_url_installs_and_runs_with_no_system_compiler(project, no_compiler, tmp_path):
    """pip has to fetch ziglang to build the executor. The `cc` extra's builds the kernels."""
    repository = shutil.copytree(project, tmp_path / "repository", ignore=BUILT)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (("init",), ("add", "."), (*identity, "commit", "--no-gpg-sign", "-m", "Add")):
        succeed("git", *words, cwd=repository)
    site = install(f"git+{repository.as_uri()}", tmp_path, PATH=no_compiler)
    assert_compiles(site, tmp_path, PATH=no_compiler)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("python", ["python3.11", "python3.13"])
def test_the_wheel_runs_in_a_new_environment_with_no_compiler(python, dist, no_compiler, tmp_path):
    """It gets only the declared dependencies, which take some gigabytes."""
    if shutil.which(python) is None:
        pytest.skip(f"needs {python} on the PATH")
    (wheel,), folder = dist.glob("*.whl"), tmp_path / "venv"
    succeed(python, "-m", "venv", folder, cwd=tmp_path)
    try:
        pip = (folder / "bin/python", "-m", "pip", "install", "--no-compile")
        succeed(*pip, f"{wheel}[cc]", cwd=tmp_path, PATH=no_compiler)
        site = folder / "lib" / python / "site-packages"
        assert_compiles(site, tmp_path, python=pip[0], PATH=no_compiler)
        (tmp_path / "tour.py").write_text(TOUR)
        variables = {"PATH": no_compiler, "BRAZE_CACHE_DIR": tmp_path / "cache"}
        for start in ("cold", "warm"):
            succeed(pip[0], "tour.py", start, cwd=tmp_path, **variables)
    finally:
        shutil.rmtree(folder)
