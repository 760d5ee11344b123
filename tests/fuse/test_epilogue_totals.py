"""A product's tiles take in the reductions of its result."""

import math

import pytest
import torch
import torch.nn.functional as F
from multiplying import SPECIALISED, label, run_as, whole

from braze.matmul import Template, Vendor

pytestmark = pytest.mark.usefixtures("small_results_count_as_large")
PLAIN = Template(64, 32, 32)
FUSING = pytest.mark.parametrize("template", [PLAIN, SPECIALISED], ids=["plain", "specialised"])


def moved(report):
    return sum(kernel.bytes for kernel in report.kernels)


def bias_gradient(grad, w, x):
    result = (grad @ w) * (x > 0)
    return result, result.sum(0)


@FUSING
def test_columns_are_summed_beside_the_result(hopper, template):
    report = run_as(
        template, hopper, bias_gradient, whole(200, 40), whole(40, 264), whole(200, 264)
    )
    assert len(report.kernels) == 2 and moved(report) < 2.6 * 200 * 264 * 2


@FUSING
@pytest.mark.parametrize(
    "reduced",
    [
        lambda y: y.float().square().sum(1).sqrt(),
        lambda y: y.amax(0),
        lambda y: y.argmin(1),
        lambda y: y.max(0),
        lambda y: y.float().logsumexp(1),
    ],
    ids=["squares", "maximum", "argmin", "max", "logsumexp"],
)
def test_the_result_is_never_stored(hopper, template, reduced):
    """Small integers have many ties, which lie in different tiles."""
    x, w, bias = whole(136, 16), whole(264, 16), whole(264)
    odd_x, odd_bias = x.clone(), bias.clone()
    odd_x[130, 0], odd_bias[:256] = math.nan, -math.inf
    others = [(odd_x, w, bias), (x, w, odd_bias), (x, w, -odd_bias)]
    report = run_as(template, hopper, lambda *a: reduced(F.linear(*a)), x, w, bias, then=others)
    assert len(report.kernels) == 2 and moved(report) < 136 * 264 * 2


def test_the_nearest_centres_are_counted(gpu):
    def fn(x, centres):
        nearest = (centres.square().sum(1) - 2 * x @ centres.T).argmin(1)
        return x.new_zeros(len(centres)).index_add(0, nearest, x[:, 0]), centres[nearest]

    args = whole(100, 8, dtype=torch.float32), whole(300, 8, dtype=torch.float32)
    assert moved(run_as(PLAIN, gpu, fn, *args)) < 100 * 300 * 4


def test_each_product_of_a_batch_has_its_own_totals(gpu):
    args = whole(3, 72, 16), whole(3, 16, 40)
    assert len(run_as(PLAIN, gpu, lambda a, b: (a @ b).relu().sum(1), *args).kernels) == 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda y: y.softmax(1),
        lambda y: y.float().var(1),
        lambda y: y.float().view(72, 2, 20).sum(2),
        lambda y: y.float().sum(),
        lambda y: y.float().cumsum(1),
    ],
    ids=["softmax", "variance", "groups", "all", "scan"],
)
def test_other_reductions_read_the_stored_result(gpu, fn):
    report = run_as(PLAIN, gpu, lambda a, b: fn(a @ b), whole(72, 16), whole(16, 40))
    assert report.kernels[0].bytes == (72 * 16 + 16 * 40 + 72 * 40) * 2


@pytest.mark.parametrize(
    "choice",
    [Template(32, 32, 16, splits=2), Template(1, 32, 16), Vendor(), Vendor(padded=True)],
    ids=label,
)
def test_a_choice_that_cannot_reduce_leaves_that_to_a_kernel(gpu, choice):
    run_as(choice, gpu, bias_gradient, whole(33, 64), whole(64, 35), whole(33, 35))


def test_the_number_of_rows_may_change(gpu):
    def args(rows):
        return whole(rows, 16), whole(16, 40), whole(rows, 40)

    gpu.matches_eager(
        bias_gradient,
        *args(100),
        then=[args(51), args(199), args(900)],
        dynamic=True,
        options={"matmul_provider": lambda *_: [PLAIN]},
    )
