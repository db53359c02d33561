"""Tables about the other optimizers, a user's own code, and the operations back end."""

import argparse
import os
from functools import partial
from itertools import product
from typing import Any

import torch

import fusestep
from benchmarks import handwritten
from benchmarks.contenders import (
    OPERATIONS_PATHS,
    PYTORCH_PATHS,
    UNFUSED,
    optimizer,
    parameters,
    peers_of,
    stepper,
)
from benchmarks.measuring import Call, Rows, against_ours, median_seconds, peak_bytes
from benchmarks.steps import LR, is_right
from benchmarks.workloads import WORKLOADS, among, shapes_of


def _checked_step(optim: Any, name: str, workload: str, dtype: torch.dtype, **path: bool) -> Call:
    opt = optimizer(optim, name, workload, dtype, lr=LR, **path)
    if not is_right(opt, opt.step, name, clips=False):
        raise AssertionError(f"{optim.__name__}.{name} is wrong on {workload} with {path}")
    return opt.step


def unfused(args: argparse.Namespace) -> Rows:
    """The optimizers that PyTorch does not fuse, against the faster of its loop and foreach paths."""
    workloads = among(args, "1000x256", "lora", "gpt2")
    yield ["optimizer", *workloads]
    for name in UNFUSED:
        row = [name]
        for workload in workloads:
            sides = {"ours": (fusestep.optim, {})}
            sides |= {label: (peers_of(name), PYTORCH_PATHS[label]) for label in ("loop", "foreach")}
            calls = {
                label: _checked_step(optim, name, workload, args.dtype, **path)
                for label, (optim, path) in sides.items()
            }
            ours, *theirs = median_seconds(calls, args.seconds / 3).values()
            row.append(f"{min(theirs) / ours:.1f}×")
        yield row


def own_code(args: argparse.Namespace) -> Rows:
    """A user's AdamW against the built-in one, and ema_update_ against PyTorch's function for an AveragedModel."""
    yield ["workload", "a user's AdamW", "built in", "ema_update_", "PyTorch's"]
    for workload in among(args, "1000x256", "lora", "gpt2"):
        steps = {
            optim.__name__: stepper(optim, "AdamW", workload, args.dtype) for optim in (handwritten, fusestep.optim)
        }
        row = against_ours(steps, args.seconds / 2)
        del steps
        ours, theirs, model = (
            [param.detach() for param in parameters(shapes_of(workload), args.dtype)] for _ in range(3)
        )
        averages = {
            "ours": partial(fusestep.ema_update_, ours, model, 0.001),
            "theirs": partial(torch.optim.swa_utils.get_ema_multi_avg_fn(0.999), theirs, model, None),
        }
        yield [workload, *row, *against_ours(averages, args.seconds / 2)]


def operations(args: argparse.Namespace) -> Rows:
    """The PyTorch-operations back end, against the same path in PyTorch."""
    yield ["workload", "optimizer", *OPERATIONS_PATHS]
    for workload, name in product(among(args, *WORKLOADS), args.optimizers):
        row = [workload, name]
        for label, path in OPERATIONS_PATHS.items():
            calls = {
                "ours": _checked_step(fusestep.optim, name, workload, args.dtype, **path),
                label: _checked_step(torch.optim, name, workload, args.dtype, **PYTORCH_PATHS[label]),
            }
            row.append(against_ours(calls, args.seconds / 2)[1])
        yield row


def memory(args: argparse.Namespace) -> Rows:
    """Peak temporary tensor memory of a step after the first, in MB."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would otherwise talk over the table
    yield ["workload", "optimizer", "kernels", "loop", "foreach", "PyTorch's foreach"]
    contenders = [(fusestep.optim, path) for path in ({}, *OPERATIONS_PATHS.values())]
    contenders.append((torch.optim, PYTORCH_PATHS["foreach"]))
    for workload, name in product(among(args, *WORKLOADS), args.optimizers):
        peaks = [peak_bytes(stepper(optim, name, workload, args.dtype, **path)) for optim, path in contenders]
        yield [workload, name, *(f"{peak / 1e6:.2f}" for peak in peaks)]
