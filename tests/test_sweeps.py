"""Seeded draws from the sweeps, and proof that the sweeps can fail."""

import contextlib
import math
import subprocess
import sys
from pathlib import Path

import pytest
import sweep
import torch
from harness import Engine
from sweeps import fuzz
from sweeps.oracle import Oracle
from sweeps.programs import Input, Program, Step
from sweeps.verdicts import Mismatch

from braze.lower import RULES

aten = torch.ops.aten


def core_ops(tag):
    """Those that can reach a backend: tracing rewrites the composite and the mutating ones."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    parts = [name.removeprefix("aten::").partition(".") for name in names]
    ops = [getattr(getattr(aten, packet), overload or "default") for packet, _, overload in parts]
    tagged = [op for op in ops if {torch.Tag.core, tag} <= set(op.tags)]
    return [op for op in tagged if not (op._can_decompose() or op._schema.is_mutable)]


@pytest.mark.parametrize("tag, least", [("pointwise", 80), ("reduction", 15)])
def test_core_aten_is_lowered(tag, least):
    ops = core_ops(getattr(torch.Tag, tag))
    assert len(ops) >= least
    assert [op for op in ops if op not in RULES] == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_draw_of_opinfo_passes(device):
    """In a process of its own, since importing the database changes torch's settings."""
    command = [sys.executable, Path(__file__).with_name("sweep.py"), "opinfo", "--device", device]
    done = subprocess.run(
        [*command, "--draw", "60", "--samples", "2"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (totals,) = (line.split() for line in done.stdout.splitlines() if line.split()[:1] == ["all"])
    samples, passed = int(totals[1]), int(totals[5])
    assert passed > 0.9 * samples > 100


def test_random_programs_give_eagers_answer(engine):
    """In the sweep's own batches: in a longer run, Hypothesis repeats programs."""
    jobs = fuzz.jobs(engine.name, sweep.parse(["fuzz", "--programs", "20"]))
    records = [{"job": job, **fuzz.work(**job)} for job in jobs]
    failures = [failure for record in records for failure in fuzz.failures(record)]
    assert not failures, "\n".join(failures)
    kinds = [verdict["is"] for record in records for verdict in fuzz.verdicts_in(record)]
    assert kinds.count("passed") >= 16, kinds


def test_a_long_cumsum_of_equal_terms_rounds_as_on_a_gpu(gpu):
    x, epsilon = Input((0,), "f32", "expanded", whole=True, grad=False), torch.finfo().eps
    step = Step(("v",), "(x0 * 0.3).cumsum(0)", ("x0",), (("v", epsilon),))
    verdict = fuzz.judge(Program(((8200,),), (x,), (step,), ("v",), frozenset("v")), gpu)
    assert verdict["is"] == "passed", verdict


@pytest.mark.parametrize(
    "truth, got, is_right",
    [(65576, math.inf, True), (65510, math.inf, False), (65576, -math.inf, False)],
)
def test_the_fuzzer_accepts_an_overflow_only_where_the_true_value_has_it(truth, got, is_right):
    x = Input(dims=(0,), dtype="f16", layout="dense", whole=True, grad=False)
    step = Step(("v",), "x0 * 0 + 65504" + f" + {(truth - 65504) / 8}" * 8, ("x0",))
    program = Program(((2,),), (x,), (step,), ("v",), frozenset("v"))
    seen = {"output": [torch.full([2], got).half()], "input": program.arguments((2,))}
    with contextlib.nullcontext() if is_right else pytest.raises(Mismatch, match="inf off"):
        Oracle(program, (2,), Engine("c")).check(seen)


@pytest.mark.parametrize("code, exact", [("x0.sum(0)", True), ("x0.tanh().sum(0)", False)])
@pytest.mark.parametrize("calls", [((100, 8),), ((100, 8), (90, 9))], ids=["static", "dynamic"])
def test_the_fuzzer_notices_a_wrong_sum(monkeypatch, calls, code, exact):
    x = Input(dims=(0, 1), dtype="f32", layout="dense", whole=True, grad=True)
    step = Step(("v",), code, ("x0",), () if exact else (("v", torch.finfo().eps),))
    program = Program(calls, (x,), (step,), ("v",), frozenset(() if exact else ["v"]))
    assert fuzz.judge(program, Engine("c"))["is"] == "passed"

    right = RULES[aten.sum.dim_IntList]

    def slightly_off(b, *args):
        total = right(b, *args)
        return lambda i: total.at(i) * 1.0001

    monkeypatch.setitem(RULES, aten.sum.dim_IntList, slightly_off)
    assert fuzz.judge(program, Engine("c"))["is"] == "wrong"
