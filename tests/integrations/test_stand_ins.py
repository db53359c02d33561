"""Each class and function that replaces one of PyTorch's, beside it: all public methods and options.

A scenario runs once with each library. The two must return the same, or raise the same type of error. A public method
that a newer PyTorch adds has no scenario, and fails a test here.
"""

import copy
import importlib
import inspect
import itertools
import math
import pickle
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from support import parameters, params_of, randomise_grads
from torch import nn

import fusestep
from fusestep import optim
from fusestep._integrations.counterparts import COUNTERPARTS
from fusestep.optim import _newton_schulz

NAMES = [kind.__name__ for kind in COUNTERPARTS]


def outcome(scenario, *args):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            result = scenario(*args)
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            result = type(error)
    return result, [str(warning.message) for warning in caught if warning.category is UserWarning]


def assert_alike(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_alike([ours[key] for key in theirs], list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        assert isinstance(ours, list | tuple), ours
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    elif isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    else:
        assert ours == theirs


def public_methods(kind):
    return {name for name, value in inspect.getmembers(kind, callable) if name[0] != "_" and name[0].islower()}


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager")


def pickled(value):
    return pickle.loads(pickle.dumps(value))


# Optimizers


def seen(optimizer):
    return params_of(optimizer), [param.grad for param in params_of(optimizer)], optimizer.state_dict()


def with_suitable_gradients(kind, params):
    for param in params if issubclass(kind, torch.optim.SparseAdam) else ():
        param.grad = param.grad.to_sparse()
    return params


def parameters_for(name):
    """An empty one and a number are among them, where PyTorch takes those."""
    shapes = {"Muon": [(5, 3), (1, 2)], "Adafactor": [(5, 3), 2, ()], "SparseAdam": [5, (2, 3)]}.get(name, [5, 0, ()])
    return with_suitable_gradients(getattr(torch.optim, name), parameters(*shapes))


@pytest.fixture
def muon_in_float32(monkeypatch):
    """Products in bfloat16 would leave two digits to compare."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor.clone())
    without_bfloat16 = SimpleNamespace(**vars(torch) | {"bfloat16": torch.float32})  # newer versions cast with to()
    monkeypatch.setattr(sys.modules["torch.optim._muon"], "torch", without_bfloat16)
    monkeypatch.setattr(_newton_schulz, "has_bfloat16", lambda device: False)


def stepped(optimizer):
    with_suitable_gradients(type(optimizer), randomise_grads(params_of(optimizer)))
    return optimizer.step(), seen(optimizer)


def stepped_with_another_group(optimizer):
    param = parameters((2, 3))[0]
    returned = optimizer.add_param_group({"params": param, "lr": 0.5})
    if type(optimizer) is torch.optim.Adagrad and torch.__version__ < "2.13":  # only its constructor makes state
        optimizer.state[param] = torch.optim.Adagrad([param]).state[param]
    return returned, stepped(optimizer)


def hooked(method):
    def scenario(optimizer):
        calls = []
        handle = getattr(optimizer, method)(lambda owner, *rest: calls.append([owner is optimizer, len(rest)]))
        for _ in range(2):
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
            handle.remove()
        assert len(calls) == 1
        return calls

    return scenario


def without_gradients(optimizer):
    optimizer.zero_grad()
    return optimizer.step(), seen(optimizer)


def with_an_empty_group(optimizer):
    optimizer.add_param_group({"params": []})
    optimizer.load_state_dict(optimizer.state_dict())
    return stepped(optimizer)


OPTIMIZER_SCENARIOS = {
    "step": stepped,
    "step with a closure": lambda opt: (opt.step(lambda: 7), opt.step(closure=torch.is_grad_enabled), opt.step(None)),
    "step without gradients": without_gradients,
    "step of a copy": lambda opt: (opt.step(), stepped(copy.deepcopy(opt)), seen(opt)),
    "step of a shallow copy": lambda opt: (opt.step(), stepped(copy.copy(opt)), seen(opt)),
    "step and zero_grad, compiled": lambda opt: (compiled(lambda: (opt.step(), opt.zero_grad()))(), seen(opt)),
    "step after pickling": lambda opt: (opt.step(), stepped(pickled(opt))),
    "zero_grad": lambda opt: (opt.zero_grad(), opt.zero_grad(False), seen(opt)),
    "zero_grad in place": lambda opt: (opt.zero_grad(set_to_none=False), seen(opt)),
    "add_param_group": stepped_with_another_group,
    "add_param_group of nothing": with_an_empty_group,
    "add_param_group twice": lambda opt: opt.add_param_group({"params": params_of(opt)}),
    "add_param_group of a set": lambda opt: opt.add_param_group({"params": set(parameters(1))}),
    "add_param_group of a list": lambda opt: opt.add_param_group(parameters(1)),
    "state_dict": lambda opt: (opt.state_dict(), repr(opt), opt.defaults),
    "load_state_dict": lambda opt: (opt.step(), opt.load_state_dict(pickled(opt.state_dict())), stepped(opt)),
    "load_state_dict before a step": lambda opt: (opt.load_state_dict(opt.state_dict()), stepped(opt)),
    "load_state_dict of other groups": lambda opt: opt.load_state_dict({"state": {}, "param_groups": []}),
    "profile_hook_step": lambda opt: opt.profile_hook_step(lambda owner: owner is opt)(opt),
    **{name: hooked(name) for name in public_methods(torch.optim.Optimizer) if name.startswith("register_")},
}


def patched(kind):
    def make(*args, **kwargs):
        with fusestep.patch():
            return kind(*args, **kwargs)

    return make


def makers(name):
    """PyTorch's, then each way to get fusestep's."""
    theirs = getattr(torch.optim, name)
    return theirs, getattr(optim, name), patched(theirs), lambda *args, **kw: fusestep.convert(theirs(*args, **kw))


@pytest.mark.parametrize("name", NAMES)
def test_an_optimizers_methods(name, muon_in_float32, ran):
    scenarios = OPTIMIZER_SCENARIOS | {"share_memory": lambda opt: (opt.share_memory(), stepped(opt))}
    methods = public_methods(getattr(torch.optim, name))
    assert methods <= {title.split()[0] for title in scenarios}
    for title, scenario in scenarios.items():
        if title.split()[0] in methods:
            theirs, *ours = (outcome(lambda m=make, s=scenario: s(m(parameters_for(name)))) for make in makers(name))
            assert_alike(ours, [theirs] * len(ours))
    assert set(ran) == {"kernel"}


@pytest.mark.parametrize("name", NAMES)
def test_each_argument_of_an_optimizer(name, muon_in_float32):
    """Flags are turned on and off, and numbers get another value, zero and a negative one."""
    signature = inspect.signature(getattr(torch.optim, name)).parameters
    for argument, default in ((key, parameter.default) for key, parameter in signature.items() if key != "params"):
        if argument in ("capturable", "differentiable"):  # test_interface.py and test_differentiable.py set them up
            continue
        if argument == "adjust_lr_fn":
            values = ["original", "match_rms_adamw", "neither"]
        elif argument == "ns_steps":
            values = [2, 0]
        elif (name, argument) == ("Muon", "eps"):  # which PyTorch lets be negative
            values = [100.0, 0]
        elif default is None or isinstance(default, bool):
            values = [False, True]
        elif isinstance(default, tuple):
            values = [tuple(factor * (x or 0.25) for x in default) for factor in (0.9, -1)]
        else:
            values = [default / 2 or 0.25, 0, -1.0]
        for value in values:

            def scenario(make, options={argument: value}):  # noqa: B006
                optimizer = make(parameters_for(name)[:1], **options)
                return [copy.deepcopy(stepped(optimizer)) for _ in range(2)]

            theirs, *ours = (outcome(scenario, make) for make in makers(name))
            assert_alike(ours, [theirs] * len(ours))


@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam", "adamw"])
@pytest.mark.parametrize("count", [0, 2])
def test_a_functional_form(name, count):
    def scenario(function, flags):
        values = {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "eps": 0.01, "momentum": 0.5, "dampening": 0.0}
        arguments = {}
        for key, parameter in inspect.signature(function).parameters.items():
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty:
                arguments[key] = [torch.ones(()) if key == "state_steps" else torch.rand(3) for _ in range(count)]
            elif parameter.default is parameter.empty:
                arguments[key] = values.get(key, False if parameter.annotation in (bool, "bool") else 0.1)
        if "max_exp_avg_sqs" in arguments and "amsgrad" not in flags:
            arguments["max_exp_avg_sqs"] = []
        return function(**arguments | flags), arguments

    theirs = getattr(importlib.import_module(f"torch.optim.{name}"), name)
    names = inspect.signature(theirs).parameters.keys()
    switches = names & {"foreach", "fused", "maximize", "amsgrad", "nesterov", "decoupled_weight_decay"}
    for flags in [{}, *({switch: True} for switch in sorted(switches))]:
        assert_alike(outcome(scenario, getattr(optim.functional, name), flags), outcome(scenario, theirs, flags))


# The scaler


def iterate(scaler, optimizer, unscales=False):
    results = []
    for factor in (1, math.inf, 1, 1, 1):
        optimizer.zero_grad()
        scaler.scale(sum(param.square().sum() for param in params_of(optimizer)) * factor).backward()
        results += [unscales and scaler.unscale_(optimizer), scaler.step(optimizer), scaler.update()]
        results += [scaler.get_scale()]
    return results, params_of(optimizer), scaler.state_dict()


def started(scaler):
    scaler.scale(torch.ones(()))
    return scaler


def setting(name, value):
    return lambda s, opt: (getattr(s, f"set_{name}")(value), getattr(s, f"get_{name}")(), iterate(s, opt))


SCALER_SCENARIOS = {
    "scale": lambda s, opt: (s.scale(torch.ones(2)), s.scale([torch.ones(1), (torch.ones(()),)]), s.scale([])),
    "scale of a number": lambda s, opt: s.scale(1.0),
    "step": iterate,
    "step in a compiled loop": lambda s, opt: compiled(iterate)(s, opt),
    "step before scale": lambda s, opt: s.step(opt),
    "step twice": lambda s, opt: (started(s).step(opt), s.step(opt)),
    "step with a closure": lambda s, opt: started(s).step(opt, closure=lambda: 7),
    "step with a positional closure": lambda s, opt: started(s).step(opt, lambda: 7),
    "step after pickling": lambda s, opt: (iterate(s, opt), iterate(pickled(s), opt)),
    "step of a copy": lambda s, opt: (iterate(s, opt), iterate(copy.deepcopy(s), opt)),
    "step, and pickling before update": lambda s, opt: (started(s).step(opt), pickled(s).get_scale()),
    "unscale_": lambda s, opt: iterate(s, opt, unscales=True),
    "unscale_ before scale": lambda s, opt: s.unscale_(opt),
    "unscale_ twice": lambda s, opt: (started(s).unscale_(opt), s.unscale_(opt)),
    "unscale_ after step": lambda s, opt: (started(s).step(opt), s.unscale_(opt)),
    "unscale_ without step": lambda s, opt: (started(s).unscale_(opt), s.update(), seen(opt)),
    "update before scale": lambda s, opt: s.update(),
    "update without step": lambda s, opt: started(s).update(),
    "update to a number": lambda s, opt: (started(s).update(4.0), iterate(s, opt)),
    "update to a tensor": lambda s, opt: (started(s).update(torch.tensor(4.0)), iterate(s, opt)),
    "get_scale": lambda s, opt: s.get_scale(),
    "is_enabled": lambda s, opt: s.is_enabled(),
    "state_dict": lambda s, opt: s.state_dict(),
    "load_state_dict": lambda s, opt: (s.load_state_dict(torch.amp.GradScaler("cpu").state_dict()), iterate(s, opt)),
    "load_state_dict of a disabled one": lambda s, opt: s.load_state_dict({}),
    **{
        f"{verb}_{name}": setting(name, value)
        for name, value in {"growth_factor": 8.0, "backoff_factor": 0.125, "growth_interval": 1}.items()
        for verb in ("get", "set")
    },
}


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("library", [optim, torch.optim], ids=["our optimizer", "theirs"])
def test_the_scalers_methods(enabled, fused, library):
    assert public_methods(torch.amp.GradScaler) <= {title.split()[0] for title in SCALER_SCENARIOS}
    assert inspect.signature(fusestep.GradScaler) == inspect.signature(torch.amp.GradScaler)

    def run(scenario, kind, library):
        return scenario(kind("cpu", 64.0, growth_interval=2, enabled=enabled), library.SGD(parameters(3), fused=fused))

    for scenario in SCALER_SCENARIOS.values():
        ours = outcome(run, scenario, fusestep.GradScaler, library)
        assert_alike(ours, outcome(run, scenario, torch.amp.GradScaler, torch.optim))


@pytest.mark.parametrize("options", [{}, {"growth_factor": 1.0}, {"device": "cpu", "backoff_factor": 2.0}], ids=str)
def test_the_scalers_arguments(options):
    """The default device is CUDA, so without one it disables itself."""
    assert_alike(
        *(outcome(lambda k=kind: k(**options).state_dict()) for kind in (fusestep.GradScaler, torch.amp.GradScaler))
    )


# Clipping

INPUTS = {
    "a list": lambda: parameters(5, (2, 3)),
    "a tensor": lambda: parameters((2, 3))[0],
    "a generator": lambda: (param for param in parameters(5, 3)),
    "a dict's values": lambda: dict(enumerate(parameters(5, 3))).values(),
    "a ParameterList": lambda: randomise_grads(nn.ParameterList([torch.randn(3)])),
    "an empty list": list,
    "an empty generator": lambda: (param for param in ()),
    "no gradients": lambda: [torch.ones(2, requires_grad=True)],
    "some gradients": lambda: [torch.ones(2), *parameters(4)],
    "float64 too": lambda: parameters(3) + parameters(3, dtype=torch.float64),
    "a NaN": lambda: [param for param in parameters(3) if param.grad.fill_(math.nan) is not None],
}
OPTIONS = {
    "max_norm": [0.5, 100, 0, math.inf, torch.tensor(0.5), "0.5"],
    "clip_value": [0.5, 100, 0, math.inf, torch.tensor(0.5)],
    "total_norm": [torch.tensor(3.0), torch.tensor(math.inf)],
    "norm_type": [2.0, 1, 0.5, 0, -1.0, math.inf, "inf", -math.inf],
    "error_if_nonfinite": [False, True],
    "foreach": [None, True, False],
}
FUNCTIONS = ["clip_grad_norm_", "get_total_norm", "clip_grads_with_norm_", "clip_grad_value_"]


def clipped(function, given, options):
    inputs, kept = itertools.tee(given()) if given is INPUTS["a generator"] else [given()] * 2
    inputs = (param for param in inputs) if given is INPUTS["a generator"] else inputs
    result = function(inputs, **options)
    return result, [param.grad for param in ([kept] if isinstance(kept, torch.Tensor) else kept)]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("given", INPUTS)
def test_a_clipping_functions_arguments(name, given):
    ours, theirs = getattr(fusestep, name), getattr(nn.utils, name)
    arguments = [key for key in list(inspect.signature(theirs).parameters)[1:] if key != "dtype"]
    usual = {key: OPTIONS[key][0] for key in arguments}
    for options in (usual | {key: value} for key in arguments for value in OPTIONS[key]):
        result, expected = (outcome(clipped, function, INPUTS[given], options) for function in (ours, theirs))
        # Two rows of the page of differences.
        if name == "clip_grad_value_" and expected[0] is RuntimeError:
            assert given in ("an empty list", "an empty generator", "no gradients") and result[0][0] is None
        elif name == "clip_grads_with_norm_" and given == "an empty generator":
            assert_alike(result[0], expected[0])
        else:
            assert_alike(result, expected)
