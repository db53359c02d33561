"""`convert`, `patch` and `python -m fusestep run`, and the idioms of real training code."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from support import (
    ADAM,
    ADAMW,
    LION,
    SGD,
    TYPICAL,
    bits,
    parameters,
    randomise_grads,
    snapshot,
    started_scaler,
    with_grad,
)

import fusestep
from fusestep import convert, optim, patch

pytorchs_optimizers = pytest.mark.parametrize("case", [c for c in TYPICAL if c is not LION], ids=lambda c: c.name)


@pytorchs_optimizers
@pytest.mark.filterwarnings("error")
def test_converting_in_a_run_keeps_state_groups_hooks_and_scheduler(case, ran):
    results = []
    for converts in (True, False):
        torch.manual_seed(0)
        params, calls = parameters(20, 5), []
        optimizer = case.theirs([{"params": params[:1], "lr": 0.05, "own": 7}, {"params": params[1:]}], foreach=None)
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        scheduler, state, groups = (
            torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7),
            optimizer.state,
            optimizer.param_groups,
        )
        for step in range(4):
            randomise_grads(params)
            if step == 2 and converts:
                assert convert(optimizer, max_grad_norm=1.0) is optimizer
                assert type(optimizer) is getattr(optim, case.name)
            elif step >= 2 and not converts:
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
            scheduler.step()
        assert optimizer.state is state
        assert optimizer.param_groups is groups
        results.append([params, optimizer.state_dict()["state"], calls, groups[0]["own"]])
    torch.testing.assert_close(*results)
    assert ran == {"kernel": 4, "kernel norm": 4}


@pytest.mark.filterwarnings("error")
def test_a_scheduler_made_before_the_first_step_does_not_warn_or_cost_a_pass(ran):
    optimizer = torch.optim.SGD(parameters(3))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    started_scaler().step(convert(optimizer))
    scheduler.step()
    assert ran == {"kernel": 1, "kernel norm": 1}


class Preset(torch.optim.Adamax):
    def __init__(self, params):
        super().__init__(params, lr=0.5)

    def describe(self):
        return "preset"


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 2.0}], ids=str)
def test_a_subclass_that_leaves_the_step_alone_stays_itself(options, ran):
    optimizer = convert(Preset(parameters(3)), **options)
    optimizer.step()
    assert (optimizer.describe(), ran["kernel"]) == ("preset", 1)
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert isinstance(twin, Preset)
        assert getattr(twin, "max_grad_norm", None) == options.get("max_grad_norm")
        assert snapshot(twin) == snapshot(optimizer)


def test_converting_again_changes_only_the_options_given():
    optimizer = convert(ADAM.ours(parameters(3), max_grad_norm=2), nonfinite="skip")
    assert (optimizer.max_grad_norm, optimizer.nonfinite) == (2, "skip")


class OwnStep(torch.optim.SGD):
    def step(self):
        super().step()


def wrapped(params):
    optimizer = torch.optim.SGD(params)
    inner = optimizer.step
    optimizer.step = lambda: inner()
    return optimizer


@pytest.mark.parametrize("owner", ["object", "class"])
def test_an_attribute_with_the_name_of_an_option_keeps_its_meaning(owner):
    kind = type("Limited", (torch.optim.SGD,), {"max_grad_norm": 5} if owner == "class" else {})
    optimizer = kind([param := with_grad(torch.tensor([30.0]))], lr=1)
    vars(optimizer).update({"max_grad_norm": 5} if owner == "object" else {})
    convert(optimizer, max_grad_norm=2.0).step()
    assert (param.item(), optimizer.max_grad_norm) == (pytest.approx(-2), 5)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (wrapped, {"max_grad_norm": 1}, "cannot give torch.optim.sgd.SGD max_grad_norm: other code has replaced"),
        (OwnStep, {"lazy": True}, "lazy=True needs one of fusestep's own rules"),
        (lambda params: torch.optim.LBFGS(parameters(5000)), {"state_bits": 8}, "needs a step that can be recorded"),
        (list, {}, "must be a torch.optim.Optimizer"),
        (torch.optim.SGD, {"lr": 1}, "but got lr"),
        (torch.optim.SGD, {"max_grad_norm": 0}, "max_grad_norm must be positive"),
        (torch.optim.SGD, {"precision": "half"}, "precision must be"),
    ],
)
def test_refusals_change_nothing(make, options, message):
    optimizer = make(parameters(3))
    before = type(optimizer), dict(getattr(optimizer, "__dict__", {}))
    with pytest.raises((TypeError, ValueError), match=message):
        convert(optimizer, **options)
    assert (type(optimizer), getattr(optimizer, "__dict__", {})) == before


def test_a_step_that_was_kept_from_before_cannot_skip_the_clipping():
    optimizer = torch.optim.SGD(parameters(3))
    kept = optimizer.step
    convert(optimizer)
    kept()
    optimizer.max_grad_norm, before = 1.0, snapshot(optimizer)
    with pytest.raises(RuntimeError, match="would ignore max_grad_norm"):
        kept()
    assert snapshot(optimizer) == before


@pytorchs_optimizers
def test_under_patch_pytorchs_names_give_the_same_training_on_kernels(case, ran):
    imported_before, results = getattr(torch.optim, case.name), []
    signature = inspect.signature(imported_before)
    for handle in (patch, torch.enable_grad):
        with handle():
            torch.manual_seed(0)
            params = parameters(20)
            optimizer = imported_before(params, **case.options)
            assert isinstance(optimizer, getattr(optim, case.name)) == (handle is patch)
            assert getattr(torch.optim, case.name) is imported_before
            assert inspect.signature(imported_before) == signature
            norm = torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
        results.append([params, norm, optimizer.state_dict()["state"]])
    torch.testing.assert_close(*results)
    assert ran == {"kernel": 2, "kernel norm": 1}


def test_patches_nest_and_undo_whole():
    owners = torch.nn.utils, torch.nn.utils.clip_grad, torch.nn.Module, *torch.optim.AdamW.__mro__
    torch.optim.AdamW(parameters(1))
    torch.optim.Adam(parameters(1))  # PyTorch adds its hooks to a class when it is first used
    before, outer = [dict(vars(owner)) for owner in owners], patch()
    with pytest.raises(KeyError), patch() as inner:
        raise KeyError
    inner.undo()
    made = torch.optim.AdamW(parameters(1))
    assert torch.nn.utils.get_total_norm is fusestep.get_total_norm
    assert not isinstance(OwnStep(parameters(1)), optim.Base)
    assert type(optim.AdamW(parameters(1))) is optim.AdamW
    outer.undo()
    assert [dict(vars(owner)) for owner in owners] == before
    assert isinstance(copy.deepcopy(made), optim.AdamW)


@pytest.mark.filterwarnings("error")
def test_under_patch_a_scripts_own_max_grad_norm_clips_nothing():
    param = with_grad(torch.tensor([30.0]))
    with patch():
        optimizer = torch.optim.SGD([{"params": [param], "max_grad_norm": 5}], lr=1)
    assert getattr(optimizer, "max_grad_norm", 7) == 7
    optimizer.max_grad_norm, optimizer.precision = 1.0, "bf16"
    optimizer.step()
    assert (param.item(), optimizer.max_grad_norm) == (-30, 1)


def python(*args, **options):
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, **options)


def test_checkpoints_written_under_patch_load_without_fusestep(tmp_path):
    with patch():
        optimizer = torch.optim.AdamW(parameters(3))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        optimizer.step()
        torch.save([optimizer.state_dict(), optimizer, scheduler, torch.optim.AdamW], tmp_path / "saved")
    code = """
import sys, torch
sys.modules["fusestep"] = None
state, optimizer, scheduler, kind = torch.load("saved", weights_only=False)
assert type(optimizer) is kind is torch.optim.AdamW and scheduler.optimizer is optimizer
optimizer.load_state_dict(state)
(param,) = optimizer.state
param.grad = torch.ones(3)
optimizer.step()
assert optimizer.state[param]["step"] == 2
"""
    result = python("-c", code, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


# The idioms of real training code. Learning rates of odd types are in test_interface.py.


def test_nanogpt_finds_fused_in_the_signature():
    with patch():
        assert all(
            "fused" in inspect.signature(kind).parameters for kind in (torch.optim.AdamW, optim.AdamW, optim.Lion)
        )


def test_options_only_in_groups_beside_keys_of_ones_own(ran):
    results = []
    for kind in (optim.AdamW, torch.optim.AdamW):
        torch.manual_seed(0)
        params = parameters(9)
        optimizer = kind([{"params": params, "fused": True, "lr": 0, "betas": (0.5, 0.6), "param_group": "weight"}])
        for optimizer.param_groups[0]["lr"] in (0, 0.1):
            optimizer.step()
            optimizer.state[params[0]]["own"] = "kept"
        results.append(params)
        assert optimizer.state_dict()["state"][0]["own"] == "kept"
    torch.testing.assert_close(*results)
    assert ran == {"kernel": 2}


class Sharpness(torch.optim.Optimizer):
    """As SAM is written: it copies its keywords into groups that it shares with the optimizer inside."""

    def __init__(self, params, kind, **keywords):
        super().__init__(params, dict(rho=0.05, **keywords))
        self.inner = kind(self.param_groups, **keywords)
        self.param_groups = self.inner.param_groups
        self.defaults.update(self.inner.defaults)

    def step(self):
        self.inner.step()


@pytest.mark.filterwarnings("error")
def test_a_wrapper_that_shares_its_groups(ran):
    param = with_grad(torch.tensor([30.0]))
    outer = Sharpness([param], optim.SGD, lr=1, max_grad_norm=2.0)
    outer.param_groups[0]["lr"] = 0.5
    outer.step()
    assert param.item() == pytest.approx(-1)
    assert ran == {"kernel": 1, "kernel norm": 1}
    assert fusestep.explain(outer) == fusestep.explain(outer.inner)
    assert convert(outer, max_grad_norm=3.0).inner.max_grad_norm == 3 and type(outer) is Sharpness


def test_gradients_that_are_discarded_are_neither_measured_nor_applied():
    actor, critic = with_grad(torch.tensor([3.0])), with_grad(torch.tensor([4.0]))
    optimizer = ADAMW.ours([actor, critic], max_grad_norm=1)
    critic.grad, before = None, bits(critic)
    optimizer.step()
    assert (optimizer.grad_norm, bits(critic), len(optimizer.state)) == (3, before, 1)


def test_code_that_looks_classes_up_finds_them_under_patch():
    from torch.distributed.optim import as_functional_optim

    with patch():
        assert type(as_functional_optim(torch.optim.Adam, 0.1)).__name__ == "_FunctionalAdam"
    with pytest.raises(ValueError, match="does not have a functional counterpart"):
        as_functional_optim(optim.Adam, 0.1)


@pytorchs_optimizers
def test_under_patch_an_optimizers_type_is_found_among_pytorchs_classes(case):
    theirs = getattr(torch.optim, case.name)
    with patch():
        kind = type(theirs(parameters(1)))
    assert kind == theirs and theirs == kind and not kind != theirs  # noqa: SIM202
    assert kind in [torch.optim.LBFGS, theirs] and {theirs: 1}[kind] == 1
    assert kind not in [torch.optim.LBFGS, optim.Base, getattr(optim, case.name)]
    assert (kind.__module__, kind.__qualname__) == (theirs.__module__, theirs.__qualname__)
    assert pickle.loads(pickle.dumps(kind)) is theirs
    assert type("Subclass", (kind,), {}) not in {kind, theirs}


@pytest.mark.parametrize("engine", ["DeepSpeed", "FullyShardedDataParallel"])
def test_engines_that_show_a_step_only_a_part_must_do_the_clipping(engine, tmp_path):
    """DeepSpeed is stood in for by its module's name, and the older FSDP by the mark that it leaves."""
    params = parameters(3)
    names = {"__name__": "deepspeed.runtime.zero.stage_1_and_2" if engine == "DeepSpeed" else "script"}
    if engine != "DeepSpeed":
        from torch.distributed.fsdp._common_utils import _set_fsdp_flattened

        _set_fsdp_flattened(params[0])
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        exec("optimizer.step()", names | {"optimizer": SGD.ours(params)})
        exec("optimizer.step(grad_norm=2.0)", names | {"optimizer": SGD.ours(params, max_grad_norm=1)})
        with pytest.raises(RuntimeError, match=f"under {engine}, a step sees only a part"):
            exec("optimizer.step()", names | {"optimizer": SGD.ours(params, max_grad_norm=1)})
    finally:
        torch.distributed.destroy_process_group()
