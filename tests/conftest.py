import gc
import io
import logging
import os
import sys

import pytest
import torch
from harness import Engine

ENGINES = ["c", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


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
    yield from _checked(request.param)


@pytest.fixture(params=ENGINES[1:])
def gpu(request):
    """For what only the Triton printer does."""
    yield from _checked(request.param)


def _checked(name):
    yield Engine(name)
    errors = getattr(sys.modules.get("interpreter"), "errors", [])
    if errors:
        first = errors[0]
        errors.clear()
        raise first


@pytest.fixture(params=["c", ENGINES[-1]])
def native(request):
    """For tests that are too large for the interpreter, or that do not depend on the printer."""
    return Engine(request.param)


@pytest.fixture
def cpu():
    return Engine("c")


@pytest.fixture
def mkldnn():
    """The CPU's backend, whose precisions are put back afterwards: monkeypatch cannot do that."""
    backend = torch.backends.mkldnn
    before = backend.conv.fp32_precision, backend.matmul.fp32_precision
    yield backend
    backend.conv.fp32_precision, backend.matmul.fp32_precision = before


@pytest.fixture
def log():
    """Its `getvalue()` gives all that braze has logged."""
    logger, handler = logging.getLogger("braze"), logging.StreamHandler(io.StringIO())
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield handler.stream
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)
