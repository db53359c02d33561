"""The functions that take a module find what `module.parameters()` does, at every call."""

import copy
from collections import OrderedDict

import pytest
import torch
from support import parameters
from torch import nn
from torch.nn.utils import parametrizations, prune

import fusestep
from fusestep._ops.modules import ParameterSnapshot, parameters_of


def network():
    """Has a tied weight, a shared layer, a missing bias and a missing child."""
    shared = nn.Linear(2, 2)
    model = nn.Sequential(shared, nn.BatchNorm1d(2), nn.Sequential(nn.Linear(2, 2, bias=False), shared))
    model[2][0].weight = shared.weight
    model[1].register_module("nothing", None)
    return model


class Hiding(nn.Sequential):
    def named_parameters(self, *args, **kwargs):
        return list(super().named_parameters(*args, **kwargs))[1:]


class Leaf(nn.Sequential):
    def named_modules(self, memo=None, prefix="", remove_duplicate=True):
        yield prefix, self


def cyclic():
    model = network()
    model[2].append(model)
    return model


def reordered():
    model = network()
    model._modules = OrderedDict(model._modules)
    model._modules.move_to_end("0")
    return model


MODELS = {
    "usual": network,
    "empty": nn.Tanh,
    "large": lambda: nn.ModuleList(nn.Linear(1, 1) for _ in range(400)),
    "cyclic": cyclic,
    "reordered": reordered,
    "overriding": lambda: Hiding(*network()),
    "overriding in a child": lambda: nn.Sequential(Hiding(nn.Linear(1, 1)), Leaf(nn.Linear(1, 1))),
    "compiled": lambda: torch.compile(network(), backend="eager"),
    "lazy": lambda: nn.LazyLinear(2),
}
if hasattr(torch.jit, "script"):  # newer versions have no TorchScript
    MODELS["scripted child"] = lambda: nn.Sequential(nn.Linear(1, 1), torch.jit.script(nn.Linear(1, 1)))


def ids(tensors):
    return list(map(id, tensors))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_parameters_are_pytorchs(name):
    model = MODELS[name]()
    snapshot = ParameterSnapshot(model)
    assert ids(parameters_of(model)) == ids(snapshot.params) == ids(model.parameters())
    assert snapshot.is_current(model)
    assert not snapshot.is_current(nn.Tanh())


EDITS = {
    "replace": lambda model: setattr(model[1], "weight", nn.Parameter(torch.ones(2))),
    "fill": lambda model: setattr(model[2][0], "bias", nn.Parameter(torch.ones(2))),
    "add": lambda model: model[2].append(nn.Linear(1, 1)),
    "remove": lambda model: model.pop(1),
    "new children": lambda model: setattr(model, "_modules", {"0": nn.Linear(1, 1)}),
    "new parameters": lambda model: setattr(model[1], "_parameters", {"weight": nn.Parameter(torch.ones(2))}),
    "prune": lambda model: prune.identity(model[1], "weight"),
    "parametrize": lambda model: parametrizations.weight_norm(model[0]),
    "assign": lambda model: model.load_state_dict(network().state_dict(), assign=True),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("kind", [nn.Sequential, Hiding])
def test_an_edit_is_noticed(edit, kind):
    model = kind(*network())
    snapshot = ParameterSnapshot(model)
    fusestep.zero_grad(model)
    EDITS[edit](model)
    assert not snapshot.is_current(model)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    fusestep.zero_grad(model)
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize(
    "call",
    [
        lambda given: fusestep.clip_grad_norm_(given, 0.1),
        lambda given: fusestep.clip_grad_value_(given, 0.1),
        lambda given: fusestep.clip_grads_with_norm_(given, 0.1, torch.tensor(3.0)),
        lambda given: fusestep.zero_grad(given, set_to_none=False),
    ],
)
def test_a_module_stands_for_its_parameters(call, ran):
    models = [model := network(), copy.deepcopy(model)]
    for model in models:
        model(torch.tensor([[1.0, 2], [4, 3], [0, 7]])).exp().sum().backward()
    torch.testing.assert_close(call(models[0]), call(models[1].parameters()), rtol=0, atol=0)
    torch.testing.assert_close(*([param.grad for param in model.parameters()] for model in models), rtol=0, atol=0)
    assert ran["kernel"] == 8


def test_a_module_that_iterates_over_tensors_is_still_a_list():
    class First(nn.ParameterList):
        def __iter__(self):
            yield self[0]

    model = First(nn.Parameter(param) for param in parameters(4, 4))
    for param in model.parameters():
        param.grad = torch.ones(4)
    assert fusestep.clip_grad_norm_(model, 10.0) == nn.utils.clip_grad_norm_(model, 10.0) == 2
    torch.testing.assert_close(fusestep.get_total_norm(model), nn.utils.get_total_norm(model))


def test_the_norm_of_a_module_is_refused():
    with pytest.raises(TypeError, match="its weights or its gradients"):
        fusestep.get_total_norm(nn.Linear(1, 1))


@pytest.mark.parametrize("set_to_none", [False, True])
def test_under_patch_a_modules_zero_grad_is_fusesteps(set_to_none, ran):
    theirs, model = nn.Module.zero_grad, network()
    model(torch.randn(3, 2)).sum().backward()
    with fusestep.patch():
        model.zero_grad(set_to_none=set_to_none)
        with pytest.warns(UserWarning, match="DataParallel"):
            nn.Linear(1, 1)._replicate_for_data_parallel().zero_grad()
    assert all(param.grad is None if set_to_none else not param.grad.any() for param in model.parameters())
    assert ran == ({} if set_to_none else {"kernel": 4})
    assert nn.Module.zero_grad is theirs
