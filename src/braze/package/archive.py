"""A zip file of uncompressed entries, with a manifest that gives each one's checksums."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
import secrets
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from braze.errors import Unreadable

FORMAT = 1
MANIFEST = "manifest.json"
LARGEST_MANIFEST = 64 << 20

_SAFE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of a name and of extra fields
_DAMAGE = (zipfile.BadZipFile, EOFError, NotImplementedError, OSError, struct.error, zlib.error)
_NONSENSE = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def write(path: Path, manifest: Mapping[str, Any], entries: Mapping[str, Iterable[bytes]]) -> None:
    """Each entry comes in pieces, which can be read one by one. `path` changes only on success."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                listed = {name: _add(archive, name, pieces) for name, pieces in entries.items()}
                text = json.dumps({"format": FORMAT, **manifest, "entries": listed}).encode()
                _add(archive, MANIFEST, [text])
                archive.comment = _digest(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _add(archive: zipfile.ZipFile, name: str, pieces: Iterable[bytes]) -> list[tuple[int, int]]:
    info = zipfile.ZipInfo(name)
    info.external_attr = 0o644 << 16
    with archive.open(info, "w", force_zip64=True) as entry:
        return [(entry.write(piece), zlib.crc32(piece)) for piece in pieces]


def _digest(manifest: bytes) -> bytes:
    return hashlib.sha256(manifest).hexdigest().encode()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Archive]:
    """Whatever is wrong with the file comes out as `Unreadable`, under the file's name."""
    with path.open("rb") as file:
        try:
            yield Archive(file)
        except Unreadable as error:
            raise Unreadable(f"Cannot load {path}: {error}.") from None


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, *_NONSENSE) as error:
        raise Unreadable(f"it is damaged, cut short or not a package ({error!r})") from None


class Archive:
    """Nothing is unpacked, and no more is read than the file holds."""

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        self._pieces: dict[str, dict[int, tuple[int, int]]] = {}  # length and checksum, by start
        self._starts: dict[str, int] = {}
        with parsing(), zipfile.ZipFile(file) as archive:
            _check_directory(archive.infolist(), os.fstat(self._descriptor).st_size)
            self.manifest = _manifest(archive)
            listed = self.manifest["entries"]
            if strangers := set(archive.namelist()) ^ {MANIFEST, *listed}:
                raise Unreadable(f"it was altered: the entry {min(strangers)} is new or missing")
            for name, pieces in listed.items():
                self._locate(archive.getinfo(name), pieces)

    def _locate(self, info: zipfile.ZipInfo, pieces: list[tuple[int, int]]) -> None:
        *starts, stated = itertools.accumulate((length for length, _ in pieces), initial=0)
        if info.file_size != stated or any(length < 0 for length, _ in pieces):
            raise Unreadable(f"{info.filename} has {info.file_size} bytes, not the stated {stated}")
        header = os.pread(self._descriptor, _LOCAL_HEADER.size, info.header_offset)
        skipped = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(header))
        self._starts[info.filename] = info.header_offset + skipped
        self._pieces[info.filename] = dict(zip(starts, pieces, strict=True))

    def size(self, name: str) -> int:
        return sum(length for length, _ in self._pieces[name].values())

    def length(self, name: str, start: int) -> int:
        """Of the piece that begins at `start` in the entry `name`."""
        return self._pieces[name][start][0]

    def read(self, name: str, start: int = 0) -> bytes:
        piece = bytearray(self.length(name, start))
        self.read_into(memoryview(piece), name, start)
        return bytes(piece)

    def read_into(self, piece: memoryview, name: str, start: int) -> None:
        """Threads may do this at once."""
        done = 0
        while done < len(piece):
            count = os.preadv(self._descriptor, [piece[done:]], self._starts[name] + start + done)
            if not count:
                raise Unreadable(f"it is cut short in {name}")
            done += count
        if [len(piece), zlib.crc32(piece)] != list(self._pieces[name][start]):
            raise Unreadable(f"it is damaged: {name} does not match its checksum")


def _check_directory(infos: list[zipfile.ZipInfo], file_size: int) -> None:
    for info in infos:
        if not _SAFE_NAME.fullmatch(info.orig_filename):
            raise Unreadable(f"the entry {info.orig_filename!r} could unpack outside its folder")
        if info.compress_type != zipfile.ZIP_STORED or info.compress_size != info.file_size:
            raise Unreadable(f"it was altered: the entry {info.filename} is compressed")
    if len({info.filename for info in infos}) < len(infos):
        raise Unreadable("it was altered: an entry occurs twice")
    if sum(info.file_size for info in infos) > file_size:
        raise Unreadable("it is damaged: its entries are larger than the file")


def _manifest(archive: zipfile.ZipFile) -> Any:
    if archive.getinfo(MANIFEST).file_size > LARGEST_MANIFEST:
        raise Unreadable(f"its manifest is past the limit of {LARGEST_MANIFEST >> 20} MB")
    manifest = json.loads(text := archive.read(MANIFEST))
    if manifest["format"] not in range(1, FORMAT + 1):
        raise Unreadable(
            f"it has format {manifest['format']}, and this braze reads up to {FORMAT}. Upgrade it"
        )
    if archive.comment != _digest(text):
        raise Unreadable("it was altered: its manifest does not match its checksum")
    return manifest
