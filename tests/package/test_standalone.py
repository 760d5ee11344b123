"""A standalone project builds with CMake, and runs with no Python."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from harness import randn
from packaging_models import Tagger, export, export_tagger, tagger_inputs
from standalone_projects import assert_printed, build, labelled_lines, run
from torch.export import Dim

import braze
from braze.errors import OptionError, Unstorable
from braze.frontend.corrections.strides import WITH_EAGERS_STRIDES

DRIVER = Path(__file__).with_name("standalone_driver.c")

BOTH = """
cmake_minimum_required(VERSION 3.18)
project(both C)
set(TAGGER_LINK_WEIGHTS ON CACHE BOOL "")
add_subdirectory(tagger)
add_subdirectory(Odd-Ops.v2)
add_executable(driver standalone_driver.c)
target_link_libraries(driver tagger odd_ops)
"""


LIBRARY = torch.library.Library("standalone_tests", "FRAGMENT")
LIBRARY.define("shift(Tensor x) -> Tensor")
LIBRARY.impl(  # export keeps it whole, so its tensor becomes a constant of the Program
    "shift",
    lambda x: x + torch.tensor([1.0, 2, 3, 4], device=x.device),
    "CompositeImplicitAutograd",
)


class OddOps(torch.nn.Module):
    """Ops for the dispatcher, a branch, a size from data, a mutation and numbers."""

    def __init__(self):
        super().__init__()
        self.filter = torch.nn.Conv2d(2, 3, 1).to(memory_format=torch.channels_last)

    def forward(self, x, total, row):
        total += torch.ops.standalone_tests.shift(x).sum(0)
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        pixels = self.filter(x.view(-1, 2, 1, 2)) * torch.tensor([1.0, -2.0], device=x.device)
        low = y.kthvalue(2, 1)[0] + torch.linalg.qr(x.t() @ x, "r")[1].abs().sum()
        ranks = torch.searchsorted(x.flatten().sort(stable=True)[0], x, side="right")
        padded = F.pad(x[None], (1, 1), "circular") + x.logcumsumexp(1).mv(total).sum()
        found = torch.isin(x.t(), x[row]) + sum(torch.unbind_copy(x.t(), 0))
        return y[y > 0.5], pixels, low, ranks, padded, found, x.shape[0] * row


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def built(request, tmp_path_factory):
    """The folder in which two models were built into one program, and their modules."""
    torch.manual_seed(0)
    device, folder = request.param, tmp_path_factory.mktemp("with space")
    tagger, odd = Tagger().to(device), OddOps().to(device)
    braze.package(export_tagger(tagger, device), folder / "tagger", standalone=True)
    inputs = randn(3, 4).to(device), torch.zeros(4, device=device), 2
    shapes = {0: Dim("n", min=2, max=9)}, None, Dim.DYNAMIC
    program = torch.export.export(odd, inputs, dynamic_shapes=shapes)
    with pytest.MonkeyPatch.context() as patch:  # so that the host has strides to repair
        patch.delitem(WITH_EAGERS_STRIDES, torch.ops.aten.isin.Tensor_Tensor)
        one = ["sm_80" if device == "cuda" else "baseline"]
        braze.package(program, folder / "Odd-Ops.v2", standalone=True, archs=one)
    (folder / "CMakeLists.txt").write_text(BOTH)
    shutil.copy(DRIVER, folder)
    build(folder)
    return folder, tagger.cpu(), odd.cpu()


@pytest.fixture(scope="module")
def printed(built):
    """The driver's lines, by their labels."""
    return labelled_lines(built[0] / "build/driver", built[0] / "Odd-Ops.v2/odd_ops.safetensors")


def test_two_models_in_one_program_give_eagers_results(built, printed):
    _, tagger, odd = built
    ids = (torch.arange(12) * 5 % 11).view(3, 4)
    mask = (1 + torch.arange(12) / 8).view(4, 3).t()
    result = tagger(ids, mask=mask)
    for k, tensor in enumerate([result["chances"], *result["top"]]):
        assert_printed(printed[f"tagger {k}"], tensor)
    for sign in (1, -1):
        x, total = sign * (torch.arange(20) * 7 % 11 / 4 - 1).view(5, 4), torch.ones(4)
        for k, tensor in enumerate(odd(x, total, 3)):
            assert_printed(printed[f"odd {sign} {k}"], tensor)
        assert_printed(printed[f"total {sign}"], total)


def test_threads_and_streams_share_one_model(printed):
    assert printed["threads that differ"] == "threads that differ: 0"


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("dtype", "ids has the dtype 3, but must be int64[s0, s1]"),
        ("device", "ids is on device 7, but must be"),
        ("rank", "ids has the rank 1, but must be"),
        ("range", "dimension 0 of ids is 33, but must be from 1 to 32"),
        ("agreement", "dimension 1 of mask is 4, but must be 3"),
        ("no data", "ids has no data"),
        ("overlap", "total and x share memory"),
        ("no weights", "not linked in"),
    ],
)
def test_a_bad_input_is_named_with_what_is_allowed(printed, label, message):
    assert message in printed[label]


def test_a_number_out_of_range_is_refused(printed):
    """Whether export assumes the bound, or leaves it to the op, depends on torch's version."""
    assert "must satisfy row < x.shape[0]" in printed["row"] or "index 5 out of" in printed["row"]


def test_the_example_runs_on_linked_or_given_weights(built, tmp_path):
    folder, tagger, _ = built
    example, other = folder / "build/tagger/tagger_example", Tagger()
    state = {name: x.clone() for name, x in other.state_dict().items()}
    safetensors.torch.save_file(state, tmp_path / "other")
    (ids,), kwargs = tagger_inputs(2, 3)
    for module, arguments in ((tagger, ()), (other, [tmp_path / "other"])):
        first = run(example, *arguments).stdout.splitlines()[0]
        assert first.startswith("output 0, sizes 2 3 11:")
        assert_printed(first, module(ids * 0, mask=kwargs["mask"] * 0)["chances"].flatten()[:8])


def test_bad_weights_are_refused(built, tmp_path):
    example, path = built[0] / "build/tagger/tagger_example", tmp_path / "weights"
    state = {name: x.clone() for name, x in built[1].state_dict().items()}
    for content, message in [
        (safetensors.torch.save(state | {"head.bias": torch.ones(12)}), "must be float32[11]"),
        (safetensors.torch.save(state | {"head.bias": torch.ones(11).int()}), "must be float32"),
        (safetensors.torch.save({"other": torch.ones(1)}), "the weights lack"),
        (safetensors.torch.save(state)[:-1], "cut short"),
        (b"not safetensors", "not safetensors"),
    ]:
        path.write_bytes(content)
        done = run(example, path)
        assert (done.returncode, message in done.stderr) == (1, True), done.stderr


def test_it_has_several_architectures_and_does_not_link_python(built):
    folder = built[0]
    assert (
        len(list(folder.glob("tagger/tagger_[as][vm]*.c"))) >= 2 or os.uname().machine != "x86_64"
    )
    libraries = subprocess.check_output(["ldd", folder / "build/driver"], text=True)
    names = [line.split()[0] for line in libraries.splitlines()]
    assert "libtorch_cpu.so" in names and not list(folder.glob("*/runtime/*.cpp"))
    assert not [name for name in names if "python" in name]


@torch.library.custom_op("standalone_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


def test_an_op_that_needs_python_is_refused_with_the_users_line(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return double(x.sin())

    program = torch.export.export(Model(), (x := randn(3),))
    with pytest.raises(Unstorable, match=r"test_standalone.py:\d+: return double.*\n.*in Python"):
        braze.package(program, tmp_path / "model", standalone=True, archs=["baseline"])
    assert not list(tmp_path.iterdir())
    model = braze.load(braze.package(program, tmp_path / "model.braze"))
    torch.testing.assert_close(model(x), x.sin() * 2)


def test_only_brazes_own_files_are_overwritten(tmp_path):
    program, settings = export(torch.sin, randn(3)), {"standalone": True, "archs": ["baseline"]}
    braze.package(program, tmp_path / "7", **settings)
    (tmp_path / "7/notes").write_text("mine")
    braze.package(program, tmp_path / "7", **settings)
    assert (tmp_path / "7/notes").read_text() == "mine"
    assert (tmp_path / "7/model_7.h").exists()
    with pytest.raises(OptionError, match="neither an empty folder nor a project"):
        braze.package(program, tmp_path, **settings)
