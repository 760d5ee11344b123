"""Kernels, tuning choices and whole graphs on disk, each a file named by a digest of its key.

An entry arrives by a rename and starts with a checksum, so there are no locks: a reader sees all
of one, or builds it anew. Nothing that goes wrong here fails a compile.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from braze.errors import OptionError

MEGABYTE = 1 << 20
DEFAULT_MEGABYTES = 2048
SLACK = 8  # pruning frees this fraction of the limit, and is due when as much has been written
ABANDONED_SECONDS = 3600  # a draft this old has lost its writer

_BLOCK = 4096  # what the smallest file takes
_CHECKSUM_BYTES = 32
_ENTRY = re.compile(r"braze-[0-9a-f]{32}\.\w+")
_DRAFT = "braze-draft-"
_TALLY = "braze-written"  # grows by a byte for each block written since the last pruning

_warned: dict[Path, object] = {}
_used: set[Path] = set()  # the entries that this process has read or written


@dataclass(frozen=True, order=True)
class Entry:
    used: float  # when, in seconds since the epoch
    size: int
    path: Path


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int = DEFAULT_MEGABYTES * MEGABYTE

    def path(self, key: object, suffix: str) -> Path:
        """The `repr` of `key` must tell apart all that can change the entry."""
        return self.folder / f"braze-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}{suffix}"

    def fetch(self, key: object, suffix: str, produce: Callable[[], bytes]) -> bytes:
        content = self.read(key, suffix)
        if content is None:
            content = produce()
            self.write(key, suffix, content)
        return content

    def read(self, key: object, suffix: str) -> bytes | None:
        return _read(self.path(key, suffix))

    def write(self, key: object, suffix: str, content: bytes) -> None:
        self._write(self.path(key, suffix), content)

    def adopt(self, exported: bytes) -> None:
        """Takes in one of the entries that `export_used` gave, unless it is damaged."""
        head, _, rest = exported.partition(b"\n")
        name, content = head.decode(errors="replace"), rest[_CHECKSUM_BYTES:]
        if _ENTRY.fullmatch(name) and rest[:_CHECKSUM_BYTES] == _checksum(Path(name), content):
            self._write(self.folder / name, content)

    def _write(self, path: Path, content: bytes) -> None:
        size = _rounded(_CHECKSUM_BYTES + len(content))
        if size > self.limit:
            return
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _replace(path, _checksum(path, content) + content)
            _used.add(path)
            self._count(size)
        except OSError as error:
            if _warned.setdefault(self.folder, first := object()) is first:  # among threads too
                warnings.warn(
                    f"braze cannot write to its cache in {self.folder}: {error.strerror}. Later "
                    "processes will compile again. Set BRAZE_CACHE_DIR to a folder with room.",
                    stacklevel=1,
                )

    def entries(self) -> list[Entry]:
        """The least recently used first."""
        return sorted(self._files(_ENTRY.fullmatch))

    def prune(self, limit: int) -> list[Entry]:
        """Removes the least recently used entries beyond `limit` bytes, and returns them."""
        for draft in self._files(lambda name: name.startswith(_DRAFT)):
            if draft.used < time.time() - ABANDONED_SECONDS:
                draft.path.unlink(missing_ok=True)
        entries, removed = self.entries(), []
        total = sum(entry.size for entry in entries)
        for entry in entries:
            if total > limit:
                entry.path.unlink(missing_ok=True)
                removed.append(entry)
                total -= entry.size
        return removed

    def clear(self) -> list[Entry]:
        """Files that are not braze's stay."""
        (self.folder / _TALLY).unlink(missing_ok=True)
        return self.prune(-1)

    def _count(self, size: int) -> None:
        """All processes share the tally, so the folder is listed rarely however short they are."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        with open(os.open(self.folder / _TALLY, flags, 0o600), "ab", buffering=0) as tally:
            tally.write(bytes(size // _BLOCK))
            if tally.tell() * _BLOCK > self.limit // SLACK:
                tally.truncate(0)
                self.prune(self.limit - self.limit // SLACK)

    def _files(self, matches: Callable[[str], object]) -> Iterator[Entry]:
        for name in filter(matches, os.listdir(self.folder) if self.folder.is_dir() else ()):
            with contextlib.suppress(FileNotFoundError):  # another process is pruning
                facts = (self.folder / name).lstat()
                if not stat.S_ISDIR(facts.st_mode):
                    yield Entry(facts.st_mtime, _rounded(facts.st_size), self.folder / name)


def current() -> Cache:
    """The one that the environment names."""
    megabytes = os.environ.get("BRAZE_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise OptionError(f"BRAZE_CACHE_MB is {megabytes!r}; set it to a whole number of megabytes")
    return Cache(_folder(), int(megabytes) * MEGABYTE)


def export_used() -> Iterator[bytes]:
    """Each entry that this process has read or written, with its name and its checksum."""
    for path in sorted(_used.copy()):
        if (content := _read(path)) is not None:
            yield path.name.encode() + b"\n" + _checksum(path, content) + content


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A private folder for a compiler's files. It is not in the cache, which may be full."""
    with tempfile.TemporaryDirectory(prefix="braze-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _folder() -> Path:
    try:
        if chosen := os.environ.get("BRAZE_CACHE_DIR"):
            return Path(chosen).expanduser().absolute()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "braze"
    except RuntimeError:  # this user has no home
        return Path(tempfile.gettempdir()) / f"braze-cache-{os.geteuid()}"


def _read(path: Path) -> bytes | None:
    """Entries hold code, so one that another user could have written does not count."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(path, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    _used.add(path)
    return content


def _replace(path: Path, content: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(prefix=_DRAFT, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise


def _is_private(facts: os.stat_result) -> bool:
    shared = facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(facts.st_mode) and facts.st_uid in (0, os.geteuid()) and not shared


def _checksum(path: Path, content: bytes) -> bytes:
    """It covers the name, so that one entry cannot pass for another."""
    return hashlib.sha256(path.name.encode() + content).digest()


def _rounded(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
