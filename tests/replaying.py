"""Counts recordings and replays of CUDA graphs, on a GPU or on the mock driver."""

import contextlib
import gc
import threading
from dataclasses import dataclass

import mock_driver
import pytest
import torch
from harness import Engine
from torch.testing import assert_close

from braze.explain.report import Report
from braze.runtime import loader

STEADY = 8  # calls, after which a loop is recorded

on_gpu = pytest.mark.parametrize(
    "gpu", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
on_mock = pytest.mark.parametrize("gpu", ["mock"], indirect=True)


@dataclass
class Counts:
    recorded: int = 0
    kept: int = 0
    replayed: int = 0


class Gpu:
    def __init__(self, engine, driver=None):
        self.engine, self.driver, self.device, self.graphs = engine, driver, engine.device, []

    def compile(self, fn, **settings):
        return self.engine.compile(fn, self.graphs, **settings)

    def randn(self, *shape, grad=False, dtype=torch.float32):
        return (torch.randn(shape) / 4).to(self.device, dtype).requires_grad_(grad)

    def report(self):
        return Report.of(self.graphs)

    @contextlib.contextmanager
    def counting(self):
        """Gives what changed within the block, once that ends."""
        counts, before = Counts(), loader._native.count_graphs()
        yield counts
        changes = (b - a for a, b in zip(before, loader._native.count_graphs(), strict=True))
        counts.recorded, counts.kept, counts.replayed = changes

    def settle(self, call, replays=1):
        """Calls until each call is just so many replays."""
        for _ in range(STEADY):
            call()
        with self.counting() as counts:
            for _ in range(4):
                call()
        assert (counts.recorded, counts.replayed) == (0, 4 * replays)

    @contextlib.contextmanager
    def new_stream(self):
        if self.driver:
            self.driver.thread.stream = threading.get_ident()
            yield
            self.driver.thread.stream = 0
        else:
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with stream:
                yield
            stream.synchronize()


@pytest.fixture(params=["mock", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch, tmp_path_factory):
    gc.collect()  # so that no graph of an earlier test goes during this one
    if request.param == "cuda":
        return Gpu(Engine("cuda"))
    return Gpu(Engine("c"), mock_driver.install(monkeypatch, tmp_path_factory.getbasetemp()))


def close(got, want):
    assert_close(got, want, rtol=1e-4, atol=1e-4)


def chain(x, w):
    for _ in range(4):
        x = torch.tanh(x @ w + 0.5)
    return x
