"""Ctrl-C at any line of a method that writes leaves all of its effect, or none."""

import signal
import threading
from functools import cache

import pytest
import torch
from interrupting import run_until
from support import ADAMW, LAMB, PRODIGY, SCHEDULE_FREE, bits, parameters, params_of, snapshot

import fusestep
from fusestep._native.interrupts import Uninterrupted

LINES = 60  # that are tried, of each method


def everything(optimizer):
    groups = optimizer.state_dict()["param_groups"]
    grads = [param.grad is not None and bits(param.grad) for param in params_of(optimizer)]
    return snapshot(optimizer), groups, grads, optimizer.precision, optimizer.state_bits


def started(case, steps=1, **options):
    torch.manual_seed(0)
    params = parameters((64, 64), 5, (4, 3), dtype=torch.bfloat16)
    params[2].grad = params[2].grad.t().contiguous().t()  # which takes no kernel
    optimizer = case.ours([{"params": params[:1]}, {"params": params[1:], "weight_decay": 0}], **options)
    for _ in range(steps):
        optimizer.step()
    return optimizer


def evaluating(optimizer):
    optimizer.eval()
    return optimizer


def grads_of(optimizer):
    return [param.grad for param in params_of(optimizer)]


subtract_ = fusestep.foreach(lambda x, y: x - y)


@cache
def checkpoint():
    return started(ADAMW, 2, state_bits=8).state_dict()


ACTIONS = {
    "step": (lambda: started(ADAMW), lambda own: own.step()),
    "first step": (lambda: started(ADAMW, 0, max_grad_norm=1.0), lambda own: own.step()),
    "Lamb's step": (lambda: started(LAMB), lambda own: own.step()),
    "Prodigy's step": (lambda: started(PRODIGY), lambda own: own.step()),
    "eval": (lambda: started(SCHEDULE_FREE, 3), lambda own: own.eval()),
    "train": (lambda: evaluating(started(SCHEDULE_FREE, 3)), lambda own: own.train()),
    "ema_update_": (lambda: started(ADAMW), lambda own: fusestep.ema_update_(params_of(own), grads_of(own), 1.0)),
    "foreach": (lambda: started(ADAMW), lambda own: subtract_(params_of(own), grads_of(own))),
    "state_bits": (lambda: started(ADAMW, precision="full"), lambda own: setattr(own, "state_bits", 16)),
    "precision": (lambda: started(ADAMW), lambda own: setattr(own, "precision", "full")),
    "convert": (lambda: started(ADAMW), lambda own: fusestep.convert(own, state_bits=8, precision="full")),
    "load_state_dict": (lambda: started(ADAMW), lambda own: own.load_state_dict(checkpoint())),
    "zero_grad": (lambda: started(ADAMW), lambda own: own.zero_grad()),
    "clip_grad_norm_": (lambda: started(ADAMW), lambda own: fusestep.clip_grad_norm_(params_of(own), 1.0)),
    "add_param_group": (lambda: started(LAMB), lambda own: own.add_param_group({"params": [torch.ones(2)]})),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_all_or_nothing(name):
    make, act = ACTIONS[name]
    act(make())  # compiles
    finished = make()
    count, outcomes = run_until(None, lambda: act(finished)), [everything(make()), everything(finished)]
    assert outcomes[0] != outcomes[1]
    spread = range(1, count + 1, max(count // LINES, 1))
    for line in sorted({*spread, *range(max(count - 20, 1), count + 1)}):
        optimizer = make()
        run_until(line, lambda: act(optimizer))  # noqa: B023
        assert everything(optimizer) in outcomes, line


def test_a_second_interrupt_goes_through():
    reached, handler = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), Uninterrupted(), Uninterrupted():
        for press in range(3):
            signal.raise_signal(signal.SIGINT)
            reached.append(press)
    assert (reached, signal.signal(signal.SIGINT, handler)) == ([0], signal.default_int_handler)


def test_another_thread_steps_with_no_signal_handler():
    optimizer = started(LAMB)
    expected = optimizer.param_groups[0]["step"] + 1
    thread = threading.Thread(target=optimizer.step)
    thread.start()
    thread.join()
    assert optimizer.param_groups[0]["step"] == expected
