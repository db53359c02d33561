"""Tables about the GPU back end."""

import argparse
import math
import random
from collections.abc import Iterator
from functools import partial
from itertools import product
from unittest import mock

import torch
from torch import Tensor

import fusestep
from benchmarks.contenders import (
    Builder,
    Kind,
    clip_of,
    clipping_alone,
    clipping_first,
    in_turn,
    on_shapes,
    ours,
    parameters,
    paths_of,
    stepping,
)
from benchmarks.gpu_code import SHAPE, STEPS
from benchmarks.measuring import seconds_of
from benchmarks.races import OURS, Contender, Rows, checked, on_gradients, on_noise, timed
from benchmarks.stand_in import install_driver
from benchmarks.steps import TRAFFIC
from benchmarks.workloads import WORKLOADS, among
from fusestep._runtime import device_support

DEVICE = "cuda"
COUNTS = 6, 100, 1000  # of tensors


def gpu_host(args: argparse.Namespace) -> Rows:
    """The host's time on the GPU back end, with a stand-in driver. It needs Triton, but no GPU."""
    install_driver("sm_90")
    paths = paths_of("AdamW")
    races = {
        "AdamW, against fused": (stepping(ours("AdamW")), stepping(paths["fused"]), stepping(paths["loop"]), on_noise),
        "the same, clipped": (
            stepping(ours("AdamW", max_grad_norm=1.0)),
            clipping_first(paths["fused"], foreach=True),
            clipping_first(paths["loop"]),
            on_noise,
        ),
        "`clip_grad_norm_`, against foreach": (
            clipping_alone(fusestep.clip_grad_norm_),
            *(clipping_alone(torch.nn.utils.clip_grad_norm_, foreach=flag) for flag in (True, False)),
            on_gradients,
        ),
    }
    for (work, (own, peer, loop, trial)), count in product(races.items(), COUNTS):
        shapes = [(8,)] * count
        stock = checked(on_shapes(shapes, {"loop": loop, "PyTorch": peer}), trial)["PyTorch"]
        contender = own(parameters(shapes))
        trial(contender)  # compiles. Nothing runs, so there is no result to check
        times = timed({OURS: contender.step, "PyTorch": stock}, args.seconds)
        yield {"work": work, "tensors": f"{count:,} tensors", "seconds": times}


def gpu_step(args: argparse.Namespace) -> Rows:
    """A step on the GPU, without and with clipping. The share is of a copy's bandwidth."""
    for row, own, peers in _cases(args):
        shapes, is_clipped = WORKLOADS[row["workload"]], row["clipped"] == "yes"
        builders = {label: clipping_first(kind) if is_clipped else stepping(kind) for label, kind in peers.items()}
        steps = checked(on_shapes(shapes, {OURS: stepping(own)} | builders, DEVICE))
        row["seconds"] = timed(steps, args.seconds / 2)
        if callable(steps[OURS]):
            moved = (TRAFFIC[row["optimizer"]] + is_clipped) * sum(map(math.prod, shapes))
            source, target = torch.zeros(2, moved // 2, device=DEVICE)
            times = timed({OURS: steps[OURS], "copy": lambda x=source, y=target: y.copy_(x)}, args.seconds / 2)
            row["share of the memory limit"] = times["copy"] / times[OURS]
        yield row


def gpu_loop(args: argparse.Namespace) -> Rows:
    """A step as a training loop takes it: with a new rate each time, and gradients at new addresses."""
    for row, own, peers in _cases(args):
        label, peer = peers.popitem()
        builders = {OURS: _in_a_loop(own, False), label: _in_a_loop(peer, row["clipped"] == "yes")}
        yield row | {"seconds": timed(checked(on_shapes(WORKLOADS[row["workload"]], builders, DEVICE)), args.seconds)}


def _cases(args: argparse.Namespace) -> Iterator[tuple[dict[str, str], Kind, dict[str, Kind]]]:
    """Yields a row's labels, fusestep's optimizer, and PyTorch's paths but the loop."""
    workloads = among(args, "mlp", "1000x256", "lora", "gpt2")
    for workload, name, limit in product(workloads, args.optimizers or ("SGD", "AdamW"), (None, 1.0)):
        labels = {"workload": workload, "optimizer": name, "clipped": "yes" if limit else "no"}
        peers = {label: kind for label, kind in paths_of(name).items() if label != "loop"}
        yield labels, ours(name, max_grad_norm=limit), peers


def _in_a_loop(kind: Kind, clips: bool) -> Builder:
    """Both sides pay alike for the scheduler, and for assigning the gradients."""

    def build(params: list[Tensor]) -> Contender:
        optimizer, generator = kind(params), random.Random(0)
        grads = [(param.grad, param.grad.clone()) for param in params]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99999)

        def move_gradients() -> None:
            choices = generator.getrandbits(len(params))  # so that a table of addresses seldom comes again
            for index, (param, pair) in enumerate(zip(params, grads, strict=True)):
                param.grad = pair[choices >> index & 1]

        return Contender(params, in_turn(*[clip_of(params)] * clips, optimizer.step, scheduler.step, move_gradients))

    return build


def gpu_clip(args: argparse.Namespace) -> Rows:
    """clip_grad_norm_ on the GPU, when there is something to clip."""
    builders = {OURS: clipping_alone(fusestep.clip_grad_norm_)}
    builders["foreach"] = clipping_alone(torch.nn.utils.clip_grad_norm_, foreach=True)
    for count, size in product(COUNTS, (16, 256, 65536)):
        times = timed(checked(on_shapes([(size,)] * count, builders, DEVICE), on_gradients), args.seconds / 2)
        yield {"tensors": f"{count:,} of {size:,} elements", "seconds": times}


def gpu_checks(args: argparse.Namespace) -> Rows:
    """The first-use checks that each step adds to those before it, once their kernels are compiled."""
    guarded = ours("AdamW", state_bits=8, max_grad_norm=1.0, nonfinite="skip"), torch.bfloat16
    for label, (kind, dtype) in (STEPS | {"8-bit AdamW, bfloat16, clipped, may skip": guarded}).items():
        with mock.patch.object(device_support, "failure_in", wraps=device_support.failure_in) as failure_in:
            stepping(kind)(parameters([SHAPE], dtype, DEVICE)).step()
        for number, subject, check in (call.args for call in failure_in.call_args_list if call.args[1] != "Triton"):
            again = partial(device_support.failure_in, number, subject, check)
            yield {"step": label, "check of": subject, "time": min(seconds_of(again) for _ in range(3))}
