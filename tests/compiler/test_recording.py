"""Each PyTorch function that a recording knows gives on kernels what it gives in PyTorch."""

import pytest
import torch
from torch.nn import functional

import fusestep
from fusestep._integrations.recorded import costs, reason_of

pytestmark = [pytest.mark.gpu, pytest.mark.simulated, pytest.mark.exhaustive]


def _masked(x, y):
    z = x.clone()
    z[y > 0] = 2.0
    return z.masked_fill(y < -1, 3)


def _in_place(x, y):
    z = x.clone()
    z += y
    z *= 2
    z /= 3
    z -= 1
    z **= 2
    return torch.maximum(z, y, out=z).unsqueeze_(0).squeeze(0)


def _foreach(x, y):
    z = torch._foreach_addcmul([x, y], [y, x], [y, y], [0.5, 2.0])
    torch._foreach_lerp_(z, [y, x], 0.25)
    torch._foreach_div_(z, torch._foreach_norm([x, y], 1))
    return torch._foreach_maximum(z, 0.0)[0] + torch._foreach_pow(2.0, z)[1]


def _products(x, y):
    rows, columns = x @ y.T, y.mT @ x
    return torch.addmm(x, rows.T, y, beta=0.5, alpha=2) + (columns @ (columns * 0.1) @ y.t()).T


def _padded(x, y):
    stack = torch.zeros(2, 7, 5, device=x.device)
    torch._foreach_add_([stack[0, :7], stack[1, :7]], [x, y])
    stack = stack / stack.norm(dim=(-2, -1), keepdim=True)
    stack = torch.baddbmm(stack, stack @ stack.transpose(-2, -1), stack, beta=2.0)
    return stack[0, :7].as_strided((7, 5), (5, 1)) - stack[1]


# Each gives several results, to save kernels.
FUNCTIONS = {
    "arithmetic": lambda x, y: [
        2 - x,
        2 / y,
        -x * y,
        x.add(y, alpha=2),
        x.addcdiv(x, y, value=3),
        x.lerp(y, x),
        x.square(),
    ],
    "powers": lambda x, y: [*(y.abs() ** n for n in (2, 3, 4, 0.5, 0.25, -0.5, -1, -2, 0.3)), 2**x, y.abs().rsqrt()],
    "functions": lambda x, y: [
        x.exp(),
        y.abs().log(),
        x.tanh(),
        x.sigmoid(),
        x.atan(),
        x.atan2(y),
        functional.softplus(x),
    ],
    "small arguments": lambda x, y: [
        (x * 1e-9).expm1() * 1e9,
        x.expm1(),
        (y.abs() * 1e-9).log1p() * 1e9,
        y.abs().log1p(),
    ],
    "choices": lambda x, y: [x.where(y > 0, y), torch.where(x <= y, 1.0, x), x.clamp(-0.5, 1), x.min(y), _masked(x, y)],
    "masks": lambda x, y: [(x > 0) & ~(y >= 0), (x < 0) | (x != y), x.sign(), x.log().nan_to_num(), x.log().isfinite()],
    "reductions": lambda x, y: [
        x.sum(0),
        x.mean(1, True),
        x.max(),
        y.amin(0),
        (x > 0).sum(),
        (x > 1).any(),
        x.std(),
        y.var(0),
    ],
    "norms": lambda x, y: [
        x.norm(1),
        x.norm(3),
        y.norm(torch.inf, 0),
        functional.normalize(x),
        x.ravel().dot(y.ravel()),
    ],
    "constants": lambda x, y: [
        torch.ones_like(x).sum() * x,
        torch.full_like(x, 3),
        x.new_tensor(2.0) * y,
        x.half().float(),
    ],
    "in place": lambda x, y: [_in_place(x, y), _foreach(x, y)],
    "products": lambda x, y: [_products(x, y), _padded(x, y)],
}


class Storing(torch.optim.Optimizer):
    """Keeps each of a function's results in its state."""

    def __init__(self, params, function):
        super().__init__(params, {})
        self.function = function

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            for number, result in enumerate(self.function(param, param.grad)):
                self.state[param].setdefault(str(number), torch.zeros_like(param)).copy_(result)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_what_it_does_in_pytorch(name, monkeypatch):
    monkeypatch.setattr(costs, "_MARGIN", 0)
    params = [torch.nn.Parameter(torch.randn(7, 5)) for _ in range(3)]
    ours, theirs = fusestep.convert(Storing(params, FUNCTIONS[name])), Storing(params, FUNCTIONS[name])
    for _ in range(2):
        for param in params:
            param.grad = torch.randn_like(param)
        ours.step(), theirs.step()
    assert reason_of(ours) is None
    torch.testing.assert_close(list(ours.state.values()), list(theirs.state.values()), rtol=1e-5, atol=2e-5)


REFUSED = {
    "different indices": lambda x, y: [x + y.T],
    "different indices in": lambda x, y: [x + y.sum(1)],
    "splits a dimension": lambda x, y: [x.view(2, 2, 4).sum(0).sum()],
    "arguments that kernels lack": lambda x, y: [x[1:].sum()],
    "converts to torch.int64": lambda x, y: [x.long()],
    "float64": lambda x, y: [x.double().exp()],
    "different axes": lambda x, y: [x @ y],
    "square product": lambda x, y: [x * (x @ y.T).norm()],
}


@pytest.mark.cpu
@pytest.mark.parametrize("reason", REFUSED)
def test_a_use_that_a_graph_cannot_express_is_refused(reason, monkeypatch):
    monkeypatch.setattr(costs, "_MARGIN", 0)
    param = torch.nn.Parameter(torch.randn(4, 4))  # square, so that PyTorch takes all of these
    param.grad = torch.randn_like(param)
    optimizer = fusestep.convert(Storing([param], REFUSED[reason]))
    optimizer.step(), optimizer.step()
    assert reason in reason_of(optimizer)
