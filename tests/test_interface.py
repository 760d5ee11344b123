"""The entry point, options and `explain`."""

import inspect

import pytest
import torch
from harness import randn

import braze
from braze.errors import OptionError
from braze.options import MODES, resolve


def scaled_softmax(x, w):
    scores = x @ w
    weights = (scores * 0.5).softmax(-1)
    return weights.sort()[0]


@pytest.mark.parametrize("mode", sorted({*MODES, *torch._inductor.list_mode_options()}))
def test_every_mode_of_torch_compile_is_accepted(mode):
    x = randn(5)
    torch.testing.assert_close(torch.compile(torch.sin, backend="braze", mode=mode)(x), x.sin())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "max-autotuned"}, "no mode 'max-autotuned'. The nearest is 'max-autotune'"),
        ({"options": {"exact_round": True}}, "The nearest is 'exact_rounding'"),
        ({"options": {"eager_random": 1}}, "'eager_random' takes a bool, not 1"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="braze", **settings)(randn(5))


def test_the_environment_sets_defaults_and_options_win(monkeypatch):
    monkeypatch.setenv("BRAZE_EAGER_RANDOM", "1")
    assert resolve() == braze.Options(eager_random=True)
    assert resolve(None, {"eager_random": False}) == braze.Options()
    monkeypatch.setenv("BRAZE_EAGER_RANDOM", "maybe")
    with pytest.raises(OptionError, match="BRAZE_EAGER_RANDOM is 'maybe'"):
        resolve()


def test_explain_ties_each_step_to_its_source_line():
    report = braze.explain(scaled_softmax, randn(4, 8), randn(8, 16))
    first = inspect.getsourcelines(scaled_softmax)[1]
    (kernel,), (call,), (fallback,) = report.kernels, report.library_calls, report.fallbacks
    assert (call.op, call.origin.line) == ("aten.mm.default", first + 1)
    assert {(origin.file, origin.line) for origin in kernel.origins} == {(__file__, first + 2)}
    assert (fallback.op, fallback.origin.text) == ("aten.sort.default", "return weights.sort()[0]")
    assert "exp_f32" in kernel.source
    for expected in (
        kernel.name,
        f"test_interface.py:{first + 2}",
        "Fallbacks: 1",
        fallback.reason,
    ):
        assert expected in report.details()


def test_explain_covers_the_backward_graph():
    report = braze.explain(lambda x: x.tanh(), randn(9, grad=True))
    assert [kernel.phase for kernel in report.kernels] == ["forward", "backward"]
    assert all(origin.file == __file__ for k in report.kernels for origin in k.origins)


def test_explain_never_uses_up_the_recompile_limit():
    for n in range(2, 14):
        assert len(braze.explain(scaled_softmax, randn(n, 8), randn(8, 16)).kernels) == 1
    torch.compile(scaled_softmax, backend="braze", fullgraph=True)(randn(4, 8), randn(8, 16))


def test_a_second_compile_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    braze.explain(torch.cos, randn(77))
    (library,) = tmp_path.glob("*.so")
    monkeypatch.setattr("subprocess.run", lambda *args, **kwargs: pytest.fail("it compiled again"))
    braze.explain(torch.cos, randn(77))
    assert list(tmp_path.glob("*.so")) == [library]
