"""Recognises torch's functional collectives. Each returns at once, and a wait gives its result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from braze.frontend import nodes, overrides, private

if TYPE_CHECKING:  # a warm start loads this file, but none of the IR
    from braze.ir.graph import AnyStep

_NAMESPACE = "_c10d_functional"
# These write nothing but their results, and their last argument is the group.
_STARTS = (
    *("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"),
    *("all_reduce_coalesced", "all_gather_into_tensor_coalesced", "broadcast"),
    "reduce_scatter_tensor_coalesced",
)
# The functions of torch's C shim that run these on any device. The others have none, and the
# dispatcher would reach Python for their autograd kernels.
IN_SHIM = {
    f"{_NAMESPACE}::{op}": f"aoti_torch_cpu_{_NAMESPACE}_{op}"
    for op in ("all_reduce", "wait_tensor")
}


def name(target: Any) -> str | None:
    is_one = nodes.is_overload(target) and target.namespace == _NAMESPACE
    return str(target.overloadpacket.__name__) if is_one else None


def is_wait(target: Any) -> bool:
    return name(target) == "wait_tensor"


def passed_over(functions: Container[str]) -> set[str]:
    """Those of the shim's that must not run, since another kernel is registered for their op."""
    with private.optional("looking for overridden kernels"):
        foreign = (x for op in IN_SHIM if IN_SHIM[op] in functions for x in overrides.of(op))
        return {IN_SHIM[x.op] for x in foreign if not x.key.startswith(("Autograd", "Meta"))}
    return set(IN_SHIM.values())


def _run(step: AnyStep) -> Any:
    return getattr(step, "run", None)


def starts(step: AnyStep) -> bool:
    return name(getattr(_run(step), "target", None)) in _STARTS and bool(step.reads)


def waits(step: AnyStep) -> bool:
    return is_wait(getattr(_run(step), "target", None)) and bool(step.reads)


def group(step: AnyStep) -> object:
    """That of a step that `starts` a collective: as a rule, its name."""
    run = _run(step)
    return nodes.positional(run.target, run.args, run.kwargs)[-1]


def nccl_groups() -> list[str]:
    """The names of those whose collectives only put work on a GPU's streams."""
    with private.optional("recording collectives"):
        names = torch.distributed.distributed_c10d._world.pg_names
        configs = {name: torch.distributed.get_backend_config(x) for x, name in names.items()}
        return sorted(name for name, config in configs.items() if "cuda:nccl" in config.split(","))
    return []


def are_paired(steps: Sequence[AnyStep]) -> bool:
    """Whether the results of collectives and the waits match one to one."""
    started = Counter(value for step in steps if starts(step) for value in step.writes)
    return started == Counter(value for step in steps if waits(step) for value in step.reads)


def latest_waits(steps: Sequence[AnyStep]) -> list[int]:
    """For each step, the position of the last wait that its operands come from, or -1."""
    found = [k if waits(step) else -1 for k, step in enumerate(steps)]
    if max(found, default=-1) >= 0:
        writer = {value: k for k, step in enumerate(steps) for value in step.writes}
        for k, step in enumerate(steps):
            found[k] = max([found[k], *(found[writer[v]] for v in step.reads if v in writer)])
    return found


def _of_contiguous(op: Any) -> Callable[..., Any]:
    def decompose(operand: Tensor | list[Tensor], *args: Any) -> Any:
        if isinstance(operand, Tensor):
            return NotImplemented if operand.is_contiguous() else op(operand.contiguous(), *args)
        packed = all(x.is_contiguous() for x in operand)
        return NotImplemented if packed else op([x.contiguous() for x in operand], *args)

    return decompose


# These return contiguous tensors, but their fake kernels keep the operand's strides. Restriding
# such a result would read it before it has arrived.
WITH_CONTIGUOUS_OPERANDS: Mapping[Any, Callable[..., Any]] = {
    op.default: _of_contiguous(op.default)
    for name in ("all_reduce_coalesced", "broadcast")
    if (op := getattr(getattr(torch.ops, _NAMESPACE), name, None)) is not None
}
