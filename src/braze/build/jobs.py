"""Builds that run in the background, while tracing and compiling go on."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from braze.build import cache, workers

MOST_BUILDS = 16  # at once


class Job:
    """A thread that needs the result takes the job up itself, unless another is at it.

    So a job that failed in the background, or was dropped by Ctrl-C or a fork, simply runs again.
    """

    def __init__(self, work: Callable[[], bytes]) -> None:
        self.lock = threading.Lock()
        self._state: Callable[[], bytes] | bytes = work

    def result(self) -> bytes:
        with stopping_on_interrupt(), self.lock:
            if callable(self._state):
                self._state = self._state()
            return self._state


_waiting: collections.deque[Job] = collections.deque()
_jobs: dict[Path, Job] = {}  # kept when done, since the cache may have had no room
started = _jobs.values()


def start(key: object, suffix: str, produce: Callable[[], bytes]) -> Job:
    """The job that reads an entry of the cache, or else produces it. Equal keys share one."""
    store = cache.current()
    new = Job(functools.partial(store.fetch, key, suffix, produce))
    job = _jobs.setdefault(store.path(key, suffix), new)
    if job is new:
        _waiting.append(job)
        if _vacancies().acquire(blocking=False):
            threading.Thread(target=_work, name="braze-build", daemon=True).start()
    return job


def busy() -> set[Job]:
    """Those that are running, or that a thread will take up."""
    return {*_waiting.copy(), *(job for job in _jobs.copy().values() if job.lock.locked())}


@contextlib.contextmanager
def stopping_on_interrupt() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        _waiting.clear()
        workers.stop_all()
        raise


@functools.cache
def _vacancies() -> threading.Semaphore:
    """For threads, each of which mostly waits for one compiler process."""
    return threading.Semaphore(min(len(os.sched_getaffinity(0)), MOST_BUILDS))


def _work() -> None:
    while _waiting:
        with contextlib.suppress(Exception):  # whoever needs the result will meet the error
            _waiting.popleft().result()
    _vacancies().release()
    if _waiting and _vacancies().acquire(blocking=False):  # one has come just before the release
        _work()


def _forget_threads() -> None:
    _vacancies.cache_clear()
    _waiting.clear()
    for job in _jobs.values():
        job.lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_threads)
