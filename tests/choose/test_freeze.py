"""`freeze` computes what depends on weights alone just once. Without it, nothing is kept."""

import gc
import weakref

import pytest
import torch
from harness import LIBRARY_PRODUCTS, randn
from torch import nn
from torch._inductor import config as inductor_config

import braze
from braze.hardware import host_cpu
from braze.runtime.frozen import Frozen

FROZEN = {"freeze": True}
LIMITS = {"rtol": 1e-4, "atol": 1e-4}


class Adapted(nn.Module):
    """A convolution, a norm, and a linear layer with a low-rank update."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 70, 3, padding=1), nn.BatchNorm2d(70)
        self.weight = nn.Parameter(randn(33, 70) / 8)
        self.up, self.down = nn.Parameter(randn(33, 2)), nn.Parameter(randn(2, 70))
        self.register_buffer("scale", randn(33, 1))

    def forward(self, x):
        y = self.norm(self.conv(x)).relu().permute(0, 2, 3, 1)
        return nn.functional.linear(y, (self.weight + self.up @ self.down) * self.scale)


@pytest.fixture
def setups(monkeypatch):
    """Weak references to what each setup made."""
    made, original = [], Frozen._set_up

    def counted(self, weights):
        made.append(weakref.ref((results := original(self, weights))[0]))
        return results

    monkeypatch.setattr(Frozen, "_set_up", counted)
    with torch.no_grad():
        yield made


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_depends_on_weights_alone_runs_once(native, setups, dynamic):
    model = Adapted().eval().to(native.device)
    calls = [(randn(2, 8, 5, 6),), (randn(3, 8, 7, 4) if dynamic else randn(2, 8, 5, 6),)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        report = native.matches_eager(
            model, *calls[0], then=calls[1:], options=FROZEN, dynamic=dynamic, **LIMITS
        )
    assert len(setups) == 1
    origins = [call.origin for call in report.library_calls]
    origins += (origin for kernel in report.kernels for origin in kernel.origins)
    assert not any(origin.op == "aten.mul.Tensor" for origin in origins)
    if native.device == "cpu" and host_cpu().features:
        convolution = next(k.source for k in report.kernels if "multiply" in k.source)
        assert "f32v panel[" not in convolution


@pytest.mark.parametrize("branches", [False, True], ids=["one pass", "AOTAutograd"])
@inductor_config.patch(freezing=True)
def test_inductors_switch_hides_no_weight(cpu, setups, branches):
    """Under it, Dynamo makes attributes of them, and of a module's other tensors."""

    def run(model, x):
        y = model(x) * model.plain.exp()
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)) if branches else y

    model, x, graphs = Adapted().eval(), randn(2, 8, 5, 6), []
    model.plain = randn(33)
    compiled = cpu.compile(run, graphs, options=FROZEN)
    for _ in range(2):
        torch.testing.assert_close(compiled(model, x), run(model, x), **LIMITS)
        model.plain.numpy()[:] -= 1
    assert len(setups) == 1
    ops = [origin.op for kernel in braze.Report.of(graphs).kernels for origin in kernel.origins]
    assert ops.count("aten.mul.Tensor") == 1 and "aten.exp.default" in ops
    model.scale.mul_(2)
    torch.testing.assert_close(compiled(model, x), run(model, x), **LIMITS)


def test_each_module_has_its_own_and_sees_a_new_state(setups):
    def run(model, x):
        return model(x)

    compiled, x = torch.compile(run, backend="braze", options=FROZEN), randn(2, 8, 5, 6)
    models = [Adapted().eval(), Adapted().eval()]
    compiled(models[0], x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for k in (0, 1, 0, 1):
            torch.testing.assert_close(compiled(models[k], x), models[k](x), **LIMITS)
        assert len(setups) == 2
        models[1].load_state_dict(Adapted().state_dict())
        torch.testing.assert_close(compiled(models[1], x), models[1](x), **LIMITS)
        models[1].weight.data = models[1].weight * 2
        torch.testing.assert_close(compiled(models[1], x), models[1](x), **LIMITS)
    del models[1]
    gc.collect()
    assert [made() is not None for made in setups] == [True, False, False, False]


def test_a_graph_from_the_cache_is_frozen_too(setups, log):
    model, x = Adapted().eval(), randn(2, 8, 5, 6)
    for _ in range(2):
        torch._dynamo.reset()
        got = torch.compile(model, backend="braze", options=FROZEN)(x)
    assert "taken from the cache" in log.getvalue() and len(setups) == 2
    torch.testing.assert_close(got, model(x), **LIMITS)


def test_results_state_and_random_numbers_stay_fresh(setups):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(randn(4, 4))
            self.register_buffer("count", torch.zeros(4, 4))

        def forward(self, cache):
            self.count += 1
            return self.weight * 2, self.count @ self.weight, torch.rand(4), cache @ cache + 1

    model, cache = Stateful(), randn(4, 4)
    torch._dynamo.mark_static_address(cache)
    compiled = torch.compile(model, backend="braze", options=FROZEN)
    first = compiled(cache)
    first[0].zero_()
    cache.data.add_(1)
    doubled, counted, drawn, squared = compiled(cache)
    assert not torch.equal(drawn, first[2])
    wanted = model.weight * 2, 2 * torch.ones(4, 4) @ model.weight, cache @ cache + 1
    torch.testing.assert_close((doubled, counted, squared), wanted)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_buffer_that_another_graph_writes_is_seen(mode):
    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4, 4))

        def forward(self, x):
            self.total += x
            torch._dynamo.graph_break()
            return x @ self.total.square()

    with mode():
        compiled, model = torch.compile(Memory(), backend="braze", options=FROZEN), Memory()
        for x in randn(2, 4, 4):
            torch.testing.assert_close(compiled(x), model(x))


def test_without_it_a_weight_that_changes_unnoticed_is_seen(setups):
    model, x = Adapted().eval(), randn(2, 8, 5, 6)
    compiled = torch.compile(model, backend="braze")
    compiled(x)
    for weight in (*model.parameters(), model.norm.running_var):
        weight.data.mul_(1.5)
    torch.testing.assert_close(compiled(x), model(x), **LIMITS)
    assert not setups


def test_it_can_be_profiled_and_checked(setups):
    model, x = Adapted().eval(), randn(2, 8, 5, 6)
    assert all(k.seconds for k in braze.explain(model, x, options=FROZEN, profile=True).kernels)
    checked = torch.compile(model, backend="braze", options={**FROZEN, "check": True})
    torch.testing.assert_close(checked(x), model(x), **LIMITS)


class Projections(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(24, n, bias) for n in (32, 16, 16))
        self.scale = nn.Parameter(randn(16, 1))

    def forward(self, x):
        q, k = self.q(x), self.k(x)
        v = nn.functional.linear(x, self.v.weight * self.scale, self.v.bias)
        return q.relu(), k @ v.t()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [(1,), (5,), (5, 7)])
def test_sibling_products_become_one(gpu, setups, bias, rows):
    model, (first, *others) = Projections(bias).to(gpu.device), [(randn(m, 24),) for m in rows]
    settings = {"options": FROZEN | LIBRARY_PRODUCTS, "dynamic": bool(others), **LIMITS}
    report = gpu.matches_eager(model, *first, then=others, **settings)
    assert len(setups) == 1
    assert sum("mm" in call.op for call in report.library_calls) == 2


def test_a_product_that_is_returned_or_read_as_a_whole_keeps_its_result(gpu, setups):
    class Apart(Projections):
        def forward(self, x):
            return self.q(x), self.k(x).view(8, 8) @ x[0, :8, None], self.v(x).relu()

    model, options = Apart(bias=True).to(gpu.device), FROZEN | LIBRARY_PRODUCTS
    gpu.matches_eager(model, randn(4, 24), options=options, **LIMITS)
    assert not setups


@pytest.mark.parametrize("compiles_step", [False, True])
def test_a_fused_optimizers_step_is_seen(setups, compiles_step):
    def run(model, x):
        return model(x)

    trained, other, x = Adapted().eval(), Adapted().eval(), randn(2, 8, 5, 6)
    compiled = torch.compile(run, backend="braze", options=FROZEN)
    step = torch.optim.SGD(trained.parameters(), lr=0.1, fused=True).step
    step = torch.compile(step, backend="braze") if compiles_step else step
    for weight in trained.parameters():
        weight.grad = torch.ones_like(weight) / 8
    for _ in range(2):
        for model in (trained, other):
            torch.testing.assert_close(compiled(model, x), model(x), **LIMITS)
        step()
    assert len(setups) == 3
