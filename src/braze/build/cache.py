"""Built kernels on disk, keyed by all that went into them."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def folder() -> Path:
    if chosen := os.environ.get("BRAZE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "braze"


def cached(root: Path, key: object, suffix: str, produce: Callable[[Path], None]) -> Path:
    """The file for `key`. If it is missing, `produce` writes it to the path that it is given.

    That path is in a private folder, and the file enters the cache by a rename, so other
    processes see all of it or nothing.
    """
    path = root / (hashlib.sha256(repr(key).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".tmp", dir=root, ignore_cleanup_errors=True) as scratch:
            draft = Path(scratch) / path.name
            produce(draft)
            draft.replace(path)
    return path
