"""A report starts with the answer."""

from dataclasses import replace

import pytest
import torch
from harness import randn
from torch import nn

import braze
from braze.hardware.costs import Cost


def noisy(x):
    x = x.sin()
    print("half way")
    return x.cos()


def broken(x):
    x = noisy(x * 2)
    if x.sum() > 0:
        x = x.sort()[0]
    return x * 3


def advice(report):
    return str(report).partition("Worth changing")[2].splitlines()[1:]


def test_graphs_and_breaks_are_named_once_with_their_lines():
    report = braze.explain(broken, randn(8))
    assert [x.origin.text for x in report.breaks] == ['print("half way")', "if x.sum() > 0:"]
    lines = str(report).splitlines()
    assert lines[0].startswith("5 graphs, 2 breaks, ") and len(lines) <= 13
    assert "if x.sum() > 0: (Data-dependent branching)" in str(report)
    first, second, _ = advice(report)
    assert "Remove the break at test_summary.py:" in first and "Replace aten.sort" in second
    assert "Graph breaks: 2" in report.details()


def test_a_function_that_dynamo_gives_up_is_reported():
    def loop(x):
        for _ in range(2):
            print(x := x.sin())
        return x

    report = braze.explain(loop, randn(2))
    assert str(report).startswith("0 graphs, 1 break, ")
    assert "a function runs uncompiled" in str(report) and "TORCH_LOGS" in advice(report)[0]


@pytest.mark.parametrize("profile", [False, True])
def test_it_tells_what_the_cache_holds_and_stores_nothing(profile, tmp_path, monkeypatch):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Cost, "peaks", (1e10, 1e11))  # none is measured anew
    x = randn(5, grad=True)

    def fn(x):
        return x.tanh()

    report = braze.explain(fn, x, profile=profile)
    assert "1 graph not in the cache" in str(report)
    assert not list(tmp_path.glob("*.graph"))
    torch.compile(fn, backend="braze")(x)
    (graph,) = (report := braze.explain(fn, x, profile=profile)).graphs
    assert (graph.phases, graph.cached, graph.uncacheable) == (("forward", "backward"), True, None)
    assert "1 graph in the cache" in str(report)


@pytest.mark.parametrize(
    ("fn", "options", "reason"),
    [
        (lambda x: x.sin(), {"joint_passes": [lambda graph: None]}, "has no uuid"),
        (lambda x: x.cos(), {"check": True}, "the option check"),
    ],
)
def test_it_says_why_a_graph_is_never_cached(fn, options, reason):
    report = braze.explain(fn, randn(3, 3), options=options)
    assert reason in report.graphs[0].uncacheable and reason in "".join(advice(report))
    assert "1 graph never cached, because" in str(report)


def test_equal_layers_fold_into_one_row_and_the_costliest_comes_first():
    layers = [nn.Sequential(nn.Linear(256, 256, bias=False), nn.Tanh()) for _ in range(4)]
    report = braze.explain(nn.Sequential(*layers).requires_grad_(False), randn(2, 256))
    shares = [line for line in str(report).splitlines() if "% " in line]
    assert "4 x " in shares[0] and "mm" in shares[0] and shares[0].endswith("*.*")
    assert "estimated" in str(report) and "Nothing stands out" in str(report)
    assert "2.0" not in report.details().partition("Peak memory")[0]


def test_advice_follows_the_measured_time():
    report = braze.explain(lambda x: x.exp(), randn(9), profile=True)
    assert "The steps of a call take" in str(report)

    def measured(seconds, share, **changes):
        step = replace(report.kernels[0], seconds=seconds, bandwidth_share=share, flops_share=0)
        return "".join(advice(replace(report, kernels=(step,), **changes)))

    assert "max-autotune" in measured(1e-3, 0.1) and "narrower dtype" in measured(1e-3, 0.9)
    assert not measured(1e-6, 0.1) and not measured(1e-3, 0.5)
    assert not measured(1e-3, 0.1, options=braze.Options(autotune=True))


def test_a_split_of_cuda_graphs_is_worth_changing():
    report = braze.explain(lambda x: x.sort(), randn(9))
    split = replace(report.fallbacks[0], reason="it waits for the GPU")
    text = str(replace(report, splits=(split,)))
    assert "It splits CUDA graphs because it waits for the GPU." in text
