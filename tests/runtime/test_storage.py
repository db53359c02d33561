"""Which storage a group has: its own, its optimizer's, or a checkpoint's."""

import copy
import io
import pickle

import pytest
import torch
from support import ADAMW, ASGD, LION, SCHEDULE_FREE, SGD, params_of, snapshot
from torch.distributed.checkpoint import state_dict as dcp

import fusestep
from fusestep import optim

BF16, SHAPE = torch.bfloat16, (66, 67)
WIDE, HALF, CODED = (4 * 66 * 67, 2 * 66 * 67, 66 * 67 + 4 * 18)  # the bytes of one moment


def weights(count, dtype=torch.float32):
    return [torch.randn(SHAPE).to(dtype).requires_grad_() for _ in range(count)]


def train(optimizer, steps=(0,)):
    for step in steps:
        torch.manual_seed(step)
        for param in params_of(optimizer):
            param.grad = torch.randn_like(param)
        optimizer.step()
    return optimizer


def sizes(optimizer):
    return [optimizer.state[param]["exp_avg"].nbytes for param in params_of(optimizer)]


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def in_groups(params, *own):
    return [{"params": [param]} | options for param, options in zip(params, own, strict=True)]


@pytest.mark.gpu
def test_each_group_steps_as_an_optimizer_with_its_options_would(ran):
    own = [{}, {"state_bits": None}, {"state_bits": 16, "precision": "full"}, {"precision": None}]
    params = weights(4, BF16)
    apart = [ADAMW.ours([x], **{"state_bits": 8} | own) for x, own in zip(copy.deepcopy(params), own, strict=True)]
    together = ADAMW.ours(in_groups(params, *own), state_bits=8)
    for _ in range(3):
        for param, optimizer in zip(params, apart, strict=True):
            param.grad = params_of(optimizer)[0].grad = torch.randn_like(param)
            optimizer.step()
        together.step()
    assert snapshot(together) == [snapshot(optimizer)[0] for optimizer in apart]
    assert sizes(together) == [CODED, HALF, HALF, CODED]
    assert ran == {"kernel": 24}


def test_one_group_may_be_lazy():
    params = weights(2)
    optimizer, before = optim.Lion(in_groups(params, {"lazy": True}, {}), weight_decay=1.0), copy.deepcopy(params)
    for param in params:
        param.grad = torch.zeros(SHAPE).index_fill_(0, torch.tensor(3), 1.0).to_sparse(1)
    optimizer.step()
    assert [(new != old).any(1).sum() for new, old in zip(params, before, strict=True)] == [1, 66]


@pytest.mark.parametrize("case", [SCHEDULE_FREE, ASGD], ids=lambda case: case.name)
def test_a_rule_that_averages_weights_over_time_refuses_to_be_lazy(case):
    optimizer = case.ours(params := weights(1), lazy=True)
    params[0].grad, before = torch.ones(SHAPE).to_sparse(1), snapshot(optimizer)
    with pytest.raises(RuntimeError, match="parameter 0: this rule averages the weights over time"):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_state_follows_an_edit_of_its_group():
    optimizer = train(ADAMW.ours(in_groups(weights(2), {}, {})))
    group = optimizer.param_groups[1]
    for state_bits, size in ((16, HALF), (None, WIDE), (8, CODED), (16, HALF)):
        group["state_bits"] = state_bits
        assert sizes(train(optimizer)) == [WIDE, size]
    del group["state_bits"]
    assert sizes(train(optimizer)) == [WIDE, WIDE]


def test_state_follows_an_edit_of_its_group_in_step_in_backward():
    (param,) = weights(1)
    optimizer = ADAMW.ours(in_groups([param], {}))
    for state_bits, size in ((16, HALF), (None, WIDE)):
        optimizer.param_groups[0]["state_bits"], loss = state_bits, param.sum()
        with fusestep.step_in_backward(optimizer):
            loss.backward()
        assert sizes(optimizer) == [size]


def test_an_assignment_reaches_the_groups_that_have_no_other_value():
    optimizer = train(ADAMW.ours(in_groups(weights(3), {}, {"state_bits": None}, {"state_bits": 8}), state_bits=8))
    optimizer.state_bits = 16
    assert sizes(optimizer) == sizes(train(optimizer)) == [HALF, WIDE, HALF]


@pytest.mark.parametrize("bad", [{"state_bits": 4}, {"precision": "half"}, {"lazy": "yes"}], ids=str)
def test_a_groups_bad_value_is_named(bad):
    message, optimizer = f"in parameter group 1, {next(iter(bad))} must be", optim.AdamW(weights(1))
    with pytest.raises((TypeError, ValueError), match=message):
        optim.AdamW(in_groups(weights(2), {}, bad))
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.add_param_group({"params": weights(1)} | bad)
    assert len(optimizer.param_groups) == 1


def test_under_patch_a_groups_keys_stay_the_scripts_own():
    with fusestep.patch():
        optimizer = torch.optim.AdamW(in_groups(weights(1), {"precision": "bf16", "state_bits": 8}))
    optimizer.load_state_dict(saved(train(optimizer)))
    assert isinstance(optimizer, optim.AdamW)
    assert sizes(train(optimizer)) == [WIDE]


STORAGES = [
    {},
    {"precision": "full"},
    {"precision": "stochastic"},
    {"state_bits": 8},
    {"state_bits": 16},
    {"precision": "full", "state_bits": 8},
    {"precision": "full", "state_bits": 16},
]


@pytest.mark.gpu
@pytest.mark.parametrize("case", [SGD, ADAMW, SCHEDULE_FREE], ids=lambda case: case.name)
@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16], ids=str)
@pytest.mark.parametrize("options", STORAGES, ids=str)
@pytest.mark.exhaustive
def test_with_no_option_a_run_goes_on_as_it_was_saved(case, dtype, options):
    unbroken = train(case.ours([*weights(1, dtype), torch.randn(5).to(dtype).requires_grad_()], **options), range(2))
    checkpoint, optimizers = saved(unbroken), [pickle.loads(pickle.dumps(unbroken))]
    # Without its metadata, a checkpoint still shows its storage. But a rule with no count starts its random bits anew.
    for own in (checkpoint, dict(checkpoint))[: 1 if case is SGD else 2]:
        optimizers.append(case.ours(copy.deepcopy(params_of(unbroken))))
        optimizers[-1].load_state_dict(own)
    expected = snapshot(train(unbroken, [2]))
    assert [snapshot(train(optimizer, [2])) == expected for optimizer in optimizers] == [True] * len(optimizers)


def test_an_adopted_optimizer_goes_on_as_it_was_saved_too():
    unbroken = train(fusestep.convert(torch.optim.SGD(weights(1, BF16)), precision="auto"))
    resumed = fusestep.convert(torch.optim.SGD(copy.deepcopy(params_of(unbroken))))
    resumed.load_state_dict(saved(unbroken))
    assert snapshot(train(resumed, [1])) == snapshot(train(unbroken, [1]))


def test_what_the_user_asks_for_wins_and_the_rest_follows_each_checkpoint():
    def loaded(optimizer, **options):
        optimizer.load_state_dict(saved(train(ADAMW.ours(weights(1, BF16), **options))))
        return optimizer.precision, optimizer.state_bits, *sizes(optimizer)

    both = {"precision": "full", "state_bits": 8}
    assert loaded(ADAMW.ours(weights(1, BF16), state_bits=None), **both) == ("full", None, WIDE)
    assert loaded(ADAMW.ours(weights(1, BF16), precision="stochastic"), **both) == ("stochastic", 8, CODED)
    optimizer = ADAMW.ours(weights(1, BF16))
    assert loaded(optimizer, **both) == ("full", 8, CODED)
    assert loaded(optimizer) == ("auto", None, HALF)
    optimizer.state_bits = 8
    assert loaded(optimizer, precision=None) == ("auto", 8, CODED)
    optimizer.state_bits = "auto"
    assert loaded(optimizer, state_bits=16) == ("auto", 16, HALF)


def test_pytorchs_rounding_does_not_come_along_with_small_state():
    adopted = train(fusestep.convert(torch.optim.AdamW(weights(1)), state_bits=8))
    optimizer = optim.AdamW(weights(1, BF16))
    optimizer.load_state_dict(saved(adopted))
    assert (optimizer.precision, optimizer.state_bits) == ("auto", 8)


def test_the_keys_of_a_stochastic_checkpoint_do_not_narrow_the_state_of_float32_weights():
    def params():
        return [*weights(1, BF16), *weights(1), torch.ones(5, requires_grad=True)]

    optimizer = ADAMW.ours(params())
    optimizer.load_state_dict(dict(saved(train(ADAMW.ours(params(), precision="stochastic")))))
    assert (optimizer.precision, optimizer.state_bits, sizes(optimizer)) == ("stochastic", None, [HALF, WIDE, 20])


def test_a_groups_own_storage_resumes_unless_another_is_asked_for():
    checkpoint = saved(train(ADAMW.ours(in_groups(weights(2), {}, {"state_bits": None}), state_bits=8)))
    for own, options, expected in (
        ({}, {}, [CODED, WIDE]),
        ({"state_bits": 16}, {}, [CODED, HALF]),
        ({}, {"state_bits": 16}, [HALF, HALF]),
    ):
        optimizer = ADAMW.ours(in_groups(weights(2), {}, own), **options)
        optimizer.load_state_dict(checkpoint)
        assert sizes(optimizer) == sizes(train(optimizer)) == expected


def test_a_refused_checkpoint_does_not_change_the_storage():
    checkpoint, optimizer = saved(train(LION.ours(weights(1, BF16), precision="full"))), LION.ours(weights(1, BF16))
    checkpoint["state"][0]["exp_avg"] = torch.zeros(3)
    with pytest.raises(ValueError, match="has shape"):
        optimizer.load_state_dict(checkpoint)
    assert optimizer.precision == "auto"


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_state_widens_with_a_model_that_is_cast_to_float32(dtype):
    model = torch.nn.Linear(5, 5).to(dtype)
    optimizer = train(optim.AdamW(model.parameters()))
    model.float()
    train(optimizer)
    assert {value.dtype for state in optimizer.state.values() for value in state.values()} == {torch.float32}


def test_leaving_full_leaves_no_key_behind():
    for leave in (lambda own: setattr(own, "precision", "auto"), lambda own: params_of(own)[0].data.float()):
        optimizer = train(ADAMW.ours(weights(1, BF16), precision="full"))
        if (cast := leave(optimizer)) is not None:
            params_of(optimizer)[0].grad, params_of(optimizer)[0].data = None, cast
        assert saved(optimizer)["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("case", [ADAMW, SGD, SCHEDULE_FREE], ids=lambda case: case.name)
@pytest.mark.parametrize("options", [{"precision": "stochastic", "state_bits": 8}, {"precision": "full"}], ids=str)
@pytest.mark.parametrize("is_flat", [False, True])
def test_a_new_optimizer_resumes_through_torch_distributed_checkpoint(case, options, is_flat):
    model, how = torch.nn.Linear(*SHAPE).to(BF16), dcp.StateDictOptions(flatten_optimizer_state_dict=is_flat)
    unbroken = train(case.ours(model.parameters(), **options), range(2))
    checkpoint, twin = copy.deepcopy(dcp.get_optimizer_state_dict(model, unbroken, options=how)), copy.deepcopy(model)
    resumed = getattr(optim, case.name)(twin.parameters(), **options)  # a schedule-free one is in eval mode
    twin.zero_grad()
    dcp.set_optimizer_state_dict(twin, resumed, checkpoint, options=how)
    assert snapshot(train(resumed, [2])) == snapshot(train(unbroken, [2]))
