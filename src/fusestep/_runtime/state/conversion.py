"""Converts existing state when its storage changes. Either all of it is converted, or none."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.dtypes import SIXTEEN_BITS
from fusestep._compiler.frontend.rule_by_group import IDLE
from fusestep._compiler.passes.codecs import AS_IS, COUNTER
from fusestep._compiler.passes.precision import WEIGHT_KEYS
from fusestep._native import HAS_16_BITS
from fusestep._native.interrupts import Uninterrupted
from fusestep._runtime.state.slots import Owner, positions_in
from fusestep._runtime.state.storage import Storage, checked_storages, own_options, storage_of
from fusestep._runtime.state.store import Store, all_slots, asked_in, naming_errors, specializer


def assign(store: Store, values: Mapping[str, Any]) -> None:
    """Sets some of the optimizer's storage options, and converts its state.

    A group's own value stays, unless it merely repeats the optimizer's: wrappers copy their arguments into the groups.
    """
    groups = [dict(group) for group in store.groups]
    for group in groups:
        repeated = [name for name, x in own_options(group, store.options).items() if x == store.options[name]]
        group.update({name: values[name] for name in repeated if name in values})
    options = store.options | dict(values)
    storage_of({}, options)  # raises for a bad value, before any group can be blamed for it
    storages = checked_storages(groups, options)
    converted, uncounted = _converted(store, storages)
    with Uninterrupted():
        for group, new in zip(store.groups, groups, strict=True):
            group.update(new)
        store.options.update(values)
        store.hidden.asked = store.hidden.asked - values.keys() | asked_in(values)
        for param, state in converted.items():  # into the same dict, which users may hold
            store.states[param].clear()
            store.states[param].update(state)
        for param in uncounted:  # a checkpoint would lack it, so a resumed run could not follow this one
            store.hidden.counters.pop(param, None)
        remember(store, storages)


def follow_groups(store: Store) -> None:
    """Converts the state of each group whose own storage options were edited since the last call."""
    with suppress(TypeError, ValueError):  # raised again below, with the group's index
        if [storage_of(group, store.options) for group in store.groups] == store.hidden.storages:
            return
    assign(store, {})


@torch.inference_mode(False)
def follow_cast(store: Store, gradient_dtypes: int) -> bool:
    """Widens the 16-bit state of weights that have been cast to float32, where it would stall. Returns whether it did.

    State that was narrow from the first step on is the user's choice, and stays.
    """
    before, store.hidden.gradient_dtypes = store.hidden.gradient_dtypes, gradient_dtypes or store.hidden.gradient_dtypes
    if not (before & HAS_16_BITS and gradient_dtypes):
        return False
    widened = []
    for index, group in enumerate(store.groups):
        storage = storage_of(group, store.options)
        specialize = specializer(store.rule, group, index, storage)
        for param in (param for param in group["params"] if storage.precision and param.itemsize > 2):
            state, rounded = store.states.get(param, {}), specialize(param).encoding.state
            for key in state.keys() & store.rule.of(group).slots.keys():
                is_narrow = isinstance(state[key], Tensor) and state[key].dtype in SIXTEEN_BITS
                if is_narrow and not rounded.get(key, AS_IS).is_random:
                    widened.append((state, key, state[key].detach().to(param.dtype)))
    for state, key, value in widened:
        state[key] = value
    return bool(widened)


def remember(store: Store, storages: list[Storage]) -> None:
    """Notes how each group's state is stored now."""
    store.hidden.storages = storages if any(own_options(group, store.options) for group in store.groups) else []


@torch.inference_mode(False)
@torch.no_grad()
def _converted(store: Store, storages: list[Storage]) -> tuple[dict[Tensor, dict[str, Any]], list[Tensor]]:
    """Returns the new state of each parameter that is to be stored otherwise, and those that then need no counter."""
    uncounted: list[Tensor] = []
    converted, positions, known = {}, positions_in(store.groups), store.hidden.storages
    for index, (group, new) in enumerate(zip(store.groups, storages, strict=True)):
        old = known[index] if index < len(known) else storage_of({}, store.options)
        started = [param for param in group["params"] if store.states.get(param) or param in store.hidden.counters]
        if old == new or not started or store.rule.of(group) is IDLE:
            continue
        before, after = (specializer(store.rule, group, index, storage) for storage in (old, new))
        for param in (param for param in started if not torch.nn.parameter.is_lazy(param)):
            old_slots, slots = all_slots(before(param), param), all_slots(after(param), param)
            uncounted += [] if COUNTER in slots else [param]
            state = {key: x for key, x in store.states.get(param, {}).items() if key in slots or key not in WEIGHT_KEYS}
            with naming_errors("the state", param, store.groups, index):
                for key, slot in slots.items():
                    if state.get(key) is not None and slot != old_slots.get(key):
                        state[key] = slot.load(state[key], Owner(store.model_for(param), group, positions))
            if param in store.states:
                converted[param] = state
    return converted, uncounted
