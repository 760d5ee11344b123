"""Writes a region's nodes again for one chunk, with each member as a matrix."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from braze.frontend import nodes
from braze.frontend.tracing.logits import ops, profit
from braze.frontend.tracing.logits import region as regions
from braze.frontend.tracing.logits.region import Region
from braze.frontend.tracing.logits.rows import Rows, as_matrix
from braze.frontend.tracing.logits.writer import Writer, dtype_of, shape_of

aten = torch.ops.aten


class Inputs:
    """What all chunks share. `changed` has nodes to read in the place of others."""

    def __init__(self, w: Writer, region: Region, changed: Mapping[Node, Node]) -> None:
        self._w, self._region, self.changed = w, region, changed
        self._made: dict[object, Node] = {}

    def matrix(self, x: Node, user: Node) -> Node:
        """An operand of a member."""
        if (x, user) not in self._made:
            is_index = user.target in regions.PICKS | regions.SCATTERS
            frame = (x, None) if is_index else (user, self._region.dims.get(user))
            given = self.changed.get(x, x)
            self._made[x, user] = as_matrix(self._w, given, shape_of(frame[0]), frame[1])
        return self._made[x, user]

    def factor(self, result: Node) -> Node:
        """The other operand of a product of a member, with the dimension that is summed first."""
        if result not in self._made:
            (x,) = self._region.inputs(result)
            x = x if result.args[1] is x else self._w(aten.t.default, x)
            is_weight = result not in self._region.by_classes
            self._made[result] = _aligned(self._w, x, 0, shape_of(x)[1]) if is_weight else x
        return self._made[result]


def _aligned(w: Writer, x: Node, dim: int, across: Any) -> Node:
    """With zeros after its classes, where those are odd. `across` is its other size."""
    if not (extra := profit.padding(x, dim)):
        return x
    margin = [across, extra] if dim else [extra, across]
    return w(aten.cat.default, [x, w.full(margin, 0, dtype_of(x))], dim)


class Chunk:
    """It starts once the `earlier` nodes are stored."""

    def __init__(
        self, w: Writer, region: Region, inputs: Inputs, rows: Rows, earlier: Iterable[Node]
    ) -> None:
        self._w, self._region, self._inputs, self._rows = w, region, inputs, rows
        self._earlier = tuple(earlier)
        self._has_gradient = False
        self._values: dict[Node, Node] = {}
        self._factors: dict[object, Node] = {}

    def compute(self, members: Iterable[Node], *, has_gradient: bool) -> None:
        self._has_gradient = has_gradient
        for node in members:
            self._w.origin = node
            self._values[node] = self._member(node)

    def by_rows(self, result: Node, *, is_final: bool) -> Node:
        """Unless it `is_final` a product is not rounded to 16 bits, since it will be scaled."""
        if result in self._values:
            return self._values[result]
        self._w.origin = result
        a, b = self._factor(result), self._inputs.factor(result)
        if is_final or dtype_of(a) is ops.widened(dtype_of(a)):
            return self._w(aten.mm.default, a, b)
        return self._add_product(None, a, b)

    def by_classes(self, result: Node, total: Node | None) -> Node:
        """`total`, that of the earlier chunks, with this one's part. Its classes come first."""
        w, w.origin = self._w, result
        if result.target is aten.mm.default:
            rows = self._rows.of(self._inputs.factor(result))
            return self._add_product(total, w(aten.t.default, self._factor(result)), rows)
        dtype = ops.widened(dtype_of(result))
        part = w(aten.sum.dim_IntList, self._factor(result), [0], dtype=dtype)
        return part if total is None else w(aten.add.Tensor, total, part)

    def _factor(self, result: Node) -> Node:
        """Its member, with zeros for the rows that it lacks. Transposes share one."""
        x = self._region.source(result)
        value, slices = key = self._values[x], self._region.slices[x]
        if key not in self._factors:
            kept = self._w.masked(value, self._rows.kept(slices))
            self._factors[key] = _aligned(self._w, kept, 1, self._rows.size)
        return self._factors[key]

    def _add_product(self, total: Node | None, a: Node, b: Node) -> Node:
        dtype = ops.widened(dtype_of(a))
        if not a.meta["val"].is_cuda:  # only CUDA's library has 16-bit factors with a wider result
            a, b = (self._w.cast(x, dtype) for x in (a, b))
        if not profit.adds_in_library(a):
            part = self._w(aten.mm.default, a, b)
            return part if total is None else self._w(aten.add.Tensor, total, part)
        shape = a.meta["val"].shape[0], b.meta["val"].shape[1]
        example = nodes.example(a.meta["val"], shape, dtype=dtype)
        return self._w.add(ops.add_product, (total, a, b), example)

    def _operand(self, x: Node, user: Node) -> Node:
        if x in self._values or not isinstance(x.meta["val"], Tensor):
            return self._values.get(x, x)
        if not x.meta["val"].ndim:  # as a matrix, it would have a say in the result's dtype
            return self._inputs.changed.get(x, x)
        matrix = self._inputs.matrix(x, user)
        is_shared = shape_of(matrix)[0] == 1
        return matrix if is_shared else self._rows.of(matrix, self._region.slices[user])

    def _member(self, node: Node) -> Node:
        w, op, region = self._w, node.target, self._region
        shape = [self._rows.size, shape_of(region.head)[1]]
        if node is region.head:
            return self._head(node)
        if op in regions.ZEROS:
            return w.full(shape, 0, dtype_of(node))
        if op in regions.NLL | regions.NLL_BACKWARD:
            return self._nll(node)
        first = node.all_input_nodes[0]
        if op is aten.gather.default:
            index = self._operand(node.all_input_nodes[1], node)
            return w(op, self._for_picking(self._values[first], index), 1, index)
        if op is aten.slice_backward.default:
            return w.masked(self._values[first], self._rows.kept(region.slices[first]))
        if op in (operator.getitem, *regions.NARROW_RESHAPES, *regions.TURNS, *regions.SLICES):
            return self._values[first]
        if op is aten.expand.default:
            return w(op, self._operand(first, node), shape)
        return self._same_op(node)

    def _head(self, node: Node) -> Node:
        w, (*bias, x, weight) = self._w, nodes.leaves(node.args)
        rows = self._rows.of(x)
        if self._earlier:
            rows = w(ops.after, rows, *self._earlier)
        bias = [b if len(shape_of(b)) < 2 else self._operand(b, node) for b in bias]
        return w(node.target, *bias, rows, weight, **node.kwargs)

    def _nll(self, node: Node) -> Node:
        w, given = self._w, nodes.named(node.target, node.args, node.kwargs)

        def vector(name: str) -> Node:
            return w(aten.select.int, self._operand(given[name], node), 1, 0)

        x, args = self._values[given["self"]], (vector("target"), None, 0, given["ignore_index"])
        if node.target in regions.NLL:
            x = self._for_picking(x, w(aten.unsqueeze.default, args[0], 1))
            losses = w(operator.getitem, w(aten.nll_loss_forward.default, x, *args), 0)
            return w(aten.unsqueeze.default, losses, 1)
        unused = w.full((), 0, dtype_of(node))
        return w(aten.nll_loss_backward.default, vector("grad_output"), x, *args, unused)

    def _for_picking(self, x: Node, index: Node) -> Node:
        """A matrix that equals `x` at `index`, found by a sweep along each row.

        A load at the index would keep the kernel from writing the gradient over the logits.
        """
        if not (self._has_gradient and dtype_of(x).is_floating_point):
            return x
        w, classes = self._w, shape_of(x)[1]
        short = (w.cast(each, torch.int32) for each in (w.arange(classes), index))
        is_other = w(aten.ne.Tensor, *short)
        picked = w(aten.amax.default, w(aten.masked_fill.Scalar, x, is_other, -math.inf), [1], True)
        return w(aten.expand.default, picked, [self._rows.size, classes])

    def _same_op(self, node: Node) -> Node:
        op: Any = node.target
        given = dict(zip(nodes.argument_names(op), node.args, strict=False)) | node.kwargs
        given = dict(map_arg(given, lambda x: self._operand(x, node)))
        if "dim" in nodes.argument_names(op):
            given["dim"] = [1] if isinstance(given["dim"], list | tuple) else 1
        if "keepdim" in nodes.argument_names(op):
            given["keepdim"] = True
        given.pop("memory_format", None)
        leading = [x.name for x in op._schema.arguments if not x.kwarg_only and x.name in given]
        args = [given.pop(name) for name in leading]
        return self._w(op, *args, **given)
