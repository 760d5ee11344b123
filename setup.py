"""Builds the native executor. Everything else is declared in pyproject.toml."""

from setuptools import Extension, setup

RUNTIME = "src/braze/runtime"

setup(
    ext_modules=[
        Extension(
            "braze.runtime._native",
            sources=[f"{RUNTIME}/executor.c", f"{RUNTIME}/module.c"],
            depends=[f"{RUNTIME}/executor.h"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-O2", "-fwrapv", "-fno-strict-aliasing", "-fvisibility=hidden"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
