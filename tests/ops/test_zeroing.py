import weakref

import numpy as np
import pytest
import torch
from support import FLOATS, parameters, with_grad

import fusestep

pytestmark = pytest.mark.gpu


def through_an_optimizer(params, **options):
    fusestep.optim.SGD([{"params": params[:1]}, {"params": params[1:]}]).zero_grad(**options)


def through_a_module(params, **options):
    module = torch.nn.Module()
    module._parameters.update({str(index): param for index, param in enumerate(params)})
    fusestep.zero_grad(module, **options)


every_way = pytest.mark.parametrize("zero_grad", [fusestep.zero_grad, through_an_optimizer, through_a_module])


@every_way
def test_the_default_frees_gradients_at_once(zero_grad):
    params = parameters(5, 6)
    fusestep.clip_grad_norm_(params, 0.1)
    fusestep.optim.Adam(params).step()
    references = [weakref.ref(param.grad.untyped_storage()) for param in params]
    zero_grad(params)
    assert [param.grad for param in params] == [None, None]
    assert [reference() for reference in references] == [None, None]


@every_way
def test_zeroing_keeps_the_memory_and_clears_nan(zero_grad, ran):
    grads = [torch.full((50_000,), torch.nan, dtype=dtype) for dtype in [*FLOATS, torch.complex64]]
    params = [torch.ones(1, requires_grad=True), *map(with_grad, grads)]
    zero_grad(params, set_to_none=False)
    assert params[0].grad is None
    assert all(param.grad is grad and not grad.any() for param, grad in zip(params[1:], grads, strict=True))
    assert ran == {"kernel": 5}


@every_way
def test_zeroing_detaches(zero_grad):
    params = parameters(4, 4, 4)
    params[0].grad = params[0] * 2
    params[1].grad = (params[1] * 2).view(4)
    params[2].grad.requires_grad_()
    zero_grad(params, set_to_none=False)
    assert not any(param.grad.requires_grad or param.grad.any() for param in params)


def test_zeroing_awkward_gradients():
    base = torch.ones(4, 8)
    grads = [base[:, :3], base[:, 2:4], torch.ones(1).expand(5), torch.ones(3, 2).to_sparse(), torch.ones(2)]
    fusestep.zero_grad(map(with_grad, grads), set_to_none=False)
    assert not any(grad.to_dense().any() for grad in grads)
    assert grads[3]._nnz() == 0
    assert base[:, 4:].all()


@pytest.mark.cpu
def test_zeroing_gradients_that_nothing_else_takes():
    grads = [torch.ones(3).to(torch.float8_e5m2), torch.ones(2, 2).to_mkldnn(), torch._efficientzerotensor(2)]
    params = [grad.clone() for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    fusestep.zero_grad(params, set_to_none=False)
    assert not any(grad.to_dense().float().any() for grad in grads)


def test_something_that_is_no_tensor_is_refused():
    params = parameters(2)
    with pytest.raises(TypeError, match=r"parameter 1 must be a tensor, but is .*Linear"):
        fusestep.zero_grad([*params, torch.nn.Linear(1, 1)])
    assert params[0].grad is not None


def test_a_groups_parameters_may_be_any_iterable():
    params = parameters(3, 4)
    optimizer = fusestep.optim.SGD(params)
    optimizer.param_groups[0]["params"] = np.fromiter(params, object)
    optimizer.zero_grad()
    assert [param.grad for param in params] == [None, None]
