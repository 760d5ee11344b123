"""Choosing how each matrix product runs. These names are for those who write a provider."""

from braze.ir.template import Template
from braze.matmul.choices import Choice, External, Neighbour, Operand, Problem, Vendor
from braze.matmul.providers import standard_choices, template_choices, vendor_choices

__all__ = [
    "Choice", "External", "Neighbour", "Operand", "Problem", "Template", "Vendor",
    "standard_choices", "template_choices", "vendor_choices",
]  # fmt: skip
