"""The table of what Muon's variants and combinations cost."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks import steps
from benchmarks.contenders import muon_peers, on_shapes, ours, parameters, stepping
from benchmarks.races import OURS, ROUNDED, Contender, Rows, checked, timed
from benchmarks.workloads import WORKLOADS, among
from fusestep import optim

EXPERTS = 64, 128, 64
VARIANTS = {
    "NorMuon": ours("NorMuon", weight_decay=0.1),
    "Polar Express": ours("Muon", ns_coefficients="polar_express"),
}


def muon_variants(args: argparse.Namespace) -> Rows:
    """Stacked experts against separate matrices, variants against plain Muon, and Combined against one optimizer."""
    count, *matrix = EXPERTS
    shapes = [tuple(matrix)] * count
    peers = {label: kind and stepping(kind) for label, kind in muon_peers(shapes).items() if label != "timm"}
    times = timed(checked(on_shapes(shapes, {OURS: _stacked} | peers), tolerance=ROUNDED), args.seconds)
    yield {"step": "Muon", "parameters": f"a stack of {count} experts, {matrix[0]}×{matrix[1]}", "seconds": times}

    for label, shapes in steps.MATRICES.items():
        # Their results differ by design. The tests compare each with another package's.
        calls = {name: kind(parameters(shapes)).step for name, kind in ({"Muon": ours("Muon")} | VARIANTS).items()}
        times = timed(calls, 2 * args.seconds)
        for name in VARIANTS:
            yield {"step": name, "parameters": label, "seconds": {OURS: times[name], "our Muon": times["Muon"]}}

    for workload in among(args, "policy", "lora"):
        kinds = {OURS: _halves(lambda a, b: optim.Combined([optim.AdamW(a), optim.AdamW(b)], max_grad_norm=1.0))}
        kinds["our AdamW"] = _halves(lambda a, b: optim.AdamW([{"params": a}, {"params": b}], max_grad_norm=1.0))
        makers = on_shapes(WORKLOADS[workload], {label: stepping(kind) for label, kind in kinds.items()})
        yield {"step": "two AdamWs combined", "parameters": workload, "seconds": timed(checked(makers), args.seconds)}


def _stacked(params: list[Tensor]) -> Contender:
    stack = torch.stack(params).detach()
    stack.grad = torch.stack([param.grad for param in params])
    experts = list(stack.detach())
    for expert, grad in zip(experts, stack.grad, strict=True):
        expert.grad = grad
    return Contender(experts, ours("Muon", flatten=False)([stack]).step)


def _halves(
    make: Callable[[list[Tensor], list[Tensor]], torch.optim.Optimizer],
) -> Callable[..., torch.optim.Optimizer]:
    return lambda params: make(params[: len(params) // 2], params[len(params) // 2 :])
