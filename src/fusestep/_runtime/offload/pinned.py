"""Pinned memory for many tensors at once, without the waste of pinning each by itself."""

import warnings

import torch
from torch import Tensor

from fusestep._native import Limit

_LARGEST_SLAB = 1 << 32  # bytes, unless one tensor has more


def allocate(outlines: list[Tensor], pins: bool) -> list[Tensor]:
    """Returns an empty tensor on the host for each dense one, with its shape, strides and dtype.

    PyTorch's pinned allocator rounds each block up to a power of two. So the tensors are packed, largest first, into
    slabs that have such sizes.
    """
    sizes = [-(-max(outline.nbytes, 1) // Limit.CACHE_LINE) * Limit.CACHE_LINE for outline in outlines]
    slabs: list[torch.UntypedStorage] = []
    used: list[int] = []
    tensors, left = list(outlines), sum(sizes)
    for at in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        size, outline = sizes[at], outlines[at]
        number = next((n for n, slab in enumerate(slabs) if used[n] + size <= slab.nbytes()), len(slabs))
        if number == len(slabs):
            wanted = max(min(1 << left.bit_length() - 1, _LARGEST_SLAB), 1 << (size - 1).bit_length())
            slabs.append(slab := _slab(wanted, pins))
            used.append(0)
            pins = pins and slab.is_pinned()
        empty = torch.empty(0, dtype=outline.dtype, device="cpu")
        tensors[at] = empty.set_(slabs[number], used[number] // outline.itemsize, outline.shape, outline.stride())
        used[number] += size
        left -= size
    return tensors


def _slab(size: int, pins: bool) -> torch.UntypedStorage:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pins).untyped_storage()
    except RuntimeError as error:
        if not pins:
            raise
        cause = str(error).partition("\n")[0]
        warnings.warn(f"offload cannot pin more host memory ({cause}), so some copies will be slower", stacklevel=2)
        return _slab(size, False)
