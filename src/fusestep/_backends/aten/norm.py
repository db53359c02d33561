"""Norms that neither overflow nor lose precision, and never wait for a device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep._backends.aten.tensors import alike, buckets
from fusestep._backends.counters import counts
from fusestep._backends.dtypes import widest_dtype
from fusestep._torch_internals.tensors import foreach_operation


def norm(tensors: Sequence[Tensor], order: float, device: torch.device, *, multi_tensor: bool) -> Tensor:
    """Returns the norm of real, strided tensors, in the widest dtype of `device`. Empty ones are ignored."""
    counts["operations norm"] += 1
    parts = []
    for group in alike([[tensor for tensor in tensors if tensor.numel()]]):
        dtype, wide = group[0][0].dtype, widest_dtype(group[0][0].device)
        # Order 0 counts the tensors that are not all zero, as PyTorch's total norm does: they must stay whole.
        for (pieces,) in buckets(group) if order else [group]:
            if _may_overflow(dtype, wide, order):
                norms = [scaled_norm(piece.to(wide), order) for piece in pieces]
            elif multi_tensor:
                norms = list(foreach_operation("norm")(pieces, order, dtype=wide))
            else:
                norms = [torch.linalg.vector_norm(piece, order, dtype=wide) for piece in pieces]
            parts.append(torch.stack(norms).to(widest_dtype(device)).to(device))
    if not parts:
        return torch.zeros((), dtype=widest_dtype(device), device=device)
    return scaled_norm(torch.cat(parts), order)


def _may_overflow(dtype: torch.dtype, wide: torch.dtype, order: float) -> bool:
    if order in (0, 1) or math.isinf(order):
        return False
    return abs(order) > 2 or dtype == wide or wide != torch.float64


def scaled_norm(tensor: Tensor, order: float) -> Tensor:
    """Returns one tensor's norm. Where its powers could overflow, it is first divided by its largest magnitude."""
    if not _may_overflow(tensor.dtype, tensor.dtype, order):
        return torch.linalg.vector_norm(tensor, order)
    dominant = torch.linalg.vector_norm(tensor, math.copysign(math.inf, order))
    scale = torch.where((dominant > 0) & (dominant < math.inf), dominant, 1.0)
    return torch.linalg.vector_norm(tensor / scale, order) * scale
