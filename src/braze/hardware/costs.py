"""The least that a step must move and compute, at the hinted sizes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from braze import sizes
from braze.hardware.info import device_info
from braze.ir.expr import Apply, Dot, Expr, Fold, Value, axes_of
from braze.ir.graph import Call, Window
from braze.ir.kernel import Kernel, Launch, volume
from braze.ir.types import F32, F64
from braze.sizes import Axis, Size

Shapes = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Cost:
    bytes: int
    flops: int
    dtype: torch.dtype  # that it computes in
    device: torch.device

    @property
    def peaks(self) -> tuple[float, float]:
        """The device's bytes and FLOP a second."""
        facts = device_info(self.device)
        return facts.bandwidth, facts.flops.get(self.dtype, facts.flops[torch.float32])


def cost(step: Launch | Call) -> Cost:
    if isinstance(step, Launch):
        kernels = step.kernels
        dots = (dot.dtype for dot in kernels[0].dots)
        is_double = any(node.type is F64 for node in kernels[0].nodes)
        dtype = next(dots, torch.float64 if is_double else torch.float32)
        return Cost(sum(map(_bytes, kernels)), sum(map(_flops, kernels)), dtype, step.device)
    operands, results = (
        [port for port in ports if isinstance(port, Window)]
        for ports in (step.operands, (*step.given, *step.results))
    )
    if not operands and not results:
        return Cost(0, 0, torch.float32, torch.device("cpu"))
    if step.native and step.overwrites and "addmm" in str(step.native.op):
        operands, results = operands[1:-1], operands[-1:]  # it adds to a total in place
    windows = dict.fromkeys([*operands, *results])
    moved = sum(_distinct(window) * window.value.dtype.itemsize for window in windows)
    op = _library_op(step)
    count = next((count for word, count in _LIBRARY_FLOPS.items() if word in op), None)
    flops = count(_shapes(operands), _shapes(results)) if count else 0
    first = next(iter(windows)).value
    return Cost(moved, flops, first.dtype, first.device)


def _library_op(call: Call) -> str:
    """It need not be the user's op."""
    if call.native is None:
        return ""
    name = call.native.op.__name__
    is_transposed = "convolution" in name and call.native.arguments[6 + ("backward" in name)]
    return f"transposed {name}" if is_transposed else str(call.native.op)


def _points(kernel: Kernel, axes: frozenset[Axis]) -> int:
    """The parts of an axis cover it once between them."""
    split = kernel.split or kernel.ranges
    return volume(axes - {split.part} if split and split.axis in axes else axes)


def _bytes(kernel: Kernel) -> int:
    """A value counts once when it is read and once when it is written, however often."""

    def total(accesses: list[tuple[Value, Size]]) -> int:
        touched: Counter[Value] = Counter()
        for value, offset in dict.fromkeys(accesses):
            touched[value] += _points(kernel, axes_of(offset)) * value.dtype.itemsize
        return sum(min(amount, value.bytes) for value, amount in touched.items())

    reads = len(kernel.loads)
    return total(kernel.accesses[:reads]) + total(kernel.accesses[reads:])


def _flops(kernel: Kernel) -> int:
    def of(node: Expr) -> int:
        if node.type not in (F32, F64):
            return 0
        if isinstance(node, Fold):
            return (1 + isinstance(node, Dot)) * _points(kernel, node.axes.union(node.over))
        if isinstance(node, Apply) and node.op.cost:
            return (1 + (node.op.name == "fma")) * _points(kernel, node.axes)
        return 0

    if kernel.sections:
        shares = (_flops(own) * len(run) for run, own in kernel.siblings.items())
        return sum(shares) // volume(kernel.rows[-1:])
    return sum(map(of, kernel.nodes))


def _distinct(window: Window) -> int:
    steps = zip(window.shape, window.strides, strict=True)
    return math.prod(sizes.hint(extent) for extent, stride in steps if stride != 0)


def _shapes(windows: Sequence[Window]) -> Shapes:
    return [[sizes.hint(extent) for extent in window.shape] for window in windows]


def _product(operands: Shapes, results: Shapes) -> int:
    return 2 * math.prod(results[0]) * operands[-2][-1]


def _convolution(image: Sequence[int], weight: Sequence[int]) -> int:
    """`image` has a channel for each filter. It is the result, unless the op is transposed."""
    return 2 * math.prod(image) * math.prod(weight[1:])


def _gradients(results: Shapes) -> int:
    """Apart from the bias's."""
    return sum(len(shape) > 1 for shape in results)


def _attention(query: Sequence[int], key: Sequence[int]) -> int:
    return 4 * math.prod(query) * key[-2]


# By a word of the op's name, from the shapes of its operands and results. The first match counts.
_LIBRARY_FLOPS: Mapping[str, Callable[[Shapes, Shapes], int]] = {
    "transposed convolution_backward": lambda x, y: _gradients(y) * _convolution(x[1], x[2]),
    "transposed convolution": lambda x, y: _convolution(x[0], x[1]),
    "convolution_backward": lambda x, y: _gradients(y) * _convolution(x[0], x[2]),
    "convolution": lambda x, y: _convolution(y[0], x[1]),
    "_backward": lambda x, y: 5 * _attention(x[1], x[2]) // 2,
    "attention": lambda x, y: _attention(x[0], x[1]),
    "_grouped_mm": lambda x, y: 2 * math.prod(x[0]) * x[1][-1],
    "_scaled_mm": lambda x, y: _product(x[:2], y),
    "mm.": _product,
    "mv.": _product,
    ".dot.": _product,
}
