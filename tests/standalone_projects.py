"""Building and running standalone projects."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def build(folder):
    flags = [f"-DCMAKE_{language}_FLAGS=-Wall -Werror" for language in ("C", "CXX")]
    subprocess.run([CMAKE, "-S", folder, "-B", folder / "build", *flags], check=True)
    subprocess.run([CMAKE, "--build", folder / "build", "-j", "4"], check=True)


def run(program, *arguments):
    """With an empty environment."""
    return subprocess.run([program, *arguments], env={}, capture_output=True, text=True)


def labelled_lines(program, *arguments):
    done = run(program, *arguments)
    assert done.returncode == 0, done.stderr
    return {line.partition(":")[0]: line for line in done.stdout.splitlines()}


def assert_printed(line, tensor, tolerance=1e-4):
    got = torch.tensor([float(word) for word in line.partition(":")[2].split()])
    want = torch.as_tensor(tensor).flatten().float()
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
