"""Optimizers of timm and pytorch_optimizer, each beside itself under a scheduler. `make test-packages` runs all."""

import os

import pytest
import torch

import fusestep
from benchmarks import packages
from fusestep._integrations.recorded import reason_of

# Between them: counts in ints, tensors and groups; foreach and stacks; rows and columns; a sum over all tensors; rules
# that change; overwritten gradients; matrix products; and steps that read a value or hold an optimizer.
SHARE = {
    "timm": ["adamwlegacy", "lamb", "adafactor", "radabelief", "muon", "novograd"],
    "pytorch_optimizer": ["lamb", "ranger", "madgrad", "schedulefreeadamw", "laprop", "prodigy", "spam"],
}
IN_BOTH_DTYPES = {"adamwlegacy", "radabelief", "madgrad"}
IS_WHOLE = bool(os.environ.get("ALL_PACKAGES"))
CASES = [
    pytest.param(package, name, dtype, id=f"{package}-{name}-{label}")
    for package in packages.PACKAGES
    for name in (packages.constructors(package) if IS_WHOLE else SHARE[package])
    for label, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16))
    if IS_WHOLE or dtype is torch.float32 or name in IN_BOTH_DTYPES
]


def test_the_manual_lists_enough_names():
    for package, fewest in (("timm", 65), ("pytorch_optimizer", 70)):
        assert len(set(packages.listed(package)) & packages.constructors(package).keys()) >= fewest


@pytest.mark.parametrize(("package", "name", "dtype"), CASES)
def test_a_converted_optimizer_steps_as_it_did(package, name, dtype, ran):
    constructor = packages.constructors(package)[name]
    try:
        theirs = packages.run(constructor, dtype, False)
    except Exception as error:
        assert name not in packages.listed(package) or dtype is not torch.float32
        with pytest.raises(type(error)):
            packages.run(constructor, dtype, True)
        return
    ours = packages.run(constructor, dtype, True)

    assert isinstance(ours.optimizer, type(theirs.optimizer))
    assert outline(ours.optimizer) == outline(theirs.optimizer)
    if dtype is torch.float32:
        assert ours.takes_kernels == (name in packages.listed(package))
    if not ours.steps_on_kernels:
        torch.testing.assert_close(ours.last, theirs.last, rtol=0, atol=0, equal_nan=True)
        return
    assert ran["kernel"] >= ours.steps_on_kernels * len(packages.SHAPES)
    distance, moved = (ours.last - theirs.last).norm(), (theirs.last - theirs.first).norm()
    if dtype is torch.bfloat16:
        assert_as_accurate(ours, theirs, packages.run(constructor, torch.float32, False, values=dtype), dtype)
    elif "muon" in name or "adafactorbv" in name:
        # These keep products or momentum in bfloat16 even beside float64 weights. Each of 15 products rounds.
        assert distance < 15**0.5 * 2**-8 * moved
    elif name == "fadam":  # which raises for float64
        assert distance < 1e-5 * moved
    else:
        assert_as_accurate(ours, theirs, packages.run(constructor, torch.float64, False, values=dtype), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "tolerance"), [("lamb", 1e-4), pytest.param("muon", 0.05, marks=pytest.mark.exhaustive)]
)
def test_a_clipped_step_takes_the_kernels_of_any_device(name, tolerance, ran):
    """On a GPU, timm takes its foreach path. Muon's products are in bfloat16."""
    first = torch.randn(96, 8, 6)
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in first] for _ in range(2))
    converted, plain = (packages.constructors("timm")[name]([{"params": params}], 0.01) for params in (ours, theirs))
    fusestep.convert(converted, max_grad_norm=0.5)
    for _ in range(3):
        for left, right, grad in zip(ours, theirs, torch.randn_like(first), strict=True):
            left.grad, right.grad = grad.clone(), grad.clone()
        torch.nn.utils.clip_grad_norm_(theirs, 0.5)
        converted.step(), plain.step()
    assert reason_of(converted) is None
    assert ran["kernel"] >= 2 * len(first)
    assert (torch.stack(ours) - torch.stack(theirs)).norm() < tolerance * (torch.stack(theirs) - first).norm()


def outline(optimizer):
    """The groups and the state, less the values of tensors that are more than a count."""

    def described(key, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.shape, value.item() if key == "step" else None
        return value if isinstance(value, int | str | None) or key == "lr" else type(value)

    params = [param for group in optimizer.param_groups for param in group["params"]]
    holders = [*optimizer.param_groups, *(optimizer.state.get(param, {}) for param in params)]
    return [{key: described(key, value) for key, value in holder.items()} for holder in holders]


def assert_as_accurate(ours, theirs, exact, dtype):
    """Our error may be three times the class's own in the same dtype, plus a rounding, for each shape of parameter.

    A rounding can flip a sign or a mask, so that goes for most elements. The few others may add a thousandth of the
    distance that the weights have moved.
    """
    shapes = list(dict.fromkeys(packages.SHAPES))
    sizes = [packages.SHAPES.count(shape) * torch.Size(shape).numel() for shape in shapes]
    columns = (values.split(sizes) for values in (ours.last, theirs.last, exact.last, exact.first))
    for found, expected, true, first in zip(*columns, strict=True):
        error, allowed, rounding = (
            (found - true).abs(),
            3 * (expected - true).abs(),
            torch.finfo(dtype).eps * true.abs(),
        )
        assert error.quantile(0.75) <= allowed.quantile(0.75) + rounding.quantile(0.75)
        assert error.norm() <= allowed.norm() + rounding.norm() + 1e-3 * (true - first).norm()
