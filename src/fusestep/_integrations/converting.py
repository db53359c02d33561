"""Puts an existing optimizer on one of fusestep's rules, by changing its class."""

import copy
import copyreg
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar, NoReturn, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep._integrations.counterparts import COUNTERPARTS, counterpart_of, known_base
from fusestep._integrations.counterparts.base import Counterpart, Quantized
from fusestep._integrations.lookalikes import lookalike
from fusestep._native.interrupts import Uninterrupted
from fusestep._runtime.groups import IGNORES_FLAGS, params_of
from fusestep._runtime.measuring import NO_RESULT
from fusestep._runtime.options import AS_ADOPTED, DEFAULT_OPTIONS, without_auto_bits
from fusestep._runtime.planning import checked_settings
from fusestep._runtime.state import conversion
from fusestep._runtime.state.migrations import HIDDEN_KEY, OPTIONS_KEY
from fusestep._runtime.state.storage import IGNORES_GROUPS, Storage
from fusestep._runtime.state.store import Hidden, Store
from fusestep._torch_internals.optimizers import has_own_step, renew_step_wrapper, unwrapped_step
from fusestep._torch_internals.tensors import base_of
from fusestep.optim._base import Base
from fusestep.optim._combined import Combined
from fusestep.optim._offload import move_all_state
from fusestep.optim._parts import is_part, set_options


def put_on_rule(optimizer: Any, options: Mapping[str, Any], in_disguise: bool = False) -> None:
    """Gives an optimizer that has no `rule_refusal` its counterpart's step and these options, or changes nothing.

    `in_disguise`, its type still equals its class, and step options are neither attributes nor keys of its groups.
    """
    if isinstance(optimizer, Combined) or (isinstance(optimizer, Base) and is_part(optimizer)):
        return set_options(optimizer, without_auto_bits(options))
    kind = _lookalike_of(optimizer.__class__) if in_disguise else _converted_class(optimizer)
    chosen, groups, states = without_auto_bits(options), optimizer.param_groups, optimizer.state
    if isinstance(optimizer, Base):
        present = {name: value for name, value in optimizer._step_options.items() if name != IGNORES_GROUPS}
    else:
        present = AS_ADOPTED | {IGNORES_FLAGS: True} | ({IGNORES_GROUPS: True} if in_disguise else {})
    if is_translated := issubclass(kind, Counterpart) and not isinstance(optimizer, Base):
        chosen = without_auto_bits(kind.implied_options(optimizer)) | chosen
        groups = [group | kind.group_additions(optimizer, index) for index, group in enumerate(groups)]
        states = {p: kind._translate_state(dict(states[p]), p) for p in params_of(groups) if states.get(p)}
    rule = optimizer._rule if isinstance(optimizer, Base) else kind._rule
    checked_settings(rule, groups, present | chosen)

    store = Store(rule, groups, states, present, optimizer._hidden if isinstance(optimizer, Base) else Hidden())
    with Uninterrupted():
        if (offload := present["offload"]) and not chosen.get("offload", True):
            move_all_state(groups, states, store.hidden.twins, to_host=False)
        present["offload"] = chosen.get("offload", offload)  # so that converted state is made on the host
        conversion.assign(store, {name: chosen[name] for name in Storage._fields if name in chosen})
        if is_translated:
            _take_translated(optimizer, store)
        if present["offload"]:
            move_all_state(groups, optimizer.state, store.hidden.twins, to_host=True)
        _change_class(optimizer, kind, present | chosen, store.hidden)


def rule_refusal(optimizer: Optimizer, in_disguise: bool = False) -> str | None:
    """Returns why no rule of fusestep's can take this optimizer's place, or None."""
    if isinstance(optimizer, Base):
        return _attribute_reason(optimizer) or _layout_reason(optimizer)
    kind = type(optimizer)
    ours = counterpart_of(theirs := known_base(kind) or kind)
    if ours is None or has_own_step(kind, theirs):
        return "it has its own step"
    if kind is not theirs and (in_disguise or changes_format(theirs)):  # it may rely on its base's internals
        return "it is a subclass"
    reason = replacement_reason(optimizer) or _attribute_reason(optimizer) or _layout_reason(optimizer)
    if reason or (reason := ours.refusal(optimizer) if issubclass(ours, Counterpart) else None):
        return reason
    additions = getattr(ours, "group_additions", Counterpart.group_additions)
    try:
        groups = [group | additions(optimizer, index) for index, group in enumerate(optimizer.param_groups)]
        checked_settings(ours._rule, groups, AS_ADOPTED | {IGNORES_GROUPS: True})
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def replacement_reason(optimizer: Optimizer) -> str | None:
    """Returns which replacement of other code's would be bypassed if this optimizer changed its class, or None."""
    theirs = known_base(type(optimizer))
    for name in ("step", "zero_grad") if theirs else ():
        if not _is_defined_in(getattr(theirs, name), ("torch.", theirs.__module__.partition(".")[0] + ".")):
            return f"other code has replaced `{name}` on PyTorch's class, and would no longer be called"
    if unwrapped_step(optimizer) is not type(optimizer).step:
        return "other code has replaced its `step`, and would go on calling the old one"
    return None


def changes_format(kind: type) -> bool:
    """Returns whether a class has a counterpart whose checkpoints it could not load."""
    return bool(getattr(counterpart_of(kind), "changes_format", False))


def _take_translated(optimizer: Optimizer, store: Store) -> None:
    """Copies a store's groups and states into the optimizer's own dicts, which other code may hold."""
    for group, new in zip(optimizer.param_groups, store.groups, strict=True):
        group.update(new)
    for param, state in store.states.items():
        optimizer.state[param].clear()
        optimizer.state[param].update({key: _standing_alone(value) for key, value in state.items()})


def _standing_alone(value: Any) -> Any:
    """Returns state that no longer leads to the other package's tensors."""
    if isinstance(value, Quantized):
        return value.decoded()
    is_view = isinstance(value, Tensor) and base_of(value) is not value
    return value.clone(memory_format=torch.contiguous_format) if is_view else value


def _change_class(optimizer: Optimizer, kind: type[Base], options: dict[str, Any], hidden: Hidden) -> None:
    was_pytorchs = not isinstance(optimizer, Base)
    optimizer.__class__ = kind
    vars(optimizer).setdefault("_step_result", NO_RESULT)
    vars(optimizer).update(_step_options=dict(options), _hidden=hidden)
    if was_pytorchs:
        renew_step_wrapper(optimizer)


def _is_defined_in(function: Any, modules: tuple[str, ...]) -> bool:
    """Whether a function and all that it wraps are. `__module__` cannot tell, since `functools.wraps` copies it."""
    is_there = getattr(function, "__globals__", {}).get("__name__", "").startswith(modules)
    return is_there and (not hasattr(function, "__wrapped__") or _is_defined_in(function.__wrapped__, modules))


def _attribute_reason(optimizer: Optimizer) -> str | None:
    owners = [optimizer, *(base for base in type(optimizer).__mro__ if not issubclass(base, Base))]
    clashes = DEFAULT_OPTIONS.keys() & {name for owner in owners for name in vars(owner)}
    return f"it has an attribute {min(clashes)}, which would change meaning" if clashes else None


def _layout_reason(optimizer: Optimizer) -> str | None:
    for position, param in enumerate(params_of(optimizer.param_groups)):
        if param.requires_grad and (param.is_nested or param.layout not in (torch.strided, torch.sparse_coo)):
            return (
                f"parameter {position} is {'nested' if param.is_nested else param.layout}, which fusestep cannot step"
            )
    return None


def _converted_class(optimizer: Optimizer) -> type[Base]:
    kind: Any = type(optimizer)
    if isinstance(optimizer, Base) and not (isinstance(optimizer, Disguised) and "original" in vars(kind)):
        return type(optimizer)
    original: Any = optimizer.original if isinstance(optimizer, Disguised) else kind
    return COUNTERPARTS.get(original) or _with_our_step(original)


class Disguised:
    """Goes first among the bases of a class that cannot be imported, and pickles as the one that it stands for."""

    original: ClassVar[type[Optimizer]]
    _has_options: Callable[[], bool]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "original" not in vars(type(self)):  # a subclass of a disguise
            return super().__reduce_ex__(protocol)
        state: Any = self.__getstate__()
        if self._has_options():
            return _blank, (self.original,), state
        del state[OPTIONS_KEY], state[HIDDEN_KEY]  # so that it loads without fusestep
        state["state"] = _as_its_class_keeps_it(self, state["state"])
        return copyreg._reconstructor, (self.original, object, None), state  # type: ignore[attr-defined] # noqa: SLF001

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[attr-defined]
        return twin


class _Absent:
    """Hides a base's attribute, until one is assigned to the object."""

    def __get__(self, instance: Any, owner: type) -> NoReturn:
        raise AttributeError("an optimizer made under patch() has no step options: pass them to fusestep.convert")


@cache
def _with_our_step(original: type[Optimizer]) -> type[Base]:
    """Returns a subclass of a user's or another package's class, with its counterpart's step and the step options."""
    ours = counterpart_of(known_base(original))
    return type(original.__name__, (Disguised, original, ours), _members(original))


@cache
def _lookalike_of(original: Any) -> type[Base]:
    """Returns the class for `patch()`. It has no step options: the script may use their names for something else."""
    bases = (Disguised, COUNTERPARTS[original]) if original in COUNTERPARTS else (_with_our_step(original),)
    members = _members(original) | dict.fromkeys(DEFAULT_OPTIONS, _Absent()) | {"_step_flattened": _revert}
    return cast(type[Base], lookalike(original, bases, members))


def _revert(optimizer: Any, refusal: Exception) -> None:
    """Gives an optimizer its own class back, which takes this step and all later ones as it would without `patch()`."""
    if optimizer._has_options():
        raise refusal
    optimizer.state.update(_as_its_class_keeps_it(optimizer, optimizer.state))
    optimizer.__class__ = optimizer.original
    renew_step_wrapper(optimizer)
    with torch.no_grad():  # the hooks are running already
        inspect.unwrap(type(optimizer).step)(optimizer)


def _as_its_class_keeps_it(optimizer: Any, states: Any) -> Any:
    if not isinstance(optimizer, Counterpart):
        return states
    return defaultdict(dict, {param: optimizer.exported_state(state) for param, state in states.items()})


def _members(original: type[Optimizer]) -> dict[str, Any]:
    members = {"original": original, "step": Base.step, "__module__": original.__module__}
    return members | ({"load_state_dict": counterpart_of(original).load_state_dict} if changes_format(original) else {})


def _blank(original: Any) -> Base:
    """Pickles call this by name, so it must stay in this module."""
    return object.__new__(COUNTERPARTS.get(original) or _with_our_step(original))
