"""`save_html`, as headless Chromium shows it. With BRAZE_SCREENSHOTS set, pictures go there."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from harness import LIBRARY_PRODUCTS, randn

import braze

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "</script><img src=x onerror=document.title='ran'><!--"

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

# Appended to a copy of the page. It clicks as a user would, and leaves what it saw in the body.
DRIVER = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const lit = (pane) => all(`#${pane} .lit`).map((row) => row.textContent);
const click = (selector, text) => all(selector).find((x) => x.textContent.includes(text)).onclick();
const set = (id, value) => {
  document.getElementById(id).value = value;
  for (const kind of ["input", "change"]) all(`#${id}`)[0].dispatchEvent(new Event(kind));
};
const seen = {};
%s
document.body.dataset.seen = JSON.stringify(seen);
</script>"""


def model(x, w):
    h = (x @ w).softmax(-1)  # </script><img src=x onerror=document.title='ran'><!--
    y = (h @ w).tanh() * 2
    return y.sort()[0]


def browse(report, folder, name, steps):
    report.save_html(page := folder / f"{name}.html")
    page.write_text(page.read_text() + DRIVER % steps)
    picture = os.path.join(os.environ.get("BRAZE_SCREENSHOTS", folder), f"{name}.png")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium has none for root
    flags += [f"--user-data-dir={folder}/profile", "--window-size=1500,900"]
    command = [CHROMIUM, *flags, f"--screenshot={picture}", "--dump-dom", page.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)
    return json.loads(html.unescape(re.search(r'<body data-seen="([^"]*)"', done.stdout)[1]))


def test_the_page_stands_alone_and_holds_text_only_as_data(tmp_path):
    braze.explain(model, randn(8, 16), randn(16, 16)).save_html(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert "<img" not in text and "://" not in text
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])
    assert any(MARKUP in line for _, line in data["files"][__file__])


@pytest.mark.slow
@needs_chromium
def test_a_click_in_any_pane_lights_the_others(tmp_path):
    """With the library's products, the softmax is a kernel of its own, and so of one line."""
    args = randn(512, 256, grad=True), randn(256, 256)
    report = braze.explain(model, *args, options=LIBRARY_PRODUCTS, profile=True)
    steps = """
    click("#source .row", "tanh()");
    seen.line = [lit("nodes"), lit("steps")];
    click("#roofline circle", "softmax");
    seen.dot = lit("source");
    set("graph", 1);
    click("#steps .row", "tanh_backward");
    seen.step = [lit("source"), all("#code")[0].textContent, lit("memory").length];
    seen.markup = [document.title, all("img").length];
    """
    seen = browse(report, tmp_path, "small", steps)
    nodes, kernels = ("".join(rows) for rows in seen["line"])
    assert "aten.tanh" in nodes and "tanh" in kernels and "aten._softmax" not in nodes
    assert [MARKUP in line for line in seen["dot"]] == [True]
    lines, code, bars = seen["step"]
    assert any("tanh()" in line for line in lines) and bars == 1
    assert code in [kernel.source for kernel in report.kernels if "tanh_backward" in kernel.name]
    assert seen["markup"] == ["braze report", 0]


@pytest.mark.slow
@needs_chromium
def test_a_thousand_kernels_can_be_filtered_and_picked(tmp_path):
    def deep(x, w):
        for _ in range(999):
            x = torch.tanh(x @ w)
        return (x @ w).erf()

    report = braze.explain(deep, randn(8, 16), randn(16, 16))
    steps = """
    seen.before = all("#steps .row").length;
    set("filter", "erf");
    seen.after = all("#steps .row").length;
    set("filter", "");
    click("#steps .row", "erf");
    const row = all("#nodes .lit")[0].getBoundingClientRect();
    const pane = all("#nodes")[0].getBoundingClientRect();
    seen.isInView = pane.top <= row.top && row.top < pane.bottom - 10;
    seen.milliseconds = performance.now();
    """
    seen = browse(report, tmp_path, "large", steps)
    print(f"loaded, filtered and picked in {seen.pop('milliseconds'):.0f} ms")
    assert len(report.kernels) == 1000 and len(report.details().splitlines()) < 40
    assert seen == {"before": 2000, "after": 1, "isInView": True}
