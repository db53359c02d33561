"""exp, log, tanh and powers in float32, against float64."""

import math

import pytest
import torch
from support import bits, forget_kernels
from test_instruction_sets import TARGETS

import fusestep
from fusestep._backends.llvm import jit

# The largest error, in units of the last place of the exact result.
FUNCTIONS = {"exp": (torch.exp, 1.1), "log": (torch.log, 1.5), "tanh": (torch.tanh, 2.5)}
FLOAT32 = torch.finfo(torch.float32)
EDGES = [
    0.0,
    1e-45,
    1e-39,
    FLOAT32.tiny,
    0.3,
    0.5,
    1 - 2**-24,
    1.0,
    1 + 2**-23,
    1.5,
    2.0,
    3.0,
    88.72283,
    88.72284,
    103.9,
]
EDGES += [103.98, 2.0**23 - 0.5, 2.0**23 + 1, 2.0**24, 2.0**31, 2.0**32 + 512, FLOAT32.max, math.inf, math.nan]
SPECIALS = torch.tensor([sign * x for x in EDGES for sign in (1, -1)])


def on_kernels(function, x, y=None):
    result = torch.empty_like(x)
    operation = (lambda _, x, y: function(x)) if y is None else (lambda _, x, y: function(x, y))
    fusestep.foreach(operation)([result], [x], [x.clone() if y is None else y])
    return result


def assert_within(ulps, ours, exact):
    rounded = exact.float()
    assert torch.equal(ours.isnan(), exact.isnan())
    ours, exact, rounded = (x[~exact.isnan()] for x in (ours, exact, rounded))
    assert torch.equal(ours.signbit(), exact.signbit())
    assert torch.equal(ours.isinf(), rounded.isinf())
    assert not ours[exact == 0].any()
    unit = torch.ldexp(torch.ones_like(exact), exact.abs().clamp(min=FLOAT32.tiny).frexp().exponent - 24)
    assert ((ours - exact).abs() / unit).where(rounded.isfinite(), 0).max() <= ulps


def floats(first, end, stride):
    return torch.arange(first, end, stride).to(torch.int32).view(torch.float32)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_over_the_whole_range(name, ran):
    function, ulps = FUNCTIONS[name]
    x = torch.cat([SPECIALS, floats(-(2**31), 2**31, 4099)])
    assert_within(ulps, on_kernels(function, x), function(x.double()))
    assert ran == {"kernel": 1}


def pairs_for_powers():
    """Special values, any bits, whole exponents, and exponents that spread the results over the whole range."""
    torch.manual_seed(0)
    anything = floats(-(2**31), 2**31, 40_009)
    bases = torch.cat([anything.abs(), 1 + torch.randn(50_000) * torch.logspace(-7, -1, 50_000)])
    return torch.cat(
        [
            torch.cartesian_prod(SPECIALS, SPECIALS).T,
            torch.stack([anything, anything[torch.randperm(len(anything))]]),
            torch.stack([torch.randn(50_000) * 3, torch.randint(-60, 60, (50_000,))]),
            torch.stack([bases, (torch.rand(len(bases)) * 200 - 107) / bases.log()]),
        ],
        dim=1,
    )


def test_a_power_is_all_but_correctly_rounded(ran):
    x, y = pairs_for_powers()
    assert_within(0.51, on_kernels(torch.pow, x, y), x.double() ** y.double())
    assert ran == {"kernel": 1}


def all_results(x, y):
    results = [on_kernels(function, x) for function, _ in FUNCTIONS.values()] + [on_kernels(torch.pow, x, y)]
    return torch.stack(results).nan_to_num(-7.0, math.inf, -math.inf)


def test_a_value_gets_the_same_bits_in_a_vector_and_in_the_tail():
    for x, y in pairs_for_powers()[:, ::20_011].T:
        results = all_results(x.repeat(63), y.repeat(63))
        assert bits(results) == bits(results[:, :1].repeat(1, 63))


@pytest.mark.parametrize("name", [name for name in TARGETS if set(TARGETS[name].features) <= set(jit.host().features)])
def test_bits_do_not_depend_on_the_instruction_set_and_no_library_is_called(name, monkeypatch, request):
    pairs, target = pairs_for_powers(), TARGETS[name]._replace(triple=jit.host().triple)
    expected, modules, parse = all_results(*pairs), [], jit.parse
    request.addfinalizer(forget_kernels)
    forget_kernels()
    monkeypatch.setattr(jit, "host", lambda: target)
    monkeypatch.setattr(jit, "parse", lambda module, target: modules.append(module) or parse(module, target))
    assert torch.equal(all_results(*pairs).view(torch.int32), expected.view(torch.int32))
    assert len(modules) >= 4
    for module in modules:
        assembly = target.machine().emit_assembly(parse(module, target))
        assert not any(f"{function}f" in assembly for function in (*FUNCTIONS, "pow"))
