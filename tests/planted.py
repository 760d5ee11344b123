"""Faults to plant in braze. A repro imports this, so they reach the minifier's process too."""

import operator
import os
import signal

import torch

from braze.lower import RULES

aten = torch.ops.aten
RIGHT = dict(RULES)


def wrong(b, x):
    return RIGHT[aten.sin.default](b, x)


def wrong_if_dynamic(b, x):
    is_static = all(isinstance(n, int) for n in x.shape)
    return RIGHT[aten.atan.default if is_static else aten.sin.default](b, x)


def crash(b, x):
    raise KeyError("planted")


def death(b, x):
    os.kill(os.getpid(), signal.SIGKILL)


def plant(fault, setitem=operator.setitem):
    setitem(RULES, aten.atan.default, fault)
