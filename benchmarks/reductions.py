"""The table of the optimizers that follow another package's, most of which take sums over tensors."""

import argparse
from functools import partial
from itertools import product
from typing import Any

import torch

import fusestep
from benchmarks.contenders import parameters, params_of
from benchmarks.measuring import Rows, duration, median_seconds
from benchmarks.references import in_training, reference
from benchmarks.steps import subtract
from benchmarks.workloads import among, shapes_of

# For each: its arguments, its reference's paths, and how many times a step must read or write a parameter's bytes.
_BOTH = [{"foreach": False}, {"foreach": True}]
RACES: dict[str, tuple[dict[str, Any], list[dict[str, Any]], int]] = {
    "Adafactor": ({}, _BOTH, 6),
    "Lamb": ({}, _BOTH, 12),
    "Lars": ({"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}, _BOTH, 7),
    "StableAdamW": ({"lr": 1e-3}, _BOTH, 9),
    "Prodigy": ({}, [{}], 13),
    "AdamWScheduleFree": ({}, _BOTH, 7),
    "AdEMAMix": ({}, [{}], 9),
    "Adopt": ({}, _BOTH, 7),
}


def reductions(args: argparse.Namespace) -> Rows:
    """A step beside its reference's fastest path, and its bytes a second as a share of a loop with no arithmetic."""
    yield ["workload", "optimizer", "fusestep", "reference", "share of the memory limit"]
    for workload, name in product(among(args, "1000x256", "lora", "gpt2"), RACES):
        yield [workload, name, *race(workload, name, args.seconds)]


def race(workload: str, name: str, seconds: float) -> list[str]:
    options, paths, streams = RACES[name]

    def make(kind: Any, **path: Any) -> Any:
        optimizer = in_training(kind(parameters(shapes_of(workload), torch.float32), **options, **path))
        optimizer.step()
        return optimizer

    ours, ratios = make(getattr(fusestep.optim, name)), []
    ends = [param.detach().flatten()[-64:].clone() for param in params_of(ours)]
    for path in paths:  # one at a time, since several copies of a large model's state would not fit
        peer = make(reference(name), **path)
        torch.testing.assert_close(
            [param.detach().flatten()[-64:] for param in params_of(peer)], ends, rtol=0, atol=1e-4
        )
        times = median_seconds({"ours": ours.step, "peer": peer.step}, seconds / len(paths))
        ratios.append(times["peer"] / times["ours"])
        del peer
    size, share = sum(param.numel() for param in params_of(ours)), ""
    if size > 2**25:  # or it would be in a cache
        lists = [[stream] for stream in torch.ones(4, size)]
        limit = median_seconds({"ours": ours.step, "loop": partial(subtract, *lists)}, 0)
        share = f"{streams / 7 * limit['loop'] / limit['ours']:.0%}"
    return [duration(times["ours"]), f"{min(ratios):.2f}×", share]
