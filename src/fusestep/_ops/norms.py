"""A norm for each tensor of a list."""

import math

import torch
from torch import Tensor

from fusestep._backends.dtypes import working_dtype
from fusestep._compiler.passes.scaling import needs_scaling, norm_graph
from fusestep._native import HAS_FLOAT64, Signature
from fusestep._ops.gradients import Tensors, as_list
from fusestep._runtime import kernel_check, sweeps
from fusestep._runtime.arguments import read_order
from fusestep._runtime.distributed.lists import part_to_measure
from fusestep._runtime.norms import magnitudes_of
from fusestep._runtime.planning import plan_lists, revise, signature_of
from fusestep._runtime.tensor_checks import tensor_error
from fusestep._torch_internals.modes import uncompiled


@uncompiled
@torch.no_grad()
def get_norms(tensors: Tensors, norm_type: float | str = 2.0) -> Tensor:
    """Returns each tensor's norm, as a vector on the first one's device. It does not wait for a GPU.

    Args:
        tensors: what to measure, such as `[p.grad for p in model.parameters()]`. A DTensor is measured whole, so all
            of its ranks must call this.
        norm_type: the order of the norm, which must be positive; `inf` takes the largest magnitude.

    Returns:
        The norms in float32, or in float64 if a tensor is.
    """
    if not (order := read_order(norm_type)) > 0:
        raise ValueError(f"norm_type must be positive, but is {norm_type!r}")
    if not (tensors := as_list(tensors)):
        return torch.zeros(0)
    plan = plan_lists(signature_of(norm_graph(order, needs_scaling(order, ()))), [tensors])
    dtypes = [torch.float64] if plan.gradient_dtypes & HAS_FLOAT64 else []
    changes: list[tuple[int, list[Tensor], Signature | None]] = []
    for entry in plan.flagged():
        if error := tensor_error(entry.param, entry.reasons):
            raise RuntimeError(f"tensor {entry.position} {error}")
        changes.append((entry.position, [magnitudes_of(part_to_measure(entry), order)], None))
        dtypes.append(entry.param.dtype)
    if (dtype := working_dtype(dtypes)) is torch.float64 and order != math.inf:  # whose squares can overflow
        parts = {position: tensor for position, tensor, _ in changes}
        changes = [(at, parts.get(at, [x]), signature_of(norm_graph(order, True))) for at, x in enumerate(tensors)]
    if changes:
        revise(plan, changes)
    kernel_check.admit_scheduled(plan, 0)
    return sweeps.terms_of(plan)[:, 0].to(tensors[0].device, dtype, copy=True)
