"""Adam on the entries that a sparse gradient stores."""

import torch
from torch import Tensor

from fusestep._compiler.frontend.slots import Count
from fusestep.optim._base import Base
from fusestep.optim._steps import advance_moments
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, Fraction, NonNegative, PerElement, State, Value


class SparseAdam(Base, torch.optim.SparseAdam):
    """Adam that moves only what a sparse gradient stores, whatever `lazy` says.

    It takes dense gradients too, which move every element.

    It replaces `torch.optim.SparseAdam`, with the same arguments and state. At each step, counted from 1:

        exp_avg = beta1 * exp_avg + (1 - beta1) * grad
        exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad**2
        param = param - lr * sqrt(1 - beta2**step) / (1 - beta1**step) * exp_avg / (sqrt(exp_avg_sq) + eps)

    Args:
        eps: is added to the denominator, before bias correction.
    """

    state_slots = {"step": Count(), "exp_avg": PerElement(), "exp_avg_sq": PerElement()}
    _is_always_lazy = True
    _differs_from_pytorch = staticmethod(lambda group: True)  # which refuses dense gradients

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        betas: tuple[Fraction, Fraction],
        eps: NonNegative,
        maximize: bool,
    ) -> Value:
        beta1, beta2 = betas
        if maximize:
            grad = -grad
        step, exp_avg, exp_avg_sq = advance_moments(state, grad, beta1, beta2)
        rate = lr * (1 - beta2**step).sqrt() / (1 - beta1**step)
        return param - rate * exp_avg / (exp_avg_sq.sqrt() + eps)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals())
