"""What braze aims for. Each target bounds the ratio of one of its figures to a peer's,
or with no peer the figure itself.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean, median

from benchmarks.field import FIELD
from benchmarks.starts import DEPTH, LLAMAS


@dataclass(frozen=True)
class Target:
    title: str
    figure: str
    limit: float
    combine: Callable = max  # over the workloads
    peer: str | tuple[str, ...] | None = "inductor"  # of several, the best counts
    peer_figure: str | None = None  # if it is another one, such as "floor_us"
    peer_workload: str | None = None  # if it is another one
    workloads: tuple[str, ...] = ()  # all, if empty
    devices: tuple[str, ...] = ("cpu", "cuda")
    engine: str = "braze"


MEMORY_BOUND = (
    "bias_gelu", "softmax", "softmax_wide", "column_sum", "transposed_add", "rmsnorm_train",
    "rmsnorm_train_dynamic", "layernorm_train", "cross_entropy_train", "adamw_step",
)  # fmt: skip
SHORT_CALLS = ("small_chain", "rmsnorm_train", "layernorm_train", "adamw_step")
MODELS = ("bert_infer", "gpt2_train", "llama_token", "resnet50_infer", "vit_train")
VARIANTS = ("bert_lengths", "gpt2_mixed_train", "llama_batch_32")
STARTS = ("adamw_step", *MODELS)
GAINS = {  # over Inductor's best mode, on a GPU
    "llama_token": 1.45, "bert_infer": 1.3, "gpt2_train": 1.4, "resnet50_infer": 1.25,
    "vit_train": 1.3, "flex_causal_train": 1.0, "flex_window_train": 1.0,
    "llama_train": 1.25, "whisper_encode": 1.25, "llama_prefill": 1.3, "bert_mlm_train": 1.4,
    "llama_long_train": 1.4, "document_attention_train": 1.4, "qwen3_lora_train": 1.6,
    "muon_step": 1.6, "flux_denoise": 1.12, "kmeans_step": 1.12, "mamba2_train": 2.5,
    "moe_train": 1.4, "moe_decode": 2.0, "llama_fp8_prefill": 1.4,
}  # fmt: skip
BANDWIDTHS = {
    "llama_decode": 0.9,
    "llama_int8_decode": 0.75,
    "llama_int4_decode": 0.5,
}  # of a copy's
SWEEP_LIMIT = 1.03  # of kernel time, against the faster of eager and Inductor
MASKED_RATE = 0.9  # of attention under a causal mask, against cuDNN under `is_causal`
OVERHEAD_US = 3.0  # that a graph of one kernel may add on a CPU to what Dynamo costs

_near_floor = functools.partial(
    Target, peer="braze", peer_figure="floor_us", workloads=MEMORY_BOUND, devices=("cuda",)
)
_on_cpu = functools.partial(Target, workloads=MEMORY_BOUND, devices=("cpu",))
_against_best = functools.partial(
    Target, figure="call_us", peer=("inductor", "inductor-reduce-overhead"), devices=("cuda",)
)
_models = functools.partial(Target, workloads=MODELS)
_cpu_models = functools.partial(_models, devices=("cpu",))
_start = functools.partial(Target, workloads=(*STARTS, *FIELD))
_untraced = functools.partial(_start, figure="warm_s", peer=None, engine="braze.compile")
_deep = functools.partial(Target, figure="cold_s", workloads=LLAMAS[1:], engine="braze.compile")
_mean_cold = functools.partial(
    _start, "mean cold first call against Inductor's", "cold_s", combine=geometric_mean
)

TARGETS = (
    Target("mean call time against Inductor's", "call_us", 1.0, geometric_mean),
    _against_best("every call time against Inductor's best mode", limit=1.0),
    _against_best(
        "mean short call against Inductor's best mode",
        limit=1 / 1.3,
        combine=geometric_mean,
        workloads=SHORT_CALLS,
    ),
    Target("every cold first call against Inductor's", "cold_s", 1.0),
    _mean_cold(1 / 4, devices=("cuda",)),
    _mean_cold(1 / 6, devices=("cpu",)),
    _start("every model's cold first call against Inductor's", "cold_s", 1 / 2, devices=("cuda",)),
    _deep("braze.compile's cold call of 32 layers against Inductor's", limit=1 / 8),
    _deep("the same against 4 layers", limit=1.5, peer="braze.compile", peer_workload=LLAMAS[0]),
    _untraced("braze.compile's median warm first call in seconds", limit=1, combine=median),
    _untraced("braze.compile's every warm first call in seconds", limit=2),
    _start("every cold time above aot_eager's against Inductor's", "above_s", 0.25),
    _start("mean warm first call against Inductor's", "warm_s", 1 / 1.3, geometric_mean),
    _start("every warm start's seconds inside braze", "warm_inside_s", 0.2, peer=None),
    Target("time for ten times the layers", "time_growth", 12, peer=None, workloads=(DEPTH,)),
    Target("memory for ten times the layers", "memory_growth", 12, peer=None, workloads=(DEPTH,)),
    Target(
        "mean first call under max-autotune against Inductor's",
        "cold_s",
        1 / 3,
        geometric_mean,
        peer="inductor-max-autotune",
        devices=("cuda",),
        engine="braze-max-autotune",
    ),
    Target("every peak of memory against Inductor's", "peak_mb", 1.1, devices=("cuda",)),
    Target(
        "llama_train's added memory against Inductor's",
        "added_mb",
        0.6,
        workloads=("llama_train",),
        devices=("cuda",),
    ),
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
    *(
        _against_best(f"{name} against Inductor's best mode", limit=1 / gain, workloads=(name,))
        for name, gain in GAINS.items()
    ),
    *(
        _near_floor(f"{name} over its floor", "call_us", 1 / share, workloads=(name,))
        for name, share in BANDWIDTHS.items()
    ),
    _against_best(
        "nucleus_sampling against eager", limit=1 / 3, peer="eager", workloads=("nucleus_sampling",)
    ),
    Target("every variant of a model against Inductor", "call_us", 1.0, workloads=VARIANTS),
    _models("every model's peak of memory against Inductor's", "peak_mb", 1.0, devices=("cuda",)),
    _models("every model's error against eager's", "error_ratio", 1.1, peer=None),
    _cpu_models("mean model's call time against Inductor's", "call_us", 1 / 1.2, geometric_mean),
    _cpu_models("every model's call time against Inductor's", "call_us", 1.0),
    _cpu_models(
        "every frozen model against Inductor with freezing",
        "call_us",
        1.0,
        peer="inductor-freezing",
        engine="braze-freeze",
    ),
    _on_cpu(
        "every frozen encoder against the faster of ONNX Runtime and OpenVINO",
        "call_us",
        1 / 1.05,
        peer=("onnxruntime", "openvino"),
        workloads=("bert_infer", "resnet50_infer", "whisper_encode"),
        engine="braze-freeze",
    ),
)


@dataclass(frozen=True)
class ProductTarget:
    """Bounds a ratio of two columns of `benchmarks.products`. The best of the peers counts."""

    title: str
    group: str
    limit: float
    engine: str = "braze"
    peers: tuple[str, ...] = ("eager",)  # whose call Inductor's default mode makes too
    combine: Callable = max
    shape: str = ""  # how those that it covers begin

    def covers(self, row):
        return row["group"] == self.group and row["shape"].startswith(self.shape)

    def ratio(self, row):
        return row[self.engine] / min(row[peer] for peer in self.peers)


_TUNED, _PEER = "braze-max-autotune", "inductor-max-autotune"
_long = functools.partial(ProductTarget, group="long", peers=("eager", _PEER))
_mean = functools.partial(ProductTarget, limit=1 / 1.2, combine=geometric_mean)
_shapes = functools.partial(ProductTarget, group="models", limit=1.03)
_hints = functools.partial(ProductTarget, group="hints", limit=1.05)

PRODUCT_TARGETS = (
    _long("unaligned long K against Inductor's best", limit=1 / 1.25, shape="256x197951"),
    _long("every long K against Inductor's best", limit=1.0),
    _mean("mean with ReLU against Inductor's max-autotune", group="relu", peers=(_PEER,)),
    _mean("mean matrix-vector against cuBLAS", group="vector"),
    _mean("mean with GELU against bare cuBLAS", group="epilogue", limit=1.03, peers=("bare",)),
    _shapes("every shape of the models against eager"),
    _shapes("the same under max-autotune", engine=_TUNED),
    _hints("every hinted size against static", engine="braze-hinted", peers=("braze",)),
    _hints("the same under max-autotune", engine=f"{_TUNED}-hinted", peers=(_TUNED,)),
)

# For `benchmarks.eight_bits`: how many times as fast as the second the first should be.
QUANTISED_TARGETS = (
    ("decode int4", "decode int8", 1.4),
    ("decode int8", "llama.cpp Q8_0", 1.0),
    ("decode int4", "llama.cpp Q4_0", 0.8),  # which quantises activations, as braze may not
    ("bert int8", "bert float32", 1.5),
    ("bert int8", "bert int8, Inductor", 1.0),
    ("resnet50 PT2E", "resnet50 float32", 1.5),
    ("resnet50 PT2E", "resnet50 PT2E, Inductor", 1.0),
)
