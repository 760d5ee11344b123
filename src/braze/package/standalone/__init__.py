"""A package as a CMake project: the executor, a host for it in C, and the model as tables."""

from __future__ import annotations

import re
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path

import torch

from braze import runtime
from braze.errors import OptionError
from braze.package import weights
from braze.package.contents import Contents
from braze.package.standalone.calls import ADAPTER
from braze.package.standalone.interface import interface_files
from braze.package.standalone.programs import program_files
from braze.package.standalone.spelling import Files, filled

CMAKE = "CMakeLists.txt"
SCALARS = "runtime/scalars.cpp"
PYTHONS_OWN = "module"  # how the names of the executor's files that need Python start

_RESERVED = ("braze", "torch", "all", "clean", "help", "install", "test", "package", "runtime")


def checked_name(name: str | None, folder: Path) -> str:
    """Also refuses a folder whose files this would overwrite, unless it wrote them."""
    if folder.exists() and (not folder.is_dir() or _holds_other_files(folder)):
        raise OptionError(f"{folder} is neither an empty folder nor a project that braze wrote.")
    if name is None:
        name = re.sub(r"\W+", "_", folder.resolve().stem, flags=re.ASCII).strip("_").lower()
        return name if _is_valid(name) else f"model_{name}".rstrip("_")
    if not _is_valid(name):
        raise OptionError(
            f"the name {name!r} must be a C identifier that starts with a letter, and none of "
            f"{', '.join(_RESERVED)}."
        )
    return name


def _is_valid(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)) and name.lower() not in _RESERVED


def _holds_other_files(folder: Path) -> bool:
    cmake = folder / CMAKE
    is_ours = cmake.is_file() and cmake.read_bytes().startswith(b"# Written by braze")
    return not is_ours and any(folder.iterdir())


def write(contents: Contents, folder: Path, name: str, with_state: bool) -> None:
    """Nothing in `folder` changes until all is written, and files of the user's stay."""
    files = _runtime_files() | interface_files(contents, name)
    for arch in contents.programs:
        files |= program_files(contents, arch, name)
    cmake = _cmake(files, name, contents.device)
    if any(f"{ADAPTER}(".encode() in files[f"{name}_{arch}.c"] for arch in contents.programs):
        files[SCALARS] = Path(__file__).parent.joinpath(SCALARS).read_bytes()
        cmake += filled("scalars.cmake", name)
    files = {CMAKE: cmake, **files}
    folder = folder.resolve()
    with tempfile.TemporaryDirectory(".tmp", f".{folder.name}.", folder.parent) as scratch:
        for path, content in files.items():
            Path(scratch, path).parent.mkdir(exist_ok=True)
            Path(scratch, path).write_bytes(content)
        paths = [*files]
        if with_state:
            paths.append(f"{name}.safetensors")
            weights.save(contents.named_weights(state=True), Path(scratch, paths[-1]))
        for path in paths:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, path).replace(folder / path)


def _runtime_files() -> Files:
    folders = (Path(runtime.__file__).parent, Path(__file__).with_name("runtime"))
    found = sorted(file for folder in folders for file in folder.glob("*.[ch]"))
    return {
        f"runtime/{f.name}": f.read_bytes() for f in found if not f.stem.startswith(PYTHONS_OWN)
    }


def _cmake(files: Mapping[str, bytes], name: str, device: torch.device) -> bytes:
    headers = b"".join(text for path, text in files.items() if re.fullmatch(r"runtime/.*\.h", path))
    symbols = sorted(set(re.findall(r"\bbraze_\w+(?=\()", headers.decode())))
    sources = [path for path in files if path.endswith(".c") and path != f"{name}_example.c"]
    return filled(
        CMAKE,
        name,
        torch_libraries=Path(torch.__file__).with_name("lib"),
        sources="\n  ".join(sources),
        symbols="\n    ".join(textwrap.wrap(" ".join(symbols), 96)),
        libraries="torch_cpu torch_cuda" if device.type == "cuda" else "torch_cpu",
    )
