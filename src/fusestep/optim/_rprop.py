"""Resilient backpropagation (Riedmiller and Braun, 1993)."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep._compiler.passes.precision import Precision
from fusestep._compiler.passes.state_bits import StateBits
from fusestep._runtime.options import Nonfinite
from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim.rules import Finite, NonNegative, PerElement, Real, Scalar, State, Value


class Rprop(Base, torch.optim.Rprop):
    """Gives each element a step size, which grows while its gradient keeps its sign and shrinks when it turns.

    Its state and arguments are `torch.optim.Rprop`'s, plus the step options of `Base`.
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
        grad = state["prev"] = grad.where(~has_turned, 0)
        return param - grad.sign() * size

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
        max_grad_norm: float | None = None,
        norm_type: float = 2.0,
        nonfinite: Nonfinite = "propagate",
        precision: Precision = None,
        state_bits: StateBits = None,
        lazy: bool = False,
    ) -> None:
        self._construct(locals())
