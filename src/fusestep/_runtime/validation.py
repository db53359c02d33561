"""Errors for bad tensors. C checks every tensor, and those that it flags are examined here."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep._compiler.ir.properties import keeps_rows_apart
from fusestep._compiler.passes.precision import AS_IN_PYTORCH
from fusestep._native import Entry, Path, Plan, Reason
from fusestep._runtime.device_support import is_captured
from fusestep._runtime.groups import Groups, name_of
from fusestep._runtime.state.slots import with_operands
from fusestep._runtime.tensor_checks import element_error, write_error
from fusestep._torch_internals.tensors import has_no_values, stored_indices


def validate(plan: Plan, groups: Groups) -> None:
    """Raises for the first parameter that cannot be stepped, with its name and the cause."""
    entries = plan.flagged()
    # A capture is the one case in which scalars must not be on the host.
    first = next((entry.param for entry in entries if entry.reasons & Reason.HOST_SCALAR), None)
    harmless = Reason.NO_KERNEL | (0 if first is not None and is_captured(first) else Reason.HOST_SCALAR)
    for entry in entries:
        is_suspect = entry.reasons & ~harmless or entry.path is Path.DIFFERENTIABLE
        if is_suspect and (error := entry_error(entry, groups[entry.group])):
            raise RuntimeError(f"cannot step {name_of(entry.param, groups, entry.group)}: {error}")
        if entry.reasons & Reason.OPAQUE and (error := index_error(entry.grad)):
            raise IndexError(f"cannot step {name_of(entry.param, groups, entry.group)}: {error}")


def index_error(grad: Tensor) -> str | None:
    """Returns which index of a sparse gradient is out of range, or None. PyTorch checks only when it is asked to."""
    if not grad.is_sparse or has_no_values(grad) or not (indices := stored_indices(grad)).numel():
        return None
    for dim, extremes in enumerate(torch.stack(indices.aminmax(dim=1), 1).tolist()):
        for index in extremes:
            if not 0 <= index < grad.shape[dim]:
                return f"its gradient has the index {index} in dimension {dim}, whose size is {grad.shape[dim]}"
    return None


def entry_error(entry: Entry, group: Mapping[str, Any]) -> str | None:
    """Returns why a parameter cannot be stepped, or None. A rule's state may be missing, but only altogether."""
    (param, grad, *state), specialization, reasons = entry.tensors, entry.specialization, entry.reasons
    if entry.error:
        return entry.error
    if error := element_error(param, param, reasons) or write_error(param, entry.path):
        return f"it {error}"
    if error := element_error(grad, param, reasons):
        return f"its gradient {error}"
    if entry.graph.matrix_calls and (error := _matrix_error(entry, group)):
        return error
    if grad.is_sparse and (error := _sparse_error(entry, group)):
        return error
    if entry.graph.needs_schedule and (error := _reduction_error(entry)):
        return error
    if not state:
        return None
    if param.is_sparse and specialization.codecs is not AS_IN_PYTORCH:
        return "it is sparse, and `precision` needs a dense parameter"
    if is_captured(param) and (error := _capture_error(state)):
        return error
    return _state_error(entry)


def _state_error(entry: Entry) -> str | None:
    slots = [(slot, operands[0]) for slot, operands in with_operands(entry)]
    is_there = {slot.key: operand is not None for slot, operand in slots if not slot.is_optional}
    if any(is_there.values()) and not all(is_there.values()):
        missing, others = min(is_there, key=is_there.__getitem__), ", ".join(filter(is_there.get, is_there))
        return f"its state {missing!r} is missing: put a tensor there, or to start again, delete {others} too"
    for slot, operand in slots:
        error = None if operand is None else slot.step_error(operand, entry.local, entry.reasons)
        if error or (isinstance(operand, Tensor) and (error := write_error(operand, entry.path))):
            return f"its state {slot.key!r} {error}"
    return None


def _matrix_error(entry: Entry, group: Mapping[str, Any]) -> str | None:
    param, grad, *_ = entry.tensors
    if param.is_complex():
        return "it is complex, and a rule on whole matrices such as Muon does not support complex parameters"
    if param.is_sparse or grad.is_sparse:
        return entry.specialization.rule.sparse_error(group) or "a rule that works on whole matrices needs dense ones"
    return "autograd cannot follow map_matrices for differentiable=True" if entry.path is Path.DIFFERENTIABLE else None


def _reduction_error(entry: Entry) -> str | None:
    param, grad, *_ = entry.tensors
    if param.is_complex():
        return "it is complex, but this rule takes sums of real numbers: train torch.view_as_real of it"
    if grad.is_sparse and entry.specialization.is_lazy and not keeps_rows_apart(entry.graph):
        return "this rule takes sums over whole tensors or columns, so it cannot be lazy: use a dense gradient"
    if grad.is_sparse and entry.specialization.is_lazy and not grad.dense_dim():
        return "this rule takes sums over rows, but its sparse gradient stores single elements: use lazy=False"
    if (param.is_sparse or grad.is_sparse) and (entry.graph.totals or param is not entry.param):
        return "its gradient is sparse, which a rule with sums over all tensors or over ranks cannot take"
    return None


def _sparse_error(entry: Entry, group: Mapping[str, Any]) -> str | None:
    if not entry.specialization.is_lazy:
        refusal: str | None = entry.specialization.rule.sparse_error(group)
        if refusal and keeps_rows_apart(entry.graph) and not entry.specialization.averages_weights:
            return f"{refusal}. Pass lazy=True to step just the rows that the gradient stores"
        return refusal
    if entry.specialization.averages_weights:
        return "this rule averages the weights over time, in every row at every step, so it cannot be lazy"
    if entry.path is Path.DIFFERENTIABLE:
        return "its gradient is sparse, and autograd cannot follow a lazy step for differentiable=True"
    return "it is sparse, and a lazy step needs a dense parameter" if entry.param.is_sparse else None


def _capture_error(state: list[Any]) -> str | None:
    if any(tensor is None for tensor in state):
        return "each replay of this CUDA graph would make its state anew: step before capturing"
    if any(isinstance(tensor, Tensor) and tensor.is_cpu for tensor in state):
        return "a CUDA graph is being captured, but its state is on the CPU: construct with capturable=True"
    return None
