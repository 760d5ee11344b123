"""Steps that run in ATen or in Python: library calls by design, and fallbacks with a reason."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from braze import sizes
from braze.frontend import constraints, nodes
from braze.ir.expr import Value
from braze.ir.graph import Call, Native, Number, Opaque, Port, Window
from braze.ir.host import Hole, Invoke, Path, Refuse, Verify, map_leaves
from braze.ir.origin import Origin
from braze.lower.builder import Builder
from braze.sizes import Size

aten = torch.ops.aten

# Library calls, with the overload that writes into a tensor of braze's where there is one.
LIBRARY: Mapping[Any, Any] = {
    aten.mm.default: aten.mm.out,
    aten.addmm.default: aten.addmm.out,
    aten.bmm.default: aten.bmm.out,
    aten.baddbmm.default: aten.baddbmm.out,
    aten._scaled_mm.default: aten._scaled_mm.out,
    aten.mv.default: None,
    aten.addmv.default: None,
    aten.dot.default: None,
    aten.resolve_conj.default: None,
    aten.view_as_complex.default: None,
    aten.view_as_real.default: None,
    aten.convolution.default: None,
    aten.convolution_backward.default: None,
    aten._flash_attention_forward.default: None,
    aten._flash_attention_backward.default: None,
    aten._scaled_dot_product_cudnn_attention.default: None,
    aten._scaled_dot_product_cudnn_attention_backward.default: None,
    aten._scaled_dot_product_efficient_attention.default: None,
    aten._scaled_dot_product_efficient_attention_backward.default: None,
    aten._scaled_dot_product_flash_attention.default: None,
    aten._scaled_dot_product_flash_attention_backward.default: None,
    aten._scaled_dot_product_flash_attention_for_cpu.default: None,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: None,
}


def add_call(b: Builder, *args: Any, **kwargs: Any) -> None:
    b.steps.append(new_call(b.origin, *args, **kwargs))


def new_call(
    origin: Origin,
    target: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Sequence[Any],
    *,
    reason: str | None = None,
    learned: Sequence[tuple[Number, Path]] = (),
    given: Window | None = None,
) -> Call:
    """A call whose arguments hold ports and sizes. Without a `reason` it is a library call.

    `results` are the leaves of what it returns, as ports or traced numbers, and `learned` the
    numbers read off that. `given` is a new tensor that it fills, passed as `out`.
    """
    operands: list[Port] = [] if given is None else [given]
    args, kwargs = map_leaves(as_port, (tuple(args), dict(kwargs)))

    def hollow(leaf: Any) -> Any:
        if not isinstance(leaf, Window | Number | Opaque):
            return leaf
        operands.append(leaf)
        return Hole(len(operands) - 1)

    hollow_args, hollow_kwargs = map_leaves(hollow, (args, kwargs))
    if given is not None:
        hollow_kwargs["out"] = Hole(0)
    mutated = nodes.mutated_arguments(target, args, kwargs)
    ports = [x if isinstance(x, Window | Opaque) else None for x in results]
    constants = {k: x for k, x in enumerate(results) if isinstance(x, int | float)}
    checks = not any(ports) and given is None
    trusted = not constraints.is_custom(target) or constraints.needs_contiguous(target)
    # Passes follow only values from step to step, so the order must stand in for an object.
    has_objects = any(isinstance(port, Opaque) for port in (*operands, *ports))
    is_functional = given is not None or nodes.is_functional(target)
    has_effect = not is_functional or nodes.is_random(target, args, kwargs)
    return Call(
        run=Invoke(
            target,
            hollow_args,
            hollow_kwargs,
            str(origin),
            len(results),
            tuple(path for _, path in learned),
            {} if trusted else constants,
        ),
        operands=tuple(operands[given is not None :]),
        results=(*ports, *(symbol for symbol, _ in learned)),
        origins=(origin,),
        reason=reason,
        native=None if reason else Native(target, tuple(nodes.positional(target, args, kwargs))),
        given=() if given is None else (given,),
        overwrites=tuple(port.value for port in mutated if isinstance(port, Window)),
        aliases=given is None and nodes.may_alias(target),
        ordered=has_effect or has_objects,
        barrier=bool(learned) or checks,
        trusted=trusted,
    )


def add_check(
    b: Builder,
    verify: Verify | Refuse,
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
