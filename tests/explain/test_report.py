"""The report's figures and text, provenance, progress, and `doctor`."""

import collections
import io
import json
import time

import pytest
import torch
from harness import randn
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import braze
from braze import cli, cold, progress
from braze.dumps import wants_provenance
from braze.matmul import Template, Vendor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return self.linear(x).tanh()  # [bold]not markup[/bold]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def twice(x):
    a = x.sin()
    b = x.sin()
    return a * b


def test_bytes_flops_choices_and_peak_memory_are_counted():
    report = braze.explain(
        lambda x, w, b: (x @ w + b).relu(), randn(8, 32), randn(32, 16), randn(16)
    )
    (kernel,), (call,), (choice,) = report.kernels, report.library_calls, report.choices
    assert (kernel.bytes, kernel.seconds) == (4 * (2 * 128 + 16), None)
    assert (call.bytes, call.flops) == (4 * (256 + 512 + 128), 2 * 8 * 32 * 16)
    assert choice.winner in choice.candidates and str(choice.problem) == "mm 8x32x16 float32"
    assert 4 * (256 + 512 + 16 + 128) <= report.peak_bytes <= 4 * (256 + 512 + 16 + 256)
    assert {"dynamo", "trace", "lower", "build"} <= report.timings.keys()
    assert min(report.timings.values()) >= 0
    for part in ("1.09 kB", "runs as Vendor()", "Peak memory: 3.", "Compile time"):
        assert part in report.details()


@pytest.mark.parametrize("convolve", [torch.conv2d, torch.conv_transpose2d])
def test_a_convolutions_flops_are_torchs(convolve):
    def fn(x, w):
        return convolve(x, w, stride=2)

    args = randn(1, 16, 8, 8, grad=True), randn(16, 16, 2, 2, grad=True)
    with FlopCounterMode(display=False) as counter:
        fn(*args).sum().backward()
    report = braze.explain(fn, *args)
    assert sum(call.flops for call in report.library_calls) == counter.get_total_flops()


def test_a_step_that_the_cases_of_a_product_share_is_listed_once(tmp_path):
    def by_rows(problem, device, options):
        return [Vendor() if problem.m < 64 else Template(16, 64, 32)]

    braze.size_hints(x := randn(8, 64), 0, [2, 4096])
    options = {"matmul_provider": by_rows}
    report = braze.explain(lambda x, w: x.sin() @ w, x, randn(64, 64), options=options)
    report.save_html(tmp_path / "report.html")
    assert sorted(kernel.name for kernel in report.kernels) == ["braze_mm", "braze_sin"]


def test_equal_layers_share_a_row_and_keep_their_modules():
    report = braze.explain(Net(), randn(8, 64))
    for phase in ("forward", "backward"):
        own = (o for k in report.kernels if k.phase == phase for o in k.origins if "tanh" in o.op)
        assert {origin.module for origin in own} == {"layers.0", "layers.1", "layers.2"}
    assert "3 x" in report.details() and "[bold]not" in report.details()


def test_a_model_with_no_line_of_the_users_shows_its_modules():
    model = nn.Sequential(collections.OrderedDict(stem=nn.Linear(4, 4), gate=nn.Tanh()))
    text = braze.explain(model.requires_grad_(False), randn(2, 4)).details()
    assert "stem" in text and "gate" in text


def test_a_shared_value_has_both_its_lines():
    (kernel,) = braze.explain(twice, randn(9)).kernels
    assert {o.text for o in kernel.origins} == {"a = x.sin()", "b = x.sin()", "return a * b"}


def test_profiling_times_every_step_and_leaves_one_calls_effects(native):
    def fn(x, w, count):
        count.add_(1)
        return (x.exp().sum(0) @ w).sin()

    x, w, count = native.copies([randn(8192, 512, grad=True), randn(512, 4), torch.zeros(1)])
    report = braze.explain(fn, x, w, count, profile=True)
    print(report)
    assert count.item() == 1 and x.grad is None
    assert all(step.seconds > 0 for step in (*report.kernels, *report.library_calls))
    least, most = (pick(report.kernels, key=lambda k: k.bytes) for pick in (min, max))
    assert least.seconds < most.seconds
    peak = braze.device_info(native.device).bandwidth
    assert most.bandwidth_share == pytest.approx(most.bytes / most.seconds / peak)
    assert "% bandwidth" in report.details()


def test_the_profiler_shows_kernels_by_name(native):
    compiled, args = native.compile(twice), native.copies([randn(9)])
    compiled(*args)
    with torch.profiler.profile() as profile:
        compiled(*args)
    assert [e.name for e in profile.events() if "braze" in e.name] == ["braze_sin_mul"]


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Gives the folders of provenance that are new since it was last called."""
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("BRAZE_DEBUG_DIR", str(tmp_path))
    seen = set()

    def new():
        found = sorted(set(tmp_path.glob("braze-graph-*")) - seen)
        seen.update(found)
        return [{file.name: file.read_text() for file in folder.iterdir()} for folder in found]

    return new


def test_provenance_links_both_ways_and_survives_the_cache(native, written, monkeypatch):
    model, (x,) = Net().to(native.device), native.copies([randn(8, 64)])
    native.compile(model)(x)
    assert written() == []

    monkeypatch.setenv("BRAZE_PROVENANCE", "1")
    torch._dynamo.reset()
    native.compile(model)(x)
    first = written()
    for files, phase in zip(first, ("forward", "backward"), strict=True):
        index = json.loads(files["provenance.json"])
        nodes, steps = index["nodes"], index["steps"]
        (n,) = (n for n in index["modules"]["layers.1"] if "tanh" in nodes[n]["op"])
        step, (line,) = steps[nodes[n]["steps"][0]], nodes[n]["lines"]
        assert index["phase"] == phase and n in step["nodes"] and n in index["lines"][line]
        assert line.startswith(__file__) and step["name"] in files[step["source"]]
        assert f"{nodes[n]['name']}: " in files["graph.py"]

    monkeypatch.setattr(cold, "compile_module", None)
    torch._dynamo.reset()
    native.compile(model)(x)
    assert sorted(written(), key=str) == sorted(first, key=str)


def test_an_equal_graph_from_other_lines_has_its_own_provenance(cpu, written, monkeypatch):
    monkeypatch.setenv("BRAZE_PROVENANCE", "1")
    functions = [
        lambda x: x.cos(),
        lambda x: x.cos(),
    ]
    for fn in functions:
        cpu.compile(fn)(randn(3))
        (files,) = written()
        lines = json.loads(files["provenance.json"])["lines"]
        assert lines == {f"{__file__}:{fn.__code__.co_firstlineno}": [0]}


def test_torchs_debug_switch_asks_for_provenance_unless_brazes_is_off(monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DEBUG", "1")
    assert wants_provenance()
    monkeypatch.setenv("BRAZE_PROVENANCE", "0")
    assert not wants_provenance()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile_shows_progress_only_on_a_terminal(cpu, monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setattr(progress, "TICK", 0.01)

    def slow_provider(*args):
        deadline = time.monotonic() + (30 if is_terminal else 0.1)
        while "compiling" not in screen.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)

    cpu.compile(torch.mm, options={"matmul_provider": slow_provider})(randn(3, 3), randn(3, 3))
    text = screen.getvalue()
    assert ("braze: compiling the inference graph" in text) == is_terminal
    assert text.endswith("\r\x1b[K") if is_terminal else not text


def test_doctor_runs_a_kernel_on_each_device(native, capsys):
    status, text = cli.main(["doctor"]), capsys.readouterr().out
    print(text)
    assert status == 0 and text.count("ran a new kernel") == 1 + torch.cuda.device_count()


def test_doctor_says_what_to_mend(monkeypatch, capsys):
    monkeypatch.setenv("CC", "absent-compiler")
    monkeypatch.setenv("BRAZE_CACHE_DIR", f"{__file__}/cache")
    monkeypatch.setattr(torch, "__version__", "2.9.0")
    assert cli.main(["doctor"]) == 1
    text = capsys.readouterr().out
    for remedy in ("CC is set to 'absent-compiler'", "Set BRAZE_CACHE_DIR", "'torch>=2.11'"):
        assert remedy in text
