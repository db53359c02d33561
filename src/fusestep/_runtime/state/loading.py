"""Makes a checkpoint's state the optimizer's own.

PyTorch's loader shares tensors with the checkpoint, keeps its layout, rounds scalars to the parameter's dtype, and
takes time quadratic in the number of parameters. So it is left to run the hooks and to match the groups.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.passes.block_codes import keys_of
from fusestep._compiler.passes.codecs import COUNTER
from fusestep._compiler.passes.precision import WEIGHT_KEYS
from fusestep._compiler.specialization import Specialization
from fusestep._runtime import group_state
from fusestep._runtime.groups import PATH_KEYS
from fusestep._runtime.state import conversion, migrations, packing
from fusestep._runtime.state.coded import CodedTensor
from fusestep._runtime.state.slots import Owner, positions_in, slots_of
from fusestep._runtime.state.storage import Storage, checked_storages, own_options
from fusestep._runtime.state.store import SAVED_OPTIONS, Store, all_slots, naming_errors, specializer
from fusestep._torch_internals.checkpoints import flattened_states
from fusestep._torch_internals.subclasses import tree_map

_KEYS_OF_BITSANDBYTES = {"__bnb_optimizer_quant_state__", "state1"}
_METADATA = object()  # the key that carries a checkpoint's metadata through PyTorch's loader, among the states


@contextmanager
def restoring_on_error(store: Store, *optimizers: Optimizer) -> Iterator[None]:
    """Undoes a load that fails. Loading replaces `state` and `param_groups`, and writes into neither."""
    before = [(live, dict(live)) for live in (*map(vars, optimizers), store.options, vars(store.hidden))]
    try:
        yield
    except BaseException as error:
        for live, values in before:
            live.update(values)
        if isinstance(error, KeyError) and error.args == ("step",):  # from PyTorch's classes
            raise ValueError("the checkpoint has state with no 'step', in the state itself or in its group") from error
        raise


def keyed_by_parameter(metadata: Mapping[str, Any], optimizer: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The last hook before loading. It puts each state under its parameter, a key that PyTorch's loader passes on."""
    params: dict[Any, Tensor] = {}
    for saved, present in zip(checkpoint["param_groups"], optimizer.param_groups, strict=False):  # it checks the sizes
        params.update(zip(saved["params"], present["params"], strict=False))
    states = {params.get(key, key): state for key, state in checkpoint["state"].items()}
    for key, counter in metadata.get("counters", {}).items():
        if key in params:
            states[params[key]] = {**states.get(params[key], {}), COUNTER: counter}
    flattened = flattened_states()
    for param in (param for param in params.values() if id(param) in flattened):
        # It may have put an empty dict under each live key that the checkpoint lacks.
        handed = {key: x for key, x in states.get(param, {}).items() if not isinstance(x, dict) or x}
        states[param] = flattened[id(param)] | handed
    # An old checkpoint's keys are identities, and so have the hashes of tensors. PyTorch would compare the two.
    groups = [group | {"params": [None] * len(group["params"])} for group in checkpoint["param_groups"]]
    return checkpoint | {"state": states | {_METADATA: metadata}, "param_groups": groups}


@torch.inference_mode(False)
def load(store: Store, groups: list[dict[str, Any]], states: dict[Any, Any]) -> None:
    """Prepares the groups and states that are about to replace an optimizer's, or refuses them.

    The optimizer takes on the checkpoint's storage, except in what its user has asked for.
    """
    rule, metadata = store.rule, states.pop(_METADATA, None)
    _prepare_groups(store, groups, states)
    # PyTorch's class has yet to fill in what an older checkpoint's groups lack.
    wholes = [present | group for present, group in zip(store.groups, groups, strict=True)]
    saved = [
        [
            (param, _without_placeholders(store, param, states.pop(param)))
            for param in group["params"]
            if param in states
        ]
        for group in groups
    ]
    found = dict(metadata or _options_shown(store, wholes, saved))
    if found.get("precision") is None:  # PyTorch's rounding is never taken on, since 16-bit weights stall under it
        found.pop("precision", None)
    store.options.update({name: found[name] for name in SAVED_OPTIONS if name in found.keys() - store.hidden.asked})
    storages, positions, counters = checked_storages(groups, store.options), positions_in(groups), {}
    for index, (group, storage) in enumerate(zip(groups, storages, strict=True)):
        specialize = specializer(rule, wholes[index], index, storage)
        with torch.set_grad_enabled(bool(group.get("differentiable"))):
            for param, state in saved[index]:
                with naming_errors("the loaded state", param, groups, index):
                    state = _loaded_copy(state, specialize(param), Owner(store.model_for(param), group, positions))
                if COUNTER in state:
                    counters[param] = state.pop(COUNTER)
                if state:
                    states[param] = state
    store.hidden.counters = counters
    conversion.remember(store._replace(groups=groups), storages)


def _prepare_groups(store: Store, groups: list[dict[str, Any]], states: dict[Any, Any]) -> None:
    """Gives the loaded groups what they keep of the optimizer's, and what they lack."""
    for index, (group, present) in enumerate(zip(groups, store.groups, strict=True)):
        rule = store.rule.of(group)
        # An older checkpoint may lack these. One that lacks others is of another optimizer.
        optional = {slot.first for slot in rule.slots.values()}
        optional |= {option.name for option in rule.hyperparameters if option.default is not Parameter.empty}
        for key in (*PATH_KEYS, *store.hidden.asked & own_options(group, store.options).keys()):
            group.pop(key, None)
        group.update({key: present[key] for key in PATH_KEYS if key in present} | own_options(present, store.options))
        group.update({key: present[key] for key in present if key in optional and key not in group})
        has_started = any(map(states.get, group["params"]))
        if rule.group_slots and has_started and group.keys().isdisjoint(rule.group_slots):
            raise ValueError(
                f"the loaded parameter group {index} has no {next(iter(rule.group_slots))!r}, so its state is another "
                "optimizer's and cannot continue here: load only the model's weights"
            )
        group.update(group_state.first_values(store.rule, group, groups[:index]))
        if "step" in rule.slots and "step" in group:
            _move_step_into_state(group, states, keep="step" in present)


def _without_placeholders(store: Store, param: Tensor, loaded: Mapping[str, Any]) -> dict[str, Any]:
    """Returns loaded state with one form of each slot.

    `set_optimizer_state_dict` merges a full checkpoint into the optimizer's own, whose form is then a placeholder.
    """
    state, present = dict(loaded), store.states.get(param, {})
    for key in store.rule.slots:
        if isinstance(present.get(key), CodedTensor) and state.get(key) is not None:
            state = {name: value for name, value in state.items() if name not in keys_of(key)}
    return state


def _options_shown(
    store: Store, groups: list[dict[str, Any]], saved: list[list[tuple[Tensor, dict[str, Any]]]]
) -> dict[str, Any]:
    """Returns the optimizer's storage options as far as a checkpoint's keys show them."""
    found: dict[str, Any] = {}
    for index, (group, states) in enumerate(zip(groups, saved, strict=True)):
        if states:
            auto, chosen = specializer(store.rule, group, index, Storage("auto")), own_options(group, store.options)
            shown = {"state_bits": None} | migrations.options_in((p, state, auto(p)) for p, state in states)
            found |= {name: value for name, value in shown.items() if name not in chosen and not found.get(name)}
    return found


def _loaded_copy(saved: Mapping[str, Any], specialization: Specialization, owner: Owner) -> dict[str, Any]:
    """Returns a copy of one parameter's saved state, in the form in which a step takes it."""
    rule, param = specialization.rule, owner.param
    _refuse_spoilt(rule, saved)
    if torch.nn.parameter.is_lazy(param):  # the first step checks and converts the state
        return {key: copy.deepcopy(x) if key == "step" else _moved(x, param) for key, x in saved.items()}
    state, slots, copied = migrations.unpacked(rule, saved, param), all_slots(specialization, param), {}
    for key, value in state.items():
        if key in slots:
            copied[key] = None if value is None else slots[key].load(value, owner)
        elif key != COUNTER and key not in WEIGHT_KEYS:
            copied[key] = copy.deepcopy(value) if key == "step" else _moved(value, param)
    needed = {
        key: copied.get(key) is not None for key, slot in slots_of(specialization).items() if not slot.is_optional
    }
    if any(needed.values()) and not all(needed.values()):
        raise packing.BadState(
            min(needed, key=needed.__getitem__), "is missing: is the checkpoint another optimizer's?"
        )
    return copied


def _refuse_spoilt(rule: Rule, saved: Mapping[str, Any]) -> None:
    """Raises for state from which the run would silently start afresh, or go on wrongly."""
    for key in _KEYS_OF_BITSANDBYTES & saved.keys() - rule.slots.keys():
        raise packing.BadState(
            key,
            "is bitsandbytes', and cannot continue here: pass its optimizer to fusestep.convert, and load into that",
        )
    if isinstance(remainder := saved.get("remainder"), Tensor) and remainder.is_floating_point():
        raise packing.BadState(
            "remainder",
            f"must be int16, but is {remainder.dtype}: an optimizer of PyTorch's casts it when loading, and its bits "
            "are lost. To go on from the bfloat16 weights, delete that key: "
            "`for state in checkpoint['state'].values(): state.pop('remainder', None)`",
        )


def _move_step_into_state(group: dict[str, Any], states: dict[Any, Any], keep: bool) -> None:
    """apex counts steps in the group. Left there, the count would go stale, unless it is the user's own to `keep`."""
    uncounted = [param for param in group["params"] if states.get(param) and "step" not in states[param]]
    for param in uncounted:
        states[param] = {"step": float(group["step"]), **states[param]}
    if uncounted and not keep:
        del group["step"]


def _moved(value: Any, param: Tensor) -> Any:
    """A copy of state that no rule declares. Floats with dimensions follow the parameter's dtype, as in PyTorch."""

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return copy.copy(leaf) if isinstance(leaf, set | dict) else leaf
        is_alike = leaf.is_floating_point() and param.is_floating_point() and leaf.dim() > 0
        return leaf.to(param.device, param.dtype if is_alike else leaf.dtype, copy=True)

    return tree_map(moved, value)
