"""The tests of kernels once more, on an emulated AArch64."""

import subprocess
import sys
from pathlib import Path

import pytest
from emulation import Emulated, needs_qemu
from harness import randn

from braze import Report
from braze.targets.cpu.compiler import CSource

pytestmark = [pytest.mark.slow, needs_qemu]
AARCH64 = 183  # its number in an ELF header


def test_the_emulated_engine_builds_for_aarch64(monkeypatch):
    images, build, graphs = [], CSource.build, []

    def watched(source):
        images.append((binary := build(source)()).image)
        return lambda: binary

    monkeypatch.setattr(CSource, "build", watched)
    x = randn(5, 7)
    assert Emulated().compile(lambda x: x * 2 + 1, graphs)(x).equal(x * 2 + 1)
    assert [image[18] for image in images] == [AARCH64] * len(Report.of(graphs).kernels) != []


@pytest.mark.parametrize(
    "name",
    ["targets/test_rows", "targets/test_cpu_products", "fuse/test_packing", "lower/test_scatter"],
)
def test_a_file_of_tests_passes(name):
    file = Path(__file__).parents[1] / f"{name}.py"
    command = [sys.executable, "-m", "pytest", "--aarch64", "-k", "not interpreter and not cuda"]
    done = subprocess.run([*command, file], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
