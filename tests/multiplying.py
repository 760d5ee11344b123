"""Operands and forced choices, for the tests of products."""

import dataclasses

import torch

from braze.matmul import Template, Vendor

BF16 = torch.bfloat16
TILED = Template(32, 32, 32)
SPECIALISED = Template(128, 256, 64, warps=8, stages=3, tma=True, specialised=True)


def whole(*shape, dtype=BF16, grad=False):
    """Small integers, whose sums are exact in any order."""
    return torch.randint(-2, 3, shape).to(dtype).requires_grad_(grad)


def forced(choice):
    return {"matmul_provider": lambda problem, device, options: [choice]}


def label(choice):
    """Its settings that are not the default ones."""
    changed = [f for f in dataclasses.fields(choice) if getattr(choice, f.name) != f.default]
    return ",".join(f"{f.name}={getattr(choice, f.name)}" for f in changed) or "vendor"


def run_as(choice, engine, fn, *args, **settings):
    report = engine.matches_eager(fn, *args, options=forced(choice), **settings)
    assert isinstance(choice, Vendor) or not report.library_calls
    return report


def layouts(a, b, at, bt):
    return a @ b, at.t() @ b, a @ bt.t(), at.t() @ bt.t()
