"""Shrink a graph that braze fails on, or gets wrong, to a few ops.

The file is a repro that braze saved, or an ATen graph as `print_readable` prints it. It is run as
a script would be.
"""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from braze.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path)
    parser.add_argument("-o", "--output", type=Path, help="by default NAME_small.py beside it")


def run(settings: argparse.Namespace) -> int:
    from braze.debug.attempts import Apart  # these import the whole compiler
    from braze.debug.minifier import minify
    from braze.debug.repro import Repro

    path: Path = settings.path
    output: Path = settings.output or path.with_name(f"{path.stem}_small.py")
    if output.with_suffix(".pt").resolve() == path.with_suffix(".pt").resolve():
        raise InputError(f"writing {output} would overwrite {path} or its tensors")
    if not output.parent.is_dir():
        raise InputError(f"there is no folder {output.parent}")
    with contextlib.closing(Apart()) as attempt:
        shrunk = minify(Repro.read(path), attempt)
    if shrunk is None:
        print(f"braze compiles {path}, and its results are right. There is nothing to shrink.")
        return 1
    shrunk.repro.write(output)
    print(f"{shrunk.outcome.message}\n\n{shrunk.ops} of {shrunk.ops_before} ops are left: {output}")
    return 0
