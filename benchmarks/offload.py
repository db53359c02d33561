"""Tables about state that is kept on the host."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks import gpu
from benchmarks.contenders import Builder, deepspeed_adamw, ours, parameters, stepping
from benchmarks.races import OURS, ROUNDED, Contender, Makers, Rows, checked, timed
from benchmarks.workloads import WORKLOADS, among

STORAGES = {"none": {}, 'precision="full"': {"precision": "full"}, "state_bits=8": {"state_bits": 8}}
STORAGES |= {'precision="full", state_bits=8': {"precision": "full", "state_bits": 8}}


def offload_host(args: argparse.Namespace) -> Rows:
    """The host's share of a clipped, offloaded step of bfloat16 AdamW, against DeepSpeed's CPU Adam."""
    for workload in among(args, "gpt2"):
        for label, options in STORAGES.items():
            builders = {OURS: stepping(ours("AdamW", max_grad_norm=1.0, **options)), "DeepSpeed": _on_float32_copies}
            yield _row(workload, label, builders, "cpu", args.seconds)


def gpu_offload(args: argparse.Namespace) -> Rows:
    """A clipped step of bfloat16 AdamW with offload=True, copies included, against the same on the GPU."""
    for workload in among(args, "lora", "gpt2"):
        for label, options in STORAGES.items():
            kind = partial(ours, "AdamW", max_grad_norm=1.0, **options)
            builders = {OURS: stepping(kind(offload=True)), "on the GPU": stepping(kind())}
            yield _row(workload, label, builders, gpu.DEVICE, args.seconds / 4)


def _row(workload: str, label: str, builders: dict[str, Builder], device: str, seconds: float) -> dict[str, object]:
    def make(build: Builder) -> Callable[[], Contender]:
        return lambda: build(parameters(WORKLOADS[workload], torch.bfloat16, device))

    makers: Makers = {name: make(build) for name, build in builders.items()}
    return {"workload": workload, "options": label, "seconds": timed(checked(makers, tolerance=ROUNDED), seconds)}


def _on_float32_copies(params: list[Tensor]) -> Contender:
    """As under ZeRO-Offload, the copies are one flat tensor, and the gradients are widened before they are clipped."""
    flat = torch.cat([param.detach().flatten() for param in params]).float().requires_grad_()
    flat.grad = torch.empty_like(flat)
    sizes, optimizer = [param.numel() for param in params], deepspeed_adamw([flat])
    triples = list(zip(params, flat.detach().split(sizes), flat.grad.split(sizes), strict=True))

    def step() -> None:
        for param, _, grad in triples:
            grad.copy_(param.grad.view(-1))
        # On one long tensor, `dot` is both faster and more exact than `norm`.
        flat.grad.mul_((flat.grad.dot(flat.grad).sqrt() + 1e-6).reciprocal().clamp(max=1))
        optimizer.step()
        for param, weight, _ in triples:
            param.detach().view(-1).copy_(weight)

    return Contender(params, step)
