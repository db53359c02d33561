"""Centered RMSprop's variance is the difference of two averages, which rounding can take below zero."""

import pytest
import torch
from support import PATHS, every_path, with_grad

from fusestep import optim

pytestmark = pytest.mark.gpu


@every_path
def test_steady_gradients_leave_the_weights_finite(path, ran):
    param = with_grad(torch.linspace(0.1, 10, 100))
    optimizer = optim.RMSprop([param], alpha=0.9, centered=True)
    optimizer.param_groups[0].update(PATHS[path])
    for _ in range(200):
        optimizer.step()
    assert param.isfinite().all() and (param < 0).all()
    assert sum(ran.values()) == 200 and (path != "kernel" or ran["kernel"] == 200)


def test_a_nan_gradient_still_shows():
    param = with_grad(torch.tensor([torch.nan, 1.0]))
    optim.RMSprop([param], centered=True).step()
    assert param.isnan().tolist() == [True, False]
