"""`BRAZE_DUMP` writes each IR as text, and the manual shows that very text."""

import inspect
import re
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from attending import additive, banded, heads, library
from harness import randn
from multiplying import forced, whole
from offline import build

from braze import hardware
from braze.matmul import Template

ARCHITECTURE = Path(__file__).parents[2] / "docs" / "architecture.md"


@pytest.fixture
def dumped(tmp_path, monkeypatch):
    """Gives the text of each pass, over all graphs so far."""
    monkeypatch.setenv("BRAZE_DUMP", "1")
    monkeypatch.setenv("BRAZE_DEBUG_DIR", str(tmp_path))

    def texts():
        found = {}
        for path in sorted(tmp_path.glob("braze-passes-*/*.txt")):
            name = path.stem.partition("-")[2]
            found[name] = found.get(name, "") + path.read_text()
        assert not re.search(r"0x[0-9a-f]{6}|lookup\d", "".join(found.values()))
        return found

    return texts


def layer(x, w, bias):
    return (x @ w + bias).relu()


def test_the_manual_follows_a_function_through_every_ir(dumped):
    page = ARCHITECTURE.read_text()
    assert textwrap.indent(inspect.getsource(layer), "    ") in page
    args = whole(512, 256), whole(256, 128), whole(128)
    build(hardware.H100, "cubin", layer, *args)
    shown = dict(re.findall(r"(?s)<!-- (\w+) -->\n```text\n(.*?)```", page))
    texts = dumped()
    assert shown == {name: texts[name] for name in shown}
    assert {"lower", "fuse_products", "choose_products", "tile", "assemble"} <= shown.keys()


def test_a_cached_graph_is_dumped_too(dumped):
    for count in (1, 2):
        torch._dynamo.reset()
        torch.compile(layer, backend="braze")(randn(2, 3), randn(3, 4), randn(4))
        assert dumped()["lower"].count("graph(") == count


def test_lookups_scans_branches_and_fallbacks_print(cpu, dumped):
    def fn(x, ids, flag):
        rows = torch.cond(flag, torch.sin, torch.cos, (x[ids].cumsum(1),))
        return x.index_add(0, ids, rows).logcumsumexp(1)

    cpu.compile(fn)(randn(5, 40), torch.tensor([3, 1]), torch.tensor(True))
    text = dumped()["lower"]
    assert all(
        word in text for word in ("check(", "scan sum over", "branch ", "sum= ", "no lowering")
    )
    assert "jump" in dumped()["assemble"]


def test_a_dispatch_and_its_cases_print(gpu, dumped):
    x, w = gpu.copies((whole(40, 64), whole(64, 32)))
    torch._dynamo.mark_dynamic(x, 0)
    gpu.compile(lambda x, w: x @ w, options=forced(Template(32, 32, 32, splits=2)))(x, w)
    text = dumped()["choose_products"]
    assert all(words in text for words in ("dispatch on", "in chunks of 32", "case 1:", "aten.mm"))


def test_attention_prints(engine, dumped):
    if engine.name == "c":
        engine.compile(lambda *x: F.scaled_dot_product_attention(*x))(*randn(3, 1, 1, 20, 8))
        assert dumped()["tile"].count("phase") == 3
        return
    args = [*(heads(1, 1, n, 16) for n in (70, 270, 270)), additive(banded(70, 270))[:1]]
    engine.compile(lambda *x: library("cudnn", *x))(*engine.copies(args))
    assert "visit tile" in dumped()["lower"] and "sparseloop" in dumped()["tile"]
