"""The line of the user's that a node came from."""

from __future__ import annotations

import re

from torch.fx import Node

from braze.frontend.nodes import STANDS_FOR, TORCH_FOLDER, op_name
from braze.ir.graph import Origin

_FRAME = re.compile(r'File "(.+?)", line (\d+), in .*\n(?: +(\S.*))?')


def origin(node: Node) -> Origin:
    """The innermost frame of the node's trace that lies outside torch."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(TORCH_FOLDER)]
    file, line, text = (outside or frames or [("", "0", "")])[-1]
    return Origin(node.name, op_name(node.meta.get(STANDS_FOR, node.target)), file, int(line), text)
