"""Who offers the candidates for a product, how one is chosen, and for which sizes."""

import logging
import re
from dataclasses import replace

import providers
import pytest
import torch
import torch.nn.functional as F
from harness import Engine, randn
from multiplying import BF16, forced, whole

import braze
from braze import Report, hardware
from braze.backend import Backend
from braze.choose import providers as registry
from braze.choose.providers import obstacle
from braze.errors import OptionError
from braze.hardware.info import describe
from braze.ir.program import Step, steps_of
from braze.matmul import External, Neighbour, Operand, Problem, Template, Vendor
from braze.targets.cpu.target import CpuTarget
from braze.targets.gpu import cost
from braze.targets.gpu.target import GpuTarget
from braze.tune import worker

H100 = describe(hardware.H100, torch.device("cpu"))
TUNING = braze.Options(autotune=True)


def product(a, b):
    return a @ b


def problem(m, k, n, **changes):
    """With both operands contiguous along K."""
    a, b = (Operand(dtype=BF16, strides=s, is_aligned=k % 8 == 0) for s in ((k, 1), (1, k)))
    out = Operand(dtype=BF16, strides=(n, 1), is_aligned=n % 8 == 0)
    return replace(Problem(op="mm", batch=1, m=m, k=k, n=n, a=a, b=b, out=out), **changes)


def default_choice(problem, device=H100):
    offered = braze.matmul.standard_choices(problem, device, braze.Options())
    return min(offered, key=lambda choice: cost.seconds(choice, problem, device))


@pytest.fixture
def log():
    lines = []
    handler, logger = logging.Handler(), logging.getLogger("braze")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield lines
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


def test_the_default_mode_leaves_the_library_what_it_does_well():
    assert default_choice(problem(4096, 4096, 4096)) == Vendor()
    assert default_choice(problem(1, 4096, 4096)).is_vector
    assert default_choice(problem(32, 65536, 32)).splits > 1
    assert default_choice(problem(8192, 768, 50257)) != Vendor()


def test_templates_with_no_sound_estimate_are_left_to_timing():
    by_columns = Operand(dtype=BF16, strides=(4096, 1), is_aligned=True)
    single = Operand(dtype=torch.float32, strides=(64, 1), is_aligned=True)
    residual = Neighbour(bytes_apart=3 << 24, bytes_fused=2 << 24, instructions=1)
    for posed in (
        problem(1, 4096, 4096, b=by_columns),
        problem(256, 64, 64, a=single, b=single, out=single, epilogue=residual),
    ):
        assert default_choice(posed) == Vendor()
        assert braze.matmul.template_choices(posed, H100, TUNING)


def test_thin_float32_products_go_to_the_matrix_units_where_those_are_fast():
    single = Operand(dtype=torch.float32, strides=(1024, 1), is_aligned=True)
    thin, square = (problem(4096, 1024, n, a=single, b=single, out=single) for n in (16, 1024))
    assert default_choice(thin).in_parts and default_choice(square) == Vendor()


def test_warps_are_specialised_where_that_saves_a_large_epilogue():
    result = 2 * 8192 * 4096
    gating = Neighbour(bytes_apart=4 * result, bytes_fused=3 * result, instructions=16)
    assert default_choice(problem(8192, 1024, 4096, epilogue=gating)).specialised
    assert default_choice(problem(8192, 1024, 4096)) == Vendor()


def test_the_default_mode_counts_what_fusion_saves():
    result = 2 * 100_000 * 256
    residual = Neighbour(bytes_apart=3 * result, bytes_fused=2 * result, instructions=1)
    assert default_choice(problem(100_000, 256, 256, epilogue=residual)).epilogue


def test_the_default_mode_counts_the_librarys_copy_of_a_matrix_that_is_added(gpu):
    def fn(a, b, matrix):
        return torch.addmm(matrix.t(), a, b), torch.addmm(matrix[:, 0], a, b)

    args = whole(32, 16), whole(16, 48), whole(48, 32)
    added, biased = (choice.problem for choice in gpu.matches_eager(fn, *args).choices)
    assert added.addend.strides == (1, 32) and biased.addend is None
    plain = problem(768, 768, 2304)
    assert default_choice(plain) == Vendor()
    assert isinstance(default_choice(replace(plain, addend=added.addend)), Template)


def test_tiles_fit_the_problem_and_the_shared_memory():
    small = describe(hardware.MI300X, torch.device("cpu"))
    offered = braze.matmul.template_choices(problem(40, 4096, 4096), small, TUNING)
    assert offered
    for t in offered:
        assert t.m <= 64 and not t.tma
        assert t.stages * (t.m + t.n) * t.k * 2 <= small.shared_bytes


def test_no_template_runs_where_the_matrix_units_cannot():
    def allowed(gpu, dtype):
        posed = problem(64, 64, 64)
        posed = replace(posed, a=replace(posed.a, dtype=dtype))
        return not obstacle(Template(32, 32, 32), posed, describe(gpu, torch.device("cpu")))

    t4, a100 = (replace(hardware.H100, arch=arch) for arch in (75, 80))
    assert allowed(a100, torch.float16) and not allowed(t4, torch.float16)
    assert allowed(hardware.H100, torch.float8_e4m3fn)
    assert not allowed(a100, torch.float8_e4m3fn)
    assert not allowed(hardware.MI300X, torch.float8_e4m3fn)


def test_rewrites_are_offered_for_timing_within_the_options_limits():
    def splits(problem, **options):
        offered = braze.matmul.vendor_choices(problem, H100, replace(TUNING, **options))
        return [choice.splits for choice in offered if choice.splits > 1]

    long = problem(128, 262144, 256)
    assert len(splits(long)) == 10
    assert splits(long, decompose_k_counts=1) == [64]
    assert not splits(long, decompose_k_ratio=2048)
    assert not splits(long, autotune=False)
    assert Vendor(contiguous_b=True) in braze.matmul.vendor_choices(long, H100, TUNING)
    batched = replace(long, op="bmm", batch=2)
    assert braze.matmul.vendor_choices(batched, H100, TUNING) == [Vendor()]


def test_a_provider_sees_the_problem_and_may_bring_its_own_kernel(native):
    seen = []

    def provider(problem, device, options):
        seen.append((problem.op, problem.m, problem.k, problem.n, problem.b.strides, device.kind))
        assert problem.epilogue.bytes_apart == 2 * 4 * 4 * 6
        return [External(providers.counted)]

    providers.calls.clear()
    native.matches_eager(
        lambda a, b: (a @ b.t()).relu(),
        randn(4, 8),
        randn(6, 8),
        options={"matmul_provider": provider},
    )
    assert seen == [("mm", 4, 8, 6, (1, 8), native.device)]
    assert providers.calls == [(4, 8)]


@pytest.mark.parametrize("answer", [[], None, [Template(1024, 1024, 16)], [Vendor(splits=3)]])
def test_with_no_usable_answer_the_standard_choices_serve(cpu, answer):
    options = {"matmul_provider": lambda *_: answer}
    report = cpu.matches_eager(product, randn(4, 8), randn(8, 6), options=options)
    assert (len(report.library_calls), len(report.kernels)) == (1, 0)


def test_a_bad_choice_is_named(cpu):
    with pytest.raises(Exception, match="gave 'fast', which is not a Vendor"):
        cpu.matches_eager(product, randn(4, 8), randn(8, 6), options=forced("fast"))
    with pytest.raises(Exception, match=r"gave Vendor\(.*\), not a list"):
        options = {"matmul_provider": lambda *_: Vendor()}
        cpu.matches_eager(product, randn(4, 8), randn(8, 6), options=options)
    with pytest.raises(OptionError, match="an External takes a function, not 'mm'"):
        External("mm")
    with pytest.raises(OptionError, match="seconds must be 0 or more, not None"):
        External(torch.mm, None)
    with pytest.raises(OptionError, match="Template's n must be a power of two, not 48"):
        Template(64, 48, 64)
    with pytest.raises(OptionError, match="must be at least 16"):
        Template(8, 64, 64)


def test_installed_providers_are_found_if_they_can_be_imported(cpu, tmp_path, monkeypatch):
    (folder := tmp_path / "other-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: other\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(
        "[braze.matmul_providers]\nabsent = no_such_library:provider\n"
        "broken = unloadable:provider\nother = providers:installed\n"
    )
    (tmp_path / "unloadable.py").write_text("raise OSError('libother.so: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("_entry_points", "installed"):
        monkeypatch.setattr(registry, name, getattr(registry, name).__wrapped__)
    providers.calls.clear()
    with pytest.warns(UserWarning, match="skips the matmul provider") as warned:
        cpu.matches_eager(product, randn(4, 8), randn(8, 6))
    assert re.findall(r"provider (\w+):", str([w.message for w in warned])) == ["absent", "broken"]
    assert providers.calls == [(4, 8)]


def test_tuning_survives_bad_candidates_and_is_cached(native, log, monkeypatch, tmp_path):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(worker, "DEADLINE", 3)
    names = ("idle", "nearly_right", "raising", "faulting", "hanging", "slow", "counted")
    offered = [External(getattr(providers, name)) for name in names]
    options = {"autotune": True, "matmul_provider": lambda *_: offered}
    for is_cached in (False, True):
        log.clear()
        providers.calls.clear()
        native.matches_eager(product, randn(12, 64), randn(64, 8), options=options)
        assert providers.calls == [(12, 64)]
        refused = re.findall(r"cannot run as External\(function=<function (\w+)", "\n".join(log))
        assert refused == ([] if is_cached else list(names[:5]))


def test_tuning_checks_a_lone_candidate_too(cpu):
    options = {"autotune": True, **forced(External(lambda a, b, out: out.zero_()))}
    cpu.matches_eager(product, randn(4, 8), randn(8, 6), options=options)


def test_tuning_times_fused_against_unfused(gpu, log):
    offered = [Template(32, 32, 32), Template(32, 32, 32, epilogue=False), Vendor(splits=2)]
    offered += Template(256, 256, 32), Template(32, 32, 256, stages=9)  # too large
    options = {"autotune": True, "matmul_provider": lambda *_: offered}
    args = (whole(*shape, dtype=torch.float32) for shape in ((32, 64), (64, 32)))
    gpu.matches_eager(lambda a, b: (a @ b).relu(), *args, options=options)
    timed = [line for line in log if line.endswith(" us")]
    assert sum(not line.startswith("braze_") for line in timed) == 3  # the others are of kernels


def test_tuning_survives_a_kernel_that_does_not_build(cpu, log, monkeypatch):
    def request(self, code, variant, original=CpuTarget.request):
        return replace(original(self, code, variant), text="not C")

    monkeypatch.setattr(CpuTarget, "request", request)
    options = {"autotune": True, "matmul_provider": lambda *_: [Vendor(splits=2), Vendor(splits=4)]}
    report = cpu.matches_eager(product, randn(3, 16), randn(16, 5), options=options)
    assert not report.kernels
    assert sum("cannot run as" in line for line in log) == 2


def test_progress_shows_only_on_a_terminal(cpu, capsys, monkeypatch):
    offered = [External(lambda a, b, out: torch.mm(a, b, out=out)), External(lambda a, b, out: 0)]
    options = {"autotune": True, "matmul_provider": lambda *_: offered}
    for is_terminal, width in ((False, 3), (True, 5)):
        monkeypatch.setattr("sys.stderr.isatty", lambda answer=is_terminal: answer)
        cpu.matches_eager(product, randn(2, 8), randn(8, width), options=options)
        assert ("products, 2 of 2: mm 2x8x5" in capsys.readouterr().err) == is_terminal


def recording(ran, posed):
    """A provider whose choice says, when it runs, which M and N it was chosen for."""

    def provider(problem, device, options):
        def run(a, b, *, out):
            ran.append((problem.m, problem.n))
            torch.mm(a, b, out=out)

        posed.append((problem.m, problem.n))
        return [External(run)]

    return {"matmul_provider": provider}


def test_each_call_runs_what_was_chosen_for_the_nearest_hints(native):
    def fn(x, w, other):
        return (x.flatten(0, 1) @ w).relu(), other @ other.t()

    ran, posed, graphs = [], [], []
    compiled = native.compile(fn, graphs, options=recording(ran, posed))
    x, w, other = native.copies((randn(5, 2, 8), randn(8, 7), randn(5, 3)))
    braze.size_hints(x, 0, [64, 2, 1024])
    braze.size_hints(w, -1, (4, 100))
    compiled(x, w, other)
    assert sorted(posed) == sorted([(5, 5), *((m, n) for m in (4, 128, 2048) for n in (4, 100))])
    for rows, n, nearest in [(11, 20, (4, 4)), (12, 21, (128, 100)), (5000, 2, (2048, 4))]:
        ran.clear()
        native.agree(compiled, fn, (randn(rows, 2, 8), randn(8, n), randn(5, 3)))
        assert sorted(ran) == sorted([nearest, (5, 5)])
    assert len(graphs) == 1


def test_equal_winners_share_a_kernel_and_the_backward_is_tuned_too(gpu):
    def provider(problem, device, options):
        large = 40 in (problem.m, problem.k)
        return [Vendor() if large else Template(16, 16, 16)]

    def fn(x, w):
        return (x @ w).relu()

    graphs = []
    compiled = gpu.compile(fn, graphs, options={"matmul_provider": provider})
    x, w = gpu.copies((whole(3, 16, dtype=torch.float32, grad=True), whole(16, 16).float()))
    braze.size_hints(x, 0, [2, 8, 40])
    compiled(x, w)
    for rows in (2, 9, 50):
        gpu.agree(compiled, fn, (whole(rows, 16, dtype=torch.float32, grad=True), w.cpu()))
    for report in (Report.of([graph]) for graph in graphs):
        assert sum("tl.dot" in kernel.source for kernel in report.kernels) == 1
        assert len(report.library_calls) == 1
    assert len(graphs) == 2


def test_torchs_own_hint_and_sizes_from_data(cpu):
    ran, posed = [], []
    x, w = randn(5, 8), randn(8, 3)
    torch._dynamo.mark_dynamic(x, 0, hint_override=300)
    compiled = cpu.compile(lambda x, w: (x @ w, x[x[:, 0] > 0] @ w), options=recording(ran, posed))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled(x, w)
    assert posed == [(300, 3), (4096, 3)]


def test_hints_outlast_autocast_and_stay_on_their_own_dimension(cpu):
    posed, x = [], randn(8, 8)
    braze.size_hints(x, 0, [2, 64])
    compiled = cpu.compile(product, options=recording([], posed), dynamic=True)
    with torch.autocast("cpu"):
        compiled(x, randn(8, 8))
    assert posed == [(2, 8), (64, 8)]


def test_a_hint_that_the_graph_never_sees_counts_as_the_nearest_that_it_may(cpu):
    posed, x = [], randn(9, 8)
    braze.size_hints(x, 0, [1, 2, 64])
    cpu.compile(product, options=recording([], posed))(x, randn(8, 3))
    assert posed == [(2, 3), (64, 3)]
    braze.size_hints(x, 0, [2, 64])
    cpu.compile(lambda x, w: x[4:] @ w, options=recording([], posed))(x, randn(8, 3))
    assert posed[2:] == [(60, 3)]  # and no product of fewer than no rows


@pytest.mark.parametrize(
    ("x", "fn"),
    [
        (randn(1, 8), product),
        (torch.nn.Parameter(randn(5, 8), requires_grad=False), product),
        (randn(3, 8), lambda x, w: torch.stack([row @ w for row in x[:, None]])),
    ],
    ids=["size 1", "parameter", "specialised"],
)
def test_hints_on_a_size_that_stays_static_draw_a_warning(cpu, x, fn):
    braze.size_hints(x, 0, [2, 64])
    with pytest.warns(UserWarning, match="size_hints has no effect on dimension 0"):
        cpu.compile(fn)(x, randn(8, 3))


def test_too_many_combinations_and_bad_hints_are_refused(cpu):
    a, b = randn(5, 8), randn(8, 3)
    braze.size_hints(a, 0, range(2, 11))
    braze.size_hints(b, 1, range(2, 10))
    with pytest.raises(Exception, match=r"72 combinations of size hints \(9 x 8\)"):
        cpu.compile(product)(a, b)
    for args, message in [
        (([1], 0, [2]), "takes a tensor, not list"),
        ((a, 2, [2]), "dim=2 for a tensor of 2 dimensions"),
        ((a, 0, []), "positive integers"),
        ((a, 0, 16), "positive integers"),
        ((a, 0, [0, 2]), "positive integers"),
        ((a, 0, [2.5]), "positive integers"),
    ]:
        with pytest.raises(OptionError, match=message):
            braze.size_hints(*args)


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_choice_for_its_own_sizes():
    def provider(problem, device, options):
        by_rows = {2: Template(16, 16, 16, splits=2), 16: Vendor(padded=True)}
        return [by_rows.get(problem.m, Template(64, 64, 32, tma=True))]

    def fn(x, w):
        for _ in range(3):
            x = (x @ w).clamp(-2, 2)
        return x

    graphs, w = [], whole(36, 36).cuda()
    compiled = Engine("cuda").compile(fn, graphs, options={"matmul_provider": provider})
    inputs = [whole(rows, 36).cuda() for rows in (3, 17, 200)]
    braze.size_hints(inputs[0], 0, [2, 16, 128])
    for x in inputs * 6:
        x.copy_(whole(*x.shape))
        assert torch.equal(compiled(x, w), fn(x, w))
    assert len(graphs[0].plan.partitions) == 1


@pytest.mark.gpu
def test_the_launch_path_of_rocm_runs_on_this_gpu():
    def fn(x, w, many):
        return F.linear(x, w).relu().softmax(-1), torch._foreach_mul(many, 2.0)

    graphs = []
    target = GpuTarget(replace(hardware.gpu(0), is_hosted=True))
    backend = Backend(lambda device: target, graphs.append)
    compiled = torch.compile(fn, backend=backend, options=forced(Template(64, 64, 32, tma=True)))
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(5):
            args = (
                whole(80, 64).cuda(),
                whole(72, 64).cuda(),
                [randn(n).cuda() for n in range(2, 9)],
            )
            torch.testing.assert_close(compiled(*args), fn(*args))
    used = {step for step, _ in steps_of(graphs[0].program.code)}
    assert used.isdisjoint({Step.DEVICE, Step.LAUNCH, Step.TABLE})
