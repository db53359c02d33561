"""Ends a wrapper's step, such as Lookahead's, when the optimizer inside it skips. A loss scaler would not call it."""

from functools import cache
from inspect import unwrap
from typing import Any

from torch.optim import Optimizer

from fusestep._integrations.lookalikes import lookalike
from fusestep._integrations.wrappers import stepping_optimizers
from fusestep._torch_internals.optimizers import (
    has_hook_tables,
    hooked_on_demand,
    renew_step_wrapper,
    step_without_hooks,
    unwrapped_step,
)


class _Skipped(BaseException):
    """Leaves the wrapper's step, with the result of the inner one."""


def skip_along(wrapper: Any) -> None:
    """Makes a wrapper skip with its optimizer, if its step begins with that one's and so has nothing to take back."""
    if not (isinstance(wrapper, Optimizer) and has_hook_tables(wrapper)):
        return
    kind: Any = type(wrapper)
    code = getattr(unwrap(kind.step), "__code__", None)
    names: tuple[str, ...] = code.co_names if code else ()  # in the order of their first use
    # If the wrapper clears the gradients, it must go on to do so, or they would stay non-finite.
    if names[1:2] != ("step",) or "zero_grad" in names or unwrapped_step(wrapper) is not kind.step:
        return
    inner: Any = getattr(wrapper, names[0], None)
    if stepping_optimizers(wrapper) == [inner] and getattr(inner, "_step_options", {}).get("nonfinite") == "skip":
        wrapper.__class__ = _skipping_class(kind, names[0])
        renew_step_wrapper(wrapper)


@cache
def _skipping_class(original: type[Optimizer], attribute: str) -> Any:
    def step(wrapper: Optimizer, *args: Any, **kwargs: Any) -> Any:
        inner = getattr(wrapper, attribute)
        inner_step, replaced = inner.step, vars(inner).get("step")

        def step_or_leave(*args: Any, **kwargs: Any) -> Any:
            result = inner_step(*args, **kwargs)
            if inner._step_result.skipped():
                raise _Skipped(result)
            return result

        try:
            inner.step = step_or_leave
            return step_without_hooks(original)(wrapper, *args, **kwargs)
        except _Skipped as skipped:
            return skipped.args[0]
        finally:
            vars(inner).pop("step", None)
            if replaced:  # by a scheduler
                inner.step = replaced

    return lookalike(original, (original,), {"step": hooked_on_demand(step)})
