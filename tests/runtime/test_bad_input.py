"""An error names the parameter and the cause, and comes before any write."""

import pytest
import torch
from support import ADAM, ADAMW, PATHS, SGD, bits, every_optimizer, every_path, parameters, snapshot


def two_groups(case, **options):
    """One parameter that is fine, and then `bad`."""
    good, bad = parameters(40, (4, 6))
    return case.ours([{"params": [("good", good)]}, {"params": [("bad", bad)]}], **options), good, bad


def assert_refused(optimizer, good, error, message):
    before = bits(good), {key: bits(value) for key, value in optimizer.state.get(good, {}).items()}
    with pytest.raises(error, match=message):
        optimizer.step()
    assert (bits(good), {key: bits(value) for key, value in optimizer.state.get(good, {}).items()}) == before


def free(tensor):
    tensor.data = torch.zeros(30)[6:].view(4, 6)  # with an offset, its pointer is not null
    tensor.untyped_storage().resize_(0)


def make_integer(param):
    param.requires_grad_(False)
    param.data = torch.ones(4, 6, dtype=torch.int64)


SPOILED_TENSORS = {
    r"its gradient has shape \(6, 4\), but .* \(4, 6\)": lambda p: setattr(p.grad, "data", torch.ones(6, 4)),
    r"its gradient has shape \(6,\)": lambda p: setattr(p.grad, "data", torch.ones(6)),
    "its gradient is torch.complex64": lambda p: setattr(p.grad, "data", torch.ones(4, 6, dtype=torch.complex64)),
    "its gradient has dtype torch.float8_e5m2": lambda p: setattr(p.grad, "data", p.grad.to(torch.float8_e5m2)),
    "it has dtype torch.int64": make_integer,
    "it needs 120 bytes, but its storage holds 0": free,
    "its gradient needs 120 bytes": lambda p: free(p.grad),
    "it needs 96 bytes, but its storage holds 92": lambda p: p.untyped_storage().resize_(92),
    "it is expanded": lambda p: setattr(p, "data", torch.ones(6).expand(4, 6)),
}


@every_optimizer
@every_path
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("message", SPOILED_TENSORS)
def test_bad_parameter_or_gradient(case, path, steps_before, message):
    optimizer, good, bad = two_groups(case, **PATHS[path])
    for _ in range(steps_before):
        optimizer.step()
    SPOILED_TENSORS[message](bad)
    assert_refused(optimizer, good, RuntimeError, f"parameter 'bad': {message}")


@every_path
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("exp_avg", torch.zeros(24), r"has shape \(24,\)"),
        ("exp_avg", torch.zeros(4, 6, dtype=torch.int32), "has dtype torch.int32"),
        ("exp_avg", torch.zeros(4, 6, device="meta"), "is on meta"),
        ("exp_avg_sq", None, "is missing"),
        ("exp_avg_sq", [0.0], "must be a tensor, but is list"),
        ("step", torch.zeros(2), "must be one real number"),
        ("step", 3, "must be a tensor, but is int"),
    ],
)
def test_bad_state(path, key, value, message):
    optimizer, good, bad = two_groups(ADAMW, **PATHS[path])
    optimizer.step()
    optimizer.state[bad][key] = value
    assert_refused(optimizer, good, RuntimeError, f"parameter 'bad': its state '{key}' {message}")


@every_path
@pytest.mark.parametrize(
    ("case", "edit", "error", "message"),
    [
        (SGD, {"lr": "0.1"}, TypeError, "lr must be a real number or a tensor, but is '0.1'"),
        (SGD, {"lr": None}, TypeError, "lr must be a real number"),
        (SGD, {"lr": float("nan")}, ValueError, "lr must be finite, but is nan"),
        (SGD, {"lr": torch.ones(2)}, ValueError, "Tensor lr must be 1-element"),
        (SGD, {"momentum": -0.5}, ValueError, "momentum must be finite and not negative"),
        (SGD, {"fused": True, "foreach": True}, RuntimeError, "`fused` and `foreach` cannot be `True` together"),
        (ADAM, {"betas": (0.9, 1.0)}, ValueError, r"betas\[1\] must be at least 0 and less than 1"),
        (ADAM, {"betas": 0.9}, ValueError, "betas must hold 2 numbers"),
        (ADAM, {"betas": (0.9, 0.9, 0.9)}, ValueError, "betas must hold 2 numbers"),
        (ADAM, {"eps": torch.tensor(-1.0)}, ValueError, "eps must be finite and not negative"),
    ],
)
def test_bad_hyperparameter(path, case, edit, error, message):
    optimizer, good, _ = two_groups(case, **PATHS[path])
    optimizer.param_groups[1].update(edit)
    assert_refused(optimizer, good, error, f"group 1, {message}")


def test_missing_hyperparameter():
    optimizer, good, _ = two_groups(SGD)
    del optimizer.param_groups[1]["momentum"]
    assert_refused(optimizer, good, ValueError, "group 1, momentum is missing")


def test_a_parameter_without_a_name_is_named_by_its_place():
    params = parameters(3, 3, 3)
    optimizer = SGD.ours([{"params": params[:1]}, {"params": params[1:]}])
    params[1].grad = None
    params[2].grad.data = torch.ones(4)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="parameter 1 of group 1"):
        optimizer.step()
    assert snapshot(optimizer) == before
