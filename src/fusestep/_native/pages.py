"""Asks Linux for huge pages. With small ones, finding a table's row takes about as long as fetching it."""

import ctypes
import mmap

import torch
from torch import Tensor

from fusestep._native import PLAIN_TYPES
from fusestep._torch_internals.tensors import is_transformed

_LARGE = 32 << 20  # bytes. glibc maps so many by themselves, so the advice ends when they are freed
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)


def empty_like(param: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `torch.empty_like(param, dtype=dtype)`, in huge pages if it is large and the system grants them."""
    tensor = torch.empty_like(param, dtype=dtype)
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not is_transformed(tensor)
    if _ADVICE is not None and is_plain and tensor.is_cpu and tensor.nbytes >= _LARGE:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(length), _ADVICE)
    return tensor
