"""Carries out a Program's host calls in Python."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from braze.errors import FakeMismatch
from braze.frontend import nodes
from braze.frontend.tensors import owns_storage
from braze.ir import host
from braze.ir.host import Hole, HostCall, map_leaves
from braze.ir.program import Entry
from braze.targets.gpu import driver

REMEMBERED = 1024  # results of each formula: sympy takes milliseconds, and sizes repeat

_KEYS: Mapping[str, Callable[[Any, Any], Any]] = {
    "item": operator.getitem,
    "attribute": getattr,
    "call": lambda found, name: getattr(found, name)(),
    "divide": operator.floordiv,
}


def callback(call: HostCall, kernel: Callable[[int], Entry]) -> Callable[..., Sequence[Any]]:
    """`kernel` loads one of the Program's."""
    if isinstance(call, host.HostedLaunch):
        return functools.partial(_launch, call, functools.cache(kernel))
    if isinstance(call, host.Invoke) and call.target is torch.ops.aten.bmm.dtype_out:
        call = replace(call, target=_partial_sums)
    run = functools.partial(_RUNNERS[type(call)], call)
    return (
        functools.lru_cache(REMEMBERED)(run) if type(call) in (host.Evaluate, host.Verify) else run
    )


def _invoke(call: host.Invoke, *operands: Any) -> Sequence[Any]:
    args, kwargs = map_leaves(
        lambda leaf: operands[leaf.position] if isinstance(leaf, Hole) else leaf,
        (call.args, call.kwargs),
    )
    result = call.target(*args, **kwargs)
    leaves = nodes.leaves(result) if call.leaves else []
    if len(leaves) != call.leaves:
        raise FakeMismatch(nodes.op_name(call.target), f"{len(leaves)} values", call.leaves)
    for position, promised in call.constants.items():
        if leaves[position] != promised:
            raise FakeMismatch(nodes.op_name(call.target), leaves[position], promised)
    return [*leaves, *(_follow(path, result) for path in call.paths)]


def _partial_sums(a: Tensor, b: Tensor, dtype: torch.dtype, *, out: Tensor) -> Any:
    """The batched product of a decomposed K.

    It is chosen only where torch accepts it, but Dynamo has no guard on the setting that decides.
    """
    if a.dtype is torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return torch.bmm(a.to(dtype), b.to(dtype), out=out)
    return torch.ops.aten.bmm.dtype_out(a, b, dtype, out=out)


def _launch(
    call: host.HostedLaunch,
    kernel: Callable[[int], Entry],
    variant: int,
    programs: int,
    *words: int,
) -> Sequence[Any]:
    if programs > 0:
        driver.launch(kernel(call.first + variant), programs, words, call.device)
    return ()


def _fill(call: host.Fill, table: Tensor, *words: int) -> Sequence[Any]:
    table.view(torch.int64).copy_(torch.tensor(words, device="cpu"))
    return ()


def _follow(path: host.Path, found: Any) -> Any:
    for kind, key in path:
        found = _KEYS[kind](found, key)
    return found


def _halves(numbers: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    return numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]


def _allocate(call: host.Allocate, *layout: int) -> tuple[Tensor]:
    return (torch.empty_strided(*_halves(layout), dtype=call.dtype, device=call.device),)


def _conform(call: host.Conform, tensor: object, *layout: int) -> tuple[Tensor]:
    shape, strides = _halves(layout)
    promised = (call.dtype, call.device, shape)
    if not isinstance(tensor, Tensor):
        raise FakeMismatch(call.op, tensor, _describe(*promised))
    if (tensor.dtype, tensor.device, tensor.shape) != promised:
        got = _describe(tensor.dtype, tensor.device, tensor.shape)
        raise FakeMismatch(call.op, got, _describe(*promised))
    steps = zip(shape, strides, tensor.stride(), strict=True)
    if 0 in shape or all(n == 1 or a == b for n, a, b in steps):
        return (tensor,)
    if not call.restrides:
        raise FakeMismatch(call.op, f"strides {tensor.stride()}", f"strides {strides}")
    return (_copy(tensor, strides),)


def _unshare(call: host.Unshare, tensor: Tensor) -> tuple[Tensor]:
    return (tensor if owns_storage(tensor) else _copy(tensor, tensor.stride()),)


def materialise(item: object) -> object:
    """A tensor that holds the elements of `item` in memory, if that is a tensor."""
    if not isinstance(item, Tensor):
        return item
    dense = item if item.layout is torch.strided else item.to_dense()
    return _copy(dense, dense.stride())


def _copy(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    new = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None if step else 1) for step in strides)
    new[distinct].copy_(tensor.detach()[distinct])
    return new


def _describe(dtype: torch.dtype, device: torch.device, shape: Sequence[int]) -> str:
    return f"{dtype} of shape {tuple(shape)} on {device}"


def _evaluate(call: host.Evaluate, *numbers: float) -> tuple[Any]:
    from braze.frontend import formulas  # sympy is slow to import, and few Programs need it

    return (call.kind(formulas.value(call.formula, numbers)),)


def _verify(call: host.Verify, *numbers: float) -> tuple[()]:
    from braze.frontend import formulas

    formulas.verify(call, numbers)
    return ()


def _refuse(call: host.Refuse, *numbers: float) -> tuple[()]:
    raise call.exception(call.message.format(*numbers))


_RUNNERS: Mapping[type, Callable[..., Sequence[Any]]] = {
    host.Invoke: _invoke,
    host.Fill: _fill,
    host.Allocate: _allocate,
    host.Conform: _conform,
    host.Unshare: _unshare,
    host.Evaluate: _evaluate,
    host.Verify: _verify,
    host.Refuse: _refuse,
    host.Poll: lambda call: (),
}
