"""Describes the Python that tracing runs on a user's behalf: an op's rules, a policy, a kernel.

A function is its bytecode and every value that this can reach from outside. Each such value must be
plain data, another such function, or one of the few of Python's and torch's that are listed here.
So nothing can read a file, the environment or an object's state without being refused.
"""

from __future__ import annotations

import builtins
import collections
import dis
import enum
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint

from braze.errors import Unstorable
from braze.frontend import nodes
from braze.frontend.caching import custom_ops, triton_kernels

_SPELLED = {
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, torch.Size, torch.Tag),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_LISTED = {
    builtins: (
        "abs all any bool dict divmod enumerate filter float frozenset int isinstance len list map "
        "max min pow range reversed round set slice sorted str sum tuple zip"
    ),
    collections: "defaultdict",
    functools: "partial reduce",
    torch: "Size SymInt _check finfo iinfo no_grad sym_max sym_min",
    torch.library: "get_ctx wrap_triton",
    torch.utils.checkpoint: "create_selective_checkpoint_contexts noop_context_fn",
}
_NATIVE_MODULES = {
    "math",
    "_operator",
    *(f"torch._C._{x}" for x in ("nn", "fft", "linalg", "special")),
}
_PYTHON_MODULES = ("torch.functional", "torch.nn.functional")
# Tracing knows the elements of what these return, and runs an op's real kernel on them.
_MAKE_CONSTANTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_REFUSED = {"IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_BUILD_CLASS", "LOAD_NAME"}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
CODE = (
    *("co_code", "co_exceptiontable", "co_names", "co_varnames", "co_freevars", "co_cellvars"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags"),
)


def describe(item: object) -> str:
    """Raises `Unstorable` if `item` reaches anything that could change unseen."""
    try:
        return _Walk().spelled(item, "a rule")
    except RecursionError:
        _refuse("a rule", "data that is nested too deeply")


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, object]] = {}  # each is kept, so that its id stays its own

    def spelled(self, item: Any, user: str) -> str:
        """`user` names what has reached the item."""
        kind = type(item)
        if kind in _SPELLED or (isinstance(item, enum.Enum) and _is_torchs(kind)):
            return repr(item)
        if kind is tuple:
            return f"({','.join([self.spelled(part, user) for part in item])})"
        if kind in (set, frozenset):  # whose own order differs among processes
            return kind.__name__ + self.spelled(tuple(sorted(item, key=str)), user)
        if id(item) in self._seen:
            return f"#{self._seen[id(item)][0]}"
        self._seen[id(item)] = len(self._seen), item
        if name := triton_kernels.fixed_name(item) or _fixed_name(item):
            return name
        if triton_kernels.is_kernel(item):  # by itself, so that its digest is the same anywhere
            return triton_kernels.note(item, _Walk().spelled(tuple(_parts(item, user)), user))
        user = item.__qualname__ if _is_users(item) else user
        return kind.__name__ + self.spelled(tuple(_parts(item, user)), user)


def _parts(item: Any, user: str) -> Iterator[object]:
    kind = type(item)
    if kind is list:
        yield from item
    elif kind in (dict, collections.defaultdict):
        yield from (getattr(item, "default_factory", None), *item.items())
    elif kind is functools.partial:
        yield from (item.func, item.args, item.keywords, vars(item))
    elif kind is torch._library.custom_ops.CustomOpDef:
        yield item._opoverload
    elif triton_kernels.has_parts(item):
        yield from triton_kernels.parts(item)
    elif custom_ops.is_one(item):
        yield from (str(item), *custom_ops.registered(item))
    elif _is_users(item):
        yield from (item.__defaults__, item.__kwdefaults__, vars(item))
        cells = dict(zip(item.__code__.co_freevars, item.__closure__ or (), strict=True))
        yield from _reached(item, item.__code__, cells)
    else:
        _refuse(user, getattr(item, "__name__", f"a {kind.__name__}"))


def _reached(
    function: Any, code: types.CodeType, cells: Mapping[str, types.CellType]
) -> Iterator[object]:
    """`code` is the function's own, or lies within it. `cells` are from outside the function."""
    yield from (getattr(code, name) for name in CODE)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            shared = {name: cells[name] for name in constant.co_freevars if name in cells}
            yield tuple(_reached(function, constant, shared))
        else:
            yield repr(constant) if isinstance(constant, slice) else constant
    user, names = (
        function.__qualname__,
        collections.ChainMap(function.__globals__, function.__builtins__),
    )
    for opname, name, *attributes in _accesses(code):
        if opname in _REFUSED or (opname in ("STORE_DEREF", "DELETE_DEREF") and name in cells):
            _refuse(user, f"the instruction {opname}")
        if opname == "LOAD_GLOBAL" or (opname == "LOAD_DEREF" and name in cells):
            try:
                item = names[name] if opname == "LOAD_GLOBAL" else cells[name].cell_contents
                while attributes and _is_namespace(item):
                    item = getattr(item, attributes.pop(0))
            except Exception:  # a module that loads its parts on demand may raise anything
                _refuse(user, f"a value that cannot be read from {name}")
            yield item
        for attribute in attributes:
            if attribute.startswith("_") or attribute in _MAKE_CONSTANTS:
                _refuse(user, f"the attribute {attribute}")
            if not hasattr(added := vars(torch.Tensor).get(attribute), "__get__"):  # plain data
                yield added


@functools.lru_cache(maxsize=1024)
def _accesses(code: types.CodeType) -> list[list[Any]]:
    """Each instruction's name and operand, followed by the attributes read of what it loads."""
    found: list[list[Any]] = [["", None]]
    for step in dis.get_instructions(code):
        if step.is_jump_target:
            found.append(["", None])
        if step.opname in _ATTRIBUTES:
            found[-1].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            found.append([step.opname, step.argval])
    return found


def _is_namespace(item: object) -> bool:
    """Only the attributes that code names count. It is refused if it passes the whole around."""
    is_enum = isinstance(item, enum.EnumType) and _is_torchs(item)
    ops = torch._ops.OpOverloadPacket | torch._ops.OpOverload
    return is_enum or isinstance(item, types.ModuleType | ops)


def _fixed_name(item: Any) -> str | None:
    """Of a function or a class that does only what its arguments say."""
    if isinstance(item, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return None if custom_ops.is_one(item) else f"torch.ops.{item}"
    if isinstance(item, types.FunctionType):
        is_operator = item.__globals__.get("__name__") in _PYTHON_MODULES
        is_fixed = not _is_users(item) and (is_operator or _is_listed(item))
    elif isinstance(item, types.BuiltinFunctionType):
        is_operator = getattr(torch._C._VariableFunctions, item.__name__, None) is item
        is_fixed = is_operator or item.__module__ in _NATIVE_MODULES or _is_listed(item)
    elif isinstance(item, type):
        is_error = issubclass(item, Exception) and item.__module__ == "builtins"
        is_fixed = is_error or _is_listed(item)
    else:
        return None
    is_fixed = is_fixed and item.__name__ not in _MAKE_CONSTANTS
    return f"{item.__module__}.{item.__qualname__}" if is_fixed else None


def _is_listed(item: Any) -> bool:
    homes = (home for home, names in _LISTED.items() if item.__name__ in names.split())
    return any(getattr(home, item.__name__, None) is item for home in homes)


def _is_users(item: object) -> bool:
    if not isinstance(item, types.FunctionType):
        return False
    return not item.__code__.co_filename.startswith(nodes.TORCH_FOLDER)


def _is_torchs(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "torch"


def _refuse(user: str, what: str) -> NoReturn:
    raise Unstorable(f"tracing runs {user}, which uses {what}")
