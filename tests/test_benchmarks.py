"""The benchmarks' harness: what it runs, what it counts, and how it sums results up."""

import importlib.util
import shutil
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F

import braze
from benchmarks import (
    chart,
    cliffs,
    eight_bits,
    headline,
    processes,
    records,
    roofline,
    runner,
    table,
)
from benchmarks.__main__ import parse, plan
from benchmarks.accuracy import mismatches
from benchmarks.calls import BASE, ENGINES, Call
from benchmarks.field import FIELD, WORKLOADS
from benchmarks.patterns import KINDS, Draw
from benchmarks.worker import costliest


def result(workload, engine, **figures):
    return {"machine": "card", "device": "cuda", "workload": workload, "engine": engine, **figures}


def by_key(*results):
    return {(each["workload"], each["engine"]): each for each in results}


def flops_of(fn):
    with roofline.FlopCounter() as counter:
        fn()
    return dict(counter.flops)


def test_products_are_counted_by_dtype():
    a, b, offsets = torch.ones(3, 8, 16), torch.ones(3, 16, 4), torch.tensor([2, 2, 8]).int()
    one = 2 * 8 * 16 * 4
    assert flops_of(lambda: (a @ b).sum()) == {"torch.float32": 3 * one}
    assert flops_of(lambda: F.grouped_mm(a[0], b, offs=offsets)) == {"torch.float32": one}
    assert flops_of(lambda: F.linear(a[0].double(), b[0].t().double(), b[0, 0].double())) == {
        "torch.float64": one
    }


def test_only_needed_gradients_of_a_convolution_are_counted():
    x, w = torch.ones(2, 4, 5, 5), torch.ones(6, 2, 3, 3, requires_grad=True)
    forward = 2 * (2 * 6 * 3 * 3) * (2 * 3 * 3)
    found = flops_of(lambda: F.conv2d(x, w, groups=2).sum().backward())
    assert found == {"torch.float32": 2 * forward}


def test_causal_attention_counts_half():
    q = torch.ones(1, 2, 8, 16, requires_grad=True)
    found = flops_of(
        lambda: F.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()
    )
    assert found == {"torch.float32": 6 * (2 * 2 * 8 * 8 * 16) // 2}


def test_the_floor_is_the_longer_of_arithmetic_and_traffic():
    rates = {"bytes": 1e6, "slow": 1e6, "fast": 4e6}
    assert roofline.floor_us({"bytes": 2, "slow": 1, "fast": 8}, rates) == pytest.approx(3)
    assert roofline.floor_us({"bytes": 5, "slow": 1}, rates) == pytest.approx(5)


def test_variants_of_a_kernel_count_together():
    names = ("nvjet_a", "nvjet_b", "void at::(anonymous namespace)::sort<4>(int)", "mm_1", "mm_2")
    kernels = [{"name": name, "us": 2**k} for k, name in enumerate(names)]
    assert costliest(kernels) == [("mm", 24), ("sort", 4), ("cuBLAS", 3)]


def test_the_check_notices_a_step_that_an_optimizer_left_out():
    def after(calls, wide=False):
        return Call("muon_step", "cpu", wide).results(calls)

    eager, exact = after(2), after(2, wide=True)
    assert not list(mismatches(eager, eager, exact, torch.float32))
    assert list(mismatches(after(1), eager, exact, torch.float32))


def test_values_that_were_changed_for_the_check_are_restored():
    call = Call("kmeans_step", "cpu")
    before = call()
    assert not torch.equal(call.results(1)["output"], before)
    assert torch.equal(call(), before)


def test_each_field_workload_states_its_memory():
    assert FIELD.keys() == {n for n, make in WORKLOADS.items() if make.__module__.endswith("field")}


def test_the_slowest_workload_that_has_room_starts_next():
    waiting = {"kmeans_step": 2, "llama_train": 2, "swin_train": 2}
    assert runner.admitted(waiting, {}, jobs=1, gigabytes=1) == "swin_train"
    assert runner.admitted(waiting, {"moe_train": 2}, jobs=4, gigabytes=17) == "kmeans_step"
    assert runner.admitted(waiting, {"moe_train": 2}, jobs=3, gigabytes=80) is None


def test_peers_share_a_process_unless_their_starts_are_timed():
    engines = ["eager", "inductor", "braze"]
    assert runner.groups("gat_train", engines, parse([])) == [engines[:2], ["braze"]]
    assert runner.groups("gat_train", engines, parse(["--warm"])) == [[e] for e in engines]


def test_other_workers_are_stopped_while_one_is_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "QUIET_POLLS", 1)
    groups = [[result("column_sum", engine)] for engine in ("eager", "braze")]
    machine = processes.Machine()
    with machine.running(groups, tmp_path, parse([]), print) as workers:

        def stopped():
            return [psutil.Process(w.popen.pid).status() == psutil.STATUS_STOPPED for w in workers]

        with machine.left_to(workers[:1]):
            assert stopped() == [False, True]
            assert workers[1].clock.now() == workers[1].clock.now()
        assert stopped() == [False, False]


def test_a_run_that_was_cut_off_resumes(tmp_path):
    path = tmp_path / "run.jsonl"
    records.append(path, result("gat_train", "braze", call_us=1.0))
    path.write_text(path.read_text() + '\n{"machine": "ca')
    records.append(path, result("gat_train", "inductor", finished=True, error="a bug"))
    records.append(path, result("muon_step", "braze", finished=True))
    records.append(path, result("muon_step", "inductor", finished=True, error="out of memory"))
    settings = parse(["gat_train", "muon_step", "--engines", "inductor,braze", "--device", "cpu"])
    left = plan(settings, records.on("card", records.load(path)))
    assert left == {"gat_train": ["braze"], "muon_step": ["inductor"]}


def test_the_headline_compares_with_the_best_kept_mode(tmp_path):
    (path := tmp_path / "peers.jsonl").touch()
    names = ("gat_train", "muon_step", "moe_train", "swin_train", "nucleus_sampling")
    peers = [result(name, "inductor", call_us=2000.0) for name in names[:4]]
    peers += [result("gat_train", "inductor-reduce-overhead", call_us=50.0)]
    peers += [result("nucleus_sampling", "inductor", error="a bug", finished=True)]
    peers += [result("gat_train", "inductor", call_us=1.0, machine="another card")]
    records.keep_peers({records.key(each): each for each in peers}, path)
    times = dict(zip(names, (100, 1000, 10, 1, 1), strict=True))
    ours = by_key(*(result(name, "braze", call_us=us) for name, us in times.items()))
    ours["swin_train", "braze"]["mismatches"] = ["wrong"]

    text = headline.field(ours, records.on("card", records.load(path)))

    assert "2.00 in the median, 1.44 in geometric mean" in text  # of 0.5, 2 and 200 capped at 3
    assert "0.50 at worst (gat_train)" in text and text.endswith("swin_train, nucleus_sampling.")
    drawn = chart.call_times(f"{chart.HEADING}\n\n{text}")
    assert list(drawn) == list(names[:4])
    assert drawn["gat_train"] == {"Inductor best": 50, "braze": 100}


def test_the_starts_of_braze_compile_are_measured_and_judged():
    wanted = plan(parse(["--starts", "--device=cpu"]), {})
    assert wanted["llama_32_layers"] == ["aot_eager", "inductor", "braze", "braze.compile"]
    results = by_key(
        result("llama_4_layers", "braze.compile", cold_s=4),
        result("llama_32_layers", "braze.compile", cold_s=10),
        result("llama_32_layers", "inductor", cold_s=100),
        result("vit_train", "braze.compile", warm_s=1.5),
    )
    text = table.report(results)
    assert "met     braze.compile's cold call of 32 layers against Inductor's: 0.10" in text
    assert "missed  the same against 4 layers: 2.50" in text
    assert "missed  braze.compile's median warm first call in seconds: 1.50" in text


def test_a_slower_tree_is_marked():
    ours = result("softmax", "braze", call_us=104, cold_s=10.4)
    base = result("softmax", BASE, call_us=100, cold_s=10)
    assert "| softmax | **1.040** | 1.040 |" in headline.changes(by_key(ours, base))


def test_an_engine_that_fails_does_not_stop_another(tmp_path, monkeypatch):
    broken = shutil.copytree(Path(braze.__file__).parent, tmp_path / "braze")
    (broken / "__init__.py").write_text("raise ImportError('this tree is broken')")
    settings = parse(["column_sum", "--device=cpu", f"--against={tmp_path}", "--seconds=0.01"])
    settings.machine, settings.jobs, results = "here", 2, {}
    monkeypatch.setattr(roofline, "peaks", lambda device: {"bytes": 1e9})
    monkeypatch.setattr(processes, "QUIET_POLLS", 1)

    runner.run(plan(settings, {}), settings, lambda r, step: results.update({r["engine"]: r}))

    ours, base = results["braze"], results[BASE]
    assert "this tree is broken" in base["error"] and base["source"] == str(broken)
    assert ours["finished"] and ours["mismatches"] == [] and ours["call_us"] > 0
    assert ours["counts"] == {"bytes": 4096 * 768 * 4}


def test_a_draw_of_patterns_has_every_kind_and_depends_on_its_seed_alone():
    def draw(seed):
        return [cliffs.drawn(seed, k, 64 << 20, "meta") for k in range(len(KINDS))]

    first = draw(0)
    assert sorted(pattern.kind for pattern in first) == sorted(KINDS)
    assert all(pattern.args[0].nbytes >= 64 << 20 for pattern in first)
    assert list(map(str, first)) == list(map(str, draw(0))) != list(map(str, draw(1)))


def test_a_pattern_is_checked_with_its_own_dropout_and_its_bytes_are_counted():
    fn, _ = KINDS["softmax_dropout"].make(Draw(0, 1, "meta"))
    x = torch.randn(8, 64, requires_grad=True)
    pattern = cliffs.Pattern("softmax_dropout", fn, [x], True, False)
    upstream = cliffs.upstream_of(fn, [x])
    y, kept, gradient = found = cliffs.results(fn, [x], upstream)
    assert not cliffs.errors(pattern, upstream, found)
    assert cliffs.errors(pattern, upstream, [y, kept, gradient * 1.001])
    assert cliffs.fewest_bytes(pattern, upstream, found) == 5 * x.nbytes + kept.nbytes


def test_a_llama_cpp_without_simd_is_not_judged():
    times = {"decode int8": 15, "decode int4": 12, "llama.cpp Q8_0": 16, "llama.cpp Q4_0": 9}
    assert [line.split()[0] for line in eight_bits.verdicts(times)] == ["missed", "met", "missed"]
    warning, own = eight_bits.verdicts(times | {"llama.cpp Q4_0": 150})
    assert "not judged" in warning and "1.25 times as fast as decode int8" in own


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_a_runtime_computes_in_float32(engine):
    if not all(map(importlib.util.find_spec, (engine, "onnxscript"))):
        pytest.skip(f"needs the extra {engine}")
    x, w = torch.randn(64, 256), torch.randn(128, 256)

    def fn(x):
        return F.linear(x, w).relu()

    torch.testing.assert_close(ENGINES[engine](fn)(x), fn(x), rtol=1e-4, atol=1e-4)
