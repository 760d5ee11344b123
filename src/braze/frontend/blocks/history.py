"""What Dynamo has read and changed so far, in one attempt to trace a frame.

A *source* is Dynamo's path to a value, such as `L['self'].eps`. It traces with *variables*.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

dynamo: Any = torch._dynamo

# The attributes of Dynamo's OutputGraph that copying a call fills as tracing it would, and caches.
_MAY_GROW = {
    *("input_source_to_var", "input_source_to_sizes_strides", "guard_on_key_order", "_guards"),
    *("tracked_fakes", "tracked_fakes_id_to_source", "traced_code", "local_generators"),
    *("param_name_to_source", "used_inlined_inbuilt_modules_names", "_last_checked_input_versions"),
    *("variable_tracker_cache", "mro_source_cache", "attr_source_cache", "signature_cache"),
    *("dynamo_flat_name_to_original_fqn", "_input_mutation_streams"),
}


class History:
    def __init__(self, output: Any) -> None:
        """`output` is Dynamo's OutputGraph."""
        self.output = output
        self.pushed: list[Any] = []  # each variable that has been on the stack
        self.mutated: list[Any] = []  # a list, a dict or the like, for each change to one
        self._scope = {"L": output.local_scope, "G": output.global_scope}
        self._helpers = dict(dynamo.guards._get_closure_vars())
        self._values: dict[Any, Any] = {}  # which keeps each alive, and so its id its own
        self._children: dict[Any, dict[Any, None]] = defaultdict(dict)
        self._indexed = (0, 0)
        self._last: Node | None = None
        self._switches = 0

    @property
    def assigned(self) -> dict[Any, dict[str, Any]]:
        """The attributes, globals and cells that have new values, by their owners' variables."""
        return self.output.side_effects.store_attr_mutations  # type: ignore[no-any-return]

    def value(self, source: Any) -> Any:
        """As it was before the frame, since Dynamo makes its changes only afterwards."""
        return source.get_value(self._scope, self._helpers, self._values)

    def variable(self, value: Any) -> Any:
        """None unless Dynamo has met this object, and follows changes to it."""
        return self.output.side_effects.id_to_variable.get(id(value))

    def read_through(self, root: Any) -> Iterator[Any]:
        """The sources from `root` on that Dynamo has read or guarded, each after its base."""
        tables = self.output.root_tracer.traced_sources, self.output.guards.source_to_guards
        for table, start in zip(tables, self._indexed, strict=True):
            for source in itertools.islice(table, start, None):
                while (base := getattr(source, "base", None)) and source not in self._children[
                    base
                ]:
                    self._children[base][source], source = None, base
        self._indexed = len(tables[0]), len(tables[1])
        stack = [root]
        while stack:
            yield (source := stack.pop())
            stack += self._children[source]

    def guards(self, source: Any) -> list[Any]:
        found = self.output.guards
        return [x for x in found.source_to_guards.get(source, ()) if x in found.inner]

    def within(self, variables: Iterable[Any]) -> dict[int, Any]:
        """These and all that they hold, by id."""
        found: dict[int, Any] = {}
        visit, effects = dynamo.variables.VariableTracker.visit, self.output.side_effects
        visit(lambda x: found.setdefault(id(x), x), list(variables), side_effects=effects)
        return found

    def last_node(self) -> Node | None:
        return next(iter(reversed(self.output.graph.nodes)), None)

    def nodes_after(self, last: Node | None) -> list[Node]:
        """Without placeholders, which Dynamo puts first."""
        backwards = reversed(self.output.graph.nodes)
        found = itertools.takewhile(lambda x: x is not last and x.op != "placeholder", backwards)
        return list(found)[::-1]

    def surroundings(self, tracer: Any) -> object:
        """It differs unless ops mean the same. A node without a value may have switched a mode."""
        self._switches += sum("example_value" not in x.meta for x in self.nodes_after(self._last))
        self._last, modes = self.last_node(), tracer.symbolic_torch_function_state
        return (
            self._switches,
            [id(block.with_context) for x in callers(tracer) for block in x.block_stack],
            [id(x) for x in (*modes.mode_stack, *tracer.symbolic_stream_state.cur_stream_stack)],
            (modes.torch_function_subclass_enabled, modes.torch_function_mode_enabled),
            torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
            (torch.is_inference_mode_enabled(), torch._C._functorch.maybe_current_level()),
        )

    def records(self) -> dict[str, object]:
        """Whatever else Dynamo notes while tracing, such as hooks and calls of `random`."""
        effects = self.output.side_effects
        found = {k: x for k, x in vars(self.output).items() if k not in _MAY_GROW}
        found |= {"hooks": effects.tensor_hooks, "saved": effects.save_for_backward}
        return {k: len(x) if hasattr(x, "__len__") else id(x) for k, x in found.items()}


def callers(tracer: Any) -> Iterator[Any]:
    """The tracers of this function and of each around it."""
    while tracer is not None:
        yield tracer
        tracer = tracer.parent


def existed(variable: Any) -> bool:
    """Whether its object is older than the frame, so that any code may reach it."""
    base = dynamo.variables.base
    return not isinstance(variable.mutation_type, base.ValueMutationNew | base.AttributeMutationNew)
