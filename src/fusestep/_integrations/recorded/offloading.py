"""`offload` for a class with its own step, which gets stand-ins on the host wherever it looks for its parameters."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fusestep._integrations.recorded.rehearsals import OUR_ATTRIBUTES
from fusestep._integrations.recorded.stepping import after_first_call
from fusestep._runtime.groups import params_of
from fusestep._runtime.offload.twins import can_have_twin
from fusestep._runtime.options import StepOptions
from fusestep.optim._offload import on_twins

_DEEPEST = 4  # containers within containers


def refusal(optimizer: Any) -> str | None:
    """Returns why the class could reach a device's parameters past their stand-ins, or None."""
    identities = set(map(id, filter(can_have_twin, params_of(optimizer.param_groups))))
    swapped = {id(x) for group in optimizer.param_groups for x in (group, group["params"])} | {id(optimizer.state)}

    def leads_there(value: Any, depth: int) -> bool:
        if isinstance(value, Tensor) or type(value) is int:
            return (id(value) if isinstance(value, Tensor) else value) in identities
        if isinstance(value, Optimizer):
            return value is not optimizer
        inside: Iterable[Any] = value.parameters() if isinstance(value, Module) else ()
        if isinstance(value, dict | list | tuple | set) and id(value) not in swapped:
            inside = [*value, *value.values()] if isinstance(value, dict) else value
        return depth < _DEEPEST and any(leads_there(item, depth + 1) for item in inside)

    for name, value in vars(optimizer).items() if identities else ():
        if name not in OUR_ATTRIBUTES and leads_there(value, 0):
            kind = type(optimizer).__name__
            return (
                f"offload=True cannot be used, since {kind} also reaches its parameters through its attribute {name!r}"
            )
    return None


def step(optimizer: Any, options: StepOptions, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Takes the class's step on the twins. A closure runs before that, on the real parameters."""
    stepper = optimizer._stepper
    if not any(map(can_have_twin, params_of(optimizer.param_groups))):
        return stepper.step(optimizer, options, args, kwargs)
    if reason := refusal(optimizer):
        raise RuntimeError(reason)
    if callable(closure := args[0] if args else kwargs.get("closure")):
        if not stepper.begins_with_closure(optimizer):
            _refuse_closure()
        with torch.enable_grad():
            called = after_first_call(_refuse_closure, closure())
        args, kwargs = (called, *args[1:]), {name: value for name, value in kwargs.items() if name != "closure"}
    try:
        with on_twins(optimizer, options, stepper.keeper.tables(), includes_idle=True) as stepper.copies:
            return stepper.step(optimizer, options, args, kwargs)
    finally:
        stepper.copies = None


def _refuse_closure() -> None:
    raise RuntimeError(
        "with offload=True, a step can call its closure only once, before all else, since the device gets the new "
        "weights at its end. Call backward() yourself and then step(), or turn offload off"
    )
