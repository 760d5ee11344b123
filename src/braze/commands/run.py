"""Run a Python script, with braze in place of Inductor.

Under torchrun, write: torchrun --nproc-per-node 8 -m braze run train.py
"""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path

from braze.options import parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="one of braze's options, spelled as in the environment; it may be repeated",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module by name")
    parser.add_argument("script", nargs=argparse.PARSER, help="the script, and its own arguments")


def run(settings: argparse.Namespace) -> int:
    from braze.switch import enable  # it imports Dynamo, which most commands do not need

    enable(dict(map(parse, settings.option)))
    sys.argv[:] = settings.script
    if settings.is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return 0
    script = Path(sys.argv[0])
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)
    runpy.run_path(str(script.absolute()), run_name="__main__")
    return 0
