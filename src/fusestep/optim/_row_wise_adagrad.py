"""Adagrad with one sum for each row, with the arguments and state of TorchRec's."""

from typing import TYPE_CHECKING

from fusestep.optim._base import Base
from fusestep.optim.rules import Finite, NonNegative, PerRow, Scalar, State, Value

if TYPE_CHECKING:
    from fusestep.optim._typing import Number, Options, ParamsT, Unpack


class RowWiseAdagrad(Base):
    """Divides each row's step by the root of its summed mean squared gradients. A vector counts as one row.

    It keeps one number for each row of an embedding table, and takes sparse and dense gradients.

    Args:
        lr: the learning rate,
        lr_decay: which is divided by one plus this times the number of earlier steps.
        weight_decay: joins the gradient. It moves every row, unless the optimizer is `lazy`.
        initial_accumulator_value: where the sums start.
        eps: is added to the root.
        maximize: ascends in place of descending.
    """

    state_slots = {"step": Scalar(), "sum": PerRow("initial_accumulator_value")}

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite = 1e-2,
        lr_decay: NonNegative = 0.0,
        weight_decay: NonNegative = 0.0,
        initial_accumulator_value: NonNegative = 0.0,
        eps: NonNegative = 1e-10,
        maximize: bool = False,
    ) -> Value:
        if maximize:
            grad = -grad
        if weight_decay:
            grad = grad + weight_decay * param
        rate = lr / (1 + state["step"] * lr_decay)
        state["step"] += 1
        state["sum"] += (grad * grad).mean(dim=-1, keepdim=True)
        return param - grad * (rate / (state["sum"].sqrt() + eps))

    if TYPE_CHECKING:

        def __init__(
            self,
            params: ParamsT,
            lr: Number = ...,
            lr_decay: float = ...,
            weight_decay: float = ...,
            initial_accumulator_value: float = ...,
            eps: float = ...,
            *,
            maximize: bool = ...,
            **options: Unpack[Options],
        ) -> None: ...
