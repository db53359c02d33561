"""What `patch()` cannot speed up still runs, and is named once."""

import functools
import inspect
import pickle

import pytest
import torch
from support import left_alone, parameters

from fusestep import convert, optim, patch


class OwnStep(torch.optim.SGD):
    def step(self):
        self.first = self.param_groups[0]["params"][0].sum().item()
        super().step()


class Several(torch.optim.Optimizer):
    """Steps other optimizers, which refer back to it."""

    def __init__(self, params, optimizers):
        super().__init__(params, {})
        self.optimizers = optimizers
        for optimizer in optimizers:
            optimizer.owner = self

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


def csr(params):
    param = params[0].detach().to_sparse_csr().requires_grad_()
    param.grad = params[0].grad.to_sparse_csr()
    return torch.optim.SGD([param])


@pytest.mark.parametrize(
    ("make", "name", "reason"),
    [
        (OwnStep, "test_notices.OwnStep", "test_notices.py:16"),
        (csr, "torch.optim.sgd.SGD", "parameter 0 is torch.sparse_csr"),
        (
            lambda params: pickle.loads(pickle.dumps(torch.optim.SGD(params))),
            "torch.optim.sgd.SGD",
            "not been converted",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_an_optimizer_that_is_left_trains_as_it_would(make, name, reason, recwarn, ran):
    results = []
    for context in (patch, torch.enable_grad):
        torch.manual_seed(0)
        with context():
            optimizer = make(parameters((3, 3), *[1] * 60))
            param = optimizer.param_groups[0]["params"][0]
            param.grad = torch.ones(3, 3) if param.grad is None else param.grad
            for _ in range(6):
                optimizer.step()
        assert not isinstance(optimizer, optim.Base)
        results.append(param.detach().to_dense())
    assert torch.equal(*results)
    assert left_alone(recwarn) == [name]
    assert any(reason in str(warning.message) for warning in recwarn)
    assert not ran


@pytest.mark.parametrize(("extra", "names"), [(0, []), (1, ["test_notices.Several"])])
def test_a_wrapper_is_named_only_if_it_has_parameters_of_its_own(extra, names, recwarn, ran):
    first, second = parameters(2, 2)
    with patch():
        Several([first, second, *parameters(*[2] * extra)], [torch.optim.SGD([first]), OwnStep([second])]).step()
    assert left_alone(recwarn) == names
    assert ran == {"kernel": 1}


@pytest.mark.parametrize(("owner", "name"), [(torch.optim.Adam, "step"), (torch.optim.Optimizer, "zero_grad")])
def test_a_method_that_was_replaced_on_pytorchs_class_is_still_called(owner, name, monkeypatch, recwarn):
    original, calls = getattr(owner, name), []

    @functools.wraps(original)
    def replacement(self):
        calls.append(self)
        original(self)

    monkeypatch.setattr(owner, name, replacement)
    with patch():
        optimizer = torch.optim.Adam(parameters(2))
        optimizer.step()
        optimizer.zero_grad()
    assert calls == [optimizer]
    assert left_alone(recwarn) == ["torch.optim.adam.Adam"]
    with pytest.raises(ValueError, match=f"replaced `{name}` on PyTorch's class"):
        convert(optimizer, nonfinite="skip")


@pytest.mark.parametrize("subject", [lambda: torch.optim.AdamW, lambda: torch.optim.AdamW.__init__])
def test_a_factory_still_finds_the_constructors_arguments(subject):
    before = inspect.getfullargspec(subject())
    with patch():
        assert inspect.getfullargspec(subject()) == before
