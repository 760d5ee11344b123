"""Builds the native executor. Everything else is declared in pyproject.toml."""

import glob
import os
import shlex
import shutil
import sys
import sysconfig

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

RUNTIME = "src/braze/runtime"
ZIG = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]


def substitute_compiler():
    """The command to build with, if the compiler that setuptools would call is not there."""
    usual = shlex.split(sysconfig.get_config_var("CC") or "cc")[0]
    if os.environ.get("CC") or shutil.which(usual):
        return None
    return next(([name] for name in ("gcc", "clang", "cc") if shutil.which(name)), ZIG)


class BuildExecutor(build_ext):
    def build_extensions(self):
        if command := substitute_compiler():  # Python's own flags may not suit it
            self.compiler.set_executables(
                compiler_so=[*command, "-fPIC"], linker_so=[*command, "-shared"]
            )
        super().build_extensions()


setup(
    ext_modules=[
        Extension(
            "braze.runtime._native",
            sources=sorted(glob.glob(f"{RUNTIME}/*.c")),
            depends=sorted(glob.glob(f"{RUNTIME}/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-O2", "-fwrapv", "-fno-strict-aliasing", "-fvisibility=hidden"],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildExecutor},
    # pip installs these before it builds. pyproject.toml cannot make them depend on the machine.
    setup_requires=["ziglang>=0.13"] if substitute_compiler() is ZIG else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
