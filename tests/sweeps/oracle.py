"""Decides whether a compiled program's results are right.

Integers must be eager's, and floats that the generator knows to be exact must be exact. The other
floats must lie as near to a run in float64 as rounding explains. How near that is comes from
eager's own error, and from runs in float64 with noise of one epsilon added after every step.
"""

import functools

import torch
import torch.nn.functional as F
from harness import layout, observe
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sweeps.programs import DTYPES, WIDE_DTYPES, scope
from sweeps.verdicts import Mismatch

MARGIN = 2  # times eager's error plus the noise's effect
NOISY_RUNS = (0, 2, 32)  # a few runs can land close by chance, so a near miss gets more
SINGLE = torch.finfo(torch.float32).eps


def _largest(tensors):
    floats = [x for x in tensors if isinstance(x, torch.Tensor) and x.is_floating_point()]
    return max((float(x.detach().abs().max()) for x in floats if x.numel()), default=0)


def _blur(x, epsilon, operands):
    """Equal numbers round alike, so all elements share a part of the noise."""
    size = epsilon * _largest([x]) + min(epsilon, SINGLE) * _largest(operands)
    if 0 not in x.stride():
        x.data.add_((torch.randn(x.shape) + torch.randn(())).double() * size)


def _norms(tensors):
    return [x.square().sum().sqrt() for x in tensors]


def _batch_norm(x, *args, eps, **kwargs):
    dims = [dim for dim in range(x.ndim) if dim != 1]
    centered = x - x.mean(dims, True)
    result = centered / (centered.square().mean(dims, True) + eps).sqrt()
    return torch.empty_like(F.batch_norm(x, *args, eps=eps, **kwargs)).copy_(result)


class _BySums(TorchFunctionMode):
    """Eager's norms add one term after another, which drifts. In float64 nothing would show it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        precise = {torch._foreach_norm: _norms, F.batch_norm: _batch_norm}
        return precise.get(function, function)(*args, **kwargs or {})


class _Noise(TorchDispatchMode):
    """What single ops add, with `epsilon` set: a sum's inner roundings, and all in the backward."""

    epsilon, backward = 0, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not self.epsilon or op.is_view or "view" in op.name():
            return result
        for x in tree_leaves(result):
            # Small integers are copies of exact data, which a gradient may compare.
            if _largest([x]) > 256 or (_largest([x]) and x.frac().any()):
                if op.overloadpacket is torch.ops.aten.sum:
                    # Its partial sums are as large as this, however much of them cancels.
                    walk = op(args[0].double().square(), *args[1:], **kwargs or {}).sqrt()
                    x.add_(torch.randn(x.shape) * walk * min(self.epsilon, SINGLE))
                if self.backward:
                    _blur(x, self.epsilon, tree_leaves(args))
        return result


class Oracle:
    def __init__(self, program, sizes, engine):
        self._program, self._sizes = program, sizes
        self._eager = observe(program.function(), engine.copies(program.arguments(sizes)))
        with _BySums():
            wide = program.arguments(sizes, WIDE_DTYPES)
            self._truth = observe(program.function(WIDE_DTYPES), wide)
        self._noisy_run = functools.cache(self._noisy_run)

    def _noisy_run(self, number):
        program = self._program
        used = [dtype for name, dtype in DTYPES.items() if name in str(program)]
        noise = _Noise()

        def run(*args):
            names = scope(WIDE_DTYPES) | dict(zip(program.parameters, args, strict=True))
            for step in program.steps:
                noise.epsilon = max((epsilon for _, epsilon in step.rounded), default=0)
                exec(str(step), names)
                noise.epsilon = 0
                for name, epsilon in step.rounded:
                    _blur(names[name], epsilon, [names[operand] for operand in step.operands])
            noise.epsilon = max(torch.finfo(d).eps for d in used if d.is_floating_point)
            noise.backward = True
            return [names[name] for name in program.outputs]

        args = program.arguments(self._sizes, WIDE_DTYPES)
        torch.manual_seed(number)
        with _BySums(), noise:
            return observe(run, args)

    def check(self, seen):
        """`seen` is what `observe` gave. Returns whether each tensor had to be exact."""
        if seen.keys() != self._eager.keys():
            raise Mismatch(f"it gives {list(seen)}, not {list(self._eager)}")
        names = {"output": self._program.outputs, "input": self._program.parameters}
        exact = [
            self._check(kind, k, got, kind in names and names[kind][k] not in self._program.inexact)
            for kind in seen
            for k, got in enumerate(seen[kind])
        ]
        for k, pair in enumerate(zip(seen["output"], self._eager["output"], strict=True)):
            got, want = map(layout, pair, (seen["input"], self._eager["input"]))
            if got != want:
                raise Mismatch(f"output {k} has the strides and aliases {got}, not {want}")
        return exact

    def _check(self, kind, k, got, exact):
        got, eager, truth = (
            got.detach().cpu(),
            self._eager[kind][k].detach().cpu(),
            self._truth[kind][k].detach(),
        )
        if (got.shape, got.dtype) != (eager.shape, eager.dtype):
            raise Mismatch(
                f"{kind} {k} is {got.dtype}{[*got.shape]}, not {eager.dtype}{[*eager.shape]}"
            )
        if exact:
            if wrong := int((got != truth).sum()):
                raise Mismatch(f"{kind} {k} differs in {wrong} of {got.numel()} exact elements")
            return True
        # A result may overflow float16: in eager, or rightly where eager's error keeps it in range.
        finite = eager.isfinite() & ~(got.isinf() & (got == truth.to(got.dtype)))

        def error(x):
            return float((x.detach() - truth)[finite].abs().max()) if finite.any() else 0

        for runs in NOISY_RUNS:
            noise = max((error(self._noisy_run(n)[kind][k]) for n in range(runs)), default=0)
            allowed = MARGIN * (error(eager) + noise) + torch.finfo(got.dtype).eps * _largest(
                [truth]
            )
            if error(got) <= allowed:
                return False
        raise Mismatch(f"{kind} {k} is {error(got):.3g} off; rounding explains {allowed:.3g}")
