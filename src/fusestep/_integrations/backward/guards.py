"""Tells other packages' clipping and zeroing about gradients that a block has taken out of `p.grad`.

Finding None there, they would do nothing, and say nothing. The first block installs these guards, and they stay.
"""

import functools
import math
import sys
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from fusestep._runtime import early
from fusestep._torch_internals.optimizers import check_before_clipping


def guard_clipping() -> None:
    """Makes PyTorch's and accelerate's clipping raise for a gradient that is gone."""
    check_before_clipping(early.require_not_freed)
    if accelerate := sys.modules.get("accelerate.accelerator"):
        _guard_accelerator(accelerate.Accelerator)


@functools.cache
def _guard_accelerator(kind: Any) -> None:
    """accelerate leaves out parameters that have no gradient, so the guard in PyTorch never sees them."""
    clip = kind.clip_grad_norm_

    @functools.wraps(clip)
    def clip_grad_norm_(self: Any, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and max_norm != math.inf:  # with which the Trainer only logs the norm
            early.require_not_freed(parameters := list(parameters))
        return clip(self, parameters, max_norm, *args, **kwargs)

    kind.clip_grad_norm_ = clip_grad_norm_


def guard_zeroing() -> None:
    """Makes `Module.zero_grad` reset the gradients on the host too."""
    theirs = Module.zero_grad
    if hasattr(theirs, "reaches_the_host"):  # not cached, since the end of a `patch()` puts PyTorch's method back
        return

    @functools.wraps(theirs)
    def zero_grad(self: Module, set_to_none: bool = True) -> None:
        if not is_dynamo_compiling() and early.offloading:
            early.reset_offloaded(self.parameters(), set_to_none)
        theirs(self, set_to_none)

    zero_grad.reaches_the_host = True  # type: ignore[attr-defined]
    Module.zero_grad = zero_grad  # type: ignore[method-assign]
