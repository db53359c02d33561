"""transformers' `Trainer`, and accelerate."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep._integrations.converting import has_step_options
from fusestep._integrations.degrading import convert_if_supported, leave_clipping_to
from fusestep._integrations.foreign import is_stock, wrap
from fusestep._integrations.wrappers import innermost
from fusestep._ops.clipping import clip_grad_norm_, clip_grad_value_, get_total_norm
from fusestep._ops.gradients import as_list
from fusestep._runtime.distributed.shards import any_sharded
from fusestep._runtime.groups import params_of
from fusestep._runtime.measuring import OVERFLOWED
from fusestep._torch_internals import has_step_hooks
from fusestep.optim._base import Base

_NORM_METHODS = ("_clip_grad_norm", "_get_grad_norm")


def take_over_accelerator(accelerator: Any, options: dict[str, Any]) -> None:
    engine = _engine_of(accelerator)
    if engine:
        leave_clipping_to(engine, options)
    for optimizer in accelerator._optimizers:
        convert_if_supported(optimizer, options, keep_type=bool(engine))
    _take_over_clipping(accelerator)
    if engine:  # which may never call `prepare_optimizer`
        wrap(accelerator, "prepare", _prepare_for_engine)
    else:
        wrap(accelerator, "prepare_optimizer", _prepare, options)


def _engine_of(accelerator: Any) -> str | None:
    """Returns the name of the engine that splits the gradients and clips them itself, if there is one."""
    kind: str = accelerator.distributed_type.value
    return None if kind == "NO" or kind.startswith("MULTI_") or accelerator.is_fsdp2 else kind


def _prepare(prepare: Callable[..., Any], options: dict[str, Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    convert_if_supported(optimizer, options)
    return prepare(optimizer, *args, **kwargs)


def _prepare_for_engine(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for value in args:
        if isinstance(value, torch.optim.Optimizer):
            convert_if_supported(value, {}, keep_type=True)
    return prepare(*args, **kwargs)


def _take_over_clipping(accelerator: Any) -> None:
    """Clips in place, since the caller's loop may read or change the gradients before the step."""
    if _engine_of(accelerator):
        return
    for name, function in (("clip_grad_norm_", _clip_norm), ("clip_grad_value_", _clip_value)):
        if is_stock(accelerator, name, "accelerate."):
            setattr(accelerator, name, partial(function, accelerator))


def _clip_norm(accelerator: Any, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
    accelerator.unscale_gradients()
    if max_norm == math.inf:  # clipping to that would turn all gradients into NaN if one were infinite
        norm: Any = get_total_norm([p.grad for p in as_list(parameters) if p.grad is not None], norm_type)
    else:
        norm = clip_grad_norm_(parameters, max_norm, norm_type)
    return norm.full_tensor() if any_sharded([norm]) else norm


def _clip_value(accelerator: Any, parameters: Any, clip_value: float) -> None:
    accelerator.unscale_gradients()
    clip_grad_value_(parameters, clip_value)


def take_over_trainer(trainer: Any, options: dict[str, Any]) -> None:
    from transformers import TrainerCallback

    if engine := _engine_of(trainer.accelerator):
        leave_clipping_to(engine, options)
    _convert_optimizer(trainer, options)
    wrap(trainer, "create_optimizer", _create_optimizer, trainer, options)
    if engine:
        return
    _take_over_clipping(trainer.accelerator)
    for known in [found for found in trainer.callback_handler.callbacks if isinstance(found, _InTheStep)]:
        trainer.remove_callback(known)
    callback = type("Fusestep", (_InTheStep, TrainerCallback), {})(trainer, options)
    trainer.add_callback(callback)
    if all(hasattr(trainer, name) and is_stock(trainer, name, "transformers.") for name in _NORM_METHODS):
        for name in _NORM_METHODS:
            wrap(trainer, name, _InTheStep.promise, callback)


def _create_optimizer(create: Callable[..., Any], trainer: Any, options: dict[str, Any], *args: Any, **kw: Any) -> Any:
    result = create(*args, **kw)
    _convert_optimizer(trainer, options)  # now, before a checkpoint is loaded into it
    return result


def _convert_optimizer(trainer: Any, options: dict[str, Any]) -> None:
    if trainer.optimizer is not None:
        convert_if_supported(trainer.optimizer, options, keep_type=bool(_engine_of(trainer.accelerator)))


class _InTheStep:
    """Moves clipping into the step. The Trainer asks for the norm before that, but reads it only afterwards."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self.trainer, self.options = trainer, options
        self.promised: tuple[Base, Tensor] | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._release()  # after an interrupted step
        _take_over_clipping(self.trainer.accelerator)  # a search over hyperparameters makes new ones
        _convert_optimizer(self.trainer, self.options)

    @staticmethod
    def promise(measure: Callable[..., Any], callback: "_InTheStep", *args: Any, **kwargs: Any) -> Any:
        trainer = callback.trainer
        if callback.promised is None:
            optimizer = innermost(trainer.optimizer)
            if kwargs.get("grad_norm") is not None or not callback.goes_unnoticed(optimizer):
                return measure(*args, **kwargs)
            trainer.accelerator.unscale_gradients()
            optimizer.max_grad_norm = trainer.args.max_grad_norm if trainer.args.max_grad_norm > 0 else math.inf
            optimizer._step_result = OVERFLOWED  # which stays, if a scaler does not call the step
            callback.promised = optimizer, torch.empty((), device=trainer.args.device)
        return callback.promised[1]

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self.promised and (norm := self.promised[0].grad_norm) is not None:
            self.promised[1].copy_(norm)
        self._release()

    def _release(self) -> None:
        if self.promised:
            self.promised[0].max_grad_norm = None
        self.promised = None

    def goes_unnoticed(self, optimizer: Any) -> bool:
        """Whether this step would have the same norm, and no other code would see its gradients unclipped."""
        trainer, callbacks = self.trainer, self.trainer.callback_handler.callbacks
        if not (has_step_options(optimizer) and self in callbacks) or has_step_hooks(optimizer):
            return False
        events = "on_pre_optimizer_step", "on_optimizer_step"
        if not all(
            is_stock(other, event, "transformers.trainer_callback")
            for other in callbacks
            if other is not self
            for event in events
        ):
            return False
        stepped = {id(p) for p in params_of(optimizer.param_groups) if p.grad is not None}
        is_whole = stepped == {id(p) for p in trainer.model.parameters() if p.grad is not None}
        return (
            is_whole
            and optimizer.max_grad_norm is None
            and is_stock(trainer.accelerator, "clip_grad_norm_", "accelerate.")
        )
