"""Averaged stochastic gradient descent (Polyak and Juditsky, 1992)."""

import torch
from torch import Tensor

from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, NonNegative, PerElement, Real, Scalar, State, Value


class ASGD(Base, torch.optim.ASGD):
    """SGD at a decaying rate, which keeps in `ax` the mean of the weights since step `t0`.

    It replaces `torch.optim.ASGD`, with the same arguments and state. At each step, counted from 1:

        grad = grad + weight_decay * param
        eta = lr / (1 + lambd * lr * (step - 1)) ** alpha
        param = param * (1 - lambd * eta) - eta * grad
        ax = ax + (param - ax) / max(step - 1 - t0, 1)

    Args:
        lr: the first learning rate.
        lambd: how fast the rate falls. It also shrinks the weights.
        alpha: the power with which the rate falls.
        t0: the step at which averaging begins.
    """

    state_slots = {"step": Scalar(), "eta": Scalar("lr"), "mu": Scalar(1.0), "ax": PerElement()}
    _sparse_error = refusing_sparse("ASGD does not support sparse gradients")

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        lambd: Finite,
        alpha: Finite,
        t0: Real,
        weight_decay: NonNegative,
        maximize: bool,
    ) -> Value:
        if maximize:
            grad = -grad
        if weight_decay:
            grad = grad + weight_decay * param

        param = param * (1 - lambd * state["eta"]) - state["eta"] * grad
        state["ax"] = state["ax"].lerp(param, state["mu"])

        step = state["step"] = state["step"] + 1
        state["eta"] = lr / (1 + lambd * lr * step) ** alpha
        state["mu"] = 1 / (step - t0).maximum(1)
        return param

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals())
