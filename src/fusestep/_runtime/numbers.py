"""The numbers that steer clipping, as users give them."""

import math
from typing import Any

from torch import Tensor

from fusestep._backends.precision import working_dtype
from fusestep._compiler import Value
from fusestep._native import Number
from fusestep._runtime.distributed import shards
from fusestep._runtime.norms import Norm
from fusestep._runtime.route import is_on_host

_NORM_EPSILON = 1e-6  # PyTorch's, so that both clip alike

TINY = 2.0**-100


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
    """A float, or a 0-dim tensor where reading it would wait for a device."""
    if not isinstance(value, Tensor):
        return read_number(name, value)
    if value.numel() != 1:
        raise ValueError(f"{name} must have one element, but has shape {tuple(value.shape)}")
    if shards.any_sharded([value]):
        return read_scalar(name, value.full_tensor())  # type: ignore[attr-defined]
    if is_on_host(value) or value.is_complex():  # the second for its error
        return read_number(name, value.item())
    return value.detach().reshape(()).to(working_dtype([value.dtype]))


def read_norm(name: str, value: Any) -> Norm:
    number = read_scalar(name, value)
    if not isinstance(number, Tensor) and number < 0:
        raise ValueError(f"{name} must not be negative, but is {number}")
    return Norm(number, working_dtype([value.dtype]), value.device) if isinstance(value, Tensor) else Norm(number)


def is_tiny(factor: Number) -> bool:
    """Whether a factor could vanish in float32."""
    return isinstance(factor, float) and 0 < factor < TINY


def in_two_parts(element: Value, factor: Value) -> Value:
    """`element * factor`, for a factor that may be tiny."""
    first = factor.tracer.apply("where", factor < TINY, TINY, 1.0)
    return element * first * (factor / first)


def clip_factor(max_norm: Any, norm: Any) -> Any:
    """At most 1, or NaN for a NaN norm. For floats, tensors and traced values."""
    factor = max_norm / (norm + _NORM_EPSILON)
    if isinstance(factor, float):
        return 1.0 if factor > 1 else factor
    return factor.clamp(max=1.0)
