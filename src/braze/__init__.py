"""braze: a `torch.compile` backend. Use it as `torch.compile(model, backend="braze")`."""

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
    "device_info",
    "explain",
    "load",
    "matmul",
    "package",
    "size_hints",
]
