"""Carries out a choice: the steps that take the place of a region's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from braze import sizes
from braze.fuse.layouts import coalesced
from braze.hardware import GPU_LINE_BYTES, GPU_VECTOR_BYTES
from braze.ir import expr as ex
from braze.ir.expr import Dot, Expr, Load, Reduce, Value
from braze.ir.graph import Call, Store, Window
from braze.ir.host import Invoke
from braze.ir.kernel import Kernel, Launch, Split
from braze.ir.ops import SUM
from braze.ir.template import Template
from braze.ir.types import DTYPES, type_of
from braze.ir.walk import Rewriter
from braze.lower.calls import new_call
from braze.matmul.choices import Choice, External, Problem, Vendor, ragged
from braze.matmul.regions import Region, offset_in
from braze.sizes import Axis, Leaf, Size

aten = torch.ops.aten


def steps_for(choice: Choice, region: Region, problem: Problem) -> list[Launch | Call]:
    """`problem` only guides what is copied. The steps are right for any sizes."""
    if choice == Vendor():
        return region.steps
    if isinstance(choice, External):
        assert isinstance(region.call.run, Invoke)
        run = replace(region.call.run, target=choice.function)
        call = replace(region.call, run=run, native=None)
        return [call if step is region.call else step for step in region.steps]
    writer = _Writer(region, problem)
    if isinstance(choice, Template):
        writer.template(choice)
    else:
        writer.vendor(choice)
    return writer.steps


class _Writer:
    def __init__(self, region: Region, problem: Problem) -> None:
        self.steps: list[Launch | Call] = []
        self._region = region
        self._problem = problem
        self._origins = region.call.origins  # of the next launch
        self._out = region.window("out")

    def template(self, template: Template) -> None:
        region, k = self._region, self._region.k
        left, right = (self._factor(name, template) for name in "ab")
        total: Expr = Reduce(SUM, (k,), left * right)
        if not template.is_vector:
            is_fast = bool(region.arguments.get("is_fast"))
            total = Dot((k,), left, right, self._problem.a.dtype, is_fast)
        # What only says how the steps are arranged must not tell equal kernels apart.
        tile = replace(template, splits=1, realign=False, prologue=True, epilogue=True)
        chunk = sizes.maximum(sizes.ceildiv(k.extent, template.splits * template.k), 1) * template.k
        if template.splits == 1 or sizes.proves_le(k.extent, chunk):
            stores = self._stores(scaled(self._region, total), template.epilogue)
            self._launch(Kernel(region.rows, (k,), stores, template=tile))
        else:
            part = Axis(k.number + 1, sizes.ceildiv(k.extent, chunk))
            partials = self._partials(part)
            at = offset_in(partials, (part, *region.rows))
            store = Store(partials.value, region.rows, (at,), total)
            self._launch(Kernel(region.rows, (k,), (store,), Split(k, part, chunk), tile))
            self._add_up(partials, part, template.epilogue)
        if region.epilogue is not None and not template.epilogue:
            self.steps.append(region.epilogue.launch)

    def vendor(self, vendor: Vendor) -> None:
        region, problem = self._region, self._problem
        grown: dict[Axis, Size] = {}
        if vendor.padded:
            group = GPU_VECTOR_BYTES // problem.a.dtype.itemsize
            axes = {"m": region.rows[-2], "n": region.rows[-1], "k": region.k}
            uneven = (axes[dim] for dim in sorted(ragged(problem)))
            grown = {axis: sizes.ceildiv(axis.extent, group) * group for axis in uneven}
        windows = {}
        for name, operand in (("a", problem.a), ("b", problem.b)):
            turns = name == "b" and vendor.contiguous_b
            grows = not grown.keys().isdisjoint(region.axes(name))
            if turns or grows or (vendor.padded and not operand.is_aligned):
                windows[name] = self._copy(name, grown, by_rows=turns or operand.strides[0] != 1)
            else:
                windows[name] = self._in_memory(name)
        if vendor.splits > 1:
            self._decompose(windows["a"], windows["b"], vendor.splits)
        elif grown.keys().isdisjoint(region.rows):
            self.steps.append(call_on(region, windows, self._out))
            self.steps += [region.epilogue.launch] if region.epilogue else []
        else:
            if "bias" in region.arguments:
                windows["bias"] = self._copy("bias", grown)
            out = self._temporary("out", [grown.get(axis, axis.extent) for axis in region.rows])
            self.steps.append(call_on(region, windows, out))
            result = ex.load(out.value, (offset_in(out, region.rows),))
            self._launch(plain(region.rows, (), self._stores(result, with_epilogue=True)))

    def _factor(self, name: str, template: Template) -> Expr:
        region, operand = self._region, getattr(self._problem, name)
        if template.realign and not operand.is_aligned:
            copy = self._copy(name, {}, by_rows=operand.strides[0] != 1)
            return ex.load(copy.value, (offset_in(copy, region.axes(name)),))
        if template.prologue and name in region.prologues and self._may_fuse(name, template):
            self._origins = region.prologues[name].launch.origins + self._origins
            return region.prologues[name].element
        self._in_memory(name)
        return region.element(name)

    def _may_fuse(self, name: str, template: Template) -> bool:
        """A CPU's tiles read memory, and its vector kernel would compute a vector for each row."""
        if not self._region.on_cpu or self._region.prologues[name].is_copy:
            return True
        return template.is_vector and (self._problem.n if name == "a" else self._problem.m) == 1

    def _in_memory(self, name: str) -> Window:
        if name in self._region.prologues:
            self.steps.append(self._region.prologues[name].launch)
        return self._region.window(name)

    def _copy(self, name: str, grown: Mapping[Axis, Size], *, by_rows: bool = True) -> Window:
        """An argument with aligned runs. Its prologue, if it has one, writes it there directly.

        What M or N grows by reaches only results that are dropped, so only K's margin is zeroed.
        """
        region, old = self._region, self._region.window(name)
        axes = region.axes(name)[len(region.rows) - len(old.shape) :]
        shape = [n if n == 1 else grown.get(a, n) for a, n in zip(axes, old.shape, strict=True)]
        new = self._temporary(name, shape, old.value.dtype, by_rows=by_rows)
        own = [axis for axis, n in zip(axes, old.shape, strict=True) if n != 1]
        own.sort(key=lambda axis: -sizes.hint(new.strides[axes.index(axis)]))
        prologue, at = region.prologues.get(name), offset_in(new, axes)
        body = prologue.element if prologue else region.element(name)
        origins = (prologue.launch.origins if prologue else ()) + region.call.origins
        self.steps.append(
            Launch((plain(own, (), [Store(new.value, (*own,), (at,), body)]),), origins)
        )
        if region.k not in grown or region.k not in own:
            return new
        margin = Axis(region.k.number, grown[region.k] - region.k.extent)
        own[own.index(region.k)] = margin
        at = sizes.substitute(at, {region.k: region.k.extent + margin})
        zeroed = Value(f"{new.value}.zeroed", new.value.shape, old.value.dtype, old.value.device)
        store = Store(zeroed, (*own,), (at,), ex.const(0, body.type), over=new.value)
        self.steps.append(Launch((plain(own, (), [store]),), region.call.origins))
        return replace(new, value=zeroed)

    def _temporary(
        self,
        name: str,
        shape: Sequence[Size],
        dtype: torch.dtype | None = None,
        *,
        by_rows: bool = True,
        is_padded: bool = True,
    ) -> Window:
        like = self._out.value
        dtype, order = dtype or like.dtype, list(range(len(shape)))
        if not by_rows:
            order[-2:] = reversed(order[-2:])
        room = list(shape)
        if room and is_padded:
            is_long = sizes.hint(room[order[-1]]) * dtype.itemsize > 4 * GPU_LINE_BYTES
            unit = (GPU_LINE_BYTES if is_long else GPU_VECTOR_BYTES) // dtype.itemsize
            room[order[-1]] = sizes.ceildiv(room[order[-1]], unit) * unit
        value = Value(f"{like}.{name}", (sizes.product(room),), dtype, like.device)
        return Window(value, tuple(shape), sizes.dense_strides(room, order))

    def _decompose(self, a: Window, b: Window, splits: int) -> None:
        region, (m, n) = self._region, self._out.shape
        part, chunk = Axis(region.k.number + 1, splits), sizes.floordiv(region.k.extent, splits)
        a = replace(a, shape=(splits, m, chunk), strides=(chunk * a.strides[1], *a.strides))
        b = replace(b, shape=(splits, chunk, n), strides=(chunk * b.strides[0], *b.strides))
        partials = self._partials(part)
        widens = partials.value.dtype is not a.value.dtype
        op, args = (aten.bmm.dtype_out, (a, b, torch.float32)) if widens else (aten.bmm.out, (a, b))
        self.steps.append(new_call(region.call.origins[-1], op, args, {}, [], given=partials))
        self._add_up(partials, part, with_epilogue=True)

    def _partials(self, part: Axis) -> Window:
        dtype = DTYPES[type_of(self._out.value.dtype)]
        return self._temporary("partials", (part.extent, *self._out.shape), dtype, is_padded=False)

    def _add_up(self, partials: Window, part: Axis, with_epilogue: bool) -> None:
        rows = self._region.rows
        term = ex.load(partials.value, (offset_in(partials, (part, *rows)),))
        stores = self._stores(scaled(self._region, Reduce(SUM, (part,), term)), with_epilogue)
        self._launch(plain(rows, (part,), stores))

    def _stores(self, result: Expr, with_epilogue: bool) -> tuple[Store, ...]:
        if self._region.epilogue is not None and with_epilogue:
            self._origins += self._region.epilogue.launch.origins
        return stores_of(self._region, result, with_epilogue)

    def _launch(self, kernel: Kernel) -> None:
        self.steps.append(Launch((kernel,), tuple(dict.fromkeys(self._origins))))
        self._origins = self._region.call.origins


def call_on(region: Region, windows: Mapping[str, Window], out: Window) -> Call:
    """The library call, on other tensors."""
    call, arguments = region.call, {**region.arguments, **windows}
    assert call.native is not None
    tensors = tuple(x for x in arguments.values() if isinstance(x, Window))
    values = (*arguments.values(), *call.native.arguments[len(arguments) :])
    native = replace(call.native, arguments=values)
    return replace(call, operands=tensors, given=(out,), native=native)


def scaled(region: Region, total: Expr) -> Expr:
    """With the op's own scales and bias, which the library too applies before it rounds."""
    arguments = region.arguments
    if "scale_a" in arguments:
        total = total * region.element("scale_a") * region.element("scale_b")
    total = total * float(arguments.get("alpha", 1))
    if arguments.get("bias") is not None and (beta := arguments.get("beta", 1)) != 0:
        total = total + region.element("bias") * float(beta)
    return total


def stores_of(region: Region, result: Expr, with_epilogue: bool) -> tuple[Store, ...]:
    out = region.window("out").value
    own = Store(out, region.rows, (region.offset("out"),), result)
    if region.epilogue is None or not with_epilogue:
        return (own,)
    rounded = ex.rounded(result, out.dtype)
    rewrite = Rewriter(visit=lambda n: rounded if isinstance(n, Load) and n.value is out else n)
    stores = tuple(store.rewritten(rewrite) for store in region.epilogue.stores)
    return (*stores, own) if region.is_needed else stores


def plain(rows: Sequence[Axis], folded: Sequence[Axis], stores: Sequence[Store]) -> Kernel:
    """A kernel like any other: with no axis of extent 1, and none that could be joined."""
    kernel = Kernel(tuple(rows), tuple(folded), tuple(stores))
    lone: dict[Leaf, Size] = {axis: 0 for axis in rows if axis.extent == 1}
    return coalesced(kernel.rewritten(lone))
