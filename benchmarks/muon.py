"""Muon beside PyTorch's and timm's."""

import argparse
import math
from unittest import mock

import torch

import fusestep
from benchmarks.contenders import parameters
from benchmarks.measuring import Call, Rows, against_ours
from benchmarks.references import reference
from benchmarks.workloads import WORKLOADS, Shapes
from fusestep.optim._newton_schulz import has_bfloat16

MATRICES = {
    "lora": WORKLOADS["lora"],
    "the demo's GPT": [(384, 128), (128, 128), (512, 128), (128, 512)] * 4,
    "384×384 and 1536×384": [(384, 384), (1536, 384)],
    "768×768 and 3072×768": [(768, 768), (3072, 768)],
}
LARGEST_EMULATED = 1 << 20  # elements of a matrix. Without bfloat16 instructions, a larger one takes the peers minutes


def muon(args: argparse.Namespace) -> Rows:
    """A step of Muon, against PyTorch's with its cast to bfloat16 left out, PyTorch's as it is, and timm's."""
    yield ["matrices", "products in", "fusestep", "PyTorch in float32", "PyTorch", "timm"]
    is_native = has_bfloat16(torch.device("cpu"))
    for name, shapes in MATRICES.items():
        calls = {"ours": _step(fusestep.optim.Muon, shapes), "float32": _in_float32(_step(torch.optim.Muon, shapes))}
        if is_native or max(map(math.prod, shapes)) <= LARGEST_EMULATED:
            calls |= {"PyTorch": _step(torch.optim.Muon, shapes), "timm": _step(reference("Muon"), shapes)}
        cells = against_ours(calls, args.seconds) + ["not run"] * (4 - len(calls))
        yield [name, "bfloat16" if is_native else "float32", *cells]


def _step(kind: type[torch.optim.Optimizer], shapes: Shapes) -> Call:
    return kind(parameters(shapes, torch.float32), lr=1e-3, weight_decay=0.1, nesterov=True).step


def _in_float32(step: Call) -> Call:
    """Without bfloat16 instructions, most of PyTorch's time comes from that dtype. This shows the rest of the gain."""

    def call() -> None:
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.float):
            step()

    return call
