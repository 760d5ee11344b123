"""What braze aims for. Each target bounds the ratio of one of its figures to a peer's."""

import functools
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
    peer_workload: str | None = None  # if it is another one
    workloads: tuple[str, ...] = ()  # all, if empty
    devices: tuple[str, ...] = ("cpu", "cuda")


MEMORY_BOUND = (
    "bias_gelu", "softmax", "softmax_wide", "column_sum", "transposed_add", "rmsnorm_train",
    "rmsnorm_train_dynamic", "layernorm_train", "cross_entropy_train", "adamw_step",
)  # fmt: skip
SWEEP_LIMIT = 1.03  # of kernel time, against the faster of eager and Inductor

_near_floor = functools.partial(
    Target, peer="braze", peer_figure="floor_us", workloads=MEMORY_BOUND, devices=("cuda",)
)
_on_cpu = functools.partial(Target, workloads=MEMORY_BOUND, devices=("cpu",))

TARGETS = (
    Target("mean call time against Inductor's", "call_us", 1.0, geometric_mean),
    Target("every cold first call against Inductor's", "cold_s", 1.0),
    Target("every peak of memory against Inductor's", "peak_mb", 1.1, devices=("cuda",)),
    _near_floor("mean memory-bound kernel time over the floor", "kernel_us", 1.1, geometric_mean),
    _near_floor("every memory-bound kernel time over the floor", "kernel_us", 1.17),
    Target(
        "dynamic RMS norm against static",
        "kernel_us",
        1.03,
        peer="braze",
        peer_workload="rmsnorm_train",
        workloads=("rmsnorm_train_dynamic", "rmsnorm_train_from_8"),
        devices=("cuda",),
    ),
    _on_cpu("mean memory-bound call time against Inductor's", "call_us", 1 / 1.5, geometric_mean),
    _on_cpu("every memory-bound call time against Inductor's", "call_us", 1.0),
    _on_cpu("every memory-bound call time against eager's", "call_us", 1.0, peer="eager"),
)
