"""Stands around Dynamo's call of each module, and copies it if two equal ones have been traced.

Two are needed to tell a block's own tensors from those that it would take from the same place
whichever block it were. The second is the model, since it has no guards on what all blocks share.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from braze.frontend import nodes, private
from braze.frontend.blocks.calls import Call, Traced, Unlike, signature, variables
from braze.frontend.blocks.copying import copy
from braze.frontend.blocks.history import History, callers, dynamo
from braze.frontend.blocks.matching import Match
from braze.frontend.overheads import replaced

log = logging.getLogger("braze")

MOST_MISSES = 8  # in a row, after which the calls on one line are no longer compared

# Under these, tracing a call leaves more behind than its nodes and its guards.
_SETTINGS = (
    *("reorderable_logging_functions", "nested_graph_breaks"),
    *("use_graph_deduplication", "track_nodes_for_deduplication"),
)


@dataclass
class _Site:
    """The calls of one class's modules, from one line of code."""

    singles: list[Traced] = field(default_factory=list)
    models: list[tuple[Traced, set[object]]] = field(default_factory=list)  # and what may differ
    misses: int = 0

    def copied(self, call: Call) -> Any:
        """None if no model suits it."""
        for model, own in self.models:
            if match := _unless_unlike(call.module, _match_to_copy, model, own, call):
                log.debug("%s is a copy of an earlier call", call.module.source.name)
                self.misses = 0
                return copy(match)
        self.misses += 1
        return None

    def add(self, traced: Traced, result: Any) -> None:
        traced.finish(result)
        for single in reversed(self.singles):
            if back := _unless_unlike(traced.call.module, _match_back, traced, single):
                self.singles.remove(single)
                self.models.append((traced, back.differing))
                return
        self.singles.append(traced)


def _match_back(second: Traced, first: Traced) -> Match:
    """Raises `Unlike` unless each of the two would have served as a model for the other."""
    first.require_unchanged_objects()
    forth, back = Match(first, second.call), Match(second, first.call)
    forth.take_inputs()
    if not second.is_quiet or not forth.repeats(second):
        raise Unlike("its trace differs from an earlier one")
    return back


def _match_to_copy(model: Traced, own: set[object], call: Call) -> Match:
    model.require_unchanged_objects()
    if not (match := Match(model, call)).differing <= own:
        raise Unlike("it lacks an object that the earlier calls share")
    match.take_inputs()
    shared = (pair for pair in model.inputs.items() if pair[0] not in match.inputs)
    if any(signature(node) != seen for node, seen in shared):
        raise Unlike("the layout of a tensor that it reads has changed")
    returned = {x for x in nodes.leaves(model.result) if isinstance(x, Node)}
    if not returned <= {*model.body, *match.inputs}:
        raise Unlike("it returns a tensor from elsewhere")
    return match


def _unless_unlike(module: Any, work: Callable[..., Any], *args: Any) -> Any:
    """A source may fail in any way for a module that lacks it, and tracing is always right."""
    try:
        return work(*args)
    except Exception as error:
        reason = error if isinstance(error, Unlike) else repr(error)
        log.debug("%s is no copy: %s", module.source.name, reason)
        return None


class _Attempts:
    """Dynamo starts a frame again after a graph break, with a new OutputGraph."""

    def __init__(self) -> None:
        self._histories: dict[int, History] = {}
        self._sites: dict[object, _Site] = defaultdict(_Site)

    def history(self, output: Any) -> History:
        if id(output) not in self._histories:
            self._histories[id(output)] = History(output)
        return self._histories[id(output)]

    def call(self, trace: Callable[..., Any], module: Any, tracer: Any, *arguments: Any) -> Any:
        output, traced = tracer.output, None
        lines = tuple((id(x.f_code), x.lineno) for x in callers(tracer))
        site = self._sites[id(output), type(module.value), lines]
        if site.misses < MOST_MISSES and output.is_root_tracer() and module.source is not None:
            begin = functools.partial(Call, self.history(output), tracer, module, *arguments)
            traced = _unless_unlike(module, lambda: Traced(begin()))
        if traced is None:
            return trace(module, tracer, *arguments)
        if (result := site.copied(traced.call)) is None:
            result = trace(module, tracer, *arguments)
            _unless_unlike(module, site.add, traced, result)
        return result

    def push(self, push: Callable[..., None], tracer: Any, variable: Any) -> None:
        self.history(tracer.output).pushed.append(variable)
        push(tracer, variable)

    def mutate(self, mutate: Callable[..., Any], effects: Any, variable: Any) -> Any:
        self.history(effects.output_graph_weakref()).mutated.append(variable)
        return mutate(effects, variable)


@contextlib.contextmanager
def copying_equal_blocks() -> Iterator[None]:
    """Around Dynamo's conversion of one frame."""
    with contextlib.ExitStack() as stack:
        with private.optional("copying equal blocks"):
            attempts = _Attempts()
            tracers = dynamo.symbolic_convert.InstructionTranslatorBase
            hooks: list[tuple[Any, str, Callable[..., Any]]] = [
                (tracers, "push", attempts.push),
                (dynamo.side_effects.SideEffects, "mutation", attempts.mutate),
                (variables.UnspecializedNNModuleVariable, "call_function", attempts.call),
            ]
            is_nested = hasattr(tracers.push, "__wrapped__")  # one set serves all frames
            if not is_nested and not any(getattr(dynamo.config, name) for name in _SETTINGS):
                for owner, name, hook in hooks:
                    around = functools.partial(hook, getattr(owner, name))
                    stack.enter_context(replaced(owner, name, around))
        yield
