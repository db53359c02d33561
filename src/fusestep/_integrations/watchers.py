"""Tells whether unscaling and clipping can move into a step without other code seeing the difference."""

from typing import Any

from fusestep._torch_internals.optimizers import has_step_hooks, unwrapped_step
from fusestep.optim._base import Base


def is_watched(optimizer: Base) -> bool:
    """Whether a hook, a wrapper or a subclass has code around the step. It expects gradients as PyTorch leaves them."""
    return has_step_hooks(optimizer) or unwrapped_step(optimizer) is not Base.step


def can_take_clipping(optimizer: Any) -> bool:
    """Whether setting `max_grad_norm` gives the step that it would take after a trainer's `clip_grad_norm_`."""
    has_step_options = isinstance(optimizer, Base) and hasattr(type(optimizer), "max_grad_norm")  # not from `patch()`
    return (
        has_step_options and optimizer.max_grad_norm is None and optimizer.norm_type == 2 and not is_watched(optimizer)
    )
