"""Both scalers, against PyTorch's own `unscale_`, `clip_grad_norm_` and `step`."""

import copy
import functools
import inspect
import math

import pytest
import torch
from support import (
    ADAM,
    DEVICE,
    PATHS,
    SGD,
    every_path,
    off_kernels,
    parameters,
    snapshot,
    some_optimizers,
    started_scaler,
    with_grad,
)
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fusestep
from fusestep import optim

pytestmark = pytest.mark.gpu

either_scaler = pytest.mark.parametrize("kind", [torch.amp.GradScaler, fusestep.GradScaler], ids=["torch", "fusestep"])

# Each optimizer's loss is multiplied by these, so that the two overflow at different times.
FACTORS = [(math.inf, 1), (1, 1), (2, math.nan), (1e-3, 1), (1, 1), (1, 1), (math.nan, math.inf), (3, 1)]


def train(kind, make, before_step=None):
    """Two optimizers under one scaler. Returns all that either run should agree in."""
    torch.manual_seed(0)
    groups = [parameters(20, 5), parameters(7)]
    optimizers, scaler, scales = [make(params) for params in groups], kind(DEVICE, 1000.0, growth_interval=2), []
    for factors in FACTORS:
        for params, optimizer, factor in zip(groups, optimizers, factors, strict=True):
            optimizer.zero_grad()
            scaler.scale(sum((param**2).sum() for param in params) * factor).backward()
            if before_step:
                before_step(scaler, optimizer, params)
            scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return groups, [optimizer.state_dict()["state"] for optimizer in optimizers], scales, scaler.state_dict()


def unscale(scaler, optimizer, params):
    scaler.unscale_(optimizer)


def unscale_and_clip(scaler, optimizer, params):
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(params, 2.0)


@some_optimizers
@either_scaler
@pytest.mark.parametrize("flags", [*PATHS.values(), {"fused": True}], ids=str)
@pytest.mark.parametrize("before_step", [None, unscale])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 2.0}, {"max_grad_norm": 2.0, "nonfinite": "raise"}], ids=str)
def test_training_and_scales_are_pytorchs(case, kind, flags, before_step, options):
    ours = train(kind, lambda params: case.ours(params, **flags, **options), before_step)
    theirs = train(torch.amp.GradScaler, case.theirs, unscale_and_clip if options else None)
    torch.testing.assert_close(ours[:2], theirs[:2], check_device=False)
    assert ours[2:] == theirs[2:]


@some_optimizers
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.cpu
def test_our_scaler_drives_pytorchs_optimizers(case, fused):
    def make(params):
        return case.theirs(params, fused=fused, **({"momentum": 0} if case is SGD else {}))

    torch.testing.assert_close(train(fusestep.GradScaler, make), train(torch.amp.GradScaler, make), rtol=0, atol=0)


@some_optimizers
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_our_scaler_makes_no_pass_of_its_own(case, max_grad_norm, monkeypatch, ran):
    monkeypatch.delattr(torch, "_amp_foreach_non_finite_check_and_unscale_")
    optimizer, scaler = case.ours(parameters(20, 5), max_grad_norm=max_grad_norm), started_scaler()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # it wraps `step`
    for _ in range(2):
        scaler.step(optimizer)
        scaler.update()
    assert ran == {"kernel norm": 4, "kernel": 4}
    assert not {"grad_scale", "found_inf"} & vars(optimizer).keys()


@either_scaler
@every_path
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.to_sparse], ids=["dense", "sparse"])
def test_gradients_and_norm_are_left_unscaled_and_unclipped(kind, path, fused, form):
    param = with_grad(form(torch.tensor([3.0, 4.0]) * 1024))
    optimizer = optim.SGD([{"params": [param], "fused": None, **PATHS[path]}], lr=1, max_grad_norm=1, fused=fused)
    started_scaler(kind).step(optimizer)
    assert param.grad.to_dense().tolist() == [3, 4]
    assert optimizer.grad_norm == 5
    torch.testing.assert_close(param, torch.tensor([-0.6, -0.8]))


def test_a_shared_gradient_is_unscaled_once():
    grad = torch.full((3,), 1024.0)
    params = [with_grad(grad), with_grad(grad)]
    started_scaler().step(optim.SGD(params, lr=1))
    assert [tensor.tolist() for tensor in (*params, grad)] == [[-1] * 3, [-1] * 3, [1] * 3]


@pytest.mark.parametrize(
    "make", [torch.zeros, lambda n, dtype: torch.zeros(2 * n, dtype=dtype)[::2]], ids=["kernel", "gaps"]
)
def test_a_float16_gradient_is_used_before_unscaling_rounds_it_away(make):
    param = make(4, dtype=torch.float16)
    param.grad = torch.full_like(param, 2**-14)
    started_scaler(scale=2.0**16).step(optim.SGD([param], lr=2**20))
    assert param.tolist() == [-(2**-10)] * 4


def test_large_finite_gradients_do_not_lower_the_scale():
    optimizer, scaler = optim.SGD([with_grad(torch.full((64,), 3e38))], max_grad_norm=1), started_scaler(scale=1.0)
    scaler.step(optimizer)
    scaler.update()
    assert not optimizer.step_skipped
    assert scaler.get_scale() == 1


@pytest.mark.parametrize("before_step", [None, unscale])
@pytest.mark.parametrize("fused", [None, True])
def test_step_skipped_is_current(before_step, fused):
    params = parameters(5)
    optimizer, scaler = ADAM.ours(params, fused=fused, max_grad_norm=1), started_scaler()
    for value in (math.inf, 1, math.nan, 1):
        params[0].grad.fill_(value)
        before = snapshot(optimizer)
        if before_step:
            before_step(scaler, optimizer, params)
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.step_skipped == (value != 1) == (snapshot(optimizer) == before)
        assert optimizer.grad_norm.isfinite() == (value == 1)


@pytest.mark.parametrize("watcher", ["pre-hook", "post-hook", "global hook", "subclass", "wrapper", "marked wrapper"])
def test_code_around_the_step_sees_unscaled_gradients_and_no_overflow(watcher, request):
    param, seen = with_grad(torch.zeros(1)), []

    def look(*_):
        seen.append(param.grad.item())

    class Watching(optim.SGD):
        def step(self):
            look()
            super().step()

    optimizer, scaler = (Watching if watcher == "subclass" else optim.SGD)([param], lr=1), started_scaler()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    hooks = {
        "pre-hook": optimizer.register_step_pre_hook,
        "post-hook": optimizer.register_step_post_hook,
        "global hook": register_optimizer_step_pre_hook,
    }
    if watcher in hooks:
        request.addfinalizer(hooks[watcher](look).remove)
    elif watcher != "subclass":
        inner = optimizer.step
        optimizer.step = lambda: (look(), inner())
        if watcher == "marked wrapper":
            functools.update_wrapper(optimizer.step, inner)
    for value in (1024, math.inf):
        param.grad.fill_(value)
        scaler.step(optimizer)
        scaler.update()
    assert (seen, param.item(), scaler.get_scale()) == ([1], -1, 512)


@pytest.mark.parametrize("before_step", [None, unscale])
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(("own", "given"), [(1.0, math.nan), (math.inf, 1.0)])
def test_an_overflow_in_the_gradients_or_in_a_given_norm_is_a_skip(before_step, fused, own, given):
    param = with_grad(torch.tensor([own]))
    optimizer, scaler = optim.SGD([param], max_grad_norm=1, fused=fused), started_scaler()
    if before_step:
        before_step(scaler, optimizer, [param])
    scaler.step(optimizer, grad_norm=given)
    scaler.update()
    assert (param.item(), scaler.get_scale()) == (0, 512)


def test_unusual_scales():
    param = with_grad(torch.tensor([4096.0]))
    optimizer = optim.SGD([param], lr=1, max_grad_norm=math.inf, norm_type=0)
    optimizer.grad_scale = 2  # a user's own factor, which PyTorch's scaler honours too
    started_scaler().step(optimizer)
    assert (param.item(), optimizer.grad_norm) == (-2, 1)  # order 0 counts tensors, whatever their scale
    param.grad.fill_(math.nan)
    started_scaler(scale=0.0).step(optimizer)
    assert optimizer.step_skipped


def test_only_the_gradient_that_is_off_the_kernel_gets_a_pass_of_its_own(ran):
    params = [*parameters(4, 4), with_grad(torch.full((2, 3), 1024.0).T)]
    started_scaler().step(optim.SGD(params))
    assert params[2].grad.eq(1).all()
    assert ran == {"kernel norm": 3, "kernel": 3, off_kernels("foreach"): 1}


def test_a_given_norm_passes_through():
    optimizer, scaler = optim.SGD([with_grad(torch.tensor([1024.0]))], lr=1, max_grad_norm=1), started_scaler()
    scaler.step(optimizer, grad_norm=torch.tensor(4.0))
    scaler.update()
    scaler.step(optimizer, grad_norm=torch.tensor(math.inf))
    scaler.update()
    assert optimizer.param_groups[0]["params"][0].item() == pytest.approx(-0.25)
    assert scaler.get_scale() == 512


def test_interface_and_misuse_are_pytorchs():
    assert inspect.signature(fusestep.GradScaler) == inspect.signature(torch.amp.GradScaler)
    optimizer, scaler = SGD.ours(parameters(3)), started_scaler()
    with pytest.raises(AssertionError, match="_scale is None"):
        fusestep.GradScaler(DEVICE).step(optimizer)
    with pytest.raises(RuntimeError, match="Closure use"):
        scaler.step(optimizer, closure=lambda: None)
    scaler.step(optimizer)
    for again in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match=r"step\(\)"):
            again(optimizer)
    scaler.update()
    theirs = torch.amp.GradScaler(DEVICE)
    theirs.load_state_dict(copy.deepcopy(scaler).state_dict())
    assert theirs.state_dict() == scaler.state_dict()
    assert fusestep.GradScaler(DEVICE, enabled=False).step(optimizer, lambda: 7) == 7


def test_a_refused_step_leaves_scaler_and_optimizer_ready():
    param = with_grad(torch.tensor([1024.0]))
    optimizer, scaler = optim.SGD([param], lr=1), started_scaler()
    optimizer.max_grad_norm = 0
    with pytest.raises(ValueError, match="max_grad_norm"):
        scaler.step(optimizer)
    optimizer.max_grad_norm = None
    scaler.step(optimizer)
    assert param.item() == -1


def test_a_closure_sees_unscaled_gradients():
    param = with_grad(torch.tensor([1024.0]))
    assert started_scaler().step(optim.SGD([param]), lambda: param.grad.item()) == 1


def test_a_disabled_scaler_serves_the_usual_loop(ran):
    (param,) = parameters(3)
    optimizer, scaler = fusestep.optim.SGD([param], lr=1), fusestep.GradScaler(enabled=False)
    expected = param.detach() - param.grad
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(param, expected)
    assert ran == {"kernel": 1}


class Forwarding:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        return getattr(self.optimizer, name)


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("way", ["plain", "unscaled", "wrapped", "converted", "compiled"])
def test_a_step_that_pytorchs_scaler_skips_is_reported(way):
    param, scaler, seen = with_grad(torch.ones(4)), started_scaler(torch.amp.GradScaler), []
    if way == "converted":
        optimizer = fusestep.convert(torch.optim.SGD([param]), max_grad_norm=10.0)
    else:
        optimizer = fusestep.optim.SGD([param], max_grad_norm=10.0)
    optimizer.register_step_pre_hook(lambda *_: seen.append(bool(optimizer.step_skipped)))
    step = torch.compile(lambda own: scaler.step(own), backend="eager") if way == "compiled" else scaler.step
    for value in (1.0, 2.0, math.inf, math.nan, 3.0, math.inf):
        param.grad = torch.full((4,), value * scaler.get_scale())
        if way == "unscaled":
            scaler.unscale_(optimizer)
        step(Forwarding(optimizer) if way == "wrapped" else optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert not hasattr(optimizer, "_step_supports_amp_scaling")  # Lightning would refuse to clip
        expected = (False, 2 * value) if math.isfinite(value) else (True, math.inf)
        assert (optimizer.step_skipped.item(), optimizer.grad_norm.item()) == expected
    assert seen == [False, False, True]  # before a step, they describe the last one
    optimizer.step()
    assert not optimizer.step_skipped
