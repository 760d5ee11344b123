"""Keeps an interpolation whole where torch's formula for it differs from eager's kernel.

torch's Python dispatcher takes interpolation apart into indexing and arithmetic, which fuse well,
before any tracer sees the op. But eager's kernels resample integers in fixed point or not at all,
and ignore the scale of an axis whose size it leaves unchanged or doubles. Which of them do that
depends on the device, the layout, the sizes and the direction, so such a call runs in ATen.
torch's linear formula also subtracts neighbours, which makes NaN of an infinity, so it is replaced.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from braze.frontend import nodes, overrides, private

aten = torch.ops.aten

_KEYS = private.find("torch._C.DispatchKey")
_suggest_memory_format = private.find("torch._prims_common.suggest_memory_format")

_NEAREST = [
    f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)
]
_SMOOTH = [f"upsample_{name}" for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")]


@contextlib.contextmanager
def as_in_eager() -> Iterator[None]:
    """Replaces the Python dispatcher's kernels for these ops, while a graph is traced."""
    with contextlib.ExitStack() as stack:
        with private.optional("correcting interpolation"):
            for name in (*_NEAREST, *_SMOOTH):
                op = getattr(aten, name)
                for key in (_KEYS.Autograd, _KEYS.CompositeImplicitAutograd):
                    for overload, kernel in ((op.vec, _by_scales), (op.default, _by_sizes)):
                        if (formula := overload.py_kernels.get(key)) is not None:
                            corrected = functools.partial(kernel, op, key, formula)
                            stack.enter_context(_with_kernel(overload, key, corrected))
                stack.enter_context(_with_kernel(op.default, _KEYS.Meta, _fake_forward))
                backward = getattr(aten, f"{name}_backward").default
                stack.enter_context(_with_kernel(backward, _KEYS.Meta, _fake_backward))
        yield


def _with_kernel(op: Any, key: Any, kernel: Callable[..., Any]) -> Any:
    return overrides.with_python_kernels(op, {**op.py_kernels, key: kernel})


def _by_scales(op: Any, key: Any, formula: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For the overload that takes either the result's sizes or the scales."""
    x, sizes, *corners, scales = nodes.positional(op.vec, args, kwargs)
    if (sizes is None) == (scales is None):
        return formula(*args, **kwargs)  # which raises
    differs = _differs(op, x, sizes or (), scales or ())
    sizes = sizes or [_scaled(n, s) for n, s in zip(x.shape[2:], scales, strict=True)]
    if differs:
        return _laid_out_like(x, op.default(x, sizes, *corners, *(scales or ())))
    torchs = functools.partial(formula, *args, **kwargs)
    return _resampled(op, torchs, x, sizes, *corners, *(scales or [None] * len(sizes)))


def _scaled(n: Any, scale: Any) -> Any:
    """A symbolic size stays a polynomial under a whole scale."""
    is_whole = isinstance(scale, int | float) and float(scale).is_integer()
    return n * int(scale) if is_whole else torch.sym_int(n * scale)


def _by_sizes(op: Any, key: Any, formula: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For the overload that takes the result's sizes, and perhaps the scales too."""
    x, sizes, *rest = nodes.positional(op.default, args, kwargs)
    if not _differs(op, x, sizes, rest[-len(sizes) :]):
        return _resampled(op, functools.partial(formula, *args, **kwargs), x, sizes, *rest)
    if key != _KEYS.Autograd:
        return NotImplemented
    return _laid_out_like(x, op.default._op_dk(key, *args, **kwargs))  # with eager's derivative


def _differs(op: Any, x: Tensor, sizes: Sequence[Any], scales: Sequence[float | None]) -> bool:
    """Whether eager may give another result than the formula, or raise. Adds no guard."""
    is_nearest = op.__name__ in _NEAREST
    if is_nearest and x.dtype is torch.float64:  # a CPU then finds positions in float64 too
        return True
    if not (x.is_floating_point() or (is_nearest and x.dtype is torch.uint8)):
        return True
    if any(nodes.is_constant(n, 0) for n in (*x.shape[1:], *sizes)):
        return True
    multiples = (0, 1, 2) if is_nearest else (0, 1)
    for axis, (n, scale) in enumerate(zip(x.shape[2:], scales, strict=False)):
        if scale is not None and any(
            _may_ignore_scale(n, sizes[axis] if sizes else None, scale, k) for k in multiples
        ):
            return True
    return False


def _may_ignore_scale(n: Any, size: Any, scale: float, multiple: int) -> bool:
    """Whether the result's `size` may be that `multiple` of `n`, though the scale is another."""
    if scale == multiple:
        return False
    if size is not None:
        return not statically_known_true(size != multiple * n)
    if isinstance(n, int):
        return int(n * scale) == multiple * n
    if multiple == 0 or not multiple < scale < multiple + 1:
        return False
    return not statically_known_true(n >= math.ceil(1 / (scale - multiple)))


def _resampled(op: Any, torchs: Callable[[], Tensor], x: Tensor, sizes: Any, *rest: Any) -> Tensor:
    if op.__name__ in _NEAREST:
        result = _repeated(x, counts) if (counts := _repeats(x, sizes, rest)) else torchs()
    elif x.is_cuda and statically_known_true(sym_eq(tuple(sizes), tuple(x.shape[2:]))):
        result = x.clone()
    else:
        result = torchs() if op is aten.upsample_bicubic2d else _linear(x, sizes, *rest)
    return _laid_out_like(x, result)


def _repeats(x: Tensor, sizes: Sequence[Any], scales: Sequence[float | None]) -> list[int]:
    """How often each pixel is repeated along each axis, if always by a power of two.

    Eager's positions are then exact, though it finds them in float32.
    """
    found = []
    for n, size, scale in zip(x.shape[2:], sizes, scales, strict=True):
        fits = (
            k for k in (1, 2, 4, 8) if scale in (None, k) and statically_known_true(size == k * n)
        )
        is_exact = not statically_known_true(size > 1 << 23)
        if not is_exact or (count := next(fits, None)) is None:
            return []
        found.append(count)
    return found


def _repeated(x: Tensor, counts: Sequence[int]) -> Tensor:
    """With no table of positions, and with a sum for its gradient in place of a scatter."""
    shape, pairs = x.shape[:2], list(zip(x.shape[2:], counts, strict=True))
    spread = x[(..., *(slice(None), None) * len(counts))].expand(*shape, *itertools.chain(*pairs))
    return spread.clone().reshape(*shape, *(n * count for n, count in pairs))


def _laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    """Eager keeps an image channels last. On a GPU, tracing drops that if it has few channels."""
    return result.contiguous(memory_format=_suggest_memory_format(x))


def _linear(x: Tensor, sizes: Sequence[Any], aligns_corners: bool, *scales: float | None) -> Tensor:
    wide = x.to(dtype := torch.promote_types(x.dtype, torch.float32))

    def taps(axis: int) -> list[tuple[Tensor, Tensor]]:
        """The two neighbours along that axis, each with its weight."""
        n, size, scale = x.shape[2 + axis], sizes[axis], scales[axis]
        at = torch.arange(size, device=x.device).to(dtype).view(-1, *[1] * (len(sizes) - 1 - axis))
        if aligns_corners:
            at = at * ((n - 1.0) / (size - 1.0) if size > 1 else 0)
        else:
            at = ((at + 0.5) * (1.0 / scale if scale else n / size) - 0.5).clamp(min=0)
        low = at.long()
        stays = x.is_cpu and statically_known_true(n == size)  # a CPU then reads one pixel twice
        weight = (at - low).clamp(0, 1)
        return [(low, 1 - weight), (low if stays else (low + 1).clamp(max=n - 1), weight)]

    def blended(chosen: list[Tensor], axes: Sequence[Any]) -> Tensor:
        if not axes:
            return aten._unsafe_index(wide, [None, None, *chosen])  # type: ignore[no-any-return]
        first, second = (blended([*chosen, index], axes[1:]) * weight for index, weight in axes[0])
        return first + second  # type: ignore[no-any-return]

    return blended([], [taps(axis) for axis in range(len(sizes))]).to(x.dtype)


def _fake_forward(x: Tensor, sizes: Any, *rest: Any, **named: Any) -> Tensor:
    return _fake_backward(x, None, (*x.shape[:2], *sizes))


def _fake_backward(grad: Tensor, sizes: Any, shape: Any, *rest: Any, **named: Any) -> Tensor:
    """torch has none that takes symbolic sizes."""
    layout = _suggest_memory_format(grad)
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=layout)
