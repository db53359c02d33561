"""Tables about the step of the optimizers that peers fuse too. A peer's time counts only if its result is right."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch

import fusestep
from benchmarks.contenders import (
    OPTIMIZERS,
    PYTORCH_PATHS,
    clipper,
    in_turn,
    optimizer,
    params_of,
    peers_of,
    under_scaler,
)
from benchmarks.measuring import Call, Rows, duration, median_seconds
from benchmarks.workloads import NAMES, WORKLOADS, among

LR = 0.1  # large enough that a wrong step shows in bfloat16

# Takes an optimizer's name, a workload, a dtype and a rate. Gives the optimizer and its step, or None if it has none.
Peer = Callable[..., tuple[torch.optim.Optimizer, Call] | None]


def _pytorch(path: Mapping[str, bool], *case: Any, lr: float) -> tuple[torch.optim.Optimizer, Call]:
    opt = optimizer(torch.optim, *case, lr=lr, **path)
    return opt, opt.step


def _compiled(*case: Any, lr: float) -> tuple[torch.optim.Optimizer, Call]:
    torch.compiler.reset()
    opt = optimizer(torch.optim, *case, lr=lr)
    return opt, torch.compile(opt.step)


def _deepspeed(name: str, *case: Any, lr: float) -> tuple[torch.optim.Optimizer, Call] | None:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    if name != "AdamW":
        return None
    opt = optimizer(argparse.Namespace(AdamW=DeepSpeedCPUAdam), name, *case, lr=lr, weight_decay=0.01)
    return opt, opt.step


PEERS: dict[str, Peer] = {label: partial(_pytorch, path) for label, path in PYTORCH_PATHS.items()}
SLOW_PEERS: dict[str, Peer] = {"compile": _compiled, "deepspeed": _deepspeed}


def is_right(opt: torch.optim.Optimizer, call: Call, name: str, clips: bool) -> bool:
    """Takes two steps, and compares the ends of some weights, and their state, with PyTorch's loop in float64.

    The error may be three times that loop's own in the same dtype, and a twentieth of the change: PyTorch's norm of
    large or 16-bit gradients is itself inexact.
    """
    rates = {param: group["lr"] for group in opt.param_groups for param in group["params"]}
    params = list(rates)
    sample = list(dict.fromkeys([params[0], max(params, key=torch.numel), params[-1]]))
    factor = min(1 / fusestep.get_total_norm(p.grad for p in params).item(), 1) if clips else 1
    results = []
    for dtype in (torch.float64, params[0].dtype):
        groups = [{"params": [_end(param).to(dtype)], "lr": rates[param]} for param in sample]
        reference = getattr(peers_of(name), name)(groups, lr=LR, foreach=False, **OPTIMIZERS.get(name, {}))
        for twin, param in zip(params_of(reference), sample, strict=True):
            twin.grad = _end(param.grad).to(dtype) * factor
        reference.step()
        reference.step()
        results.append(_values(reference, params_of(reference)))
    start, (exact, usual) = torch.cat(list(map(_end, sample))), results
    call()
    call()
    found = _values(opt, sample)
    change = {key: value - start if key == "weights" else value for key, value in exact.items()}
    return all(
        (found[key] - exact[key]).norm() <= 3 * (usual[key] - exact[key]).norm() + 0.05 * change[key].norm()
        for key in exact
    )


def _end(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten()[-4096:].to(torch.float64, copy=True)


def _values(opt: torch.optim.Optimizer, params: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    rows = [{"weights": param, **opt.state[param]} for param in params]
    return {key: torch.cat([_end(row[key]) for row in rows]) for key in rows[0] if key != "step"}


def _race(
    case: tuple[str, str, torch.dtype], peers: Mapping[str, Peer], seconds: float, clips: bool, scaled: bool = False
) -> tuple[str, str, list[str]]:
    """Our time, the ratio against the fastest peer, and the ratio against each."""
    ours = optimizer(fusestep.optim, *case, lr=LR, max_grad_norm=1.0 if clips else None)
    calls = {"ours": under_scaler(fusestep.GradScaler, ours) if scaled else ours.step}
    if not is_right(ours, calls["ours"], case[0], clips):
        raise AssertionError(f"fusestep's own result is wrong for {case}")
    cells = dict.fromkeys(peers, "-")
    for label, make in peers.items():
        if made := make(*case, lr=LR):
            opt, call = made
            if clips:
                clip = clipper(torch.nn.utils.clip_grad_norm_, params_of(opt))
                call = under_scaler(torch.amp.GradScaler, opt, clip) if scaled else in_turn(clip, call)
            cells[label] = "wrong"
            if is_right(opt, call, case[0], clips):
                calls[label] = call
    times = median_seconds(calls, seconds)
    time = times.pop("ours")
    cells |= {label: f"{theirs / time:.2f}×" for label, theirs in times.items()}
    return duration(time), f"{min(times.values()) / time:.2f}×", list(cells.values())


def _each_peer(args: argparse.Namespace, names: list[str], **kind: bool) -> Rows:
    yield ["workload", "optimizer", "fusestep", "PyTorch's fastest", *PEERS]
    for workload, name in product(among(args, *NAMES), names):
        time, best, cells = _race((name, workload, args.dtype), PEERS, args.seconds, **kind)
        yield [workload, name, time, best, *cells]


def step(args: argparse.Namespace) -> Rows:
    """A step, against PyTorch's three paths."""
    return _each_peer(args, args.optimizers, clips=False)


def clip_step(args: argparse.Namespace) -> Rows:
    """A step with max_grad_norm, against clip_grad_norm_ and then each of PyTorch's paths."""
    return _each_peer(args, args.optimizers, clips=True)


def scaled_step(args: argparse.Namespace) -> Rows:
    """A GradScaler's step and update with max_grad_norm, against unscale_, clip_grad_norm_, step and update."""
    return _each_peer(args, args.optimizers[-1:], clips=True, scaled=True)


def _fastest_peer(args: argparse.Namespace, dtype: torch.dtype) -> Rows:
    name = args.optimizers[-1]
    yield ["workload", f"{name}'s step", "with clipping"]
    for workload in among(args, *NAMES):
        races = [_race((name, workload, dtype), PEERS, args.seconds / 2, clips) for clips in (False, True)]
        yield [
            workload,
            *(f"{best} ({time})" + ", but one is wrong" * ("wrong" in cells) for time, best, cells in races),
        ]


def bfloat16(args: argparse.Namespace) -> Rows:
    """In bfloat16, against the fastest peer."""
    return _fastest_peer(args, torch.bfloat16)


def one_thread(args: argparse.Namespace) -> Rows:
    """On one thread, against the fastest peer."""
    with _threads(1):
        yield from _fastest_peer(args, args.dtype)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def slow_peers(args: argparse.Namespace) -> Rows:
    """A step without and with clipping, against torch.compile of PyTorch's and against DeepSpeed's CPU Adam."""
    peers = {"fused": PEERS["fused"]} | {label: SLOW_PEERS[label] for label in args.peers}
    yield ["workload", "optimizer", "clipped", "fusestep", *peers]
    for workload, name, clips in product(among(args, *WORKLOADS), args.optimizers, (False, True)):
        time, _, cells = _race((name, workload, args.dtype), peers, args.seconds, clips)
        yield [workload, name, "yes" if clips else "no", time, *cells]


def limit(args: argparse.Namespace) -> Rows:
    """Bytes read and written by a step, in GB a second, beside the best of some plain loops over as much memory."""
    yield ["workload", "optimizer", "step", "best loop", "which", "share"]
    for workload, name in product(among(args, "resnet50", "gpt2"), args.optimizers):
        opt = optimizer(fusestep.optim, name, workload, args.dtype)
        opt.step()
        size = sum(param.nbytes for param in params_of(opt))
        written = 1 + sum(value.dim() > 0 for value in next(iter(opt.state.values())).values())
        whole = torch.ones((written + 1) * size // 4)
        x, y = whole.chunk(2)
        streams = whole.chunk(written + 1)
        calls = {  # each with the multiple of `size` that it moves
            "step": (opt.step, 2 * written + 1),
            "mul_": (partial(whole.mul_, 1.0), 2 * (written + 1)),
            "add_": (partial(x.add_, y, alpha=0.0), 1.5 * (written + 1)),
            "copy_": (partial(x.copy_, y), written + 1),
            "streams": (partial(subtract, *([stream] for stream in streams)), 2 * written + 1),
        }
        times = median_seconds({label: call for label, (call, _) in calls.items()}, args.seconds)
        rates = {label: calls[label][1] * size / time / 1e9 for label, time in times.items()}
        ours = rates.pop("step")
        best = max(rates, key=rates.__getitem__)
        yield [workload, name, f"{ours:.1f}", f"{rates[best]:.1f}", best, f"{ours / rates[best]:.0%}"]


@fusestep.foreach
def subtract(*streams: Any) -> Any:
    """A step's traffic with next to no arithmetic: it reads all, and writes all but the last."""
    return tuple(streams[-1] - stream for stream in streams[:-1])
