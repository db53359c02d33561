"""Checks the optimizers that are to be combined, and takes over their groups, their state and their step options."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Final, NoReturn

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from fusestep._native import Path
from fusestep._runtime.groups import IGNORES_FLAGS, Groups, name_among, params_of, path_of
from fusestep._runtime.options import AS_ADOPTED, DEFAULT_OPTIONS, check_options, without_auto_bits
from fusestep._runtime.state.storage import Storage, checked_storages
from fusestep._runtime.state.store import SAVED_OPTIONS, Store
from fusestep._runtime.totals import takes_totals
from fusestep._torch_internals.optimizers import has_checkpoint_hooks, has_instance_hooks, unwrapped_step
from fusestep.optim._base import Base

PART: Final = "part"
"""The key under which a group has the index of its optimizer."""

_STEP_HOOKS = "register_step_pre_hook", "register_step_post_hook"
_REFUSED = [name for name in vars(Optimizer) if "state_dict" in name and not name.startswith("_")]


def is_part(optimizer: Optimizer) -> bool:
    """Returns whether an optimizer has been combined with others."""
    return "_is_part" in vars(optimizer)


def refuse_alone(*_: Any) -> NoReturn:
    """Raises when a part is asked to save, load or add a group, which only the combination can do."""
    raise RuntimeError("this optimizer is a part of a Combined: use that for checkpoints, their hooks and new groups")


class SharedGroups(list[dict[str, Any]]):
    """A part's groups. The combination would never step one that was added here."""

    append = refuse_alone

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def checked(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Returns the optimizers as a list, or raises if they cannot be combined."""
    if not isinstance(optimizers, Iterable) or not (parts := list(optimizers)):
        raise ValueError("optimizers must be a list of at least one optimizer")
    owners: dict[int, int] = {}
    for index, part in enumerate(parts):
        if not isinstance(part, Optimizer):
            raise TypeError(f"optimizers[{index}] must be a torch.optim.Optimizer, but is {type(part).__name__}")
        if any(PART in group for group in part.param_groups):
            raise ValueError(f"optimizers[{index}] is combined already, or its groups have a key {PART!r}")
        if _needs_arguments(part):
            raise ValueError(f"optimizers[{index}] needs a closure for its step, so it cannot be combined")
        for param in params_of(part.param_groups):
            if (owner := owners.setdefault(id(param), index)) != index:
                name = name_among(param, part.param_groups)
                raise ValueError(f"{name} of optimizers[{index}] belongs to optimizers[{owner}] too")
    return parts


def _needs_arguments(part: Optimizer) -> bool:
    _, *parameters = inspect.signature(type(part).step).parameters.values()
    required = (p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    return isinstance(part, LBFGS) or any(required)


def stepping_apart(parts: Sequence[Optimizer]) -> list[int]:
    """Returns the indices of the optimizers that cannot join the plan, and so take their own step.

    A plan has one set of sums over all tensors, so it takes only the first optimizer that has such sums.
    """
    apart, has_totals = [], False
    for index, part in enumerate(parts):
        if not isinstance(part, Base) or _has_custom_code(part):
            apart.append(index)
        elif any(takes_totals(part._rule, group) for group in part.param_groups):
            apart += [index] * has_totals
            has_totals = True
    return apart


def _has_custom_code(part: Base) -> bool:
    """Returns whether hooks or overrides run when it steps, saves or loads. In the plan, they would never be called."""
    methods = type(part).state_dict, type(part).load_state_dict
    is_overridden = any(method.__module__.partition(".")[0] != "fusestep" for method in methods)
    has_hooks = has_instance_hooks(part) or has_checkpoint_hooks(part)
    return is_overridden or has_hooks or unwrapped_step(part) is not Base.step


def _options_of(part: Optimizer) -> Mapping[str, Any]:
    return getattr(part, "_step_options", AS_ADOPTED)


def read_options(
    parts: Sequence[Optimizer], apart: Iterable[int], options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the storage options that the user has given for all parts, and all of the combination's step options."""
    check_options(options)
    chosen, shared = without_auto_bits(options), dict(AS_ADOPTED)
    for name in DEFAULT_OPTIONS.keys() - chosen.keys():
        values = [_options_of(part)[name] for part in parts]
        if name in Storage._fields:  # a group can have its own
            shared[name] = (
                values[0] if len(set(values)) == 1 else (AS_ADOPTED | without_auto_bits(DEFAULT_OPTIONS))[name]
            )
        elif unusual := [value for value in values if value != AS_ADOPTED[name]]:
            if any(value != unusual[0] for value in unusual):
                raise ValueError(
                    f"the optimizers differ in {name}, of which they can have only one: pass it to Combined"
                )
            shared[name] = unusual[0]
    # A converted optimizer ignores `foreach` and `fused`. So does the combination, unless another part has set them.
    obeying_flags = [part for part in parts if isinstance(part, Base) and IGNORES_FLAGS not in part._step_options]
    are_usual = all(path_of(group) is Path.KERNEL for part in obeying_flags for group in part.param_groups)
    if are_usual and any(IGNORES_FLAGS in _options_of(part) for part in parts):
        shared[IGNORES_FLAGS] = True
    given = {name: value for name, value in chosen.items() if name in Storage._fields}
    check_storage({index: parts[index] for index in apart}, given)
    for part in parts:
        checked_storages(part.param_groups if isinstance(part, Base) else (), {**_options_of(part), **given})
    return given, shared | chosen


def check_storage(apart: Mapping[int, Optimizer], values: Mapping[str, Any]) -> None:
    """Raises if a part that steps apart would ignore one of these storage options."""
    for index, part in apart.items():
        for name in (name for name, value in values.items() if value not in (AS_ADOPTED[name], "auto")):
            if not (isinstance(part, Base) or hasattr(type(part), name)):
                raise ValueError(
                    f"optimizers[{index}] is not one of fusestep's, and would ignore {name}: pass it to "
                    "fusestep.convert before you combine it"
                )


def set_options(optimizer: Optimizer, values: Mapping[str, Any]) -> None:
    """Gives a part or a combination those of the step options that it can take, and converts its state."""
    for name in reversed(DEFAULT_OPTIONS):  # those that can be refused come before those that only a step reads
        if name in values and isinstance(optimizer, Base):
            optimizer._set_option(name, values[name])
        elif name in values and hasattr(optimizer, "_step_options") and hasattr(type(optimizer), name):
            setattr(optimizer, name, values[name])


def common_defaults(parts: Sequence[Optimizer]) -> dict[str, Any]:
    """Returns the first one's defaults for the keys that all have. `OneCycleLR` looks there for what it can cycle."""
    return {key: value for key, value in parts[0].defaults.items() if all(key in part.defaults for part in parts)}


def asked_of_all(parts: Sequence[Optimizer]) -> set[str]:
    """Returns the storage options for which the user has chosen the same value in all parts."""
    return {
        name
        for name in SAVED_OPTIONS
        if all(isinstance(part, Base) and name in part._hidden.asked for part in parts)
        and len({_options_of(part)[name] for part in parts}) == 1
    }


def hand_over(part: Any, index: int, is_apart: bool, combination: Store) -> None:
    """Adds a part's groups and state to the combination's. Storage options that differ move into its groups."""
    for group in part.param_groups:
        group[PART] = index
        for name in () if is_apart else Storage._fields:
            is_chosen = name in part._hidden.asked and name not in combination.hidden.asked
            if part._step_options[name] != combination.options[name] or is_chosen:
                group.setdefault(name, part._step_options[name])
    combination.groups.extend(part.param_groups)
    combination.states.update({key: state for key, state in part.state.items() if isinstance(key, Tensor)})
    if not is_apart:
        combination.hidden.counters.update(part._hidden.counters)
    elif hasattr(part, "_step_options"):  # the combination has clipped and skipped before its step
        part._step_options.update({name: AS_ADOPTED[name] for name in ("max_grad_norm", "nonfinite")})


def redirect(part: Optimizer, combination: Base, is_apart: bool) -> None:
    """Marks a part. One in the plan is never called, so it hands new step hooks and options to the combination."""
    vars(part)["_is_part"] = True
    if not is_apart:
        owners = weakref.ref(combination), weakref.ref(part)  # a cycle would hold the state's memory
        vars(part).update(dict.fromkeys(_REFUSED, refuse_alone))
        vars(part).update({name: partial(_hand_on, name, *owners) for name in (*_STEP_HOOKS, "_set_option", "_store")})


def _hand_on(name: str, combination: Callable[[], Any], part: Callable[[], Any], *args: Any, hook: Any = None) -> Any:
    if name in _STEP_HOOKS:
        hook = hook or args[0]
        args = (lambda _, *arguments: hook(part(), *arguments),)
    owner = combination() or part()
    return getattr(type(owner), name)(owner, *args)


def check_checkpoint(present: Groups, saved: Groups) -> None:
    """Raises unless a checkpoint's groups belong to the same parts as the optimizer's."""
    wanted, found = ([group.get(PART) for group in groups] for groups in (present, saved))
    if found != wanted:
        raise ValueError(
            f"the checkpoint's groups belong to the optimizers {found}, but this combination's to {wanted}. To go on "
            "from checkpoints of separate optimizers, load each before you combine them"
        )
