"""`braze.compile(background=True)`: no call waits for a kernel, unless it must."""

import copy
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import braze
from braze.build import jobs

UNCOMPILED = "this call runs uncompiled"


@pytest.fixture
def finish(tmp_path, monkeypatch):
    """Until this is called, a build that only the background would take up stays unfinished."""
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    gate, work = threading.Event(), jobs._work
    monkeypatch.setattr(jobs, "_work", lambda: gate.wait() and work())

    def finish():
        gate.set()
        while jobs.busy():
            time.sleep(0.01)

    while jobs.busy():
        time.sleep(0.01)
    yield finish
    finish()


def test_calls_run_uncompiled_until_the_kernels_are_built(native, finish, log):
    eager = nn.Sequential(nn.LayerNorm(6), nn.GELU()).to(native.device)
    model = braze.compile(copy.deepcopy(eager), background=True)
    xs = [randn(8, 6).to(native.device) for _ in range(3)]
    early = [model(x) for x in xs[:2]]
    assert log.getvalue().count(UNCOMPILED) == 2 and jobs.busy()
    finish()
    late = model(xs[2])
    assert log.getvalue().count(UNCOMPILED) == 2 and "Compiled" in late.grad_fn.name()
    results = torch.stack([*early, late]), torch.stack([eager(x) for x in xs])
    torch.testing.assert_close(*results)
    sum(y.square().sum() for y in results).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, eager)))


@pytest.mark.slow
def test_a_norm_that_updates_its_statistics_can_be_called_twice_before_the_backward(finish):
    eager, x = nn.Sequential(nn.BatchNorm1d(6), nn.GELU()), randn(8, 6)
    for each in (model := braze.compile(copy.deepcopy(eager), background=True), eager):
        first = each(x)
        finish()
        (first * each(x + 1)).sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, eager)))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_mask_again(finish, log, is_reentrant):
    compiled = braze.compile(lambda x: F.dropout(x.exp()), background=True)
    y = checkpoint(compiled, x := randn(64, grad=True), use_reentrant=is_reentrant)
    finish()
    y.sum().backward()
    torch.testing.assert_close(x.grad, y.detach())
    assert UNCOMPILED not in log.getvalue()


@pytest.mark.slow
def test_inference_mode_does_not_wait_but_control_flow_does(finish, log):
    def branching(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    with torch.inference_mode():
        for fn in (lambda x: x.tanh() * 2, branching):
            torch.testing.assert_close(braze.compile(fn, background=True)(x := randn(4)), fn(x))
    assert log.getvalue().count(UNCOMPILED) == 1 and "since it calls cond" in log.getvalue()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.14", reason="it traces in each start")
def test_a_later_start_is_compiled_at_once(finish, log):
    def fn(x):
        return x.tanh() * 3

    for _ in range(2):
        torch._dynamo.reset()
        torch.testing.assert_close(braze.compile(fn, background=True)(x := randn(4)), fn(x))
        finish()
    assert log.getvalue().count(UNCOMPILED) == 1 and "with no tracing" in log.getvalue()
