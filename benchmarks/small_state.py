"""Tables about training in less memory: `state_bits`, `precision` and `step_in_backward`."""

import argparse
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch

import fusestep
from benchmarks import streams
from benchmarks.contenders import (
    bitsandbytes_optimizer,
    on_shapes,
    ours,
    parameters,
    state_bytes,
    stepping,
    theirs,
    torchao_optimizer,
)
from benchmarks.measuring import Call, peak_bytes
from benchmarks.races import OURS, ROUNDED, Rows, checked, timed
from benchmarks.workloads import WORKLOADS, Shapes, among
from examples.gpt import GPT

# The weights' dtype, `precision` and `state_bits`.
WAYS = [(torch.float32, "auto", 16), (torch.float32, "auto", 8)]
WAYS += [(torch.bfloat16, choice, 8) for choice in ("auto", "full")]
SIZES = {"width": 512, "depth": 8}  # of the GPT whose memory is measured
BATCHES = 2, 16
FREEING = "set_to_none=False", "set_to_none=True", "step_in_backward"


def state_bits(args: argparse.Namespace) -> Rows:
    """AdamW with small state, against PyTorch's fused=True in float32."""
    for workload, (dtype, choice, bits) in product(among(args, "lora", "gpt2"), WAYS):
        shapes = WORKLOADS[workload]
        makers = {OURS: partial(_adamw, ours, shapes, dtype, precision=choice, state_bits=bits)}
        makers |= on_shapes(shapes, {"fused": stepping(theirs("AdamW", fused=True))})
        times = timed(checked(makers, tolerance=ROUNDED), args.seconds)
        yield _labels(dtype, choice, bits) | {"workload": workload, "seconds": times}


def precision(args: argparse.Namespace) -> Rows:
    """AdamW in bfloat16, against PyTorch's fused=True in float32 and in bfloat16."""
    for workload, choice in product(among(args, "lora", "gpt2"), ("auto", "full", None)):
        shapes = WORKLOADS[workload]
        makers = {OURS: partial(_adamw, ours, shapes, torch.bfloat16, precision=choice)}
        for dtype in (torch.float32, torch.bfloat16):
            makers[f"fused, {_name(dtype)}"] = partial(_adamw, theirs, shapes, dtype, fused=True)
        times = timed(checked(makers, tolerance=ROUNDED), args.seconds)
        yield {"workload": workload, "precision": str(choice), "seconds": times}


def _adamw(side: Any, shapes: Shapes, dtype: torch.dtype, **options: Any) -> Any:
    return stepping(side("AdamW", **options))(parameters(shapes, dtype))


def state_memory(args: argparse.Namespace) -> Rows:
    """A GPT's first two iterations under AdamW: the state alone, and the peak of all tensors, in bytes a parameter."""
    for dtype, choice, bits in [(torch.float32, "auto", None), *WAYS]:
        model, sizes = GPT(8, **SIZES).to(dtype), []
        peak = peak_bytes(partial(_train, model, sizes, precision=choice, state_bits=bits))
        count = sum(param.numel() for param in model.parameters())
        yield _labels(dtype, choice, bits) | {"state": sizes[0], "peak": peak / count + dtype.itemsize}


def _train(model: GPT, sizes: list[float], **options: Any) -> None:
    optimizer = fusestep.optim.AdamW(model.parameters(), **options)
    for _ in range(2):
        model(torch.randint(256, (1, 9))).backward()
        optimizer.step()
        optimizer.zero_grad()
    sizes.append(state_bytes(optimizer))


def backward(args: argparse.Namespace) -> Rows:
    """A GPT under AdamW: an iteration's time, and its peak memory beyond weights and state."""
    models = {way: GPT(64, **SIZES) for way in FREEING}
    size = sum(param.nbytes for param in models[FREEING[0]].parameters())
    for batch in BATCHES:
        calls = {way: _iteration(model, way, torch.randint(256, (batch, 65))) for way, model in models.items()}
        peaks = {way: peak_bytes(call) for way, call in calls.items()}
        peaks["set_to_none=False"] += size  # those gradients are there beforehand
        for way, time in timed(calls, args.seconds).items():
            yield {"tokens": f"{batch * 64:,}", "gradients": way, "time": time, "peak, MB": peaks[way] / 1e6}


def _iteration(model: GPT, way: str, text: torch.Tensor) -> Call:
    optimizer = fusestep.optim.AdamW(model.parameters(), lr=1e-5)

    def call() -> None:
        loss = model(text)
        with fusestep.step_in_backward(optimizer) if way == "step_in_backward" else nullcontext():
            loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=way != "set_to_none=False")

    return call


def state_errors(args: argparse.Namespace) -> Rows:
    """Adam with small state against float32, on six streams of gradients. Each cell is the worst of the six."""
    makers = {f"state_bits={bits}": partial(fusestep.optim.Adam, state_bits=bits) for bits in (16, 8)}
    makers["bitsandbytes"] = partial(bitsandbytes_optimizer, "Adam8bit")
    makers["torchao"] = partial(torchao_optimizer, "Adam8bit")
    for title, drift in (("with a mean", streams.DRIFT), ("pure noise", 0.0)):
        with torch.compiler.set_stance("force_eager"):  # or torchao would compile its step
            found = [streams.errors(torch.optim.Adam, makers, streams.gradients(s, drift)) for s in streams.STREAMS]
        for name in makers:
            steps, sizes, distances = zip(*(errors[name] for errors in found), strict=True)
            yield {
                "gradients": title,
                "state": name,
                "largest step": max(steps),
                "size of a late update": max(sizes, key=lambda ratio: max(ratio, 1 / ratio)),
                "error of the distance": max(distances),
                "on equal scales": distances[0],
            }


def _labels(dtype: torch.dtype, choice: str | None, bits: int | None) -> dict[str, str]:
    return {"weights": _name(dtype), "precision": str(choice), "state_bits": str(bits)}


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
