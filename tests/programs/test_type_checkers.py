"""mypy and pyright on what a user writes. Each runs once, over all the programs."""

import inspect
import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import fusestep
from fusestep import optim

ROOT = Path(__file__).parents[2]
OPTIMIZERS = [name for name in optim.__all__ if optim.Base in getattr(getattr(optim, name), "__mro__", ())[1:]]
OPTIMIZERS.remove("Combined")  # which takes no parameters. The manual's programs use it
# Their names count as Any, as pyproject.toml tells mypy too. Reading their source would take most of the time.
FRAMEWORKS = "accelerate", "lightning", "stable_baselines3", "timm", "transformers"

IMPORTS = """
import torch
import fusestep
from fusestep import optim
model = torch.nn.Linear(2, 2)
"""
SUBMODULES = """
import fusestep.optim.swa_utils
from fusestep.optim.lr_scheduler import CosineAnnealingLR, LRScheduler, _LRScheduler
from fusestep.optim.optimizer import Optimizer, ParamsT
from fusestep.optim.swa_utils import AveragedModel

def make(params: ParamsT) -> Optimizer:
    return optim.AdamW(params)

schedule: LRScheduler = CosineAnnealingLR(make(model.parameters()), 10)
other: LRScheduler = optim.lr_scheduler.StepLR(optim.SGD(model.parameters()), 10)
converted: torch.optim.AdamW = fusestep.convert(torch.optim.AdamW(model.parameters()), state_bits=8, lazy=True)
same: torch.nn.Linear = fusestep.take_over(model, nonfinite="skip", precision="full", state_bits=16)
"""
ANNOTATED_RULE = """
from fusestep.optim.rules import Finite, Fraction, PerElement, Scalar, State, Value, advance_moments, rms
from fusestep.optim.rules import sum_over_tensors

class Mine(optim.Base):
    state_slots = {"step": Scalar(), "exp_avg": PerElement(), "exp_avg_sq": PerElement()}

    @staticmethod
    def update_rule(
        param: Value, grad: Value, state: State, *, lr: Finite = 0.1, betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    ) -> Value:
        step, exp_avg, exp_avg_sq = advance_moments(state, grad, *betas)
        update = exp_avg / (exp_avg_sq.sqrt() + 1e-8) * (1 - betas[1] ** step) ** 0.5
        update = torch.where(update * grad > 0, update, torch.zeros_like(update))
        grad = torch.where(sum_over_tensors(grad) > 0, grad.maximum(0), grad / param.size(0).sqrt())
        update = update + grad
        update -= 0.1 * update.mean(-1, keepdim=True)
        return param - lr * update / rms(update).clamp(min=1)

opt = Mine(model.parameters(), lr=0.5, max_grad_norm=1.0)
opt.max_grad_norm = None
norm: torch.Tensor | None = opt.grad_norm
skipped: torch.Tensor = opt.step_skipped
"""


# The later blocks of this page show only the lines that change, and leave these names to the reader.
LEFT_OUT = {
    "distributed": "from torch.distributed.fsdp import fully_shard; from torch.distributed.optim import "
    "ZeroRedundancyOptimizer; from torch.nn import Module; stage, device, pipeline_group = Module(), 'cpu', None"
}


def with_every_default(name):
    """Returns a call that passes each argument that the constructor has at run time, by position where it can."""
    _, *parameters = inspect.signature(getattr(optim, name)).parameters.values()
    values = {own: repr(0.1 if own.default is own.empty else own.default) for own in parameters}
    arguments = [f"{own.name}={value}" if own.kind is own.KEYWORD_ONLY else value for own, value in values.items()]
    return f"optim.{name}(model.parameters(), {', '.join(arguments)})"


def program_of(page):
    """Returns a page's Python blocks as one program, with the page's line numbers."""
    program, text = "", page.read_text("utf-8")
    for block in re.finditer("```python[^\n]*\n(.*?)```", text, re.DOTALL):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return program


ACCEPTED = {
    "submodules": IMPORTS + SUBMODULES,
    "annotated_rule": IMPORTS + ANNOTATED_RULE,
    "defaults": IMPORTS + "from math import inf\n" + "\n".join(map(with_every_default, OPTIMIZERS)),
    **{
        f"page_{page.stem.replace('-', '_')}": LEFT_OUT.get(page.stem, "") + program
        for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
        if (program := program_of(page)).strip()
    },
}
# Each line, and a word that its error must have.
MISTAKES = {
    **{f"optim.{name}(model.parameters(), lr=0.1, max_grad_nrom=1.0)": "max_grad_nrom" for name in OPTIMIZERS},
    "fusestep.convert(torch.optim.SGD(model.parameters()), max_grad_nrom=1.0)": "max_grad_nrom",
    "fusestep.convert(torch.optim.SGD(model.parameters()), state_bits=4)": "state_bits",
    "fusestep.take_over(model, precison='full')": "precison",
    "fusestep.take_over(model, nonfinite='ignore')": "nonfinite",
    "optim.Lion(model.parameters(), precision='half')": "precision",
    "from fusestep.optim.lr_scheduler import NoSuchLR": "NoSuchLR",
    "optim.lr_scheduler.StepLR(optim.SGD(model.parameters()), 10, gama=0.5)": "gama",
}


def run(*command):
    result = subprocess.run([sys.executable, "-m", *map(str, command)], cwd=ROOT, capture_output=True, encoding="utf-8")
    assert result.returncode in (0, 1), result.stdout + result.stderr
    assert result.stdout, result.stderr
    return result.stdout


def mypy(folder):
    # With the project's settings, mypy finds torch in the cache that `make lint` has left. A comment relaxes them for
    # unannotated code, and lets a page's later block reuse a name.
    allowed = "untyped-defs", "incomplete-defs", "untyped-calls", "subclassing-any", "redefinition"
    comment = "# mypy: no-check-untyped-defs, " + ", ".join(f"allow-{name}" for name in allowed)
    for path in folder.glob("*.py"):
        path.write_text(f"{path.read_text('utf-8')}\n{comment}\n", "utf-8")
    errors = map(json.loads, filter(None, run("mypy", "--output", "json", "src", folder).splitlines()))
    return [(error["file"], error["line"], error["message"]) for error in errors if error["severity"] == "error"]


def pyright(folder):
    (folder / "typings").mkdir()
    for name in FRAMEWORKS:
        (folder / "typings" / f"{name}.pyi").write_text(
            "from typing import Any\ndef __getattr__(name: str) -> Any: ..."
        )
    (folder / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(Path(fusestep.__file__).parents[1])]}))
    report = json.loads(run("pyright", "--outputjson", "--pythonpath", sys.executable, "--project", folder))
    return [(own["file"], own["range"]["start"]["line"] + 1, own["message"]) for own in report["generalDiagnostics"]]


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_programs_are_accepted_and_mistakes_flagged(checker, tmp_path):
    assert "page_rules" in ACCEPTED
    for name, program in (ACCEPTED | {"mistakes": IMPORTS + "\n".join(MISTAKES)}).items():
        (tmp_path / f"{name}.py").write_text(program, "utf-8")

    refused, flagged = [], defaultdict(str)
    for file, line, message in checker(tmp_path):
        if Path(file).stem == "mistakes":
            flagged[line] += message
        elif Path(file).stem in ACCEPTED:
            refused.append(f"{Path(file).stem}:{line}: {message}")
    assert not refused, "\n".join(refused)
    numbered = enumerate(MISTAKES.items(), IMPORTS.count("\n") + 1)
    assert [mistake for line, (mistake, word) in numbered if word not in flagged[line]] == []
