"""Records what a release offers and saves, for test_releases.py to hold later versions to.

Run it once for each release, with that release installed: `python tests/releases/record.py`.
"""

import argparse
import copy
import gzip
import inspect
import io
import json
import pickle
from pathlib import Path

import torch
from subclass import Foreign, Subclass

import fusestep
from fusestep import optim

OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "Adam": {"lr": 0.1, "amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"lr": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adadelta": {},
    "Adamax": {"lr": 0.1},
    "NAdam": {"lr": 0.1},
    "RAdam": {"lr": 0.1, "betas": (0.8, 0.7)},
    "ASGD": {"lr": 0.1, "t0": 1},
    "Rprop": {},
    "Lion": {"lr": 0.01, "weight_decay": 0.1},
    "Adafactor": {"lr": 0.1, "weight_decay": 0.1},
    "Lamb": {"lr": 0.1},
    "Lars": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1},
    "StableAdamW": {"lr": 0.1},
    "Prodigy": {"d0": 0.01},
    "AdamWScheduleFree": {"lr": 0.1, "warmup_steps": 4},
    "AdEMAMix": {"lr": 0.1},
    "Adopt": {"lr": 0.1},
    "SparseAdam": {"lr": 0.1},
    "RowWiseAdagrad": {"lr": 0.1},
    "Muon": {"lr": 0.1},
    "NorMuon": {"lr": 0.1},
    "MuonAdamW": {"muon_lr": 0.1},
}
OTHERS = {"Combined": {"lr": 0.1}, "Foreign": {"lr": 0.1}}
PRECISIONS = {
    "auto": (torch.bfloat16, torch.float16),
    None: (torch.float32, torch.bfloat16),
    "full": (torch.bfloat16, torch.float16),
    "stochastic": (torch.bfloat16, torch.float32),
}
# The manual offers only the constructors of these.
SLOTS = ("PerElement", "Scalar", "PerRow", "PerColumn", "PerGroup", "PerOptimizer")
SHAPE, STEPS = (3, 7), 3
LARGE_SHAPE = (17, 241)  # just enough elements for `state_bits`, and a last block of one


def public_signatures():
    """Maps each public name to its parameters as (name, kind, default), or to None if it is not called."""
    found = {}
    for module in (fusestep, optim, optim.functional, optim.rules):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = _parameters(value)
            if inspect.isclass(value) and _is_ours(value) and name not in SLOTS:
                members = {key for base in value.__mro__ if _is_ours(base) for key in vars(base)}
                found |= {f"{path}.{key}": _parameters(getattr(value, key)) for key in members if key[0] != "_"}
    return dict(sorted(found.items()))


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("fusestep")


def _parameters(value):
    is_made_by_fusestep = value is optim.rules.Value or value is optim.rules.State
    if not (_is_ours(value) and (inspect.isfunction(value) or inspect.isclass(value))) or is_made_by_fusestep:
        return None
    parameters = inspect.signature(value).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def train(optimizer, gradients):
    """Takes a step for each list of gradients, and returns the weights."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in gradients:
        for param, grad in zip(params, step, strict=True):
            param.grad = grad.to(param.dtype)
        optimizer.step()
    optimizer.zero_grad()
    return [param.detach().clone() for param in params]


def construct(name, params, options):
    """Returns an optimizer that is ready to step."""
    if name in OTHERS:
        lr, extras = options["lr"], {key: value for key, value in options.items() if key != "lr"}
        if name == "Foreign":
            return fusestep.convert(Foreign(params, lr), **extras)
        return optim.Combined([optim.AdamW(params[:1], lr), optim.Lion(params[1:], lr)], **extras)
    groups = [{"params": params, "use_muon": True}] if name == "MuonAdamW" else params
    optimizer = getattr(optim, name)(groups, **options)
    getattr(optimizer, "train", tuple)()
    return optimizer


def _run(name, precision, make=None, state_bits=None, offload=False):
    shape, options = LARGE_SHAPE if state_bits else SHAPE, (OPTIMIZERS | OTHERS)[name]
    params = [torch.randn(shape).to(dtype).requires_grad_() for dtype in PRECISIONS[precision]]
    extras = {"precision": precision, "max_grad_norm": 5.0, "nonfinite": "skip", "state_bits": state_bits}
    extras |= {"offload": True} if offload else {}
    optimizer = make(params, extras) if make else construct(name, params, options | extras)
    earlier, later = torch.randn(2, STEPS, len(params), *shape).bfloat16()  # which halves the file
    run = {"name": name, "options": options, "start": train(optimizer, earlier), "gradients": later.clone()}
    run["extras"] = {key: getattr(optimizer, key) for key in extras if hasattr(optimizer, key)}
    run["checkpoint"], run["pickle"] = copy.deepcopy(optimizer.state_dict()), pickle.dumps(optimizer)
    return run | {"end": train(optimizer, later)}


def _patched(params, _):
    with fusestep.patch():
        return torch.optim.AdamW(params, **OPTIMIZERS["AdamW"])


def _converted(params, extras):
    return fusestep.convert(torch.optim.AdamW(params, **OPTIMIZERS["AdamW"]), **extras)


def _converted_subclass(params, extras):
    return fusestep.convert(Subclass(params, **OPTIMIZERS["AdamW"]), **extras)


def runs():
    torch.manual_seed(0)
    found = {}
    for precision in PRECISIONS:
        found |= {f"{name}-{precision}": _run(name, precision) for name in OPTIMIZERS}
        found[f"converted-{precision}"] = _run("AdamW", precision, _converted)
    found["converted-subclass"] = _run("AdamW", "full", _converted_subclass)
    found |= {f"AdamW-{state_bits}-bits": _run("AdamW", None, state_bits=state_bits) for state_bits in (8, 16)}
    found |= {f"{name}-8-bits": _run(name, "auto", state_bits=8) for name in ("Muon", *OTHERS)}
    found["Combined"] = _run("Combined", "auto")
    found["offloaded"] = _run("AdamW", "auto", offload=True)
    found["patched"] = _run("AdamW", None, _patched)
    return found


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    stem, buffer = Path(__file__).with_name(fusestep.__version__), io.BytesIO()
    lines = [f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in public_signatures().items()]
    Path(f"{stem}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    torch.save({"runs": runs(), "scaler": pickle.dumps(fusestep.GradScaler("cpu", 512.0))}, buffer)
    Path(f"{stem}.pt.gz").write_bytes(gzip.compress(buffer.getvalue(), mtime=0))
