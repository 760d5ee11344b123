"""Convolutions train channels last, with no copy of a saved tensor, and give eager's gradients."""

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from multiplying import whole
from test_convolutions import last
from torch.utils.checkpoint import checkpoint

from braze.ir.kernel import Launch, volume


def exact(*shape):
    return whole(*shape, dtype=torch.float32).sign().requires_grad_()


def same_gradients(engine, fn, *calls, graphs=None, around=torch.enable_grad, **settings):
    """With whole numbers for upstream gradients too, every sum is exact."""

    def run(f, args):
        args = engine.copies(args)
        with around():
            results = f(*args)
        results = results if isinstance(results, tuple) else (results,)
        leaves = [x for x in args if x.requires_grad]
        upstream = [(y.detach() + 1).sign() for y in results]
        return results, torch.autograd.grad(results, leaves, upstream)

    compiled = engine.compile(fn, graphs, **settings)
    for args in calls:
        (got, got_gradients), (want, gradients) = run(compiled, args), run(fn, args)
        torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True)
        torch.testing.assert_close(got_gradients, gradients, rtol=0, atol=0, check_stride=True)


def kernels_of(plan):
    return [kernel for step in plan.steps if isinstance(step, Launch) for kernel in step.kernels]


def block(x, w, bias, v):
    pooled = F.max_pool2d(F.conv2d(x, w, bias, padding=1).relu(), 2)
    return F.conv2d(pooled, v).relu()


def block_args(batch=2, height=10, width=12):
    return exact(batch, 5, height, width), exact(8, 5, 3, 3), exact(8), exact(6, 8, 3, 3)


@pytest.mark.parametrize(
    ("convolve", "weight", "geometry"),
    [
        (F.conv2d, (8, 8, 3, 2), {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}),
        (F.conv2d, (8, 8, 1, 1), {"stride": 2}),
        (F.conv2d, (8, 4, 3, 3), {"groups": 2}),
        (F.conv2d, (8, 1, 3, 3), {"groups": 8, "padding": 1}),
        (F.conv2d, (8, 1, 5, 5), {"groups": 8, "padding": 2}),
        (F.conv_transpose2d, (8, 8, 3, 2), {"stride": 2, "padding": 1, "output_padding": 1}),
        (F.conv_transpose2d, (8, 8, 1, 1), {}),
        (F.conv_transpose2d, (8, 1, 3, 3), {"groups": 8}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
@pytest.mark.parametrize("layout", [torch.clone, last])
def test_each_kind_gives_eagers_gradients(engine, convolve, weight, geometry, layout):
    def fn(x, w, bias):
        return convolve(convolve(x, w, bias, **geometry).relu(), w, **geometry).relu() * 2

    x = layout(exact(2, 8, 7, 6)).detach().requires_grad_()
    same_gradients(engine, fn, (x, exact(*weight), exact(8)))


@pytest.mark.parametrize("trained", ["x", "w", "b", "v", "xb"])
def test_only_some_operands_train(engine, trained):
    pairs = zip("xwbv", block_args(), strict=True)
    args = [x.detach().half().requires_grad_(name in trained) for name, x in pairs]
    same_gradients(engine, block, args)


def test_no_kernel_turns_an_activation(engine):
    graphs = []
    same_gradients(engine, lambda *args: block(*args).sum((2, 3)), block_args(), graphs=graphs)
    forward, backward = (graph.plan for graph in graphs)
    saved = [port for port in forward.interface.outputs if len(port.shape) == 4]
    activations = [port for port in saved if port.value not in forward.interface.given]
    assert len(activations) >= 3
    assert {port.strides[1] for port in activations} == {1}
    for plan in (forward, backward):
        turned = [k for k in kernels_of(plan) if not k.folded and k.transposed_axis is not None]
        sizes = {store.out.bytes for k in turned for store in k.stores}
        assert sizes.isdisjoint(port.value.bytes for port in activations)


def test_one_backward_serves_images_of_any_size(engine):
    graphs, shapes = [], [(2, 10, 12), (3, 16, 8), (4, 8, 18)]  # torch 2.11 guards on parity
    _, *weights = block_args()
    weights = [torch.nn.Parameter(w.detach().to(engine.device)) for w in weights]
    calls = [block_args(*shape)[:1] for shape in shapes]
    same_gradients(engine, lambda x: block(x, *weights), *calls, graphs=graphs, dynamic=True)
    assert len(graphs) == 2


@pytest.mark.parametrize(
    "rest",
    [
        lambda y, w: (y, F.conv2d(y, w)),
        lambda y, w: (y[:, 1:3], F.conv2d(y, w)),
        lambda y, w: F.conv2d(y, w).sum() + y.flatten(1).square().sum(1),
        lambda y, w: F.conv2d(y[:, :, 1:], w) * F.conv2d(y[:, :, :-1], w),
        lambda y, w: F.conv2d(torch.cat([y, -y], 2), w).mT.square(),
        lambda y, w: F.conv2d(y.cummax(2).values, w),
        lambda y, w: checkpoint(lambda y: F.conv2d(y, w).square(), y, use_reentrant=False),
    ],
    ids=["returned", "viewed", "flattened", "sliced", "joined", "fallback", "checkpointed"],
)
def test_a_saved_activation_has_other_readers(engine, rest):
    def fn(x, w):
        return rest(F.conv2d(x, w).relu(), w)

    same_gradients(engine, fn, (exact(2, 4, 7, 6), exact(4, 4, 2, 2)))


def test_a_hook_may_give_a_saved_activation_back_contiguous(engine):
    def hooks():
        return torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x)

    same_gradients(engine, block, block_args(), around=hooks)


def test_batch_norm_trains_between_convolutions(engine):
    def fn(x, w, scale, shift, mean, variance):
        y = F.batch_norm(F.conv2d(x, w, padding=1), mean, variance, scale, shift, training=True)
        return F.conv2d(y.tanh(), w) + x[:, :, 1:-1, 1:-1]

    args = randn(4, 8, 9, 7, grad=True), randn(8, 8, 3, 3, grad=True)
    norm = randn(8, grad=True), randn(8, grad=True), randn(8), torch.rand(8)
    engine.matches_eager(fn, *args, *norm, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("groups", "affine"), [(1, True), (3, True), (4, False), (12, True)])
@pytest.mark.slow_on_cpu
def test_a_group_norm_after_a_convolution_sweeps_whole_pixels(engine, groups, affine, dynamic):
    """The bias takes the channels far apart, so the variance between them is most of a group's."""
    w = torch.nn.Parameter(randn(12, 5, 3, 3).to(engine.device))

    def fn(x, bias, *parameters):
        return F.silu(F.group_norm(F.conv2d(x, w, bias * 20), groups, *parameters)).sum((2, 3))

    shared = [randn(12, grad=True) for _ in range(1 + 2 * affine)]
    calls = [(randn(*s, grad=True), *shared) for s in [(2, 5, 9, 7), (3, 5, 6, 13)][: 1 + dynamic]]
    limits, graphs = {"rtol": 1e-4, "atol": 2e-4}, []
    compiled = engine.compile(fn, graphs, dynamic=dynamic)
    for call in calls:
        engine.agree(compiled, fn, call, **limits)
    if not dynamic:
        sweeps = [k for g in graphs for k in kernels_of(g.plan) if volume(k.axes) == 2 * 12 * 35]
        assert len(sweeps) >= 3
        assert {axis.extent for k in sweeps for axis in k.axes}.isdisjoint({3, 4})


@pytest.mark.parametrize(("mode", "scale"), [("nearest", 3), ("bilinear", 2)])
def test_the_gradient_of_an_upsampling_is_scattered_channels_last(engine, mode, scale):
    def fn(x, w):
        return F.conv2d(F.interpolate(F.conv2d(x, w), scale_factor=scale, mode=mode), w)

    graphs = []
    same_gradients(engine, fn, (exact(2, 4, 7, 6), exact(4, 4, 2, 2)), graphs=graphs)
    scatters = [k for k in kernels_of(graphs[1].plan) if any(s.scatters for s in k.stores)]
    assert scatters
    assert all(s.out.shape[-1] == 4 for k in scatters for s in k.stores if s.scatters)
