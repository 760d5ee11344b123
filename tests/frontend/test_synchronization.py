"""No thread is on its way to synchronize a device while a capture runs."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from braze.frontend import synchronization


@pytest.fixture
def calls(monkeypatch):
    """In place of the driver's call, one in C that waits until its lock is released."""
    gate = threading.Lock()

    def synchronize():
        torch._C._cuda_synchronize()

    gate.acquire()
    monkeypatch.setattr(torch._C, "_cuda_synchronize", gate.acquire, raising=False)
    monkeypatch.setattr(synchronization, "_CALLERS", {synchronize.__code__})
    with ThreadPoolExecutor(1) as pool:
        yield gate, lambda: pool.submit(synchronize)


def started(start):
    call = start()
    while not synchronization._is_running(synchronization._CALLERS):
        time.sleep(0.001)
    return call


def test_a_capture_waits_for_a_thread_that_has_started_and_holds_back_the_next(calls, monkeypatch):
    gate, start = calls
    monkeypatch.setattr(synchronization, "PATIENCE", 20)
    assert synchronization.delay(lets_go=False) == []
    started(start)
    threading.Timer(0.05, gate.release).start()
    undoing = synchronization.delay(lets_go=False)
    assert undoing and not synchronization._is_running(synchronization._CALLERS)
    gate.release()
    with pytest.raises(TimeoutError):
        (second := start()).result(0.05)
    for undo in undoing:
        undo()
    second.result()


def test_there_is_no_capture_while_a_thread_goes_on_waiting(calls):
    gate, start = calls
    started(start)
    try:
        assert synchronization.delay(lets_go=True) is None
        assert torch._C._cuda_synchronize == gate.acquire
    finally:
        gate.release()
