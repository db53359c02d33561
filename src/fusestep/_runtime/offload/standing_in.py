"""Puts stand-ins on the host in the place of an optimizer's parameters, and keeps their state beside them."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusestep._native.interrupts import Uninterrupted
from fusestep._runtime.groups import Groups
from fusestep._runtime.state.coded import CodedTensor

Tables = Sequence[MutableMapping[Any, Any]]  # each key may be a parameter, or a tuple that has one


@contextmanager
def standing_in(groups: Groups, tables: Tables, pairs: list[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Inside it, each (parameter, stand-in) pair's stand-in replaces its parameter in the groups and the tables' keys.

    Assigning to `param.data` would be simpler, but on another device that drops the hooks of DDP.
    """
    originals = {id(stand_in): param for param, stand_in in pairs}
    try:
        try:
            _replace(groups, tables, {id(param): stand_in for param, stand_in in pairs})
            yield
        finally:
            _replace(groups, tables, originals)
    except KeyboardInterrupt:  # which may have come just before that
        _replace(groups, tables, originals)
        raise


def _replace(groups: Groups, tables: Tables, others: Mapping[int, Tensor]) -> None:
    """Changes the lists and dicts in place, since other code may hold them."""
    with Uninterrupted():
        for group in groups:
            params = [others.get(id(param), param) for param in group["params"]]
            if isinstance(group["params"], list):
                group["params"][:] = params
            else:
                group["params"] = params
        for table in tables:
            items = [(_replaced(key, others), value) for key, value in table.items()]
            table.clear()
            table.update(items)


def _replaced(key: Any, others: Mapping[int, Tensor]) -> Any:
    return tuple(_replaced(item, others) for item in key) if type(key) is tuple else others.get(id(key), key)


@torch.inference_mode(False)
@torch.no_grad()
def move_state(state: Any, param: Tensor, device: torch.device) -> None:
    """Moves one parameter's state to a device, a tensor at a time. Counts stay on the host, where PyTorch has them."""
    for key, value in state.items() if isinstance(state, dict) else enumerate(state):
        if isinstance(value, dict | list):
            move_state(value, param, device)
        elif not isinstance(value, Tensor) or value.device == device:
            continue
        elif isinstance(value, CodedTensor):
            state[key] = CodedTensor(value.codes.to(device), value.grids.to(device), value.dtype)
        elif device.type == "cpu" or value.dim() or (not param.dim() and key != "step"):
            state[key] = value.to(device)
