"""Times fusestep beside PyTorch's own paths, and prints Markdown tables. Ratios above 1 favour fusestep."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch

import fusestep
from benchmarks.measuring import Call, median_seconds, peak_bytes
from benchmarks.workloads import CLIPPING_GRID, WORKLOADS, Shapes

OPTIMIZERS: dict[str, dict[str, Any]] = {"SGD": {"momentum": 0.9}, "Adagrad": {}, "AdamW": {}}
PYTORCH_PATHS = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
OPERATIONS_PATHS = {"loop": {"foreach": False}, "foreach": {"fused": False}}

Rows = Iterator[list[str]]


def parameters(shapes: Shapes, dtype: torch.dtype) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    params = []
    for shape in shapes:
        param = torch.randn(shape, dtype=dtype, generator=generator, requires_grad=True)
        param.grad = torch.randn(shape, dtype=dtype, generator=generator)
        params.append(param)
    return params


def optimizer(optim: Any, name: str, workload: str, dtype: torch.dtype, **options: Any) -> torch.optim.Optimizer:
    return getattr(optim, name)(parameters(WORKLOADS[workload], dtype), lr=1e-3, **OPTIMIZERS[name], **options)


def stepper(optim: Any, name: str, workload: str, dtype: torch.dtype, **path: bool) -> Call:
    return optimizer(optim, name, workload, dtype, **path).step


def in_turn(*calls: Call) -> Call:
    return lambda: [call() for call in calls]


def under_scaler(kind: type[torch.amp.GradScaler], opt: torch.optim.Optimizer, clip: Call | None = None) -> Call:
    # No backward() renews the gradients, so a real scale would soon divide them down to denormals. Any scale costs
    # both sides the same work.
    scaler = kind("cpu", init_scale=1.00001, growth_interval=2**30)
    scaler.scale(torch.ones(()))
    before = [lambda: scaler.unscale_(opt), clip] if clip else []
    return in_turn(*before, lambda: scaler.step(opt), scaler.update)


def clipper(clip: Callable[..., Any], params: list[torch.Tensor], **path: bool) -> Call:
    limit = 1.0

    def call() -> None:
        nonlocal limit
        limit *= 0.9999  # under a fixed limit, only the first call would have anything to clip
        clip(params, limit, **path)

    return call


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def against_ours(calls: dict[str, Call], seconds: float) -> list[str]:
    ours, *peers = median_seconds(calls, seconds).values()
    return [duration(ours), *(f"{peer / ours:.2f}×" for peer in peers)]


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
        code = f"from benchmarks.__main__ import *; print(first_steps({name!r}, {args.dtype}))"
        yield [name, duration(float(subprocess.check_output([sys.executable, "-c", code])))]


def first_steps(name: str, dtype: torch.dtype) -> float:
    call = stepper(fusestep.optim, name, "mlp", dtype)
    start = time.perf_counter()
    call()
    call()
    return time.perf_counter() - start


TABLES = {table.__name__: table for table in (step, clip_step, scaled_step, clip, operations, memory, first)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for flag, choices in (("--tables", TABLES), ("--workloads", WORKLOADS), ("--optimizers", OPTIMIZERS)):
        parser.add_argument(flag, nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--dtype", choices=["float32", "float64", "bfloat16", "float16"], default="float32")
    parser.add_argument("--seconds", type=float, default=3.0, help="to spend on each row (default: 3)")
    args = parser.parse_args()
    print(
        f"fusestep {fusestep.__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads, {args.dtype}"
    )
    args.dtype = getattr(torch, args.dtype)
    for name in args.tables:
        print(f"\n{TABLES[name].__doc__}\n")
        for number, row in enumerate(TABLES[name](args)):
            print("| " + " | ".join(row) + " |", flush=True)
            if number == 0:
                print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
