"""Adamax (Kingma and Ba, 2015)."""

import torch
from torch import Tensor

from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, Fraction, NonNegative, PerElement, Scalar, State, Value


class Adamax(Base, torch.optim.Adamax):
    """Adam with a decaying maximum in place of the root mean square.

    It replaces `torch.optim.Adamax`, with the same arguments and state. At each step, counted from 1:

        grad = grad + weight_decay * param
        exp_avg = beta1 * exp_avg + (1 - beta1) * grad
        exp_inf = max(beta2 * exp_inf, abs(grad) + eps)
        param = param - lr * exp_avg / (1 - beta1**step) / exp_inf

    Args:
        betas: the decay rates of the gradient's running mean and of the maximum.
        eps: keeps the maximum above zero.
    """

    state_slots = {"step": Scalar(), "exp_avg": PerElement(), "exp_inf": PerElement()}
    _sparse_error = refusing_sparse("Adamax does not support sparse gradients")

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
        maximize: bool,
    ) -> Value:
        beta1, beta2 = betas
        if maximize:
            grad = -grad
        if weight_decay:
            grad = grad + weight_decay * param

        step = state["step"] = state["step"] + 1
        exp_avg = state["exp_avg"] = state["exp_avg"].lerp(grad, 1 - beta1)
        largest = state["exp_inf"] = (beta2 * state["exp_inf"]).maximum(grad.abs() + eps)
        return param - lr / (1 - beta1**step) * exp_avg / largest

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals())
