"""A GPU's float32 division has a fast path of braze's own, which must round as eager does."""

import math

import offline
import pytest
import torch
from harness import Engine

from braze import hardware

EDGES = [
    0.0,
    1e-45,
    1e-38,
    2.0**-61,
    2.0**-60,
    1.0,
    3.0,
    2.0**60,
    2.0**61,
    3e38,
    math.inf,
    math.nan,
]


def operands(count):
    """Any bits; numbers that all take the fast path; and every pair of edges."""
    bits = torch.randint(-(2**31), 2**31, (2, count), dtype=torch.int32).view(torch.float32)
    usual = torch.randn(2, count) * 2.0 ** torch.randint(-40, 40, (2, count))
    usual[0, ::3] *= 0
    edges = torch.tensor([sign * x for x in EDGES for sign in (1, -1)])
    pairs = torch.cartesian_prod(edges, edges).T.repeat_interleave(64, 1)
    return torch.cat((bits, usual, pairs), 1).cuda().view(2, -1, 1024)


@pytest.mark.gpu
@pytest.mark.parametrize("is_shared", [False, True])
def test_quotients_have_eagers_bits(is_shared):
    a, b = operands(1 << 24)
    b = b[:, :1] if is_shared else b
    got, want = Engine("cuda").compile(lambda a, b: a / b)(a, b), a / b
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(*(x.nan_to_num(7).view(torch.int32) for x in (got, want)))


def test_a_thread_branches_once_for_four_quotients():
    a = torch.empty(1 << 20)
    (ptx,) = offline.build(hardware.H100, "ptx", lambda a, b: a / b, a, a.clone())
    assert ptx.count(b"div.rn.f32") == 4 * ptx.count(b"bra done") > 0
