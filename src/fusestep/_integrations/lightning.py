"""A `LightningModule`."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch.optim import Optimizer

from fusestep._integrations.converting import convert
from fusestep._integrations.foreign import in_lightning, is_stock, wrap
from fusestep._torch_internals import has_step_hooks
from fusestep.optim._base import Base

_PACKAGES = in_lightning("")
_limited: weakref.WeakSet[Base] = weakref.WeakSet()  # the optimizers whose `max_grad_norm` is Lightning's


def take_over(module: Any, extras: dict[str, Any]) -> None:
    wrap(module, "configure_optimizers", _configure_optimizers, extras)
    if is_stock(module, "configure_gradient_clipping", *_PACKAGES):
        module.configure_gradient_clipping = partial(_clip_in_the_step, module)


def _configure_optimizers(configure: Callable[[], Any], extras: dict[str, Any]) -> Any:
    configuration = configure()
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
    if optimizer in _limited:
        _limited.remove(optimizer)
        optimizer.max_grad_norm = None
    if gradient_clip_val and (gradient_clip_algorithm or "norm") == "norm" and _goes_unnoticed(module, optimizer):
        _limited.add(optimizer)
        optimizer.max_grad_norm = gradient_clip_val
    else:
        module.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)


def _goes_unnoticed(module: Any, optimizer: Any) -> bool:
    """Whether no code of the user's takes part in clipping, or sees the gradients after it."""
    plugin = module.trainer.precision_plugin
    methods = (module, "clip_gradients"), (plugin, "clip_gradients"), (plugin, "clip_grad_by_norm")
    if not isinstance(optimizer, Base) or optimizer.max_grad_norm is not None or has_step_hooks(optimizer):
        return False
    return all(is_stock(owner, name, *_PACKAGES) for owner, name in methods)
