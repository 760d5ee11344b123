"""`braze.enable`: one switch for the programs whose framework calls `torch.compile`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from braze.backend import braze
from braze.frontend import redirect
from braze.options import Options, changed, resolve


def enable(options: Options | Mapping[str, object] | None = None) -> contextlib.ExitStack:
    """From now on, braze compiles all that Inductor would have. Other backends are left alone.

    Args:
        options: As for `torch.compile`. They win over the mode and the options of each call.

    Returns:
        A context manager. Leaving it, or calling its `close`, switches back to Inductor.
    """
    resolve(None, options)  # so that a mistake is raised here, and not deep within a framework
    overrides = _as_dict(options)
    return redirect.from_inductor(braze, lambda given: _as_dict(given) | overrides)


def _as_dict(options: Options | Mapping[str, object] | None) -> dict[str, object]:
    return changed(options) if isinstance(options, Options) else dict(options or {})
