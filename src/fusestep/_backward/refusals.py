"""What a step inside `backward()` cannot do right. All of these are found before anything is written."""

import gc
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusestep._host import Obstacle, Path
from fusestep._routing import TensorList
from fusestep._step.checks import name_at
from fusestep._step.collecting import settings_of
from fusestep._step.gradients import freeing_optimizers
from fusestep._step.storage import check_precision, storage_fault
from fusestep._torch_internals import has_step_pre_hooks, holds_loss_scale, scalar_factors, unwrapped_step
from fusestep.optim._base import Base

_inside: weakref.WeakSet[Base] = weakref.WeakSet()
_without_scaler: weakref.WeakSet[Base] = weakref.WeakSet()


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"step_in_backward cannot be used: {reason}")


@contextmanager
def only_block_of(optimizer: Base) -> Iterator[None]:
    if optimizer in _inside:
        _refuse("this optimizer is inside such a block already")
    _inside.add(optimizer)
    freeing_optimizers.add(optimizer)
    try:
        yield
    finally:
        _inside.discard(optimizer)


def check_optimizer(optimizer: Base) -> None:
    if optimizer.max_grad_norm is not None:
        _refuse("max_grad_norm needs the norm of all gradients before the first update")
    if optimizer.nonfinite != "propagate":
        _refuse(f"nonfinite={optimizer.nonfinite!r} needs to see all gradients before the first update")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        _refuse("a process group is running, and DDP or FSDP would have yet to average the gradients")
    if has_step_pre_hooks(optimizer) or unwrapped_step(optimizer) is not Base.step:
        _refuse("a pre-hook, a wrapper or a subclass has its own code around `step`, which would come too late")
    check_precision(optimizer.precision)
    groups, params, places = optimizer.param_groups, [], []
    for index, group in enumerate(groups):
        if settings_of(optimizer._rule, group, index).path is Path.DIFFERENTIABLE:
            _refuse("with differentiable=True, a step must be recorded outside backward()")
        for position, param in enumerate(group["params"]):
            if param.requires_grad:
                params.append(param)
                places.append((position, groups, index))
                if optimizer.precision and (fault := storage_fault(optimizer.precision, param.dtype, group)):
                    _refuse(f"for {name_at(*places[-1])}, {fault}")
    for _, row, obstacles in TensorList(params, TensorList.ZERO, Path.KERNEL).table.leftovers:
        if obstacles & Obstacle.OVERLAP:
            _refuse(f"{name_at(*places[row])} shares memory with another, which backward() might still need")


def check_backward(optimizer: Base, losses: Any, options: Mapping[str, Any]) -> None:
    if options.get("create_graph"):
        _refuse("create_graph=True keeps gradients that depend on the old weights")
    if optimizer in _without_scaler:
        return
    losses = losses if isinstance(losses, tuple | list) else [losses]
    factors = [factor for loss in losses if isinstance(loss, Tensor) for factor in scalar_factors(loss)]
    # A scale bears no mark, so its owner has to be looked for. That is slow, and is done once for an optimizer.
    if factors and any(map(holds_loss_scale, gc.get_referrers(*factors))):
        _refuse("the loss was scaled by a GradScaler, which needs to see all gradients before the first update")
    if factors:
        _without_scaler.add(optimizer)
