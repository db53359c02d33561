"""Stochastic gradient descent."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep.optim._base import Base
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, NonNegative, PerElement, State, Value


class SGD(Base, torch.optim.SGD):
    """Stochastic gradient descent with momentum.

    It replaces `torch.optim.SGD`, with the same arguments and state. At each step, counted from 1:

        grad = grad + weight_decay * param
        momentum_buffer = grad if step == 1 else momentum * momentum_buffer + (1 - dampening) * grad
        param = param - lr * (grad + momentum * momentum_buffer if nesterov else momentum_buffer)

    Args:
        momentum: the decay rate of the running sum of gradients. With 0, no state is kept.
        dampening: the share of each gradient that is left out of the momentum.
        nesterov: uses Nesterov's momentum, which looks one step ahead.
    """

    state_slots = {"momentum_buffer": PerElement(first=None)}

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        momentum: NonNegative,
        dampening: Finite,
        weight_decay: NonNegative,
        nesterov: bool,
        maximize: bool,
    ) -> Value:
        if maximize:
            grad = -grad
        if weight_decay:
            grad = grad + weight_decay * param
        if momentum:
            buffer = state["momentum_buffer"]
            buffer = grad.detach() if buffer is None else momentum * buffer + (1 - dampening) * grad
            state["momentum_buffer"] = buffer
            grad = grad + momentum * buffer if nesterov else buffer
        return param - lr * grad

    @staticmethod
    def _differs_from_pytorch(group: Mapping[str, Any]) -> bool:
        """With Nesterov momentum its foreach form writes to `p.grad`, unless it has made a copy."""
        return bool(group.get("nesterov")) and not any(map(group.get, ("fused", "weight_decay", "maximize")))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals())
