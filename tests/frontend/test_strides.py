"""Outputs have eager's strides, also where PyTorch's fake kernels predict others."""

import pytest
import torch
import torch.nn.functional as F
from harness import randn

LIMITS = {"rtol": 1e-4, "atol": 1e-4}


def channels_last(*shape, grad=False):
    return randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1).requires_grad_(grad)


def test_binary_ops_follow_their_operands(native):
    ops = (
        torch.copysign, torch.floor_divide, torch.heaviside, torch.logaddexp, torch.logaddexp2,
        torch.logical_and, torch.logical_or, torch.logical_xor, torch.xlogy, torch.special.xlog1py,
        lambda a, b: a.div(b, rounding_mode="floor"),
    )  # fmt: skip

    def fn(pairs):
        return [op(a, b) for a, b in pairs for op in ops]

    pairs = [(randn(5, 6).t(), randn(5)), (randn(6, 1, 5), randn(6, 5, 4).mT)]
    native.matches_eager(fn, pairs)


@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_image_ops_follow_the_memory_format(native, grad):
    def fn(image, volume, sequence, mean, var):
        return (
            F.channel_shuffle(image, 2).relu(),
            F.group_norm(image, 2),
            F.pad(image, (1, 1, 0, 2), mode="reflect"),
            F.pad(image.detach(), (0, 1, 1, 0, 1, 1), mode="replicate"),
            F.native_channel_shuffle(image.detach(), 2),
            image.roll(1, 0),
            image.roll(1),
            F.logsigmoid(image),
            2**image,
            F.pad(volume, (1, 0, 0, 1, 1, 1), mode="reflect"),
            F.pad(volume, (1, 0, 0, 1, 1, 1), mode="replicate"),
            F.batch_norm(sequence, mean.clone(), var.clone(), training=grad),
            F.nll_loss(image.detach(), image.argmax(1).mT.contiguous().mT, reduction="none"),
        )

    shapes = (2, 4, 5, 3), (2, 4, 3, 2, 3), (3, 4, 5)
    images = [channels_last(*shape, grad=grad) for shape in shapes]
    native.matches_eager(fn, *images, randn(4), randn(4).abs() + 1, fallbacks=None, **LIMITS)


def test_symbolic_sizes_need_no_second_compile(native):
    def fn(x):
        return F.channel_shuffle(x, 2) // x.sum(1, keepdim=True).abs().add(1)

    calls = [(channels_last(*shape),) for shape in [(3, 4, 5, 6), (2, 6, 9, 3)]]
    assert len(native.matches_eager(fn, *calls[0], then=calls[1:], dynamic=True).kernels) <= 2


def test_unique_slices_lie_along_their_dimension(native):
    def fn(x):
        ops = (torch.unique, torch.unique_consecutive)
        return [op(x, return_counts=True, dim=dim) for op in ops for dim in (1, -1)]

    x = torch.randint(2, (2, 9, 3)).repeat_interleave(2, 2)
    native.matches_eager(fn, x, fallbacks=None)


def test_an_expanded_operand_of_another_dtype(native):
    def fn(x, y):
        return y == x, y + x, y * x, torch.maximum(y, x), x - y

    native.matches_eager(fn, randn(33, 64).t(), randn(33, dtype=torch.bfloat16).expand(64, 33))


@pytest.mark.parametrize("dynamic", [False, True])
def test_indices_have_a_say_in_the_layout(native, dynamic):
    def fn(x, table, ids, grid):
        return x[:, ids], table[grid], table[grid, grid.int()], table[grid[:, :1], ids], table[ids]

    ids, grid = torch.randint(5, (3,)), torch.randint(5, (3, 4)).t()
    x = randn(24, 48, 1).permute(2, 1, 0)
    native.matches_eager(fn, x, randn(6, 7).t(), ids, grid, dynamic=dynamic)


def test_a_0d_index_broadcasts_with_the_others(native):
    def fn(x, ids, one):
        return torch.ops.aten.index(x, [ids, one]) + 1

    native.matches_eager(fn, randn(4, 3, 5), torch.tensor([3, 0]), torch.tensor(2))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_expanded_operand_in_half_precision(native, dynamic):
    def fn(x, y):
        lists = *torch._foreach_add([x, y], [y, y]), *torch._foreach_maximum([x], [y])
        return x * y, x > y, torch.rsub(y, x), x.clamp(y), x.lerp(y, 0.5), *lists

    x, y = randn(4, dtype=torch.bfloat16).expand(6, 4), randn(4, 6, dtype=torch.bfloat16).t()
    native.matches_eager(fn, x, y, dynamic=dynamic)


def test_index_fill_keeps_the_order_of_a_slice(native):
    def fn(x, ids):
        return x.index_fill(1, ids, 2), x.index_fill(0, ids, x[0, 0])

    native.matches_eager(fn, randn(5, 6).t()[:, ::2], torch.tensor([2, 0]))


UPDATES = (
    lambda y, ids, new: y.scatter_add_(1, ids.expand(6, 2), new),
    lambda y, ids, new: y.scatter_(1, ids.expand(6, 2), 1.0),
    lambda y, ids, new: y.index_copy_(1, ids, new),
    lambda y, ids, new: y.index_add_(dim=1, index=ids, source=new, alpha=2),
    lambda y, ids, new: y.masked_fill_(y > 0, 2),
    lambda y, ids, new: y.addmm_(new, new[:5].t()),
    lambda y, ids, new: y.cumprod_(1),
    lambda y, ids, new: y.tril_(),
)


@pytest.mark.parametrize(("grad", "dynamic"), [(False, False), (True, False), (False, True)])
def test_an_update_in_place_keeps_the_tensors_strides(native, grad, dynamic):
    def fn(x, ids, new):
        results = [update(x * 2, ids, new) + 1 for update in UPDATES]
        base = x.t() * 3
        base.t().cumsum_(1)
        return results, base

    args = randn(5, 6).t().requires_grad_(grad), torch.tensor([2, 0]), randn(6, 2, grad=grad)
    native.matches_eager(fn, *args, dynamic=dynamic, fallbacks=None, **LIMITS)


@pytest.mark.parametrize("is_as_output", [True, False])
def test_a_tangent_is_expected_in_its_outputs_layout_but_may_have_any(cpu, is_as_output):
    graphs, x = [], randn(6, 4, 5, grad=True)
    out = cpu.compile(lambda x: x.transpose(0, 1).sin(), graphs)(x)
    tangent = torch.randn_like(out) if is_as_output else torch.randn(out.shape)
    (grad,) = torch.autograd.grad(out, x, tangent)
    torch.testing.assert_close(grad, x.cos() * tangent.transpose(0, 1))
    *_, traced = graphs[1].module.graph.find_nodes(op="placeholder")
    assert traced.meta["val"].stride() == out.stride()
