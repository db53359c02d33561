"""Streams and graphs, which no interpreter has."""

import copy
import gc
import math
import weakref

import pytest
import torch
from support import ADAM, Trio, bits, every_optimizer, parameters, randomise_grads, snapshot

import fusestep
from fusestep._backends import triton as gpu
from fusestep._backends.triton import jit

pytestmark = pytest.mark.hardware


def test_launches_go_to_the_current_stream():
    (param,) = parameters(1000)
    optimizer, expected, stream = fusestep.optim.SGD([param], lr=1), param.detach() - 1, torch.cuda.Stream()
    optimizer.param_groups[0]["lr"] = 0
    param.grad.fill_(0)
    torch.cuda._sleep(1)
    optimizer.step()  # loading a kernel may wait for the device
    optimizer.param_groups[0]["lr"] = 1
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        param.grad.fill_(1)
        optimizer.step()
    assert not stream.query()
    stream.synchronize()
    assert bits(param) == bits(expected)


@every_optimizer
@pytest.mark.parametrize("extras", [{}, {"max_grad_norm": 1.0, "nonfinite": "skip"}], ids=["plain", "guarded"])
def test_a_captured_step_replays(case, extras, ran):
    params, rate = parameters(20, 50_000), torch.tensor(0.1)
    twins = copy.deepcopy(params)
    captured, eager = (case.ours([{"params": own, "capturable": True}], lr=rate, **extras) for own in (params, twins))
    captured.step()
    eager.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for index in range(4):
        rate.mul_(0.5)
        for param, twin in zip(params, randomise_grads(twins), strict=True):
            twin.grad[0] = math.inf if extras and index == 1 else 1
            param.grad.copy_(twin.grad)
        fusestep.zero_grad(parameters(*[3] * 100), set_to_none=False)  # other tables come and go
        graph.replay()
        eager.step()
        assert snapshot(captured) == snapshot(eager)
    assert set(ran) <= {"kernel", "kernel norm"}


def test_a_graph_keeps_its_kernels_loaded(monkeypatch, ran):
    """From Triton 3.9 on, a kernel's code is unloaded when its object is collected."""
    from triton.compiler import CompiledKernel

    def forget():
        for cache in (jit.load, gpu._sweep_kernels, gpu._norm_kernels):
            cache.cache_clear()
        gc.collect()

    forget()
    loaded, load = weakref.WeakSet(), CompiledKernel._init_handles
    monkeypatch.setattr(CompiledKernel, "_init_handles", lambda kernel: loaded.add(kernel) or load(kernel))
    (param,) = parameters(20)
    optimizer = fusestep.optim.SGD([param], lr=1, max_grad_norm=math.sqrt(5))
    param.grad.fill_(1)
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    expected, captured = param.detach() - 0.5, weakref.WeakSet(loaded)
    forget()
    fusestep.optim.SGD(parameters(3), max_grad_norm=1).step()  # Triton itself keeps the last kernel of each name
    forget()
    assert len(captured) == 4
    graph.replay()
    torch.testing.assert_close(param, expected)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_first_step_cannot_be_captured():
    optimizer = ADAM.ours(parameters(3), capturable=True)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="step before capturing"):
        optimizer.step()


def test_step_counts_move_to_the_device_and_are_saved_as_pytorch_has_them(ran):
    trio = Trio(ADAM, parameters(20))
    trio.train(1)
    (state,) = trio.ours.state.values()
    state["step"] = state["step"].cpu()
    trio.train(1)
    assert state["step"].is_cuda
    assert trio.ours.state_dict()["state"][0]["step"].is_cpu
    assert ran == {"kernel": 2}
