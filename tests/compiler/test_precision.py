"""Each `precision`, on every optimizer and back end."""

import copy
import io
import math

import pytest
import torch
from support import (
    ADAGRAD,
    ADAMW,
    PATHS,
    SGD,
    bits,
    every_optimizer,
    every_path,
    parameters,
    plain,
    randomise_grads,
    snapshot,
    some_optimizers,
    started_scaler,
)

import fusestep
from fusestep import optim

pytestmark = pytest.mark.gpu

BF16, F16 = torch.bfloat16, torch.float16
either_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
MODES = [(precision, dtype) for precision in ("full", "stochastic", "auto") for dtype in (BF16, F16)]
every_mode = pytest.mark.parametrize(("precision", "dtype"), MODES, ids=str)


def true_weight(optimizer, param):
    """As the manual describes it."""
    state = optimizer.state[param]
    if "master_weight" in state:
        return state["master_weight"]
    return (param.detach().float().view(torch.int32) + state["remainder"]).view(torch.float32)


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(optimizer, steps, seed=0):
    torch.manual_seed(seed)
    for _ in range(steps):
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.randn(param.shape).to(BF16).to(param.dtype)
        optimizer.step()
    return optimizer


@every_optimizer
@every_path
@either_dtype
def test_full_follows_float32_bit_for_bit(case, path, dtype, ran):
    narrow = parameters(70, (), 0, dtype=dtype)
    narrow[0].data[:10] *= 1e-6
    single = [plain(param, torch.float32) for param in narrow]
    ours, reference = case.ours(narrow, precision="full", **PATHS[path]), case.ours(single, **PATHS[path])
    for _ in range(4):
        for param, twin in zip(narrow, single, strict=True):
            param.grad = torch.randn_like(param)
            twin.grad = param.grad.float()
        ours.step()
        reference.step()
    for param, twin in zip(narrow, single, strict=True):
        assert bits(true_weight(ours, param)) == bits(twin)
        assert torch.equal((param - twin).abs(), (twin.to(dtype) - twin).abs())  # the nearest, whichever way ties go
        assert all(bits(ours.state[param][key]) == bits(value) for key, value in reference.state[twin].items())
    assert ran == {path: 24}


@every_path
def test_any_float32_survives_being_split(path):
    ties = torch.tensor(
        [0x3F808000, 0x3F818000, 0x00008000, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF, 0, 1], dtype=torch.int32
    )
    noise = torch.randint(-(2**31), 2**31, (1000,), dtype=torch.int32)
    values = torch.cat([ties, ties | -(2**31), noise]).view(torch.float32)

    class Assign(optim.Base):
        @staticmethod
        def update_rule(param, grad, state, *, keep=False):
            return param if keep else grad

    param = torch.zeros_like(values, dtype=BF16, requires_grad=True)
    param.grad_dtype = torch.float32
    param.grad = values
    optimizer = Assign([param], precision="full", **PATHS[path])
    for optimizer.param_groups[0]["keep"] in (False, True):
        optimizer.step()
        found = true_weight(optimizer, param)
        assert torch.equal(param.isnan(), values.isnan())
        assert bits(found[~values.isnan()]) == bits(values[~values.isnan()])
    assert param[:2].tolist() == [1 + 2**-7, 1 + 2**-6]


@pytest.mark.parametrize(("precision", "size"), [(None, 8), ("full", 14), ("stochastic", 8)])
def test_bytes_a_parameter(precision, size):
    (param,) = parameters(100, dtype=BF16)
    state = train(ADAMW.ours([param], precision=precision), 1).state[param]
    assert sum(tensor.nbytes for tensor in (param, param.grad, *state.values()) if tensor.dim()) == 100 * size


@every_path
@pytest.mark.parametrize("precision", [None, "full", "stochastic"])
@pytest.mark.exhaustive
def test_a_small_decay_is_not_lost(path, precision):
    param = torch.ones(1000, dtype=BF16)
    param.grad = torch.zeros_like(param)
    optimizer = optim.AdamW([param], lr=5e-3, weight_decay=0.1, precision=precision, **PATHS[path])
    for _ in range(60):
        optimizer.step()
    # Each element falls by about 7.6 steps of 2**-8, at random: the mean's deviation is 2**-8 * sqrt(7.6 / 1000).
    expected, error = {None: (1, 0), "full": (0.9704, 2**-9), "stochastic": (0.9704, 4 * 3.4e-4)}[precision]
    assert param.float().mean().item() == pytest.approx(expected, abs=error)


@every_path
@either_dtype
@pytest.mark.parametrize("value", [0.0, -0.0, 0.001, -300.0, math.inf])
def test_an_overwritten_weight_is_where_the_next_step_starts(path, dtype, value):
    (param,) = parameters(100, dtype=dtype)
    optimizer = train(optim.SGD([param], lr=0.1, precision="full", **PATHS[path]), 2)
    param.data.fill_(value)
    param.grad.zero_()
    optimizer.step()
    start, info = torch.full((100,), value, dtype=dtype).float(), torch.finfo(dtype)
    torch.testing.assert_close(param.float(), start, rtol=info.eps, atol=info.tiny * info.eps)
    if math.isfinite(value):
        torch.testing.assert_close(true_weight(optimizer, param), start, rtol=info.eps / 2, atol=info.tiny * info.eps)
    assert value or not param.any()


@every_path
def test_float16_adam_with_small_gradients(path):
    param, single = torch.ones(5, dtype=F16), torch.ones(5)
    param.grad = torch.full_like(param, 1e-4)
    single.grad = param.grad.float()
    for optimizer in (optim.Adam([param], precision="full", **PATHS[path]), torch.optim.Adam([single])):
        for _ in range(5):
            optimizer.step()
    assert bits(param) == bits(single.half())


@every_optimizer
@pytest.mark.parametrize("precision", ["full", "stochastic"])
def test_wider_parameters_are_unaffected(case, precision, ran):
    results = []
    for own in (precision, None):
        torch.manual_seed(0)
        params = [
            param
            for dtype in (torch.float32, BF16, torch.float64, torch.cfloat)
            for param in parameters(9, dtype=dtype)
        ]
        results.append(snapshot(train(case.ours(params, precision=own), 2)))
    assert [ours == theirs for ours, theirs in zip(*results, strict=True)] == [True, False, True, True]
    assert ran == {"kernel": 16}


class Constant(optim.Base):
    """Stores the same value everywhere, so that only rounding tells the elements apart."""

    state_slots = dict.fromkeys("abc", optim.rules.PerElement())

    @staticmethod
    def update_rule(param, grad, state, *, value):
        state.update(a=value, b=value, c=value)
        return value


def draws(optimizer):
    """For each tensor that is written, whether each element was rounded away from 1."""
    optimizer.step()
    return torch.stack([t.abs() > 1 for p, s in optimizer.state.items() for t in (p, s["a"], s["b"], s["c"])]).float()


@pytest.mark.parametrize("odds", [0.0, 2**-7, 0.3, 0.5])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.exhaustive
def test_stochastic_rounding_is_unbiased_and_uncorrelated(odds, sign, ran):
    count = 20_000
    optimizer = Constant(parameters(count, count, dtype=BF16), sign * (1 + odds * 2**-7), precision="stochastic")
    rows = torch.cat([draws(optimizer), draws(optimizer)])
    assert (rows.mean(1) - odds).abs().max() <= 4.5 * math.sqrt(odds * (1 - odds) / count)
    if odds >= 0.3:  # between tensors, columns, steps and neighbours
        correlations = torch.cat([rows, rows.roll(1, 1)]).corrcoef().fill_diagonal_(0)
        assert correlations.abs().max() < 4.5 / math.sqrt(count)
    assert ran == {"kernel": 4}


@pytest.mark.parametrize("value", [math.inf, -math.inf, 0.0])
def test_stochastic_rounding_keeps_what_bfloat16_holds(value):
    params = parameters(100, dtype=BF16)
    Constant(params, value, precision="stochastic").step()
    assert params[0].eq(value).all()
    params[0].grad.fill_(math.nan)
    optim.SGD(params, precision="stochastic").step()
    assert params[0].isnan().all()


@pytest.mark.cpu
def test_the_random_bits_are_the_same_on_any_path_and_threads_and_use_no_generator(threads, ran):
    results = []
    for seed, (count, flags) in enumerate([(1, {}), (3, {}), (2, PATHS["foreach"]), (2, PATHS["loop"])]):
        threads(count)
        params = [torch.zeros(shape, dtype=BF16).T for shape in ((1100, 1001), (3, 7))]
        torch.manual_seed(0)
        randomise_grads(params)
        state = torch.manual_seed(seed).get_state()
        Constant(params, 1.003, precision="stochastic", **flags).step()
        assert torch.equal(torch.get_rng_state(), state)
        results.append(torch.cat([param.flatten() for param in params]))
    assert all(torch.equal(result, results[0]) for result in results)
    assert ran == {"kernel": 4, "foreach": 2, "loop": 2}


def test_the_counter_wraps_before_float32_stops_counting():
    optimizer = train(SGD.ours(parameters(3, dtype=BF16), precision="stochastic"), 1)
    counter = optimizer.state_dict()["state"][0]["rounding_counter"].cpu().fill_(2**24 - 2)
    optimizer.load_state_dict(saved(optimizer) | {"state": {0: {"rounding_counter": counter}}})
    assert [saved(train(optimizer, 1))["state"][0]["rounding_counter"].item() for _ in range(3)] == [2**24 - 1, 0, 1]


@some_optimizers
@every_mode
def test_a_skipped_step_leaves_no_trace(case, precision, dtype):
    results = []
    for factors in ([1, 1], [math.inf, 1, math.nan, 1]):
        torch.manual_seed(0)
        (param,), scaler = parameters(40, dtype=dtype), started_scaler(scale=4.0)
        optimizer, grad = case.ours([param], precision=precision, max_grad_norm=1.0), param.grad
        for factor in factors:
            param.grad, before = scaler.scale(grad * factor).to(dtype), snapshot(optimizer)
            scaler.step(optimizer)
            scaler.update()
            assert (snapshot(optimizer) == before) == (factor != 1)
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


@every_mode
@pytest.mark.parametrize("kind", ["transposed gradient", "gaps", "sparse"])
@pytest.mark.parametrize("case", [SGD, ADAGRAD, SGD._replace(options={"lr": 0.01})], ids=str)
def test_awkward_tensors(precision, dtype, kind, case):
    single = torch.randn(6, 8).to(dtype).float()
    param = single.to(dtype).repeat(1, 2)[:, :8] if kind == "gaps" else single.to(dtype)
    ours, reference = case.ours([param], precision=precision), case.ours([single])
    for row in (1, 4, 1):
        grad = torch.zeros(6, 8).index_fill_(0, torch.tensor(row), 0.75)
        single.grad = grad
        param.grad = {"transposed gradient": grad.T.contiguous().T, "sparse": grad.to_sparse(1)}.get(kind, grad).to(
            dtype
        )
        ours.step()
        reference.step()
    if precision == "full":
        torch.testing.assert_close(true_weight(ours, param), single)
    torch.testing.assert_close(param.float(), single, rtol=3 * 2**-7, atol=2**-7)


@every_mode
def test_a_sparse_gradient_still_touches_only_its_rows(precision, dtype, monkeypatch):
    monkeypatch.delattr(fusestep._runtime.sparse, "_made_dense")
    param = torch.ones(4, 2, dtype=dtype)
    param.grad = torch.sparse_coo_tensor([[2]], torch.ones(1, 2, dtype=dtype), (4, 2), check_invariants=True)
    optim.Adagrad([param], lr=0.5, precision=precision).step()
    assert param[:, 0].tolist() == [1, 1, 0.5, 1]


@every_optimizer
@every_mode
def test_a_resumed_run_repeats_an_unbroken_one(case, precision, dtype):
    unbroken = train(case.ours(parameters(40, 3, dtype=dtype), precision=precision), 2)
    resumed = case.ours(copy.deepcopy(unbroken.param_groups[0]["params"]), precision=precision)
    resumed.load_state_dict(saved(unbroken))
    assert snapshot(resumed) == snapshot(unbroken) == snapshot(copy.deepcopy(unbroken))
    assert snapshot(train(resumed, 2, seed=1)) == snapshot(train(unbroken, 2, seed=1))


@every_mode
@some_optimizers
@pytest.mark.parametrize("saved_in", ["its dtype", torch.float32], ids=str)
def test_pytorchs_checkpoint_loads(precision, dtype, case, saved_in, ran):
    source = train(case.theirs(parameters(40, dtype=dtype if saved_in == "its dtype" else saved_in)), 2)
    ((twin, theirs),) = source.state.items()
    param = plain(twin, dtype)
    target = case.ours([param], precision=precision)
    target.load_state_dict(saved(source))
    wanted = torch.float32 if precision == "full" else BF16
    assert all(bits(target.state[param][key]) == bits(t.to(wanted) if t.dim() else t) for key, t in theirs.items())
    train(source, 1)
    train(target, 1)
    torch.testing.assert_close(param.float(), twin.detach().float(), rtol=2**-5, atol=2**-7)
    assert ran == {"kernel": 1}


@either_dtype
@pytest.mark.parametrize(("precision", "loaded_in"), [(None, BF16), ("stochastic", BF16), ("auto", torch.float32)])
def test_a_full_checkpoint_is_converted_where_another_storage_is_asked_for(dtype, precision, loaded_in):
    source = train(ADAMW.ours(parameters(4, dtype=dtype), precision="full"), 1)
    (param,), (theirs,) = parameters(4, dtype=loaded_in), source.state.values()
    target = ADAMW.ours([param], precision=precision)
    target.load_state_dict(saved(source))
    assert target.state[param].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert bits(target.state[param]["exp_avg_sq"]) == bits(theirs["exp_avg_sq"].to(loaded_in))


@pytest.mark.parametrize("precision", [None, "full"])
def test_a_stochastic_checkpoint_converts_without_loss(precision):
    source = train(ADAMW.ours(parameters(4, dtype=BF16), precision="stochastic"), 2)
    target = ADAMW.ours(parameters(4, dtype=BF16), precision=precision)
    target.load_state_dict(saved(source))
    torch.testing.assert_close(
        *(list(own.state.values()) for own in (target, source)), rtol=0, atol=0, check_dtype=False
    )


def test_precision_may_be_turned_on_in_a_run():
    (param,) = parameters(40, dtype=BF16)
    optimizer = train(SGD.ours([param]), 2)
    single = plain(param, torch.float32)
    reference = SGD.ours([single])
    reference.load_state_dict(saved(optimizer))
    optimizer.precision, optimizer.nonfinite = "full", "skip"
    train(optimizer, 2)
    train(reference, 2)
    assert bits(true_weight(optimizer, param)) == bits(single)
    assert "1 of 1 parameters take kernels" in fusestep.explain(optimizer)


def test_adagrads_early_state_has_every_key():
    for precision, dtype in MODES:
        optimizer = ADAGRAD.ours(parameters(2, dtype=dtype), precision=precision)
        assert set(saved(optimizer)["state"][0]) == set(saved(train(optimizer, 1))["state"][0])


def test_bad_input():
    with pytest.raises(ValueError, match="precision must be 'auto', 'full', 'stochastic' or None, but is 'half'"):
        SGD.ours(parameters(2), precision="half")
    with pytest.raises(ValueError, match="autograd cannot follow"):
        SGD.ours(parameters(2, dtype=BF16), precision="full", differentiable=True)

    optimizer = train(SGD.ours(parameters(2, dtype=BF16), precision="full"), 1)
    (state,) = optimizer.state.values()
    state["remainder"] = [1, 2]
    with pytest.raises(RuntimeError, match="its state 'remainder' must be a tensor"):
        optimizer.step()


def test_int16_is_no_dtype_for_anything_else():
    optimizer = train(SGD.ours(parameters(2, dtype=BF16), precision="full"), 1)
    (state,) = optimizer.state.values()
    state["momentum_buffer"] = torch.zeros(2, dtype=torch.int16)
    with pytest.raises(RuntimeError, match=r"'momentum_buffer' has dtype torch\.int16"):
        optimizer.step()
    with pytest.raises(RuntimeError, match=r"has dtype torch\.int16"):
        fusestep.get_total_norm([state["remainder"]])


@pytest.mark.parametrize("value", ["ful", False, []])
def test_a_bad_precision_is_refused_when_it_is_assigned(value):
    optimizer = train(ADAMW.ours(parameters(3)), 1)
    with pytest.raises(ValueError, match="precision must be 'auto'"):
        optimizer.precision = value
    assert optimizer.precision == "auto"


@pytest.mark.parametrize("value", ["ful", False])
@pytest.mark.parametrize(
    "use",
    [
        lambda optimizer: optimizer.step(),
        lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
        lambda optimizer: fusestep.step_in_backward(optimizer).__enter__(),
        fusestep.explain,
    ],
)
def test_a_bad_precision_that_is_put_into_a_group_later_is_named(value, use):
    optimizer = ADAMW.ours(parameters(3))
    optimizer.step()
    optimizer.param_groups[0]["precision"] = value
    with pytest.raises(ValueError, match="precision must be 'auto'"):
        use(optimizer)
