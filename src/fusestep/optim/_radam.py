"""Rectified Adam (Liu et al., 2020)."""

import torch
from torch import Tensor

from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim._steps import advance_moments, decayed
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, Fraction, NonNegative, PerElement, Scalar, State, Value


class RAdam(Base, torch.optim.RAdam):
    """Takes momentum steps until the variance can be estimated, and then damped Adam steps.

    It replaces `torch.optim.RAdam`, with the same arguments and state. At each step, counted from 1:

        grad = grad + weight_decay * param
        exp_avg = beta1 * exp_avg + (1 - beta1) * grad
        exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad**2
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * step * beta2**step / (1 - beta2**step)
        update = exp_avg / (1 - beta1**step)
        if length > 5:
            damping = sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
            update = update * damping * sqrt(1 - beta2**step) / (sqrt(exp_avg_sq) + eps)
        param = param - lr * update

    Args:
        decoupled_weight_decay: shrinks the weights by `lr * weight_decay` instead, as AdamW does.
    """

    state_slots = {"step": Scalar(), "exp_avg": PerElement(), "exp_avg_sq": PerElement()}
    _sparse_error = refusing_sparse("RAdam does not support sparse gradients")

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        betas: tuple[Fraction, Fraction],
        eps: NonNegative,
        weight_decay: NonNegative,
        decoupled_weight_decay: bool,
        maximize: bool,
    ) -> Value:
        beta1, beta2 = betas
        if maximize:
            grad = -grad
        param, grad = decayed(param, grad, lr, weight_decay, decoupled_weight_decay)
        step, exp_avg, exp_avg_sq = advance_moments(state, grad, beta1, beta2)

        # The length of a plain average that is as good as the running one: now, and in the limit.
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * step * beta2**step / (1 - beta2**step)
        is_tractable = length > 5
        length, limit = length.maximum(5), limit.maximum(5)  # or the branch not taken would give autograd a NaN
        damping = ((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)).sqrt()

        rate = lr / (1 - beta1**step) * (damping * (1 - beta2**step).sqrt()).where(is_tractable, 1)
        return param - rate * exp_avg / (exp_avg_sq.sqrt() + eps).where(is_tractable, 1)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals())
