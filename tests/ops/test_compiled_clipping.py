"""Clipping and zeroing inside `torch.compile`: one graph where PyTorch's functions give one, and the usual results."""

import math

import pytest
import torch
from support import parameters, with_grad
from torch import nn

import fusestep

CALLS = {
    "norm": lambda utils, model: utils.clip_grad_norm_(model.parameters(), 0.5),
    "largest": lambda utils, model: utils.clip_grad_norm_(list(model.parameters()), max_norm=1, norm_type="inf"),
    "limit in a tensor": lambda utils, model: utils.clip_grad_norm_(model[0].weight, torch.tensor(0.5)),
    "no gradient": lambda utils, model: utils.clip_grad_norm_(model[1].bias, 0.5),
    "value": lambda utils, model: utils.clip_grad_value_(model.parameters(), 0.5),
    "value in a tensor": lambda utils, model: utils.clip_grad_value_(model.parameters(), torch.tensor(0.5)),
    "two steps": lambda utils, model: utils.clip_grads_with_norm_(
        model.parameters(), 0.5, utils.get_total_norm([model[0].weight.grad, model[1].weight.grad], 1)
    ),
    "zero": lambda utils, model: model.zero_grad(),
}


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2).double())
    for param in list(model.parameters())[:3]:
        param.grad = torch.randn_like(param)
    return model


def outcome(call, *args):
    model = network()
    return call(*args, model), [param.grad for param in model.parameters()]


def whole(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize("name", CALLS)
def test_under_patch_a_call_compiles_whole_and_gives_pytorchs_result(name, ran):
    expected = outcome(CALLS[name], nn.utils)
    with fusestep.patch():
        torch.testing.assert_close(outcome(whole(CALLS[name]), nn.utils), expected, rtol=1e-6, atol=0)
    assert not ran


def test_shapes_and_limits_that_change():
    clip = torch.compile(fusestep.clip_grad_norm_, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows, limit in ((2, 1.0), (8, 2.0)):
        param = with_grad(torch.ones(rows, 2))
        assert clip([param], limit) == (2 * rows) ** 0.5
        assert param.grad.norm().item() == pytest.approx(limit)


def test_a_module_compiles_whole():
    def iterate(model):
        norm = fusestep.clip_grad_norm_(model, 0.5)
        clipped = model[0].weight.grad.clone()
        fusestep.zero_grad(model)
        return norm, clipped

    torch.testing.assert_close(outcome(whole(iterate)), outcome(iterate))


@pytest.mark.parametrize(
    "make",
    [
        lambda: [with_grad(torch.full((4,), 1e20))],
        lambda: [with_grad(torch.full((64,), 1e4, dtype=torch.float16))],
        lambda: parameters(3) * 2,
        lambda: parameters(3, 0) + parameters(2, dtype=torch.complex64),
    ],
    ids=["squares overflow", "float16", "listed twice", "empty and complex"],
)
def test_the_differences_from_pytorch_hold_when_compiled(make):
    def clip(params):
        return fusestep.clip_grad_norm_(params, 1.0), [param.grad for param in params]

    results = []
    for function in (clip, whole(clip)):
        torch.manual_seed(0)
        results.append(function(make()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("grad", [torch.ones(4).to_sparse, lambda: torch.ones(1).expand(4)], ids=["sparse", "expanded"])
def test_what_cannot_be_traced_breaks_the_graph(grad):
    model = nn.ParameterList([torch.ones(4)])
    model[0].grad = grad()
    assert torch.compile(lambda: fusestep.clip_grad_norm_(model.parameters(), 1.0), backend="eager")() == 2
    torch.testing.assert_close(model[0].grad.to_dense(), torch.full((4,), 0.5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_norm": -1.0}, "must not be negative"),
        ({"max_norm": torch.tensor(-1.0)}, "must not be negative"),
        ({"max_norm": 1.0, "error_if_nonfinite": True}, "non-finite"),
    ],
)
def test_errors_are_the_usual_ones(options, message):
    param = with_grad(torch.tensor([1.0, math.inf]))
    with pytest.raises((RuntimeError, ValueError), match=message):
        torch.compile(lambda: fusestep.clip_grad_norm_([param], **options), backend="aot_eager")()
    assert param.grad[0] == 1


def test_clipping_after_a_step_in_backward_is_still_refused():
    param = torch.ones(2, requires_grad=True)
    clip, optimizer = (
        torch.compile(lambda: fusestep.clip_grad_norm_([param], 1.0), backend="eager"),
        fusestep.optim.SGD([param]),
    )
    assert clip() == 0
    with fusestep.step_in_backward(optimizer):
        param.sum().backward()
    with pytest.raises(RuntimeError, match="step_in_backward has applied"):
        clip()
    optimizer.zero_grad()
