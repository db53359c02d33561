"""Resilient backpropagation (Riedmiller and Braun, 1993)."""

import torch
from torch import Tensor

from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim._steps import nan_unless_finite
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, NonNegative, PerElement, Real, Scalar, State, Value


class Rprop(Base, torch.optim.Rprop):
    """Gives each element a step size, which grows while its gradient keeps its sign and shrinks when it turns.

    It replaces `torch.optim.Rprop`, with the same arguments and state. At each step, counted from 1:

        change = where(grad * prev < 0, etas[0], where(grad * prev > 0, etas[1], 1))
        step_size = clamp((lr if step == 1 else step_size) * change, step_sizes[0], step_sizes[1])
        prev = where(grad * prev < 0, 0, grad)
        param = param - step_size * sign(prev)

    Args:
        lr: the first step size.
        etas: the factors by which a step size shrinks and grows.
        step_sizes: the smallest and the largest step size.
    """

    state_slots = {"step": Scalar(), "prev": PerElement(), "step_size": PerElement("lr")}
    _sparse_error = refusing_sparse("Rprop does not support sparse gradients")

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        etas: tuple[NonNegative, NonNegative],
        step_sizes: tuple[Real, Real],
        lr: Finite,
        maximize: bool,
    ) -> Value:
        shrink, grow = etas
        if maximize:
            grad = -grad

        state["step"] += 1
        agreement = grad * state["prev"]
        has_turned = agreement < 0
        change = shrink.where(has_turned, grow.where(agreement > 0, 1))
        size = state["step_size"] = (state["step_size"] * change).clamp(*step_sizes)
        state["prev"] = grad.where(~has_turned, 0)
        return param - nan_unless_finite(state["prev"].sign(), grad) * size

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals())
