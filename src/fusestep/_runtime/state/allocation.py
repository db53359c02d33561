"""Makes the state that a step lacks, and converts state that no longer suits its parameter or its storage."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusestep._compiler.passes.codecs import COUNTER
from fusestep._native import Entry, Plan, Reason, Signature
from fusestep._runtime import pytorch_step
from fusestep._runtime.distributed.shards import is_distributed, locals_of
from fusestep._runtime.groups import Groups, name_of
from fusestep._runtime.planning import revise, step_signature
from fusestep._runtime.state import migrations
from fusestep._runtime.state.packing import BadState
from fusestep._runtime.state.slots import (
    Owner,
    Positions,
    Slot,
    positions_in,
    slots_of,
    takes_gpu_kernel,
    with_operands,
)
from fusestep._runtime.state.storage import storage_of
from fusestep._runtime.state.store import Counters, States, Store, specializer

_Change = tuple[int, list[Any], Signature | None]
_COUNTS_ON_HOST = Reason.NO_KERNEL | Reason.HOST_SCALAR  # where PyTorch keeps its counts, unless it is to fuse


def unpack_foreign_loads(plan: Plan, groups: Groups, states: States, counters: Counters) -> None:
    """Unpacks state that other code has copied from a checkpoint, as `ZeroRedundancyOptimizer` does, with no loss."""
    changes: list[_Change] = []
    for entry in plan.flagged():
        if not (entry.reasons & Reason.MISSING and (state := states.get(entry.param))):
            continue
        try:
            unpacked = migrations.unpacked(entry.specialization.rule, state, entry.param)
        except BadState as error:
            name = name_of(entry.param, groups, entry.group)
            raise RuntimeError(f"cannot step {name}: its state {error.key!r} {error}") from None
        if unpacked.keys() != state.keys() or COUNTER in state:
            changes.append((entry.position, locals_of(with_state(entry, unpacked)), None))
            _store(entry.param, unpacked, states, counters)
            for key in state.keys() - (unpacked.keys() - {COUNTER}):
                del state[key]
    if changes:
        revise(plan, changes)


@contextmanager
def ensure_state(plan: Plan, groups: Groups, states: States, counters: Counters) -> Iterator[list[Entry]]:
    """Puts new and converted state into the plan and into `states`. Gives the entries that take their first step.

    If the block raises before the plan has written anything, `states` is put back as it was.
    """
    made: dict[Tensor, dict[str, Tensor]] = {}
    changes: list[_Change] = []
    first_steps, positions = [], positions_in(groups if plan.flagged_count else ())
    for entry in plan.flagged():
        group, specialization = groups[entry.group], entry.specialization
        if not (wanted := slots_to_make(entry, group, states, counters)):
            continue
        if entry.param not in made:  # one that is listed twice has one state
            is_fused = takes_gpu_kernel(entry) or pytorch_step.may_fuse(entry, group)
            owner = Owner(entry.param, group, positions, entry.grad, specialization.is_lazy, is_fused)
            made[entry.param] = _made(wanted, owner)
        tensors, is_first = with_state(entry, made[entry.param]), _is_first_step(entry)
        first = step_signature(specialization.rule, specialization, specialization.first_graph) if is_first else None
        changes.append((entry.position, locals_of(tensors) if is_distributed() else tensors, first))
        first_steps += [entry] if is_first else []
    if changes:
        revise(plan, changes)

    before = {param: dict(states[param]) for param in made if param in states}
    try:
        for param, state in made.items():
            _store(param, state, states, counters)
        if counters and made:
            _drop_unused(counters, positions)
        yield first_steps
    except BaseException:
        for param in () if plan.has_written else made:
            if param in before:
                states[param].clear()
                states[param].update(before[param])
            else:
                states.pop(param, None)
        raise


def make_all(store: Store) -> None:
    """Gives every parameter its first state ahead of any step."""
    positions = positions_in(store.groups)
    for index, group in enumerate(store.groups):
        specialize = specializer(store.rule, group, index, storage_of(group, store.options))
        for param in group["params"]:
            wanted = dict.fromkeys(slots_of(specialize(param)).values())
            owner = Owner(store.model_for(param), group, positions)
            _store(param, _made(wanted, owner), store.states, store.hidden.counters)


def slots_to_make(entry: Entry, group: Mapping[str, Any], states: States, counters: Counters) -> dict[Slot, Any]:
    """Returns those of a flagged entry's slots that are missing or stale, each with None or with its stale value."""
    if entry.reasons in (0, Reason.NO_KERNEL) or (entry.reasons == _COUNTS_ON_HOST and not group.get("fused")):
        return {}
    state, wanted = states.get(entry.param, {}), {}
    for slot, (operand, *_) in with_operands(entry):
        # The functional forms' state is the caller's, and is in no dict.
        value = counters.get(entry.param) if slot.is_hidden else state.get(slot.key)
        if operand is None or (value is not None and slot.is_stale(value, entry, group)):
            wanted[slot] = None if operand is None else value
    return wanted


def with_state(entry: Entry, new: Mapping[str, Any]) -> list[Any]:
    """Returns an entry's tensors, with some of its state replaced."""
    parts = [slot.operands(new[slot.key]) if slot.key in new else old for slot, old in with_operands(entry)]
    return [*entry.tensors[:2], *(tensor for part in parts for tensor in part)]


def _is_first_step(entry: Entry) -> bool:
    """Returns whether all of the rule's own state is missing. What `precision` adds does not count."""
    return all(operands[0] is None for slot, operands in with_operands(entry) if not slot.is_optional)


@torch.inference_mode(False)  # or only a step in inference mode could write to it
@torch.no_grad()
def _made(wanted: Mapping[Slot, Any], owner: Owner) -> dict[str, Tensor]:
    return {slot.key: slot.make(owner) if old is None else slot.convert(old, owner) for slot, old in wanted.items()}


def _store(param: Tensor, state: Mapping[str, Any], states: States, counters: Counters) -> None:
    for key, value in state.items():
        if key == COUNTER:
            counters[param] = value
        else:
            states.setdefault(param, {})[key] = value


def _drop_unused(counters: Counters, positions: Positions) -> None:
    """Forgets parameters that have been replaced, whose memory the counters' keys would hold."""
    if len(counters) > len(positions()):
        for param in [param for param in counters if id(param) not in positions()]:
            del counters[param]
