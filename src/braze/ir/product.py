"""The Product: a stage whose formula is a `Dot`, and which a library could compute instead."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from braze import sizes
from braze.ir import expr as ex
from braze.ir.expr import Dot, Expr, Load, Reduce, Value
from braze.ir.graph import Call, Window
from braze.ir.kernel import Launch, Roles
from braze.ir.ops import SUM
from braze.ir.store import Store
from braze.ir.walk import Rewriter, walk
from braze.sizes import Axis, Size

HEAD_RUN = 16  # columns that an epilogue takes as contiguous, if it cuts N into heads


class Prologue(NamedTuple):
    """A pointwise kernel that writes a factor."""

    launch: Launch
    element: Expr  # of the factor, over the product's axes
    is_copy: bool  # the element is a load that a target which computes no factor can make


class Epilogue(NamedTuple):
    """A kernel that reads each result once. It is pointwise, but for any reductions `along` one of
    M and N. With a `gap`, each point also reads its partner, so many columns away."""

    launch: Launch
    stores: tuple[Store, ...]  # over the product's axes
    is_strided: bool  # it touches something that is not contiguous along N
    along: Axis | None = None
    gap: int = 0
    rounds: tuple[Launch, ...] = ()  # `launch` as it runs by itself, if its reductions are split

    @property
    def is_pointwise(self) -> bool:
        """If not, only a template's whole tiles can take it in."""
        return self.along is None and not self.gap

    @property
    def apart(self) -> tuple[Launch, ...]:
        return self.rounds or (self.launch,)


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Launch):
    """Its kernel is the formula: one store of an expression around one `Dot`. That is addressed
    from the start, since the library fixes the layouts.

    Fusion adds its neighbours, and keeps them as they were too. Choosing then replaces it with a
    template that takes them in, or with the `library` call between them.
    """

    library: Call
    windows: Mapping[str, Window]  # the library's tensors, in order: "a", "b", others, and "out"
    images: tuple[Size, ...] = ()  # if A is gathered from a convolution's input, the shape of that
    prologues: Mapping[str, Prologue] = field(default_factory=dict)  # by "a" and "b"
    epilogue: Epilogue | None = None
    is_needed: bool = True  # whether anything but the epilogue reads the result
    has_library: bool = True  # if not, `library` only describes it, and a plain sum stands in

    @property
    def roles(self) -> Roles:
        return self.kernel.roles

    @property
    def addressing(self) -> Roles:
        """The axes that its tensors lie along. Groups of rows are a batch to the weights."""
        ranges = self.kernel.ranges
        return self.roles if ranges is None else self.roles._replace(batch=(ranges.part,))

    @property
    def is_given(self) -> bool:
        """Whether braze gives the library its result. Only then may the tensors be moved."""
        return bool(self.library.given)

    @property
    def dot(self) -> Dot:
        return self.kernel.dots[0]

    @property
    def out(self) -> Value:
        return self.windows["out"].value

    @property
    def op(self) -> str:
        assert self.library.native is not None
        return str(self.library.native.op.name()).removeprefix("aten::").removesuffix(".out")

    @property
    def parts(self) -> list[Launch | Call]:
        """The steps that do the same with nothing fused."""
        after = self.epilogue.apart if self.epilogue else ()
        own = self.library if self.has_library else self._plain_sum()
        return [*(prologue.launch for prologue in self.prologues.values()), own, *after]

    def _plain_sum(self) -> Launch:
        total = self.result(Reduce(SUM, self.dot.over, self.dot.arg))
        kernel = replace(self.kernel, stores=self.storing(total, with_epilogue=False))
        return Launch((kernel.squeezed(),), self.origins)

    @property
    def reads(self) -> list[Value]:
        inside = {value for step in self.parts for value in step.writes}
        return [value for step in self.parts for value in step.reads if value not in inside]

    @property
    def writes(self) -> list[Value]:
        return [self.out] * self.is_needed + (self.epilogue.launch.writes if self.epilogue else [])

    def factor(self, name: str) -> Expr:
        return self.dot.factors["ab".index(name)]

    def offset(self, name: str) -> Size:
        return offset_in(self.windows[name], axes_along(name, self.addressing))

    def result(self, total: Expr) -> Expr:
        """The formula, with `total` for its `Dot`."""
        return Rewriter(known={self.dot: total})(self.kernel.stores[0].body)

    def storing(self, result: Expr, *, with_epilogue: bool = True) -> tuple[Store, ...]:
        own = replace(self.kernel.stores[0], body=result)
        if self.epilogue is None or not with_epilogue:
            return (own,)
        out, rounded = self.out, ex.rounded(result, self.out.dtype)
        rewrite = Rewriter(visit=lambda n: rounded if isinstance(n, Load) and n.value is out else n)
        stores = tuple(store.rewritten(rewrite) for store in self.epilogue.stores)
        return (*stores, own) if self.is_needed else stores

    def library_on(self, changed: Mapping[str, Window]) -> Call:
        """The library call, with other tensors for some of its own."""
        call, (*tensors, out) = self.library, {**self.windows, **changed}.values()
        assert call.native is not None and call.given
        remaining = iter(tensors)
        arguments = (next(remaining) if isinstance(x, Window) else x for x in call.native.arguments)
        native = replace(call.native, arguments=tuple(arguments))
        return replace(call, operands=tuple(tensors), given=(out,), native=native)

    def moved(self, library: Call, windows: Mapping[str, Window]) -> Product:
        """With its tensors in other places. A gathered factor may only shift."""
        roles, (store,), known = self.roles, self.kernel.stores, dict[Expr, Expr]()
        for name, old in self.windows.items():
            new, root = windows[name], element(self.windows, name, roles)
            root = self.factor(name) if name in ("a", "b") else root
            shift = offset_in(new, axes_along(name, roles)) - self.offset(name)
            loads = (x for x in walk([root]) if isinstance(x, Load) and x.value is old.value)
            known |= {x: ex.load(new.value, (x.coords[0] + shift,), x.mask) for x in loads}
        out, body = windows["out"], Rewriter(known=known)(store.body)
        store = replace(store, out=out.value, coords=(offset_in(out, roles.rows),), body=body)
        kernel = replace(self.kernel, stores=(store,))
        return replace(self, kernels=(kernel,), library=library, windows=windows)


def axes_along(name: str, roles: Roles) -> tuple[Axis, ...]:
    """That the tensor `name` lies along. Scales and biases broadcast over the result."""
    batch, m, n, k = roles
    return {"a": (*batch, m, k), "b": (*batch, k, n)}.get(name, roles.rows)


def element(windows: Mapping[str, Window], name: str, roles: Roles) -> Expr:
    return ex.load(windows[name].value, (offset_in(windows[name], axes_along(name, roles)),))


def offset_in(window: Window, axes: Sequence[Axis]) -> Size:
    dims = zip(reversed(window.shape), reversed(window.strides), reversed(axes), strict=False)
    return sum((stride * axis for n, stride, axis in dims if n != 1), window.offset)


class Packing(NamedTuple):
    """Panels of `width` columns. In one, each column has `terms` together, and then the next."""

    width: int
    terms: int

    def offset(self, n: Axis, k: Axis) -> Size:
        """Of an element in a B that is laid out so. Zeros fill the last terms and columns."""
        width, terms = self
        words, word = sizes.ceildiv(k.extent, terms), sizes.floordiv(k, terms)
        return (n + (sizes.floordiv(n, width) * (words - 1) + word) * width - word) * terms + k
