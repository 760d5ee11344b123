"""Small models for the tests of packages."""

import collections

import torch
from torch import nn
from torch.export import Dim

import braze

Scores = collections.namedtuple("Scores", "best positions")


class Function(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *xs):
        return self.fn(*xs)


class Tagger(nn.Module):
    """It has tied weights, a buffer outside the state dict, a library call and a fallback."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 11)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.linspace(0.5, 2, 8), persistent=False)

    def forward(self, ids, *, mask):
        logits = self.head(self.norm(self.embed(ids) * self.scale) * mask.unsqueeze(-1))
        return {"chances": logits.softmax(-1), "top": Scores(*logits.topk(2)), "loss": None}


class Recurrent(nn.Module):
    """Every instance starts alike. Its calls mutate a buffer of the state dict, and one outside."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 16).view(4, 4).sin() / 2)
        self.register_buffer("memory", torch.linspace(1, 2, 4))
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.memory.copy_((self.weight.detach() @ self.memory + x).tanh())
        return self.memory * self.calls


def tagger_inputs(batch, length, device="cpu"):
    ids, mask = torch.randint(11, (batch, length)), torch.rand(batch, length) + 0.5
    return (ids.to(device),), {"mask": mask.to(device)}


def export_tagger(model, device="cpu"):
    dims = {0: Dim("batch", min=1, max=32), 1: Dim("length", min=3)}
    shapes = {"ids": dims, "mask": dims}
    return torch.export.export(model, *tagger_inputs(2, 5, device), dynamic_shapes=shapes)


def export(fn, *args, dynamic=None):
    """`dynamic` has the dynamic dimensions of each argument."""
    shapes = None if dynamic is None else (tuple(dynamic),)
    return torch.export.export(Function(fn), args, dynamic_shapes=shapes)


def loaded(program, folder, **settings):
    return braze.load(braze.package(program, folder / "model.braze", **settings))


def assert_same(model, reference, *args, **kwargs):
    with torch.no_grad():
        want = reference(*args, **kwargs)
    torch.testing.assert_close(model(*args, **kwargs), want)
