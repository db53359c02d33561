"""The optimizers that follow another package's: its checkpoints, and every step option."""

import ast
import copy
import inspect
import math
import pickle

import pytest
import torch
from support import (
    ADAFACTOR,
    LAMB,
    PACKAGED_TYPICAL,
    PATHS,
    PRODIGY,
    SCHEDULE_FREE,
    bits,
    parameters,
    plain,
    randomise_grads,
    snapshot,
    started_scaler,
    with_grad,
)

import fusestep
from benchmarks.references import in_training, reference
from fusestep import optim

every_optimizer = pytest.mark.parametrize("case", PACKAGED_TYPICAL, ids=lambda case: case.name)
SHAPES = (5, 7), (6,), (2, 3, 2, 2)


def twins_of(params, dtype=None):
    return [plain(param, dtype).requires_grad_() for param in params]


def train(steps, *sides):
    """Steps optimizers on the same gradients."""
    for _ in range(steps):
        for twins in zip(*(side.param_groups[0]["params"] for side in sides), strict=True):
            grad = torch.randn_like(twins[0])
            for twin in twins:
                twin.grad = grad.to(twin.dtype, copy=True)
        for side in sides:
            side.step()


def everything(optimizer):
    return snapshot(optimizer), [float(optimizer.param_groups[0][key]) for key in optimizer._rule.group_slots]


@every_optimizer
def test_a_checkpoint_of_the_reference_continues(case, ran):
    theirs = parameters(*SHAPES, dtype=torch.float64)
    theirs[1].data.zero_()
    peer = in_training(reference(case.name)(theirs, **case.options))
    train(3, peer)
    optimizer = getattr(optim, case.name)(params := twins_of(theirs), lr=7.0, max_grad_norm=None)
    optimizer.load_state_dict(peer.state_dict())
    train(3, peer, optimizer)
    torch.testing.assert_close(params, theirs, rtol=1e-12, atol=1e-12)
    assert ran["kernel"] == 9


@every_optimizer
def test_the_arguments_have_the_references_defaults_and_an_editor_sees_them(case):
    kind = getattr(optim, case.name)
    ours, theirs = (inspect.signature(own).parameters for own in (kind, reference(case.name)))
    shared = ours.keys() & theirs.keys() - {"foreach"}
    assert {name: ours[name].default for name in shared} == {name: theirs[name].default for name in shared}
    assert theirs.keys() - ours.keys() <= {"kahan_sum", "triton", "gradient_release", "fsdp_in_use", "slice_p"}

    source = ast.parse(inspect.getsource(inspect.getmodule(kind.update_rule)))
    (declared,) = (node.args for node in ast.walk(source) if getattr(node, "name", "") == "__init__")
    names = [argument.arg for argument in (*declared.args[1:], *declared.kwonlyargs)]
    assert names == list(ours)[: len(names)]
    assert {own.name for own in kind._rule.hyperparameters} <= set(names)
    assert [own.arg for own in declared.args[1:]] == [n for n, p in ours.items() if p.kind is not p.KEYWORD_ONLY]


@every_optimizer
@pytest.mark.parametrize("options", [{}, {"precision": "full"}, {"precision": "stochastic", "state_bits": 8}], ids=str)
def test_a_checkpoint_and_a_pickle_continue_bit_for_bit(case, options):
    optimizer = case.ours(params := parameters((70, 61), 5, dtype=torch.bfloat16), **options)
    train(2, optimizer)
    loaded, unpickled = case.ours(twins_of(params), **options), pickle.loads(pickle.dumps(optimizer))
    loaded.load_state_dict(optimizer.state_dict())
    train(2, optimizer, loaded, unpickled)
    assert everything(optimizer) == everything(loaded) == everything(unpickled)


@pytest.mark.gpu
@every_optimizer
def test_scaling_clipping_and_skipping(case, ran):
    params = parameters((5, 7), 6)
    optimizer, peer = case.ours(params, max_grad_norm=0.5), case.ours(twins := twins_of(params))
    scaler = started_scaler()
    for is_bad in (True, False, True, False):
        for param, twin in zip(randomise_grads(params), twins, strict=True):
            twin.grad = param.grad / scaler.get_scale()
        params[1].grad[0] += math.inf if is_bad else 0
        before = everything(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert (everything(optimizer) == before) == is_bad
        if not is_bad:
            torch.nn.utils.clip_grad_norm_(twins, 0.5)
            peer.step()
    torch.testing.assert_close(params, twins)
    assert everything(optimizer)[1] == pytest.approx(everything(peer)[1], rel=1e-4)
    assert set(ran) == {"kernel", "kernel norm"}


@every_optimizer
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_full_precision_follows_float32(case, path, dtype):
    params = parameters(*SHAPES, dtype=dtype)
    twins = twins_of(params, torch.float32)
    train(4, case.ours(params, precision="full", **PATHS[path]), case.ours(twins))
    torch.testing.assert_close(params, [twin.to(dtype) for twin in twins], rtol=torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [ADAFACTOR, LAMB], ids=lambda case: case.name)
def test_every_sweep_reads_state_in_8_bits(case, ran):
    params = parameters((70, 61), 4100)
    twins, start = twins_of(params), twins_of(params)
    optimizer = case.ours(params, state_bits=8)
    train(3, optimizer, case.ours(twins))
    assert torch.uint8 in {value.dtype for value in optimizer.state_dict()["state"][1].values()}
    for param, twin, first in zip(params, twins, start, strict=True):
        assert (param - twin).norm() < 0.1 * (twin - first).norm()
    assert ran == {"kernel": 12}


@every_optimizer
def test_layouts_and_sparse_gradients_give_the_contiguous_result(case):
    base = torch.randn(4, 8)
    params = [torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), base[:, :3], *torch.randn(2, 6, 5).mT]
    twins, others = twins_of(params), bits(base[:, 3:])
    optimizer, peer = case.ours(params), case.ours(twins)
    for _ in range(3):
        for param, twin in zip(randomise_grads(params), twins, strict=True):
            twin.grad = plain(param.grad)
        params[2].grad = twins[2].grad if case in (ADAFACTOR, PRODIGY) else twins[2].grad.to_sparse(1)
        optimizer.step()
        peer.step()
    torch.testing.assert_close(params, twins, check_stride=False)
    assert bits(base[:, 3:]) == others


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_zero_gradient_gives_no_nan(case, dtype):
    params = [with_grad(torch.zeros(3, 4, dtype=dtype)), with_grad(torch.zeros(3, dtype=dtype))]
    optimizer = in_training(getattr(optim, case.name)(params, lr=0.1))
    optimizer.step()
    optimizer.step()
    assert all(param.eq(0).all() for param in params)


@pytest.mark.parametrize("case", [case for case in PACKAGED_TYPICAL if case is not PRODIGY], ids=lambda case: case.name)
def test_step_in_backward(case, monkeypatch):
    monkeypatch.setattr("fusestep._integrations.backward.buckets.CPU_BYTES", 1)
    params = parameters(*SHAPES)
    early, usual = case.ours(params), case.ours(twins := twins_of(params))
    for _ in range(3):
        early.zero_grad()
        usual.zero_grad()
        with fusestep.step_in_backward(early):
            sum(param.square().sum() for param in params).backward()
        sum(twin.square().sum() for twin in twins).backward()
        early.step()
        usual.step()
    assert everything(early) == everything(usual)


class SumsVectors(optim.Base):
    @staticmethod
    def update_rule(param, grad, state):
        return param - grad * (optim.rules.sum_over_tensors(grad.sum()) if param.ndim == 1 else 1)


def test_what_the_mathematics_forbids_is_refused():
    for optimizer in (PRODIGY.ours(parameters(3)), SumsVectors(parameters((2, 2), 3))):
        with pytest.raises(RuntimeError, match="sum over all tensors"), fusestep.step_in_backward(optimizer):
            pass
    with pytest.raises(RuntimeError, match="parameter 0: it is complex"):
        LAMB.ours(parameters(3, dtype=torch.complex64)).step()
    with pytest.raises(RuntimeError, match="parameter 0: its gradient is sparse"):
        PRODIGY.ours([with_grad(torch.ones(3, 2).to_sparse(1))]).step()


def test_state_of_the_wrong_shape_is_refused_by_name():
    optimizer = ADAFACTOR.ours(params := parameters((4, 4)))
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.state[params[0]]["row_var"] = saved["state"][0]["row_var"] = torch.ones(1, 4)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"parameter 0: its state 'row_var' must be real with shape \(4, 1\)"):
        optimizer.step()
    with pytest.raises(ValueError, match="'row_var' of parameter 0"):
        optimizer.load_state_dict(saved)
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("path", PATHS)
def test_adafactor_takes_small_bfloat16_gradients_at_their_size(path):
    narrow, single = (with_grad(torch.full((4, 4), 1e-4, dtype=dtype)) for dtype in (torch.bfloat16, torch.float32))
    optim.Adafactor([narrow, single], foreach=PATHS[path].get("foreach")).step()
    torch.testing.assert_close(narrow, single.bfloat16())
    assert single[0, 0] < 0


def test_lamb_clips_by_default_as_timms_does():
    params = parameters(*SHAPES, dtype=torch.float64)
    train(3, optim.Lamb(params, eps=0.1), reference("Lamb")(twins := twins_of(params), eps=0.1))
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-9)  # PyTorch's clipping adds 1e-6 to the norm


def test_ademamix_warms_up_as_its_reference_does():
    params, options = parameters(9, dtype=torch.float64), {"lr": 0.1, "t_alpha": 3, "t_beta3": 4}
    train(5, optim.AdEMAMix(params, **options), reference("AdEMAMix")(twins := twins_of(params), **options))
    torch.testing.assert_close(params, twins, rtol=1e-12, atol=1e-12)


def test_a_checkpoint_of_the_ademamix_that_bitsandbytes_exports_continues(ran):
    from bitsandbytes.optim import AdEMAMix, AdEMAMix8bit

    peer = AdEMAMix(theirs := parameters((64, 64), 5), lr=0.1, t_alpha=5, t_beta3=5)
    train(2, peer)
    optimizer = optim.AdEMAMix(params := twins_of(theirs))
    optimizer.load_state_dict(peer.state_dict())
    train(2, optimizer, peer)
    torch.testing.assert_close(params, theirs)
    assert ran == {"kernel": 4}
    train(1, quantized := AdEMAMix8bit(theirs, t_alpha=5))
    with pytest.raises(ValueError, match="bitsandbytes' 8-bit state"):
        optimizer.load_state_dict(quantized.state_dict())


def test_state_that_only_optimi_reads_is_not_kept():
    params = parameters(5, dtype=torch.bfloat16)
    train(1, peer := reference("StableAdamW")(params, lr=0.1, kahan_sum=True))
    optimizer = optim.StableAdamW(params, lr=0.1)
    optimizer.load_state_dict(peer.state_dict())
    assert optimizer.state[params[0]].keys() == {"exp_avg", "exp_avg_sq"} < peer.state[params[0]].keys()


@pytest.mark.parametrize("case", [ADAFACTOR, PRODIGY, SCHEDULE_FREE], ids=lambda case: case.name)
def test_autograd_follows_sums_and_state_in_the_groups(case):
    start, mean = torch.randn(2, 2, 3, dtype=torch.float64)

    def weights_after(grads, lr):
        optimizer = case.ours([param := start.clone()])
        optimizer.param_groups[0].update(differentiable=True, lr=lr)
        for grad in grads:
            param.grad = grad
            optimizer.step()
        return param

    grads, lr = mean + 0.1 * torch.randn(4, 2, 3, dtype=torch.float64), torch.tensor(0.4, dtype=torch.float64)
    assert torch.autograd.gradcheck(weights_after, (grads.requires_grad_(), lr.requires_grad_()), fast_mode=True)


def test_prodigy_finds_the_references_rate_on_a_real_problem():
    found = []
    for kind in (optim.Prodigy, reference("Prodigy")):
        params = [torch.zeros(4, dtype=torch.float64, requires_grad=True) for _ in range(3)]
        optimizer = kind([{"params": params[:2]}, {"params": params[2:], "lr": 0.0}])
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 3, 1))
        for _ in range(40):
            optimizer.zero_grad()
            (torch.cat(params) - torch.arange(12)).square().sum().backward()
            optimizer.step()
            schedule.step()
        found.append((params, [(group["d"], group["k"]) for group in optimizer.param_groups]))
    torch.testing.assert_close(*found, rtol=1e-9, atol=0)
    assert found[0][1][0][0] > 0.1


def test_schedule_free_moves_between_its_two_sets_of_weights():
    params = parameters(*SHAPES, dtype=torch.float64)
    optimizer = optim.AdamWScheduleFree(params)
    with pytest.raises(RuntimeError, match=r"call optimizer.train\(\)"):
        optimizer.step()
    sides = optimizer, reference("AdamWScheduleFree")(twins := twins_of(params))
    for mode in ("train", "eval", "eval", "train"):
        for side in sides:
            getattr(side, mode)()
        train(3 * (mode == "train"), *sides)
        torch.testing.assert_close(params, twins, rtol=1e-12, atol=1e-12)


def test_schedule_free_keeps_full_precision_through_an_evaluation():
    params = parameters(500, dtype=torch.bfloat16)
    optimizer = SCHEDULE_FREE.ours(params, precision="full")
    train(3, optimizer)
    before = plain(params[0])
    optimizer.eval()
    assert (params[0] != before).sum() > 100
    optimizer.train()
    assert (params[0] != before).sum() <= 1  # a float32 rounding may cross a tie


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"warmup_init": True, "beta1": 0.5, "weight_decay": 0.1},
        {"lr": 0.1, "relative_step": False, "scale_parameter": False, "clip_threshold": 0.5},
    ],
    ids=str,
)
def test_transformers_adafactor_converts_in_the_middle_of_a_run_and_back(options, ran):
    from transformers import Adafactor

    params = parameters(*SHAPES, (), dtype=torch.float64)
    optimizer, peer = Adafactor(params, **options), Adafactor(twins := twins_of(params), **options)
    train(2, optimizer, peer)
    train(3, fusestep.convert(optimizer), peer)
    stock = Adafactor(params)
    stock.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(1, stock, peer)
    torch.testing.assert_close(params, twins, rtol=1e-12, atol=1e-12)
    assert ran == {"kernel": 12}
    assert isinstance(pickle.loads(pickle.dumps(optimizer)), Adafactor)


def test_pytorchs_adafactor_is_converted_and_patched(ran):
    with fusestep.patch():
        patched = torch.optim.Adafactor(parameters((3, 4)))
    patched.step()
    fusestep.convert(torch.optim.Adafactor(parameters((3, 4)))).step()
    assert ran == {"kernel": 2}
