"""Makes the state that a step lacks, and migrates state that no longer suits its parameter."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.blocks import block_count
from fusestep._backends.aten.tensors import as_real, dense_of
from fusestep._backends.dtypes import working_dtype
from fusestep._compiler.frontend.hyperparameters import FINITE
from fusestep._compiler.frontend.slots import (
    FROM_PARAM,
    PerBlock,
    Reduced,
    Scalar,
    Slot,
    Typed,
    Widened,
    is_plain_count,
)
from fusestep._compiler.passes.codecs import FROM_POSITION, first_count
from fusestep._native import PLAIN_TYPES, Entry, Number, Path, Plan, Reason, Signature, pages
from fusestep._runtime import pytorch_step
from fusestep._runtime.device_support import has_gpu_kernels
from fusestep._runtime.distributed import reductions
from fusestep._runtime.distributed.shards import is_distributed, locals_of
from fusestep._runtime.groups import Groups, params_of, read_in_range, stays_on_device
from fusestep._runtime.planning import revise, step_signature
from fusestep._torch_internals import base_of

States = MutableMapping[Tensor, Any]
Positions = Callable[[], Mapping[int, int]]  # gives each parameter's position in its optimizer, by its identity

_MAY_MIGRATE = Reason.LAYOUT | Reason.OPAQUE | Reason.DEVICE | Reason.HOST_SCALAR


@contextmanager
def brought_up_to_date(plan: Plan, groups: Groups, states: States) -> Iterator[list[Entry]]:
    """Puts new and migrated state into the plan and into `states`. Gives the entries that take their first step.

    If the block raises before the plan has written anything, `states` is put back as it was.
    """
    made: dict[Tensor, dict[str, Tensor]] = {}
    changes: list[tuple[int, list[Any], Signature | None]] = []
    first_steps, positions = [], positions_in(groups)
    for entry in plan.fallback():
        group = groups[entry.group]
        moved = _counts_to_move(entry, group, states) if group.get("fused") else []
        if not (keys := keys_to_make(entry, states) + moved):
            continue
        is_first = is_first_step(entry)
        if entry.param not in made:  # one that is listed twice has one state
            made[entry.param] = {key: _make(entry, key, group, states, positions) for key in keys}
            made[entry.param].update({key: _on_device_of(entry.param, made[entry.param][key]) for key in moved})
        tensors = with_state(entry, made[entry.param])
        specialization = entry.specialization
        first = step_signature(specialization.rule, specialization, specialization.first_graph) if is_first else None
        changes.append((entry.position, locals_of(tensors) if is_distributed() else tensors, first))
        first_steps += [entry] if is_first else []
    if changes:
        revise(plan, changes)

    before = {param: dict(states[param]) for param in made if param in states}
    try:
        for param, tensors_made in made.items():
            states.setdefault(param, {}).update(tensors_made)
        yield first_steps
    except BaseException:
        for param in () if plan.has_written else made:
            if param in before:
                states[param].clear()
                states[param].update(before[param])
            else:
                states.pop(param, None)
        raise


def keys_to_make(entry: Entry, states: States) -> list[str]:
    """Returns the keys of a fallback entry's state that are missing, or that have to be copied to suit it."""
    if entry.reasons == Reason.NO_KERNEL | Reason.HOST_SCALAR:  # where PyTorch keeps its counts
        return []
    may_migrate = entry.reasons & _MAY_MIGRATE and (entry.path is Path.KERNEL or _must_migrate(entry))
    if not (entry.reasons & Reason.MISSING or may_migrate):
        return []
    stored, slots = states.get(entry.param, {}), entry.specialization.slots
    is_incomplete = any(tensor is None for tensor in entry.tensors[2:])
    return [
        key
        for (key, slot), tensor in zip(slots.items(), entry.tensors[2:], strict=True)
        if tensor is None
        or (is_incomplete and isinstance(slot, Typed) and tensor.dtype is not slot.dtype)  # `precision` has changed
        or (may_migrate and key in stored and _should_migrate(slot, stored[key], entry))
    ]


def _counts_to_move(entry: Entry, group: Mapping[str, Any], states: States) -> list[str]:
    """Returns the keys of the scalar state that PyTorch's fused step is about to need on the parameter's device."""
    if entry.reasons == Reason.NO_KERNEL or entry.param.is_cpu or not pytorch_step.may_fuse(entry, group):
        return []
    stored = states.get(entry.param, {})
    return [
        key
        for (key, slot), tensor in zip(entry.specialization.slots.items(), entry.tensors[2:], strict=True)
        if isinstance(slot, Scalar)
        and (tensor is None or (isinstance(tensor, Tensor) and tensor.is_cpu and key in stored and _is_own(tensor)))
    ]


@torch.inference_mode(False)
def _on_device_of(param: Tensor, scalar: Tensor) -> Tensor:
    return scalar.to(param.device, non_blocking=True)


def is_first_step(entry: Entry) -> bool:
    """Returns whether all of the rule's own state is missing. What a new `precision` adds does not count."""
    specialization = entry.specialization
    state = zip(specialization.slots, entry.tensors[2:], strict=True)
    return all(tensor is None for key, tensor in state if key in specialization.own_keys)


def with_state(entry: Entry, new: Mapping[str, Any]) -> list[Any]:
    """Returns an entry's tensors, with some of its state replaced."""
    return [*entry.tensors[:2], *map(new.get, entry.specialization.slots, entry.tensors[2:])]


def positions_in(groups: Groups) -> Positions:
    """Returns a function that numbers the parameters when it is first needed."""
    return cache(partial(_positions, groups))


def _positions(groups: Groups) -> dict[int, int]:
    return {id(param): position for position, param in enumerate(params_of(groups))}


@torch.inference_mode(False)  # or only a step in inference mode could write to it
@torch.no_grad()
def _make(entry: Entry, key: str, group: Mapping[str, Any], states: States, positions: Positions) -> Tensor:
    param, slot = entry.param, entry.specialization.slots[key]
    old: Tensor | None = states.get(param, {}).get(key)
    if old is None:
        return initial(slot, param, entry.tensors[1], group, positions, entry.specialization.is_lazy)
    if isinstance(slot, Scalar):
        return old.to(param.device, non_blocking=True) if isinstance(old, Tensor) else scalar_state(old, param, group)
    if isinstance(slot, Reduced):
        return old.contiguous()
    is_retyped = isinstance(slot, Typed) and any(tensor is None for tensor in entry.tensors)
    dtype = slot.dtype if is_retyped else old.dtype
    if _should_migrate(slot, old, entry):
        return pages.empty_like(param, dtype).copy_(dense_of(old))
    return old.to(dtype)


@torch.inference_mode(False)
@torch.no_grad()
def initial(
    slot: Slot, param: Tensor, grad: Tensor | None, group: Mapping[str, Any], positions: Positions, lazy: bool = False
) -> Tensor:
    """Returns a slot's first tensor. A lazy step's is never sparse: growing it would cost more than the step."""
    first: Number = 0.0
    is_copy = slot.first == FROM_PARAM and FROM_PARAM not in group
    if slot.first == FROM_POSITION:
        first = first_count(positions()[id(param)])
    elif isinstance(slot.first, str) and not is_copy:
        first = read_in_range(slot.first, FINITE, group.get(slot.first), group)
        first = first.reshape(()) if isinstance(first, Tensor) else first
    elif isinstance(slot.first, float | int):
        first = slot.first
    if isinstance(slot, Scalar):
        return scalar_state(first, param, group)
    if isinstance(slot, PerBlock):
        (local,) = locals_of([param])
        return torch.full((block_count(local.numel()),), int(first), dtype=slot.dtype, device=local.device)
    dtype = dtype_of(slot, param, None if grad is None else grad.dtype)
    if slot.first is None and grad is not None and grad.is_sparse and not lazy:
        return torch.zeros_like(grad, dtype=dtype)
    state = _reduced_zeros(slot, param, dtype) if isinstance(slot, Reduced) else pages.empty_like(param, dtype).zero_()
    if is_copy:
        state.copy_(param)
    elif isinstance(first, Tensor) or first:
        as_real(state).fill_(first)
    return state


def _reduced_zeros(slot: Reduced, param: Tensor, dtype: torch.dtype) -> Tensor:
    zeros = torch.zeros(slot.shape_for(locals_of([param])[0].shape), dtype=dtype, device=param.device)
    return reductions.beside(param, slot, zeros)


def scalar_state(value: Number, param: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Returns a number as a `Scalar` slot holds it, in the dtype and on the device that PyTorch would choose."""
    dtype = torch.float64 if torch.get_default_dtype() is torch.float64 and not group.get("fused") else torch.float32
    return torch.empty((), dtype=dtype, device=_scalar_device(param, group)).fill_(value)


def loaded(slot: Slot, tensor: Tensor, param: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Returns a copy of a checkpoint's tensor, with the device, dtype and order of elements that suit the parameter."""
    if isinstance(slot, Scalar):
        dtype = torch.float64 if tensor.dtype is torch.float64 else torch.float32
        return tensor.to(tensor.device if tensor.is_meta else _scalar_device(param, group), dtype, copy=True)
    dtype = dtype_of(slot, param, (param.grad_dtype or tensor.dtype) if param.is_leaf else None)
    if isinstance(slot, Reduced):
        return tensor.to(param.device, dtype, copy=True, memory_format=torch.contiguous_format)
    if type(tensor) is not Tensor or type(param) not in PLAIN_TYPES or tensor.is_sparse or param.is_sparse:
        return tensor.to(param.device, dtype, copy=True)
    return pages.empty_like(param, dtype).copy_(tensor)


def dtype_of(slot: Slot, param: Tensor, grad_dtype: torch.dtype | None) -> torch.dtype:
    """Returns the dtype in which a slot is stored beside a parameter."""
    if isinstance(slot, Typed):
        return slot.dtype
    if isinstance(slot, Reduced | Widened):
        return working_dtype([param.dtype])
    return torch.promote_types(param.dtype, grad_dtype) if slot.first is None and grad_dtype else param.dtype


def _scalar_device(param: Tensor, group: Mapping[str, Any]) -> torch.device:
    return param.device if stays_on_device(param, group) else torch.device("cpu")


def _should_migrate(slot: Slot, state: Tensor, entry: Entry) -> bool:
    """Returns whether a copy would bring state back to the kernels: it has another layout, or was left on the host."""
    param, grad = entry.param, entry.tensors[1]
    if is_plain_count(slot, state):
        return True
    if isinstance(slot, Scalar):
        return state.device != param.device and has_gpu_kernels(param) and _is_own(state)
    if isinstance(slot, PerBlock) or type(state) not in PLAIN_TYPES or type(param) not in PLAIN_TYPES:
        return False
    if isinstance(slot, Reduced):
        return not state.is_contiguous() and _is_own(state)
    if param.is_sparse or (isinstance(grad, Tensor) and grad.is_sparse and not entry.specialization.is_lazy):
        return False
    if state.is_sparse:
        return True
    return state.stride() != param.stride() == torch.empty_like(param, device="meta").stride() and _is_own(state)


def _must_migrate(entry: Entry) -> bool:
    """Returns whether there is state that no path takes as it is: a Python int, or a lazy step's sparse tensor."""
    is_lazy = entry.specialization.is_lazy
    return any(is_lazy and x.is_sparse if isinstance(x, Tensor) else isinstance(x, int) for x in entry.tensors[2:])


def _is_own(state: Tensor) -> bool:
    """Returns False for state that other code holds on to: a view, or one in shared memory."""
    return base_of(state) is state and not (state.is_cpu and state.is_shared())
