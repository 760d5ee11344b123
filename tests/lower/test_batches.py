"""Independent products of one shape run as one batched product, where that costs no copy."""

from collections import Counter

import pytest
import torch
from harness import randn

from braze import Options, hardware
from braze.debug import repro
from braze.debug.case import Case
from braze.frontend.phases import Phase
from braze.ir.kernel import Launch
from braze.lower.batches.grouping import batch_products
from braze.targets.gpu.target import GpuTarget

aten = torch.ops.aten
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


def whole(*shape, grad=False):
    """Small integers, whose products are exact in any order."""
    return torch.randint(-2, 3, shape).float().requires_grad_(grad)


def products(graph):
    names = (getattr(node.target, "__name__", "").split(".")[0] for node in graph.nodes)
    return Counter(name for name in names if name in PRODUCTS)


def checked(engine, fn, *args, options=None, **tolerances):
    """The compiled graphs of `fn`, which agrees with eager."""
    graphs = []
    engine.agree(engine.compile(fn, graphs, options=options), fn, args, **tolerances)
    return graphs


def batched(fn, *shapes):
    """The graph of `fn` after the pass, for an H100."""
    with torch._subclasses.FakeTensorMode():
        args = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
        graph = torch.fx.experimental.proxy_tensor.make_fx(fn)(*args).graph
    batch_products(graph, lambda device: GpuTarget(hardware.H100))
    graph.lint()
    return graph


def iterated(x, steps=2):
    x = x.T / 2 if len(x) > x.shape[1] else x / 2
    for _ in range(steps):
        square = x @ x.T
        x = torch.addmm(x, torch.addmm(square, square, square, beta=-2, alpha=0.5), x, beta=3)
    return x


def all_iterated(*matrices):
    return [iterated(x) + 1 for x in matrices]


def experts(x, up, bias, down):
    return sum(torch.addmm(bias[e], x, up[e]).relu() @ down[e].T for e in range(len(up)))


def test_chains_of_products_are_batched_by_shape(gpu):
    def step(*matrices):
        for x in matrices:
            update = iterated(x, 1)
            x.sub_(update.T if len(x) > x.shape[1] else update)
        return matrices[0] + 1

    (graph,) = checked(gpu, step, *(whole(*shape) for shape in 4 * [(16, 24), (24, 16)]))
    assert products(graph.module.graph) == {"bmm": 2, "baddbmm": 4}


def test_a_loop_over_experts_reads_their_weights_in_place(gpu):
    args = whole(8, 16), whole(4, 16, 32), whole(4, 32), whole(4, 16, 32)
    (graph,) = checked(gpu, experts, *args)
    assert products(graph.module.graph) == {"baddbmm": 1, "bmm": 1}
    ops = Counter(node.target for node in graph.module.graph.nodes)
    assert (ops[aten.relu.default], ops[aten.stack.default]) == (1, 0)


def test_results_may_be_cast_to_channels_last(gpu):
    def fn(x, weights):
        images = ((x @ weight).view(8, 32, 1, 1) for weight in weights)
        return sum(y.to(torch.float64, memory_format=torch.channels_last) for y in images)

    (graph,) = checked(gpu, fn, whole(8, 16), whole(4, 16, 32))
    assert products(graph.module.graph) == {"bmm": 1}


def test_a_loop_over_heads_becomes_one_attention_kernel(gpu):
    def attend(q, k, v):
        heads = zip(*(x.split(16, 1) for x in (q, k, v)), strict=True)
        return torch.cat([(q @ k.T / 4).softmax(-1) @ v for q, k, v in heads], 1)

    qkv = [randn(32, 64, dtype=torch.float16) for _ in range(3)]
    (graph,) = checked(gpu, attend, *qkv, rtol=2**-9, atol=2**-9)
    assert sum(isinstance(x, Launch) and x.kernel.is_chain for x in graph.plan.steps) == 1
    assert products(graph.module.graph) == {"bmm": 2}


def test_both_passes_of_training_give_eagers_results(gpu):
    args = whole(8, 16), whole(4, 16, 32), whole(4, 32), whole(4, 16, 32)
    graphs = checked(gpu, experts, *(x.requires_grad_() for x in args))
    assert [products(graph.module.graph)["baddbmm"] for graph in graphs] == [1, 0]
    assert products(graphs[1].module.graph)["bmm"] > 0


def test_an_operand_that_others_read_too_is_the_same_for_all(gpu):
    def fn(*matrices):
        scaled = [x * 1.003 for x in matrices]
        unit = torch.eye(128, dtype=torch.bfloat16, device=matrices[0].device)
        return [x @ unit - x for x in scaled]

    (graph,) = checked(gpu, fn, *(randn(8, 128, dtype=torch.bfloat16) for _ in range(4)))
    assert products(graph.module.graph) == {"bmm": 1}


def test_results_whose_storage_shows_stay_apart(gpu):
    def fn(x, w):
        results = [x @ each for each in w]
        return results[0].T, results[1].as_strided((4, 4), (1, 2), 3) + 1, sum(results)

    (graph,) = checked(gpu, fn, whole(8, 16), whole(6, 16, 16))
    assert products(graph.module.graph) == {"mm": 2, "bmm": 1}


def test_a_batched_graph_can_be_checked_and_printed(gpu):
    args = whole(8, 16), whole(4, 16, 32), whole(4, 32), whole(4, 16, 32)
    (graph,) = checked(gpu, experts, *args, options={"check": True})
    text = repro.script(graph.module, Phase.INFERENCE, Options(), {})
    assert products(Case(repro.Repro(text)).module.graph) == {"baddbmm": 1, "bmm": 1}


def test_a_cpu_takes_products_singly(cpu):
    (graph,) = checked(cpu, lambda x, w: sum(x @ each for each in w), whole(8, 16), whole(4, 16, 8))
    assert products(graph.module.graph) == {"mm": 4}


def test_a_batch_just_fills_the_device_and_ends_before_the_next_begins():
    graph = batched(all_iterated, *8 * [(768, 1536)])
    steps = [x for x in graph.nodes if x.target in (aten.bmm.default, aten.add.Tensor)]
    assert [x.meta["val"].shape for x in steps if x.target is aten.bmm.default] == 4 * [
        (4, 768, 768)
    ]
    assert [x.target for x in steps] == 2 * (2 * [aten.bmm.default] + 4 * [aten.add.Tensor])


def one_after_another(x, w):
    for each in w:
        x = (x @ each).relu()
    return x + 1


def between_draws(x, w):
    return sum(x @ each + torch.rand_like(x) for each in w)


def between_collectives(x, w):
    return sum(torch.ops._c10d_functional.all_reduce(x @ each + 1, "sum", "0") for each in w)


def holding_much(x, w, large):
    return sum((large.cumsum(0) * (x @ each).sum()).sum() for each in w)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        pytest.param(lambda x, *w: sum(x @ y for y in w), 5 * [(128, 128)], id="separate weights"),
        pytest.param(
            lambda x, *w: sum(x @ (y * 2) for y in w), [(8, 128), *4 * [(128, 128)]], id="prologues"
        ),
        pytest.param(all_iterated, 3 * [(128, 128)], id="too few"),
        pytest.param(all_iterated, 4 * [(1280, 1280)], id="each fills the device"),
        pytest.param(all_iterated, 4 * [(1024, 8192)], id="too much memory"),
        pytest.param(all_iterated, 4 * [(64, 4096)], id="split-K does better"),
        pytest.param(
            lambda x, w: sum(x @ w[k] for k in (0, 1, 3, 7)), [(8, 8), (8, 8, 8)], id="uneven"
        ),
        pytest.param(
            lambda x, w: sum(torch.addmm(x, x, w[k], alpha=k + 1) for k in range(4)),
            [(8, 8), (4, 8, 8)],
            id="other scalars",
        ),
        (one_after_another, [(8, 8), (4, 8, 8)]),
        (between_draws, [(8, 8), (4, 8, 8)]),
        (between_collectives, [(8, 8), (4, 8, 8)]),
        (holding_much, [(8, 8), (4, 8, 8), (4096, 4096)]),
    ],
)
def test_these_are_not_batched(fn, shapes):
    found = products(batched(fn, *shapes))
    assert found and found.keys() <= {"mm", "addmm"}
