import pytest
import torch
import torch.nn.functional as F
from cases import FLOATS, SPECIAL, check, each_dtype
from harness import randn, sample

ACTIVATIONS = [
    torch.sigmoid, torch.tanh, F.relu, F.relu6, F.gelu, F.silu, F.mish, F.elu, F.selu, F.softplus,
    F.hardtanh, F.hardsigmoid, F.hardswish, F.leaky_relu, F.logsigmoid,
    torch.ops.aten.hardshrink, torch.ops.aten.softshrink,
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.celu(x, 0.5),
    lambda x: F.elu_(x.clone(), 2.0),
    lambda x: F.softplus(x, 2, 3),
    lambda x: F.threshold(x, 0.5, -2),
]  # fmt: skip


@each_dtype(torch.bfloat16, torch.float32, torch.float64)
def test_activations_and_their_gradients(engine, dtype):
    x = torch.cat([sample(dtype, 30), torch.tensor([0, 0.5, -1, 1, 6, 25, -25], dtype=dtype)])
    check(engine, ACTIVATIONS, x.requires_grad_())


@each_dtype(*FLOATS)
def test_special_values(engine, dtype):
    # Eager's GELU of infinity is NaN on some processors.
    check(engine, [op for op in ACTIVATIONS if op is not F.gelu], SPECIAL.to(dtype))


def test_integers(engine):
    check(engine, [F.relu, F.relu6, torch.sigmoid], sample(torch.int32, 37))


def test_logit(engine):
    x = torch.linspace(-0.25, 1.25, 25).requires_grad_()
    check(engine, [torch.logit, lambda x: x.logit(0.2)], x)


def test_gates_and_learned_slopes(engine):
    ops = [
        lambda x, slope: F.glu(x),
        lambda x, slope: F.glu(x, 1),
        F.prelu,
        lambda x, slope: F.prelu(x, slope[:1]),
    ]
    args = randn(3, 4, 10, grad=True), randn(4, grad=True)
    check(engine, ops, *args)
    check(
        engine, ops, *args, then=[(randn(2, 6, 14, grad=True), randn(6, grad=True))], dynamic=True
    )


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gelu_of_every_half_precision_number(engine, dtype, approximate):
    x = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype).to(engine.device)
    got = engine.compile(F.gelu)(x, approximate=approximate)
    want = F.gelu(x.double(), approximate=approximate)
    # Far below zero, eager's own error is that of `1 + erf`: about 2e-7 times the operand.
    last_place = torch.finfo(dtype).eps
    torch.testing.assert_close(
        got.double(), want, rtol=last_place * 0.53, atol=1e-6, equal_nan=True
    )
