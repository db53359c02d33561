"""One step on lists of tensors, with the signatures of PyTorch's functional optimizers.

`has_sparse_grad` and `has_complex` are accepted and ignored: both are found for each tensor. With `grad_scale`,
gradients are divided by it and left so. If `found_inf` is not zero, nothing changes.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusestep._compiler.frontend.rule import Rule
from fusestep._runtime.options import read_options
from fusestep._runtime.planning import plan_lists, settings_of
from fusestep._runtime.state.store import States
from fusestep._runtime.step import step
from fusestep._torch_internals.modes import uncompiled
from fusestep.optim._adagrad import Adagrad
from fusestep.optim._adam import Adam
from fusestep.optim._sgd import SGD

__all__ = ["adagrad", "adam", "adamw", "sgd"]

if not TYPE_CHECKING and hasattr(torch.optim, "functional"):  # newer versions have it, with more optimizers
    _others = [name for name in torch.optim.functional.__all__ if name not in __all__]
    globals().update({name: getattr(torch.optim.functional, name) for name in _others})
    __all__ += _others


def sgd(
    params: list[Tensor],
    d_p_list: list[Tensor],
    momentum_buffer_list: list[Tensor | None],
    has_sparse_grad: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
) -> None:
    """A step of `SGD`. A None in `momentum_buffer_list` is replaced by that parameter's new buffer."""
    arguments = dict(locals())
    # There is no flag for it here: PyTorch's form is differentiable wherever autograd would record it.
    numbers = lr, weight_decay, momentum, dampening
    arguments["differentiable"] = not fused and _is_recorded(params, [*d_p_list, *momentum_buffer_list, *numbers])
    _step(SGD._rule, arguments, "d_p_list", momentum_buffer="momentum_buffer_list")


def adagrad(
    params: list[Tensor],
    grads: list[Tensor],
    state_sums: list[Tensor],
    state_steps: list[Tensor],
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_sparse_grad: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    has_complex: bool = False,
    *,
    lr: float | Tensor,
    weight_decay: float,
    lr_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    """A step of `Adagrad`."""
    _step(Adagrad._rule, dict(locals()), "grads", sum="state_sums", step="state_steps")


def adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_complex: bool = False,
    decoupled_weight_decay: bool = False,
    *,
    amsgrad: bool,
    beta1: float | Tensor,
    beta2: float | Tensor,
    lr: float | Tensor,
    weight_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    """A step of `Adam`. `max_exp_avg_sqs` is read only with `amsgrad`."""
    _step(
        Adam._rule,
        dict(locals(), betas=(beta1, beta2)),
        "grads",
        exp_avg="exp_avgs",
        exp_avg_sq="exp_avg_sqs",
        max_exp_avg_sq="max_exp_avg_sqs",
        step="state_steps",
    )


def adamw(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_complex: bool = False,
    *,
    amsgrad: bool,
    beta1: float | Tensor,
    beta2: float | Tensor,
    lr: float | Tensor,
    weight_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    """A step of `AdamW`."""
    adam(**locals(), decoupled_weight_decay=True)


@uncompiled
def _step(rule: Rule, group: dict[str, Any], grads: str, **state: str) -> None:
    """Takes a step, with the caller's arguments as the group. `grads` and `state` name the lists."""
    scalars, path, signature_for = settings_of(rule, group)
    options = read_options(grad_scale=group["grad_scale"], found_inf=group["found_inf"])
    signature = signature_for(None)  # without a precision, it is the same for all parameters
    keys = list(signature.specialization.slots)
    names = ["params", grads, *(state[key] for key in keys)]
    lists = [list(group[name]) for name in names]
    group["params"] = lists[0]
    for name, tensors in zip(names, lists, strict=True):
        if len(tensors) != len(lists[0]):
            raise ValueError(f"{name} has {len(tensors)} entries, but params has {len(lists[0])}")
        if not isinstance(group[name], list) and any(tensor is None for tensor in tensors):
            raise TypeError(f"{name} holds None, so it must be a list: a new tensor will be put there")
    made: States = {}
    step(plan_lists(signature, lists, scalars, path, options.passes), options, [group], made, {})
    for key, tensors in zip(keys, lists[2:], strict=True) if made else ():
        for position, tensor in enumerate(tensors):
            if tensor is None:
                group[state[key]][position] = made[lists[0][position]][key]


def _is_recorded(params: Sequence[Any], others: Sequence[Any]) -> bool:
    if not torch.is_grad_enabled() or any(_requires_grad(param) and param.is_leaf for param in params):
        return False
    return any(map(_requires_grad, [*params, *others]))


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
