"""braze: a `torch.compile` backend. Use it as `torch.compile(model, backend="braze")`."""

from braze.errors import BrazeError
from braze.explain import explain
from braze.explain.report import Report
from braze.options import Options

__all__ = ["BrazeError", "Options", "Report", "explain"]
