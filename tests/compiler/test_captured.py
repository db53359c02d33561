"""Rules and operations that read numbers from outside, which then change."""

import dataclasses
import functools
import sys
import types

import numpy as np
import pytest
import torch
from support import with_grad

import fusestep
from fusestep import optim
from fusestep._compiler.frontend.captured import captured_by
from fusestep._compiler.frontend.tracer import Tracer

RATE = 0.0


def from_a_global():
    return lambda: RATE, lambda value: globals().update(RATE=value)


def from_a_closure():
    rate = 0.0

    def assign(value):
        nonlocal rate
        rate = value

    return lambda: rate, assign


def from_a_helper_in_another_module():
    module = types.ModuleType("settings")
    exec("import torch\n@torch.no_grad()\ndef helper(): return sum(RATE for _ in [0])", vars(module))
    return lambda: module.helper(), functools.partial(setattr, module, "RATE")


def from_an_import():
    def read():
        from test_captured import RATE

        return RATE

    return read, functools.partial(setattr, sys.modules[__name__], "RATE")


@dataclasses.dataclass(slots=True)
class Config:
    half: float = 0.0

    @property
    def rate(self):
        return 2 * self.half

    def __call__(self):
        return self.rate


def from_an_object_that_is_passed_on():
    def rate_in(settings):
        return settings.inner.rate

    config = types.SimpleNamespace(inner=Config())
    return lambda: rate_in(config), lambda value: setattr(config.inner, "half", value / 2)


def from_a_callable_object():
    config = Config()
    return config, lambda value: setattr(config, "half", value / 2)


def from_a_class():
    class Settings:
        rate = 0.0

    return lambda settings=Settings: settings.rate, functools.partial(setattr, Settings, "rate")


def from_a_layer():
    layer = torch.nn.Dropout()
    return lambda: layer.p, functools.partial(setattr, layer, "p")


def from_an_attribute_by_name():
    config, name = types.SimpleNamespace(), "rate"
    return lambda: getattr(config, name, 0.0), functools.partial(setattr, config, name)


def from_items():
    config = ({"rates": [0.0]},)
    return lambda: config[0]["rates"][0], functools.partial(config[0]["rates"].__setitem__, 0)


def from_a_table_too_long_to_watch():
    table = [0.0] * 5000
    return functools.partial(table.__getitem__, -1), functools.partial(table.__setitem__, -1)


def from_a_tensor():
    tensor = torch.zeros(())
    return lambda: tensor.item(), tensor.data.fill_


def from_a_large_tensor():
    tensor = torch.zeros(100)
    return lambda: float(tensor[0]), tensor.fill_


def from_an_array():
    array = np.zeros(2)
    return lambda: array[0], array.fill


def as_operation(read):
    tensor, add_ = torch.zeros(3), fusestep.foreach(lambda x: x + read())
    return tensor, lambda: add_([tensor])


def as_rule(read):
    class Adding(optim.Base):
        @staticmethod
        def update_rule(param, grad, state):
            return param + read() * grad

    param = with_grad(torch.ones(3))
    return param, Adding([param]).step


@pytest.mark.filterwarnings("ignore:fusestep.* anew")
@pytest.mark.parametrize("use", [as_operation, as_rule])
@pytest.mark.parametrize("source", [value for name, value in list(globals().items()) if name.startswith("from_")])
def test_the_new_number_is_used(source, use, ran):
    read, assign = source()
    assign(0.5)
    tensor, run = use(read)
    total = 0
    for value in (2.0, 2.0, 0.25, 2.0):
        assign(value)
        run()
        total += value
        assert tensor.tolist() == [total] * 3
    assert ran == {"kernel": 4}


@pytest.mark.parametrize("use", [as_operation, as_rule])
@pytest.mark.parametrize("source", [from_a_global, from_an_object_that_is_passed_on, from_a_layer, from_a_tensor])
def test_an_equal_number_causes_no_trace(source, use, monkeypatch):
    read, assign = source()
    assign(2.0)
    tensor, run = use(read)
    run()
    assign(float("2"))
    monkeypatch.delattr(Tracer, "graph")
    run()
    assert tensor.tolist() == [4] * 3


def test_a_flag_may_change_the_rules_branch():
    settings = {"ascends": False}

    class Flagged(optim.Base):
        @staticmethod
        def update_rule(param, grad, state):
            return param + grad if settings["ascends"] else param - 3 * grad

    optimizer = Flagged([param := with_grad(torch.ones(1))])
    optimizer.step()
    settings["ascends"] = True
    optimizer.step()
    assert param.item() == -2


@pytest.mark.parametrize(("use", "advice"), [(as_operation, "as an argument"), (as_rule, "a hyperparameter")])
def test_a_number_that_keeps_changing_is_warned_of_once(use, advice, recwarn, monkeypatch):
    monkeypatch.setattr("fusestep._compiler.frontend.captured._constants_seen", {})
    read, assign = from_a_closure()
    tensor, run = use(read)
    for value in range(10):
        assign(value + 0.5)
        run()
    assert tensor.tolist() == [50] * 3
    assert [advice in str(warning.message) for warning in recwarn] == [True]


def test_the_built_in_rules_have_nothing_to_check():
    kinds = [kind for kind in vars(optim).values() if isinstance(kind, type) and hasattr(kind, "update_rule")]
    assert len(kinds) > 20
    assert not any(captured_by(kind.update_rule) for kind in kinds)
