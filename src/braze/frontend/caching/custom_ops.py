"""What is registered for an op from outside torch's core, as far as tracing consults it.

The dispatcher does not give back a kernel's function. So an op is refused if tracing would run a
kernel whose rule is kept nowhere else. Kernels for devices run only when the graph is called.
"""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch

from braze.errors import Unstorable
from braze.frontend import collectives, nodes, overrides

# Tracing takes an op's fake implementation in place of its kernel for `Meta`.
_BELOW_TRACING = re.compile(
    r"(Sparse|SparseCsr|Quantized|Mkldnn|NestedTensor)?(CPU|CUDA|HIP|XPU|MPS|XLA|PrivateUse1|Meta)"
    r"|CompositeExplicitAutograd"
)
_DEFINER = nodes.TORCH_FOLDER + "_library/custom_ops.py"
_TRITON_DEFINER = nodes.TORCH_FOLDER + "_library/triton.py"
# The attributes of a `custom_op` that serve only its kernels for devices.
_UNTRACED = {"_init_fn", "_backend_fns", "_disabled_kernel", "_lib", "_opoverload"}
_DISPATCHED = "_torch_dispatch_fns"
# How many kernels torch gives each collective. Their rules read nothing but their arguments.
_COLLECTIVES = {
    "_c10d_functional::broadcast": 2,
    **{
        f"_c10d_functional::{name}": 3
        for name in (
            *("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "wait_tensor"),
            *("all_reduce_coalesced", "all_gather_into_tensor_coalesced", "all_to_all_single"),
            "reduce_scatter_tensor_coalesced",
        )
    },
}
MODULES = ("torch.library", "torch._library", "torch.distributed._functional_collectives")
"""Prefixes of the modules through which tracing reaches these ops' rules."""


def is_one(target: object) -> bool:
    """Whether `target` is such an op, or the packet of its overloads."""
    is_op = isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_op and str(target).partition(".")[0] not in ("aten", "prims")


def registered(op: Any) -> list[object]:
    """Plain values, other ops and Python functions. Raises `Unstorable` if they are not all."""
    if not nodes.is_overload(op):
        return [getattr(op, name) for name in op.overloads()]
    entry = torch._library.simple_registry.singleton.find(op.name())
    tables = (
        *torch._decomp.global_decomposition_table.values(),
        torch._subclasses.fake_impls.op_implementations_dict,
    )
    is_defined = all(_is_from(_DEFINER, x) for x in entry.torch_dispatch_rules._data.values())
    if op.py_kernels or op.python_key_table or op.functorch_table or not is_defined:
        raise Unstorable(f"{op} has a rule in torch's Python dispatcher")
    return [
        (str(op._schema), sorted(map(str, op.tags)), nodes.is_written_in_python(op)),
        (str(entry.effect.effect), op in torch.fx.node._side_effectful_functions),
        [table.get(op) for table in tables],
        _of_collective(op) if op.name() in _COLLECTIVES else _rules(op, entry.fake_impl.kernel),
    ]


def _is_from(file: str, function: Any) -> bool:
    return inspect.isfunction(function) and function.__code__.co_filename == file


def _of_triton_op(op: Any, rule: Any) -> object:
    """Its one rule in the Python dispatcher traces the function that launches the kernels."""
    if not _is_from(_TRITON_DEFINER, rule):
        raise Unstorable(f"{op} has a rule in torch's Python dispatcher")
    return inspect.getclosurevars(rule).nonlocals


def _rules(op: Any, fake: Any) -> object:
    if fake is None:
        raise Unstorable(f"{op} has no fake implementation from register_fake")
    definition = torch._library.custom_ops._maybe_get_opdef(op)
    traced = {
        k: file for k, file in overrides.kernels(op.name()) if not _BELOW_TRACING.fullmatch(k)
    }
    for key, file in traced.items():
        if definition is None or file != _DEFINER:
            raise Unstorable(f"{op} has a kernel at the key {key} that custom_op did not make")
    function = fake.func
    if getattr(function, "__qualname__", "") == "_check_pystubs_once.<locals>.inner":
        function = inspect.getclosurevars(function).nonlocals["func"]
    if definition is None:
        return function
    rules = {name: item for name, item in vars(definition).items() if name not in _UNTRACED}
    rules[_DISPATCHED] = [
        _of_triton_op(op, rule) for rule in getattr(definition, _DISPATCHED).values()
    ]
    return sorted(traced), rules, None if _is_from(_DEFINER, function) else function


def _of_collective(op: Any) -> object:
    """All of them, since the gradient of one is another, and where they may be recorded."""
    if torch._functorch.config._sync_decision_cross_ranks:
        raise Unstorable("its ranks exchange messages while they trace it")
    if torch._C._dispatch_dump(op.name()).count(" :: ") != _COLLECTIVES[op.name()]:
        raise Unstorable(f"{op} has other kernels than torch's")
    ops = [getattr(torch.ops._c10d_functional, name.partition("::")[2]) for name in _COLLECTIVES]
    return ops, collectives.nccl_groups()
