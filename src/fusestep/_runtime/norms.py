"""Norms: one kernel pass for the tensors that allow it, PyTorch operations for the others."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._backends.aten import norm as operations
from fusestep._backends.aten.tensors import as_real, coalesced, dense_of
from fusestep._backends.dtypes import LARGEST_FLOAT16, NORM_DTYPES, widest_dtype, working_dtype
from fusestep._backends.table import backends_of
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.ir import Operand, Role
from fusestep._native import HAS_COMPLEX, Entry, Number, Path, Plan, devices
from fusestep._runtime import kernel_check
from fusestep._runtime.device_support import is_on_host, suits_foreach
from fusestep._runtime.planning import plan_lists, signature_of
from fusestep._torch_internals.tensors import stored_values

CPU = torch.device("cpu")

make: Callable[..., Any] = tuple.__new__
"""Makes a NamedTuple from all of its fields. Its own constructor is a Python call, which shows in a small step."""

READ = Tracer().graph([Operand(Role.TENSOR)], (), {})
"""The graph of a plan that is only measured."""


class Norm(NamedTuple):
    """A norm. Its `value` is a float where the host knows it, and else a tensor. Both have float64's range."""

    value: Number
    dtype: torch.dtype = torch.float32  # for the user: float32, unless a tensor is wider
    device: torch.device = CPU  # the first tensor's
    probe: Number | None = None  # finite exactly if all elements are, where the same kernels could tell
    rounded: Tensor | None = None  # the value in `dtype`, likewise

    def as_tensor(self) -> Tensor:
        """Returns it as the user gets it."""
        value, dtype, device, _, rounded = self
        if rounded is not None and rounded.dtype is dtype:
            return rounded
        if isinstance(value, Tensor):
            return value.to(dtype)
        if value > LARGEST_FLOAT16 and value > torch.finfo(dtype).max:  # PyTorch would refuse to round it
            value = math.inf
        return torch.scalar_tensor(value, dtype=dtype, device=device)


def gradient_norm(plan: Plan, order: float) -> Norm:
    """Returns the norm of a plan's gradients. A parameter that is listed twice counts once."""
    norm = _kernel_norm(plan, order)
    if norm and plan.measured_count == plan.size:
        return norm
    entries = plan.unmeasured() if norm else plan.entries()
    grads = [entry.grad for entry in each_once(entries)]
    rest = norm_of(grads, order, shared_path(entries))
    if not (norm and plan.measured_count):
        return rest
    return _joined([norm, rest], order, _first_device(plan))


@torch.no_grad()
def norm_of(tensors: list[Tensor], order: float, path: Path) -> Norm:
    """Returns the norm of tensors of any kind, on any devices."""
    if not tensors:
        return Norm(0.0)
    rest = [magnitudes_of(tensor, order) for tensor in tensors]
    plan = plan_lists(signature_of(READ), [rest], (), path)
    awkward = [entry.position for entry in plan.flagged() if entry.reasons and is_on_host(entry.param)]
    if awkward and path is Path.KERNEL:
        for position in awkward:  # a dense copy's norm has a kernel's bits, whatever the thread count
            rest[position] = rest[position].resolve_neg().contiguous()
        plan = plan_lists(signature_of(READ), [rest], (), path)
    dtype, device = working_dtype(tensor.dtype for tensor in tensors), tensors[0].device
    norm = _kernel_norm(plan, order) if plan.measured_count else None
    if norm and plan.measured_count == plan.size:
        return norm._replace(dtype=dtype)
    if norm:
        rest = [entry.param for entry in plan.unmeasured()]
    value = operations.norm(rest, order, device, multi_tensor=path is not Path.LOOP and all(map(suits_foreach, rest)))
    others = Norm(value.item() if is_on_host(value) else value, dtype, device)
    return _joined([norm, others], order, device) if norm else others


def probe_of(norm: Norm, order: float, measure: Callable[[float], Norm]) -> Number:
    """Returns a number that is finite exactly if all elements are.

    The norm nearly always tells. Where finite elements could overflow it, their largest magnitude does.
    """
    if norm.probe is not None:
        return norm.probe
    cannot_overflow = order == math.inf or (order >= 1 and norm.dtype is torch.float32)
    if cannot_overflow or (order > 0 and isinstance(norm.value, float) and math.isfinite(norm.value)):
        return norm.value
    return measure(math.inf).value


def shared_path(entries: Iterable[Entry]) -> Path:
    """Returns the path for work on several entries' gradients at once: the fastest of theirs, hidden from autograd."""
    return min([Path.LOOP, *(entry.path for entry in entries)])


def each_once(entries: list[Entry]) -> Iterable[Entry]:
    """Drops a parameter's repeats. A tensor that is repeated in a list stays."""
    return {id(entry.param) if entry.specialization else entry.position: entry for entry in entries}.values()


def _kernel_norm(plan: Plan, order: float) -> Norm | None:
    """Returns the norm of the gradients that kernels can read, or None where kernels cannot give it."""
    if not (order == 2 or (order > 0 and not plan.gradient_dtypes & HAS_COMPLEX)):
        return None
    dtype = NORM_DTYPES[plan.gradient_dtypes]
    parts: list[Norm] = []
    for number, backend in backends_of(plan.measured_devices or devices.HOST):
        is_sound = not number or kernel_check.can_measure(plan, number, order)
        if not (found := is_sound and backend.norm(plan, number, order)):
            return None
        value, probe, rounded = found
        parts.append(make(Norm, (value, dtype, value.device if number else CPU, probe, rounded)))
    return parts[0] if len(parts) == 1 else _joined(parts, order, _first_device(plan))


def _first_device(plan: Plan) -> torch.device:
    return plan.params_and_gradients()[0][0].device


def _joined(parts: list[Norm], order: float, device: torch.device) -> Norm:
    """Returns the norm of a whole, from the norms of its parts."""
    value = operations.scaled_norm(torch.stack([as_widest(part.value, device) for part in parts]), order)
    return Norm(value.item() if is_on_host(value) else value, working_dtype(part.dtype for part in parts), device)


def as_widest(value: Number, device: torch.device) -> Tensor:
    """Returns a number as a 0-dim tensor on a device, in float64 if the device has that."""
    dtype = widest_dtype(device)
    return (
        value.to(dtype).to(device) if isinstance(value, Tensor) else torch.full((), value, dtype=dtype, device=device)
    )


def magnitudes_of(tensor: Tensor, order: float) -> Tensor:
    """Returns a real, strided tensor with the same norm."""
    if tensor.layout is not torch.strided and order < 0:  # the only orders in which zeros count
        tensor = dense_of(tensor)
    elif tensor.layout is not torch.strided:
        tensor = stored_values(coalesced(tensor) if tensor.is_sparse else tensor)
    if tensor.is_complex():
        return as_real(tensor) if order == 2 else tensor.to(widest_dtype(tensor.device).to_complex()).abs()
    return tensor
