"""Softmax and the normalisations, each as row statistics and a pointwise rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from braze import sizes
from braze.frontend.tracing import statistics
from braze.ir import expr as ex
from braze.ir.expr import Expr, apply
from braze.ir.ops import MAX, SUM
from braze.ir.types import FORMATS
from braze.lower.builder import (
    Builder,
    Coords,
    Formula,
    Result,
    Rules,
    Scalar,
    Shape,
    Unsupported,
    View,
    lazy,
    number,
)
from braze.lower.elementwise import element
from braze.lower.pointwise import multiply_add
from braze.lower.reductions import count, dims_of, mean_of, moments
from braze.sizes import Size, floordiv

aten = torch.ops.aten
RULES = Rules()

LONG_CHANNEL = 256  # pixels, that fill a warp


def _exponentials(b: Builder, x: View, dim: int, is_quick: bool) -> tuple[View, View, View]:
    """Each row's maximum, the exponentials of the row less that, and their sum."""
    dims = dims_of(x, dim)
    top = b.reduce(MAX, x.shape, dims, x.at)
    exp = "quick_exp" if is_quick else "exp"
    powers = lazy(x.shape, lambda i: apply(exp, x.at(i) - top.at(i)))
    return top, powers, b.reduce(SUM, x.shape, dims, powers.at)


@RULES.lowers(aten._softmax.default)
def softmax(b: Builder, x: View, dim: int, half_to_float: bool) -> Formula:
    _, powers, total = _exponentials(b, x, dim, b.takes_quick_math)
    return lambda i: powers.at(i) * (1 / total.at(i))


@RULES.lowers(aten._safe_softmax.default)
def safe_softmax(b: Builder, x: View, dim: int, dtype: torch.dtype | None = None) -> Formula:
    """A row that is masked out entirely gives zeros."""
    converted = lazy(x.shape, lambda i: element(x, i, b.like.dtype))
    top, powers, total = _exponentials(b, converted, dim, b.takes_quick_math)
    return lambda i: ex.where(
        apply("eq", top.at(i), -math.inf), 0, powers.at(i) * (1 / total.at(i))
    )


@RULES.lowers(aten._log_softmax.default)
def log_softmax(b: Builder, x: View, dim: int, half_to_float: bool) -> Formula:
    """Only the sum is needed, and the quick exponential is least accurate for its least terms."""
    top, _, total = _exponentials(
        b, x, dim, b.traits.has_quick_math and not b.options.exact_rounding
    )
    log_total = b.compute(total.shape, lambda i: apply("log", total.at(i)))
    return lambda i: x.at(i) - top.at(i) - log_total.at(i)


@RULES.lowers(aten._softmax_backward_data.default)
def softmax_backward(b: Builder, grad: View, y: View, dim: int, dtype: torch.dtype) -> Formula:
    along = b.reduce(SUM, y.shape, dims_of(y, dim), lambda i: grad.at(i) * y.at(i))
    return lambda i: (grad.at(i) - along.at(i)) * y.at(i)


@RULES.lowers(aten._log_softmax_backward_data.default)
def log_softmax_backward(b: Builder, grad: View, y: View, dim: int, dtype: torch.dtype) -> Formula:
    total = b.reduce(SUM, y.shape, dims_of(y, dim), grad.at)
    exp = "quick_exp" if b.takes_quick_math else "exp"
    return lambda i: grad.at(i) - apply(exp, y.at(i)) * total.at(i)


def _inverse_deviation(b: Builder, variance: View, eps: Scalar) -> View:
    epsilon = number(eps, variance.type)
    return b.compute(variance.shape, lambda i: apply("rsqrt", variance.at(i) + epsilon))


def _standardised(x: View, mean: View | None, rstd: View) -> View:
    def formula(i: Coords) -> Expr:
        centered = x.at(i) if mean is None else x.at(i) - ex.cast(mean.at(i), x.type)
        return centered * ex.cast(rstd.at(i), x.type)

    return lazy(x.shape, formula)


def _affine(x: View, weight: View | None, bias: View | None = None) -> View:
    def formula(i: Coords) -> Expr:
        scale = ex.const(1, x.type) if weight is None else ex.cast(weight.at(i), x.type)
        if bias is None:
            return x.at(i) * scale
        return multiply_add(x.at(i), scale, ex.cast(bias.at(i), x.type))

    return lazy(x.shape, formula)


def _gradients(
    b: Builder,
    grad: View,
    unit: View,
    rstd: View,
    weight: View | None,
    dims: Sequence[int],
    *,
    centered: bool = True,
) -> View:
    """The gradient of the input, where `unit` is that input standardised along `dims`."""
    scaled = _affine(grad, weight)
    slope = mean_of(b, unit.shape, dims, lambda i: scaled.at(i) * unit.at(i))
    level = mean_of(b, unit.shape, dims, scaled.at) if centered else None
    return _input_gradient(scaled, unit, rstd, slope, level)


def _input_gradient(scaled: View, unit: View, rstd: View, slope: View, level: View | None) -> View:
    def formula(i: Coords) -> Expr:
        shifted = scaled.at(i) if level is None else scaled.at(i) - level.at(i)
        return multiply_add(unit.at(i), -slope.at(i), shifted) * ex.cast(rstd.at(i), unit.type)

    return lazy(unit.shape, formula)


def _parameter_gradients(b: Builder, grad: View, unit: View, dims: Sequence[int]) -> list[View]:
    """The gradients of a weight and a bias that are shared along `dims`."""
    return [
        b.reduce(SUM, unit.shape, dims, lambda i: grad.at(i) * unit.at(i)),
        b.reduce(SUM, unit.shape, dims, grad.at),
    ]


def _as_traced(b: Builder, results: Sequence[View]) -> list[Result]:
    """An empty result, such as a statistic that the CPU does not keep, has no elements to give."""

    def shaped(view: View, shape: Shape) -> View:
        return View((), view.dtype, ex.const(0, view.type)) if 0 in shape else view.reshaped(shape)

    pairs = zip(results, b.likes, strict=False)
    return [None if like is None else shaped(view, like.shape) for view, like in pairs]


def _split_dims(x: View, normalized: Shape) -> tuple[range, range]:
    first = x.ndim - len(normalized)
    return range(first), range(first, x.ndim)


@RULES.lowers(aten.native_layer_norm.default)
def layer_norm(
    b: Builder, x: View, normalized: Shape, weight: View | None, bias: View | None, eps: Scalar
) -> Sequence[Result]:
    mean, variance = moments(b, x, _split_dims(x, normalized)[1])
    rstd = _inverse_deviation(b, variance, eps)
    return _affine(_standardised(x, mean, rstd), weight, bias), mean, rstd


@RULES.lowers(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    b: Builder,
    grad: View,
    x: View,
    normalized: Shape,
    mean: View,
    rstd: View,
    weight: View | None,
    *_: Any,
) -> Sequence[Result]:
    outer, inner = _split_dims(x, normalized)
    unit = _standardised(x, mean, rstd)
    dx = _gradients(b, grad, unit, rstd, weight, inner)
    return _as_traced(b, [dx, *_parameter_gradients(b, grad, unit, outer)])


@RULES.lowers(aten._fused_rms_norm.default)
def rms_norm(
    b: Builder, x: View, normalized: Shape, weight: View | None, eps: Scalar | None
) -> Sequence[Result]:
    power = mean_of(b, x.shape, _split_dims(x, normalized)[1], lambda i: x.at(i) * x.at(i))
    rstd = _inverse_deviation(b, power, torch.finfo(power.dtype).eps if eps is None else eps)
    return _affine(_standardised(x, None, rstd), weight), rstd


@RULES.lowers(aten._fused_rms_norm_backward.default)
def rms_norm_backward(
    b: Builder, grad: View, x: View, normalized: Shape, rstd: View, weight: View | None, *_: Any
) -> Sequence[Result]:
    outer, inner = _split_dims(x, normalized)
    unit = _standardised(x, None, rstd)
    dx = _gradients(b, grad, unit, rstd, weight, inner, centered=False)
    return _as_traced(b, [dx, *_parameter_gradients(b, grad, unit, outer)])


def _other_dims(x: View, dim: int) -> list[int]:
    return [other for other in range(x.ndim) if other != dim % x.ndim]


@RULES.lowers(aten._weight_norm_interface.default)
def weight_norm(b: Builder, direction: View, length: View, dim: int = 0) -> Sequence[Result]:
    dims = _other_dims(direction, dim)
    power = b.reduce(SUM, direction.shape, dims, lambda i: direction.at(i) * direction.at(i))
    norm = b.compute(power.shape, lambda i: apply("sqrt", power.at(i)))
    length = length.reshaped(norm.shape)
    scale = lazy(norm.shape, lambda i: length.at(i) / norm.at(i))
    return _as_traced(b, [_affine(direction, scale), norm])


@RULES.lowers(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    b: Builder, grad: View, direction: View, length: View, norm: View, dim: int
) -> Sequence[Result]:
    dims = _other_dims(direction, dim)
    along = b.reduce(SUM, grad.shape, dims, lambda i: grad.at(i) * direction.at(i))
    length, norm = length.reshaped(along.shape), norm.reshaped(along.shape)
    dlength = lazy(along.shape, lambda i: along.at(i) / norm.at(i))

    def across(i: Coords) -> Expr:
        rest = grad.at(i) - direction.at(i) * (dlength.at(i) / norm.at(i))
        return rest * (length.at(i) / norm.at(i))

    return _as_traced(b, [lazy(grad.shape, across), dlength])


def _reshaped(x: View | None, shape: Shape) -> View | None:
    return None if x is None else x.reshaped(shape)


def _grouped(batch: Size, channels: Size, area: Size, groups: Size) -> Coords:
    return batch, groups, floordiv(channels, groups), area


def _has_channels_last(b: Builder, x: View) -> bool:
    """A group is then many short runs. So each channel is summed alone, and the groups later."""
    return x.numel != x.shape[0] * x.shape[1] and b.is_innermost(x, 1)


def _for_each_channel(b: Builder, statistic: View, grouped: Shape, channels: Size) -> View:
    """A group's number, stored for each of its channels, so that reading it takes no division."""
    spread = lazy((*grouped[:3], 1), statistic.at).reshaped((grouped[0], channels, 1))
    return b.laid_out(spread, range(3))


def _group_moments(b: Builder, x: View, grouped: Shape) -> tuple[View, View]:
    """From those of each channel."""
    centers, spreads = (each.reshaped((*grouped[:3], 1)) for each in moments(b, x, (2,)))
    mean, between = moments(b, centers, (2,))
    within = mean_of(b, spreads.shape, (2,), spreads.at)
    return mean, lazy(mean.shape, lambda i: within.at(i) + between.at(i))


@RULES.lowers(aten.native_group_norm.default)
def group_norm(
    b: Builder, x: View, weight: View | None, bias: View | None, *rest: Any
) -> Sequence[Result]:
    grouped, by_channel = _grouped(*rest[:4]), _has_channels_last(b, x)
    x = x.reshaped(rest[:3] if by_channel else grouped)
    mean, variance = _group_moments(b, x, grouped) if by_channel else moments(b, x, (2, 3))
    rstd = _inverse_deviation(b, variance, rest[4])
    spread = (_for_each_channel(b, s, grouped, rest[1]) if by_channel else s for s in (mean, rstd))
    weight, bias = (_reshaped(each, (*x.shape[1:-1], 1)) for each in (weight, bias))
    return _as_traced(b, [_affine(_standardised(x, *spread), weight, bias), mean, rstd])


@RULES.lowers(aten.native_group_norm_backward.default)
def group_norm_backward(
    b: Builder, grad: View, x: View, mean: View, rstd: View, weight: View | None, *rest: Any
) -> Sequence[Result]:
    grouped = _grouped(*rest[:4])
    # A GPU's rows would gather the weights, and the parameters' sums take a pass of their own.
    are_long = b.traits.tiles_have_planes and sizes.hint(grouped[3]) >= LONG_CHANNEL
    by_channel = are_long or _has_channels_last(b, x)
    grad, x = (each.reshaped(rest[:3] if by_channel else grouped) for each in (grad, x))
    weight = _reshaped(weight, (*x.shape[1:-1], 1))
    mean, rstd = (each.reshaped((*grouped[:2], 1, 1)) for each in (mean, rstd))
    if by_channel:
        return _as_traced(b, _group_gradients(b, grad, x, (mean, rstd), weight, grouped))
    unit = _standardised(x, mean, rstd)
    dx = _gradients(b, grad, unit, rstd, weight, (2, 3))
    return _as_traced(b, [dx, *_parameter_gradients(b, grad, unit, (0, 3))])


def _group_gradients(
    b: Builder, grad: View, x: View, saved: Sequence[View], weight: View | None, grouped: Shape
) -> list[View]:
    """All three, from two sums for each channel of each image."""
    mean, rstd = (_for_each_channel(b, each, grouped, x.shape[1]) for each in saved)
    unit, area = _standardised(x, mean, rstd), ex.index(x.shape[2], x.type)
    sums = _parameter_gradients(b, grad, unit, (2,))

    def group_mean(totals: View) -> View:
        scaled = _affine(totals, weight).reshaped((*grouped[:3], 1))
        means = mean_of(b, scaled.shape, (2,), lambda i: scaled.at(i) / area)
        return _for_each_channel(b, means, grouped, x.shape[1])

    dx = _input_gradient(_affine(grad, weight), unit, rstd, *map(group_mean, sums))
    return [dx, *(b.reduce(SUM, totals.shape, (0,), totals.at) for totals in sums)]


def _by_channel(x: View, *parameters: View | None) -> list[Any]:
    return [_reshaped(p, (x.shape[1], *[1] * (x.ndim - 2))) for p in parameters]


def _rescaled(
    b: Builder,
    x: View,
    mean: View,
    variance: View,
    weight: View | None,
    bias: View | None,
    eps: Scalar,
) -> View:
    """A 16-bit `x` by known statistics. What one multiply-add loses is far below its rounding.

    The result rounds as in eager. Otherwise a scale of nearly 1 would break every tie of a
    residual sum the same way.
    """
    rstd = lazy(mean.shape, lambda i: apply("rsqrt", variance.at(i) + number(eps, x.type)))
    factor, opposite = _affine(rstd, weight), lazy(mean.shape, lambda i: -mean.at(i))
    scale, shift = (b.compute(mean.shape, v.at) for v in (factor, _affine(factor, opposite, bias)))
    return lazy(x.shape, lambda i: ex.rounded(_affine(x, scale, shift).at(i), x.dtype))


@RULES.lowers(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    b: Builder,
    x: View,
    weight: View | None,
    bias: View | None,
    running_mean: View | None,
    running_var: View | None,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> Sequence[Result]:
    weight, bias, old_mean, old_var = _by_channel(x, weight, bias, running_mean, running_var)
    dims = _other_dims(x, 1)
    if training:
        mean, variance = moments(b, x, dims)
    else:
        mean, variance = old_mean, lazy(old_var.shape, lambda i: ex.cast(old_var.at(i), x.type))
    rstd = _inverse_deviation(b, variance, eps)
    y = _affine(_standardised(x, mean, rstd), weight, bias)
    if not training and FORMATS[x.dtype].is_narrow:
        y = _rescaled(b, x, mean, variance, weight, bias, eps)
    n, rate = ex.index(count(x, dims), x.type), number(momentum, x.type)

    def blended(old: View, new: Formula) -> View:
        if not training:
            return old
        return lazy(mean.shape, lambda i: rate * new(i) + (1 - rate) * ex.cast(old.at(i), x.type))

    results = [y, mean, rstd]
    if len(b.likes) > 3:
        results += (
            blended(old_mean, mean.at),
            blended(old_var, lambda i: variance.at(i) * (n / (n - 1))),
        )
    return _as_traced(b, results)


@RULES.lowers(aten._native_batch_norm_legit_no_training.default)
def batch_norm_in_evaluation(b: Builder, x: View, *args: Any) -> Sequence[Result]:
    weight, bias, mean, variance, momentum, eps = args
    return batch_norm(b, x, weight, bias, mean, variance, False, momentum, eps)


@RULES.lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    b: Builder, x: View, weight: View | None, bias: View | None, training: bool, *args: Scalar
) -> Sequence[Result]:
    if not training:
        raise Unsupported("it has no statistics to use")
    return batch_norm(b, x, weight, bias, None, None, True, *args)


@RULES.lowers(statistics.normalised)
def normalised(
    b: Builder, x: View, mean: View, rstd: View, weight: View | None, bias: View | None, kind: str
) -> Sequence[Result]:
    """A norm's result once more, in the backward pass. It must equal the first, bit for bit."""
    if kind == "batch":
        mean, rstd, weight, bias = _by_channel(x, mean, rstd, weight, bias)
    elif kind == "group":
        flat = (*x.shape[:2], sizes.product(x.shape[2:]))
        grouped, by_channel = (
            _grouped(flat[0], flat[1], flat[2], mean.shape[1]),
            _has_channels_last(b, x),
        )
        x = x.reshaped(flat if by_channel else grouped)
        mean, rstd = (each.reshaped((*grouped[:2], 1, 1)) for each in (mean, rstd))
        if by_channel:
            mean, rstd = (_for_each_channel(b, each, grouped, flat[1]) for each in (mean, rstd))
        weight, bias = (_reshaped(each, (*x.shape[1:-1], 1)) for each in (weight, bias))
    return _as_traced(b, [_affine(_standardised(x, mean, rstd), weight, bias)])


@RULES.lowers(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    b: Builder,
    grad: View,
    x: View,
    weight: View | None,
    running_mean: View | None,
    running_var: View | None,
    saved_mean: View | None,
    saved_rstd: View | None,
    training: bool,
    eps: Scalar,
    *_: Any,
) -> Sequence[Result]:
    known = (saved_mean, saved_rstd) if training else (running_mean, running_var)
    weight, mean, spread = _by_channel(x, weight, *known)
    wide = lazy(spread.shape, lambda i: ex.cast(spread.at(i), x.type))
    rstd = wide if training else _inverse_deviation(b, wide, eps)
    unit, dims = _standardised(x, mean, rstd), _other_dims(x, 1)
    dweight, dbias = _parameter_gradients(b, grad, unit, dims)
    share = 1 / ex.index(count(x, dims), x.type)

    def through_statistics(i: Coords) -> Expr:
        return grad.at(i) - (dbias.at(i) * share + unit.at(i) * (dweight.at(i) * share))

    dx = _affine(lazy(x.shape, through_statistics) if training else grad, _affine(rstd, weight))
    return _as_traced(b, [dx, dweight, dbias])
