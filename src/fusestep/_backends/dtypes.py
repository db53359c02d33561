"""The dtype in which arithmetic happens."""

from collections.abc import Iterable

import torch

from fusestep._native import FLOAT_DTYPES, HAS_FLOAT64

SIXTEEN_BITS = torch.bfloat16, torch.float16
LARGEST_FLOAT16 = torch.finfo(torch.float16).max


def working_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Returns float32, unless one of the dtypes holds float64 numbers."""
    wide = any(dtype in (torch.float64, torch.complex128) for dtype in dtypes)
    return torch.float64 if wide else torch.float32


NORM_DTYPES = [torch.float64 if codes & HAS_FLOAT64 else torch.float32 for codes in range(1 << len(FLOAT_DTYPES))]
"""The dtype in which a user gets the norm of tensors, by a number with a bit for each of their dtype codes."""


def widest_dtype(device: torch.device) -> torch.dtype:
    """Returns float64, where the device has it."""
    return torch.float32 if device.type == "mps" else torch.float64
