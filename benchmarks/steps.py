"""Tables about a step or a clip by itself, on the same gradients again and again."""

import argparse
import math
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch

import fusestep
from benchmarks.contenders import clipping_alone, muon_peers, on_shapes, ours, parameters, paths_of, stepping
from benchmarks.measuring import Call, peak_bytes, seconds_of
from benchmarks.races import OURS, ROUNDED, Rows, checked, on_gradients, timed
from benchmarks.workloads import WORKLOADS, Shapes, among

FUSED = "SGD", "Adagrad", "AdamW"
UNFUSED = "RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop", "Lion"
NEWER = "Adafactor", "Lamb", "StableAdamW", "AdEMAMix", "AdamWScheduleFree", "Prodigy", "Lars", "Adopt"

# How many times a step reads or writes as many bytes as the parameters have, over all its passes.
TRAFFIC = {"SGD": 5, "Adagrad": 5, "AdamW": 7, "RMSprop": 5, "Adadelta": 7, "Adamax": 7, "NAdam": 7, "RAdam": 7}
TRAFFIC |= {"ASGD": 5, "Rprop": 7, "Lion": 5, "Adafactor": 6, "Lamb": 12, "StableAdamW": 9, "AdEMAMix": 9}
TRAFFIC |= {"AdamWScheduleFree": 7, "Prodigy": 13, "Lars": 7, "Adopt": 7}
BEYOND_CACHES = 2**24  # elements

MATRICES = {
    "lora": WORKLOADS["lora"],
    "the demo's GPT": [(384, 128), (128, 128), (512, 128), (128, 512)] * 4,
    "384×384 and 1536×384": [(384, 384), (1536, 384)],
    "768×768 and 3072×768": [(768, 768), (3072, 768)],
}
CLIPPED = [(10, 256), (1000, 256), (10, 65536), (1000, 65536)]  # tensors, and elements in each


@fusestep.foreach
def subtract(*streams: Any) -> Any:
    """Reads all and writes all but the last, as a step does, with next to no arithmetic."""
    return tuple(streams[-1] - stream for stream in streams[:-1])


def step(args: argparse.Namespace) -> Rows:
    """The optimizers that PyTorch fuses, against the fastest of its loop, foreach and fused paths."""
    return _each_optimizer(args, FUSED, "gpt2")


def unfused(args: argparse.Namespace) -> Rows:
    """PyTorch's other optimizers, and Lion, against the faster of the loop and foreach paths."""
    return _each_optimizer(args, UNFUSED, "resnet50")


def reductions(args: argparse.Namespace) -> Rows:
    """The newer optimizers, against the fastest path of the package that each follows."""
    return _each_optimizer(args, NEWER, "gpt2")


def _each_optimizer(args: argparse.Namespace, names: tuple[str, ...], large: str) -> Rows:
    for workload in among(args, "1000x256", "lora", large):
        size = sum(map(math.prod, WORKLOADS[workload]))
        loop = partial(subtract, *([stream] for stream in torch.ones(4, size))) if size >= BEYOND_CACHES else None
        for name in args.optimizers or names:
            yield {"optimizer": name, "workload": workload} | _race(name, WORKLOADS[workload], loop, args.seconds)


def _race(name: str, shapes: Shapes, loop: Call | None, seconds: float) -> dict[str, Any]:
    """The loop reads four streams of the parameters' size and writes three."""
    kinds = {OURS: ours(name)} | paths_of(name)
    steps = checked(on_shapes(shapes, {label: stepping(kind) for label, kind in kinds.items()}))
    row: dict[str, Any] = {"seconds": timed(steps, seconds)}
    if loop and callable(steps[OURS]):
        seconds_a_step, limit = timed({OURS: steps[OURS], "loop": loop}, 0).values()
        row["share of the memory limit"] = TRAFFIC[name] / seconds_a_step / (7 / limit)
        row["temporaries, MB"] = peak_bytes(steps[OURS]) / 1e6
    return row


def muon(args: argparse.Namespace) -> Rows:
    """A step of Muon, against PyTorch's with its cast to bfloat16 left out, PyTorch's as it is, and timm's."""
    for label, shapes in MATRICES.items():
        kinds = {OURS: ours("Muon")} | muon_peers(shapes)
        makers = on_shapes(shapes, {label: kind and stepping(kind) for label, kind in kinds.items()})
        yield {"matrices": label, "seconds": timed(checked(makers, tolerance=ROUNDED), 2 * args.seconds)}


def clip(args: argparse.Namespace) -> Rows:
    """clip_grad_norm_ when there is something to clip."""
    builders = {OURS: clipping_alone(fusestep.clip_grad_norm_)}
    for label, foreach in (("loop", False), ("foreach", True)):
        builders[label] = clipping_alone(torch.nn.utils.clip_grad_norm_, foreach=foreach)
    for count, size in CLIPPED:
        times = timed(checked(on_shapes([(size,)] * count, builders), on_gradients), args.seconds)
        yield {"tensors": f"{count:,} of {size:,} elements", "seconds": times}
    with _busy_core():
        times = timed(checked(on_shapes([(256,)] * 480, builders), on_gradients), 4 * args.seconds)
    yield {"tensors": "480 of 256 elements, while another process keeps a core busy", "seconds": times}


@contextmanager
def _busy_core() -> Iterator[None]:
    """Stands in for a data loader's worker."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as worker:
        try:
            yield
        finally:
            worker.kill()


def operations(args: argparse.Namespace) -> Rows:
    """A step without kernels, against the same path in PyTorch."""
    flags = {"loop": {"foreach": False}, "foreach": {"fused": False}}
    for name, path, workload in product(args.optimizers or ("SGD", "AdamW"), flags, among(args, "mlp", "lora")):
        builders = {OURS: stepping(ours(name, **flags[path])), "PyTorch": stepping(paths_of(name)[path])}
        times = timed(checked(on_shapes(WORKLOADS[workload], builders)), args.seconds / 2)
        yield {"optimizer": name, "path": path, "workload": workload, "seconds": times}


def first_steps(args: argparse.Namespace) -> Rows:
    """The first two steps on mlp, which make the state and compile every kernel. The first row loads LLVM too."""
    kinds = {"AdamW": ours("AdamW"), "AdamW, 8-bit": ours("AdamW", state_bits=8), "Adafactor": ours("Adafactor")}
    for label, kind in kinds.items():
        optimizer = kind(parameters(WORKLOADS["mlp"]))
        yield {"optimizer": label, "time": seconds_of(optimizer.step) + seconds_of(optimizer.step)}
