"""Each thing that can change a result changes the key of a graph, or keeps it out of the cache."""

import contextlib
import dataclasses
import functools
import shutil
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor

from braze import Options, hardware, size_hints, warm
from braze.choose import providers
from braze.errors import Unstorable


def base(x, y):
    return (x + y) * 2.0


def key_of(fn=base, *args, options=Options(), within=None):  # noqa: B008
    keys = []

    def backend(module, inputs):
        try:
            keys.append(warm.key(module, inputs, options))
        except Unstorable as refusal:
            keys.append(refusal)
        return module

    torch._dynamo.reset()
    args = args or (randn(4, 6), randn(4, 6))
    with within or contextlib.nullcontext():
        torch.compile(fn, backend=backend, fullgraph=True)(*args)
    (key,) = keys
    return key


def assert_all_differ(keys):
    assert all(isinstance(key, str) for key in keys.values()), keys
    first = {}
    assert [first.setdefault(key, name) for name, key in keys.items()] == list(keys)


def test_values_and_names_are_not_in_the_key():
    assert key_of() == key_of(lambda a, b: (a + b) * 2.0, torch.ones(4, 6), torch.ones(4, 6))


def test_the_graph_is():
    def branching(scale):
        return lambda x, y: torch.cond(x.sum() > 0, lambda: x * scale, lambda: y * 2)

    def custom(scale):
        class Scaled(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: grad * scale)

        return key_of(lambda x: Scaled.apply(x), randn(3, grad=True))

    graphs = {
        "base": base,
        "op": lambda x, y: (x - y) * 2.0,
        "method": lambda x, y: (x + y).mul(2.0),
        "operand": lambda x, y: (x + y) * x,
        "another operand": lambda x, y: (x + y) * y,
        "number": lambda x, y: (x + y) * 2.0000000000000004,
        "int": lambda x, y: (x + y) * 2,
        "one": lambda x, y: (x + y) * 1,
        "true": lambda x, y: (x + y) * True,
        "zero": lambda x, y: (x + y) * 0.0,
        "negative zero": lambda x, y: (x + y) * -0.0,
        "keyword": lambda x, y: F.gelu(x + y, approximate="tanh"),
        "another keyword": lambda x, y: F.gelu(x + y, approximate="none"),
        "tuple index": lambda x, y: (x + y)[1, 2],
        "list index": lambda x, y: (x + y)[[1, 2]],
        "slice": lambda x, y: (x + y)[1:2],
        "another slice": lambda x, y: (x + y)[1::2],
        "constant": lambda x, y: (x + y) * torch.tensor(2.0),
        "another constant": lambda x, y: (x + y) * torch.tensor(3.0),
        "subgraph": branching(2),
        "another subgraph": branching(3),
    }
    keys = {name: key_of(fn) for name, fn in graphs.items()}
    assert_all_differ(keys | {"backward": custom(2), "another backward": custom(3)})


def dynamic(x, **bounds):
    torch._dynamo.mark_dynamic(x, 0, **bounds)
    return x


def static(x):
    torch._dynamo.mark_static_address(x, guard=False)
    return x


def test_the_inputs_are():
    with torch.inference_mode():
        inference = randn(4, 6)
    wide_gradient = randn(4, 6, grad=True)
    wide_gradient.grad_dtype = torch.float64
    inputs = {
        "base": randn(4, 6),
        "dtype": randn(4, 6).double(),
        "shape": randn(1, 6),
        "strides": randn(6, 4).t().detach(),
        "view": randn(5, 6)[:4],
        "offset": randn(5, 6)[1:],
        "gradient": randn(4, 6, grad=True),
        "gradient's dtype": wide_gradient,
        "not a leaf": randn(4, 6, grad=True) * 1,
        "parameter": torch.nn.Parameter(randn(4, 6)),
        "static": static(randn(4, 6)),
        "inference": inference,
        "complex": randn(4, 6).cfloat()[:],
        "conjugate": randn(4, 6).cfloat().conj(),
        "dynamic": dynamic(randn(4, 6)),
        "range": dynamic(randn(4, 6), min=3, max=9),
        "magnitude": dynamic(randn(400, 6)),
    }
    keys = {name: key_of(base, x, randn(6)) for name, x in inputs.items()}
    x = randn(4, 6)
    keys["apart"], keys["aliased"] = key_of(base, x, x.clone()), key_of(base, x, x.detach())
    assert_all_differ(keys)
    assert keys["dynamic"] == key_of(base, dynamic(randn(5, 6)), randn(6))


def test_what_dynamo_assumed_of_a_size_is():
    def assuming(condition):
        def fn(x):
            return x * 2 if condition(len(x)) else x

        x = randn(12)
        torch._dynamo.maybe_mark_dynamic(x, 0)
        return key_of(fn, x)

    conditions = {"any": lambda n: True, "even": lambda n: n % 2 == 0, "not 7": lambda n: n != 7}
    assert_all_differ({name: assuming(condition) for name, condition in conditions.items()})


@contextlib.contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


def attribute(owner, name, value):
    return setting(lambda: getattr(owner, name), functools.partial(setattr, owner, name), value)


def test_the_settings_the_machine_and_the_software_are():
    matmul, host = torch.backends.cuda.matmul, hardware.host_cpu()
    deterministic = torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
    contexts = {
        "base": contextlib.nullcontext(),
        "no_grad": torch.no_grad(),
        "autocast": torch.autocast("cpu", torch.bfloat16),
        "autocast dtype": torch.autocast("cpu", torch.float16),
        "default dtype": setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
        "determinism": setting(*deterministic, True),
        "TF32": attribute(matmul, "allow_tf32", True),
        "TF32 in convolutions": attribute(torch.backends.cudnn, "allow_tf32", True),
        "reduced sums": attribute(matmul, "allow_bf16_reduced_precision_reduction", False),
        "fp16 sums": attribute(matmul, "allow_fp16_accumulation", True),
        "cuDNN": attribute(torch.backends.cudnn, "enabled", False),
        "oneDNN": attribute(torch.backends.mkldnn, "enabled", False),
        "attention": sdpa_kernel(SDPBackend.MATH),
        "memory budget": torch._functorch.config.patch(activation_memory_budget=0.5),
        "tag": torch.compiler.config.patch(cache_key_tag="mine"),
        "torch": mock.patch.object(torch.version, "git_version", "another"),
        "triton": mock.patch("triton.__version__", "another"),
        "C compiler": mock.patch.dict("os.environ", CC="another"),
        "braze": mock.patch.object(warm, "SOURCE", "another"),
        "processor": mock.patch.object(
            hardware, "host_cpu", lambda: dataclasses.replace(host, features=("another",))
        ),
    }
    assert_all_differ({name: key_of(within=context) for name, context in contexts.items()})


def test_the_gpu_that_a_graph_moves_to_is(monkeypatch):
    monkeypatch.setattr(hardware, "gpu", lambda index: hardware.H100)
    keys = {}

    def backend(module, inputs):
        (move,) = module.graph.find_nodes(op="call_method")
        move.update_arg(1, "cuda")
        for current in (0, 1):
            move.meta["example_value"].fake_device = torch.device("cuda", current)
            keys[current] = warm.key(module, inputs, Options())
        return lambda x: (x,)

    torch.compile(lambda x: x.to("meta"), backend=backend, fullgraph=True)(randn(3))
    assert_all_differ(keys)


def test_every_option_is():
    changed = {
        field.name: not field.default if type(field.default) is bool else field.default + 1
        for field in dataclasses.fields(Options)
        if isinstance(field.default, int)
    }
    keys = {name: key_of(options=Options(**{name: value})) for name, value in changed.items()}
    assert_all_differ(keys | {"base": key_of()})


def test_size_hints_and_providers_are():
    def hinted(*sizes):
        size_hints(x := randn(4, 6), 0, sizes)
        return key_of(base, x, randn(6))

    entry = metadata.EntryPoint("mine", "mine:provider", providers.ENTRY_POINTS)
    installed = key_of(within=mock.patch.object(providers, "_entry_points", lambda: [entry]))
    assert_all_differ({"one": hinted(2), "two": hinted(2, 64), "none": key_of(), "mine": installed})
    assert isinstance(key_of(options=Options(matmul_provider=print)), Unstorable)


def test_every_source_file_of_brazes_is_but_not_its_place(tmp_path):
    built = shutil.ignore_patterns("__pycache__", "*.so")
    copy = shutil.copytree(Path(warm.__file__).parent, tmp_path / "braze", ignore=built)
    digests = {"as it is": warm.source_digest(copy)}
    assert digests["as it is"] == warm.SOURCE
    for name in ("lower/pointwise.py", "targets/cpu/prelude/math.h", "runtime/executor.c"):
        (copy / name).write_text((copy / name).read_text() + " ")
        digests[name] = warm.source_digest(copy)
    assert_all_differ(digests)


@torch.compiler.allow_in_graph
def opaque(x):
    return x * 2


@torch.compiler.allow_in_graph
@functools.wraps(F.relu)
def impostor(x):
    return x * 2


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: opaque(x), randn(3)),
        (lambda x: impostor(x), randn(3)),
        (lambda x: x * 2, TwoTensor(randn(3), randn(3)).requires_grad_()),
    ],
)
def test_code_that_can_change_under_its_name_has_no_key(fn, x):
    assert isinstance(key_of(fn, x), Unstorable)


def test_a_replaced_method_does_not_pass_for_torchs(monkeypatch):
    before = key_of(lambda x: x.sinh(), randn(3))
    monkeypatch.setattr(torch.Tensor, "sinh", lambda x: x * 2)
    assert key_of(lambda x: x.sinh(), randn(3)) != before


def test_torchs_switch_turns_it_off():
    disabled = torch.compiler.config.patch(force_disable_caches=True)
    assert isinstance(key_of(within=disabled), Unstorable)
