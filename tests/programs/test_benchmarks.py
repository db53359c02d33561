"""The benchmark runs, refuses a wrong peer, and redraws the manual. Nothing here looks at a time."""

import argparse
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import with_grad

from benchmarks import embeddings, gradients, muon, publishing, small_state, steps, trainer
from benchmarks.contenders import optimizer
from benchmarks.tables import TABLES

ROOT = Path(__file__).parents[2]
QUICK = ["step", "clip_step", "scaled_step", "bfloat16", "one_thread", "limit", "zero", "unfused", "own_code"]
QUICK += ["after_backward", "precision", "operations", "memory", "gpu_host", "first", "state_bits", "state_bits_peer"]


def test_it_prints_tables_writes_json_and_publishes(tmp_path):
    options = "--workloads", "mlp", "--optimizers", "SGD", "--seconds", "0", "--json", tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks", "--tables", *QUICK, *options]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    assert f"[{len(QUICK)}/{len(QUICK)} first]" in result.stderr
    records = json.loads((tmp_path / "results.json").read_text("utf-8"))["tables"]
    assert list(records) == QUICK
    # PyTorch's fused SGD skips elements in bfloat16, and is rightly left out there.
    assert [name for name, rows in records.items() if "wrong" in str(rows)] in ([], ["bfloat16"])

    before = Path(shutil.copy(ROOT / "docs/performance.md", tmp_path)).read_text("utf-8")
    table = [list(records["step"][0]), list(records["step"][0].values())]
    publishing.publish({"step": table}, tmp_path)
    after = (tmp_path / "performance.md").read_text("utf-8")
    assert f"<!-- step -->\n\n{publishing.markdown(table)}\n\n" in after
    assert re.sub(r"(?m)^\|.*\n", "", after) == re.sub(r"(?m)^\|.*\n", "", before)
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_the_trainers_table_runs_on_a_small_model(monkeypatch, ran):
    small = {"vocab_size": 32, "hidden_size": 18, "intermediate_size": 8, "num_hidden_layers": 1}
    monkeypatch.setattr(trainer, "SMOLLM2", trainer.SMOLLM2 | small)
    _, *rows = trainer.around_step(argparse.Namespace(seconds=0))
    assert [row[2][-1] for row in rows] == ["×"] * 3
    assert set(ran) == {"kernel", "kernel norm"}


@pytest.mark.parametrize("name", ["embeddings", "table_size", "mostly_zero", "recommender"])
def test_the_tables_of_embeddings_run(name, monkeypatch):
    for constant, value in {"ROWS": 100, "LOOKUPS": (4, 8), "CYCLE": 16, "RECOMMENDER": (2, 50, 8, (4,))}.items():
        monkeypatch.setattr(embeddings, constant, value)
    monkeypatch.setattr("benchmarks.measuring.TURN_SECONDS", 1e-5)
    monkeypatch.setattr(embeddings, "find_spec", lambda name: None)  # FBGEMM would stay loaded for the other tests
    heading, *rows = TABLES[name](argparse.Namespace(dtype=torch.float32, seconds=0))
    assert {len(row) for row in rows} == {len(heading)}
    assert all("×" in row[-1] for row in rows[1:])


def test_the_table_of_small_states_memory_runs_on_a_small_model(monkeypatch):
    monkeypatch.setattr(small_state, "DEMO", small_state.DEMO | {"width": 64, "depth": 1})
    _, wide, half, byte, *_ = small_state.state_memory(argparse.Namespace())
    assert float(wide[4]) > float(half[4]) > float(byte[4]) > 10


def test_the_table_of_muon_runs(monkeypatch):
    monkeypatch.setattr(muon, "MATRICES", {"small": [(8, 24), (24, 8)]})
    monkeypatch.setattr("benchmarks.measuring.TURN_SECONDS", 1e-5)
    heading, row = muon.muon(argparse.Namespace(seconds=0))
    assert [cell[-1] for cell in row[heading.index("fusestep") + 1 :]] == ["×"] * 3


def test_the_manual_has_a_place_for_each_table():
    places = re.findall(r"<!-- (\w+) -->\n\n\|", (ROOT / "docs/performance.md").read_text("utf-8"))
    assert set(TABLES) - {"state_errors", "gpu_step", "gpu_loop", "gpu_clip"} <= set(places) <= set(TABLES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "options", "clips", "verdict"),
    [
        ("SGD", {}, False, True),
        ("AdamW", {}, False, True),
        ("SGD", {"nesterov": True}, False, False),
        ("AdamW", {"betas": (0.0, 0.0)}, False, False),
        *((name, {}, True, False) for name in ("SGD", "Adagrad", "AdamW")),
    ],
)
def test_a_peer_that_does_something_else_does_not_count(dtype, name, options, clips, verdict):
    peer = optimizer(torch.optim, name, "mlp", dtype, lr=steps.LR, **options)
    assert steps.is_right(peer, peer.step, name, clips) == verdict


@pytest.mark.parametrize(("limit", "verdict"), [(1.0, True), (1.2, False), (torch.inf, False)])
def test_a_peer_that_clips_otherwise_does_not_count(limit, verdict):
    params = [with_grad(torch.arange(4.0)) for _ in range(10)]
    assert gradients.clips_rightly(lambda: torch.nn.utils.clip_grad_norm_(params, limit), params) == verdict
