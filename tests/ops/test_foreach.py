"""A user's operation on lists of tensors, and the arithmetic that it shares with rules."""

import itertools
import math
import operator

import numpy as np
import pytest
import torch
from support import bits, every_float, operands, plan_of

import fusestep
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._native import Path
from fusestep._runtime import execution

pytestmark = pytest.mark.gpu

EDGES = [-math.inf, -2.5, -0.0, 0.0, 0.25, 1.0, 3.0, math.inf, math.nan]

# Each works on traced values and on tensors alike, and needs no rounding that PyTorch might do otherwise.
EXACT = {
    "arithmetic": lambda x, y: (x + y) * (x - 2) / -y,
    "lt": lambda x, y: (x < y) * 1.0,
    "le": lambda x, y: (x <= y) * 2.0 + (x >= 0.25),
    "gt": lambda x, y: torch.gt(x, y) * 1.0,
    "eq": lambda x, y: (x == y) * 2.0 + (x != y),
    "logic": lambda x, y: (((x > 0) & (y > 0)) | ~(x < y)) * 1.0,
    "where": lambda x, y: torch.where(x > y, x, 0.5) + y.where(x != 0, x),
    "abs": lambda x, y: abs(x) - torch.abs(y),
    "sign": lambda x, y: x.sign() + 3 * torch.sign(y) + 0 * x.maximum(y).clamp(0, 1),  # only PyTorch's hides a NaN
    "maximum": lambda x, y: torch.maximum(x, y),
    "minimum": lambda x, y: x.minimum(y),
    "clamp": lambda x, y: x.clamp(-1, 2) + torch.clamp(y, max=0.5) + x.clamp_min(0),
    "crossed clamp": lambda x, y: x.clamp(y, torch.ones_like(y)),
    "lerp": lambda x, y: torch.lerp(x, y, 0.25) + x.lerp(y, 0.75),
    "powers": lambda x, y: x**2 + y.pow(3) + torch.square(x),
    "roots": lambda x, y: (x * x).sqrt() + (y * y) ** 0.5,
    "reciprocals": lambda x, y: (x * x).rsqrt() + y.reciprocal() + x**-2,
    "pytorch's spellings": lambda x, y: torch.max(x, y).add(x, alpha=2).addcmul(x, y.clone(), value=0.5),
    "constants": lambda x, y: torch.zeros_like(x) + torch.full_like(y, 2.0) * y,
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("path", Path, ids=lambda path: path.name)
@pytest.mark.parametrize("stage", ["elements", pytest.param("scalars", marks=pytest.mark.exhaustive), "mixed"])
def test_each_function_treats_nan_and_infinity_as_pytorch_does(name, path, stage, ran):
    x, y = torch.tensor(list(itertools.product(EDGES, EDGES)), dtype=torch.float64).T.contiguous()
    expected, result, tracer = EXACT[name](x, y), x.clone(), Tracer()
    lists, scalars = operands(2), ["a", "b"]
    elements, numbers = list(map(tracer.load, lists)), list(map(tracer.scalar, scalars))
    arguments = {"elements": elements, "scalars": numbers, "mixed": [numbers[0], elements[1]]}[stage]
    graph = tracer.graph(lists, scalars, {lists[0]: EXACT[name](*arguments)})
    size = {"elements": len(x), "scalars": 1, "mixed": len(EDGES)}[stage]
    for a, b in zip(result.split(size), y.split(size), strict=True):
        execution.run(plan_of(graph, [[a], [b]], (a[0].item(), b[0].item()), path))
    torch.testing.assert_close(result, expected.double(), rtol=1e-15, atol=0, equal_nan=True)
    assert set(ran) == {"interpreter" if path is Path.DIFFERENTIABLE else path.name.lower()}


@pytest.mark.parametrize("value", [0.0, 0.3, -1.0, 800.0])
@pytest.mark.parametrize("function", [torch.exp, torch.log, lambda s: s**1.7, lambda s: 0.9**s, lambda s: s**s])
def test_powers_exp_and_log_of_scalars(function, value, ran):
    tensors = [torch.ones(2, dtype=torch.float64), torch.ones(4, dtype=torch.float64)[::2]]
    fusestep.foreach(lambda x, scalar: x * function(scalar))(tensors, value)
    expected = function(torch.full((2,), value, dtype=torch.float64))
    torch.testing.assert_close(tensors, [expected] * 2, rtol=1e-15, atol=0, equal_nan=True)
    assert ran == {"kernel": 1, "foreach": 1}


@fusestep.foreach
def axpy_(y, x, a=1.0, negate=False):
    """Adds a multiple."""
    return y - a * x if negate else y + a * x


@every_float
@pytest.mark.parametrize("a", [0.5, 2, torch.tensor([0.25])], ids=str)
def test_it_updates_the_first_list_in_place(dtype, a, ran):
    ys, xs = ([torch.randn(shape, dtype=own) for shape in (37, (), (0, 2), (4, 5))] for own in (dtype, torch.float32))
    wide = torch.promote_types(dtype, torch.float32)
    expected = [(y.to(wide) + float(a) * x.to(wide)).to(dtype) for y, x in zip(ys, xs, strict=True)]
    before, version = list(map(bits, xs)), ys[0].requires_grad_()._version
    assert axpy_(iter(ys), tuple(xs), a) is None
    assert list(map(bits, ys)) == list(map(bits, expected))
    assert list(map(bits, xs)) == before
    assert ys[0]._version > version
    assert ran == {"kernel": 4}


def test_arguments_as_in_python():
    y, x = torch.zeros(1), torch.ones(1)
    axpy_([y], [x])
    axpy_(negate=True, a=4, x=[x], y=[y])
    axpy_([], [])
    assert (y.item(), x.item(), axpy_.__name__, axpy_.__doc__) == (-3, 1, "axpy_", "Adds a multiple.")
    fusestep.foreach(torch.lerp)([y], [x], 0.5)
    assert y.item() == -1


def test_a_tuple_fills_several_lists_from_their_old_values():
    a, b, c = ([torch.full((3,), value), torch.full((6,), value)[::2]] for value in (1.0, 2.0, 3.0))
    fusestep.foreach(lambda a, b, c: (c, None, a + b + c))(a, b, c)
    assert [torch.cat(tensors).unique().tolist() for tensors in (a, b, c)] == [[3], [2], [6]]


def test_it_is_traced_once_for_any_numbers():
    calls = itertools.count(1)  # a list that grew would count as a change
    scale_ = fusestep.foreach(lambda x, factor: next(calls) and x * factor)
    tensor = torch.ones(1)
    for factor in (2, 0.25, torch.tensor(3.0)):
        scale_([tensor], factor)
    assert (tensor.item(), next(calls)) == (1.5, 2)


@pytest.mark.parametrize(("a", "b"), [([1, 0, 0], [0, 0, 5]), ([1, 0, 2], [0, 4, 0]), ([0, 0, 0], [0, 4, 5])])
def test_sparse_inputs_with_different_entries(a, b):
    x, (a, b) = torch.zeros(3), torch.tensor([a, b], dtype=torch.float32)
    fusestep.foreach(lambda x, a, b: x - (a + b))([x], [a.to_sparse()], [b.to_sparse()])
    assert torch.equal(x, -a - b)


def test_defaults_and_numpy_constants_are_scalars_too():
    x = torch.ones(1)
    fusestep.foreach(lambda x, k=4: np.float32(3) * x * k.sqrt() if k > 0 else x)([x])
    assert x.item() == 6


def test_an_iterator_that_is_used_up_gets_a_warning():
    with pytest.warns(UserWarning, match="is an empty iterator") as caught:
        axpy_(iter([]), [])
    assert caught[0].filename == __file__


def test_shared_expanded_and_sparse_tensors():
    y, base = torch.zeros(2), torch.arange(3.0)
    axpy_([y, y, base[1:]], [torch.ones(1).expand(2), torch.ones(2).to_sparse(), base[:2]])
    assert (y.tolist(), base.tolist()) == ([2, 2], [0, 1, 3])


@pytest.mark.parametrize(
    ("y", "x", "error", "message"),
    [
        (lambda: torch.ones(3), lambda: torch.ones(4), RuntimeError, r"x\[1\] has shape \(4,\), but the first list's"),
        (lambda: torch.ones(3), lambda: None, RuntimeError, r"x\[1\] must be a tensor, but is NoneType"),
        (lambda: torch.ones(3), lambda: torch.ones(3, device="meta"), RuntimeError, r"x\[1\] is on meta"),
        (lambda: torch.arange(3), lambda: torch.ones(3), RuntimeError, r"y\[1\] has dtype torch.int64"),
        (lambda: torch.ones(1).expand(3), lambda: torch.ones(3), RuntimeError, r"y\[1\] is expanded"),
        (lambda: torch.ones(3).cfloat(), lambda: torch.ones(3).cfloat(), RuntimeError, r"y\[1\] is complex"),
    ],
)
def test_a_bad_tensor_changes_nothing(y, x, error, message):
    good = torch.zeros(2)
    with pytest.raises(error, match=message):
        axpy_([good, y()], [torch.ones(2), x()])
    assert not good.any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: axpy_([x], [x, x]), ValueError, "x has 2 tensors, but the first list has 1"),
        (lambda x: axpy_(x, [x]), ValueError, r"y must be a list of tensors or a scalar: for one, write \[tensor\]"),
        (lambda x: axpy_([x], [x], 1j), TypeError, "a must be a list of tensors or a scalar"),
        (lambda x: axpy_([x], [x], torch.tensor(1j)), TypeError, "a must be a number"),
        (lambda x: axpy_(1, 2), TypeError, "needs 1 to 16 lists"),
        (lambda x: fusestep.foreach(lambda x: None)([x]), TypeError, "must return a new value"),
        (lambda x: fusestep.foreach(lambda x: (x, x))([x]), TypeError, "must return a new value"),
        (lambda x: fusestep.foreach(lambda x, m: operator.iadd(m, x))([x], [x]), TypeError, "leave m alone"),
        (lambda x: axpy_({"x": x}, [x]), TypeError, r"pass its values\(\)"),
        (lambda x: fusestep.foreach(3), TypeError, "must be callable"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2))
