"""The peak of memory on a GPU, from plans of library calls that are made with no GPU present."""

import torch
from harness import LIBRARY_PRODUCTS
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from braze import Options, hardware
from braze.frontend import nodes
from braze.frontend.phases import Phase
from braze.memory.footprint import live_bytes
from braze.pipeline import compile_graph
from braze.targets.gpu.target import GpuTarget

MB = 1 << 20


def planned(fn, *shapes, phase=Phase.INFERENCE, borrowed=()):
    with FakeTensorMode():
        module = make_fx(fn)(*(torch.empty(shape, device="cuda:0") for shape in shapes))
        for k, node in enumerate(module.graph.find_nodes(op="placeholder")):
            node.meta[nodes.BORROWED] = k in borrowed
        options, target = Options(**LIBRARY_PRODUCTS), GpuTarget(hardware.H100)
        return compile_graph(module, phase, options, lambda device: target, waits=False).plan


def test_a_backward_pass_takes_no_wide_arena_while_it_holds_all_that_was_saved():
    def fn(saved, grad, w):
        thin = grad @ (grad.t() @ saved)[:, :8]
        return [(thin @ w) @ w.t() @ w @ w.t(), thin @ w @ w.t()]

    plan = planned(fn, (4096, 4096), (4096, 8), (8, 2048), phase=Phase.BACKWARD, borrowed=(1, 2))
    assert max(live_bytes(plan, owns_inputs=True)) < 66 * MB


def test_the_gradient_of_a_head_waits_until_saved_tensors_are_freed():
    """It takes 32 MB and frees 64, but at first it would lie beside three more of 16."""

    def fn(logits, hidden, w, *saved):
        head, grad = logits.t() @ hidden, logits @ w
        for x in saved:
            grad = x @ grad
        return head, grad

    shapes = (2048, 8192), (2048, 1024), (8192, 8), *[(2048, 2048)] * 3
    plan = planned(fn, *shapes, phase=Phase.BACKWARD)
    assert max(live_bytes(plan, owns_inputs=True)) < (64 + 8 + 3 * 16 + 1) * MB


def test_it_also_waits_past_the_librarys_attention_without_dropout():
    def fn(logits, hidden, w, *saved):
        head, grad = logits.t() @ hidden, logits @ w
        qkv = [grad.half().view(1, 1, -1, 8)] * 3
        grad = torch.ops.aten._scaled_dot_product_flash_attention(*qkv)[0].float().view(-1, 8)
        for x in saved:
            grad = x @ grad
        return head, grad

    shapes = (2048, 8192), (2048, 1024), (8192, 8), *[(2048, 2048)] * 3
    plan = planned(fn, *shapes, phase=Phase.BACKWARD)
    assert max(live_bytes(plan, owns_inputs=True)) < (64 + 8 + 3 * 16 + 1) * MB


def test_what_a_backward_pass_borrows_gives_its_partitions_no_more_slack():
    def fn(x, w, unused):
        for _ in range(4):
            x = x @ w
        return [x]

    def partitions(phase):
        plan = planned(
            fn, (1024, 1024), (1024, 1024), (1 << 16, 1024), phase=phase, borrowed=(0, 1, 2)
        )
        return [len(each.steps) for each in plan.partitions]

    assert partitions(Phase.INFERENCE) == [4]
    assert max(partitions(Phase.BACKWARD)) < 4


def test_a_small_gain_does_not_empty_the_arena_and_so_cut_the_cuda_graph():
    """The first result could wait until the end, if its operand lay beside all the others."""

    def fn(x, w, wide):
        first = (x @ w) @ wide
        for _ in range(8):
            x = x @ w
        return first, x[:8] @ w

    plan = planned(fn, (1024, 1024), (1024, 1024), (1024, 2048))
    assert [len(each.steps) for each in plan.partitions] == [len(plan.steps)]
