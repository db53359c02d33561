"""`offload` for a class with its own step, which gets stand-ins on the host wherever it looks for its parameters."""

from typing import Any

import torch

from fusestep._integrations.recorded.unrecorded import after_first_call
from fusestep._runtime.groups import params_of
from fusestep._runtime.offload.twins import can_have_twin
from fusestep._runtime.options import StepOptions
from fusestep.optim._offload import offload_refusal, on_twins


def step(optimizer: Any, options: StepOptions, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Takes the class's step on the twins. A closure runs before that, on the real parameters."""
    stepper = optimizer._stepper
    if not any(map(can_have_twin, params_of(optimizer.param_groups))):
        return stepper.step(optimizer, options, args, kwargs)
    if reason := offload_refusal(optimizer):
        raise RuntimeError(reason)
    if callable(closure := args[0] if args else kwargs.get("closure")):
        if not stepper.begins_with_closure(optimizer):
            _refuse_closure()
        with torch.enable_grad():
            called = after_first_call(_refuse_closure, closure())
        args, kwargs = (called, *args[1:]), {name: value for name, value in kwargs.items() if name != "closure"}
    try:
        with on_twins(optimizer, options, includes_idle=True) as stepper.copies:
            return stepper.step(optimizer, options, args, kwargs)
    finally:
        stepper.copies = None


def _refuse_closure() -> None:
    raise RuntimeError(
        "with offload=True, a step can call its closure only once, before all else, since the device gets the new "
        "weights at its end. Call backward() yourself and then step(), or turn offload off"
    )
