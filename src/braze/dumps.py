"""Where dumps, provenance and repros are written. A warm start imports this, so it stays light."""

from __future__ import annotations

import logging
import os
import tempfile
import time
import warnings
from collections.abc import Mapping
from pathlib import Path

from torch.fx import GraphModule

from braze.frontend import nodes
from braze.options import switch

log = logging.getLogger("braze")


def wants_provenance() -> bool:
    chosen = switch("BRAZE_PROVENANCE")
    return os.environ.get("TORCH_COMPILE_DEBUG") == "1" if chosen is None else chosen


def wants_passes() -> bool:
    return bool(switch("BRAZE_DUMP"))


class PassDump:
    """A new folder, with a numbered file for each pass that changes one graph's IR."""

    def __init__(self) -> None:
        self._folder = new_folder("passes", "braze_debug")
        self._count, self._last = 0, ""
        log.info("the IR after each pass is in %s", self._folder)

    def write(self, name: str, text: str) -> None:
        if text != self._last:
            path = self._folder / f"{self._count:02}-{name}.txt"
            path.write_text(f"{text}\n", encoding="utf-8")
            self._count, self._last = self._count + 1, text


def provenance_key(module: GraphModule) -> list[object]:
    """Equal graphs from different lines share an entry of the cache, unless it has provenance."""
    if not wants_provenance():
        return []
    metas = (node.meta for node in nodes.within(module))
    return [
        (meta.get("stack_trace"), [path for path, _ in meta.get("nn_module_stack", {}).values()])
        for meta in metas
    ]


def write_provenance(documents: Mapping[str, str]) -> None:
    """Each graph gets a new folder. A full disk costs a warning, and not the compile."""
    try:
        folder = new_folder("graph", "braze_debug")
        for name, text in documents.items():
            (folder / name).write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        warnings.warn(f"braze cannot write provenance: {error}. Set BRAZE_DEBUG_DIR.", stacklevel=1)
    else:
        log.info("provenance is in %s", folder)


def new_folder(kind: str, default: str) -> Path:
    """The names of one kind sort by time."""
    parent = Path(os.environ.get("BRAZE_DEBUG_DIR") or default).expanduser().absolute()
    parent.mkdir(parents=True, exist_ok=True)
    seconds, fraction = divmod(time.time_ns() // 1000, 10**6)
    stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(seconds))
    return Path(tempfile.mkdtemp(prefix=f"braze-{kind}-{stamp}.{fraction:06}-", dir=parent))
