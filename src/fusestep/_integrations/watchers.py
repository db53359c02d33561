"""Tells whether unscaling and clipping can move into a step without other code seeing the difference."""

from typing import Any

from fusestep._integrations.recorded import Recorded
from fusestep._torch_internals.optimizers import has_step_hooks, unwrapped_step
from fusestep.optim._attributes import Option
from fusestep.optim._base import Base


def is_watched(optimizer: Any) -> bool:
    """Whether a hook, a wrapper or a subclass has code around the step. It expects gradients as PyTorch leaves them."""
    return has_step_hooks(optimizer) or unwrapped_step(optimizer) not in (Base.step, Recorded.step)


def can_take_clipping(optimizer: Any) -> bool:
    """Whether setting `max_grad_norm` gives the step that it would take after a trainer's `clip_grad_norm_`."""
    # Under `patch()` there is no such attribute, and a recorded class may have one that means something else.
    if not isinstance(getattr(type(optimizer), "max_grad_norm", None), Option):
        return False
    return optimizer.max_grad_norm is None and optimizer._step_options["norm_type"] == 2 and not is_watched(optimizer)
