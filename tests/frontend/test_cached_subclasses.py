"""A graph that takes tensor subclasses is cached until they do something else."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from torch.testing._internal.two_tensor import TwoTensor

aten = torch.ops.aten


class Scaled(torch.Tensor):
    """Stands for `inner * scale`. Like torchao's, it finds its rules in a table."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, scale):
        return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), device=inner.device)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __repr__(self):
        return f"Scaled({self.scale})"

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(tensors, scale, shape, strides):
        return Scaled(tensors["inner"], scale)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs):
        return RULES[op](*args)


RULES = {
    aten.detach.default: lambda w: Scaled(w.inner.detach(), w.scale),
    aten.t.default: lambda w: Scaled(w.inner.t(), w.scale),
    aten.neg.default: lambda w: Scaled(w.inner, -w.scale),
    aten.mm.default: lambda x, w: x @ w.inner.float() * w.scale,
}


@pytest.fixture
def hits(native, log, tmp_path, monkeypatch):
    """Starts a function anew, compares it with eager, and says whether its graph was cached."""
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))

    def hits(fn, x, *rest):
        torch._dynamo.reset()
        before = len(log.getvalue())
        results = native.compile(fn)(x, *rest), fn(x, *rest)
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        if x.requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))
        return "graph taken from the cache" in log.getvalue()[before:]

    return hits


def product(x, w):
    return x @ w


@pytest.fixture
def operands(native):
    def operands(scale=2.0, grad=False, inner=None):
        x, w = native.copies((randn(3, 4, grad=grad), randn(4, 5) if inner is None else inner))
        return x, Scaled(w, scale)

    return operands


def test_a_changed_rule_or_attribute_is_traced(hits, operands, monkeypatch):
    assert [hits(product, *operands()) for _ in range(2)] == [False, True]
    assert not hits(product, *operands(scale=3.0))
    monkeypatch.setitem(RULES, aten.mm.default, lambda x, w: x @ w.inner.float() / w.scale)
    assert not hits(product, *operands())


@pytest.mark.slow
def test_the_inner_tensors_are_in_the_key(hits, operands):
    inners = randn(4, 5), randn(4, 5).half(), randn(5, 5)[1:]
    assert not any(hits(product, *operands(inner=inner)) for inner in inners)


@pytest.mark.slow
def test_a_rule_that_only_the_backward_uses_is_in_the_key(hits, operands, monkeypatch):
    assert [hits(product, *operands(grad=True)) for _ in range(2)] == [False, True]
    monkeypatch.setitem(RULES, aten.t.default, lambda w: Scaled(w.inner.t(), 5.0))
    assert not hits(product, *operands(grad=True))


@pytest.mark.slow
def test_what_a_returned_subclass_holds_is_in_the_key(native, hits, operands, monkeypatch, log):
    def scale():
        torch._dynamo.reset()
        return native.compile(lambda w: -w)(operands()[1]).scale

    assert (scale(), scale(), log.getvalue().count("taken from the cache")) == (-2, -2, 1)
    monkeypatch.setitem(RULES, aten.neg.default, lambda w: Scaled(w.inner, -7.0))
    assert scale() == -7


@pytest.mark.slow
def test_a_constant_of_a_rule_is_never_stale(hits, operands, monkeypatch):
    for k in (2.0, 3.0):
        rule = lambda x, w, k=k: x @ w.inner * torch.tensor([k] * 5, device=x.device)  # noqa: E731
        monkeypatch.setitem(RULES, aten.mm.default, rule)
        assert not hits(product, *operands())


def updating(x, w):
    return x + w.add_(1).a


def autocasting(x, w):
    with torch.autocast(x.device.type, torch.bfloat16, enabled=False):
        return (x * w).a


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "reason"), [(updating, "updates an operand"), (autocasting, "an autocast block")]
)
def test_what_cannot_be_probed_is_traced(native, hits, log, fn, reason):
    x, a = native.copies((randn(3), randn(3)))
    results = (f(x, TwoTensor(a.clone(), a.clone())) for f in (native.compile(fn), fn))
    torch.testing.assert_close(*results)
    assert reason in log.getvalue()


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("name", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_weights_from_torchao(native, hits, log, name):
    quantization = pytest.importorskip("torchao.quantization")

    def model():
        layer = torch.nn.Linear(32, 64).to(native.device)
        quantization.quantize_(layer, getattr(quantization, name)(set_inductor_config=False))
        return copy.deepcopy(layer.weight), layer.bias

    x = randn(24, 32).to(native.device)
    with torch.no_grad():
        seen = [hits(lambda x, w, b: F.linear(x, w, b).relu(), x, *model()) for _ in range(2)]
    assert seen == [False, True], log.getvalue()
