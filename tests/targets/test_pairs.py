"""Interleaved pairs are read as vectors on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from offline import build, widths

from braze import hardware


def rotated(x, cos, sin):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-imaginary, real], -1).flatten(-2) * sin


def swapped(x):
    return x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)


def rotated_by_halves(x, cos, sin):
    real, imaginary, cos, sin = (
        x[..., ::2],
        x[..., 1::2],
        *(t[:, : t.shape[1] // 2] for t in (cos, sin)),
    )
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)


FORMS = {
    "complex product": rotated_by_halves,
    "gated": lambda x, cos, sin: F.silu(x[..., ::2]) * x[..., 1::2],
    "summed": lambda x, cos, sin: (x[..., ::2] * x[..., 1::2] * cos[:, ::2]).sum(-1),
    "overlapping": lambda x, cos, sin: x[..., 1:-1:2] - x[..., 2::2] * x[..., :-2:2],
    "rotary": rotated,
    "after a norm": lambda x, cos, sin: rotated(F.rms_norm(x, x.shape[-1:], sin[0]), cos, sin),
    "after a cat": lambda x, cos, sin: rotated(torch.cat([x[2:], x[:1].abs()]), cos, sin),
    "swapped": lambda x, cos, sin: swapped(x) * cos,
    "one member": lambda x, cos, sin: x[..., ::2].repeat_interleave(2, -1) * cos,
    "padded": lambda x, cos, sin: swapped(F.pad(x[..., 1:], (0, 1))) + x,
    "shifted": lambda x, cos, sin: rotated(x[..., 1:-1], cos[:, 2:], sin[:, 2:]),
}


def operands(width, dtype=torch.float32):
    return [randn(*shape, width, dtype=dtype) for shape in ((3, 5), (5,), (5,))]


@pytest.mark.parametrize("width", [2, 64, 300])
def test_members_of_pairs_are_right(gpu, width):
    forms = [
        form for name, form in FORMS.items() if width > 2 or name not in ("shifted", "overlapping")
    ]
    gpu.matches_eager(
        lambda calls: [form(*call) for form, call in zip(forms, calls, strict=True)],
        [operands(width) for _ in forms],
    )


def test_pairs_of_a_symbolic_width(gpu):
    def fn(*args):
        return rotated(*args), FORMS["gated"](*args)

    gpu.matches_eager(fn, *operands(32), then=[operands(6)], dynamic=True)


@pytest.mark.parametrize("form", ["complex product", "gated"])
def test_the_gradients_of_pairs_are_right(gpu, form):
    x, cos, sin = operands(192)
    gpu.matches_eager(FORMS[form], x.requires_grad_(), cos, sin)


@pytest.mark.parametrize("form", ["rotary", "swapped", "gated", "complex product"])
def test_pairs_are_loaded_as_vectors(form):
    x, table = torch.empty(64, 512, 128, dtype=torch.bfloat16), randn(512, 128).bfloat16()
    (ptx,) = build(hardware.H100, "ptx", FORMS[form], x, table, table.clone())
    assert min(widths(ptx)) >= 4
