"""Kernels use threads only while those save time. A stand-in for PyTorch's parallel loop plays the busy machine."""

import ctypes
import time
from ctypes import CFUNCTYPE, c_int32, c_int64, c_void_p

import pytest
import torch

import fusestep
from fusestep import _native
from fusestep._torch_internals import layout

Task = CFUNCTYPE(None, c_int64, c_int64, c_void_p)
SMALL, LARGE = 40_000, 1_000_000


class ParallelLoop:
    """Runs a task on the calling thread, and then waits as if for a thread that has lost its core."""

    def __init__(self):
        self.calls, self.wait = 0, 0.0
        self.function = CFUNCTYPE(c_int32, c_int64, c_int64, c_int64, Task, c_void_p)(self.run)

    def run(self, begin, end, grain, task, context):
        self.calls += 1
        task(begin, end, context)
        time.sleep(self.wait)
        return 0

    def is_used_for(self, tensor):
        before = self.calls
        assert fusestep.get_total_norm([tensor], 1) == len(tensor)
        return self.calls > before


@pytest.fixture
def loop(monkeypatch):
    loop, library = ParallelLoop(), ctypes.CDLL(layout.library()._name)
    library.torch_parallel_for = loop.function
    monkeypatch.setattr(_native, "make_forks_safe", lambda library: True)  # which the import has done
    with monkeypatch.context() as patch:
        patch.setattr(layout, "library", lambda: library)
        _native._connect()
    yield loop
    _native._connect()


def test_a_long_wait_stops_the_use_of_threads_for_that_size_and_for_a_while(loop):
    small, large = torch.ones(SMALL), torch.ones(LARGE)
    loop.wait = 0.05
    assert loop.is_used_for(small)
    assert not loop.is_used_for(small)
    assert loop.is_used_for(large)
    assert any(loop.is_used_for(large) for _ in range(1_000_000))
