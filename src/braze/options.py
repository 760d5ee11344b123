"""The choices that users have, and how modes, dicts and the environment become `Options`."""

from __future__ import annotations

import difflib
import os
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields

from braze.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class Options:
    """Settings for one `torch.compile`. The variable `BRAZE_<NAME>` sets a field's default."""

    exact_rounding: bool = False
    """Round float16 and bfloat16 after every op, as eager does, not only when stored."""

    eager_random: bool = False
    """Run random ops in ATen, so that they draw the numbers that eager draws."""

    build_ahead: bool = False
    """Build every variant of every kernel while compiling, so that no later call waits."""

    autotune: bool = False
    """Time several schedules of each kernel and keep the fastest. The choice is cached on disk."""

    cuda_graphs: bool = True
    """Replay launches as CUDA graphs, wherever that is faster and changes nothing else."""

    capturable_ops: Sequence[str] = ()
    """The custom ops that CUDA graphs may record, each as "library::name" or as its "library"."""

    freeze: bool = False
    """In inference, compute what depends on weights alone just once, and keep it."""

    check: bool = False
    """Compare every call with eager and with float64, and raise if rounding does not explain it."""

    decompose_k_counts: int = 10
    """How many ways of splitting a long K `autotune` times with the vendor's batched product."""

    decompose_k_ratio: int = 32
    """How many times M and N a K must be to count as long."""

    matmul_provider: Callable[..., Iterable[object]] | None = None
    """Gives the candidates for each matrix product, in place of the installed providers."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, (wanted, accepts) = getattr(self, field.name), _KINDS[type(field.default)]
            if not accepts(value):
                raise OptionError(f"option {field.name!r} takes {wanted}, not {value!r}")
        object.__setattr__(self, "capturable_ops", tuple(self.capturable_ops))


def _are_names(value: object) -> bool:
    names = value if isinstance(value, list | tuple) else [None]
    return all(isinstance(name, str) and re.fullmatch(r"\w+(::\w+)?", name) for name in names)


_KINDS: Mapping[type, tuple[str, Callable[[object], bool]]] = {
    bool: ("a bool", lambda value: type(value) is bool),
    int: ("a whole number", lambda value: type(value) is int and value >= 0),
    tuple: ('a list of names such as "library::op" or "library"', _are_names),
    type(None): ("a function", lambda value: value is None or callable(value)),
}


MODES: Mapping[str, Mapping[str, object]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {},
    "max-autotune": {"autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True, "cuda_graphs": False},
}

_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def changed(options: Options) -> dict[str, object]:
    """Those that differ from their defaults."""
    return {k: x for k, x in vars(options).items() if x != getattr(Options, k)}


def resolve(
    mode: str | None = None, given: Options | Mapping[str, object] | None = None
) -> Options:
    """Combine the environment, a mode and explicit options; the later ones win."""
    if mode is not None and mode not in MODES:
        raise _unknown("mode", mode, MODES)
    if isinstance(given, Options):
        return given
    names = [field.name for field in fields(Options)]
    for name in given or {}:
        if name not in names:
            raise _unknown("option", name, names)
    chosen = {**_from_environment(), **MODES[mode or "default"], **(given or {})}
    return Options(**chosen)  # type: ignore[arg-type]  # __post_init__ checks the types


def _from_environment() -> dict[str, object]:
    found: dict[str, object] = {}
    for field in fields(Options):
        variable = f"BRAZE_{field.name.upper()}"
        if text := os.environ.get(variable):
            found[field.name] = _parsed(variable, text, field.default)
    return found


def parse(assignment: str) -> tuple[str, object]:
    """From `name=value` on a command line."""
    name, _, text = assignment.partition("=")
    defaults = vars(Options())
    if name not in defaults:
        raise _unknown("option", name, defaults)
    return name, _parsed(name, text, defaults[name])


def switch(variable: str) -> bool | None:
    """None if it is not set."""
    text = os.environ.get(variable)
    return bool(_parsed(variable, text, False)) if text else None


def _parsed(variable: str, text: str, default: object) -> object:
    if isinstance(default, bool):
        if text.lower() not in _SWITCH:
            raise OptionError(f"{variable} is {text!r}; set it to 1 or 0")
        return _SWITCH[text.lower()]
    if isinstance(default, int):
        if not text.isdecimal():
            raise OptionError(f"{variable} is {text!r}; set it to a whole number")
        return int(text)
    if isinstance(default, tuple):
        return [name.strip() for name in text.split(",")]
    try:
        return pkgutil.resolve_name(text)
    except (ValueError, ImportError, AttributeError) as error:
        raise OptionError(f"{variable} is {text!r}; set it to module:function ({error})") from None


def _unknown(kind: str, name: object, valid: Iterable[str]) -> OptionError:
    names = sorted(valid)
    (nearest,) = difflib.get_close_matches(str(name), names, n=1, cutoff=0)
    return OptionError(
        f"braze has no {kind} {name!r}. The nearest is {nearest!r}; all are: {', '.join(names)}."
    )
