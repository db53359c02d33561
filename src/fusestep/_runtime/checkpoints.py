"""Makes saved state PyTorch's, and loaded state the optimizer's own.

PyTorch's loader shares tensors with the checkpoint, keeps its layout, rounds scalars to the parameter's dtype, and
takes time quadratic in the number of parameters. So it is left to run the hooks and to match the groups.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.frontend.slots import Count, Scalar
from fusestep._compiler.passes.codecs import COUNTER, Codec, stored_slots
from fusestep._compiler.passes.precision import WEIGHT_KEYS, Precision, codecs_of
from fusestep._runtime import group_state, small_state
from fusestep._runtime import state as slot_state
from fusestep._runtime.groups import PATH_KEYS, Groups, name_at
from fusestep._runtime.planning import kind_of, settings_of
from fusestep._runtime.validation import slot_error

_KEYS_OF_BITSANDBYTES = {"__bnb_optimizer_quant_state__", "state1"}


def as_in_pytorch(rule: Rule, _: Optimizer, checkpoint: dict[str, Any]) -> None:
    """Makes saved state portable, and puts its counts where PyTorch keeps them. It is the first hook after saving.

    With counts on a GPU, PyTorch's default path would wait for each at each step.
    """
    states = checkpoint["state"]
    for owner, state in states.items():
        states[owner] = small_state.portable(rule, state) if isinstance(state, dict) else state
    scalars = [key for key, slot in rule.slots.items() if isinstance(slot, Scalar)]
    for group in checkpoint["param_groups"]:
        for owner in () if group.get("capturable") or group.get("fused") else group["params"]:
            for key in scalars:
                value = states.get(owner, {}).get(key)
                if isinstance(value, Tensor) and value.is_cuda:
                    states[owner] = states[owner] | {key: value.cpu()}
    for key in [key for key in scalars if isinstance(rule.slots[key], Count)]:
        for owner, state in states.items():
            if isinstance(state.get(key), Tensor) and not state[key].is_meta:
                states[owner] = state | {key: int(state[key])}


@contextmanager
def restoring_on_error(optimizer: Optimizer) -> Iterator[None]:
    """Undoes a load that fails. Loading replaces `state` and `param_groups`, and writes into neither."""
    before = dict(vars(optimizer))
    try:
        yield
    except BaseException as error:
        vars(optimizer).update(before)
        if isinstance(error, KeyError) and error.args == ("step",):  # from PyTorch's classes
            raise ValueError("the checkpoint has state with no 'step', in the state itself or in its group") from error
        raise


class _Owner(NamedTuple):
    """Stands for a parameter, under a key that PyTorch's loader does not know and so passes through."""

    identity: int


def keyed_by_parameter(optimizer: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Returns the checkpoint with each state keyed by its parameter's `_Owner`. It is the last hook before loading."""
    owners: dict[Any, _Owner] = {}
    for saved, present in zip(checkpoint["param_groups"], optimizer.param_groups, strict=False):  # it checks the sizes
        owners.update(zip(saved["params"], (_Owner(id(param)) for param in present["params"]), strict=False))
    return checkpoint | {"state": {owners.get(key, key): state for key, state in checkpoint["state"].items()}}


def translate(
    groups: list[dict[str, Any]],
    states: dict[Any, Any],
    translate_group: Callable[[dict[str, Any]], None],
    translate_state: Callable[[dict[str, Any], Tensor], dict[str, Any]],
) -> None:
    """Gives another package's groups and states this optimizer's keys and shapes."""
    for group in groups:
        translate_group(group)
        for param in group["params"]:
            if (owner := _Owner(id(param))) in states:
                states[owner] = translate_state(dict(states[owner]), param)


@torch.inference_mode(False)
def adopt(
    rule: Rule, groups: list[dict[str, Any]], states: dict[Any, Any], present_groups: Groups, options: Mapping[str, Any]
) -> None:
    """Prepares the groups and states that are about to replace an optimizer's, or refuses them."""
    positions = slot_state.positions_in(groups)
    # An older checkpoint may lack these. One that lacks others is of another optimizer, and will not step.
    optional = {slot.first for slot in rule.slots.values()}
    optional |= {option.name for option in rule.hyperparameters if option.default is not Parameter.empty}
    for index, (group, present) in enumerate(zip(groups, present_groups, strict=True)):
        for key in PATH_KEYS:
            group.pop(key, None)
        group.update({key: present[key] for key in PATH_KEYS if key in present})
        group.update({key: present[key] for key in present if key in optional and key not in group})
        group.update(group_state.first_values(rule, group, groups[:index]))
        if "step" in rule.slots and "step" in group:
            _move_step_into_state(group, states, keep="step" in present)
        whole = {**present, **group}  # PyTorch's class has yet to fill in what an older checkpoint lacks
        with torch.set_grad_enabled(bool(group.get("differentiable"))):
            for position, param in enumerate(group["params"]):
                if (loaded := states.pop(_Owner(id(param)), None)) is None:
                    continue
                signature_for = settings_of(rule, whole, options, index)[2] if options["state_bits"] else None
                small = signature_for(param).specialization.small if signature_for else {}
                try:
                    states[param] = _own_copy(rule, dict(loaded), param, group, options["precision"], small)
                except small_state.DamagedState as error:
                    name = name_at(position, groups, index)
                    raise ValueError(f"the loaded state {error.key!r} of {name} {error}") from None
                if small:
                    small_state.add_counter(states[param], param, group, positions)


def _own_copy(
    rule: Rule,
    loaded: dict[str, Any],
    param: Tensor,
    group: Mapping[str, Any],
    precision: Precision,
    small: Mapping[str, Codec],
) -> dict[str, Any]:
    """Returns a copy of one parameter's loaded state, in the form in which a step takes it. It consumes `loaded`."""
    for key in _KEYS_OF_BITSANDBYTES & loaded.keys() - rule.slots.keys():  # or the run would silently start afresh
        raise small_state.DamagedState(key, "is bitsandbytes', and cannot continue here: load only the model's weights")
    declared = rule.slots_for(kind_of(param).ndim)
    slots = stored_slots(declared, codecs_of(precision, param.dtype), small)
    has_shape, own = not torch.nn.parameter.is_lazy(param), {}
    if has_shape:  # or else the first step checks and converts the state
        wanted = {key: slots.get(key, slot) for key, slot in declared.items()}
        own = small_state.pop_converted(loaded, wanted, small, param)
        may_be_stochastic = param.dtype is torch.bfloat16 and not own  # that `precision`'s counter is kept
        if COUNTER not in slots and not may_be_stochastic:
            loaded.pop(COUNTER, None)
    for key, value in loaded.items():
        slot = slots.get(key)
        is_weight_part = key in WEIGHT_KEYS and key not in rule.slots
        if is_weight_part and (error := _weight_part_error(key, value, slot is not None, precision, param)):
            raise small_state.DamagedState(key, error)
        if isinstance(slot, Scalar) and isinstance(value, int | float):
            own[key] = slot_state.scalar_state(value, param, group)
        elif slot is None or not isinstance(value, Tensor) or not has_shape:
            own[key] = copy.deepcopy(value) if key == "step" else _moved(value, param)
        elif error := slot_error(slot, value, param):
            raise small_state.DamagedState(key, error)
        else:
            own[key] = slot_state.loaded(slot, value, param, group)
    return own


def _move_step_into_state(group: dict[str, Any], states: dict[Any, Any], keep: bool) -> None:
    """apex counts steps in the group. Left there, the count would go stale, unless it is the user's own to `keep`."""
    owners = [_Owner(id(param)) for param in group["params"]]
    uncounted = [owner for owner in owners if states.get(owner) and "step" not in states[owner]]
    for owner in uncounted:
        states[owner] = {"step": float(group["step"]), **states[owner]}
    if uncounted and not keep:
        del group["step"]


def _weight_part_error(key: str, value: Any, is_used: bool, precision: Precision, param: Tensor) -> str | None:
    """Returns why the part of a weight that `precision="full"` saved cannot be loaded, and what to do."""
    remedy = f"delete that key: `for state in checkpoint['state'].values(): state.pop({key!r}, None)`"
    if key == "remainder" and isinstance(value, Tensor) and value.dtype is not torch.int16:
        return (
            f"must be int16, but is {value.dtype}: an optimizer of PyTorch's casts it when loading, and its bits are "
            f"lost. To go on from the bfloat16 weights, {remedy}"
        )
    if not is_used:
        return (
            f"holds a part of a {WEIGHT_KEYS[key]} weight, which precision={precision!r} on {param.dtype} would lose. "
            f"Load it with precision='full' into {WEIGHT_KEYS[key]} weights, or first {remedy}"
        )
    return None


def _moved(value: Any, param: Tensor) -> Any:
    """A copy of state that no rule declares. Floats with dimensions follow the parameter's dtype, as in PyTorch."""
    if isinstance(value, Tensor):
        is_alike = value.is_floating_point() and param.is_floating_point() and value.dim() > 0
        return value.to(param.device, param.dtype if is_alike else value.dtype, copy=True)
    if isinstance(value, dict):
        return {key: _moved(item, param) for key, item in value.items()}
    if isinstance(value, deque):
        return deque((_moved(item, param) for item in value), value.maxlen)
    return type(value)(_moved(item, param) for item in value) if type(value) in (list, tuple, set) else value
