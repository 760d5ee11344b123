"""A mutated input may share memory with any other, however the two came to."""

import itertools
import random

import pytest
import torch
from harness import randn
from torch.testing._internal.two_tensor import TwoTensor

from braze.runtime import loader

must_compile = pytest.mark.filterwarnings("error:.*overlap")


def update(target, source):
    target.add_(source.flip(0))
    return source * 2


def assert_updates_as_in_eager(native, calls, **settings):
    """A call gives the offset of each input in one buffer, or None for a tensor of its own."""
    compiled = native.compile(update, **settings)
    for starts in calls:
        seen, (data,) = [], native.copies([randn(64)])
        for fn in (compiled, update):
            flat = data.clone()
            args = [data[:20].clone() if k is None else flat[k : k + 20] for k in starts]
            seen.append((fn(*args), args, flat))
        torch.testing.assert_close(*seen)


@must_compile
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mutated_input_may_overlap_another(native, dynamic):
    assert_updates_as_in_eager(native, [(9, 2), (9, 2)], dynamic=dynamic)
    torch._dynamo.reset()
    assert_updates_as_in_eager(native, [(0, 30), (44, 3), (None, None)], dynamic=dynamic)


@pytest.mark.parametrize("first", [(None, None), (0, 7)], ids=["apart", "overlapping"])
def test_inputs_may_overlap_otherwise_than_when_they_were_compiled(native, first):
    with pytest.warns(UserWarning, match="overlap in memory"):
        assert_updates_as_in_eager(native, [first, (0, 3), (5, 12), (0, 30), (None, None)])


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count, factor):
        ctx.save_for_backward(count, factor)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        count, factor = ctx.saved_tensors
        count.add_(1)
        return gradient * factor, None, None


@pytest.mark.parametrize("share", [torch.from_dlpack, torch.detach])
def test_an_input_that_the_backward_pass_mutates_may_overlap_another(native, share):
    x, count = native.copies((randn(8, grad=True), torch.zeros(8)))
    with pytest.warns(UserWarning, match="overlap in memory"):
        y = native.compile(lambda *args: Counting.apply(*args))(x, count, share(count))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], torch.ones_like(x))


def parameter(x):
    return torch.nn.Parameter(x, requires_grad=False)


def own_storage(x):
    return torch.from_dlpack(x)


def same(x):
    return x


DISGUISES = {
    "separate storages": (own_storage, own_storage),
    "a mutated parameter": (parameter, same),
    "a parameter that is read": (same, parameter),
    "parameters with separate storages": [lambda x: parameter(own_storage(x))] * 2,
}


@pytest.mark.parametrize("is_first", [True, False], ids=["first call", "later call"])
@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.filterwarnings("ignore:.*overlap")
def test_overlap_is_found_by_address(native, disguise, is_first):
    compiled, (data,) = native.compile(update), native.copies([randn(64)])
    for starts in [(0, 32), (0, 3), (19, 0), (0, 20)][is_first:]:
        seen = []
        for fn in (compiled, update):
            flat = data.clone()
            pairs = zip(DISGUISES[disguise], starts, strict=True)
            seen.append((fn(*(make(flat[k : k + 20]) for make, k in pairs)), flat))
        torch.testing.assert_close(*seen)


@pytest.mark.parametrize("trains", [False, True])
def test_an_input_may_overlap_a_buffer_that_the_module_updates(native, trains):
    class Smoother(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor(2.0), requires_grad=trains)
            self.register_buffer("state", torch.arange(32.0))

        def forward(self, x):
            self.state.add_(x.flip(0))
            return x * self.weight

    ours, eagers = Smoother().to(native.device), Smoother().to(native.device)
    compiled, x = native.compile(ours), torch.ones(32, device=native.device)
    torch.testing.assert_close(compiled(x), eagers(x))
    with pytest.warns(UserWarning, match="overlap in memory"):
        got = compiled(own_storage(ours.state))
    torch.testing.assert_close((got, ours.state), (eagers(eagers.state), eagers.state))


def test_views_of_two_dtypes_may_overlap(cpu):
    def fn(numbers, bits):
        numbers.add_(1)
        return bits + 1

    ours, eagers = torch.ones(8), torch.ones(8)
    with pytest.warns(UserWarning, match="overlap in memory"):
        got = cpu.compile(fn)(ours, ours.view(torch.int32))
    torch.testing.assert_close((got, ours), (fn(eagers, eagers.view(torch.int32)), eagers))


def test_overlap_is_found_inside_a_subclass(cpu):
    def call(fn, start):
        a, b = torch.arange(64.0), torch.arange(64.0) * 2
        source = TwoTensor(own_storage(a[start : start + 20]), b[40:60].clone())
        return fn(TwoTensor(a[:20], b[:20]), source).a, a

    compiled = cpu.compile(update)
    torch.testing.assert_close(call(compiled, 30), call(update, 30))
    with pytest.warns(UserWarning, match="overlap in memory"):
        torch.testing.assert_close(call(compiled, 5), call(update, 5))


def test_a_view_that_was_merged_with_two_that_overlap_may_move(cpu):
    def fn(target, source, third):
        return update(target, source) + third

    def call(fn, start):
        flat = torch.arange(100.0)
        return fn(flat[:20], flat[5:25], flat[start : start + 20]), flat

    compiled = cpu.compile(fn)
    torch.testing.assert_close(call(compiled, 40), call(fn, 40))
    with pytest.warns(UserWarning, match="overlap in memory"):
        torch.testing.assert_close(call(compiled, 70), call(fn, 70))


@must_compile
def test_parameters_in_one_flat_buffer_and_inputs_that_are_only_read_stay_compiled(native):
    def step(parameters, gradient, other):
        for each in parameters:
            each.sub_(gradient * other)

    flat, data = native.copies([randn(40), randn(12)])
    want, compiled = flat - 2 * (data[:10] * data[2:]).repeat(4), native.compile(step)
    for _ in range(2):
        compiled(list(map(parameter, flat.chunk(4))), own_storage(data[:10]), data[2:])
    torch.testing.assert_close(flat, want)


def test_the_search_finds_exactly_the_pairs_that_overlap():
    """One finder serves all calls, so its kept order goes stale by a little and by a lot."""
    draw, flat, count = random.Random(0), torch.zeros(4000), 60
    mutated = [draw.random() < 0.3 for _ in range(count)]
    find = loader.overlap_finder(bytes(mutated))

    def piece():
        start = draw.randrange(3800)
        return range(start, start + draw.choice([0, 1, 5, 100]), draw.choice([1, 3]))

    pieces = [piece() for _ in range(count)]
    for changes in (0, 1, 3, count, 0, count):
        for k in draw.sample(range(count), changes):
            pieces[k] = piece()
        found = find(tuple(flat[r.start : r.stop : r.step] for r in pieces))
        want = [
            (j, k)
            for (j, a), (k, b) in itertools.combinations(enumerate(pieces), 2)
            if a and b and a[0] <= b[-1] and b[0] <= a[-1] and (mutated[j] or mutated[k])
        ]
        assert want and sorted(tuple(sorted(pair)) for pair in found) == want


def shifted(x):
    x[1:] = x[:-1]


def doubled(x):
    x[1:] += x[:-1]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[1:].add_(x[:-1]),
        lambda x: (y := x * 2).mul_(y.t()),
        lambda x: torch.neg(x[:-1], out=x[1:]),
        lambda x: x.index_add_(0, torch.arange(x.shape[0]), x),
        lambda x: x[0].expand(3, -1).add_(1),
        shifted,
        doubled,
    ],
)
def test_an_op_may_not_write_over_its_operand_where_eager_refuses_that(cpu, fn, dynamic):
    for each in (fn, cpu.compile(fn, dynamic=dynamic)):
        with pytest.raises(RuntimeError, match="single memory location"):
            each(randn(4, 4))


def test_it_may_where_eager_allows_it(cpu):
    def fn(x):
        x[1] = x[0]
        x[:, 2] += x[:, 3]
        x.mul_(x)
        x[:2].add_(x[2:])
        return torch.add(x, 1, out=x) * 2

    cpu.matches_eager(fn, randn(4, 4))
