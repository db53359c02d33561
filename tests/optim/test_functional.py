"""The functional forms."""

import copy
import importlib

import pytest
import torch
from support import PATHS, bits, every_path

from fusestep import optim

ADAM_OPTIONS = {"amsgrad": True, "beta1": 0.8, "beta2": 0.9, "eps": 1e-3}
FORMS = {
    "sgd": (lambda tensors: [[None, None]], {"momentum": 0.9, "dampening": 0.5, "nesterov": False}),
    "adagrad": (lambda tensors: [tensors(), steps()], {"lr_decay": 0.1, "eps": 1e-3}),
    "adam": (lambda tensors: [tensors(), tensors(), tensors(), steps()], ADAM_OPTIONS),
    "adamw": (lambda tensors: [tensors(), tensors(), tensors(), steps()], ADAM_OPTIONS),
}
every_form = pytest.mark.parametrize("name", FORMS)


def steps():
    return [torch.tensor(0.0), torch.tensor(4.0)]


def arguments(name):
    def tensors():
        return [torch.rand(20), torch.rand(3, 4)]

    state, options = FORMS[name]
    return [tensors(), tensors(), *state(tensors)], {"lr": 0.1, "weight_decay": 0.1, "maximize": True} | options


def pytorchs(name):
    return getattr(importlib.import_module(f"torch.optim.{name}"), name)


@every_form
@every_path
def test_forms_follow_pytorchs(name, path, ran):
    ours, options = arguments(name)
    theirs = copy.deepcopy(ours)
    for _ in range(3):
        getattr(optim.functional, name)(*ours, **options, **PATHS[path])
        pytorchs(name)(*theirs, **options, foreach=False)
    torch.testing.assert_close(ours, theirs)
    assert ran == {path: 6}


@every_form
@every_path
@pytest.mark.parametrize("awkward", [False, True], ids=["plain", "expanded gradient"])
def test_grad_scale_divides_and_leaves_gradients_unscaled(name, path, awkward, ran):
    ours, options = arguments(name)
    if awkward:
        ours[1][0] = torch.ones(20)
    theirs = copy.deepcopy(ours)
    ours[1] = [torch.tensor([1024.0]).expand(20) if awkward else ours[1][0] * 1024, ours[1][1] * 1024]
    scaling = {"grad_scale": torch.tensor(1024.0), "found_inf": torch.tensor(0.0)}
    getattr(optim.functional, name)(*ours, **options, **scaling, **PATHS[path])
    pytorchs(name)(*theirs, **options, foreach=False)
    torch.testing.assert_close(ours, theirs)
    if path == "kernel" and not awkward:
        assert ran == {"kernel": 2}  # one pass


@every_form
@every_path
def test_found_inf_changes_nothing(name, path):
    lists, options = arguments(name)
    before = copy.deepcopy(lists)
    scaling = {"grad_scale": torch.tensor(8.0), "found_inf": torch.tensor([1.0])}
    getattr(optim.functional, name)(*lists, **options, **scaling, **PATHS[path])
    torch.testing.assert_close(lists, before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["sgd", "adagrad"])
@pytest.mark.parametrize("claim", [False, True])
def test_sparsity_is_found_whatever_the_flag_says(name, claim):
    ours, options = arguments(name)
    options["weight_decay"] = 0
    theirs = copy.deepcopy(ours)
    ours[1][1] = ours[1][1].to_sparse()
    getattr(optim.functional, name)(*ours, has_sparse_grad=claim, **options)
    pytorchs(name)(*theirs, **options)
    torch.testing.assert_close(ours[0], theirs[0])


def test_lists_that_the_options_do_not_need_may_be_empty():
    ours, options = arguments("adam")
    ours[4] = []
    theirs = copy.deepcopy(ours)
    optim.functional.adam(*ours, **options | {"amsgrad": False})
    pytorchs("adam")(*theirs, **options | {"amsgrad": False})
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("place", "value", "error", "message"),
    [
        (2, [torch.zeros(20)], ValueError, "exp_avgs has 1 entries, but params has 2"),
        (1, [torch.zeros(20), torch.zeros(4, 3)], RuntimeError, "parameter 1: its gradient has shape"),
        (1, [torch.zeros(20), None], RuntimeError, "parameter 1: its gradient must be a tensor"),
        (2, (None, None), TypeError, "exp_avgs holds None, so it must be a list"),
        (5, [torch.zeros(()), 0], RuntimeError, "parameter 1: its state 'step' must be a tensor"),
    ],
)
def test_bad_lists(place, value, error, message):
    lists, options = arguments("adam")
    lists[place] = value
    before = bits(lists[0][0])
    with pytest.raises(error, match=message):
        optim.functional.adam(*lists, **options)
    assert bits(lists[0][0]) == before
