"""A rule's hyperparameters: how it declares them, and how they are read from a group and checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin

from torch import Tensor

from fusestep._expressions import Value
from fusestep._host import Number, Path
from fusestep._routing import has_gpu_kernels
from fusestep._routing.route import is_on_host
from fusestep._torch_internals import has_no_values


@dataclass(frozen=True)
class Range:
    """Finite numbers from `low` up to, but without, `high`."""

    description: str
    low: float = -math.inf
    high: float = math.inf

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
        except TypeError:
            raise TypeError(f"{name} must be a real number or a tensor, but is {value!r}") from None
        if not (self.low <= number < self.high and math.isfinite(number)):
            raise ValueError(f"{name} must be {self.description}, but is {value!r}")
        return number if kept is None else kept


FINITE = Range("finite")
NON_NEGATIVE = Range("finite and not negative", 0.0)

Finite = Annotated[Value, FINITE]
NonNegative = Annotated[Value, NON_NEGATIVE]
Fraction = Annotated[Value, Range("at least 0 and less than 1", 0.0, 1.0)]


class Option:
    """A keyword parameter of a rule. Its annotation is `bool`, one of the numbers above, or a tuple of those."""

    def __init__(self, name: str, annotation: Any) -> None:
        self.name = name
        self.is_flag = annotation is bool
        self.is_tuple = get_origin(annotation) is tuple
        members = () if self.is_flag else get_args(annotation) if self.is_tuple else (annotation,)
        self.ranges: list[Range] = [get_args(member)[1] for member in members]

    def read(self, group: Mapping[str, Any]) -> list[Number]:
        if self.name not in group:
            raise ValueError(f"{self.name} is missing")
        value = group[self.name]
        if self.is_flag:
            return [1.0 if value else 0.0]
        if not self.is_tuple:
            return [self.ranges[0].read(self.name, value, group)]
        try:
            pairs = list(zip(self.ranges, value, strict=True))
        except (TypeError, ValueError):
            raise ValueError(f"{self.name} must hold {len(self.ranges)} numbers, but is {value!r}") from None
        return [limits.read(f"{self.name}[{i}]", item, group) for i, (limits, item) in enumerate(pairs)]


PATH_KEYS = ("fused", "foreach", "differentiable")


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
