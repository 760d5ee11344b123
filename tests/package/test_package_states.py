"""States share a model's weights and nothing else."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import randn
from packaging_models import Recurrent, assert_same, export, loaded

import braze
from braze.errors import InputError


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    program = torch.export.export(Recurrent(), (randn(4),))
    return braze.package(program, tmp_path_factory.mktemp("states") / "recurrent.braze")


def test_states_and_their_model_do_not_see_each_other(path):
    model = braze.load(path)
    assert_same(model, models_twin := Recurrent(), randn(4))
    pairs = [(model, models_twin), *((model.new_state(), Recurrent()) for _ in range(2))]
    for turn in (1, 2, 1, 0, 1, 2, 0):
        assert_same(*pairs[turn], randn(4))
    state, twin = pairs[1]
    torch.testing.assert_close(state.buffers(), dict(twin.named_buffers()))
    with pytest.raises(InputError, match="x and memory share memory"):
        state(state.buffers()["memory"])


def test_a_reset_starts_one_state_again_in_the_same_memory(path):
    model = braze.load(path)
    with torch.inference_mode():
        state = model.new_state()
    other, others_twin, memory = model.new_state(), Recurrent(), state.buffers()["memory"]
    for _ in range(2):
        assert_same(state, Recurrent(), randn(4))
        assert_same(other, others_twin, randn(4))
        state.reset()
    assert state.buffers()["memory"] is memory


def test_new_weights_reach_every_state_and_new_buffers_wait_for_a_reset(path):
    model, twin = braze.load(path), Recurrent()
    state, new = model.new_state(), {"weight": randn(4, 4), "memory": randn(4)}
    model.load_state_dict(new)
    twin.load_state_dict({"weight": new["weight"]}, strict=False)
    assert_same(state, twin, randn(4))
    model(randn(4))
    state.reset()
    for fresh in (state, model.new_state()):
        (twin := Recurrent()).load_state_dict(new)
        assert_same(fresh, twin, randn(4))


def test_threads_run_their_own_states_and_take_turns_at_a_shared_one(path):
    model, x = braze.load(path), randn(4)
    shared = model.new_state()

    def converse(inputs):
        state, twin = model.new_state(), Recurrent()
        for own in inputs:
            assert_same(state, twin, own)
            shared(x)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(converse, randn(4, 50, 4)))
    assert shared.buffers()["calls"] == 200


def test_a_state_needs_the_weights(tmp_path):
    model = loaded(torch.export.export(Recurrent(), (randn(4),)), tmp_path, weights=False)
    with pytest.raises(InputError, match="Give it weights with load_state_dict"):
        model.new_state()
    model.load_state_dict(Recurrent().state_dict())
    assert_same(model.new_state(), Recurrent(), randn(4))


def test_a_model_that_mutates_nothing_has_empty_states(tmp_path):
    state = loaded(export(torch.sin, randn(3)), tmp_path).new_state()
    state.reset()
    assert_same(state, torch.sin, randn(3))
    assert state.buffers() == {}
