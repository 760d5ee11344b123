"""A repro: a script that holds one ATen graph, and beside it a file of tensors if there are any."""

from __future__ import annotations

import dataclasses
import operator
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from braze import dumps
from braze.debug.printing import comment, print_class
from braze.errors import InputError
from braze.frontend import nodes, weights
from braze.frontend.phases import Phase
from braze.frontend.tensors import outside_tracing
from braze.frontend.tracing import fakes
from braze.options import PASSES, Options, changed

MOST_SAVED_BYTES = 1 << 30  # larger inputs are left out, and rebuilt from their annotations
NOTE_LINES = 8
PRECISIONS = [
    f"backends.{op}.fp32_precision"
    for op in ("cuda.matmul", "cudnn.conv", "mkldnn.matmul", "mkldnn.conv")
]

_MAIN = """
if __name__ == "__main__":
    from braze.debug.attempts import replay

    replay(__file__)"""


@dataclass(frozen=True)
class Repro:
    text: str
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # inputs and constants, by name

    @staticmethod
    def read(path: Path) -> Repro:
        beside = path.with_suffix(".pt")
        try:
            text = path.read_text(encoding="utf-8")
            return Repro(text, torch.load(beside, weights_only=True) if beside.exists() else {})
        except OSError:
            raise
        except Exception as error:
            raise InputError(f"cannot read {path}, or the tensors beside it: {error}") from None

    def write(self, path: Path) -> None:
        path.write_text(self.text, encoding="utf-8", errors="replace")
        if self.tensors:
            with outside_tracing():
                torch.save(dict(self.tensors), path.with_suffix(".pt"))
        else:
            path.with_suffix(".pt").unlink(missing_ok=True)


def save(
    module: GraphModule, phase: Phase, options: Options, inputs: Sequence[Any] | None, note: str
) -> Path:
    """Without `inputs`, the repro rebuilds them from the graph's annotations."""
    tensors, values = constants(module), {}
    if inputs is not None:
        placeholders = module.graph.find_nodes(op="placeholder")
        values = fakes.values_of([node.meta.get("val") for node in placeholders], inputs)
        given = {
            n.name: x for n, x in zip(placeholders, inputs, strict=True) if isinstance(x, Tensor)
        }
        if sum(x.numel() * x.itemsize for x in given.values()) <= MOST_SAVED_BYTES:
            tensors |= given
    path = dumps.new_folder("repro", tempfile.gettempdir()) / "repro.py"
    Repro(script(module, phase, options, values, note), tensors).write(path)
    return path


def constants(module: GraphModule) -> dict[str, Tensor]:
    found = {}
    for prefix, inner in module.named_modules():
        for node in inner.graph.find_nodes(op="get_attr") if isinstance(inner, GraphModule) else ():
            if isinstance(constant := getattr(inner, node.target, None), Tensor):
                found[f"{prefix}.{node.target}".lstrip(".")] = constant
    return found


def script(
    module: GraphModule,
    phase: Phase,
    options: Options,
    values: Mapping[str, int],
    note: str = "",
    preamble: Sequence[str] | None = None,
) -> str:
    """`values` are those of symbols in the call to repeat. The others take their hints."""
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    sizes = {name: dataclasses.asdict(x) for name, x in fakes.extents(examples, values).items()}
    frozen = [node.name for node in weights.marked(module).values()]
    # The graph passes have run already.
    plain = {k: x for k, x in changed(options).items() if not callable(x) and k not in PASSES}
    lines = [
        "# Running this file compiles the graph with braze, and checks its results.",
        "# `python -m braze minify` shrinks it, if it fails.",
        *map(comment, note.splitlines()[:NOTE_LINES]),
        "",
        *(_preamble(module, options) if preamble is None else preamble),
        "",
        f"PHASE = {phase.value!r}",
        f"OPTIONS = {plain!r}",
        f"SIZES = {sizes!r}",
        *([f"WEIGHTS = {frozen!r}"] if frozen else []),
        "\n",
        *print_class(module),
        "",
        _MAIN,
    ]
    return "\n".join(lines) + "\n"


def _preamble(module: GraphModule, options: Options) -> Iterator[str]:
    yield "import torch"
    targets = dict.fromkeys(node.target for node in nodes.within(module))
    for op in (x for x in targets if nodes.is_overload(x) and not nodes.is_builtin(x)):
        yield comment(f"Import here the library that defines {op}.")
    if options.matmul_provider is not None:
        yield "# Add your matmul_provider to OPTIONS, if it matters."
    for setting in PRECISIONS:
        if (value := operator.attrgetter(setting)(torch)) != "none":
            yield f"torch.{setting} = {value!r}"
    if torch.are_deterministic_algorithms_enabled():
        yield "torch.use_deterministic_algorithms(True)"
