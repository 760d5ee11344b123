"""Real architectures give eager's results from a package, in a process that can run no tool."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import braze
from benchmarks import exported

LOADER = """
import pathlib, sys, torch, braze

torch.backends.cudnn.allow_tf32 = False
for path in pathlib.Path().glob("*.braze"):
    model = braze.load(path)
    for call, want in torch.load(path.with_suffix(".pt")):
        torch.testing.assert_close(model(**call), want, rtol=1e-4, atol=1e-4)
    print(path.stem)
assert not {"triton", "transformers", "torch._dynamo", "braze.pipeline"} & set(sys.modules)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_new_process_needs_no_path_no_cache_and_no_compiler(device, tmp_path, monkeypatch):
    for module in ("exported", "workloads"):
        monkeypatch.setattr(f"benchmarks.{module}.dtype_on", lambda device: torch.float32)
    for name, make in exported.MODELS.items():
        model = make(device, tiny=True)
        braze.package(model.export(), tmp_path / f"{name}.braze")
        with torch.no_grad():
            calls = [(call, model.module(**call)) for call in model.calls]
        torch.save(calls, tmp_path / f"{name}.pt")
    variables = os.environ | {"PATH": "", "CC": "absent", "BRAZE_CACHE_DIR": tmp_path / "cache"}
    printed = subprocess.check_output([sys.executable, "-c", LOADER], cwd=tmp_path, env=variables)
    assert set(printed.decode().split()) == {"resnet", "bert", "llama"}
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
@pytest.mark.network
def test_the_chat_recipe_generates_eagers_tokens_from_two_threads(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/chat.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Paris" in printed and "Rome" in printed and "The tokens are eager's" in printed
