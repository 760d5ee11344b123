"""Many architectures for a step each, a whole training run, and compiled optimizers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES, VOCABULARY
from torch.utils._pytree import tree_map_only

from benchmarks.accuracy import mismatches
from braze.explain.report import Report

QUICK = {("gpt_neox", False), ("densenet", False), ("mixer", False)}
IN_ATEN = {"as_strided", "as_strided_scatter", "topk"}


def first_output(model, inputs):
    output = model(**inputs)
    return output if isinstance(output, torch.Tensor) else output[0]


def observe(fn, model, inputs, dtype):
    """The output, gradients and buffers of a copy of `model` in `dtype`."""
    model = copy.deepcopy(model).to(dtype)
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    with torch.set_grad_enabled(model.training):
        output = fn(model, inputs)
    if model.training:
        output.backward(
            torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
        )
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    buffers = {name: b.double() for name, b in model.named_buffers() if b.numel()}
    return {"output": output.detach(), **gradients, **buffers}


@pytest.mark.parametrize(
    ("name", "train"),
    [
        pytest.param(name, train, marks=[] if (name, train) in QUICK else pytest.mark.slow)
        for name in ARCHITECTURES
        for train in (False, True)
    ],
    ids=lambda x: {False: "inference", True: "training"}.get(x),
)
def test_an_architecture_is_as_accurate_as_in_eager(native, name, train):
    model, inputs = ARCHITECTURES[name]()
    with torch.no_grad():
        for vector in (p for p in model.parameters() if p.ndim == 1):
            vector.add_(torch.rand_like(vector) / 4)  # ones and zeros would hide being dropped
    model.to(native.device).train(train)
    inputs, graphs = tree_map_only(torch.Tensor, lambda x: x.to(native.device), inputs), []
    got = observe(
        native.compile(first_output, graphs, fullgraph=False), model, inputs, torch.float32
    )
    eager, exact = (observe(first_output, model, inputs, t) for t in (torch.float32, torch.float64))
    assert not list(mismatches(got, eager, exact, torch.float32))
    report = Report.of(graphs)
    assert len(report.kernels) > len(report.fallbacks)
    if native.device == "cpu":
        assert {call.op.split(".")[1] for call in report.fallbacks} <= IN_ATEN


class Transformer(torch.nn.Module):
    def __init__(self, width=32, length=12):
        super().__init__()
        self.tokens = torch.nn.Embedding(VOCABULARY, width)
        self.positions = torch.nn.Parameter(torch.randn(length, width))
        self.norm = torch.nn.LayerNorm(width)
        self.attend = torch.nn.Linear(width, 3 * width, bias=False)
        self.head = torch.nn.Linear(width, VOCABULARY)

    def forward(self, ids):
        x = self.tokens(ids[:, :-1]) + self.positions
        heads = self.attend(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return F.cross_entropy(self.head(F.gelu(x)).flatten(0, 1), ids[:, 1:].flatten())


def losses(model, batches, compile):
    """With clipping and a decaying learning rate. The model and the update are both compiled."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.01), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

    def update():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.4)
        optimizer.step()

    forward, update = compile(model), compile(update)
    for ids in batches:
        optimizer.zero_grad()
        (loss := forward(ids)).backward()
        update()
        schedule.step()
        yield loss.item()


def test_200_training_steps_follow_eagers_loss(native):
    """The text counts upwards by a step that only the earlier tokens give away."""
    starts, steps = torch.randint(VOCABULARY, (200, 16, 1)), torch.randint(1, 3, (200, 16, 1))
    batches = ((starts + steps * torch.arange(13)) % VOCABULARY).to(native.device)
    model, graphs = Transformer().to(native.device), []
    want = list(losses(copy.deepcopy(model), batches, lambda fn: fn))
    got = list(losses(model, batches, lambda fn: native.compile(fn, graphs, fullgraph=False)))
    assert want[-1] < want[0] / 4
    torch.testing.assert_close(got, want, rtol=1e-3, atol=0)
    updated = max(len(graph.plan.interface.mutated) for graph in graphs)
    assert updated >= 3 * len(list(model.parameters()))  # each with both of its moments
    assert not Report.of(graphs).fallbacks
    assert len(graphs) <= 4  # both passes, the clipping and the step


OPTIMIZERS = {
    "Adadelta": {}, "Adagrad": {}, "Adam": {"amsgrad": True}, "Adamax": {}, "ASGD": {}, "NAdam": {},
    "RAdam": {}, "RMSprop": {"centered": True, "momentum": 0.5}, "Rprop": {},
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_compiled_optimizer_takes_eagers_steps(native, name, foreach):
    def steps(compile):
        torch.manual_seed(0)
        params = [torch.randn(shape).to(native.device) for shape in [(5, 7), (33,), ()]]
        optimizer = getattr(torch.optim, name)(params, foreach=foreach, **OPTIMIZERS[name])
        step = compile(lambda: optimizer.step())
        for _ in range(8):
            for p in params:
                p.grad = torch.randn(p.shape).to(p)
            step()
        return params

    graphs = []
    got = steps(lambda fn: native.compile(fn, graphs, fullgraph=False))
    torch.testing.assert_close(got, steps(lambda fn: fn))
    assert Report.of(graphs).kernels and not Report.of(graphs).fallbacks
