"""Dynamo's guards on a frame, as another process can build them again.

A guard is a source, such as `L['self'].eps`, and a kind. It takes what it expects from the value
at that source when it is built. So each is stored with a *witness*: a description of as much of
that value as the guard would pin. If all witnesses agree with a new frame, the guards that are
built on that frame are the ones that tracing it would give.
"""

from __future__ import annotations

import builtins
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from braze.errors import Unreadable, Unstorable
from braze.frontend import hints, private
from braze.frontend.caching.values import SPELLED, Describer
from braze.frontend.tensors import storage_address

_guards = private.Module("torch._dynamo.guards")
_outputs = private.Module("torch._dynamo.output_graph")

# These read the process's state, which is part of a frame's key.
_OF_PROCESS = {
    *("GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "TORCH_FUNCTION_STATE"),
    *("DEFAULT_DEVICE", "AUTOGRAD_SAVED_TENSORS_HOOKS", "DUAL_LEVEL", "FUNCTORCH_STACK_MATCH"),
    *("FSDP_TRAINING_STATE", "SHAPE_ENV"),
}
# These have all that they expect among their arguments.
_COMPLETE = {
    *("NOT_PRESENT_IN_GENERIC_DICT", "DUPLICATE_INPUT", "NONE_MATCH", "NOT_NONE_MATCH"),
    *("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"),
}
_BY_VALUE = {"EQUALS_MATCH", "CONSTANT_MATCH", "BOOL_MATCH"}
_BY_IDENTITY = {
    *("ID_MATCH", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "CLOSURE_MATCH"),
    "BUILTIN_MATCH",
}
_BY_LENGTH = {"SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"}
_BY_KEYS = {"DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK", "DICT_VERSION"}

# What `mark_dynamic` and its like leave on a tensor. Tracing itself marks a parameter as an input.
_MARK = re.compile(r"_dynamo_(?!static_input_type)|_specialize_on")


@dataclass(frozen=True)
class Witnessed:
    guards: list[tuple[Any, Any]]  # each one's source, and the function that builds it
    ordered: list[Any]  # the sources of dicts whose order counts
    witnesses: list[str]
    layouts: dict[Any, dict[str, list[int | None]]]  # of tensors, with None for what is dynamic
    conditions: list[str]  # on dynamic sizes, in Python

    @staticmethod
    def of(output: Any, describer: Describer) -> tuple[Witnessed, set[int]]:
        """From Dynamo's OutputGraph. Also gives each result of `id` that it may have seen."""
        if output.aotautograd_guards:
            raise Unstorable("tracing added guards on which inputs overlap")
        built = sorted(output.guards, key=torch._guards.Guard.sort_key)
        if any(
            _kind(g.create_fn) == "TENSOR_MATCH" and _guards.match_on_id_for_tensor(g)
            for g in built
        ):
            raise Unstorable("it depends on which tensor an object is")
        guards = [(guard.originating_source, _without_tensor(guard.create_fn)) for guard in built]
        ordered = list(output.guard_on_key_order)
        scene = _Scene(output.local_scope, output.global_scope, describer)
        layouts = {
            source: {k: [n if type(n) is int else None for n in x] for k, x in layout.items()}
            for source, layout in output.input_source_to_sizes_strides.items()
        }
        shapes = (g.code_list or () for g in built if _kind(g.create_fn) == "SHAPE_ENV")
        witnesses = [witness for _, witness in scene.witnesses(guards, ordered)]
        conditions = [condition for each in shapes for condition in each]
        return Witnessed(guards, ordered, witnesses, layouts, conditions), scene.addresses

    def compare(self, frame: Any, describer: Describer) -> None:
        """Raises `Unreadable` at the first value that differs."""
        found = _Scene(frame.f_locals, frame.f_globals, describer).witnesses(
            self.guards, self.ordered
        )
        for (source, witness), stored in zip(found, self.witnesses, strict=True):
            if witness != stored:
                raise Unreadable(f"{source.name} has changed")

    def build(self, frame: Any, hooks: Any) -> Any:
        """Gives the guard manager. Raises `Unreadable` unless that accepts the frame."""
        guards = torch._guards.GuardsSet()
        for source, create in self.guards:
            guards.inner.add(torch._guards.Guard(source, create))
        state = _outputs.OutputGraphGuardsState(
            local_scope=frame.f_locals,
            global_scope=frame.f_globals,
            torch_function_mode_stack=torch.overrides._get_current_function_mode_stack(),  # type: ignore[no-untyped-call]
            guard_on_key_order=set(self.ordered),
            input_source_to_sizes_strides=self.layouts,
            dual_level=torch.autograd.forward_ad._current_level,
            functorch_layers=[],
            current_device=torch.utils._device.CURRENT_DEVICE,
            global_state_guard=torch._C._dynamo.guards.GlobalStateGuard(),
            _guards=guards,
            _aotautograd_guards=[],
            skip_guards_check=True,
        )
        conditions = torch.fx.experimental.symbolic_shapes._ShapeGuardsHelper(self.conditions)
        frames: Any = torch._dynamo.convert_frame
        region = frames.get_eval_frame_isolate_recompiles_id()
        manager = _guards.CheckFunctionManager(
            frame.f_code,
            _outputs.OutputGraphCommon(state),
            frames._get_cache_entries_for_region(frame.f_code, region),
            hooks.guard_fail_fn,
            shape_code_parts=_guards.ShapeCodeParts(conditions, conditions, None, True, []),
        ).guard_manager
        if not manager.check(frame.f_locals):
            failed = manager.check_verbose(frame.f_locals).verbose_code_parts
            raise Unreadable(f"a guard fails: {' '.join(failed[:1])}")
        return manager


class _Scene:
    """The values of one frame."""

    def __init__(self, local: dict[str, Any], outer: dict[str, Any], describer: Describer) -> None:
        self._scope = {"L": local, "G": outer, "__builtins__": vars(builtins)}
        self._helpers = dict(_guards._get_closure_vars())
        self._values: dict[Any, Any] = {}  # which keeps each alive, and so its id its own
        self._ranks: dict[object, int] = {}
        self._describer = describer
        self.addresses: set[int] = set()

    def witnesses(self, guards: list[Any], ordered: list[Any]) -> Iterator[tuple[Any, str]]:
        for source, create in guards:
            if (kind := _kind(create)) not in _OF_PROCESS and kind not in _COMPLETE:
                yield source, self._read(source, kind, getattr(create, "keywords", {}))
        for source in ordered:
            yield source, self._read(source, "DICT_KEYS_MATCH", {})

    def _read(self, source: Any, kind: str, arguments: dict[str, Any]) -> str:
        try:
            value = source.get_value(self._scope, self._helpers, self._values)
            return self._witness(kind, value, arguments)
        except Unstorable as refusal:
            raise Unstorable(f"{refusal.problem}, at {source.name}") from None

    def _witness(self, kind: str, value: Any, arguments: dict[str, Any]) -> str:
        exactly = self._describer.exactly
        if kind in _BY_VALUE:
            return exactly(value)
        if kind in _BY_IDENTITY:
            self.addresses.add(id(value))
            is_module = isinstance(value, torch.nn.Module)  # each read of one has its own guard
            return f"{exactly(type(value) if is_module else value)} {self._rank(value)}"
        if kind == "TYPE_MATCH":
            ranks = self._rank(type(value)), self._rank(value)
            return f"{exactly(type(value))} {ranks} {self._describer.roughly(_names(value))}"
        if kind == "HASATTR":
            return str(hasattr(value, arguments["attr"]))
        if kind in _BY_LENGTH:
            return f"{exactly(type(value))} {len(value)}"
        if kind in _BY_KEYS and (kind != "DICT_VERSION" or _is_torchs_registry(value)):
            keys = dict.keys(value) if isinstance(value, dict) else value
            return exactly((type(value), list(keys)))
        if kind == "TENSOR_MATCH":
            return self._of_tensor(value)
        raise Unstorable(f"Dynamo has a guard of the kind {kind}")

    def _of_tensor(self, x: Tensor) -> str:
        """Beyond the guard, it has what a graph's key has. `layouts` hold the sizes and strides."""
        if type(x) not in (Tensor, torch.nn.Parameter) or x.layout is not torch.strided:
            raise Unstorable(f"it takes a {type(x).__name__} that is not a plain tensor")
        marks = sorted((k, repr(mark)) for k, mark in vars(x).items() if _MARK.match(k))
        facts = (
            (type(x), x.dtype, x.device, torch._C._dispatch_keys(x).raw_repr(), x.requires_grad),
            (x.is_leaf and x.grad_dtype, x._is_view(), x.storage_offset(), marks, hints.marks(x)),
            (self._rank(x), self._ranks.setdefault((storage_address(x),), len(self._ranks))),
        )
        return repr(facts)

    def _rank(self, value: object) -> int | None:
        """Tells which sources hold one and the same object."""
        if type(value) in SPELLED or type(value) is tuple:
            return None
        return self._ranks.setdefault(id(value), len(self._ranks))


def _names(value: object) -> list[Any]:
    """Dynamo may have no guard on a key or an attribute that it found to be missing."""
    if value is sys.modules or value is vars(os.environ)["_data"]:  # whose readers are all known
        return []
    if isinstance(value, dict):
        return list(dict.keys(value))
    has_attributes = type(value).__dictoffset__ and not isinstance(value, types.ModuleType | type)
    return sorted(vars(value)) if has_attributes else []


def _kind(create: Any) -> str:
    return str(getattr(create, "func", create).__name__)


def _without_tensor(create: Callable[..., None]) -> Any:
    """Such a guard may hold its tensor, and otherwise reads it from its source."""
    return getattr(create, "func", create) if _kind(create) == "TENSOR_MATCH" else create


def _is_torchs_registry(table: object) -> bool:
    return table is torch.utils._pytree.SUPPORTED_NODES
