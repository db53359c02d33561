"""What a step asks of the device, and that the host never waits for it."""

import copy
import math
import weakref
from functools import partial

import pytest
import torch
from interrupting import run_until
from support import (
    ADAM,
    ADAMW,
    FLOATS,
    SGD,
    Trio,
    bits,
    every_optimizer,
    parameters,
    snapshot,
    some_optimizers,
    started_scaler,
    with_grad,
)

import fusestep
from fusestep import optim
from fusestep._backends import triton as gpu
from fusestep._backends.triton import jit, table

MAP, NORM = ["scalars", "elements"], ["norm_parts", "norm_total"]
ALLOCATING = {"empty", "_to_copy", "set_", "new_empty", "copy_"}  # the last three by Triton's interpreter


@some_optimizers
@pytest.mark.parametrize("count", [1, 70])
def test_launches_do_not_grow_with_tensors_or_groups(case, count, launched, no_waiting):
    params = parameters(*[3] * count)
    optimizer = case.ours([{"params": [param], "lr": 0.01 * (index + 1)} for index, param in enumerate(params)])
    for options, expected in (({}, MAP), ({"max_grad_norm": 1.0, "nonfinite": "skip"}, NORM + MAP)):
        fusestep.convert(optimizer, **options)
        optimizer.step()
        launched.clear()
        with no_waiting() as operations:
            optimizer.step()
        assert launched == expected
        assert operations <= ALLOCATING


def test_each_variant_has_its_launches_and_all_share_a_norm(launched):
    params = [param for _ in range(3) for dtype in FLOATS for param in parameters(3, dtype=dtype)]
    groups = [{"params": params[:8]}, {"params": params[8:10], "amsgrad": True}, {"params": params[10:], "lr": 0.3}]
    ADAMW.ours(groups, max_grad_norm=1.0, nonfinite="skip").step()
    assert launched == NORM + MAP * 6


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda params: fusestep.clip_grad_norm_(params, 1.0), NORM + MAP),
        (lambda params: fusestep.clip_grad_norm_(params, 1.0, 3), NORM + MAP),
        (lambda params: fusestep.get_total_norm(params, math.inf), NORM),
        (lambda params: fusestep.clip_grad_value_(params, 1.0), MAP),
        (lambda params: fusestep.zero_grad(params, set_to_none=False), MAP),
    ],
)
def test_clipping_and_zeroing(call, expected, launched, no_waiting):
    params = parameters(*[3] * 20)
    with no_waiting() as operations:
        call(params)
    assert launched == expected
    assert operations <= ALLOCATING


def test_a_limit_on_the_device_stays_there(no_waiting):
    param, limit = with_grad(torch.tensor([6.0, 8.0])), torch.tensor(5.0)
    optimizer = optim.SGD([param], lr=1, max_grad_norm=limit)
    with no_waiting():
        fusestep.clip_grad_norm_([param], limit)
        limit.mul_(0.1)
        optimizer.step()
    torch.testing.assert_close([param.grad, param], [torch.tensor([3.0, 4.0]), torch.tensor([-0.3, -0.4])])


def test_a_capture_allocates_no_pinned_memory_and_frees_none(monkeypatch):
    (param,) = params = parameters(3)
    optimizer, expected = optim.SGD(params, lr=0.25), param.detach() - param.grad * 0.5
    optimizer.step()
    monkeypatch.setattr(jit, "is_capturing", lambda device: True)
    monkeypatch.setattr(table, "_pinned", lambda size, device: pytest.fail("pinned memory was allocated"))
    sources, copy_to = [], table._copy_to
    monkeypatch.setattr(table, "_copy_to", lambda *given: sources.append(weakref.ref(given[2])) or copy_to(*given))
    optimizer.step()
    torch.testing.assert_close(param, expected)
    assert len({source().data_ptr() for source in sources}) == 2


def test_the_check_for_waiting_can_fail(no_waiting):
    optimizer = ADAM.ours(parameters(3), nonfinite="raise")
    with pytest.raises(RuntimeError, match="synchronizing"), no_waiting():
        optimizer.step()


@every_optimizer
@pytest.mark.parametrize("unscales", [False, True])
def test_scaled_training_waits_only_until_it_has_state(case, unscales, no_waiting, ran):
    params = [*parameters(20, 5), *parameters(3, dtype=torch.float64), with_grad(torch.randn(2, 3).T)]
    optimizer = case.ours(params, lr=torch.tensor(0.01), max_grad_norm=1.0)
    optimizer.step()
    ran.clear()
    scaler = started_scaler()
    for is_bad in (True, False, True, False):
        params[1].grad.fill_(math.inf if is_bad else 1)
        before = snapshot(optimizer), bits(params[3].grad)
        if unscales:
            scaler.unscale_(optimizer)
        with no_waiting():
            scaler.step(optimizer)
            skipped, norm = optimizer.step_skipped, optimizer.grad_norm
        scaler.update()
        assert skipped == ~norm.isfinite() == is_bad == (snapshot(optimizer) == before[0])
        assert unscales or is_bad == (bits(params[3].grad) == before[1])
    assert scaler.get_scale() == 256
    assert ran["interpreter"] == 4


@every_optimizer
def test_a_tensor_learning_rate_is_read_on_the_device(case, no_waiting, ran):
    trio, rate = Trio(case, parameters(20)), torch.zeros((), dtype=torch.bfloat16)
    trio.ours.param_groups[0]["lr"] = rate
    trio.ours.step = no_waiting()(trio.ours.step)
    for value in (0.5, 0.125):
        rate.fill_(value)
        for peer in trio.peers:
            peer.param_groups[0]["lr"] = value
        trio.train(1)
    assert ran == {"kernel": 2}


@every_optimizer
@pytest.mark.parametrize("options", [{}, {"nonfinite": "skip"}], ids=str)
def test_a_first_step_loads_the_kernels_of_the_second(case, options, monkeypatch, launched):
    gpu._sweep_kernels.cache_clear()
    jit.load.cache_clear()
    optimizer = case.ours(parameters(3), **options)
    optimizer.step()
    assert not optimizer.step_skipped  # waits, as a capture does before it begins
    monkeypatch.setattr(jit, "_options", lambda kernel: pytest.fail("a kernel was loaded"))
    optimizer.step()
    assert launched.count("elements") == 2


def test_the_outcome_outlives_the_buffer_of_a_given_norm():
    optimizer, norm = SGD.ours(parameters(3), nonfinite="skip"), torch.tensor(math.inf)
    optimizer.step(grad_norm=norm)
    norm.zero_()
    assert (optimizer.step_skipped, optimizer.grad_norm) == (True, math.inf)


def test_plain_tensors_inside_a_transform_take_kernels(ran):
    plain = torch.tensor([3.0, 4.0])
    assert torch.func.grad(lambda x: x * fusestep.get_total_norm(plain))(torch.ones(())) == 5
    assert ran == {"kernel norm": 1}


def test_an_unchanged_table_is_not_uploaded_again(uploaded):
    params = parameters(*[3] * 20)
    optimizer = ADAM.ours(params, lr=0.0123)
    optimizer.step()
    uploaded.clear()
    optimizer.step()
    assert not uploaded

    optimizer.param_groups[0]["lr"] = 0.0124
    optimizer.step()
    (numbers,) = uploaded
    old, params[7].grad = params[7].grad, torch.full((3,), math.nan)
    optimizer.step()
    assert numbers < uploaded[1]
    assert params[7].isnan().all()
    params[7].grad = old
    optimizer.step()
    assert len(uploaded) == 2


def test_ctrl_c_leaves_no_upload_half_done():
    device = torch.empty(0).device
    for line in range(1, run_until(None, partial(table._Uploads(), bytes(8), device)) + 1):
        upload = table._Uploads()
        run_until(line, partial(upload, bytes(8), device))
        assert not upload._lock.locked() and bool(upload._size) == bool(upload._tables), line


@every_optimizer
def test_a_skipped_first_step_makes_no_state(case, ran):
    # Each is a list of the parameters that have a gradient, and whether it is bad.
    history = [([0, 1], True), ([0, 2], True), ([0], False), ([1, 0], True), ([0, 2], False), ([0, 1, 2], False)]
    params = parameters(20, 20, 20)
    twins = copy.deepcopy(params)
    optimizer, peer = case.ours(params, nonfinite="skip"), case.ours(twins)
    for present, is_bad in history:
        for index, (param, twin) in enumerate(zip(params, twins, strict=True)):
            param.grad = twin.grad = torch.randn(20) / (not is_bad) if index in present else None
        optimizer.step()
        if not is_bad:
            peer.step()
        for saved in (optimizer, copy.deepcopy(optimizer)):
            torch.testing.assert_close(saved.state_dict()["state"], peer.state_dict()["state"], rtol=0, atol=0)
        assert list(map(bits, params)) == list(map(bits, twins))
    assert set(ran) == {"kernel", "kernel norm"}


def test_a_first_step_is_still_to_come_after_a_skip_and_other_changes():
    param = with_grad(torch.full((2, 3), math.inf))
    optimizer = optim.SGD([param], lr=0.1, momentum=0.9, dampening=0.5, nonfinite="skip")
    optimizer.step()
    optimizer.state[param]["note"] = 7
    assert optimizer.state_dict()["state"] == {0: {"note": 7}}
    optimizer.nonfinite = "propagate"
    param.data = torch.zeros(3, 2).T
    param.grad = torch.ones_like(param)
    optimizer.step()
    torch.testing.assert_close(param, torch.full((2, 3), -0.1))


def test_a_buffer_that_the_user_puts_in_has_started():
    param = with_grad(torch.tensor([math.inf]))
    optimizer = optim.SGD([param], lr=1, momentum=0.5, nonfinite="skip")
    optimizer.step()
    optimizer.state[param]["momentum_buffer"] = torch.tensor([4.0])
    param.grad.fill_(1)
    optimizer.step()
    assert param.item() == -3
