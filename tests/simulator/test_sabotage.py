"""Each test takes a safeguard, of fusestep or its caller, out of a step that works, and sees the simulator notice."""

from collections import OrderedDict

import pytest
import torch
import triton

import fusestep
from fusestep._backends import triton as gpu
from fusestep._backends.triton import jit, table


@pytest.fixture
def forget_kernels():
    """Makes the next step load its kernels again. It does not check them again."""
    caches = jit.load, gpu._sweep_kernels, gpu._norm_kernels

    def forget():
        for cache in caches:
            cache.cache_clear()

    yield forget
    forget()


def descending(count=4096, offset=0):
    """Returns a parameter that each step lowers by 1, and its optimizer, after one step."""
    param = torch.zeros(offset + count)[offset:].requires_grad_()
    param.grad = torch.ones_like(param)
    optimizer = fusestep.optim.SGD([param], lr=1)
    optimizer.step()
    assert param.eq(-1).all()
    return param, optimizer


def test_without_the_alignment_guard(monkeypatch, forget_kernels):
    _, optimizer = descending(offset=1)
    load = jit.load
    monkeypatch.setattr(jit, "load", lambda source, **more: load(source.replace("% 16 == 0", "% 1 == 0"), **more))
    forget_kernels()
    optimizer.step()
    with pytest.raises(RuntimeError, match="fusestep_elements: misaligned address"):
        torch.cuda.synchronize()


def test_without_the_barriers_of_a_norm(monkeypatch, forget_kernels):
    values, utils = torch.ones(4096), triton.runtime.driver.active.utils
    assert fusestep.get_total_norm(values) == 64
    load = utils.load_binary
    monkeypatch.setattr(
        utils, "load_binary", lambda name, code, *more: load(name, code.replace(b"bar.sync", b"bar.warp.sync"), *more)
    )
    forget_kernels()
    with pytest.raises(RuntimeError, match="fusestep_norm_parts: a race in shared memory"):
        fusestep.get_total_norm(values).item()


@pytest.mark.parametrize("waits", [True, False])
def test_without_the_wait_for_a_gradient(waits):
    (param, optimizer), side = descending(), torch.cuda.Stream()
    param.grad.fill_(10)
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        optimizer.step()
    torch.cuda.synchronize()
    assert param.eq(-11 if waits else -2).all()


@pytest.mark.parametrize("shares_tables", [False, True])
def test_without_a_table_for_each_stream(shares_tables, monkeypatch):
    """The second stream does not wait for the first one's upload."""
    values = torch.ones(4096)
    assert fusestep.get_total_norm(values) == 64
    monkeypatch.setattr(table.upload, "_tables", OrderedDict())  # an earlier test's may have the same addresses
    monkeypatch.setattr(table.upload, "_size", 0)
    if shares_tables:
        monkeypatch.setattr(table, "current_stream", lambda device: 0)
    fusestep.get_total_norm(values[:9])
    with torch.cuda.stream(torch.cuda.Stream()):
        assert (fusestep.get_total_norm(values[:9]).item() == 3) != shares_tables
        torch.cuda.synchronize()
        assert fusestep.get_total_norm(values[:9]).item() == 3  # so the missing wait was the only fault


@pytest.mark.parametrize("keeps_tables", [True, False])
def test_without_keeping_a_captured_table(keeps_tables, monkeypatch):
    (param, optimizer), graph = descending(), torch.cuda.CUDAGraph()
    if not keeps_tables:
        monkeypatch.setattr(table._captured, "take", lambda words, device: table._pinned(len(words), device))
    with torch.cuda.graph(graph):
        optimizer.step()
    graph.replay()
    if keeps_tables:
        assert param.eq(-2).all()
    else:
        with pytest.raises(RuntimeError, match="freed too early"):
            torch.cuda.synchronize()
