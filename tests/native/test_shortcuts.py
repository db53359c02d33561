"""The ways by which a usual step saves time. Each must give what the long way gives."""

import ctypes
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import ADAMW, parameters, plan_of, snapshot, with_grad

import fusestep
from fusestep import _native
from fusestep._native import Reason
from fusestep._runtime.tensor_list import ZERO
from fusestep._torch_internals import shortcuts


@pytest.fixture
def stop_shortcuts():
    def stop():
        with mock.patch.object(shortcuts, "find_shortcuts", lambda: None):
            _native._connect()

    yield stop
    _native._connect()


def reasons_of(tensors):
    return {entry.position: entry.reasons for entry in plan_of(ZERO, [tensors]).flagged()}


def freed():
    tensor = torch.ones(9)
    tensor.untyped_storage().resize_(8)
    return tensor


def guarded():
    """PyTorch refuses to give its address, as for a CUDA graph's output that has been overwritten."""
    tensor = torch.ones(3)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def test_they_are_found():
    assert shortcuts.find_shortcuts() is not None


def test_they_are_found_by_an_import_under_a_fake_mode():
    code = """
import warnings, torch._subclasses
with torch._subclasses.FakeTensorMode(), warnings.catch_warnings():
    warnings.simplefilter("error")
    import fusestep
    assert fusestep._torch_internals.shortcuts.find_shortcuts()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_they_are_left_alone_if_a_field_is_not_found(monkeypatch):
    monkeypatch.setattr(shortcuts, "dtype_code", lambda dtype: 12345)
    assert shortcuts.find_shortcuts() is None


def test_reading_fields_and_asking_for_them_find_the_same_reasons(stop_shortcuts):
    cases = [
        (torch.ones(()), 0),
        (torch.ones(0, 3), 0),
        (torch.ones(9)[2:], 0),
        (torch.ones(2, 3, 1, 2, 3).permute(4, 0, 2, 1, 3), 0),
        (torch.ones([2] * 6), 0),
        (torch.ones([2] * 6)[..., 1:], Reason.LAYOUT),
        (torch.ones(4, 4)[:, :2], Reason.LAYOUT),
        (torch.ones(1).expand(3), Reason.LAYOUT),
        (torch.ones(3, dtype=torch.int32), Reason.OPAQUE),
        (torch.ones(3, dtype=torch.complex64).conj(), Reason.INDIRECT),
        (torch._lazy_clone(torch.ones(3)), 0),
        (freed(), Reason.STORAGE),
        (guarded(), Reason.OPAQUE),
    ]
    tensors, expected = [tensor for tensor, _ in cases], {at: found for at, (_, found) in enumerate(cases) if found}
    assert reasons_of(tensors) == expected
    stop_shortcuts()
    assert reasons_of(tensors) == expected


def test_reading_fields_and_asking_for_them_train_alike(stop_shortcuts, ran):
    def train():
        torch.manual_seed(0)
        params = parameters(*([2] * dim for dim in range(8)), *[5] * 70)
        params += [torch.randn(9, dtype=dtype)[2:].requires_grad_() for dtype in (torch.bfloat16, torch.float64)]
        optimizer = ADAMW.ours(params, max_grad_norm=1.0)
        for step in range(4):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            sum(param.square().sum() for param in params[step:]).backward()
            optimizer.step()
        return snapshot(optimizer)

    expected = train()
    stop_shortcuts()
    assert train() == expected
    assert ran.keys() == {"kernel", "kernel norm"}


ALIASES = {
    "itself": lambda tensor: tensor,
    "data": lambda tensor: tensor.data,
    "a later part": lambda tensor: tensor[16:],
    "numpy": lambda tensor: torch.from_numpy(tensor.numpy()[16:]),
    "dlpack": lambda tensor: torch.from_dlpack(tensor[16:]),
    "an address": lambda tensor: torch.frombuffer((ctypes.c_char * 8).from_address(tensor[16].data_ptr()), dtype=float),
    "a slice of its storage": lambda tensor: torch.empty(0).set_(tensor.untyped_storage()[64:128]),
}


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("others", [0, 5, 3000])
def test_shared_memory_is_found_among_tensors_that_each_have_their_own(alias, others):
    tensors = [torch.ones(32) for _ in range(others + 1)]
    assert reasons_of(tensors) == {}
    shared = others // 2
    found = reasons_of([*tensors, ALIASES[alias](tensors[shared])])
    assert found == {shared: Reason.OVERLAP, others + 1: Reason.OVERLAP}


@pytest.mark.parametrize("owner", [torch.Tensor, torch.nn.Parameter])
def test_a_property_that_replaces_grad_is_heeded(owner, monkeypatch, ran):
    param, other = torch.nn.Parameter(torch.zeros(3)), torch.full((3,), 2.0)
    param.grad = torch.ones(3)
    monkeypatch.setattr(owner, "grad", property(lambda _: other), raising=False)
    fusestep.optim.SGD([param], lr=1).step()
    assert param.tolist() == [-2] * 3
    assert ran == {"kernel": 1}


def test_a_function_mode_that_replaces_grad_is_heeded(ran):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return 2 * result if function == torch.Tensor.grad.__get__ else result

    param = with_grad(torch.ones(3))
    optimizer = fusestep.optim.SGD([param], lr=1)
    with Doubling():
        optimizer.step()
    assert param.tolist() == [-2] * 3
    assert ran == {"kernel": 1}


@pytest.mark.parametrize("count", [1, 2, 5])
def test_threads_that_take_pieces_update_each_element_once(count, threads, ran):
    grads = [torch.randn(size) for size in (2**23 + 12_345, 0, 7, 2**17, 300_001)]
    threads(1)
    norm = fusestep.get_total_norm(grads, dtype=torch.float64)
    threads(count)
    params = list(map(with_grad, grads))
    fusestep.optim.SGD(params, lr=1).step()
    assert all(torch.equal(param, -param.grad) for param in params)
    assert fusestep.get_total_norm(grads, dtype=torch.float64) == norm
    assert norm.item() == pytest.approx(torch.cat(grads).double().norm().item(), rel=1e-12)
    assert ran == {"kernel": 5, "kernel norm": 10}
