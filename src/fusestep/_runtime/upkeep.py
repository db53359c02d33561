"""Changes to an optimizer's state that come before an update. Each goes into the batch's columns too."""

from collections.abc import Callable, Collection, Mapping, MutableMapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.tensors import dense_of
from fusestep._native import PLAIN_TYPES, Batch, Obstacle, Path, Table
from fusestep._runtime import has_gpu_kernels, provisional
from fusestep._runtime.checks import Groups, params_of
from fusestep._runtime.state import Scalar, Slot
from fusestep._runtime.storage import STOCHASTIC, Typed, with_first_count
from fusestep._runtime.variant import Variant
from fusestep._torch_internals import base_of

States = MutableMapping[Tensor, Any]
Row = tuple[int, int]  # a batch, and a place within it
Rows = set[Row]


def start_state(groups: Groups, states: States, batches: list[Batch], rows: Rows) -> dict[Row, Collection[str]]:
    """Makes what the rows lack. Returns the keys that were made for each."""
    made: dict[Tensor, dict[str, Tensor]] = {}
    keys: dict[Row, Collection[str]] = {}
    positions = cache(lambda: positions_in(groups))
    for index, position in sorted(rows):
        batch = batches[index]
        variant, group = batch.origin
        param, grad, *state = batch.row(position)
        if param not in made:
            present = dict(zip(variant.state_keys, state, strict=True))
            made[param] = new_state(variant, present, param, grad, groups[group], positions)
        for column, key in zip(batch.columns[2:], variant.state_keys, strict=True):
            column[position] = made[param].get(key, column[position])
        keys[index, position] = [key for key, tensor in zip(variant.state_keys, state, strict=True) if tensor is None]
    for param, state_made in made.items():
        states.setdefault(param, {}).update(state_made)
    return keys


def positions_in(groups: Groups) -> dict[int, int]:
    """By the identity of each parameter."""
    return {id(param): position for position, param in enumerate(params_of(groups))}


@torch.inference_mode(False)  # or only a step in inference mode could write to it
@torch.no_grad()
def new_state(
    variant: Variant,
    present: Mapping[str, Tensor | None],
    param: Tensor,
    grad: Tensor | None,
    group: Mapping[str, Any],
    positions: Callable[[], dict[int, int]],
) -> dict[str, Tensor]:
    """What is not present. If `precision` has changed, what is present is converted to it."""
    if variant.storage is STOCHASTIC:
        group = with_first_count(group, positions()[id(param)])
    result = {}
    for key, slot in variant.slots.items():
        if (tensor := present.get(key)) is None:
            result[key] = slot.start(param, grad, group)
        elif isinstance(slot, Typed) and tensor.dtype is not slot.dtype:
            result[key] = tensor.to(slot.dtype)
            provisional.hand_over(tensor, result[key])
    return result


def follow_parameters(states: States, batches: list[Batch], table: Table) -> bool:
    """Brings back to the kernels state whose layout no longer suits its parameter, and scalars left on the host."""
    changed = False
    for index, position, obstacles in table.leftovers:
        batch = batches[index]
        is_hindered = obstacles & (Obstacle.LAYOUT | Obstacle.OPAQUE | Obstacle.DEVICE)
        if is_hindered and not obstacles & Obstacle.MISSING and batch.path is Path.KERNEL and batch.graph.width > 2:
            param, grad = batch.row(position)[:2]
            state, (variant, _) = states.get(param, {}), batch.origin
            for column, key in zip(batch.columns[2:], variant.state_keys, strict=True):
                if key in state:
                    state[key] = _following(variant.slots[key], state[key], param, grad)
                    if column[position] is not state[key]:  # also where the parameter is listed again
                        provisional.hand_over(column[position], state[key])
                        column[position], changed = state[key], True
    return changed


def _following(slot: Slot, state: Tensor, param: Tensor, grad: Tensor) -> Tensor:
    if isinstance(slot, Scalar):
        if state.device == param.device or not (has_gpu_kernels(param) and _is_own(state)):
            return state
        with torch.inference_mode(False), torch.no_grad():
            return state.to(param.device, non_blocking=True)
    if not _should_follow(state, param, grad):
        return state
    with torch.inference_mode(False), torch.no_grad():
        return torch.empty_like(param, dtype=state.dtype).copy_(dense_of(state))


def _should_follow(state: Tensor, param: Tensor, grad: Tensor) -> bool:
    if grad.is_sparse or param.is_sparse or any(type(tensor) not in PLAIN_TYPES for tensor in (state, param)):
        return False
    if state.is_sparse:
        return True
    return _is_own(state) and state.stride() != param.stride() == torch.empty_like(param, device="meta").stride()


def _is_own(state: Tensor) -> bool:
    """Other code holds on to state that is a view, or in shared memory."""
    return base_of(state) is state and not (state.is_cpu and state.is_shared())
