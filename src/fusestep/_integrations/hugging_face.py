"""Takes over the optimizers and the clipping of transformers' `Trainer`, and of accelerate."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusestep._integrations.adopting import adopt_all_in
from fusestep._integrations.foreign import is_stock, wrap
from fusestep._integrations.modes import Modes
from fusestep._integrations.notices import leave_clipping_to
from fusestep._integrations.watchers import can_take_clipping
from fusestep._integrations.wrappers import innermost
from fusestep._ops import zeroing
from fusestep._ops.clipping import clip_grad_norm_, clip_grad_value_, get_total_norm
from fusestep._ops.gradients import as_list
from fusestep._ops.modules import ParameterSnapshot
from fusestep._runtime.distributed.shards import as_plain_tensor
from fusestep._runtime.groups import params_of
from fusestep._runtime.measuring import OVERFLOWED

_NORM_METHODS = ("_clip_grad_norm", "_get_grad_norm")
# The methods that read the weights or replace them.
_ON_THE_AVERAGE = ("evaluate", "predict", "save_model", "_save_checkpoint", "_load_best_model")


def take_over_accelerator(accelerator: Any, options: dict[str, Any]) -> None:
    """Converts the optimizers that it has prepared or will prepare, and replaces its clipping."""
    engine = _engine_of(accelerator)
    if engine:
        leave_clipping_to(engine, options)
    for optimizer in accelerator._optimizers:
        adopt_all_in(optimizer, options, in_disguise=bool(engine))
    _take_over_clipping(accelerator)
    # An engine may never call `prepare_optimizer`.
    wrap(accelerator, "prepare" if engine else "prepare_optimizer", _prepare, options, bool(engine))


def _engine_of(accelerator: Any) -> str | None:
    """Returns the name of the engine that splits the gradients and clips them itself, if there is one."""
    kind: str = accelerator.distributed_type.value
    return None if kind == "NO" or kind.startswith("MULTI_") or accelerator.is_fsdp2 else kind


def _prepare(prepare: Callable[..., Any], options: dict[str, Any], in_disguise: bool, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.optim.Optimizer):
            adopt_all_in(value, options, in_disguise=in_disguise)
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
        return as_plain_tensor(get_total_norm([p.grad for p in as_list(parameters) if p.grad is not None], norm_type))
    return as_plain_tensor(clip_grad_norm_(parameters, max_norm, norm_type))


def _clip_value(accelerator: Any, parameters: Any, clip_value: float) -> None:
    accelerator.unscale_gradients()
    clip_grad_value_(parameters, clip_value)


def take_over_trainer(trainer: Any, options: dict[str, Any]) -> None:
    """Converts its optimizer once there is one, and adds the callback that takes over after `backward()`."""
    from transformers import TrainerCallback

    if engine := _engine_of(trainer.accelerator):
        leave_clipping_to(engine, options)
    _convert_optimizer(trainer, options)
    wrap(trainer, "create_optimizer", _create_optimizer, trainer, options)
    callbacks = trainer.callback_handler.callbacks
    callbacks[:] = [known for known in callbacks if not isinstance(known, _AfterBackward | Modes)]
    callbacks.insert(0, modes := type("FusestepModes", (Modes, TrainerCallback), {})(trainer))
    for name in filter(partial(hasattr, trainer), _ON_THE_AVERAGE):
        wrap(trainer, name, Modes.on_the_average, modes)
    if engine:
        return
    _take_over_clipping(trainer.accelerator)
    callback = type("Fusestep", (_AfterBackward, TrainerCallback), {})(trainer, options)
    trainer.add_callback(callback)
    if all(hasattr(trainer, name) and is_stock(trainer, name, "transformers.") for name in _NORM_METHODS):
        for name in _NORM_METHODS:
            wrap(trainer, name, _AfterBackward.defer_norm, callback)
    if is_stock(trainer, "floating_point_ops", "transformers."):
        wrap(trainer, "floating_point_ops", _AfterBackward.count_operations, callback)


def _create_optimizer(create: Callable[..., Any], trainer: Any, options: dict[str, Any], *args: Any, **kw: Any) -> Any:
    result = create(*args, **kw)
    _convert_optimizer(trainer, options)  # now, before a checkpoint is loaded into it
    return result


def _convert_optimizer(trainer: Any, options: dict[str, Any]) -> None:
    if trainer.optimizer is not None:
        adopt_all_in(trainer.optimizer, options, in_disguise=bool(_engine_of(trainer.accelerator)))


class _AfterBackward:
    """Takes over what the Trainer does after `backward()`: counting operations, clipping and freeing gradients.

    Each of the three walks the whole model, which with adapters takes longer than the step. Here they share a snapshot
    of its parameters. Clipping moves into the step: the Trainer asks for the norm before that, but reads it afterwards.
    """

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self.trainer, self.options = trainer, options
        self.deferred: tuple[Any, Tensor] | None = None  # the optimizer that will clip, and the tensor for its norm
        self._forget_model()

    def _forget_model(self) -> None:
        self.snapshot: ParameterSnapshot | None = None
        self.operations_per_token: int | None = None
        self.stepped: list[Tensor] = []  # the optimizer's parameters
        self.unshared: list[Tensor] | None = None  # those that only the model has, or only the optimizer

    def _parameters(self, model: Module) -> list[Tensor]:
        if self.snapshot is None or not self.snapshot.is_current(model):
            self._forget_model()
            self.snapshot = ParameterSnapshot(model)
        return self.snapshot.params

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._release()  # after an interrupted step
        self._forget_model()
        _take_over_clipping(self.trainer.accelerator)  # a search over hyperparameters makes new ones
        _convert_optimizer(self.trainer, self.options)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._forget_model()

    @staticmethod
    def count_operations(count: Callable[[Any], int], callback: "_AfterBackward", inputs: Any) -> int:
        """Returns the Trainer's estimate: the main input's size, times a factor that changes only with the model."""
        model = callback.trainer.model
        tokens = inputs.get(getattr(model, "main_input_name", "input_ids")) if isinstance(inputs, Mapping) else None
        is_usual = hasattr(model, "num_parameters") and is_stock(model, "num_parameters", "transformers.modeling_utils")
        if not (is_usual and callback.trainer.is_in_train and isinstance(tokens, Tensor) and tokens.numel()):
            return count(inputs)
        callback._parameters(callback.trainer.model_wrapped)
        if callback.operations_per_token is None:
            callback.operations_per_token = count(inputs) // tokens.numel()
        return callback.operations_per_token * tokens.numel()

    @staticmethod
    def defer_norm(measure: Callable[..., Any], callback: "_AfterBackward", *args: Any, **kwargs: Any) -> Any:
        """Returns a tensor that will hold the norm after the step, or else lets the Trainer clip in place."""
        trainer = callback.trainer
        if _calling_module() != "transformers.trainer":  # whose loop alone is known not to read it before the step
            return measure(*args, **kwargs)
        if callback.deferred is None:
            optimizer = innermost(trainer.optimizer)
            if kwargs.get("grad_norm") is not None or not callback._can_clip_in_the_step(optimizer):
                return measure(*args, **kwargs)
            trainer.accelerator.unscale_gradients()
            optimizer.max_grad_norm = trainer.args.max_grad_norm if trainer.args.max_grad_norm > 0 else math.inf
            optimizer._step_result = OVERFLOWED  # which stays, if a scaler does not call the step
            callback.deferred = optimizer, torch.empty((), device=trainer.args.device)
        return callback.deferred[1]

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self.deferred and (norm := self.deferred[0]._step_result.grad_norm()) is not None:
            self.deferred[1].copy_(norm)
        self._release()
        # The Trainer calls `zero_grad` next. The method is replaced for that call alone, and only if no other
        # callback gets the model first.
        model, callbacks = self.trainer.model_wrapped, self.trainer.callback_handler.callbacks
        is_usual = "zero_grad" not in vars(model) and is_stock(model, "zero_grad", "torch.nn.modules.module")
        if is_usual and _ignore(callbacks[callbacks.index(self) + 1 :], "on_optimizer_step"):
            vars(model)["zero_grad"] = _NextZeroGrad(model, self)

    def _release(self) -> None:
        """Takes the Trainer's limit off the optimizer."""
        if self.deferred:
            self.deferred[0].max_grad_norm = None
        self.deferred = None

    def _can_clip_in_the_step(self, optimizer: Any) -> bool:
        """Whether this step would have the same norm, and no other code would see its gradients unclipped."""
        callbacks = self.trainer.callback_handler.callbacks
        others = [callback for callback in callbacks if callback is not self]
        return (
            can_take_clipping(optimizer)
            and self in callbacks
            and _ignore(others, "on_pre_optimizer_step")
            and _ignore(others, "on_optimizer_step")
            and is_stock(self.trainer.accelerator, "clip_grad_norm_", "accelerate.")
            and self._has_the_models_gradients(optimizer)
        )

    def _has_the_models_gradients(self, optimizer: Any) -> bool:
        """Whether the model's gradients and the optimizer's are the same ones."""
        params, stepped = self._parameters(self.trainer.model_wrapped), params_of(optimizer.param_groups)
        if self.unshared is None or len(stepped) != len(self.stepped) or not all(map(is_, stepped, self.stepped)):
            shared = set(map(id, params)) & set(map(id, stepped))
            self.stepped, self.unshared = list(stepped), [p for p in params + stepped if id(p) not in shared]
        return all(param.grad is None for param in self.unshared)


class _NextZeroGrad:
    """Stands in for a model's `zero_grad`, for one call."""

    def __init__(self, model: Module, callback: _AfterBackward) -> None:
        self.model, self.params = model, callback._parameters

    def __call__(self, set_to_none: bool = True) -> None:
        vars(self.model).pop("zero_grad", None)
        zeroing.zero_grad(self.params(self.model), set_to_none)

    def __reduce__(self) -> Any:
        """If an error came before that call, the model can still be copied and saved."""
        return partial, (Module.zero_grad, self.model)


def _calling_module() -> Any:
    """Returns the name of the module that called this function's caller."""
    return inspect.currentframe().f_back.f_back.f_globals.get("__name__")  # type: ignore[union-attr]


def _ignore(callbacks: list[Any], event: str) -> bool:
    """Whether none of the callbacks has code for an event."""
    return all(is_stock(callback, event, "transformers.trainer_callback") for callback in callbacks)
