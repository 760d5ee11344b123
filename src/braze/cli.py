"""`python -m braze`."""

from __future__ import annotations

import argparse
import sys
import traceback
from collections.abc import Sequence

from braze.commands import cache, doctor, inspect, minify, run
from braze.errors import BrazeError

# Each has a docstring, `add_arguments(parser)`, and `run(settings)`, which gives the exit status.
COMMANDS = {
    "cache": cache,
    "doctor": doctor,
    "inspect": inspect,
    "minify": minify,
    "run": run,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m braze")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        text = module.__doc__ or ""
        summary = text.partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=text))
    settings = parser.parse_args(arguments)
    try:
        return int(COMMANDS[settings.command].run(settings))
    except (BrazeError, OSError) as error:
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_globals.get("__name__") == "__main__" for frame, _ in frames):
            raise  # it comes from a script of the user's, who needs the traceback
        print(f"braze {settings.command}: {error}", file=sys.stderr)
        return 1
