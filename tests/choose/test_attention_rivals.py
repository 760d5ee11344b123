"""Whether braze's attention kernels run on a GPU, or the library's."""

import offline
import pytest
import torch.nn.functional as F
from attending import BF16, heads, library
from harness import Engine, randn

from braze import hardware


@pytest.mark.parametrize(("keys", "is_own"), [(64, True), (128, False)])
def test_only_what_the_winner_needs_is_computed(keys, is_own):
    def fn(q, k, v):
        repeated = (x[:, :, None].expand(-1, -1, 8, -1, -1).flatten(1, 2).clone() for x in (k, v))
        return library("flash", q, *repeated)

    qkv = heads(1, 8, 1 << 13, 64), heads(1, 1, keys, 64), heads(1, 1, keys, 64)
    report = offline.report(hardware.H100, fn, *qkv)
    kinds = {kernel.schedule.startswith("attention") for kernel in report.kernels}
    assert kinds == {is_own} and len(report.library_calls) == (not is_own)


@pytest.mark.gpu
@pytest.mark.parametrize("is_one_projection", [False, True])
def test_a_backward_pass_that_is_no_quicker_wins_by_what_it_fuses(is_one_projection):
    def fn(*projections):
        qkv = projections[0].unbind(2) if is_one_projection else projections
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv))

    shapes = [(8, 500, 3, 8, 64)] if is_one_projection else [(8, 500, 8, 64)] * 3
    args = [randn(*shape, dtype=BF16, grad=True) for shape in shapes]
    report = Engine("cuda").matches_eager(fn, *args, rtol=2**-6, atol=2**-6)
    own = [kernel for kernel in report.kernels if kernel.schedule.startswith("attention")]
    assert len(own) == 2 * is_one_projection
