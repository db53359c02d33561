"""The 8-bit codes: their format, their rounding, and which state gets them."""

import copy
from functools import partial

import pytest
import torch
from references import in_training
from support import PACKAGED_TYPICAL, PATHS, TYPICAL, bits, every_path, parameters, snapshot, with_grad

from benchmarks.streams import STREAMS, errors, gradients
from fusestep import optim
from fusestep.optim.rules import Fraction, PerElement

SIZE = 4096


def decoded(state, key):
    """The format as the manual gives it, in arithmetic of its own."""
    codes, grids = state[f"{key}_codes"], state[f"{key}_grids"].repeat_interleave(256)
    codes, grids = codes.flatten(), grids[: codes.numel()]
    start, shift = grids >> 16 << 16, grids & 0xFF
    assert (grids >> 8 & 0xFF == 1).all()
    if codes.dtype is torch.uint8:
        return (start + (codes.int() << shift)).view(torch.float32) * (codes != 0)
    y, c = (start + ((codes.int() & 0x7F) << shift)).view(torch.float32), start.view(torch.float32)
    return torch.where(y < 2 * c, y - c, y / 2) * torch.where(codes < 0, -1, 1)


class Keeper(optim.Base):
    """Stores the gradient in the signed code, and its size in the unsigned one."""

    state_slots = {"signed": PerElement(), "unsigned": PerElement()}

    @staticmethod
    def update_rule(param, grad, state):
        state["signed"], state["unsigned"] = grad, grad.abs()
        return param


def kept(values, steps=1, **flags):
    """Returns what the two codes make of some values, once for each step."""
    param = with_grad(values)
    optimizer, found = Keeper([param], state_bits=8, **flags), []
    for _ in range(steps):
        optimizer.step()
        found.append(torch.stack([decoded(optimizer.state_dict()["state"][0], key) for key in Keeper.state_slots]))
    return torch.stack(found, 1)


def wide_range(size=SIZE):
    """Each block has its own scale and its own spread."""
    blocks = -(-size // 256)
    exponents = torch.linspace(0, 12, blocks)[:, None] * torch.rand(blocks, 256) + torch.randn(blocks, 1) * 20
    return (exponents.exp2() * torch.randn(blocks, 256).sign()).flatten()[:size]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [SIZE, SIZE + 1, SIZE + 255, SIZE + 256 + 17])
def test_a_value_moves_to_a_neighbouring_code_at_any_length(size, ran):
    values = wide_range(size)
    signed, unsigned = kept(values)[:, 0]
    assert ran == {"kernel": 1}
    assert (unsigned / values.abs() - 1).abs().max() < 1 / 8
    for found, wanted in zip(signed.split(256), values.split(256), strict=True):  # near zero its codes lie evenly
        assert ((found - wanted).abs() < (wanted.abs() / 8).maximum(wanted.abs().min())).all()
    assert all(torch.equal(found, found.bfloat16().float()) for found in (signed, unsigned))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_kernels_and_operations_give_the_same_bits(dtype, ran):
    values = wide_range(SIZE + 300)
    values[:6] = torch.tensor([0.0, -0.0, 1e-42, 3e38, torch.inf, -torch.inf])
    values[256:512] = 0
    assert bits(kept(values.to(dtype), 2)) == bits(kept(values.to(dtype), 2, foreach=False))
    assert ran == {"kernel": 2, "interpreter": 2}


@pytest.mark.parametrize("extra", [1, 7, 16 + 13, 7 * 256 + 15])
def test_an_outlier_after_the_last_whole_vector_counts_in_its_half_of_the_block(extra, ran):
    for place in range(1, 9):
        values = 1 + torch.rand(SIZE + extra)
        values[-place] = 1e12
        assert bits(kept(values)) == bits(kept(values, foreach=False))
    assert ran == {"kernel": 8, "interpreter": 8}


def test_pieces_and_threads_do_not_change_a_bit(threads):
    values = wide_range(2**19 + 1000)
    threads(1)
    expected = kept(values)
    threads(3)
    assert torch.equal(kept(values), expected)
    assert torch.equal(kept(values, foreach=False), expected)


def test_the_grid_is_as_fine_as_the_block_allows():
    values = 1 + 0.9 * torch.rand(SIZE)
    signed, unsigned = kept(values)[:, 0]
    assert (signed - values).abs().max() < 1 / 32
    assert (unsigned - values).abs().max() < 1 / 128


def test_rounding_keeps_the_mean_also_below_the_least_code():
    values = torch.tensor([1.0, 1.03, -0.777, 3e-6]).repeat(SIZE // 4)
    signed, unsigned = kept(values, 200).double()
    assert (signed[:, 3::4] == 0).any()
    for found, wanted in ((signed, values), (unsigned, values.abs())):
        # Five deviations of a mean of 200 roundings, each between codes that lie a known distance apart.
        distance = found.amax(0) - found.amin(0)
        assert ((found.mean(0) - wanted).abs() <= 5 * distance / 2 / 200**0.5).all()
        torch.testing.assert_close(found.view(-1, 4).mean(0), wanted[:4].double(), rtol=0.01, atol=0)


def test_two_slots_do_not_round_alike():
    values = torch.tensor([1.0625, 2.0**-30]).repeat(SIZE // 2)  # halfway between two codes of the coarsest grids
    signed, unsigned = kept(values, 400)[:, :, 0] > values[0]
    assert 0.35 < (signed == unsigned).float().mean() < 0.65


def test_only_zero_is_stored_as_zero_where_state_cannot_be_negative():
    values = torch.tensor([1e10, 1e-30, 0.0, 1e-44]).repeat(SIZE // 4)
    assert torch.equal(kept(values, 5)[1] == 0, (values == 0).expand(5, -1))


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@every_path
def test_a_value_that_is_not_finite_leaves_its_block_alone(bad, path):
    values = wide_range()
    values[5] = 0
    spoilt = values.clone()
    spoilt[5] = bad
    found, expected = kept(spoilt, **PATHS[path]), kept(values, **PATHS[path])
    assert found.isfinite().all()
    found[..., 5] = 0
    assert torch.equal(found, expected)


@pytest.mark.parametrize("stream", STREAMS)
def test_adam_stays_true_to_float32(stream, ran):
    found = errors(optim.Adam, {bits: partial(optim.Adam, state_bits=bits) for bits in (8, 16)}, gradients(stream))
    assert set(ran) == {"kernel"}
    assert found[8].largest_step < 1.6
    assert found[8].late_size == pytest.approx(1, abs=0.05)
    assert found[8].distance < (0.03 if stream == "equal" else 0.08)
    assert found[16].largest_step < 1.1
    assert found[16].late_size == pytest.approx(1, abs=0.01)
    assert found[16].distance < 0.02


def momentum_over_root(param, grad, state, *, beta=0.999):
    """Nothing bounds `beta`, so the second moment keeps 16 bits, and with them its whole range."""
    state["m"], state["v"] = state["m"].lerp(grad, 0.1), beta * state["v"] + (1 - beta) * grad * grad
    return param - state["m"] * (state["v"] + 1e-38).rsqrt()


class Unproved(optim.Base):
    state_slots = {"m": PerElement(), "v": PerElement()}
    update_rule = staticmethod(momentum_over_root)


@pytest.mark.parametrize(
    "make", [partial(optim.Adam, eps=1e-30), partial(optim.Adamax, eps=1e-30), Unproved], ids=["Adam", "Adamax", "own"]
)
def test_no_step_explodes_where_a_block_spans_more_than_the_codes_do(make):
    scales = torch.logspace(-12, 0, 256).repeat(32)
    grads = (scales * grad for grad in gradients("equal", steps=300))
    assert errors(make, {8: partial(make, state_bits=8)}, grads)[8].largest_step < 1.6


@pytest.mark.parametrize("spike", [1e18, 1e20, 1e21, 1e30])
def test_no_step_explodes_after_a_gradient_whose_square_overflows(spike):
    grads = list(gradients("equal", steps=20))
    grads[5][3] = spike
    assert errors(optim.Adam, {8: partial(optim.Adam, state_bits=8)}, grads)[8].largest_step < 1.6


@pytest.mark.parametrize("spike", [1e2, 1e6, 1e12])
@pytest.mark.parametrize("when", [0, 50])
def test_one_huge_gradient_leaves_the_rest_of_its_block_moving(spike, when):
    params = [with_grad(torch.zeros(SIZE)) for _ in range(2)]
    optimizers = [optim.AdamW([param], state_bits=own) for param, own in zip(params, (8, None), strict=True)]
    outliers, before = torch.arange(16) * 256 + torch.randint(256, (16,)), None  # one in each block
    for step in range(2000):
        before = [param.detach().clone() for param in params] if step == 1800 else before
        params[0].grad = params[1].grad = 1e-3 * (1 + torch.randn(SIZE))
        params[0].grad[outliers] += spike * (step == when)
        for optimizer in optimizers:
            optimizer.step()
    others = torch.ones(SIZE, dtype=torch.bool).index_fill(0, outliers, False)
    for start in (before, [0, 0]):
        found, wanted = ((param.detach() - own)[others].view(16, -1) for param, own in zip(params, start, strict=True))
        assert (found.mean(1) / wanted.mean(1) - 1).abs().max() < 0.3
        assert (found - wanted).norm() < 0.3 * wanted.norm()


@pytest.mark.gpu
def test_a_grid_that_an_outlier_has_stretched_is_valid_and_alike_on_all_paths():
    values = 1 + torch.rand(SIZE)
    values[3::256] = torch.logspace(3, 17, 16)
    found = kept(values, 2)
    assert bits(found) == bits(kept(values, 2, foreach=False))
    assert (found[1] / values - 1).abs().max() < 0.5
    optimizer = Keeper([with_grad(values)], state_bits=8)
    optimizer.step()
    state = next(iter(optimizer.state.values()))
    state.update({key: value.clone() for key, value in state.items()})
    wanted = copy.deepcopy(state)
    optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(
        {key: x.clone() for key, x in next(iter(optimizer.state.values())).items()}, wanted, rtol=0, atol=0
    )
    assert {int(grid) & 0xFF for grid in optimizer.state_dict()["state"][0]["unsigned_grids"]} >= {20, 21}


def test_the_analysis_of_a_rule_that_reuses_its_sums_is_not_exponential():
    def doubling(param, grad, state):
        value = state["x"] + grad
        for _ in range(60):
            value = value + value
        state["x"] = value
        return param - value

    kind = type("Own", (optim.Base,), {"state_slots": {"x": PerElement()}, "update_rule": staticmethod(doubling)})
    assert forms(kind(parameters(SIZE), state_bits=8)) == {"x": SIGNED}


@pytest.mark.parametrize(
    "make",
    [
        partial(optim.Adam, amsgrad=True),
        partial(optim.RMSprop, momentum=0.9),
        partial(optim.SGD, momentum=0.9),
        *(optim.Adagrad, optim.Adadelta, optim.Adamax, optim.Lion, optim.Rprop),
    ],
    ids=lambda make: getattr(make, "func", make).__name__,
)
def test_other_state_stays_true_too_though_some_only_accumulates(make):
    found = errors(make, {8: partial(make, state_bits=8)}, gradients("log-normal"))[8]
    assert found.largest_step < 1.6
    assert found.late_size == pytest.approx(1, abs=0.05)
    assert found.distance < 0.08


@pytest.mark.parametrize("kind", [optim.Prodigy, optim.AdamWScheduleFree, optim.AdEMAMix, optim.Lamb, optim.Adopt])
def test_optimizers_that_read_the_weights_stay_true_on_a_noisy_quadratic(kind):
    target, scales = torch.randn(SIZE), (2 * torch.randn(SIZE)).exp()
    start = torch.randn(SIZE)
    params = [start.clone().requires_grad_() for _ in range(2)]
    optimizers = [in_training(kind([param], state_bits=own)) for param, own in zip(params, (8, None), strict=True)]
    for noise in torch.randn(600, SIZE):
        for param, optimizer in zip(params, optimizers, strict=True):
            param.grad = scales * (param.detach() - target + 3 * noise)
            optimizer.step()
    assert (params[0] - params[1]).norm() < 0.08 * (params[1] - start).norm()
    if kind is optim.Prodigy:
        assert optimizers[0].param_groups[0]["d"] == pytest.approx(optimizers[1].param_groups[0]["d"], rel=0.05)


def test_state_that_holds_weights_or_cancels_keeps_its_bits():
    for make in (partial(optim.ASGD, t0=0), partial(optim.RMSprop, centered=True)):
        ours, wide = (make([with_grad(torch.linspace(1, 2, SIZE))], state_bits=own) for own in (8, None))
        for _ in range(20):
            ours.step()
            wide.step()
        assert snapshot(ours) == snapshot(wide)


def forms(optimizer):
    """The dtype of each slot's elements after a step."""
    optimizer.step()
    (state,) = optimizer.state_dict()["state"].values()
    return {key.removesuffix("_codes"): tensor.dtype for key, tensor in state.items() if tensor.numel() == SIZE}


SIGNED, UNSIGNED, HALF, WIDE = torch.int8, torch.uint8, torch.bfloat16, torch.float32
FORMS = {
    "SGD": [SIGNED],
    "Adagrad": [HALF],
    "Adam": [SIGNED, UNSIGNED, UNSIGNED],
    "AdamW": [SIGNED, UNSIGNED],
    "RMSprop": [WIDE, SIGNED, WIDE],  # centered
    "Adadelta": [UNSIGNED, UNSIGNED],
    "Adamax": [HALF, UNSIGNED],
    "NAdam": [SIGNED, UNSIGNED],
    "RAdam": [SIGNED, UNSIGNED],
    "ASGD": [WIDE],
    "Rprop": [SIGNED, HALF],
    "Lion": [SIGNED],
    "Adafactor": [UNSIGNED],  # of a vector
    "Lamb": [SIGNED, UNSIGNED],
    "Lars": [SIGNED],
    "StableAdamW": [SIGNED, UNSIGNED],
    "Prodigy": [HALF, WIDE, SIGNED, UNSIGNED],
    "AdamWScheduleFree": [WIDE, UNSIGNED],
    "AdEMAMix": [SIGNED, HALF, UNSIGNED],
    "Adopt": [SIGNED, UNSIGNED],
}


@pytest.mark.parametrize("case", TYPICAL + PACKAGED_TYPICAL, ids=lambda case: case.name)
def test_what_each_optimizer_keeps(case):
    assert list(forms(case.ours(parameters(SIZE), state_bits=8)).values()) == FORMS[case.name]
    halves = [form if form is WIDE else HALF for form in FORMS[case.name]]
    assert list(forms(case.ours(parameters(SIZE), state_bits=16)).values()) == halves


def test_what_goes_into_a_function_of_matrices_keeps_16_bits_except_in_muon():
    class Mapped(optim.Base):
        state_slots = {"x": optim.rules.PerElement()}

        @staticmethod
        def update_rule(param, grad, state):
            state["x"] = state["x"].lerp(grad, 0.1)
            return param - optim.rules.map_matrices(torch.tril, state["x"])

    assert forms(Mapped(parameters((64, 64)), state_bits=8)) == {"x": HALF}
    assert forms(optim.NorMuon(parameters((64, 64)), state_bits=8))["momentum_buffer"] == HALF
    for splits in (1, 2):
        assert forms(optim.Muon(parameters((64, 64)), state_bits=8, splits=splits)) == {"momentum_buffer": SIGNED}


def average(param, grad, state, *, beta: Fraction = 0.9):
    state["x"] = beta * state["x"] + (1 - beta) * grad
    return param - state["x"]


def mean_square(param, grad, state, *, beta: Fraction = 0.9):
    state["x"] = state["x"].lerp(grad * grad, 1 - beta)
    return param - grad / state["x"].sqrt()


def mean_square_with_any_beta(param, grad, state, *, beta=0.9):
    return mean_square(param, grad, state, beta=beta)


def shifted_square(param, grad, state):
    state["x"] = grad * grad - 1
    return param


def cube(param, grad, state):
    state["x"] = grad * grad * grad
    return param


def sum_of_squares(param, grad, state):
    state["x"] = grad * grad + state["x"] + 1e-20
    return param - grad / state["x"].sqrt()


def average_as_a_sum(param, grad, state):
    state["x"] += 0.1 * (grad - state["x"])
    return param - state["x"]


def average_of_weights(param, grad, state):
    state["x"] = state["x"].lerp(param, 0.01)
    return param - grad


@pytest.mark.parametrize(
    ("rule", "slot", "form"),
    [
        (average, PerElement(), SIGNED),
        (average, PerElement(min_bits=16), HALF),
        (average, PerElement(min_bits=32), WIDE),
        (average, PerElement(1.0), HALF),
        (mean_square, PerElement(), UNSIGNED),
        (mean_square_with_any_beta, PerElement(), HALF),
        (mean_square_with_any_beta, PerElement(nonnegative=True), UNSIGNED),
        (shifted_square, PerElement(), SIGNED),
        (cube, PerElement(), SIGNED),
        (sum_of_squares, PerElement(), HALF),
        (average_as_a_sum, PerElement(), SIGNED),
        (average_of_weights, PerElement(), WIDE),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_what_a_users_rule_keeps(rule, slot, form):
    kind = type("Own", (optim.Base,), {"state_slots": {"x": slot}, "update_rule": staticmethod(rule)})
    assert forms(kind(parameters(SIZE), state_bits=8)) == {"x": form}


def test_a_slot_refuses_another_width():
    with pytest.raises(ValueError, match="min_bits must be 8, 16 or 32"):
        PerElement(min_bits=4)
