"""`max_grad_norm`, `nonfinite` and `grad_norm`, on every optimizer and path."""

import copy
import math
import pickle
import warnings

import pytest
import torch
from support import (
    ADAGRAD,
    ADAM,
    FLOATS,
    ON_GPU,
    PATHS,
    SGD,
    Trio,
    bits,
    every_case,
    every_optimizer,
    every_path,
    parameters,
    randomise_grads,
    snapshot,
    with_grad,
)

import fusestep
from fusestep import optim
from fusestep._runtime import step

pytestmark = pytest.mark.gpu


class OnDevice(torch.Tensor):
    """Stands for a value on a GPU: the host cannot read it, though a kernel can."""

    def item(self):
        pytest.fail("the host waited for a value")

    __bool__ = item


def in_pairs(params):
    return [{"params": params[start : start + 2]} for start in range(0, len(params), 2)]


@every_case
@every_path
@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64], ids=str)
def test_follows_clipping_and_then_a_step(case, path, dtype, ran):
    trio = Trio(case, parameters(37, (), (0,), (30, 3), dtype=dtype), in_pairs, max_grad_norm=4.0, **PATHS[path])
    for limit in (4.0, 1000, None, 2.0):
        trio.ours.max_grad_norm = limit
        trio.train(1)
        assert (trio.ours.grad_norm is None) == (limit is None)
        assert not trio.ours.step_skipped
    assert ran == {path: 16} | ({"kernel norm": 12} if path == "kernel" else {"operations norm": 3})


@every_path
@pytest.mark.parametrize("order", [1, 2, 3, 0.5, math.inf, 0, -1])
def test_the_norm_spans_dtypes_and_layouts(path, order):
    params = [param for dtype in [*FLOATS, torch.complex64] for param in parameters(30, dtype=dtype)]
    params += [torch.randn(4, 8)[:, :3], torch.randn(6, 2)]
    trio = Trio(ADAGRAD, params, in_pairs, max_grad_norm=1e-3, norm_type=order, **PATHS[path])
    for _ in range(2):
        randomise_grads(params)
        params[-1].grad = torch.sparse_coo_tensor([[1, 4, 1]], torch.ones(3, 2), (6, 2), check_invariants=True)
        trio.step()


def test_the_norm_spans_groups_on_different_paths():
    def groups(params):
        return [{"params": [param], **flags} for param, flags in zip(params, PATHS.values(), strict=True)]

    Trio(ADAM, parameters(20, 20, 20), groups, max_grad_norm=1.0).train()


@every_optimizer
def test_the_norm_is_taken_after_the_closure(case):
    param = torch.zeros(2, requires_grad=True)
    optimizer = case.ours([param], max_grad_norm=1.0)
    optimizer.step(lambda: (param * torch.tensor([3.0, 4.0])).sum().backward())
    assert optimizer.grad_norm.shape == optimizer.step_skipped.shape == ()
    assert optimizer.grad_norm == 5


@every_optimizer
@every_path
def test_an_infinite_limit_only_measures(case, path):
    results = []
    for limit in (None, math.inf):
        torch.manual_seed(0)
        optimizer = case.ours(
            [with_grad(torch.tensor([1, math.inf])), *parameters(9)], max_grad_norm=limit, **PATHS[path]
        )
        optimizer.step()
        results.append(snapshot(optimizer)[1])
    assert results[0] == results[1]
    assert optimizer.grad_norm == math.inf


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_measured_once():
    param = with_grad(torch.tensor([3.0, 4.0]))
    optimizer = optim.SGD([param, param], max_grad_norm=1)
    optimizer.step()
    assert optimizer.grad_norm == 5


def test_without_gradients_the_norm_is_zero():
    optimizer = ADAM.ours([torch.ones(2, requires_grad=True)], max_grad_norm=1, nonfinite="raise")
    assert optimizer.grad_norm is None
    optimizer.step()
    assert optimizer.grad_norm == 0


@every_path
@pytest.mark.parametrize("nonfinite", ["skip", "raise"])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float16, 6e4),
        (torch.bfloat16, 1e30),
        (torch.float32, 1e20),
        (torch.float32, 3e38),
        (torch.float64, 1e200),
    ],
)
def test_large_finite_gradients_are_clipped(path, nonfinite, dtype, value):
    param = with_grad(torch.full((64,), value, dtype=dtype))
    optimizer = optim.SGD([param], lr=1, max_grad_norm=8, nonfinite=nonfinite, **PATHS[path])
    optimizer.step()
    assert not optimizer.step_skipped
    torch.testing.assert_close(param, torch.full_like(param, -1))


@every_path
def test_a_factor_too_small_for_float32(path):
    param = with_grad(torch.full((4,), 3e38))
    optim.SGD([param], lr=1e8, max_grad_norm=2e-8, **PATHS[path]).step()
    torch.testing.assert_close(param, torch.full((4,), -1.0))


@every_path
@pytest.mark.parametrize(("value", "order"), [(1e308, 2), (1e308, 1), (10, 1e-3)])
def test_a_norm_beyond_float64_is_still_no_overflow(path, value, order):
    param = with_grad(torch.full((64,), value, dtype=torch.float64))
    optimizer = optim.SGD([param], nonfinite="skip", norm_type=order, **PATHS[path])
    optimizer.step()
    assert optimizer.grad_norm == math.inf
    assert not optimizer.step_skipped


@every_optimizer
@every_path
@pytest.mark.parametrize("nonfinite", ["skip", "raise"])
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_training_goes_on_as_if_a_bad_step_had_not_been_called(case, path, nonfinite, max_grad_norm):
    def traces():  # the host cannot know of a skip on a GPU, so it makes state and bumps versions all the same
        return snapshot(optimizer), ON_GPU or (len(optimizer.state), params[0]._version)

    results = []
    for faults in ([None] * 3, [math.inf, None, math.nan, -math.inf, None, None]):
        torch.manual_seed(0)
        params = parameters(20, 50, 3)
        optimizer = case.ours(in_pairs(params), nonfinite=nonfinite, max_grad_norm=max_grad_norm, **PATHS[path])
        for fault in faults:
            if fault is None:
                randomise_grads(params)
            else:
                params[2].grad[1] = fault
            before = traces()
            if fault is not None and nonfinite == "raise":
                with pytest.raises(RuntimeError, match="parameter 0 of group 1 is non-finite"):
                    optimizer.step()
            else:
                optimizer.step()
                assert optimizer.step_skipped == (fault is not None)
            assert (traces() == before) == (fault is not None)
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


@every_path
def test_the_step_after_a_skipped_first_step_is_the_first(path):
    param = with_grad(torch.tensor([math.inf]))
    optimizer = optim.SGD([param], lr=0.1, momentum=0.9, dampening=0.5, nonfinite="skip", **PATHS[path])
    optimizer.step()
    param.grad.fill_(1)
    optimizer.step()
    assert param.item() == pytest.approx(-0.1)


@every_path
@pytest.mark.parametrize("order", [2, 1, 0.5, math.inf, 0, -1, -math.inf])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    "form",
    [torch.Tensor.half, torch.Tensor.double, torch.Tensor.cfloat, torch.Tensor.to_sparse],
    ids=lambda f: f.__name__,
)
def test_any_norm_finds_a_bad_gradient_of_any_kind(path, order, value, form):
    params = [*parameters(5), with_grad(form(torch.tensor([1, value, 2])))]
    optimizer = optim.SGD(params, nonfinite="skip", norm_type=order, **PATHS[path])
    optimizer.step()
    assert optimizer.step_skipped
    assert not params[1].any()


def test_by_default_a_nan_spreads_through_clipping_as_in_pytorch():
    params = [*parameters(5), with_grad(torch.tensor([math.nan]))]
    optimizer = optim.SGD(params, max_grad_norm=1)
    optimizer.step()
    assert params[0].isnan().all()
    assert not optimizer.step_skipped


def test_the_first_parameter_at_fault_is_named():
    params = dict(zip("abc", parameters(3, 3, 3), strict=True))
    params["b"].grad[2], params["c"].grad[0] = math.inf, math.nan
    with pytest.raises(RuntimeError, match="parameter 'b' is non-finite: it holds an infinity"):
        ADAM.ours(params.items(), nonfinite="raise").step()


@every_optimizer
@every_path
def test_a_given_norm_makes_two_optimizers_act_as_one(case, path, ran):
    params = parameters(20, 30, dtype=torch.float64)
    twins = copy.deepcopy(params)
    case.ours(twins, max_grad_norm=1).step()
    norm = fusestep.get_total_norm(param.grad for param in params)
    ran.clear()
    for param in params:
        optimizer = case.ours([param], max_grad_norm=1, nonfinite="skip", **PATHS[path])
        optimizer.step(grad_norm=norm)
        assert optimizer.grad_norm == norm
    torch.testing.assert_close(params, twins, rtol=1e-13, atol=1e-13)
    assert ran == {path: 2}


@pytest.mark.parametrize("norm", [math.nan, torch.tensor([math.inf])])
def test_a_given_norm_decides_the_skip(norm):
    optimizer = ADAM.ours(parameters(5), nonfinite="skip")
    before = snapshot(optimizer)
    optimizer.step(grad_norm=norm)
    assert optimizer.step_skipped
    optimizer.nonfinite = "raise"
    with pytest.raises(RuntimeError, match="the given grad_norm is non-finite"):
        optimizer.step(grad_norm=norm)
    assert snapshot(optimizer) == before


@every_optimizer
@every_path
def test_the_update_reads_a_factor_and_a_skip_flag_that_stay_tensors(case, path, monkeypatch, ran):
    monkeypatch.setattr(step, "_device_can_skip", lambda *given: isinstance(given[-1].probe, torch.Tensor))
    results = []
    for wrap in (float, lambda norm: torch.tensor(norm, dtype=torch.float64).as_subclass(OnDevice)):
        torch.manual_seed(0)
        optimizer = case.ours(parameters(40, 3), max_grad_norm=1, nonfinite="skip", **PATHS[path])
        optimizer.step()
        ran.clear()
        for norm in (4.0, math.inf, math.nan, 0.5):
            before = snapshot(optimizer)
            optimizer.step(grad_norm=wrap(norm))
            assert (snapshot(optimizer) == before) == (not math.isfinite(norm))
        results.append(optimizer.param_groups[0]["params"])
    torch.testing.assert_close(*results)
    assert ran == {"kernel" if path == "kernel" else "interpreter": 8}  # the skipped steps ran too


@every_optimizer
@pytest.mark.cpu
def test_a_norm_on_a_device_stays_there(case, ran):
    params = [with_grad(torch.empty(5, device="meta", dtype=dtype)) for dtype in FLOATS]
    optimizer = case.ours(params, max_grad_norm=1, nonfinite="skip")
    optimizer.grad_scale = torch.empty((), device="meta")
    optimizer.step()
    optimizer.step()
    assert optimizer.grad_norm.is_meta
    assert optimizer.step_skipped.is_meta
    assert set(ran) - {"pytorch", "foreach"} == {"operations norm"}


def test_a_forwarding_wrapper_tells_of_the_real_optimizer():
    class Wrapper(optim.SGD):
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    param = with_grad(torch.zeros(1))
    wrapper = Wrapper(optim.SGD([param], max_grad_norm=1, nonfinite="skip"))
    for value in (3, math.inf):
        param.grad.fill_(value)
        wrapper.inner.step()
        assert (wrapper.grad_norm, wrapper.step_skipped, wrapper.max_grad_norm) == (value, value != 3, 1)


def test_a_step_that_raised_does_not_show_the_norm_before():
    param = with_grad(torch.ones(1))
    optimizer = optim.SGD([param], nonfinite="raise")
    optimizer.step()
    param.grad.fill_(math.nan)
    with pytest.raises(RuntimeError):
        optimizer.step()
    assert optimizer.grad_norm is None


def test_differentiable_treats_the_factor_as_a_constant():
    grad, param = torch.tensor([3.0, 4.0], requires_grad=True), torch.zeros(2)
    param.grad = grad
    optim.SGD([param], lr=1, max_grad_norm=1, differentiable=True).step()
    torch.testing.assert_close(torch.autograd.grad(param.sum(), grad)[0], torch.tensor([-0.2, -0.2]))


@every_optimizer
def test_the_options_belong_to_the_optimizer(case):
    options = {"max_grad_norm": 2.0, "norm_type": 1.0, "nonfinite": "skip"}
    optimizer, plain = case.ours(parameters(3), **options), case.theirs(parameters(3), foreach=None)
    assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    optimizer.load_state_dict(plain.state_dict())
    for twin in (optimizer, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert {name: getattr(twin, name) for name in options} == options


def test_an_extra_in_a_group_gets_one_warning_if_it_differs():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = SGD.ours([{"params": parameters(3), "max_grad_norm": 1}], max_grad_norm=1)
        optimizer.step()
        assert not caught
        optimizer.add_param_group({"params": parameters(3), "nonfinite": "skip"})
        optimizer.param_groups[0]["max_grad_norm"] = 5
        optimizer.step()
        optimizer.step()
    assert [str(warning.message).split(",")[0] for warning in caught] == [
        "a parameter group has nonfinite='skip'",
        "a parameter group has max_grad_norm=5",
    ]


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("max_grad_norm", 0, ValueError, "must be positive, but is 0: None turns clipping off"),
        ("max_grad_norm", -1, ValueError, "must be positive"),
        ("max_grad_norm", math.nan, ValueError, "must be positive"),
        ("max_grad_norm", [1], TypeError, "must be a number"),
        ("norm_type", "fro", TypeError, "must be a number"),
        ("nonfinite", "ignore", ValueError, "must be 'propagate', 'skip' or 'raise'"),
    ],
)
def test_bad_options(name, value, error, message):
    params = parameters(3)
    with pytest.raises(error, match=f"{name} {message}"):
        SGD.ours(params, **{name: value})
    optimizer, before = SGD.ours(params), bits(params[0])
    setattr(optimizer, name, value)
    with pytest.raises(error, match=f"{name} {message}"):
        optimizer.step()
    assert bits(params[0]) == before


@pytest.mark.parametrize("norm", [-1.0, torch.ones(2)])
def test_a_bad_given_norm(norm):
    with pytest.raises(ValueError, match="grad_norm must"):
        SGD.ours(parameters(3), max_grad_norm=1).step(grad_norm=norm)
