"""The choices that users have, and how they become `Options`.

They come from a mode, from a dict with braze's names or Inductor's, from the environment, and from
Inductor's configuration.
"""

from __future__ import annotations

import difflib
import logging
import os
import pkgutil
import re
import warnings
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from braze.errors import OptionError
from braze.frontend import settings

log = logging.getLogger("braze")

Passes: TypeAlias = Sequence[Callable[..., object]]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Settings for one `torch.compile`. The variable `BRAZE_<NAME>` sets a field's default."""

    exact_rounding: bool = False
    """Round float16 and bfloat16 after every op, as eager does, not only when stored."""

    batch_invariant: bool = False
    """Give a row the same bits in any batch. It implies `exact_rounding`, and no `autotune`."""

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

    overlap_bytes: int = 1 << 29
    """How far the peak of memory may rise to overlap collectives with other work. 0 moves none."""

    bucket_bytes: int = 0
    """Merge collectives up to this size. It promises that all ranks compile the same graphs."""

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

    pre_grad_passes: Passes = ()
    """Functions that edit the `torch.fx.Graph` of torch calls, before it is traced to ATen."""

    joint_passes: Passes = ()
    """Functions that edit the ATen graph, before it is partitioned into forward and backward."""

    post_grad_passes: Passes = ()
    """Functions that edit each forward, backward and inference graph of ATen ops."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, _checked(name, value, name))
        if self.batch_invariant:
            if self.matmul_provider is not None:
                raise OptionError("batch_invariant picks its own products, so it takes no provider")
            object.__setattr__(self, "exact_rounding", True)
            object.__setattr__(self, "autotune", False)


PASSES = ("pre_grad_passes", "joint_passes", "post_grad_passes")
_TYPES = {field.name: str(field.type) for field in fields(Options)}


def _checked(name: str, value: Any, spelling: str) -> Any:
    """`spelling` is the name by which the user set the option."""
    wanted, accepts = _KINDS.get(_TYPES[name], _FUNCTION)
    if name in PASSES and (value is None or callable(value)):
        return () if value is None else (value,)
    if not accepts(value):
        raise OptionError(f"option {spelling!r} takes {wanted}, not {value!r}")
    return tuple(value) if isinstance(value, list) else value


def _are_functions(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(callable, value))


def _are_names(value: object) -> bool:
    names = value if isinstance(value, list | tuple) else [None]
    return all(isinstance(name, str) and re.fullmatch(r"\w+(::\w+)?", name) for name in names)


_KINDS: Mapping[str, tuple[str, Callable[[object], bool]]] = {
    "bool": ("a bool", lambda value: type(value) is bool),
    "int": ("a whole number", lambda value: type(value) is int and value >= 0),
    "Sequence[str]": ('a list of names such as "library::op" or "library"', _are_names),
    "Passes": ("a list of functions", _are_functions),
}
_FUNCTION = ("a function", lambda value: value is None or callable(value))


MODES: Mapping[str, Mapping[str, object]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {},
    "max-autotune": {"autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True, "cuda_graphs": False},
}

# The options of Inductor's that have a counterpart. Passes run in this order.
FROM_INDUCTOR = {
    "max_autotune": "autotune",
    "max_autotune_gemm": "autotune",
    "max_autotune_pointwise": "autotune",
    "coordinate_descent_tuning": "autotune",
    "triton.cudagraphs": "cuda_graphs",
    "triton.num_decompose_k_splits": "decompose_k_counts",
    "triton.decompose_k_threshold": "decompose_k_ratio",
    "freezing": "freeze",
    "emulate_precision_casts": "exact_rounding",
    "batch_invariant": "batch_invariant",
    "fallback_random": "eager_random",
    "align_random_eager": "eager_random",
    "pre_grad_custom_pass": "pre_grad_passes",
    "joint_custom_pre_pass": "joint_passes",
    "joint_custom_post_pass": "joint_passes",
    "post_grad_custom_pre_pass": "post_grad_passes",
    "post_grad_custom_post_pass": "post_grad_passes",
}
# Those that ask for what braze cannot do, unless they are off.
UNSUPPORTED = (
    *("numerics", "custom_partitioner_fn", "_pre_fusion_custom_pass", "_post_fusion_custom_pass"),
)
# Those that can change results, which count in Inductor's configuration too.
_CONFIGURED = (
    *("emulate_precision_casts", "fallback_random", "align_random_eager", "deterministic"),
    "batch_invariant",
    *(theirs for theirs, ours in FROM_INDUCTOR.items() if ours in PASSES),
    *UNSUPPORTED,
)
# Those among them that the variable TORCHINDUCTOR_<NAME> turns on.
_WITH_VARIABLES = ("emulate_precision_casts", "deterministic", "batch_invariant")
_OFF = (None, False, "default")

_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def changed(options: Options) -> dict[str, object]:
    """Those that differ from their defaults."""
    return {k: x for k, x in vars(options).items() if x != getattr(Options, k)}


def graph_passes(options: Options) -> list[Passes]:
    return [getattr(options, name) for name in PASSES]


def resolve(
    mode: str | None = None, given: Options | Mapping[str, object] | None = None
) -> Options:
    """Combine Inductor's configuration, the environment, a mode and explicit options.

    The later ones win, but their graph passes add up.
    """
    if mode is not None and mode not in MODES:
        raise _unknown("mode", mode, MODES)
    if isinstance(given, Options):
        return given
    ours = {name: value for name, value in (given or {}).items() if name in _TYPES}
    theirs = _for_inductor({k: x for k, x in (given or {}).items() if k not in _TYPES})
    configured = _from_inductors_configuration(unless=theirs)
    chosen: dict[str, Any] = {}
    for source in (
        _translated(configured),
        _from_environment(),
        MODES[mode or "default"],
        _translated(theirs),
        ours,
    ):
        for name, value in source.items():
            value = _checked(name, value, name)
            chosen[name] = chosen.get(name, ()) + value if name in PASSES else value
    if (configured | theirs).get("deterministic") and chosen.pop("autotune", False):
        log.info("autotune is off, since deterministic results must not depend on timings")
    return Options(**chosen)


def _for_inductor(given: Mapping[str, object]) -> dict[str, object]:
    """Checks the names. As in Inductor, a hyphen may stand for an underscore."""
    found = {str(name).replace("-", "_"): value for name, value in given.items()}
    for name, value in found.items():
        if name in UNSUPPORTED and value not in _OFF:
            raise OptionError(f"braze does not support Inductor's option {name}={value!r}.")
        if name not in (*FROM_INDUCTOR, *_CONFIGURED):
            if name not in (known := settings.inductor_names()):
                raise _unknown("option", name, _TYPES, also=known)
            log.info("the option %s steers Inductor's internals, and has no effect on braze", name)
    return found


def _from_inductors_configuration(unless: Container[str]) -> dict[str, object]:
    """Inductor reads its variables only on import, which may have come before they were set."""
    found = {}
    for name in (name for name in _CONFIGURED if name not in unless):
        is_set = name in _WITH_VARIABLES and os.environ.get(f"TORCHINDUCTOR_{name.upper()}") == "1"
        if (value := settings.of_inductor(name, is_set or None)) not in _OFF:
            if name in UNSUPPORTED:
                warnings.warn(
                    f"braze does not support Inductor's {name}, and ignores it.", stacklevel=1
                )
            found[name] = value if FROM_INDUCTOR.get(name) in PASSES else True
    return found


def _translated(theirs: Mapping[str, object]) -> dict[str, Any]:
    """Where several names have one counterpart, any of them turns it on, and passes add up."""
    found: dict[str, Any] = {}
    for spelling, name in FROM_INDUCTOR.items():
        if spelling in theirs:
            value = _checked(name, theirs[spelling], spelling)
            found[name] = (
                found.get(name, ()) + value if name in PASSES else found.get(name) or value
            )
    return found


def _from_environment() -> dict[str, object]:
    found: dict[str, object] = {}
    for name, kind in _TYPES.items():
        variable = f"BRAZE_{name.upper()}"
        if text := os.environ.get(variable):
            found[name] = _parsed(variable, text, kind)
    return found


def parse(assignment: str) -> tuple[str, object]:
    """From `name=value` on a command line."""
    name, _, text = assignment.partition("=")
    if name not in _TYPES:
        raise _unknown("option", name, _TYPES)
    return name, _parsed(name, text, _TYPES[name])


def switch(variable: str) -> bool | None:
    """None if it is not set."""
    text = os.environ.get(variable)
    return bool(_parsed(variable, text, "bool")) if text else None


def _parsed(variable: str, text: str, kind: str) -> object:
    if kind == "bool":
        if text.lower() not in _SWITCH:
            raise OptionError(f"{variable} is {text!r}; set it to 1 or 0")
        return _SWITCH[text.lower()]
    if kind == "int":
        if not text.isdecimal():
            raise OptionError(f"{variable} is {text!r}; set it to a whole number")
        return int(text)
    if kind == "Sequence[str]":
        return [name.strip() for name in text.split(",")]
    if kind == "Passes":
        return [_parsed(variable, name.strip(), "function") for name in text.split(",")]
    try:
        return pkgutil.resolve_name(text)
    except (ValueError, ImportError, AttributeError) as error:
        raise OptionError(f"{variable} is {text!r}; set it to module:function ({error})") from None


def _unknown(
    kind: str, name: object, valid: Iterable[str], also: Iterable[str] = ()
) -> OptionError:
    names = sorted(valid)
    (nearest,) = difflib.get_close_matches(str(name), [*names, *also], n=1, cutoff=0)
    return OptionError(
        f"braze has no {kind} {name!r}. The nearest is {nearest!r}; all are: {', '.join(names)}."
    )
