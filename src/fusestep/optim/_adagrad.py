"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep._runtime.state.allocation import make_all
from fusestep.optim._base import Base
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, NonNegative, PerElement, Scalar, State, Value


class Adagrad(Base, torch.optim.Adagrad):
    """Divides each element's step by the root of its summed squared gradients.

    It replaces `torch.optim.Adagrad`, with the same arguments and state. At each step, counted from 1:

        grad = grad + weight_decay * param
        sum = sum + grad**2
        param = param - lr / (1 + (step - 1) * lr_decay) * grad / (sqrt(sum) + eps)

    Args:
        lr_decay: how fast the learning rate falls with the number of steps.
        initial_accumulator_value: where `sum` starts.
    """

    state_slots = {"step": Scalar(), "sum": PerElement("initial_accumulator_value")}

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        lr_decay: NonNegative,
        weight_decay: NonNegative,
        eps: NonNegative,
        maximize: bool,
    ) -> Value:
        if maximize:
            grad = -grad
        if weight_decay:
            grad = grad + weight_decay * param
        rate = lr / (1 + state["step"] * lr_decay)
        state["step"] += 1
        state["sum"] += grad * grad
        return param - rate * grad / (state["sum"].sqrt() + eps)

    @staticmethod
    def _sparse_error(group: Mapping[str, Any]) -> str | None:
        return "weight_decay option is not compatible with sparse gradients" if group["weight_decay"] else None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals(), self._construct_without_state)
        make_all(self._store())

    def _construct_without_state(self, params: ParamsT, **arguments: Any) -> None:
        """Runs PyTorch's constructor on no parameters. Its sums would ignore `state_bits` and a group's first value."""
        super(Base, self).__init__([{"params": []}], **arguments)
        torch.optim.Optimizer.__init__(self, params, self.defaults)
