"""State that was made for a step which the device may have skipped.

Each such parameter has a flag on its device, which the first step that is not skipped sets. Flags are copied to the
host without waiting. Once the host sees one set, that state is like any other.
"""

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep._native import Batch
from fusestep._runtime.route import is_captured

Flags = dict[tuple[int, int], Tensor]  # by batch, and place within it

_FIRST_STATE_COLUMN = 2


class _Cohort:
    """The flags that one step made on one device."""

    def __init__(self, count: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.flags = torch.zeros(count, dtype=torch.float32, device=device)
            self.echo = torch.zeros(count, dtype=torch.float32, device="cpu", pin_memory=device.type == "cuda")

    def send(self) -> None:
        if not is_captured(self.flags):
            self.echo.copy_(self.flags, non_blocking=True)


# By the identity of a state tensor, so that state keeps its flag when optimizers share it, and loses it when replaced.
pending: dict[int, tuple[_Cohort, int, Collection[str]]] = {}  # a flag, and the keys that it speaks for


def enrol(batches: list[Batch], rows: Mapping[tuple[int, int], Collection[str]]) -> None:
    """Marks some keys of the rows' state as not started."""
    by_device: dict[torch.device, list[tuple[Tensor, Collection[str]]]] = defaultdict(list)
    for (index, position), keys in rows.items():
        by_device[batches[index].columns[0][position].device].append((_first_state(batches[index])[position], keys))
    for device, entries in by_device.items():
        cohort = _Cohort(len(entries), device)
        for place, (tensor, keys) in enumerate(entries):
            _track(tensor, cohort, place, keys)


def hand_over(old: Tensor, new: Tensor) -> None:
    if id(old) in pending:
        _track(new, *pending[id(old)])


def _track(tensor: Tensor, cohort: _Cohort, place: int, keys: Collection[str]) -> None:
    pending[id(tensor)] = cohort, place, keys
    # This also keeps the flags for as long as the state: a captured graph may go on using them.
    weakref.finalize(tensor, lambda key, _: pending.pop(key, None), id(tensor), cohort)


def concerns(batches: list[Batch]) -> bool:
    return any(not pending.keys().isdisjoint(map(id, _first_state(batch))) for batch in batches)


def _first_state(batch: Batch) -> list[Any]:
    return batch.columns[_FIRST_STATE_COLUMN] if len(batch.columns) > _FIRST_STATE_COLUMN else []


def flags_of(batches: list[Batch]) -> tuple[Flags, Iterable[_Cohort]]:
    """The flags of the rows that are not yet known to have started, and the cohorts to `send` after their step."""
    flags: Flags = {}
    echoes: dict[_Cohort, list[float]] = {}
    for index, batch in enumerate(batches):
        for position, key in enumerate(map(id, _first_state(batch))):
            if key in pending:
                cohort, place, _ = pending[key]
                if cohort not in echoes:
                    echoes[cohort] = cohort.echo.tolist()
                if echoes[cohort][place]:
                    del pending[key]
                else:
                    flags[index, position] = cohort.flags[place]
    return flags, echoes.keys() if flags else ()


def started_only(states: Mapping[Any, Any]) -> dict[Any, Any]:
    """The states, less what has not started. Waits for the device."""
    flags: dict[_Cohort, list[float]] = {}
    result = dict(states)
    for owner, state in states.items():
        entries = [pending.get(id(value)) for value in state.values()] if isinstance(state, Mapping) else []
        for cohort, place, keys in filter(None, entries):
            if cohort not in flags:
                flags[cohort] = cohort.flags.tolist()
            if not flags[cohort][place]:
                result[owner] = {key: value for key, value in state.items() if key not in keys}
                if not result[owner]:
                    del result[owner]
    return result
