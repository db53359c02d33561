"""A rule's hyperparameters: how it declares them, and how they are read from a group and checked."""

import math
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

from torch import Tensor

from fusestep._native import Number, Path
from fusestep._runtime import has_gpu_kernels
from fusestep._runtime.route import is_on_host
from fusestep._torch_internals import has_no_values


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`."""

    description: str
    low: float = -sys.float_info.max
    high: float = sys.float_info.max

    def read(self, name: str, value: Any, group: Mapping[str, Any]) -> Number:
        """A float, or a tensor that autograd or a device has to see."""
        kept = None
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f"Tensor {name} must be 1-element, but has shape {tuple(value.shape)}")
            if has_no_values(value) or (not is_on_host(value) and stays_on_device(value, group)):
                return value
            kept = value if group.get("differentiable") else None
            value = value.item()
        try:
            number = math.ldexp(value, 0)  # unlike `float`, it refuses strings
        except OverflowError:  # an int beyond float64
            number = math.inf if value > 0 else -math.inf
        except TypeError:
            raise TypeError(f"{name} must be a real number or a tensor, but is {value!r}") from None
        if not self.low <= number <= self.high:
            raise ValueError(f"{name} must be {self.description}, but is {value!r}")
        return number if kept is None else kept


REAL = Range("a number", -math.inf, math.inf)
FINITE = Range("finite")

# To a type checker these are Any: a hyperparameter is a Value inside its rule, but its default is a float.
Real = Annotated[Any, REAL]
Finite = Annotated[Any, FINITE]
NonNegative = Annotated[Any, Range("finite and not negative", 0.0)]
Fraction = Annotated[Any, Range("at least 0 and less than 1", 0.0, math.nextafter(1.0, 0.0))]
Weight = Annotated[Any, Range("from 0 to 1", 0.0, 1.0)]


class Option:
    """A keyword parameter of a rule: a flag, a number or a tuple of numbers, as its annotation or default shows."""

    def __init__(self, name: str, annotation: Any, default: Any) -> None:
        self.name, self.default = name, default
        self.is_flag = annotation is bool or (annotation is Parameter.empty and isinstance(default, bool))
        members = get_args(annotation) if get_origin(annotation) is tuple else ()
        if (isinstance(default, tuple | list) and len(members) != len(default)) or ... in members:
            members = (members[0] if members else None,) * (len(default) if isinstance(default, tuple | list) else 0)
        self.is_tuple = bool(members)
        self.ranges = [] if self.is_flag else [_range_of(member) for member in members or (annotation,)]
        if default is None or isinstance(default, str) or annotation is str:
            raise TypeError(
                f"the hyperparameter {name} must be a number, a tuple of numbers or a bool, but its default is "
                f"{default!r}. Let 0 stand for None, and a bool choose between two ways"
            )

    def read(self, group: Mapping[str, Any]) -> list[Number]:
        value = group.get(self.name, self.default)
        if value is Parameter.empty:
            raise ValueError(f"{self.name} is missing")
        if self.is_flag:
            return [1.0 if value else 0.0]
        if not self.is_tuple:
            return [self.ranges[0].read(self.name, value, group)]
        try:
            pairs = list(zip(self.ranges, value, strict=True))
        except (TypeError, ValueError):
            raise ValueError(f"{self.name} must hold {len(self.ranges)} numbers, but is {value!r}") from None
        return [limits.read(f"{self.name}[{i}]", item, group) for i, (limits, item) in enumerate(pairs)]


def _range_of(annotation: Any) -> Range:
    found = (item if isinstance(item, Range) else _range_of(item) for item in get_args(annotation))
    return next((limits for limits in found if limits is not REAL), REAL)


PATH_KEYS = ("fused", "foreach", "differentiable")


def keys_of(options: list[Option]) -> tuple[str, ...]:
    return *(option.name for option in options), *PATH_KEYS


def packed(options: list[Option]) -> tuple[tuple[str, ...], bytes, bytes]:
    """Their keys and the path's, their kinds and their bounds, as _native/groups.c takes them."""
    kinds = [-1 if option.is_flag else len(option.ranges) * option.is_tuple for option in options]
    bounds = [bound for option in options for r in option.ranges or [REAL] for bound in (r.low, r.high)]
    return keys_of(options), struct.pack(f"{len(kinds)}b", *kinds), struct.pack(f"{len(bounds)}d", *bounds)


def stays_on_device(tensor: Tensor, group: Mapping[str, Any]) -> bool:
    """Whether the group's scalars belong on this tensor's device, and not with the host."""
    if group.get("capturable") and not tensor.is_cpu:
        return True
    return has_gpu_kernels(tensor) and path_of(group) is Path.KERNEL


def path_of(group: Mapping[str, Any]) -> Path:
    fused, foreach, differentiable = map(group.get, PATH_KEYS)
    if fused and differentiable:
        raise RuntimeError("`fused` does not support `differentiable`")
    if fused and foreach:
        raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
    if differentiable:
        return Path.DIFFERENTIABLE
    if fused:
        return Path.KERNEL
    if foreach is not None and not foreach:
        return Path.LOOP
    return Path.KERNEL if fused is None else Path.FOREACH
