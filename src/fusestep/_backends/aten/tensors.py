"""Views and pieces of tensors, for operations that work on real numbers in bounded memory."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._native import PLAIN_TYPES, Number

Columns = list[list[Tensor]]


def as_real(tensor: Tensor) -> Tensor:
    """Complex numbers as pairs of reals: a view, unless the tensor is lazily conjugated or negated."""
    tensor = tensor.resolve_neg()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def store(tensor: Tensor, value: Number) -> None:
    """Writes a value that was computed from `as_real(tensor)`."""
    if not isinstance(value, Tensor):
        tensor.fill_(complex(value, value) if tensor.is_complex() else value)
        return
    if tensor.is_complex():
        value = torch.view_as_complex(value.expand(*tensor.shape, 2).contiguous())
    # A copy that also converts to float16 forgets that its target is a negative view.
    tensor.copy_(value.to(tensor.dtype) if tensor.is_neg() else value)


def coalesced(sparse: Tensor) -> Tensor:
    """Repeated indices are added up in at least float32: a 16-bit sum soon stops growing."""
    if sparse.is_coalesced():
        return sparse
    return sparse.to(torch.promote_types(sparse.dtype, torch.float32)).coalesce()


def dense_of(tensor: Tensor) -> Tensor:
    """`to_dense()` writes to the wrong rows if a lone stored value has an unusual stride, as autograd's may."""
    if not tensor.is_sparse or not tensor.sparse_dim():
        return tensor.to_dense()
    merged = coalesced(tensor)
    return merged.values().new_zeros(tensor.shape).index_put_(tuple(merged.indices()), merged.values())


def select(columns: Columns, rows: Sequence[int]) -> Columns:
    """Some of the rows, given in order."""
    return columns if len(rows) == len(columns[0]) else [[column[row] for row in rows] for column in columns]


def alike(columns: Columns, elements: int) -> list[Columns]:
    """Groups rows by device, by the dtypes of the first `elements` columns, and by the values of the others."""
    keys = zip(
        [tensor.device for tensor in columns[0]],
        *([tensor.dtype for tensor in column] for column in columns[:elements]),
        *([tensor.item() for tensor in column] for column in columns[elements:]),
        strict=True,
    )
    groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    return [select(columns, rows) for rows in groups.values()]


def buckets(columns: Columns) -> Iterator[Columns]:
    """Packs small rows together and cuts large ones apart, which bounds the size of temporaries."""
    # On a CPU a bucket should stay in cache. Elsewhere it should make each launch worthwhile.
    limit = 1 << 19 if columns[0][0].is_cpu else 1 << 24
    sizes = [tensor.numel() for tensor in columns[0]]
    if max(sizes) > limit:
        pieces = [piece for row in zip(*columns, strict=True) for piece in _pieces(row, limit)]
        columns = [list(column) for column in zip(*pieces, strict=True)]
        sizes = [tensor.numel() for tensor in columns[0]]
    start = filled = 0
    for row, size in enumerate(sizes):
        filled += size
        if filled > limit and row > start:
            yield [column[start:row] for column in columns]
            start, filled = row, size
    yield [column[start:] for column in columns]


def _pieces(row: Sequence[Tensor], limit: int) -> Iterator[Sequence[Tensor]]:
    first = row[0]
    if first.numel() <= limit or any(type(tensor) not in PLAIN_TYPES for tensor in row):
        yield row
        return
    outermost = max((dim for dim in range(first.dim()) if first.size(dim) > 1), key=first.stride)
    count = math.ceil(first.numel() / limit)
    for piece in zip(*(tensor.chunk(count, outermost) for tensor in row), strict=True):
        yield from _pieces(piece, limit)
