"""The numbers by which a plan knows devices: 0 is the host, and GPU i is i + 1."""

import os
from functools import cache

import torch

HOST = 1  # as a bit of `Plan.devices`
ALL = 2**64 - 1

_backend = os.environ.get("FUSESTEP_BACKEND", "")
if _backend not in ("", "operations", "triton"):
    raise ValueError(f"FUSESTEP_BACKEND must be 'operations', 'triton' or unset, but is {_backend!r}")

KERNELS_OFF = "FUSESTEP_BACKEND=operations turns all kernels off" if _backend == "operations" else None
"""Why no device has kernels, if the user has said so."""

EMULATED = _backend == "triton"
"""Whether CPU tensors count as the first GPU's, so that Triton's interpreter can stand in for one."""


def number_of(tensor: torch.Tensor) -> int:
    """Returns the number of a tensor's device. Devices that have no kernels count as the host."""
    return tensor.get_device() + 1 + EMULATED if tensor.is_cuda or (EMULATED and tensor.is_cpu) else 0


@cache
def device_at(number: int) -> torch.device:
    index = number - 1 - EMULATED
    return torch.device("cuda", index) if index >= 0 else torch.device("cpu")


@cache
def gpus_in(devices: int) -> tuple[int, ...]:
    return tuple(number for number in range(1, devices.bit_length()) if devices >> number & 1)
