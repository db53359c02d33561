"""The benchmark runs and refuses a wrong peer, and the manual shows its results. Nothing here looks at a time."""

import importlib.metadata
import json
import shutil
from functools import partial

import pytest
import torch
from PIL import Image

from benchmarks import __main__ as program
from benchmarks import (
    embeddings,
    headline,
    layouts,
    measuring,
    models,
    muon_variants,
    offload,
    publishing,
    recorded,
    running,
    small_state,
    steps,
    training,
)
from benchmarks.contenders import clipping_alone, clipping_first, on_shapes, ours, stepping, theirs
from benchmarks.races import OURS, checked, on_gradients
from benchmarks.tables import TABLES

SHAPES = [(16, 8), (8,)]


def test_the_pages_show_the_stored_results():
    for path, text in publishing.pages(publishing.load(publishing.RESULTS)).items():
        assert path.read_text("utf-8") == text, "run `python -m benchmarks --redraw`"


def test_the_chart_shows_the_stored_results():
    result = publishing.load(publishing.RESULTS)["after_backward"]
    with Image.open(publishing.ROOT / "docs/speed.png") as chart:
        assert chart.info["Description"] == headline.chart_data(result["rows"], publishing.is_loaded(result))


@pytest.fixture
def tiny(monkeypatch):
    """Shrinks every table, and leaves out the peers that compile or would stay loaded for the other tests."""

    def missing(*arguments):
        raise ModuleNotFoundError

    llama = {"vocab_size": 32, "hidden_size": 18, "intermediate_size": 8, "num_hidden_layers": 1}
    gpt2 = {"vocab_size": 32, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    changes = {
        measuring: {"TURN_SECONDS": 1e-6, "FEWEST_ROUNDS": 1},
        models: {"GPT2": gpt2, "SMOLLM2": models.SMOLLM2 | llama, "RECOMMENDER": (2, 50, 8)},
        embeddings: {"ROWS": 100, "LOOKUPS": (4, 8), "CYCLE": 16, "BATCHES": (4,), "_FbgemmTables": missing},
        recorded: {
            "CHOSEN": {"timm": ["lion"]},
            "COMPILED": ("lion",),
            "TRANSFORMER": [(16, 8)] * 64,
            "WITH_PRODUCTS": {"small": [(16, 8)] * 40},
            "WORKLOADS": {"policy": [(16, 8)] * 64},
            "_compiled": missing,
        },
        muon_variants: {"EXPERTS": (2, 8, 4)},
        small_state: {"SIZES": {"width": 64, "depth": 1}, "BATCHES": (1,), "WAYS": small_state.WAYS[:2]},
        steps: {
            "MATRICES": {"small": [(8, 24), (24, 8)]},
            "CLIPPED": [(3, 4)],
            "BEYOND_CACHES": 0,
            "UNFUSED": ("RMSprop", "Lion"),
        },
        offload: {"deepspeed_adamw": torch.optim.AdamW},
        training: {
            "STEPS_BEFORE": (2,),
            "_compiled": missing,
            "deepspeed_adamw": missing,
            "torchao_optimizer": missing,
            "MODELS": {"lora": (models.gpt2_with_lora, training.ALL)},
            "ITERATED": {"policy": models.policy},
        },
    }
    for module, constants in changes.items():
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)


@pytest.mark.parametrize("name", [name for name in TABLES if not name.startswith(("gpu_", "sharded", "state_errors"))])
def test_a_table_runs_and_its_contenders_agree(name, tiny, ran):
    rows = list(TABLES[name].measure(program.parse(["--workloads", "policy", "--seconds", "0"])))
    assert json.loads(json.dumps(rows)) == rows
    for times in (row["seconds"] for row in rows if "seconds" in row):
        assert times[OURS] > 0
        assert {time for time in times.values() if isinstance(time, str)} <= {"missing"}, times
    heading, *cells = TABLES[name].layout(rows)
    assert {len(row) for row in cells} == {len(heading)}
    assert bool(ran["kernel"]) == (name != "operations")


def test_a_table_runs_in_a_process_of_its_own(tmp_path, capsys):
    program.main(["--tables", "first_steps", "--json", str(tmp_path / "results.json")])
    result = publishing.load(tmp_path / "results.json")["first_steps"]
    assert result["setup"]["versions"]["torch"] == importlib.metadata.version("torch")
    assert layouts.duration(result["rows"][0]["time"]) in capsys.readouterr().out


def test_publishing_replaces_one_table_and_a_failure_hides_no_other(tmp_path, monkeypatch):
    for path in ("README.md", "docs/performance.md", "benchmarks/results.json"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        shutil.copy(publishing.ROOT / path, tmp_path / path)
    monkeypatch.setattr(publishing, "ROOT", tmp_path)
    monkeypatch.setattr(publishing, "RESULTS", tmp_path / "benchmarks/results.json")
    row = {"tensors": "some", "seconds": {OURS: 0.002, "loop": 0.005, "foreach": "missing"}}
    result = {"setup": running.setup(), "cores busy with other work": 1.5, "seconds to measure": 1, "rows": [row]}
    monkeypatch.setattr(running, "measure", lambda name, args: {"clip": result}[name])
    before = publishing.load(publishing.RESULTS)

    with pytest.raises(SystemExit, match=r"failed in: muon$"):
        program.main(["--tables", "muon", "clip", "--publish", "--json", str(tmp_path / "out.json")])

    assert publishing.load(publishing.RESULTS) == before | {"clip": result}
    table = (tmp_path / "docs/performance.md").read_text("utf-8").split("<!-- clip -->")[1].split("<!--")[0]
    assert "loaded machine" in table
    assert "| some | 2.00 ms | 2.50× | missing |" in table
    assert (tmp_path / "docs/speed.png").read_bytes().startswith(b"\x89PNG")


def test_the_fastest_peer_is_among_those_that_count():
    times = {OURS: 1.0, "slow": 4.0, "fast": 2.0, "odd": "wrong"}
    assert layouts.fastest_first([{"seconds": times}])[1] == ["1.00 s", "**2.00×** fast", "4.00× slow, wrong odd"]
    assert layouts.across("size")([{"size": "small", "seconds": times}]) == [["small"], ["2.00× (1.00 s), odd wrong"]]
    assert layouts.fastest_peer(times | {OURS: "wrong"}) is None


@pytest.mark.parametrize(
    ("name", "peer", "verdict"),
    [
        ("SGD", clipping_first(theirs("SGD", fused=True)), None),
        ("AdamW", clipping_first(theirs("AdamW", fused=True)), None),
        ("SGD", clipping_first(theirs("SGD", nesterov=True)), "wrong"),
        ("AdamW", clipping_first(theirs("AdamW", betas=(0.0, 0.0))), "wrong"),
        ("AdamW", clipping_first(theirs("AdamW", lr=0.0)), "wrong"),
        *((name, stepping(theirs(name)), "wrong") for name in ("SGD", "Adagrad", "AdamW")),  # these do not clip
        ("AdamW", clipping_first(theirs("AdamW", lr=-1.0)), "failed"),
        ("AdamW", lambda params: __import__("a_package_that_is_not_installed"), "missing"),
        ("AdamW", None, "not run"),
    ],
)
def test_a_peer_that_does_something_else_does_not_count(name, peer, verdict):
    builders = {OURS: stepping(ours(name, max_grad_norm=1.0)), "loop": clipping_first(theirs(name)), "peer": peer}
    found = checked(on_shapes(SHAPES, builders), tolerance=0.15)
    assert [step if isinstance(step, str) else None for step in found.values()] == [None, None, verdict]


def test_fusestep_is_checked_too():
    found = checked(on_shapes(SHAPES, {OURS: stepping(ours("AdamW", lr=2e-3)), "loop": stepping(theirs("AdamW"))}))
    assert found[OURS] == "wrong"


def test_a_peer_that_clips_otherwise_does_not_count():
    clip = torch.nn.utils.clip_grad_norm_
    builders = {"loop": clipping_alone(clip), "peer": clipping_alone(partial(clip, norm_type=1.0))}
    assert checked(on_shapes(SHAPES, builders), on_gradients)["peer"] == "wrong"
