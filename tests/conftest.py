import dataclasses
import gc
import io
import logging
import os
import sys

import pytest
import torch
from harness import Engine, InterpretedHopper

from braze.targets.gpu.target import GpuTarget

ENGINES = ["c", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--aarch64", action="store_true", help="emulate that for the C engine")


@pytest.hookimpl(tryfirst=True)  # before `-m slow` selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow_on_cpu") and not item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.slow)
    if not config.getoption("slow"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_configure():
    """Tracing makes many objects, and with the default thresholds collecting takes a tenth."""
    gc.set_threshold(50_000, 10, 10)


def pytest_collection_finish():
    gc.freeze()  # what the test modules imported


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Every run builds its kernels afresh, unless BRAZE_CACHE_DIR says otherwise."""
    os.environ.setdefault("BRAZE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    os.environ.setdefault("BRAZE_DEBUG_DIR", str(tmp_path_factory.mktemp("debug")))
    os.environ.setdefault("BRAZE_VERIFY", "1")
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # the flight recorder keeps compiled functions alive
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()
    # In torch 2.11, threads that share a function with `dynamic=True` can leave this off.
    torch._dynamo.config.assume_static_by_default = True


@pytest.fixture(params=ENGINES)
def engine(request):
    """Runs a test through each code generator."""
    return _engine(request, request.param)


@pytest.fixture(params=ENGINES[1:])
def gpu(request):
    """For what only the Triton printer does."""
    return _engine(request, request.param)


@pytest.fixture
def hopper(gpu):
    """For the largest tiles, and specialised warps."""
    if gpu.name == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")
    return gpu if gpu.name == "cuda" else InterpretedHopper(gpu.name)


def _engine(request, name):
    if name != "c" or not request.config.getoption("aarch64"):
        return Engine(name)
    from emulation import Emulated

    return Emulated()


@pytest.fixture(autouse=True)
def launches_succeed():
    """What goes wrong in a kernel that Python runs cannot be raised through the executor."""
    yield
    for name in ("interpreter", "emulation"):
        if errors := getattr(sys.modules.get(name), "errors", []):
            first = errors[0]
            errors.clear()
            raise first


@pytest.fixture(params=["c", ENGINES[-1]])
def native(request):
    """For tests that are too large for the interpreter, or that do not depend on the printer."""
    return _engine(request, request.param)


@pytest.fixture
def cpu(request):
    return _engine(request, "c")


@pytest.fixture
def mkldnn():
    """The CPU's backend, whose precisions are put back afterwards: monkeypatch cannot do that."""
    backend = torch.backends.mkldnn
    before = backend.conv.fp32_precision, backend.matmul.fp32_precision
    yield backend
    backend.conv.fp32_precision, backend.matmul.fp32_precision = before


@pytest.fixture
def small_results_count_as_large(monkeypatch):
    """So that a GPU's epilogues reduce them, or read them in pairs."""
    traits = dataclasses.replace(GpuTarget.traits, least_reduced_bytes=0)
    monkeypatch.setattr(GpuTarget, "traits", traits)


@pytest.fixture
def tf32():
    """Products on a GPU may use TF32."""
    backend = torch.backends.cuda.matmul
    before, backend.fp32_precision = backend.fp32_precision, "tf32"
    yield
    backend.fp32_precision = before


@pytest.fixture
def untuned_library(monkeypatch):
    """The backward pass of a CPU's attention is chosen as on a processor that is not Intel's."""
    rule = "braze.lower.attention.blocked_gradients.has_tuned_library"
    monkeypatch.setattr(rule, lambda device: False)


@pytest.fixture
def log():
    """Its `getvalue()` gives all that braze has logged."""
    logger, handler = logging.getLogger("braze"), logging.StreamHandler(io.StringIO())
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield handler.stream
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)
