"""The manual is true: its examples run, its links lead somewhere, and it lists the options."""

import dataclasses
import json
import logging
import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import randn, sample
from PIL import Image
from torch.testing._internal.distributed.fake_pg import FakeStore

import braze
from benchmarks import chart
from braze import lower
from braze.build import cache
from braze.options import FROM_INDUCTOR, MODES
from tools import list_api, list_ops

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
APART = "starts.md"  # it changes Dynamo for the rest of its process


def script(page):
    """Its Python blocks as one file, each on the lines that it has in the page."""
    parts = re.split(r"(?s)(?<=```python\n)(.*?)(?=```)", PAGES[page].read_text())
    return "".join(x if k % 2 else "\n" * x.count("\n") for k, x in enumerate(parts))


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Saves a page's script in a new working folder. What an example sets is undone afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "dynamo"))
    monkeypatch.setattr(logging.root, "handlers", [])
    level = logging.getLogger("braze").level

    def save(page):
        (path := (tmp_path / page).with_suffix(".py")).write_text(script(page))
        return str(path)

    yield save
    logging.getLogger("braze").setLevel(level)


def the_page_is_saved(names, cpu):
    assert "softmax" in Path("report.html").read_text()


def the_providers_product_runs(names, cpu):
    model, x = names["model"], names["x"]
    torch.testing.assert_close(names["y"], model(x))
    report = braze.explain(model, x, options={"matmul_provider": names["provider"]})
    assert "my_product" in report.details()


def the_new_rules_give_eagers_answers(names, cpu):
    def fn(x, square, integers):
        return torch.special.spherical_bessel_j0(x), square.trace(), integers.trace()

    assert len(names["RULES"]) == 2 and not names["RULES"].keys() & lower.RULES.keys()
    x = torch.tensor([0, 1e-3, -0.4, 2, 50, math.inf, -math.inf, math.nan])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lower, "RULES", {**lower.RULES, **names["RULES"]})
        cpu.matches_eager(fn, x, randn(20, 30), sample(torch.int8, 9, 4), dynamic=True)


def the_calls_have_the_stated_order(names, cpu):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        shapes, graphs = [(8, 8), (8, 8), (1, 8, 8), (1, 8, 8), (8,)], []
        cpu.compile(names["block"], graphs)(*map(torch.randn, shapes), dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    ops = [step.origins[-1].op.split(".")[1] for step in graphs[0].plan.steps]
    stated = re.search(r"runs as: (.*)", script("distributed.md"))[1].split(", ")
    assert [op.removesuffix("_tensor") for op in ops[: len(stated)]] == stated


def the_passes_take_effect(names, cpu):
    x, weight = names["x"], names["weight"]
    torch.testing.assert_close(names["y"], torch.nn.functional.gelu(x, approximate="tanh"))
    report = braze.explain(names["block"], x, weight, options={"joint_passes": [names["fuse"]]})
    assert "mylib.rms_norm" in report.details()


def the_recipes_give_eagers_answers(names, cpu):
    x, router, weights = (names[name] for name in ("x", "router", "weights"))
    torch.testing.assert_close(
        names["y"], names["experts"](x, router, weights), rtol=0.02, atol=0.2
    )


AFTERWARDS = {
    "quantised.md": the_recipes_give_eagers_answers,
    "debugging.md": the_page_is_saved,
    "distributed.md": the_calls_have_the_stated_order,
    "extending.md": the_new_rules_give_eagers_answers,
    "graph-passes.md": the_passes_take_effect,
    "matmul.md": the_providers_product_runs,
}


@pytest.mark.parametrize("page", [x for x in PAGES if x != APART and script(x).strip()])
def test_the_examples_run(page, saved, cpu):
    names = runpy.run_path(saved(page))
    if page in AFTERWARDS:
        AFTERWARDS[page](names, cpu)
    assert any(Path("cache").iterdir()), "braze compiled nothing"


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if script(x).strip()])
def test_the_examples_run_in_a_new_process(page, saved):
    done = subprocess.run([sys.executable, saved(page)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert page != APART or (Path("fn.compiled").exists() and any(Path("dynamo").iterdir()))


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", path.read_text()))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page, path in PAGES.items():
        prose = re.sub(r"(?s)```.*?```", "", path.read_text())
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = path.parent / file if file else path
            assert target.exists(), f"{page} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page} links to {file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\(docs/(.*?)\)", PAGES["README.md"].read_text())
    assert sorted(listed) == sorted(PAGES.keys() - {"README.md"})


def table(heading):
    """The second column of that section of the page on options, by the first."""
    section = PAGES["options.md"].read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return dict(re.findall(r"(?m)^\| `(.*?)` \| (.*?) ?\|", section))


def test_the_options_and_their_defaults_are_listed():
    fields = dataclasses.fields(braze.Options)
    assert table("Options") == {field.name: f"`{field.default!r}`" for field in fields}


def test_the_modes_are_listed():
    def spelled(settings):
        return ", ".join(f"`{name}={value}`" for name, value in settings.items()) or "Nothing"

    assert table("Modes") == {mode: spelled(settings) for mode, settings in MODES.items()}


def test_the_environment_variables_are_listed():
    source = "".join(path.read_text() for path in ROOT.glob("src/braze/**/*.py"))
    read = set(re.findall(r'(?:environ\.get\(|environ\[|getenv\(|switch\()"(BRAZE_\w+)"', source))
    listed = table("Environment")
    assert listed.keys() == read | {"BRAZE_<OPTION>", "CC"}
    assert listed["BRAZE_CACHE_MB"] == f"`{cache.DEFAULT_MEGABYTES}`"

    known = read | {f"BRAZE_{field.name.upper()}" for field in dataclasses.fields(braze.Options)}
    for page, path in PAGES.items():
        prose = re.sub(r"(?s)```c\n.*?```", "", path.read_text())
        assert set(re.findall(r"BRAZE_\w+", prose)) <= known, page


def test_the_lowered_ops_are_listed():
    assert list_ops.page() == list_ops.PAGE.read_text()


def test_the_api_reference_is_current():
    assert list_api.page() == list_api.PAGE.read_text(), "run: python -m tools.list_api"


def test_the_chart_has_the_current_figures():
    with Image.open(chart.IMAGE) as image:
        drawn = json.loads(image.text["Description"])
    assert drawn and drawn == chart.figures(), "run: python -m benchmarks.chart"


def test_the_counterparts_of_inductors_options_are_listed():
    text = PAGES["from-inductor.md"].read_text().partition("## Options\n")[2]
    rows = re.findall(r"(?m)^\| (`.*`) \| `(\w+)`", text.partition("If both names")[0])
    listed = {theirs: ours for names, ours in rows for theirs in re.findall("`(.*?)`", names)}
    assert listed == FROM_INDUCTOR
