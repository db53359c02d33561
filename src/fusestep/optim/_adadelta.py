"""Adadelta (Zeiler, 2012)."""

import torch
from torch import Tensor

from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, NonNegative, PerElement, Scalar, State, Value, Weight


class Adadelta(Base, torch.optim.Adadelta):
    """Scales the gradient by the ratio of past steps' size to past gradients' size.

    It replaces `torch.optim.Adadelta`, with the same arguments and state. At each step, counted from 1:

        grad = grad + weight_decay * param
        square_avg = rho * square_avg + (1 - rho) * grad**2
        delta = sqrt(acc_delta + eps) / sqrt(square_avg + eps) * grad
        acc_delta = rho * acc_delta + (1 - rho) * delta**2
        param = param - lr * delta

    Args:
        rho: the decay rate of both running means.
        eps: is added under both roots.
    """

    state_slots = {"step": Scalar(), "square_avg": PerElement(), "acc_delta": PerElement()}
    _sparse_error = refusing_sparse("Adadelta does not support sparse gradients")

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        rho: Weight,
        eps: NonNegative,
        weight_decay: NonNegative,
        maximize: bool,
    ) -> Value:
        if maximize:
            grad = -grad
        if weight_decay:
            grad = grad + weight_decay * param

        state["step"] += 1
        square = state["square_avg"] = rho * state["square_avg"] + (1 - rho) * grad * grad
        delta = (state["acc_delta"] + eps).sqrt() / (square + eps).sqrt() * grad
        state["acc_delta"] = rho * state["acc_delta"] + (1 - rho) * delta * delta
        return param - lr * delta

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals())
