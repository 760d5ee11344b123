"""What braze aims for. Each target bounds the ratio of one of its figures to a peer's."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean


@dataclass(frozen=True)
class Target:
    title: str
    figure: str
    limit: float
    combine: Callable = max  # over the workloads
    peer: str = "inductor"
    peer_figure: str | None = None  # if it is another one, such as "floor_us"
    workloads: tuple[str, ...] = ()  # all, if empty
    devices: tuple[str, ...] = ("cpu", "cuda")


TARGETS = (
    Target("mean call time against Inductor's", "call_us", 1.0, geometric_mean),
    Target("every cold first call against Inductor's", "cold_s", 1.0),
    Target("every peak of memory against Inductor's", "peak_mb", 1.1, devices=("cuda",)),
)
