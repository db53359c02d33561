"""Every optimizer, on every path, against its reference's loop in float64."""

from itertools import product

import pytest
import torch
from support import (
    ADAMW,
    CASES,
    FLOATS,
    PACKAGED,
    PACKAGED_TYPICAL,
    PATHS,
    TYPICAL,
    Trio,
    bits,
    every_float,
    every_path,
    parameters,
    plain,
    randomise_grads,
    snapshot,
    with_grad,
)

pytestmark = pytest.mark.gpu

SHAPES = [(37,), (5, 3, 7), (), (0,), (4, 0, 2), (1,), (130, 3)]


def each_of(cases, but=()):
    return pytest.mark.parametrize("case", [case for case in cases if case.name not in but], ids=str)


every_case, every_optimizer = each_of(CASES + PACKAGED), each_of(TYPICAL + PACKAGED_TYPICAL)
with_rates_of_their_own = each_of(TYPICAL + PACKAGED_TYPICAL, but=["Prodigy"])  # whose reference refuses them


def assert_ran(ran, case, path, count):
    """Off the kernels, a graph with reductions takes the interpreter."""
    updates = ran.updates()
    if path != "kernel" and case.graph().needs_schedule:
        updates[path] = updates.get(path, 0) + updates.pop("interpreter")
    assert updates == {path: count}


@every_path
@pytest.mark.parametrize(
    ("case", "dtype"),
    [*product(CASES + PACKAGED, FLOATS), *product(CASES, [torch.complex64, torch.complex128])],
    ids=str,
)
def test_follows_the_reference(case, path, dtype, ran):
    steps = 8 if case.name == "RAdam" else 5  # it changes its ways at the sixth
    Trio(case, parameters(*SHAPES, dtype=dtype), **PATHS[path]).train(steps)
    assert_ran(ran, case, path, steps * len(SHAPES))


@with_rates_of_their_own
@every_path
@pytest.mark.exhaustive
def test_groups_keep_their_own_options_and_dtypes(case, path, ran):
    def groups(params):
        return [
            {"params": params[:3], "lr": 0.3, "weight_decay": 0.0},
            {"params": []},
            {"params": params[3:5], "weight_decay": 0.2, "maximize": True},
            {"params": params[5:], "lr": 0},
        ]

    params = [param for dtype in FLOATS for param in parameters(20, 33, dtype=dtype)]
    Trio(case, params, groups, **PATHS[path]).train()
    assert_ran(ran, case, path, 3 * 8)


@with_rates_of_their_own
@pytest.mark.parametrize("limit", [None, 1.0, 1e-35])
def test_a_rate_for_each_parameter(case, limit, ran):
    """Groups that differ only in their numbers are collected together."""

    def groups(params):
        own = [{"params": [param], "lr": 0.01 * (index % 4)} for index, param in enumerate(params[2:])]
        return [{"params": params[:2]}, {"params": []}, *own]

    trio = Trio(case, parameters(*[20] * 9), groups, max_grad_norm=limit)
    trio.train(2)
    trio.params[4].grad = None
    trio.step()
    trio.params[5].grad = torch.randn(40)[::2]
    trio.step()
    assert ran["kernel"] == 9 + 9 + 8 + 7


@every_optimizer
@every_path
def test_gradients_come_and_go(case, path, ran):
    trio = Trio(case, parameters(20, 20, 20, 20), **PATHS[path])
    for present in ([], [0, 2], [0], [0, 1, 2], [1, 2], [0, 1, 2]):
        for index, param in enumerate(trio.params):
            param.grad = torch.randn_like(param) if index in present else None
        trio.step()
    assert_ran(ran, case, path, 11)


@every_optimizer
@every_path
def test_hyperparameters_may_change_between_steps(case, path):
    trio = Trio(case, parameters(40), **PATHS[path])
    for edit in ({"lr": 0.0}, {"lr": 1}, {"weight_decay": 0.5}, {"maximize": True}, {"weight_decay": 0}):
        for optimizer in trio.optimizers:
            optimizer.param_groups[0].update(edit)
        trio.train(1)


@every_optimizer
@every_path
@pytest.mark.cpu
def test_tensors_larger_than_a_thread_or_a_bucket(case, path, ran, threads):
    threads(3)
    Trio(case, parameters((3, 180_001), 7, (33, 1001)), **PATHS[path]).train(2)
    assert_ran(ran, case, path, 6)


@every_optimizer
@every_float
@pytest.mark.cpu
def test_bits_do_not_depend_on_the_thread_count(case, dtype, threads, ran):
    results = []
    for count in (1, 2, 5):
        threads(count)
        torch.manual_seed(0)
        optimizer = case.ours(parameters(50_001, 3, 0, 70_000, 129, dtype=dtype))
        optimizer.step()
        optimizer.step()
        results.append(snapshot(optimizer))
    assert results[0] == results[1] == results[2]
    assert ran["kernel"] == 30


@every_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_kernels_compute_in_float32_and_round_once(case, dtype, ran):
    (narrow,) = parameters(500, dtype=dtype)
    optimizer = case.ours([narrow], precision=None)
    optimizer.step()
    randomise_grads([narrow])
    single = plain(narrow, torch.float32)
    single.grad = narrow.grad.float()
    reference = case.ours([single])
    reference.load_state_dict(optimizer.state_dict())
    optimizer.step()
    reference.step()
    assert bits(narrow) == bits(single.to(dtype))
    for key, value in optimizer.state.get(narrow, {}).items():
        assert bits(value) == bits(reference.state[single][key].to(value.dtype))
    assert ran["kernel"] == 3


@every_path
def test_a_hyperparameter_is_not_rounded_to_16_bits(path):
    param = torch.randn(1000, dtype=torch.float16)
    param.grad = torch.zeros_like(param)
    expected = param.float() * (1 - 0.1 * 0.01)
    ADAMW.ours([param], precision=None, **PATHS[path]).step()
    assert bits(param) == bits(expected.half())


@every_path
def test_a_hyperparameter_may_exceed_float16(path):
    param = with_grad(torch.full((3,), 2**-10, dtype=torch.float16))
    CASES[0].ours([param], lr=2**17, **PATHS[path]).step()
    assert param.tolist() == [-128] * 3


@pytest.mark.parametrize("case", [case for case in CASES if case.name not in ("Lion", "Rprop")], ids=str)
@every_path
def test_nan_and_infinity_spread_as_in_pytorch(case, path):
    """The references of Lion and Rprop hide them. test_nonfinite.py has those two."""
    ours, theirs = torch.ones(40), torch.ones(40)
    optimizers = case.ours([ours], **PATHS[path]), case.theirs([theirs])
    for grad in (torch.tensor([1, torch.nan, 0, torch.inf, -torch.inf] * 8), torch.ones(40)):
        ours.grad = theirs.grad = grad
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(ours, theirs, equal_nan=True)


@every_optimizer
@every_path
def test_a_step_before_backward_is_noticed(case, path):
    (param,) = parameters(8)
    loss = (param * param).sum()
    case.ours([param], **PATHS[path]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_optimizer
@every_path
def test_state_has_no_history_and_its_own_memory(case, path):
    (param,) = parameters(8)
    param.grad = param * 2
    optimizer = case.ours([{"params": [param], "weight_decay": 0, "maximize": False}], **PATHS[path])
    optimizer.step()
    assert optimizer.state[param]
    for value in optimizer.state[param].values():
        assert not value.requires_grad
        assert value.data_ptr() != param.grad.data_ptr()


@each_of(TYPICAL + PACKAGED_TYPICAL, but=["Prodigy"])  # whose sums need values
@pytest.mark.cpu
def test_devices_may_mix(case, ran):
    trio = Trio(case, parameters(20))
    elsewhere = torch.empty(5, 3, device="meta", requires_grad=True)
    elsewhere.grad = torch.empty_like(elsewhere)
    trio.ours.param_groups[0]["params"].insert(0, elsewhere)
    trio.train()
    assert (ran["kernel"], ran["pytorch"] + ran["foreach"] + ran["interpreter"]) == (3, 3)
    assert all(value.is_meta for key, value in trio.ours.state[elsewhere].items() if value.dim())
