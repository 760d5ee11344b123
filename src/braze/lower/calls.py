"""Steps that run in ATen or in Python: library calls by design, and fallbacks with a reason."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from braze import sizes
from braze.frontend import nodes
from braze.ir.expr import Value
from braze.ir.graph import Call, Native, Number, Opaque, Port, Window
from braze.lower.builder import Builder

aten = torch.ops.aten

# Library calls, with the overload that writes into a tensor of braze's where there is one.
LIBRARY: Mapping[Any, Any] = {
    aten.mm.default: aten.mm.out,
    aten.addmm.default: aten.addmm.out,
    aten.bmm.default: aten.bmm.out,
    aten.baddbmm.default: aten.baddbmm.out,
    aten.mv.default: None,
    aten.addmv.default: None,
    aten.dot.default: None,
    aten.convolution.default: None,
    aten.convolution_backward.default: None,
    aten._scaled_dot_product_cudnn_attention.default: None,
    aten._scaled_dot_product_cudnn_attention_backward.default: None,
    aten._scaled_dot_product_efficient_attention.default: None,
    aten._scaled_dot_product_efficient_attention_backward.default: None,
    aten._scaled_dot_product_flash_attention.default: None,
    aten._scaled_dot_product_flash_attention_backward.default: None,
    aten._scaled_dot_product_flash_attention_for_cpu.default: None,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: None,
}


@dataclass(frozen=True)
class _Hole:
    position: int


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list):
        return [map_leaves(function, item) for item in tree]
    if isinstance(tree, tuple):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return function(tree)


@dataclass(frozen=True)
class _Invocation:
    """Calls `target` with the holes in its arguments filled, and flattens what it returns."""

    target: Any
    arguments: tuple[Any, Any]
    readers: Sequence[Callable[[Any], Any]]
    returns: bool

    def __call__(self, *operands: Any) -> Sequence[Any]:
        args, kwargs = map_leaves(
            lambda leaf: operands[leaf.position] if isinstance(leaf, _Hole) else leaf,
            self.arguments,
        )
        result = self.target(*args, **kwargs)
        return [*(nodes.leaves(result) if self.returns else ()), *(r(result) for r in self.readers)]


def add_call(
    b: Builder,
    target: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Sequence[Port | None],
    *,
    reason: str | None = None,
    learned: Sequence[tuple[Number, Callable[[Any], Any]]] = (),
    given: Window | None = None,
) -> None:
    """Add a call whose arguments hold ports and sizes. Without a `reason` it is a library call.

    `results` are the leaves of what it returns, and `learned` the numbers read off that.
    `given` is a new tensor that it fills, passed as `out`.
    """
    operands: list[Port] = [] if given is None else [given]
    args, kwargs = map_leaves(_as_port, (tuple(args), dict(kwargs)))

    def hollow(leaf: Any) -> Any:
        if not isinstance(leaf, Window | Number | Opaque):
            return leaf
        operands.append(leaf)
        return _Hole(len(operands) - 1)

    hollow_args, hollow_kwargs = map_leaves(hollow, (args, kwargs))
    if given is not None:
        hollow_kwargs["out"] = _Hole(0)
    readers = [read for _, read in learned]
    mutated = nodes.mutated_arguments(target, args, kwargs)
    checks = not any(port is not None for port in results) and given is None
    b.steps.append(
        Call(
            run=_Invocation(target, (hollow_args, hollow_kwargs), readers, bool(results)),
            operands=tuple(operands[given is not None :]),
            results=(*results, *(symbol for symbol, _ in learned)),
            origins=(b.origin,),
            reason=reason,
            native=None
            if reason
            else Native(target, tuple(nodes.positional(target, args, kwargs))),
            given=() if given is None else (given,),
            overwrites=tuple(port.value for port in mutated if isinstance(port, Window)),
            aliases=given is None and nodes.may_alias(target),
            ordered=nodes.is_random(target) or (given is None and not nodes.is_pure(target)),
            barrier=bool(learned) or checks,
        )
    )


def read_bits(b: Builder, element: Window, bits: Number) -> None:
    """Add the step that reads one element in the CPU's memory as an unsigned integer."""
    b.steps.append(Call(None, (element,), (bits,), (b.origin,), barrier=True))


def _as_port(leaf: Any) -> Any:
    return Number(leaf) if isinstance(leaf, sizes.Poly) else leaf


def new_window(b: Builder, value: Value, order: Sequence[int] | None = None) -> Window:
    """All of `value`, packed with its dimensions in `order`."""
    strides = b.strides[value] = sizes.dense_strides(value.shape, order)
    return Window(value, value.shape, strides)
