import pytest
import torch
from support import CASES, Case, every_case, every_optimizer, scalar_state_in
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from fusestep import optim

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")


def leaves(count):
    return [(torch.rand(5, dtype=torch.float64) + 0.5).requires_grad_() for _ in range(count)]


def three_steps(make, start, *grads):
    param = start.clone()
    optimizer = make([param])
    for grad in grads:
        param.grad = grad * param.clone()
        with scalar_state_in(torch.float64):
            optimizer.step()
    return param


@every_case
def test_values_are_pytorchs_and_derivatives_are_right(case, ran):
    def ours(*inputs):
        return three_steps(lambda params: case.ours(params, differentiable=True), *inputs)

    inputs = leaves(4)
    with torch.no_grad():
        expected = three_steps(case.theirs, *inputs)
    result = ours(*inputs)
    torch.testing.assert_close(result, expected, rtol=1e-12, atol=1e-12)
    assert ran == {"interpreter": 3}
    if (
        case.name == "SGD" and "momentum" in case.options
    ):  # the first buffer is detached, as in PyTorch, so finite differences disagree
        theirs = three_steps(lambda params: case.theirs(params, differentiable=True, foreach=False), *inputs)
        derivatives = [torch.autograd.grad(x.sum(), inputs, materialize_grads=True) for x in (result, theirs)]
        torch.testing.assert_close(*derivatives)
    else:
        assert torch.autograd.gradcheck(ours, inputs)


@pytest.mark.parametrize(
    ("case", "names"),
    [
        (CASES[0], ["lr", "weight_decay"]),
        (Case("Adagrad", {}), ["lr", "lr_decay", "weight_decay", "eps"]),
        (Case("Adam", {"amsgrad": True}), ["lr", "weight_decay", "beta1", "beta2"]),
        (Case("AdamW", {}), ["lr", "weight_decay", "beta1", "beta2"]),
        (Case("RAdam", {}), ["lr", "weight_decay", "beta1", "beta2"]),
        (Case("NAdam", {}), ["lr", "momentum_decay", "beta1", "beta2"]),
        (Case("RMSprop", {"centered": True}), ["lr", "alpha", "eps", "momentum"]),
    ],
    ids=str,
)
def test_derivatives_for_hyperparameters_match_finite_differences(case, names):
    inputs = leaves(4)

    def train(*values):
        options = dict(zip(names, values, strict=True))
        if "beta1" in options:
            options["betas"] = options.pop("beta1"), options.pop("beta2")
        return three_steps(lambda params: case.ours(params, differentiable=True, **options), *inputs)

    values = [torch.tensor(0.1 * (i + 1), dtype=torch.float64, requires_grad=True) for i in range(len(names))]
    assert torch.autograd.gradcheck(train, values)


def sgd(param, grad, buffer):
    options = {"weight_decay": 0, "momentum": 0.5, "dampening": 0, "nesterov": False, "maximize": False}
    optim.functional.sgd([param], [grad], [buffer], lr=0.25, **options)
    return param


@pytest.mark.parametrize(("place", "derivative"), [(1, -0.25), (2, -0.125)], ids=["gradient", "buffer"])
def test_functional_sgd_is_recorded_where_pytorchs_is(place, derivative):
    tensors, leaf = [torch.ones(2) for _ in range(3)], torch.ones(2, requires_grad=True)
    tensors[place] = leaf.clone()
    assert torch.autograd.grad(sgd(*tensors).sum(), leaf)[0].tolist() == [derivative] * 2


def test_forward_mode_sees_the_step():
    with forward_ad.dual_level():
        param = sgd(torch.ones(2), forward_ad.make_dual(torch.ones(2), torch.ones(2)), torch.ones(2))
        assert forward_ad.unpack_dual(param).tangent.tolist() == [-0.25] * 2


def test_a_tracer_sees_the_step():
    traced = make_fx(sgd)(*(torch.zeros(2) for _ in range(3)))
    assert traced(*(torch.ones(2) for _ in range(3))).tolist() == [0.625] * 2


@every_optimizer
@pytest.mark.parametrize("view", [lambda leaf: leaf, lambda leaf: leaf[:]], ids=["leaf", "view"])
def test_a_leaf_is_refused_before_anything_is_written(case, view):
    fine, leaf = torch.ones(3), view(torch.ones(3, requires_grad=True))
    fine.grad, leaf.grad = torch.ones(3), torch.ones(3)
    with pytest.raises(RuntimeError, match="parameter 1: it is a leaf"):
        case.ours([fine, leaf], differentiable=True).step()
    assert fine.eq(1).all()
