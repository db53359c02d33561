"""A `LightningModule`. Its new methods are partials of plain functions, so that it can still be pickled."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch.optim import Optimizer

from fusestep._integrations.converting import convert
from fusestep.optim._base import Base


def take_over(module: Any, extras: dict[str, Any]) -> None:
    module.configure_optimizers = partial(_configure_optimizers, module, extras)
    owner = next(kind for kind in type(module).__mro__ if "configure_gradient_clipping" in vars(kind))
    if owner.__name__ == "LightningModule":  # a module's own way of clipping stays
        module.configure_gradient_clipping = partial(_clip_in_the_step, module)


def _configure_optimizers(module: Any, extras: dict[str, Any]) -> Any:
    configuration = type(module).configure_optimizers(module)
    pending = [configuration]
    while pending:
        item = pending.pop()
        if isinstance(item, Optimizer):
            convert(item, **extras)
        elif isinstance(item, Mapping | list | tuple):
            pending += item.values() if isinstance(item, Mapping) else item
    return configuration


def _clip_in_the_step(
    module: Any, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
) -> None:
    """Lightning calls this after `backward()`, from the closure: before the step reads its limit."""
    if isinstance(optimizer, Base) and gradient_clip_val and (gradient_clip_algorithm or "norm") == "norm":
        optimizer.max_grad_norm = gradient_clip_val
    else:
        module.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
