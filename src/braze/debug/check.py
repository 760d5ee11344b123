"""The option `check`: every call is judged, and a wrong one is traced to its first wrong step."""

from __future__ import annotations

import functools
import logging
import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor
from torch.fx import GraphModule, Node

from braze.debug.failing import saving_repro
from braze.debug.probes import in_every_case, probe, probed
from braze.debug.reference import Eager, Key
from braze.debug.snapshot import Snapshot, is_repeatable
from braze.debug.verdict import Verdict, judge
from braze.errors import Unstorable
from braze.failures import Failure, blaming
from braze.frontend import nodes, origins, storage
from braze.ir.expr import Value
from braze.ir.graph import Call, Window
from braze.ir.kernel import Launch
from braze.ir.origin import Origin
from braze.options import Options
from braze.pipeline import Compiled
from braze.runtime.loader import load

log = logging.getLogger("braze")

WRONG = "a wrong result"


class Checked:
    """An executable. `compiled` must draw eager's random numbers."""

    def __init__(self, compiled: Compiled, options: Options) -> None:
        self._compiled = compiled
        self._module = compiled.module
        self._options = options
        self._run = load(compiled.program)

    def __reduce__(self) -> NoReturn:
        raise Unstorable("the option check needs its ATen graph")

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        if not is_repeatable(self._module):
            warnings.warn("braze does not check a graph that has collectives", stacklevel=1)
            return self._run(inputs)
        start = Snapshot(self._module, inputs)
        with saving_repro(self._module, self._compiled.phase, self._options, start.inputs):
            return self.judged(inputs, start)

    def judged(self, inputs: list[Any], start: Snapshot) -> Sequence[Any]:
        """Raises `Failure` for a fault of braze's, and otherwise what eager raises."""
        graph = self._module.graph
        given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        got = {(node.name, 0): given[node] for node in storage.mutated_inputs(graph)}
        outputs = self._call(inputs, start)
        for node, output in zip(nodes.leaves(graph.output_node().args[0]), outputs, strict=True):
            if isinstance(node, Node) and not _is_opaque(node):
                got[node.name, 0] = output
        verdicts = judge(self._module, start, got, at_the_end=True)
        if wrong := {key: verdict for key, verdict in verdicts.items() if verdict.fault}:
            raise Failure(self._blame(start, wrong), WRONG)
        log.info(
            "%s graph checked: braze is within %.2g of float64, and eager within %.2g",
            self._compiled.phase.value,
            max((verdict.error for verdict in verdicts.values()), default=0),
            max((verdict.eagers_error for verdict in verdicts.values()), default=0),
        )
        return outputs

    def _call(self, inputs: list[Any], start: Snapshot) -> Sequence[Any]:
        try:
            return self._run(inputs)
        except Exception:
            with start.restored() as again:
                Eager(self._module, (), at_the_end=True).results(again)
            with blaming("a call that eager completes", self._module):
                raise

    def _blame(self, start: Snapshot, wrong: Mapping[Key, Verdict]) -> str:
        """The call is made again, and each result that reaches memory is judged as it does."""
        results = self._results()
        got: dict[Key, Tensor] = {}
        values: dict[Key, Value] = {}
        ran: list[Launch | Call] = []

        def keep(key: Key, value: Value, tensor: Tensor) -> None:
            got[key], values[key] = tensor.clone(), value

        def noted(step: Launch | Call) -> tuple[Launch | Call, ...]:
            return step, probe(functools.partial(ran.append, step))

        def expand(step: Launch | Call) -> list[Launch | Call]:
            stored = (results[value] for value in step.writes if value in results)
            probes = [probe(functools.partial(keep, key, w.value), [w]) for key, w in stored]
            return [*in_every_case(step, noted), *probes]

        with start.restored() as inputs:
            probed(self._compiled, expand)(inputs)
        verdicts = judge(self._module, start, got, at_the_end=False)
        key = next((key for key, verdict in verdicts.items() if verdict.fault), None)
        heading = f"braze gave a wrong result in this {self._compiled.phase.value} graph."
        if key is None:
            key, verdict = next(iter(wrong.items()))
            at = _origin(self._module, key)
            return (
                f"{heading} No single step shows it.\nThe result of {at}\nis wrong: {verdict.fault}"
            )
        step, *feeders = _suspects(values[key], ran, results)
        return "\n".join(
            [
                f"{heading} The first step to go wrong is {self._describe(step)}",
                *(f"or, since it is not checked apart, {self._describe(x)}" for x in feeders),
                f"The result of {_origin(self._module, key)}",
                f"is wrong: {verdicts[key].fault}",
            ]
        )

    def _results(self) -> dict[Value, tuple[Key, Window]]:
        """The values in use that hold a node's result. Lowering again gives the same values."""
        plan, lowering = self._compiled.plan, self._compiled.lowering()
        lowering.run(self._module)
        used = plan.interface.returned.union(plan.interface.mutated, *(s.reads for s in plan.steps))
        found: dict[Value, tuple[Key, Window]] = {}
        for node in self._module.graph.nodes:
            if node.op == "placeholder":  # by now it stands for its value after any mutation
                continue
            for k, window in enumerate(nodes.leaves(lowering.env.get(node))):
                if not isinstance(window, Window) or window.value not in used:
                    continue
                if not lowering.layouts.is_external(window.value):
                    window = replace(window, strides=plan.strides[window.value])
                found.setdefault(window.value, ((node.name, k), window))
        by_name = {node.name: node for node in self._module.graph.nodes}
        return {
            v: (key, w) for v, (key, w) in found.items() if not _is_scratch(by_name[key[0]], key[1])
        }

    def _describe(self, step: Launch | Call) -> str:
        listing = self._compiled.listings[step] if isinstance(step, Launch) else None
        name = "the call" if listing is None else f"the kernel {listing.code.name}"
        return "\n  ".join([f"{name}, which computes", *dict.fromkeys(map(str, step.origins))])


def _suspects(
    wrong: Value, ran: Sequence[Launch | Call], checked: Mapping[Value, object]
) -> list[Launch | Call]:
    """The step that wrote it, and those that hand that something unchecked, as partial sums are."""
    suspects, unexplained = [], {wrong}
    for step in reversed(ran):
        if not unexplained.isdisjoint(step.writes):
            suspects.append(step)
            unexplained |= set(step.reads) - checked.keys()
    return suspects


def _origin(module: GraphModule, key: Key) -> Origin:
    return next(origins.origin(node) for node in module.graph.nodes if node.name == key[0])


def _is_scratch(node: Node, position: int) -> bool:
    """Attention's forward pass leaves parts of its other results unset."""
    name = nodes.op_name(node.target)
    return position > 0 and "attention" in name and "backward" not in name


def _is_opaque(node: Node) -> bool:
    if node.target is not operator.getitem:
        return False
    whole, position = node.args
    return isinstance(whole, Node) and isinstance(position, int) and _is_scratch(whole, position)
