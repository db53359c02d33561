"""What a user sees in an editor and at the prompt: help, source and repr."""

import inspect
import math
import pydoc
import re
import sys
import textwrap
from collections import defaultdict
from importlib import import_module

import pytest
import torch

import fusestep
from benchmarks.references import in_training
from fusestep import __main__ as command
from fusestep import optim

OPTIMIZERS = [kind for kind in map(vars(optim).get, optim.__all__) if optim.Base in getattr(kind, "__mro__", ())[1:]]
every_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)


@every_optimizer
def test_help_describes_every_argument(kind):
    arguments = inspect.getdoc(kind).partition("\nArgs:\n")[2]
    assert re.findall(r"^    (\w+): \S", arguments, re.MULTILINE) == list(inspect.signature(kind).parameters)


def test_help_shows_the_algorithm_and_the_step_options():
    text = pydoc.render_doc(optim.AdamW, renderer=pydoc.plaintext).partition("Method resolution order")[0]
    assert "exp_avg = beta1 * exp_avg + (1 - beta1) * grad" in text
    assert "max_grad_norm: clips the gradients" in text


def on_tensors(function):
    return lambda *args: function(*(torch.as_tensor(x, dtype=torch.float64) for x in args))


NOTATION = {
    **{
        name: on_tensors(getattr(torch, name))
        for name in ("abs", "clamp", "max", "mean", "min", "norm", "sign", "sqrt")
    },
    "total": torch.sum,
    "where": lambda condition, *args: torch.where(condition, *on_tensors(lambda *x: x)(*args)),
    "rms": lambda x: x.square().mean().sqrt(),
    "mean_of_each_row": lambda x: x.mean(1, keepdim=True),
    "mean_of_each_column": lambda x: x.mean(0, keepdim=True),
}
# Values under which every term of an algorithm counts.
SETTINGS = {"lr": 0.1, "weight_decay": 0.2, "eps": 0.01, "momentum": 0.7, "dampening": 0.3, "lr_decay": 0.4}
SETTINGS |= {"lambd": 0.3, "t0": 2, "momentum_decay": 2.0, "beta3": 0.6, "d0": 0.1, "d_coef": 30.0}
OWN_SETTINGS = {optim.Adafactor: {"eps": (0.1, 0.01)}, optim.Lamb: {"max_grad_norm": None}}


def orthogonalize(update):
    """The iteration on singular values, which needs no matrix product of its own."""
    left, values, right = torch.linalg.svd(update / update.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize(
    ("kind", "group"),
    [pytest.param(kind, {}, id=kind.__name__) for kind in OPTIMIZERS if kind not in (optim.MuonAdamW, optim.Combined)]
    + [pytest.param(optim.MuonAdamW, {"use_muon": flag}, id=f"MuonAdamW-{flag}") for flag in (False, True)],
)
def test_the_algorithm_in_the_help_is_the_one_that_runs(kind, group):
    algorithm = textwrap.dedent(re.search(r"\n\n((?:    .*\n)+)\nArgs:", inspect.getdoc(kind))[1])
    settings = {name: value for name, value in SETTINGS.items() if name in inspect.signature(kind).parameters}
    start = torch.randn(6, 4, dtype=torch.float64)
    param = start.clone()
    optimizer = in_training(kind([{"params": [param], **group}], **settings | OWN_SETTINGS.get(kind, {})))

    names = defaultdict(lambda: torch.zeros((), dtype=torch.float64), NOTATION | optimizer.param_groups[0])
    names |= {f"beta{number}": beta for number, beta in enumerate(names.get("betas", ()), 1)}
    names |= dict.fromkeys(("param", "p0", "z"), start) | {"rows": 6, "columns": 4, "orthogonalize": orthogonalize}
    for step in range(1, 8):
        param.grad = torch.randn_like(param) + 1
        names.update(step=step, grad=param.grad)
        exec(algorithm, {}, names)
        optimizer.step()

    # Muon's iteration may be in bfloat16, and some keep a number in float32, as PyTorch does.
    tolerance = 0.05 if kind in (optim.Muon, optim.NorMuon) or group.get("use_muon") else 1e-6
    assert (param - names["param"]).norm() < tolerance * (param - start).norm() < math.inf
    if kind is optim.ASGD:
        torch.testing.assert_close(optimizer.state[param]["ax"], names["ax"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("module", [fusestep, optim, optim.functional, optim.rules], ids=lambda module: module.__name__)
def test_getsource_finds_every_public_class_and_function(module):
    public = {name: getattr(module, name) for name in module.__all__}
    defined = {name: value for name, value in public.items() if inspect.isclass(value) or inspect.isfunction(value)}
    assert defined
    for name, value in defined.items():
        assert re.search(rf"^(class|def) {name}\b", inspect.getsource(value), re.MULTILINE)


def test_repr_adds_the_step_options_in_use_to_pytorchs_text():
    params = [torch.zeros(1)]
    theirs = torch.optim.AdamW(params)
    plain = repr(theirs)
    expected = plain[:-1] + "\nStep Options\n    max_grad_norm: 0.5\n    state_bits: 8\n)"
    assert repr(optim.AdamW(params)) == plain
    assert repr(optim.AdamW(params, max_grad_norm=0.5, state_bits=8)) == expected
    assert repr(fusestep.convert(theirs, max_grad_norm=0.5, state_bits=8)) == expected
    theirs.nonfinite = "skip"
    assert "    nonfinite: skip\n" in repr(theirs)
    assert "    max_grad_norm: 1.0\n" in repr(optim.Lamb(params))


@pytest.mark.parametrize("name", ["lr_scheduler", "optimizer"])
def test_pytorchs_submodules_can_be_imported_from_here(name):
    assert import_module(f"fusestep.optim.{name}") is getattr(optim, name) is sys.modules[f"torch.optim.{name}"]


def test_the_version_option(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fusestep", "--version"])
    with pytest.raises(SystemExit, match="0"):
        command.main()
    assert capsys.readouterr().out == f"fusestep {fusestep.__version__}\n"
