"""Norms: one kernel pass for the tensors that allow it, PyTorch operations for the others."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep._backends import llvm, triton
from fusestep._backends.aten import norm as operations
from fusestep._backends.aten.tensors import as_real, coalesced, dense_of
from fusestep._backends.precision import LARGEST_FLOAT16, widest_dtype, working_dtype
from fusestep._compiler import Tracer
from fusestep._native import HAS_COMPLEX, Batch, Number, Path, Table, devices, norm_dtype
from fusestep._runtime.kernels import survey
from fusestep._runtime.route import is_on_host, suits_foreach
from fusestep._torch_internals import stored_values

_CPU = torch.device("cpu")

_tracer = Tracer()
READ = _tracer.graph([_tracer.column()], {})


class Norm(NamedTuple):
    """`value` is a float where the host knows it, and otherwise a tensor. It has float64's range in both cases."""

    value: Number
    dtype: torch.dtype = torch.float32  # for the user: float32, unless a tensor is wider
    device: torch.device = _CPU  # the first tensor's
    probe: Number | None = None  # finite exactly if all elements are, where the same kernels could tell
    rounded: Tensor | None = None  # the value in `dtype`, likewise

    def as_tensor(self) -> Tensor:
        value, dtype, device, _, rounded = self
        if rounded is not None and rounded.dtype is dtype:
            return rounded
        if isinstance(value, Tensor):
            return value.to(dtype)
        if value > LARGEST_FLOAT16 and value > torch.finfo(dtype).max:  # PyTorch would refuse to round it
            value = math.inf
        return torch.scalar_tensor(value, dtype=dtype, device=device)


def probe_of(norm: Norm, order: float, measure: Callable[[float], Norm]) -> Number:
    """A number that is finite exactly if all elements are.

    The norm nearly always tells. Where finite elements could overflow it, their largest magnitude does.
    """
    if norm.probe is not None:
        return norm.probe
    cannot_overflow = order == math.inf or (order >= 1 and norm.dtype is torch.float32)
    if cannot_overflow or (order > 0 and isinstance(norm.value, float) and math.isfinite(norm.value)):
        return norm.value
    return measure(math.inf).value


def kernel_norm(table: Table, column: int, order: float) -> Norm | None:
    """The norm of a column, if kernels alone can give it."""
    formats = table.formats(column)
    if table.leftovers or not _suits_kernels(formats, order):
        return None
    dtype = norm_dtype(formats)
    if table.devices <= devices.HOST:
        value = llvm.norm(table, column, order)
        return None if value is None else Norm(value, dtype)
    if table.devices.bit_count() == 1:
        norm, probe, rounded = triton.norm(table, table.devices.bit_length() - 1, column, order)
        return Norm(norm, dtype, norm.device, probe, rounded)
    parts = _parts(table, column, order)
    first = next(batch.columns[column][0] for batch in table.batches if batch.columns[column])
    return None if parts is None else _combined(parts, order, dtype, first.device, lists=True)


@torch.no_grad()
def any_norm(tensors: list[Tensor], order: float, path: Path) -> Norm:
    """The norm of tensors of any kind, on any devices."""
    if not tensors:
        return Norm(0.0)
    rest = [_sizes(tensor, order) for tensor in tensors]
    table = survey([Batch(READ, (), [rest], path)])
    awkward = [row for _, row, obstacles in table.leftovers if obstacles and is_on_host(rest[row])]
    if awkward and path is Path.KERNEL:
        for row in awkward:  # a dense copy's norm has a kernel's bits, whatever the thread count
            rest[row] = rest[row].resolve_neg().contiguous()
        table = survey([Batch(READ, (), [rest], path)])
    dtype, device = working_dtype(tensor.dtype for tensor in tensors), tensors[0].device
    if not table.leftovers:
        if norm := kernel_norm(table, 0, order):
            return norm._replace(dtype=dtype)
    elif parts := _parts(table, 0, order):
        rest = [rest[row] for _, row, _ in table.leftovers] + parts
    return _combined(rest, order, dtype, device, lists=path is not Path.LOOP and all(map(suits_foreach, rest)))


def _suits_kernels(formats: int, order: float) -> bool:
    return order > 0 and (order == 2 or not formats & HAS_COMPLEX)


def _parts(table: Table, column: int, order: float) -> list[Tensor] | None:
    """The norm of the kernels' rows on each device."""
    if not _suits_kernels(table.formats(column), order):
        return None
    parts = [triton.norm(table, number, column, order).norm for number in devices.gpus_in(table.devices)]
    if table.devices & devices.HOST:
        if (value := llvm.norm(table, column, order)) is None:
            return None
        parts.append(torch.scalar_tensor(value, dtype=torch.float64, device=_CPU))
    return parts


def _combined(tensors: list[Tensor], order: float, dtype: torch.dtype, device: torch.device, lists: bool) -> Norm:
    value = operations.norm(tensors, order, device, lists=lists)
    return Norm(value.item() if is_on_host(value) else value, dtype, device)


def _sizes(tensor: Tensor, order: float) -> Tensor:
    """A real, strided tensor with the same norm."""
    if tensor.layout is not torch.strided and order < 0:  # the only orders in which zeros count
        tensor = dense_of(tensor)
    elif tensor.layout is not torch.strided:
        tensor = stored_values(coalesced(tensor) if tensor.is_sparse else tensor)
    if tensor.is_complex():
        return as_real(tensor) if order == 2 else tensor.to(widest_dtype(tensor.device).to_complex()).abs()
    return tensor
