"""`braze.enable` and `python -m braze run`."""

import os
import subprocess
import sys

import pytest
import torch
from harness import randn

import braze
from braze import backend, cli
from braze.errors import OptionError


@pytest.fixture
def compiles(monkeypatch):
    """The options of each graph that reached braze."""
    seen, fetch = [], backend.Backend._fetch
    monkeypatch.setattr(backend.Backend, "_fetch", lambda *a: seen.append(a[-1]) or fetch(*a))
    return seen


def wave(x):
    return x.sin() + 1


def check(compiled):
    x = randn(5)
    torch.testing.assert_close(compiled(x), wave(x))


def forced(x):
    with torch.compiler.set_stance(force_backend="inductor"):
        return torch.compile(wave, backend="eager")(x)


WAYS = {
    "by default": lambda: torch.compile(wave),
    "by name": lambda: torch.compile(wave, backend="inductor", mode="reduce-overhead"),
    "as a decorator": lambda: torch.compile(fullgraph=True)(wave),
    "through Dynamo": lambda: torch._dynamo.optimize("inductor")(wave),
    "by a stance": lambda: forced,
}


@pytest.mark.parametrize("way", WAYS)
def test_what_would_go_to_inductor_goes_to_braze_once(compiles, way):
    with braze.enable({"exact_rounding": True}):
        check(WAYS[way]())
        check(WAYS[way]())
    assert compiles == [braze.Options(exact_rounding=True)]


@pytest.mark.slow  # torch imports all of Inductor for it
def test_a_function_that_was_wrapped_earlier_goes_to_braze(compiles):
    compiled = torch.compile(wave, mode="max-autotune-no-cudagraphs")
    with braze.enable():
        check(compiled)
    assert compiles == [braze.Options(autotune=True, cuda_graphs=False)]


def test_a_function_that_was_wrapped_within_the_block_stays_with_braze(compiles):
    with braze.enable():
        compiled = torch.compile(wave)
    check(compiled)
    assert len(compiles) == 1


def test_other_backends_are_left_alone(compiles):
    with braze.enable({"exact_rounding": True}):
        check(torch.compile(wave, backend="eager"))
        check(torch.compile(wave, backend=lambda module, inputs: module))
        assert not compiles
        check(torch.compile(wave, backend="braze"))
    assert compiles == [braze.Options()]


def test_its_options_win_over_those_of_a_call(compiles):
    with braze.enable({"autotune": False, "freeze": True}):
        check(torch.compile(wave, mode="max-autotune-no-cudagraphs"))
    with braze.enable(braze.Options(freeze=True)):
        check(torch.compile(wave, options={"freeze": False, "cuda_graphs": False}))
    assert compiles == [braze.Options(freeze=True, cuda_graphs=False)] * 2


def test_blocks_nest_and_the_last_gives_inductor_back(compiles):
    def state():
        wrapper = torch._TorchCompileInductorWrapper
        return wrapper, vars(wrapper)["__call__"], torch._dynamo.lookup_backend("inductor")

    before = state()
    switch = braze.enable()
    with braze.enable({"freeze": True}):
        check(torch.compile(wave))
    check(torch.compile(wave))
    switch.close()
    assert [options.freeze for options in compiles] == [True, False]
    assert state() == before


def test_a_bad_option_is_raised_at_once():
    with pytest.raises(OptionError, match="The nearest is 'autotune'"):
        braze.enable({"autotun": True})


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command in this process, on a script with the given text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", ["", *sys.path])

    def run(text, *arguments):
        (tmp_path / "script.py").write_text(text)
        with braze.enable():  # whose end also undoes the command's
            return cli.main(["run", *arguments])

    return run


@pytest.mark.parametrize("script", [["script.py"], ["-m", "script"]])
def test_run_passes_on_the_options_and_the_arguments(run, compiles, script):
    text = """if __name__ == "__main__":
    import sys, torch
    torch.compile(lambda x: x.sin() + 1)(torch.ones(5))
    sys.exit(sys.argv[1:])"""
    with pytest.raises(SystemExit) as end:
        run(text, "-o", "freeze=1", *script, "-o", "--help", "--", "x")
    assert end.value.code == ["-o", "--help", "--", "x"]
    assert compiles == [braze.Options(freeze=True)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "absent.py"),
        (["-o", "freez=1", "script.py"], "The nearest is 'freeze'"),
        (["-o", "freeze", "script.py"], "set it to 1 or 0"),
    ],
)
def test_run_names_a_mistake(run, capsys, arguments, message):
    assert run("", *arguments) == 1
    assert message in capsys.readouterr().err


def test_run_keeps_the_traceback_of_a_scripts_error(run):
    with pytest.raises(FileNotFoundError):
        run("open('absent')", "script.py")


SCRIPT = """
import logging, os, sys, torch, torch.distributed as dist

class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()

logging.basicConfig()
logging.getLogger("braze").setLevel(logging.INFO)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(os.environ["RANK"]), world_size=2)
torch.manual_seed(dist.get_rank())
model, x, gradients = Model(8, 8), torch.randn(4, 8), []
parallel = torch.nn.parallel.DistributedDataParallel(model)
for step in (parallel, torch.compile(parallel)):
    model.zero_grad()
    step(x).square().sum().backward()
    gradients.append(model.weight.grad.clone())
torch.testing.assert_close(*gradients)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_run_works_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    done = subprocess.run(
        (*torchrun, "--local-addr=127.0.0.1", "-m", "braze", "run", "train.py", tmp_path / "store"),
        env=os.environ | {"BRAZE_CACHE_MB": "0"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("backward graph:") == 2
