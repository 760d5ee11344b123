"""Random ops under activation checkpointing, which must draw the same numbers in both passes.

Such an op takes a seed that the forward pass saves, so it stays part of a fused kernel. Attention
with dropout, and every op if `eager_random` is set, replays torch's generator state instead.
The gradient of a branch or a loop also runs its subgraph again, and a random op there is refused.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from braze.errors import BrazeError
from braze.frontend import nodes, private
from braze.frontend.origins import origin

KEY_STEP = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: odd, so keys never repeat

_CONTROL_FLOW = ("cond", "switch", "while_loop", "scan", "map_impl")
_RECOMPUTING = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
must_recompute = private.find(
    "torch._functorch.partitioners.must_recompute",
    lambda n: n.meta.get("recompute") in _RECOMPUTING,
)


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, [1], device=device)


def seeded(seed: Tensor, number: int, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`op`, drawing what `seed` and `number` decide, and leaving torch's generator as it was."""
    if isinstance(seed, FakeTensor):  # a repro is traced again, and nothing is drawn then
        return op(*args, **kwargs)
    with _borrowed(seed.device) as generator:
        generator.manual_seed((int(seed) + number) % 2**64)
        return op(*args, **kwargs)


def noting_state(device: torch.device, op: Any, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    """The state of torch's generator, and then what `op` draws from it."""
    return _generator(device).get_state(), op(*args, **kwargs)


def from_state(device: torch.device, state: Tensor, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`op`, drawing again from `state`, and leaving torch's generator as it was."""
    if isinstance(state, FakeTensor):
        return op(*args, **kwargs)
    with _borrowed(device) as generator:
        generator.set_state(state)
        return op(*args, **kwargs)


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return torch.cuda.default_generators[device.index or 0]


@contextlib.contextmanager
def _borrowed(device: torch.device) -> Iterator[torch.Generator]:
    generator = _generator(device)
    state = generator.get_state()
    try:
        yield generator
    finally:
        generator.set_state(state)


def _certain(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Hides from the partitioner that `op` could be random, as it is not in this call."""
    return op(*args, **kwargs)


def seed_recomputed_ops(joint: Graph, *, eager_random: bool) -> None:
    _save_random_subgraphs(joint)
    seeds: dict[torch.device, Node] = {}
    for number, node in enumerate(list(joint.nodes)):
        op: Any = node.target
        if not (nodes.is_builtin(op) and nodes.may_be_random(op) and must_recompute(node)):
            continue
        given = nodes.named(op, node.args, node.kwargs)
        result = nodes.leaves(node.meta["val"])[0]
        if "dropout_p" in given and not nodes.is_random(node.target, node.args, node.kwargs):
            node.target, node.args = _certain, (op, *node.args)
        elif not (eager_random or "dropout_p" in given or given.get("generator") is not None):
            if result.device not in seeds:
                seeds[result.device] = saved_seed(node, result)
            node.target, node.args = seeded, (seeds[result.device], number, op, *node.args)
            node.meta[nodes.STANDS_FOR] = op


def _save_random_subgraphs(joint: Graph) -> None:
    """Running one again would draw other numbers, which the partitioner does not see."""
    for node in filter(must_recompute, joint.nodes):
        names = (
            str(operand.target) for operand in node.all_input_nodes if operand.op == "get_attr"
        )
        if any(_draws(operator.attrgetter(name)(joint.owning_module)) for name in names):
            for saved in (node, *node.users):
                saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _draws(attribute: object) -> bool:
    inner = nodes.within(attribute) if isinstance(attribute, GraphModule) else ()
    return any(nodes.may_be_random(x.meta.get(nodes.STANDS_FOR, x.target)) for x in inner)


def refuse_redrawing(backward: GraphModule, is_inside: bool = False) -> None:
    """`is_inside` tells whether this graph is part of a branch or a loop."""
    needed = {backward.graph.output_node()}
    for node in reversed(backward.graph.nodes):
        if node not in needed:
            continue
        needed.update(node.all_input_nodes)
        if is_inside and nodes.is_random(node.target, node.args, node.kwargs):
            raise BrazeError(
                f"{origin(node)}\nThe gradient of a branch or a loop would draw other random "
                "numbers than its forward pass did. Draw them outside it, and pass them in."
            )
        enters = is_inside or nodes.higher_order_name(node.target) in _CONTROL_FLOW
        for name in (str(x.target) for x in node.all_input_nodes if x.op == "get_attr"):
            if isinstance(inner := operator.attrgetter(name)(backward), GraphModule):
                refuse_redrawing(inner, enters)


def saved_seed(first_user: Node, result: Tensor) -> Node:
    example = nodes.example(result, [1], dtype=torch.int64)
    seed = nodes.insert(first_user, draw_seed, (result.device,), example)
    seed.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if "partitioner_tag" in first_user.meta:
        seed.meta["partitioner_tag"] = first_user.meta["partitioner_tag"]
    return seed


def finish_random_ops(graph: Graph) -> None:
    """After partitioning: shows hidden ops again, and describes the nodes that torch added."""
    for node in graph.nodes:
        name = nodes.higher_order_name(node.target)
        if node.target is _certain:
            node.target, node.args = node.args[0], node.args[1:]
        elif name == "run_and_save_rng_state":
            node.meta[nodes.STANDS_FOR] = node.args[0]
            node.meta["val"] = (object(), _traced(*node.args, **node.kwargs))  # the state is opaque
            _call_directly(node, noting_state)
        elif name == "run_with_rng_state":
            node.meta[nodes.STANDS_FOR] = node.args[1]
            node.meta["val"] = _traced(*node.args[1:], **node.kwargs)
            _call_directly(node, from_state)


def _call_directly(node: Node, function: Callable[..., Any]) -> None:
    """In place of torch's higher-order op, whose dispatch takes longer than most launches."""
    device = next(x.device for x in nodes.leaves(node.meta["val"]) if isinstance(x, Tensor))
    if device.type in ("cpu", "cuda"):
        node.target, node.args = function, (device, *node.args)


def _traced(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_arg((args, kwargs), lambda operand: operand.meta["val"])
    with TracingContext.get().fake_mode:  # type: ignore[union-attr]
        return op(*args, **kwargs)
