"""Measure a step of sharded training on gloo processes, over a link with added delay.

"stalled" is the part of a step that the first rank sleeps while it waits for the link.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F

from benchmarks.links import Link
from braze.backend import braze

VARIANTS = {
    "no reordering": {"overlap_bytes": 0},
    "default": {},
    "with buckets": {"bucket_bytes": 1 << 21},
}


def sharded_mlp(x, shards):
    """Each layer gathers its weight and its bias, so the backward scatters their gradients."""
    whole = (funcol.all_gather_tensor_autograd(shard, 0, dist.group.WORLD) for shard in shards)
    for weight, bias in zip(whole, whole, strict=True):
        x = x + F.gelu(x @ weight.t() + bias)
    return x.square().mean()


def measure(rank, args, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", args.ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=args.ranks)
    shapes = [(args.width // args.ranks, args.width), (args.width // args.ranks,)] * args.layers
    shards = [(torch.randn(shape) / args.width).requires_grad_() for shape in shapes]
    x = torch.randn(args.rows, args.width)
    compiled = {
        k: torch.compile(sharded_mlp, backend=braze, options=v) for k, v in VARIANTS.items()
    }
    found = {name: [] for name in VARIANTS}
    with Link(args.latency / 1e3, args.bandwidth * 1e6).installed() as link:
        for _ in range(1 + args.steps):
            for name, fn in compiled.items():
                dist.barrier()
                link.stalled, link.carried, start = 0, [], time.perf_counter()
                torch.autograd.grad(fn(x, shards), shards)
                found[name].append((time.perf_counter() - start, link.stalled, len(link.carried)))
    if rank == 0:
        print("| Order | Step, ms | Stalled, ms | Collectives |\n| --- | --- | --- | --- |")
        for name, (_, *steps) in found.items():
            step, stalled, count = map(statistics.median, zip(*steps, strict=True))
            print(f"| {name} | {step * 1e3:.0f} | {stalled * 1e3:.0f} | {count:.0f} |")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"ranks": 2, "layers": 8, "width": 512, "rows": 2048, "steps": 15}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--latency", type=float, default=5, help="in ms")
    parser.add_argument("--bandwidth", type=float, default=125, help="in MB/s")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (args, folder), args.ranks)


if __name__ == "__main__":
    main()
