import copy
import io
from collections import defaultdict, deque

import pytest
import torch
from support import (
    ADAGRAD,
    ADAM,
    ADAMAX,
    ADAMW,
    ADEMAMIX,
    ASGD,
    LAMB,
    NADAM,
    PATHS,
    PRODIGY,
    SCHEDULE_FREE,
    SGD,
    STABLE_ADAMW,
    every_case,
    every_optimizer,
    every_path,
    parameters,
    plain,
    snapshot,
)

import fusestep


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def twins_of(params, **layout):
    twins = [plain(param).contiguous(**layout) for param in params]
    for twin, param in zip(twins, params, strict=True):
        twin.grad = plain(param.grad).contiguous(**layout)
    return twins


def assert_resumes(source, params, make, checkpoint=None, **layout):
    twins = twins_of(params, **layout)
    target = make(twins)
    target.load_state_dict(checkpoint or saved(source))
    for _ in range(2):
        source.step()
        target.step()
    torch.testing.assert_close(twins, params)
    torch.testing.assert_close(target.state_dict()["state"], source.state_dict()["state"])
    return target


@every_case
@pytest.mark.parametrize("flag", [{"foreach": False}, {"fused": True}], ids=str)
def test_pytorchs_checkpoint_resumes_on_kernels(case, flag, ran):
    params = parameters(20, (3, 4))
    source = case.theirs(params, **flag if case.has_fused else {"foreach": "fused" in flag})
    source.step()
    target = assert_resumes(source, params, lambda twins: case.ours(twins, lr=9.0))
    assert (target.param_groups[0].get("fused"), target.param_groups[0]["foreach"]) == (None, None)
    assert ran == {"kernel": 4}


@every_case
@every_path
def test_our_checkpoint_resumes_in_pytorch(case, path):
    params = parameters(20, (3, 4))
    source = case.ours(params, **PATHS[path])
    source.step()
    assert_resumes(source, params, case.theirs)


@every_optimizer
@every_path
def test_loading_keeps_this_optimizers_path(case, path, ran):
    params = parameters(20)
    source = case.theirs(params, foreach=True)
    source.step()
    assert_resumes(source, params, lambda twins: case.ours(twins, **PATHS[path]))
    assert ran == {path: 2}


@every_optimizer
def test_loaded_state_takes_the_parameters_layout(case, ran):
    params = parameters((2, 3, 4, 5))
    source = case.theirs(params)
    source.step()
    assert_resumes(source, params, case.ours, memory_format=torch.channels_last)
    assert ran == {"kernel": 2}


@every_optimizer
def test_an_old_checkpoint_resumes_on_kernels(case, ran):
    params = parameters(20)
    source = case.theirs(params)
    source.step()
    old = saved(source)
    if "step" in old["state"][0]:
        old["state"][0]["step"] = 1
    for key in ("fused", "foreach", "differentiable", "capturable", "decoupled_weight_decay"):
        if key not in case.options:
            old["param_groups"][0].pop(key, None)
    assert_resumes(source, params, case.ours, old)
    assert ran == {"kernel": 2}


def test_a_momentum_buffer_of_none_has_not_started():
    params = parameters(20)
    source = SGD.theirs(params)
    assert_resumes(source, params, SGD.ours, saved(source) | {"state": {0: {"momentum_buffer": None}}})


@every_optimizer
def test_loading_shares_nothing_with_the_source(case):
    params = parameters(20)
    source, target = case.ours(params), case.ours(twins_of(params))
    source.step()
    before = snapshot(source)
    target.load_state_dict(source.state_dict())
    target.step()
    assert snapshot(source) == before


def test_state_of_the_wrong_shape_is_refused_whole():
    optimizer = ADAM.ours(zip("ab", parameters(3, 4), strict=True))
    optimizer.step()
    checkpoint, before = copy.deepcopy(optimizer.state_dict()), snapshot(optimizer)
    checkpoint["state"][1]["exp_avg_sq"] = torch.zeros(5)
    checkpoint["param_groups"][0]["lr"] = 7
    with pytest.raises(ValueError, match=r"'exp_avg_sq' of parameter 'b' has shape \(5,\)"):
        optimizer.load_state_dict(checkpoint)
    assert snapshot(optimizer) == before
    assert optimizer.param_groups[0]["lr"] == ADAM.options["lr"]


def test_another_optimizers_checkpoint_does_not_train():
    optimizer = ADAM.ours(parameters(3))
    with pytest.raises(ValueError, match="betas is missing"):
        optimizer.load_state_dict(SGD.theirs(parameters(3)).state_dict())
    optimizer.step()


@pytest.mark.parametrize("case", [PRODIGY, ADEMAMIX, SCHEDULE_FREE, LAMB, STABLE_ADAMW, ADAMAX], ids=lambda x: x.name)
def test_adamws_checkpoint_is_refused_where_it_cannot_continue(case):
    source, optimizer = ADAMW.theirs(parameters(3)), case.ours(parameters(3))
    source.step()
    optimizer.step()
    before, groups = snapshot(optimizer), copy.deepcopy(optimizer.state_dict()["param_groups"])
    with pytest.raises(ValueError, match=r"another optimizer's|betas must hold 3 numbers"):
        optimizer.load_state_dict(source.state_dict())
    assert (snapshot(optimizer), optimizer.state_dict()["param_groups"]) == (before, groups)


def test_a_step_count_with_no_value_is_refused_and_changes_nothing():
    optimizer = ADAMW.ours(parameters(3, 4))
    optimizer.step()
    checkpoint, before = saved(optimizer), snapshot(optimizer)
    checkpoint["state"][1]["step"] = torch.ones((), device="meta")
    with pytest.raises(ValueError, match="'step' of parameter 1 is on the meta device"):
        optimizer.load_state_dict(checkpoint)
    state = list(optimizer.state.values())[1]
    count, state["step"] = state["step"], torch.ones((), device="meta")
    with pytest.raises(RuntimeError, match="parameter 1: its state 'step' is on the meta device"):
        optimizer.step()
    state["step"] = count
    assert snapshot(optimizer) == before


def test_a_16_bit_models_scalars_and_wide_buffer_keep_their_bits():
    param = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    param.grad_dtype = torch.float32
    param.grad = torch.randn(3)
    for case in (SGD, ADAM, NADAM, ASGD):
        optimizer = case.ours([param])
        optimizer.step()
        optimizer.state[param]["product"] = torch.tensor(0.123456)
        if case is ADAM:
            optimizer.state[param]["step"].fill_(1001)
        before = snapshot(optimizer)
        optimizer.load_state_dict(saved(optimizer))
        assert snapshot(optimizer) == before


def test_state_follows_the_parameters_dtype_and_device():
    source = ADAM.ours(parameters(3))
    source.step()
    checkpoint = saved(source)
    checkpoint["state"][0]["own"] = {"like": [torch.ones(3)], "counts": torch.arange(3), "text": "kept"}
    param = torch.empty(3, dtype=torch.bfloat16, device="meta")
    target = ADAM.ours([param])
    target.load_state_dict(checkpoint)
    state = target.state[param]
    found = [state["exp_avg"], state["own"]["like"][0], state["own"]["counts"]]
    assert [(tensor.dtype, tensor.is_meta) for tensor in found] == [(torch.bfloat16, True)] * 2 + [(torch.int64, True)]
    assert (state["step"], state["own"]["text"]) == (1, "kept")


def test_load_hooks_see_what_they_see_in_pytorch():
    optimizer, seen = ADAM.ours(parameters(3)), []
    optimizer.step()
    optimizer.register_load_state_dict_pre_hook(lambda _, checkpoint: seen.append(list(checkpoint["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    for _ in range(2):
        optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [[0], 1] * 2


@every_optimizer
@pytest.mark.parametrize("flag", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kind", [torch.amp.GradScaler, fusestep.GradScaler], ids=["torch", "fusestep"])
@pytest.mark.parametrize("fused", [None, True])
def test_any_of_pytorchs_checkpoints_continues_under_a_scaler(case, flag, kind, fused, ran):
    params = parameters(20)
    source = case.theirs(params, **flag if case.has_fused else {"foreach": flag.get("foreach")})
    source.step()
    (twin,) = twins_of(params)
    target, scaler = case.ours([twin], fused=fused), kind("cpu")
    target.load_state_dict(saved(source))
    twin.grad = scaler.scale(twin.grad)
    scaler.step(target)
    source.step()
    torch.testing.assert_close([twin], params)
    assert ran["kernel"] == 1


@every_path
def test_state_loaded_in_inference_mode_or_with_a_graph_is_ordinary(path):
    params = parameters(5)
    source = ADAM.theirs(params)
    source.step()
    checkpoint = saved(source)
    checkpoint["state"][0]["exp_avg"].requires_grad_()
    for context in (torch.inference_mode, torch.enable_grad):
        target = ADAM.ours(twins_of(params), **PATHS[path])
        with context():
            target.load_state_dict(checkpoint)
        target.step()
        assert snapshot(copy.deepcopy(target)) == snapshot(target)


def test_unusual_checkpoints():
    (param,) = parameters(3, dtype=torch.bfloat16)
    optimizer, history = SGD.ours([param]), deque([torch.ones(3)], maxlen=4)
    group = saved(optimizer)["param_groups"][0] | {"params": [id(param)]}  # old versions of PyTorch used addresses
    state = {"step": torch.tensor([257.0]), "history": history}
    optimizer.load_state_dict({"param_groups": [group], "state": {id(param): state}})
    own = optimizer.state[param]
    assert (own["step"].item(), own["history"].maxlen, own["history"][0].dtype) == (257, 4, torch.bfloat16)
    assert history[0].dtype == torch.float32


def test_an_old_adagrad_checkpoint_without_an_initial_value():
    optimizer = ADAGRAD.ours(parameters(3))
    checkpoint = saved(optimizer)
    del checkpoint["param_groups"][0]["initial_accumulator_value"]
    optimizer.load_state_dict(checkpoint)
    assert optimizer.param_groups[0]["initial_accumulator_value"] == 0.5


def test_setstate_resets_the_state():
    optimizer = ADAM.ours(parameters(3))
    optimizer.step()
    optimizer.__setstate__({"state": defaultdict(dict)})
    optimizer.step()
    assert [state["step"] for state in optimizer.state.values()] == [1]


@pytest.mark.parametrize("count", [3, torch.tensor([3], dtype=torch.int32)], ids=["int", "capturable"])
def test_a_checkpoint_with_the_step_in_the_group_continues(count, ran):
    """As apex's FusedAdam saves it."""
    params = parameters(5, 3)
    source = torch.optim.AdamW(params, foreach=False)
    for _ in range(3):
        source.step()
    checkpoint = saved(source)
    for state in checkpoint["state"].values():
        del state["step"]
    kept = {key: checkpoint["param_groups"][0][key] for key in ("params", "lr", "betas", "eps", "weight_decay")}
    checkpoint["param_groups"] = [kept | {"bias_correction": True, "step": count}]
    target = assert_resumes(source, params, fusestep.optim.AdamW, checkpoint)
    assert ran == {"kernel": 4}
    assert "step" not in target.param_groups[0]
    assert "step" not in checkpoint["state"][0]


def test_a_users_own_step_in_a_group_is_kept():
    optimizer = fusestep.optim.AdamW(parameters(2))
    optimizer.step()
    checkpoint = saved(optimizer)
    checkpoint["param_groups"][0]["step"] = 70
    optimizer.load_state_dict(checkpoint)
    assert (optimizer.param_groups[0]["step"], saved(optimizer)["state"][0]["step"]) == (70, 1)


@pytest.mark.parametrize("cause", ["no step", "a step that is no number", "a hook", "Ctrl-C"])
def test_a_load_that_fails_leaves_the_optimizer_as_it_was(cause):
    optimizer = fusestep.optim.AdamW(parameters(2, 3))
    optimizer.step()
    checkpoint = saved(optimizer)
    checkpoint["param_groups"][0]["lr"] = 7
    optimizer.step()
    error = KeyboardInterrupt if cause == "Ctrl-C" else ValueError

    def fail(_):
        raise error

    if cause == "no step":
        del checkpoint["state"][1]["step"]
    elif cause == "a step that is no number":
        checkpoint["state"][1]["step"] = "many"
    else:
        optimizer.register_load_state_dict_post_hook(fail)
    state, groups, before = optimizer.state, optimizer.param_groups, snapshot(optimizer)
    with pytest.raises(error):
        optimizer.load_state_dict(checkpoint)
    assert optimizer.state is state and optimizer.param_groups is groups
    assert (snapshot(optimizer), groups[0]["lr"]) == (before, 1e-3)
    optimizer.step()


@pytest.mark.parametrize("precision", [None, "full", "stochastic"])
def test_the_advice_works_for_a_checkpoint_that_pytorch_has_cast(precision, ran):
    params = parameters(5, dtype=torch.bfloat16)
    ours, theirs = fusestep.optim.AdamW(params, precision="full"), torch.optim.AdamW(params)
    ours.step()
    theirs.load_state_dict(ours.state_dict())
    checkpoint, target = saved(theirs), fusestep.optim.AdamW(params, precision=precision)
    with pytest.raises(ValueError, match="its bits are lost") as refusal:
        target.load_state_dict(checkpoint)
    assert "precision='full'" not in str(refusal.value)
    exec(str(refusal.value).split("`")[1], {"checkpoint": checkpoint})
    target.load_state_dict(checkpoint)
    target.step()
    assert (target.state[params[0]]["step"], ran) == (2, {"kernel": 2})


def test_groups_without_pytorchs_newer_keys_load_into_small_state():
    source = ADAMW.theirs(parameters(4096))
    source.step()
    checkpoint = source.state_dict()
    kept = "params", "lr", "betas", "eps", "weight_decay"
    checkpoint["param_groups"] = [{key: group[key] for key in kept} for group in checkpoint["param_groups"]]
    optimizer = ADAMW.ours(params := parameters(4096), state_bits=8)
    optimizer.load_state_dict(checkpoint)
    optimizer.step()
    assert optimizer.state[params[0]]["step"] == 2
    assert "exp_avg_codes" in saved(optimizer)["state"][0]


def test_a_checkpoint_of_bitsandbytes_is_refused():
    from bitsandbytes.optim import Lion

    source = Lion(parameters(8))
    source.step()
    optimizer = fusestep.optim.Lion(parameters(8))
    with pytest.raises(ValueError, match="of parameter 0 is bitsandbytes'"):
        optimizer.load_state_dict(source.state_dict())
    assert not optimizer.state
