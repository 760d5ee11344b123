"""braze: a `torch.compile` backend. Use it as `torch.compile(model, backend="braze")`."""

import pkgutil
from typing import TYPE_CHECKING

from braze import matmul
from braze.errors import BrazeError
from braze.explain import explain
from braze.explain.report import Report
from braze.frontend.hints import size_hints
from braze.hardware.info import DeviceInfo, device_info
from braze.options import Options
from braze.package import load, package

__all__ = [
    "BrazeError",
    "DeviceInfo",
    "Options",
    "Report",
    "compile",
    "device_info",
    "enable",
    "explain",
    "load",
    "matmul",
    "package",
    "replace_pattern",
    "size_hints",
]

# These import Dynamo and the tracers, which a package and a warm start do without.
_ON_DEMAND = {
    "compile": "braze.entry",
    "enable": "braze.switch",
    "replace_pattern": "braze.frontend.tracing.patterns",
}

if TYPE_CHECKING:
    from braze.entry import compile
    from braze.frontend.tracing.patterns import replace_pattern
    from braze.switch import enable
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'braze' has no attribute {name!r}")
        return pkgutil.resolve_name(f"{_ON_DEMAND[name]}:{name}")
