"""Each table is a function that yields its heading and then its rows. Its docstring is the caption."""

import argparse
import os
from functools import partial
from itertools import product

import torch

import fusestep
from benchmarks import peers
from benchmarks.contenders import (
    OPERATIONS_PATHS,
    PYTORCH_PATHS,
    UNFUSED,
    clipper,
    in_turn,
    optimizer,
    parameters,
    sparse_gradients,
    sparse_run,
    stepper,
    under_scaler,
)
from benchmarks.gpu import gpu_clip, gpu_host, gpu_step
from benchmarks.low_memory import backward, precision
from benchmarks.measuring import Rows, against_ours, duration, median_seconds, peak_bytes
from benchmarks.probes import in_new_process
from benchmarks.sharded import sharded
from benchmarks.workloads import CLIPPING_GRID, WORKLOADS, Shapes


def step(args: argparse.Namespace) -> Rows:
    """A step on kernels, against PyTorch's three paths."""
    yield ["workload", "optimizer", "fusestep", *PYTORCH_PATHS]
    for workload, name in product(args.workloads, args.optimizers):
        calls = {"ours": stepper(fusestep.optim, name, workload, args.dtype)}
        for label, path in PYTORCH_PATHS.items():
            calls[label] = stepper(torch.optim, name, workload, args.dtype, **path)
        yield [workload, name, *against_ours(calls, args.seconds)]


def clip_step(args: argparse.Namespace) -> Rows:
    """A step with max_grad_norm, against clip_grad_norm_ and then each of PyTorch's paths."""
    return _clipped_steps(args, scaled=False)


def scaled_step(args: argparse.Namespace) -> Rows:
    """The same under a GradScaler: step and update, against unscale_, clip_grad_norm_, step and update."""
    return _clipped_steps(args, scaled=True)


def _clipped_steps(args: argparse.Namespace, scaled: bool) -> Rows:
    yield ["workload", "optimizer", "fusestep", *PYTORCH_PATHS]
    for workload, name in product(args.workloads, args.optimizers):
        ours = optimizer(fusestep.optim, name, workload, args.dtype, max_grad_norm=1.0)
        calls = {"ours": under_scaler(fusestep.GradScaler, ours) if scaled else ours.step}
        for label, path in PYTORCH_PATHS.items():
            theirs = optimizer(torch.optim, name, workload, args.dtype, **path)
            clip = clipper(torch.nn.utils.clip_grad_norm_, theirs.param_groups[0]["params"])
            calls[label] = under_scaler(torch.amp.GradScaler, theirs, clip) if scaled else in_turn(clip, theirs.step)
        yield [workload, name, *against_ours(calls, args.seconds)]


def unfused(args: argparse.Namespace) -> Rows:
    """The optimizers that PyTorch does not fuse, against the faster of its loop and foreach paths."""
    yield ["optimizer", *args.workloads]
    for name in UNFUSED:
        row = [name]
        for workload in args.workloads:
            calls = {"ours": stepper(fusestep.optim, name, workload, args.dtype)}
            for label in ("loop", "foreach"):
                calls[label] = stepper(
                    peers if name == "Lion" else torch.optim, name, workload, args.dtype, **PYTORCH_PATHS[label]
                )
            ours, *theirs = median_seconds(calls, args.seconds / 3).values()
            row.append(f"{min(theirs) / ours:.1f}×")
        yield row


def own_code(args: argparse.Namespace) -> Rows:
    """A user's AdamW against the built-in one, and ema_update_ against PyTorch's function for an AveragedModel."""
    yield ["workload", "a user's AdamW", "built in", "ema_update_", "PyTorch's"]
    for workload in args.workloads:
        steps = {optim.__name__: stepper(optim, "AdamW", workload, args.dtype) for optim in (peers, fusestep.optim)}
        row = against_ours(steps, args.seconds / 2)
        del steps
        ours, theirs, model = (
            [param.detach() for param in parameters(WORKLOADS[workload], args.dtype)] for _ in range(3)
        )
        averages = {
            "ours": partial(fusestep.ema_update_, ours, model, 0.001),
            "theirs": partial(torch.optim.swa_utils.get_ema_multi_avg_fn(0.999), theirs, model, None),
        }
        yield [workload, *row, *against_ours(averages, args.seconds / 2)]


def clip(args: argparse.Namespace) -> Rows:
    """clip_grad_norm_ when there is something to clip, against PyTorch's two paths."""
    yield ["tensors", "elements in each", "fusestep", "loop", "foreach"]
    for count, size in CLIPPING_GRID:
        shapes: Shapes = [(size,)] * count
        calls = {"ours": clipper(fusestep.clip_grad_norm_, parameters(shapes, args.dtype))}
        for label in ("loop", "foreach"):
            params = parameters(shapes, args.dtype)
            calls[label] = clipper(torch.nn.utils.clip_grad_norm_, params, **PYTORCH_PATHS[label])
        yield [f"{count:,}", f"{size:,}", *against_ours(calls, args.seconds / 2)]


def sparse(args: argparse.Namespace) -> Rows:
    """The first 50 steps on an embedding of width 64 with sparse gradients, against PyTorch's default path."""
    yield ["rows", "rows a step", "optimizer", "fusestep, a step", "default"]
    cases = {"SGD": ("SGD", {}), "SGD, momentum": ("SGD", {"momentum": 0.9}), "Adagrad": ("Adagrad", {})}
    for (rows, touched), label in product([(10**5, 256), (10**6, 256), (10**5, 4096)], cases):
        name, options = cases[label]
        grads = sparse_gradients(rows, touched, steps=50, dtype=args.dtype)
        calls = {
            optim.__name__: sparse_run(getattr(optim, name)(parameters([(rows, 64)], args.dtype), **options), grads)
            for optim in (fusestep.optim, torch.optim)
        }
        with torch.sparse.check_sparse_tensor_invariants(False):
            ours, theirs = median_seconds(calls, args.seconds / 2).values()
        yield [f"{rows:,}", f"{touched:,}", label, duration(ours / len(grads)), f"{theirs / ours:.2f}×"]


def scaling(args: argparse.Namespace) -> Rows:
    """Cost for each tensor of 4 elements under AdamW, each case in a new process. Linear growth keeps it level."""
    yield ["tensors", "groups", "construct", "first step", "step", "save and load", "memory"]
    for grouped, count in product([False, True], [10_000, 100_000]):
        *times, size = map(float, in_new_process("scaling", count, grouped))
        yield [f"{count:,}", f"{count if grouped else 1:,}", *map(duration, times), f"{size / 1e3:.1f} kB"]


def leaks(args: argparse.Namespace) -> Rows:
    """Growth of the process over 100,000 steps after a warm-up, with clipping, a sparse and a transposed gradient."""
    yield ["steps", "resident memory", "Python's blocks"]
    for kind in ("good", "skipped", "refused"):
        resident, blocks = map(int, in_new_process("leaks", kind))
        yield [kind, f"{resident / 1e3:.0f} kB", str(blocks)]


def operations(args: argparse.Namespace) -> Rows:
    """The PyTorch-operations back end, against the same path in PyTorch."""
    yield ["workload", "optimizer", *OPERATIONS_PATHS]
    for workload, name in product(args.workloads, args.optimizers):
        row = [workload, name]
        for label, path in OPERATIONS_PATHS.items():
            calls = {
                "ours": stepper(fusestep.optim, name, workload, args.dtype, **path),
                label: stepper(torch.optim, name, workload, args.dtype, **PYTORCH_PATHS[label]),
            }
            row.append(against_ours(calls, args.seconds / 2)[1])
        yield row


def memory(args: argparse.Namespace) -> Rows:
    """Peak temporary tensor memory of a step after the first, in MB."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would otherwise talk over the table
    yield ["workload", "optimizer", "kernels", "loop", "foreach", "PyTorch's foreach"]
    contenders = [(fusestep.optim, path) for path in ({}, *OPERATIONS_PATHS.values())]
    contenders.append((torch.optim, PYTORCH_PATHS["foreach"]))
    for workload, name in product(args.workloads, args.optimizers):
        peaks = [peak_bytes(stepper(optim, name, workload, args.dtype, **path)) for optim, path in contenders]
        yield [workload, name, *(f"{peak / 1e6:.2f}" for peak in peaks)]


def first(args: argparse.Namespace) -> Rows:
    """The first two steps on mlp in a new process: making state, and all of the compiling."""
    yield ["optimizer", "time"]
    for name in args.optimizers:
        yield [name, duration(float(*in_new_process("first_steps", name, args.dtype)))]


_ANYWHERE = (
    step,
    clip_step,
    scaled_step,
    unfused,
    own_code,
    precision,
    backward,
    sharded,
    clip,
    sparse,
    scaling,
    leaks,
    operations,
    memory,
    first,
    gpu_host,
)
TABLES = {table.__name__: table for table in (*_ANYWHERE, *((gpu_step, gpu_clip) if torch.cuda.is_available() else ()))}
