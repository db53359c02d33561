"""Says what is wrong with one tensor. Each message completes a sentence that begins with the tensor's name."""

from typing import Any

import torch
from torch import Tensor

from fusestep._native import FLOAT_DTYPES, PLAIN_TYPES, Path, Reason
from fusestep._runtime.distributed.shards import pairing_error
from fusestep._torch_internals.tensors import base_of


def tensor_error(tensor: Any, reasons: int) -> str | None:
    """Returns what makes a tensor unusable by itself, or None."""
    if not isinstance(tensor, Tensor):
        return f"must be a tensor, but is {type(tensor).__name__}"
    if tensor.is_nested or tensor.is_mkldnn:
        return f"is {'a nested' if tensor.is_nested else 'an MKL-DNN'} tensor, which is not supported"
    if tensor.dtype not in FLOAT_DTYPES:
        return f"has dtype {tensor.dtype}; supported are float64, float32, bfloat16, float16 and complex"
    return freed_error(tensor, reasons)


def element_error(tensor: Any, param: Tensor, reasons: int, role: str = "the parameter") -> str | None:
    """Returns what keeps a tensor from being paired with `param`, element by element, or None."""
    if error := tensor_error(tensor, reasons):
        return error
    if tensor.layout is not torch.strided and not tensor.is_sparse:
        return f"has layout {tensor.layout}; supported are torch.strided and torch.sparse_coo"
    if tensor is param:
        return None
    are_plain = type(tensor) in PLAIN_TYPES and type(param) in PLAIN_TYPES
    if not are_plain and (error := pairing_error(tensor, param)):
        return f"and {role} {error}"
    if tensor.device != param.device:
        return f"is on {tensor.device}, but {role} is on {param.device}"
    return shape_error(tensor, param, role)


def write_error(tensor: Tensor, path: Path) -> str | None:
    """Returns why a tensor cannot be changed in place, or None."""
    if path is Path.DIFFERENTIABLE and tensor.requires_grad and (tensor.is_leaf or base_of(tensor).is_leaf):
        return "is a leaf that requires grad, or a view of one, so autograd forbids changing it: use a clone"
    strides = tensor.stride() if tensor.layout is torch.strided and tensor.numel() else ()
    if 0 in strides and any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=True)):
        return "is expanded, so several of its elements share one address: use a clone"
    return None


def shape_error(tensor: Tensor, param: Tensor, role: str = "the parameter") -> str | None:
    """Returns how a tensor's shape differs from that of `param`, or None."""
    if tensor.shape != param.shape:
        return f"has shape {tuple(tensor.shape)}, but {role} has {tuple(param.shape)}"
    if tensor.is_complex() != param.is_complex():
        return f"is {tensor.dtype}, but {role} is {param.dtype}"
    return None


def freed_error(tensor: Tensor, reasons: int) -> str | None:
    """Returns how much memory a tensor lacks, or None."""
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
    if not (reasons & Reason.STORAGE and is_plain and tensor.numel()):
        return None
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, held = (tensor.storage_offset() + last + 1) * tensor.itemsize, tensor.untyped_storage().nbytes()
    return f"needs {needed} bytes, but its storage holds {held}: was it freed?" if needed > held else None
