"""Runs an ATen graph without braze: as eager does, in float64, or in float64 with noise."""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_arg

from braze.debug import notation
from braze.debug.snapshot import copies
from braze.frontend import nodes, storage
from braze.frontend.tracing import fakes
from braze.ir.host import map_leaves
from braze.ir.types import FORMATS
from braze.lower.stages import is_strided

aten = torch.ops.aten

# The deviation of the noise, in epsilons. A narrow float is rounded once. A wider one also has the
# error of a math function, and of a sum's order.
NARROW_NOISE, WIDE_NOISE = 0.5, 4.0

_PASS_ON = (operator.getitem, storage.take, storage.part)

Key = tuple[str, int]
"""A node's name, and the position of one of its results."""


class Eager(Interpreter):
    """Keeps the results in `keys`: as they are `at_the_end`, or else as their nodes give them."""

    def __init__(self, module: GraphModule, keys: Container[Key], at_the_end: bool) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._keys = keys
        self._at_the_end = at_the_end
        self._kept: dict[Key, Any] = {}
        self._sizes: dict[str, int] = {}

    def results(self, inputs: Sequence[Any]) -> dict[Key, Any]:
        examples = [node.meta.get("val") for node in self.graph.find_nodes(op="placeholder")]
        self._sizes = fakes.values_of(examples, inputs)
        self.run(*inputs, enable_io_processing=False)
        return self._kept

    def run_node(self, n: Node) -> Any:
        result = self._compute(n)
        for k, leaf in enumerate(nodes.leaves(result)):
            if (n.name, k) in self._keys:
                is_final = self._at_the_end or not isinstance(leaf, Tensor)
                self._kept[n.name, k] = leaf if is_final else leaf.clone()
        return result

    def _compute(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        return self._call(node, *map_arg((node.args, node.kwargs), self.env.__getitem__))

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_leaves(self._concrete, (args, kwargs))
        target: Any = node.target
        return target(*args, **kwargs)

    def _concrete(self, leaf: Any) -> Any:
        is_symbolic = isinstance(leaf, torch.SymInt)
        return notation.evaluate(fakes.spelled(leaf), self._sizes) if is_symbolic else leaf


class Wide(Eager):
    """Every float is a float64. With a `seed`, each op's result is blurred as rounding would.

    An op that has no such kernel, that draws random numbers, or that is not torch's own runs in
    its traced dtypes.
    """

    def __init__(
        self, module: GraphModule, keys: Container[Key], at_the_end: bool, seed: int | None
    ) -> None:
        super().__init__(module, keys, at_the_end)
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def results(self, inputs: Sequence[Any]) -> dict[Key, Any]:
        """Noise on the inputs stands for that on the terms of a sum, which may cancel."""
        wide = copies(inputs, _wide_dtype)
        for x, given in zip(wide, inputs, strict=True):
            is_double = isinstance(given, Tensor) and given.dtype is torch.float64
            self._blur(x, torch.float64 if is_double else torch.float32)
        return super().results(wide)

    def _compute(self, node: Node) -> Any:
        result = super()._compute(node)
        if node.op == "get_attr":
            return _widened(result)
        if node.op == "call_function" and _is_new(node.target):
            traced = nodes.leaves(node.meta.get("val"))
            for x, example in zip(nodes.leaves(result), traced, strict=False):
                if isinstance(example, Tensor):
                    self._blur(x, example.dtype, unset="empty" in nodes.op_name(node.target))
        return result

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        target = node.target
        if target in _PASS_ON:
            return super()._call(node, args, kwargs)
        if (
            nodes.is_builtin(target)
            and not nodes.may_be_random(target)
            and target is not aten.view.dtype
        ):
            try:
                result = super()._call(node, *map_leaves(_wide_argument, (args, kwargs)))
                return map_leaves(_widened, result)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError, ValueError):
                pass
        return map_leaves(_widened, self._call_as_traced(node))

    def _call_as_traced(self, node: Node) -> Any:
        narrowed: list[tuple[Tensor, Tensor]] = []

        def narrow(operand: Node) -> Any:
            x, example = self.env[operand], operand.meta.get("val")
            if not isinstance(x, Tensor) or example is None or x.dtype is example.dtype:
                return x
            if "attention" in nodes.op_name(node.target):
                # Noise on its operands stands for the rounding of its weights.
                (x,) = copies([x], _wide_dtype)
                self._blur(x, example.dtype)
            narrowed.append((x, copies([x], lambda _: example.dtype)[0]))
            return narrowed[-1][1]

        result = super()._call(node, *map_arg((node.args, node.kwargs), narrow))
        for wide, given in () if nodes.is_pure(node.target) else narrowed:
            if not torch.allclose(_widened(wide.to(given.dtype)), _widened(given), 0, 0, True):
                wide.copy_(given)  # the op mutated it
        return result

    def _blur(self, x: Any, dtype: torch.dtype, *, unset: bool = False) -> None:
        """What is `unset` may hold anything, so it differs from run to run."""
        if self._seed is None or not is_strided(x) or 0 in x.stride():
            return
        if unset:
            x.fill_(math.nan if x.is_floating_point() else self._seed % 2)
        elif x.dtype is torch.float64 and dtype in FORMATS and dtype.is_floating_point:
            if x.device not in self._generators:
                self._generators[x.device] = torch.Generator(x.device).manual_seed(self._seed)
            deviation = torch.finfo(dtype).eps * (
                NARROW_NOISE if dtype.itemsize < 4 else WIDE_NOISE
            )
            x.mul_(torch.empty_like(x).normal_(1, deviation, generator=self._generators[x.device]))


def _is_new(target: Any) -> bool:
    is_view = nodes.is_builtin(target) and nodes.may_alias(target)
    return nodes.is_op(target) and not is_view


def _wide_argument(item: Any) -> Any:
    is_float = isinstance(item, torch.dtype) and item.is_floating_point and item in FORMATS
    return torch.float64 if is_float else item


def _wide_dtype(x: Tensor) -> torch.dtype:
    dtype: torch.dtype = _wide_argument(x.dtype)
    return dtype


def _widened(x: Any) -> Any:
    is_narrow = isinstance(x, Tensor) and x.dtype is not _wide_dtype(x)
    return copies([x], _wide_dtype)[0] if is_narrow else x
