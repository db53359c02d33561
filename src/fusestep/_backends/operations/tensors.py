"""Views and pieces of tensors, for operations that work on real numbers in bounded memory."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fusestep._host import PLAIN_TYPES, Number


def as_real(tensor: Tensor) -> Tensor:
    """Complex numbers as pairs of reals: a view, unless the tensor is lazily conjugated."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def store(tensor: Tensor, value: Number) -> None:
    """Writes a value that was computed from `as_real(tensor)`."""
    if not isinstance(value, Tensor):
        tensor.fill_(complex(value, value) if tensor.is_complex() else value)
    elif tensor.is_complex():
        tensor.copy_(torch.view_as_complex(value.expand(*tensor.shape, 2).contiguous()))
    else:
        tensor.copy_(value)


def buckets(rows: Iterable[Sequence[Tensor]], device: torch.device) -> Iterator[list[Sequence[Tensor]]]:
    """Packs small rows together and cuts large ones apart, which bounds the size of temporaries."""
    # On a CPU a bucket should stay in cache. Elsewhere it should make each launch worthwhile.
    limit = 1 << 18 if device.type == "cpu" else 1 << 24
    bucket: list[Sequence[Tensor]] = []
    filled = 0
    for row in rows:
        for piece in (row,) if row[0].numel() <= limit else _pieces(row, limit):
            size = piece[0].numel()
            if bucket and filled + size > limit:
                yield bucket
                bucket, filled = [], 0
            bucket.append(piece)
            filled += size
    if bucket:
        yield bucket


def _pieces(row: Sequence[Tensor], limit: int) -> Iterator[Sequence[Tensor]]:
    first = row[0]
    if first.numel() <= limit or any(type(tensor) not in PLAIN_TYPES for tensor in row):
        yield row
        return
    outermost = max((dim for dim in range(first.dim()) if first.size(dim) > 1), key=first.stride)
    count = math.ceil(first.numel() / limit)
    for piece in zip(*(tensor.chunk(count, outermost) for tensor in row), strict=True):
        yield from _pieces(piece, limit)
