"""A usual step on the CPU is planned in one call into C, and run in another."""

import math
import sys

import pytest
import torch
from support import ADAMW, PACKAGED_TYPICAL, PRODIGY, TYPICAL, parameters, randomise_grads, snapshot

from fusestep._backends.llvm import program
from fusestep._native import _C, Plan

every_optimizer = pytest.mark.parametrize("case", TYPICAL + PACKAGED_TYPICAL, ids=lambda case: case.name)
OPTIONS = {"max_grad_norm": 0.5, "nonfinite": "skip"}


def calls_into_c(function):
    """Returns the names of the functions that make or use a plan, as `function` calls them."""
    names = []

    def note(frame, event, called):
        if event == "c_call" and (isinstance(called.__self__, Plan) or called.__self__ is _C):
            names.append(called.__name__)

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


def trained(case, steps=3):
    torch.manual_seed(0)
    params = parameters((5, 3), 7, (40, 33))
    optimizer = case.ours([{"params": params[:2]}, {"params": params[2:]}], **OPTIONS)
    for _ in range(steps):
        randomise_grads(params)
        optimizer.step()
    return optimizer


def all_of(optimizer):
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    return snapshot(optimizer), repr(groups), optimizer.grad_norm.item()


@every_optimizer
def test_it_has_the_bits_of_the_stages_run_one_by_one(case, ran, monkeypatch):
    optimizer = trained(case)
    assert calls_into_c(optimizer.step) == ["plan_groups", "run"]
    assert ran["kernel"] == 12

    monkeypatch.setattr(program, "run", lambda *args: None)
    stage_by_stage = trained(case)
    assert calls_into_c(stage_by_stage.step).count("run") > 1
    assert all_of(optimizer) == all_of(stage_by_stage)


@pytest.mark.parametrize("case", [ADAMW, PRODIGY], ids=lambda case: case.name)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_it_stops_before_any_write_if_the_step_is_to_be_skipped(case, bad):
    optimizer = trained(case)
    before = all_of(optimizer)[:2]
    optimizer.param_groups[1]["params"][0].grad[-1, -1] = bad
    optimizer.step()
    assert optimizer.step_skipped
    assert all_of(optimizer)[:2] == before
