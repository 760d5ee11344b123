"""All that a Dynamo graph reads: the tensors that its module holds, and then its arguments.

Dynamo makes attributes of tensors whose identity it guards, such as an optimizer's state.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule


def held(module: GraphModule) -> dict[str, Tensor]:
    """In AOTAutograd's order."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def real_and_fake(module: GraphModule, arguments: Sequence[Any]) -> list[tuple[Any, Any]]:
    """A fake is None if Dynamo has none."""
    named = {n.target: n.meta.get("example_value") for n in module.graph.find_nodes(op="get_attr")}
    fakes = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    attributes = [(tensor, named.get(name)) for name, tensor in held(module).items()]
    return [*attributes, *zip(arguments, fakes, strict=True)]


def trains(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments)


def bound(function: Callable[..., Any], module: GraphModule | None) -> Callable[..., Any]:
    """From a function of all inputs to one of the arguments."""
    tensors = () if module is None else held(module).values()
    return functools.partial(function, *tensors) if tensors else function
