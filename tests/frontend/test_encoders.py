"""torch's fused inference op for a transformer's layer is taken apart."""

import pytest
import torch
from harness import randn
from torch import nn

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def masks(kind):
    padding = torch.arange(6) >= torch.tensor([[6], [3], [0]])  # the last sequence is all padding
    later = torch.ones(6, 6, dtype=torch.bool).triu(1)
    return {"none": (None, None), "padding": (None, padding), "both": (later, padding)}[kind]


@pytest.mark.parametrize(
    ("kind", "norm_first", "activation", "dynamic"),
    [
        ("none", False, "relu", False),
        ("padding", True, "gelu", False),
        pytest.param("both", False, "gelu", True, marks=pytest.mark.slow_on_cpu),
    ],
)
@torch.no_grad()
def test_an_encoder_layer(native, kind, norm_first, activation, dynamic):
    if dynamic and torch.__version__ < "2.12":
        pytest.skip("Dynamo cannot trace the op for any sizes")
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0, activation, 1e-5, True, norm_first)
    layer.to(native.device).eval()
    args = randn(3, 6, 16), *masks(kind)
    native.matches_eager(lambda *x: layer(*x), *args, dynamic=dynamic, **CLOSE)
