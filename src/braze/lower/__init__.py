"""ATen to stages: one file of rules per family of ops."""

from __future__ import annotations

from braze.lower import (
    activations,
    antialiasing,
    associative,
    bags,
    byte_products,
    chunks,
    control,
    convolution,
    distances,
    experts,
    factories,
    foreach,
    indexing,
    losses,
    movement,
    mutation,
    norms,
    numbers,
    padding,
    pointwise,
    pooling,
    products,
    quantising,
    random,
    reductions,
    scatter,
    sorting,
    views,
)
from braze.lower.attention import blocked, flex, sdpa
from braze.lower.builder import Builder
from braze.lower.graph import Lowering
from braze.options import Options
from braze.targets.protocol import Targets

FAMILIES = (
    activations,
    antialiasing,
    bags,
    blocked,
    convolution,
    distances,
    factories,
    foreach,
    indexing,
    losses,
    movement,
    norms,
    padding,
    pointwise,
    pooling,
    quantising,
    random,
    reductions,
    scatter,
    sorting,
)
RULES = {op: rule for family in FAMILIES for op, rule in family.RULES.items()}
FORM_FAMILIES = (
    associative,
    chunks,
    control,
    experts,
    flex,
    sdpa,
    mutation,
    numbers,
    products,
    byte_products,  # which hands other products on to `products`
    views,
)
FORMS = {op: form for family in FORM_FAMILIES for op, form in family.FORMS.items()}


def new_lowering(options: Options, targets: Targets, *, inference: bool) -> Lowering:
    """For one graph, in time linear in its nodes."""
    return Lowering(RULES, FORMS, Builder(options, targets, inference=inference))
