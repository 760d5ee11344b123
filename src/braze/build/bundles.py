"""Carries the cache's entries through torch's `save_cache_artifacts` and `load_cache_artifacts`."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path

from braze.build import cache, jobs
from braze.frontend.caching import artifacts


def offer_to_torch() -> None:
    artifacts.supply(_finished_entries)


def adopt_loaded() -> None:
    """Moves the entries that torch has loaded into the cache."""
    with contextlib.suppress(OSError):  # torch's folder cannot be made
        for path in artifacts.loaded():
            with contextlib.suppress(OSError):  # another process has moved it
                _adopt(path)


def _finished_entries() -> Iterator[bytes]:
    for job in list(jobs.started):
        with contextlib.suppress(Exception):  # whoever needs the kernel will meet the error
            job.result()
    return cache.export_used()


def _adopt(path: Path) -> None:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        if _is_own(os.fstat(file.fileno())):
            cache.current().adopt(file.read())
            path.unlink()
        else:
            warnings.warn(
                f"braze ignores cache artifacts in {path.parent} that another user could have "
                "written. Delete them, and load them again under a umask such as 022.",
                stacklevel=1,
            )


def _is_own(facts: os.stat_result) -> bool:
    """torch's files follow the umask, which often lets a user's personal group write."""
    if not stat.S_ISREG(facts.st_mode) or facts.st_uid not in (0, os.geteuid()):
        return False
    writers = facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    with contextlib.suppress(KeyError):  # the user or the group has no name
        group, user = grp.getgrgid(facts.st_gid), pwd.getpwuid(facts.st_uid).pw_name
        if group.gr_name == user and set(group.gr_mem) <= {user}:
            writers &= stat.S_IWOTH
    return not writers
