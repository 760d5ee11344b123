"""Whether a result is as good as eager's, judged against a run in a wider dtype."""

from statistics import geometric_mean

import torch

SLACK = 3  # times eager's own error

# Eager can be exact by luck, above all for a scalar, so this share of a result's magnitude is
# always allowed: one rounding of a 16-bit float, or a few of float32.
ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-20}

# The first sees a small error in many elements, the second a large error in a few.
NORMS = {
    "RMS": lambda t: t.square().mean().sqrt().item(),
    "largest": lambda t: t.abs().max().item(),
}


def mismatches(got, eager, exact, dtype):
    """A line for each way in which `got` is wrong. All three map names to tensors."""
    if got.keys() != eager.keys():
        yield f"only one of the engine and eager has {sorted(got.keys() ^ eager.keys())}"
        return
    for name, want in eager.items():
        have, truth = got[name], exact[name]
        if (have.shape, have.dtype) != (want.shape, want.dtype):
            yield f"{name} is {have.dtype} {list(have.shape)}, not {want.dtype} {list(want.shape)}"
            continue
        for kind, norm in NORMS.items():
            error, eagers = norm(have - truth), norm(want - truth)
            if not error <= SLACK * eagers + ROUNDING[dtype] * norm(truth):  # NaN fails too
                yield f"{name}: the {kind} error is {error:.3g}, and eager's is {eagers:.3g}"


def error_over_eagers(got, eager, exact):
    """The ratio of the RMS errors, in geometric mean over the results that are not scalars."""
    pairs = (
        [NORMS["RMS"](side[name] - truth) for side in (got, eager)]
        for name, truth in exact.items()
        if truth.numel() > 1
    )
    ratios = [ours / eagers for ours, eagers in pairs if ours and eagers]
    return {"error_ratio": geometric_mean(ratios)} if ratios else {}
