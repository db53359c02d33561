"""On a device without kernels, a step does the work of PyTorch's own, and no more."""

import copy
import math
import os
import subprocess
import sys
from collections import Counter
from importlib import import_module

import pytest
import torch
from support import ADAM, ADAMW, CASES, RPROP, SGD, Trio, bits, parameters, snapshot, started_scaler
from torch.utils._python_dispatch import TorchDispatchMode

import fusestep
from fusestep import _native
from fusestep._native import devices
from fusestep._runtime import device_support, pytorch_step
from fusestep._torch_internals import stepping


def with_floats(case):
    """PyTorch refuses some tensor hyperparameters with some flags."""
    plain = {key: tuple(map(float, x)) if isinstance(x, tuple) else x for key, x in case.options.items()}
    return case._replace(options={key: float(x) if torch.is_tensor(x) else x for key, x in plain.items()})


PYTORCHS = [with_floats(case) for case in CASES if hasattr(torch.optim, case.name)]
ON_NUMBERS = ("_local_scalar_dense", "scalar_tensor", "fill_")
FUSED = [case for case in PYTORCHS if case.has_fused]


@pytest.fixture
def without_triton(monkeypatch, ran):
    """CPU tensors count as those of a GPU that has no kernels."""
    with monkeypatch.context() as patch:
        patch.setattr(devices, "EMULATED", True)
        patch.setattr(device_support, "_reasons", {1: "Triton is not installed"})
        patch.setattr(device_support, "allowed", devices.HOST)
        _native._connect()
        yield
    _native._connect()


class Work(TorchDispatchMode):
    """Counts operations, other than views and those on one number of the host's."""

    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if function.namespace == "aten" and not function.is_view and name not in ON_NUMBERS:
            self.names[name] += 1
        return function(*args, **(kwargs or {}))


def work_of(step):
    with Work() as work:
        step()
    return work.names


def pair(case, params, precision="auto", **flags):
    twins = copy.deepcopy(params)
    for twin, param in zip(twins, params, strict=True):
        twin.grad = param.grad.clone()
    ours, theirs = case.ours(params, precision=precision, **flags), case.theirs(twins, **flags)
    ours.step()
    theirs.step()
    return ours, theirs


@pytest.mark.parametrize("case", PYTORCHS, ids=str)
def test_a_step_does_no_more_than_pytorchs(case, without_triton):
    ours, theirs = pair(case, parameters(*[3] * 10), foreach=True)
    assert work_of(ours.step).total() <= work_of(theirs.step).total()


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_a_step_on_matrices_is_pytorchs(name, without_triton, ran):
    params = parameters(*[(rows, 4) for rows in range(2, 8)])
    twins = copy.deepcopy(params)
    for twin, param in zip(twins, params, strict=True):
        twin.grad = param.grad.clone()
    ours, theirs = getattr(fusestep.optim, name)(params), getattr(torch.optim, name)(twins)
    works = [[work_of(optimizer.step) for _ in range(3)][-1] for optimizer in (ours, theirs)]
    assert works[0].total() <= works[1].total()
    assert ran["pytorch"] >= 2 * len(params)
    torch.testing.assert_close(params, twins)


@pytest.mark.parametrize("case", FUSED, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fused_is_pytorchs_operation(case, dtype, without_triton):
    ours, theirs = pair(case, parameters(*[3] * 10, dtype=dtype), fused=True, precision=None)
    work = work_of(ours.step)
    assert work == work_of(theirs.step)
    assert sum(count for name, count in work.items() if name.startswith("_fused")) == 1
    assert "PyTorch's fused  it is on cpu, and Triton is not installed" in fusestep.explain(ours)


@pytest.mark.parametrize("case", [ADAMW, RPROP], ids=str)
@pytest.mark.parametrize("capturable", [False, True])
def test_a_device_whose_memory_cannot_be_seen(case, capturable, monkeypatch, ran):
    """The meta device stands in for MPS and XPU, and lets counts be on a device."""
    module = import_module(getattr(torch.optim, case.name).__module__.replace("adamw", "adam"))
    monkeypatch.setattr(module, "_get_capturable_supported_devices", lambda **_: ["meta"])
    monkeypatch.setattr(pytorch_step, "has_capturable_step", stepping.has_capturable_step.__wrapped__)
    with torch.device("meta"):
        params = parameters(*[3] * 10)
    ours, theirs = pair(case, params, foreach=True, capturable=capturable)
    assert work_of(ours.step) == work_of(theirs.step)
    assert ran["pytorch"] >= 10


@pytest.mark.parametrize("case", PYTORCHS, ids=str)
def test_results_with_clipping(case, without_triton, ran):
    for flags in [{"foreach": True}, {"foreach": False}] + [{"fused": True}] * case.has_fused:
        Trio(case, [*parameters(20), *parameters(3, dtype=torch.float64)], max_grad_norm=1.0, **flags).train(2)
    assert "kernel" not in ran


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
@pytest.mark.parametrize("kind", [torch.amp.GradScaler, fusestep.GradScaler])
@pytest.mark.parametrize("case", [SGD, ADAM], ids=str)
def test_scaling_and_skipping(case, kind, max_grad_norm, fused, without_triton, ran):
    (param,) = params = parameters(20)
    (twin,) = twins = copy.deepcopy(params)
    ours, theirs = case.ours(params, fused=fused, max_grad_norm=max_grad_norm), case.theirs(twins)
    scaler = started_scaler(kind)
    for is_bad in (True, False, False, True, False):
        twin.grad, before = torch.randn(20), snapshot(ours)
        param.grad = twin.grad * (math.inf if is_bad else scaler.get_scale())
        scaler.step(ours)
        scaler.update()
        if is_bad:
            assert snapshot(ours) == before
        else:
            assert bits(param.grad) == bits(twin.grad)
            torch.nn.utils.clip_grad_norm_(twins, max_grad_norm or math.inf)
            theirs.step()
            torch.testing.assert_close(param, twin)
    assert ran["pytorch"] >= 2


def test_a_fused_step_obeys_a_flag_on_the_device():
    """Meta tensors have no values, so a step that waited for the flag could only go ahead."""
    with torch.device("meta"):
        optimizer = ADAM.ours(parameters(3, 3))
        optimizer.param_groups[0]["fused"] = True
        optimizer.step()
        optimizer.grad_scale, optimizer.found_inf = torch.ones(()), torch.ones(())
    work = work_of(optimizer.step)
    assert (work["_fused_adam_"], work["_foreach_sub_"], work["_foreach_mul"], work["_foreach_mul_"]) == (1, 1, 0, 0)


@pytest.mark.parametrize(("precision", "device"), [(None, "meta"), ("full", "cpu")])
def test_counts_go_to_the_device_only_for_a_fused_operation(precision, device):
    with torch.device("meta"):
        (param,) = params = parameters(3, dtype=torch.bfloat16)
    optimizer = ADAM.ours(params, precision=precision)
    optimizer.step()
    optimizer.param_groups[0]["fused"] = True
    optimizer.step()
    assert optimizer.state[param]["step"].device.type == device


def test_scaled_copies_of_gradients_are_bounded(monkeypatch, without_triton):
    monkeypatch.setattr(pytorch_step, "_COPIED_ELEMENTS", 10)
    trio = Trio(ADAMW, parameters(4, 4, 4, 30, 4), max_grad_norm=1.0, fused=True)
    trio.train(2)
    assert work_of(trio.ours.step)["_fused_adamw_"] == 4


def test_a_fused_step_bumps_versions(without_triton):
    (param,) = params = parameters(3)
    loss = (param * param).sum()
    ADAMW.ours(params, fused=True).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_rule_of_ones_own_is_not_handed_to_pytorch(without_triton):
    class Ascent(fusestep.optim.SGD):
        @staticmethod
        def update_rule(param, grad, state, *, lr):
            return param + lr * grad

    (param,) = params = parameters(3)
    expected = param.detach() + param.grad
    Ascent(params, lr=1, fused=True).step()
    torch.testing.assert_close(param, expected)


OFF = """
import torch, fusestep
from fusestep._backends.counters import counts
table = torch.nn.Embedding(4, 2, sparse=True)
model = torch.nn.Sequential(table, torch.nn.Linear(2, 1))
optimizer = fusestep.optim.Adagrad(model.parameters(), max_grad_norm=1)
for _ in range(2):
    model(torch.tensor([1])).backward(torch.ones(1, 1))
    print(fusestep.explain(optimizer))
    fusestep.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
print([name for name, count in counts.items() if count and "kernel" in name])
"""


def test_the_off_switch():
    environment = os.environ | {"FUSESTEP_BACKEND": "operations", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", OFF], env=environment, text=True)
    assert "foreach  FUSESTEP_BACKEND=operations turns all kernels off" in output
    assert output.endswith("[]\n")
