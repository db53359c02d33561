"""Tables about training in less memory."""

import argparse
import os
from contextlib import nullcontext

import torch

import fusestep
from benchmarks.contenders import stepper
from benchmarks.measuring import Call, Rows, duration, median_seconds, peak_bytes
from benchmarks.workloads import among
from examples.gpt import GPT

WAYS = ("set_to_none=False", "set_to_none=True", "step_in_backward")


def precision(args: argparse.Namespace) -> Rows:
    """AdamW on bfloat16 weights with each precision, against PyTorch's fused=True in bfloat16 and in float32."""
    yield ["workload", "precision", "fusestep", "bfloat16", "float32"]
    for workload in among(args, "resnet50", "gpt2"):
        calls: dict[object, Call] = {
            choice: stepper(fusestep.optim, "AdamW", workload, torch.bfloat16, precision=choice)
            for choice in (None, "full", "stochastic")
        }
        peers = torch.bfloat16, torch.float32
        calls |= {dtype: stepper(torch.optim, "AdamW", workload, dtype, fused=True) for dtype in peers}
        times = median_seconds(calls, args.seconds)
        for choice in (None, "full", "stochastic"):
            ratios = [f"{times[dtype] / times[choice]:.2f}×" for dtype in peers]
            yield [workload, str(choice), duration(times[choice]), *ratios]


def backward(args: argparse.Namespace) -> Rows:
    """A GPT under AdamW in float32: an iteration's time, and its peak memory beyond weights and state, in MB."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    yield ["width", "weights", "tokens", "gradients", "time", "peak"]
    for width, batch in ((128, 8), (512, 2), (512, 16)):
        models = {way: GPT(64, width, depth=8) for way in WAYS}
        calls = {way: _iteration(model, way, torch.randint(256, (batch, 65))) for way, model in models.items()}
        size = sum(param.nbytes for param in models[WAYS[0]].parameters())
        for way, time in median_seconds(calls, args.seconds).items():
            peak = peak_bytes(calls[way]) + (size if way == WAYS[0] else 0)  # those gradients are there beforehand
            yield [str(width), f"{size / 1e6:.1f}", str(batch * 64), way, duration(time), f"{peak / 1e6:.1f}"]


def _iteration(model: GPT, way: str, text: torch.Tensor) -> Call:
    optimizer = fusestep.optim.AdamW(model.parameters(), lr=1e-5)

    def call() -> None:
        loss = model(text)
        with fusestep.step_in_backward(optimizer) if way == "step_in_backward" else nullcontext():
            loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=way != "set_to_none=False")

    return call
