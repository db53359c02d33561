"""Counts of references and of Python's blocks."""

import gc
import sys
import weakref

import pytest
import torch
from support import ADAGRAD, parameters

from fusestep import optim


@pytest.mark.parametrize("kind", ["dense", "sparse", "skipped", "refused"])
def test_counts_stay_flat_over_100_000_steps(kind):
    params = parameters((4, 4), (4, 4), (4, 4))
    optimizer = ADAGRAD.ours(params, nonfinite="skip")
    optimizer.step()
    if kind == "sparse":
        params[0].grad = params[0].grad.to_sparse(1)
    elif kind != "dense":
        params[2].grad.data = torch.full((4, 4), torch.nan) if kind == "skipped" else torch.ones(3)
    group, state = optimizer.param_groups[0], optimizer.state[params[1]]
    watched = [*params, *(param.grad for param in params), group, group["params"], state, *state.values()]

    def counts_after(steps):
        refusals = 0
        for _ in range(steps):
            try:
                optimizer.step()
            except RuntimeError:
                refusals += 1
        assert refusals == (steps if kind == "refused" else 0)
        gc.collect()
        nones = sys.getrefcount(None) if sys.version_info < (3, 12) else 0  # later, nothing takes its count down
        return list(map(sys.getrefcount, watched)), sys.getallocatedblocks(), nones

    (references, *totals), (later_references, *later_totals) = counts_after(100), counts_after(100_000)
    assert later_references == references
    assert later_totals == pytest.approx(totals, abs=1000)  # one leak a step would add 100,000


def test_a_class_that_has_stepped_takes_its_rule_with_it():
    def define_and_step():
        class Halving(optim.Base):
            update_rule = staticmethod(lambda param, grad, state: param / 2)

        Halving(parameters(3)).step()
        return weakref.ref(Halving.update_rule)

    rule = define_and_step()
    gc.collect()
    assert rule() is None
