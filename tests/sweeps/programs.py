"""Random programs, grown a step at a time while they run in eager.

Most data are small integers, which every dtype holds and adds without rounding. The generator
tracks which tensors are still exact, and gives only those to steps that a rounding could tip over.
"""

import math
import random
from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from sweeps.grammar import FAMILIES, HELPERS, Kind

FLOATS = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "f64": torch.float64}
INTEGERS = {"i64": torch.int64, "i32": torch.int32, "u8": torch.uint8, "b8": torch.bool}
DTYPES = FLOATS | INTEGERS
WIDE_DTYPES = DTYPES | dict.fromkeys(FLOATS, torch.float64)

SHORT = (1, 2, 3, 4, 5, 7, 8, 9, 10, 12, 12, 16, 16, 17, 24, 31, 32, 33, 48, 64, 65, 96, 128)
LONG = (255, 256, 768, 1000, 1025, 2048, 4099, 8192, 8200, 20000, 70001)
LARGEST_EXACT = 2048  # so that float32 holds any product of two, and any likely partial sum
LARGEST = 1e7
ATTEMPTS = 6


@dataclass(frozen=True)
class Input:
    dims: tuple[int | None, ...]  # positions among the program's sizes; None has size 1
    dtype: str
    layout: str
    whole: bool  # whether it holds small integers
    grad: bool

    def make(self, sizes, generator, dtypes):
        shape = [1 if dim is None else sizes[dim] for dim in self.dims]
        strides, step = [0] * len(shape), 2 if self.layout == "strided" else 1
        for dim in range(len(shape))[:: 1 if self.layout == "transposed" else -1]:
            strides[dim], step = step, step * (shape[dim] + 3 * (self.layout == "padded"))
        if self.layout == "expanded" and shape:
            strides[0] = 0
        data = (torch.randn(step + 1, generator=generator) * 1.5).clamp(-4, 4)
        data = data.round().long() if self.whole else data
        storage = data.to(DTYPES[self.dtype]).to(dtypes[self.dtype])
        x = storage.as_strided(shape, strides, int(self.layout == "unaligned"))
        return x.detach().requires_grad_(self.grad)


@dataclass(frozen=True)
class Step:
    results: tuple[str, ...]  # none if it mutates
    code: str
    operands: tuple[str, ...]
    rounded: tuple[tuple[str, float], ...] = ()  # the tensors that it rounds, with their epsilons

    def __str__(self):
        return f"[{', '.join(self.results)}] = listed({self.code})" if self.results else self.code


@dataclass(frozen=True)
class Program:
    calls: tuple[tuple[int, ...], ...]  # the sizes of each call; with several, they are dynamic
    inputs: tuple[Input, ...]
    steps: tuple[Step, ...] = ()
    outputs: tuple[str, ...] = ()
    inexact: frozenset[str] = frozenset()  # when the program ends

    @property
    def parameters(self):
        return [*(f"x{k}" for k in range(len(self.inputs))), "ids"]

    @property
    def source(self):
        lines = [*map(str, self.steps), f"return [{', '.join(self.outputs)}]"]
        return "\n    ".join([f"def program({', '.join(self.parameters)}):", *lines])

    def arguments(self, sizes, dtypes=DTYPES):
        generator = torch.Generator().manual_seed(sum(sizes))
        tensors = [x.make(sizes, generator, dtypes) for x in self.inputs]
        return [*tensors, torch.randint(1 << 20, [min(sizes[0], 40) + 2], generator=generator)]

    def function(self, dtypes=DTYPES):
        exec(self.source, names := scope(dtypes))
        names["program"].__module__ = __name__  # FX asks for one
        return names["program"]

    def __str__(self):
        return "\n".join([f"# sizes {self.calls}", *(f"# {x}" for x in self.inputs), self.source])


def listed(result):
    return [result] if isinstance(result, torch.Tensor) else list(result)


def scope(dtypes):
    return {**HELPERS, **dtypes, "listed": listed}


def programs(salt, most):
    """Programs whose tensors have at most `most` elements.

    Every list of seeds gives a program, so Hypothesis shrinks one by dropping steps.
    """
    seeds = st.integers(0, 1 << 30)
    steps = st.lists(seeds, min_size=4, max_size=20, unique=True)
    return st.builds(generate, st.just(salt), st.just(most), seeds, steps)


def generate(salt, most, seed, step_seeds):
    growth = _Growth(_opening(random.Random(f"{salt} {seed}"), most), most)
    for step_seed in step_seeds:
        draw = random.Random(f"{salt} {seed} {step_seed}")
        (family,) = draw.choices(FAMILIES, [family.weight for family in FAMILIES])
        any(growth.extend(family, draw) for _ in range(ATTEMPTS))
    return growth.finished(random.Random(f"{salt} {seed}"))


def _opening(draw, most):
    rank, is_long = draw.choice((1, 2, 2, 2, 2, 3, 3, 4)), draw.random() < 0.2
    long_dim, dynamic = draw.randrange(rank), rank < 4 and draw.random() < 0.1

    def sizes():
        while True:
            found = [draw.choice(LONG if is_long and d == long_dim else SHORT) for d in range(rank)]
            small = math.prod(found) <= (most if is_long else most // 32)
            if small and not (dynamic and min(found) < 3):
                return tuple(found)
            if is_long and rank > 2 and draw.random() < 0.01:
                return tuple(1000 if d == long_dim else 4 for d in range(rank))

    grad, mixed = draw.random() < 0.3, draw.random() < 0.5
    usual = "f32" if mixed or draw.random() < 0.7 else draw.choice(list(FLOATS))
    layouts = ("dense",) * 6 + ("transposed",) * 2 + ("strided", "padded", "unaligned", "expanded")
    inputs = []
    for k in range(draw.randint(1, 4)):
        dims = tuple(range(rank))
        if k and draw.random() < 0.4:
            dims = tuple(d if draw.random() < 0.7 else None for d in dims[draw.randint(0, rank) :])
        dtype = draw.choice(list(DTYPES)) if mixed and k else usual
        whole = dtype in INTEGERS or draw.random() < 0.85
        needs_grad = grad and dtype in FLOATS and (not k or draw.random() < 0.6)
        inputs.append(Input(dims, dtype, draw.choice(layouts), whole, needs_grad))
    return Program(tuple(sizes() for _ in range(1 + dynamic)), tuple(inputs))


def _storage(x):
    return x.untyped_storage().data_ptr()


def _overlaps_itself(x):
    reach = 0
    for stride, n in sorted(zip(x.stride(), x.shape, strict=True)):
        if n > 1 and stride <= reach:
            return True
        reach += (n - 1) * stride
    return False


class _Call:
    """The program so far on one set of sizes, in its own dtypes and in float64."""

    def __init__(self, program, sizes):
        self.own, self.wide = (
            scope(dtypes)
            | dict(zip(program.parameters, program.arguments(sizes, dtypes), strict=True))
            for dtypes in (DTYPES, WIDE_DTYPES)
        )
        self.saved = {}  # by storage, the tensors that the backward needs unchanged
        for step in program.steps:
            self.bind(step.results, self.evaluate(step.code))

    def evaluate(self, code):
        def save(x):
            self.saved[_storage(x)] = x
            return x.detach()

        with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
            own = eval(code, self.own)
        with torch.no_grad():
            return tree_leaves(own), tree_leaves(eval(code, self.wide))

    def bind(self, names, results):
        for names_of, tensors in zip((self.own, self.wide), results, strict=True):
            names_of.update(zip(names, tensors, strict=False))

    def is_exact(self, name):
        own, wide = self.own[name].detach(), self.wide[name].detach()
        if not own.is_floating_point():
            return torch.equal(own, wide)
        return torch.equal(own.double(), wide) and bool(wide.abs().max() <= LARGEST_EXACT)

    def is_usable(self, name, most):
        x = self.own[name].detach()
        if not 0 < x.numel() <= most or x.ndim > 5:
            return False
        return bool(x.abs().max() <= LARGEST) if x.is_floating_point() else self.is_exact(name)


class _Fields(dict):
    """Fills a template's fields as they are asked for."""

    def __init__(self, growth, names, draw):
        self._calls, self._names, self._draw = growth.calls, names, draw
        self["x"] = self._recent(names)
        self._x = self._calls[0].own[self["x"]]
        self._dims = draw.sample(range(self._x.ndim), self._x.ndim) or [0]
        self._growth = growth

    def _recent(self, names):
        if self._draw.random() < 0.35:
            return self._draw.choice(names)
        return names[-1 - min(int(self._draw.expovariate(0.9)), len(names) - 1)]

    def _whose_shape(self, fits):
        def always(name):
            return all(fits(c.own[name].shape, c.own[self["x"]].shape) for c in self._calls)

        others = [name for name in self._names if name != self["x"] and always(name)]
        return self._recent(others) if others else self["x"]

    def __missing__(self, field):
        draw = self._draw
        match field:
            case "y" | "z":
                found = self._whose_shape(lambda a, b: _fits(a, b) or _fits(b, a))
            case "s":
                found = self._whose_shape(lambda a, b: a == b)
            case "w":
                found = draw.choice(self._names)
            case "o":
                found = self["source"] = self._whose_shape(_fits)
                found += ".clone()" * (found in self._growth.aliases(self["x"]))
            case "d" | "e":
                found = self._dims[-(field == "e")]
            case "dims":
                found = self._dims[: draw.randint(1, len(self._dims))]
            case "n":
                found = f"{self['x']}.shape[{self['d']}]"
            case "at":
                found = ":, " * self["d"]
            case _:
                found = draw.choice(_CHOICES[field])
        self[field] = found
        return found

    @property
    def operands(self):
        return tuple(self[field] for field in ("x", "y", "z", "s", "w", "source") if field in self)


_CHOICES = {
    "k": (2, 2, 3, 4),
    "j": (-2, -1, 1, 2),
    "keep": (False, True),
    "float": ("f32", *FLOATS),
    "integer": tuple(INTEGERS),
}


def _fits(shape, target):
    """Whether `shape` broadcasts to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(a in (1, b) for a, b in pairs)


class _Growth:
    def __init__(self, program, most):
        self._program, self._most = program, most
        self._names = program.parameters[:-1]
        pairs = zip(self._names, program.inputs, strict=True)
        self._inexact = {name for name, x in pairs if not x.whole}
        self._restart()

    def _restart(self):
        self.calls = [_Call(self._program, sizes) for sizes in self._program.calls]

    def aliases(self, name):
        return {
            other
            for call in self.calls
            for other in self._names
            if _storage(call.own[other]) == _storage(call.own[name])
        }

    def _may_read(self, name, kind):
        x = self.calls[0].own[name]
        if kind is Kind.SMOOTH:
            return x.is_floating_point()
        delicate = kind is Kind.SHARP or (kind is Kind.KINKED and x.requires_grad)
        return not (delicate and name in self._inexact)

    def _may_write(self, name):
        tensors = [(call, call.own[name]) for call in self.calls]
        return not any(_storage(x) in call.saved or _overlaps_itself(x) for call, x in tensors)

    def extend(self, family, draw):
        """Try to add a step of `family`."""
        readable = [name for name in self._names if self._may_read(name, family.kind)]
        if not readable:
            return False
        fields = _Fields(self, readable, draw)
        code = draw.choice(family.templates).format_map(fields)
        if family.mutates and not self._may_write(fields["x"]):
            return False
        step = self._tried(family, code, fields.operands)
        if step is None and family.mutates:
            self._restart()
        elif step is not None:
            self._program = replace(self._program, steps=(*self._program.steps, step))
        return step is not None

    def _tried(self, family, code, operands):
        try:
            results = [call.evaluate(code) for call in self.calls]
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            return None
        counts = {0 if family.mutates else len(own) for own, _ in results}
        fresh = tuple(f"v{len(self._names) + k}" for k in range(max(counts)))
        for call, found in zip(self.calls, results, strict=True):
            call.bind(fresh, found)
        written = fresh or operands[:1]
        if len(counts) > 1 or not all(
            c.is_usable(name, self._most) for c in self.calls for name in written
        ):
            return None
        own = self.calls[0].own
        floats = [name for name in written if own[name].is_floating_point()]
        tainted = family.kind is Kind.SMOOTH or not self._inexact.isdisjoint(operands)
        if tainted and len(floats) < len(written):
            return None
        inexact = [n for n in floats if tainted or not all(c.is_exact(n) for c in self.calls)]
        dtypes = [own[name].dtype for name in (*operands, *written)]
        epsilon = max((torch.finfo(d).eps for d in dtypes if d.is_floating_point), default=0)
        rounded = tuple((n, epsilon) for n in inexact if family.mutates or not self.aliases(n))
        self._names += fresh
        self._inexact.update(*map(self.aliases, inexact))
        return Step(fresh, code, operands, rounded)

    def finished(self, draw):
        """Returns what no step reads, so that no step is dead, and a few other tensors."""
        steps = self._program.steps
        read = {name for step in steps if step.results for name in step.operands}
        made = [name for step in steps for name in step.results]
        outputs = [name for name in made if name not in read or draw.random() < 0.1] or ["x0"]
        return replace(self._program, outputs=tuple(outputs), inexact=frozenset(self._inexact))
