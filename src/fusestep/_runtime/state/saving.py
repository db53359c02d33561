"""Turns an optimizer's state into a checkpoint, which has plain tensors in PyTorch's format."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from fusestep._compiler.frontend.rule_by_group import IDLE
from fusestep._compiler.passes.codecs import COUNTER
from fusestep._compiler.passes.precision import AS_IN_PYTORCH, WEIGHT_KEYS
from fusestep._compiler.specialization import Specialization
from fusestep._runtime.planning import kind_of
from fusestep._runtime.state.slots import COUNTER_SLOT, Owner, Slot, plain_slots, positions_in
from fusestep._runtime.state.storage import storage_of
from fusestep._runtime.state.store import SAVED_OPTIONS, Store, all_slots, specializer
from fusestep._torch_internals.checkpoints import with_metadata

_Parameter = tuple[Any, Owner, dict[str, Slot], dict[str, Any]]  # its key in the checkpoint, its slots and its state


@torch.no_grad()
def save(store: Store, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Returns the checkpoint that PyTorch has made of the live state, with each slot in its saved form.

    Its metadata names the storage, and has the counters of `precision="auto"`, which adds no key to the state.
    """
    parameters: list[_Parameter] = []
    positions, states, without_key, has_codecs = positions_in(store.groups), checkpoint["state"], set(), False
    for index, (group, saved) in enumerate(zip(store.groups, checkpoint["param_groups"], strict=True)):
        storage, specialize = storage_of(group, store.options), None
        if store.rule.of(group) is IDLE:
            continue
        for key, param in zip(saved["params"], group["params"], strict=True):
            owner, state = Owner(param, group, positions), dict(states.get(key, {}))
            slots = dict(plain_slots(store.rule.of(group), kind_of(param).ndim))
            is_started = (state or param in store.hidden.counters) and not torch.nn.parameter.is_lazy(param)
            if is_started and storage.codecs_for(param, bool(group.get("differentiable"))) is not AS_IN_PYTORCH:
                specialize, has_codecs = specialize or specializer(store.rule, group, index, storage), True
                slots = all_slots(specialization := specialize(param), param)
                adds_no_key = storage.precision == "auto" and not specialization.codecs.state_bits
                _complete(state, slots, specialization, owner, store, adds_no_key)
                without_key |= {key} if adds_no_key else set()
            if is_started:
                parameters.append((key, owner, slots, state))

    _bring_to_host(parameters)
    counters = {}
    for key, owner, slots, state in parameters:
        if key in without_key and COUNTER in state:
            counters[key] = state.pop(COUNTER)
        if state or key in states:
            states[key] = {}
            for name, value in state.items():
                if name in slots or name not in WEIGHT_KEYS:  # or it is left from before the model was cast
                    states[key] |= slots[name].save(value, owner) if name in slots else {name: value}
    metadata = {name: store.options[name] for name in SAVED_OPTIONS} | {"counters": counters}
    return with_metadata(checkpoint, metadata) if has_codecs else checkpoint


def _complete(
    state: dict[str, Any],
    slots: dict[str, Slot],
    specialization: Specialization,
    owner: Owner,
    store: Store,
    adds_no_key: bool,
) -> None:
    """Adds what the next step would, and the count behind the random bits. So one storage always has the same keys."""
    for key, slot in slots.items():
        if slot.is_optional and key not in state:
            counter = store.hidden.counters.get(owner.param) if slot.is_hidden else None
            state[key] = slot.make(owner) if counter is None else counter
            state[key] = state[key].cpu() if store.options.get("offload") else state[key]
    count_key = specialization.encoding.count_key
    count = state.get(count_key, owner.group.get(count_key))
    if specialization.encoding.is_random and not adds_no_key and count_key != COUNTER and count is not None:
        owner = owner._replace(param=store.model_for(owner.param))
        state[COUNTER], slots[COUNTER] = COUNTER_SLOT.load(count, owner), COUNTER_SLOT


def _bring_to_host(parameters: list[_Parameter]) -> None:
    """Replaces the scalars that are saved on the host with copies there, at the price of one wait for each GPU."""
    places: dict[torch.device, list[tuple[dict[str, Any], str]]] = defaultdict(list)
    for _, owner, slots, state in parameters:
        for key, value in state.items():
            if (
                isinstance(value, Tensor)
                and value.is_cuda
                and key in slots
                and slots[key].is_saved_on_host(owner.group)
            ):
                places[value.device].append((state, key))
    for keys in places.values():
        values = torch.cat([state[key].reshape(-1) for state, key in keys]).cpu()
        for (state, key), value in zip(keys, values.split([state[key].numel() for state, key in keys]), strict=True):
            state[key] = value.reshape(state[key].shape).to(state[key].dtype, copy=True)
