"""A package gives eager's results, for all that was declared and for nothing else."""

import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from harness import randn
from packaging_models import (
    Function,
    Tagger,
    assert_same,
    export,
    export_tagger,
    loaded,
    tagger_inputs,
)
from torch import nn
from torch.export import Dim

import braze
from braze import cli
from braze.errors import InputError, OptionError, Unstorable

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(scope="module", params=["cpu", GPU])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def tagger(device, tmp_path_factory):
    """The module, and the path of its package."""
    torch.manual_seed(0)
    module = Tagger().to(device)
    path = tmp_path_factory.mktemp("tagger") / "tagger.braze"
    return module, braze.package(export_tagger(module, device), path)


@pytest.mark.parametrize("shape", [(2, 5), (1, 3), (32, 64), (7, 301)])
def test_every_size_in_range_gives_eagers_structure_and_values(tagger, device, shape):
    module, path = tagger
    args, kwargs = tagger_inputs(*shape, device)
    model = braze.load(path)
    assert_same(model, module, *args, **kwargs)
    result = model(*args, **kwargs)
    assert list(result) == ["chances", "top", "loss"]
    assert result["top"]._fields == ("best", "positions")


def test_other_strides_offsets_and_modes_are_accepted(tagger, device):
    module, path = tagger
    model, ((ids,), _) = braze.load(path), tagger_inputs(6, 4, device)
    memory = torch.rand(60, device=device) + 0.5
    for mask in (
        memory[:24].view(6, 4).t(),
        memory[1:25].view(4, 6),
        memory[:6].expand(4, 6),
        memory[:48:2].view(4, 6),
        memory[:24].view(4, 6).clone().requires_grad_(),
        memory[:24].view(4, 6)._neg_view(),
    ):
        assert_same(model, module, ids.t(), mask=mask)
    want = module(ids.t(), mask=mask)
    with torch.autocast(device), torch.inference_mode():
        got = model(ids.t(), mask=mask)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda ids, mask: (ids.int(), mask),
            r"ids has the dtype torch.int32, but must be int64\[",
        ),
        (lambda ids, mask: (ids, mask.to("meta")), "mask is on meta, but must be float32"),
        (lambda ids, mask: (ids[0], mask), r"ids has the shape \[5\], but must be int64\[s0, s1\]"),
        (lambda ids, mask: (ids, 1.5), "mask is a float, but must be"),
        (lambda ids, mask: (ids, mask.to_sparse()), "mask is a Tensor that is not plain"),
        (lambda ids, mask: (ids[:, :2], mask), "dimension 1 of ids is 2, but must be at least 3"),
        (lambda ids, mask: (ids[:0], mask[:0]), "dimension 0 of ids is 0, .* from 1 to 32"),
        (lambda ids, mask: (ids.repeat(17, 1), mask), "dimension 0 of ids is 34, .* from 1 to 32"),
        (lambda ids, mask: (ids, mask[:, :4]), "of mask is 4, but must be 5, since .* of ids is 5"),
    ],
)
def test_a_bad_input_is_named_with_what_is_allowed(tagger, device, spoil, message):
    (ids,), kwargs = tagger_inputs(2, 5, device)
    ids, mask = spoil(ids, kwargs["mask"])
    with pytest.raises(InputError, match=message):
        braze.load(tagger[1])(ids, mask=mask)


def test_another_structure_is_answered_with_the_right_one(tagger, device):
    model, ((ids,), kwargs) = braze.load(tagger[1]), tagger_inputs(2, 5, device)
    for args, named in [((ids, kwargs["mask"]), {}), ((ids,), {"musk": ids}), ((), kwargs)]:
        with pytest.raises(InputError, match=r"exported to take \(ids, mask=mask\)"):
            model(*args, **named)


def test_threads_and_streams_share_one_model(tagger, device):
    module, path = tagger
    model = braze.load(path)
    calls = [tagger_inputs(1 + k, 40 - k, device) for k in range(8)]
    wanted = [module(*args, **kwargs)["chances"].cpu() for args, kwargs in calls]

    def serve(k):
        args, kwargs = calls[k]
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            results = [model(*args, **kwargs)["chances"] for _ in range(40)]
            for result in results:
                torch.testing.assert_close(result.cpu(), wanted[k])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(serve, range(8)))


def test_the_weights_are_safetensors_under_their_own_names(tagger):
    module, path = tagger
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        stored = safetensors.torch.load(archive.read("weights.safetensors"))
    assert len(stored) == 5  # the tied pair is stored once
    for name, tensor in stored.items():
        assert torch.equal(tensor, {**module.state_dict(), "scale": module.scale}[name].cpu())
    torch.testing.assert_close(braze.load(path).state_dict(), dict(module.state_dict()))


def test_weights_can_be_left_out_and_replaced(tagger, device, tmp_path):
    module, other = tagger[0], Tagger().to(device)
    model = loaded(export_tagger(module, device), tmp_path, weights=False)
    args, kwargs = tagger_inputs(3, 4, device)
    with pytest.raises(InputError, match=r"lacks \S+ and 3 more. Give it weights"):
        model(*args, **kwargs)
    for source in (module, other):
        model.load_state_dict({name: x.cpu() for name, x in source.state_dict().items()})
        assert_same(model, source, *args, **kwargs)

    state = module.state_dict()
    for spoiled, message in [
        (
            state | {"head.bias": torch.ones(12)},
            r"head.bias is .*\[12\], but must be float32\[11\]",
        ),
        (state | {"head.bias": state["head.bias"].half()}, "head.bias is torch.float16"),
        (state | {"tail.bias": torch.ones(1)}, "no weight named tail.bias"),
        ({"head.bias": state["head.bias"]}, r"state dict lacks \S+ and 3 more"),
    ]:
        with pytest.raises(InputError, match=message):
            model.load_state_dict(spoiled)
        assert_same(model, other, *args, **kwargs)
    nn.init.normal_(other.norm.weight)
    model.load_state_dict({"norm.weight": other.norm.weight}, strict=False)
    assert_same(model, other, *args, **kwargs)


def test_a_call_sees_one_whole_set_of_weights_while_they_are_replaced(tagger, device):
    modules, model = [tagger[0], Tagger().to(device)], braze.load(tagger[1])
    args, kwargs = tagger_inputs(8, 50, device)
    wanted = [module(*args, **kwargs)["chances"].cpu() for module in modules]

    def serve():
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return [model(*args, **kwargs)["chances"].cpu() for _ in range(200)]

    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(serve)
        for turn in range(200):
            model.load_state_dict(modules[turn % 2].state_dict())
    for result in results.result():
        assert any(torch.allclose(result, want, atol=1e-5) for want in wanted)


def test_inspect_says_what_is_inside(tagger, device, capsys):
    assert cli.main(["inspect", str(tagger[1]), "--weights"]) == 0
    printed = capsys.readouterr().out
    for line in (
        f"format 1, for {device}",
        "Takes: (ids, mask=mask)",
        "ids: int64[s0, s1]",
        "s0 is from 1 to 32",
        "s1 is at least 3",
        "'top': Scores(float32[s0, s1, 2]",
        "norm.bias: float32[8]",
    ):
        assert line in printed
    assert ("1 x aten.topk.default" in printed) == ("for cpu" in printed)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, log):
        self.total += x
        log[0] = self.total
        return self.total * 2


@pytest.mark.parametrize("decomposed", [False, True])
def test_buffers_and_inputs_are_mutated_as_in_eager(tmp_path, decomposed):
    module = Counter()
    program = torch.export.export(Counter(), (randn(3), torch.zeros(2, 3)))
    model = loaded(program.run_decompositions() if decomposed else program, tmp_path)
    for make in (lambda: torch.ones(2, 3), lambda: torch.ones(3, 2).t()):
        x, mine, eagers = randn(3), make(), make()
        torch.testing.assert_close(model(x, mine), module(x, eagers))
        torch.testing.assert_close((mine, model.state_dict()["total"]), (eagers, module.total))
    with pytest.raises(InputError, match="share memory"):
        model(model.state_dict()["total"], torch.zeros(2, 3))
    log = torch.zeros(2, 3)
    for x in (log[0], log[1], log.view(-1)[::2]):  # the last two would be copied
        with pytest.raises(InputError, match="share memory"):
            model(x, log)


def test_derived_sizes_numbers_and_constants(tmp_path):
    def fn(x, y, n, word):
        return x.view(-1, 2).sum(1) + y[1:] * n, x.shape[0] + n, word

    half = Dim("half", max=50)
    dynamic = [{0: 2 * half}, {0: half + 1}, Dim.DYNAMIC, None]
    model = loaded(export(fn, randn(8), randn(5), 7, "a", dynamic=dynamic), tmp_path)
    x, y = randn(20), randn(11)
    *numbers, word = model(x, y, 3, "a")
    torch.testing.assert_close(numbers, fn(x, y, 3, "a")[:2])
    assert word == "a"
    with pytest.raises(InputError, match="is 7, but must be from 2 to 100, in steps of 2"):
        model(randn(7), y, 3, "a")
    with pytest.raises(InputError, match="got 'b' where it has 'a'"):
        model(x, y, 3, "b")


@pytest.mark.filterwarnings("error:An op narrows")
@pytest.mark.parametrize("saved", [False, True])
def test_what_export_assumed_of_the_sizes_is_checked(tmp_path, saved):
    def fn(x, y):
        return x.flatten() + y if x.shape[0] % 3 == 0 else y

    dynamic = [{0: Dim.AUTO, 1: Dim.AUTO}, {0: Dim.AUTO}]
    program = export(fn, randn(6, 4), randn(24), dynamic=dynamic)
    if saved:
        torch.export.save(program, tmp_path / "saved.pt2")
        program = torch.export.load(tmp_path / "saved.pt2")
    model = loaded(program, tmp_path)
    assert_same(model, fn, randn(9, 1), randn(9))
    with pytest.raises(RuntimeError, match=r"must satisfy .*xs_0.shape\[0\], 3"):
        model(randn(4, 2), randn(8))
    with pytest.raises(RuntimeError, match=r"must satisfy .*xs_1.shape\[0\]"):
        model(randn(3, 2), randn(7))


def test_what_export_left_to_assertions_is_checked(tmp_path):
    def fn(x):
        return x * 2 if x.shape[0] % 3 == 0 else x

    settings = {"prefer_deferred_runtime_asserts_over_guards": True}
    shapes = (({0: Dim.AUTO},),)
    program = torch.export.export(Function(fn), (randn(6),), dynamic_shapes=shapes, **settings)
    model = loaded(program, tmp_path)
    assert_same(model, fn, randn(9))
    with pytest.raises(RuntimeError, match=r"Mod\(.*, 3\)"):
        model(randn(4))


def test_sizes_of_0_and_1_work_if_they_were_declared(device, tmp_path):
    def fn(x):
        return (x.t().reshape(-1) * 2).cumsum(0), x.sum(0), x.softmax(0)

    x = randn(4, 3).to(device)
    model = loaded(export(fn, x, dynamic=[{0: Dim.AUTO}]), tmp_path)
    assert_same(model, fn, x[:1])
    model = loaded(export(fn, x, dynamic=[{0: Dim("n")}]), tmp_path)
    for n in (0, 1, 2):
        assert_same(model, fn, x[:n])
    model = loaded(export(torch.sin, x, dynamic=[{0: Dim("n", min=2)}]), tmp_path)
    with pytest.raises(InputError, match="at least 2"):
        model(x[:1])


def test_no_library_narrows_the_range_to_the_examples(device, tmp_path):
    """Convolution picks its library by the batch, and attention pads its mask by the length."""

    def fn(x, w, q, mask):
        return F.conv2d(x, w), F.scaled_dot_product_attention(q, q, q, mask)

    def inputs(n):
        x = randn(n, 3, 6, 6).contiguous(memory_format=torch.channels_last)
        tensors = x, randn(4, 3, 1, 1), randn(2, 2, n, 16), randn(2, 1, n, n)
        return [tensor.to(device) for tensor in tensors]

    n = Dim.DYNAMIC(min=1, max=100)  # export cannot prove what a named `Dim` needs on a GPU
    program = export(fn, *inputs(8), dynamic=[{0: n}, None, {2: n}, {2: n, 3: n}])
    model = loaded(program, tmp_path)
    for args in map(inputs, (1, 8, 37)):
        torch.testing.assert_close(model(*args), fn(*args), rtol=1e-4, atol=1e-4)


def test_branches_sizes_from_data_and_effects(device, tmp_path):
    def fn(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return y[y > 0.5] * 2, torch.linalg.inv(x + 9 * torch.eye(3, device=x.device))

    x = randn(3, 3).to(device)
    for program in (export(fn, x), export(fn, x).run_decompositions({})):
        model = loaded(program, tmp_path)
        assert_same(model, fn, x)
        assert_same(model, fn, -x)


def test_an_index_out_of_range_raises_as_in_eager(tmp_path):
    model = loaded(export(F.embedding, torch.arange(3), randn(5, 2)), tmp_path)
    with pytest.raises(IndexError):
        model(torch.tensor([0, 5, 1]), randn(5, 2))


@dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name="tests.Pair")


def test_a_registered_class_keeps_its_type(tmp_path):
    given = Pair(randn(2), randn(2))
    got = loaded(export(lambda p: Pair(p.right + 1, p.left), given), tmp_path)(given)
    assert type(got) is Pair
    torch.testing.assert_close((got.left, got.right), (given.right + 1, given.left))


def test_size_hints_on_the_example_reach_the_choice_of_products(device, tmp_path):
    problems = []

    def provider(problem, device, options):
        problems.append(problem.m)
        return braze.matmul.standard_choices(problem, device, options)

    def fn(x, w):
        return (x @ w).relu()

    x, w = randn(8, 64).to(device), randn(64, 32).to(device)
    braze.size_hints(x, 0, [1, 700])
    program = export(fn, x, w, dynamic=[{0: Dim("n", min=1)}, None])
    model = loaded(program, tmp_path, options={"matmul_provider": provider})
    assert set(problems) == {1, 700}
    for rows in (1, 40, 700):
        x = randn(rows, 64).to(device)
        torch.testing.assert_close(model(x, w), fn(x, w), rtol=1e-4, atol=1e-4)


def tuned_rows(fn, example, dims, folder):
    """The model, and the rows of the problems that its product was chosen for."""
    rows = set()

    def provider(problem, device, options):
        rows.add(problem.m)
        return braze.matmul.standard_choices(problem, device, options)

    program = export(fn, example, randn(16, 8), dynamic=[dims, None])
    return loaded(program, folder, options={"matmul_provider": provider}), sorted(rows)


@pytest.mark.parametrize(
    ("high", "wanted"), [(1000, [1, 8, 10, 100, 1000]), (None, [1, 8, 16, 256, 4096])]
)
def test_products_are_tuned_across_a_declared_range(tmp_path, high, wanted):
    model, rows = tuned_rows(torch.mm, randn(8, 16), {0: Dim("n", min=1, max=high)}, tmp_path)
    assert rows == wanted
    for n in (1, 30, 1000):
        assert_same(model, torch.mm, randn(n, 16), randn(16, 8))


@pytest.mark.parametrize("hints", [None, range(2, 22)])
def test_many_ranges_are_tuned_within_the_limits(tmp_path, hints):
    example = randn(2, 3, 4, 5, 16)
    if hints:
        braze.size_hints(example, 0, hints)
    dims = dict.fromkeys(range(4), Dim.DYNAMIC(max=10**4))
    model, rows = tuned_rows(torch.matmul, example, dims, tmp_path)
    assert 1 < len(rows) <= 64 and rows[-1] <= 2**16
    assert_same(model, torch.matmul, randn(3, 1, 7, 2, 16), randn(16, 8))


def test_max_autotune_times_what_this_machine_can_run(device, tmp_path, monkeypatch):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path / "cache"))
    x, w = randn(64, 300).to(device), randn(300, 32).to(device)

    def fn(x, w):
        return x.sum(0), x @ w

    program = export(fn, x, w, dynamic=[{0: Dim("n", max=999)}, None])
    model = loaded(program, tmp_path, mode="max-autotune")
    for rows in (x, x[:7]):
        torch.testing.assert_close(model(rows, w), fn(rows, w), rtol=1e-4, atol=1e-4)
    assert list((tmp_path / "cache").rglob("*.choice"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"archs": ["sm_90"]}, "For a model on cpu it is a list of some of"),
        ({"archs": "baseline"}, "it is a list"),
        ({"archs": []}, "it is a list"),
        ({"name": "x"}, "standalone=True"),
        ({"standalone": True, "name": "9 lives"}, "must be a C identifier"),
        ({"mode": "fastest"}, "no mode"),
    ],
)
def test_a_bad_setting_writes_nothing(tmp_path, settings, message):
    with pytest.raises(OptionError, match=message):
        braze.package(export(torch.sin, randn(3)), tmp_path / "model", **settings)
    assert not list(tmp_path.iterdir())


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    program = export(torch.sin, randn(3))
    with pytest.raises(FileNotFoundError, match=f"no folder {tmp_path}/absent to"):
        braze.package(program, tmp_path / "absent/model")
    with pytest.raises(IsADirectoryError, match="standalone=True"):
        braze.package(program, tmp_path)


def test_an_example_that_export_misreads_gets_a_warning(tmp_path):
    x = randn(3)
    with pytest.warns(UserWarning, match="one tensor as two inputs"):
        braze.package(export(torch.sub, x, x), tmp_path / "model")


def test_only_an_exported_program_with_data_is_taken(tmp_path):
    with pytest.raises(InputError, match=r"result of torch\.export\.export, not a Linear"):
        braze.package(nn.Linear(2, 2), tmp_path / "model")
    program = torch.export.export(nn.Linear(2, 2), (randn(3, 2),))
    program.state_dict["bias"] = nn.Parameter(torch.empty(2, device="meta"))
    with pytest.raises(Unstorable, match="bias has no data"):
        braze.package(program, tmp_path / "model")


def test_masked_attention_may_have_no_keys(tmp_path):
    def inputs(keys):
        return randn(1, 2, 5, 16), randn(1, 2, keys, 16), torch.ones(5, keys).bool()

    model = Function(lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask))
    keys = Dim("keys", min=0)
    program = torch.export.export(
        model, inputs(300), dynamic_shapes=((None, {2: keys}, {1: keys}),)
    )
    package = braze.load(braze.package(program, tmp_path / "model.braze"))
    assert torch.equal(package(*inputs(0)), torch.zeros(1, 2, 5, 16))


@pytest.mark.parametrize("sized_by_data", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_eager_random_also_makes_the_draws_that_are_not_used(tmp_path, sized_by_data):
    def fn(x):
        torch.rand_like(x)
        return torch.rand_like(x) * (x.nonzero().sum() if sized_by_data else x)

    x, seen = torch.ones(67), []
    program = torch.export.export(Function(fn), (x,))
    path = braze.package(program, tmp_path / "draws.braze", options={"eager_random": True})
    for run in (fn, braze.load(path)):
        torch.manual_seed(3)
        seen.append((run(x), torch.rand(3)))
    torch.testing.assert_close(*seen)
