"""A Program's host calls as C statements. One that only Python can make is refused."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from braze.errors import Unstorable
from braze.frontend import nodes, overrides
from braze.ir import host
from braze.ir.host import Hole, HostCall, Invoke
from braze.ir.program import Cell, Program, Step, steps_of
from braze.package.standalone import spelling
from braze.runtime import dispatcher
from braze.runtime.loader import torch_library

ADAPTER = "braze_adapter"  # see runtime/scalars.cpp

# Ops in Python that a library puts in place of an ATen op, and only while it is traced.
_EAGERS_OPS = {"transformers.grouped_mm_fallback.default": torch.ops.aten._grouped_mm.default}
_NUMBERS = {Cell.BOOL: "bool", Cell.INT: "int", Cell.FLOAT: "float"}  # narrowest first
_RETURNS = {"Tensor": "t", "List[Tensor]": "l"}
_READERS = {"Tensor": "handle", "float": "real", "int": "integer", "bool": "integer"}
_NO_PYTHON = "and a standalone project runs without Python"


def statements(program: Program) -> Iterator[str]:
    in_shim = {
        operands[0]
        for (first, tried), (_, operands) in itertools.pairwise(steps_of(program.code))
        if first is Step.NATIVE and hasattr(torch_library(), program.functions[tried[0]])
    }
    cells = {
        operands[0]: operands[2::2]
        for step, operands in steps_of(program.code)
        if step in (Step.HOST, Step.ENQUEUE)
    }
    for number, call in enumerate(program.callbacks):
        if isinstance(call, Invoke) and number in in_shim:
            yield f"return {_failure(f'torch could not run {call.where}')};"
        else:
            yield f"return {_expression(call, cells.get(number, ()))};"


def _expression(call: HostCall, cells: Sequence[int]) -> str:
    """`cells` say what kind each operand is."""
    match call:
        case host.Allocate():
            return _failure(f"could not allocate a tensor of {call.dtype} on {call.device}")
        case host.Conform():
            kind = f"{spelling.dtype(call.dtype)}, {spelling.device(call.device)}"
            return f"braze_conform(call, {spelling.text(call.op)}, {kind}, {call.restrides:d})"
        case host.Verify():  # the executor has found that one of them is false
            return _failure("; or ".join(message for _, message in call.conditions))
        case host.Refuse():
            pattern = re.sub(r"\{\d+\}", "%lld", call.message.replace("%", "%%"))
            numbers = (
                f", braze_integer(call, {k})" for k in re.findall(r"\{(\d+)\}", call.message)
            )
            return f"braze_fail({spelling.text(pattern)}{''.join(numbers)})"
        case host.Poll():
            return "0"
        case host.Evaluate():
            raise Unstorable(f"its arithmetic on sizes needs sympy, {_NO_PYTHON}", call.where)
        case host.Invoke():
            return _dispatch(call, cells)
    raise Unstorable(f"it has a host call of the kind {type(call).__name__}, {_NO_PYTHON}")


def _failure(message: str) -> str:
    return f'braze_fail("%s", {spelling.text(message)})'


def _dispatch(call: Invoke, cells: Sequence[int]) -> str:
    op = _EAGERS_OPS.get(str(call.target), call.target)
    if not nodes.is_overload(op) or op.namespace == "prims" or nodes.is_written_in_python(op):
        raise Unstorable(f"{nodes.op_name(op)} is written in Python, {_NO_PYTHON}", call.where)
    if nodes.is_builtin(op) and any(x.file.endswith(".py") for x in overrides.of(op.name())):
        raise Unstorable(f"{op} is overridden in Python, {_NO_PYTHON}", call.where)
    try:
        arguments = nodes.positional(op, call.args, call.kwargs)
        declared = nodes.exact_argument_types(op)
        kinds = [_as_passed(kind, x, cells) for kind, x in zip(declared, arguments, strict=True)]
        stack = list(map(_item, kinds, arguments))
        returns = "".join(_known(_RETURNS, kind) for kind in nodes.result_types(op))
        sizes = [number for path in call.paths for number in _size_at(path, returns)]
    except Unstorable as error:
        raise Unstorable(f"{error.problem}, {_NO_PYTHON}", call.where) from None
    stack += ["0"] * (max(len(returns), 1) - len(stack))
    name, _, overload = op.name().partition(".")
    target = f"{spelling.text(name)}, {spelling.text(overload)}"
    if kinds != declared:
        target = f'{ADAPTER}({target}, "{_signature(kinds, nodes.result_types(op))}"), ""'
    fields = [spelling.text(call.where), target, spelling.text(returns), str(call.leaves)]
    described = f"&(braze_op){{{', '.join(fields)}, {spelling.items('int64_t', sizes)}}}"
    return f"braze_dispatch(call, {described},\n        (uint64_t[]){{{', '.join(stack)}}})"


def _as_passed(kind: str, x: Any, cells: Sequence[int]) -> str:
    """`kind`, with the type of the number `x` where that is given for a Scalar or a tensor."""
    found = {
        _NUMBERS.get(Cell(cells[leaf.position])) if isinstance(leaf, Hole) else type(leaf).__name__
        for leaf in nodes.leaves(x)
    }
    widest = next((number for number in reversed(_NUMBERS.values()) if number in found), None)
    return re.sub("number|^Tensor$", widest, kind) if widest else kind


def _signature(kinds: Sequence[str], results: Sequence[str]) -> str:
    """As a schema spells it."""

    def spelled(kind: str) -> str:
        outer, _, inner = kind.removesuffix("]").partition("[")
        if inner:
            return spelled(inner) + {"Optional": "?", "List": "[]"}[outer]
        return "Scalar" if kind == "number" else kind

    arguments = (f"{spelled(kind)} a{k}" for k, kind in enumerate(kinds))
    return f"({', '.join(arguments)}) -> ({', '.join(map(spelled, results))})"


def _item(kind: str, x: Any) -> str:
    """One argument on the dispatcher's stack."""
    outer, _, inner = kind.removesuffix("]").partition("[")
    if outer == "Optional":
        return "0" if x is None else f"braze_some({_item(inner, x)})"
    if outer == "List" and isinstance(x, list | tuple):
        parts = ", ".join(_item(inner, part) for part in x)
        return f"braze_list({len(x)}, (uint64_t[]){{{parts or 0}}})"
    if isinstance(x, Hole):
        return f"braze_{_known(_READERS, kind)}(call, {x.position})"
    if kind == "str":
        return f"braze_string({spelling.text(x)})"
    if isinstance(x, torch.dtype):
        return spelling.dtype(x)
    if (word := dispatcher.constant(kind, x)) is not None:
        return spelling.integer(word)
    raise _lacking("complex number" if isinstance(x, complex) else kind)


def _size_at(path: host.Path, returns: str) -> tuple[int, int]:
    """The position of a returned tensor, and one of its dimensions."""
    match path:
        case (("call", "size"), ("item", dim)):
            return 0, dim
        case (("item", position), ("call", "size"), ("item", dim)) if "l" not in returns[:-1]:
            return position, dim
    raise _lacking("number")


def _known(table: Mapping[str, str], kind: str) -> str:
    if kind not in table:
        raise _lacking(kind)
    return table[kind]


def _lacking(kind: str) -> Unstorable:
    return Unstorable(f"torch's C interface cannot pass this op a {kind}, or take one from it")
