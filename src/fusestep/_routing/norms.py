"""Norms: one kernel pass for the tensors that allow it, PyTorch operations for the others."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep._backends import cpu
from fusestep._backends.operations import norm as operations
from fusestep._backends.operations.tensors import as_real, coalesced, dense_of
from fusestep._backends.precision import widest_dtype, working_dtype
from fusestep._expressions import Tracer
from fusestep._host import Batch, Number, Path, Table, survey
from fusestep._routing.route import is_on_host, suits_foreach
from fusestep._torch_internals import stored_values

_CPU = torch.device("cpu")
_LARGEST_FLOAT16 = torch.finfo(torch.float16).max

_tracer = Tracer()
READ = _tracer.graph([_tracer.column()], {})


class Norm(NamedTuple):
    """`value` is a float where the host knows it, and otherwise a tensor. It has float64's range in both cases."""

    value: Number
    dtype: torch.dtype = torch.float32  # for the user: float32, unless a tensor is wider
    device: torch.device = _CPU  # the first tensor's

    def as_tensor(self) -> Tensor:
        value, dtype, device = self
        if isinstance(value, Tensor):
            return value.to(dtype)
        if value > _LARGEST_FLOAT16 and value > torch.finfo(dtype).max:  # PyTorch would refuse to round it
            value = math.inf
        return torch.scalar_tensor(value, dtype=dtype, device=device)


def kernel_norm(table: Table, column: int, order: float) -> Norm | None:
    """The norm of a column, if kernels alone can give it."""
    value = None if table.leftovers else cpu.norm(table, column, order)
    if value is None:
        return None
    return Norm(value, torch.float64 if table.formats(column) & cpu.HAS_FLOAT64 else torch.float32)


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
    part = cpu.norm(table, 0, order) if table.kernel_rows else None
    dtype, device = working_dtype(tensor.dtype for tensor in tensors), tensors[0].device
    if part is not None:
        if not table.leftovers:
            return Norm(part, dtype, device)
        rest = [rest[row] for _, row, _ in table.leftovers]
        rest.append(torch.scalar_tensor(part, dtype=torch.float64, device=_CPU))
    lists = path is not Path.LOOP and all(map(suits_foreach, rest))
    value = operations.norm(rest, order, device, lists=lists)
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
