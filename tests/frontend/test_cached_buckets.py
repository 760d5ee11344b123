"""The graphs that DDP cuts a model into are cached, each by itself."""

import copy

import pytest
import torch
import torch.distributed as dist
from harness import randn
from torch import nn


@pytest.fixture
def hits(cpu, log, tmp_path, monkeypatch):
    """Trains a model anew under DDP, compares it with eager, and counts the cached graphs."""
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def hits(model, rows=(4,), **settings):
        torch._dynamo.reset()
        eager, before = copy.deepcopy(model), len(log.getvalue())
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-5)
        compiled = cpu.compile(wrapped, fullgraph=False, **settings)
        for x in (randn(n, 6, dtype=model.a.weight.dtype) for n in rows):
            torch.testing.assert_close(*(results := (compiled(x), eager(x))))
            if torch.is_grad_enabled():
                sum(y.square().sum() for y in results).backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, eager)))
        torch.testing.assert_close(model.state_dict(), eager.state_dict())
        return log.getvalue()[before:].count("graph taken from the cache")

    yield hits
    dist.destroy_process_group()


class Chain(nn.Module):
    def __init__(self, middle=torch.tanh):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(6, 6, bias=False) for _ in range(3))
        self.middle = middle

    def forward(self, x):
        return self.c(self.middle(self.b(self.a(x).sin())))


def test_only_the_bucket_that_has_changed_is_traced(hits):
    assert [hits(Chain(middle)) for middle in (torch.tanh, torch.tanh, torch.cos)] == [0, 3, 2]


@pytest.mark.slow
def test_dynamic_sizes(hits):
    assert [hits(Chain(), rows, dynamic=True) for rows in ((4, 9), (5, 3))] == [0, 3]


@pytest.mark.slow
def test_buffers_views_and_a_frozen_stretch_may_cross_buckets(hits):
    class Mixed(Chain):
        def forward(self, x):
            y = self.middle(self.a(x))
            row = y[0]
            with torch.no_grad():
                scale = self.c(self.b(x)).sigmoid()
            return self.c(self.b(y).tanh_()) * scale + row

    first, second = (hits(Mixed(nn.BatchNorm1d(6)).double(), (16,)) for _ in range(2))
    assert first == 0 and second >= 3


@pytest.mark.slow
def test_inference(hits):
    with torch.no_grad():
        assert [hits(Chain(), (4, 4)) for _ in range(2)] == [0, 3]


@pytest.mark.slow
def test_buckets_on_either_side_of_a_corrected_layout_are_traced(hits):
    def middle(x):
        """Its fake kernel keeps the transposed layout, and its real one does not."""
        return 2 ** x.t().contiguous().t()

    assert [hits(Chain(middle)) for _ in range(2)] == [0, 1]
