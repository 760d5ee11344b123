"""Ahead-of-time packages. docs/deployment.md is their manual."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from braze.errors import OptionError
from braze.options import Options, resolve

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from braze.package.model import Model


def package(
    program: ExportedProgram,
    path: str | os.PathLike[str],
    *,
    archs: Sequence[str] | None = None,
    weights: bool = True,
    standalone: bool = False,
    name: str | None = None,
    mode: str | None = None,
    options: Options | Mapping[str, object] | None = None,
) -> Path:
    """Compile the result of `torch.export.export` into one file, which `load` runs.

    Args:
        archs: What to build kernels for, such as `["sm_80", "sm_90"]` or `["avx2", "avx512"]`.
            By default this machine, or for a standalone project all the common ones.
        weights: Whether to include the model's state dict.
        standalone: Write a CMake project with a C API instead, into the folder `path`.
        name: What that project's files and symbols start with. By default the folder's name.
        mode, options: As for `torch.compile`.
    """
    from braze.package import contents  # here, so that `import braze` stays quick
    from braze.package import standalone as project
    from braze.package.compiler import compile_program

    path, chosen = Path(path), resolve(mode, options)
    if not path.resolve().parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} to write the package into")
    if standalone:
        name = project.checked_name(name, path)
        project.write(compile_program(program, archs, chosen, standalone), path, name, weights)
    elif name is not None:
        raise OptionError("only a standalone project has a name. Pass standalone=True.")
    elif path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, or pass standalone=True.")
    else:
        contents.write(compile_program(program, archs, chosen, standalone), path, weights)
    return path


def load(path: str | os.PathLike[str]) -> Model:
    """The model in a package. It holds native code, so load only what you trust."""
    from braze.package import contents
    from braze.package.model import Model

    return Model(contents.read(Path(path)))
