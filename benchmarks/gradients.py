"""Tables about work on gradients alone, and about sparse ones."""

import argparse
from functools import partial
from itertools import product

import torch

import fusestep
from benchmarks.contenders import (
    PYTORCH_PATHS,
    clipper,
    optimizer,
    parameters,
    params_of,
    sparse_gradients,
    sparse_run,
)
from benchmarks.measuring import Call, Rows, duration, in_rounds, median_seconds
from benchmarks.probes import seconds
from benchmarks.workloads import CLIPPING_COUNTS, CLIPPING_SIZES, among


def clip(args: argparse.Namespace) -> Rows:
    """clip_grad_norm_ when there is something to clip, against the faster of PyTorch's two paths."""
    yield ["tensors", *(f"{size:,} elements" for size in CLIPPING_SIZES)]
    for count in CLIPPING_COUNTS:
        yield [f"{count:,}", *(_clipping_cell(count, size, args) for size in CLIPPING_SIZES)]


def _clipping_cell(count: int, size: int, args: argparse.Namespace) -> str:
    def gradients() -> list[torch.Tensor]:
        params = [torch.empty(size, dtype=args.dtype) for _ in range(count)]  # never touched, so they take no room
        for param in params:
            param.grad = values.clone()
        return params

    values = torch.randn(size, dtype=args.dtype)
    sides = {"ours": (fusestep.clip_grad_norm_, {})}
    sides |= {label: (torch.nn.utils.clip_grad_norm_, PYTORCH_PATHS[label]) for label in ("loop", "foreach")}
    calls = {}
    for label, (function, path) in sides.items():
        params = gradients()
        calls[label] = clipper(function, params, **path)
        if not clips_rightly(calls[label], params):
            raise AssertionError(f"{label} clips {count} tensors of {size} elements wrongly")
    ours, *theirs = median_seconds(calls, args.seconds / 2).values()
    return f"{min(theirs) / ours:.1f}× ({duration(ours)})"


def clips_rightly(call: Call, params: list[torch.Tensor]) -> bool:
    """For equal gradients and a limit of about 1. PyTorch's norm of many or 16-bit values is itself inexact."""
    before = params[0].grad.to(torch.float64, copy=True)
    exact = before / max(before.norm() * len(params) ** 0.5, 1)
    call()
    return all((param.grad - exact).norm() <= 0.05 * exact.norm() for param in (params[0], params[-1]))


def zero(args: argparse.Namespace) -> Rows:
    """opt.zero_grad against the faster of PyTorch's loop and foreach. Making new gradients to free is not timed."""
    yield ["workload", "zeroing", "freeing"]
    for workload in among(args, "mlp", "1000x256", "lora", "resnet50"):
        sides = [(fusestep.optim, {}), *((torch.optim, PYTORCH_PATHS[label]) for label in ("loop", "foreach"))]
        optimizers = [optimizer(optim, "SGD", workload, args.dtype, **path) for optim, path in sides]
        zeroing = median_seconds({o: partial(o.zero_grad, set_to_none=False) for o in optimizers}, args.seconds / 2)
        if any(param.grad.any() for o in optimizers for param in params_of(o)):
            raise AssertionError(f"a gradient of {workload} was not zeroed")
        freeing = in_rounds({o: partial(_seconds_to_free, o) for o in optimizers}, args.seconds / 2)
        times = zeroing.values(), freeing.values()
        yield [workload, *(f"{min(theirs) / ours:.2f}× ({duration(ours)})" for ours, *theirs in times)]


def _seconds_to_free(opt: torch.optim.Optimizer) -> float:
    for param in opt.param_groups[0]["params"]:
        param.grad = torch.empty_like(param)
    return seconds(opt.zero_grad)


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
