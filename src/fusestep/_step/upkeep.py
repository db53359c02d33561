"""Changes to an optimizer's state that come before an update. Each goes into the batch's columns too."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.operations.tensors import dense_of
from fusestep._host import PLAIN_TYPES, Batch, Obstacle, Path, Table
from fusestep._routing import has_gpu_kernels
from fusestep._step import provisional
from fusestep._step.checks import Groups
from fusestep._step.rule import Rule
from fusestep._step.state import Scalar, Slot
from fusestep._torch_internals import base_of

States = MutableMapping[Tensor, Any]
Rows = set[tuple[int, int]]  # batches, and places within them


def start_state(rule: Rule, groups: Groups, states: States, batches: list[Batch], rows: Rows) -> None:
    made: dict[Tensor, dict[str, Tensor]] = {}
    for index, position in sorted(rows):
        batch = batches[index]
        keys = rule.variant(batch.numbers).state_keys
        param, grad = batch.row(position)[:2]
        if param not in made:
            made[param] = new_state(rule, keys, param, grad, groups[index])
        for column, key in zip(batch.columns[2:], keys, strict=True):
            column[position] = made[param][key]
    for param, state in made.items():
        states.setdefault(param, {}).update(state)


@torch.inference_mode(False)  # or only a step in inference mode could write to it
@torch.no_grad()
def new_state(
    rule: Rule, keys: tuple[str, ...], param: Tensor, grad: Tensor | None, group: Mapping[str, Any]
) -> dict[str, Tensor]:
    return {key: slot.start(param, grad, group) for key, slot in rule.state.items() if key in keys}


def follow_parameters(rule: Rule, states: States, table: Table) -> bool:
    """Brings back to the kernels state whose layout no longer suits its parameter, and scalars left on the host."""
    changed = False
    for index, position, obstacles in table.leftovers:
        batch = table.batches[index]
        is_hindered = obstacles & (Obstacle.LAYOUT | Obstacle.OPAQUE | Obstacle.DEVICE)
        if is_hindered and not obstacles & Obstacle.MISSING and batch.path is Path.KERNEL:
            param, grad = batch.row(position)[:2]
            state, keys = states.get(param, {}), rule.variant(batch.numbers).state_keys
            for column, key in zip(batch.columns[2:], keys, strict=True):
                if key in state:
                    state[key] = _following(rule.state[key], state[key], param, grad)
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
