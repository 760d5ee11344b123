"""Show, prune or clear the cache. That is safe while other processes use it."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from braze.build import cache
from braze.build.cache import MEGABYTE, Entry

_KINDS = {
    ".graph": "graphs",
    ".frame": "traced functions",
    ".so": "CPU kernels",
    ".cubin": "GPU kernels",
    ".choice": "tuning choices",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action")
    actions.add_parser("show", help="say where it is and what it holds (the default)")
    prune = actions.add_parser("prune", help="remove what was used least recently")
    prune.add_argument("--mb", type=_megabytes, help="how much to keep; by default the limit")
    actions.add_parser("clear", help="remove everything")


def run(settings: argparse.Namespace) -> int:
    store = cache.current()
    if settings.action == "clear":
        print(f"Removed {_amount(store.clear())}.")
    elif settings.action == "prune":
        limit = store.limit if settings.mb is None else settings.mb * MEGABYTE
        print(f"Removed {_amount(store.prune(limit))}.")
    entries = store.entries()
    print(f"{store.folder}: {_amount(entries)} of at most {store.limit // MEGABYTE:,} MB")
    kinds: dict[str, list[Entry]] = {}
    for entry in entries:
        kinds.setdefault(_KINDS.get(entry.path.suffix, "other"), []).append(entry)
    for kind in sorted(kinds):
        print(f"  {kind}: {_amount(kinds[kind])}")
    return 0


def _megabytes(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of megabytes")
    return int(text)


def _amount(entries: Sequence[Entry]) -> str:
    count = "1 entry" if len(entries) == 1 else f"{len(entries):,} entries"
    return f"{count}, {sum(entry.size for entry in entries) / MEGABYTE:,.1f} MB"
