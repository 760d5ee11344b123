"""Finds the fastest of some Programs that do the same work, and remembers which it was."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from braze.build import cache
from braze.build.workers import Failed, Workers
from braze.errors import InternalError, Unstorable
from braze.frontend import settings
from braze.frontend.tensors import outside_tracing
from braze.ir.program import Program
from braze.progress import Progress
from braze.runtime import compilers
from braze.tune import worker
from braze.tune.timer import Disqualified, Timer, Trial

log = logging.getLogger("braze")

MARGIN = 0.98  # another candidate must take less than this share of the default's time
WORKERS = Workers(Path(worker.__file__))

Build = Callable[[], Program]
"""Waits for kernels that are already being built."""


@dataclass(frozen=True, eq=False)
class Race:
    """The first of the `candidates` is the default, which wins if nothing else works.

    If the trial compares results, the default's are the reference. The candidates may then be a
    provider's, and so run in a worker.
    """

    name: str
    key: object  # all that decides the winner, but for torch's and the compiler's own settings
    trial: Trial
    candidates: Sequence[object]
    start: Callable[[int], Build]  # of the candidate at that position
    times_default: bool = True


def winners(races: Sequence[Race], activity: str) -> list[int]:
    """The position of each one's fastest candidate. All builds start before anything is timed."""
    store, found, keys = cache.current(), dict[Race, int](), {race: _key(race) for race in races}
    for race, key in keys.items():
        if (known := store.read(key, ".choice")) is not None:
            found[race] = int(known)
    waiting = (race for race in races if race not in found)
    builds = {race: [*map(race.start, range(len(race.candidates)))] for race in waiting}
    if any(race.trial.written for race in builds):
        WORKERS.warm_up()
    total = sum(len(race.candidates) - (not race.times_default) for race in builds)
    try:
        with Progress(activity, total) as progress, outside_tracing():
            for race, own in builds.items():
                seconds = list(timings(race, own, progress))
                seconds[0] *= MARGIN
                found[race] = seconds.index(min(seconds))
                if math.isfinite(min(seconds)):
                    store.write(keys[race], ".choice", b"%d" % found[race])
    finally:
        WORKERS.dismiss()  # which gives their memory back
    return [found[race] for race in races]


def _key(race: Race) -> object:
    return race.key, torch.__version__, compilers.identity(race.trial.device), settings.current()


def timings(race: Race, builds: Sequence[Build], progress: Progress) -> Iterator[float]:
    """The seconds of each candidate. One that fails in any way takes forever."""
    reference = builds[0]() if race.trial.written else None
    timer = functools.cache(lambda: Timer(race.trial, reference))

    def seconds(program: Program) -> float:
        if reference is not None:
            with contextlib.suppress(Unstorable, pickle.PicklingError):  # it exists only here
                return _in_worker(worker.request(race.trial, reference, program))
        try:
            return timer().seconds(program)
        except Exception as error:
            raise Disqualified(f"{type(error).__name__}: {error}") from error

    for position, (candidate, build) in enumerate(zip(race.candidates, builds, strict=True)):
        taken = math.inf
        try:
            if position > 0 or race.times_default:
                progress.advance(race.name)
                taken = seconds(build())
                log.debug("%s as %s: %.1f us", race.name, candidate, taken * 1e6)
        except (Failed, InternalError, Disqualified) as error:
            log.info("%s cannot run as %s: %s", race.name, candidate, error)
        yield taken


def _in_worker(request: dict[str, object]) -> float:
    answer = json.loads(WORKERS.ask(request, attempts=1))
    if isinstance(answer, str):
        raise Disqualified(answer)
    return float(answer)
