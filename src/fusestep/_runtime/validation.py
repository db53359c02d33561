"""Errors for bad tensors. C checks every tensor, and those that it flags are examined here."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.blocks import block_count
from fusestep._compiler.frontend.slots import PerBlock, Reduced, Scalar, Slot, is_plain_count, operand_of
from fusestep._compiler.ir.properties import keeps_rows_apart
from fusestep._compiler.passes.codecs import AS_IN_PYTORCH
from fusestep._native import FLOAT_DTYPES, PLAIN_TYPES, Entry, Path, Plan, Reason
from fusestep._runtime.device_support import is_captured
from fusestep._runtime.distributed.shards import any_sharded
from fusestep._runtime.groups import Groups, name_of
from fusestep._torch_internals import base_of, has_no_values, stored_indices


def validate(plan: Plan, groups: Groups) -> None:
    """Raises for the first parameter that cannot be stepped, with its name and the cause."""
    entries = plan.fallback()
    # A capture is the one case in which scalars must not be on the host.
    first = next((entry.param for entry in entries if entry.reasons & Reason.HOST_SCALAR), None)
    harmless = Reason.NO_KERNEL | (0 if first is not None and is_captured(first) else Reason.HOST_SCALAR)
    for entry in entries:
        is_suspect = entry.reasons & ~harmless or entry.path is Path.DIFFERENTIABLE
        if is_suspect and (error := entry_error(entry, groups[entry.group])):
            raise RuntimeError(f"cannot step {name_of(entry.param, groups, entry.group)}: {error}")
        if entry.reasons & Reason.OPAQUE and (error := index_error(entry.tensors[1])):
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
    if entry.graph.matrix_call and (error := _matrix_error(entry, group)):
        return error
    if grad.is_sparse and (error := _sparse_error(entry, group)):
        return error
    if entry.graph.is_staged and (error := _reduction_error(entry)):
        return error
    if not state:
        return None
    if param.is_sparse and specialization.codecs is not AS_IN_PYTORCH:
        return "it is sparse, and `precision` needs a dense parameter"
    if is_captured(param) and (error := _capture_error(state)):
        return error
    present = {key: tensor for key, tensor in zip(specialization.slots, state, strict=True) if tensor is not None}
    own = specialization.own_keys
    if len({key in present for key in own}) > 1:
        missing, others = next(key for key in own if key not in present), [key for key in own if key in present]
        return (
            f"its state {missing!r} is missing: put a tensor there, or to start again, delete {', '.join(others)} too"
        )
    for key, tensor in present.items():
        if is_plain_count(specialization.slots[key], tensor):
            continue
        if error := _state_error(specialization.slots[key], tensor, param, reasons) or write_error(tensor, entry.path):
            return f"its state {key!r} {error}"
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
    if (param.is_sparse or grad.is_sparse) and (entry.graph.totals or any_sharded([entry.param])):
        return "its gradient is sparse, which a rule with sums over all tensors or over ranks cannot take"
    return None


def tensor_error(tensor: Any, reasons: int) -> str | None:
    """Returns what makes a tensor unusable by itself, or None."""
    if not isinstance(tensor, Tensor):
        return f"must be a tensor, but is {type(tensor).__name__}"
    if tensor.is_nested or tensor.is_mkldnn:
        return f"is {'a nested' if tensor.is_nested else 'an MKL-DNN'} tensor, which is not supported"
    if tensor.dtype not in FLOAT_DTYPES:
        return f"has dtype {tensor.dtype}; supported are float64, float32, bfloat16, float16 and complex"
    return _freed_error(tensor) if reasons & Reason.STORAGE else None


def element_error(tensor: Any, param: Tensor, reasons: int, role: str = "the parameter") -> str | None:
    """Returns what keeps a tensor from being paired with `param`, element by element, or None."""
    if error := tensor_error(tensor, reasons):
        return error
    if tensor.layout is not torch.strided and not tensor.is_sparse:
        return f"has layout {tensor.layout}; supported are torch.strided and torch.sparse_coo"
    if tensor is param:
        return None
    are_plain = type(tensor) in PLAIN_TYPES and type(param) in PLAIN_TYPES
    if not are_plain and any_sharded([tensor]) != any_sharded([param]):
        return f"and {role} must both be DTensors, or neither"
    if tensor.device != param.device:
        return f"is on {tensor.device}, but {role} is on {param.device}"
    return _shape_error(tensor, param, role)


def slot_error(slot: Slot, tensor: Tensor, param: Tensor) -> str | None:
    """Returns why a tensor's shape or dtype does not suit a slot, or None."""
    if isinstance(slot, Scalar):
        is_real_number = tensor.numel() == 1 and not tensor.is_complex() and tensor.layout is torch.strided
        return (
            None if is_real_number else f"must be one real number, but is {tensor.dtype} of shape {tuple(tensor.shape)}"
        )
    if isinstance(slot, Reduced):
        shape = slot.shape_for(param.shape)
        is_suitable = tensor.shape == shape and tensor.is_floating_point()
        return None if is_suitable else f"must be real with shape {shape}, but is {tensor.dtype} {tuple(tensor.shape)}"
    if (wanted := operand_of("", slot).dtype) and tensor.dtype is not wanted:
        name = str(wanted).removeprefix("torch.")
        return f"must be {name}, but is {tensor.dtype}: an optimizer of PyTorch's casts it when loading"
    if isinstance(slot, PerBlock):
        shape, needed = tuple(tensor.shape), (block_count(param.numel()),)
        return None if shape == needed else f"has shape {shape}, but needs {needed}: one word for each block"
    return _shape_error(tensor, param, "the parameter")


def write_error(tensor: Tensor, path: Path) -> str | None:
    """Returns why a tensor cannot be changed in place, or None."""
    if path is Path.DIFFERENTIABLE and tensor.requires_grad and (tensor.is_leaf or base_of(tensor).is_leaf):
        return "is a leaf that requires grad, or a view of one, so autograd forbids changing it: use a clone"
    strides = tensor.stride() if tensor.layout is torch.strided and tensor.numel() else ()
    if 0 in strides and any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=True)):
        return "is expanded, so several of its elements share one address: use a clone"
    return None


def _sparse_error(entry: Entry, group: Mapping[str, Any]) -> str | None:
    if not entry.specialization.is_lazy:
        refusal: str | None = entry.specialization.rule.sparse_error(group)
        if refusal and keeps_rows_apart(entry.graph):
            return f"{refusal}. Pass lazy=True to step just the rows that the gradient stores"
        return refusal
    if entry.path is Path.DIFFERENTIABLE:
        return "its gradient is sparse, and autograd cannot follow a lazy step for differentiable=True"
    return "it is sparse, and a lazy step needs a dense parameter" if entry.param.is_sparse else None


def _shape_error(tensor: Tensor, param: Tensor, role: str) -> str | None:
    if tensor.shape != param.shape:
        return f"has shape {tuple(tensor.shape)}, but {role} has {tuple(param.shape)}"
    if tensor.is_complex() != param.is_complex():
        return f"is {tensor.dtype}, but {role} is {param.dtype}"
    return None


def _capture_error(state: list[Any]) -> str | None:
    if any(tensor is None for tensor in state):
        return "each replay of this CUDA graph would make its state anew: step before capturing"
    if any(isinstance(tensor, Tensor) and tensor.is_cpu for tensor in state):
        return "a CUDA graph is being captured, but its state is on the CPU: construct with capturable=True"
    return None


def _state_error(slot: Slot, tensor: Any, param: Tensor, reasons: int) -> str | None:
    if not isinstance(tensor, Tensor):
        return tensor_error(tensor, reasons)
    if not isinstance(slot, Scalar):
        if operand_of("", slot).dtype is None and not isinstance(slot, Reduced):
            return element_error(tensor, param, reasons)
        if (tensor.device, tensor.layout) != (param.device, param.layout):
            return f"must be a dense tensor on {param.device}"
    return slot_error(slot, tensor, param) or (_freed_error(tensor) if reasons & Reason.STORAGE else None)


def _freed_error(tensor: Tensor) -> str | None:
    if tensor.layout is not torch.strided or not tensor.numel() or type(tensor) not in PLAIN_TYPES:
        return None
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, held = (tensor.storage_offset() + last + 1) * tensor.itemsize, tensor.untyped_storage().nbytes()
    return f"needs {needed} bytes, but its storage holds {held}: was it freed?" if needed > held else None
