"""The table of operations, and how their arguments are read."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

import torch

from fusestep._compiler.frontend.recording.expressions import Expression, constant
from fusestep._compiler.frontend.recording.symbols import Symbol
from fusestep._compiler.ir import Op

_Function = TypeVar("_Function", bound=Callable[..., Any])
Operand = Any  # a symbol, or a Python number
Dims = int | Sequence[int] | None

OPERATIONS: dict[str, Callable[..., Any]] = {}
"""By PyTorch's names. They take its arguments, and a `TypeError` means that some are not supported."""

ELEMENTWISE: set[str] = set()
"""The names of those that apply to each member of a `Stack`."""


class TapeNumber:
    """A number that the recorded code has passed. The tape holds it fixed, unless it is read as an operand."""

    position: int
    free: set[int]  # the positions of those that were


class TapeInt(int, TapeNumber): ...


class TapeFloat(float, TapeNumber): ...


def expression_of(operand: Operand) -> Expression:
    """Returns a symbol's value, or a number as a run-time scalar."""
    if isinstance(operand, Symbol):
        return operand.cell.expression
    if isinstance(operand, TapeNumber):
        operand.free.add(operand.position)
        return Expression(Op.SCALAR, label=operand.position)
    if not isinstance(operand, int | float):
        raise TypeError(f"{operand!r} is not a real number")
    return constant(operand)


def operation(*names: str) -> Callable[[_Function], _Function]:
    """Returns a decorator that enters a function in the table, under PyTorch's names for it."""

    def register(function: _Function) -> _Function:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def elementwise(*names: str) -> Callable[[_Function], _Function]:
    """Does the same for one that also applies to each member of a stack."""
    ELEMENTWISE.update(names)
    return operation(*names)


def promoted(operands: Sequence[Operand]) -> torch.dtype:
    """Returns `torch.result_type`: scalar tensors and numbers count only if they are of a higher category."""
    symbols = [x for x in operands if isinstance(x, Symbol)]
    dtype = reduce(
        torch.promote_types, [x.dtype for x in symbols if x.shape] or [x.dtype for x in symbols] or [torch.bool]
    )
    if dtype.is_floating_point:
        return dtype
    dtype = reduce(torch.promote_types, [x.dtype for x in symbols], dtype)
    if not dtype.is_floating_point and any(isinstance(x, float) for x in operands):
        return torch.get_default_dtype()
    has_int = any(isinstance(x, int) and not isinstance(x, bool) for x in operands)
    return torch.int64 if dtype is torch.bool and has_int else dtype


def floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def sizes_of(sizes: Sequence[Any]) -> list[int]:
    """Returns a shape that was given as one argument, or as several."""
    return [range(size, size + 1)[0] for size in (sizes[0] if sizes and isinstance(sizes[0], list | tuple) else sizes)]


def chosen_dims(input: Symbol, dim: Dims) -> set[int]:
    """Returns the dimensions that a `dim` argument names."""
    dims = [dim] if isinstance(dim, int) else dim or range(len(input.shape))
    return {at % len(input.shape) for at in dims if input.shape}


def device_of(device: Any) -> torch.device:
    """Returns the device that a `device` argument names."""
    found = torch.get_default_device() if device is None else torch.device(device)
    return torch.device("cuda", torch.cuda.current_device()) if found.type == "cuda" and found.index is None else found
