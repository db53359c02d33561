"""Views and pieces of tensors, for operations that work on real numbers in bounded memory."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._native import PLAIN_TYPES, Number

Lists = list[list[Tensor]]  # one for each operand, with a tensor for each entry


def as_real(tensor: Tensor) -> Tensor:
    """Returns complex numbers as pairs of reals: a view, unless the tensor is lazily conjugated or negated."""
    tensor = tensor.resolve_neg()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_working(tensor: Tensor, working: torch.dtype, copy: bool = False) -> Tensor:
    """Returns a tensor as a graph sees it: real numbers in the dtype `working`, or integers in int32."""
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return as_real(tensor).to(working if is_inexact else torch.int32, copy=copy)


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
    """Adds up repeated indices, in at least float32: a 16-bit sum soon stops growing."""
    if sparse.is_coalesced():
        return sparse
    return sparse.to(torch.promote_types(sparse.dtype, torch.float32)).coalesce()


def dense_of(tensor: Tensor) -> Tensor:
    """Returns a dense copy. `to_dense()` goes wrong if a lone stored value has an odd stride, as autograd's may."""
    if not tensor.is_sparse or not tensor.sparse_dim():
        return tensor.to_dense()
    merged = coalesced(tensor)
    return merged.values().new_zeros(tensor.shape).index_put_(tuple(merged.indices()), merged.values())


def outline(tensor: Tensor) -> Tensor:
    """Returns a dense tensor of the same shape without memory. Its pieces know the indices of their elements."""
    return torch.empty_like(tensor, device="meta")


def element_indices(piece: Tensor, device: torch.device) -> Tensor:
    """Returns each element's position in memory, for an outline or a piece of one."""
    first = int(piece.storage_offset())
    return torch.arange(first, first + piece.numel(), device=device).int().as_strided(piece.shape, piece.stride())


def alike(lists: Lists, by_value: Collection[int] = ()) -> list[Lists]:
    """Groups entries by device and by their tensors' dtypes, or for the lists `by_value`, by their values."""
    if len(lists[0]) == 1:
        return [lists]
    keys = ([x.item() if at in by_value else x.dtype for x in tensors] for at, tensors in enumerate(lists))
    groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for entry, key in enumerate(zip([tensor.device for tensor in lists[0]], *keys, strict=True)):
        groups[key].append(entry)
    if len(groups) == 1:
        return [lists]
    return [[[tensors[entry] for entry in entries] for tensors in lists] for entries in groups.values()]


def bucket_limit(like: Tensor) -> int:
    """Returns how many elements to work on at once: to stay in a CPU's cache, or to make a launch worthwhile."""
    return 1 << 19 if like.is_cpu else 1 << 24


def buckets(lists: Lists) -> Iterator[Lists]:
    """Packs small entries together and cuts large ones apart, which bounds the size of temporaries."""
    limit = bucket_limit(lists[0][0])
    sizes = [tensor.numel() for tensor in lists[0]]
    if max(sizes) > limit:
        pieces = [piece for entry in zip(*lists, strict=True) for piece in _pieces(entry, limit)]
        lists = [list(tensors) for tensors in zip(*pieces, strict=True)]
        sizes = [tensor.numel() for tensor in lists[0]]
    return ([tensors[run] for tensors in lists] for run in runs_within(sizes, limit))


def runs_within(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Cuts a list into runs whose sizes add up to at most `limit`, unless one item alone is larger."""
    start = filled = 0
    for at, size in enumerate(sizes):
        filled += size
        if filled > limit and at > start:
            yield slice(start, at)
            start, filled = at, size
    yield slice(start, None)


def _pieces(entry: Sequence[Tensor], limit: int) -> Iterator[Sequence[Tensor]]:
    first = entry[0]
    if first.numel() <= limit or any(type(tensor) not in PLAIN_TYPES for tensor in entry):
        yield entry
        return
    outermost = max((dim for dim in range(first.dim()) if first.size(dim) > 1), key=first.stride)
    count = math.ceil(first.numel() / limit)
    for piece in zip(*(tensor.chunk(count, outermost) for tensor in entry), strict=True):
        yield from _pieces(piece, limit)
