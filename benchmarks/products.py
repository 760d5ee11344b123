"""Kernel time of matrix products on a GPU, in bfloat16, each call from a cold L2 cache.

The command prints each target, and fails if any result of braze's is wrong.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import braze
from benchmarks import together
from benchmarks.accuracy import mismatches
from benchmarks.calls import ENGINES
from benchmarks.targets import PRODUCT_TARGETS
from benchmarks.worker import own_times

CALLS = 7
HINTS = (2, 64, 4096)
TUNED, PEER = "braze-max-autotune", "inductor-max-autotune"

# A shape is a layout, M, K and N, and perhaps a batch. "t" marks an operand that is transposed.
LLAMA = [(2048, 2048), (2048, 5632), (5632, 2048), (4096, 4096), (4096, 11008), (11008, 4096)]
MODELS = [
    *(("nt", m, k, n) for m in (128, 4096) for k, n in ((768, 768), (768, 3072), (3072, 768))),
    *(("nn", 8192, k, n) for k, n in ((768, 2304), (768, 3072), (3072, 768))),  # GPT-2
    *(("tn", m, 8192, n) for m, n in ((768, 768), (768, 3072), (50257, 768))),  # its gradients
    ("nt", 8192, 768, 50257),
    ("nn", 8192, 50257, 768),
    *(("nt", m, k, n) for m in (8, 32, 512, 4096) for k, n in LLAMA[3:]),
    *(("nt", m, 4096, 32000) for m in (1, 16)),
    ("nt", 1, 2048, 256),  # grouped keys
    ("nt", 12608, 768, 2304),  # ViT
    ("tn", 3072, 12608, 768),
    ("nt", 64, 2048, 1000),  # ResNet
    ("nt", 512, 512, 2048),  # T5
    ("nt", 4096, 4096, 16),  # LoRA
    ("nt", 4096, 16, 4096),
    ("tn", 16, 4096, 4096),
    ("nt", 4096, 4096, 8),  # a router of experts
    ("nt", 128, 64, 128, 96),  # attention
    ("nn", 1024, 1024, 64, 96),
    ("nn", 197, 197, 64, 768),
]
# The first product of a feed-forward block, in encoders and decoders of ten sizes.
BLOCKS = [
    ("nt", tokens, width, inner)
    for width, inner in (
        *((512, 2048), (768, 3072), (896, 4864), (1024, 4096), (1152, 4304)),
        *((1280, 5120), (1536, 8960), (2048, 8192), (3072, 8192), (4096, 14336)),
    )
    for tokens in (4096, 16384)
]
LONG = [("nt", 128, 262144, 256), ("nt", 256, 197951, 512), ("nt", 32, 65536, 32)]

# Each group with its function, its engines and its shapes.
GROUPS = {
    "models": (lambda a, b: a @ b, ("eager", "braze", TUNED), MODELS),
    "epilogue": (lambda a, b: F.gelu(a @ b), ("eager", "bare", "braze"), BLOCKS),
    "vector": (lambda a, b: a @ b, ("eager", "braze"), [("nt", 1, k, n) for k, n in LLAMA]),
    "long": (lambda a, b: a @ b, ("eager", PEER, "braze", TUNED), LONG),
    "relu": (
        lambda a, b: (a @ b).relu(),
        ("eager", PEER, "braze", TUNED),
        [("nn", n, k, n) for n in (16, 32, 64) for k in (8192, 32768)],
    ),
    "hints": (
        lambda a, b: F.gelu(a @ b),
        ("eager", "braze", "braze-hinted", TUNED, f"{TUNED}-hinted"),
        [("nt", m, 4096, 4096) for m in HINTS],
    ),
}


def operands(layout, m, k, n, *batch):
    torch.manual_seed(0)
    shapes = zip(layout, ((m, k), (k, n)), strict=True)
    drawn = (
        torch.randn(*batch, *shape[::-1], device="cuda").mT
        if turn == "t"
        else torch.randn(*batch, *shape, device="cuda")
        for turn, shape in shapes
    )
    return [(x * k**-0.25).bfloat16() for x in drawn]


def compiled(group, shape):
    fn, engines, _ = GROUPS[group]
    found = {"bare": torch.mm} if "bare" in engines else {}
    for engine in (engine for engine in engines if engine not in found):
        is_hinted = engine.endswith("-hinted")
        a, b = operands(shape[0], HINTS[1], *shape[2:]) if is_hinted else operands(*shape)
        if is_hinted:
            braze.size_hints(a, 0, HINTS)
        found[engine] = ENGINES[engine.removesuffix("-hinted")](together.unshared(fn))
        found[engine](a, b)
    torch.cuda.empty_cache()
    return found


def kernel_times(calls):
    """The median microseconds of each call. They take turns, so that all see the same clocks."""
    flushed = torch.zeros(1 << 25, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls * CALLS:
            flushed.argmin()
            call()
        torch.cuda.synchronize()
    totals = []
    on_device = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    for event, us in own_times(e for e in on_device if not e.is_user_annotation):
        if "ArgMin" in event.name:
            totals.append(0.0)
        elif totals and not event.name.startswith("Memset"):
            totals[-1] += us
    assert len(totals) == len(calls) * CALLS, "the profiler lost events"
    return [statistics.median(totals[k :: len(calls)]) for k in range(len(calls))]


def timed(group, shape, fns):
    args = operands(*shape)
    want, exact = {0: fns["eager"](*args)}, {0: fns["eager"](*(x.float() for x in args))}
    own = (fn for engine, fn in fns.items() if engine.startswith("braze"))
    wrong = [m for fn in own for m in mismatches({0: fn(*args)}, want, exact, torch.bfloat16)]
    del want, exact
    times = kernel_times([lambda fn=fn: fn(*args) for fn in fns.values()])
    name = "x".join(map(str, (*shape[4:], *shape[1:4]))) + f" {shape[0]}"
    return [{"group": group, "shape": name, "wrong": wrong, **dict(zip(fns, times, strict=True))}]


def report(rows):
    for group, (_, engines, _) in GROUPS.items():
        print(f"\n{group + ', microseconds':22}  {'  '.join(f'{e:>8}' for e in engines)}")
        for row in (row for row in rows if row["group"] == group):
            times = "  ".join(f"{row[engine]:{max(len(engine), 8)}.1f}" for engine in engines)
            print(f"{row['shape']:22}  {times}  {'; '.join(row['wrong'])}")
    print()
    for target in PRODUCT_TARGETS:
        ratios = {row["shape"]: target.ratio(row) for row in rows if target.covers(row)}
        if ratios:
            figure = target.combine(ratios.values())
            verdict = "met" if figure <= target.limit else "missed"
            print(f"{verdict:8}{target.title}: {figure:.3f}, at most {target.limit:.3f}")
            for shape in (shape for shape, ratio in ratios.items() if ratio > target.limit):
                print(f"{'':8}{shape}: {ratios[shape]:.2f}")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.products", description=__doc__)
    parser.add_argument("json", type=Path, help="the file of JSON lines to save results in")
    parser.add_argument("--groups", default=",".join(GROUPS), help="by default %(default)s")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    parser.add_argument("--show", action="store_true", help="print saved results; run nothing")
    settings = parser.parse_args()
    if unknown := set(settings.groups.split(",")) - set(GROUPS):
        parser.error(f"{unknown.pop()!r} is not one of {', '.join(GROUPS)}")
    if not settings.show:
        if not torch.cuda.is_available():
            parser.error("torch sees no CUDA device")
        groups = [group for group in reversed(GROUPS) if group in settings.groups.split(",")]
        points = [(group, shape) for group in groups for shape in GROUPS[group][2]]
        together.measure(points, compiled, timed, settings.jobs, settings.json)
    rows = sorted(map(json.loads, settings.json.read_text().splitlines()), key=lambda r: r["eager"])
    report(rows)
    return int(any(row["wrong"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
