"""Optimizers that a user declares."""

import copy
import inspect
import math
import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import LION, PATHS, bits, every_path, graph_of, parameters, snapshot, started_scaler, with_grad

from fusestep import optim
from fusestep._compiler.frontend import tracer
from fusestep.optim.rules import Fraction, PerElement, Scalar

pytestmark = pytest.mark.gpu


class Momentum(optim.Base):
    state_slots = {"momentum_buffer": PerElement(first=None)}

    @staticmethod
    def update_rule(param, grad, state, *, lr=0.1, momentum: Fraction = 0.9, nesterov=False):
        buffer = state["momentum_buffer"]
        buffer = state["momentum_buffer"] = grad.detach() if buffer is None else momentum * buffer + grad
        return param - lr * (grad + momentum * buffer if nesterov else buffer)


def declared(rule, **slots):
    return type("Mine", (optim.Base,), {"update_rule": staticmethod(rule), "state_slots": slots})


@every_path
@pytest.mark.parametrize("nesterov", [False, True])
def test_it_trains_as_the_built_in_one_does_under_clipping_and_scaling(path, nesterov, ran):
    results = []
    for kind in (Momentum, optim.SGD):
        torch.manual_seed(0)
        params, scaler = parameters(20, 5), started_scaler()
        optimizer = kind(params, 0.3, 0.5, nesterov=nesterov, max_grad_norm=1.0, **PATHS[path])
        for factor in (math.inf, 1024, 1024):
            for param in params:
                param.grad = torch.randn_like(param) * factor
            scaler.step(optimizer)
            scaler.update()
        results.append([params, optimizer.state_dict()["state"]])
    torch.testing.assert_close(*results)
    assert {name for name in ran if "norm" not in name} == {path}


def test_a_users_rule_gets_the_very_kernel_of_the_same_rule_built_in():
    LION.graph()
    tracer._interned.cache_clear()  # as many other graphs would
    optimizer = declared(optim.Lion.update_rule, exp_avg=PerElement())(parameters(1), **LION.options)
    assert graph_of(optimizer) is LION.graph()


def test_the_constructor_is_made_from_the_rule():
    assert str(inspect.signature(Momentum)).startswith("(params, lr=0.1, momentum=0.9, *, nesterov=False, foreach=None")
    optimizer = Momentum([{"params": parameters(1), "lr": 2}], momentum=0.5, nonfinite="skip")
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert [optimizer.param_groups[0][key] for key in ("lr", "momentum")] == [2, 0.5]
    assert optimizer.nonfinite == "skip"
    assert "nonfinite" not in optimizer.defaults


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_constructor_of_ones_own(as_dict):
    class Halving(Momentum):
        def __init__(self, params, rate, **extras):
            if as_dict:
                super().__init__(params, {"lr": rate / 2, "note": "kept"}, **extras)
            else:
                super().__init__(params, lr=rate / 2, **extras)

    param = with_grad(torch.full((2,), 100.0))
    optimizer = Halving([param], 1, max_grad_norm=2**0.5)
    optimizer.step()
    torch.testing.assert_close(param, torch.full((2,), -0.5))
    assert ("note" in optimizer.param_groups[0]) == as_dict


def test_a_subclass_may_build_on_a_built_in_rule(ran):
    class Clamped(optim.SGD):
        @staticmethod
        def update_rule(param, grad, state, *, lr, limit=0.25):
            options = dict.fromkeys(["momentum", "dampening", "weight_decay", "nesterov", "maximize"], 0)
            return optim.SGD.update_rule(param, grad, state, lr=lr, **options).clamp(-limit, limit)

    param = with_grad(torch.tensor([1.0, -0.125]))
    Clamped([param], lr=1).step()
    assert param.tolist() == [-0.25, 0.125]
    assert ran == {"kernel": 1}


def test_checkpoints_copies_and_pickles():
    source = Momentum(parameters(5), max_grad_norm=0.5)
    source.step()
    loaded = Momentum(copy.deepcopy(source.param_groups[0]["params"]), lr=7, max_grad_norm=0.5)
    checkpoint = copy.deepcopy(source.state_dict())
    del checkpoint["param_groups"][0]["nesterov"]  # as if that option had come later
    loaded.load_state_dict(checkpoint)
    twins = [source, loaded, copy.deepcopy(source), pickle.loads(pickle.dumps(source))]
    for twin in twins:
        twin.param_groups[0]["params"][0].grad = torch.ones(5)
        twin.step()
    assert all(snapshot(twin) == snapshot(source) for twin in twins)


def test_a_count_that_was_saved_as_an_int():
    def rule(param, grad, state):
        state["count"] += 1
        return param + state["count"]

    param = with_grad(torch.zeros(1))
    optimizer = declared(rule, count=Scalar())([param])
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"count": 4}}})
    optimizer.step()
    assert param.item() == 5


@every_path
def test_first_values_and_unused_state(path):
    def rule(param, grad, state, *, start=3.0, spare=False):
        state["last"] = 7
        return param + state["a"] + state["b"] + state["c"] + (state["spare"] if spare else 0)

    slots = {"a": PerElement("start"), "b": Scalar("start"), "c": PerElement(0.5), "spare": Scalar(), "last": Scalar()}
    param = with_grad(torch.zeros(2))
    optimizer = declared(rule, **slots)([{"params": [param], "start": -1}], **PATHS[path])
    optimizer.step()
    optimizer.step()
    assert param.tolist() == [-3, -3]
    assert {key: value.max() for key, value in optimizer.state[param].items()} == {
        "a": -1,
        "b": -1,
        "c": 0.5,
        "last": 7,
    }


@pytest.mark.parametrize("kind", [optim.Rprop, optim.ASGD])
def test_state_starts_at_the_rate_of_the_first_step_that_counts(kind):
    param = with_grad(torch.tensor([math.inf]))
    optimizer = kind([param], lr=4, nonfinite="skip")
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.5
    param.grad.fill_(1)
    optimizer.step()
    assert param.item() == -0.5


@pytest.mark.parametrize("kind", [Momentum, optim.Lion])
def test_a_sparse_gradient_acts_as_its_dense_equivalent(kind):
    sparse, dense = torch.ones(4, 2), torch.ones(4, 2)
    optimizer = kind([sparse, dense], lr=0.5)
    for row in (1, 3):
        sparse.grad = torch.sparse_coo_tensor([[row, row]], torch.ones(2, 2), (4, 2), check_invariants=True)
        dense.grad = sparse.grad.to_dense()
        optimizer.step()
    assert bits(sparse) == bits(dense)


@pytest.mark.parametrize(
    "test", [lambda x: x, lambda x: x != 0, lambda x: 0 if x == 0 else 1, lambda x: x > 0], ids=["x", "!=", "==", ">"]
)
@pytest.mark.parametrize("value", [0, 0.5, pytest.param(torch.tensor(0.0), marks=pytest.mark.cpu)])
def test_an_if_may_ask_whether_a_hyperparameter_is_zero(test, value):
    param = with_grad(torch.zeros(1))
    declared(lambda param, grad, state, *, x: param + (1 if test(x) else 2))([param], x=value).step()
    assert param.item() == (1 if value else 2)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda p, g, state: p if g > 0 else g, TypeError, r"Write `torch.where\(condition"),
        (lambda p, g, state: p if state["step"] else g, TypeError, r"Write `torch.where\(condition"),
        (lambda p, g, state: max(p, g), TypeError, r"a.maximum\(b\)"),
        (lambda p, g, state: p - math.sqrt(state["step"]), TypeError, r"write `x.sqrt\(\)`"),
        (lambda p, g, state: p.add_(g), AttributeError, r"write `x = x \* y`"),
        (lambda p, g, state: p / g.median(), AttributeError, ".median is not supported. A rule may use"),
        (lambda p, g, state: torch.sin(g), TypeError, "torch.sin is not supported.* may use"),
        (lambda p, g, state: g % 2, TypeError, "on scalars only"),
        (lambda p, g, state: p * torch.ones(1), TypeError, "met Tensor"),
        (lambda p, g, state: torch.ones(1) * p, TypeError, "met Tensor"),
        (lambda p, g, state: p + state["step"] // 5, TypeError, "// is not supported"),
        (lambda p, g, state: (g > 0).float(), AttributeError, "leave out .float"),
        (lambda p, g, state: p if "step" in state else g, TypeError, r"declare `PerElement\(None\)`"),
        (lambda p, g, state: p if state else g, TypeError, r"declare `PerElement\(None\)`"),
        (lambda p, g, state: p + state.get("typo", 0), KeyError, "not declared"),
        (lambda p, g, state: p + operator.iadd(state["step"], 1), TypeError, r"leave state\['step'\] alone"),
        (lambda p, g, state: None, TypeError, "must return the new parameter"),
        (lambda p, g, state: state["mean"], KeyError, "not declared in state_slots"),
        (lambda p, g, state: state.update(mean=g) or p, KeyError, "not declared in state_slots"),
        (lambda p, g, state: state.update(step=g) or p, TypeError, "cannot compute scalar state"),
    ],
)
def test_what_a_rule_cannot_do_is_an_error_at_construction(body, error, message):
    with pytest.raises(error, match=message):
        declared(body, step=Scalar())(parameters(1))


@pytest.mark.parametrize(
    ("declare", "error", "message"),
    [
        (lambda: declared(lambda self, param, grad, state: 0), TypeError, "must be a static method"),
        (lambda: declared(lambda param, grad, state, **options: 0), TypeError, "hyperparameters by name"),
        (lambda: declared(lambda param, grad, state, mode="fast": 0), TypeError, "mode must be a number"),
        (lambda: declared(lambda param, grad, state, fused=0: 0), ValueError, "cannot be called fused"),
        (lambda: declared(lambda param, grad, state: 0, mean=PerElement), TypeError, "must map names to"),
        (lambda: declared(lambda param, grad, state: 0, **dict.fromkeys("abcdefghijk", Scalar())), ValueError, "10"),
        (lambda: declared(lambda param, grad, state: 0, a=Scalar("lr"))([]), ValueError, "not a hyperparameter"),
        (lambda: optim.Base(parameters(1)), TypeError, "has no update_rule"),
        (lambda: Momentum(parameters(1), betas=1), TypeError, r"Momentum\(\): .* 'betas'"),
        (lambda: Momentum(parameters(1), momentum=1), ValueError, "momentum must be at least 0 and less than 1"),
        (lambda: Momentum([{"params": parameters(1), "lr": "x"}]), TypeError, "group 0, lr must be a real number"),
        (lambda: optim.Lion(parameters(1), lr=10**400), ValueError, "lr must be finite"),
        (lambda: optim.Lion(parameters(1), lr=-1), ValueError, "lr must not be negative"),
    ],
)
def test_bad_declarations_and_arguments(declare, error, message):
    with pytest.raises(error, match=message):
        declare()


def test_a_rule_from_a_mixin_or_assigned_later():
    class Mixin:
        update_rule = staticmethod(lambda param, grad, state, *, amount=1: param + amount)

    class Mixed(Mixin, Momentum):
        pass

    param = with_grad(torch.zeros(1))
    Mixed([param], amount=2).step()
    Mixed.update_rule = staticmethod(lambda param, grad, state, *, factor=1: param * factor)
    Mixed([param], factor=np.float32(3)).step()
    assert param.item() == 6


def test_a_missing_option_is_not_taken_for_one_that_is_none():
    params = [with_grad(torch.zeros(1)) for _ in range(2)]
    kind = declared(lambda param, grad, state, *, up=True: param + (1 if up else -1))
    optimizer = kind([{"params": params[:1], "up": None}, {"params": params[1:]}])
    del optimizer.param_groups[1]["up"]
    optimizer.step()
    assert [param.item() for param in params] == [-1, 1]


def test_an_older_checkpoint_keeps_this_optimizers_new_option():
    optimizer = Momentum(parameters(1), nesterov=True)
    checkpoint = optimizer.state_dict()
    del checkpoint["param_groups"][0]["nesterov"]
    optimizer.load_state_dict(checkpoint)
    assert optimizer.param_groups[0]["nesterov"]


@pytest.mark.cpu
def test_it_works_without_a_source_file():
    typed = """
from __future__ import annotations
import torch, fusestep
class Signs(fusestep.optim.Base):
    @staticmethod
    def update_rule(param: Unknown, grad, state, *, lr: fusestep.optim.rules.NonNegative = 0.5):
        return param - lr * torch.sign(grad)

param = torch.zeros(2)
param.grad = torch.tensor([3.0, -2.0])
optimizer = Signs([param])
optimizer.step()
print(param.tolist(), fusestep.explain(optimizer))
Signs([param], lr=float("inf"))
"""
    result = subprocess.run([sys.executable, "-i"], input=typed, capture_output=True, text=True)
    assert "[-0.5, 0.5] Signs: 1 of 1 parameters take kernels" in result.stdout, result.stderr
    assert "lr must be finite and not negative" in result.stderr
