"""The detour around denormal numbers is taken where they are, and changes no bit."""

import math

import pytest
import torch
from support import ADAMW, every_optimizer, forget_kernels, parameters, params_of, snapshot

import fusestep
from fusestep._backends.llvm import denormals, jit


@pytest.fixture
def detour(monkeypatch):
    """Turns the detour on or off, whatever this processor is."""

    def turn(on):
        monkeypatch.setattr(jit.Target, "stalls_on_denormals", on)
        forget_kernels()

    yield turn
    forget_kernels()


@pytest.fixture(params=[False, True], ids=["kept", "flushed"])
def flushing(request):
    yield lambda: torch.set_flush_denormal(request.param)
    torch.set_flush_denormal(False)


def any_size(count, exponents):
    """Magnitudes spread evenly over the exponents, with some zeros."""
    return (torch.randn(count).double() * 2.0 ** torch.randint(*exponents, (count,)).double()).float()


@fusestep.foreach
def arithmetic(product, quotient, root, mixed, x, y):
    return x * y, x / y, abs(x).sqrt(), x.lerp(y, 0.3)


def test_each_operation_rounds_as_in_float32(detour, flushing, ran):
    torch.manual_seed(0)
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, 2.0**-149, 2.0**-126, 1 - 2.0**-24, 0.5, 1.5, 3e38])
    xs, ys = torch.cartesian_prod(special, special).T
    x, y = torch.cat([xs, any_size(2**20 + 3, (-152, -100))]), torch.cat([ys, any_size(2**20 + 3, (-30, 30))])
    flushing()
    results = []
    for on in (False, True):
        detour(on)
        found = torch.zeros(4, len(x))
        arithmetic(*([row] for row in found), [x], [y])
        results.append(found.where(~found.isnan(), math.nan).view(torch.int32))
    assert torch.equal(*results)
    assert ran == {"kernel": 2}


def decayed(case, options):
    """An optimizer whose weights, gradients and state have every size, down to zero."""
    torch.manual_seed(0)
    dtypes = [torch.bfloat16] if options else [torch.float32, torch.bfloat16]
    optimizer = case.ours([param for dtype in dtypes for param in parameters(7, 2003, dtype=dtype)], **options)
    optimizer.step()
    for param in params_of(optimizer):
        state = [value for value in optimizer.state[param].values() if value.dim() and value.is_floating_point()]
        for tensor in (param.data, param.grad, *state):
            tensor.mul_(any_size(len(tensor), (-170, 0)).abs())
    return optimizer


@every_optimizer
@pytest.mark.parametrize("options", [{}, {"precision": "full", "max_grad_norm": 0.1}], ids=["plain", "full"])
def test_steps_have_the_same_bits(case, options, detour, ran):
    results = []
    for on in (False, True):
        detour(on)
        optimizer = decayed(case, options)
        optimizer.step()
        optimizer.step()
        results.append(snapshot(optimizer))
    assert results[0] == results[1]
    assert set(ran) <= {"kernel", "kernel norm"}


@pytest.fixture
def marking(detour, monkeypatch):
    """Spoils whatever takes the detour, so that it shows."""
    monkeypatch.setattr(denormals._Detour, "_widened", lambda self, op, x, *_: self.emitter.fdiv(x, x.type(None)))
    detour(True)


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
@pytest.mark.parametrize(
    ("value", "is_taken"), [(0.0, False), (1.0, False), (2.0**-126, False), (2.0**-127, True), (2.0**-149, True)]
)
def test_only_denormals_take_the_detour(key, value, is_taken, marking):
    (param,) = parameters(1024)
    optimizer = ADAMW.ours([param])
    optimizer.step()
    optimizer.state[param][key][15::32] = value
    optimizer.step()
    spoiled = ~optimizer.state[param][key].isfinite().view(-1, 16).all(1)
    assert spoiled.tolist() == [is_taken, False] * 32


@pytest.mark.parametrize("column", [0, 100, 255])
def test_a_dead_column_of_a_matrix_is_soon_found(column, marking):
    average = torch.ones(64, 256)
    average[:, column] = 1e-44
    fusestep.ema_update_([average], [torch.zeros(64, 256)], 0.1)
    assert not average[17:, column].isfinite().any()


def test_every_length_is_covered_once(detour):
    detour(True)
    rows = torch.zeros(600, 640)
    rows[::2] = 2.0**-140
    expected = rows + torch.ones_like(rows).tril(-1)
    fusestep.foreach(lambda x: x * x + x + 1)([row[:length] for length, row in enumerate(rows)])
    assert torch.equal(rows, expected)


@pytest.mark.parametrize(
    ("triple", "cpu", "stalls"),
    [("x86_64", "icelake-server", True), ("x86_64", "znver5", False), ("aarch64", "neoverse-v2", False)],
)
def test_which_processors_get_it(triple, cpu, stalls):
    assert jit.Target(f"{triple}-unknown-linux-gnu", cpu, ()).stalls_on_denormals == stalls
