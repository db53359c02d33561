import copy
import math
import pickle

import pytest
import torch
from support import bits
from torch import nn
from torch.optim import swa_utils

from fusestep import ema_update_, optim

pytestmark = pytest.mark.gpu


def network(batches):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    for _ in range(batches):
        model(torch.randn(8, 4))
    return model


@pytest.mark.parametrize(
    "form", [lambda module: module, lambda module: module.state_dict().values()], ids=["module", "list"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_floats_move_once_and_integers_are_copied(form, dtype, ran):
    average, model = network(1), network(3).to(dtype)
    expected = {name: value.clone() for name, value in average.state_dict().items()}
    for weight in (0.25, torch.tensor(0.9), 0):
        ema_update_(form(average), form(model), weight)
        for name, value in model.state_dict().items():
            expected[name] = expected[name].lerp(value.float(), weight) if value.is_floating_point() else value
        torch.testing.assert_close(dict(average.state_dict()), expected)
    assert average[1].num_batches_tracked == 3
    assert ran == {"kernel": 3 * 7}


@pytest.mark.parametrize("use_buffers", [False, True])
def test_it_plugs_into_averaged_model(use_buffers, ran):
    model, twin = network(1), network(1)
    twin[1].num_batches_tracked = torch.zeros(())  # PyTorch's own function fails on integers
    functions = {
        "ours": lambda average, model, count: ema_update_(average, model, 1 / (count + 1)),
        "theirs": swa_utils.get_swa_multi_avg_fn(),
    }
    ours = swa_utils.AveragedModel(model, multi_avg_fn=functions["ours"], use_buffers=use_buffers)
    theirs = swa_utils.AveragedModel(twin, multi_avg_fn=functions["theirs"], use_buffers=use_buffers)
    for _ in range(4):
        model.load_state_dict(network(2).state_dict())
        twin.load_state_dict(model.state_dict())
        ours.update_parameters(model)
        theirs.update_parameters(twin)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), check_dtype=False)
    assert set(ran) == {"kernel"}


@pytest.mark.parametrize(
    "layout", [torch.clone, lambda tensor: tensor.repeat_interleave(2)[::2]], ids=["dense", "gaps"]
)
def test_a_mask_survives_and_a_weight_of_one_copies(layout):
    average, model = layout(torch.tensor([-math.inf, math.nan, 1e30])), torch.tensor([-math.inf, 2.0, 1e-3])
    ema_update_([average], [model], 0.1)
    assert average[0] == -math.inf
    ema_update_([average], [model], 1)
    assert bits(average) == bits(model)


def test_complex_shared_and_single_tensors():
    average, shared = torch.zeros(2, dtype=torch.complex64), torch.ones(2)
    ema_update_([average, shared], [torch.full((2,), 4 + 8j), shared], 0.25)
    ema_update_(shared, torch.full((2,), 3.0), 0.5)
    assert (average.tolist(), shared.tolist()) == ([1 + 2j] * 2, [2, 2])


def test_modules_pair_by_name_and_a_transposed_tie_moves_once():
    average, model = nn.LayerNorm(3), nn.LayerNorm(3)
    model._parameters = dict(reversed(model._parameters.items()))
    ema_update_(average, model, 0.5)
    assert (average.weight.tolist(), average.bias.tolist()) == ([1] * 3, [0] * 3)
    tied, ones = torch.zeros(2, 3), torch.ones(2, 3)
    ema_update_([tied, tied.T], [ones, ones.T], 0.5)
    assert tied.eq(0.5).all()


def test_the_average_may_be_on_another_device(ran):
    on_cpu, on_meta = torch.zeros(3, device="cpu"), torch.zeros(3, device="meta")
    ema_update_([on_cpu, on_meta], [torch.ones(3), torch.ones(3)], 0.5)
    assert on_cpu.tolist() == [0.5] * 3
    assert ran["foreach"] == 1


@pytest.mark.parametrize(
    ("spoil", "weight", "error", "message"),
    [
        (lambda model: model.append(nn.Linear(1, 1)), 0.5, ValueError, "average has 8 tensors, but model has 10"),
        (lambda model: setattr(model[2], "bias", nn.Parameter(torch.ones(5))), 0.5, RuntimeError, "'2.bias'.* shape"),
        (
            lambda model: setattr(model[1], "running_var", torch.arange(4)),
            0.5,
            RuntimeError,
            "but the model's is torch.int",
        ),
        (lambda model: model.to("meta"), 0.5, (RuntimeError, ValueError), "model"),
        (str, 1.5, ValueError, "weight must be from 0 to 1"),
        (str, math.nan, ValueError, "weight must be from 0 to 1"),
        (str, None, TypeError, "weight must be a number"),
        (str, torch.tensor(1), TypeError, "multi_avg_fn=lambda"),
    ],
)
def test_bad_input_changes_nothing(spoil, weight, error, message):
    average, model = network(1), network(2)
    before = copy.deepcopy(average.state_dict())
    spoil(model)
    with pytest.raises(error, match=message):
        ema_update_(average, model, weight)
    torch.testing.assert_close(average.state_dict(), before, rtol=0, atol=0)


sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.mark.cpu
@sixteen_bits
@pytest.mark.parametrize("start", [1.0, -1.0, 2.0**-17], ids=["positive", "negative", "denormal in float16"])
def test_a_16_bit_average_goes_as_far_as_a_float32_one(dtype, start, ran):
    average, exact = torch.full((1024,), start, dtype=dtype), torch.full((1,), start)
    models = [torch.full_like(average, 1.125 * start), 1.125 * exact]
    generator = torch.get_rng_state()
    for calls in (500, 4500):
        for _ in range(calls):
            ema_update_([average, exact], models, 0.001)
        share, expected = (((tensor.double() / start - 1) * 8).mean().item() for tensor in (average, exact))
        # The way is at least 16 units of the last place, so an element's share varies by at most 1/8, and the mean of
        # 1,024 by 0.004.
        assert share == pytest.approx(expected, abs=0.02)
    assert share > 0.985
    assert ran == {"kernel": 2 * 5000}
    assert torch.equal(generator, torch.get_rng_state())


@sixteen_bits
@pytest.mark.parametrize("model_dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("stride", [1, 2], ids=["dense", "gaps"])
def test_a_16_bit_average_is_one_of_the_two_nearest_values_and_right_on_average(dtype, model_dtype, stride):
    largest, unit = torch.finfo(dtype).max, torch.finfo(dtype).eps
    pairs = [(1, 1 + unit), (-1, -1 + unit / 2), (0, 2.0**-24 if dtype is torch.float16 else 0), (largest, largest)]
    pairs += [(-math.inf, -math.inf), (math.nan, math.nan)]
    old, model = torch.tensor(pairs, dtype=model_dtype).T[:, :, None].repeat(1, 1, 4096)
    average = old.to(dtype).repeat_interleave(stride, 1)[:, ::stride]
    ema_update_([average], [model], 0.25)
    assert ((average == old) | (average == model))[:-1].all()
    assert average[-1].isnan().all()
    has_moved = (average != old)[: 3 if dtype is torch.float16 else 2]
    assert (has_moved.double().mean(1) - 0.25).abs().max() < 0.04  # six standard deviations


SWA_FUNCTIONS = {
    "default": lambda module: {},
    "swa": lambda module: {"avg_fn": module.get_swa_avg_fn()},
    "swa on lists": lambda module: {"multi_avg_fn": module.get_swa_multi_avg_fn()},
    "ema": lambda module: {"avg_fn": module.get_ema_avg_fn(0.998)},
    "ema on lists": lambda module: {"multi_avg_fn": module.get_ema_multi_avg_fn(0.998)},
}


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("function", SWA_FUNCTIONS)
def test_swa_utils_follows_pytorchs_in_float32(function, dtype):
    def averaged(module, dtype):
        model = nn.LayerNorm(4096, bias=False, dtype=dtype)
        result = module.AveragedModel(model, **SWA_FUNCTIONS[function](module))
        result.n_averaged += 500
        nn.init.constant_(model.weight, 1.125)
        for _ in range(200):
            result.update_parameters(model)
        return result.module.weight.detach()

    ours, exact = averaged(optim.swa_utils, dtype), averaged(swa_utils, torch.float32)
    assert (ours.double().mean() - 1).item() == pytest.approx(exact[0].item() - 1, rel=0.04)
    assert dtype is not torch.float32 or bits(ours) == bits(exact)


def test_a_16_bit_averaged_model_with_integer_buffers_can_be_pickled():
    model = network(2).bfloat16()
    averaged = optim.swa_utils.AveragedModel(model, use_buffers=True)
    for _ in range(2):
        averaged.update_parameters(model)
    torch.testing.assert_close(pickle.loads(pickle.dumps(averaged)).module.state_dict(), model.state_dict())
    assert set(swa_utils.__all__) <= set(optim.swa_utils.__all__)
