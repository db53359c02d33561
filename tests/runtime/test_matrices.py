"""Rules that hand a value to a function of stacked matrices."""

from functools import partial
from typing import Literal

import pytest
import torch
from support import bits, parameters, randomise_grads, snapshot, wide

import fusestep
from fusestep import optim
from fusestep._backends import llvm
from fusestep._runtime import matrices
from fusestep.optim.rules import Constant, PerColumn, PerElement, PerRow, map_matrices


def optimizer_of(function, params, **options):
    """SGD along what the function makes of a matrix's gradient, with momentum after it."""

    class Mapped(optim.Base):
        state_slots = {"sum": PerElement()}

        @staticmethod
        def update_rule(param, grad, state, *, lr=0.5, scales=(1.0, 2.0)):
            state["sum"] += map_matrices(function, grad * 2, scales, "text") if param.ndim > 1 else grad / grad.norm()
            return param - lr * state["sum"]

    return Mapped(params, **options)


FUNCTIONS = {
    "new": lambda stack, scales, _: stack.cumsum(2) * scales[1],
    "in place": lambda stack, scales, _: stack.cumsum_(2).mul_(scales[1]),
    "with weights": lambda stack, *_: stack.mul_(torch.full((), 3.0, requires_grad=True)),
    "view": lambda stack, scales, _: stack.mT if stack.size(1) == stack.size(2) else stack,
    "narrow": lambda stack, scales, _: stack.roll(1, 2).bfloat16(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_matrix_gets_its_own_result(name, ran):
    params = parameters((3, 5), (4, 4), (3, 5), (2, 3, 2, 2))
    params.append(torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last))
    results = [FUNCTIONS[name](2 * param.grad.flatten(1)[None], (1, 2), "") for param in randomise_grads(params)]
    expected = [param - 0.5 * result.reshape(param.shape) for param, result in zip(params, results, strict=True)]
    (vector,) = parameters(7)
    expected.append(vector - 0.5 * vector.grad / vector.grad.norm())
    optimizer_of(FUNCTIONS[name], [*params, vector]).step()
    torch.testing.assert_close([*params, vector], expected)
    assert ran == {"kernel": 2 * len(params) + 1}


def sums_and_products(left, right, power):
    """Its first result is a view of the buffer that the second overwrites."""
    return right, (left @ left.mT) @ right**power, left.cumsum_(1)


def several_calls(param, grad, **view):
    rows = param.sum(-1, keepdim=True)
    same, product, sums = map_matrices(sums_and_products, (grad, rows), 2, outputs=3, **view)
    rolled = map_matrices(lambda a, b: (a - b).roll(1, 2), (product, sums * 2), **view)
    return rolled + same * map_matrices(torch.tril, grad)


@pytest.mark.parametrize(
    ("view", "as_matrices", "as_parameter"),
    [
        pytest.param({}, lambda x: x.reshape(1, 2, 24), lambda x: x, marks=pytest.mark.gpu, id="one"),
        pytest.param({"flatten": False, "splits": 2}, lambda x: x.reshape(4, 2, 6), lambda x: x, id="split stack"),
        pytest.param(
            {"flatten": False, "splits": 3, "transposed": True},
            lambda x: x.mT.reshape(6, 2, 4),
            lambda x: x.reshape(2, 6, 4).mT,
            id="transposed",
        ),
    ],
)
def test_a_rule_makes_several_calls_with_several_inputs_and_results(view, as_matrices, as_parameter, ran, monkeypatch):
    class Several(optim.Base):
        update_rule = staticmethod(lambda param, grad, state: several_calls(param, grad, **view))

    monkeypatch.setattr(matrices, "HOST_BUCKET", 30)
    params, expected = [*parameters((2, 4, 6), (2, 4, 6)), torch.randn(6, 4, 2).permute(2, 1, 0)], []
    for param in randomise_grads(params):
        weight, grad = wide(param), wide(param.grad)
        rows = weight.sum(-1, keepdim=True).expand_as(weight)
        same, product, sums = sums_and_products(as_matrices(grad).clone(), as_matrices(rows), 2)
        rolled, same = (as_parameter(x).reshape(param.shape) for x in ((product - 2 * sums).roll(1, 2), same))
        expected.append(rolled + same * grad.flatten(1).tril().view(param.shape))
        torch.testing.assert_close(several_calls(weight, grad, **view), expected[-1])
    Several(params).step()
    torch.testing.assert_close(list(map(wide, params)), expected, rtol=1e-5, atol=1e-3)
    assert ran == {"kernel": 4 * len(params)}


def test_a_rule_may_ask_whether_a_matrix_is_tall(ran):
    class Oblong(optim.Base):
        state_slots = {"rows": PerRow(), "columns": PerColumn()}

        @staticmethod
        def update_rule(param, grad, state):
            rows, columns = param.shape[-2:]
            key, dim = ("rows", -1) if rows >= columns else ("columns", -2)
            state[key] += grad.sum(dim, keepdim=True)
            return torch.full_like(param, 1 if rows > columns else 0 if rows == columns else -1)

    params = parameters((5, 3), (3, 3), (3, 5), (2, 5, 3), (9, 3, 5), (1,) * 5 + (3, 5))
    optimizer = Oblong(params)
    optimizer.step()
    assert [param.mean().item() for param in params] == [1, 0, -1, 1, -1, -1]
    assert [list(optimizer.state[param]) for param in params[:3]] == [["rows"], ["rows"], ["columns"]]
    assert ran == {"kernel": len(params)}


def test_a_constant_reaches_the_rule_as_a_python_value():
    class Summing(optim.Base):
        @staticmethod
        def update_rule(param, grad, state, *, terms: Constant = (1, 2)):
            return map_matrices(torch.full_like, grad, len(terms) if isinstance(terms, str) else sum(terms))

    (param,) = parameters((1, 1))
    optimizer = Summing([param])
    group = optimizer.param_groups[0]
    for terms, expected in [((1, 2), 3), ("four", 4), ([5, 6], 11), ((1, 2), 3), *(((0, n), n) for n in range(15))] * 2:
        group["terms"] = terms
        optimizer.step()
        assert param.item() == expected
    del group["terms"]
    optimizer.step()
    assert param.item() == 3
    group["terms"] = {}
    with pytest.raises(TypeError, match="group 0, terms must be a number, a string, None or a tuple of those, but"):
        optimizer.step()


def recorded(calls):
    return lambda stack, *arguments: calls.append((stack.shape, stack.dtype, *arguments)) or stack


def test_equal_shapes_share_a_stack_across_groups():
    calls, params = [], parameters((3, 5), (5, 3), (3, 5), (3, 5), dtype=torch.bfloat16)
    groups = [{"params": [param], "lr": 0.25 * (at + 1)} for at, param in enumerate(params)]
    groups[3]["scales"] = (1, 3)
    expected = [(wide(param) - 0.5 * (at + 1) * wide(param.grad)).bfloat16() for at, param in enumerate(params)]
    optimizer_of(recorded(calls), groups, precision=None).step()
    stacks = [((2, 3, 5), (1.0, 2.0)), ((1, 5, 3), (1.0, 2.0)), ((1, 3, 5), (1.0, 3.0))]
    assert calls == [(shape, torch.float32, scales, "text") for shape, scales in stacks]
    assert list(map(bits, params)) == list(map(bits, expected))


def test_buckets_are_bounded_and_share_one_workspace(monkeypatch):
    monkeypatch.setattr(matrices, "HOST_BUCKET", 50)
    found = []

    def function(stack, *_):
        found.append((len(stack), stack.untyped_storage().data_ptr(), stack.untyped_storage().nbytes()))
        return stack

    optimizer_of(function, parameters(*[(3, 5)] * 8, (6, 10))).step()
    assert found == [(count, found[0][1], 4 * 60) for count in (3, 3, 2, 1)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda stack, *_: stack[0], r"must return its stack's shape \(1, 3, 5\), but gave shape \(3, 5\)"),
        (lambda stack, *_: None, "but gave NoneType"),
        (lambda stack, *_: (stack, stack), "has outputs=1, but gave 2"),
        (lambda stack, *_: int("its own error"), "its own error"),
    ],
)
def test_a_function_that_fails_at_once_changes_nothing(function, message):
    optimizer = optimizer_of(function, parameters(4, (3, 5)))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_the_last_bucket_is_compiled_before_the_first_is_written(monkeypatch):
    optimizer = optimizer_of(recorded([]), parameters((3, 5)) + parameters((3, 5), dtype=torch.float16))
    before, build = snapshot(optimizer), llvm.map_kernel.build

    def failing(graph, dtypes, *others):
        if torch.float16 in dtypes and 0 in graph.written:
            raise KeyboardInterrupt
        return build(graph, dtypes, *others)

    monkeypatch.setattr(llvm.map_kernel, "build", failing)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_a_step_between_forward_and_backward_is_noticed():
    (param,) = parameters((3, 5))
    loss = param.square().sum()
    optimizer_of(recorded([]), [param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda g, lr: map_matrices(abs, g, splits=lr), "splits must be a Python int of at least 1"),
        (lambda g, lr: map_matrices(abs, (g, 1.0)), "one of the rule's values or a tuple of them"),
        (lambda g, lr: map_matrices(abs, g, outputs=31)[0], "need 31 temporaries, but there is room for 30"),
        (lambda g, lr: map_matrices(abs, g, lr * 2), "must be a hyperparameter as the rule got it"),
        (lambda g, lr: map_matrices(abs, g.sum(1)), "do not line up"),
        (lambda g, lr: map_matrices(lambda stack: stack * lr, g), "cannot capture the rule's values"),
        (lambda g, lr: map_matrices(partial(torch.mul, other=lr), g), "cannot capture the rule's values"),
        (lambda g, lr: map_matrices(g, abs), "takes a function, and then one of the rule's values"),
        (lambda g, lr: map_matrices(abs, g) * optim.rules.sum_over_tensors(g), "cannot use both"),
    ],
)
def test_misuse_is_explained(update, message):
    class Wrong(optim.Base):
        update_rule = staticmethod(lambda param, grad, state, *, lr=0.1: param - update(grad, lr))

    with pytest.raises(TypeError, match=message):
        Wrong(parameters((3, 5))).step()


def test_what_a_matrix_stage_cannot_take_is_refused():
    class Plain(optim.Base):
        update_rule = staticmethod(lambda param, grad, state: param - map_matrices(abs, grad))

    with pytest.raises(RuntimeError, match=r"cannot step parameter 1: .* needs at least 2 dimensions"):
        Plain(parameters((3, 5), 4)).step()
    param = torch.ones(2, 2)
    param.grad = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="autograd cannot follow map_matrices"):
        Plain([param], differentiable=True).step()
    param.grad = param.grad.to_sparse()
    with pytest.raises(RuntimeError, match="needs dense ones"):
        Plain([param]).step()
    with pytest.raises(TypeError, match="only in an optimizer's update_rule"):
        fusestep.foreach(lambda x: map_matrices(abs, x))([torch.ones(2, 2)])


def test_a_hyperparameter_may_be_one_of_some_strings():
    class Chosen(optim.Base):
        @staticmethod
        def update_rule(param, grad, state, *, way: Literal["up", "down"] | None = "up", by=1.0):
            return param + {"up": 1, "down": -10, None: 100}[way] * by

    param = torch.zeros(1)
    param.grad = torch.zeros(1)
    optimizer = Chosen([param])
    for way, expected in [("up", 1), ("down", -9), (None, 91), ("down", 81)]:
        optimizer.param_groups[0]["way"] = way
        optimizer.step()
        assert param.item() == expected
    optimizer.param_groups[0]["way"] = "left"
    with pytest.raises(ValueError, match="way must be one of 'up', 'down', None, but is 'left'"):
        optimizer.step()


@pytest.mark.parametrize("then", ["zero_grad", "new gradients", "a checkpoint"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_shape", [(3, 5), (4, 4)], ids=["first bucket", "later bucket"])
def test_a_retry_after_the_function_failed_gives_one_step_or_is_refused(failing_shape, error, then, monkeypatch):
    def function(stack, *_):
        if stack.shape[1:] == failing_shape and next(failures, False):
            raise error
        return stack

    monkeypatch.setattr(matrices, "HOST_BUCKET", 16)
    params, failures = parameters((3, 5), (4, 4)), iter([True])
    optimizer, start = optimizer_of(function, params), [param.detach().clone() for param in params]
    checkpoint = optimizer.state_dict()
    with pytest.raises(error):
        optimizer.step()
    if failing_shape == (4, 4):
        before = snapshot(optimizer)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="would update those twice"):
                optimizer.step()
            torch.nn.utils.clip_grad_norm_(params, 0.5)  # which a loop's retry does again
        assert snapshot(optimizer) == before
    if then == "zero_grad":
        optimizer.zero_grad()
    if then in ("zero_grad", "new gradients"):
        randomise_grads(params)
    else:
        optimizer.load_state_dict(checkpoint)
        for param, old in zip(params, start, strict=True):
            param.detach().copy_(old)
    optimizer.step()
    first = 0 if failing_shape == (3, 5) or then == "a checkpoint" else 1
    torch.testing.assert_close(params[first:], [old - p.grad for old, p in zip(start, params, strict=True)][first:])
