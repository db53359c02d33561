"""Changes to an optimizer's state that come before an update. Each goes into the batch's columns too."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from fusestep._host import PLAIN_TYPES, Batch, Obstacle, Path, Table
from fusestep._step.checks import Groups
from fusestep._step.rule import Rule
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


def match_layouts(rule: Rule, states: States, table: Table) -> bool:
    """Brings back to the kernels state that was made before its parameter changed layout, or its gradient did."""
    changed = False
    for index, position, obstacles in table.leftovers:
        batch = table.batches[index]
        if batch.graph.elements > 2 and batch.path is Path.KERNEL and obstacles & (Obstacle.LAYOUT | Obstacle.OPAQUE):
            param, grad, *state = batch.row(position)
            for place, tensor in enumerate(state[: batch.graph.elements - 2]):
                if tensor is not None and _should_follow(tensor, param, grad) and param in states:
                    key = rule.variant(batch.numbers).state_keys[place]
                    with torch.inference_mode(False), torch.no_grad():
                        matched = torch.empty_like(param, dtype=tensor.dtype).copy_(tensor.to_dense())
                    states[param][key] = batch.columns[2 + place][position] = matched
                    changed = True
    return changed


def _should_follow(state: Tensor, param: Tensor, grad: Tensor) -> bool:
    if grad.is_sparse or param.is_sparse or any(type(tensor) not in PLAIN_TYPES for tensor in (state, param)):
        return False
    if state.is_sparse:
        return True
    # Other code holds on to state that is a view, or in shared memory.
    is_own = base_of(state) is state and not (state.is_cpu and state.is_shared())
    return is_own and state.stride() != param.stride() == torch.empty_like(param, device="meta").stride()
