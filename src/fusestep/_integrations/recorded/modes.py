"""The `train()` and `eval()` of a schedule-free class, which move its weights by means of its state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any

from fusestep._native.interrupts import Uninterrupted
from fusestep.optim._offload import switching_to

_FLAG = "train_mode"


def switch(original: type, name: str) -> Callable[..., Any]:
    """Returns the class's `train` or `eval`, made to find weights and state on one device, and in its own dtypes."""

    @wraps(getattr(original, name))
    def method(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        # Trainers call `train()` for each batch. With an argument, it may be `train(False)`.
        is_idle = not (args or kwargs) and {holder[_FLAG] for holder in _with_flags(optimizer)} == {name == "train"}
        with (
            switching_to(optimizer, f"{name}{args}{kwargs}"),
            nullcontext() if is_idle else optimizer._stepper.keeper.in_plain_dtypes(optimizer.state),
        ):
            return getattr(original, name)(optimizer, *args, **kwargs)

    return method


@contextmanager
def as_if_training(optimizer: Any) -> Iterator[None]:
    """Sets the flags that `train()` would, and moves no weight. In eval mode, a rehearsal would only raise."""
    holders = [holder for holder in _with_flags(optimizer) if not holder[_FLAG]]
    with Uninterrupted() if holders else nullcontext():
        try:
            for holder in holders:
                holder[_FLAG] = True
            yield
        finally:
            for holder in holders:
                holder[_FLAG] = False


def _with_flags(optimizer: Any) -> list[dict[str, Any]]:
    return [holder for holder in (vars(optimizer), *optimizer.param_groups) if type(holder.get(_FLAG)) is bool]
