"""Tables about `state_bits`."""

import argparse
import os
from functools import partial

import torch

import fusestep
from benchmarks import streams
from benchmarks.contenders import optimizer, parameters, params_of, stepper
from benchmarks.measuring import Rows, against_ours, peak_bytes
from benchmarks.workloads import among, shapes_of
from examples.gpt import GPT

# The weights' dtype, `precision` and `state_bits`.
WAYS = [(torch.float32, None, 16), (torch.float32, None, 8)]
WAYS += [(torch.bfloat16, choice, 8) for choice in (None, "stochastic", "full")]
DEMO = {"context": 8, "width": 512, "depth": 8}


def state_bits(args: argparse.Namespace) -> Rows:
    """AdamW with small state, against PyTorch's fused=True in float32."""
    yield ["workload", "weights", "precision", "state_bits", "time", "fused=True"]
    for workload in among(args, "lora", "gpt2"):
        fused = stepper(torch.optim, "AdamW", workload, torch.float32, fused=True)
        for dtype, choice, bits in WAYS:  # one at a time, for memory's sake
            ours = optimizer(fusestep.optim, "AdamW", workload, dtype, precision=choice, state_bits=bits)
            yield [
                workload,
                *_cells(dtype, choice, bits),
                *against_ours({"ours": ours.step, "fused": fused}, args.seconds),
            ]


def state_bits_peer(args: argparse.Namespace) -> Rows:
    """AdamW with state_bits=8 on float32 weights, against bitsandbytes' AdamW8bit."""
    yield ["workload", "fusestep", "bitsandbytes"]
    for workload in among(args, "lora", "resnet50"):
        ours = stepper(fusestep.optim, "AdamW", workload, torch.float32, state_bits=8)
        theirs = _bitsandbytes().AdamW8bit(parameters(shapes_of(workload), torch.float32)).step
        yield [workload, *against_ours({"ours": ours, "theirs": theirs}, args.seconds)]


def state_memory(args: argparse.Namespace) -> Rows:
    """A GPT's first two iterations under AdamW: the peak of all tensors, and the state alone, in bytes a parameter."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    yield ["weights", "precision", "state_bits", "state", "peak", "peak, MB"]
    for dtype, choice, bits in [(torch.float32, None, None), *WAYS]:
        model, text, sizes = GPT(**DEMO).to(dtype), torch.randint(256, (1, 9)), []

        def train(model: GPT = model, text: torch.Tensor = text, sizes: list[float] = sizes, **options: object) -> None:
            opt = fusestep.optim.AdamW(model.parameters(), **options)
            for _ in range(2):
                model(text).backward()
                opt.step()
                opt.zero_grad()
            sizes.append(state_bytes(opt))

        count = sum(param.numel() for param in model.parameters())
        peak = peak_bytes(partial(train, precision=choice, state_bits=bits)) + count * dtype.itemsize
        yield [*_cells(dtype, choice, bits), f"{sizes[0]:.2f}", f"{peak / count:.2f}", f"{peak / 1e6:.0f}"]


def state_errors(args: argparse.Namespace) -> Rows:
    """Adam with small state against float32, on six streams of gradients. Each cell is the worst of the six."""
    from torchao.optim import Adam8bit

    makers = {f"state_bits={bits}": partial(fusestep.optim.Adam, state_bits=bits) for bits in (16, 8)}
    makers |= {"bitsandbytes": _bitsandbytes().Adam8bit, "torchao": Adam8bit}
    yield ["gradients", "state", "largest step", "size of a late update", "error of the distance", "on equal scales"]
    for title, drift in (("with a mean", streams.DRIFT), ("pure noise", 0.0)):
        with torch.compiler.set_stance("force_eager"):  # or torchao would compile its step
            found = [streams.errors(torch.optim.Adam, makers, streams.gradients(s, drift)) for s in streams.STREAMS]
        for name in makers:
            steps, sizes, distances = zip(*(errors[name] for errors in found), strict=True)
            size = max(sizes, key=lambda ratio: max(ratio, 1 / ratio))
            yield [title, name, f"{max(steps):,.2f}×", f"{size:,.2f}×", f"{max(distances):,.1%}", f"{distances[0]:.1%}"]


def state_bytes(opt: torch.optim.Optimizer) -> float:
    """For each element of the parameters."""
    held = sum(tensor.nbytes for state in opt.state.values() for tensor in state.values())
    return held / sum(param.numel() for param in params_of(opt))


def _cells(dtype: torch.dtype, choice: str | None, bits: int | None) -> list[str]:
    return [str(dtype).removeprefix("torch."), str(choice), str(bits)]


def _bitsandbytes() -> object:
    os.environ.setdefault("HF_HUB_OFFLINE", "1")  # or it would look for kernels to download
    import bitsandbytes

    return bitsandbytes.optim
