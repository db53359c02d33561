"""By default a NaN or infinite gradient shows in the weights. It must not freeze them while the loss stays finite."""

import math

import pytest
import torch
from support import CASES, LION, PACKAGED, PATHS, RPROP, TYPICAL, Case, every_path, parameters

from fusestep import optim

OTHERS = [Case("Muon", {}), Case("SparseAdam", {}), Case("RowWiseAdagrad", {}), Case("Adopt", {"caution": True})]


@pytest.mark.parametrize("case", [*TYPICAL, CASES[-1], *PACKAGED, *OTHERS], ids=str)
def test_one_bad_gradient_reaches_its_weight(case, ran):
    for value in (math.nan, math.inf, -math.inf):
        for bad_step in (0, 2):
            (param,) = parameters((4, 5))
            optimizer = case.ours([param])
            for step in range(bad_step + 1):
                param.grad = torch.randn(4, 5)
                param.grad[1, 2] = value if step == bad_step else 1
                optimizer.step()
            assert not param[1, 2].isfinite(), (value, bad_step)
    assert set(ran.updates()) == {"kernel"}


@every_path
@pytest.mark.parametrize("case", [LION, RPROP], ids=str)
def test_without_clipping_it_reaches_no_other_weight(case, path):
    (param,) = parameters(40)
    param.grad = torch.tensor([1, math.nan, 0, math.inf, -math.inf] * 8)
    case.ours([param], **PATHS[path]).step()
    assert torch.equal(param.isnan(), ~param.grad.isfinite())


@every_path
@pytest.mark.parametrize("case", [LION, RPROP], ids=str)
def test_with_clipping_one_nan_reaches_all_weights(case, path):
    params = parameters(5, 3)
    params[0].grad[0] = math.nan
    case.ours(params, max_grad_norm=1.0, **PATHS[path]).step()
    assert torch.cat(params).isnan().all()


@every_path
def test_a_users_rule_that_takes_a_sign_shows_a_nan(path):
    class SignSGD(optim.Base):
        @staticmethod
        def update_rule(param, grad, state):
            return param - torch.sign(grad)

    param = torch.zeros(4)
    param.grad = torch.tensor([math.nan, -2, 0, math.inf])
    SignSGD([param], **PATHS[path]).step()
    torch.testing.assert_close(param, torch.tensor([math.nan, 1, 0, -1]), equal_nan=True)
