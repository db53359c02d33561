"""The two promises: a release's names keep working, and what it saved continues, to within rounding."""

import gzip
import inspect
import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from record import construct, public_signatures, train

import fusestep

FOLDER = Path(__file__).parent
SAVED = {
    path.name.removesuffix(".pt.gz"): torch.load(io.BytesIO(gzip.decompress(path.read_bytes())), weights_only=True)
    for path in sorted(FOLDER.glob("*.pt.gz"))
}
every_run = pytest.mark.parametrize(
    "run", [pytest.param(run, id=f"{v}-{key}") for v, saved in SAVED.items() for key, run in saved["runs"].items()]
)


def breaks(old, new):
    """Why a call that suited the old parameters could fail, or mean something else, with the new ones."""
    old, new = ([(kind if "VAR" in kind else name, kind, default) for name, kind, default in x] for x in (old, new))
    new = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        if name not in new:
            yield f"{name} is gone"
            continue
        new_position, new_kind, new_default = new.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind != "KEYWORD_ONLY" and new_position != position):
            yield f"{name} is passed differently"
        if default not in (None, new_default):
            yield f"{name} has another default"
    yield from (f"{name} is required" for name, (_, kind, default) in new.items() if not (default or "VAR" in kind))


@pytest.mark.parametrize("version", SAVED)
def test_public_signatures_still_hold(version):
    released, now = json.loads((FOLDER / f"{version}.json").read_text("utf-8")), public_signatures()
    if not hasattr(torch.optim, "swap_in_optimizer_params_and_state"):  # offered only where PyTorch has it
        del released["fusestep.optim.swap_in_optimizer_params_and_state"]
    released.pop("fusestep.optim.MuonAdamW.update_rule", None)  # it runs Muon's and AdamW's: see the changelog
    if inspect.signature(torch.amp.GradScaler).parameters["device"].default is None:  # ours inherits the new default
        released["fusestep.GradScaler"][0] = ["device", "POSITIONAL_OR_KEYWORD", "None"]
    for name in (name for name in released if name.startswith("fusestep.optim.")):  # see the changelog's upgrade steps
        for parameter in released[name] or ():
            parameter[2] = "'auto'" if parameter[0] in ("precision", "state_bits") else parameter[2]
    assert not released.keys() - now.keys()
    assert not [(name, why) for name, old in released.items() if old for why in breaks(old, now[name])]


def test_a_broken_signature_is_noticed():
    a, b = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    for new in ([a], [b, a], [a, [*b[:2], "2"]], [a, ["b", "KEYWORD_ONLY", "1"]], [a, b, ["c", "KEYWORD_ONLY", None]]):
        assert list(breaks([a, b], new))
    assert not list(breaks([a, b], [a, b, ["c", "KEYWORD_ONLY", "None"]]))


def assert_continues(optimizer, run, ran):
    """The rest of the run may differ by one rounding of the weights and of the state in each step."""
    weights, options = train(optimizer, run["gradients"]), run["extras"]
    for start, found, expected in zip(run["start"], weights, run["end"], strict=True):
        is_random = found.dtype is torch.bfloat16 and optimizer.precision in ("auto", "stochastic")
        state_rounding = {8: 2**-4, 16: 2**-7}.get(options.get("state_bits"), 2**-7 if is_random else 2**-20)
        if "Muon" in run["name"]:  # its products follow the processor, and on some they are in bfloat16
            state_rounding = 0.15
        weight_rounding = torch.finfo(found.dtype).eps * (len(run["gradients"]) ** 0.5 if is_random else 1)
        start, found, expected = start.double(), found.double(), expected.double()
        allowed = state_rounding * (expected - start).norm() + weight_rounding * expected.norm()
        assert (found - expected).norm() <= allowed
    if run["name"] == "Foreign":  # a recording is also tried on kernels before it is trusted
        assert "2 of 2 parameters take kernels" in fusestep.explain(optimizer)
        assert ran["kernel"] >= 6
    else:
        assert ran["kernel"] == (12 if "Muon" in run["name"] else 6)


def assert_opens_whole(optimizer, run):
    """A checkpoint that is saved at once has the old one's state, bit for bit. Only its random bits are made anew."""
    found, wanted = (
        {
            index: {key: x for key, x in state.items() if key != "rounding_counter"}
            for index, state in own["state"].items()
        }
        for own in (optimizer.state_dict(), run["checkpoint"])
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert all(
        optimizer.state_dict()["state"][index].keys() == own.keys() for index, own in run["checkpoint"]["state"].items()
    )


@every_run
def test_a_checkpoint_continues(run, ran):
    params = [weight.clone().requires_grad_() for weight in run["start"]]
    optimizer = construct(run["name"], params, run["options"] | run["extras"])
    optimizer.load_state_dict(run["checkpoint"])
    assert_opens_whole(optimizer, run)
    assert_continues(optimizer, run, ran)


@every_run
def test_a_checkpoint_keeps_its_storage_with_no_option(run):
    storage = {name: run["extras"].get(name) for name in ("precision", "state_bits")}
    optimizer = construct(run["name"], [weight.clone().requires_grad_() for weight in run["start"]], run["options"])
    optimizer.load_state_dict(run["checkpoint"])
    assert optimizer.state_bits == storage["state_bits"]
    if storage["precision"]:
        assert optimizer.precision == storage["precision"]
        assert_opens_whole(optimizer, run)


@every_run
def test_a_pickle_continues(run, ran):
    optimizer = pickle.loads(run["pickle"])
    if not run["extras"]:  # made under patch(), it loads as PyTorch's
        fusestep.convert(optimizer)
    assert {name: getattr(optimizer, name) for name in run["extras"]} == run["extras"]
    assert_opens_whole(optimizer, run)
    assert_continues(optimizer, run, ran)


@pytest.mark.parametrize("version", SAVED)
def test_a_pickled_scaler_loads(version):
    scaler = pickle.loads(SAVED[version]["scaler"])
    assert (type(scaler), scaler.get_scale()) == (fusestep.GradScaler, 512)
