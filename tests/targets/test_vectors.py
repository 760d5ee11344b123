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


def padded_columns(x, scale):
    y = x[:, :1030].mul_(scale)
    return y.float().sum(0), y.amax(0)


def test_the_columns_of_padded_rows_end_where_they_should(gpu):
    x, scale = sample(torch.int8, 70, 1032).to(BF16), sample(torch.bool, 70, 1).to(BF16)
    gpu.matches_eager(padded_columns, x, scale)


def test_only_the_last_tile_of_such_columns_has_short_vectors():
    (ptx,) = build(hardware.H100, "ptx", lambda x: x[:, :30522].sum(0), sample(BF16, 64, 30528))
    assert widths(ptx) >= {4, 16}
