"""Sums and norms in rules and in `foreach`: each function is also run on real tensors, in float64."""

import itertools
import math

import pytest
import torch
from support import LAMB, PACKAGED_TYPICAL, PATHS, PRODIGY, bits, every_float, parameters, plain, plan_of, wide

import fusestep
from fusestep import optim
from fusestep._compiler.ir import Domain
from fusestep._compiler.schedule import schedule
from fusestep._native import Path
from fusestep._ops.foreach import Operation
from fusestep._runtime import execution
from fusestep.optim import rules

pytestmark = pytest.mark.gpu


def others(x):
    return tuple(range(1, x.ndim)) or None


ON_MATRICES = {
    "sum": lambda x, y: x - (x * y).sum() * 0.01,
    "mean and norm": lambda x, y: (x - x.mean()) / (x - y.mean()).norm(),
    "amax": lambda x, y: x / y.abs().amax() + torch.amax(x, -1, keepdim=True),
    "extremes": lambda x, y: x / y.abs().max() + torch.min(x) + y.amin(-1, True) + x.max(y),
    "orders": lambda x, y: x * y.norm(1) / torch.linalg.vector_norm(x, ord=math.inf) + torch.norm(y, p=3),
    "rows": lambda x, y: x / y.norm(dim=-1, keepdim=True),
    "columns without keepdim": lambda x, y: x - y.mean(-2).unsqueeze(-2),
    "rows and columns": lambda x, y: (x * x).sum(-1, True) * (y * y).sum(-2, True) / x.square().sum(-1).sum(-1).sum(),
    "leading": lambda x, y: x - y.sum(0),
    "units": lambda x, y: x * (y.norm(2, others(y), True) / x.norm(2, others(x), True)).clamp(max=1),
    "in turn": lambda x, y: x - (y - (x - x.mean(-1, True)).amax(0, True)).mean(-1, True),
    "sizes": lambda x, y: x * x.size(0) + y / y.numel() + x.shape[-1] + x.ndim + x.sum(-1).numel(),
    "constants": lambda x, y: x + torch.ones_like(y).sum(0, keepdim=True) + torch.full_like(y, 2).norm(),
}


def layouts():
    """Pairs of tensors in one layout."""
    for shape, order in [((37, 19), (0, 1)), ((19, 37), (1, 0)), ((1, 5), (0, 1)), ((3, 4, 2, 5), (0, 3, 1, 2))]:
        yield [torch.randn(shape, dtype=torch.float64).permute(order) for _ in range(2)]


@pytest.mark.parametrize("name", ON_MATRICES)
@pytest.mark.parametrize("path", [Path.KERNEL, Path.LOOP], ids=lambda path: path.name)
def test_a_function_means_what_it_does_on_tensors(name, path, ran):
    xs, ys = map(list, zip(*layouts(), strict=True))
    expected = list(map(ON_MATRICES[name], xs, ys))
    if path is Path.KERNEL:
        fusestep.foreach(ON_MATRICES[name])(xs, ys)
    for entry in Operation(ON_MATRICES[name]).plan(xs, ys).entries() if path is Path.LOOP else ():
        execution.run(plan_of(entry.graph, [[x] for x in entry.tensors], path=path))
    torch.testing.assert_close(
        xs, [own.expand_as(x) for own, x in zip(expected, xs, strict=True)], rtol=1e-12, atol=1e-12
    )
    assert ran == {"kernel" if path is Path.KERNEL else "interpreter": 4}


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["mean and norm", "amax", "rows and columns", "units"])
def test_large_tensors_in_every_order_have_the_same_bits_on_any_threads(name, threads, ran):
    shapes = [((70_001, 3), (0, 1)), ((3, 70_001), (0, 1)), ((700, 301), (1, 0))]
    shapes += [((41, 50, 67), order) for order in itertools.permutations(range(3))]
    xs, ys = ([torch.randn(shape).permute(order) for shape, order in shapes] for _ in range(2))
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append([x.clone() for x in xs])
        fusestep.foreach(ON_MATRICES[name])(results[-1], ys)
    for x, y, first, *rest in zip(xs, ys, *results, strict=True):
        assert all(torch.equal(first, other) for other in rest)
        torch.testing.assert_close(first, ON_MATRICES[name](wide(x), wide(y)).float().expand_as(x))
    assert ran == {"kernel": 3 * len(shapes)}


def test_more_elements_than_one_program_of_a_gpu_reduces(ran):
    xs = [torch.randn(1100, 17), torch.randn(17, 1100).T]
    expected = [ON_MATRICES["rows and columns"](wide(x), wide(x)).float() for x in xs]
    fusestep.foreach(lambda x: ON_MATRICES["rows and columns"](x, x))(xs)
    torch.testing.assert_close(xs, expected, check_stride=False)
    assert ran == {"kernel": 2}


def test_a_sum_over_all_tensors_spans_kernels_and_fallback(ran):
    xs = [torch.randn(5), torch.randn(3, 4).double(), torch.randn(8)[::2], torch.ones(0), torch.tensor(2.0)]
    total = sum(wide(x).square().sum() for x in xs)
    expected = [(x / total + 5).to(x.dtype) for x in xs]
    fusestep.foreach(lambda x: x / rules.sum_over_tensors(x * x) + rules.sum_over_tensors(x.sum() * 0 + 1))(xs)
    torch.testing.assert_close(xs, expected, rtol=1e-6, atol=0)
    assert (ran["kernel"], ran["interpreter"]) == (4, 1)


def test_a_sum_over_all_tensors_that_would_be_wrong_is_refused():
    def unmatched(x):
        return (x / rules.sum_over_tensors(x) if x.ndim > 1 else x) * rules.sum_over_tensors(x * x)

    xs = [torch.ones(2, 2), torch.ones(2)]
    with pytest.raises(RuntimeError, match="some tensors make 1 and others 2"):
        fusestep.foreach(unmatched)(xs)
    with pytest.raises(RuntimeError, match="index 1 is sparse"):
        fusestep.foreach(lambda x, y: x * rules.sum_over_tensors(y))(xs, [torch.ones(2, 2), torch.ones(2).to_sparse()])
    assert all(x.eq(1).all() for x in xs)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_non_finite_element_reaches_its_own_row_alone(value):
    x = torch.randn(3, 40)
    x[1, 21] = value
    expected = x.amax(1, True) + x.sum(1, True) + torch.zeros_like(x)
    fusestep.foreach(lambda x: x.amax(1, True) + x.sum(1, True))([x])
    torch.testing.assert_close(x, expected, equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        torch.tanh,
        torch.exp,
        torch.log,
        lambda x: torch.atan2(x, x * x - 1),
        lambda x: x.abs() ** 1.7,
        torch.nan_to_num,
        lambda x: x.nan_to_num(1.0, posinf=2.0, neginf=3.0),
    ],
)
@every_float
def test_functions_of_elements(function, dtype, ran):
    values = torch.tensor([*torch.randn(30).tolist(), 0, math.inf, -math.inf, math.nan], dtype=dtype)
    tensors = [values.clone(), values.repeat_interleave(2)[::2]]
    fusestep.foreach(function)(tensors)
    expected = function(values if function is torch.nan_to_num else wide(values)).to(dtype)
    torch.testing.assert_close(tensors, [expected] * 2, equal_nan=True, check_stride=False)
    assert ran["kernel"] == 1


def test_the_remainder_of_scalars_is_pythons(ran):
    remainder = fusestep.foreach(lambda x, a, b: x * (a % b) + 7 % b)
    for a, b in itertools.product([7, -7, 6, 0.5], [3, -3]):
        remainder([x := torch.ones(1)], a, b)
        assert x.item() == a % b + 7 % b
    assert ran == {"kernel": 8}


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x - x.sum(-1), TypeError, "keepdim=True"),
        (lambda x: x.sum(-1), TypeError, "keepdim=True"),
        (lambda x: x - x.sum(2), IndexError, "dim=2 of a value with 2 dimensions"),
        (lambda x: x.unsqueeze(0), TypeError, "only put back"),
        (lambda x: x - x.max(dim=0), TypeError, "would give indices too: write `amax`"),
        (lambda x: x + sum((x + i).sum() for i in range(25)), TypeError, "can use 24 .* but this function needs 25"),
        (lambda x: x * rules.sum_over_tensors(1), TypeError, "one of the rule's values, but got int"),
        (lambda x: x % 2, TypeError, "scalars only"),
        (lambda x: x.norm(0), TypeError, "positive constant"),
        (lambda x: rules.sum_over_tensors(x * rules.sum_over_tensors(x)), TypeError, "depends on another"),
    ],
)
def test_what_has_no_meaning_is_refused(function, error, message):
    x = torch.ones(3, 3)
    with pytest.raises(error, match=message):
        fusestep.foreach(function)([x])
    assert x.eq(1).all()


@pytest.mark.parametrize(("name", "passes"), [("Lamb", 2), ("Lars", 2), ("StableAdamW", 2), ("Adafactor", 3)])
def test_the_fewest_passes_and_only_the_last_writes(name, passes):
    (case,) = (case for case in PACKAGED_TYPICAL if case.name == name)
    graph = case.graph((4, 5))
    sweeps = schedule(graph).sweeps
    assert sum(sweep.domain is Domain.ELEMENT for sweep in sweeps) == passes
    writes = [min(sweep.graph.written) < len(graph.operands) for sweep in sweeps]
    assert writes == sorted(writes)


class Declared(optim.Base):
    """Has every kind of state."""

    state_slots = {
        "rows": rules.PerRow(1.0),
        "columns": rules.PerColumn("lr", keepdim=False),
        "start": rules.PerElement("param"),
        "count": rules.PerGroup(0),
        "seen": rules.PerOptimizer(),
    }

    @staticmethod
    def update_rule(param, grad, state, *, lr=0.5, limit: rules.Real | None = None):
        if param.ndim < 2:
            raise ValueError("it must be a matrix")
        state["count"] = state["count"] + 1
        state["seen"] = state["seen"] + rules.sum_over_tensors(grad)
        state["rows"] = state["rows"] + grad.sum(-1, keepdim=True)
        state["columns"] = state["columns"] + grad.sum(-2)
        moved = state["start"] - lr * state["count"] * grad
        return moved if limit is None else moved.clamp(max=limit)


@pytest.mark.parametrize("path", PATHS)
def test_every_kind_of_state(path):
    params = parameters((2, 3), (4, 3, 2))
    starts = list(map(plain, params))
    optimizer = Declared([{"params": params[:1]}, {"params": params[1:], "limit": 0.0}], **PATHS[path])
    optimizer.step()
    optimizer.step()
    optimizer.add_param_group({"params": parameters((2, 2))})
    assert [group["count"] for group in optimizer.param_groups] == [2, 2, 0]
    for group in optimizer.param_groups:
        assert float(group["seen"]) == pytest.approx(2 * sum(wide(param.grad).sum() for param in params).item())
    torch.testing.assert_close(params[0], starts[0] - params[0].grad)
    torch.testing.assert_close(params[1], (starts[1] - params[1].grad).clamp(max=0))
    for param in params:
        torch.testing.assert_close(optimizer.state[param]["rows"], 1 + 2 * param.grad.sum(-1, keepdim=True))
        torch.testing.assert_close(optimizer.state[param]["columns"], 0.5 + 2 * param.grad.sum(-2))


def test_a_rule_may_refuse_a_kind_of_tensor():
    params = parameters((2, 3), 3)
    optimizer, before = Declared(params), bits(params[0])
    with pytest.raises(RuntimeError, match="cannot step parameter 1: it must be a matrix"):
        optimizer.step()
    assert (bits(params[0]), optimizer.param_groups[0]["count"], len(optimizer.state)) == (before, 0, 0)


def test_state_in_the_group_cannot_follow_one_parameter():
    class Wrong(optim.Base):
        state_slots = {"size": rules.PerGroup()}
        update_rule = staticmethod(lambda param, grad, state: state.update(size=grad.norm()) or param)

    with pytest.raises(TypeError, match="only through sum_over_tensors"):
        Wrong(parameters(3))


def counting_with(update):
    class Counting(optim.Base):
        state_slots = {"count": rules.PerOptimizer(0), "last": rules.PerElement(None)}

        @staticmethod
        def update_rule(param, grad, state, *, counts=True):
            if counts:
                state["count"] = update(grad, state)
            state["last"] = grad
            return param

    return Counting


@pytest.mark.parametrize(
    "update",
    [
        lambda grad, state: state["count"] + (grad.ndim == 1),
        lambda grad, state: state["count"] + (grad.dtype is torch.float64),
        lambda grad, state: rules.sum_over_tensors(grad) if state["last"] is None else state["count"],
    ],
)
def test_state_in_the_group_cannot_depend_on_a_parameters_branch(update):
    with pytest.raises(TypeError, match="in the same way for each"):
        counting_with(update)(parameters(3, dtype=torch.float64)).step()


def test_a_rule_that_refuses_matrices_keeps_state_in_its_group():
    (param,) = parameters((2, 3, 2, 2))
    optimizer = counting_with(lambda grad, state: rules.sum_over_tensors(grad.amax((1, 2, 3))))([param])
    optimizer.step()
    assert float(optimizer.param_groups[0]["count"]) == pytest.approx(param.grad.amax((1, 2, 3)).sum().item())


@pytest.mark.parametrize("first_counts", [False, True])
def test_state_of_the_whole_optimizer_follows_the_first_group(first_counts):
    groups = [{"params": parameters(2), "counts": counts} for counts in (first_counts, not first_counts)]
    optimizer = counting_with(lambda grad, state: state["count"] + 1)(groups)
    optimizer.step()
    assert [group["count"] for group in optimizer.param_groups] == [first_counts] * 2


@pytest.mark.parametrize("case", [LAMB, PRODIGY], ids=lambda case: case.name)
def test_a_built_in_rule_runs_on_real_tensors(case):
    (param,) = parameters((4, 5), dtype=torch.float64)
    optimizer = case.ours([param])
    optimizer.step()
    optimizer.step()

    def as_tensors(value):
        if isinstance(value, tuple):
            return tuple(map(as_tensors, value))
        return value if value is None or isinstance(value, bool) else wide(torch.as_tensor(value, dtype=torch.float64))

    known = {
        key: as_tensors(x) for key, x in (optimizer.param_groups[0] | optimizer.state[param]).items() if key != "params"
    }
    arguments = {own.name: known[own.name] for own in optimizer._rule.hyperparameters}
    expected = optimizer.update_rule(plain(param), param.grad, known, **arguments)
    optimizer.step()
    torch.testing.assert_close(param.detach(), expected, rtol=1e-13, atol=0)
