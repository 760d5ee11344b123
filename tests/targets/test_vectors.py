"""How many neighbouring elements a GPU's thread takes."""

import pytest
import torch
from harness import randn, sample
from offline import build, widths

from braze import hardware

BF16 = torch.bfloat16


@pytest.mark.parametrize(("dtype", "expected"), [(BF16, {8, 16}), (torch.float32, {4, 8, 16})])
def test_mixed_dtypes_share_one_layout(dtype, expected):
    args = sample(BF16, 512, 1024), sample(torch.bool, 512, 1024), sample(dtype, 512, 1024)
    (ptx,) = build(hardware.H100, "ptx", lambda x, kept, skip: x * kept + skip, *args)
    assert widths(ptx) == expected
    assert b"shared" not in ptx


def test_vectors_are_short_beside_loads_that_go_by_elements():
    """Otherwise the threads of a warp would lie so far apart that each load took many cycles."""
    x, table = sample(BF16, 4096, 333), randn(333)
    (ptx,) = build(hardware.H100, "ptx", lambda x, a, b: (x * a + b).to(BF16), x, table, table + 1)
    assert max(widths(ptx)) == 4
