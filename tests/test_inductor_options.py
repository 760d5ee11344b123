"""Inductor's names in `options`, its configuration and its variables."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from torch._inductor import config

import braze
from braze import Options
from braze.errors import OptionError
from braze.options import FROM_INDUCTOR, UNSUPPORTED, resolve


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"max_autotune": True, "coordinate_descent_tuning": False}, Options(autotune=True)),
        ({"max-autotune": True}, Options(autotune=True)),
        ({"autotune": False, "max_autotune": True}, Options()),
        ({"triton.cudagraphs": False, "freezing": True}, Options(cuda_graphs=False, freeze=True)),
        ({"triton.num_decompose_k_splits": 0}, Options(decompose_k_counts=0)),
        ({"emulate_precision_casts": True}, Options(exact_rounding=True)),
        ({"max_autotune": True, "deterministic": True}, Options()),
        ({"batch_invariant": True, "max_autotune": True}, Options(batch_invariant=True)),
        ({"numerics": "default", "joint_custom_pre_pass": None}, Options()),
    ],
)
def test_a_name_with_a_counterpart_maps_to_it(given, expected):
    assert resolve(None, given) == expected


def test_every_option_and_mode_of_inductors_is_accepted():
    assert resolve(None, config.get_config_copy()) == Options(cuda_graphs=False)
    for options in torch._inductor.list_mode_options().values():
        resolve(None, options)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="some are newer")
def test_the_tables_hold_only_names_of_inductors():
    assert {*FROM_INDUCTOR, *UNSUPPORTED} <= set(torch._inductor.list_options())


def test_a_name_for_inductors_internals_is_logged(log):
    x = randn(5)
    compiled = torch.compile(torch.sin, backend="braze", options={"epilogue_fusion": False})
    torch.testing.assert_close(compiled(x), x.sin())
    assert "epilogue_fusion steers Inductor's internals" in log.getvalue()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"epilog_fusion": True}, "no option 'epilog_fusion'. The nearest is 'epilogue_fusion'"),
        ({"triton.cudagraph": True}, "The nearest is 'triton.cudagraphs'"),
        ({"max_autotune": "yes"}, "'max_autotune' takes a bool"),
        ({"post_grad_custom_post_pass": 3}, "'post_grad_custom_post_pass' takes a list of func"),
        ({"numerics": "strict"}, "does not support Inductor's option numerics"),
    ],
)
def test_a_mistake_is_still_an_error(given, message):
    with pytest.raises(OptionError, match=message):
        resolve(None, given)


def test_the_configuration_gives_eagers_random_numbers_even_after_a_cached_graph():
    def dropped(wrap):
        torch._dynamo.reset()
        torch.manual_seed(0)
        return wrap(lambda x: F.dropout(x))(torch.ones(64))

    want, wrap = dropped(lambda fn: fn), torch.compile(backend="braze")
    assert not dropped(wrap).equal(want)
    with config.patch(fallback_random=True):
        assert dropped(wrap).equal(want)


def test_only_what_changes_results_is_read_from_the_configuration(monkeypatch):
    with config.patch(emulate_precision_casts=True, coordinate_descent_tuning=True):
        assert resolve() == Options(exact_rounding=True)
        assert resolve(None, {"emulate_precision_casts": False}) == Options()
        monkeypatch.setenv("BRAZE_EXACT_ROUNDING", "0")
        assert resolve() == Options()


def test_deterministic_algorithms_turn_timing_off():
    torch.use_deterministic_algorithms(True)
    try:
        assert resolve("max-autotune") == Options()
        assert resolve("max-autotune", {"deterministic": False}) == Options(autotune=True)
    finally:
        torch.use_deterministic_algorithms(False)


def test_passes_add_up_in_order():
    given = {"post_grad_passes": [abs], "post_grad_custom_post_pass": max}
    with config.patch(post_grad_custom_pre_pass=min, post_grad_custom_post_pass=sum):
        assert resolve(None, given).post_grad_passes == (min, max, abs)


def test_a_configured_setting_that_braze_cannot_honour_warns():
    with config.patch(_pre_fusion_custom_pass=list), pytest.warns(match="_pre_fusion_custom_pass"):
        resolve()


def test_explain_takes_inductors_names():
    assert braze.explain(torch.sin, randn(5), options={"triton.cudagraphs": True}).kernels


def test_a_variable_counts_before_the_configuration_is_imported(monkeypatch):
    monkeypatch.delitem(sys.modules, config.__name__)
    monkeypatch.setenv("TORCHINDUCTOR_EMULATE_PRECISION_CASTS", "1")
    assert resolve() == Options(exact_rounding=True)
    assert config.__name__ not in sys.modules


PROGRAM = """
import os, sys, braze
from braze.options import resolve

os.environ["TORCHINDUCTOR_EMULATE_PRECISION_CASTS"] = "1"
assert resolve(None, {"max_autotune": True}) == braze.Options(exact_rounding=True, autotune=True)
assert not {"torch._inductor", "torch._dynamo"} & sys.modules.keys()

from torch._inductor import config
os.environ["TORCHINDUCTOR_DETERMINISTIC"] = "1"
assert resolve("max-autotune") == braze.Options(exact_rounding=True)
config.emulate_precision_casts = False
assert resolve() == braze.Options()
"""


@pytest.mark.slow
def test_the_variables_count_without_importing_inductor():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
