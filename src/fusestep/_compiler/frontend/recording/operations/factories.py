"""Operations that make new tensors. What `empty` gives must not be read, so it may as well be zero."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fusestep._compiler.frontend.recording.operations.table import (
    Operand,
    device_of,
    expression_of,
    operation,
    promoted,
    sizes_of,
)
from fusestep._compiler.frontend.recording.symbols import Stack, Symbol, fresh, varying_axes


def _full(size: Any, fill_value: Operand, *, dtype: Any = None, device: Any = None, **flags: Any) -> Symbol:
    if flags.get("requires_grad") or flags.get("layout") not in (None, torch.strided):
        raise TypeError("a graph has plain tensors only")
    shape = sizes_of([size])
    return fresh(
        expression_of(fill_value), shape, [()] * len(shape), dtype or promoted([fill_value]), device_of(device)
    )


def _full_like(input: Symbol, fill_value: Operand, *, dtype: Any = None, device: Any = None, **flags: Any) -> Symbol:
    result = _full(input.shape, fill_value, dtype=dtype or input.dtype, device=device or input.device, **flags)
    is_contiguous = flags.get("memory_format") is torch.contiguous_format
    result.dims, result.cell.order = input.dims, varying_axes(input.dims) if is_contiguous else input.cell.order
    return result


def _new(make: Callable[..., Symbol], input: Symbol, *args: Any, dtype: Any = None, device: Any = None) -> Symbol:
    return make(*args, dtype=dtype or input.dtype, device=device or input.device)


def _filled_with(number: float, *sizes: Any, size: Sequence[int] = (), **options: Any) -> Symbol:
    return _full(sizes_of(sizes or size), number, **options)


def _tensor(data: Any, **options: Any) -> Symbol | Stack:
    if not isinstance(data, list | tuple):
        return _full([], data, **options)
    options["dtype"] = options.get("dtype") or promoted(data)
    return Stack([_full([], number, **options) for number in data])


FACTORIES: dict[str, Callable[..., Any]] = {"full": _full, "tensor": _tensor, "as_tensor": _tensor}
"""Those that take no tensor."""

for _name, _number in {"zeros": 0.0, "empty": 0.0, "ones": 1.0}.items():
    FACTORIES[_name] = partial(_filled_with, _number)
    operation(f"{_name}_like")(partial(_full_like, fill_value=_number))
for _name, _factory in FACTORIES.items():
    operation(_name)(_factory)
    operation(f"new_{_name}")(partial(_new, _factory))
operation("full_like")(_full_like)
