"""The programs in the README and the manual."""

import copy
import re
from pathlib import Path

import torch

import fusestep
from fusestep import optim

ROOT = Path(__file__).parents[2]


def examples(page):
    return re.findall("```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_readmes_example_runs(ran):
    names = {"model": torch.nn.Linear(8, 2)}
    exec(examples("README.md")[0], names)
    names["model"](torch.ones(8)).sum().backward()
    names["opt"].step()
    assert ran == {"kernel": 2, "kernel norm": 2}


def test_the_tutorial_runs(ran):
    exec("\n".join(examples("docs/tutorial.md")), {})
    assert ran == {"kernel": 200 * 4 + 10 + 2 + 2 + 4, "kernel norm": 200 * 4 + 8}


def test_the_example_of_the_newer_optimizers_runs(ran):
    exec(*examples("docs/newer-optimizers.md"), {})
    assert ran["kernel"] == 400


def test_the_examples_of_operations_run(ran):
    names = {"fusestep": fusestep, "optim": optim, "copy": copy, "model": torch.nn.Linear(8, 2)}
    exec("\n".join(examples("docs/rules.md")), names)
    names["averaged"].update_parameters(names["model"])
    assert ran == {"kernel": 6}


def test_the_examples_of_less_memory_run(ran):
    names = {"fusestep": fusestep, "model": torch.nn.Linear(8, 2), "batch": torch.ones(8, dtype=torch.bfloat16)}
    exec("\n".join(examples("docs/memory.md")), names)
    assert ran == {"kernel": 2}


def test_the_example_of_lazy_steps_runs(ran):
    exec(examples("docs/sparse.md")[0], {})
    assert ran == {"kernel": 3, "kernel norm": 3}


def test_the_examples_of_small_state_run():
    model = torch.nn.Linear(64, 64)
    names, (making, leaving) = {"fusestep": fusestep, "torch": torch, "model": model}, examples("docs/state-bits.md")
    exec(making, names)
    model(torch.ones(64)).sum().backward()
    names["opt"].step()
    assert "exp_avg_codes" in names["opt"].state[model.weight]
    exec(leaving, names)
    assert "exp_avg" in names["opt"].state[model.weight]


def test_the_manuals_loops_before_and_after_agree():
    results = []
    for code in examples("docs/clipping.md"):
        torch.manual_seed(0)
        names = {
            "torch": torch,
            "fusestep": fusestep,
            "model": torch.nn.Linear(8, 2),
            "batches": 5 * torch.randn(12, 4, 8),
        }
        start = names["model"].weight.clone()
        exec(code, names)
        assert names["norm"] > 1
        assert not torch.equal(names["model"].weight, start)
        results.append([names["norm"], *names["model"].parameters()])
    before, after, _ = results
    torch.testing.assert_close(after, before)


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"^::: fusestep\.(\S+)", (ROOT / "docs/reference.md").read_text("utf-8"), re.MULTILINE))
    ours = {f"optim.{name}" for name in optim.__all__ if getattr(optim, name) is not getattr(torch.optim, name, None)}
    assert listed == set(fusestep.__all__) - {"optim"} | ours
