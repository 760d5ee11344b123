"""Torch takes interpolation apart into indexing and arithmetic before a backend sees it."""

import pytest
import torch
import torch.nn.functional as F
from cases import channels_last, check, one_printer_unless_slow
from harness import randn

import braze

PLANES = [
    lambda x: F.interpolate(x, scale_factor=2.0),
    lambda x: F.interpolate(x, (7, 4), mode="nearest-exact"),
    lambda x: F.interpolate(x, (7, 9), mode="bilinear"),
    lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=True),
]


def test_interpolation_and_its_gradient(engine):
    others = [
        lambda x: F.interpolate(x[0], 11, mode="linear"),
        lambda x: F.interpolate(x[None], (4, 5, 3), mode="nearest"),
    ]
    check(engine, PLANES + others, randn(2, 3, 4, 5, grad=True))


@pytest.mark.parametrize("dynamic", [False, True])
def test_doubled_pixels_need_one_kernel_each_way(native, dynamic):
    x = channels_last(randn(2, 19, 4, 5)).requires_grad_()
    report = native.matches_eager(lambda x: F.interpolate(x, scale_factor=2), x, dynamic=dynamic)
    assert len(report.kernels) == 2


def test_cubic_and_trilinear(engine):
    ops = [
        lambda x: F.interpolate(x, (7, 9), mode="bicubic"),
        lambda x: F.interpolate(x[None], (4, 5, 7), mode="trilinear"),
    ]
    check(engine, ops, randn(2, 3, 4, 5))


def test_channels_last(engine):
    check(engine, PLANES, channels_last(randn(2, 19, 4, 5)))


@one_printer_unless_slow
def test_symbolic_sizes(engine):
    check(engine, PLANES, randn(2, 3, 4, 5), then=[(randn(3, 2, 6, 9),)], dynamic=True)


def resizings(modes, scales, **settings):
    return lambda x: [
        F.interpolate(x, scale_factor=scale, mode=mode, **settings)
        for mode in modes
        for scale in scales
    ]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("shape", "modes"),
    [((4,), ["linear"]), ((4, 6), ["bilinear", "bicubic"]), ((4, 3, 6), ["trilinear"])],
)
def test_a_scale_that_leaves_a_size_unchanged_or_doubles_it(native, shape, modes, grad):
    scales = [(1.2, 1.5, 2.0)[: len(shape)], 2.1]
    fn = resizings(["nearest", "nearest-exact", *modes], scales)
    native.matches_eager(
        fn,
        channels_last(randn(2, 5, 4, 6))
        if len(shape) == 2 and not grad
        else randn(2, 5, *shape, grad=grad),
        fallbacks=None,
        rtol=1e-5,
        atol=1e-5,
    )


@pytest.mark.parametrize("grad", [False, True])
def test_such_a_scale_on_symbolic_sizes_needs_no_second_compile(native, grad):
    fn, graphs = resizings(["nearest", "bilinear", "bicubic"], [1.2]), []
    compiled = native.compile(lambda x: fn(x), graphs, dynamic=None)
    for shape in [(2, 3, 7, 9), (2, 3, 4, 6), (2, 3, 11, 3)]:
        x = randn(*shape, grad=grad)
        native.agree(compiled, fn, (x,), rtol=1e-5, atol=1e-5)
    assert len(graphs) == 2 * (1 + grad)  # the first call's sizes are static


@pytest.mark.parametrize("setting", ["antialias", "recompute_scale_factor", "align_corners"])
def test_other_settings(native, setting):
    fn = resizings(["bilinear", "bicubic"], [(1.2, 0.6)], **{setting: True})
    native.matches_eager(fn, randn(2, 3, 4, 6, grad=True), fallbacks=None, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("inference_mode", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_uint8_images_get_eagers_pixels(cpu, layout, inference_mode):
    def fn(x):
        plain = resizings(["nearest", "nearest-exact", "bilinear", "bicubic"], [(1.2, 1.7), 0.6])
        return plain(x), resizings(["bilinear", "bicubic"], [0.6], antialias=True)(x)

    x = torch.randint(256, (2, 3, 4, 31), dtype=torch.uint8).contiguous(memory_format=layout)
    with torch.inference_mode(inference_mode):
        cpu.matches_eager(fn, x, fallbacks=None)


@pytest.mark.parametrize(
    ("dtype", "mode", "scale"),
    [(torch.int32, "nearest", 2), (torch.uint8, "linear", 2), (torch.float32, "linear", 0.1)],
)
def test_what_eager_refuses_raises(cpu, dtype, mode, scale):
    fn, x = resizings([mode], [scale]), torch.ones(1, 2, 4, dtype=dtype)
    for run in (fn, cpu.compile(fn)):
        with pytest.raises(RuntimeError, match=r"not implemented|greater than 0"):
            run(x)


def test_a_package_resizes_as_eager_does(tmp_path):
    model, x = torch.nn.Upsample(scale_factor=(1.2, 1.5), mode="bilinear"), randn(1, 2, 4, 6)
    braze.package(torch.export.export(model, (x,)), tmp_path / "model.braze")
    torch.testing.assert_close(braze.load(tmp_path / "model.braze")(x), model(x))


def test_an_infinity_spreads_as_in_eager(native):
    def fn(x):
        resized = [F.interpolate(x, size, mode="bilinear") for size in [(4, 6), (4, 12), (8, 12)]]
        return resized, F.interpolate(x, (4, 6), mode="bicubic")

    x = randn(1, 2, 4, 6)
    x[..., 2, 3] = -torch.inf
    native.matches_eager(fn, x)


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("bilinear", {"size": (5, 23)}),
        pytest.param("bicubic", {"scale_factor": (1.7, 0.3)}, marks=pytest.mark.slow_on_cpu),
    ],
)
def test_antialiasing_and_its_gradient(engine, mode, settings):
    def fn(x):
        return F.interpolate(x, mode=mode, antialias=True, **settings)

    engine.matches_eager(fn, randn(2, 3, 16, 14, grad=True), rtol=1e-5, atol=1e-5)
