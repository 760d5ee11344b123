"""One line of progress on a terminal. Anywhere else it is silent."""

from __future__ import annotations

import shutil
import sys


class Progress:
    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = total
        self._done = 0
        self._shows = sys.stderr is not None and sys.stderr.isatty()

    def advance(self, detail: str) -> None:
        """Announces the next item."""
        self._done += 1
        self._show(f"braze: {self._title}, {self._done} of {self._total}: {detail}")

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *error: object) -> None:
        if self._done:
            self._show("")

    def _show(self, text: str) -> None:
        if self._shows:
            width = shutil.get_terminal_size().columns - 1
            print(f"\r{text[:width]}\x1b[K", end="", file=sys.stderr, flush=True)
