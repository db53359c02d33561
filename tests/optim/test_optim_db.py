"""PyTorch's own table of optimizer inputs and errors."""

import copy
import warnings

import pytest
import torch
from support import PATHS, TYPICAL, Case, Trio, every_path, parameters
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

from fusestep import optim

ENTRIES = {info.optim_cls.__name__: info for info in optim_db}
NAMES = [case.name for case in TYPICAL if case.name in ENTRIES]

INPUTS = [
    pytest.param(Case(name, entry.kwargs), id=f"{name}-{entry.desc}")
    for name in NAMES
    for entry in ENTRIES[name].optim_inputs_func(device="cpu")
]
ERRORS = [
    pytest.param(name, entry, id=f"{name}-{entry.optimizer_error_input.desc}")
    for name in NAMES
    for entry in ENTRIES[name].optim_error_inputs_func(device="cpu", dtype=torch.float32)
]


@pytest.mark.parametrize("case", INPUTS)
@every_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_inputs(case, path, dtype, ran):
    Trio(case, parameters((10, 5), 10, dtype=dtype), **PATHS[path]).train(6)
    assert ran == {path: 12}


@pytest.mark.parametrize(("name", "entry"), ERRORS)
def test_errors(name, entry):
    assert entry.error_on == OptimizerErrorEnum.CONSTRUCTION_ERROR
    given = entry.optimizer_error_input
    params = parameters(2) if given.params is None else copy.deepcopy(given.params)
    with warnings.catch_warnings(), pytest.raises(entry.error_type, match=entry.error_regex):
        warnings.simplefilter("error")
        getattr(optim, name)(params, **given.kwargs)
