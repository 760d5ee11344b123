"""Gives cuDNN's attention grouped keys and values as they were before a model repeated them."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from braze.frontend import nodes, overrides, storage
from braze.frontend.attention import REWRITTEN
from braze.frontend.tracing.inserting import Inserting

aten = torch.ops.aten

# Up to these lengths braze's backward pass may be the quicker one, but only without groups.
SHORT = 768
SHORT_IF_WIDE = 256
NARROW_HEAD = 64
ALIGNMENT = 16  # bytes, of each row that cuDNN reads

_FORWARD = aten._scaled_dot_product_cudnn_attention.default
_BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)


def share_heads(module: GraphModule) -> None:
    """That spares the copies, and the sums of their gradients. Only without a mask or dropout."""
    roots = storage.Roots()
    for node in module.graph.find_nodes(op="call_function", target=_FORWARD):
        named = nodes.named(_FORWARD, node.args, node.kwargs)
        repeats = named["key"], named["value"]
        key, value = (_unrepeated(x, roots) for x in repeats)
        if key is None or value is None or not _suits(named, _shape(key), _shape(value)):
            continue
        backwards = [x for x in repeats[0].users if _is_backward_of(x, node)]
        readers = {*repeats[0].users, *repeats[1].users}
        sums = [_group_sums(x, _shape(key)[1]) for x in backwards]
        if readers != {node, *backwards} or None in sums:
            continue
        for each in (node, *backwards):
            position = 1 if each is node else 2
            each.args = (*each.args[:position], key, value, *each.args[position + 2 :])
            each.meta[REWRITTEN] = True
        for backward, found in zip(backwards, sums, strict=True):
            _regroup(backward, found or {})
        for x in dict.fromkeys(repeats):
            nodes.erase_if_unused(x)


def _shape(node: Node) -> tuple[Any, ...]:
    return tuple(node.meta["val"].shape)


def _unrepeated(repeat: Node, roots: storage.Roots) -> Node | None:
    """The tensor of which `repeat` has each head several times in a row, if cuDNN can read it."""
    chain = [repeat]
    for ops in (_RESHAPES, (aten.clone.default,), (aten.expand.default,), _RESHAPES):
        if chain[-1].target not in ops:
            return None
        chain.append(chain[-1].all_input_nodes[0])
    x = chain[-1].meta["val"]
    layout = (*x.stride(), x.storage_offset())
    if x.ndim != 4 or not all(type(n) is int for n in (*layout, *x.shape, *_shape(chain[1]))):
        return None
    batch, heads, *rest = x.shape
    _, _, group, *_ = _shape(chain[1])
    shapes = [(batch, heads * group, *rest), (batch, heads, group, *rest), (batch, heads, 1, *rest)]
    if [_shape(chain[k]) for k in (0, 1, 3)] != shapes or roots[chain[-1]].op != "call_function":
        return None
    is_aligned = all(n * x.itemsize % ALIGNMENT == 0 for n in (*layout[:3], layout[4]))
    return chain[-1] if is_aligned and layout[3] == 1 and 0 not in layout[:3] else None


def _suits(named: dict[str, Any], key: tuple[int, ...], value: tuple[int, ...]) -> bool:
    query = _shape(named["query"])
    if not all(type(n) is int for n in query) or query[1] != _shape(named["key"])[1]:
        return False
    if named["attn_bias"] is not None or named["dropout_p"] != 0 or named["return_debug_mask"]:
        return False
    is_long = min(query[2], key[2]) > (SHORT if key[3] <= NARROW_HEAD else SHORT_IF_WIDE)
    is_overridden = any(overrides.on_device(op, "cuda") for op in (_FORWARD, _BACKWARD))
    is_alike = key == value and _shape(named["key"]) == _shape(named["value"])
    return is_long and is_alike and not is_overridden


def _is_backward_of(node: Node, forward: Node) -> bool:
    return node.target is _BACKWARD and node.args[1:4] == forward.args[:3]


def _group_sums(backward: Node, heads: int) -> dict[Node, Node] | None:
    """For the gradients of the keys and the values, the sum over each group that alone reads it."""
    found = {}
    for item in backward.users:
        if item.target is not operator.getitem:
            return None
        if item.args[1] == 0 or not item.users:
            continue
        view, *others = item.users
        if others or view.target not in _RESHAPES or len(view.users) != 1:
            return None
        (total,), (batch, count, *rest) = view.users, _shape(item)
        if total.target is not aten.sum.dim_IntList or total.args[1:] != ([2], True):
            return None
        if _shape(view) != (batch, heads, count // heads, *rest) or total.kwargs:
            return None
        found[item] = total
    return found


def _regroup(backward: Node, sums: dict[Node, Node]) -> None:
    key, value = (x.meta["val"] for x in backward.args[2:4] if isinstance(x, Node))
    with key.fake_mode:
        examples = backward.meta["val"][0], torch.empty_like(key), torch.empty_like(value)
    backward.meta["val"] = examples
    for item in backward.users:
        position: Any = item.args[1]
        item.meta["val"] = examples[position]
    for item, total in sums.items():
        writer = Inserting()
        writer.place = total
        with writer:  # the copy has the strides that the sum's readers were traced with
            grouped = writer.example(item).unsqueeze(2).clone(memory_format=torch.contiguous_format)
        total.replace_all_uses_with(writer.node(grouped))
        nodes.erase_if_unused(total)
