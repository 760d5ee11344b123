"""Steps that run in ATen or in Python: library calls by design, and fallbacks with a reason."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from braze import sizes
from braze.errors import FakeMismatch
from braze.frontend import constraints, nodes
from braze.ir.expr import Value
from braze.ir.graph import Call, Native, Number, Opaque, Port, Window
from braze.lower.builder import Builder
from braze.sizes import Size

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
    results: int
    constants: Mapping[int, float]  # the results that tracing took to be fixed

    def __call__(self, *operands: Any) -> Sequence[Any]:
        args, kwargs = map_leaves(
            lambda leaf: operands[leaf.position] if isinstance(leaf, _Hole) else leaf,
            self.arguments,
        )
        result = self.target(*args, **kwargs)
        leaves = nodes.leaves(result) if self.results else []
        if len(leaves) != self.results:
            raise FakeMismatch(nodes.op_name(self.target), f"{len(leaves)} values", self.results)
        for position, promised in self.constants.items():
            if leaves[position] != promised:
                raise FakeMismatch(nodes.op_name(self.target), leaves[position], promised)
        return [*leaves, *(read(result) for read in self.readers)]


def add_call(
    b: Builder,
    target: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Sequence[Any],
    *,
    reason: str | None = None,
    learned: Sequence[tuple[Number, Callable[[Any], Any]]] = (),
    given: Window | None = None,
) -> None:
    """Add a call whose arguments hold ports and sizes. Without a `reason` it is a library call.

    `results` are the leaves of what it returns, as ports or traced numbers, and `learned` the
    numbers read off that. `given` is a new tensor that it fills, passed as `out`.
    """
    operands: list[Port] = [] if given is None else [given]
    args, kwargs = map_leaves(as_port, (tuple(args), dict(kwargs)))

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
    ports = [x if isinstance(x, Window | Opaque) else None for x in results]
    constants = {k: x for k, x in enumerate(results) if isinstance(x, int | float)}
    checks = not any(ports) and given is None
    trusted = not constraints.is_custom(target) or constraints.needs_contiguous(target)
    b.steps.append(
        Call(
            run=_Invocation(
                target,
                (hollow_args, hollow_kwargs),
                readers,
                len(results),
                {} if trusted else constants,
            ),
            operands=tuple(operands[given is not None :]),
            results=(*ports, *(symbol for symbol, _ in learned)),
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
            trusted=trusted,
        )
    )


def add_check(
    b: Builder,
    verify: Callable[..., Sequence[Any]],
    operands: Sequence[Number],
    pairs: Sequence[tuple[Size, Size]] | None,
) -> None:
    """Add a step that calls `verify` to raise, unless the executor finds each pair in order."""
    origin = replace(b.origin, op="check of a size")
    if pairs is None:
        reason = "it compares floating-point numbers"
        b.steps.append(Call(verify, tuple(operands), (), (origin,), reason, barrier=True))
    else:
        unless = tuple(dict.fromkeys(pairs))
        b.steps.append(Call(verify, tuple(operands), (), (origin,), barrier=True, unless=unless))


def read_bits(b: Builder, element: Window, bits: Number) -> None:
    """Add the step that reads one element in the CPU's memory as an unsigned integer."""
    b.steps.append(Call(None, (element,), (bits,), (b.origin,), barrier=True))


def as_port(leaf: Any) -> Any:
    return Number(leaf) if isinstance(leaf, sizes.Poly) else leaf


def new_window(b: Builder, value: Value, order: Sequence[int] | None = None) -> Window:
    """All of `value`, packed with its dimensions in `order`."""
    strides = b.strides[value] = sizes.dense_strides(value.shape, order)
    return Window(value, value.shape, strides)
