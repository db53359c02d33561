"""Tables about the GPU back end."""

import argparse
import random
from itertools import product

import torch

import fusestep
from benchmarks.contenders import clipper, in_turn, optimizer, parameters, params_of
from benchmarks.measuring import Call, Rows, against_ours, cells_against_first, median_seconds
from benchmarks.probes import in_new_process
from benchmarks.workloads import CLIPPING_COUNTS, CLIPPING_SIZES, WORKLOADS, among

DEVICE = "cuda"


def gpu_host(args: argparse.Namespace) -> Rows:
    """The host's time on the GPU back end, with a stand-in driver. It needs Triton, but no GPU."""
    yield ["tensors", "AdamW", "fused", "with max_grad_norm", "foreach, then fused", "clip_grad_norm_", "foreach"]
    counts = 6, 100, 1000
    times = map(float, in_new_process("host_times", counts, args.seconds, FUSESTEP_BACKEND="triton"))
    for count in counts:
        pairs = [{"ours": next(times), "theirs": next(times)} for _ in range(3)]
        yield [f"{count:,}", *(cell for pair in pairs for cell in cells_against_first(pair))]


def gpu_step(args: argparse.Namespace) -> Rows:
    """A step on the GPU, and one with clipping, against PyTorch. The last column is a share of a copy's bandwidth."""
    yield [
        "workload",
        "optimizer",
        "fusestep",
        "foreach",
        "fused",
        "clipped",
        "foreach, clipped",
        "fused, clipped",
        "bandwidth",
    ]
    for workload, name in product(among(args, *WORKLOADS), args.optimizers):
        ours = optimizer(fusestep.optim, name, workload, args.dtype, DEVICE)
        peers = [optimizer(torch.optim, name, workload, args.dtype, DEVICE, **{flag: True}) for flag in _flags(name)]
        plain = {"ours": ours.step} | {str(index): peer.step for index, peer in enumerate(peers)}
        row = against_ours(plain, args.seconds / 3) + ["-"] * (2 - len(peers))
        share = _bandwidth_share(ours, args.seconds / 3)
        ours.max_grad_norm = 1.0
        clipped = {"ours": ours.step}
        for index, peer in enumerate(peers):
            clip = clipper(torch.nn.utils.clip_grad_norm_, peer.param_groups[0]["params"], foreach=True)
            clipped[str(index)] = in_turn(clip, peer.step)
        row += against_ours(clipped, args.seconds / 3) + ["-"] * (2 - len(peers))
        yield [workload, name, *row, f"{share:.0%}"]


def gpu_loop(args: argparse.Namespace) -> Rows:
    """A clipped step as a training loop takes it: with a new rate each time, and gradients at new addresses."""
    yield ["workload", "optimizer", "fusestep", "foreach, then fused"]
    for workload, name in product(among(args, *WORKLOADS), args.optimizers):
        ours = optimizer(fusestep.optim, name, workload, args.dtype, DEVICE, max_grad_norm=1.0)
        peer = optimizer(torch.optim, name, workload, args.dtype, DEVICE, **{_flags(name)[-1]: True})
        clip = clipper(torch.nn.utils.clip_grad_norm_, params_of(peer), foreach=True)
        calls = {"ours": _in_a_loop(ours, ours.step), "theirs": _in_a_loop(peer, in_turn(clip, peer.step))}
        yield [workload, name, *against_ours(calls, args.seconds)]


def _in_a_loop(opt: torch.optim.Optimizer, step: Call) -> Call:
    """Both sides pay alike for the scheduler, and for assigning the gradients."""
    params, generator = params_of(opt), random.Random(0)
    grads = [(param.grad, param.grad.clone()) for param in params]
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99999)
    opt.step()  # or the scheduler would warn

    def call() -> None:
        choices = generator.getrandbits(len(params))  # so that a table seldom comes again
        for index, (param, pair) in enumerate(zip(params, grads, strict=True)):
            param.grad = pair[choices >> index & 1]
        step()
        scheduler.step()

    return call


def gpu_clip(args: argparse.Namespace) -> Rows:
    """clip_grad_norm_ on the GPU, when there is something to clip."""
    yield ["tensors", "elements in each", "fusestep", "foreach"]
    for count, size in product(CLIPPING_COUNTS[:3], CLIPPING_SIZES):
        ours, theirs = (parameters([(size,)] * count, args.dtype, DEVICE) for _ in range(2))
        calls = {
            "ours": clipper(fusestep.clip_grad_norm_, ours),
            "foreach": clipper(torch.nn.utils.clip_grad_norm_, theirs, foreach=True),
        }
        yield [f"{count:,}", f"{size:,}", *against_ours(calls, args.seconds / 3)]


def _flags(name: str) -> list[str]:
    """PyTorch fuses few optimizers on a GPU."""
    return ["foreach", "fused"] if name in ("SGD", "Adam", "AdamW") else ["foreach"]


def _bandwidth_share(opt: torch.optim.Optimizer, seconds: float) -> float:
    """A step reads gradients, and reads and writes everything else. The copy moves as many bytes."""
    params = opt.param_groups[0]["params"]
    moved = sum(3 * param.nbytes + 2 * sum(value.nbytes for value in opt.state[param].values()) for param in params)
    source, target = (torch.zeros(moved // 8, device=DEVICE) for _ in range(2))
    times = median_seconds({"step": opt.step, "copy": lambda: target.copy_(source)}, seconds)
    return times["copy"] / times["step"]
