"""Activation functions and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply, where
from braze.lower.builder import Builder, Coords, Formula, Result, View, replaced
from braze.lower.elementwise import ElementwiseRules
from braze.lower.pointwise import clamp, multiply_add

aten = torch.ops.aten
RULES = ElementwiseRules()

_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
# By `tools/fit_coefficients.py tail`: the logarithm of the normal distribution's tail,
_LOG_TAIL = (
    -0.6931439, -0.7979865, -0.31778312, -0.037402436, 0.0058972966, -0.0006450089, 4.269888e-05,
    -1.2718988e-06,
)  # fmt: skip
# and that of GELU's slope at -x, over the distance from its zero.
_LOG_SLOPE = (
    -0.40786135, -0.2653356, -0.38979152, -0.036148522, 0.008823383, -0.0014602263,
    0.00014267133, -6.1195174e-06,
)  # fmt: skip
_SLOPE_ZERO = 0.75179152


@RULES.formula("sigmoid")
def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


def _gelu_tanh(x: Expr) -> Expr:
    return apply("tanh", _TANH_SCALE * multiply_add(x * x * x, _TANH_CUBIC, x))


@RULES.formula("gelu")
def gelu(x: Expr, approximate: str) -> Expr:
    odd = _gelu_tanh(x) if approximate == "tanh" else apply("erf", x * math.sqrt(0.5))
    return x * 0.5 * (1 + odd)


@RULES.formula("gelu_backward")
def gelu_backward(grad: Expr, x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        odd = _gelu_tanh(x)
        inner = multiply_add(x * x, 1.5 * _TANH_CUBIC * _TANH_SCALE, 0.5 * _TANH_SCALE)
        density = multiply_add(-odd, odd, 1) * inner
    else:
        odd = apply("erf", x * math.sqrt(0.5))
        density = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * multiply_add(x, density, multiply_add(odd, 0.5, 0.5))


@RULES.formula("silu_backward")
def silu_backward(grad: Expr, x: Expr) -> Expr:
    gate = sigmoid(x)
    return grad * gate * multiply_add(x, 1 - gate, 1)


@RULES.formula("elu")
def elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    return where(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))


@RULES.formula("elu_backward")
def elu_backward(
    grad: Expr, alpha: Expr, scale: Expr, input_scale: Expr, is_result: bool, x: Expr
) -> Expr:
    below = x + alpha * scale if is_result else alpha * scale * apply("exp", x * input_scale)
    return where(x <= 0, grad * input_scale * below, grad * scale)


@RULES.formula("softplus")
def softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return where(x * beta > threshold, x, _softplus(x * beta) / beta)


def _softplus(x: Expr) -> Expr:
    return apply("log1p", apply("exp", x))


@RULES.formula("softplus_backward")
def softplus_backward(grad: Expr, x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return where(x * beta > threshold, grad, grad * sigmoid(x * beta))


@RULES.formula("mish_backward")
def mish_backward(grad: Expr, x: Expr) -> Expr:
    gate = apply("tanh", _softplus(x))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


def log_sigmoid(x: Expr) -> Expr:
    return apply("min", x, 0) - _softplus(-apply("abs", x))


@RULES.lowers(aten.log_sigmoid_forward.default)
def log_sigmoid_forward(b: Builder, x: View) -> Sequence[Result]:
    """The second result is for eager's gradient on the CPU. On a GPU it is empty."""
    empty = b.likes[1] is not None and 0 in b.likes[1].shape
    return (
        lambda i: log_sigmoid(x.at(i)),
        lambda i: ex.const(0, x.type) if empty else apply("exp", -apply("abs", x.at(i))),
    )


@RULES.lowers(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(b: Builder, grad: View, x: View, buffer: View) -> Formula:
    return lambda i: grad.at(i) * sigmoid(-x.at(i))


@RULES.formula("logit")
def logit(x: Expr, eps: float | None) -> Expr:
    p = x if eps is None or eps < 0 else where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return apply("log", p / (1 - p))


@RULES.formula("logit_backward")
def logit_backward(grad: Expr, x: Expr, eps: float | None) -> Expr:
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return where((x < low) | (x > 1 - low), outside, grad / (x * (1 - x)))


@RULES.lowers(aten.glu.default)
def glu(b: Builder, x: View, dim: int = -1) -> Formula:
    dim %= x.ndim
    return lambda i: x.at(i) * sigmoid(x.at(replaced(i, dim, i[dim] + b.like.shape[dim])))


@RULES.lowers(aten.glu_backward.default)
def glu_backward(b: Builder, grad: View, x: View, dim: int) -> Formula:
    dim %= x.ndim
    half = grad.shape[dim]

    def gradient(i: Coords) -> Expr:
        j = replaced(i, dim, sizes.mod(i[dim], half))
        gate = sigmoid(x.at(replaced(j, dim, j[dim] + half)))
        return grad.at(j) * gate * where(ex.within(i[dim], half), 1, (1 - gate) * x.at(j))

    return gradient


@RULES.lowers(aten._prelu_kernel_backward.default)
def prelu_backward(b: Builder, grad: View, x: View, slope: View) -> Sequence[Result]:
    return (
        lambda i: where(x.at(i) > 0, grad.at(i), slope.at(i) * grad.at(i)),
        lambda i: where(x.at(i) > 0, 0, x.at(i) * grad.at(i)),
    )


@RULES.formula("hardshrink_backward softshrink_backward", exact=True)
def _outside(kept: Expr, x: Expr, width: Expr) -> Expr:
    return where(apply("abs", x) <= width, 0, kept)


def _ramp(x: Expr) -> Expr:
    return apply("min", apply("max", x + 3, 0), 6)


RULES.row("tanh", lambda x: apply("tanh", x))
RULES.row("relu", lambda x: apply("max", x, 0))
RULES.row("silu", lambda x: x / (1 + apply("exp", -x)))
RULES.row("mish", lambda x: x * apply("tanh", _softplus(x)))
RULES.row("celu", lambda x, alpha: where(x > 0, x, apply("expm1", x / alpha) * alpha))
RULES.row("leaky_relu", lambda x, slope: where(x > 0, x, x * slope))
RULES.row("_prelu_kernel", lambda x, slope: where(x > 0, x, x * slope))
RULES.row("threshold", lambda x, limit, fill: where(x <= limit, fill, x))
RULES.row("hardtanh", clamp, exact=True)
RULES.row("hardshrink", lambda x, width: _outside(x, x, width), exact=True)
RULES.row("softshrink", lambda x, width: _outside(x - apply("copysign", width, x), x, width))
RULES.row("hardsigmoid", lambda x: _ramp(x) / 6)
RULES.row("hardswish", lambda x: x * _ramp(x) / 6)

RULES.row("sigmoid_backward", lambda grad, y: grad * (1 - y) * y)
RULES.row("tanh_backward", lambda grad, y: grad * multiply_add(-y, y, 1))
RULES.row("threshold_backward", lambda grad, x, limit: where(x <= limit, 0, grad))
RULES.row("leaky_relu_backward", lambda grad, x, slope, _: where(x > 0, grad, grad * slope))
RULES.row("hardtanh_backward", lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad))
RULES.row("hardsigmoid_backward", lambda grad, x: where((x > -3) & (x < 3), grad * (1 / 6), 0))
RULES.row(
    "hardswish_backward",
    lambda grad, x: where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad)),
)


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total: Expr = ex.const(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def _gates(x: Expr) -> tuple[Expr, Expr]:
    """The sigmoid and its slope. Nothing cancels, and squaring the root keeps subnormals."""
    root = apply("quick_exp", apply("abs", x) * -0.5)
    upper = apply("quick_reciprocal", multiply_add(root, root, 1))
    lower = root * upper * root
    return where(x < 0, lower, upper), lower * upper


def _gelu_gates(x: Expr) -> tuple[Expr, Expr]:
    return _gates(multiply_add(x * x, 2 * _TANH_SCALE * _TANH_CUBIC, 2 * _TANH_SCALE) * x)


@RULES.quickly("sigmoid")
def _quick_sigmoid(x: Expr) -> Expr:
    return _gates(x)[0]


@RULES.quickly("silu")
def _quick_silu(x: Expr) -> Expr:
    return x * _gates(x)[0]


@RULES.quickly("silu_backward")
def _quick_silu_backward(grad: Expr, x: Expr) -> Expr:
    gate, slope = _gates(x)
    return grad * multiply_add(x, slope, gate)


@RULES.quickly("tanh")
def quick_tanh(x: Expr) -> Expr:
    """Near zero the difference would cancel, and two terms of the series are enough."""
    square = x * x
    far = multiply_add(apply("quick_reciprocal", 1 + apply("quick_exp", x + x)), -2, 1)
    return where(square < 1 / 256, x * multiply_add(square, -1 / 3, 1), far)


@RULES.quickly("gelu")
def _quick_gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return x * _gelu_gates(x)[0]
    tail = apply("quick_exp", _polynomial(_LOG_TAIL, apply("abs", x)))
    return x * where(x < 0, tail, 1 - tail)


@RULES.quickly("gelu_backward")
def _quick_gelu_backward(grad: Expr, x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        gate, slope = _gelu_gates(x)
        inner = multiply_add(x * x, 6 * _TANH_SCALE * _TANH_CUBIC, 2 * _TANH_SCALE)
        return grad * multiply_add(x, slope * inner, gate)
    size = apply("abs", x)
    below = (_SLOPE_ZERO - size) * apply("quick_exp", _polynomial(_LOG_SLOPE, size))
    return grad * where(x < 0, below, 1 - below)
