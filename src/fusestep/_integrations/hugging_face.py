"""transformers' `Trainer`, and accelerate. Methods are replaced on the one object, never on its class."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep._clipping import clip_grad_norm_, clip_grad_value_, get_total_norm
from fusestep._integrations.converting import convert, innermost
from fusestep._routing.shards import any_sharded
from fusestep._step.decision import OVERFLOWED
from fusestep._step.gradients import as_list
from fusestep._torch_internals import has_step_hooks
from fusestep.optim._base import Base


def take_over_accelerator(accelerator: Any, extras: dict[str, Any]) -> None:
    _take_over_clipping(accelerator)
    for optimizer in accelerator._optimizers:
        convert(optimizer, **extras)
    accelerator.prepare_optimizer = partial(_prepare, accelerator, extras)


def _prepare(accelerator: Any, extras: dict[str, Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return type(accelerator).prepare_optimizer(accelerator, convert(optimizer, **extras), *args, **kwargs)


def _take_over_clipping(accelerator: Any) -> None:
    """In place, since the caller's loop may read or change the gradients before the step."""
    engine = accelerator.distributed_type.value
    if not (engine == "NO" or engine.startswith("MULTI_") or accelerator.is_fsdp2):
        raise RuntimeError(f"cannot take over under {engine}, which splits the gradients and clips in its own way")

    def clip_norm(parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        accelerator.unscale_gradients()
        norm: Any = (
            clip_grad_norm_(parameters, max_norm, norm_type) if max_norm != math.inf else _norm(parameters, norm_type)
        )
        return norm.full_tensor() if any_sharded([norm]) else norm

    def clip_value(parameters: Any, clip_value: float) -> None:
        accelerator.unscale_gradients()
        clip_grad_value_(parameters, clip_value)

    accelerator.clip_grad_norm_, accelerator.clip_grad_value_ = clip_norm, clip_value


def _norm(parameters: Any, norm_type: float) -> Tensor:
    """Clipping to infinity would turn all gradients into NaN if one were infinite."""
    return get_total_norm([param.grad for param in as_list(parameters) if param.grad is not None], norm_type)


def take_over_trainer(trainer: Any, extras: dict[str, Any]) -> None:
    from transformers import TrainerCallback

    def create_optimizer(*args: Any, **kwargs: Any) -> Any:
        type(trainer).create_optimizer(trainer, *args, **kwargs)
        return convert(trainer.optimizer, **extras)  # now, before a checkpoint is loaded into it

    class InTheStep(TrainerCallback):  # type: ignore[misc]
        """The Trainer asks for the norm before the step, but reads it only afterwards."""

        norm: Tensor | None = None

        def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
            _take_over_clipping(trainer.accelerator)  # a search over hyperparameters makes new ones
            self.optimizer = innermost(convert(trainer.optimizer, **extras))
            self.is_possible = _can_clip_in_the_step(trainer, self.optimizer, TrainerCallback)

        def promise(self, method: str, *args: Any, **kwargs: Any) -> Any:
            if not self.is_possible:
                return getattr(type(trainer), method)(trainer, *args, **kwargs)
            if self.norm is None:
                trainer.accelerator.unscale_gradients()
                limit = trainer.args.max_grad_norm
                self.optimizer.max_grad_norm = limit if limit > 0 else math.inf
                self.optimizer._outcome = OVERFLOWED  # which stays, if a scaler does not call the step
                self.norm = torch.empty((), device=trainer.args.device)
            return self.norm

        def on_optimizer_step(self, *_: Any, **__: Any) -> None:
            if self.norm is not None:
                self.norm.copy_(self.optimizer.grad_norm)
                self.norm = self.optimizer.max_grad_norm = None

    _take_over_clipping(trainer.accelerator)
    if trainer.optimizer is not None:
        convert(trainer.optimizer, **extras)
    trainer.create_optimizer = create_optimizer
    for known in [found for found in trainer.callback_handler.callbacks if type(found).__module__ == __name__]:
        trainer.remove_callback(known)
    trainer.add_callback(callback := InTheStep())
    for method in _NORM_METHODS:
        setattr(trainer, method, partial(callback.promise, method))


_NORM_METHODS = ("_clip_grad_norm", "_get_grad_norm")


def _can_clip_in_the_step(trainer: Any, optimizer: Base, plain_callback: Any) -> bool:
    """Only where nothing could tell. Otherwise the gradients are clipped in place."""
    from transformers import Trainer

    stepped = {id(param) for group in optimizer.param_groups for param in group["params"]}
    is_usual = all(getattr(type(trainer), name, None) is getattr(Trainer, name, False) for name in _NORM_METHODS)
    is_watched = has_step_hooks(optimizer) or any(
        getattr(type(callback), event) is not getattr(plain_callback, event)
        for callback in trainer.callback_handler.callbacks
        for event in ("on_pre_optimizer_step", "on_optimizer_step")
        if type(callback).__module__ != __name__
    )
    has_all = {id(param) for param in trainer.model.parameters() if param.requires_grad} <= stepped
    has_no_others = stepped <= set(map(id, trainer.model.parameters()))
    return is_usual and has_all and has_no_others and not is_watched and optimizer.max_grad_norm is None
