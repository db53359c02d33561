"""The dtype in which arithmetic happens."""

from collections.abc import Iterable

import torch

LARGEST_FLOAT16 = torch.finfo(torch.float16).max


def working_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """float32, unless one of the dtypes holds float64 numbers."""
    wide = any(dtype in (torch.float64, torch.complex128) for dtype in dtypes)
    return torch.float64 if wide else torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
