"""Raises eager's error for an op that writes to memory which it also reads, or writes twice.

Tracing makes each op functional, which loses that check. It depends on the op, so one that may
fail it is tried in eager, on new tensors that share memory as its operands do.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from braze.frontend import nodes
from braze.frontend.corrections.overlap import hint
from braze.frontend.nodes import example_value
from braze.frontend.tensors import outside_tracing, storage_address

_ASSIGNMENTS = "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift"
_OPERATORS = {getattr(operator, name) for name in _ASSIGNMENTS.split()}
# Dynamo keeps only the last layout of a tensor that one of these has changed.
_RESHAPING = "as_strided_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_ transpose_"


def refuse(module: GraphModule) -> None:
    """For Dynamo's graph."""
    calls = [node for node in module.graph.nodes if node.op in ("call_function", "call_method")]
    if not {*_RESHAPING.split(), "unsqueeze_"} & set(map(_name, calls)):
        for node in filter(_is_suspect, calls):
            _try(node)


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _is_suspect(node: Node) -> bool:
    home = getattr(node.target, "__module__", None)
    is_torchs = node.op == "call_method" or home == "torch" or nodes.is_builtin(node.target)
    updates = node.target in _OPERATORS or (is_torchs and _name(node).endswith("_"))
    written = next(iter(node.args), None) if updates else is_torchs and node.kwargs.get("out")
    if not isinstance(written, Node) or not _is_plain(x := example_value(written)):
        return False
    operands = nodes.leaves((node.args[1:], node.kwargs)) if updates else node.all_input_nodes
    others = (
        example_value(n) for n in operands if isinstance(n, Node) and (updates or n != written)
    )
    repeats = any(hint(n) > 1 and not hint(k) for n, k in zip(x.shape, x.stride(), strict=True))
    return repeats or any(_is_plain(y) and _overlap(x, y) for y in others)


def _is_plain(x: Any) -> bool:
    """Its layout is known, and not read from data."""
    if type(x).__name__ != "FakeTensor" or x.layout is not torch.strided or x.is_nested:
        return False
    return all(map(_is_known, (*x.shape, *x.stride(), x.storage_offset())))


def _is_known(number: Any) -> bool:
    return not isinstance(number, torch.SymInt) or number.node.hint is not None


def _overlap(x: Tensor, y: Tensor) -> bool:
    """Eager does not look at an operand with gaps."""
    if storage_address(x) != storage_address(y):
        return False
    first, second = _bytes(x), _bytes(y)
    is_dense = len(second) == hint(y.numel()) * y.itemsize
    return is_dense and max(first.start, second.start) < min(first.stop, second.stop)


def _bytes(x: Tensor) -> range:
    """From its first element to its last."""
    start = hint(x.storage_offset())
    last = sum((hint(n) - 1) * hint(k) for n, k in zip(x.shape, x.stride(), strict=True))
    return range(start * x.itemsize, (start + last + 1) * x.itemsize if hint(x.numel()) else 0)


def _try(node: Node) -> None:
    examples = list(map(example_value, node.all_input_nodes))
    if not all(_is_plain(x) if isinstance(x, Tensor) else _is_known(x) for x in examples):
        return
    size = max(_bytes(x).stop for x in examples if isinstance(x, Tensor))
    storages: dict[int, Tensor] = {}

    def real(operand: Node) -> Any:
        if not isinstance(x := example_value(operand), Tensor):
            return getattr(getattr(x, "node", None), "hint", x)
        fresh = torch.empty(size, dtype=torch.uint8, device="cpu")
        storage = storages.setdefault(storage_address(x), fresh).untyped_storage()
        layout: Any = (list(map(hint, each)) for each in (x.shape, x.stride()))
        new = torch.empty(0, dtype=x.dtype, device="cpu")
        new.set_(storage, hint(x.storage_offset()), *layout)
        return new if x.is_floating_point() else new.zero_()  # so that an index is in range

    with outside_tracing(), _only_overlap_raises():
        args, kwargs = map_arg((node.args, node.kwargs), real)
        op: Any = getattr(Tensor, _name(node)) if node.op == "call_method" else node.target
        op(*args, **kwargs)


@contextlib.contextmanager
def _only_overlap_raises() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # any other may come from the values, which are not the caller's
        if "single memory location" in str(error):
            raise
