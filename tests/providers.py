"""Other libraries' products, good and bad. They are here so that a worker can import them."""

import os
import time

import torch

from braze.matmul import External, standard_choices

calls = []


def counted(a, b, *, out):
    calls.append(a.shape)
    torch.mm(a, b, out=out)


def slow(a, b, *, out):
    torch.mm(a, b, out=out)
    torch.cuda._sleep(10**7) if a.is_cuda else time.sleep(0.01)


def idle(a, b, *, out):
    pass


def nearly_right(a, b, *, out):
    torch.mm(a, b, out=out)
    out[-1, -1] += a.shape[1]


def raising(a, b, *, out):
    raise RuntimeError("this library does not take such a shape")


def faulting(a, b, *, out):
    if not a.is_cuda:
        os.abort()
    out.copy_(a[torch.tensor([len(a)], device=a.device), :1])


def hanging(a, b, *, out):
    time.sleep(3600)


def installed(problem, device, options):
    return [*standard_choices(problem, device, options), External(counted)]
