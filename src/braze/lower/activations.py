"""Activation functions and their gradients."""

from __future__ import annotations

import math

from braze.ir.expr import Expr, apply, where
from braze.lower.elementwise import ElementwiseRules
from braze.lower.pointwise import clamp, multiply_add

RULES = ElementwiseRules()

_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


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


def _ramp(x: Expr) -> Expr:
    return apply("min", apply("max", x + 3, 0), 6)


RULES.row("relu", lambda x: apply("max", x, 0))
RULES.row("silu", lambda x: x / (1 + apply("exp", -x)))
RULES.row("mish", lambda x: x * apply("tanh", _softplus(x)))
RULES.row("celu", lambda x, alpha: where(x > 0, x, apply("expm1", x / alpha) * alpha))
RULES.row("leaky_relu", lambda x, slope: where(x > 0, x, x * slope))
RULES.row("_prelu_kernel", lambda x, slope: where(x > 0, x, x * slope))
RULES.row("threshold", lambda x, limit, fill: where(x <= limit, fill, x))
RULES.row("hardtanh", clamp, exact=True)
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
