"""Packages that earlier releases wrote still open. Never write the files in data/ again."""

import platform
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import braze
from braze import cli
from braze.package import archive, contents
from braze.runtime import codec

DATA = Path(__file__).parent.with_name("data")


class Sampler(torch.nn.Module):
    """What the format-1 files hold: as many kinds of steps and host calls as fit in a few lines."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 256).view(16, 16).sin())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, total):
        self.calls += 1
        y = (x @ self.weight).softmax(1) @ self.weight.t()
        total += y.sum(0)
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))
        picked = x[x > 0.25] * self.calls
        return {"sorted": y.sort(1)[0], "picked": picked}, int(x.shape[1]) * x.shape[0], None


def export_sampler(device):
    x, total = torch.ones(3, 16, device=device), torch.zeros(16, device=device)
    shapes = {"x": {0: Dim("rows", min=1, max=99)}, "total": None}
    return torch.export.export(Sampler().to(device), (x,), {"total": total}, dynamic_shapes=shapes)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="they hold code for x86-64")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_format_1_runs(device):
    model, module = braze.load(DATA / f"format1-{device}.braze"), Sampler().to(device)
    mine, eagers = torch.zeros(2, 16, device=device)
    for rows, sign in [(1, 1), (40, -1), *[(7, 1)] * 6]:
        x = sign * (torch.randn(rows, 16, device=device) + 1)
        with torch.no_grad():
            torch.testing.assert_close(model(x, total=mine), module(x, total=eagers))
    torch.testing.assert_close(mine, eagers)
    assert model.new_state().buffers() == {"calls": 0}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_format_1_is_understood_on_any_machine(device, capsys):
    path = DATA / f"format1-{device}.braze"
    assert cli.main(["inspect", str(path)]) == 0
    assert "Takes: (x, total=total)" in capsys.readouterr().out
    with archive.opened(path) as opened:
        for arch in opened.manifest["archs"]:
            text = opened.read(contents.program_entry(arch))
            assert codec.decode(text, contents.blobs_of(opened)).kernels
