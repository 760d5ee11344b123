"""What a trace depends on though Dynamo has no guard for it, since it holds within one process."""

from __future__ import annotations

import contextlib
import functools
import os
import sysconfig
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast
from unittest import mock

import torch

from braze.errors import Unreadable, Unstorable
from braze.frontend import nodes
from braze.frontend.caching import members
from braze.frontend.caching.values import SPELLED, Describer

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
# Dynamo has no guards on the standard library's globals. Those of these modules hold no state.
_STATELESS = {
    *("_collections_abc", "abc", "collections", "contextlib", "copy", "copyreg", "dataclasses"),
    *("enum", "functools", "inspect", "numbers", "operator", "types", "typing", "weakref"),
}
# The functions of `os` that read one variable of the environment, all through the second of these.
_OF_ENVIRONMENT = {"getenv", "__getitem__", "encode", "decode"}
_READ_VARIABLE = type(os.environ).__getitem__.__code__


class Fold(NamedTuple):
    """A call of a function under `assume_constant_result`."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@dataclass
class Notes:
    folds: list[Fold] = field(default_factory=list)
    variables: list[Any] = field(default_factory=list)  # Dynamo's, for names in the environment
    unsourced: list[Any] = field(default_factory=list)  # functions, whose closures get no guards


@contextlib.contextmanager
def taking_notes() -> Iterator[Notes]:
    notes, dynamo = Notes(), cast(Any, torch._dynamo)
    fold = dynamo.variables.functions.invoke_and_store_as_constant
    inliner = dynamo.symbolic_convert.InliningInstructionTranslator
    begin = inliner.__init__

    def call_and_note(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        notes.folds.append(Fold(function, args, kwargs, function(*args, **kwargs)))
        return notes.folds[-1].result

    def fold_and_note(tracer: Any, function: Any, *rest: Any) -> Any:
        return fold(tracer, functools.partial(call_and_note, function), *rest)

    def begin_and_note(tracer: Any, *args: Any, **kwargs: Any) -> None:
        begin(tracer, *args, **kwargs)
        if tracer.funcvar.source is None and hasattr(tracer.funcvar, "fn"):
            notes.unsourced.append(tracer.funcvar.fn)
        if tracer.f_code is _READ_VARIABLE:
            notes.variables.append(tracer.symbolic_locals["key"])

    with (
        mock.patch.object(dynamo.variables.functions, fold.__name__, fold_and_note),
        mock.patch.object(dynamo.variables.nn_module, fold.__name__, fold_and_note),
        mock.patch.object(inliner, "__init__", begin_and_note),
    ):
        yield notes


@dataclass(frozen=True)
class Unguarded:
    folds: list[Fold]  # with the function's digest, and the result's description
    environment: dict[str, str | None]
    names: set[str]  # all that the traced code spells
    present: dict[str, set[str]]  # those of them that each module has
    unsourced: set[str]  # the digests of the functions that Dynamo had no source for
    members: list[str]
    gpus: list[object] | None

    @staticmethod
    def of(traced: list[types.CodeType], notes: Notes, describer: Describer) -> Unguarded:
        """`describer` must have described the guards, which is how it knows what they cover."""
        known = (traced[0], *(function.__code__ for function in describer.functions))
        covered = {id(inner) for code in known for inner in _within(code)}
        names: set[str] = set()
        for code in (codes := {id(code): code for code in traced}).values():
            _check(code, id(code) in covered)
            names.update(code.co_names, (x for x in code.co_consts if isinstance(x, str)))
        variables = [variable.as_python_constant() for variable in notes.variables]
        kept = (x for x in notes.unsourced if id(x.__code__) in codes)  # Dynamo may have restarted
        unsourced = {describer.digest(x) for x in kept if _keeps_values(x, describer)}
        present = {module.__name__: _among(module, names) for module in describer.modules}
        lines = list(members.Members(describer, names).lines(unsourced))
        return Unguarded(
            [_described(fold, describer) for fold in notes.folds],
            {name: os.environ.get(name) for name in variables},
            names,
            present,
            unsourced,
            lines,
            _gpus() if torch.cuda.is_initialized() else None,  # type: ignore[no-untyped-call]
        )

    def compare(self, describer: Describer) -> None:
        """Raises `Unreadable` if anything differs. The guards must have been compared."""
        for module in describer.modules:
            for name in _among(module, self.names) - self.present[module.__name__]:
                raise Unreadable(f"{module.__name__} now has an attribute {name}")
        lines = members.Members(describer, self.names).lines(self.unsourced)
        for line, stored in zip(lines, self.members, strict=True):
            if line != stored:
                raise Unreadable(f"a member of {line.partition(' ')[0]} has changed")
        for digest, args, kwargs, result in self.folds:
            function = next(x for x in describer.functions if describer.digest(x) == digest)
            if describer.exactly(function(*args, **kwargs)) != result:
                raise Unreadable(f"{function.__qualname__} now gives another result")
        for name, value in self.environment.items():
            if os.environ.get(name) != value:
                raise Unreadable(f"the environment variable {name} has changed")
        if self.gpus is not None and self.gpus != _gpus():
            raise Unreadable("it was traced beside other GPUs")


def _among(module: types.ModuleType, names: set[str]) -> set[str]:
    """torch and Python load many of their submodules on demand."""
    found, is_fixed = vars(module).keys() & names, members.is_fixed(module.__name__)
    return {x for x in found if not (is_fixed and isinstance(vars(module)[x], types.ModuleType))}


def _keeps_values(function: Any, describer: Describer) -> bool:
    if members.is_fixed(function.__globals__.get("__name__")):
        return False
    has_values = bool(function.__closure__ or function.__defaults__ or function.__kwdefaults__)
    if has_values and function not in describer.functions:
        raise Unstorable(f"no guard leads to {function.__qualname__}, which Dynamo has traced")
    return has_values


def _check(code: types.CodeType, is_covered: bool) -> None:
    file = code.co_filename
    if file.startswith((_STANDARD_LIBRARY, "<frozen ")) and "-packages" not in file:
        path = file.removeprefix(_STANDARD_LIBRARY).removeprefix("<frozen ").removesuffix(">")
        module = path.removesuffix(".py").partition(os.sep)[0]
        if module not in _STATELESS and (module != "os" or code.co_name not in _OF_ENVIRONMENT):
            raise Unstorable(f"it calls {module}.{code.co_qualname}, which may read any state")
    elif "_base" in code.co_names and not file.startswith(nodes.TORCH_FOLDER):
        raise Unstorable(f"{code.co_qualname} may read the base of a view, which has no guards")
    elif not is_covered and not file.startswith(nodes.TORCH_FOLDER):
        raise Unstorable(f"no guard leads to {code.co_qualname}, which Dynamo has traced")


def _described(fold: Fold, describer: Describer) -> Fold:
    function, args, kwargs, result = fold
    is_plain = all(type(x) in SPELLED for x in (*args, *kwargs.values()))
    if not is_plain or function not in describer.functions or function.__closure__:
        raise Unstorable(f"the result of {function.__name__} is assumed to be constant")
    return Fold(describer.digest(function), args, kwargs, describer.exactly(result))


def _within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _within(constant)


def _gpus() -> list[object]:
    """Dynamo takes their properties as constants."""
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [(x.name, x.major, x.minor, x.multi_processor_count, x.total_memory) for x in found]
