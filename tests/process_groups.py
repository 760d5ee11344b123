"""Process groups that meet in a file, and talk over the loopback interface."""

import datetime
import os

import torch.distributed as dist


def join_group(backend, folder, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    store, timeout = dist.FileStore(str(folder / "store"), size), datetime.timedelta(minutes=3)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
