"""Describes tensor subclasses by what they do, since their code may read anything.

Each distinct call that meets one runs on Dynamo's fake tensors, and the ops that it comes down to
are noted. That is far quicker than tracing, because a model's layers make the same few calls.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map_only

from braze.errors import Unstorable
from braze.frontend import nodes, private
from braze.frontend.corrections.overlap import parts
from braze.frontend.nodes import example_value
from braze.frontend.tensors import storage_address

_enable_python_dispatcher = private.find("torch._dispatch.python.enable_python_dispatcher")
_without_hooks = private.find("torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing")
_WITHOUT_SUBGRAPHS = ("out_dtype",)  # the higher-order ops that are as good as any other


def is_one(x: object) -> bool:
    """Of the kind that tracing takes apart."""
    return isinstance(x, Tensor) and is_traceable_wrapper_subclass(x) and not x.is_nested


def flattened(x: Any) -> tuple[list[Any], object]:
    """Its inner tensors, and a description of the rest."""
    if any(kind.__module__.startswith("torch.distributed") for kind in type(x).__mro__):
        raise Unstorable(f"a {type(x).__name__} refers to the process groups of this process")
    names, context = x.__tensor_flatten__()
    try:
        return [getattr(x, name) for name in names], (type(x), names, pickle.dumps(context))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise Unstorable(f"a {type(x).__name__} does not pickle ({error})") from error


def probe(module: GraphModule) -> tuple[list[str], list[Any]]:
    """What each distinct call does, and the ops that all of them use."""
    found: dict[str, list[str]] = {}
    ops: dict[Any, None] = {}
    calls = [node for node in nodes.within(module) if _meets_one(node)]
    if calls and any("autocast" in nodes.op_name(x.target) for x in nodes.within(module)):
        raise Unstorable("it has both tensor subclasses and an autocast block")
    if calls and nodes.has_sizes_from_data():
        raise Unstorable("it has both tensor subclasses and sizes from data")
    for node in calls:
        operands = map_arg((node.args, node.kwargs), example_value)
        trains = any(getattr(y, "requires_grad", False) for y in nodes.leaves(example_value(node)))
        if (call := f"{node.target!r} {trains} {_Log({}).spelled(operands, True)}") not in found:
            with (
                _fake_mode(operands),
                torch.set_grad_enabled(trains),
                torch.autograd.set_multithreading_enabled(False),
                _enable_python_dispatcher(),
                _without_hooks(),
            ):
                found[call] = _Log(ops).follow(node, *tree_map_only(Tensor, _as_leaf, operands))
    return [line for lines in found.values() for line in lines], list(ops)


def _fake_mode(operands: Any) -> Any:
    """Dynamo's own, where a backend is given another."""
    return next(x.fake_mode for x in parts(nodes.leaves(operands)) if hasattr(x, "fake_mode"))


def _as_leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_() if x.grad_fn and not is_one(x) else x


def _meets_one(node: Node) -> bool:
    if not node.op.startswith("call") or nodes.higher_order_name(node.target):
        return False
    examples = map(example_value, node.all_input_nodes)
    return any(is_one(x) or (type(x) in (list, tuple) and any(map(is_one, x))) for x in examples)


class _Log(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, ops: dict[Any, None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._lines: list[str] = []
        self._ops = ops
        self._names: dict[int, tuple[int, Tensor]] = {}  # each is kept, and so is its id
        self._given: set[int] = set()

    def follow(self, node: Node, args: Any, kwargs: Any) -> list[str]:
        """Gives a line for each op, in both passes."""
        self._lines.append(self.spelled((args, kwargs), True))
        operands = [x for x in nodes.leaves((args, kwargs)) if isinstance(x, Tensor)]
        self._given = set(map(storage_address, filter(Tensor.__instancecheck__, parts(operands))))
        function: Any = node.target
        if node.op == "call_method":
            function = getattr(type(args[0]), function)
        wanted = [x for x in operands if x.requires_grad and torch.is_grad_enabled()]
        results = self._run(lambda: function(*args, **kwargs))
        roots = [y for y in nodes.leaves(results) if getattr(y, "requires_grad", False)]
        if wanted and roots:
            if any(map(is_one, (*wanted, *roots))):  # whose tangent may be of any kind
                raise Unstorable("a tensor subclass in it needs a gradient")
            self._run(lambda: _gradients(roots, wanted))
        return self._lines

    def _run(self, call: Callable[[], Any]) -> Any:
        try:
            with self:
                results = call()
        except Unstorable:
            raise
        except Exception as error:  # if it is the user's, tracing will raise it too
            raise Unstorable(f"a call on a tensor subclass raises {error!r}") from error
        self._lines.append(self.spelled(results))
        return results

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = args, kwargs or {}
        if any(map(is_one, nodes.leaves(operands))):
            return NotImplemented
        if op is torch.ops.prim.device.default:
            return op(*args)
        if nodes.higher_order_name(op) not in (None, *_WITHOUT_SUBGRAPHS):
            raise Unstorable(f"a tensor subclass in it calls {op.__name__}")
        written = nodes.mutated_arguments(op, *operands)
        if any(storage_address(x) in self._given for x in written if x is not None):
            raise Unstorable("a call on a tensor subclass updates an operand")
        line = f"{nodes.op_name(op)} {self.spelled(operands)}"
        self._ops[op] = None
        results = op(*args, **operands[1])
        self._lines.append(f"{line} {self.spelled(results, True)}")
        return results

    def spelled(self, tree: Any, is_new: bool = False) -> str:
        """Only a tensor that `is_new` may be unknown. An object's address would cost only a hit."""
        return repr(tree_map_only(Tensor, lambda x: repr(list(self._facts(x, is_new))), tree))

    def _facts(self, x: Any, is_new: bool) -> Iterator[object]:
        yield x.dtype, x.device, x.shape, x.stride(), x.storage_offset()
        if is_one(x):
            inner, rest = flattened(x)
            yield rest, self.spelled(inner, is_new)
        elif not is_new and id(x) not in self._names:
            raise Unstorable("a tensor subclass in it reads a tensor from elsewhere")
        else:
            yield (
                self._names.setdefault(id(x), (len(self._names), x))[0],
                is_new and x.requires_grad,
            )


def _gradients(roots: list[Tensor], wanted: list[Tensor]) -> object:
    tangents = [torch.empty_like(y) for y in roots]
    return torch.autograd.grad(roots, wanted, tangents, allow_unused=True)
