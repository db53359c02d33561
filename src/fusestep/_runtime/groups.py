"""Reads an optimizer's parameter groups: their hyperparameters, their path, and their parameters' names."""

import math
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any, Final

from torch import Tensor

from fusestep._compiler.frontend.hyperparameters import ANY, Hyperparameter, Range
from fusestep._native import Number, Path
from fusestep._native._C import Reading
from fusestep._runtime.device_support import has_gpu_kernels, is_on_host
from fusestep._torch_internals.tensors import has_no_values

Groups = Sequence[dict[str, Any]]

PATH_KEYS = ("fused", "foreach", "differentiable")

IGNORES_FLAGS: Final = "ignores_flags"
"""Among an optimizer's options: to the code that made it, `fused` and `foreach` choose among PyTorch's paths."""


def params_of(groups: Groups) -> list[Tensor]:
    """Returns all groups' parameters, in order."""
    params: list[Tensor] = []
    for group in groups:
        params.extend(group["params"])
    return params


def name_at(position: int, groups: Groups, index: int) -> str:
    """Returns what errors call the parameter at a position of group `index`."""
    names = groups[index].get("param_names", ())
    if len(names) == len(groups[index]["params"]):
        return f"parameter {names[position]!r}"
    return f"parameter {position}" + (f" of group {index}" if len(groups) > 1 else "")


def name_of(param: Any, groups: Groups, index: int) -> str:
    """Returns what errors call a parameter of group `index`."""
    return name_at(next(i for i, other in enumerate(groups[index]["params"]) if other is param), groups, index)


def name_among(param: Any, groups: Groups) -> str:
    """Returns what errors call a parameter of any group."""
    return name_of(param, groups, next(i for i, g in enumerate(groups) if any(p is param for p in g["params"])))


def path_of(group: Mapping[str, Any], ignores_flags: bool = False) -> Path:
    """Returns the path that a group's flags ask for."""
    fused, foreach, differentiable = map(group.get, PATH_KEYS)
    if fused and differentiable:
        raise RuntimeError("`fused` does not support `differentiable`")
    if fused and foreach:
        raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
    if differentiable:
        return Path.DIFFERENTIABLE
    if fused or ignores_flags:
        return Path.KERNEL
    if foreach is not None and not foreach:
        return Path.LOOP
    return Path.KERNEL if fused is None else Path.FOREACH


def stays_on_device(tensor: Tensor, group: Mapping[str, Any]) -> bool:
    """Returns whether step counts and a tensor `lr` are kept on this tensor's device, and not on the CPU."""
    if group.get("capturable") and not tensor.is_cpu:
        return True
    return has_gpu_kernels(tensor) and path_of(group) is Path.KERNEL


def read_scalars(hyperparameters: Sequence[Hyperparameter], group: Mapping[str, Any]) -> tuple[Number, ...]:
    """Returns a group's scalar arguments, or raises for one that is missing or out of range."""
    scalars: list[Number] = []
    for hyperparameter in hyperparameters:
        key, choices, length = hyperparameter.name, hyperparameter.choices, hyperparameter.length
        if (value := group.get(key, hyperparameter.default)) is Parameter.empty:
            raise ValueError(f"{key} is missing")
        if hyperparameter.as_is:
            scalars.append(0.0 if hyperparameter.varies_in(group) else float(hyperparameter.number_of(value)))
            continue
        if choices:
            if value not in choices:
                raise ValueError(f"{key} must be one of {', '.join(map(repr, choices))}, but is {value!r}")
            scalars += [float(value == choice) for choice in choices]
            continue
        try:
            members = [member for member, _ in zip(value, range(length), strict=True)] if length else [value]
        except (TypeError, ValueError):
            raise ValueError(f"{key} must hold {length} numbers, but is {value!r}") from None
        for name, index, reads, limits in hyperparameter.arguments:
            if reads in (Reading.FLAG, Reading.IS_NOT_NONE):
                scalars.append(float(bool(value) if reads == Reading.FLAG else members[index] is not None))
            elif reads == Reading.NUMBER_OR_NONE and members[index] is None:
                scalars.append(0.0)
            else:
                scalars.append(read_in_range(name, limits, members[index], group))
    return tuple(scalars)


def read_in_range(name: str, limits: Range, value: Any, group: Mapping[str, Any]) -> Number:
    """Returns a hyperparameter as a float, or as the tensor that autograd or a device has to see."""
    kept = None
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element, but has shape {tuple(value.shape)}")
        is_read_there = group.get("fused") or stays_on_device(value, group)
        if has_no_values(value) or (is_read_there and not is_on_host(value)):
            return value
        kept = value if group.get("differentiable") else None
        value = value.item()
    try:
        number = math.ldexp(value, 0)  # unlike `float`, it refuses strings
    except OverflowError:  # an int beyond float64
        number = math.inf if value > 0 else -math.inf
    except TypeError:
        raise TypeError(f"{name} must be a real number or a tensor, but is {value!r}") from None
    if not (limits.low <= number <= limits.high or limits is ANY):
        raise ValueError(f"{name} must be {limits.description}, but is {value!r}")
    return number if kept is None else kept
