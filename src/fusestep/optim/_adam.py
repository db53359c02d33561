"""Adam (Kingma and Ba, 2015), and its decoupled weight decay (Loshchilov and Hutter, 2019)."""

import torch
from torch import Tensor

from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim._steps import advance_moments, decayed
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, Fraction, NonNegative, PerElement, Scalar, State, Value


class Adam(Base, torch.optim.Adam):
    """Steps along the gradient's running mean, divided by its running root mean square.

    It replaces `torch.optim.Adam`, with the same arguments and state. At each step, counted from 1:

        grad = grad + weight_decay * param
        exp_avg = beta1 * exp_avg + (1 - beta1) * grad
        exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad**2
        denom = sqrt(exp_avg_sq / (1 - beta2**step)) + eps
        param = param - lr * exp_avg / (1 - beta1**step) / denom

    Args:
        amsgrad: divides by the largest `exp_avg_sq` so far, in place of the latest.
        decoupled_weight_decay: shrinks the weights by `lr * weight_decay` instead, as AdamW does.
    """

    state_slots = {
        "step": Scalar(),
        "exp_avg": PerElement(),
        "exp_avg_sq": PerElement(),
        "max_exp_avg_sq": PerElement(),
    }
    _sparse_error = refusing_sparse("Adam does not support sparse gradients, please consider SparseAdam instead")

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
        amsgrad: bool,
        maximize: bool,
    ) -> Value:
        beta1, beta2 = betas
        if maximize:
            grad = -grad
        param, grad = decayed(param, grad, lr, weight_decay, decoupled_weight_decay)
        step, exp_avg, exp_avg_sq = advance_moments(state, grad, beta1, beta2)
        if amsgrad:
            exp_avg_sq = state["max_exp_avg_sq"] = state["max_exp_avg_sq"].maximum(exp_avg_sq)

        rate = lr / (1 - beta1**step)
        denom = exp_avg_sq.sqrt() * (1 - beta2**step) ** -0.5
        return param - rate * exp_avg / (denom + eps)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals())


class AdamW(Adam, torch.optim.AdamW):
    """Adam with decoupled weight decay, which shrinks the weights and leaves the gradient alone.

    It replaces `torch.optim.AdamW`, with the same arguments and state. At each step, counted from 1:

        param = param * (1 - lr * weight_decay)
        exp_avg = beta1 * exp_avg + (1 - beta1) * grad
        exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad**2
        denom = sqrt(exp_avg_sq / (1 - beta2**step)) + eps
        param = param - lr * exp_avg / (1 - beta1**step) / denom

    Args:
        weight_decay: shrinks the weights by `lr * weight_decay`.
        amsgrad: divides by the largest `exp_avg_sq` so far, in place of the latest.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals())
