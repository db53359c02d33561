"""RMSprop (Tieleman and Hinton, 2012), and its centered form (Graves, 2013)."""

import torch
from torch import Tensor

from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, NonNegative, PerElement, Scalar, State, Value


class RMSprop(Base, torch.optim.RMSprop):
    """Divides the gradient by its running root mean square.

    It replaces `torch.optim.RMSprop`, with the same arguments and state. At each step, counted from 1:

        grad = grad + weight_decay * param
        square_avg = alpha * square_avg + (1 - alpha) * grad**2
        momentum_buffer = momentum * momentum_buffer + grad / (sqrt(square_avg) + eps)
        param = param - lr * momentum_buffer

    Args:
        alpha: the decay rate of the running means.
        momentum: the decay rate of the running sum of updates.
        centered: divides by the gradient's running standard deviation instead.
    """

    state_slots = {
        "step": Scalar(),
        "square_avg": PerElement(nonnegative=True),
        "momentum_buffer": PerElement(),
        "grad_avg": PerElement(),
    }
    _sparse_error = refusing_sparse("RMSprop does not support sparse gradients")
    _differs_from_pytorch = staticmethod(lambda group: group.get("centered"))  # its variance can fall below zero

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        alpha: NonNegative,
        eps: NonNegative,
        weight_decay: NonNegative,
        momentum: NonNegative,
        centered: bool,
        maximize: bool,
    ) -> Value:
        if maximize:
            grad = -grad
        if weight_decay:
            grad = grad + weight_decay * param

        state["step"] += 1
        square = state["square_avg"] = alpha * state["square_avg"] + (1 - alpha) * grad * grad
        if centered:
            mean = state["grad_avg"] = state["grad_avg"].lerp(grad, 1 - alpha)
            square = (square - mean * mean).clamp(min=0)  # rounding can take a small variance below zero
        direction = grad / (square.sqrt() + eps)
        if momentum:
            direction = state["momentum_buffer"] = momentum * state["momentum_buffer"] + direction
        return param - lr * direction

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals())
