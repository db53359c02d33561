import copy
import io

import pytest
import torch
from support import ADAM, PATHS, SGD, every_case, every_optimizer, every_path, parameters, plain, snapshot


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
    source = case.theirs(params, **flag)
    source.step()
    target = assert_resumes(source, params, lambda twins: case.ours(twins, lr=9.0))
    assert (target.param_groups[0]["fused"], target.param_groups[0]["foreach"]) == (None, None)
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
    optimizer.load_state_dict(SGD.theirs(parameters(3)).state_dict())
    with pytest.raises(ValueError, match="betas is missing"):
        optimizer.step()
