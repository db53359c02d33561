"""Where the host's kernels cannot load or are wrong, training goes on with PyTorch's operations."""

import pytest
import torch
from llvmlite import ir
from support import ADAMW, Lion, Trio, forget_kernels, parameters

import fusestep
from fusestep._backends.llvm import jit
from fusestep._native import devices
from fusestep._runtime import device_support


def refuse_to_load(monkeypatch):
    def load(*args):
        raise RuntimeError("Permission denied")

    monkeypatch.setattr(jit, "load", load)
    return "Permission denied"


def multiply_wrongly(monkeypatch):
    monkeypatch.setattr(ir.IRBuilder, "fmul", ir.IRBuilder.fadd)
    return "do not do what they say"


@pytest.fixture
def new_host(monkeypatch):
    for name, value in {"_reasons": {}, "_warned": {}, "allowed": devices.ALL, "known": 0}.items():
        monkeypatch.setattr(device_support, name, value)
    forget_kernels()
    yield
    forget_kernels()


@pytest.mark.parametrize("sabotage", [refuse_to_load, multiply_wrongly])
def test_training_goes_on_with_one_warning(sabotage, new_host, monkeypatch, ran):
    cause, trio = sabotage(monkeypatch), Trio(ADAMW, parameters(100, (3, 5)))
    with pytest.warns(UserWarning, match=f"operations on cpu .*{cause}") as caught:
        trio.train(3)
        grads = torch.cat([param.grad.flatten() for param in trio.params])
        torch.testing.assert_close(fusestep.clip_grad_norm_(trio.params, 0.1), grads.norm())
    assert len(caught) == 1
    assert "kernel" not in ran
    assert cause in str(fusestep.explain(trio.ours))


def test_a_sound_host_is_probed_once(new_host, monkeypatch, ran):
    probes, probe = [], device_support.probe
    monkeypatch.setattr(device_support, "probe", lambda: probes.append(probe()))
    Trio(ADAMW, parameters(100)).train(3)
    assert probes == [None]
    assert ran == {"kernel": 3}


def test_a_recorded_optimizer_goes_on_too(new_host, monkeypatch, ran):
    cause, params = refuse_to_load(monkeypatch), parameters(*[(24, 20)] * 200)
    twins = [param.detach().clone() for param in params]
    for twin, param in zip(twins, params, strict=True):
        twin.grad = param.grad
    optimizers = fusestep.convert(Lion(params)), Lion(twins)
    with pytest.warns(UserWarning, match=f"operations on cpu .*{cause}"):
        for optimizer in optimizers * 3:
            optimizer.step()
    torch.testing.assert_close(params, twins)
    assert "kernel" not in ran
