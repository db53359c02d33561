"""What code written for `torch.optim` expects of an optimizer."""

import copy
import importlib
import inspect
import pickle
import runpy
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import (
    ADAGRAD,
    ADAM,
    LION,
    PATHS,
    SGD,
    TYPICAL,
    Trio,
    bits,
    every_optimizer,
    every_path,
    parameters,
    randomise_grads,
    snapshot,
)
from torch._subclasses import FakeTensorMode
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import fusestep
from fusestep import optim


def signature(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def keywords(**defaults):
    return [(name, inspect.Parameter.KEYWORD_ONLY, default) for name, default in defaults.items()]


@pytest.mark.parametrize("case", [case for case in TYPICAL if case is not LION], ids=lambda case: case.name)
def test_signatures_and_groups_are_pytorchs(case):
    ours, theirs = getattr(optim, case.name), getattr(torch.optim, case.name)
    assert issubclass(ours, theirs)
    assert signature(ours) == signature(theirs) + keywords(
        max_grad_norm=None, norm_type=2, nonfinite="propagate", precision="auto", state_bits="auto", lazy=False
    ) + keywords(offload=False)
    assert signature(ours.step) == signature(theirs.step) + keywords(grad_norm=None)
    assert ours(parameters(1)).state_dict()["param_groups"] == theirs(parameters(1)).state_dict()["param_groups"]


@pytest.mark.parametrize("name", ["adagrad", "adam", "adamw", "sgd"])
def test_functional_signatures_are_pytorchs(name):
    functional = getattr(importlib.import_module(f"torch.optim.{name}"), name)
    assert signature(getattr(optim.functional, name)) == signature(functional)


@pytest.mark.parametrize("name", ["clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_"])
def test_clipping_signatures_are_pytorchs(name):
    ours, theirs = signature(getattr(fusestep, name)), signature(getattr(torch.nn.utils, name))
    newer = [("dtype", inspect.Parameter.POSITIONAL_OR_KEYWORD, None)] if name == "get_total_norm" else []
    assert ours in (theirs, theirs + newer)  # older versions of PyTorch lack `dtype`


def test_the_rest_of_torch_optim_is_there():
    from fusestep.optim.lr_scheduler import StepLR

    assert StepLR is lr_scheduler.StepLR
    theirs = {name for name in torch.optim.__all__ if getattr(optim, name) is getattr(torch.optim, name)}
    assert set(torch.optim.__all__) - theirs - {"functional"} == {
        "SparseAdam",
        "Adafactor",
        "Muon",
        "swa_utils",
        *(c.name for c in TYPICAL),
    } - {"Lion"}
    with pytest.raises(AttributeError):
        optim.Nonesuch  # noqa: B018
    assert set(torch.optim.__all__) <= set(optim.__all__)


def test_the_rest_of_a_newer_pytorchs_functional_forms_is_there(monkeypatch):
    theirs = getattr(torch.optim, "functional", SimpleNamespace(__all__=["rmsprop", "sgd"], rmsprop=print, sgd=print))
    monkeypatch.setattr(torch.optim, "functional", theirs, raising=False)
    ours = runpy.run_path(optim.functional.__file__)
    assert set(theirs.__all__) <= set(ours["__all__"])
    assert ours["rmsprop"] is theirs.rmsprop
    assert ours["sgd"] is not theirs.sgd


@pytest.mark.parametrize(
    ("fused", "foreach", "path"),
    [
        (None, None, "kernel"),
        (True, None, "kernel"),
        (None, True, "kernel"),
        (True, False, "kernel"),
        (False, None, "foreach"),
        (False, True, "foreach"),
        (None, False, "loop"),
        (False, False, "loop"),
    ],
)
@every_optimizer
def test_a_groups_flags_choose_its_path(case, fused, foreach, path, ran):
    case.ours([{"params": parameters(3), "fused": fused, "foreach": foreach}], foreach=False).step()
    assert ran == {path: 1}


@every_optimizer
def test_a_closure_runs_first_with_gradients_enabled(case):
    param = torch.ones(3, requires_grad=True)

    def closure():
        (param * param).sum().backward()
        return "loss"

    with torch.no_grad():
        assert case.ours([param]).step(closure) == "loss"
        assert not torch.is_grad_enabled()
    assert (param != 1).all()


@pytest.mark.parametrize("overridden", [False, True])
def test_hooks_run_once_each_and_in_order(overridden):
    class Overriding(optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    calls = []
    optimizer = (Overriding if overridden else optim.SGD)(parameters(3))
    with (
        register_optimizer_step_pre_hook(lambda *_: calls.append("global pre")),
        optimizer.register_step_pre_hook(lambda *_: calls.append("pre")),
        optimizer.register_step_post_hook(lambda *_: calls.append("post")),
        register_optimizer_step_post_hook(lambda *_: calls.append("global post")),
    ):
        optimizer.step(lambda: calls.append("step"))
    optimizer.step()
    assert calls == ["global pre", "pre", "step", "post", "global post"]


@every_optimizer
@pytest.mark.parametrize("kind", ["pre", "post", "global pre", "global post"])
def test_any_one_hook_is_enough_to_be_called(case, kind):
    optimizer, calls = case.ours(parameters(3)), []
    register = {
        "pre": optimizer.register_step_pre_hook,
        "post": optimizer.register_step_post_hook,
        "global pre": register_optimizer_step_pre_hook,
        "global post": register_optimizer_step_post_hook,
    }[kind]
    with register(lambda *call: calls.append(call)):
        optimizer.step(closure=None)
    assert calls == [(optimizer, (optimizer,), {"closure": None})]


def test_a_pre_hook_may_replace_the_arguments():
    optimizer = SGD.ours(parameters(3))
    optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": lambda: 5}))
    assert optimizer.step() == 5


@every_optimizer
def test_the_profiler_sees_pytorchs_ranges(case, ran):
    optimizer = case.ours(parameters(3))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profiler:
        optimizer.step()
        optimizer.zero_grad()
    ranges = [event.name for event in profiler.events() if event.name.startswith("Optimizer.")]
    assert ranges == [f"Optimizer.step#{case.name}.step", f"Optimizer.zero_grad#{case.name}.zero_grad"]
    assert ran == {"kernel": 1}


def has_momentum(optimizer):
    return "betas" in optimizer.defaults or "momentum" in optimizer.defaults


SCHEDULERS = {
    "LambdaLR": lambda o: [lambda epoch: epoch / 3],
    "MultiplicativeLR": lambda o: [lambda epoch: 0.9],
    "StepLR": lambda o: [2],
    "MultiStepLR": lambda o: [[1, 3]],
    "ConstantLR": lambda o: [0.5, 2],
    "LinearLR": lambda o: [],
    "ExponentialLR": lambda o: [0.8],
    "PolynomialLR": lambda o: [4],
    "CosineAnnealingLR": lambda o: [4],
    "CosineAnnealingWarmRestarts": lambda o: [2],
    "CyclicLR": lambda o: [0.01, 0.1, 2, None, "triangular", 1.0, None, "cycle", has_momentum(o)],
    "OneCycleLR": lambda o: [0.1, 8, None, None, 0.3, "cos", has_momentum(o)],
    "ReduceLROnPlateau": lambda o: ["min", 0.5, 0],
    "SequentialLR": lambda o: [[lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [2]],
    "ChainedScheduler": lambda o: [[lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]],
}


def test_no_scheduler_is_left_out():
    assert set(SCHEDULERS) == set(lr_scheduler.__all__) - {"LRScheduler"}


@every_optimizer
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.filterwarnings("error")
def test_schedulers(case, name, ran):
    trio = Trio(case, parameters(20))
    schedulers = [
        getattr(lr_scheduler, name)(*[optimizer] * (name != "ChainedScheduler"), *SCHEDULERS[name](optimizer))
        for optimizer in trio.optimizers
    ]
    for _ in range(5):
        trio.train(1)
        for scheduler in schedulers:
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
    assert ran == {"kernel": 5}


@every_path
@pytest.mark.parametrize("lr", [1, np.float32(1), np.array(1.0), torch.ones(1, 1), torch.tensor(1), np.int64(1)])
def test_a_learning_rate_may_be_any_kind_of_number(lr, path):
    param = torch.zeros(3)
    param.grad = torch.ones(3)
    optim.SGD([param], lr=lr, **PATHS[path]).step()
    assert param.tolist() == [-1] * 3


@pytest.mark.parametrize("lr", [np.array(1.0), torch.tensor(1.0)], ids=type)
def test_a_learning_rate_may_change_in_place(lr):
    param = torch.zeros(1)
    param.grad = torch.ones(1)
    optimizer = optim.SGD([param], lr=lr)
    optimizer.step()
    lr *= -3  # in a group, a negative rate is a way to ascend
    optimizer.step()
    assert param.item() == 2


@every_optimizer
@every_path
def test_add_param_group(case, path, ran):
    results = []
    for is_ours in (True, False):
        torch.manual_seed(0)
        first, second = parameters(9, 20)
        late, grad, second.grad = {"params": [second], "lr": 0.3}, second.grad, None
        optimizer = case.ours([first], **PATHS[path]) if is_ours else case.theirs([{"params": [first]}, late])
        optimizer.step()
        if is_ours:
            optimizer.add_param_group(late)
        second.grad = grad
        optimizer.step()
        optimizer.step()
        results.append([first, second])
    torch.testing.assert_close(*results)
    assert ran == {path: 5}


def test_a_parameter_cannot_join_a_second_group():
    params = parameters(1, 1, 1)
    with pytest.raises(ValueError, match="more than one parameter group"):
        SGD.ours([{"params": [param]} for param in [*params, params[1]]])
    optimizer = SGD.ours([{"params": [param]} for param in params])
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": params[2]})
    assert len(optimizer.param_groups) == 3
    optimizer.add_param_group(optimizer.param_groups.pop(1))


def test_constructing_and_loading_look_at_each_parameter_a_fixed_number_of_times(monkeypatch):
    class Place(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            looks.append(self)
            return int(self) == int(other)

    monkeypatch.setattr(torch.Tensor, "__hash__", lambda tensor: looks.append(0) or id(tensor))
    totals = []
    for count in (100, 1000):
        looks = []
        optimizer = ADAM.ours([{"params": [param]} for param in parameters(*[1] * count)])
        optimizer.step()
        checkpoint = optimizer.state_dict()
        for group in checkpoint["param_groups"]:
            group["params"] = list(map(Place, group["params"]))
        optimizer.load_state_dict(checkpoint)
        totals.append(len(looks))
    assert totals[1] <= 10.5 * totals[0]


@every_optimizer
@every_path
def test_groups_and_state_may_be_replaced_whole(case, path):
    trio = Trio(case, parameters(20, 9, 5), **PATHS[path])
    trio.train(1)
    for optimizer in trio.optimizers:
        (group,) = optimizer.param_groups
        first, _, last = group["params"]
        optimizer.param_groups = [group | {"params": (last,), "lr": 0.5}, group | {"params": [first]}]
        optimizer.state = OrderedDict(reversed(optimizer.state.items()))
        for state in optimizer.state.values():
            if "step" in state:
                state["step"] = torch.tensor(7)
    before = bits(trio.params[1])
    randomise_grads(trio.params)
    for copies, peer in zip(trio.copies, trio.peers, strict=True):
        for twin, param in zip(copies, trio.params, strict=True):
            twin.grad = param.grad.to(twin.dtype)
        peer.step()
    trio.ours.step()
    torch.testing.assert_close(trio.params, trio.copies[0])
    assert bits(trio.params[1]) == before


@every_optimizer
def test_a_subclass_may_add_arguments_state_and_a_step(case, ran):
    class Counting(getattr(optim, case.name)):
        def __init__(self, params, label, **options):
            super().__init__(params, **options)
            self.label = label

        def step(self, closure=None):
            for param in self.param_groups[0]["params"]:
                self.state[param]["seen"] = self.state[param].get("seen", 0) + 1
            return super().step(closure)

    params = parameters(20)
    twins = copy.deepcopy(params)
    optimizer, peer = Counting(params, "mine", **case.options), case.theirs(twins)
    for _ in range(2):
        optimizer.step()
        peer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(params, twins)
    assert optimizer.state[params[0]]["seen"] == 2
    assert ran == {"kernel": 2}


@every_optimizer
@every_path
def test_fake_tensors(case, path, ran):
    with FakeTensorMode():
        model = torch.nn.Linear(3, 2)
        optimizer = case.ours(model.parameters(), max_grad_norm=1, nonfinite="skip", **PATHS[path])
        for _ in range(2):
            model(torch.ones(3)).sum().backward()
            assert fusestep.clip_grad_norm_(model.parameters(), 1).shape == ()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert all(value.shape in ((), (2, 3)) for value in optimizer.state[model.weight].values())
    assert ran
    assert not ran.keys() & {"kernel", "kernel norm"}


def test_adagrad_uses_each_groups_initial_value():
    params = parameters(2, 2, 2)
    optimizer = ADAGRAD.ours([{"params": params[0]}, {"params": params[1], "initial_accumulator_value": 2}])
    optimizer.add_param_group({"params": params[2], "initial_accumulator_value": 3})
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert [optimizer.state[param]["sum"].tolist() for param in params] == [[0.5, 0.5], [2, 2], [3, 3]]


@every_optimizer
def test_named_parameters(case):
    optimizer = case.ours(torch.nn.Linear(2, 2).named_parameters())
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]


def test_a_parameter_without_a_gradient_gets_no_entry_in_the_state():
    optimizer = ADAM.ours([torch.ones(3, requires_grad=True)])
    optimizer.step()
    assert not optimizer.state


def test_unknown_state_is_kept():
    (param,) = parameters(3)
    optimizer = ADAM.ours([param])
    optimizer.state[param]["mine"] = 1
    optimizer.step()
    assert optimizer.state[param]["mine"] == optimizer.state[param]["step"] == 1


@every_optimizer
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_duplicate_goes_on_alike(case, duplicate):
    original = case.ours(parameters(20))
    original.step()
    twin = duplicate(original)
    twin.param_groups[0]["params"][0].grad = original.param_groups[0]["params"][0].grad
    for optimizer in (original, twin):
        optimizer.step()
    assert snapshot(original) == snapshot(twin)


def test_capturable_keeps_the_step_count_and_a_tensor_rate_on_the_device(ran):
    param = torch.empty(4, device="meta")
    param.grad = torch.empty_like(param)
    optimizer = ADAM.ours([param], capturable=True)
    optimizer.param_groups[0]["lr"] = torch.empty((), device="meta")
    optimizer.step()  # reading a meta tensor on the host would raise
    assert optimizer.state[param]["step"].is_meta
    assert ran == {"interpreter": 1}


def test_a_step_inside_torch_compile_still_takes_kernels(ran):
    results = []
    for wrap in (lambda function: function, torch.compile(backend="eager")):
        torch.manual_seed(0)
        params = parameters(20)
        optimizer = ADAM.ours(params)

        def finish(params=params, optimizer=optimizer):
            fusestep.clip_grad_norm_(params, 0.5)
            optimizer.step()
            optimizer.zero_grad()

        wrap(finish)()
        results.append(bits(params[0]))
    assert results[0] == results[1]
    assert ran == {"kernel": 3, "kernel norm": 1}  # the compiler takes the clipping into its own graph
