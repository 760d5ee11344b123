"""One line of progress on a terminal. Anywhere else it is silent."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator

PATIENCE = 2.0  # seconds before anything shows
TICK = 0.25


class _Line:
    """Shows the newest activity. Its thread ends at the first tick that finds none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._activities: list[Progress] = []
        self._is_ticking = self._is_shown = False

    def add(self, activity: Progress) -> None:
        with self._lock:
            self._activities.append(activity)
            if not self._is_ticking:
                self._is_ticking = True
                threading.Thread(target=self._tick, name="braze-progress", daemon=True).start()

    def remove(self, activity: Progress) -> None:
        with self._lock:
            if activity in self._activities:
                self._activities.remove(activity)
            if self._is_shown and not self._activities:
                self._show("")

    def show_now(self, text: str) -> None:
        with self._lock:
            self._show(f"braze: {text}")

    def _tick(self) -> None:
        start = time.monotonic()
        while True:
            time.sleep(TICK)
            with self._lock:
                if not self._activities:
                    self._is_ticking = False
                    return
                if (seconds := time.monotonic() - start) >= PATIENCE:
                    self._show(f"braze: {self._activities[-1].text} ({seconds:.0f} s)")

    def _show(self, text: str) -> None:
        width, self._is_shown = shutil.get_terminal_size().columns - 1, bool(text)
        with contextlib.suppress(OSError, ValueError):  # the terminal has gone
            print(f"\r{text[:width]}\x1b[K", end="", file=sys.stderr, flush=True)


_line = _Line()
os.register_at_fork(after_in_child=lambda: _Line.__init__(_line))


class Progress:
    def __init__(self, title: str, total: int = 0) -> None:
        self.text = self._title = title
        self._total = total
        self._done = 0
        self._shows = _is_terminal()

    def advance(self, detail: str) -> None:
        """Announces the next item."""
        self._done += 1
        self.text = f"{self._title}, {self._done} of {self._total}: {detail}"
        if self._shows:
            _line.show_now(self.text)

    def __enter__(self) -> Progress:
        if self._shows:
            _line.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        if self._shows:
            _line.remove(self)


@contextlib.contextmanager
def waiting(activity: str) -> Iterator[None]:
    """For work with no steps to count. It shows only if it takes long."""
    with Progress(activity):
        yield


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False
