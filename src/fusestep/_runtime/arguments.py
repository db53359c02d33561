"""Reads the numbers that users pass to steps and operations."""

import math
from typing import Any

from torch import Tensor

from fusestep._backends.dtypes import working_dtype
from fusestep._native import Number
from fusestep._runtime.device_support import is_on_host
from fusestep._runtime.distributed.shards import as_plain_tensor
from fusestep._runtime.norms import Norm


def read_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be a number, but is {value!r}") from None


def read_order(norm_type: Any) -> float:
    order = read_number("norm_type", norm_type)
    if math.isnan(order):
        raise ValueError("norm_type must not be NaN")
    return order


def read_scalar(name: str, value: Any) -> Number:
    """Returns a float, or a 0-dim tensor where reading it would wait for a device."""
    if not isinstance(value, Tensor):
        return read_number(name, value)
    if value.numel() != 1:
        raise ValueError(f"{name} must have one element, but has shape {tuple(value.shape)}")
    tensor = as_plain_tensor(value)
    if is_on_host(tensor) or tensor.is_complex():  # the second for its error
        return read_number(name, tensor.item())
    return tensor.detach().reshape(()).to(working_dtype([tensor.dtype]))


def read_norm(name: str, value: Any) -> Norm:
    number = read_scalar(name, value)
    if not isinstance(number, Tensor) and number < 0:
        raise ValueError(f"{name} must not be negative, but is {number}")
    return Norm(number, working_dtype([value.dtype]), value.device) if isinstance(value, Tensor) else Norm(number)
