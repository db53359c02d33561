"""NAdam (Dozat, 2016)."""

import torch
from torch import Tensor

from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim._steps import advance_moments, decayed
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, Fraction, NonNegative, PerElement, Scalar, State, Value


class NAdam(Base, torch.optim.NAdam):
    """Adam with Nesterov momentum, which warms up on a schedule.

    It replaces `torch.optim.NAdam`, with the same arguments and state. At each step, counted from 1:

        grad = grad + weight_decay * param
        exp_avg = beta1 * exp_avg + (1 - beta1) * grad
        exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad**2
        mu = beta1 * (1 - 0.5 * 0.96 ** (step * momentum_decay))
        next_mu = beta1 * (1 - 0.5 * 0.96 ** ((step + 1) * momentum_decay))
        mu_product = mu if step == 1 else mu_product * mu
        ahead = (1 - mu) / (1 - mu_product) * grad + next_mu / (1 - mu_product * next_mu) * exp_avg
        param = param - lr * ahead / (sqrt(exp_avg_sq / (1 - beta2**step)) + eps)

    Args:
        momentum_decay: how fast the momentum warms up.
        decoupled_weight_decay: shrinks the weights by `lr * weight_decay` instead, as AdamW does.
    """

    state_slots = {"step": Scalar(), "mu_product": Scalar(1.0), "exp_avg": PerElement(), "exp_avg_sq": PerElement()}
    _sparse_error = refusing_sparse("NAdam does not support sparse gradients")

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
        momentum_decay: NonNegative,
        decoupled_weight_decay: bool,
        maximize: bool,
    ) -> Value:
        beta1, beta2 = betas
        if maximize:
            grad = -grad
        param, grad = decayed(param, grad, lr, weight_decay, decoupled_weight_decay)
        step, exp_avg, exp_avg_sq = advance_moments(state, grad, beta1, beta2)
        mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (t * momentum_decay)) for t in (step, step + 1))
        product = state["mu_product"] = state["mu_product"] * mu

        denom = exp_avg_sq.sqrt() * (1 - beta2**step) ** -0.5
        ahead = (1 - mu) / (1 - product) * grad + next_mu / (1 - product * next_mu) * exp_avg
        return param - lr * ahead / (denom + eps)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals())
