"""`convert`, `patch` and `python -m fusestep run`, and the idioms of real training code."""

import copy
import inspect
import os
import pickle
import re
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


@pytest.mark.parametrize("extras", [{}, {"max_grad_norm": 2.0}], ids=str)
def test_a_subclass_that_leaves_the_step_alone_stays_itself(extras, ran):
    optimizer = convert(Preset(parameters(3)), **extras)
    optimizer.step()
    assert (optimizer.describe(), ran["kernel"]) == ("preset", 1)
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert isinstance(twin, Preset)
        assert getattr(twin, "max_grad_norm", None) == extras.get("max_grad_norm")
        assert snapshot(twin) == snapshot(optimizer)


def test_converting_again_changes_only_the_extras_given():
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


def with_attribute(params):
    optimizer = torch.optim.SGD(params)
    optimizer.max_grad_norm = [1.0, 2.0]
    return optimizer


@pytest.mark.parametrize(
    ("make", "extras", "message"),
    [
        (OwnStep, {}, "cannot convert OwnStep: it has its own step"),
        (torch.optim.LBFGS, {}, "cannot convert LBFGS"),
        (wrapped, {}, "other code has replaced its `step`"),
        (with_attribute, {}, "attribute max_grad_norm, which would change meaning"),
        (type("Limited", (torch.optim.SGD,), {"max_grad_norm": 5}), {}, "would change meaning"),
        (list, {}, "must be a torch.optim.Optimizer"),
        (torch.optim.SGD, {"lr": 1}, "but got lr"),
        (torch.optim.SGD, {"max_grad_norm": 0}, "max_grad_norm must be positive"),
        (torch.optim.SGD, {"precision": "half"}, "precision must be"),
        (lambda params: torch.optim.SGD([{"params": params, "momentum": -1}]), {}, "group 0, momentum must be"),
    ],
)
def test_refusals_change_nothing(make, extras, message):
    optimizer = make(parameters(3))
    before = type(optimizer), dict(getattr(optimizer, "__dict__", {}))
    with pytest.raises((TypeError, ValueError), match=message):
        convert(optimizer, **extras)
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
    owners = torch.nn.utils, torch.nn.utils.clip_grad, torch.optim.Adam, torch.optim.AdamW
    torch.optim.AdamW(parameters(1))
    torch.optim.Adam(parameters(1))  # PyTorch adds its hooks to a class when it is first used
    before, outer = [dict(vars(owner)) for owner in owners], patch()
    with pytest.raises(KeyError), patch() as inner:
        raise KeyError
    inner.undo()
    made = torch.optim.AdamW(parameters(1))
    assert torch.nn.utils.get_total_norm is fusestep.get_total_norm
    assert type(OwnStep(parameters(1))) is OwnStep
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


@pytest.mark.parametrize("as_module", [False, True])
def test_an_unchanged_script_runs_and_is_told_what_took_kernels(as_module, tmp_path):
    (tmp_path / "neighbour.py").write_text("CODE = 3")
    (tmp_path / "train.py").write_text("""
import sys, torch, neighbour
params = [torch.ones(2, requires_grad=True), torch.ones(4)[::2].requires_grad_()]
optimizer = torch.optim.Adam(params)
for _ in range(5):
    sum(params).sum().backward()
    optimizer.step()
print(__name__, sys.argv[1:])
sys.exit(neighbour.CODE)
""")
    script = ["-m", "train"] if as_module else [tmp_path / "train.py"]
    result = python("-m", "fusestep", "run", *script, "--help", "--", "-m", cwd=tmp_path if as_module else None)
    assert (result.returncode, result.stdout) == (3, "__main__ ['--help', '--', '-m']\n")
    assert result.stderr.endswith("fusestep: 5 of 5 steps and 5 of 10 tensor updates took kernels\n")


def test_a_rank_that_the_script_starts_is_patched_too(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['OWN'] = str(os.getpid())")
    (tmp_path / "train.py").write_text("""
import os, subprocess, sys, torch
assert os.path.isabs(__file__) and os.environ["OWN"] == str(os.getpid())
print(torch.nn.utils.clip_grad_norm_.__module__, flush=True)
if "LOCAL_RANK" not in os.environ:
    subprocess.run([sys.executable, __file__], env=os.environ | {"LOCAL_RANK": "1"}, check=True)
""")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = python("-m", "fusestep", "run", "train.py", cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
    assert result.stdout == "fusestep._ops.clipping\n" * 2, result.stderr


def test_a_script_that_is_not_there():
    assert re.search("error: there is no file nonesuch.py", python("-m", "fusestep", "run", "nonesuch.py").stderr)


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
    with pytest.raises(TypeError, match="If it wraps another optimizer, convert that one"):
        convert(outer)


class Private(torch.optim.Optimizer):
    """As Opacus is written: it borrows state and groups, changes gradients, and has its own `max_grad_norm`."""

    def __init__(self, inner):
        self.inner, self.max_grad_norm = inner, 1e-3
        self.state, self.param_groups, self.defaults = inner.state, inner.param_groups, inner.defaults
        inner.state, inner.param_groups = self.state, self.param_groups

    def step(self):
        for param in self.param_groups[0]["params"]:
            param.grad = param.grad + 1
        self.inner.step()


def test_a_wrapper_with_another_max_grad_norm_that_changes_gradients(ran):
    param = with_grad(torch.tensor([2048.0]))
    outer = Private(torch.optim.SGD([param], lr=1))
    convert(outer.inner)
    started_scaler().step(outer)
    assert (param.item(), ran) == (-3, {"kernel": 1})
    assert "not one of fusestep's" in fusestep.explain(outer)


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
