"""What offload's copies wait for, what they overlap with, and the memory that they leave on the device."""

import gc
import sys
import weakref
from contextlib import nullcontext, suppress

import pytest
import torch
from interrupting import run_until
from support import Lion
from torch import nn

import fusestep
from fusestep._backends import llvm
from fusestep._integrations import recorded
from fusestep._integrations.recorded import learning
from fusestep._runtime.offload import copies, gradients, lanes
from simulator import native


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(copies, "BUCKET", 1)
    monkeypatch.setattr(gradients, "GRADIENT_BUCKET", 1)


def descends(blocks, sabotage=lambda: None):
    """Returns whether three steps of SGD on a quadratic go where they should. `blocks` is their number in each."""
    params = [torch.ones(512, requires_grad=True) for _ in range(3)]
    optimizer = fusestep.optim.SGD(params, lr=0.5 / max(blocks, 1), offload=True)
    for step in range(3):
        if step == 1:
            sabotage()
        for _ in range(max(blocks, 1)):
            with fusestep.offload_gradients(optimizer) if blocks else nullcontext():
                sum(param.square().sum() / 2 for param in params).backward()
            torch.empty(512)  # it takes over the memory that has been freed
        optimizer.step()
        optimizer.zero_grad()
    return all(param.eq(0.125).all() for param in params)


def take_out(monkeypatch, kind, method, caller):
    """Makes a method that waits do nothing for one of its callers."""
    wait = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda self: sys._getframe(1).f_code.co_name == caller or wait(self))


WAITS = {
    "the step's copies for backward": (lanes.Lane, "follow_device", "start", 0),
    "the kernels for their bucket": (lanes.Done, "hold_host", "_begin", 0),
    "the forward pass for the weights": (lanes.Done, "hold_device", "_send_back", 0),
    "a gradient's copy for its kernel": (lanes.Lane, "follow_device", "receive", 1),
    "the allocator for a gradient's copy": (lanes.Done, "hold_device", "release_gradients", 1),
    "the sum for an earlier gradient": (lanes.Done, "hold_host", "_add_latest", 2),
    "the step for the last gradient": (lanes.Done, "hold_host", "total", 2),
}


def is_noticed(trial):
    try:
        is_right = trial()
        torch.cuda.synchronize()
    except RuntimeError as error:
        assert "freed too early" in str(error)
        is_right = False
    with suppress(RuntimeError):
        torch.cuda.synchronize()
    return not is_right


@pytest.mark.parametrize("name", WAITS)
def test_each_wait_is_needed(name, monkeypatch):
    *wait, blocks = WAITS[name]
    assert not is_noticed(lambda: descends(blocks))
    assert is_noticed(lambda: descends(blocks, sabotage=lambda: take_out(monkeypatch, *wait)))


def test_first_state_waits_for_the_weights(monkeypatch):
    def copies_the_weights():
        param = torch.ones(512, requires_grad=True)
        param.grad = torch.zeros(512)
        optimizer = fusestep.optim.AdamWScheduleFree([param], offload=True)
        optimizer.train()
        optimizer.step()
        return optimizer.state[param]["z"].eq(1).all()

    assert not is_noticed(copies_the_weights)
    take_out(monkeypatch, copies.Copies, "wait", "step")
    assert is_noticed(copies_the_weights)


def test_a_skipped_step_waits_before_its_gradients_are_freed(monkeypatch):
    def skips():
        param = torch.ones(512, requires_grad=True)
        param.grad = torch.full((512,), torch.inf)
        optimizer = fusestep.optim.SGD([param], nonfinite="skip", offload=True)
        optimizer.step()
        optimizer.zero_grad()
        return torch.ones(512).eq(param).all()

    assert not is_noticed(skips)
    take_out(monkeypatch, copies.Copies, "wait", "finish")
    assert is_noticed(skips)


def test_the_host_never_waits_during_backward():
    params = [torch.ones(512, requires_grad=True) for _ in range(3)]
    optimizer = fusestep.optim.SGD(params, offload=True)
    waits = native.waits()
    with fusestep.offload_gradients(optimizer):
        sum(param.sum() for param in params).backward()
    assert native.waits() == waits
    assert all(param.grad.buffers[0].isnan().all() for param in params)  # no copy has had to run yet


def test_a_bucket_is_stepped_while_the_others_travel(monkeypatch):
    params = [torch.ones(512, requires_grad=True) for _ in range(3)]
    optimizer, seen, run = fusestep.optim.SGD(params, 0.5, max_grad_norm=1e9, offload=True), [], llvm.run
    sum(param.sum() for param in params).backward()

    def watched(*arguments):
        arrived = [twin.weight[0].item() for twin in optimizer._hidden.twins._twins.values()]
        seen.append((sum(x == x for x in arrived), lanes.to_device(params[0].device).stream.query()))
        run(*arguments)

    torch.cuda.synchronize()
    monkeypatch.setattr(llvm, "run", watched)
    optimizer.step()
    assert seen == [(1, True), (2, False), (3, False)]


@pytest.mark.parametrize("offloads_gradients", [False, True])
def test_memory(offloads_gradients, monkeypatch):
    """bfloat16 AdamW, from before the model exists to after its second step."""
    monkeypatch.setattr(copies, "BUCKET", bucket := 1 << 18)
    monkeypatch.setattr(gradients, "GRADIENT_BUCKET", bucket)
    fusestep.get_total_norm(torch.ones(1, dtype=torch.bfloat16))  # its first-use check is not the step's
    torch.cuda.reset_peak_memory_stats()
    native.reset_pinned_peak()
    on_device, on_host = torch.cuda.memory_allocated(), native.pinned_bytes()
    model = nn.Sequential(*[nn.Linear(200, 200, dtype=torch.bfloat16) for _ in range(24)])
    optimizer = fusestep.optim.AdamW(model.parameters(), max_grad_norm=1.0, offload=True)
    for _ in range(2):
        with fusestep.offload_gradients(optimizer) if offloads_gradients else nullcontext():
            model(torch.ones(1, 200, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    count, largest = sum(param.numel() for param in model.parameters()), model[0].weight.nbytes
    peak, pinned = torch.cuda.max_memory_allocated() - on_device, native.peak_pinned_bytes() - on_host
    state = sum(x.untyped_storage().nbytes() for state in optimizer.state.values() for x in state.values())
    assert peak <= (2.2 * count + bucket + largest if offloads_gradients else 4.2 * count)
    assert 4 * count <= pinned and pinned + state <= 1.1 * 8 * count


def test_ctrl_c_leaves_a_whole_step_or_none():
    params = [torch.zeros(4, requires_grad=True) for _ in range(2)]
    optimizer = fusestep.optim.Adagrad(params, offload=True)
    sum(param.sum() for param in params).backward()
    optimizer.step()
    for line in range(1, run_until(None, optimizer.step), 7):
        before, count = params[0][0].item(), optimizer.state[params[0]]["step"].item()
        run_until(line, optimizer.step)
        assert (
            list(map(id, optimizer.param_groups[0]["params"]))
            == list(map(id, optimizer.state))
            == list(map(id, params))
        )
        assert torch.equal(*params) and (params[0][0] != before) == (optimizer.state[params[1]]["step"].item() > count)


def test_a_step_after_ctrl_c_counts_each_gradient_once():
    param = torch.zeros(4, requires_grad=True)
    optimizer = fusestep.optim.SGD([param], 1.0, offload=True)

    def accumulate():
        param.detach().zero_()
        optimizer.zero_grad()
        for _ in range(2):
            with fusestep.offload_gradients(optimizer):
                param.sum().backward()
        param.sum().backward()

    for _ in range(2):  # the first step compiles
        accumulate()
        lines = run_until(None, optimizer.step)
    for line in range(1, lines, 3):
        accumulate()
        run_until(line, optimizer.step)
        param.detach().zero_()
        optimizer.step()
        assert param.tolist() == [-3] * 4, line


def test_training_goes_on_after_ctrl_c_in_a_block():
    param = torch.zeros(4, requires_grad=True)
    optimizer = fusestep.optim.SGD([param], offload=True)

    def accumulate():
        optimizer.zero_grad()
        for _ in range(2):
            with fusestep.offload_gradients(optimizer):
                param.sum().backward()

    accumulate()
    for line in range(1, run_until(None, accumulate)):
        run_until(line, accumulate)
        accumulate()
        assert param.grad.tolist() == [2] * 4, line


@pytest.mark.parametrize("has_block", [False, True])
def test_after_ctrl_c_no_copy_reads_a_freed_gradient(has_block):
    param = torch.zeros(4, requires_grad=True)
    optimizer, stream = fusestep.optim.SGD([param], offload=True), torch.cuda.current_stream()

    def iterate():
        with fusestep.offload_gradients(optimizer) if has_block else nullcontext():
            (2 * param).sum().backward()
        if not has_block:
            optimizer.step()

    for _ in range(2):  # the first step compiles
        lines = run_until(None, iterate)
        optimizer.zero_grad()
    for line in range(1, lines + 1):
        run_until(line, iterate)
        optimizer.zero_grad()
        assert torch.cuda.current_stream() == stream
        stream.synchronize()  # so that the device runs as far ahead of a copy as it may
        torch.cuda.synchronize()  # which raises if one has lost its memory


def with_an_offloaded_gradient():
    param = torch.zeros(4, requires_grad=True)
    optimizer = fusestep.optim.SGD([param], 1.0, offload=True)
    with fusestep.offload_gradients(optimizer):
        param.sum().backward()
    return param, optimizer


def test_a_hook_may_reuse_what_it_has_added_to_a_gradient(monkeypatch):
    monkeypatch.setattr(gradients, "GRADIENT_BUCKET", 1 << 20)
    (param, optimizer), scratch = with_an_offloaded_gradient(), torch.ones(4)

    def add_and_reuse(_):
        param.grad += scratch
        scratch.fill_(100)
        torch.cuda.current_stream().synchronize()  # so that the device runs as far ahead of the copy as it may

    other = torch.zeros(1, requires_grad=True)
    other.register_post_accumulate_grad_hook(add_and_reuse)
    other.sum().backward()
    optimizer.step()
    assert param.tolist() == [-2] * 4


@pytest.mark.parametrize("is_detached", [False, True])
def test_a_gradients_data_can_be_set_aside_and_assigned_back(is_detached):
    param, optimizer = with_an_offloaded_gradient()
    if is_detached:
        param.grad = param.grad.detach()
    kept, param.grad.data = param.grad.data, torch.full((4,), 5.0)
    optimizer.step()
    param.grad.data = kept
    optimizer.step()
    assert param.tolist() == [-6] * 4


def test_memory_is_freed_without_the_garbage_collector():
    def trained():
        params = [torch.zeros(4, requires_grad=True) for _ in range(2)]
        optimizer = fusestep.optim.Combined([fusestep.optim.SGD(params[:1]), Lion(params[1:])], offload=True)
        with fusestep.offload_gradients(optimizer):
            sum(params).sum().backward()
        optimizer.step()
        return [weakref.ref(x) for x in (*params, params[0].grad, *optimizer.optimizers)]

    trained()  # importing and compiling leave cycles of frames
    gc.disable()
    try:
        assert all(reference() is None for reference in trained())
    finally:
        gc.enable()


def test_a_recording_is_checked_on_weights_that_have_arrived(monkeypatch):
    """On the NaN of new memory, a wrong recording would agree with its class."""

    def sees_the_weights():
        params, seen = [torch.ones(4096, requires_grad=True)], []
        monkeypatch.setattr(learning, "try_out", lambda _, samples, *rest: seen.append(samples[0].param.eq(1).all()))
        recorded.adopt(optimizer := Lion(params), {"offload": True, "state_bits": 16}, in_disguise=True)
        params[0].sum().backward()
        optimizer.step()
        return seen[0]

    assert not is_noticed(sees_the_weights)
    take_out(monkeypatch, copies.Copies, "wait", "_learn")
    assert is_noticed(sees_the_weights)
