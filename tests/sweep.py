"""Checks braze against eager on many cases: PyTorch's OpInfo database, or random programs."""

import argparse
import importlib
import sys
import tempfile
import time
from pathlib import Path

from sweeps import pool

ENGINES = {"cpu": "c", "interpreter": "interpreter", "cuda": "cuda"}


def parse(words):
    common = argparse.ArgumentParser(add_help=False)
    add = common.add_argument
    add("--device", choices=ENGINES, default="cpu", help="`interpreter` is Triton's, on the CPU")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=1, help="how many processes work at once")
    add("--seconds", type=float, help="stop after this long")
    add("--out", type=Path, help="a log of results; a sweep skips the cases that it already has")
    parser = argparse.ArgumentParser(description=__doc__)
    sweeps = parser.add_subparsers(dest="sweep", required=True)
    add = sweeps.add_parser("opinfo", parents=[common]).add_argument
    add("only", nargs="*", metavar="OP[:MODE]", help="such as `add` or `add:gradient`")
    add("--draw", type=int, help="run this many pairs of an op and a mode, not all")
    add("--samples", type=int, help="run at most this many samples of each pair")
    add = sweeps.add_parser("fuzz", parents=[common]).add_argument
    add("--programs", type=int, default=500)
    add("--first", type=int, default=0, help="the number of the first program")
    add("--shrink", action="store_true", help="make each failing program smaller, which is slow")
    return parser.parse_args(words)


def main(words):
    args = parse(words)
    deadline = args.seconds and time.monotonic() + args.seconds
    module, records, failures = f"sweeps.{args.sweep}", [], 0
    with pool.started(module, args.jobs) as workers, tempfile.TemporaryDirectory() as scratch:
        sweep = importlib.import_module(module)
        jobs = sweep.jobs(ENGINES[args.device], args)
        for record in pool.run(workers, jobs, args.out or Path(scratch, "log"), deadline):
            records.append(record)
            for failure in sweep.failures(record):
                print(failure, flush=True)
                failures += 1
        print(*sweep.summary(records), sep="\n")
        print(f"{len(records)} of {len(jobs)} jobs, {failures} failures", flush=True)
    kinds = [verdict["is"] for record in records for verdict in sweep.verdicts_in(record)]
    if 2 * kinds.count("passed") <= len(kinds):
        print("Most cases did not pass, so the sweep proves little.")
        return 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
