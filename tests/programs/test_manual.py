"""The programs in the README and the manual, and the tables that a reader copies from."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from ranks import World

import fusestep
from benchmarks.references import timm_optimizers
from fusestep import optim

ROOT = Path(__file__).parents[2]

# What the back ends handle while a page's Python blocks run, in order. None accepts any number of kernel runs.
COUNTS = {
    "README.md": {"kernel": 200, "kernel norm": 200},
    "docs/index.md": None,
    "docs/usage.md": {"kernel": 2, "kernel norm": 2},
    "docs/migration.md": {"kernel": 2, "kernel norm": 2},
    "docs/clipping.md": {"kernel": 48, "kernel norm": 48},
    "docs/muon.md": None,
    "docs/sparse.md": {"kernel": 3, "kernel norm": 3},
    "docs/memory.md": {"kernel": 6, "kernel norm": 4},
    "docs/storage.md": None,
    "docs/gpu.md": {"kernel": 2, "kernel norm": 2},
    "docs/rules.md": {"kernel": 200 * 4 + 10 + 1 + 4 + 4, "kernel norm": 200 * 4 + 8},
    "docs/differences.md": {"kernel": 10},
    "docs/architecture.md": {"kernel": 2, "kernel norm": 2},
}
# The test of trainers.md is in integrations/test_trainers.py, where the frameworks are imported already.
TESTED_APART = {"any-optimizer", "paths", "distributed", "reference", "trainers"}


def blocks(page, language="python"):
    return re.findall(f"```{language}[^\n]*\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def run(page):
    exec("\n".join(blocks(page)), names := {})
    return names


def table(page, heading):
    """Returns the cells of the first table under a heading, without its header and without backticks."""
    rows = re.search(r"(\n\|.*)+", (ROOT / page).read_text("utf-8").partition(f"## {heading}\n")[2])[0]
    return [row.replace("`", "").strip("| ").split(" | ") for row in rows.strip().splitlines()[2:]]


def test_every_page_has_a_program_that_is_tested():
    pages = {path.stem for path in ROOT.glob("docs/*.md")} - {"performance"}
    assert pages == {Path(page).stem for page in COUNTS} - {"README"} | TESTED_APART


@pytest.mark.parametrize("page", COUNTS)
def test_a_pages_program_runs_on_kernels(page, ran, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page)
    assert set(ran.updates()) == {"kernel"}
    assert COUNTS[page] is None or ran == COUNTS[page]


@pytest.mark.parametrize("page", ["README.md", "docs/index.md"])
def test_the_first_loops_learn(page):
    exec(blocks(page)[0], names := {})
    assert names["loss"] < 0.1  # it starts above 0.3


def test_the_optimizer_of_timm_is_recorded(ran, capsys):
    with timm_optimizers():
        run("docs/any-optimizer.md")
    assert set(ran.updates()) == {"kernel"}
    assert "80 of 80 parameters take kernels" in capsys.readouterr().out


def test_explain_prints_what_the_manual_shows(capsys):
    run("docs/paths.md")
    assert [capsys.readouterr().out] == blocks("docs/paths.md", "text")


def test_help_shows_what_the_reference_promises(capsys):
    run("docs/reference.md")
    assert "max_grad_norm" in capsys.readouterr().out


def ddp():
    torch.manual_seed(torch.distributed.get_rank())
    (code,) = re.findall(r"```python title.*?\n(.*?)```", (ROOT / "docs/distributed.md").read_text("utf-8"), re.DOTALL)
    exec(re.sub(r"dist\.\w+_process_group\(.*\)", "", code), names := {})  # the world has its own
    found = [None, None]
    torch.distributed.all_gather_object(found, [names["opt"].grad_norm, names["model"].module.weight])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_ranks_agree_in_the_program_for_ddp(tmp_path_factory):
    world = World(2, tmp_path_factory)
    try:
        world.run(ddp)
    finally:
        world.stop()


def test_the_loops_before_and_after_the_change_of_scaler_agree():
    results = []
    for other_side in "+-":
        (diff,) = blocks("docs/clipping.md", "diff")
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 2)
        names = {"torch": torch, "fusestep": fusestep, "model": model, "batches": 5 * torch.randn(12, 4, 8)}
        start = model.weight.clone()
        exec("\n".join(line[1:] for line in diff.splitlines() if line[0] != other_side), names)
        assert names["norm"] > 1
        assert not torch.equal(model.weight, start)
        results.append([names["norm"], *model.parameters()])
    torch.testing.assert_close(*results)


def assert_same_steps(theirs, call, **options):
    """`call` is a cell such as `Lamb(trust_clip=True)`. The tensor is too small to get 8-bit state."""
    name, arguments = re.fullmatch(r"(\w+)(\(.*\))", call).groups()
    start = 1e-2 * torch.randn(8, 8)
    params = [start.clone().requires_grad_() for _ in range(2)]
    optimizers = getattr(optim, name)(params[:1], **eval(f"dict{arguments}") | options), theirs(params[1:], **options)
    for grad in torch.randn(5, 8, 8):
        for param, optimizer in zip(params, optimizers, strict=True):
            param.grad = grad.clone()
            optimizer.step()
    ours, reference = (param.detach() - start for param in params)
    assert (ours - reference).norm() < 1e-4 * reference.norm()


@pytest.mark.parametrize(("name", "call"), table("docs/migration.md", "From bitsandbytes"))
def test_what_replaces_an_optimizer_of_bitsandbytes_steps_alike(name, call):
    import bitsandbytes

    options = {"momentum": 0.9} if name.startswith("SGD") else {}
    assert_same_steps(getattr(bitsandbytes.optim, name), call, lr=0.01, weight_decay=0.3, **options)


def test_what_replaces_a_name_of_timm_steps_alike():
    with timm_optimizers() as package:
        for name, call in table("docs/migration.md", "From timm"):
            theirs = partial(package.create_optimizer_v2, opt=eval(name))
            assert_same_steps(theirs, call, lr=0.1, weight_decay=0.3)


def test_the_manual_has_every_public_name():
    ours = {name for name in optim.__all__ if getattr(optim, name) is not getattr(torch.optim, name, None)}
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    listed = set(re.findall(r"^::: fusestep\.(\S+)", reference, re.MULTILINE))
    assert listed == set(fusestep.__all__) - {"optim"} | {f"optim.{name}" for name in ours}
    assert set(optim.rules.__all__) <= set(re.findall(r"\w+", reference))
    choices = " ".join(row[1] for row in table("docs/usage.md", "Choose an optimizer"))
    assert ours - {"Base", "functional", "rules", "swa_utils"} <= set(re.findall(r"\w+", choices))


def test_the_table_of_memory():
    """Its state is measured. The weights and gradients, on the device or as twins, are a parameter's size each."""
    rows = re.search(r"(\n\|.*)+", (ROOT / "docs/memory.md").read_text("utf-8"))[0].strip().splitlines()[2:]
    for weights, choice, device, host, _ in (row.replace("`", "").strip("| ").split(" | ") for row in rows):
        options = {name: eval(value) for name, value in re.findall(r"(\w+)=([^ ,]+)", choice)}
        param = torch.zeros(1 << 14, dtype=getattr(torch, weights), requires_grad=True)
        param.grad = torch.ones_like(param)
        (optimizer := optim.AdamW([param], **options)).step()
        state = sum(value.nbytes for value in optimizer.state[param].values()) / len(param)
        on_device = param.itemsize * (1 if "step_in_backward" in choice or "offload_gradients" in choice else 2)
        expected = (on_device, state + 2 * param.itemsize) if "offload" in options else (on_device + state, 0)
        assert (int(device), int(host.split(",")[0])) == tuple(round(7 * size) for size in expected), choice
