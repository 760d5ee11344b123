"""What braze spares torch in a first call changes no result, and no log that was asked for."""

import math
import random
import threading
import types
from unittest import mock

import networkx
import pytest
import torch
from harness import randn
from torch._C._dynamo import guards

from braze.backend import braze
from braze.frontend import overheads
from braze.frontend.tracing.partition import minimum_cut


@pytest.mark.parametrize("seed", range(40))
def test_the_cut_is_the_one_that_networkx_finds(seed):
    draw, graph = random.Random(seed), networkx.DiGraph()
    graph.add_nodes_from(["source", "sink"])
    for k in range(20):
        graph.add_edge((k, "in"), (k, "out"), capacity=draw.choice([0, 1, 2, 3, 8, 8, math.inf]))
        for operand in draw.sample(range(k), min(k, 2)):
            graph.add_edge((operand, "out"), (k, "in"), capacity=math.inf)
        if k < 10 and draw.random() < 0.5:
            graph.add_edge("source", (k, "in"), capacity=math.inf)
        if k > 10 and draw.random() < 0.3:
            graph.add_edge((k, "in"), "sink", capacity=math.inf)
    try:
        expected = networkx.minimum_cut(graph, "source", "sink")
    except networkx.NetworkXUnbounded:
        with pytest.raises(networkx.NetworkXUnbounded):
            minimum_cut(networkx.minimum_cut, graph, "source", "sink")
    else:
        assert minimum_cut(None, graph, "source", "sink") == expected


def test_only_the_guards_of_brazes_frames_go_untimed(monkeypatch):
    timed = mock.Mock(wraps=guards.profile_guard_manager)
    monkeypatch.setattr(torch._dynamo.guards, "profile_guard_manager", timed)
    overheads.leave_guards_untimed()
    torch.compile(lambda x: x + 1, backend=braze)(randn(4))
    assert timed.call_count == 0
    torch.compile(lambda x: x + 2, backend="eager")(randn(4))
    assert timed.call_count == 1


def test_aotautograd_still_logs_its_graphs_when_asked(monkeypatch):
    logger = torch._functorch._aot_autograd.graph_compile.aot_graphs_log
    monkeypatch.setattr(logger, "isEnabledFor", lambda level: True)
    monkeypatch.setattr(logger, "handle", handle := mock.Mock())
    with torch.compiler.config.patch(cache_key_tag="logged"):
        torch.compile(lambda x: x.sin(), backend=braze)(randn(4, grad=True))
    assert any("aten.cos" in call.args[0].getMessage() for call in handle.call_args_list)


def test_another_thread_sees_no_replacement():
    owner, seen = types.SimpleNamespace(name=lambda: "torch's"), []
    with overheads.replaced(owner, "name", lambda: "braze's"):
        seen.append(owner.name())
        (thread := threading.Thread(target=lambda: seen.append(owner.name()))).start()
        thread.join()
    assert [*seen, owner.name()] == ["braze's", "torch's", "torch's"]
