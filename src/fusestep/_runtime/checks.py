"""Errors for bad tensors. C passes the good ones; a tensor that it cannot vouch for is examined here."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._native import DTYPES, PLAIN_TYPES, Batch, Obstacle, Path
from fusestep._runtime.distributed.shards import any_sharded
from fusestep._runtime.route import is_captured
from fusestep._runtime.rule import Rule
from fusestep._runtime.state import PerElement, Slot
from fusestep._runtime.storage import holds_integers
from fusestep._torch_internals import base_of

Groups = Sequence[Mapping[str, Any]]

_LIKE_PARAMETER = PerElement()


def params_of(groups: Groups) -> list[Tensor]:
    params: list[Tensor] = []
    for group in groups:
        params.extend(group["params"])
    return params


def name_of(param: Any, groups: Groups, index: int) -> str:
    group = groups[index]
    position = next(i for i, candidate in enumerate(group["params"]) if candidate is param)
    return name_at(position, groups, index)


def name_among(param: Any, groups: Groups) -> str:
    return name_of(param, groups, next(i for i, g in enumerate(groups) if any(p is param for p in g["params"])))


def name_at(position: int, groups: Groups, index: int) -> str:
    names = groups[index].get("param_names", ())
    if len(names) == len(groups[index]["params"]):
        return f"parameter {names[position]!r}"
    return f"parameter {position}" + (f" of group {index}" if len(groups) > 1 else "")


def tensor_fault(tensor: Any, obstacles: int) -> str | None:
    """What makes a tensor unusable by itself."""
    if not isinstance(tensor, Tensor):
        return f"must be a tensor, but is {type(tensor).__name__}"
    if tensor.is_nested or tensor.is_mkldnn:
        return f"is {'a nested' if tensor.is_nested else 'an MKL-DNN'} tensor, which is not supported"
    if tensor.dtype not in DTYPES:
        return f"has dtype {tensor.dtype}; supported are float64, float32, bfloat16, float16 and complex"
    return _freed_fault(tensor, obstacles)


def row_fault(rule: Rule, group: Mapping[str, Any], batch: Batch, row: list[Any], obstacles: int) -> str | None:
    """Why a parameter cannot be stepped, or None. A rule's state may be missing, but only altogether."""
    param, grad, *state = row
    fault = element_fault(param, param, obstacles) or write_fault(param, batch.path)
    if fault:
        return f"it {fault}"
    if fault := element_fault(grad, param, obstacles):
        return f"its gradient {fault}"
    if grad.is_sparse and (refusal := rule.sparse_refusal(group)):
        return refusal
    if not state:
        return None
    variant, _ = batch.origin
    if param.is_sparse and variant.storage.slots:
        return "it is sparse, and `precision` needs a dense parameter"
    if is_captured(param) and (fault := _capture_fault(state)):
        return fault
    present = {key: tensor for key, tensor in zip(variant.state_keys, state, strict=True) if tensor is not None}
    own = [key for key in variant.state_keys if key in rule.state]
    if len({key in present for key in own}) > 1:
        missing, others = (
            next(key for key in own if key not in present),
            ", ".join(key for key in own if key in present),
        )
        return f"its state {missing!r} is missing: put a tensor there, or to start again, delete {others} too"
    for key, tensor in present.items():
        if fault := _state_fault(variant.slots[key], tensor, param, obstacles) or write_fault(tensor, batch.path):
            return f"its state {key!r} {fault}"
    return None


def _capture_fault(state: list[Any]) -> str | None:
    if any(tensor is None for tensor in state):
        return "each replay of this CUDA graph would make its state anew: step before capturing"
    if any(isinstance(tensor, Tensor) and tensor.is_cpu for tensor in state):
        return "a CUDA graph is being captured, but its state is on the CPU: construct with capturable=True"
    return None


def _state_fault(slot: Slot, tensor: Any, param: Tensor, obstacles: int) -> str | None:
    if not isinstance(tensor, Tensor):
        return tensor_fault(tensor, obstacles)
    if isinstance(slot, PerElement) and not holds_integers(slot):
        return element_fault(tensor, param, obstacles)
    if isinstance(slot, PerElement) and (tensor.device, tensor.layout) != (param.device, param.layout):
        return f"must be a dense tensor on {param.device}"
    return slot.fault(tensor, param) or _freed_fault(tensor, obstacles)


def element_fault(tensor: Any, param: Tensor, obstacles: int, role: str = "the parameter") -> str | None:
    """What keeps a tensor from being paired with `param`, element by element."""
    if fault := tensor_fault(tensor, obstacles):
        return fault
    if tensor.layout is not torch.strided and not tensor.is_sparse:
        return f"has layout {tensor.layout}; supported are torch.strided and torch.sparse_coo"
    if tensor is param:
        return None
    are_plain = type(tensor) in PLAIN_TYPES and type(param) in PLAIN_TYPES
    if not are_plain and any_sharded([tensor]) != any_sharded([param]):
        return f"and {role} must both be DTensors, or neither"
    if tensor.device != param.device:
        return f"is on {tensor.device}, but {role} is on {param.device}"
    return _LIKE_PARAMETER.fault(tensor, param, role)


def _freed_fault(tensor: Tensor, obstacles: int) -> str | None:
    if not obstacles & Obstacle.STORAGE:
        return None
    if tensor.layout is not torch.strided or not tensor.numel() or type(tensor) not in PLAIN_TYPES:
        return None
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, held = (tensor.storage_offset() + last + 1) * tensor.itemsize, tensor.untyped_storage().nbytes()
    return f"needs {needed} bytes, but its storage holds {held}: was it freed?" if needed > held else None


def write_fault(tensor: Tensor, path: Path) -> str | None:
    if path is Path.DIFFERENTIABLE and tensor.requires_grad and (tensor.is_leaf or base_of(tensor).is_leaf):
        return "is a leaf that requires grad, or a view of one, so autograd forbids changing it: use a clone"
    strides = tensor.stride() if tensor.layout is torch.strided and tensor.numel() else ()
    if 0 in strides and any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=True)):
        return "is expanded, so several of its elements share one address: use a clone"
    return None
