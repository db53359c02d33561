"""Takes over a `LightningModule`: converts its optimizers, and moves its clipping into their steps."""

import sys
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch.optim import Optimizer

from fusestep._integrations.adopting import adopt_all_in
from fusestep._integrations.foreign import class_name, in_lightning, is_instance, is_stock, wrap
from fusestep._integrations.modes import Modes, has_modes
from fusestep._integrations.notices import leave_clipping_to
from fusestep._integrations.watchers import can_take_clipping
from fusestep._ops.clipping import clip_grad_norm_
from fusestep._torch_internals.optimizers import is_called_on_overflow
from fusestep.optim._base import Base

_PACKAGES = in_lightning("")
_ENGINES = [path for name in ("DeepSpeed", "FSDP", "XLA") for path in in_lightning(f"strategies.{name}Strategy")]
# The plugins whose clipping is PyTorch's function. DeepSpeed's, for one, does nothing.
_PLAIN_PLUGINS = in_lightning("plugins.precision.precision") + in_lightning("plugins.precision.amp")
_limited: weakref.WeakSet[Base] = weakref.WeakSet()  # the optimizers whose `max_grad_norm` is Lightning's


def take_over(module: Any, options: dict[str, Any]) -> None:
    """Replaces the module's own hooks, on this object alone. Clipping that the user has written stays."""
    wrap(module, "configure_optimizers", _configure_optimizers, options, module)
    if is_stock(module, "configure_gradient_clipping", *_PACKAGES):
        module.configure_gradient_clipping = partial(_clip_in_the_step, module)
        wrap(module, "on_train_end", _end_training, module)


def _configure_optimizers(configure: Callable[[], Any], options: dict[str, Any], module: Any = None) -> Any:
    trainer = getattr(module, "_trainer", None)  # `trainer` raises if there is none
    strategy = getattr(trainer, "strategy", None)
    if has_engine := is_instance(strategy, *_ENGINES):
        leave_clipping_to(class_name(strategy), options)
    configuration = configure()
    pending = [configuration]
    while pending:
        item = pending.pop()
        if isinstance(item, Optimizer):
            adopt_all_in(item, options, in_disguise=has_engine)
            if has_modes(item):
                _switch_modes_in(trainer, module)
        elif isinstance(item, Mapping | list | tuple):
            pending += item.values() if isinstance(item, Mapping) else item
    return configuration


def _switch_modes_in(trainer: Any, module: Any) -> None:
    for package in (name.rstrip(".") for name in _PACKAGES):
        if is_instance(trainer, f"{package}.Trainer") and not any(isinstance(x, Modes) for x in trainer.callbacks):
            modes = type("FusestepModes", (Modes, sys.modules[package].Callback), {})(trainer)
            trainer.callbacks.insert(0, modes)
            wrap(trainer, "save_checkpoint", Modes.on_the_average, modes)
            wrap(module, "on_train_batch_start", _start_batch, module)


def _start_batch(on_train_batch_start: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Switches to training where the callbacks are set aside, as in a search for the learning rate."""
    Modes(module.trainer).begin_step()
    return on_train_batch_start(*args, **kwargs)


def _clip_in_the_step(
    module: Any, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
) -> None:
    """Sets the step's limit, or else clips in place. Lightning calls this in the closure, before the step reads it."""
    _remove_limit(optimizer)
    by_norm = (gradient_clip_val or 0) > 0 and (gradient_clip_algorithm or "norm") == "norm" and _clips_as_usual(module)
    # The step leaves `p.grad` unclipped, which would matter to a module that keeps it for the next one.
    # A recorded step has read its options before it calls the closure.
    can_clip = isinstance(optimizer, Base) and can_take_clipping(optimizer)
    if by_norm and can_clip and is_stock(module, "optimizer_zero_grad", *_PACKAGES):
        _limited.add(optimizer)
        optimizer.max_grad_norm = gradient_clip_val
    elif by_norm and not is_called_on_overflow(optimizer):  # whose gradients may still be scaled
        clip_grad_norm_(module.trainer.precision_plugin.main_params(optimizer), gradient_clip_val)
    else:
        module.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)


def _end_training(on_train_end: Callable[[], Any], module: Any) -> Any:
    """Removes the limit: code that goes on stepping these optimizers has not asked for Lightning's clipping."""
    for optimizer in module.trainer.optimizers:
        _remove_limit(optimizer)
    return on_train_end()


def _remove_limit(optimizer: Any) -> None:
    if optimizer in _limited:
        _limited.remove(optimizer)
        optimizer.max_grad_norm = None


def _clips_as_usual(module: Any) -> bool:
    """Whether clipping by norm is a plain `clip_grad_norm_`, with no code of the user's or an engine's."""
    plugin = module.trainer.precision_plugin
    return is_stock(module, "clip_gradients", *_PACKAGES) and all(
        is_stock(plugin, name, *_PLAIN_PLUGINS) for name in ("clip_gradients", "clip_grad_by_norm")
    )
