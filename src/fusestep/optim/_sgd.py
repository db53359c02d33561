"""Stochastic gradient descent."""

import torch

from fusestep._expressions import Value
from fusestep._step.options import Finite, NonNegative
from fusestep._step.rule import Rule, State
from fusestep._step.state import PerElement
from fusestep.optim._base import Base


def _sgd(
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


class SGD(Base, torch.optim.SGD):
    """Stochastic gradient descent with momentum. Its arguments and state are `torch.optim.SGD`'s."""

    _rule = Rule(_sgd, {"momentum_buffer": PerElement(first=None)})
