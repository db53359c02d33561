"""Kernels skip the stretches of a dense gradient that are zero, where that changes no bit."""

import pytest
import torch
from support import CASES, bits, every_float, forget_kernels, snapshot, with_grad

from fusestep import optim
from fusestep._backends.llvm import map_kernel
from fusestep._compiler.ir.properties import can_skip_zeros


def mostly_zero(dtype):
    """Lone elements at every place in a vector, a long dense stretch, negative zeros, and a tail."""
    grad = torch.zeros(70_001, dtype=dtype)
    grad[:20_000:333], grad[30_000:50_000], grad[60_000:60_100], grad[-1] = 1, torch.randn(20_000), -0.0, 2
    return grad


@every_float
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {}),
        (optim.SGD, {"maximize": True}),
        (optim.Adagrad, {"max_grad_norm": 0.5}),
        (optim.Adagrad, {"eps": 0.0}),
    ],
    ids=str,
)
def test_skipping_changes_no_bit(kind, options, dtype, monkeypatch, ran):
    def train():
        forget_kernels()
        torch.manual_seed(0)
        param = with_grad(mostly_zero(dtype))
        param.data.normal_()[::3] = -0.0
        optimizer = kind([param], lr=0.1, **options)
        optimizer.step()
        param.grad = param.grad.flip(0)
        optimizer.step()
        return snapshot(optimizer)

    skipping = train()
    monkeypatch.setattr(map_kernel, "can_skip_zeros", lambda graph: False)
    assert train() == skipping
    forget_kernels()
    assert ran["kernel"] == 4


def test_state_under_zeros_is_not_even_read():
    param = with_grad(mostly_zero(torch.float32))
    optimizer = optim.Adagrad([param])
    optimizer.state[param]["sum"][25_000:26_000] = torch.nan
    optimizer.step()
    assert bits(param[25_000:26_000]) == bits(torch.zeros(1000))


def test_a_norm_of_nan_still_reaches_every_weight():
    param = with_grad(mostly_zero(torch.float32))
    param.grad[0] = torch.nan
    optim.SGD([param], max_grad_norm=1.0).step()
    assert param.isnan().all()


def test_which_rules_skip():
    class Risky(optim.Base):
        @staticmethod
        def update_rule(param, grad, state, *, lr=0.1):
            return param - lr * grad / (param - 1)

    skipping = [str(case) for case in CASES if can_skip_zeros(case.graph())]
    assert skipping == ["SGD-lr", "Adagrad-lr-eps", "Adagrad-lr-lr_decay-initial_accumulator_value"]
    param = with_grad(torch.zeros(64))
    param.data.fill_(1)
    Risky([param]).step()
    assert param.isnan().all()
