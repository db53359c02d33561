"""Which devices have kernels. A GPU is tried out when its first tensor turns up."""

import warnings

import torch
from torch import Tensor

from fusestep._backends import triton
from fusestep._native import PLAIN_TYPES, Batch, Table, devices
from fusestep._runtime.distributed.shards import any_sharded
from fusestep._torch_internals import is_recording, is_transformed

verdicts: dict[int, str | None] = {}  # for each GPU that has turned up: why it has no kernels, or None
_allowed = devices.ALL  # a bit for each device that is not known to lack them


def survey(batches: list[Batch], picks: list[Tensor | None] | None = None) -> Table:
    """Checks every tensor, and sorts the rows into those for kernels and leftovers.

    With `picks` there is one row, and its kernel runs on slices: for each per-element column, those at some indices
    of its first dimension, or all of them for None. A slice may be picked again only if the first column's is too.
    Only the host has such kernels.
    """
    table = Table(batches, 0 if is_recording() else devices.HOST if picks else _allowed, picks)
    if table.devices > devices.HOST and any(map(_refusal, devices.gpus_in(table.devices))):
        return survey(batches)
    return table


def has_gpu_kernels(tensor: Tensor) -> bool:
    """Whether a tensor is a plain one or a DTensor, on a GPU that Triton serves."""
    number = devices.number_of(tensor)
    return number > 0 and (is_plain(tensor) or any_sharded([tensor])) and not _refusal(number)


def gpu_refusal(tensor: Tensor) -> str | None:
    """Why the tensor's GPU has no kernels."""
    number = devices.number_of(tensor)
    return _refusal(number) if number and is_plain(tensor) else None


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and not is_transformed(tensor)


def _refusal(number: int) -> str | None:
    if number not in verdicts:
        _try_out(number)
    return verdicts[number]


def _try_out(number: int) -> None:
    global _allowed
    try:
        triton.try_out(number)
    except torch.OutOfMemoryError:  # no verdict on the device
        raise
    except Exception as error:
        _allowed &= ~(1 << number)
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            verdicts[number] = "Triton is not installed"
            return
        last_line = str(error).strip().rpartition("\n")[2]
        reason = verdicts[number] = f"Triton fails there ({type(error).__name__}: {last_line})"
        warnings.warn(f"fusestep will use PyTorch operations on {devices.device_at(number)}: {reason}", stacklevel=2)
    else:
        verdicts[number] = None
