"""Carries out a choice: the steps that take the place of a product's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from braze import sizes
from braze.fuse.epilogue_totals import by_tiles
from braze.fuse.split import divided
from braze.hardware import GPU_LINE_BYTES, GPU_VECTOR_BYTES
from braze.ir import expr as ex
from braze.ir.expr import Dot, Expr, Reduce, Value
from braze.ir.graph import Call, Window
from braze.ir.groups import in_tiles
from braze.ir.host import Invoke
from braze.ir.kernel import Kernel, Launch
from braze.ir.ops import SUM
from braze.ir.origin import Origin
from braze.ir.product import Product, axes_along, element, offset_in
from braze.ir.store import Store
from braze.ir.template import Template
from braze.lower.calls import new_call
from braze.sizes import Axis, Size
from braze.targets.choices import (
    Choice,
    External,
    Problem,
    Vendor,
    is_copied,
    ragged,
    takes_epilogue,
)
from braze.targets.protocol import Traits

aten = torch.ops.aten


def steps_for(
    choice: Choice, product: Product, problem: Problem, traits: Traits
) -> list[Launch | Call]:
    """`problem` only guides what is copied. The steps are right for any sizes."""
    if choice == Vendor():
        return product.parts
    if isinstance(choice, External):
        assert isinstance(product.library.run, Invoke)
        run = replace(product.library.run, target=choice.function)
        call = replace(product.library, run=run, native=None)
        return [call if step is product.library else step for step in product.parts]
    after = product.epilogue
    if isinstance(choice, Vendor) and after is not None and not after.is_pointwise:
        bare = replace(product, epilogue=None, is_needed=True)  # what it stores is pointwise
        return [*steps_for(choice, bare, problem, traits), *after.apart]
    writer = _Writer(product, problem, traits)
    if isinstance(choice, Template):
        writer.template(choice)
    else:
        writer.vendor(choice)
    return writer.steps


class _Writer:
    def __init__(self, product: Product, problem: Problem, traits: Traits) -> None:
        self.steps: list[Launch | Call] = []
        self._product = product
        self._problem = problem
        self._traits = traits
        self._origins = product.origins  # of the next launch
        self._out = product.windows["out"]

    def template(self, template: Template) -> None:
        product, k = self._product, self._product.roles.k
        left, right = (self._factor(name, template) for name in "ab")
        total: Expr = Reduce(SUM, (k,), left * right)
        if not template.is_vector:
            total = Dot((k,), left, right, product.dot.dtype, product.dot.is_fast)
        if template.in_order and product.out.dtype is torch.float32:
            # Triton would start a sum of one step from its bias, but not a sum of several.
            total = ex.apply("fma", total, 1, 0)
        # What only says how the steps are arranged must not tell equal kernels apart.
        tile = replace(template, splits=1, realign=False, prologue=True, epilogue=True)
        chunk = sizes.maximum(sizes.ceildiv(k.extent, template.splits * template.k), 1) * template.k
        is_fused, after = takes_epilogue(template, self._problem), product.epilogue
        stores = product.storing(product.result(total), with_epilogue=is_fused)
        kernel = self._in_tiles(replace(product.kernel, stores=stores, template=tile), template.m)
        if template.splits > 1 and not sizes.proves_le(k.extent, chunk):
            partial, finish = divided(kernel, chunk)
            self._launch(partial, with_epilogue=False)
            kernel = finish.squeezed()
        elif is_fused and after is not None and after.along is not None:
            tile_along = template.m if after.along is product.roles.m else template.n
            partial, finish = by_tiles(kernel, after.along, tile_along)
            self._launch(partial, with_epilogue=True)
            self.steps.append(after.launch.running(finish.squeezed()))
            return
        self._launch(kernel, with_epilogue=is_fused)
        self.steps += after.apart if after is not None and not is_fused else ()

    def _in_tiles(self, kernel: Kernel, rows: int) -> Kernel:
        """If it has groups of rows, a kernel first lists the tiles that they need."""
        product, groups = self._product, kernel.ranges
        if groups is None or groups.axis is not kernel.roles.m:
            return kernel
        listing, ranges, group = in_tiles(groups, product.windows["ends"], rows, product.out.name)
        self.steps.append(Launch((listing,), product.origins))
        return replace(replace(kernel, ranges=None).rewritten({groups.part: group}), ranges=ranges)

    def vendor(self, vendor: Vendor) -> None:
        product, problem = self._product, self._problem
        grown: dict[Axis, Size] = {}
        if vendor.padded:
            group = GPU_VECTOR_BYTES // problem.a.dtype.itemsize
            axes = {"m": product.roles.m, "n": product.roles.n, "k": product.roles.k}
            uneven = (axes[dim] for dim in sorted(ragged(problem)))
            grown = {axis: sizes.ceildiv(axis.extent, group) * group for axis in uneven}
        windows = {}
        for name, operand in (("a", problem.a), ("b", problem.b)):
            turns = name == "b" and vendor.contiguous_b
            grows = not grown.keys().isdisjoint(axes_along(name, product.roles))
            if turns or grows or (vendor.padded and not operand.is_aligned):
                windows[name] = self._copy(name, grown, by_rows=turns or operand.strides[0] != 1)
            else:
                windows[name] = self._in_memory(name)
        if vendor.splits > 1:
            self._decompose(windows["a"], windows["b"], vendor.splits)
        elif grown.keys().isdisjoint(product.roles.rows):
            self.steps.append(product.library_on(windows))
            self.steps += product.epilogue.apart if product.epilogue else ()
        else:
            if "bias" in product.windows:
                windows["bias"] = self._copy("bias", grown)
            out = self._temporary(
                "out", [grown.get(axis, axis.extent) for axis in product.roles.rows]
            )
            self.steps.append(product.library_on({**windows, "out": out}))
            result = ex.load(out.value, (offset_in(out, product.roles.rows),))
            kernel = Kernel(product.roles.rows, (), product.storing(result))
            self._launch(kernel.squeezed(), with_epilogue=True)

    def _factor(self, name: str, template: Template) -> Expr:
        product, operand = self._product, getattr(self._problem, name)
        if is_copied(name, template, self._problem):
            by_rows = name == "a" if template.specialised else operand.strides[0] != 1
            copy = self._copy(name, {}, by_rows=by_rows)
            return ex.load(copy.value, (offset_in(copy, axes_along(name, product.roles)),))
        if template.prologue and name in product.prologues and self._may_fuse(name, template):
            self._origins = product.prologues[name].launch.origins + self._origins
            return product.prologues[name].element
        self._in_memory(name)
        return product.factor(name)

    def _may_fuse(self, name: str, template: Template) -> bool:
        """Where tiles only read memory, they still unpack weights, and a vector kernel can still
        compute its one matrix."""
        if self._traits.computes_operands or self._product.prologues[name].is_copy:
            return True
        if not template.is_vector:
            return name == "b" and self._problem.b.is_unpacked and self._product.dot.type.is_float
        return (self._problem.n if name == "a" else self._problem.m) == 1

    def _in_memory(self, name: str) -> Window:
        if name in self._product.prologues:
            self.steps.append(self._product.prologues[name].launch)
        return self._product.windows[name]

    def _copy(self, name: str, grown: Mapping[Axis, Size], *, by_rows: bool = True) -> Window:
        """An argument with aligned runs. Its prologue, if it has one, writes it there directly.

        What M or N grows by reaches only results that are dropped, so only K's margin is zeroed.
        """
        product, old = self._product, self._product.windows[name]
        axes = axes_along(name, product.roles)[len(product.roles.rows) - len(old.shape) :]
        shape = [n if n == 1 else grown.get(a, n) for a, n in zip(axes, old.shape, strict=True)]
        new = self._temporary(name, shape, old.value.dtype, by_rows=by_rows)
        own = [axis for axis, n in zip(axes, old.shape, strict=True) if n != 1]
        own.sort(key=lambda axis: -sizes.hint(new.strides[axes.index(axis)]))
        prologue, at = product.prologues.get(name), offset_in(new, axes)
        body = prologue.element if prologue else element(product.windows, name, product.roles)
        origins = (prologue.launch.origins if prologue else ()) + product.origins
        self.steps.append(pointwise(Store(new.value, (*own,), (at,), body), origins))
        if product.roles.k not in grown or product.roles.k not in own:
            return new
        margin = Axis(product.roles.k.number, grown[product.roles.k] - product.roles.k.extent)
        own[own.index(product.roles.k)] = margin
        at = sizes.substitute(at, {product.roles.k: product.roles.k.extent + margin})
        zeroed = Value(f"{new.value}.zeroed", new.value.shape, old.value.dtype, old.value.device)
        store = Store(zeroed, (*own,), (at,), ex.const(0, body.type), over=new.value)
        self.steps.append(pointwise(store, product.origins))
        return replace(new, value=zeroed)

    def _temporary(
        self,
        name: str,
        shape: Sequence[Size],
        dtype: torch.dtype | None = None,
        *,
        by_rows: bool = True,
    ) -> Window:
        like = self._out.value
        dtype, order = dtype or like.dtype, list(range(len(shape)))
        if not by_rows:
            order[-2:] = reversed(order[-2:])
        room = list(shape)
        if room:
            is_long = sizes.hint(room[order[-1]]) * dtype.itemsize > 4 * GPU_LINE_BYTES
            unit = (GPU_LINE_BYTES if is_long else GPU_VECTOR_BYTES) // dtype.itemsize
            room[order[-1]] = sizes.ceildiv(room[order[-1]], unit) * unit
        value = Value(f"{like}.{name}", (sizes.product(room),), dtype, like.device)
        return Window(value, tuple(shape), sizes.dense_strides(room, order))

    def _decompose(self, a: Window, b: Window, splits: int) -> None:
        """Split-K, whose partial sums one batched product of the library's finds."""
        product, (m, n) = self._product, self._out.shape
        chunk = sizes.floordiv(product.roles.k.extent, splits)
        whole = replace(product.kernel, stores=product.storing(product.kernel.stores[0].body))
        partial, finish = divided(whole, chunk)
        a = replace(a, shape=(splits, m, chunk), strides=(chunk * a.strides[1], *a.strides))
        b = replace(b, shape=(splits, chunk, n), strides=(chunk * b.strides[0], *b.strides))
        partials = Window(partial.stores[0].out, (splits, m, n), (m * n, n, 1))
        widens = partials.value.dtype is not a.value.dtype
        op, args = (aten.bmm.dtype_out, (a, b, torch.float32)) if widens else (aten.bmm.out, (a, b))
        self.steps.append(new_call(product.origins[-1], op, args, {}, [], given=partials))
        self._launch(finish.squeezed(), with_epilogue=True)

    def _launch(self, kernel: Kernel, *, with_epilogue: bool) -> None:
        if self._product.epilogue is not None and with_epilogue:
            self._origins += self._product.epilogue.launch.origins
        self.steps.append(Launch((kernel,), tuple(dict.fromkeys(self._origins))))
        self._origins = self._product.origins


def pointwise(store: Store, origins: tuple[Origin, ...]) -> Launch:
    return Launch((Kernel(store.axes, (), (store,)).squeezed(),), origins)
