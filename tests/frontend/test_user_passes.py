"""The user's graph passes, and `replace_pattern`."""

import operator

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

import braze
from braze import cold
from braze.errors import OptionError
from braze.options import PASSES

aten = torch.ops.aten

SLOW = pytest.mark.slow


def calls(graph, target):
    return graph.find_nodes(op="call_function", target=target)


def swapping(old, new):
    def swap(graph):
        for node in calls(graph, old):
            node.target = new

    return swap


def wave(x):
    return torch.sin(x).view(-1) * 2


def other_wave(x):
    return torch.tanh(x).view(-1) * 2


TO_TANH = swapping(aten.sin.default, aten.tanh.default)
BY_STAGE = dict(zip(PASSES, [swapping(torch.sin, torch.tanh), TO_TANH, TO_TANH], strict=True))


@pytest.mark.parametrize("dynamic", [False, True], ids=["recorded", "AOTAutograd"])
@pytest.mark.parametrize("stage", PASSES)
def test_each_tracer_runs_each_stage(cpu, stage, dynamic):
    compiled = cpu.compile(wave, options={stage: [BY_STAGE[stage]]}, dynamic=dynamic)
    cpu.agree(compiled, other_wave, (randn(4, 6),))


@pytest.mark.parametrize("mutates", [False, True], ids=["recorded", "AOTAutograd"])
def test_a_package_runs_each_stage(tmp_path, mutates):
    class Model(torch.nn.Module):
        def forward(self, x):
            if mutates:
                x[0].zero_()
            return x.sin().cos().exp()

    swaps = [(aten.sin, aten.tanh), (aten.cos, aten.neg), (aten.exp, aten.sigmoid)]
    options = {k: swapping(a.default, b.default) for k, (a, b) in zip(PASSES, swaps, strict=True)}
    program = torch.export.export(
        Model(), (randn(4, 6),), dynamic_shapes=[{0: torch.export.Dim("n")}]
    )
    model = braze.load(braze.package(program, tmp_path / "model.braze", options=options))
    got = model(x := randn(5, 6))
    torch.testing.assert_close(got, x.tanh().neg().sigmoid())
    assert calls(program.graph, aten.sin.default)


def test_training_shows_the_joint_graph_and_then_its_halves(cpu):
    seen = []

    def note(graph, is_inference):
        seen.append((is_inference, *(len(calls(graph, x.default)) for x in (aten.sin, aten.cos))))

    with config.patch(joint_custom_post_pass=note, post_grad_custom_post_pass=note):
        cpu.matches_eager(wave, randn(4, 6, grad=True))
    assert seen == [(False, 1, 1), (False, 1, 0), (False, 0, 1)]


@SLOW
def test_a_pass_reaches_subgraphs(cpu):
    def branch(fn):
        return lambda x: torch.cond(x.sum() < 100, fn, lambda x: x.view(-1) + 1, (x,))

    compiled = cpu.compile(branch(wave), options={"post_grad_passes": [TO_TANH]})
    cpu.agree(compiled, branch(other_wave), (randn(4, 6),))


def instead_of_sin(build):
    def rewrite(graph):
        for node in calls(graph, aten.sin.default):
            with graph.inserting_before(node):
                node.replace_all_uses_with(build(graph, node.args[0]))

    return rewrite


def calling(function):
    return instead_of_sin(lambda graph, x: graph.call_function(function, (x,)))


def by_size(graph, x):
    size = graph.call_function(aten.sym_size.int, (x, 0))
    return graph.call_function(aten.add, (x, graph.call_function(operator.mul, (size, 2))))


def second_result(graph, x):
    return graph.call_function(operator.getitem, (graph.call_function(aten.frexp, (x,)), 0))


INSERTED = {
    "other strides": lambda x: x.t().contiguous().t().cos(),
    "an offset": lambda x: torch.cat([x, x + 1])[x.shape[0] :],
    "a constant": lambda x: x * torch.tensor([1.0, 2, 3, 4, 5, 6]),
    "mutation within": lambda x: x.cos().mul_(3),
    "a size from data": lambda x: x + x.nonzero().sum(),
}
BUILT = {
    **{name: (calling(fn), fn) for name, fn in INSERTED.items()},
    "a method": (instead_of_sin(lambda graph, x: graph.call_method("cos", (x,))), torch.cos),
    "sizes": (instead_of_sin(by_size), lambda x: x + x.shape[0] * 2),
    "two results": (instead_of_sin(second_result), lambda x: x.frexp()[0]),
}


@SLOW
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", BUILT)
def test_a_pass_may_insert_any_torch_call_with_no_metadata(cpu, name, dynamic):
    rewrite, fn = BUILT[name]
    compiled = cpu.compile(
        lambda x: (y := x.sin(), y.view(-1)[3:] * 2),
        options={"joint_passes": rewrite},
        dynamic=dynamic,
    )
    got, want = compiled(x := randn(4, 6)), fn(x).contiguous()
    torch.testing.assert_close(got, (want, want.view(-1)[3:] * 2))
    assert got[0].is_contiguous()


def test_a_saved_tensor_keeps_the_layout_that_the_backward_expects(cpu):
    rewrite = calling(lambda x: x.t().contiguous().sin().t())
    options = {"post_grad_passes": [rewrite]}
    cpu.matches_eager(
        lambda x, w: x.sin() @ w, randn(4, 6), randn(6, 3, grad=True), options=options
    )


def misplace(graph):
    graph.output_node().prepend(*calls(graph, aten.sin.default))


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (calling(torch.sin_), "graph pass rewrite, .* writes to an operand"),
        (calling(lambda x: x.double()), "the results were .*float32.*, and are now .*float64"),
        (calling(lambda x: x if x.sum() > 0 else -x), "cannot compile its node"),
        (misplace, "graph pass misplace, its graph is not valid"),
        (lambda graph: torch.fx.Graph(), "must edit the one that it is given"),
        (lambda graph: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_broken_pass_is_an_error(cpu, rewrite, message):
    with pytest.raises(Exception, match=message):
        cpu.compile(wave, options={"post_grad_passes": [rewrite]}, fullgraph=False)(randn(4, 6))


class Swap:
    def __init__(self, op, uuid):
        self.op, self.uuid = op, lambda: uuid

    def __call__(self, graph):
        swapping(aten.sin.default, self.op)(graph)


def test_a_pass_is_in_the_cache_key_or_turns_the_cache_off(cpu, tmp_path, monkeypatch, log):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    cold_starts, original = [], cold.compile_module
    monkeypatch.setattr(
        cold, "compile_module", lambda *a, **k: cold_starts.append(1) or original(*a, **k)
    )

    def is_cold(op, **options):
        torch._dynamo.reset()
        cold_starts.clear()
        cpu.agree(cpu.compile(lambda x: x.sin(), options=options), op, (randn(4),))
        return bool(cold_starts)

    assert is_cold(torch.sin)
    for uuid in (None, lambda: "which does not pickle"):
        for op in (aten.cos, aten.tanh):
            assert is_cold(op, joint_passes=[Swap(op, uuid)])
    assert "the graph pass Swap has no uuid" in log.getvalue()
    assert is_cold(aten.cos, joint_passes=[Swap(aten.cos, 1)])
    assert is_cold(aten.tanh, joint_passes=[Swap(aten.tanh, 2)])
    assert not is_cold(aten.cos, joint_passes=[Swap(aten.cos, 1)])
    assert is_cold(torch.sin, pre_grad_passes=[Swap(aten.cos, 1)])
    with config.patch(post_grad_custom_post_pass=TO_TANH):
        assert is_cold(torch.tanh)
    assert not is_cold(torch.sin)


@SLOW
def test_a_stored_backward_is_compiled_again_without_running_passes_twice(
    cpu, tmp_path, monkeypatch
):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    double = swapping(aten.cos.default, lambda x: x.cos() * 2)
    double.uuid = lambda: 1
    for used in (slice(None), slice(1)):
        torch._dynamo.reset()
        compiled = cpu.compile(lambda x: (x.sin(), x + 1), options={"post_grad_passes": [double]})
        x = randn(4, grad=True)
        sum(compiled(x)[used]).sum().backward()
    torch.testing.assert_close(x.grad, x.cos() * 2)


def norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


@torch.library.custom_op("user_passes::norm", mutates_args=["out"])
def norm_into(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(norm(x, weight))
    KERNEL_CALLS.append(x.shape)


KERNEL_CALLS = []


def kernel(x, weight):
    norm_into(x, weight, out := torch.empty_like(x))
    return out


def matches(cpu, pattern, replacement, examples, fn, *args, **settings):
    """How often the kernel runs, in a compiled function that agrees with eager."""
    KERNEL_CALLS.clear()
    options = {"joint_passes": [braze.replace_pattern(pattern, replacement, examples)]}
    cpu.matches_eager(fn, *args, options=options, fallbacks=None, **settings)
    return len(KERNEL_CALLS)


def layers(x, weight):
    other = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2) * weight
    return norm(norm(x, weight), weight) + other + norm(x * 2, x)


@pytest.mark.parametrize(
    ("grad", "dynamic"), [(False, False), (True, False), pytest.param(True, True, marks=SLOW)]
)
def test_a_pattern_matches_any_sizes_but_only_its_own_constants_and_ranks(cpu, grad, dynamic):
    args = randn(3, 5, 8, grad=grad), randn(8, grad=grad)
    examples = randn(2, 2, 4), randn(4)
    assert matches(cpu, norm, kernel, examples, layers, *args, dynamic=dynamic) == 2


def add_and_norm(x, residual, weight):
    total = x + residual
    return norm(total, weight), total


def test_a_pattern_may_have_several_results(cpu):
    def fused(x, residual, weight):
        return kernel(residual + x, weight), residual + x

    def block(x, residual, weight):
        total = x + residual
        early = total.sin()
        return early, norm(total, weight) * total

    args = randn(4, 8), randn(4, 8), randn(8)
    with torch.inference_mode():
        assert matches(cpu, add_and_norm, fused, args, block, *args) == 1


def projected(x, w, weight):
    return norm(F.linear(x, w).log_softmax(-1), weight)


@SLOW
@pytest.mark.parametrize(
    ("wrap", "grad", "dynamic"),
    [
        (lambda fn, *a: fn(*a), False, False),
        (lambda fn, *a: fn(*a), True, True),
        (lambda *a: checkpoint(*a, use_reentrant=False), True, False),
    ],
)
def test_a_pattern_may_hold_composite_ops(cpu, wrap, grad, dynamic):
    def fused(x, w, weight):
        return kernel(F.linear(x, w).log_softmax(-1), weight)

    examples = randn(2, 3, 4), randn(5, 4), randn(5)
    args = randn(3, 7, 8, grad=grad), randn(6, 8, grad=grad), randn(6)
    assert matches(
        cpu, projected, fused, examples, lambda *a: wrap(projected, *a), *args, dynamic=dynamic
    )


def test_an_argument_that_occurs_twice_matches_only_one_tensor(cpu):
    gate = braze.replace_pattern(lambda x: x * x.sigmoid(), torch.zeros_like, [randn(2)])
    compiled = cpu.compile(
        lambda x, y: (x * x.sigmoid(), y * x.sigmoid()), options={"joint_passes": gate}
    )
    cpu.agree(compiled, lambda x, y: (x * 0, y * x.sigmoid()), (randn(4), randn(4)))


@pytest.mark.parametrize(
    ("pattern", "examples", "message"),
    [
        (torch.sin, randn(2), "a list of tensors"),
        (lambda x, y: x.sin(), [randn(2), randn(2)], "from all its arguments"),
        (lambda x: (x.sin(), x.cos()), [randn(2)], "and other results"),
        (lambda x: x, [randn(2)], "must compute"),
        (lambda x: 3, [randn(2)], "must compute"),
        (lambda x: x * torch.tensor([1, 2]), [randn(2)], "Make it an argument"),
        (F.dropout, [randn(2)], "random numbers"),
        (torch.sin_, [randn(2)], "writes to an operand"),
    ],
)
def test_a_bad_pattern_is_refused_at_once(pattern, examples, message):
    with pytest.raises(OptionError, match=message):
        braze.replace_pattern(pattern, pattern, examples)


@pytest.mark.parametrize(
    ("stage", "message"),
    [("joint_passes", r"gives torch.float32\[\], not"), ("pre_grad_passes", "cannot be in")],
)
def test_a_bad_use_of_a_pattern_is_an_error(cpu, stage, message):
    options = {stage: [braze.replace_pattern(torch.sin, torch.sum, [randn(2, 2)])]}
    with pytest.raises(Exception, match=message):
        cpu.compile(wave, options=options)(randn(4, 6))
