"""Standalone projects with states, with ops that take a Scalar, and with mixtures of experts."""

import shutil
from pathlib import Path

import pytest
import torch
from harness import randn
from packaging_models import Function, Recurrent, export
from standalone_projects import assert_printed, build, labelled_lines, run
from torch.export import Dim

import braze
from braze.errors import Unstorable

PORTABLE = {"standalone": True, "archs": ["baseline"]}


def test_states_are_independent_and_can_be_reset(tmp_path):
    def after(calls, number):
        module = Recurrent()
        return [module(torch.full((4,), float(number))) for _ in range(calls)][-1]

    folder = tmp_path / "recurrent"
    braze.package(torch.export.export(Recurrent(), (randn(4),)), folder, **PORTABLE)
    shutil.copy(Path(__file__).with_name("states_driver.c"), folder / "recurrent_example.c")
    build(folder)
    printed = labelled_lines(folder / "build/recurrent_example", folder / "recurrent.safetensors")
    for k in range(4):
        assert_printed(printed[f"{k} thread"], after(50, k))
    for label, calls in {"shared": 201, "reset": 1, "model": 2}.items():
        assert_printed(printed[label], after(calls, 1))
    assert printed["null"] == "null: there is no state"


class Scalars(torch.nn.Module):
    """Ops that braze leaves to ATen, with each kind of number. The example gives it zeros."""

    def forward(self, zeros):
        x = zeros + torch.arange(zeros.numel()).view(-1, 4) * 5 % 7
        z = torch.complex(x, 1 - x)
        return (
            torch.histc(x, bins=4, min=0, max=7.5),
            torch.histc(x, bins=4, min=1, max=x.shape[0] * 3),
            torch.renorm(x, 2, 0, 1.5),
            torch.view_as_real(torch.add(z, z * 3, alpha=0.5) / x.shape[0]).flatten(),
            torch.view_as_real(z.masked_fill(x > 3, True).nan_to_num()).flatten(),
        )


class Experts(torch.nn.Module):
    def __init__(self, dtype):
        from transformers import MixtralConfig, MixtralForCausalLM

        super().__init__()
        sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48}
        counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
        config = MixtralConfig(**sizes, **counts, num_local_experts=4, initializer_range=0.2)
        self.model = MixtralForCausalLM(config).to(dtype).eval()

    def forward(self, zeros):
        ids = zeros.flatten().long() + torch.arange(zeros.numel()) * 7 % 50
        return (self.model(ids[None], use_cache=False).logits[0, :, 0].float(),)


@pytest.mark.slow  # torch's C++ headers take a while to compile
@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        (Scalars, 1e-4),
        (lambda: Experts(torch.float32), 1e-4),
        (lambda: Experts(torch.bfloat16), 5e-2),
    ],
    ids=["scalars", "mixtral-float32", "mixtral-bfloat16"],
)
@torch.no_grad()
def test_ops_with_scalars_give_eagers_results(tmp_path, make, tolerance):
    torch.manual_seed(0)
    module, folder, shapes = make(), tmp_path / "model", ({0: Dim.DYNAMIC(max=9)},)
    program = torch.export.export(module, (torch.zeros(3, 4),), dynamic_shapes=shapes)
    braze.package(program, folder, **PORTABLE)
    build(folder)
    printed = labelled_lines(folder / "build/model_example", folder / "model.safetensors")
    for line, want in zip(printed.values(), module(torch.zeros(2, 4)), strict=True):
        assert_printed(line, want.flatten()[:8], tolerance)


def test_a_project_gets_an_adapter_for_an_op_with_scalars(tmp_path):
    program = export(lambda x: torch.histc(x, bins=8, min=0, max=7.5), randn(30))
    folder = braze.package(program, tmp_path / "model", **PORTABLE)
    assert "(Tensor a0, int a1, int a2, float a3)" in (folder / "model_baseline.c").read_text()
    assert (folder / "runtime/scalars.cpp").exists()


def test_a_complex_scalar_is_refused_with_the_users_line(tmp_path):
    program = export(lambda x: torch.fft.fft(x) ** 1j, randn(8))
    with pytest.raises(Unstorable, match=r"(?s)aten.pow.*a complex number"):
        braze.package(program, tmp_path / "model", **PORTABLE)


def test_an_op_that_only_python_defines_is_refused(tmp_path):
    def fn(x):
        return torch.view_as_real(torch.complex(x, x).chalf() / (x.shape[0] * 0.5))

    sizes = (({0: torch.export.Dim.DYNAMIC(max=9)},),)
    program = torch.export.export(Function(fn), (randn(3, 4),), dynamic_shapes=sizes)
    with pytest.raises(Unstorable, match="written in Python"):
        braze.package(program, tmp_path / "model", **PORTABLE)


BOTH = """
cmake_minimum_required(VERSION 3.18)
project(both C)
add_subdirectory(one)
add_subdirectory(two)
add_executable(both both.c one.c two.c)
target_link_libraries(both one two)
"""
BOTH_EXAMPLES = """
int one(int, char **), two(int, char **);
int main(void) { return one(0, 0) || two(0, 0); }
"""


@pytest.mark.slow
def test_two_models_with_scalars_link_into_one_program_in_c(tmp_path):
    for name, low in (("one", -1), ("two", -3)):
        program = export(lambda x, low=low: torch.histc(x, bins=4, min=low, max=1), randn(5))
        braze.package(program, tmp_path / name, **PORTABLE)
        example = (tmp_path / name / f"{name}_example.c").read_text()
        (tmp_path / f"{name}.c").write_text(example.replace("int main(", f"int {name}("))
    (tmp_path / "both.c").write_text(BOTH_EXAMPLES)
    (tmp_path / "CMakeLists.txt").write_text(BOTH)
    build(tmp_path)
    printed = run(tmp_path / "build/both").stdout.splitlines()
    assert printed == ["output 0, sizes 4: 0 0 5 0", "output 0, sizes 4: 0 0 0 5"]
